"""Pipelines a loop without roles: each iteration starts the `copy_async`s of a later one. This needs only Ampere.

    copy(0); copy(1)                    iterations 0 and 1, with three stages
    for k in range(0, K, BK):
        copy_wait(1)
        acc = dot(ring[s], ..., acc)
        copy(k + 2 * BK)                masked off past the end

It serves the targets that have no asynchronous MMA, and the kernels that get no producer. Where only one stage fits,
each iteration copies its own operands and waits for them, which still keeps them out of registers. A target without
`copy_async` gets the form in `register_prefetch.py`.
"""

from __future__ import annotations

from collections import defaultdict

from tilewright.lowering.builder import Builder
from tilewright.lowering.canonical.loops import counts_up
from tilewright.lowering.remarks import Remark, Rewrite
from tilewright.lowering.schedule.caution import Caution
from tilewright.lowering.schedule.load_groups import StreamedLoad
from tilewright.lowering.schedule.mma_selection import StagedOperands
from tilewright.lowering.schedule.register_prefetch import prefetch_through_registers
from tilewright.lowering.schedule.rings import read_from_slot, slot_of
from tilewright.lowering.schedule.stages import BOOKKEEPING_BYTES
from tilewright.lowering.schedule.streams import PipelineAnalysis
from tilewright.semantic.analysis.analyses import Analyses
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Op, Region, Value
from tilewright.semantic.ir.dtypes import BOOL, I64
from tilewright.semantic.ir.formulas import Formula
from tilewright.semantic.ir.types import Tile
from tilewright.targets import Feature

_USUAL_STAGES = 3
_MOST_STAGES = 4


