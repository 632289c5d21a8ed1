"""`mma`, as MFMA or WMMA instructions."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

from mlir import ir
from mlir.dialects import arith

from tilewright.layouts.instructions.amd.fragments import Fragment, MatrixCores
from tilewright.layouts.shapes import xor
from tilewright.lowering.backends.amd.context import Context, emits
from tilewright.lowering.backends.amd.intrinsics import amdgcn
from tilewright.lowering.backends.common.packing import elements_of, pack, reinterpret, vector_of
from tilewright.lowering.backends.common.scalars import Int, Registers, Scalar, integer, type_of
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.dtypes import BF16, F16, F32, F64, DType

_MFMA_BYTES = 8
"""What a lane gives an MFMA of each operand. CDNA 4 also takes twice that of `f16`, `bf16` and `i8`."""
_WMMA_DEPTH = 16
_FP8_NAMES = {"f8e4m3": "fp8", "f8e5m2": "bf8"}
_TF32_BITS = -1 << 13


def _elements_per_lane(cores: MatrixCores, fragment: Fragment, dtype: DType, held: int) -> int:
    """For one instruction. A lane holds `held` elements along K."""
    if cores.kind == "wmma":
        return _WMMA_DEPTH // fragment.shares
    if cores.version > 3 and dtype is F32:  # It has no tf32, and multiplies one `f32` from each lane.
        return 1
    usual = _MFMA_BYTES // dtype.bytes
    has_double = cores.version > 3 and dtype is not F64 and not dtype.is_fp8
    return 2 * usual if has_double and held % (2 * usual) == 0 else usual


def _as_operand(values: Sequence[Scalar], dtype: DType, cores: MatrixCores) -> Scalar:
    """In the type that LLVM's intrinsic declares."""
    if dtype is F32:  # Both chips then read the same bits.
        values = [reinterpret((Int(reinterpret(x, integer(32))) & _TF32_BITS).value, x.type) for x in values]
    if dtype.bytes == 1:
        words = pack(values, dtype, 64 if cores.kind == "mfma" and len(values) == _MFMA_BYTES else 32)
        return vector_of(words) if words[1:] else words[0]
    if dtype is BF16 and not (cores.kind == "mfma" and len(values) * dtype.bytes > _MFMA_BYTES):
        return reinterpret(vector_of(values), ir.VectorType.get([len(values)], integer(16)))
    return vector_of(values) if values[1:] else values[0]


def _mfma(operands: Sequence[Scalar], dtypes: Sequence[DType], fragment: Fragment, each: int, acc: Scalar) -> Scalar:
    dtype, size = dtypes[0], fragment.size
    if dtype.is_fp8:
        suffix = "".join(f".{_FP8_NAMES[x.name]}" for x in dtypes)
    elif dtype.is_integer or each * dtype.bytes > _MFMA_BYTES:
        suffix = f".{dtype.name}"
    else:
        suffix = "bf16.1k" if dtype is BF16 else ".xf32" if dtype is F32 and each > 1 else dtype.name
    name = f"mfma.{acc.type.element_type}.{size}x{size}x{each * fragment.shares}{suffix}"
    return amdgcn(name, acc.type, *operands, acc, *[Int(0)] * 3)


def _wmma(operands: Sequence[Scalar], dtypes: Sequence[DType], acc: Scalar) -> Scalar:
    if dtypes[0].is_integer:
        signed = [part for x, dtype in zip(operands, dtypes) for part in (Int(dtype.is_signed, 1), x)]
        return amdgcn("wmma.i32.16x16x16.iu8", acc.type, *signed, acc, Int(0, 1))
    suffix = ".".join(_FP8_NAMES[x.name] for x in dtypes) if dtypes[0].is_fp8 else dtypes[0].name
    return amdgcn(f"wmma.f32.16x16x16.{suffix}", acc.type, *operands, acc)


@emits(ops.Mma)
def _mma(op: ops.Mma, context: Context) -> list[Registers]:
    """An `f16` accumulator is widened for all the steps along K, as an MFMA has none."""
    assert (cores := context.target.matrix_cores)
    layout, sums, inputs = context.layout(op.acc), list(context[op.acc]), (op.a, op.b)
    sums = [arith.extf(type_of(F32), x) for x in sums] if op.acc.dtype is F16 else sums
    fragment, depths = cores.fragment_of(layout, op.acc.dtype.bytes), sorted({k for _, k in context.layout(op.a).held})
    each, order = (
        _elements_per_lane(cores, fragment, op.a.dtype, len(depths)),
        (1, 0) if fragment.transposed else (0, 1),
    )

    @cache
    def operand(index: int, start: int, step: int) -> Scalar:
        value, places = inputs[index], ((k, start) if index else (start, k) for k in depths[step : step + each])
        registers = context.layout(value).register_at
        return _as_operand([context[value][registers[at]] for at in places], value.dtype, cores)

    corners = sorted(at for at in layout.held if not any(x % fragment.size for x in at))
    parts = {corner: [layout.register_at[xor(corner, at)] for at in fragment.held] for corner in corners}
    vectors = {corner: vector_of([sums[i] for i in registers]) for corner, registers in parts.items()}
    for step in range(0, len(depths), each):
        for corner, acc in vectors.items():
            pair = [operand(i, corner[i], step) for i in order], [inputs[i].dtype for i in order]
            vectors[corner] = _wmma(*pair, acc) if cores.kind == "wmma" else _mfma(*pair, fragment, each, acc)
    for corner, registers in parts.items():
        for register, x in zip(registers, elements_of(vectors[corner])):
            sums[register] = arith.truncf(type_of(F16), x) if op.acc.dtype is F16 else x
    return [sums]
