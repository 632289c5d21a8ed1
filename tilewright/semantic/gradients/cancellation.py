"""Stops the gradient at a maximum that cancels, as the one that a softmax subtracts does.

If it grew, each later value must be seen to grow or scale in step, and no result to change.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from math import inf, log, prod

from tilewright.lang.records import record
from tilewright.semantic.gradients.context import Context, Strategy
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Op, Region, Value
from tilewright.semantic.ir.formulas import Formula as F
from tilewright.semantic.ir.ops.values import constant_of, one_formula

_EXPONENTIALS, _LOGARITHMS = {F.EXP: 1, F.EXP2: log(2)}, {F.LOG: 1, F.LOG2: log(2)}


@record
class _Change:
    """For a growth of `t`, a value gains `rate * t`, or if it `scales` is multiplied by `exp(rate * t)`."""

    axes: tuple[int, ...]
    """Where the maximum's own axes of more than one element are now, in their order."""
    rate: float = 1
    factors: tuple[Value, ...] = ()
    """Scalars that multiply the rate."""
    scales: bool = False


class _Matters(Exception):
    """Its argument is the op where the change is lost sight of."""


def stop_cancelled(cx: Context, body: Region, active: Collection[Value]) -> None:
    """What is made of a maximum alone may cancel in its place, as `where(top == -inf, 0, top)` does."""
    places = {op: region for region in body.regions() for op in region.ops}
    maxima, reasons = dict[Value, Op](), dict[Op, Op | None]()
    for op in list(body.walk()):
        if isinstance(op, ops.Reduce) and one_formula(op.combiner) in (F.MAXIMUM, F.MINIMUM):
            maximum = maxima.get(op.inputs[0], op)
        elif isinstance(op, ops.Elementwise | ops.Reshape | ops.StopGradient) and maxima.keys() & op.operands:
            maximum = next(maxima[x] for x in op.operands if x in maxima)
        else:
            continue
        if op.result not in active or prod(op.result.shape) > prod(maximum.result.shape):
            continue
        try:
            _follow(body, op.result)
        except _Matters as found:
            maxima[op.result] = maximum
            reasons.setdefault(maximum, found.args[0])
        else:
            mark, siblings = ops.StopGradient((op.result,), span=op.span), places[op].ops
            body.substitute({op.result: mark.result})
            siblings.insert(siblings.index(op) + 1, mark)
            reasons[maximum] = None
    for maximum, reason in reasons.items():
        if reason:
            line = reason.span.in_user_code().line
            cx.note(maximum.span, f"a gradient passes through this extreme, as it is not seen to cancel by line {line}")
        else:
            cx.note(maximum.span, "this extreme cancels, so no gradient passes through it", Strategy.CANCELLATION)


def _follow(body: Region, start: Value) -> None:
    changes = {start: _Change(_long_axes(start))}
    for op in body.walk():
        if not changes.keys().isdisjoint(op.operands) and (change := _change_of(op, changes)):
            changes[op.result] = change
    for op in body.walk():
        if any(x in changes for region in op.regions for x in region.results):
            raise _Matters(op)


def _long_axes(value: Value) -> tuple[int, ...]:
    return tuple(axis for axis, n in enumerate(value.shape) if n > 1)


def _change_of(op: Op, changes: dict[Value, _Change]) -> _Change | None:
    first = changes.get(op.operands[0])
    match op:
        case ops.Elementwise():
            return _elementwise(op, *map(changes.get, op.inputs))
        case ops.Broadcast():
            return first
        case ops.Permute() if first:
            return replace(first, axes=tuple(map(op.order.index, first.axes)))
        case ops.Reshape() if first and [n for n in op.shape if n > 1] == [n for n in op.x.shape if n > 1]:
            moved = dict(zip(_long_axes(op.x), _long_axes(op.result)))
            return replace(first, axes=tuple(moved[axis] for axis in first.axes))
        case ops.Reduce() if first and first.scales and one_formula(op.combiner) is F.ADD and op.axis not in first.axes:
            return replace(first, axes=tuple(axis - (axis > op.axis) for axis in first.axes))
        case ops.Dot() if first and first.scales and len(op.a.shape) - 1 not in first.axes:
            if op.b not in changes and constant_of(op.acc) == 0 and not op.is_scaled:
                return first
    raise _Matters(op)


def _elementwise(
    op: ops.Elementwise, a: _Change | None, b: _Change | None = None, c: _Change | None = None
) -> _Change | None:
    formula, one = op.formula, a or b or c
    assert one
    if formula is F.CAST and op.dtype.is_float and not op.dtype.is_fp8:
        return one
    if formula in _EXPONENTIALS and not one.scales:
        return replace(one, rate=one.rate * _EXPONENTIALS[formula], scales=True)
    if formula in _LOGARITHMS and one.scales:
        return replace(one, rate=one.rate / _LOGARITHMS[formula], scales=False)
    if formula is F.WHERE and not a:
        fixed = [constant_of(x) for x, change in zip(op.inputs[1:], (b, c)) if change != one]
        if all(x in ((0,) if one.scales else (inf, -inf)) for x in fixed):
            return one
    if formula is F.MUL and not one.scales and not (a and b):
        factor = op.inputs[bool(a)]
        if (number := constant_of(factor)) is not None:
            return replace(one, rate=one.rate * number)
        if factor.is_scalar:
            return replace(one, factors=(*one.factors, factor))
    signs = {F.MUL: 1, F.DIV: -1, F.DIV_BROADCAST: -1} if one.scales else {F.ADD: 1, F.SUB: -1}
    if formula in signs and not (a and b and replace(b, rate=a.rate) != a):
        rate = (a.rate if a else 0) + (b.rate if b else 0) * signs[formula]
        return replace(one, rate=rate) if rate else None
    raise _Matters(op)
