"""Chooses where the probes go. It runs on the finished program, and adds no op, barrier or shared memory to it.

A probe stands wherever a warp turns from one activity to another, or starts to wait on another line. Arithmetic in
registers gets no probe between its lines, because ptxas interleaves them and a probe would prevent that. The report
divides such an interval by the instructions that each line has in it.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from tilewright.lowering.abi import Slot, SlotKind
from tilewright.lowering.memory.accesses import shared_plan
from tilewright.lowering.pipeline import Lowered
from tilewright.lowering.probes.amounts import add_amounts
from tilewright.lowering.probes.hoisting import with_loads_first
from tilewright.lowering.probes.plan import (
    PARAMETERS,
    Activity,
    Probe,
    ProbePlan,
    ReadClock,
    SourceLine,
    Step,
    StoreBatch,
    Tactics,
    marks_parameter,
)
from tilewright.lowering.probes.waits import awaited_ops, classify_waits
from tilewright.lowering.schedule.roles import WarpPartition
from tilewright.semantic.ir import ops, traits
from tilewright.semantic.ir.core import Op, Region, Value, captured
from tilewright.semantic.ir.dataflow import used_values
from tilewright.semantic.ir.effects import Access, effects_of

_ACTIVITIES: list[tuple[tuple[type[Op], ...], Activity]] = [
    ((ops.Wgmma, ops.WgmmaWait, ops.Tcgen05Mma), Activity.MMA),
    ((ops.RoleBarrier, ops.ClusterSync, ops.ProxyFence), Activity.BARRIER),
    ((ops.CopyWait,), Activity.FULL),
    ((ops.TmaStoreWait,), Activity.STORE),
]
_FREE = (ops.Constant, ops.Assume, traits.Allocates, traits.AliasesBuffer, ops.Concat)
"""These take no instructions."""
_MOST_SCALAR_OPS = 16
"""A shorter run of scalar ops, such as a ring's bookkeeping, stays in the interval before it."""


def instrument(lowered: Lowered, tactics: Tactics) -> Lowered:
    probes = _Planner(lowered, tactics).plan
    return replace(_with_parameters(lowered, PARAMETERS), probes=probes, least_blocks_per_sm=tactics.blocks_per_sm)


def marking_sectors(lowered: Lowered, blocks_per_sm: int) -> Lowered:
    """The footprint build, which has no probes. It marks the sectors of global memory that it accesses."""
    names = (
        marks_parameter(name, is_written) for name in lowered.analyses.names.values() for is_written in (False, True)
    )
    return replace(_with_parameters(lowered, names), marks_sectors=True, least_blocks_per_sm=blocks_per_sm)


def _with_parameters(lowered: Lowered, names: Iterable[str]) -> Lowered:
    slots = (*lowered.interface.slots, *(Slot(SlotKind.SCALAR, name) for name in names))
    return replace(lowered, interface=replace(lowered.interface, slots=slots))


def _only_renames(op: Op) -> bool:
    return isinstance(op, traits.Rearranges) and not isinstance(op, (ops.ConvertLayout, traits.CrossesThreads))


def _origin(value: Value) -> Value:
    """The value whose registers it holds."""
    while isinstance(op := value.producer, traits.Rearranges) and _only_renames(op):
        value = op.x
    return value


