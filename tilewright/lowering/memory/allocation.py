"""Places buffers, barriers and scratch space in shared memory, reusing what is no longer live.

Ops are numbered in program order, and each allocation lives over an interval of those numbers. One that is live both
inside and outside a loop or a `specialize` is live throughout it, and two in different roles are always live together.
"""

from __future__ import annotations

from bisect import insort
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from tilewright.lang.codes import Code
from tilewright.lang.diagnostics import Label
from tilewright.lang.errors import CompileError, error
from tilewright.lang.source import Span
from tilewright.layouts.instructions.nvidia.tcgen05 import OPERAND_ALIGNMENT_BYTES
from tilewright.layouts.memory import CHUNK_BYTES, SWIZZLE_ROWS, WIDEST_SWIZZLE_BYTES
from tilewright.layouts.shapes import next_power_of_two
from tilewright.layouts.tensor_memory import COLUMN_BYTES
from tilewright.lowering.memory import tmem_columns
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
_SMALL_SCRATCH_BYTES = 1024
_SPARE_BYTES = 8192
"""Small scratch areas stay apart up to this much in all, since sharing one costs a barrier."""


@dataclass(eq=False)
class Allocation:
    name: str
    span: Span
    copy_bytes: int
    """For one copy of the role that it is in."""
    copies: int
    alignment: int
    first: int
    last: int
    role: tuple[Op, Region] | None = None
    offset_bytes: int = 0
    in_tmem: bool = False
    """Its bytes are those of each lane of tensor memory."""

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
        meets = self.offset_bytes < other.end_bytes and other.offset_bytes < self.end_bytes
        return meets and self.in_tmem == other.in_tmem

    def is_live_with(self, other: Allocation) -> bool:
        """The copies of a role run side by side too, so they reuse space only copy for copy."""
        beside = self.role and other.role and self.role[0] is other.role[0]
        if beside and (self.role != other.role or (self.copies > 1 and self.stride_bytes != other.stride_bytes)):
            return True
        return self.first <= other.last and other.first <= self.last


@dataclass
class MemoryPlan:
    buffers: dict[Value, Allocation] = field(default_factory=dict)
    scratch: dict[Op, Allocation] = field(default_factory=dict)
    mailbox: Allocation | None = None
    tmem: dict[Value, Allocation] = field(default_factory=dict)
    tmem_slot: Allocation | None = None
    """Where in shared memory the block learns the address of its columns."""
    tmem_columns: int = 0
    least_bytes: int = 0

    def home_of(self, memory: Value) -> Allocation:
        return self.tmem.get(root := root_buffer(memory)) or self.buffers[root]

    @property
    def allocations(self) -> list[Allocation]:
        """Those in shared memory."""
        return [*self.buffers.values(), *self.scratch.values(), *filter(None, (self.mailbox, self.tmem_slot))]

    @property
    def total_bytes(self) -> int:
        return max([self.least_bytes, *(allocation.end_bytes for allocation in self.allocations)])


@dataclass(frozen=True)
class _Site:
    number: int
    around: tuple[Op, ...]
    regions: tuple[Region, ...]
    team: WarpPartition
    role: tuple[Op, Region] | None


def plan_memory(program: Program, roles: RolePlan, exchanges: Exchanges, frugal: bool) -> MemoryPlan:
    barrier_bytes, line_bytes = program.target.mbarrier_bytes, program.target.banks.line_bytes
    timeline, plan = _Timeline(program.body, roles), MemoryPlan()
    forever, spare = (0, len(timeline.sites)), 0 if frugal else _SPARE_BYTES
    for op, site in timeline.sites.items():
        if isinstance(op, ops.MBarriers):
            name = op.result.name or "mbarriers"
            plan.buffers[op.result] = Allocation(name, op.span, op.result.type.bytes, 1, barrier_bytes, *forever)
        elif isinstance(op, ops.Shared):
            assert (layout := op.result.shared_layout) is not None
            size, uses = layout.size * op.type.dtype.bytes, timeline.uses[op.result]
            alignment = CHUNK_BYTES if size < line_bytes else line_bytes
            alignment = PATTERN_BYTES if any(effect.async_proxy for _, effect in uses) else alignment
            name, life = op.result.name or op.reason or "a buffer", timeline.life(op, uses)
            plan.buffers[op.result] = Allocation(name, op.span, size, site.team.copies, alignment, *life, site.role)
        elif not site.team.elected and (size := exchanges.scratch_bytes(op, site.team.warps)):
            life = site.number, site.number
            if size <= _SMALL_SCRATCH_BYTES and (spare := spare - size * site.team.copies) >= 0:
                life = forever
            name = f"scratch for `{op.name}`"
            plan.scratch[op] = Allocation(name, op.span, size, site.team.copies, line_bytes, *life, site.role)
    if roles.mailbox_bytes:
        plan.mailbox = Allocation("values for the roles", program.span, roles.mailbox_bytes, 1, 8, *forever)
    _plan_columns(program, timeline, plan)
    _pack(plan.allocations)
    if plan.total_bytes > program.target.shared_bytes:
        raise _overflow(program, plan)
    return plan


