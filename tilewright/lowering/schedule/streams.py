"""Finds the loads that can run ahead of the MMAs, and sorts them into the rings that will hold them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import TypeGuard

from tilewright.lowering.remarks import Remark
from tilewright.lowering.schedule.bulk_copies import Column, why_not_tma
from tilewright.lowering.schedule.caution import Caution
from tilewright.lowering.schedule.edges import unbounded
from tilewright.lowering.schedule.load_groups import LoadGroup, Ring, StreamedLoad, share_rings
from tilewright.lowering.schedule.mma_selection import operand_dtype, runs_asynchronously
from tilewright.lowering.schedule.registers import resident_operands
from tilewright.lowering.schedule.tcgen05_selection import columns_of
from tilewright.lowering.sync.memory_order import MemoryOrder
from tilewright.semantic.analysis.analyses import Analyses
from tilewright.semantic.ir import ops, traits
from tilewright.semantic.ir.core import Op, Region, Value, needed_by
from tilewright.semantic.ir.dataflow import dependencies, users_in
from tilewright.semantic.ir.effects import Access, effects_of
from tilewright.semantic.ir.layout_rules import Ruled
from tilewright.semantic.ir.ops.values import constant_of
from tilewright.semantic.ir.program import Program
from tilewright.targets import TARGETS, Feature

_EXPLICIT = (ops.Specialize, ops.Wgmma, ops.MBarriers, ops.ClusterSync, ops.TmaStore, ops.CopyAsync)
_MOST_WARPS = 16
_SUITING = {
    Feature.WGMMA: "`wgmma`: rows in 64s, 64x8 results or more for each 4 warps, and `f32` only as tf32",
    Feature.TCGEN05: "`tcgen05_mma`: 64 rows times a power of two, columns in 16s, and `f32` only as tf32",
}


def synchronizes_itself(program: Program) -> bool:
    """Whether the kernel has roles, barriers or instructions of its own, around which its author placed the rest."""
    own = (ops.Specialize, ops.MBarriers, ops.ClusterSync, ops.RoleBarrier)
    return any(isinstance(op, own) or (isinstance(op, Ruled) and op.explicit) for op in program.body.walk())


def asks_for_stages(op: Op | None) -> TypeGuard[ops.Loop]:
    return isinstance(op, ops.Loop) and (op.stages or 0) > 1


class PipelineAnalysis:
    def __init__(self, analyses: Analyses, caution: Caution, remarks: list[Remark], with_roles: bool = True) -> None:
        """Finds and groups the loads to stream. Without roles, the kernel's own warps copy them, and never by TMA."""
        self._with_roles, self.target = with_roles, analyses.program.target
        self._analyses, self._remarks, program = analyses, remarks, analyses.program
        self.sources = dependencies(program.body, with_controls=True)
        self.ancestors: dict[Op, tuple[Op, ...]] = {}
        self._regions: dict[Op, Region] = {}
        self._users = users_in(program.body)
        self._index(program.body, ())
        self._resident = resident_operands(program, caution) if with_roles else set()
        self.caution = caution
        self.order = MemoryOrder(program.body)
        self.groups: list[LoadGroup] = []
        self.streams: list[StreamedLoad] = []
        self.paired: int | None = None
        """The axis of the grid along which two blocks multiply as a pair, if they do."""
        dots = [op for op in self.ancestors if isinstance(op, ops.Dot)]
        looping = [loop for dot in dots if (loop := self.loop_of(dot))]
        looping += [op for op in self.ancestors if not with_roles and asks_for_stages(op)]
        self.span = looping[0].span if looping else program.span
        effects = [effect for op in self.ancestors for effect in effects_of(op) if effect.view.is_global]
        self._written = {analyses.storage(e.view.memory) for e in effects if e.access is not Access.READ}
        if looping and (reason := self._obstacle(program, dots)):
            remarks.append(Remark(self.span, f"{'no producer role' if with_roles else 'not pipelined'}: {reason}"))
        elif looping:
            operands = self._operand_loads(dots)
            found = [self._stream(load, is_optional=False) for load in operands]
            found += [self._stream(load, is_optional=True) for load in self._other_loads(operands)]
            position = {op: i for i, op in enumerate(self.ancestors)}
            self.streams = sorted(filter(None, found), key=lambda stream: position[stream.load])
            if with_roles:
                self._choose_copies()
            self.regroup()
            if with_roles and not self.groups:
                reason = "no 2-D load that can be streamed reaches a `dot` of its iteration through arithmetic alone"
                remarks.append(Remark(self.span, f"no producer role: {reason}"))

    @property
    def rings(self) -> list[Ring]:
        return list(dict.fromkeys(group.ring for group in self.groups))

    @property
    def columns(self) -> int:
        """At most how many columns of tensor memory the `dot`s take: each has an accumulator, and two left operands."""
        if not self.target.has(Feature.TCGEN05):
            return 0
        dots = [op for op in self.ancestors if isinstance(op, ops.Dot) and len(op.acc.shape) == 2]
        each = [columns_of(x.acc.shape, self.target) for x in dots]
        each += [2 * columns_of(x.a.shape, self.target, max(2, x.a.dtype.bytes)) for x in dots]
        return sum(each)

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

    def address_ops(self, stream: StreamedLoad, loop: ops.Loop) -> list[Op] | None:
        """The loop's ops that compute a load's indices and mask, or None if they depend on the iteration before."""
        needed = self.backward_slice(stream.load.operands)
        found = [op for op in loop.body.ops if needed.intersection(op.results)]
        return None if needed.intersection(loop.body.arguments[1:]) or any(op.regions for op in found) else found

    def _needs(self, load: ops.Load) -> list[Value]:
        return [load.result, *(value for outer in self.ancestors[load] for value in outer.controls)]

    def grid_axes(self, stream: StreamedLoad) -> set[int]:
        """The grid axes along which blocks differ in what this load reads, or in how often it runs."""
        return self.grid_axes_of(self._needs(stream.load))

    def grid_axes_of(self, values: Iterable[Value]) -> set[int]:
        found = [op for x in self.backward_slice(values) if isinstance(op := x.producer, ops.Position)]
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
        if not (suiting := next((text for feature, text in _SUITING.items() if self.target.has(feature)), None)):
            is_given_up = any(map(TARGETS[self.target.name].has, _SUITING))
            return "the `dot`s use `mma`" if is_given_up else f"{self.target.name} has no `wgmma`"
        if any(isinstance(op, ops.Tmem) for op in self.ancestors):
            return "the kernel uses tensor memory of its own"
        if program.cluster_size > 1 or program.resident or any(isinstance(op, _EXPLICIT) for op in self.ancestors):
            return "the kernel has explicit asynchronous work, roles, clusters or resident blocks of its own"
        if any(isinstance(op, (ops.Print, ops.Assert)) for op in self.ancestors):
            return "`print` and `assert` report the blocks as the kernel numbers them"
        if not program.target.warpgroup_warps <= program.warps <= _MOST_WARPS:
            return (
                f"it takes {program.target.warpgroup_warps} to {_MOST_WARPS} warps, and the kernel has {program.warps}"
            )
        if self.target.has(Feature.TCGEN05) and not self.target.has(Feature.TCGEN05_INTEGERS):
            suiting += f"; on {self.target.name} it takes no integers"
        return None if any(runs_asynchronously(dot, program) for dot in dots) else f"no `dot` suits {suiting}"

    def _operand_loads(self, dots: list[ops.Dot]) -> list[ops.Load]:
        """The loads that reach a `dot` operand through arithmetic alone. A broadcast row of scales does not count.

        Without roles, every tile that a loop with `stages=` loads counts too.
        """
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
        loads = [op for op in self.ancestors if isinstance(op, ops.Load) and op.view.shape]
        asked = {op for op in loads if not self._with_roles and asks_for_stages(self.loop_of(op))}
        asked -= self._index_loads(loads)
        return [op for op in loads if (op in found and len(op.view.shape) == 2) or op in asked]

    def _index_loads(self, loads: list[ops.Load]) -> set[Op | None]:
        return {x.producer for x in self.backward_slice(value for load in loads for value in load.operands)}

    def _other_loads(self, operands: list[ops.Load]) -> list[ops.Load]:
        """The scales, biases and gates that a producer can copy by TMA."""
        loads = [op for op in self.ancestors if isinstance(op, ops.Load) and op.view.is_global and op.view.shape]
        taken = {*operands, *self._index_loads(loads)}
        plain = [op for op in loads if self._with_roles and self._users[op.result] and not (op.mask or op.cache)]
        copied = []
        for load in (op for op in plain if op not in taken):
            if not (reason := why_not_tma(load.view, self._analyses)) or self._column(load):
                copied.append(load)
            elif not self.loop_of(load):  # In a loop, it may still be loaded ahead, which has its own remarks.
                self._remarks.append(Remark(load.span, f"not streamed, as TMA cannot copy it: {reason}"))
        return copied

    def _column(self, load: ops.Load) -> Column | None:
        """A loop that goes from one column to the next is better served by plain loads, which then hit in L1."""
        column, loop = Column.of(load.view, self._analyses), self.loop_of(load)
        origin = [load.view.indices[column.dimension].origin] if column else []
        return None if loop and not self.backward_slice(origin).isdisjoint(loop.body.arguments) else column

    def _stream(self, load: ops.Load, is_optional: bool) -> StreamedLoad | None:
        loop, view, analyses = self.loop_of(load), load.view, self._analyses
        reason, column = None, self._column(load) if is_optional else None
        by_tma = view.is_global and bool(column or not why_not_tma(view, analyses))
        is_copied, takes_any_run = self.target.has(Feature.ASYNC_COPY), self._with_roles and by_tma
        if self._would_pass_acquire(load):
            reason = "it must wait for an acquire"
        elif not self.can_run_ahead(value for outer in self.ancestors[load] for value in outer.controls):
            reason = "a `break`, a bound or a branch around it depends on a `dot`, or on memory that the kernel writes"
        elif not self.can_run_ahead([load.result]):
            reason = "it depends on a `dot`, or on memory that the kernel writes"
        elif is_copied and repr(constant_of(load.other)) not in ("0", "0.0"):
            reason = "asynchronous copies fill with zero, not with its `other`"
        elif loop and loop.stages == 1:
            reason = "its loop has `stages=1`"
        elif is_copied and analyses.contiguity(view).vector * view.dtype.bytes < 4 and not takes_any_run:
            reason = "its elements are not known to lie in aligned runs of 4 bytes"
        if reason:
            if view.is_global and not is_optional:
                self._remarks.append(Remark(load.span, f"loaded synchronously: {reason}"))
            return None
        stream = StreamedLoad(
            load, [], by_tma and not load.mask, set(), analyses.contiguity(view).axis, is_optional, column
        )
        forms = [(load.result, stream.contiguous)]
        for value, contiguous in forms:
            for user in dict.fromkeys(self._users[value]):
                if isinstance(user, ops.Permute):
                    forms.append((user.result, user.order.index(contiguous or 0)))
                    stream.transposes.append(user)
                elif isinstance(user, ops.Dot) and len(value.shape) == 2 and self._takes_as_it_is(user, value):
                    sides = [i for i, x in enumerate((user.a, user.b)) if x is value]
                    stream.direct.update((user, i) for i in sides if self._reads_in_place(user, i, contiguous))
        if self._with_roles and self._may_outlast_release(stream):
            self._remarks.append(Remark(load.span, "not moved to a producer: a release must wait for it"))
            return None
        return stream

    def _choose_copies(self) -> None:
        """TMA takes narrowed views too, unless other copies are in flight that the wait for an edge would hold up."""
        others = [stream for stream in self.streams if not stream.by_tma]
        reasons = [
            "it has a mask" if x.load.mask else why_not_tma(unbounded(x.load.view), self._analyses) for x in others
        ]
        for stream, reason in zip(others, reasons):
            if any(reasons):
                why = reason or "it is narrowed, and another load needs `copy_async` in every iteration"
                self._remarks.append(Remark(stream.load.span, f"streamed by `copy_async`, not TMA: {why}"))
            else:
                stream.by_tma = stream.has_edges = True

    def _takes_as_it_is(self, dot: ops.Dot, value: Value) -> bool:
        return operand_dtype(dot, value, self.target) is value.dtype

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
        """Asynchronous MMAs transpose only 16-bit elements. The other instructions load their operands."""
        program = self._analyses.program
        if index == 0 and dot in self._resident:
            return False
        if runs_asynchronously(dot, program):
            return dot.a.dtype.bytes == 2 or contiguous == 1 - index
        return not self._with_roles

    def regroup(self) -> None:
        """Loads that serve the same `dot`s form a group, unless a loop or a branch comes between them.

        The consumer would wait for such a group before that loop, and the producer fill it only afterwards.
        """
        members: dict[tuple[object, ...], list[StreamedLoad]] = defaultdict(list)
        served = {stream: self._dots_served(stream) for stream in self.streams}
        for stream in sorted(self.streams, key=lambda stream: stream.is_optional):
            region, dots = self._regions[stream.load], served[stream]
            stretch = sum(isinstance(op, traits.ControlFlow) for op in region.ops[: region.ops.index(stream.load)])
            key: tuple[object, ...] = (region, stretch, dots[0], dots[-1]) if dots else (region, stream)
            if stream.is_optional and dots:
                near = [x for end in (-1, -2) for x in members if x[:2] == key[:2] and x[end] is dots[0]]
                key = near[0] if near else (region, stream)
            members[key].append(stream)
        order = {stream: i for i, stream in enumerate(self.streams)}
        groups = [self._group(sorted(streams, key=order.__getitem__)) for streams in members.values()]
        self.groups = groups if any(group.loop and group.operands for group in groups) else []
        share_rings(self.groups, self.ancestors)

    def _dots_served(self, stream: StreamedLoad) -> list[Op]:
        """The ops of the load's region that multiply it. For a scale or a bias, the `dot` whose result it meets."""
        reached, latest, found = {stream.load.result}, dict[Value, Op](), list[Op]()
        for op in self._regions[stream.load].ops:
            needs, is_dot = needed_by(op), any(isinstance(x, ops.Dot) for x in Region([], [op]).walk())
            made_by = [op] if is_dot else [latest[x] for x in needs if x in latest]
            latest.update((x, dot) for x in op.results for dot in made_by[-1:])
            if reached.intersection(needs):
                found += made_by if is_dot or stream.is_optional else []
                reached.update(() if is_dot else op.results)
        return found

    def _group(self, streams: list[StreamedLoad]) -> LoadGroup:
        region, depth, uses = self._regions[streams[0].load], len(self.ancestors[streams[0].load]), list[Op]()
        for stream in streams:
            uses += [(*self.ancestors[dot], dot)[depth] for dot, _ in stream.direct]
            uses += [stream.load] * self.is_read_into_registers(stream)
        uses.sort(key=region.ops.index)
        return LoadGroup(region, self.loop_of(streams[0].load), uses[0], uses[-1], streams)

    def is_read_into_registers(self, stream: StreamedLoad) -> bool:
        values = [stream.load.result, *(transpose.result for transpose in stream.transposes)]
        uses = sum(len(self._users[value]) for value in values) - len(stream.transposes)
        return uses > len(stream.direct) or not stream.direct
