"""Finds the loads that a producer can run ahead of the MMAs, and how many stages each ring gets."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from math import prod

from tilewright.layouts.instructions.nvidia.descriptors import BOX_ALIGNMENT_BYTES
from tilewright.lowering.canonical.cleanup import dependencies, users_in
from tilewright.lowering.memory.allocation import PATTERN_BYTES
from tilewright.lowering.remarks import Remark, Rewrite
from tilewright.lowering.schedule.mma_selection import suits_wgmma
from tilewright.lowering.sync.memory_order import MemoryOrder
from tilewright.semantic.analysis.analyses import Analyses
from tilewright.semantic.ir import ops, tma, traits
from tilewright.semantic.ir.core import Op, Region, Value
from tilewright.semantic.ir.dtypes import F32, I32
from tilewright.semantic.ir.effects import Access, effects_of
from tilewright.semantic.ir.ops.values import constant_of
from tilewright.semantic.ir.program import Program
from tilewright.semantic.ir.views import View
from tilewright.targets import Feature

_EXPLICIT = (ops.Specialize, ops.Wgmma, ops.MBarriers, ops.ClusterSync, ops.TmaStore, ops.CopyAsync)
_MOST_WARPS = 16
_MOST_STAGES = 8
BOOKKEEPING_BYTES = 2 * PATTERN_BYTES
"""The shared memory that rings leave for mbarriers, small scratch areas and alignment."""


@dataclass(eq=False, repr=False)
class StreamedLoad:
    load: ops.Load
    transposes: list[ops.Permute]
    """The transposes of the loaded tile."""
    by_tma: bool
    direct: set[tuple[ops.Dot, int]]
    """The `dot`s that can read the tile straight from shared memory, each with the index of that operand."""
    multicast: bool = False


@dataclass(eq=False, repr=False)
class LoadGroup:
    """Streamed loads that are needed together, and so share their full and empty barriers."""

    region: Region
    loop: ops.Loop | None
    """The innermost loop around the loads."""
    first_use: Op
    last_use: Op
    streams: list[StreamedLoad] = field(default_factory=list)
    stages: int = 0

    @property
    def multicast(self) -> bool:
        return any(stream.multicast for stream in self.streams)

    @property
    def stage_bytes(self) -> int:
        return sum(stream.load.result.type.bytes for stream in self.streams)


def why_not_tma(view: View, analyses: Analyses) -> str | None:
    """The compiler chooses TMA by itself only if the specialization proves that no launch can be refused for it."""
    tensor, ranges = analyses.tensors[view.memory], analyses.ranges
    if obstacle := tma.window_obstacle(view, analyses.program.target, tensor.unit, lambda x: ranges[x].alignment):
        return obstacle.reason
    if tensor.aligned_bytes < tma.ALIGNMENT_BYTES or not tensor.ascending or not analyses.specialization.small:
        return "the tensor's address and strides are not all positive multiples of 16 bytes"
    row = next(view.shape[axis] for d, axis in enumerate(view.axes) if d == tensor.unit and axis is not None)
    if row * view.dtype.bytes % tma.ALIGNMENT_BYTES or view.tile.bytes % BOX_ALIGNMENT_BYTES:
        return "TMA has no box of this shape"
    return None


class PipelineAnalysis:
    def __init__(self, analyses: Analyses, remarks: list[Remark], with_roles: bool = True) -> None:
        """Finds and groups the loads to stream. Without roles, the kernel's own warps copy them, and never by TMA."""
        self._with_roles, self.target = with_roles, analyses.program.target
        self._analyses, self._remarks, program = analyses, remarks, analyses.program
        self.sources = dependencies(program.body, with_controls=True)
        self.ancestors: dict[Op, tuple[Op, ...]] = {}
        self._regions: dict[Op, Region] = {}
        self._users = users_in(program.body)
        self._index(program.body, ())
        self.order = MemoryOrder(program.body)
        self.groups: list[LoadGroup] = []
        self.in_flight_dots: dict[ops.Loop, list[ops.Dot]] = {}
        """The loops whose `dot`s only accumulate, so that an iteration's MMAs may stay in flight during the next."""
        dots = [op for op in self.ancestors if isinstance(op, ops.Dot)]
        looping = [loop for dot in dots if (loop := self.loop_of(dot))]
        self.span = looping[0].span if looping else program.span
        effects = [effect for op in self.ancestors for effect in effects_of(op) if effect.view.is_global]
        self._written = {analyses.storage(e.view.memory) for e in effects if e.access is not Access.READ}
        if looping and (reason := self._obstacle(program, dots)):
            remarks.append(Remark(self.span, f"{'no producer role' if with_roles else 'not pipelined'}: {reason}"))
        elif looping:
            self._group(filter(None, map(self._stream, self._operand_loads(dots))))

    def _index(self, region: Region, ancestors: tuple[Op, ...]) -> None:
        for op in region.ops:
            self.ancestors[op], self._regions[op] = ancestors, region
            for inner in op.regions:
                self._index(inner, (*ancestors, op))

    def loop_of(self, op: Op) -> ops.Loop | None:
        return next((outer for outer in reversed(self.ancestors[op]) if isinstance(outer, ops.Loop)), None)

    def backward_slice(self, values: Iterable[Value]) -> set[Value]:
        found, wanted = set[Value](), list(values)
        while wanted:
            if (value := wanted.pop()) not in found:
                found.add(value)
                wanted += self.sources.get(value, ())
        return found

    def _needs(self, load: ops.Load) -> list[Value]:
        return [load.result, *(value for outer in self.ancestors[load] for value in outer.controls)]

    def grid_axes(self, stream: StreamedLoad) -> set[int]:
        """The grid axes along which blocks differ in what this load reads, or in how often it runs."""
        needed = self.backward_slice(self._needs(stream.load))
        found = [op for x in needed if isinstance(op := x.producer, ops.Position)]
        return {op.axis for op in found if op.quantity is ops.Quantity.PROGRAM_ID}

    def can_run_ahead(self, values: Iterable[Value]) -> bool:
        """Whether a producer can compute these values by itself, with no `dot` and no memory that may change."""

        def is_known(op: Op | None) -> bool:
            if isinstance(op, ops.Load):
                unwritten = op.view.is_global and self._analyses.storage(op.view.memory) not in self._written
                return unwritten and not (self._with_roles and self.order.acquires_before(op, self.ancestors[op]))
            if op is None or isinstance(op, (ops.Loop, ops.If)):
                return True
            return op.pure and not isinstance(op, traits.MultipliesInRegisters)

        return all(is_known(value.producer) for value in self.backward_slice(values))

    def _obstacle(self, program: Program, dots: list[ops.Dot]) -> str | None:
        if not self._with_roles:
            counted = any(isinstance(op, (ops.CopyAsync, ops.CopyCommit, ops.CopyWait)) for op in self.ancestors)
            return "the kernel has groups of `copy_async` of its own" if counted else None
        if not program.target.has(Feature.WGMMA):
            return f"{program.target.name} has no `wgmma`"
        if reason := self.obstacle_to_roles(program):
            return reason
        if not any(suits_wgmma(dot, program.warps, program.target) for dot in dots):
            return "no `dot` has dtypes and extents that `wgmma` takes (rows in 64s, and `f32` only as tf32)"
        return None

    def obstacle_to_roles(self, program: Program) -> str | None:
        if program.cluster_size > 1 or program.resident or any(isinstance(op, _EXPLICIT) for op in self.ancestors):
            return "the kernel has explicit asynchronous work, roles or clusters of its own"
        if any(isinstance(op, (ops.Print, ops.Assert)) for op in self.ancestors):
            return "`print` and `assert` report the blocks as the kernel numbers them"
        if not program.target.warpgroup_warps <= program.warps <= _MOST_WARPS:
            return (
                f"it takes {program.target.warpgroup_warps} to {_MOST_WARPS} warps, and the kernel has {program.warps}"
            )
        return None

    def _operand_loads(self, dots: list[ops.Dot]) -> list[ops.Load]:
        """The loads that reach a `dot` operand through arithmetic alone. A broadcast row of scales does not count."""
        found, seen = set[Op](), set[Value]()
        wanted = [operand for dot in dots for operand in (dot.a, dot.b)]
        while wanted:
            if (value := wanted.pop()) in seen or not value.is_tile or not (op := value.producer):
                continue
            seen.add(value)
            if isinstance(op, ops.Load):
                found.add(op)
            elif op.pure and not isinstance(op, (traits.MultipliesInRegisters, ops.Broadcast, ops.Reduce)):
                wanted += op.operands
        return [op for op in self.ancestors if isinstance(op, ops.Load) and op in found and len(op.view.shape) == 2]

    def _stream(self, load: ops.Load) -> StreamedLoad | None:
        loop, view, analyses = self.loop_of(load), load.view, self._analyses
        reason = None
        if self._would_pass_acquire(load):
            reason = "it must wait for an acquire"
        elif not self.can_run_ahead(self._needs(load)):
            reason = "it depends on a `dot`, or on memory that the kernel writes"
        elif repr(constant_of(load.other)) not in ("0", "0.0"):
            reason = "asynchronous copies fill with zero, not with its `other`"
        elif loop and loop.stages == 1:
            reason = "its loop has `stages=1`"
        elif analyses.contiguity(view).vector * view.dtype.bytes < 4 and not (
            self._with_roles and not why_not_tma(view, analyses)
        ):
            reason = "its elements are not known to lie in aligned runs of 4 bytes"
        if reason:
            if view.is_global:
                self._remarks.append(Remark(load.span, f"loaded synchronously: {reason}"))
            return None
        reason = "it has a mask" if load.mask else why_not_tma(view, analyses)
        stream, forms = StreamedLoad(load, [], reason is None, set()), [(load.result, analyses.contiguity(view).axis)]
        for value, contiguous in forms:
            for user in dict.fromkeys(self._users[value]):
                if isinstance(user, ops.Permute):
                    forms.append((user.result, user.order.index(contiguous or 0)))
                    stream.transposes.append(user)
                elif isinstance(user, ops.Dot) and len(value.shape) == 2 and not value.dtype.is_fp8:
                    sides = [i for i, x in enumerate((user.a, user.b)) if x is value]
                    stream.direct.update((user, i) for i in sides if self._reads_in_place(user, i, contiguous))
        if self._with_roles and self._may_outlast_release(stream):
            self._remarks.append(Remark(load.span, "loaded synchronously: a release must wait for it"))
            return None
        if self._with_roles and reason:
            self._remarks.append(Remark(load.span, f"streamed by `copy_async`, not TMA: {reason}"))
        return stream

    def _would_pass_acquire(self, load: ops.Load) -> bool:
        """A producer starts with the kernel, and so passes any earlier acquire. A prefetch stays within its loop."""
        if self._with_roles:
            return self.order.acquires_before(load, self.ancestors[load])
        return (loop := self.loop_of(load)) is not None and self.order.acquires_in(loop)

    def _may_outlast_release(self, stream: StreamedLoad) -> bool:
        """Whether a load may still run after a later release. The consumer knows it is done only where it uses it.

        The producer also loads indices and bounds for itself. A consumer that skips the loop never learns of those.
        """
        loads = [op for x in self.backward_slice(self._needs(stream.load)) if isinstance(op := x.producer, ops.Load)]
        if any(self.order.releases_after(load) for load in loads if load is not stream.load):
            return True
        return self.order.releases_among([stream.load, *(dot for dot, _ in stream.direct)])

    def _reads_in_place(self, dot: ops.Dot, index: int, contiguous: int | None) -> bool:
        """`wgmma` transposes only 16-bit elements. The other instructions take their operands through registers."""
        program = self._analyses.program
        if program.target.has(Feature.WGMMA) and suits_wgmma(dot, program.warps, program.target):
            return dot.a.dtype.bytes == 2 or contiguous == 1 - index
        return not self._with_roles

    def _group(self, streams: Iterable[StreamedLoad]) -> None:
        groups: dict[tuple[Op, Op], LoadGroup] = {}
        for stream in streams:
            load, region = stream.load, self._regions[stream.load]
            depth, values = len(self.ancestors[load]), [load.result, *(op.result for op in stream.transposes)]
            direct = [(*self.ancestors[dot], dot)[depth] for dot, _ in stream.direct]
            only_direct = sum(len(self._users[x]) for x in values) == len(stream.direct) + len(stream.transposes)
            uses = sorted(direct if only_direct else [load, *direct], key=region.ops.index)
            key = uses[0], uses[-1]
            groups.setdefault(key, LoadGroup(region, self.loop_of(load), *key)).streams.append(stream)
        if any(group.loop for group in groups.values()):
            self.groups = list(groups.values())
        in_rings = {use for group in self.groups for stream in group.streams for use in stream.direct}
        for loop in dict.fromkeys(group.loop for group in self.groups):
            if loop and (dots := self._chained(loop, in_rings)):
                self.in_flight_dots[loop] = dots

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

    @property
    def accumulator_registers(self) -> int:
        """An estimate for each thread. A `dot` that is awaited at once counts twice, for the work on its result."""
        dots = [op for op in self.ancestors if isinstance(op, ops.Dot)]
        in_flight = sum(self.in_flight_dots.values(), [])
        elements = sum(prod(dot.acc.shape) * (1 if dot in in_flight else 2) for dot in dots)
        return elements // (self.target.lanes * self._analyses.program.warps)


