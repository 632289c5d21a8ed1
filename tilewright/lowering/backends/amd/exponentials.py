"""Exponentials, logarithms and powers by polynomials, for `f64` and wherever an instruction is not accurate enough."""

from __future__ import annotations

import math
from fractions import Fraction

from tilewright.lowering.backends.amd.coefficients import ATANH, EXP, LN2, LOG1P, parts
from tilewright.lowering.backends.amd.reals import Real, exact_product, exact_sum
from tilewright.lowering.backends.common.scalars import Int

LOG2_E = float(1 / LN2)


def _within(x: Real, limit: float) -> Real:
    """Clamps `x` to [-limit, limit]. NaN passes through."""
    return x.unless(abs(x) > limit, x.like(limit).with_sign_of(x))


def _exp_tail(head: Real, low: Real) -> Real:
    """exp(head + low) - 1 - head, for a sum of at most ln(2) / 2."""
    r = head + low
    return (r * r).fma(r.polynomial(EXP(r.dtype)), low)


def _split_exp(x: Real, low: Real | float = -0.0) -> tuple[Int, Real, Real]:
    """exp(x + low) as 2**power * (1 + head + tail). The head has no rounding error."""
    whole, power = x.nearest(LOG2_E)
    ln2, ln2_low = parts(LN2, x.dtype)
    head = whole.fma(-ln2, x)
    return power, head, _exp_tail(head, whole.fma(-ln2_low, low))


def _exp_limit(x: Real) -> float:
    """Past this, `exp` overflows, or underflows to zero."""
    return 105 if x.is_single else 746


def exp(x: Real, low: Real | float = -0.0) -> Real:
    power, head, tail = _split_exp(_within(x, _exp_limit(x)), low)
    return (head + tail + 1).scaled(power)


def exp2(x: Real) -> Real:
    x = _within(x, 1100)
    whole, power = x.nearest(1)
    rest, (ln2, ln2_low) = x - whole, parts(LN2, x.dtype)
    head, low = exact_product(rest, ln2)
    return (head + _exp_tail(head, rest.fma(ln2_low, low)) + 1).scaled(power)


def expm1(x: Real) -> Real:
    """It computes half of the result, since 2**power may overflow where the result does not."""
    limit = 89 if x.is_single else 710
    power, head, tail = _split_exp(x.unless(x > limit, limit).unless(x < -40, -40))
    scale = x.like(0.5).scaled(power)
    return (scale.fma(tail, scale.fma(head, scale - 0.5)) * 2).unless(abs(x) < 2.0**-60, x)


def _split_log(x: Real) -> tuple[Int, Real]:
    """`x` as 2**power times a mantissa between √½ and √2."""
    mantissa, power = x.frexp()
    is_low = (mantissa < math.sqrt(0.5)).to(32)
    return power - is_low, mantissa.scaled(is_low)


def _log_tail(f: Real) -> Real:
    """log(1 + f) - f. For `f64`, a division pays: log(1 + f) is 2 atanh(s) for s = f / (2 + f), and 2s is f - sf."""
    if f.is_single:
        return f * f * f.polynomial(LOG1P(f.dtype))
    s = f / (f + 2)
    z = s * s
    return s * z.fma(z.polynomial([2 / 3, *(2 * c for c in ATANH(f.dtype))]), -f)


def _log_of_parts(power: Int, f: Real) -> Real:
    """log(2**power * (1 + f))."""
    whole, (ln2, ln2_low) = Real.of(power, f.dtype), parts(LN2, f.dtype)
    return whole.fma(ln2, f + whole.fma(ln2_low, _log_tail(f)))


def _with_log_limits(found: Real, x: Real) -> Real:
    """Corrects a logarithm of `x` where `x` is zero, negative or infinite."""
    return found.unless(x.equals(math.inf), x).unless(x < 0, math.nan).unless(x.equals(0), -math.inf)


def log(x: Real) -> Real:
    power, mantissa = _split_log(x)
    return _with_log_limits(_log_of_parts(power, mantissa - 1), x)


def log2(x: Real) -> Real:
    power, mantissa = _split_log(x)
    f, (factor, factor_low) = mantissa - 1, parts(1 / LN2, x.dtype)
    return _with_log_limits(f.fma(factor, _log_tail(f).fma(factor, f * factor_low)) + Real.of(power, x.dtype), x)


def log1p(x: Real) -> Real:
    """The rounded sum only chooses the power. The mantissa comes from `x` itself, which has all its bits."""
    total = x + 1
    power, _ = _split_log(total)
    scale = x.like(1).scaled(Int(0) - power)
    return _with_log_limits(_log_of_parts(power, x.fma(scale, scale - 1)), total).with_sign_of(x)


def _long_log(x: Real) -> tuple[Real, Real]:
    """log(x) as a sum of two floats, with about 11 more bits than one has. It is 2 atanh(s), as in `_log_tail`."""
    power, mantissa = _split_log(x)
    f, divisor = mantissa - 1, mantissa + 1
    inverse = divisor.reciprocal()
    s = f * inverse
    s_low = s.fma(divisor - 1 - mantissa, s.fma(-divisor, f)) * inverse
    z, z_low = exact_product(s, s)
    cube, cube_low = exact_product(z, s)
    third, third_low = parts(Fraction(1, 3), x.dtype)
    cubic, low = exact_product(cube, third)
    low = z_low.fma(s, cube_low).fma(third, low) + s_low.fma(z.fma(z, z), s_low)  # The slope of atanh is 1 / (1 - z).
    whole, (ln2, ln2_low) = Real.of(power, x.dtype), parts(LN2 / 2, x.dtype)
    high, lost = exact_product(whole, ln2)
    low += whole.fma(ln2_low, lost)
    for term in (s, cubic):
        high, lost = exact_sum(high, term)
        low += lost
    high, low = exact_sum(high, cube.fma(z.fma(z.polynomial(ATANH(x.dtype)), third_low), low))
    return high * 2, low * 2


def power(x: Real, y: Real) -> Real:
    """exp(y log|x|), with the special cases of C99's `pow`."""
    size = abs(x)
    high, low = _long_log(size)
    exponent, lost = exact_product(y, _with_log_limits(high, size))
    found = exp(exponent, y.fma(low, lost).unless(abs(exponent) > _exp_limit(x), 0))
    found = found.unless(y.equals(0) | size.equals(1), 1)
    half, is_fraction = y * 0.5, y.call("roundeven").differs(y)
    is_odd = ~is_fraction & half.call("roundeven").differs(half)
    return found.unless(is_odd, found.with_sign_of(x)).unless(is_fraction & (x < 0) & (x > -math.inf), math.nan)
