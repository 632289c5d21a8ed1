"""The budget of shared memory: how many blocks share a multiprocessor, and how many stages each ring gets."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from math import prod

from tilewright.lang.diagnostics import plural
from tilewright.lowering.memory.allocation import PATTERN_BYTES
from tilewright.lowering.remarks import Remark, Rewrite
from tilewright.lowering.schedule.caution import Caution
from tilewright.lowering.schedule.epilogue import Output, staging_bytes
from tilewright.lowering.schedule.load_groups import Ring, StreamedLoad
from tilewright.lowering.schedule.mma_selection import operand_dtype, runs_asynchronously
from tilewright.lowering.schedule.registers import peak_registers, registers_at_launch
from tilewright.lowering.schedule.streams import PipelineAnalysis
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.program import Program

BOOKKEEPING_BYTES = 2 * PATTERN_BYTES
"""The shared memory that rings leave for mbarriers, small scratch areas and alignment."""
_MOST_STAGED_BYTES = 48 << 10
_ENOUGH_STAGES, _MOST_STAGES, _MOST_OPTIONAL = 4, 8, 12


def size_rings(
    pipeline: PipelineAnalysis, outputs: list[Output], program: Program, reserve_bytes: int, remarks: list[Remark]
) -> int:
    """Sets each ring's stages, and gives up the optional loads and the staging of outputs if they do not fit.

    Returns how many blocks share a multiprocessor: 0 if there is nothing to stream, or no room.
    """
    if not pipeline.groups:
        return 0
    target, needs_scratch = program.target, reserve_bytes > 0
    reserve_bytes += sum(op.type.bytes for op in program.body.walk() if isinstance(op, ops.Shared))
    reserve_bytes += _staged_operand_bytes(pipeline, program)
    is_light = program.warps == target.warpgroup_warps and pipeline.caution < Caution.SERIAL
    is_light = is_light and peak_registers(program) <= registers_at_launch(target, program.warps + 1, 2)
    is_light = is_light and all(stream.is_always_by_tma for stream in pipeline.streams)
    is_light = is_light and 2 * pipeline.columns <= target.tmem_columns
    if needs_scratch:
        outputs[:] = _narrow_enough(outputs, pipeline, target.shared_bytes - BOOKKEEPING_BYTES - reserve_bytes)
    wanted = staging_bytes(outputs)
    for blocks, least, staging in ((2, 3, wanted), (1, 2, wanted), (1, 2, 0))[not is_light :]:
        room = (target.shared_bytes + PATTERN_BYTES) // blocks - PATTERN_BYTES - BOOKKEEPING_BYTES
        if _fit_operands(pipeline, room - reserve_bytes - staging, least, remarks):
            if staging < wanted:
                outputs[:] = [replace(output, is_staged=False) for output in outputs]
            remarks += _described(pipeline)
            return blocks
    text = "no producer role: the stages of its operands do not fit in shared memory"
    remarks.append(Remark(pipeline.span, text + " beside staging and scratch" * needs_scratch))
    return 0


def _narrow_enough(outputs: list[Output], pipeline: PipelineAnalysis, room_bytes: int) -> list[Output]:
    """Stages the outputs in parts of half the width, if that gives the loops a stage that they lack."""
    sizes = {ring: sum(stream.tile.bytes for stream in ring.groups[0].operands) for ring in pipeline.rings}
    stage_bytes = sum(size for ring, size in sizes.items() if ring.loop)

    def stages(chosen: list[Output]) -> int:
        return min(_ENOUGH_STAGES, 1 + (room_bytes - staging_bytes(chosen) - sum(sizes.values())) // stage_bytes)

    return max(outputs, [output.halved for output in outputs], key=stages)


def _staged_operand_bytes(pipeline: PipelineAnalysis, program: Program) -> int:
    """The most that the computed right operands of one loop need, as the MMAs read those from shared memory."""
    in_rings, total = {use for stream in pipeline.streams for use in stream.direct}, Counter[object]()
    for op in pipeline.ancestors:
        if isinstance(op, ops.Dot) and (op, 1) not in in_rings and runs_asynchronously(op, program):
            total[pipeline.loop_of(op)] += prod(op.b.shape) * operand_dtype(op, op.b, program.target).bytes
    return min(max(total.values(), default=0), _MOST_STAGED_BYTES)


def _fit_operands(pipeline: PipelineAnalysis, room_bytes: int, least: int, remarks: list[Remark]) -> bool:
    """Optional loads are admitted while they leave the operands enough stages: three for one in a loop, else four."""
    every, admitted = pipeline.streams, list[StreamedLoad]()

    def stages_with(chosen: list[StreamedLoad]) -> int:
        pipeline.streams = [stream for stream in every if not stream.is_optional or stream in chosen]
        pipeline.regroup()
        fits = _fit(pipeline.rings, room_bytes, least)
        return min(ring.stages for ring in pipeline.rings if ring.loop) if fits else 0

    def rank(stream: StreamedLoad) -> tuple[bool, int]:
        return pipeline.loop_of(stream.load) is None, stream.tile.bytes

    if not (stages := stages_with([])):
        pipeline.streams = every
        return False
    for i, stream in enumerate(sorted((x for x in every if x.is_optional), key=rank)):
        enough = min(stages, 3 if pipeline.loop_of(stream.load) else _ENOUGH_STAGES)
        if i < _MOST_OPTIONAL and (found := stages_with([*admitted, stream])) >= enough:
            admitted, stages = [*admitted, stream], found
        else:
            text = "not streamed: the shared memory is set aside for other rings, staging and scratch"
            remarks.append(Remark(stream.load.span, text))
    return stages_with(admitted) > 0


def _fit(rings: list[Ring], room_bytes: int, least: int) -> bool:
    """Shares out the stages. Loads in loops come first; once they have three, loads outside loops get a second."""
    for ring in rings:
        ring.stages = (ring.loop.stages or least) if ring.loop else 1

    def grow(chosen: list[Ring], most: int) -> None:
        while chosen and chosen[0].stages < most and spare() >= sum(ring.stage_bytes for ring in chosen):
            for ring in chosen:
                ring.stages += 1

    def spare() -> int:
        return room_bytes - sum(ring.stages * ring.stage_bytes for ring in rings)

    open_ended = [ring for ring in rings if ring.loop and not ring.loop.stages]
    grow(open_ended, 3)
    grow([ring for ring in rings if not ring.loop and ring.groups[0].operands], 2)
    grow(open_ended, _MOST_STAGES)
    grow([ring for ring in rings if not ring.loop and not ring.groups[0].operands], 2)
    return spare() >= 0


def _described(pipeline: PipelineAnalysis) -> list[Remark]:
    found = []
    for group in pipeline.groups:
        ring = group.ring
        text = f"streamed through a ring of {plural(ring.stages, 'stage')} of {ring.stage_bytes:,} bytes"
        for stream in group.streams:
            found.append(Remark(stream.load.span, text, Rewrite.TMA_LOAD if stream.by_tma else Rewrite.ASYNC_COPY))
            if stream.has_edges:
                edges = "TMA copies each window that lies within the view's bounds, and `copy_async` the others"
                found.append(Remark(stream.load.span, edges, Rewrite.NARROWED_LOAD))
        if group.loop and group is not ring.groups[0]:
            found.append(Remark(group.loop.span, "it goes on in the rings of an earlier loop", Rewrite.SHARED_RING))
    return found
