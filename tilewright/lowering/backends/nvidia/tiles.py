"""Ops that make tiles or pick from a thread's own registers."""

from __future__ import annotations

from mlir.dialects import nvvm

from tilewright.layouts.shapes import flatten, unflatten, with_item
from tilewright.lowering.abi import SlotKind
from tilewright.lowering.backends.common.packing import pack, unpack, word_bits
from tilewright.lowering.backends.common.positions import Positions
from tilewright.lowering.backends.common.scalars import Int, constant, integer
from tilewright.lowering.backends.nvidia import ptx
from tilewright.lowering.backends.nvidia.context import Context, Registers, emits
from tilewright.lowering.backends.nvidia.conversions import convert
from tilewright.lowering.backends.nvidia.formulas import elementwise
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.dtypes import BOOL


@emits(ops.Constant)
def _constant(op: ops.Constant, context: Context) -> list[Registers]:
    return [[constant(op.value, op.type.dtype)] * context.layout(op.result).size]


@emits(ops.Arange)
def _arange(op: ops.Arange, context: Context) -> list[Registers]:
    positions = Positions(context.layout(op.result), context.seat.thread)
    return [[positions.along(0, register).value for register in range(positions.layout.size)]]


def _special(name: str) -> Int:
    return Int(getattr(nvvm, f"read_ptx_sreg_{name}")(integer(32))).to(64)


def grid_side(axis: int, context: Context) -> Int:
    folded = context.lowered.analyses.specialization.folded
    return context.slot(SlotKind.GRID, index=axis) if folded else _special(f"nctaid_{'xyz'[axis]}")


def block_number() -> Int:
    """x fastest, which is the same whether or not the grid is folded."""
    return (_special("ctaid_z") * _special("nctaid_y") + _special("ctaid_y")) * _special("nctaid_x") + _special(
        "ctaid_x"
    )


@emits(ops.Position)
def _position(op: ops.Position, context: Context) -> list[Registers]:
    match op.quantity:
        case ops.Quantity.PROGRAM_ID if context.lowered.analyses.specialization.folded:
            found = block_number()
            for axis in range(op.axis):
                found //= grid_side(axis, context)
            found %= grid_side(op.axis, context)
        case ops.Quantity.PROGRAM_ID:
            found = _special(f"ctaid_{'xyz'[op.axis]}")
        case ops.Quantity.NUM_PROGRAMS:
            found = grid_side(op.axis, context)
        case ops.Quantity.NUM_SMS:
            found = context.slot(SlotKind.NUM_SMS)
        case ops.Quantity.CLUSTER_RANK:
            found = _special("cluster_ctarank") if context.lowered.program.cluster_size > 1 else Int(0, 64)
        case ops.Quantity.ROLE_ID:
            found = context.seat.copy.to(64)
    return [[found.value]]


@emits(ops.Elementwise)
def _elementwise(op: ops.Elementwise, context: Context) -> list[Registers]:
    return [elementwise(op, context)]


@emits(ops.InlinePtx)
def _inline_ptx(op: ops.InlinePtx, context: Context) -> list[Registers]:
    count, results = context.layout(op.results[0]).size, [list[object]() for _ in op.dtypes]
    widths = [1 if dtype is BOOL else word_bits(dtype, op.pack) for dtype in op.dtypes]
    counts = [-(-op.pack * dtype.bits // bits) for dtype, bits in zip(op.dtypes, widths)]
    for start in range(0, count, op.pack):
        inputs = []
        for value in op.inputs:
            elements = [context.spread(value, count)[min(start + i, count - 1)] for i in range(op.pack)]
            inputs += elements if value.dtype is BOOL else pack(elements, value.dtype)
        words = iter(
            ptx.user_text(op.text, [integer(bits) for bits, n in zip(widths, counts) for _ in range(n)], inputs)
        )
        for result, dtype, n in zip(results, op.dtypes, counts):
            mine = [next(words) for _ in range(n)]
            result += mine if dtype is BOOL else unpack(mine, dtype, op.pack)
    return [result[:count] for result in results]


@emits(ops.FixLayout)
def _fix_layout(op: ops.FixLayout, context: Context) -> list[Registers]:
    return [context[op.x]]


@emits(ops.ConvertLayout)
def _convert_layout(op: ops.ConvertLayout, context: Context) -> list[Registers]:
    return [convert(context[op.x], context.layout(op.x), context.layout(op.result), op.x.dtype, context)]


@emits(ops.Broadcast, ops.Reshape, ops.Permute, ops.Slice)
def _renumber(op: ops.Broadcast | ops.Reshape | ops.Permute | ops.Slice, context: Context) -> list[Registers]:
    """Inference has made each thread hold what it needs, in the register where thread 0 holds it."""
    source, values, held = context.layout(op.x), context[op.x], context.layout(op.result).held
    match op:
        case ops.Broadcast():
            wanted = [tuple(x * (n > 1) for x, n in zip(at, source.shape)) for at in held]
        case ops.Reshape():
            wanted = [unflatten(flatten(at, op.shape), source.shape) for at in held]
        case ops.Permute():
            wanted = [tuple(at[op.order.index(axis)] for axis in range(len(at))) for at in held]
        case ops.Slice():
            wanted = [tuple(x + start for x, start in zip(at, op.starts)) for at in held]
    return [[values[source.register_at[at]] for at in wanted]]


@emits(ops.Concat)
def _concat(op: ops.Concat, context: Context) -> list[Registers]:
    placed, start = {}, 0
    for part in op.parts:
        for at, x in zip(context.layout(part).held, context[part]):
            placed[with_item(at, op.axis, at[op.axis] + start)] = x
        start += part.shape[op.axis]
    return [[placed[at] for at in context.layout(op.result).held]]
