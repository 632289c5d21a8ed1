"""Rewrites the kernel as the stage that is differentiated: equal loads are one, and every loop has a count."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tilewright.semantic.gradients.context import Context, Strategy
from tilewright.semantic.gradients.polynomials import Poly, polynomial
from tilewright.semantic.gradients.stages import Stage, Write, is_mutable, renamed_view
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Op, Value
from tilewright.semantic.ir.dataflow import LOADS_AND_CONTROL, remove_dead
from tilewright.semantic.ir.dtypes import I64
from tilewright.semantic.ir.formulas import Formula
from tilewright.semantic.ir.ops.values import constant_of, formula_of
from tilewright.semantic.ir.types import Tile


def normal_form(cx: Context, results: Sequence[Value], splits_grid: bool) -> Stage:
    """It writes only those results."""
    grid = [cx.poly_of(side) for side in cx.program.grid]
    places = [Poly() if count == 1 else Poly.of(Value(Tile(I64))) for count in grid]
    axes = {x: count for place, count in zip(places, grid) for x in place.leaves if isinstance(x, Value)}
    stage = Stage(cx.program.name, "", axes, _Normalizer(cx, results, grid, places).body, cx.program.warps)
    while splits_grid and (split := _with_digits(cx, stage)):
        stage = split
    remove_dead(stage.body, also=LOADS_AND_CONTROL)
    return stage


def is_whole_kernel(cx: Context, results: Sequence[Value]) -> bool:
    """Whether the normal form does all that the kernel does, and as fast."""
    program = cx.program
    lost = ops.Print | ops.Assert | ops.Assume | ops.FixLayout | ops.ConvertLayout | ops.Mma
    required = {x.span for x in program.requirements}
    for op in program.body.walk():
        if isinstance(op, Write) and (op.view.memory not in results or getattr(op, "ordering", "relaxed") != "relaxed"):
            return False
        if (isinstance(op, lost) and op.span not in required) or (isinstance(op, ops.Loop) and _may_leave(op)):
            return False
    return not program.resident and len(results) == sum(x.is_result for x in program.parameters)


def _may_leave(loop: ops.Loop) -> bool:
    return loop.stop is None or constant_of(loop.leave) is not False


class _Normalizer:
    def __init__(self, cx: Context, results: Sequence[Value], grid: Sequence[Poly], places: Sequence[Poly]) -> None:
        self._cx, self._results, self._grid, self._places = cx, results, grid, places
        self._b, self._renamed, self._is_counting = cx.builder(keeps_marks=True), dict[Value, Value](), False
        self._b.replay(cx.program.body, self._renamed, self._hook)
        self.body = self._b.body

    def _hook(self, op: Op) -> Sequence[Value] | None:
        b = self._b
        match op:
            case ops.Position(quantity=ops.Quantity.PROGRAM_ID):
                place = self._places[op.axis].written(b)
                place.name = place.name or op.result.name
                return [place]
            case ops.Position(quantity=ops.Quantity.NUM_PROGRAMS):
                return [self._cx.written(b, self._grid[op.axis])]
            case ops.Position():
                return [self._cx.num_sms if op.quantity is ops.Quantity.NUM_SMS else b.constant(0)]
            case ops.Print() | ops.Assert() | ops.Assume():
                return []
            case ops.Mma():
                a, other, acc = (self._renamed.get(x, x) for x in (op.a, op.b, op.acc))
                return b.emit(ops.Dot(a, other, acc, tf32=a.dtype.bits == 32, span=op.span))
            case ops.Store() | ops.Atomic():
                if op.view.memory in self._results and not self._is_counting:
                    b.copy(op, self._renamed)
                # An atomic's result becomes a load, so that it is reported if the backward pass needs it.
                view, zero = renamed_view(op.view, self._renamed), b.constant(0, op.view.dtype)
                assert is_mutable(view)
                return b.emit(ops.Load(view, zero, span=op.span)) if op.results else []
            case ops.Loop():
                return self._loop(op)
            case ops.CustomGradient():
                return self._custom(op)
        return None

    def _custom(self, op: ops.CustomGradient) -> Sequence[Value]:
        """The rule is normalized too, since it may ask for the block's position, or loop."""
        b, renamed = self._b, self._renamed
        rule = replace(op.rule, arguments=[Value(x.type) for x in op.rule.arguments], ops=[])
        with b.inside(rule):
            renamed.update(zip(op.rule.arguments, rule.arguments))
            rule.results = b.replay(op.rule, renamed, self._hook)
        values, inputs = (tuple(renamed.get(x, x) for x in each) for each in (op.values, op.inputs))
        return b.emit(ops.CustomGradient(values, inputs, rule, span=op.span))

    def _loop(self, op: ops.Loop) -> Sequence[Value]:
        """One that may end early runs twice: first to count its iterations."""
        b, renamed = self._b, self._renamed
        start, step, *initial = (renamed.get(x, x) for x in (op.start, op.step, *op.initial))
        count = op.stop and b.apply(Formula.SUB, renamed.get(op.stop, op.stop), start)
        count = count if not count or constant_of(step) == 1 else b.apply(Formula.CEIL_DIV, count, step)
        names = [f"{op.counter.name or 'loop'}_step", *(x.name for x in op.body.arguments[1:])]

        def body(index: Value, *carried: Value) -> list[Value]:
            counter = b.add(start, b.mul(index, step))
            counter.name = op.counter.name if counter is index else counter.name or op.counter.name
            renamed.update(zip(op.body.arguments, (counter, *carried)))
            return b.replay(op.body, renamed, self._hook)

        if _may_leave(op):
            was_counting, self._is_counting = self._is_counting, True
            zero, one = b.constant(0), b.constant(1)
            trips = b.loop(
                (zero, count, one),
                [*initial, zero],
                lambda index, *carried: [*body(index, *carried[:-1]), b.add(index, 1)],
                [*names, "iterations"],
            )[-1]
            count, self._is_counting = b.apply(Formula.MINIMUM, count, trips) if count else trips, was_counting
        assert count
        return b.repeat(count, initial, lambda *arguments: body(*arguments)[1:], names, like=op)


def _with_digits(cx: Context, stage: Stage) -> Stage | None:
    """Makes two axes of one whose position is divided by a factor of its count, as in `pid // n` and `pid % n`."""
    digits = [op for op in stage.body.walk() if formula_of(op) in (Formula.FLOOR_DIV, Formula.MOD)]
    for op in digits:
        axis, divisor = op.operands
        if axis in stage.axes and divisor.is_scalar and cx.is_on_host(divisor):
            base = polynomial(divisor)
            if base != 1 and cx.bounds({}).at_least(base, 0) and (quotient := stage.axes[axis].divided(base)):
                break
    else:
        return None
    b, high, low = cx.builder(keeps_marks=True), Value(Tile(I64)), Value(Tile(I64))
    found = {x: high if formula_of(x) is Formula.FLOOR_DIV else low for x in digits if x.operands == [axis, divisor]}
    for digit, place in found.items():
        place.name = place.name or digit.result.name
    whole = cx.written(b, Poly.of(high) * base + Poly.of(low))
    b.replay(stage.body, {axis: whole}, lambda op: [found[op]] if op in found else None)
    parts = ({low: base, high: quotient} if x is axis else {x: count} for x, count in stage.axes.items())
    cx.note(op.span, "the quotient and the remainder are taken as two axes of the grid", Strategy.GRID_DIGITS)
    return replace(stage, axes={x: count for part in parts for x, count in part.items()}, body=b.body)
