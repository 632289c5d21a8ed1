"""The ops that make tiles or rearrange them within a thread's own registers, and those that emit no instruction."""

from __future__ import annotations

from tilewright.layouts.shapes import flatten, unflatten, with_item
from tilewright.lowering.backends.common.context import GpuContext, emits
from tilewright.lowering.backends.common.positions import Positions
from tilewright.lowering.backends.common.scalars import Registers, constant
from tilewright.semantic.ir import ops


@emits(ops.Constant)
def _constant(op: ops.Constant, context: GpuContext) -> list[Registers]:
    return [[constant(op.value, op.type.dtype)] * context.layout(op.result).size]


@emits(ops.Arange)
def _arange(op: ops.Arange, context: GpuContext) -> list[Registers]:
    positions = Positions(context.layout(op.result), context.role.thread)
    return [[positions.along(0, register).value for register in range(positions.layout.size)]]


@emits(ops.FixLayout)
def _fix_layout(op: ops.FixLayout, context: GpuContext) -> list[Registers]:
    return [context[op.x]]


@emits(ops.Broadcast, ops.Reshape, ops.Permute, ops.Slice)
def _rearrange(op: ops.Broadcast | ops.Reshape | ops.Permute | ops.Slice, context: GpuContext) -> list[Registers]:
    return [rearranged(op, context[op.x], context)]


def rearranged(
    op: ops.Broadcast | ops.Reshape | ops.Permute | ops.Slice, values: Registers, context: GpuContext
) -> Registers:
    """Layout inference has ensured that no data crosses threads, and that every thread picks the same registers."""
    source, held = context.layout(op.x), context.layout(op.result).held
    match op:
        case ops.Broadcast():
            wanted = [tuple(x * (n > 1) for x, n in zip(at, source.shape)) for at in held]
        case ops.Reshape():
            wanted = [unflatten(flatten(at, op.shape), source.shape) for at in held]
        case ops.Permute():
            wanted = [tuple(at[op.order.index(axis)] for axis in range(len(at))) for at in held]
        case ops.Slice():
            wanted = [tuple(x + start for x, start in zip(at, op.starts)) for at in held]
    return [values[source.register_at[at]] for at in wanted]


@emits(ops.Concat)
def _concat(op: ops.Concat, context: GpuContext) -> list[Registers]:
    placed, start = {}, 0
    for part in op.parts:
        for at, x in zip(context.layout(part).held, context[part]):
            placed[with_item(at, op.axis, at[op.axis] + start)] = x
        start += part.shape[op.axis]
    return [[placed[at] for at in context.layout(op.result).held]]


@emits(ops.Unpack)
def _unpack(op: ops.Unpack, context: GpuContext) -> list[Registers]:
    placed = {}
    for at, byte in zip(context.layout(op.x).held, context[op.x]):
        for i, x in enumerate(context.isa.unpack_byte(byte, op.format, op.dtype)):
            placed[with_item(at, op.axis, 2 * at[op.axis] + i)] = x
    return [[placed[at] for at in context.layout(op.result).held]]


@emits(ops.Shared, ops.MBarriers)
def _allocation(op: ops.Shared | ops.MBarriers, context: GpuContext) -> list[Registers]:
    return [[context.address(context.lowered.memory.buffers[op.result]).value]]


@emits(ops.Assume)
def _assume(op: ops.Assume, context: GpuContext) -> None:
    """Only the range analysis uses an `assume`."""
