"""Places buffers, barriers and scratch space in shared memory, reusing what is no longer live.

Ops are numbered in program order, and each allocation lives over an interval of those numbers. One that is live both
inside and outside a loop or a `specialize` is live throughout it, and two in different roles are always live together.
"""

from __future__ import annotations

from bisect import insort
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from tilewright.lang.codes import Code
from tilewright.lang.diagnostics import Label
from tilewright.lang.errors import CompileError, error
from tilewright.lang.records import record
from tilewright.lang.source import Span
from tilewright.layouts.instructions.nvidia.tcgen05 import OPERAND_ALIGNMENT_BYTES
from tilewright.layouts.memory import CHUNK_BYTES, SWIZZLE_ROWS, WIDEST_SWIZZLE_BYTES
from tilewright.layouts.shapes import next_power_of_two
from tilewright.layouts.tensor_memory import COLUMN_BYTES
from tilewright.lowering.memory.exchanges import Exchanges
from tilewright.lowering.schedule.roles import RolePlan, WarpPartition
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Op, Region, Value
from tilewright.semantic.ir.effects import Completion, Effect, Effectful, effects_of
from tilewright.semantic.ir.ops.memory import root_buffer
from tilewright.semantic.ir.ops.tcgen05 import Tcgen05
from tilewright.semantic.ir.program import Program

PATTERN_BYTES = SWIZZLE_ROWS * WIDEST_SWIZZLE_BYTES
"""TMA and `wgmma` swizzle by address, in a pattern that repeats at this length."""
_WIDE_TMEM_ALIGNMENT_BYTES = 32 * COLUMN_BYTES
_RESERVED_BYTES = 1024
"""The shared memory that the driver reserves for each block."""
_SMALL_SCRATCH_BYTES = 1024
_SPARE_BYTES = (8192, 2048, 0)
"""Small scratch areas stay apart up to the first of these totals that fits, since sharing one costs a barrier."""


