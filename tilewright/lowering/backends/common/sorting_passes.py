"""A bitonic sort in place in shared memory, in loops, so that its code does not grow with the number of stages.

In a pass, a thread loads a group of 16 items whose indices differ in four neighbouring bits, runs those four stages in
its registers, and stores the group back. Merging runs of 512 into runs of 1,024 takes three passes:

    bits 9 to 6    the first stage meets the upper run in reverse
    bits 5 to 2
    bits 3 to 0    the stages of bits 3 and 2 find nothing to do

Every comparator puts the lesser item at the lower index. So the padding of an odd extent never moves, and takes no
memory. Once runs are as long as the result, each merge leaves its upper half behind: the indices skip it by a *gap* of
zero bits.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence

from tilewright.lang.records import record
from tilewright.layouts.registers import REGISTER_BYTES, RegisterLayout
from tilewright.layouts.shapes import log2, powers_below
from tilewright.layouts.sorting import GROUP_BITS, SWIZZLE_ITEMS, Passes, comparators
from tilewright.lowering.backends.common.comparators import order, padding
from tilewright.lowering.backends.common.context import GpuContext
from tilewright.lowering.backends.common.flow import repeat
from tilewright.lowering.backends.common.positions import Positions
from tilewright.lowering.backends.common.scalars import TRUE, Int, Scalar
from tilewright.lowering.backends.common.sort_items import Item

_GROUP = 1 << GROUP_BITS
_CLEANING = [(i, i | bit) for bit in powers_below(_GROUP)[::-1] for i in range(_GROUP) if not i & bit]
_MERGING = [*((i, _GROUP - 1 - i) for i in range(_GROUP // 2)), *_CLEANING[_GROUP // 2 :]]


def sort_in_passes(
    items: Iterable[Item], plan: Passes, source: RegisterLayout, result: RegisterLayout, axis: int, context: GpuContext
) -> Iterator[Item]:
    """Takes an item for each register of `source`, and yields one for each of `result`."""
    array, owns = _Array(plan, context.scratch(plan.scratch_bytes), context), context.owns(source)
    for offset, item in zip(array.offsets(source, axis), items):
        array.store(offset, item, owns)
    context.sync()
    array.run_pass([*comparators(_GROUP)], Int(0), Int(0))

    def merge(top: Int) -> None:
        """Merges the runs whose indices differ in the bit `top`."""
        gap = (top - log2(plan.kept)).maximum(0)
        shift = top - gap - (GROUP_BITS - 1)
        array.run_pass(_MERGING, shift, gap, reverses=True)
        _loop(Int(0), shift, GROUP_BITS, lambda x: array.run_pass(_CLEANING, (shift - x - GROUP_BITS).maximum(0), gap))

    _loop(Int(GROUP_BITS), Int(log2(plan.padded)), 1, merge)
    return (array.load(offset, TRUE) for offset in array.offsets(result, axis))


def _loop(start: Int, stop: Int, step: int, body: Callable[[Int], None]) -> None:
    def iteration(carried: list[Scalar]) -> tuple[Int, Sequence[Scalar]]:
        body(counter := Int(carried[0]))
        return (following := counter + step).less(stop), [following.value]

    if (first := start.less(stop)).known != 0:
        repeat(first, [start.value], iteration)


def _swizzled(index: Int) -> Int:
    """Spreads the lanes of any pass over the banks. It is linear over XOR."""
    return index ^ index >> GROUP_BITS & SWIZZLE_ITEMS - 1


@record
class _Array:
    """The items of all the rows. An index counts each row as `padded` long, and an offset as long as it is stored."""

    plan: Passes
    base: Int
    context: GpuContext

    def offsets(self, layout: RegisterLayout, axis: int) -> Iterator[Int]:
        positions = Positions(layout, self.context.role.thread)
        for register in range(layout.size):
            row = Int(0)
            for other, extent in enumerate(layout.shape):
                row = row if other == axis else row * extent + positions.along(other, register)
            yield _swizzled(row * self.plan.padded + positions.along(axis, register)) - self._unstored(row)

    def _unstored(self, row: Int) -> Int:
        return row * (self.plan.padded - self.plan.row_items)

    def _parts(self, offset: Int) -> Iterator[tuple[Int, slice, int]]:
        """The address, the words and the bytes of each access to an item. A third word is in an array of its own."""
        for first in range(0, self.plan.words, 2):
            size_bytes = min(2, self.plan.words - first) * REGISTER_BYTES
            address = self.base + offset * size_bytes + first * self.plan.items * REGISTER_BYTES
            yield address, slice(first, first + 2), size_bytes

    def store(self, offset: Int, item: Item, when: Int) -> None:
        for address, words, size_bytes in self._parts(offset):
            self.context.isa.store_shared(address, size_bytes, [word.value for word in item[words]], when)

    def load(self, offset: Int, when: Int) -> Item:
        others = [word.value for word in padding(self.plan.words)]
        load = self.context.isa.load_shared
        parts = (load(address, size, others[words], when) for address, words, size in self._parts(offset))
        return tuple(Int(word) for part in parts for word in part)

    def run_pass(self, pairs: Sequence[tuple[int, int]], shift: Int, gap: Int, reverses: bool = False) -> None:
        """Applies the comparators to each group, whose items differ in the bits from `shift` up."""
        plan, role, below = self.plan, self.context.role, (Int(1) << shift) - 1

        def with_gap(index: Int) -> Int:
            return index if plan.kept == plan.padded else index & plan.kept - 1 | (index & -plan.kept) << gap

        steps = [Int(0)]
        for bit in powers_below(_GROUP):
            step = with_gap(Int(bit) << shift | (below if reverses and 2 * bit == _GROUP else 0))
            steps += [x ^ step for x in steps]
        swizzled_steps = [_swizzled(step) for step in steps]

        def run_group(group: Int) -> None:
            first = with_gap(group & below | (group & ~below) << GROUP_BITS)
            swizzled, unstored = _swizzled(first), self._unstored(first >> log2(plan.padded))
            offsets = [(swizzled ^ step) - unstored for step in swizzled_steps]
            exists = [TRUE] * _GROUP
            if plan.extent < plan.padded:
                exists = [((first ^ step) & plan.padded - 1).less(plan.extent) for step in steps]
            order(items := [self.load(offset, when) for offset, when in zip(offsets, exists)], pairs, self.context.isa)
            for offset, item, when in zip(offsets, items, exists):
                self.store(offset, item, when)

        groups = Int(plan.rows * plan.padded // _GROUP) >> gap
        _loop(role.thread, groups, role.partition.warps * self.context.target.lanes, run_group)
        self.context.sync()
