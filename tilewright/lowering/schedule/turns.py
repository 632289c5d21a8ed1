"""Lets a consumer's two warpgroups take turns on the tensor cores, so that one computes while the other multiplies.

Left alone, they start their MMAs together, wait together, and then compete for the arithmetic units. A turn is a run of
MMAs in a loop. Each warpgroup waits on a named barrier of its own before the first, and arrives on the other's after
the last. No data depends on this, so it is a plan for the emitter and no part of the IR.

It cannot deadlock. Both take the same turns. Within one it waits only for MMAs and for stages of rings,
which were released in earlier iterations, and the loop has no barrier that needs the other warpgroup.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from tilewright.lowering.memory.allocation import MemoryPlan
from tilewright.lowering.remarks import Remark, Rewrite
from tilewright.lowering.schedule.costs import Costs
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Op, Region
from tilewright.semantic.ir.program import Program

_LITTLE_ARITHMETIC = 32
"""Cycles."""


@dataclass
class Turns:
    body: Region | None = None
    """The role whose warpgroups take them."""
    starts: set[Op] = field(default_factory=set)
    """The ops before which a warpgroup waits for its turn."""
    ends: set[Op] = field(default_factory=set)
    """The ops after which it passes the turn on."""


def plan_turns(program: Program, memory: MemoryPlan, remarks: list[Remark]) -> Turns:
    """This comes after barriers are inserted, and applies only to a consumer that the compiler made."""
    turns = Turns()
    if not program.blocks_per_sm or program.warps != 2 * program.target.warpgroup_warps:
        return turns
    costs = Costs(program.body, program.target, program.warps)
    (consumer,) = (op.own_role.body for op in program.body.ops if isinstance(op, ops.Specialize) and op.own_role)
    for loop in (op for op in consumer.walk() if isinstance(op, ops.Loop)):
        steps, inner = loop.body.ops, list(loop.body.walk())
        tensor = costs.warpgroups * sum(costs.on_tensor_cores(op) for op in steps if isinstance(op, ops.Wgmma))
        if not 0 < tensor < 8 * costs.arithmetic(steps) or any(isinstance(op, ops.Loop) for op in inner):
            continue
        if any(isinstance(op, ops.RoleBarrier) or op in memory.scratch for op in inner):
            remarks.append(Remark(loop.span, "its warpgroups cannot take turns, as they meet at a barrier in it"))
            continue
        if runs := _runs(steps, costs):
            remarks.append(Remark(loop.span, "its warpgroups take turns on the tensor cores", Rewrite.TURNS))
            turns.body = consumer
            turns.starts.update(run[0] for run in runs)
            turns.ends.update(run[-1] for run in runs)
    return turns


def _runs(steps: list[Op], costs: Costs) -> list[list[Op]]:
    """The MMAs that are started together, each time before a wait.

    There are none if a warpgroup goes on from an MMA to arithmetic. It then keeps both units busy by itself, and
    waiting for a turn only holds it up.
    """
    runs, run = list[list[Op]](), list[Op]()
    for op in steps:
        if isinstance(op, ops.Wgmma):
            run.append(op)
        elif run and isinstance(op, ops.WgmmaWait):
            runs, run = [*runs, run], []
        elif run and costs.arithmetic([op]) > _LITTLE_ARITHMETIC:
            return []
    return [] if run else runs
