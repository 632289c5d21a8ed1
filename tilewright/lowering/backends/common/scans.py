"""Scans, by the levels of `plan_scan`. Each passes its runs' totals up, and gets back what precedes each run."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import partial, reduce
from itertools import pairwise
from typing import NamedTuple

from tilewright.layouts.reduction import Holder, ScanLevel, plan_scan
from tilewright.layouts.registers import RegisterLayout
from tilewright.layouts.shapes import Coordinate, powers_below, with_item
from tilewright.lowering.backends.common.context import GpuContext, emits
from tilewright.lowering.backends.common.reductions import Item, Rows, combine, select
from tilewright.lowering.backends.common.scalars import FALSE, TRUE, Int, Registers
from tilewright.semantic.ir import ops


class _Prefix(NamedTuple):
    """All that comes before an element, combined. A combiner need have no identity, so the first has none."""

    exists: Int
    item: Item


@emits(ops.Scan)
def _scan(op: ops.Scan, context: GpuContext) -> list[Registers]:
    items: list[Item] = list(zip(*(context[x] for x in op.inputs)))
    scanner = _Scanner(op, context)
    prefixes = scanner.prefixes(items, plan_scan(context.layout(op.inputs[0]), op.axis))
    return list(map(list, zip(*map(scanner.after, prefixes, items))))


class _Scanner:
    def __init__(self, op: ops.Scan, context: GpuContext) -> None:
        self._op, self._context, self._rows = op, context, Rows([x.dtype for x in op.inputs], context)
        self._combine = partial(combine, op.combiner, context=context)
        self._made: dict[tuple[_Prefix, Item], Item] = {}

    def after(self, prefix: _Prefix, item: Item) -> Item:
        """Within a thread, one element's result is the next one's prefix, and is computed once."""
        if prefix.exists.known == 0:
            return item
        if (prefix, item) not in self._made:
            self._made[prefix, item] = select(prefix.exists, self._combine(prefix.item, item), item)
        return self._made[prefix, item]

    def prefixes(self, items: Sequence[Item], levels: Sequence[ScanLevel]) -> list[_Prefix]:
        if not levels:
            return [_Prefix(FALSE, item) for item in items]
        level = levels[0]
        if level.holder is Holder.LANES:
            return self._across_lanes(items, levels)
        if level.gathering is None:
            return self._within_thread(items, level.layout, levels)
        whole, axis = level.gathering.destination, self._op.axis
        found = self._within_thread(self._rows.gathered(items, level.gathering), whole, levels)
        runs = [
            [found[whole.register_at[with_item(at, axis, at[axis] + i)]] for i in range(level.run)]
            for at in level.layout.held
        ]
        for bit in level.thread_bits:
            is_upper = (self._context.role.thread & 1 << bit).differs(0)
            runs = [[_chosen(is_upper, *pair) for pair in zip(run[1::2], run[::2])] for run in runs]
        return [prefix for (prefix,) in runs]

    def _of_runs(self, totals: dict[Coordinate, Item], levels: Sequence[ScanLevel]) -> dict[Coordinate, _Prefix]:
        held = levels[1].layout.held
        return dict(zip(held, self.prefixes([totals[at] for at in held], levels[1:])))

    def _run_of(self, at: Coordinate, level: ScanLevel) -> Coordinate:
        return with_item(at, self._op.axis, at[self._op.axis] // level.run)

    def _within_thread(
        self, items: Sequence[Item], layout: RegisterLayout, levels: Sequence[ScanLevel]
    ) -> list[_Prefix]:
        """Folds each run, and then goes over it again from its prefix. So no partial result waits in a register."""
        runs: dict[Coordinate, list[int]] = defaultdict(list)
        for at in sorted(layout.held, reverse=self._op.reverse):
            runs[self._run_of(at, levels[0])].append(layout.register_at[at])
        starts, found = {at: _Prefix(FALSE, items[run[0]]) for at, run in runs.items()}, dict[int, _Prefix]()
        if levels[1:]:
            totals = {at: reduce(self._combine, (items[i] for i in run)) for at, run in runs.items()}
            starts = self._of_runs(totals, levels)
        for at, run in runs.items():
            found[run[0]] = starts[at]
            for earlier, register in pairwise(run):
                found[register] = _Prefix(TRUE, self.after(found[earlier], items[earlier]))
        return [found[register] for register in range(len(items))]

    def _across_lanes(self, items: Sequence[Item], levels: Sequence[ScanLevel]) -> list[_Prefix]:
        """Each step doubles how far back a lane's total reaches."""
        level, lane = levels[0], self._context.role.thread & levels[0].layout.lanes - 1
        masks, flip = [1 << bit for bit in level.thread_bits], (level.run - 1) * self._op.reverse
        place = lane.mapped([1 << masks.index(x) if x in masks else 0 for x in powers_below(level.layout.lanes)]) ^ flip

        def fetched(row: Sequence[Item], source: Int) -> list[Item]:
            origin = lane & ~sum(masks) | (source ^ flip).mapped(masks)
            return self._rows.shuffled(row, origin)

        for step in powers_below(level.run):
            reaches = Int(step).at_most(place)
            items = [self.after(_Prefix(reaches, x), own) for x, own in zip(fetched(items, place - step), items)]
        within = [_Prefix(place.differs(0), x) for x in fetched(items, place - 1)]
        if not levels[1:]:
            return within
        runs = [self._run_of(at, level) for at in level.layout.held]
        starts = self._of_runs(dict(zip(runs, fetched(items, Int(level.run - 1)))), levels)
        return [self._joined(starts[at], prefix) for at, prefix in zip(runs, within)]

    def _joined(self, first: _Prefix, second: _Prefix) -> _Prefix:
        if first.exists.known == 0:
            return second
        exists = TRUE if first.exists.known else first.exists | second.exists
        return _Prefix(exists, select(second.exists, self.after(first, second.item), first.item))


def _chosen(condition: Int, then: _Prefix, otherwise: _Prefix) -> _Prefix:
    is_sure = then.exists.known == otherwise.exists.known == 1
    exists = TRUE if is_sure else condition.choose(then.exists, otherwise.exists)
    return _Prefix(exists, select(condition, then.item, otherwise.item))
