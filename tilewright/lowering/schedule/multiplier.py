"""On Blackwell, gives the MMAs a role of their own if they depend on nothing that the consumer computes.

    role producer:    as on Hopper
    role multiplier:  for each tile: wait(acc_empty[t])
                        for each k: wait(full[s]); tcgen05_mma(..., accumulators[t]); tcgen05_commit(empty[s])
                        tcgen05_commit(acc_full[t])
    role consumer:    for each tile: wait(acc_full[t]); acc = load(accumulators[t]); arrive(acc_empty[t]); user code

With room for two sets of accumulators, one tile's MMAs overlap the consumer's epilogue for the tile before.

In a pair of blocks, the even one multiplies for both. The odd one's multiplier only tells it of each full stage.
"""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property, partial

from tilewright.lang.records import record
from tilewright.lowering.builder import Builder
from tilewright.lowering.remarks import Remark, Rewrite
from tilewright.lowering.schedule.caution import Caution
from tilewright.lowering.schedule.epilogue import find_outputs, stage_outputs
from tilewright.lowering.schedule.load_groups import Ring
from tilewright.lowering.schedule.mma_selection import StagedOperands
from tilewright.lowering.schedule.pairing import BOTH_BLOCKS, pair_mmas
from tilewright.lowering.schedule.persistence import make_persistent
from tilewright.lowering.schedule.rings import (
    Counts,
    RingRewriter,
    Rings,
    await_stage,
    barrier_at,
    position_of,
    slot_of,
)
from tilewright.lowering.schedule.stages import size_rings
from tilewright.lowering.schedule.streams import PipelineAnalysis
from tilewright.lowering.schedule.tcgen05_selection import columns_of
from tilewright.lowering.schedule.warp_specialization import count_accumulators, helper_role
from tilewright.semantic.analysis.analyses import Analyses
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Op, Region, Value, clone_region
from tilewright.semantic.ir.dataflow import LOADS_AND_CONTROL, remove_dead
from tilewright.semantic.ir.dtypes import BOOL, F32, I32
from tilewright.semantic.ir.formulas import Formula
from tilewright.semantic.ir.ops.values import constant_of
from tilewright.semantic.ir.types import TmemBuffer


def accumulate_loops(
    analyses: Analyses, reserve_bytes: int, caution: Caution, remarks: list[Remark]
) -> StagedOperands | None:
    """Leaves `reserve_bytes` of shared memory for other uses. Returns None if it changed nothing."""
    program, found = analyses.program, list[Remark]()
    pipeline = _TmemPipelineAnalysis(analyses, caution, found)
    if pipeline.groups and (reason := pipeline.why_not_tensor_memory()):
        remarks.append(Remark(pipeline.span, f"the MMAs get no role of their own: {reason}"))
        return None
    remarks += found
    pipeline.paired = pair_mmas(analyses, pipeline, remarks) if pipeline.groups else None
    outputs = find_outputs(analyses, pipeline, remarks) if pipeline.groups else []
    if not (blocks_per_sm := size_rings(pipeline, outputs, program, reserve_bytes, remarks)):
        return None
    sets = 2 if 2 * pipeline.columns * blocks_per_sm <= program.target.tmem_columns else 1
    where = f"accumulated by `tcgen05_mma` in tensor memory, which has {sets} set{'s' * (sets > 1)} of accumulators"
    remarks += [Remark(x.span, where, Rewrite.TENSOR_MEMORY) for dots in pipeline.in_flight_dots.values() for x in dots]
    text = "not streamed: where the MMAs have a role of their own, the rings hold only their operands"
    remarks += [Remark(load.span, text) for load in pipeline.unstreamed]
    head, acc_elements = Builder(pipeline.span), count_accumulators(program.body)
    work = make_persistent(analyses, pipeline, outputs, blocks_per_sm, head, remarks)
    rings = _TmemRings(pipeline, head, work, sets)
    helpers = {"producer": rings.producer(work), "multiplier": rings.multiplier(work)}
    rings.load_accumulators(work)
    stage_outputs(work, outputs, program, head, remarks)
    roles = [helper_role(name, body, program, acc_elements, pipeline.span) for name, body in helpers.items()]
    roles.append(ops.Role("consumer", None, None, 1, work, pipeline.span))
    program.body.ops = [*head.ops, ops.Specialize(tuple(roles), span=pipeline.span)]
    return StagedOperands()