@dataclass(eq=False, repr=False)
class Allocation:
    name: str
    span: Span
    copy_bytes: int
    """The size for one copy of the role that allocates it."""
    copies: int
    alignment: int
    first: int
    last: int
    role: tuple[Op, Region] | None = None
    offset_bytes: int = 0
    in_tmem: bool = False
    """Whether it is in tensor memory, where sizes and offsets count the bytes of one lane."""

    @property
    def stride_bytes(self) -> int:
        return -(-self.copy_bytes // self.alignment) * self.alignment

    @property
    def size_bytes(self) -> int:
        return self.stride_bytes * (self.copies - 1) + self.copy_bytes

    @property
    def end_bytes(self) -> int:
        return self.offset_bytes + self.size_bytes

    def overlaps(self, other: Allocation) -> bool:
        intersects = self.offset_bytes < other.end_bytes and other.offset_bytes < self.end_bytes
        return intersects and self.in_tmem == other.in_tmem

    def is_live_with(self, other: Allocation) -> bool:
        """Roles run concurrently, and so do the copies of a role, which can reuse space only at equal strides."""
        beside = self.role and other.role and self.role[0] is other.role[0]
        if beside and (self.role != other.role or (self.copies > 1 and self.stride_bytes != other.stride_bytes)):
            return True
        return self.first <= other.last and other.first <= self.last


@dataclass
class MemoryPlan:
    buffers: dict[Value, Allocation] = field(default_factory=dict)
    scratch: dict[Op, Allocation] = field(default_factory=dict)
    capture_buffer: Allocation | None = None
    tmem: dict[Value, Allocation] = field(default_factory=dict)
    tmem_slot: Allocation | None = None
    """The word of shared memory that receives the address of the block's tensor memory."""
    tmem_columns: int = 0
    least_bytes: int = 0

    def allocation_of(self, memory: Value) -> Allocation:
        return self.tmem.get(root := root_buffer(memory)) or self.buffers[root]

    @property
    def allocations(self) -> list[Allocation]:
        """All the allocations in shared memory."""
        return [*self.buffers.values(), *self.scratch.values(), *filter(None, (self.capture_buffer, self.tmem_slot))]

    @property
    def total_bytes(self) -> int:
        return max([self.least_bytes, *(allocation.end_bytes for allocation in self.allocations)])


@record
class _ProgramPoint:
    number: int
    ancestors: tuple[Op, ...]
    regions: tuple[Region, ...]
    partition: WarpPartition
    role: tuple[Op, Region] | None


def plan_memory(program: Program, roles: RolePlan, exchanges: Exchanges) -> MemoryPlan:
    timeline, target = _Timeline(program.body, roles), program.target
    for spare in _SPARE_BYTES:
        if (plan := _plan(program, roles, exchanges, timeline, spare)).total_bytes <= target.shared_bytes:
            return plan
    total = plan.total_bytes
    message = f"the kernel needs {total:,} bytes of shared memory, and {target.name} has {target.shared_bytes:,}"
    raise _overflow(Code.SHARED_MEMORY, message, plan.allocations, total, "use smaller tiles or fewer stages")


def _plan(program: Program, roles: RolePlan, exchanges: Exchanges, timeline: _Timeline, spare: int) -> MemoryPlan:
    barrier_bytes, line_bytes = program.target.mbarrier_bytes, program.target.banks.line_bytes
    plan, forever = MemoryPlan(), timeline.forever
    for op, point in timeline.points.items():
        copies = point.partition.copies
        if isinstance(op, ops.MBarriers):
            name = op.result.name or "mbarriers"
            plan.buffers[op.result] = Allocation(name, op.span, op.result.type.bytes, 1, barrier_bytes, *forever)
        elif isinstance(op, ops.Shared):
            layout = op.result.shared_layout
            assert layout is not None
            size, uses = layout.size * op.type.dtype.bytes, timeline.uses[op.result]
            alignment = CHUNK_BYTES if size < line_bytes else line_bytes
            alignment = PATTERN_BYTES if any(effect.async_proxy for _, effect in uses) else alignment
            name, life = op.result.name or op.reason or "a buffer", timeline.life(op, uses)
            plan.buffers[op.result] = Allocation(name, op.span, size, copies, alignment, *life, point.role)
        elif not point.partition.elected and (size := exchanges.scratch_bytes(op, point.partition.warps)):
            life = point.number, point.number
            if size <= _SMALL_SCRATCH_BYTES and (spare := spare - size * copies) >= 0:
                life = forever
            name = f"scratch for `{op.name}`"
            plan.scratch[op] = Allocation(name, op.span, size, copies, line_bytes, *life, point.role)
    if roles.capture_bytes:
        plan.capture_buffer = Allocation("values for the roles", program.span, roles.capture_bytes, 1, 8, *forever)
    _plan_columns(program, timeline, plan)
    _pack(plan.allocations)
    return plan


def _plan_columns(program: Program, timeline: _Timeline, plan: MemoryPlan) -> None:
    for op, point in timeline.points.items():
        if isinstance(op, ops.Tmem):
            layout = op.result.tmem_layout
            assert layout is not None
            name, size = op.result.name or op.reason or "a buffer", layout.columns * COLUMN_BYTES
            alignment = min(max(next_power_of_two(size), OPERAND_ALIGNMENT_BYTES), _WIDE_TMEM_ALIGNMENT_BYTES)
            details = point.partition.copies, alignment, *timeline.life(op, timeline.uses[op.result]), point.role
            plan.tmem[op.result] = Allocation(name, op.span, size, *details, in_tmem=True)
    if not plan.tmem:
        return
    _pack(allocations := list(plan.tmem.values()))
    if (used := max(each.end_bytes for each in allocations) // COLUMN_BYTES) > (most := program.target.tmem_columns):
        message = f"the kernel needs {used:,} columns of tensor memory at once, and a block has {most}"
        advice = "use narrower tiles or fewer stages, or end one buffer's uses before the next one's begin"
        raise _overflow(Code.TENSOR_MEMORY, message, allocations, used, advice)
    plan.tmem_columns = max(program.target.tmem_least_columns, next_power_of_two(used))
    plan.least_bytes = _least_shared_bytes(program, plan.tmem_columns)
    plan.tmem_slot = Allocation("the address of tensor memory", program.span, 4, 1, CHUNK_BYTES, *timeline.forever)


def _least_shared_bytes(program: Program, columns: int) -> int:
    """A block waits until its columns are free, and the hardware ignores tensor memory when it places blocks on SMs.

    So blocks that wait for one another could hang. Asking for this much shared memory keeps too many off one SM.
    """
    if not program.resident and program.cluster_size == 1:
        return 0
    return (program.target.shared_bytes + _RESERVED_BYTES) // (program.target.tmem_columns // columns + 1)


class _Timeline:
    def __init__(self, body: Region, roles: RolePlan) -> None:
        self.points: dict[Op, _ProgramPoint] = {}
        self.uses: dict[Value, list[tuple[Op, Effect]]] = defaultdict(list)
        self._ends: dict[Op, int] = {}
        self._waits: list[Effectful] = []
        self._commits: list[Op] = []
        self._partitions = roles.partitions
        self._number(_ProgramPoint(0, (), (body,), roles.partitions[body], None))
        self.forever = 0, len(self.points)

    def _number(self, start: _ProgramPoint) -> None:
        """Numbers the ops of the region that begins at `start`."""
        for op in start.regions[-1].ops:
            self.points[op] = replace(start, number=len(self.points))
            for effect in effects_of(op):
                self.uses[root_buffer(effect.view.memory)].append((op, effect))
            if isinstance(op, ops.Wait) or (isinstance(op, Effectful) and op.awaits()):
                self._waits.append(op)
            elif isinstance(op, ops.CopyCommit):
                self._commits.append(op)
            for inner in op.regions:
                role = (op, inner) if isinstance(op, ops.Specialize) else start.role
                partition = self._partitions.get(inner, start.partition)
                self._number(_ProgramPoint(0, (*start.ancestors, op), (*start.regions, inner), partition, role))
            self._ends[op] = len(self.points) - 1

    def life(self, buffer: Op, uses: Sequence[tuple[Op, Effect]]) -> tuple[int, int]:
        """A buffer's live range, from its first use to the end of its last. One that peers reach is always live."""
        declared, end = self.points[buffer], len(self.points)
        if any(effect.view.peer or getattr(op, "multicast", None) or getattr(op, "pair", None) for op, effect in uses):
            return 0, end
        numbers = [] if uses else [declared.number]
        for op, effect in uses:
            finish = op if effect.completion is Completion.AT_ONCE else self._finish(op, effect)
            if finish is None:
                numbers += [end, *(self.points[outer].number for outer in declared.ancestors[:1])]
            for each in (op, finish or op):
                point = self.points[each]
                crossed = [x for x in {*point.ancestors} ^ {*declared.ancestors} if not isinstance(x, ops.If)]
                numbers += [point.number, *(n for x in crossed for n in (self.points[x].number, self._ends[x]))]
        return min(numbers), max(numbers)

    def _finish(self, op: Op, effect: Effect) -> Op | None:
        """The op by which an asynchronous access has finished, if the user's waits are right. None if there is none."""
        point = self.points[op]
        if isinstance(op, ops.TmaLoad):
            waits = [x for x in self._waits if isinstance(x, ops.Wait) and x.barrier.memory is op.barrier.memory]
            return max((op, *waits), key=lambda x: self.points[x].number) if waits else None
        if isinstance(op, Tcgen05):
            return self._finish_tcgen05(op)
        if isinstance(op, ops.Wgmma) and (wait := _awaiting(op, point.regions[-1])):
            return wait
        later = [wait for wait in self._waits if self.points[wait].number > point.number]
        drains = (wait for wait in later if wait.awaits() == (effect.completion, 0))
        drain = next((wait for wait in drains if self.points[wait].regions[-1] in point.regions), None)
        if effect.completion is Completion.COPY and not (drain and self._is_committed(point, self.points[drain])):
            return later[-1] if later else None
        return drain

    def _finish_tcgen05(self, op: Op) -> Op | None:
        """A load of the accumulator shows that the MMA has finished. Failing that, the last mbarrier wait does."""
        point = self.points[op]
        if isinstance(op, ops.Tcgen05Mma) and op.acc.shape == op.acc.memory.shape:
            for other, _ in self.uses[root_buffer(op.acc.memory)]:
                follows = self.points[other].number > point.number and self.points[other].regions[-1] in point.regions
                if follows and isinstance(other, ops.TmemLoad) and other.view.memory is op.acc.memory:
                    return other
        # Another role may pass on what it has seen, so any wait can be the one.
        waits = [x for x in self._waits if isinstance(x, ops.Wait)]
        return max((op, *waits), key=lambda x: self.points[x].number) if waits else None

    def _is_committed(self, copy: _ProgramPoint, wait: _ProgramPoint) -> bool:
        """Whether a commit surely comes between a copy and a wait."""
        commits = (self.points[op] for op in self._commits)
        return any(copy.number < x.number < wait.number and x.regions[-1] in copy.regions for x in commits)


def _awaiting(mma: ops.Wgmma, region: Region) -> Op | None:
    """The first wait in the MMA's own region that surely covers it."""
    since = 0
    for op in region.ops[region.ops.index(mma) + 1 :]:
        if isinstance(op, ops.WgmmaWait) and op.in_flight <= since:
            return op
        since += isinstance(op, ops.Wgmma)
    return None


def _pack(allocations: Sequence[Allocation]) -> None:
    """First fit, the most strictly aligned and the largest first."""
    placed: list[Allocation] = []
    for allocation in sorted(allocations, key=lambda each: (-each.alignment, -each.size_bytes)):
        start = -1
        while start != allocation.offset_bytes:
            start = allocation.offset_bytes
            for other in placed:
                if _conflicts(allocation, other):
                    allocation.offset_bytes = -(-other.end_bytes // allocation.alignment) * allocation.alignment
        insort(placed, allocation, key=lambda each: each.offset_bytes)


def _conflicts(new: Allocation, old: Allocation) -> bool:
    misaligned = new.copies > 1 and new.role == old.role and new.offset_bytes != old.offset_bytes
    return new.overlaps(old) and (misaligned or new.is_live_with(old))


def _overflow(code: Code, message: str, allocations: Sequence[Allocation], total: int, advice: str) -> CompileError:
    """The error for a memory that is too small, with a table of what fills it. Tensor memory is counted in columns."""
    unit, unit_bytes, digits = ("columns", COLUMN_BYTES, 5) if allocations[0].in_tmem else ("bytes", 1, 9)
    stack = [(each.name, each.size_bytes // unit_bytes, each.span) for each in _tallest_stack(allocations)][::-1]
    width = max(len("alignment"), *(len(name) for name, _, _ in stack))
    rows = [f"{name:<{width}}  {size:>{digits},}  line {span.in_user_code().line}" for name, size, span in stack]
    if padding := total - sum(size for _, size, _ in stack):
        rows.append(f"{'alignment':<{width}}  {padding:>{digits},}")
    table = "\n".join([f"in {unit}:", *rows, f"{'total':<{width}}  {total:>{digits},}"])
    _, most, largest = max(stack, key=lambda each: each[1])
    related = [Label(span, f"{size:,} {unit}") for _, size, span in stack[:6] if span != largest]
    return error(code, message, largest, f"{most:,} {unit}", related=related, notes=[table], help=advice)


def _tallest_stack(allocations: Sequence[Allocation]) -> Iterator[Allocation]:
    """From the top down, the allocations that push one another up to the total."""
    below = list(allocations)
    while below:
        yield (top := max(below, key=lambda each: each.end_bytes))
        below = [each for each in below if each.end_bytes <= top.offset_bytes]
