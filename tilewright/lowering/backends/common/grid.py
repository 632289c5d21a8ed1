"""A block's position in the grid and in its cluster."""

from __future__ import annotations

from tilewright.lowering.abi import SlotKind
from tilewright.lowering.backends.common.context import GpuContext, emits
from tilewright.lowering.backends.common.isa import Isa
from tilewright.lowering.backends.common.scalars import TRUE, Int, Registers
from tilewright.semantic.ir import ops


def grid_side(axis: int, context: GpuContext) -> Int:
    folded = context.lowered.analyses.specialization.folded
    return context.slot(SlotKind.GRID, index=axis) if folded else context.isa.blocks_along(axis).to(64)


def block_number(isa: Isa) -> Int:
    """The block's linear index, with x fastest. It is the same whether or not the grid is folded."""
    row = isa.block_index(2).to(64) * isa.blocks_along(1).to(64) + isa.block_index(1).to(64)
    return row * isa.blocks_along(0).to(64) + isa.block_index(0).to(64)


def block_count(isa: Isa) -> Int:
    """The blocks that the driver launched."""
    return isa.blocks_along(0).to(64) * isa.blocks_along(1).to(64) * isa.blocks_along(2).to(64)


def is_in_grid(context: GpuContext) -> Int:
    """A folded grid is rounded up, and the blocks past its end do nothing."""
    if not context.lowered.analyses.specialization.folded:
        return TRUE
    return block_number(context.isa).less(grid_side(0, context) * grid_side(1, context) * grid_side(2, context))


@emits(ops.Position)
def _position(op: ops.Position, context: GpuContext) -> list[Registers]:
    match op.quantity:
        case ops.Quantity.PROGRAM_ID if context.lowered.analyses.specialization.folded:
            found = block_number(context.isa)
            for axis in range(op.axis):
                found //= grid_side(axis, context)
            found %= grid_side(op.axis, context)
        case ops.Quantity.PROGRAM_ID:
            found = context.isa.block_index(op.axis).to(64)
        case ops.Quantity.NUM_PROGRAMS:
            found = grid_side(op.axis, context)
        case ops.Quantity.NUM_SMS:
            found = context.slot(SlotKind.NUM_SMS)
        case ops.Quantity.CLUSTER_RANK:
            found = context.isa.cluster_rank().to(64) if context.lowered.program.cluster_size > 1 else Int(0, 64)
        case ops.Quantity.ROLE_ID:
            found = context.role.copy.to(64)
    return [[found.value]]
