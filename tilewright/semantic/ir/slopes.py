"""The derivative of each formula that takes and gives floats. Ties and kinks are as in PyTorch.

A rule takes the builder, the result's gradient `d`, the result `r` and the operands, and returns the operands'
gradients. Narrow floats come widened to `f32`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from tilewright.semantic.ir.core import Value
from tilewright.semantic.ir.formulas import DIRECTED_CASTS
from tilewright.semantic.ir.formulas import Formula as F
from tilewright.semantic.ir.traits import Gradients

if TYPE_CHECKING:
    from tilewright.semantic.ir.algebra import Algebra

_LN2 = math.log(2)


def _quotient(b: Algebra, d: Value, r: Value, x: Value, y: Value) -> Gradients:
    """Dividing first keeps `d / y` and `r` apart, whose product `r / y` alone may underflow."""
    shared = b.times(d, r) if b.number(x) == 1 else b.over(d, y)
    return [shared, b.apply(F.NEG, b.times(shared, r))]


def _extreme(loses: F, b: Algebra, d: Value, r: Value, x: Value, y: Value) -> Gradients:
    shared = b.where(b.apply(F.EQ, x, y), b.mul(d, 0.5), d)
    return [b.where(b.apply(loses, x, y), 0, shared), b.where(b.apply(loses, y, x), 0, shared)]


def _magnitude(b: Algebra, d: Value, r: Value, x: Value) -> Gradients:
    return [b.where(b.apply(F.GT, x, 0), d, b.where(b.apply(F.LT, x, 0), b.apply(F.NEG, d), 0))]


def _power(b: Algebra, d: Value, r: Value, x: Value, y: Value) -> Gradients:
    by_base = b.where(b.apply(F.EQ, y, 0), 0, b.mul(y, b.apply(F.POW, x, b.apply(F.SUB, y, 1))))
    is_flat = b.apply(F.AND, b.apply(F.EQ, x, 0), b.apply(F.GE, y, 0))
    return [b.times(d, by_base), b.times(d, b.where(is_flat, 0, b.mul(r, b.apply(F.LOG, x))))]


def _bell(b: Algebra, x: Value) -> Value:
    return b.mul(b.apply(F.EXP, b.apply(F.NEG, b.mul(x, x))), 2 / math.sqrt(math.pi))


SLOPES: dict[F, Callable[..., Gradients]] = {
    F.ADD: lambda b, d, r, x, y: [d, d],
    F.SUB: lambda b, d, r, x, y: [d, b.apply(F.NEG, d)],
    F.MUL: lambda b, d, r, x, y: [b.times(d, y), b.times(d, x)],
    F.DIV: _quotient,
    F.DIV_BROADCAST: _quotient,
    F.NEG: lambda b, d, r, x: [b.apply(F.NEG, d)],
    F.ABS: _magnitude,
    F.FMA: lambda b, d, r, x, y, z: [b.times(d, y), b.times(d, x), d],
    F.MAXIMUM: partial(_extreme, F.LT),
    F.MINIMUM: partial(_extreme, F.GT),
    F.WHERE: lambda b, d, r, chooses, x, y: [None, b.where(chooses, d, 0), b.where(chooses, 0, d)],
    **dict.fromkeys([F.CAST, *DIRECTED_CASTS], lambda b, d, r, x: [d]),
    **dict.fromkeys([F.FLOOR, F.CEIL, F.TRUNC, F.ROUND], lambda b, d, r, x: [None]),
    F.BITCAST: lambda b, d, r, x: [None],  # It is refused where a wanted gradient would come this way.
    F.FMOD: lambda b, d, r, x, y: [d, b.times(d, b.apply(F.NEG, b.apply(F.TRUNC, b.apply(F.DIV, x, y))))],
    F.SQRT: lambda b, d, r, x: [b.over(d, b.mul(r, 2))],
    F.RSQRT: lambda b, d, r, x: [b.mul(b.times(b.times(b.times(d, r), r), r), -0.5)],
    F.EXP: lambda b, d, r, x: [b.times(d, r)],
    F.EXP2: lambda b, d, r, x: [b.times(d, b.mul(r, _LN2))],
    F.EXPM1: lambda b, d, r, x: [b.times(d, b.apply(F.EXP, x))],
    F.LOG: lambda b, d, r, x: [b.over(d, x)],
    F.LOG2: lambda b, d, r, x: [b.over(d, b.mul(x, _LN2))],
    F.LOG1P: lambda b, d, r, x: [b.over(d, b.add(x, 1))],
    F.SIN: lambda b, d, r, x: [b.times(d, b.apply(F.COS, x))],
    F.COS: lambda b, d, r, x: [b.times(d, b.apply(F.NEG, b.apply(F.SIN, x)))],
    **dict.fromkeys([F.TANH, F.TANH_APPROX], lambda b, d, r, x: [b.times(d, b.apply(F.SUB, 1, b.mul(r, r)))]),
    F.ERF: lambda b, d, r, x: [b.times(d, _bell(b, x))],
    F.POW: _power,
}
