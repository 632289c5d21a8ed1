"""Atomics. Of the threads that hold an element, the first runs the atomic and sends the old value to the others."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tilewright.layouts.registers import Bases
from tilewright.layouts.shared_access import register_groups
from tilewright.lowering.backends.common.addresses import TensorAccess
from tilewright.lowering.backends.common.context import GpuContext
from tilewright.lowering.backends.common.conversions import shuffled, through_shared
from tilewright.lowering.backends.common.packing import unpack
from tilewright.lowering.backends.common.scalars import TRUE, Int, Registers, type_of
from tilewright.lowering.backends.common.shared_memory import element_addresses
from tilewright.semantic.ir import ops

Update = Callable[[Int, int, Sequence[Registers], Int], Registers]
"""Takes an address, a number of consecutive elements, the operands and whether this thread takes part.

It returns the words of the old values if they are used, with 0 in a thread that takes no part.
"""


def is_awaited(op: ops.Atomic, context: GpuContext) -> bool:
    return not context.lowered.exchanges.used.isdisjoint(op.results)


def emit_atomic(op: ops.Atomic, context: GpuContext, update: Update) -> list[Registers]:
    view, dtype, layout = op.view, op.view.dtype, context.layout((*op.values, *op.results)[0])
    is_used = is_awaited(op, context)
    mask, owner = context.mask(op.mask, layout), context.owns(layout)

    def move(vector: Bases) -> Registers:
        old: Registers = [None] * layout.size
        for group in register_groups(layout, vector):
            address, inside = access.element(group[0]) if access else (in_buffer(group[0]), TRUE)
            operands = [[context[value][i] for i in group] for value in op.values]
            words = update(address, len(group), operands, inside & mask[group[0]] & owner)
            for register, x in zip(group, unpack(words, dtype, len(group)) if is_used else ()):
                old[register] = x
        return old if is_used else []

    if access := TensorAccess(view, layout, context) if view.is_global else None:
        old = access.in_vectors(op.contiguity(context.op_context), move, [type_of(dtype)] * layout.size * is_used)
    else:
        in_buffer = element_addresses(view, layout, context)
        old = move(())
    if not is_used:
        return [[] for _ in op.results]
    if context.role.partition.elected or not layout.replica_bits:
        return [old]
    if plan := context.lowered.exchanges.sharing(layout, dtype):
        return [through_shared(old, plan, dtype, context)]
    return [shuffled(old, dtype, context.role.thread & (layout.lanes - 1 & ~layout.replica_bits), context.isa)]
