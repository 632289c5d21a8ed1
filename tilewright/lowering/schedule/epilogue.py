"""Writes results through shared memory and TMA, a few columns at a time, so that the consumer can go on."""

from __future__ import annotations

from collections import Counter

from tilewright.lang.records import record
from tilewright.layouts.shapes import linear_part, with_item
from tilewright.lowering.builder import Builder, replace_ops
from tilewright.lowering.remarks import Remark, Rewrite
from tilewright.lowering.schedule.streams import PipelineAnalysis, why_not_tma
from tilewright.semantic.analysis.analyses import Analyses
from tilewright.semantic.ir import ops, tma
from tilewright.semantic.ir.core import Op, Region
from tilewright.semantic.ir.effects import effects_of
from tilewright.semantic.ir.views import Index, View

_PART_BYTES_PER_WARP = 2048
_LEAST_COLUMNS = 16


@record
class Output:
    store: ops.Store
    axis: int
    """The axis along which the tile is cut into parts: the one that holds the accumulator's columns."""
    width: int

    @property
    def parts(self) -> int:
        return self.store.view.shape[self.axis] // self.width

    @property
    def staging_bytes(self) -> int:
        return self.store.view.tile.bytes // self.parts * min(2, self.parts)


def find_outputs(analyses: Analyses, pipeline: PipelineAnalysis, remarks: list[Remark]) -> list[Output]:
    views = [effect.view for op in pipeline.ancestors for effect in effects_of(op) if effect.view.is_global]
    accesses, outputs = Counter(analyses.storage(view.memory) for view in views), []
    for op in pipeline.ancestors:
        if not (isinstance(op, ops.Store) and op.view.is_global and len(op.view.shape) == 2):
            continue
        made = pipeline.backward_slice([op.value])
        if not any(isinstance(value.producer, ops.Dot) for value in made) or min(map(linear_part, op.view.shape)) < 16:
            continue
        reason = why_not_tma(op.view, analyses)
        if op.mask or op.cache or op.evict:
            reason = "it has a mask or a cache hint"
        elif pipeline.loop_of(op) or accesses[analyses.storage(op.view.memory)] > 1:
            reason = "it must stay in order with the kernel's other accesses to this tensor"
        elif pipeline.order.releases_after(op):
            reason = "a release must wait for it"
        elif analyses.tensors[op.view.memory].extent_bytes < tma.ALIGNMENT_BYTES:
            reason = "the tensor's rows are no multiple of 16 bytes"
        elif any(analyses.ranges[index.origin].low < 0 for index in op.view.indices):
            reason = "the window may start at a negative index"
        if reason:
            remarks.append(Remark(op.span, f"stored from registers: {reason}"))
        else:
            remarks.append(Remark(op.span, "stored by TMA", Rewrite.TMA_STORE))
            axis = int(not _is_transposed(op))
            width, line_bytes = linear_part(op.view.shape[axis]), op.view.tile.bytes // op.view.shape[axis]
            while width > _LEAST_COLUMNS and width * line_bytes > _PART_BYTES_PER_WARP * analyses.program.warps:
                width //= 2
            outputs.append(Output(op, axis, width))
    return outputs


def _is_transposed(store: ops.Store) -> bool:
    op = store.value.producer
    while isinstance(op, ops.Elementwise):
        op = next(value for value in op.inputs if value.is_tile).producer
    return isinstance(op, ops.Permute) and op.order == (1, 0)


def stage_outputs(work: Region, outputs: list[Output], head: Builder) -> None:
    planned = {output.store: output for output in outputs}

    def expand(op: Op, build: Builder) -> list | None:
        if not isinstance(op, ops.Store) or not (output := planned.get(op)):
            return None
        shape = with_item(op.view.shape, output.axis, output.width)
        buffer = head.buffer(op.view.dtype, (min(2, output.parts), *shape), "a staged TMA store")
        buffer.name, zero = f"{op.view.memory.name}_staging", build.constant(0)
        for part in range(output.parts):
            start = part * output.width
            if part != 1:  # The previous tile's stores ended long ago, so waiting for them all costs nothing.
                build.add(ops.TmaStoreWait(min(part, 1), span=op.span))
            slot = View(buffer, (Index(build.constant(part % 2)), Index(zero, 0), Index(zero, 1)), shape)
            build.store(slot, build.slice(op.value, output.axis, start, output.width))
            build.add(ops.TmaStore(build.part(op.view, output.axis, start, output.width), slot, span=op.span))
        return []

    replace_ops(work, expand)
