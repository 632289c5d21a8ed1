"""Aliases of buffers, loads, stores and per-thread asynchronous copies."""

from __future__ import annotations

from tilewright.layouts.registers import Bases, RegisterLayout
from tilewright.layouts.shared_access import register_groups
from tilewright.lowering.backends.common.addresses import TensorAccess, element_offset
from tilewright.lowering.backends.common.packing import pack, unpack
from tilewright.lowering.backends.common.scalars import Int, Registers, constant, type_of
from tilewright.lowering.backends.nvidia import ptx
from tilewright.lowering.backends.nvidia.context import Context, emits
from tilewright.lowering.backends.nvidia.shared_memory import Placement, base_address, element_addresses, space_of
from tilewright.lowering.memory.accesses import copied_vector, shared_plan
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Region
from tilewright.semantic.ir.effects import effects_of
from tilewright.semantic.ir.ops.asynchronous import LEAST_ASYNC_BYTES


@emits(ops.Alias)
def _alias(op: ops.Alias, context: Context) -> list[Registers]:
    source, layout = op.source, op.source.memory.shared_layout
    assert layout is not None
    offset = element_offset(layout, [context.scalar(index.origin).to(32) for index in source.indices])
    return [[(base_address(source, context) + offset * source.dtype.bytes).value]]


def _hints(op: ops.Load | ops.Store, context: Context) -> tuple[str, Int | None]:
    """PTX takes a cache operator or a priority for L1, not both. L2 takes its priority as a policy."""
    space = "global" + (f".{op.cache}" if op.cache else "")
    # A kernel that overlaps the previous one starts while that still writes, and ptxas may move `.nc` above the wait.
    may_skip_coherence = isinstance(op, ops.Load) and op.cache != "cv" and not context.lowered.interface.overlaps
    if may_skip_coherence and context.lowered.analyses.is_constant(op.view.memory):
        space += ".nc"
    if op.evict and not op.cache:
        space += ".L1::" + (op.evict if op.evict == "no_allocate" else f"evict_{op.evict}")
    return space, ptx.eviction_policy(op.evict) if op.cache != "cv" else None


@emits(ops.Load)
def _load(op: ops.Load, context: Context) -> list[Registers]:
    view, dtype, layout = op.view, op.view.dtype, context.layout(op.result)
    mask, others = context.mask(op.mask, layout), context.spread(op.other, layout.size)
    if view.is_global:
        return [_load_global(op, layout, mask, others, context)]
    if view.is_gather:
        address, space = element_addresses(view, layout, context), space_of(view)
        words = [ptx.load(space, address(i), dtype.bytes, pack([x], dtype), mask[i]) for i, x in enumerate(others)]
        return [[unpack(word, dtype, 1)[0] for word in words]]
    plan, masked = shared_plan(op, view, layout, context.op_context), (mask, others) if op.mask else None
    return [Placement.of(view, context).read(layout, plan, masked)]


def _load_global(
    op: ops.Load, layout: RegisterLayout, mask: list[Int], others: Registers, context: Context
) -> Registers:
    dtype, op_context, access = op.view.dtype, context.op_context, TensorAccess(op.view, layout, context)
    (space, policy), memory = _hints(op, context), op.contiguity(op_context)

    def move(vector: Bases) -> Registers:
        values, even = list(others), op_context.constancy(op.mask, memory.axis or 0) >= 1 << len(vector)
        for group in register_groups(layout, vector):
            (address, inside), wanted = access.element(group[0]), mask[group[0]]
            for register in () if even else group[1:]:
                wanted |= mask[register]
            kept = pack([others[register] for register in group], dtype)
            words = ptx.load(space, address, len(group) * dtype.bytes, kept, inside & wanted, policy)
            for register, x in zip(group, unpack(words, dtype, len(group))):
                values[register] = x if even else mask[register].select(x, others[register])
        return values

    if not (pooled := context.lowered.overlaps.get(op)):
        return access.in_vectors(memory, move, [type_of(dtype)] * layout.size)
    pool = context.pools.setdefault(pooled.pool, {})
    if pooled.pieces is None:
        pool.update(zip(pooled.places, access.in_vectors(memory, move, [type_of(dtype)] * layout.size)))
    for piece in pooled.pieces or ():
        (address, inside), count = access.element(piece.register), len(piece.places)
        start, kept = address - piece.before * dtype.bytes, pack(others[:1] * count, dtype)
        words = ptx.load(space, start, count * dtype.bytes, kept, inside & mask[0], policy)
        pool.update(zip(piece.places, unpack(words, dtype, count)))
    return [pool[place] for place in pooled.places]


@emits(ops.Store)
def _store(op: ops.Store, context: Context) -> None:
    view, dtype, layout, values = op.view, op.view.dtype, context.layout(op.value), context[op.value]
    mask, owner = context.mask(op.mask, layout), context.owns(layout)
    if view.is_global:
        access, (space, policy) = TensorAccess(view, layout, context), _hints(op, context)

        def move(vector: Bases) -> Registers:
            for group in register_groups(layout, vector):
                (address, inside), words = access.element(group[0]), pack([values[i] for i in group], dtype)
                ptx.store(space, address, len(group) * dtype.bytes, words, inside & owner & mask[group[0]], policy)
            return []

        access.in_vectors(op.contiguity(context.op_context), move)
    elif view.is_gather:
        address = element_addresses(view, layout, context)
        for i, x in enumerate(values):
            ptx.store(space_of(view), address(i), dtype.bytes, pack([x], dtype), owner & mask[i])
    else:
        plan = shared_plan(op, view, layout, context.op_context)
        Placement.of(view, context).write(layout, plan, values, mask)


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
