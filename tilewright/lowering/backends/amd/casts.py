"""Conversions between dtypes, each with one rounding. The hardware rounds to nearest, and the rest follow from that."""

from __future__ import annotations

from mlir import ir
from mlir.dialects import arith

from tilewright.lowering.backends.common.casts import cast_one, decode_fp8, encode_fp8
from tilewright.lowering.backends.common.formulas import compare, intrinsic
from tilewright.lowering.backends.common.packing import reinterpret
from tilewright.lowering.backends.common.scalars import Int, Scalar, constant, integer, type_of
from tilewright.semantic.ir.dtypes import BF16, F16, F32, F64, DType
from tilewright.semantic.ir.formulas import Formula
from tilewright.semantic.ir.ops import Nibble


def cast(x: Scalar, source: DType, dtype: DType) -> Scalar:
    if source is dtype:
        return x
    if source.is_fp8:
        return cast(decode_fp8(x, source), F16, dtype)
    if dtype.is_fp8:
        return encode_fp8(_to_single(x, source), dtype)
    if source.bytes == 1 and dtype is BF16:
        return _exactly(_to_single(x, source), dtype)
    return cast_one(x, source, dtype, _to_single)


def directed_cast(x: Scalar, source: DType, dtype: DType, formula: Formula) -> Scalar:
    """Rounding keeps the sign, so a step back from the nearest is one less in the bits, and a step on is one more."""
    bits, above, below = _nearest(x, source, dtype)
    back, on = bits - 1, bits + 1
    if formula is Formula.CAST_TOWARD_ZERO:
        found = bits.less(0).choose(below, above).choose(back, bits)
    elif formula is Formula.CAST_DOWN:
        found = above.choose(bits.less(0).choose(on, back), bits)
    else:
        found = below.choose(bits.less(0).choose(back, on), bits)
    return reinterpret(found.value, type_of(dtype))


def widen_nibble(nibble: Int, format: Nibble, dtype: DType) -> Scalar:
    if format is Nibble.FP4:  # At the bottom of an `f32`'s exponent, its bits read 2**126 times too small.
        tiny = reinterpret(((nibble & 7) << 22 | (nibble & 8) << 28).value, type_of(F32))
        return _exactly(arith.mulf(tiny, constant(2.0**126, F32)), dtype)
    number = (nibble ^ 8) - 8 if format is Nibble.INT4 else nibble
    return _exactly(arith.sitofp(type_of(F32), number.value), dtype)


def fence_narrowings(module: ir.Module) -> None:
    """LLVM 22 turns an `f32` product that is rounded to `f16` into `v_fma_mixlo_f16 a, b, 0`, which makes -0 positive.

    A fence hides the product, and is no instruction. Turning the feature `fma-mix-insts` off crashes LLVM on RDNA.
    """

    def fence(op: ir.Operation) -> ir.WalkResult:
        if op.name == "arith.truncf" and isinstance(op.result.type, ir.F16Type):
            with ir.InsertionPoint(op), op.location:
                op.operands[0] = intrinsic("arithmetic.fence", op.operands[0].type, op.operands[0])
        return ir.WalkResult.ADVANCE

    module.operation.walk(fence)


def _exactly(single: Scalar, dtype: DType) -> Scalar:
    """Narrows an `f32` that needs no rounding. Most chips would round to `bf16` in software."""
    if dtype is F16:
        return arith.truncf(type_of(F16), single)
    return reinterpret((Int(reinterpret(single, integer(32))) >> 16).to(16).value, type_of(BF16))


def _to_single(x: Scalar, source: DType) -> Scalar:
    """Converts to `f32`. An inexact result is rounded to odd, so that rounding it again does no harm."""
    if source is F32 or source.bytes < F32.bytes:
        return cast_one(x, source, F32, _to_single)
    bits, above, below = _nearest(x, source, F32)
    truncated = bits - bits.less(0).choose(below, above).to(32)
    return reinterpret((truncated | (above | below).to(32)).value, type_of(F32))


def _nearest(x: Scalar, source: DType, dtype: DType) -> tuple[Int, Int, Int]:
    """The bits of the nearest float of that dtype, and whether it is above `x`, or below."""
    rounded, wide = cast(x, source, dtype), F64 if source is F64 or dtype is F64 else F32
    bits, widened = Int.of(reinterpret(rounded, integer(dtype.bits))), cast(rounded, dtype, wide)
    if source.is_float:
        exact = cast(x, source, wide)
        return bits, compare("OGT", widened, exact), compare("OLT", widened, exact)
    exact, back, (least, most) = Int.of(x), Int.of(cast(widened, wide, source)), source.limits
    above = exact.less(back, source.is_signed) | compare("OGE", widened, constant(most + 1, wide))
    return bits, above, back.less(exact, source.is_signed) | compare("OLT", widened, constant(least, wide))
