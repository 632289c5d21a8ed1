"""Stops the gradient at a maximum that cancels, as the one that a softmax subtracts does.

If it grew, in any one iteration, each later value must be seen to grow or scale in step, and no result to change.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from math import inf, log, prod

from tilewright.lang.records import record
from tilewright.semantic.gradients.context import Context, Strategy
from tilewright.semantic.gradients.stages import Write, value_of
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Op, Region, Value, needed_by
from tilewright.semantic.ir.formulas import Formula as F
from tilewright.semantic.ir.ops.values import constant_of, formula_of, one_formula

_EXPONENTIALS, _LOGARITHMS = {F.EXP: 1, F.EXP2: log(2)}, {F.LOG: 1, F.LOG2: log(2)}
_QUOTIENTS, _EXTREMES = (F.DIV, F.DIV_BROADCAST), (F.MAXIMUM, F.MINIMUM)
_MOST_CASES = 16


@record
class _Change:
    """For a growth of `t`, a value gains `rate * t`, or if it `scales` is multiplied by `exp(rate * t)`."""

    axes: tuple[int, ...]
    """Where the maximum's own axes of more than one element are now, in their order."""
    rate: float = 1
    factors: tuple[tuple[Value, bool], ...] = ()
    """Scalars that multiply the rate, or divide it."""
    scales: bool = False


_Case = dict[Value | None, _Change | Op | None]
"""One way through the kernel. An op stands for any other change, which it caused. None is a key once `t` is added."""


class _Matters(Exception):
    """Its argument is the op after which the change does not cancel."""


def stop_cancelled(cx: Context, body: Region, find_active: Callable[[], Collection[Value]]) -> None:
    """What is made of a maximum may cancel in its place, as a running one does. Later ones are tried first."""
    places = {op: region.ops for region in body.regions() for op in region.ops}
    active, maxima, reasons = find_active(), dict[Value, Op](), dict[Op, list[Op]]()
    for op in (x for x in body.walk() if len(x.results) == 1 and x.result in active):
        sources = [maxima[x] for x in op.operands if x in maxima and prod(x.shape) >= prod(op.result.shape)]
        if isinstance(op, ops.Reduce) and one_formula(op.combiner) in _EXTREMES:
            maxima[op.result] = sources[0] if sources else op
        elif sources and (isinstance(op, ops.Mark) or formula_of(op) in (*_EXTREMES, F.WHERE, F.CAST, F.MUL)):
            maxima[op.result] = sources[-1]
    for value, maximum in reversed(maxima.items()):
        if value not in active or not value.producer:
            continue
        try:
            _Follower(value).region(body, {})
        except _Matters as found:
            reasons.setdefault(maximum, []).append(found.args[0])
        else:
            mark, siblings = ops.StopGradient((value,), span=value.producer.span), places[value.producer]
            body.substitute({value: mark.result})
            siblings.insert(siblings.index(value.producer) + 1, mark)
            active = find_active()
    for maximum in dict.fromkeys(maxima.values()):
        if maximum.result in active:
            line = max(x.span.in_user_code().line for x in reasons[maximum])
            cx.note(maximum.span, f"a gradient passes through this extreme, as it is not seen to cancel by line {line}")
        else:
            cx.note(maximum.span, "this extreme cancels, so no gradient passes through it", Strategy.CANCELLATION)


