"""Loads and stores of tensors, with their cache hints, and per-thread asynchronous copies."""

from __future__ import annotations

from functools import partial

from tilewright.layouts.registers import Bases, RegisterLayout
from tilewright.layouts.shared_access import register_groups
from tilewright.lowering.backends.common.addresses import TensorAccess
from tilewright.lowering.backends.common.context import GpuContext
from tilewright.lowering.backends.common.packing import pack
from tilewright.lowering.backends.common.scalars import Int, Registers, constant
from tilewright.lowering.backends.common.shared_memory import element_addresses
from tilewright.lowering.backends.common.transfers import TensorPort, emit_load, emit_store
from tilewright.lowering.backends.nvidia import ptx
from tilewright.lowering.backends.nvidia.context import Context, emits
from tilewright.lowering.memory.accesses import copied_vector
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Region
from tilewright.semantic.ir.effects import effects_of
from tilewright.semantic.ir.ops.asynchronous import LEAST_ASYNC_BYTES


def _hints(op: ops.Load | ops.Store, context: GpuContext) -> tuple[str, Int | None]:
    """PTX takes a cache operator or a priority for L1, not both. L2 takes its priority as a policy, from sm_80 on."""
    space = "global" + (f".{op.cache}" if op.cache else "")
    # A kernel that overlaps the previous one starts while that still writes, and ptxas may move `.nc` above the wait.
    may_skip_coherence = isinstance(op, ops.Load) and op.cache != "cv" and not context.lowered.interface.overlaps
    if may_skip_coherence and context.lowered.analyses.is_constant(op.view.memory):
        space += ".nc"
    if op.evict and not op.cache:
        space += ".L1::" + (op.evict if op.evict == "no_allocate" else f"evict_{op.evict}")
    has_policy = op.cache != "cv" and context.target.is_ampere_or_later
    return space, ptx.eviction_policy(op.evict) if has_policy else None


class _Port(TensorPort):
    def __init__(self, op: ops.Load | ops.Store, layout: RegisterLayout, context: GpuContext) -> None:
        super().__init__(op.view, layout, context)
        self._space, self._policy = _hints(op, context)

    def load(self, address: Int, size_bytes: int, others: Registers, when: Int) -> Registers:
        return ptx.load(self._space, address, size_bytes, others, when, self._policy)

    def store(self, address: Int, size_bytes: int, words: Registers, when: Int) -> None:
        ptx.store(self._space, address, size_bytes, words, when, self._policy)


emits(ops.Load)(partial(emit_load, port=_Port))
emits(ops.Store)(partial(emit_store, port=_Port))


@emits(ops.CopyAsync)
def _copy_async(op: ops.CopyAsync, context: Context) -> None:
    """Runs of under four bytes are copied at once, as the hardware has no asynchronous form for them.

    Those are plain stores, which their own threads must fence before a `copy_arrive` hands them to TMA or an MMA.
    """
    dtype, layout = op.view.dtype, context.layout(op.mask)
    mask, owner, access = context.mask(op.mask, layout), context.owns(layout), TensorAccess(op.view, layout, context)
    memory = op.contiguity(context.op_context)
    row = op.view.shape[memory.axis] if memory.axis is not None and memory.axis in op.view.axes else 1
    has_long_rows = row * dtype.bytes >= context.target.cache.line_bytes

    def move(vector: Bases) -> Registers:
        destination = element_addresses(op.buffer, layout, context)
        run = copied_vector(op, vector, layout, context.op_context)
        for group in register_groups(layout, run):
            (source, inside), size = access.element(group[0]), len(group) * dtype.bytes
            wanted = inside & mask[group[0]]
            if size >= LEAST_ASYNC_BYTES:
                ptx.copy_async(destination(group[0]), source, size, wanted, owner, size == 16 and has_long_rows)
            else:
                words = ptx.load("global", source, size, pack([constant(0, dtype)] * len(group), dtype), wanted & owner)
                ptx.store("shared", destination(group[0]), size, words, owner)
        if dtype.bytes << len(run) < LEAST_ASYNC_BYTES and _hands_copies_to_other_proxy(context.lowered.program.body):
            ptx.plain("fence.proxy.async.shared::cta")
        return []

    access.in_vectors(memory, move)


def _hands_copies_to_other_proxy(body: Region) -> bool:
    signals = any(isinstance(op, ops.CopyArrive) for op in body.walk())
    return signals and any(effect.async_proxy for op in body.walk() for effect in effects_of(op))
