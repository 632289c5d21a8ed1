"""The math functions on AMD's GPUs, within the bounds that the language states, and with no library to link.

AMD's ISA guides give the `f32` instructions `rcp`, `rsq`, `log` and `exp2` an error of 1 ulp. Each takes a denormal
operand or result for zero. All other arithmetic must keep denormals, as it does by default.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from tilewright.lowering.backends.amd import coefficients, exponentials, trigonometry
from tilewright.lowering.backends.amd.exponentials import LOG2_E
from tilewright.lowering.backends.amd.reals import Real
from tilewright.lowering.backends.common.flow import repeat
from tilewright.lowering.backends.common.scalars import Int, Scalar
from tilewright.semantic.ir.dtypes import F32, DType
from tilewright.semantic.ir.formulas import Formula

_LEAST_NORMAL = 2.0**-126


def approximate(formula: Formula, inputs: Sequence[Scalar], dtype: DType) -> Scalar:
    """A function of `f32` or `f64` for which LLVM has no exact instruction."""
    return (_OF_SINGLES if dtype is F32 else _OF_DOUBLES)[formula](*(Real(x, dtype) for x in inputs)).value


def _divide(a: Real, b: Real) -> Real:
    """Only the last two multiplies depend on `a`. Both operands are scaled, so that the reciprocal is normal.

    The error of the reciprocal may count double in the quotient, so a step of Newton's method halves it.
    """
    scale = b.either(abs(b) > 2.0**96, 2.0**-32, 1).unless(abs(b) < _LEAST_NORMAL, 2.0**32)
    divisor = b * scale
    rough = divisor.reciprocal()
    refined = divisor.fma(-rough, 1).fma(rough, rough)
    return a * scale * refined.unless(refined.differs(refined), rough)  # The step gives NaN for zero and infinity.


def _rsqrt(x: Real) -> Real:
    tiny = x < _LEAST_NORMAL
    return x.scaled(tiny.choose(Int(32), Int(0))).call("amdgcn.rsq").scaled(tiny.choose(Int(16), Int(0)))


def _logarithm(x: Real, of_two: float) -> Real:
    """The logarithm whose value at 2 is `of_two`. For ln 2, the instruction's error grows to 1.39 ulp at most."""
    tiny = x < _LEAST_NORMAL
    return x.scaled(tiny.choose(Int(32), Int(0))).call("amdgcn.log").fma(of_two, x.either(tiny, -32 * of_two, 0))


def _tanh_far(x: Real) -> Real:
    """1 - 2 / (exp(2x) + 1), which cancels near zero."""
    growth = (x * (2 * LOG2_E)).call("amdgcn.exp2") if x.is_single else exponentials.exp(x * 2)
    return (growth + 1).reciprocal().fma(-2, 1)


def _tanh(x: Real) -> Real:
    size, z = abs(x), x * x
    near = (z * z.polynomial(coefficients.TANH(x.dtype))).fma(size, size)
    return near.unless(size > coefficients.TANH_NEAR_LIMIT, _tanh_far(size)).with_sign_of(x)


def _erf(x: Real) -> Real:
    """The far polynomial is used up to where `erf` rounds to 1."""
    size = abs(x)
    near = (x * x).polynomial(coefficients.ERF_NEAR(x.dtype)).fma(size, size)
    if x.is_single:
        rest = size.unless(size > 4, 4).polynomial(coefficients.ERF_FAR_SINGLE(x.dtype)).call("amdgcn.exp2")
    else:
        rest = exponentials.exp((size.unless(size > 6, 6) - 1).polynomial(coefficients.ERF_FAR_DOUBLE(x.dtype)))
    return near.unless(size > 1, -rest + 1).with_sign_of(x)


def _fmod(x: Real, y: Real) -> Real:
    """Long division of the mantissas, by a few bits fewer than a float has in each iteration.

    So each estimated quotient is off by less than 1, and the remainder, which may be negative, is exact.
    """
    (dividend, x_power), (divisor, y_power) = abs(x).frexp(), abs(y).frexp()
    inverse = divisor.reciprocal()

    def divide(carried: list[Scalar]) -> tuple[Int, list[Scalar]]:
        step = Int.of(carried[1]).minimum(x.fraction_bits - 3)
        rest, left = Real(carried[0], x.dtype).scaled(step), Int.of(carried[1]) - step
        return left.differs(0), [(rest * inverse).call("roundeven").fma(-divisor, rest).value, left.value]

    is_defined, is_small = (abs(x) < math.inf) & (abs(y) > 0), abs(x) < abs(y)
    rest = Real(repeat(is_defined & ~is_small, [dividend.value, (x_power - y_power).value], divide)[0], x.dtype)
    found = rest.unless(rest < 0, rest + divisor).scaled(y_power).with_sign_of(x)
    return found.unless(is_small, x).unless(~is_defined, math.nan)


_OF_EITHER: dict[Formula, Callable[..., Real]] = {
    Formula.EXPM1: exponentials.expm1,
    Formula.LOG1P: exponentials.log1p,
    Formula.POW: exponentials.power,
    Formula.SIN: trigonometry.sin,
    Formula.COS: trigonometry.cos,
    Formula.TANH: _tanh,
    Formula.ERF: _erf,
    Formula.FMOD: _fmod,
}
_OF_SINGLES: dict[Formula, Callable[..., Real]] = {
    **_OF_EITHER,
    Formula.DIV_BROADCAST: _divide,
    Formula.EXP2: lambda x: x.call("amdgcn.exp2"),
    Formula.LOG: lambda x: _logarithm(x, float(coefficients.LN2)),
    Formula.LOG2: lambda x: _logarithm(x, 1),
    Formula.RSQRT: _rsqrt,
    Formula.TANH_APPROX: lambda x: _tanh_far(x).unless(abs(x) < 2.0**-7, x),
}
_OF_DOUBLES: dict[Formula, Callable[..., Real]] = {
    **_OF_EITHER,
    Formula.EXP: exponentials.exp,
    Formula.EXP2: exponentials.exp2,
    Formula.LOG: exponentials.log,
    Formula.LOG2: exponentials.log2,
    Formula.RSQRT: lambda x: x.call("sqrt").reciprocal(),
    Formula.TANH_APPROX: _tanh,
}
