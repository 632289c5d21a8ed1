"""Sorting in registers, by a network from `layouts.sorting`. Larger sorts go to `sorting_passes`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import assert_never

from tilewright.layouts import sorting
from tilewright.layouts.registers import REGISTER_BYTES
from tilewright.layouts.sorting import THREAD_BITS, Mailboxes, Network, Passes, comparators, place_of
from tilewright.lowering.backends.common.comparators import extreme, is_padding, least_in_warp, order, padding
from tilewright.lowering.backends.common.context import GpuContext, emits
from tilewright.lowering.backends.common.packing import reinterpret
from tilewright.lowering.backends.common.positions import Positions
from tilewright.lowering.backends.common.scalars import FALSE, Int, Registers, integer, type_of
from tilewright.lowering.backends.common.sort_items import Coding, Item, choose
from tilewright.lowering.backends.common.sorting_passes import sort_in_passes
from tilewright.semantic.ir import ops

_VECTOR_WORDS = 4


@emits(ops.Sort)
def _sort(op: ops.Sort, context: GpuContext) -> list[Registers]:
    layout, dtype = context.layout(op.x), op.x.dtype
    network, with_position = op.network(layout)
    plan = op.scratch(layout, context.lowered.exchanges.largest_scratch_bytes, context.target)
    coding, positions = Coding(op, with_position), Positions(layout, context.role.thread)
    items = (
        coding.encode(Int.of(reinterpret(x, integer(dtype.bits))), positions.along(op.axis, register))
        for register, x in enumerate(context[op.x])
    )
    if isinstance(plan, Passes):
        ordered = sort_in_passes(items, plan, layout, network.result, op.axis, context)
    else:
        ordered = iter(_Slots(network, list(items), plan, context).run())
    values, origins = zip(*map(coding.decode, ordered))
    results = [[reinterpret(x.value, type_of(dtype)) for x in values], [x.value for x in origins]]
    return results[: len(op.results)]


class _Slots:
    """The items that a thread holds while it runs a network."""

    def __init__(self, network: Network, items: Sequence[Item], mailboxes: Mailboxes, context: GpuContext) -> None:
        self._network, self._mailboxes, self._context = network, mailboxes, context
        self._padding, self._thread, self._isa = padding(len(items[0])), context.role.thread, context.isa
        self._items = dict.fromkeys(network.slots, self._padding) | dict(zip(network.starts, items))
        self._boxes = [context.scratch(mailboxes.each_bytes) for _ in range(mailboxes.count)]

    def run(self) -> list[Item]:
        for step in self._network.steps:
            self._items = self._after(step)
        return [self._items[slot] for slot in self._network.ends]

    def _after(self, step: sorting.Step) -> dict[int, Item]:
        items, isa = self._items, self._isa
        match step:
            case sorting.Presort(bits):
                places, pairs = [place_of(i, bits) for i in range(1 << len(bits))], [*comparators(1 << len(bits))]
                firsts = [slot for slot in items if not slot & sum(bits)]
                order(items, ((first | places[i], first | places[j]) for first in firsts for i, j in pairs), isa)
                return items
            case sorting.Compare(flip, bit) if not flip & THREAD_BITS:
                order(items, [(slot, slot ^ flip) for slot in items if not slot & bit], isa)
                return items
            case sorting.Compare(flip, bit):
                upper, partners = self._has(bit & THREAD_BITS), self._partners([*items], flip)
                return {slot: extreme(items[slot], x, upper ^ bool(slot & bit), isa) for slot, x in partners.items()}
            case sorting.KeepLesser(flip, dropped):
                partners = self._partners([slot for slot in items if not slot & dropped], flip)
                return {slot: extreme(items[slot], x, FALSE, isa) for slot, x in partners.items()}
            case sorting.Mirror(flip, where):
                takes = self._has(where)
                return {slot: choose(takes, x, items[slot]) for slot, x in self._partners([*items], flip).items()}
            case sorting.Tournament():
                rows = [slot for slot in items if not slot & sum(step.queue)]
                return {row | slot: x for row in rows for slot, x in self._winners(row, step).items()}
            case sorting.Collect(thread, new):
                upper, partners = self._has(thread), self._partners([*items], thread)
                lowers = {slot: choose(upper, x, items[slot]) for slot, x in partners.items()}
                return lowers | {slot | new: choose(upper, items[slot], x) for slot, x in partners.items()}
        assert_never(step)

    def _has(self, bit: int) -> Int:
        return (self._thread & bit).differs(0)

    def _winners(self, row: int, step: sorting.Tournament) -> dict[int, Item]:
        queue = [self._items[row | place_of(i, step.queue)] for i in range(1 << len(step.queue))]
        lane = self._thread & sum(step.run) & THREAD_BITS
        winners = {place_of(rank, step.run) & ~THREAD_BITS: self._padding for rank in range(1 << len(step.run))}
        for rank in range(step.count):
            least, wins = least_in_warp(queue[0], self._isa, self._context.target.lanes)
            place, left = place_of(rank, step.run), step.count - rank - 1
            slot = place & ~THREAD_BITS
            winners[slot] = choose(lane.equals(place & THREAD_BITS), least, winners[slot]) if place != slot else least
            queue = [choose(wins, *pair) for pair in zip([*queue[1:], self._padding], queue[:left])]
        return winners

    def _partners(self, slots: Sequence[int], flip: int) -> dict[int, Item]:
        """For each of the slots, the item at `place ^ flip`."""
        items, threads = [self._items[slot ^ flip & ~THREAD_BITS] for slot in slots], flip & THREAD_BITS
        if threads >= self._context.target.lanes:
            words = iter(self._from_other_warp([word for item in items for word in item], threads))
            items = [tuple(next(words) for _ in item) for item in items]
        elif threads:
            fetch = partial(self._isa.shuffle, lane=Int(threads), butterfly=True)
            items = [item if is_padding(item) else tuple(Int(fetch(x.value)) for x in item) for item in items]
        return dict(zip(slots, items))

    def _from_other_warp(self, words: Sequence[Int], flip: int) -> list[Int]:
        room, width = self._mailboxes.words, min(self._mailboxes.words, _VECTOR_WORDS)
        size_bytes, stride_bytes = width * REGISTER_BYTES, self._mailboxes.threads * REGISTER_BYTES
        sent, received = [word.value for word in (*words, *[Int(0)] * (-len(words) % width))], []
        for start in range(0, len(sent), room):
            box, part = self._boxes[0], sent[start : start + room]
            own, other = (box + thread * size_bytes for thread in (self._thread, self._thread ^ flip))
            for i in range(0, len(part), width):
                self._isa.store_shared(own + i * stride_bytes, size_bytes, part[i : i + width])
            self._context.sync()
            for i in range(0, len(part), width):
                received += self._isa.load_shared(other + i * stride_bytes, size_bytes, part[i : i + width])
            self._boxes.reverse()
        return [Int(word) for word in received[: len(words)]]
