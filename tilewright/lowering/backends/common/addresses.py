"""A GPU thread's addresses in tensors, with their bounds, and in buffers. A tensor's have 64 bits, for any size."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, reduce
from operator import or_

from mlir import ir

from tilewright.layouts.global_access import Contiguity, vector_bases
from tilewright.layouts.memory import SharedLayout
from tilewright.layouts.registers import Bases, RegisterLayout
from tilewright.layouts.shapes import Coordinate, log2
from tilewright.layouts.shared_access import Window
from tilewright.lowering.abi import SlotKind
from tilewright.lowering.backends.common.context import GpuContext
from tilewright.lowering.backends.common.flow import branch
from tilewright.lowering.backends.common.indices import split_index
from tilewright.lowering.backends.common.positions import Positions
from tilewright.lowering.backends.common.scalars import TRUE, Int, Registers
from tilewright.lowering.memory.accesses import edge_vector
from tilewright.semantic.ir.views import View

_FAR = 1 << 61
"""Past any tensor's end, and near enough that differences do not overflow."""
_NOWHERE = -1 << 62
"""The offset of a loop-invariant index that is out of bounds. It makes the address negative, as no real one is.

So the loop tests a sign, and keeps no register for the index or its bounds test.
"""


class TensorAccess:
    """A view of a tensor, as one thread sees it."""

    def __init__(
        self,
        view: View,
        layout: RegisterLayout,
        context: GpuContext,
        in_offsets: bool = False,
        may_look_back: bool = False,
    ) -> None:
        """With `in_offsets`, the tensor is `compact`, and an address is the low word of a distance from `base`.

        The base is the window's origin, so that only it moves in a loop, unless that may lie before the tensor.
        """
        self._view, self._layout, self._context, self._in_offsets = view, layout, context, in_offsets
        self._positions = Positions(layout, context.role.thread)
        analyses, size = context.lowered.analyses, view.dtype.bytes
        name, self._unit = analyses.names[view.memory], analyses.tensors[view.memory].unit
        self._strides = [
            Int(size, 64) if d == self._unit else context.slot(SlotKind.STRIDE, name, d) * size
            for d in range(len(view.indices))
        ]
        pointer = context.slot(SlotKind.POINTER, name)
        self._start, self._whole = pointer, TRUE
        self._edges: dict[int, tuple[Int | None, Int | None]] = {}
        moves = [view.is_gather and index.origin in analyses.varying for index in view.indices]
        self._invariant = {d for d, is_varying in enumerate(moves) if any(moves) and not is_varying}
        self._rows: dict[int, Registers] = {}
        self._advance = Int(0, 64)
        """The part of a gather's addresses that changes in a loop and that all rows share. `_rows` have the rest."""
        for d, index in enumerate(view.indices):
            if index.origin.is_tile:
                self._rows[d], shared = split_index(index.origin, context)
                self._advance += shared * self._strides[d]
            else:
                offset = context.scalar(index.origin) * self._strides[d]
                if moves[d]:
                    self._advance += offset
                else:
                    self._start += offset
                if index.axis is None:
                    self._whole &= self._inside(d, context.scalar(index.origin))
                else:
                    self._edges[d] = self._window_edges(d, view.shape[index.axis])
        if in_offsets:
            is_ahead = all(context.ranges[index.origin].low >= 0 for index in view.indices)
            from_origin = is_ahead and not (may_look_back or view.is_gather)
            self.base = self._start if from_origin else pointer
            self._start = Int(0, 64) if from_origin else self._start - pointer
            if not view.is_gather:
                self._start, self._strides = self._start.to(32), [stride.to(32) for stride in self._strides]
        self._line, self._within = cache(self._line_address), cache(self._within_window)

    def _bounds(self, d: int) -> tuple[Int, Int]:
        index, scalar = self._view.indices[d], self._context.scalar
        extent = scalar(self._view.extents[d])
        high = extent.minimum(scalar(index.high)).maximum(0) if index.high else extent
        return scalar(index.low).maximum(0).minimum(_FAR) if index.low else Int(0, 64), high

    def _inside(self, d: int, position: Int) -> Int:
        index, ranges = self._view.indices[d], self._context.ranges
        (low, high), origin, extent = self._bounds(d), ranges[index.origin], ranges[self._view.extents[d]]
        if origin.low >= 0 and origin.high < extent.low and not (index.low or index.high):
            return TRUE
        # The low word is enough if no position outside the extent has the low word of one inside.
        bits = 32 if extent.is_narrow and extent.high - (1 << 32) <= origin.low and origin.high < 1 << 32 else 64
        below = position.to(bits).less(high.to(bits), signed=False)
        return below & low.at_most(position) if index.low else below

    def _window_edges(self, d: int, size: int) -> tuple[Int | None, Int | None]:
        """The window's first position in bounds and the first past them, where there may be such an edge."""
        index, ranges = self._view.indices[d], self._context.ranges
        (low, high), known, extent = self._bounds(d), ranges[index.origin], ranges[self._view.extents[d]]
        origin = self._context.scalar(index.origin)
        if known.low < -_FAR or known.high > _FAR:
            origin = origin.maximum(-_FAR).minimum(_FAR)
        narrow = known.is_narrow and extent.high - known.low + size < 1 << 31 and known.high + size < 1 << 31

        def edge(bound: Int, narrow: bool) -> Int:
            return bound.to(32) - origin.to(32) if narrow else (bound - origin).maximum(0).minimum(size).to(32)

        first = edge(low, narrow and not index.low) if index.low or known.low < 0 else None
        return first, edge(high, narrow) if index.high or known.high + size > extent.low else None

    def _within_window(self, d: int, flipped: int, added: int) -> Int:
        axis, (first, past) = self._view.axes[d], self._edges[d]
        assert axis is not None
        mine, inside = self._positions.varying(axis, flipped), TRUE
        if first:
            inside &= (first - mine).at_most(added)
        return inside & Int(added).less(past - mine) if past else inside

    def _line_address(self, flipped: Coordinate, added: Coordinate | None) -> Int:
        address = self._start if added is None else self._line(flipped, None)
        for d, axis in enumerate(self._view.axes):
            if axis is not None:
                steps = self._positions.varying(axis, flipped[axis]) if added is None else Int(added[axis])
                address += steps.to(address.bits) * self._strides[d]
        return address

    def element(self, register: int) -> tuple[Int, Int]:
        """Its address, and whether it is in bounds."""
        (flipped, added), view = self._positions.split(register), self._view
        along = None if self._unit is None else view.axes[self._unit]
        address, inside = self._line(flipped, tuple(x * (axis != along) for axis, x in enumerate(added))), self._whole
        moving, moving_inside, fixed, fixed_inside = Int(0, 64), TRUE, Int(0, 64), TRUE
        for d, index in enumerate(view.indices):
            if index.axis is not None:
                inside &= self._within(d, flipped[index.axis], added[index.axis])
            elif index.origin.is_tile:
                offset = Int.of(self._rows[d][register]) * self._strides[d]
                holds = self._inside(d, Int.of(self._context[index.origin][register]))
                if d in self._invariant:
                    fixed, fixed_inside = fixed + offset, fixed_inside & holds
                else:
                    moving, moving_inside = moving + offset, moving_inside & holds
        if view.is_gather:
            address = address + (fixed_inside.choose(fixed, Int(_NOWHERE, 64)) + moving) + self._advance
        if fixed_inside.known != 1 and self._in_offsets:
            inside &= fixed_inside
        elif fixed_inside.known != 1:
            # One comparison tests the sign, and also the bounds that all the rows share.
            inside = (address >> 32).to(32).less(inside.choose(Int(1 << 31), Int(0)), signed=False)
        return address + (0 if along is None else added[along] * view.dtype.bytes), inside & moving_inside

    def in_vectors(
        self, memory: Contiguity, move: Callable[[Bases], Registers], types: Sequence[ir.Type] = ()
    ) -> Registers:
        """Calls `move` with the register bases of a vector. A window whose edge cuts one gets narrower vectors."""
        wide = vector_bases(self._layout, memory)
        if not wide or self._unit not in self._edges or (past := self._edges[self._unit][1]) is None:
            return move(wide)
        if (narrow := edge_vector(self._view, self._layout, memory, self._context.lowered.analyses)) is None:
            return move(wide)
        assert memory.axis is not None
        clean = (past & (1 << len(wide)) - 1).equals(0) | ~past.less(self._view.shape[memory.axis])

        def arm(bases: Bases) -> Registers:
            """What one arm computes and remembers is not in scope for the other."""
            self._positions = Positions(self._layout, self._context.role.thread)
            self._line.cache_clear()
            self._within.cache_clear()
            return move(bases)

        return branch(clean, lambda: arm(wide), lambda: arm(narrow), types)