class _TmemPipelineAnalysis(PipelineAnalysis):
    unstreamed: list[ops.Load]
    """The loads that Hopper's rings could have held. It is set whenever there are groups."""

    def _other_loads(self, operands: list[ops.Load]) -> list[ops.Load]:
        """Only the multiplier takes stages from the rings, so they hold nothing that the consumer needs."""
        self.unstreamed = super()._other_loads(operands)
        return []

    @cached_property
    def in_flight_dots(self) -> dict[ops.Loop, list[ops.Dot]]:
        """The loops whose `dot`s only accumulate, so that their results need not leave tensor memory."""
        in_rings = {use for stream in self.streams for use in stream.direct}
        loops = dict.fromkeys(group.loop for group in self.groups)
        return {loop: dots for loop in loops if loop and (dots := self._chained(loop, in_rings))}

    def _chained(self, loop: ops.Loop, direct: set[tuple[ops.Dot, int]]) -> list[ops.Dot] | None:
        dots = [op for op in loop.body.walk() if isinstance(op, ops.Dot)]
        if self._analyses.ranges[loop.step].low <= 0 or not loop.stop:
            return None
        chained = set()
        for value, following in zip(loop.body.arguments[1:], loop.body.results[1:]):
            chain = []
            while len(users := self._users[value]) == 1 and isinstance(dot := users[0], ops.Dot) and dot.acc is value:
                chain.append(dot)
                value = dot.result
            if value is following and len(users) == 1 and value.dtype in (F32, I32):
                chained.update(chain)
        in_place = all({(dot, 0), (dot, 1)} <= direct and self._regions[dot] is loop.body for dot in dots)
        return dots if in_place and chained == set(dots) else None

    def chains(self, loop: ops.Loop) -> dict[int, list[ops.Dot]]:
        """For the index of each value that the loop carries, the chain of `dot`s that accumulate into it."""
        found: dict[int, list[ops.Dot]] = {}
        for number, value in enumerate(loop.body.arguments[1:]):
            for dot in self.in_flight_dots[loop]:
                if dot.acc is value:
                    found.setdefault(number, []).append(dot)
                    value = dot.result
        return found

    @property
    def columns(self) -> int:
        """The columns of tensor memory that one set of accumulators takes, with padding for alignment."""
        shapes = [dots[0].acc.shape for loop in self.in_flight_dots for dots in self.chains(loop).values()]
        return sum(columns_of(shape, self.target) for shape in shapes)

    def why_not_tensor_memory(self) -> str | None:
        if any(isinstance(op, ops.Dot) and op.is_scaled for op in self.ancestors):
            return "block scales reach tensor memory through the consumer's registers"
        if sum(map(len, self.in_flight_dots.values())) < sum(isinstance(op, ops.Dot) for op in self.ancestors):
            return "not every `dot` just accumulates loaded operands, other than fp8, into what its loop carries"
        if any(map(self.is_read_into_registers, self.streams)):
            return "an operand of a `dot` is also needed in registers"
        if any(len({dot.a.dtype for dot in dots}) > 1 for x in self.in_flight_dots for dots in self.chains(x).values()):
            return "`dot`s of different dtypes add to one accumulator"
        if self.columns > (most := self.target.tmem_columns):
            return f"the accumulators take {self.columns} columns of tensor memory, and a block has {most}"
        return None


@record
class _Accumulators:
    """A loop's accumulators, as a ring from the multiplier to the consumer."""

    loop: ops.Loop
    region: Region
    """The region that holds the loop."""
    ring: Ring
    chains: dict[int, list[ops.Dot]]
    buffers: dict[int, Value]
    full: Value
    empty: Value


