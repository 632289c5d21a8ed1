"""Blackwell's MMAs, copies and commits, which one thread issues."""

from __future__ import annotations

from collections.abc import Callable

from mlir.dialects import nvvm

from tilewright.lang.records import record
from tilewright.layouts.instructions.nvidia.descriptors import K_BYTES, MatrixOperand
from tilewright.layouts.instructions.nvidia.tcgen05 import (
    SCALE_CHUNK_DESCRIPTOR,
    matrix_descriptor,
    plan_packed_rows,
    plan_scale_source,
    plan_scales,
)
from tilewright.layouts.shapes import Coordinate
from tilewright.layouts.tensor_memory import COLUMN_BYTES, FULL_ROWS
from tilewright.lowering.backends.common.addresses import element_offset
from tilewright.lowering.backends.common.flow import branch
from tilewright.lowering.backends.common.scalars import TRUE, Int, integer
from tilewright.lowering.backends.common.shared_memory import Placement
from tilewright.lowering.backends.nvidia import debugging, ptx_tcgen05
from tilewright.lowering.backends.nvidia.context import Context, emits
from tilewright.lowering.backends.nvidia.shared_memory import barrier_address, unswizzled
from tilewright.lowering.backends.nvidia.tensor_memory import in_columns, origin_address
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.views import View

_ADDRESS_MASK = 0x3FFFF
_PTX_OF_BLOCK_SIZES = (8, 8)
"""From this version on, `.block16` and `.block32` stand for `.scale_vec`, which the manual gives only to `sm_100a`."""


@record
class _Operand:
    at: Callable[[Coordinate], Int]
    """The descriptor, or the address in tensor memory, of the part with that corner."""
    transposed: bool = False


def _descriptors(fields: int, address: Int, distance_bytes: Callable[[Coordinate], int]) -> Callable[[Coordinate], Int]:
    low = ((address & _ADDRESS_MASK) >> 4) + (fields & 0xFFFFFFFF)
    return lambda corner: (low + (distance_bytes(corner) >> 4)).to(64) | fields >> 32 << 32


def _in_shared(placement: Placement, plan: MatrixOperand) -> _Operand:
    address = unswizzled(placement, plan.memory)
    return _Operand(_descriptors(matrix_descriptor(plan), address, plan.memory.offset_bytes), plan.transposed)


def _in_tmem(view: View, context: Context) -> _Operand:
    origin, table = origin_address(view, context), context.op_context.tmem_window(view).addresses
    return _Operand(lambda corner: origin + in_columns(int(table[corner])))


def _by_one_thread(context: Context, instructions: Callable[[], None]) -> None:
    """Unless the thread is elected, ptxas puts each instruction in a loop over the active threads."""

    def elected() -> None:
        context.converge()
        branch(debugging.issuer(context, Int(nvvm.elect_sync(integer(1)), 1)), instructions)
        context.converge()

    if context.role.partition.elected:
        branch(debugging.issuer(context), instructions)
    else:
        branch(context.role.warp.equals(0), elected)


def _issue(context: Context, instructions: Callable[[], None]) -> None:
    def fenced() -> None:
        ptx_tcgen05.fence_after_sync()
        instructions()

    _by_one_thread(context, fenced)


@emits(ops.Tcgen05Mma)
def _mma(op: ops.Tcgen05Mma, context: Context) -> None:
    op_context, kind, depth = context.op_context, op.kind, K_BYTES // op.a.dtype.bytes
    parts = op.accumulator_plan(op_context.tmem_window(op.acc))
    spelling = kind.spelling
    if op.scaling and context.target.least_ptx >= _PTX_OF_BLOCK_SIZES:
        spelling = f"{spelling.rpartition('.')[0]}.block{op.scaling.block}"

    def operand(index: int, view: View) -> _Operand:
        if view.in_tmem:
            return _in_tmem(view, context)
        placement = Placement.of(view, context)
        return _in_shared(placement, op.operand_plan(index, placement.window, op_context))

    def instructions() -> None:
        a, b, acc = operand(0, op.a), operand(1, op.b), _in_tmem(op.acc, context)
        scales, (rows, columns) = [_in_tmem(view, context) for view in op.scales], parts.shape
        transposed = a.transposed, b.transposed
        for corner in parts.addresses:
            for step, k in enumerate(range(0, op.a.shape[1], depth)):
                scale = step * kind.scales
                descriptor = kind.descriptor(rows << op.pair, columns, transposed, scale % COLUMN_BYTES)
                matrices = acc.at(corner), a.at((corner[0], k)), b.at((k, corner[1]))
                factors = [x.at((start, scale)) for x, start in zip(scales, corner)]
                adds = TRUE if step else context.scalar(op.use_acc)
                ptx_tcgen05.mma(spelling, op.pair, *matrices, descriptor, factors, adds)

    _issue(context, instructions)


@emits(ops.Tcgen05Copy)
def _copy(op: ops.Tcgen05Copy, context: Context) -> None:
    def instructions() -> None:
        window, placement = context.op_context.tmem_window(op.target), Placement.of(op.source, context)
        if window.layout.is_replicated:
            shape, parts = "32x128b.warpx4", plan_scales(window, FULL_ROWS)
            address = placement.base + element_offset(placement.window.layout, placement.origins)
            source = _descriptors(SCALE_CHUNK_DESCRIPTOR, address, plan_scale_source(placement.window).__getitem__)
        else:
            shape, parts = "128x256b", plan_packed_rows(window)
            source = _in_shared(placement, op.source_plan(placement.window)).at
        target = _in_tmem(op.target, context)
        for corner in parts.addresses:
            ptx_tcgen05.copy(shape, target.at(corner), source(corner))

    _issue(context, instructions)


@emits(ops.Tcgen05Commit)
def _commit(op: ops.Tcgen05Commit, context: Context) -> None:
    barrier, pairs = barrier_address(op.barrier, context), context.lowered.resources.pairs
    multicast = context.scalar(op.multicast).to(16) if op.multicast else None
    _by_one_thread(context, lambda: ptx_tcgen05.commit(barrier, multicast, pairs))
