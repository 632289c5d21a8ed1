"""Conversions between dtypes. All arithmetic is in `f32`, `i32` or `i64`, by the signed ops.

The vendor's compiler takes most unsigned ops for the signed ones, without a word, so none is emitted on a tile.
"""

from __future__ import annotations

from tilewright.lowering.backends.ascend.writer import Term, Unsupported
from tilewright.semantic.ir.dtypes import BF16, BOOL, F32, I16, I32, I64, U32, U64, DType
from tilewright.semantic.ir.formulas import Formula


def wide_dtype(dtype: DType) -> DType:
    """It holds each value of the dtype, except that a `u64` keeps only its bits."""
    return F32 if dtype.is_float else I64 if dtype.bits == 64 or dtype is U32 else I32


def widened(x: Term) -> Term:
    return cast(x, wide_dtype(x.dtype))


def cast(x: Term, dtype: DType) -> Term:
    source = x.dtype
    if source is dtype:
        return x
    if dtype is BOOL:
        return widened(x).differs(0)
    if not source.is_float and not dtype.is_float:
        return _between_integers(x, dtype)
    if U64 in (source, dtype):
        raise Unsupported(f"a cast from `{source}` to `{dtype}`", "cast through `i64`")
    if not source.is_float:
        x = (_with_sticky_bit(widened(x), source.bits) if dtype is BF16 else widened(x)).converted("sitofp", F32)
    x = x.converted("extf", F32)
    return x.converted("truncf", dtype) if dtype.is_float else _saturated(x, dtype)


def _between_integers(x: Term, dtype: DType) -> Term:
    source = x.dtype
    if source is BOOL:
        return cast(x.converted("extui", I32), dtype)
    if dtype.bits > source.bits:
        wide = x.converted("extsi", dtype)
        return wide if source.is_signed else wide & source.limits[1]
    if x.shape:  # The vendor's compiler may drop a truncation, or make it saturate. So the value wraps before it.
        x = x << source.bits - dtype.bits >> source.bits - dtype.bits
    return x.converted("trunci", dtype)


def _with_sticky_bit(x: Term, bits: int) -> Term:
    """Folds the low bits that `f32` cannot hold into one, so that the only rounding is the one to `bf16`."""
    for size in range(24, bits, 14):
        low = (1 << size - 10) - 1
        x = ((x < -(1 << size)) | (x > 1 << size)).choose((x | (x & low) + low) & ~low, x)
    return x


def _saturated(x: Term, dtype: DType) -> Term:
    """Both limits are powers of two or zero, so they are exact floats."""
    low, high = dtype.limits
    inside = (x < high + 1).choose(x.maximum(low), 0).converted("fptosi", wide_dtype(dtype))
    return cast((x >= high + 1).choose(inside.like(high), inside), dtype)


def directed_cast(x: Term, dtype: DType, formula: Formula) -> Term:
    """Takes the nearest float, or its neighbour if that lies on the wrong side. Neighbours' bits differ by 1."""
    if x.dtype.bits == 64:
        raise Unsupported(f"`{formula.spelling}` of `{x.dtype}`")
    near = cast(x, dtype)
    found, wanted = (cast(each, F32 if x.dtype.is_float else I64) for each in (near, x))
    bits = near.converted("bitcast", I32 if dtype is F32 else I16)
    word, above, below = widened(bits), found > wanted, found < wanted
    outwards = (word >> 31) | 1
    if formula is Formula.CAST_TOWARD_ZERO:
        word = (((word < 0) & below) | ((word >= 0) & above)).choose(word - 1, word)
    elif formula is Formula.CAST_DOWN:
        word = above.choose(word - outwards, word)
    else:
        word = below.choose(word + outwards, word)
    return cast(word, bits.dtype).converted("bitcast", dtype)
