"""Widens 4-bit and 8-bit numbers to `f16` or `bf16`, two to a register. `cvt` takes one, at a fraction of the rate.

`prmt` puts a byte in each half of a word, and `lop3` makes a float of some of its bits. For the byte 0x5A as two
unsigned 4-bit integers in `f16`:

    prmt    0x..5A_..5A
    lop3    0x5450_640A    64 + 5 and 1024 + 10: each exponent is the one at which the field counts in ones
    sub     0x4500_4900    5 and 10

A signed field has its top bit flipped, which adds a bias that is subtracted too. Every step is exact.
"""

from __future__ import annotations

from collections.abc import Sequence

from mlir.dialects import arith, llvm

from tilewright.lowering.backends.common.packing import byte_in_word, elements_of, vector_of, word_as_vector
from tilewright.lowering.backends.common.scalars import Int, Registers, Scalar, constant, integer
from tilewright.lowering.backends.nvidia import ptx
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.dtypes import DType
from tilewright.semantic.ir.numerics import bits_of, from_number

_BOTH_HALVES = 0x10001
_SIGN_BIT = 15


def unpack_byte(byte: Scalar, format: ops.Nibble, dtype: DType) -> Registers:
    word = _side_by_side(byte, byte)
    if format is ops.Nibble.FP4:
        return _e2m1(word, dtype)
    return _integers(word, (0, 4), 4, format is ops.Nibble.INT4, dtype)


def widen_bytes(low: Scalar, high: Scalar, source: DType, dtype: DType) -> Registers:
    """Casts two `i8` or `u8`."""
    return _integers(_side_by_side(low, high), (0, 0), 8, source.is_signed, dtype)


def _side_by_side(low: Scalar, high: Scalar) -> Int:
    """A word with one of these bytes at the bottom of each half, and anything in its other two bytes."""
    (first, i), (second, j) = byte_in_word(low), byte_in_word(high)
    return Int(ptx.compute("prmt.b32", integer(32), first.value, second.value, (i + (j + 4 << 8)).value))


def _integers(word: Int, starts: Sequence[int], bits: int, signed: bool, dtype: DType) -> Registers:
    """The integer of that many bits in each half of the word. `starts` has the lowest bit of each."""
    bias, mask = signed << bits - 1, _word([(1 << bits) - 1 << start for start in starts])
    flipped = _word([bias << start for start in starts])
    if max(starts) + bits <= dtype.mantissa_bits:
        powers = [1 << dtype.mantissa_bits - start for start in starts]
        exponents = _word([int(bits_of(from_number(power, dtype))) for power in powers])
        floats = word_as_vector(_and_xor(word, mask, exponents | flipped).value, dtype)
        return elements_of(arith.subf(floats, _constants([power + bias for power in powers], dtype)))
    # A byte does not fit in the mantissa of `bf16`. But with nothing above it, it counts in the least denormal, and
    # goes on doing so at the lowest exponent. The factor that undoes this is too large for one multiply.
    largest = _exponent_bias(dtype)
    floats = word_as_vector(_and_xor(word, mask, flipped).value, dtype)
    small = arith.mulf(floats, _constants([2.0**largest] * 2, dtype))
    rest = _constants([2.0 ** (dtype.mantissa_bits - 1 - start) for start in starts], dtype)
    return elements_of(llvm.intr_fma(small, rest, _constants([-bias] * 2, dtype))) if signed else _scaled(small, rest)


def _e2m1(word: Int, dtype: DType) -> Registers:
    """The exponent and mantissa bits go to the bottom of the dtype's exponent, where its denormals are e2m1's."""
    nibbles = (word & 0xFF) * 0x1001 & 0xF * _BOTH_HALVES
    bits = nibbles << dtype.mantissa_bits - 1 | nibbles << _SIGN_BIT - 3
    floats = word_as_vector((bits & (1 << _SIGN_BIT | 7 << dtype.mantissa_bits - 1) * _BOTH_HALVES).value, dtype)
    return _scaled(floats, _constants([2.0 ** (_exponent_bias(dtype) - 1)] * 2, dtype))


def _scaled(floats: Scalar, powers: Scalar) -> Registers:
    """The product is exact, so no result changes if it fuses with the subtraction of a zero point."""
    return elements_of(arith.mulf(floats, powers, fastmath=arith.FastMathFlags.contract))


def _and_xor(word: Int, mask: int, flipped: int) -> Int:
    """`word & mask ^ flipped`, which ptxas would make two instructions, each with one of the constants."""
    operands = [x.value for x in (word, Int(mask), Int(flipped))]
    return Int(ptx.user_text("lop3.b32 $0, $1, $2, $3, 0x6a;", [integer(32)], operands)[0])


def _exponent_bias(dtype: DType) -> int:
    return (1 << _SIGN_BIT - dtype.mantissa_bits - 1) - 1


def _word(halves: Sequence[int]) -> int:
    return halves[0] | halves[1] << 16


def _constants(numbers: Sequence[float], dtype: DType) -> Scalar:
    return vector_of([constant(number, dtype) for number in numbers])
