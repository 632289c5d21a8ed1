"""Rewrites a plain kernel whose loops load and multiply into an explicit one.

    for k in range(0, K, BK):                     specialize:
        acc = dot(load(a[...]),                       role producer: for each tile, for each k:
                  load(b[...]), acc)                      wait(empty[s]); tma_load(ring[s], a[...], full[s]); ...
    store(c[...], acc.to(T))                          role consumer: for each tile, for each k:
                                                          wait(full[s]); acc = wgmma(...); arrive(empty[s - 1])
                                                        store(staging, ...); tma_store(c[...], staging)

`streams` finds the loads that can run ahead, `persistence` makes each block loop over tiles, `rings` connects the two
roles, and `epilogue` stages the results. The consumer is the user's own code, so whatever else it does is kept.
"""

from __future__ import annotations

from collections.abc import Set
from math import prod

from tilewright.lang.source import Span
from tilewright.lowering.builder import Builder
from tilewright.lowering.remarks import Remark, Rewrite
from tilewright.lowering.schedule.caution import Caution
from tilewright.lowering.schedule.coarsening import find_coarsening, has_small_tiles, why_starved
from tilewright.lowering.schedule.epilogue import find_outputs, stage_outputs
from tilewright.lowering.schedule.jamming import dots_in, jam_neighbours
from tilewright.lowering.schedule.mma_selection import StagedOperands
from tilewright.lowering.schedule.persistence import make_persistent
from tilewright.lowering.schedule.registers import producer_registers
from tilewright.lowering.schedule.rings import Rings
from tilewright.lowering.schedule.stages import size_rings
from tilewright.lowering.schedule.streams import PipelineAnalysis
from tilewright.semantic.analysis.analyses import Analyses
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Op, Region
from tilewright.semantic.ir.program import Program

_COPYING_REGISTERS = 56
"""Registers for a producer whose threads all copy."""
_GATHERING_REGISTERS, _FEW_ACCUMULATORS = {True: 152, False: 72}, 64
"""Registers for a producer with many indices: more if each thread of its two consumers holds so few accumulators."""


def pipeline_loops(
    analyses: Analyses,
    reserve_bytes: int,
    caution: Caution,
    remarks: list[Remark],
    twins: Set[Op] = frozenset(),
    why_one_tile: str | None = None,
) -> StagedOperands | None:
    """Leaves `reserve_bytes` of shared memory for other uses. Returns None if it does not apply.

    `twins` are the ops of a block's second tile. `why_one_tile` is given if two were tried, and given up.
    """
    program, pipeline = analyses.program, PipelineAnalysis(analyses, caution, remarks)
    outputs = find_outputs(analyses, pipeline, remarks, twins) if pipeline.groups else []
    if not (blocks_per_sm := size_rings(pipeline, outputs, program, reserve_bytes, remarks)):
        return None
    if twins and (reason := why_starved(pipeline, twins)):
        remarks.append(Remark(pipeline.span, reason))
        return None
    if not twins and has_small_tiles(program):
        found = find_coarsening(analyses)
        reason = found.obstacle or why_starved(pipeline, twins) or why_one_tile or found.why_not
        remarks.append(Remark(pipeline.span, f"a block takes one tile at a time: {reason}"))
    head = Builder(pipeline.span)
    work = make_persistent(analyses, pipeline, outputs, blocks_per_sm, head, remarks, jammed=2 if twins else 1)
    rings = Rings(pipeline, head)
    producing, staged = rings.producer(work), rings.consumer(work)
    stage_outputs(work, outputs, program, head, remarks)
    roles = (
        helper_role("producer", producing, program, count_accumulators(work), pipeline.span),
        ops.Role("consumer", None, None, 1, work, pipeline.span),
    )
    program.body.ops = [*head.ops, ops.Specialize(roles, span=pipeline.span)]
    return staged


def pipeline_two_tiles(
    analyses: Analyses, reserve_bytes: int, caution: Caution, remarks: list[Remark]
) -> StagedOperands | None:
    """The same, for blocks that each take two tiles along the axis that the specialization names."""
    program, axis = analyses.program, analyses.specialization.coarsened
    if axis not in find_coarsening(analyses).axes:  # The plan did not look at which arguments are the same view.
        remarks.append(Remark(program.span, f"with these tensors, neighbours along axis {axis} share too little"))
        return None
    text = f"a block takes two neighbours along axis {axis} of the grid at once, and loads what they share once"
    loop = next(op for op in program.body.walk() if isinstance(op, ops.Loop) and dots_in(op))
    remarks.append(Remark(loop.span, text, Rewrite.COARSENING))
    return pipeline_loops(analyses, reserve_bytes, caution, remarks, jam_neighbours(analyses, axis))


def count_accumulators(body: Region) -> int:
    return sum(prod(op.acc.shape) for op in body.walk() if isinstance(op, ops.Dot))


def helper_role(name: str, body: Region, program: Program, accumulators: int, span: Span) -> ops.Role:
    """A producer or MMA role, for a consumer with this many warps and this many accumulator elements in all."""
    warps, target = program.warps, program.target
    alone = not any(value.is_tile for op in body.walk() for value in op.results)
    copies_every_stage = any(isinstance(op, ops.CopyArrive) for op in body.walk())
    registers = _COPYING_REGISTERS if copies_every_stage else producer_registers(program)
    are_few = accumulators <= _FEW_ACCUMULATORS * target.lanes * warps
    if warps == 2 * target.warpgroup_warps and _has_many_indices(body):
        registers = _GATHERING_REGISTERS[are_few]
    limit = registers if warps > target.warpgroup_warps else None
    return ops.Role(name, 1 if alone else target.warpgroup_warps, limit, 1, body, span)


def _has_many_indices(body: Region) -> bool:
    """Whether a copy gathers by several index tiles, as a convolution does. Each stays in registers during the loop."""
    copies = (op for op in body.walk() if isinstance(op, ops.CopyAsync))
    return any(sum(index.origin.is_tile for index in op.view.indices) > 1 for op in copies)