def prefetch_loops(
    analyses: Analyses, reserve_bytes: int, caution: Caution, remarks: list[Remark]
) -> StagedOperands | None:
    """Leaves `reserve_bytes` of shared memory for other uses. Returns None if it changed nothing."""
    program, pipeline = analyses.program, PipelineAnalysis(analyses, caution, remarks, with_roles=False)
    own = sum(op.type.bytes for op in program.body.walk() if isinstance(op, ops.Shared))
    room = program.target.shared_bytes - own - reserve_bytes
    if not program.target.has(Feature.ASYNC_COPY):
        return prefetch_through_registers(analyses, pipeline, room, remarks)  # It has no barriers.
    room -= BOOKKEEPING_BYTES
    loops: dict[ops.Loop, list[StreamedLoad]] = defaultdict(list)
    for group in pipeline.groups:
        if (loop := group.loop) and group.region is loop.body and counts_up(loop, analyses.ranges):
            loops[loop] += [stream for stream in group.streams if pipeline.address_ops(stream, loop) is not None]
    staged, done = StagedOperands(), []
    for loop, streams in loops.items():
        if not streams or any(isinstance(op, ops.Loop) and loops.get(op) for op in loop.body.walk()):
            continue  # Waits count the latest groups, so an inner loop's waits would also cover the outer's copies.
        size = sum(stream.load.result.type.bytes for stream in streams)
        stages = loop.stages or min(room // size, max(_USUAL_STAGES, min(_MOST_STAGES, room // 2 // size)))
        if stages < 2 or stages * size > room:
            text = f"not pipelined: shared memory has room for {max(room // size, 0)} of its {max(stages, 2)} stages"
            remarks.append(Remark(loop.span, text))
            if loop.stages or stages < 1:
                continue
        prefetcher = _Prefetcher(loop, streams, stages, pipeline)
        if stages == 1:
            prefetcher.rewrite_in_place(program.body, staged)
            rewrite, text = Rewrite.SINGLE_STAGE, f"copied by `copy_async` into one stage of {size:,} bytes"
        else:
            prefetcher.rewrite(program.body, staged)
            rewrite = Rewrite.PREFETCH
            text = f"prefetched by `copy_async` through a ring of {stages} stages of {size:,} bytes"
        remarks += [Remark(stream.load.span, text, rewrite) for stream in streams]
        done += streams
    return staged if done else None


class _Prefetcher:
    def __init__(self, loop: ops.Loop, streams: list[StreamedLoad], stages: int, pipeline: PipelineAnalysis) -> None:
        self._loop, self._streams, self._stages = loop, streams, stages
        self._into_registers = {stream: pipeline.is_read_into_registers(stream) for stream in streams}
        needed = {op for stream in streams for op in pipeline.address_ops(stream, loop) or ()}
        self._address_ops = [op for op in loop.body.ops if op in needed]
        self._rings: dict[StreamedLoad, Value] = {}

    def rewrite(self, body: Region, staged: StagedOperands) -> None:
        loop, ahead = self._loop, self._stages - 1
        before, first, copies, after = (Builder(loop.span) for _ in range(4))
        self._declare_rings(before)
        for iteration in range(ahead):
            self._copy(loop.start, iteration, before.constant(iteration), before)
        stage = Value(Tile(I64), "stage")
        self._copy(loop.counter, ahead, self._after(stage, ahead, copies), copies)
        first.add(ops.CopyWait(ahead - 1, span=loop.span))
        for stream in self._streams:
            read_from_slot(stream, slot_of(self._rings[stream], stage, first), staged, self._into_registers[stream])
        loop.carry(before.constant(0), stage, self._after(stage, 1, first))
        # Started last, the copies overlap the MMAs. With two stages they would then have no time to land.
        loop.body.ops = [*first.ops, *(loop.body.ops + copies.ops if ahead > 1 else copies.ops + loop.body.ops)]
        after.add(ops.CopyWait(0, span=loop.span))
        self._surround(body, before.ops, after.ops)

    def rewrite_in_place(self, body: Region, staged: StagedOperands) -> None:
        """With one stage, an iteration starts all its own copies, and waits for each where the load stood."""
        loop, before, copies = self._loop, Builder(self._loop.span), Builder(self._loop.span)
        self._declare_rings(before)
        work = [op for op in loop.body.ops if op not in self._address_ops]
        streams = sorted(self._streams, key=lambda stream: work.index(stream.load))
        for started, stream in enumerate(streams, 1):
            load, slot = stream.load, slot_of(self._rings[stream], copies.constant(0), copies)
            mask = copies.broadcast(load.mask or copies.constant(True, BOOL), slot.shape)
            copies.add(ops.CopyAsync(slot, load.view, mask, span=load.span))
            copies.add(ops.CopyCommit(span=load.span))
            work.insert(work.index(load), ops.CopyWait(len(streams) - started, span=load.span))
            read_from_slot(stream, slot, staged, self._into_registers[stream])
        loop.body.ops = [*self._address_ops, *copies.ops, *work]
        self._surround(body, before.ops, [])

    def _declare_rings(self, build: Builder) -> None:
        for stream in self._streams:
            view = stream.load.view
            self._rings[stream] = build.buffer(view.dtype, (self._stages, *view.shape), "a ring of operands")
            self._rings[stream].name = f"{view.memory.name}_ring"

    def _surround(self, body: Region, before: list[Op], after: list[Op]) -> None:
        for region in list(body.regions()):
            region.ops = [x for op in region.ops for x in ((*before, op, *after) if op is self._loop else (op,))]

    def _after(self, stage: Value, iterations: int, build: Builder) -> Value:
        return build.apply(Formula.MOD, build.apply(Formula.ADD, stage, iterations), self._stages)

    def _copy(self, counter: Value, iterations: int, stage: Value, build: Builder) -> None:
        """Starts the copies for what the loop loads that many iterations after the one with this counter."""
        loop = self._loop
        assert loop.stop is not None
        later = build.apply(Formula.ADD, counter, build.apply(Formula.MUL, loop.step, iterations))
        exists, value_map = build.apply(Formula.LT, later, loop.stop), {loop.counter: later}
        build.ops += [op.clone(value_map) for op in self._address_ops]
        for stream in self._streams:
            load = stream.load.clone(dict(value_map))
            assert isinstance(load, ops.Load)
            slot = slot_of(self._rings[stream], stage, build)
            mask = build.apply(Formula.AND, load.mask, exists) if load.mask else exists
            build.add(ops.CopyAsync(slot, load.view, build.broadcast(mask, slot.shape), span=load.span))
        build.add(ops.CopyCommit(span=loop.span))