def size_rings(pipeline: PipelineAnalysis, program: Program, reserve_bytes: int, remarks: list[Remark]) -> int:
    """Sets each group's stages, and returns how many blocks share a multiprocessor: 0 if there is nothing to stream."""
    if not pipeline.groups:
        return 0
    own = sum(op.type.bytes for op in program.body.walk() if isinstance(op, ops.Shared))
    light = program.warps == program.target.warpgroup_warps and pipeline.accumulator_registers <= 128
    light = light and all(stream.by_tma for group in pipeline.groups for stream in group.streams)
    for blocks, least in ((2, 3), (1, 2))[not light :]:
        room = (program.target.shared_bytes + PATTERN_BYTES) // blocks - PATTERN_BYTES - BOOKKEEPING_BYTES
        if _fit(pipeline.groups, room - own - reserve_bytes, least):
            for group in pipeline.groups:
                stages = f"{group.stages} stage{'s' * (group.stages > 1)} of {group.stage_bytes:,} bytes"
                for stream in group.streams:
                    rewrite = Rewrite.TMA_LOAD if stream.by_tma else Rewrite.ASYNC_COPY
                    remarks.append(Remark(stream.load.span, f"streamed through a ring of {stages}", rewrite))
            return blocks
    remarks.append(Remark(pipeline.span, "no producer role: the stages of its operands do not fit in shared memory"))
    return 0


def _fit(groups: list[LoadGroup], room_bytes: int, least: int) -> bool:
    """Shares out the stages. Loads in loops come first; once they have three, loads outside loops get a second."""
    for group in groups:
        group.stages = (group.loop.stages or least) if group.loop else 1

    def grow(chosen: list[LoadGroup], most: int) -> None:
        while chosen and chosen[0].stages < most and spare() >= sum(group.stage_bytes for group in chosen):
            for group in chosen:
                group.stages += 1

    def spare() -> int:
        return room_bytes - sum(group.stages * group.stage_bytes for group in groups)

    open_ended = [group for group in groups if group.loop and not group.loop.stages]
    grow(open_ended, 3)
    grow([group for group in groups if not group.loop], 2)
    grow(open_ended, _MOST_STAGES)
    return spare() >= 0
