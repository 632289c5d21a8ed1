"""Conversions between dtypes, each with one rounding."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.lowering.backends.common.casts import cast_one, decode_fp8, encode_fp8, widens_in_pairs
from tilewright.lowering.backends.common.formulas import compare
from tilewright.lowering.backends.common.packing import elements_of, pack, reinterpret, unpack, vector_of
from tilewright.lowering.backends.common.scalars import Int, Scalar, integer, type_of
from tilewright.lowering.backends.nvidia import ptx
from tilewright.lowering.backends.nvidia.widening import widen_bytes
from tilewright.semantic.ir.dtypes import BF16, F16, F32, F64, DType
from tilewright.semantic.ir.formulas import Formula
from tilewright.targets import Feature, Target

_MODES = {Formula.CAST_TOWARD_ZERO: "rz", Formula.CAST_DOWN: "rm", Formula.CAST_UP: "rp"}


def cast(values: Sequence[Scalar], source: DType, dtype: DType, target: Target) -> list[Scalar]:
    native = target.has(Feature.FP8_CASTS)
    if source is dtype:
        return list(values)
    if source.is_fp8:
        halves = _decode_pairs(values, source) if native else [decode_fp8(x, source) for x in values]
        return cast(halves, F16, dtype, target)
    if dtype.is_fp8:
        singles = [_to_single(x, source) for x in values]
        return narrow_in_pairs(singles, dtype) if native else [encode_fp8(x, dtype) for x in singles]
    if widens_in_pairs(source, dtype) and len(values) > 1:
        return [x for pair in _pairs(values) for x in widen_bytes(*pair, source, dtype)][: len(values)]
    return [cast_one(x, source, dtype, _to_single) for x in values]


def directed_cast(x: Scalar, source: DType, dtype: DType, formula: Formula, target: Target) -> Scalar:
    """A 16-bit float is reached through `f32`: rounding twice in one direction is the same as once."""
    mode, first = _MODES[formula], F64 if dtype is F64 else F32
    if source.bytes < F32.bytes:
        x = cast_one(x, source, first, _to_single)
    elif source is not first:
        x = ptx.compute(f"cvt.{mode}.{first}.{_ptx_name(source)}", type_of(first), x)
    if dtype is first:
        return x
    if dtype is F16 or (formula is Formula.CAST_TOWARD_ZERO and target.is_ampere_or_later):
        return ptx.compute(f"cvt.{mode}.{dtype}.f32", type_of(dtype), x)
    # `cvt` has no `bf16` before sm_80, and cannot round it down or up before sm_90. It is the high half of an `f32`,
    # so a carry into that rounds away from zero.
    word = Int(reinterpret(x, integer(32)))
    is_away = word.less(0) if formula is Formula.CAST_DOWN else ~word.less(0)
    high = (word if formula is Formula.CAST_TOWARD_ZERO else is_away.choose(word + 0xFFFF, word)) >> 16
    return reinterpret(compare("UNE", x, x).choose(Int(0x7FFF), high).to(16).value, type_of(BF16))


def _ptx_name(dtype: DType) -> str:
    return f"s{dtype.bits}" if dtype.is_integer and dtype.is_signed else dtype.name


def _to_single(x: Scalar, source: DType) -> Scalar:
    """Converts to `f32`. An inexact result is rounded to odd, so that rounding it again does no harm."""
    if source is F32 or source.bytes < F32.bytes:
        return cast_one(x, source, F32, _to_single)
    return _rounded_to_odd(f"cvt.%s.f32.{_ptx_name(source)}", x)


def _rounded_to_odd(instruction: str, *inputs: Scalar) -> Scalar:
    down, up = (ptx.compute(instruction % mode, type_of(F32), *inputs) for mode in ("rm", "rp"))
    return Int(reinterpret(down, integer(32))).to(1).select(down, up)


def fma_through_f32(inputs: Sequence[Scalar]) -> Scalar:
    """The `fma` of `bf16` numbers or pairs. Where the chip has none, LLVM's would round to nearest twice."""
    if inputs[0].type != type_of(BF16):
        return vector_of([fma_through_f32(row) for row in zip(*map(elements_of, inputs))])
    return cast_one(_rounded_to_odd("fma.%s.f32", *(_to_single(x, BF16) for x in inputs)), F32, BF16, _to_single)


def _pairs(values: Sequence[Scalar]) -> list[tuple[Scalar, Scalar]]:
    return [(values[i], values[min(i + 1, len(values) - 1)]) for i in range(0, len(values), 2)]


def narrow_in_pairs(singles: Sequence[Scalar], dtype: DType) -> list[Scalar]:
    """Casts `f32` to a narrower float two at a time. ptxas serializes `wgmma`s whose results are cast one at a time."""
    name = f"satfinite.{dtype.name[2:]}" if dtype.is_fp8 else dtype.name
    words = [ptx.compute(f"cvt.rn.{name}x2.f32", integer(2 * dtype.bits), high, low) for low, high in _pairs(singles)]
    return unpack(words, dtype, 2 * len(words))[: len(singles)]


def _decode_pairs(values: Sequence[Scalar], source: DType) -> list[Scalar]:
    form = f"cvt.rn.f16x2.{source.name[2:]}x2"
    words = [ptx.compute(form, integer(32), *pack(pair, source)) for pair in _pairs(values)]
    return unpack(words, F16, 2 * len(words))[: len(values)]
