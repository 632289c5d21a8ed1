"""Pipelines a plain kernel for Blackwell, where a product is one thread's work and adds up in tensor memory.

    role producer:    as on Hopper
    role multiplier:  for each tile: wait(taken[t])
                        for each k: wait(filled[s]); tcgen05_mma(..., sums[t]); tcgen05_commit(drained[s])
                        tcgen05_commit(summed[t])
    role consumer:    for each tile: wait(summed[t]); acc = load(sums[t]); arrive(taken[t]); the user's own code

With room for two sets of sums, the products of one tile run during the consumer's work on the last.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from tilewright.layouts.tensor_memory import FULL_ROWS
from tilewright.lowering.builder import Builder
from tilewright.lowering.canonical.cleanup import remove_dead
from tilewright.lowering.remarks import Remark, Rewrite
from tilewright.lowering.schedule.epilogue import find_outputs, stage_outputs
from tilewright.lowering.schedule.mma_selection import Staging, suits_wgmma
from tilewright.lowering.schedule.pairing import BOTH_BLOCKS, pair_tiles
from tilewright.lowering.schedule.persistence import make_persistent
from tilewright.lowering.schedule.rings import (
    Counts,
    Rings,
    Weaver,
    barrier_at,
    position_of,
    slot_of,
)
from tilewright.lowering.schedule.streams import Group, Survey, size_rings
from tilewright.lowering.schedule.tcgen05_selection import fits_tcgen05
from tilewright.lowering.schedule.warp_specialization import count_sums, helper_role
from tilewright.semantic.analysis.analyses import Analyses
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Op, Region, Value, clone_region
from tilewright.semantic.ir.dtypes import BOOL
from tilewright.semantic.ir.formulas import Formula
from tilewright.semantic.ir.ops.values import constant_of
from tilewright.semantic.ir.program import Program
from tilewright.semantic.ir.types import TmemBuffer
from tilewright.targets import Target


def accumulate_loops(analyses: Analyses, reserve_bytes: int, remarks: list[Remark]) -> Staging | None:
    """Leaves `reserve_bytes` of shared memory for other uses. Returns None if it changed nothing."""
    program, found = analyses.program, list[Remark]()
    survey = _TensorSurvey(analyses, found)
    if survey.groups and (reason := survey.why_not_tensor_memory()):
        remarks.append(Remark(survey.span, f"no producer role: {reason}"))
        return None
    remarks += found
    outputs = find_outputs(analyses, survey, remarks) if survey.groups else []
    reserve_bytes += sum(output.staging_bytes for output in outputs)
    if not (blocks_per_sm := size_rings(survey, program, reserve_bytes, remarks)):
        return None
    sets = 2 if 2 * survey.columns * blocks_per_sm <= program.target.tmem_columns else 1
    where = f"added up by `tcgen05_mma` in tensor memory, which has {sets} set{'s' * (sets > 1)} of sums"
    remarks += [Remark(dot.span, where, Rewrite.TENSOR_MEMORY) for dots in survey.deferred.values() for dot in dots]
    head, sums = Builder(survey.span), count_sums(program.body)
    work = make_persistent(analyses, survey, blocks_per_sm, pair_tiles(analyses, survey, remarks), head, remarks)
    rings = _TensorRings(survey, head, work, sets)
    helpers = {"producer": rings.producer(work), "multiplier": rings.multiplier(work)}
    rings.take_sums(work)
    stage_outputs(work, outputs, head)
    roles = [helper_role(name, body, program, sums, survey.span) for name, body in helpers.items()]
    roles.append(ops.Role("consumer", None, None, 1, work, survey.span))
    program.body.ops = [*head.ops, ops.Specialize(tuple(roles), span=survey.span)]
    return Staging()


def _suits_tcgen05(dot: ops.Dot, target: Target) -> bool:
    return suits_wgmma(dot, target.warpgroup_warps, target) and fits_tcgen05(dot.acc.shape, dot.a.dtype, target)


class _TensorSurvey(Survey):
    def _obstacle(self, program: Program, dots: list[ops.Dot]) -> str | None:
        if any(isinstance(op, ops.Tmem) for op in self.around):
            return "the kernel uses tensor memory of its own"
        if not all(_suits_tcgen05(dot, self.target) for dot in dots):
            return "a product has dtypes or extents that `tcgen05_mma` does not take (64, 128 or 256 rows)"
        return self.obstacle_to_roles(program)

    def _reads_in_place(self, dot: ops.Dot, index: int, contiguous: int | None) -> bool:
        return dot.a.dtype.bytes == 2 or contiguous == 1 - index

    def chains(self, loop: ops.Loop) -> dict[int, list[ops.Dot]]:
        """The products that add to each of the loop's carried values, by its number."""
        found: dict[int, list[ops.Dot]] = {}
        for number, value in enumerate(loop.body.arguments[1:]):
            for dot in self.deferred[loop]:
                if dot.acc is value:
                    found.setdefault(number, []).append(dot)
                    value = dot.result
        return found

    @property
    def columns(self) -> int:
        """Of one set of sums, with what alignment may add."""
        shapes = [dots[0].acc.shape for loop in self.deferred for dots in self.chains(loop).values()]
        least = self.target.tmem_least_columns
        return sum(-(-n * -(-m // FULL_ROWS) // least) * least for m, n in shapes)

    def why_not_tensor_memory(self) -> str | None:
        if sum(map(len, self.deferred.values())) < sum(isinstance(op, ops.Dot) for op in self.around):
            return "not every product just adds loaded operands, other than fp8, to what its loop carries"
        for stream in (stream for group in self.groups for stream in group.streams):
            values = [stream.load.result, *(turn.result for turn in stream.turns)]
            if sum(len(self._users[value]) for value in values) > len(stream.direct) + len(stream.turns):
                return "an operand of a product is also needed in registers"
        if any(len({dot.a.dtype for dot in dots}) > 1 for x in self.deferred for dots in self.chains(x).values()):
            return "products of different dtypes add to one accumulator"
        if self.columns > (most := self.target.tmem_columns):
            return f"the accumulators take {self.columns} columns of tensor memory, and a block has {most}"
        return None


@dataclass(frozen=True)
class _Sums:
    """A loop's accumulators, as a ring from the multiplier to the consumer."""

    loop: ops.Loop
    group: Group
    chains: dict[int, list[ops.Dot]]
    buffers: dict[int, Value]
    summed: Value
    taken: Value


class _TensorRings(Rings):
    def __init__(self, survey: _TensorSurvey, head: Builder, work: Region, sets: int) -> None:
        super().__init__(survey, head)
        self._sums: list[_Sums] = []
        homes = {op: region for region in work.regions() for op in region.ops}
        for loop in survey.deferred:
            chains, buffers = survey.chains(loop), {}
            for number, (dot, *_) in chains.items():
                kind = TmemBuffer(dot.acc.dtype, (sets, *dot.acc.shape))
                buffers[number] = head.add(ops.Tmem(kind, reason="the sums of a loop", span=dot.span)).result
                buffers[number].name = "sums"
            summed, taken = (head.add(ops.MBarriers(sets, 1, span=head.span)).result for _ in range(2))
            summed.name, taken.name = "summed", "taken"
            group = Group(homes[loop], None, loop, loop, stages=sets)
            self._sums.append(_Sums(loop, group, chains, buffers, summed, taken))

    def _weave(self, weaver: Weaver, work: Region) -> None:
        groups = [*self._rings, *(sums.group for sums in self._sums)]
        weaver.weave(work, dict.fromkeys(groups, self._start), Builder(self._survey.span))

    def multiplier(self, work: Region) -> Region:
        """A copy of the kernel's loops with nothing left in them but the products, and what those depend on."""
        region, weaver, staging = clone_region(work, {}), Weaver(), Staging()
        twins: dict[Op, Op] = dict(zip(work.walk(), region.walk()))
        regions = dict(zip(work.regions(), region.regions()))
        for old, new in regions.items():
            new.ops = [twins[op] for op in old.ops if self._is_for_producer(op)]
        for group in self._rings:
            weaver.advanced[regions[group.region]].append(group)
            weaver.before[twins[group.first_use]].append(partial(self._take, group, staging))
            weaver.after[twins[group.last_use]].append(partial(self._free, group))
        for sums in self._sums:
            loop = twins[sums.loop]
            assert isinstance(loop, ops.Loop)
            weaver.advanced[regions[sums.group.region]].append(sums.group)
            weaver.before[loop].append(partial(_wait, sums.taken, sums.group, 1))
            weaver.after[loop].append(partial(_commit, sums))
            for number, dots in sums.chains.items():
                for dot in dots:
                    weaver.before[twins[dot]].append(partial(_multiply, sums, number, dot, loop, staging))
        self._weave(weaver, region)
        remove_dead(region, thorough=True)
        return region

    def _free(self, group: Group, build: Builder, counts: Counts) -> None:
        drained = barrier_at(self._rings[group].drained, position_of(group, counts[group], build)[0])
        build.add(ops.Tcgen05Commit(drained, build.constant(BOTH_BLOCKS) if group.multicast else None, span=build.span))

    def take_sums(self, work: Region) -> None:
        """Rewrites the kernel's own code to load each loop's results. That leaves its products and their loads dead."""
        weaver, renamed = Weaver(), dict[Value, Value]()
        for sums in self._sums:
            weaver.advanced[sums.group.region].append(sums.group)
            weaver.after[sums.loop].append(partial(_load, sums, renamed))
        self._weave(weaver, work)
        work.substitute(renamed)
        remove_dead(work, thorough=True)


def _wait(barriers: Value, group: Group, flip: int, build: Builder, counts: Counts) -> None:
    stage, parity = position_of(group, counts[group], build)
    parity = build.apply(Formula.XOR, parity, flip) if flip else parity
    build.add(ops.Wait(barrier_at(barriers, stage), parity, span=build.span))


def _stage(sums: _Sums, build: Builder, counts: Counts) -> Value:
    return position_of(sums.group, counts[sums.group], build)[0]


def _commit(sums: _Sums, build: Builder, counts: Counts) -> None:
    build.add(ops.Tcgen05Commit(barrier_at(sums.summed, _stage(sums, build, counts)), span=build.span))


def _multiply(
    sums: _Sums, number: int, dot: ops.Dot, loop: ops.Loop, staging: Staging, build: Builder, counts: Counts
) -> None:
    is_first = dot is sums.chains[number][0]
    adds = build.apply(Formula.NE, loop.counter, loop.start) if is_first else build.constant(True, BOOL)
    acc = slot_of(sums.buffers[number], _stage(sums, build, counts), build)
    build.add(ops.Tcgen05Mma(staging.operands[dot, 0], staging.operands[dot, 1], acc, adds, span=dot.span))


def _load(sums: _Sums, renamed: dict[Value, Value], build: Builder, counts: Counts) -> None:
    """The products start from nothing, so a loop's first value is added afterwards. With no trips, that is all."""
    loop, stage, inner = sums.loop, _stage(sums, build, counts), Builder(build.span)
    assert loop.stop is not None
    _wait(sums.summed, sums.group, 0, build, counts)
    firsts, totals = [loop.initial[number] for number in sums.buffers], []
    for first, buffer in zip(firsts, sums.buffers.values()):
        loaded = inner.add(ops.TmemLoad(slot_of(buffer, stage, inner), span=build.span)).result
        totals.append(loaded if constant_of(first) == 0 else inner.apply(Formula.ADD, first, loaded))
    ran = build.apply(Formula.LT, loop.start, loop.stop)
    branch = build.add(ops.If(ran, Region([], inner.ops, totals), Region([], [], firsts), span=build.span))
    build.add(ops.Arrive(barrier_at(sums.taken, stage), span=build.span))
    for number, result in zip(sums.buffers, branch.results):
        renamed[loop.results[number]], result.name = result, loop.results[number].name
