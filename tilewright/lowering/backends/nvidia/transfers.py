"""Buffers, loads, stores and per-thread asynchronous copies."""

from __future__ import annotations

from tilewright.layouts.registers import Bases, RegisterLayout
from tilewright.layouts.shared_access import register_groups
from tilewright.lowering.backends.common.packing import pack, unpack
from tilewright.lowering.backends.common.scalars import TRUE, Int, constant, type_of
from tilewright.lowering.backends.nvidia import ptx, shared_memory
from tilewright.lowering.backends.nvidia.context import Context, Registers, emits
from tilewright.lowering.backends.nvidia.global_memory import TensorAccess
from tilewright.lowering.backends.nvidia.shared_memory import (
    Placement,
    base_address,
    element_addresses,
    element_offset,
    space_of,
)
from tilewright.lowering.memory.accesses import LEAST_ASYNC_BYTES, copied_vector, shared_plan
from tilewright.semantic.analysis.analyses import OpContext
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Region, Value
from tilewright.semantic.ir.effects import effects_of
from tilewright.semantic.ir.ops.memory import Transfer
from tilewright.semantic.ir.types import Tensor


@emits(ops.Shared, ops.MBarriers)
def _allocation(op: ops.Shared | ops.MBarriers, context: Context) -> list[Registers]:
    return [[context.address(context.lowered.memory.buffers[op.result]).value]]


@emits(ops.Alias)
def _alias(op: ops.Alias, context: Context) -> list[Registers]:
    source, layout = op.source, op.source.memory.shared_layout
    assert layout is not None
    offset = element_offset(layout, [context.scalar(index.origin).to(32) for index in source.indices])
    return [[(base_address(source, context) + offset * source.dtype.bytes).value]]


def mask_of(op: Transfer, layout: RegisterLayout, context: Context) -> list[Int]:
    if op.mask is None or context.ranges[op.mask].constant == 1:
        return [TRUE] * layout.size
    return list(map(Int.of, context.spread(op.mask, layout.size)))


def _place(context: Context) -> OpContext:
    return OpContext(context.lowered.analyses, context.seat.team.warps)


def _hints(op: ops.Load | ops.Store, context: Context) -> tuple[str, Int | None]:
    """PTX takes a cache operator or a priority for L1, not both. L2 takes its priority as a policy."""
    space = "global" + (f".{op.cache}" if op.cache else "")
    if isinstance(op, ops.Load) and op.cache != "cv" and _is_constant(op.view.memory, context):
        space += ".nc"
    if op.evict and not op.cache:
        space += ".L1::" + (op.evict if op.evict == "no_allocate" else f"evict_{op.evict}")
    return space, ptx.eviction_policy(op.evict) if op.evict in ("first", "last") and op.cache != "cv" else None


def _is_constant(tensor: Value, context: Context) -> bool:
    """Whether it cannot change while the kernel runs. Atomics with an order let someone else write it."""
    analyses = context.lowered.analyses
    if context.lowered.tensor_orders:
        return False
    twins = (other.type for other in analyses.names if analyses.storage(other) == analyses.storage(tensor))
    return not any(isinstance(kind, Tensor) and kind.mutable for kind in twins)


@emits(ops.Load)
def _load(op: ops.Load, context: Context) -> list[Registers]:
    view, dtype, layout = op.view, op.view.dtype, context.layout(op.result)
    mask, others = mask_of(op, layout, context), context.spread(op.other, layout.size)
    if view.is_global:
        return [_load_global(op, layout, mask, others, context)]
    if view.is_gather:
        address, space = element_addresses(view, layout, context), space_of(view)
        words = [ptx.load(space, address(i), dtype.bytes, pack([x], dtype), mask[i]) for i, x in enumerate(others)]
        return [[unpack(word, dtype, 1)[0] for word in words]]
    plan, masked = shared_plan(op, view, layout, _place(context)), (mask, others) if op.mask else None
    return [shared_memory.read(Placement.of(view, context), layout, plan, dtype, context, masked)]


