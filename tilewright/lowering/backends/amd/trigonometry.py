"""`sin` and `cos`. An argument becomes a number of quarter turns and an angle of about π/4 at most."""

from __future__ import annotations

from mlir.dialects import arith

from tilewright.lowering.backends.amd.coefficients import COS, PI, SIN, parts
from tilewright.lowering.backends.amd.reals import Real, exact_sum
from tilewright.lowering.backends.common.flow import branch
from tilewright.lowering.backends.common.scalars import Int, Scalar, integer
from tilewright.semantic.ir.dtypes import F64

_MODERATE_LIMIT = 2.0**20
"""Up to here, three floats hold enough of π/2 (Cody and Waite's reduction)."""


def sin(x: Real) -> Real:
    quarters, angle = _reduce(abs(x))
    return _sine(quarters, angle, x.bits)


def cos(x: Real) -> Real:
    quarters, angle = _reduce(abs(x))
    return _sine(quarters + 1, angle, x.bits.like(0))


def _sine(quarters: Int, angle: Real, sign: Int) -> Real:
    """sin(quarters * π/2 + angle), negated if the top bit of `sign` is set."""
    z, bits = angle * angle, sign.bits
    odd = (z * angle).fma(z.polynomial(SIN(z.dtype)), angle)
    found = odd.unless((quarters & 1).differs(0), z.polynomial([1, *COS(z.dtype)]))
    return found.with_bits(found.bits ^ (quarters.to(bits) << bits - 2 ^ sign) & 1 << bits - 1)


def _reduce(size: Real) -> tuple[Int, Real]:
    whole, quarters = size.nearest(float(2 / PI))
    angle = size
    for part in parts(PI / 2, size.dtype, 3):
        angle = whole.fma(-part, angle)
    moderate = [quarters.value, angle.value]
    found = branch(size > _MODERATE_LIMIT, lambda: _reduce_huge(size), lambda: moderate, [integer(32), size.value.type])
    return Int.of(found[0]), Real(found[1], size.dtype)


def _reduce_huge(size: Real) -> list[Scalar]:
    """Payne and Hanek's reduction. No `f32` is within 2**-30 quarter turns of a whole number, nor any `f64` 2**-62."""
    *lower, top = _quarter_turns(size)
    quarters = top + (1 << 29) >> 30
    high = Real.of(top - (quarters << 30), F64)
    unit, unit_low = parts(PI / 2**31, F64)
    if size.is_single:
        rest = Real.of(lower[-1], F64, signed=False).fma(2.0**-32, high)
        angle = Real(arith.truncf(size.value.type, (rest * unit).value), size.dtype)
    else:
        low = high.like(-0.0)
        for place in (1, 2, 3):
            high, lost = exact_sum(high, Real.of(lower[-place], F64, signed=False) * 2.0 ** (-32 * place))
            low += lost
        angle = high.fma(unit, high.fma(unit_low, low * unit))
    return [quarters.value, size.fma(0, angle).value]  # Infinity gives NaN.


def _quarter_turns(size: Real) -> list[Int]:
    """size * 2/π modulo 4, in words from the lowest up. The binary point is two bits from the top.

    The size is an integer times a power of two. That power picks a window of the bits of 2/π: those above it add whole
    turns, and those below it too little to matter.
    """
    count, bias, point = 3 if size.is_single else 6, 127 if size.is_single else 1023, size.fraction_bits
    table = int(2 / PI * 2 ** (bias + 1 - point + 32 * count - 2))
    window = _window(table, Int(2 * bias + 1) - (size.bits >> point).to(32), bias.bit_length(), count)
    mantissa = (size.bits & (1 << point) - 1 | 1 << point).to(64)
    product = [Int(0)] * count
    for start, digit in enumerate([mantissa] if size.is_single else [mantissa & 0xFFFFFFFF, mantissa >> 32]):
        carry = Int(0, 64)
        for place in range(start, count):
            total = digit * window[place - start].to(64) + product[place].to(64) + carry
            product[place], carry = total.to(32), total >> 32
    return product


def _window(table: int, shift: Int, shift_bits: int, count: int) -> list[Int]:
    """The lowest `count` words of `table >> shift`. Selects move whole words, so that nothing is read from memory."""
    words = [Int(table >> 32 * i & 0xFFFFFFFF) for i in range(count + (1 << shift_bits - 5))]
    for bit in reversed(range(5, shift_bits)):
        moves = (shift & 1 << bit).differs(0)
        words = [moves.choose(far, near) for near, far in zip(words, words[1 << bit - 5 :])]
    return [((high.to(64) << 32 | low.to(64)) >> (shift & 31).to(64)).to(32) for low, high in zip(words, words[1:])]
