"""The constants and polynomials of the math functions, derived on first use in decimal arithmetic of 80 digits.

Each polynomial is a weighted least-squares fit at Chebyshev nodes, which is close to the minimax one. Its coefficients
are rounded from the constant term up, and the later ones make up for the rounding of the earlier. Decimal arithmetic
gives the same result on every host.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from decimal import Context, Decimal, localcontext
from fractions import Fraction
from functools import cache
from itertools import count

from tilewright.semantic.ir.dtypes import F32, DType
from tilewright.semantic.ir.numerics import from_number

_DIGITS = Context(prec=80)
_PI_BITS = 1280
Curve = Callable[[Decimal], tuple[Decimal, Decimal]]
"""Gives a polynomial's ideal value at a point, and the weight of an error there."""


def _arctan_of_inverse(n: int) -> int:
    """The Taylor series of arctan(1 / n), in fixed point."""
    return sum((-1) ** k * ((1 << _PI_BITS) // (n ** (2 * k + 1) * (2 * k + 1))) for k in range(_PI_BITS // 4))


PI = Fraction(16 * _arctan_of_inverse(5) - 4 * _arctan_of_inverse(239), 1 << _PI_BITS)
"""Machin's formula, to enough bits to reduce the greatest `f64`."""
LN2 = Fraction(_DIGITS.ln(2))


@cache
def parts(number: Fraction, dtype: DType, length: int = 2) -> tuple[float, ...]:
    """Floats that add up to the number. Each is the nearest to what those before it leave."""
    first = float(from_number(float(number), dtype))
    return (first, *parts(number - Fraction(first), dtype, length - 1)) if length > 1 else (first,)


def _fit(curve: Curve, low: float, high: float, terms: tuple[int, int]) -> Callable[[DType], tuple[float, ...]]:
    """`terms` has the number of coefficients for `f32`, and that for `f64`."""

    @cache
    def coefficients(dtype: DType) -> tuple[float, ...]:
        size, nodes = terms[dtype is not F32], 64
        with localcontext(_DIGITS):
            moments, right = [Decimal(0)] * (2 * size), [Decimal(0)] * size
            for i in range(nodes):
                x = Decimal(f"{low + (high - low) * math.sin(math.pi * (i + 0.5) / (2 * nodes)) ** 2:.6f}")
                value, weight = curve(x)
                weighted = [weight * weight * x**n for n in range(2 * size)]
                moments = [total + term for total, term in zip(moments, weighted)]
                right = [total + term * value for total, term in zip(right, weighted)]
            rows = [[*moments[n : n + size], right[n]] for n in range(size)]  # the normal equations
            for n in reversed(range(size)):
                rows[:n] = [[a - b * row[n] / rows[n][n] for a, b in zip(row, rows[n])] for row in rows[:n]]
            found: list[float] = []
            for n, row in enumerate(rows):
                rest = row[-1] - sum(a * Decimal(known) for a, known in zip(row, found))
                found.append(float(from_number(float(rest / row[n]), dtype)))
        return tuple(found)

    return coefficients


def _series(ratio: Callable[[int], Decimal]) -> Decimal:
    """The sum of a series that starts with 1, where `ratio(n)` takes term `n - 1` to term `n`."""
    total = term = Decimal(1)
    for n in count(1):
        term *= ratio(n)
        if total + term == total:
            break
        total += term
    return total


def _erf(x: Decimal) -> Decimal:
    root_pi = (Decimal(PI.numerator) / PI.denominator).sqrt()
    return 2 * x / root_pi * (-x * x).exp() * _series(lambda n: 2 * x * x / (2 * n + 1))


def _tanh_tail(z: Decimal) -> tuple[Decimal, Decimal]:
    x = z.sqrt()
    return ((1 - 2 / ((2 * x).exp() + 1)) / x - 1) / z, z


def _log_erfc(x: Decimal, base: Decimal) -> tuple[Decimal, Decimal]:
    rest = 1 - _erf(x)
    return rest.ln() / base.ln(), rest


EXP = _fit(lambda x: ((x.exp() - 1 - x) / (x * x), abs(x)), -0.347, 0.347, (5, 11))
"""exp(x) = 1 + x + x² P(x)"""
LOG1P = _fit(lambda x: (((1 + x).ln() - x) / (x * x), abs(x)), -0.293, 0.415, (8, 21))
"""log(1 + x) = x + x² P(x)"""
ATANH = _fit(lambda z: (_series(lambda n: z * (2 * n + 3) / (2 * n + 5)) / 5, z * z), 0, 0.0295, (3, 7))
"""atanh(x) = x + x³ / 3 + x⁵ P(x²)"""
SIN = _fit(lambda z: (-_series(lambda n: -z / ((2 * n + 2) * (2 * n + 3))) / 6, z), 0, 0.69, (3, 6))
"""sin(x) = x + x³ P(x²), a little past π/4, since the reduction multiplies by a rounded 2/π"""
COS = _fit(lambda z: (-_series(lambda n: -z / ((2 * n + 1) * (2 * n + 2))) / 2, z), 0, 0.69, (4, 7))
"""cos(x) = 1 + x² P(x²)"""
TANH_NEAR_LIMIT = 0.8
TANH = _fit(_tanh_tail, 0, TANH_NEAR_LIMIT**2, (6, 14))
"""tanh(x) = x + x³ P(x²)"""
ERF_NEAR = _fit(lambda z: (_erf(z.sqrt()) / z.sqrt() - 1, Decimal(1)), 0, 1, (7, 13))
"""erf(x) = x + x P(x²), up to 1"""
ERF_FAR_SINGLE = _fit(lambda x: _log_erfc(x, Decimal(2)), 1, 4, (7, 0))
"""erf(x) = 1 - exp2(P(x)), from 1 to 4"""
ERF_FAR_DOUBLE = _fit(lambda x: _log_erfc(x + 1, Decimal(1).exp()), 0, 5, (0, 19))
"""erf(x) = 1 - exp(P(x - 1)), from 1 to 6"""
