"""Aliases of buffers, and loads and stores. Each back end says how it reaches a tensor."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable

from tilewright.layouts.registers import Bases, RegisterLayout
from tilewright.layouts.shared_access import register_groups
from tilewright.lowering.backends.common.addresses import TensorAccess, element_offset
from tilewright.lowering.backends.common.context import GpuContext, emits
from tilewright.lowering.backends.common.packing import pack, unpack
from tilewright.lowering.backends.common.scalars import Int, Registers, type_of
from tilewright.lowering.backends.common.shared_memory import Placement, base_address, element_addresses
from tilewright.lowering.memory.accesses import shared_plan
from tilewright.semantic.ir import ops


class TensorPort(TensorAccess, ABC):
    """A view of a tensor, with the instructions by which one load or store reaches it."""

    @abstractmethod
    def load(self, address: Int, size_bytes: int, others: Registers, when: Int) -> Registers: ...

    @abstractmethod
    def store(self, address: Int, size_bytes: int, words: Registers, when: Int) -> None: ...


Opening = Callable[[ops.Load | ops.Store, RegisterLayout, GpuContext], TensorPort]


@emits(ops.Alias)
def _alias(op: ops.Alias, context: GpuContext) -> list[Registers]:
    source, layout = op.source, op.source.memory.shared_layout
    assert layout is not None
    offset = element_offset(layout, [context.scalar(index.origin).to(32) for index in source.indices])
    return [[(base_address(source, context) + offset * source.dtype.bytes).value]]


def emit_load(op: ops.Load, context: GpuContext, port: Opening) -> list[Registers]:
    view, dtype, layout = op.view, op.view.dtype, context.layout(op.result)
    mask, others = context.mask(op.mask, layout), context.spread(op.other, layout.size)
    if view.is_global:
        return [_load_global(op, port(op, layout, context), mask, others, context)]
    if view.is_gather:
        address, load = element_addresses(view, layout, context), context.isa.load_shared
        words = [
            load(address(i), dtype.bytes, pack([x], dtype), mask[i], bool(view.peer)) for i, x in enumerate(others)
        ]
        return [[unpack(word, dtype, 1)[0] for word in words]]
    plan, masked = shared_plan(op, view, layout, context.op_context), (mask, others) if op.mask else None
    return [Placement.of(view, context).read(layout, plan, masked)]


def _load_global(
    op: ops.Load, access: TensorPort, mask: list[Int], others: Registers, context: GpuContext
) -> Registers:
    dtype, op_context, layout = op.view.dtype, context.op_context, context.layout(op.result)
    memory = op.contiguity(op_context)

    def move(vector: Bases) -> Registers:
        values, even = list(others), op_context.constancy(op.mask, memory.axis or 0) >= 1 << len(vector)
        for group in register_groups(layout, vector):
            (address, inside), wanted = access.element(group[0]), mask[group[0]]
            for register in () if even else group[1:]:
                wanted |= mask[register]
            kept = pack([others[register] for register in group], dtype)
            words = access.load(address, len(group) * dtype.bytes, kept, inside & wanted)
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
        words = access.load(start, count * dtype.bytes, kept, inside & mask[0])
        pool.update(zip(piece.places, unpack(words, dtype, count)))
    return [pool[place] for place in pooled.places]


def emit_store(op: ops.Store, context: GpuContext, port: Opening) -> None:
    view, dtype, layout, values = op.view, op.view.dtype, context.layout(op.value), context[op.value]
    mask, owner = context.mask(op.mask, layout), context.owns(layout)
    if view.is_global:
        access = port(op, layout, context)

        def move(vector: Bases) -> Registers:
            for group in register_groups(layout, vector):
                (address, inside), words = access.element(group[0]), pack([values[i] for i in group], dtype)
                access.store(address, len(group) * dtype.bytes, words, inside & owner & mask[group[0]])
            return []

        access.in_vectors(op.contiguity(context.op_context), move)
    elif view.is_gather:
        address = element_addresses(view, layout, context)
        for i, x in enumerate(values):
            context.isa.store_shared(address(i), dtype.bytes, pack([x], dtype), owner & mask[i], bool(view.peer))
    else:
        plan = shared_plan(op, view, layout, context.op_context)
        Placement.of(view, context).write(layout, plan, values, mask)
