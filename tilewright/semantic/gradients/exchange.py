"""Gives a gradient a kernel of its own, whose grid covers the gradient and whose loops were the grid.

That makes a matmul of a matmul's gradient, and a convolution of a convolution's. Its tiles are chosen here.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from math import prod

from tilewright.layouts.shapes import Shape, with_item
from tilewright.semantic.gradients import finishing
from tilewright.semantic.gradients.context import NOMINAL_SMS, Context, Strategy
from tilewright.semantic.gradients.contributions import Owner, Places, owner_of, tiled_alike
from tilewright.semantic.gradients.owned_sums import OwnedSums, Schedule, products_of
from tilewright.semantic.gradients.stages import Nest, Stage, Write, value_of
from tilewright.semantic.gradients.tiling import warps_for
from tilewright.semantic.gradients.windows import Cut, Cuts, Unmovable
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Op, Value, slice_within
from tilewright.semantic.ir.dataflow import users_in
from tilewright.semantic.ir.ops.values import constant_of
from tilewright.semantic.ir.types import Tile

_MATMULS = {16: (128 * 256, 64), 32: (128 * 128, 32), 64: (64 * 64, 16)}
"""By the bits of the operands: the elements of a good tile, and its step along the contraction."""
_LONGEST_SIDE = 256
_FEWEST_STEPS = 8
"""That a block should take, for a loop to be worth sharing out."""
_READS_PER_BYTE, _FLOPS_PER_BYTE, _BYTES_PER_ITERATION = 8, 300, 64
"""Costs are in bytes of DRAM traffic. Most loads of such a kernel come from the L2 cache."""


@dataclass(eq=False)
class Exchange:
    gradients: list[Value]
    stages: list[Stage]
    cost: int
    notes: dict[Strategy, str]


class Exchanger:
    def __init__(self, cx: Context, nest: Nest) -> None:
        self._cx, self._nest, self._cuts, self._places = cx, nest, Cuts(cx, nest), Places()
        self.refusals: dict[Value, str] = {}
        self._widened_ones: set[Value] = set()

    def find(self, writes: Mapping[Value, Sequence[Write]]) -> list[Exchange]:
        """`writes` has those of each gradient. Gradients that need the same products share a kernel."""
        groups, found = list[list[Owner]](), []
        for gradient, its in writes.items():
            try:
                alike = tiled_alike(self._cx, self._nest, its)
                owner = owner_of(self._cx, self._nest, gradient, alike, alike[0].view.shape, self._places)
                self._widened_ones |= {gradient} if alike != its else set()
            except Unmovable as reason:
                self.refusals[gradient] = str(reason)
                continue
            mates = [x for x in groups if any(self._share(owner, other) for other in x)]
            groups = [x for x in groups if x not in mates] + [[*(x for group in mates for x in group), owner]]
        for group in groups:
            try:
                found.append(self._scheduled(group))
            except Unmovable as reason:
                self.refusals |= {x.gradient: str(reason) for x in group}
        return found

    def cuts_of(self, stages: Sequence[Stage]) -> list[Cut]:
        loaded = {tensor for stage in stages for tensor in stage.loaded}
        return [x for x in self._cuts.made if x.table.tensor in loaded]

    def apart_from_carries(self, gradient: Value, write: Write, stored: Sequence[Cut]) -> Exchange | None:
        """For a gradient that a block sums alone, by products in a loop that also carries other values.

        In a kernel of its own, that loop carries nothing else, and so can count up and take shorter steps.
        """
        nest, value = self._nest, value_of(write)
        loop, users = value.producer, users_in(nest.stage.body)
        if not isinstance(loop, ops.Loop) or write.mask or len(users[value]) > 1 or constant_of(loop.step) == 1:
            return None
        at = loop.results.index(value)
        carried, following = loop.body.arguments[1 + at], loop.body.results[1 + at]
        added: list[Op] = [ops.Constant(0.0, Tile(value.dtype, value.shape), span=write.span)]
        while len(users[carried]) == 1 and isinstance(op := users[carried][0], ops.Dot) and op.acc is carried:
            added.append(replace(op, acc=added[-1].result))
            carried = op.result
        if carried is not following or users[carried] != [None] or constant_of(loop.initial[at]) != 0 or not added[1:]:
            return None
        if nest.paths[write] != nest.paths[loop]:
            return None
        added.append(inner := ops.Atomic(ops.AtomicKind.ADD, write.view, (added[-1].result,), span=write.span))
        self._cuts.stored = {x.value for x in stored}
        nest.adopt(added, (*nest.paths[loop], loop))
        with suppress(Unmovable):
            found = self._scheduled([owner_of(self._cx, nest, gradient, [inner], write.view.shape, self._places)])
            found.notes[Strategy.UNCARRIED] = "the loop carries only its sum, and counts up"
            return found
        return None

    def _share(self, a: Owner, b: Owner) -> bool:
        if a.axes != b.axes or a.contributions[1:] or b.contributions[1:]:
            return False
        (x,), (y,), paths = a.contributions, b.contributions, self._nest.paths
        is_alike = (paths[x.write], x.solved, x.zeros) == (paths[y.write], y.solved, y.zeros)
        if not is_alike or any(window.period for window in (*x.windows, *y.windows)):
            return False
        inner = [op for op in self._nest.ops if paths[op] == paths[x.write]]
        common = slice_within(inner, [value_of(x.write)]) & slice_within(inner, [value_of(y.write)])
        return any(isinstance(value.producer, ops.Dot) and value.producer in inner for value in common)

    def _stage(self, owners: Sequence[Owner], schedule: Schedule, targets: Sequence[Value] = ()) -> Stage:
        names = [str(x.gradient.name) for x in owners]
        doc = f"Each block sums all that adds to one tile of {' and '.join(f'`{x}`' for x in names)}."
        sums = OwnedSums(self._cx, self._nest, self._cuts, owners, schedule)
        return sums.stage(targets or [x.gradient for x in owners], "_".join(names), doc)

    def _scheduled(self, owners: list[Owner]) -> Exchange:
        cx, notes, first = self._cx, dict[Strategy, str](), owners[0].contributions
        if any(window.period for x in first for window in x.windows):
            notes[Strategy.SHIFTED_EXCHANGE] = (
                "its windows overlap, so each block reads the others' terms, shifted back"
            )
        if any(x.gradient in self._widened_ones for x in owners):
            notes[Strategy.WIDENING] = "a load of fewer axes counts as one of the tile that it lies in"
        schedule = Schedule()
        stage = self._stage(owners, schedule)
        if turned := _turned_products(stage):
            other = self._stage(owners, Schedule(transposes=True))
            if len(_dots(other)) <= len(_dots(stage)) and _turned_products(other) < turned:
                stage, schedule = other, Schedule(transposes=True)
                notes[Strategy.TRANSPOSITION] = "its products are made transposed, as they are used"
        terms = [products_of(value_of(x.write)) for owner in owners for x in owner.contributions]
        products = [op for each in terms for op in each or ()]
        if all(terms) and len(owners[0].shape) == 2:
            elements, depth = _MATMULS[products[0].a.dtype.bits]
            shapes = (
                [self._widened(owners[0], elements)] if len(_dots(stage)) == len(products) and not owners[1:] else []
            )
            for shape in [*shapes, None]:
                with suppress(Unmovable):
                    writes, narrow = [x.write for x in first], replace(schedule, depth=depth)
                    wide = (
                        [owner_of(cx, self._nest, owners[0].gradient, writes, shape, self._places)] if shape else owners
                    )
                    other = self._stage(wide, narrow)
                    is_retiled = len(_dots(other)) == len(_dots(stage)) and _sizes(other) != _sizes(stage)
                    if is_retiled and self._cut_bytes(other) <= self._cut_bytes(stage):
                        stage, owners, schedule = other, wide, narrow
                        (rows, inner), columns = (last := _dots(other)[-1]).a.shape[-2:], last.b.shape[-1]
                        notes[Strategy.RETILING] = f"its tiles are {rows} by {columns}, in steps of {inner}"
                        break
        finishers, cost = [], self._cost(stage, owners, products)
        if (parts := self._parts(stage)) > 1:
            targets = [
                cx.tensor(f"{x.gradient.name}_shares", value_of(first[0].write).dtype, [parts, *cx.extents[x.gradient]])
                for x in owners
            ]
            stage = self._stage(owners, replace(schedule, parts=parts), targets)
            finishers = [finishing.summation(cx, x.gradient, target) for x, target in zip(owners, targets)]
            cost += 2 * sum(map(cx.bytes_of, targets))
            notes[Strategy.SPLIT_EXCHANGE] = f"it has few tiles, so {parts} blocks share each one's loop"
        stage.warps = warps_for(cx, replace(stage, warps=4) if _dots(stage) else stage)
        return Exchange([x.gradient for x in owners], [stage, *finishers], cost, notes)

    def _widened(self, owner: Owner, elements: int) -> Shape:
        """Doubles the shorter side while there are blocks enough."""
        shape, each = owner.shape, owner.contributions
        extents = dict(zip(each[0].write.view.axes, map(self._cx.estimate, self._cx.extents[owner.gradient])))
        blocks = prod(map(self._cx.estimate, owner.axes.values()))
        while prod(shape) < elements and (2 * blocks >= 3 * NOMINAL_SMS or 4 * prod(shape) <= elements):
            axes = [at for at in (1, 0) if all(x.windows[at].variable for x in each) and shape[at] > 1]
            if not (axes := [at for at in axes if shape[at] < extents[at] and 2 * shape[at] <= _LONGEST_SIDE]):
                break
            axis = min(axes, key=shape.__getitem__)
            shape, blocks = with_item(shape, axis, 2 * shape[axis]), blocks // 2
        return shape

    def _parts(self, stage: Stage) -> int:
        nest = Nest(self._cx, stage)
        loops = [op for op in stage.body.walk() if isinstance(op, ops.Loop)]
        steps = [nest.runs(nest.variables(nest.paths[op])[len(stage.axes) :] + [op.counter]) for op in loops]
        wanted = NOMINAL_SMS * (1 if _dots(stage) else 4) // nest.runs(stage.axes)
        return min(wanted, steps[0], max(steps) // _FEWEST_STEPS) if steps else 1

    def _cut_bytes(self, stage: Stage) -> int:
        return sum(self._cx.bytes_of(x.table.tensor) for x in self.cuts_of([stage]))

    def _cost(self, stage: Stage, owners: Sequence[Owner], own: Sequence[ops.Dot]) -> int:
        """Beyond the products that any way of summing needs. Branches are taken as often as the writes ran."""
        old, nest = self._nest, Nest(self._cx, stage)

        def runs(op: Op, nest: Nest = nest) -> int:
            return nest.runs(nest.variables(nest.paths[op]))

        most = max(runs(x.write, old) for owner in owners for x in owner.contributions)
        times = {
            op: min(runs(op), most) if any(isinstance(x, tuple) for x in nest.paths[op]) else runs(op)
            for op in nest.ops
        }
        reads = sum(
            prod(op.result.shape) * op.result.dtype.bytes * n for op, n in times.items() if isinstance(op, ops.Load)
        )
        flops = sum(_flops(op) * times[op] for op in _dots(stage)) - sum(_flops(op) * runs(op, old) for op in own)
        idle = sum(runs(op) for op in times if isinstance(op, ops.If)) * _BYTES_PER_ITERATION
        written = sum(self._cx.bytes_of(x.gradient) for x in owners)
        return 2 * self._cut_bytes(stage) + written + reads // _READS_PER_BYTE + max(flops, 0) // _FLOPS_PER_BYTE + idle


def _dots(stage: Stage) -> list[ops.Dot]:
    return [op for op in stage.body.walk() if isinstance(op, ops.Dot)]


def _sizes(stage: Stage) -> list[tuple[Shape, Shape]]:
    return [(op.a.shape, op.b.shape) for op in _dots(stage)]


def _flops(op: ops.Dot) -> int:
    return 2 * prod(op.result.shape) * op.a.shape[-1]


def _turned_products(stage: Stage) -> int:
    """How many operands are the transpose of something that a product went into. Each goes through shared memory."""
    every = list(stage.body.walk())
    turned = [x for op in _dots(stage) for x in (op.a, op.b) if isinstance(x.producer, ops.Permute)]
    return sum(any(isinstance(y.producer, ops.Dot) for y in slice_within(every, [x])) for x in turned)
