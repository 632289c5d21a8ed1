"""Tensor memory: the block's one allocation, addresses in it, and loads and stores.

A fence before every `tcgen05` access orders it after the role's earlier waits, and each load or store is awaited and
fenced at once. So waits and barriers order these accesses as they do any other.
"""

from __future__ import annotations

from tilewright.layouts.instructions.nvidia.tmem_access import QUARTERS, TmemAccess
from tilewright.layouts.shapes import log2, powers_below
from tilewright.layouts.tensor_memory import COLUMN_BYTES, HALF_QUARTER, HALF_ROWS, LANE
from tilewright.lowering.backends.common.flow import branch
from tilewright.lowering.backends.common.packing import pack, unpack
from tilewright.lowering.backends.common.scalars import Int, Registers, Scalar, constant
from tilewright.lowering.backends.nvidia import ptx, ptx_tcgen05
from tilewright.lowering.backends.nvidia.asynchronous import sync_cluster
from tilewright.lowering.backends.nvidia.context import Context, emits
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.ops.tensor_memory import TmemTransfer
from tilewright.semantic.ir.views import View


def _slot(context: Context) -> Int:
    assert context.lowered.memory.tmem_slot is not None
    return context.address(context.lowered.memory.tmem_slot)


def _fenced_barrier(context: Context) -> None:
    ptx_tcgen05.fence_before_sync()
    sync_cluster(context) if context.lowered.resources.pairs else context.sync_block()
    ptx_tcgen05.fence_after_sync()


def allocate(context: Context) -> None:
    """All the threads of the block must run this, once a pair's other block is known to be running."""
    columns, pairs = context.lowered.memory.tmem_columns, context.lowered.resources.pairs
    branch(context.block.warp.equals(0), lambda: ptx_tcgen05.allocate(_slot(context), columns, pairs))
    _fenced_barrier(context)
    context.tmem_base = Int(ptx.load("shared", _slot(context), 4, [Int(0).value])[0])


def deallocate(context: Context) -> None:
    columns, pairs = context.lowered.memory.tmem_columns, context.lowered.resources.pairs
    _fenced_barrier(context)
    branch(context.block.warp.equals(0), lambda: ptx_tcgen05.deallocate(context.tmem_base, columns, pairs))


def in_columns(address: int) -> int:
    """Converts a layout's address, which counts bytes within a lane, to the hardware's, which counts columns."""
    return address // LANE * LANE + address % LANE // COLUMN_BYTES


def origin_address(view: View, context: Context) -> Int:
    """`TmemLayout.along`, at run time. The window starts at a whole column of a whole block of rows."""
    layout = view.memory.tmem_layout
    assert layout is not None
    *slabs, row, column = (context.scalar(index.origin).to(32) for index in view.indices)
    (height, width), slab, lane = layout.block, Int(0), Int(0)
    for position, extent in zip(slabs, layout.shape):
        slab = slab * extent + position
    block, within = row >> log2(height), column
    if width < layout.shape[-1]:
        block, within = block + column // width * (layout.shape[-2] // height), column % width
    if height == HALF_ROWS:
        block, lane = block >> 1, (block & 1) * (HALF_QUARTER * LANE)
    offset_bytes = slab * layout.slab_bytes + (block * width + within) * layout.pitch_bytes
    return Int(context[view.memory][0]) + lane + (offset_bytes >> log2(COLUMN_BYTES))


@emits(ops.Tmem)
def _tmem(op: ops.Tmem, context: Context) -> list[Registers]:
    allocation = context.lowered.memory.tmem[op.result]
    own = context.role.copy * (allocation.stride_bytes // COLUMN_BYTES) if allocation.copies > 1 else 0
    return [[(context.tmem_base + allocation.offset_bytes // COLUMN_BYTES + own).value]]


@emits(ops.TmemAlias)
def _alias(op: ops.TmemAlias, context: Context) -> list[Registers]:
    return [[origin_address(op.source, context).value]]


def _start(op: TmemTransfer, context: Context) -> tuple[TmemAccess, Int]:
    """Fences before a load or a store, and returns its plan and this warp's address."""
    partition = context.role.partition
    assert partition.first_warp % QUARTERS == partition.warps % QUARTERS == 0
    plan = op.plan(context.layout(op.ports[0]), context.op_context)
    address = origin_address(op.view, context)
    for bit, moves in zip(powers_below(partition.warps), plan.warp_addresses):
        address += (context.role.warp >> log2(bit) & 1) * in_columns(moves)
    context.converge()
    ptx_tcgen05.fence_after_sync()
    return plan, address


@emits(ops.TmemLoad)
def _load(op: ops.TmemLoad, context: Context) -> list[Registers]:
    (plan, address), values = _start(op, context), dict[int | None, Scalar]()
    loaded = [x for at, n, words in plan.steps for x in ptx_tcgen05.load(plan, address + in_columns(at), n, len(words))]
    for word, x in zip((word for _, _, words in plan.steps for word in words), ptx_tcgen05.wait_for_loads(loaded)):
        values.update(zip(word, unpack([x], op.view.dtype, len(word))))
    ptx_tcgen05.fence_before_sync()
    return [[values[register] for register in range(context.layout(op.result).size)]]


@emits(ops.TmemStore)
def _store(op: ops.TmemStore, context: Context) -> None:
    (plan, address), values, dtype = _start(op, context), context[op.value], op.view.dtype

    def write() -> None:
        for at, repeats, words in plan.steps:
            parts = [constant(0, dtype) if i is None else values[i] for word in words for i in word]
            ptx_tcgen05.store(plan, address + in_columns(at), repeats, pack(parts, dtype, 32))
        ptx_tcgen05.wait_for_stores()
        ptx_tcgen05.fence_before_sync()

    # Replicas in the first two warp bits are the four copies of block scales, all of which must be written.
    replicas = context.layout(op.value).replica_bits // context.target.lanes & -QUARTERS
    branch((context.role.warp & replicas).equals(0), write)