class _Planner:
    def __init__(self, lowered: Lowered, tactics: Tactics) -> None:
        self.lowered, self.tactics, program = lowered, tactics, lowered.program
        self._waits, self._used = classify_waits(lowered.analyses), used_values(program.body)
        self._contexts = dict(lowered.analyses.op_contexts())
        self._awaited_ops, self.outer_role = awaited_ops(program, self._waits), self._outer_role()
        start = Probe(Activity.WORK, self.outer_role, SourceLine.of(program.span))
        self.plan = ProbePlan([start], {})
        placer = _Placer(self, program.body, self.outer_role, lowered.roles.partitions[program.body])
        placer.current = self.plan.probes[0]
        placer.place_ops()
        if stores := [op for op in program.body.walk() if isinstance(op, ops.TmaStore)]:
            placer.start(Activity.STORE, SourceLine.of(stores[-1].span))  # A block outlives its TMA stores.
        placer.finish()

    def _outer_role(self) -> str:
        """The code outside `specialize` counts as part of the role that the kernel's own warps always take."""
        own = [op.own_role for op in self.lowered.program.body.walk() if isinstance(op, ops.Specialize)]
        names = {x.name if x and not self.lowered.roles.partitions[x.body].elected else "kernel" for x in own}
        return names.pop() if len(names) == 1 else "kernel"

    def activity(self, op: Op) -> Activity | None:
        """None for an op that is too brief to have an interval."""
        if isinstance(op, traits.ControlFlow):
            is_brief = isinstance(op, ops.If) and not any(self.activity(x) for arm in op.regions for x in arm.ops)
            return None if is_brief else Activity.WORK
        if found := self._waits.get(op) or next((x for kinds, x in _ACTIVITIES if isinstance(op, kinds)), None):
            return found
        if effect := next((effect for effect in effects_of(op) if effect.view.is_global), None):
            is_read = effect.access is Access.READ or not self._used.isdisjoint(op.results)
            return Activity.LOAD if is_read else Activity.STORE
        if isinstance(op, _FREE) or _only_renames(op):
            return None
        return Activity.WORK if any(x.is_tile for x in (*op.operands, *op.results)) else None

    def line(self, op: Op) -> SourceLine:
        return SourceLine.of(self._awaited_ops.get(op, op).span)

    def uses_shared_memory(self, op: Op) -> bool:
        return op in self.lowered.memory.scratch or any(not effect.view.is_global for effect in effects_of(op))

    def needs_own_interval(self, op: Op) -> bool:
        """Counting instructions says little about shared memory, and nothing about its bank conflicts."""
        return self.may_conflict(op) if self.tactics.untimed else self.uses_shared_memory(op)

    def may_conflict(self, op: Op) -> bool:
        if not isinstance(op, (ops.Load, ops.Store, ops.Atomic)) or op.view.is_global or not op.layout:
            return False
        if op.view.is_gather or isinstance(op, ops.Atomic):
            return True
        return shared_plan(op, op.view, op.layout, self._contexts[op]).conflicts > 0

    def has_probes_inside(self, op: Op) -> bool:
        """A branch whose arms both compute in registers, on one line, is like any other arithmetic on that line."""
        if not isinstance(op, ops.If):
            return isinstance(op, traits.ControlFlow)
        arms = [[x for x in arm.ops if self.activity(x)] for arm in op.regions]
        inside = [x for arm in arms for x in arm]
        is_arithmetic = all(x.pure and not isinstance(x, ops.Mma) and not self.uses_shared_memory(x) for x in inside)
        return bool(inside) and not (all(arms) and is_arithmetic and len({SourceLine.of(x.span) for x in inside}) == 1)