class _TmemRings(Rings):
    def __init__(self, pipeline: _TmemPipelineAnalysis, head: Builder, work: Region, sets: int) -> None:
        super().__init__(pipeline, head)
        self._accumulators: list[_Accumulators] = []
        self._is_pair, self._ready = pipeline.paired is not None, dict[Ring, Value]()
        for ring in pipeline.rings * self._is_pair:
            self._ready[ring] = head.add(ops.MBarriers(ring.stages, 1, span=head.span)).result
            self._ready[ring].name = "peer_full"
        parents = {op: region for region in work.regions() for op in region.ops}
        for loop in pipeline.in_flight_dots:
            chains, buffers = pipeline.chains(loop), {}
            for number, (dot, *_) in chains.items():
                kind = TmemBuffer(dot.acc.dtype, (sets, *dot.acc.shape))
                buffers[number] = head.add(ops.Tmem(kind, reason="a loop's accumulators", span=dot.span)).result
                buffers[number].name = "accumulators"
            full, empty = (head.add(ops.MBarriers(sets, n, span=head.span)).result for n in (1, 1 + self._is_pair))
            full.name, empty.name = "acc_full", "acc_empty"
            self._accumulators.append(_Accumulators(loop, parents[loop], Ring([], sets), chains, buffers, full, empty))
        self._rings += [accs.ring for accs in self._accumulators]

    def multiplier(self, work: Region) -> Region:
        if not self._is_pair:
            return self._copy_of(work, multiplies=True)
        build = Builder(self._pipeline.span)
        is_even = build.apply(Formula.EQ, build.add(ops.Position(ops.Quantity.CLUSTER_RANK, span=build.span)).result, 0)
        build.add(ops.If(is_even, *(self._copy_of(work, multiplies) for multiplies in (True, False)), span=build.span))
        return Region([], build.ops)

    def _copy_of(self, work: Region, multiplies: bool) -> Region:
        """A copy of the kernel's loops with only the MMAs and the waits for their operands, or with the waits alone."""
        region, rewriter, staged = clone_region(work, {}), RingRewriter(), StagedOperands()
        clones: dict[Op, Op] = dict(zip(work.walk(), region.walk()))
        regions = dict(zip(work.regions(), region.regions()))
        for old, new in regions.items():
            new.ops = [clones[op] for op in old.ops if self._is_for_producer(op)]
        for group in self._pipeline.groups:
            rewriter.advanced[regions[group.region]].append(group.ring)
            rewriter.before[clones[group.first_use]].append(partial(self._take, group, staged))
            rewriter.before[clones[group.first_use]] += [partial(self._meet, group.ring, multiplies)] * self._is_pair
            rewriter.after[clones[group.last_use]] += [partial(self._release, group.ring)] * multiplies
        for accs in self._accumulators * multiplies:
            loop = clones[accs.loop]
            assert isinstance(loop, ops.Loop)
            rewriter.advanced[regions[accs.region]].append(accs.ring)
            rewriter.before[loop].append(partial(await_stage, accs.empty, accs.ring, 1))
            rewriter.after[loop].append(partial(self._commit, accs))
            for number, dots in accs.chains.items():
                for dot in dots:
                    rewriter.before[clones[dot]].append(partial(self._multiply, accs, number, dot, loop, staged))
        self._rewrite(rewriter, region)
        remove_dead(region, also=LOADS_AND_CONTROL)
        return region

    def _meet(self, ring: Ring, is_even: bool, build: Builder, counts: Counts) -> None:
        if is_even:
            await_stage(self._ready[ring], ring, 0, build, counts)
        else:
            self._arrive(self._ready[ring], ring, build, counts)

    def _arrive(self, barriers: Value, ring: Ring, build: Builder, counts: Counts) -> None:
        """Tells the block that multiplies."""
        barrier = barrier_at(barriers, position_of(ring, counts, build)[0])
        build.add(ops.Arrive(replace(barrier, peer=self._ranks[0] if self._is_pair else None), span=build.span))

    def _commit(self, accs: _Accumulators, build: Builder, counts: Counts) -> None:
        full, both = barrier_at(accs.full, _stage(accs, build, counts)), build.constant(BOTH_BLOCKS)
        build.add(ops.Tcgen05Commit(full, both if self._is_pair else None, span=build.span))

    def _multiply(
        self,
        accs: _Accumulators,
        key: int,
        dot: ops.Dot,
        loop: ops.Loop,
        staged: StagedOperands,
        build: Builder,
        counts: Counts,
    ) -> None:
        is_first = dot is accs.chains[key][0]
        adds = build.apply(Formula.NE, loop.counter, loop.start) if is_first else build.constant(True, BOOL)
        acc = slot_of(accs.buffers[key], _stage(accs, build, counts), build)
        build.add(ops.Tcgen05Mma(staged[dot, 0], staged[dot, 1], acc, adds, pair=self._is_pair, span=dot.span))

    def load_accumulators(self, work: Region) -> None:
        """Rewrites the kernel's own code to load each loop's results. That leaves its `dot`s and their loads dead."""
        rewriter, renamed = RingRewriter(), dict[Value, Value]()
        for accs in self._accumulators:
            rewriter.advanced[accs.region].append(accs.ring)
            rewriter.after[accs.loop] += [partial(_load, accs, renamed), partial(self._arrive, accs.empty, accs.ring)]
        self._rewrite(rewriter, work)
        work.substitute(renamed)
        remove_dead(work, also=LOADS_AND_CONTROL)


def _stage(accs: _Accumulators, build: Builder, counts: Counts) -> Value:
    return position_of(accs.ring, counts, build)[0]


def _load(accs: _Accumulators, renamed: dict[Value, Value], build: Builder, counts: Counts) -> None:
    """The MMAs start from zero, so the loop's initial value is added here. With no iterations, it is the result."""
    loop, stage, inner = accs.loop, _stage(accs, build, counts), Builder(build.span)
    assert loop.stop is not None
    await_stage(accs.full, accs.ring, 0, build, counts)
    firsts, totals = [loop.initial[number] for number in accs.buffers], []
    for first, buffer in zip(firsts, accs.buffers.values()):
        loaded = inner.add(ops.TmemLoad(slot_of(buffer, stage, inner), span=build.span)).result
        totals.append(loaded if constant_of(first) == 0 else inner.apply(Formula.ADD, first, loaded))
    ran = build.apply(Formula.LT, loop.start, loop.stop)
    branch = build.add(ops.If(ran, Region([], inner.ops, totals), Region([], [], firsts), span=build.span))
    for number, result in zip(accs.buffers, branch.results):
        renamed[loop.results[number]], result.name = result, loop.results[number].name
