"""Chooses how each gradient is summed, and rewrites the atomics of the reversed kernel to that."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial, reduce

from tilewright.lang import limits
from tilewright.semantic.gradients import finishing
from tilewright.semantic.gradients.context import NOMINAL_SMS, Context, Strategy
from tilewright.semantic.gradients.exchange import Exchange, Exchanger
from tilewright.semantic.gradients.fixed_point import FixedPoint
from tilewright.semantic.gradients.footprints import Footprint, footprint
from tilewright.semantic.gradients.polynomials import Poly, call, product
from tilewright.semantic.gradients.stages import Nest, Stage, Write, is_mutable, renamed_view, value_of
from tilewright.semantic.gradients.tiling import waits_for_loads, warps_for
from tilewright.semantic.gradients.windows import Cut
from tilewright.semantic.gradients.workspace import digits_of, flattened
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Op, Value
from tilewright.semantic.ir.dtypes import BOOL, I64
from tilewright.semantic.ir.formulas import Formula
from tilewright.semantic.ir.types import Tile
from tilewright.semantic.ir.views import Index, View

_ENOUGH_BLOCKS = 4 * NOMINAL_SMS
_ATOMIC_COST = 3
"""What an atomic costs, in stores of as many bytes. The other costs are bytes of traffic too."""


@dataclass(eq=False)
class _Sum:
    gradient: Value
    total: Value
    """The tensor that the atomics add to."""
    writes: list[Write]
    sharers: list[Value] = field(default_factory=list)
    """The axes of the grid along which blocks add to the same elements."""
    apart: Footprint | None = None
    """Set if the writes meet only along those axes."""
    is_exchanged: bool = False
    fixed: FixedPoint | None = None
    is_in_registers: bool = False
    """A block goes through several of the sharers, and writes once."""
    target: Value | None = None


def accumulate(
    cx: Context, main: Stage, gradients: Mapping[Value, Value], deterministic: bool, rewrites: bool
) -> list[Stage]:
    """`gradients` has the final tensor for each that the stage adds to. Returns the stages that write those."""
    nest, writes = Nest(cx, main), main.writes
    sums = [_Sum(d, total, [x for x in writes if x.view.memory is total]) for total, d in gradients.items()]
    sums = [x for x in sums if x.writes]
    for each in sums if rewrites else ():
        _find_footprint(cx, nest, each)
    joined, parts = _coarsening(cx, nest, sums) if rewrites else ([], 1)
    for each in sums:
        each.is_in_registers = bool(joined) and _can_wait(nest, each) and set(joined) <= set(each.sharers)
    exchanged, cuts = _exchanges(cx, nest, [x for x in sums if rewrites and not x.is_in_registers], deterministic)
    own = [x for x in sums if not x.is_exchanged]
    for each in own:
        if deterministic and not each.apart:
            each.fixed = FixedPoint(cx, each.gradient)
    rewriter = _Rewriter(cx, main, sums, joined, parts, cuts)
    stages = [rewriter.stage(), *exchanged]
    stages[0].drop(lambda write: False)
    stages[0].warps = warps_for(cx, stages[0])
    if any(x.fixed for x in own):
        stages.append(replace(_second_pass(cx, main, sums), warps=stages[0].warps))
    return stages + [stage for each in own for stage in _finished(cx, each)]


def _find_footprint(cx: Context, nest: Nest, each: _Sum) -> None:
    used = frozenset().union(*(nest.depends(x) for write in each.writes for x in write.view._operands))
    each.sharers = [x for x in nest.variables(()) if x not in used]
    extents = cx.extents[each.gradient]
    if not each.sharers or len(extents) < limits.TILE_RANK:
        each.apart = footprint(nest, each.writes, extents, set(each.sharers), trims=True)


def _bytes(nest: Nest, each: _Sum) -> int:
    return sum(value_of(x).type.bytes * nest.runs(nest.variables(nest.paths[x])) for x in each.writes)


def _can_wait(nest: Nest, each: _Sum) -> bool:
    return bool(each.apart and each.sharers) and not any(nest.paths[x] for x in each.writes)


def _coarsening(cx: Context, nest: Nest, sums: Sequence[_Sum]) -> tuple[list[Value], int]:
    """The axes that blocks loop over, to sum in registers or to load ahead, and how many blocks share those out."""
    if heaviest := max((x for x in sums if _can_wait(nest, x)), key=lambda x: _bytes(nest, x), default=None):
        others = nest.runs(x for x in nest.stage.axes if x not in heaviest.sharers)
        parts = max(1, _ENOUGH_BLOCKS // others)
        if nest.runs(heaviest.sharers) >= 2 * parts:
            return heaviest.sharers, parts
    elif waits_for_loads(nest.stage) and nest.runs(nest.stage.axes) >= 2 * _ENOUGH_BLOCKS:
        text = "a block fills its SM, so it takes several in turn, and loads the next one's tiles ahead"
        cx.note(cx.program.span, text, Strategy.COARSENING)
        return nest.variables(()), _ENOUGH_BLOCKS
    return [], 1


def _cost_in_place(cx: Context, nest: Nest, each: _Sum, deterministic: bool) -> int:
    """Chooses between partial sums and atomics. Where the parts have no gaps, they are never much dearer."""
    size = cx.bytes_of(each.total)
    atomics = (_ATOMIC_COST * _bytes(nest, each) + 2 * size) * (3 if deterministic else 1)
    if each.apart:
        parts = (2 if each.apart.is_whole else 3) * size * nest.runs(each.sharers)
        if each.apart.is_whole or parts < atomics:
            return parts
    each.apart = None
    return atomics


def _exchanges(cx: Context, nest: Nest, sums: Sequence[_Sum], deterministic: bool) -> tuple[list[Stage], list[Cut]]:
    """Gives kernels of their own to the gradients for which that is cheaper. Returns those, and what they load."""
    by_gradient, exchanger, chosen = {x.gradient: x for x in sums}, Exchanger(cx, nest), list[Exchange]()
    shared = [x for x in sums if x.sharers or not x.apart]
    costs = {x.gradient: _cost_in_place(cx, nest, x, deterministic) for x in shared}
    for found in exchanger.find({x.gradient: x.writes for x in shared}):
        if found.cost < sum(costs[x] for x in found.gradients):
            chosen.append(found)
        else:
            exchanger.refusals |= dict.fromkeys(found.gradients, "it would move more bytes")
    stages = [stage for found in chosen for stage in found.stages]
    cuts = exchanger.cuts_of(stages)
    for each in (x for x in sums if cuts and x not in shared and not x.writes[1:]):
        lighter = exchanger.apart_from_carries(each.gradient, each.writes[0], cuts)
        if lighter and exchanger.cuts_of(stages + lighter.stages) == cuts:
            chosen.append(lighter)
            stages += lighter.stages
    for found in chosen:
        names = " and ".join(f"`{x.name}`" for x in found.gradients)
        span = by_gradient[found.gradients[0]].writes[0].span
        cx.note(span, f"a kernel of its own sums {names}, with a block for each tile", Strategy.EXCHANGE)
        for strategy, text in found.notes.items():
            cx.note(span, f"in the kernel for {names}, {text}", strategy)
        for gradient in found.gradients:
            by_gradient[gradient].is_exchanged = True
    for gradient, why in exchanger.refusals.items():
        cx.note(by_gradient[gradient].writes[0].span, f"`{gradient.name}` gets no kernel of its own: {why}")
    cx.covered |= {x.view.memory for stage in stages for x in stage.writes}
    return stages, cuts


class _Rewriter:
    def __init__(
        self, cx: Context, main: Stage, sums: Sequence[_Sum], joined: list[Value], parts: int, cuts: Sequence[Cut]
    ) -> None:
        self._cx, self._main, self._joined, self._parts = cx, main, joined[::-1], parts
        self._b, self._renamed, self._cuts = cx.builder(), dict[Value, Value](), cuts
        self._arguments = {x.ops[0]: x.arguments for x in main.body.regions() if x.ops}
        self._sums = {write: each for each in sums for write in each.writes}
        self._part, self._waiting = Value(Tile(I64), "part"), dict[Write, Value]()
        self._counts = {**main.axes, self._part: Poly.of(parts)}
        for each in sums:
            if each.is_in_registers:
                each.sharers = [x for x in each.sharers if x not in joined] + [self._part] * (parts > 1)
            if not each.is_exchanged:
                self._allocate(each)

    def _allocate(self, each: _Sum) -> None:
        cx, gradient, span = self._cx, each.gradient, each.writes[0].span
        name = f"`{gradient.name}`"
        if each.is_in_registers:
            cx.note(span, f"each block takes several in turn, and sums {name} in registers", Strategy.COARSENING)
        if not each.apart:
            each.target = gradient if gradient.dtype is each.total.dtype else each.total
        elif each.sharers:
            extents = [product(self._counts[x] for x in each.sharers), *cx.extents[gradient]]
            each.target = cx.tensor(f"{gradient.name}_parts", each.total.dtype, extents)
            cx.note(
                span, f"blocks share {name}, so they store partial sums, which a kernel adds up", Strategy.PARTIAL_SUMS
            )
        else:
            each.target, zeros = gradient, "" if each.apart.is_whole else ", over zeros in case they leave gaps"
            cx.note(span, f"no two blocks or iterations meet in {name}, so they store it{zeros}", Strategy.STORE)
        (cx.covered if each.apart and each.apart.is_whole else cx.zeroed).add(each.target)

    def stage(self) -> Stage:
        cx, b, main, joined = self._cx, self._b, self._main, self._joined
        names = [f"`{x.gradient.name}`" for x in dict.fromkeys(self._sums.values()) if not x.is_exchanged]
        doc = f"Goes back through the kernel, for {', '.join(names) or 'what the next kernels read'}."
        if not joined:
            b.replay(main.body, self._renamed, self._hook)
            return replace(main, doc=doc, body=b.body)
        waiting = [write for write, each in self._sums.items() if each.is_in_registers]
        counts, first = [main.axes[x] for x in joined], Poly.of(self._part if self._parts > 1 else 0)

        def block(turn: Value, *totals: Value) -> list[Value]:
            places = digits_of(cx, b, (first + Poly.of(turn) * self._parts).written(b), counts)
            for axis, place in zip(joined, places):
                self._renamed[axis], place.name = place, place.name or axis.name
            self._waiting = dict(zip(waiting, totals))
            b.replay(main.body, self._renamed, self._hook)
            return list(self._waiting.values())

        turns = cx.written(b, call(Formula.CEIL_DIV, product(counts) - first, self._parts))
        zeros = [b.constant(0, value_of(x).dtype, x.view.shape) for x in waiting]
        totals = b.repeat(turns, zeros, block, ["turn", *(self._sums[x].total.name for x in waiting)])
        for write, total in zip(waiting, totals):
            self._store(write, total)
        axes = {x: count for x, count in main.axes.items() if x not in joined}
        return replace(
            main, doc=doc, axes=axes | ({self._part: self._counts[self._part]} if first != 0 else {}), body=b.body
        )

    def _keep(self, values: Sequence[Value]) -> None:
        """Stores those that are cut. If a table leaves out an axis of the grid, only its first block does."""
        b = self._b

        def new(value: Value) -> Value:
            return self._renamed.get(value, value)

        for cut in (x for x in self._cuts if x.value in values):
            others = [x for x in self._main.axes if x not in (*cut.leading, *cut.along.values())]
            tests = [b.apply(Formula.EQ, new(x), 0) for x in others] or [b.constant(True, BOOL)]
            b.branch(reduce(partial(b.apply, Formula.AND), tests), partial(cut.store, b, new), list)

    def _hook(self, op: Op) -> Sequence[Value] | None:
        self._keep(self._arguments.get(op, []))
        if not isinstance(op, Write) or op not in self._sums:
            self._renamed.update(zip(op.results, results := self._b.copy(op, self._renamed, self._hook)))
            self._keep(op.results)
            return results
        b, each = self._b, self._sums[op]
        value, mask = (x and self._renamed.get(x, x) for x in (value_of(op), op.mask))
        assert value
        if each.apart and not each.is_exchanged:
            value = b.broadcast(b.where(mask, value, 0), value.shape) if mask else value
            if each.is_in_registers:
                self._waiting[op] = b.add(self._waiting[op], value)
            else:
                self._store(op, value)
        elif each.fixed:
            each.fixed.measure(b, renamed_view(op.view, self._renamed), value, mask)
        elif each.target:
            view = replace(renamed_view(op.view, self._renamed), memory=each.target)
            b.emit(ops.Atomic(ops.AtomicKind.ADD, view, (value,), mask, span=op.span))
        return op.results

    def _store(self, write: Write, value: Value) -> None:
        cx, b, each = self._cx, self._b, self._sums[write]
        assert each.apart and each.target
        view = self._cut_off(renamed_view(write.view, self._renamed), each.apart.ends[write])
        digits, counts = [self._renamed.get(x, x) for x in each.sharers], [self._counts[x] for x in each.sharers]
        view = finishing.like(cx, b, each.target, view, [Index(flattened(cx, b, digits, counts))] if digits else [])
        b.emit(ops.Store(view, b.cast(value, view.dtype), span=write.span))

    def _cut_off(self, view: View, ends: Mapping[int, Poly]) -> View:
        b, indices = self._b, list(view.indices)
        for at, end in ends.items():
            if end != self._cx.extents[view.memory][at]:
                high, old = self._cx.written(b, end), indices[at].high
                indices[at] = replace(indices[at], high=b.apply(Formula.MINIMUM, old, high) if old else high)
        return replace(view, indices=tuple(indices))


def _second_pass(cx: Context, main: Stage, sums: Sequence[_Sum]) -> Stage:
    b, renamed, fixed = cx.builder(), dict[Value, Value](), {x.total: x.fixed for x in sums}

    def hook(op: Op) -> Sequence[Value] | None:
        if not isinstance(op, Write) or is_mutable(op.view):
            return None
        if found := fixed.get(op.view.memory):
            value, mask = renamed.get(value_of(op), value_of(op)), op.mask and renamed.get(op.mask, op.mask)
            found.add(b, renamed_view(op.view, renamed), value, mask)
        return op.results

    b.replay(main.body, renamed, hook)
    return replace(main, name="units", doc="Goes back again, and adds each term as a whole number.", body=b.body)


def _finished(cx: Context, each: _Sum) -> list[Stage]:
    name, span = f"`{each.gradient.name}`", each.writes[0].span
    assert each.target
    if each.fixed:
        cx.note(
            span, f"{name} is summed by integer atomics in two passes, for the same bits each run", Strategy.FIXED_POINT
        )
        return [each.fixed.finish()]
    if each.apart:
        return [finishing.summation(cx, each.gradient, each.target)] if each.sharers else []
    cx.note(span, f"blocks or iterations may meet in {name}, so it is summed by atomics", Strategy.ATOMICS)
    return [] if each.target is each.gradient else [finishing.conversion(cx, each.gradient, each.target)]