def _load_global(
    op: ops.Load, layout: RegisterLayout, mask: list[Int], others: Registers, context: Context
) -> Registers:
    dtype, place, access = op.view.dtype, _place(context), TensorAccess(op.view, layout, context)
    (space, policy), memory = _hints(op, context), op.contiguity(place)

    def move(vector: Bases) -> Registers:
        values, even = list(others), place.sameness(op.mask, memory.axis or 0) >= 1 << len(vector)
        for group in register_groups(layout, vector):
            (address, inside), wanted = access.element(group[0]), mask[group[0]]
            for register in () if even else group[1:]:
                wanted |= mask[register]
            kept = pack([others[register] for register in group], dtype)
            words = ptx.load(space, address, len(group) * dtype.bytes, kept, inside & wanted, policy)
            for register, x in zip(group, unpack(words, dtype, len(group))):
                values[register] = x if even else mask[register].select(x, others[register])
        return values

    return access.in_vectors(memory, move, [type_of(dtype)] * layout.size)


@emits(ops.Store)
def _store(op: ops.Store, context: Context) -> None:
    view, dtype, layout, values = op.view, op.view.dtype, context.layout(op.value), context[op.value]
    mask, owner = mask_of(op, layout, context), context.owns(layout)
    if view.is_global:
        access, (space, policy) = TensorAccess(view, layout, context), _hints(op, context)

        def move(vector: Bases) -> Registers:
            for group in register_groups(layout, vector):
                (address, inside), words = access.element(group[0]), pack([values[i] for i in group], dtype)
                ptx.store(space, address, len(group) * dtype.bytes, words, inside & owner & mask[group[0]], policy)
            return []

        access.in_vectors(op.contiguity(_place(context)), move)
    elif view.is_gather:
        address = element_addresses(view, layout, context)
        for i, x in enumerate(values):
            ptx.store(space_of(view), address(i), dtype.bytes, pack([x], dtype), owner & mask[i])
    else:
        plan = shared_plan(op, view, layout, _place(context))
        shared_memory.write(Placement.of(view, context), layout, plan, values, dtype, context, mask)


@emits(ops.CopyAsync)
def _copy_async(op: ops.CopyAsync, context: Context) -> None:
    """Runs of under four bytes are copied at once, as the hardware has no asynchronous form for them.

    Those are plain stores, which their own threads must fence before a `copy_arrive` hands them to TMA or a product.
    """
    dtype, layout = op.view.dtype, context.layout(op.mask)
    mask, owner, access = mask_of(op, layout, context), context.owns(layout), TensorAccess(op.view, layout, context)

    def move(vector: Bases) -> Registers:
        destination, run = (
            element_addresses(op.buffer, layout, context),
            copied_vector(op, vector, layout, _place(context)),
        )
        for group in register_groups(layout, run):
            (source, inside), size = access.element(group[0]), len(group) * dtype.bytes
            wanted = inside & mask[group[0]]
            if size >= LEAST_ASYNC_BYTES:
                ptx.copy_async(destination(group[0]), source, size, wanted.choose(Int(size), Int(0)), owner)
            else:
                words = ptx.load("global", source, size, pack([constant(0, dtype)] * len(group), dtype), wanted & owner)
                ptx.store("shared", destination(group[0]), size, words, owner)
        if dtype.bytes << len(run) < LEAST_ASYNC_BYTES and _hands_copies_to_other_proxy(context.lowered.program.body):
            ptx.plain("fence.proxy.async.shared::cta")
        return []

    access.in_vectors(op.contiguity(_place(context)), move)


def _hands_copies_to_other_proxy(body: Region) -> bool:
    signals = any(isinstance(op, ops.CopyArrive) for op in body.walk())
    return signals and any(effect.async_proxy for op in body.walk() for effect in effects_of(op))