def _split_offset(layout: SharedLayout, positions: Sequence[Int]) -> tuple[Int, Int]:
    start = inside = Int(0)
    for position, extent, stride, bits in zip(positions, layout.atom_shape, layout.strides, layout.atom_offsets):
        start, inside = start + (position >> log2(extent)) * stride, inside ^ position.mapped(bits)
    return start, inside


def element_offset(layout: SharedLayout, positions: Sequence[Int]) -> Int:
    """`SharedLayout.offset`, at run time."""
    start, inside = _split_offset(layout, positions)
    offset = plain = start + inside
    for interval, pad in layout.padding:
        offset += (plain >> log2(interval)) * pad
    return offset


def window_addresses(start: Int, window: Window, origins: Sequence[Int], positions: Positions) -> Callable[[int], Int]:
    """Returns a function from a register to its element's address, in a window of the buffer at `start`."""
    shared, size = window.layout, window.element_bytes

    def in_general(register: int) -> Int:
        at = [x if axis is None else x + positions.along(axis, register) for x, axis in zip(origins, window.axes)]
        return start + element_offset(shared, at) * size

    aligned = all(map(window.is_aligned, range(len(window.axes))))
    if shared.padding or not aligned or not positions.layout.is_permutation:
        return in_general
    # Nothing carries between the origin, the thread and the register, so each has its own part of the offset.
    mine = [Int(0) if axis is None else positions.varying(axis) for axis in window.axes]
    (first, first_inside), (own, inside) = (_split_offset(shared, at) for at in (origins, mine))
    base, inside = start + (first + own) * size, (first_inside ^ inside) * size
    reach = 0
    for axis, multiple, bits in zip(window.axes, window.multiples, shared.atom_offsets):
        moving = -multiple | (0 if axis is None else positions.reach[axis])
        reach |= reduce(or_, (bit for i, bit in enumerate(bits) if moving >> i & 1), 0)
    flipped = cache(lambda bits: base + (inside ^ bits * size))

    def address(register: int) -> Int:
        atom, within = shared.split_offset(window.in_buffer(positions.layout.held[register]))
        return flipped(within & reach) + (atom + (within & ~reach)) * size

    return address
