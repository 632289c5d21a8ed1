"""Runs a `dot` on Blackwell's tensor cores, with its accumulator and its computed left operand in tensor memory.

    store(left, a); store(sums, acc); tcgen05_mma(left, b, sums); wgmma_wait(0); acc = load(sums)

The wait is written as a `wgmma`'s, so that one scheduler serves both, until `commits` gives it an mbarrier.
`residence` then removes the loads and stores that only pass an accumulator on.
"""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.layouts.shapes import Shape, is_power_of_two
from tilewright.layouts.tensor_memory import COLUMN_BYTES, FULL_ROWS, HALF_ROWS, SCALE_BLOCK
from tilewright.lowering.builder import Builder
from tilewright.lowering.remarks import Remark, Rewrite
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Value
from tilewright.semantic.ir.dtypes import BOOL, F32, DType
from tilewright.semantic.ir.ops.tcgen05 import Tcgen05, column_step
from tilewright.semantic.ir.ops.values import constant_of
from tilewright.semantic.ir.program import Program
from tilewright.semantic.ir.types import TmemBuffer
from tilewright.semantic.ir.views import View
from tilewright.targets import Feature, Target

ACCUMULATOR, OPERAND = "a `dot` accumulator", "an operand of `dot`"


def columns_of(shape: Shape, target: Target, element_bytes: int = COLUMN_BYTES) -> int:
    """The columns of tensor memory that a matrix takes, with padding for alignment."""
    (rows, columns), least = shape, target.tmem_least_columns
    return -(-columns * element_bytes * -(-rows // FULL_ROWS) // (COLUMN_BYTES * least)) * least


def fits_tcgen05(shape: Shape, operands: DType, target: Target, is_scaled: bool = False) -> bool:
    """Whether `tcgen05_mma` takes these operands and an accumulator of this shape, and tensor memory holds it."""
    if not (operands.is_float or is_scaled or target.has(Feature.TCGEN05_INTEGERS)):
        return False
    if len(shape) != 2 or shape[0] % HALF_ROWS or not is_power_of_two(shape[0] // HALF_ROWS):
        return False
    return shape[1] % column_step(shape[0], operands) == 0 and columns_of(shape, target) <= target.tmem_columns


def may_use_tensor_memory(program: Program) -> bool:
    """Not if the kernel has roles or tensor memory of its own, or if its blocks may wait for one another."""
    if not program.target.has(Feature.TCGEN05) or program.warps < program.target.warpgroup_warps:
        return False
    if program.blocks_per_sm:
        return True
    has_own = any(isinstance(op, (ops.Specialize, ops.Tmem, Tcgen05)) for op in program.body.walk())
    return program.cluster_size == 1 and not program.resident and not has_own


def takes_scales(program: Program, has_room: bool, remarks: list[Remark], dot: ops.Dot) -> bool:
    """Whether a `dot` with block scales can run as it is. `has_room` is false if that has overflowed a memory."""
    if not program.target.has(Feature.TCGEN05):
        return False
    scaling, other = dot.scalings
    if not may_use_tensor_memory(program):
        reason = "the kernel has fewer than 4 warps, or roles, clusters or tensor memory of its own"
    elif not scaling or scaling is not other or dot.acc.dtype is not F32:
        reason = "it takes two operands of one format, and an `f32` accumulator"
    elif not all(n % FULL_ROWS == 0 and is_power_of_two(n) for n in dot.acc.shape):
        reason = f"its rows and its columns must be powers of two from {FULL_ROWS} on"
    elif dot.a.shape[1] % (SCALE_BLOCK[1] * scaling.block_bytes):
        reason = f"it takes K in {SCALE_BLOCK[1] * scaling.block}s"
    elif not has_room or not fits_tcgen05(dot.acc.shape, dot.a.dtype, program.target, is_scaled=True):
        reason = "its buffers do not fit in shared memory or in tensor memory"
    else:
        remarks.append(Remark(dot.span, "the tensor cores apply its block scales", Rewrite.NATIVE_SCALES))
        return True
    remarks.append(Remark(dot.span, f"`tcgen05_mma` cannot apply its block scales: {reason}"))
    return False


def multiply_in_tensor_memory(a: Value | View, b: View, acc: Value, scales: Sequence[Value], build: Builder) -> Value:
    """A left operand in registers must have a multiple of 128 rows."""
    span, adds = build.span, constant_of(acc) != 0
    left, sums = a if isinstance(a, View) else _stored(a, build), _buffer(acc, ACCUMULATOR, build)
    factors = tuple(_stored(x, build) for x in scales)
    if adds:
        build.add(ops.TmemStore(sums, acc, span=span))
    build.add(ops.Tcgen05Mma(left, b, sums, build.constant(adds, BOOL), factors, explicit=False, span=span))
    build.add(ops.WgmmaWait(0, span=span))
    return build.add(ops.TmemLoad(sums, span=span)).result


def _buffer(like: Value, reason: str, build: Builder) -> View:
    buffer = build.add(ops.Tmem(TmemBuffer(like.dtype, like.shape), reason=reason, span=build.span)).result
    return build.view(buffer)


def _stored(x: Value, build: Builder) -> View:
    return build.add(ops.TmemStore(_buffer(x, OPERAND, build), x, span=build.span)).view