class _Follower:
    def __init__(self, start: Value) -> None:
        self._start = start

    def region(self, region: Region, case: _Case) -> list[_Case]:
        cases = [case]
        for op in region.ops:
            cases = [after for before in cases for after in self._after(op, before)]
            if len(cases) > _MOST_CASES:
                raise _Matters(op)
        return cases

    def _after(self, op: Op, case: _Case) -> list[_Case]:
        if self._start in op.results:
            return [case] if None in case else [case, case | {None: None, self._start: _Change(_long(self._start))}]
        if isinstance(op, ops.If):
            ends = [_passed(x, branch.results, op.results) for branch in op.regions for x in self.region(branch, case)]
            return [case | x for at, x in enumerate(ends) if x not in ends[:at]]
        if isinstance(op, ops.Loop):
            carried, inner = (
                op.body.arguments[1:],
                {*op.body.arguments, *(y for x in op.body.walk() for y in x.results)},
            )
            for each in (starts := [_passed(case, op.initial, carried)]):
                for end in (_passed(x, op.body.results[1:], carried) for x in self.region(op.body, case | each)):
                    end = {x: op if _has_factor_in(change, inner) else change for x, change in end.items()}
                    starts += [end] * (end not in starts)
                if len(starts) > _MOST_CASES:
                    raise _Matters(op)
            return [case | _passed(x, carried, op.results) for x in starts]
        if isinstance(op, Write) and (change := case.get(value_of(op))):
            raise _Matters(change if isinstance(change, Op) else op)
        is_stopped = isinstance(op, ops.StopGradient) and not op.through
        if not is_stopped and (changes := [change for x in needed_by(op) if (change := case.get(x))]):
            lost = next((x for x in changes if isinstance(x, Op)), None)
            change = lost or _change_of(op, *map(case.get, op.operands))  # type: ignore[arg-type]
            if change is op and isinstance(op, ops.Elementwise) and self._is_guard(op, case.get(op.inputs[-1])):
                change = case[op.inputs[-1]]
            case.update((x, change) for x in op.results if x.dtype.is_float)
        return [case]

    def _is_guard(self, op: ops.Elementwise, change: _Change | Op | None) -> bool:
        """As `where(top == -inf, 0, top)` is. One for a total of 0 is trusted only in `std`, whose row is then 0."""
        test = op.inputs[0].producer
        if op.formula is not F.WHERE or not test or formula_of(test) is not F.EQ or not isinstance(change, _Change):
            return False
        (tested, against), (_, instead, value) = test.operands, op.inputs
        is_trusted = op.span.source.builtin if change.scales else value is self._start
        return is_trusted and tested is value and _is_fixed(against, change) and constant_of(instead) is not None


def _has_factor_in(change: _Change | Op | None, values: Collection[Value]) -> bool:
    """A value of a loop's body is another number in the next iteration."""
    return isinstance(change, _Change) and any(x in values for x, _ in change.factors)


def _passed(case: _Case, sources: Sequence[Value], targets: Sequence[Value]) -> _Case:
    found: _Case = {target: case.get(source) for source, target in zip(sources, targets)}
    return found | ({None: None} if None in case else {})


def _long(value: Value) -> tuple[int, ...]:
    return tuple(axis for axis, n in enumerate(value.shape) if n > 1)


def _change_of(op: Op, first: _Change | None = None, *others: _Change | None) -> _Change | Op | None:
    match op:
        case ops.Elementwise():
            return _elementwise(op, first, *others)
        case ops.Broadcast():
            return first
        case ops.Permute() if first:
            return replace(first, axes=tuple(map(op.order.index, first.axes)))
        case ops.Reshape() if first and op.moves_only_unit_axes:
            moved = dict(zip(_long(op.x), _long(op.result)))
            return replace(first, axes=tuple(moved[axis] for axis in first.axes))
        case ops.Reduce() if first and first.scales and one_formula(op.combiner) is F.ADD and op.axis not in first.axes:
            return replace(first, axes=tuple(axis - (axis > op.axis) for axis in first.axes))
        case ops.Dot() if first and first.scales and len(op.a.shape) - 1 not in first.axes and not op.is_scaled:
            if not others[0] and (others[1] == first or constant_of(op.acc) == 0):
                return first
    return op


def _elementwise(
    op: ops.Elementwise, a: _Change | None, b: _Change | None = None, c: _Change | None = None
) -> _Change | Op | None:
    formula, one = op.formula, a or b or c
    assert one
    if formula is F.CAST and not op.dtype.is_fp8:
        return one
    if formula in _EXPONENTIALS and not one.scales:
        return replace(one, rate=one.rate * _EXPONENTIALS[formula], scales=True)
    if formula in _LOGARITHMS and one.scales:
        return replace(one, rate=one.rate / _LOGARITHMS[formula], scales=False)
    if formula is F.WHERE:
        return one if b == c or _is_fixed(op.inputs[1 + bool(b)], one) else op
    if len(op.inputs) != 2 or (a and b and replace(b, rate=a.rate) != a):
        return op
    other, divides = op.inputs[bool(a)], formula in _QUOTIENTS
    if not one.scales and not (a and b) and (formula is F.MUL or (divides and a)):
        if number := constant_of(other):
            return replace(one, rate=one.rate / number if divides else one.rate * number)
        return replace(one, factors=(*one.factors, (other, divides))) if other.is_scalar else op
    if formula in (F.ADD, F.SUB) and one.scales:
        return one if a == b or constant_of(other) == 0 else op
    if formula in ((F.MUL, *_QUOTIENTS) if one.scales else (F.ADD, F.SUB)):
        rate = (a.rate if a else 0) + (b.rate if b else 0) * (1 if formula in (F.MUL, F.ADD) else -1)
        return replace(one, rate=rate) if rate else None
    return op


def _is_fixed(value: Value, change: _Change) -> bool:
    """Whether it is a constant that the change would leave as it is."""
    return constant_of(value) in ((0,) if change.scales else (inf, -inf))