class _Placer:
    """Places the probes of one region."""

    def __init__(self, planner: _Planner, region: Region, role: str, partition: WarpPartition) -> None:
        self._planner, self._region, self._role, self._partition = planner, region, role, partition
        self._probes, self._steps = planner.plan.probes, planner.plan.steps.setdefault(region, [])
        self._batch: list[int] = []
        self._awaited: list[Value] = []
        self.current: Probe | None = None
        """The probe whose interval is running. None where paths join."""
        self.in_flight: dict[Value, SourceLine] = {}
        """The results of loads that nothing has used yet, oldest first."""
        self._stands_alone, self._from_shared = False, list[Value]()
        """Whether the interval may take no other line, and what it has loaded from shared memory."""
        # ptxas interleaves `ldmatrix` with `mma`, or the fragments would not fit in registers.
        self._interleaves = any(isinstance(op, traits.MultipliesInRegisters) for op in region.ops)

    def start(self, activity: Activity, line: SourceLine) -> Probe:
        self.current, self._stands_alone, self._from_shared = Probe(activity, self._role, line), False, []
        self._steps.append(ReadClock(len(self._probes), len(self._batch), tuple(self._awaited)))
        self._batch.append(len(self._probes))
        self._probes.append(self.current)
        self._awaited = []
        if len(self._batch) == (1 if self._partition.elected else self._planner.lowered.program.target.lanes):
            self.finish()
        return self.current

    def finish(self) -> None:
        """Ends the batch."""
        if self._batch:
            self._steps.append(StoreBatch(self._batch[0], len(self._batch)))
        self._batch = []

    def place_ops(self) -> None:
        planner = self._planner
        order = with_loads_first(self._region, planner.lowered, planner.tactics.hoisting_budget)
        activities = list(map(planner.activity, order))
        scalar_ops = [0] * (len(order) + 1)
        for at in reversed(range(len(order))):
            scalar_ops[at] = 0 if activities[at] else scalar_ops[at + 1] + (not isinstance(order[at], _FREE))
        for op, ahead in zip(order, scalar_ops):
            # A loop's own loads return after those that it starts from, so it need not wait for these beforehand.
            loads = isinstance(op, ops.Loop) and Activity.LOAD in map(planner.activity, op.body.ops)
            carried = op.initial if isinstance(op, ops.Loop) and loads else ()
            inside = [x for region in op.regions for x in captured(region)]
            if not _only_renames(op):
                self.await_loads([*(x for x in op.operands if x not in carried), *inside])
            if planner.has_probes_inside(op):
                self._place_inside(op)
                continue
            activity = self._timed_activity(op)
            if activity or self._awaited or ahead > _MOST_SCALAR_OPS:
                self._cover(op, activity or Activity.WORK)
            self._steps.append(op)
            if activity is Activity.LOAD:
                self.in_flight.update(dict.fromkeys(op.results, SourceLine.of(op.span)))

    def _timed_activity(self, op: Op) -> Activity | None:
        planner, activity = self._planner, self._planner.activity(op)
        return Activity.WORK if (self._role, planner.line(op), activity) in planner.tactics.untimed else activity

    def _cover(self, op: Op, activity: Activity) -> None:
        """Makes sure that the op runs in an interval of its activity."""
        line, probe = self._planner.line(op), self.current
        stands_alone = not self._interleaves and self._planner.needs_own_interval(op)
        mixes_lines = activity is Activity.WORK and not (stands_alone or self._stands_alone)
        ring = op.barrier.memory if isinstance(op, ops.Wait) and activity in (Activity.FULL, Activity.EMPTY) else None
        goes_on = probe and probe.activity is activity and (mixes_lines or probe.line == line)
        if not probe or not goes_on or self._awaited or ring:
            if activity is Activity.WORK:  # The next line would otherwise get the blame for a slow load.
                self._awaited += self._from_shared
            probe = self.start(activity, line)
        if ring and ring.producer:
            probe.stages, probe.ring = ring.shape[0], SourceLine.of(ring.producer.span)
        self._stands_alone |= stands_alone
        self._from_shared += op.results if stands_alone and isinstance(op, ops.Load) and not op.view.is_global else ()
        warps = 1 if self._partition.elected else self._partition.warps
        add_amounts(probe, op, warps)

    def await_loads(self, used: list[Value]) -> None:
        """Times the wait for any of these that are in flight. Loads return in order, so older ones come first."""
        pending, used = list(self.in_flight.items()), list(map(_origin, used))
        last = max((at for at, (value, _) in enumerate(pending) if value in used), default=-1)
        for at, (value, line) in enumerate(pending if last >= 0 else ()):
            if at > last and line != pending[last][1]:
                break
            if not self.current or (self.current.activity, self.current.line) != (Activity.LOAD, line):
                self.start(Activity.LOAD, line)
            self._awaited.append(value)
            del self.in_flight[value]

    def end_wait(self, line: SourceLine) -> None:
        if self._awaited:
            self.start(Activity.WORK, line)

    def _place_inside(self, op: Op) -> None:
        line = SourceLine.of(op.span)
        if isinstance(op, ops.Specialize):
            self.start(Activity.IDLE, line)  # Warps that take a role end this at once.
        self.end_wait(line)
        self.finish()
        if isinstance(op, ops.Specialize):
            for role in op.roles:
                self._place_role(role, op)
        elif isinstance(op, ops.Loop):
            self._place_loop(op)
        else:
            for arm in op.regions:
                inner = _Placer(self._planner, arm, self._role, self._partition)
                inner.place_ops()
                inner.await_loads(arm.results)
                inner.end_wait(line)
                inner.finish()
        self._steps.append(op)
        self.current = None

    def _place_role(self, role: ops.Role, op: ops.Specialize) -> None:
        inner = _Placer(self._planner, role.body, role.name, self._planner.lowered.roles.partitions[role.body])
        inner.start(Activity.WORK, SourceLine.of(role.span))
        inner.place_ops()
        inner.start(Activity.IDLE, SourceLine.of(op.span))
        inner.finish()

    def _place_loop(self, loop: ops.Loop) -> None:
        inner, line = _Placer(self._planner, loop.body, self._role, self._partition), SourceLine.of(loop.span)
        read = {_origin(x) for op in loop.body.walk() if not _only_renames(op) for x in op.operands}
        for argument, following in zip(loop.body.arguments[1:], map(_origin, loop.body.results[1:])):
            load = following.producer
            if load in loop.body.ops and following not in read and self._timed_activity(load) is Activity.LOAD:
                inner.in_flight[argument] = SourceLine.of(load.span)  # It is fetched an iteration ahead.
        self.in_flight = {value: at for value, at in self.in_flight.items() if value not in map(_origin, loop.initial)}
        inner.place_ops()
        inner.await_loads([loop.leave])
        inner.end_wait(line)
        steps: list[Step] = self._planner.plan.steps[loop.body]
        if not any(isinstance(step, ReadClock) for step in steps):
            inner.start(Activity.WORK, line)
        if slow := next(filter(self._planner.may_conflict, loop.body.ops), None):
            # The batch's own store queues behind the conflicts, and the loop's last line would get the blame.
            inner.start(Activity.WORK, SourceLine.of(slow.span)).is_divided = False
        inner.finish()
        self._probes[next(step.probe for step in steps if isinstance(step, ReadClock))].loop = line
