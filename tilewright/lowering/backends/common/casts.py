"""The conversions between dtypes that GPUs do alike, each with one rounding."""

from __future__ import annotations

from collections.abc import Callable

from mlir.dialects import arith

from tilewright.lowering.backends.common.formulas import cast_integer, compare, intrinsic
from tilewright.lowering.backends.common.packing import reinterpret
from tilewright.lowering.backends.common.scalars import Int, Scalar, constant, integer, type_of
from tilewright.semantic.ir.dtypes import BF16, BOOL, F8E5M2, F16, F32, F64, I8, U8, DType

_F32_FRACTION_BITS, _F32_BIAS = 23, 127


def widens_in_pairs(source: DType, dtype: DType) -> bool:
    return source in (I8, U8) and dtype in (F16, BF16)


def cast_one(x: Scalar, source: DType, dtype: DType, to_single: Callable[[Scalar, DType], Scalar]) -> Scalar:
    """Neither dtype is fp8. `to_single` rounds to odd in `f32`, so that rounding again does no harm."""
    kind = type_of(dtype)
    if dtype.is_float and dtype.bytes < F32.bytes:
        return arith.truncf(kind, to_single(x, source))
    if source.is_float and source.bytes < F32.bytes:
        x, source = arith.extf(type_of(F32), x), F32
    if source is dtype:
        return x
    if not source.is_float:
        return cast_integer(x, source, dtype)
    if dtype is BOOL:
        return compare("UNE", x, constant(0, source)).value
    if dtype.is_integer:
        return intrinsic("fptosi.sat" if dtype.is_signed else "fptoui.sat", kind, x)
    return (arith.extf if dtype is F64 else arith.truncf)(kind, x)


def decode_fp8(x: Scalar, source: DType) -> Scalar:
    """Converts fp8 to `f16`. e5m2 is its top byte. e4m3, shifted into the same fields, reads 256 times too small."""
    bits, half = Int.of(x).to(16), type_of(F16)
    if source is F8E5M2:
        return reinterpret((bits << 8).value, half)
    size = bits & 0x7F
    scaled = arith.mulf(reinterpret(((bits & 0x80) << 8 | size << 7).value, half), constant(256, F16))
    return size.equals(0x7F).select(constant(float("nan"), F16), scaled)


def encode_fp8(x: Scalar, dtype: DType) -> Scalar:
    """Normal results are rounded on the bits. Adding a power of two makes the hardware round the denormal ones."""
    word, dropped = Int(reinterpret(x, integer(32))), _F32_FRACTION_BITS - dtype.mantissa_bits
    least = 1 - (bias := (1 << 6 - dtype.mantissa_bits) - 1)
    size = word & 0x7FFFFFFF
    clamped = size.minimum(Int(reinterpret(constant(dtype.largest, F32), integer(32))))
    rounded = (clamped + (1 << dropped - 1) - 1 + (clamped >> dropped & 1)) >> dropped
    normal = rounded - (_F32_BIAS - bias << dtype.mantissa_bits)
    shifted = arith.addf(reinterpret(clamped.value, x.type), constant(2.0 ** (least + dropped), F32))
    is_small = clamped.less(_F32_BIAS + least << _F32_FRACTION_BITS)
    code = is_small.choose(Int(reinterpret(shifted, integer(32))) & 0x7F, normal)
    return (size.at_most(0x7F800000).choose(code, Int(0x7F)) | word >> 24 & 0x80).to(8).value
