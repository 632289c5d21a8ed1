"""Pairs neighbouring tiles in a cluster, so that each block fetches half of what both need.

It multicasts its half to the other block. Or, on Blackwell, it keeps it, and one MMA reads the halves of both.
"""

from __future__ import annotations

from dataclasses import replace

from tilewright.layouts.instructions.nvidia.tcgen05 import WIDEST_MMA
from tilewright.layouts.tensor_memory import FULL_ROWS
from tilewright.lowering.builder import Builder
from tilewright.lowering.interface import needs_tensor_order
from tilewright.lowering.remarks import Remark, Rewrite
from tilewright.lowering.schedule.epilogue import Output
from tilewright.lowering.schedule.load_groups import StreamedLoad
from tilewright.lowering.schedule.streams import PipelineAnalysis
from tilewright.semantic.analysis.analyses import Analyses
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.effects import effects_of
from tilewright.semantic.ir.formulas import Formula
from tilewright.semantic.ir.ops.tcgen05 import column_step
from tilewright.semantic.ir.views import View
from tilewright.targets import Feature, Target

BOTH_BLOCKS = 0b11


def pair_tiles(
    analyses: Analyses, pipeline: PipelineAnalysis, outputs: list[Output], remarks: list[Remark]
) -> int | None:
    """Marks for multicast the loads that neighbours along one grid axis have in common, and returns that axis."""
    if _accesses_peers(pipeline):
        return None
    looping = [
        stream for group in pipeline.groups if group.loop and len(group.ring.groups) == 1 for stream in group.operands
    ]
    streams = [stream for stream in looping if _can_be_halved(stream, pipeline.target)]
    common = {
        axis: [x for x in streams if axis not in pipeline.grid_axes(x)] for axis in analyses.specialization.pairable
    }
    axis = max(common, key=lambda axis: sum(x.load.result.type.bytes for x in common[axis]), default=None)
    if axis is None or not common[axis]:
        return None
    if _may_wait_on_other_blocks(pipeline):
        remarks.append(Remark(pipeline.span, "no multicast: a block that spins on an atomic would stall its neighbour"))
        return None
    if not pipeline.target.has(Feature.TCGEN05) and _would_fence(analyses, pipeline, outputs):
        reason = "a tensor that threads write has several accesses, so each stage's release would be a slow fence"
        remarks.append(Remark(pipeline.span, f"no multicast: {reason}"))
        return None
    for stream in common[axis]:
        stream.multicast = True
        text = f"multicast to two neighbours along axis {axis} of the grid"
        remarks.append(Remark(stream.load.span, text, Rewrite.MULTICAST))
    return axis


def pair_mmas(analyses: Analyses, pipeline: PipelineAnalysis, remarks: list[Remark]) -> int | None:
    """Halves the right operands, if neighbours along one grid axis have them all in common, and returns that axis.

    Every operand must be in a ring. The hardware cannot mix pairs with other MMAs in one kernel.
    """
    dots = [op for op in pipeline.ancestors if isinstance(op, ops.Dot)]
    columns = {x: {_columns_axis(dot) if side else None for dot, side in x.direct} for x in pipeline.streams}
    right = [stream for stream, axes in columns.items() if axes != {None}]
    around = (outer for op in (*dots, *(x.load for x in columns)) for outer in pipeline.ancestors[op])
    differing = pipeline.grid_axes_of([*(x for op in around for x in op.controls), *(x.load.result for x in right)])
    common = [axis for axis in analyses.specialization.pairable if axis not in differing]
    if not all(_suits_a_pair(dot) for dot in dots):
        reason = f"that takes rows in {FULL_ROWS}s, and up to {WIDEST_MMA} columns in 32s"
    elif not all(stream.is_always_by_tma and len(axes) == 1 for stream, axes in columns.items()):
        reason = "an operand is not always copied by TMA, or is used in two ways"
    elif _accesses_peers(pipeline) or _may_wait_on_other_blocks(pipeline):
        reason = "a block may wait for another"
    elif not analyses.specialization.pairable:
        reason = "no side of the grid is even, or this build was made with no tensors, and so cannot know"
    elif not common:
        reason = "along each even side of the grid, blocks differ in their loops or their right operands"
    else:
        for stream in right:
            (stream.halved,) = columns[stream]
        text = f"neighbours along axis {common[0]} of the grid multiply as a pair, each with half the right operand"
        remarks += [Remark(dot.span, text, Rewrite.PAIRED_MMAS) for dot in dots]
        return common[0]
    remarks.append(Remark(pipeline.span, f"blocks do not multiply in pairs: {reason}"))
    return None


def _suits_a_pair(dot: ops.Dot) -> bool:
    rows, columns = dot.acc.shape
    return rows % FULL_ROWS == 0 == columns % column_step(rows, dot.a.dtype, pair=True) and columns <= WIDEST_MMA


def _columns_axis(dot: ops.Dot) -> int:
    """The axis of the loaded tile along which the columns of the right operand run."""
    value, axis = dot.b, 1
    while isinstance(op := value.producer, ops.Permute):
        value, axis = op.x, op.order[axis]
    return axis


def _accesses_peers(pipeline: PipelineAnalysis) -> bool:
    return any(effect.view.peer for op in pipeline.ancestors for effect in effects_of(op))


def _may_wait_on_other_blocks(pipeline: PipelineAnalysis) -> bool:
    exits = [op.leave for op in pipeline.ancestors if isinstance(op, ops.Loop)]
    return any(isinstance(value.producer, ops.Atomic) for value in pipeline.backward_slice(exits))


def _would_fence(analyses: Analyses, pipeline: PipelineAnalysis, outputs: list[Output]) -> bool:
    """Once the outputs are staged. A narrowed one is then written both by TMA and by the threads."""
    staged = {output.store for output in outputs if output.is_staged}
    effects = (replace(x, async_proxy=op in staged) for op in pipeline.ancestors for x in effects_of(op))
    return any(store.view.is_narrowed for store in staged) or needs_tensor_order(effects, analyses)


def _can_be_halved(stream: StreamedLoad, target: Target) -> bool:
    view = stream.load.view
    return stream.is_always_by_tma and max(view.shape) * view.dtype.bytes % (2 * target.banks.line_bytes) == 0


def half_of(view: View, axis: int, build: Builder) -> View:
    """The half of a view that this block of a pair fetches."""
    rank, size = build.add(ops.Position(ops.Quantity.CLUSTER_RANK, span=build.span)).result, view.shape[axis] // 2
    return build.part(view, axis, build.apply(Formula.MUL, rank, size), size)
