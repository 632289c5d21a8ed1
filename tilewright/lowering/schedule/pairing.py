"""Pairs neighbouring tiles in a cluster, so that each block fetches half of what both need and multicasts it."""

from __future__ import annotations

from tilewright.lowering.builder import Builder
from tilewright.lowering.remarks import Remark, Rewrite
from tilewright.lowering.schedule.streams import PipelineAnalysis, StreamedLoad
from tilewright.semantic.analysis.analyses import Analyses
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Value
from tilewright.semantic.ir.effects import effects_of
from tilewright.semantic.ir.formulas import Formula
from tilewright.semantic.ir.views import View
from tilewright.targets import Target

BOTH_BLOCKS = 0b11


def pair_tiles(analyses: Analyses, pipeline: PipelineAnalysis, remarks: list[Remark]) -> int | None:
    """Marks for multicast the loads that neighbours along one grid axis have in common, and returns that axis."""
    if any(effect.view.peer for op in pipeline.ancestors for effect in effects_of(op)):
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
    for stream in common[axis]:
        stream.multicast = True
        text = f"multicast to two neighbours along axis {axis} of the grid"
        remarks.append(Remark(stream.load.span, text, Rewrite.MULTICAST))
    return axis


def _may_wait_on_other_blocks(pipeline: PipelineAnalysis) -> bool:
    exits = [op.leave for op in pipeline.ancestors if isinstance(op, ops.Loop)]
    return any(isinstance(value.producer, ops.Atomic) for value in pipeline.backward_slice(exits))


def _can_be_halved(stream: StreamedLoad, target: Target) -> bool:
    view = stream.load.view
    return stream.by_tma and max(view.shape) * view.dtype.bytes % (2 * target.banks.line_bytes) == 0


def half_of(view: View, rank: Value, build: Builder) -> View:
    """The half of a view, cut along its longer axis, that the block of this cluster rank fetches."""
    axis = view.shape.index(max(view.shape))
    size = view.shape[axis] // 2
    return build.part(view, axis, build.apply(Formula.MUL, rank, size), size)