def _plan_columns(program: Program, timeline: _Timeline, plan: MemoryPlan) -> None:
    for op, site in timeline.sites.items():
        if isinstance(op, ops.Tmem):
            assert (layout := op.result.tmem_layout) is not None
            name, size = op.result.name or op.reason or "a buffer", layout.columns * COLUMN_BYTES
            alignment = min(max(next_power_of_two(size), OPERAND_ALIGNMENT_BYTES), _WIDE_TMEM_ALIGNMENT_BYTES)
            place = site.team.copies, alignment, *timeline.life(op, timeline.uses[op.result]), site.role
            plan.tmem[op.result] = Allocation(name, op.span, size, *place, in_tmem=True)
    if not plan.tmem:
        return
    _pack(allocations := list(plan.tmem.values()))
    if (used := max(each.end_bytes for each in allocations) // COLUMN_BYTES) > program.target.tmem_columns:
        stack = [(each.name, each.size_bytes // COLUMN_BYTES, each.span) for each in _tallest_stack(allocations)]
        raise tmem_columns.overflow(stack[::-1], used, program.target)
    plan.tmem_columns = tmem_columns.columns_to_allocate(used, program.target)
    plan.least_bytes = tmem_columns.least_shared_bytes(program, plan.tmem_columns)
    plan.tmem_slot = Allocation("the address of tensor memory", program.span, 4, 1, CHUNK_BYTES, 0, len(timeline.sites))


class _Timeline:
    def __init__(self, body: Region, roles: RolePlan) -> None:
        self.sites: dict[Op, _Site] = {}
        self.uses: dict[Value, list[tuple[Op, Effect]]] = defaultdict(list)
        self._ends: dict[Op, int] = {}
        self._waits: list[Effectful] = []
        self._commits: list[Op] = []
        self._roles = roles
        self._number(body, (), (body,), roles.partitions[body], None)

    def _number(
        self,
        region: Region,
        around: tuple[Op, ...],
        path: tuple[Region, ...],
        team: WarpPartition,
        role: tuple[Op, Region] | None,
    ) -> None:
        for op in region.ops:
            self.sites[op] = _Site(len(self.sites), around, path, team, role)
            for effect in effects_of(op):
                self.uses[root_buffer(effect.view.memory)].append((op, effect))
            if isinstance(op, ops.Wait) or (isinstance(op, Effectful) and op.awaits()):
                self._waits.append(op)
            elif isinstance(op, ops.CopyCommit):
                self._commits.append(op)
            for inner in op.regions:
                within = (op, inner) if isinstance(op, ops.Specialize) else role
                self._number(inner, (*around, op), (*path, inner), self._roles.partitions.get(inner, team), within)
            self._ends[op] = len(self.sites) - 1

    def life(self, buffer: Op, uses: Sequence[tuple[Op, Effect]]) -> tuple[int, int]:
        """From its first use to the end of its last. Other blocks may reach it at any time."""
        home, end = self.sites[buffer], len(self.sites)
        if any(effect.view.peer or getattr(op, "multicast", None) or getattr(op, "pair", None) for op, effect in uses):
            return 0, end
        numbers = [] if uses else [home.number]
        for op, effect in uses:
            finish = op if effect.completion is Completion.AT_ONCE else self._finish(op, effect)
            if finish is None:
                numbers += [end, *(self.sites[outer].number for outer in home.around[:1])]
            for each in (op, finish or op):
                site = self.sites[each]
                apart = [x for x in (*site.around, *home.around) if (x in site.around) != (x in home.around)]
                crossed = [x for x in apart if not isinstance(x, ops.If)]
                numbers += [site.number, *(n for x in crossed for n in (self.sites[x].number, self._ends[x]))]
        return min(numbers), max(numbers)

    def _finish(self, op: Op, effect: Effect) -> Op | None:
        """An op by which an asynchronous access is over, if the user's waits are right."""
        site = self.sites[op]
        if isinstance(op, ops.TmaLoad):
            waits = [x for x in self._waits if isinstance(x, ops.Wait) and x.barrier.memory is op.barrier.memory]
            return max((op, *waits), key=lambda x: self.sites[x].number) if waits else None
        if isinstance(op, Tcgen05):
            return self._finish_tcgen05(op)
        later = [wait for wait in self._waits if self.sites[wait].number > site.number]
        drains = (wait for wait in later if wait.awaits() == (effect.completion, 0))
        drain = next((wait for wait in drains if self.sites[wait].regions[-1] in site.regions), None)
        if effect.completion is Completion.COPY and not (drain and self._is_committed(site, self.sites[drain])):
            return later[-1] if later else None
        return drain

    def _finish_tcgen05(self, op: Op) -> Op | None:
        """A load from the accumulator shows that the product is over. Failing that, the last wait for a commit does."""
        site = self.sites[op]
        if isinstance(op, ops.Tcgen05Mma) and op.acc.shape == op.acc.memory.shape:
            for other, _ in self.uses[root_buffer(op.acc.memory)]:
                follows = self.sites[other].number > site.number and self.sites[other].regions[-1] in site.regions
                if follows and isinstance(other, ops.TmemLoad) and other.view.memory is op.acc.memory:
                    return other
        # Another role may pass on what it has seen, so any wait can be the one.
        waits = [x for x in self._waits if isinstance(x, ops.Wait)]
        return max((op, *waits), key=lambda x: self.sites[x].number) if waits else None

    def _is_committed(self, copy: _Site, wait: _Site) -> bool:
        """Whether a commit surely comes between a copy and a wait."""
        commits = (self.sites[op] for op in self._commits)
        return any(copy.number < x.number < wait.number and x.regions[-1] in copy.regions for x in commits)


def _pack(allocations: Sequence[Allocation]) -> None:
    """First fit, the most strictly aligned and the largest first."""
    placed: list[Allocation] = []
    for allocation in sorted(allocations, key=lambda each: (-each.alignment, -each.size_bytes)):
        start = -1
        while start != allocation.offset_bytes:
            start = allocation.offset_bytes
            for other in placed:
                if _clash(allocation, other):
                    allocation.offset_bytes = -(-other.end_bytes // allocation.alignment) * allocation.alignment
        insort(placed, allocation, key=lambda each: each.offset_bytes)


def _clash(new: Allocation, old: Allocation) -> bool:
    askew = new.copies > 1 and new.role == old.role and new.offset_bytes != old.offset_bytes
    return new.overlaps(old) and (askew or new.is_live_with(old))


def _overflow(program: Program, plan: MemoryPlan) -> CompileError:
    chain = list(_tallest_stack(plan.allocations))[::-1]
    width = max(len(each.name) for each in chain)
    rows = [f"{each.name:<{width}}  {each.size_bytes:>9,}  line {each.span.in_user_code().line}" for each in chain]
    if padding := plan.total_bytes - sum(each.size_bytes for each in chain):
        rows.append(f"{'alignment':<{width}}  {padding:>9,}")
    largest, target = max(chain, key=lambda each: each.size_bytes), program.target
    return error(
        Code.SHARED_MEMORY,
        f"the kernel needs {plan.total_bytes:,} bytes of shared memory, and {target.name} has {target.shared_bytes:,}",
        largest.span,
        f"{largest.size_bytes:,} bytes",
        related=[Label(each.span, f"{each.size_bytes:,} bytes") for each in chain[:6] if each.span != largest.span],
        notes=["in bytes:\n" + "\n".join([*rows, f"{'total':<{width}}  {plan.total_bytes:>9,}"])],
        help="use smaller tiles or fewer stages",
    )


def _tallest_stack(allocations: Sequence[Allocation]) -> Iterator[Allocation]:
    """From the top down, the allocations that push one another up to the total."""
    below = list(allocations)
    while below:
        yield (top := max(below, key=lambda each: each.end_bytes))
        below = [each for each in below if each.end_bytes <= top.offset_bytes]
