"""Gives each role its warps, named barriers and registers, and checks that they fit in a block.

The kernel's own warps come first and run the code outside the roles. Further warps, the workers, wait for a
`specialize`, run their role in it, and wait again. Where no role asks for the kernel's own warps, others take them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from tilewright.lang.codes import Code
from tilewright.lang.diagnostics import Label
from tilewright.lang.errors import error
from tilewright.lang.records import record
from tilewright.lowering.schedule.dependences import ring_of
from tilewright.semantic.ir import ops, traits
from tilewright.semantic.ir.core import Op, Region, Value, captured
from tilewright.semantic.ir.ops.tcgen05 import Tcgen05
from tilewright.semantic.ir.program import Program
from tilewright.targets import Feature, Target, advice_on_targets

BLOCK_BARRIER, OWN_BARRIER = 0, 1


@record
class WarpPartition:
    """The warps of all copies of a role, one copy after another."""

    first_warp: int
    warps: int
    copies: int = 1
    barrier: int = OWN_BARRIER
    """The named barrier of the first copy."""
    elected: bool = False
    """Whether one elected thread of each copy runs the role, which is possible when it has no tiles."""

    @property
    def span(self) -> range:
        return range(self.first_warp, self.first_warp + self.warps * self.copies)

    def warpgroups(self, target: Target) -> range:
        return range(self.span[0] // target.warpgroup_warps, self.span[-1] // target.warpgroup_warps + 1)


@dataclass
class Captures:
    """How the workers get the outer values that their roles use: by recomputing them, or through shared memory."""

    rematerialized: list[Op] = field(default_factory=list)
    via_shared: list[Value] = field(default_factory=list)


@dataclass
class RolePlan:
    warps: int
    """The warps of the whole block, workers included."""
    partitions: dict[Region, WarpPartition]
    """The partition that runs each role's body, and the kernel's."""
    captures: dict[Op, Captures] = field(default_factory=dict)
    launch_registers: int | None = None
    registers: dict[Op, list[int]] = field(default_factory=dict)
    """For each `specialize` that sets `registers=`, the registers of a thread in each warpgroup."""
    resting_registers: list[int] = field(default_factory=list)
    """The registers of a thread in each warpgroup while it is outside the roles."""
    group_arrivals: dict[Value, int] = field(default_factory=dict)
    """The mbarriers on which each warpgroup arrives separately, saving a block barrier, and how many warpgroups do."""
    thread_arrivals: dict[Value, int] = field(default_factory=dict)
    """The mbarriers that count each thread's copies separately, saving a role barrier, and how many threads arrive."""

    def arrivals_per_role(self, barriers: Value) -> int:
        """How many arrivals the hardware counts for one in the program."""
        return self.group_arrivals.get(barriers) or self.thread_arrivals.get(barriers, 1)

    @property
    def capture_bytes(self) -> int:
        """The shared memory for captures: eight bytes for the number of the next event, and eight for each value."""
        return 8 + 8 * max(len(each.via_shared) for each in self.captures.values()) if self.captures else 0


def plan_roles(program: Program) -> RolePlan:
    target, plan = program.target, RolePlan(program.warps, {program.body: WarpPartition(0, program.warps)})
    specialize_ops = [op for op in program.body.walk() if isinstance(op, ops.Specialize)]
    budgeted = [op for op in specialize_ops if any(role.registers for role in op.roles)]
    for op in specialize_ops:
        _assign_warps(op, program, plan)
    if budgeted and not program.target.has(Feature.SETMAXNREG):
        role = next(role for role in budgeted[0].roles if role.registers)
        message = f"{program.target.name} cannot give each role its own `registers=`"
        advice = advice_on_targets(target, lambda other: other.has(Feature.SETMAXNREG), "remove `registers=`")
        raise error(Code.TARGET, message, role.span, help=advice)
    if budgeted:
        plan.warps = _round_up(plan.warps, target.warpgroup_warps)
        most = min(target.registers_per_thread, target.registers_per_block // (target.lanes * plan.warps))
        plan.launch_registers = most - most % target.role_registers.step
        plan.registers = {op: _share_registers(op, plan, plan.launch_registers, target) for op in budgeted}
        plan.resting_registers = [plan.launch_registers] * (plan.warps // target.warpgroup_warps)
        if program.warps < target.warpgroup_warps:
            _fix_first_group(specialize_ops, plan, plan.launch_registers, target)
    for op in specialize_ops if plan.warps > program.warps else ():
        workers = [role.body for role in op.roles if plan.partitions[role.body].first_warp >= program.warps]
        plan.captures[op] = _plan_captures(workers, program)
    plan.group_arrivals = _split_arrivals(program, plan, _arriving_warpgroups)
    plan.thread_arrivals = _split_arrivals(program, plan, _arriving_threads)
    return plan


def _split_arrivals(
    program: Program, plan: RolePlan, parts: Callable[[Op, set[type[Op]], WarpPartition, Target], int]
) -> dict[Value, int]:
    """Finds the mbarriers whose arrivals all split into the same number of `parts`, given the kinds of op in the role.

    No part can arrive a phase ahead of the others, as a role must wait between its arrivals for two phases.
    """
    splits: dict[Value, set[int]] = {}
    for body, partition in plan.partitions.items():
        own = list(body.walk())
        if body is program.body:
            inside = {op for other in plan.partitions if other is not body for op in other.walk()}
            own = [op for op in own if op not in inside]
        kinds = set(map(type, own))
        for op in own:
            if isinstance(op, traits.Arrives):
                splits.setdefault(op.barrier.memory, set()).add(parts(op, kinds, partition, program.target))
    found = {barriers: max(counts) for barriers, counts in splits.items() if len(counts) == 1 and max(counts) > 1}
    counts = {op.result: op.count for op in program.body.walk() if isinstance(op, ops.MBarriers)}
    most = program.target.mbarrier_count_limit
    return {barriers: n for barriers, n in found.items() if counts[barriers] * n <= most}


def _releases_ring(op: Op) -> bool:
    """Each warp then releases what it has read by itself, and waits for no other."""
    return isinstance(op, ops.Arrive) and op.expected is None and ring_of(op) is not None


def _arriving_warpgroups(op: Op, kinds: set[type[Op]], partition: WarpPartition, target: Target) -> int:
    is_plain = isinstance(op, ops.Arrive) and op.expected is None and not _releases_ring(op)
    return partition.warps // target.warpgroup_warps if is_plain and ops.Wgmma in kinds else 1


def _arriving_threads(op: Op, kinds: set[type[Op]], partition: WarpPartition, target: Target) -> int:
    """A role with a `copy_wait` could tell that a phase is complete with no `wait`, while other threads lag behind."""
    if _releases_ring(op) and not partition.elected:
        return partition.warps * target.lanes
    if partition.elected or ops.CopyArrive not in kinds or ops.CopyWait in kinds:
        return 1
    expects = isinstance(op, ops.Arrive) and op.expected and not op.barrier.peer and target.is_hopper_or_later
    return partition.warps * target.lanes if expects or isinstance(op, ops.CopyArrive) else 1


def _round_up(number: int, step: int) -> int:
    return -(-number // step) * step


def _assign_warps(op: ops.Specialize, program: Program, plan: RolePlan) -> None:
    target = program.target
    own, extra, barrier = program.warps if op.own_role else 0, program.warps, OWN_BARRIER + 1
    for role in sorted(op.roles, key=lambda role: -(role.warps or 0)):
        elected = _is_scalar(role.body)
        if role.warps is None:
            # A bulk store, like `tcgen05` work, belongs to the thread that started it. So one from outside the role
            # needs the same leader.
            outside = _stores(program.body) - sum(_stores(each.body) for each in op.roles)
            # Likewise each thread commits and awaits only its own part of a `copy_async` from outside.
            inherits_copies = any(isinstance(x, traits.TracksCopies) for x in role.body.walk())
            elected = elected and not outside and not inherits_copies
            plan.partitions[role.body] = WarpPartition(0, program.warps, elected=elected)
            continue
        count = role.warps * role.copies
        if own + count <= program.warps:
            first, own = own, own + count
        else:
            first = _round_up(extra, min(role.warps, target.warpgroup_warps))
            extra = first + count
        plan.partitions[role.body] = WarpPartition(first, role.warps, role.copies, barrier, elected)
        barrier += role.copies if role.warps > 1 and not elected else 0
    plan.warps = max(plan.warps, extra)
    labels = [Label(role.span, f"{role.copies} x {role.warps or program.warps} warps") for role in op.roles]
    if (threads := target.lanes * extra) > target.threads_per_block:
        message = f"these roles need {threads:,} threads, and a block has at most {target.threads_per_block:,}"
        raise error(Code.ROLE, message, op.span, related=labels, notes=[f"the kernel's own warps are {program.warps}"])
    if barrier > target.named_barriers:
        message = f"these roles need {barrier} named barriers, and a block has {target.named_barriers}"
        note = "each copy of a role of several warps takes one, and the kernel takes two"
        raise error(Code.ROLE, message, op.span, related=labels, notes=[note])


def _stores(body: Region) -> int:
    return sum(isinstance(op, (ops.TmaStore, Tcgen05)) for op in body.walk())


def _is_scalar(body: Region) -> bool:
    return not body.results and not any(x.is_tile for op in body.walk() for x in (*op.operands, *op.results))


def _share_registers(op: ops.Specialize, plan: RolePlan, at_launch: int, target: Target) -> list[int]:
    """Returns the register count of each warpgroup. Roles without `registers=` share what the others leave."""
    groups, partitions = plan.warps // target.warpgroup_warps, [plan.partitions[role.body] for role in op.roles]
    counts, threads, step = [0] * groups, target.warpgroup_threads, target.role_registers.step
    for role, partition in zip(op.roles, partitions):
        for group in partition.warpgroups(target):
            counts[group] = max(counts[group], role.registers or 0)
    _equalize(counts, partitions, target)
    open_groups = {group for partition in partitions for group in partition.warpgroups(target) if not counts[group]}
    counts = [count or target.role_registers[0] for count in counts]
    if (asked := threads * sum(counts)) > (limit := threads * groups * at_launch):
        terms = " + ".join(f"{threads * counts.count(n)} x {n}" for n in dict.fromkeys(counts))
        raise error(
            Code.REGISTERS,
            f"these roles ask for {asked:,} registers ({terms}), and the launch gives the block {limit:,}",
            op.span,
            related=[Label(role.span, f"{role.registers} for each thread") for role in op.roles if role.registers],
            notes=[
                f"a block has at most {target.registers_per_block:,}; each of its {threads * groups} threads starts"
                f" with {at_launch}, a multiple of {step}, and roles trade those by whole warpgroups"
            ],
            help="lower `registers=`: a role that waits for registers which nobody frees hangs the device",
        )
    for group in open_groups:
        more = (limit - asked) // threads // len(open_groups) // step * step
        counts[group] = min(counts[group] + more, target.role_registers[-1])
    return counts


def _fix_first_group(specialize_ops: Sequence[ops.Specialize], plan: RolePlan, at_launch: int, target: Target) -> None:
    """Gives one count, for the whole kernel, to a warpgroup that holds both the kernel's own warps and workers.

    All the warps of a warpgroup must run the very same `setmaxnreg`, and these have only the kernel's start in common.
    They get the most that they ever need, as far as every `specialize` can spare it.
    """
    total, others = sum(plan.resting_registers), len(plan.resting_registers) - 1
    shares = [plan.registers.get(op, plan.resting_registers) for op in specialize_ops]
    needed = max(at_launch, *(counts[0] for counts in shares))
    first = min(needed, *(total - sum(counts[1:]) for counts in shares))
    for counts in plan.registers.values():
        counts[0] = first
    spare = (total - first) // max(others, 1)
    rest = min(at_launch, spare - spare % target.role_registers.step)
    plan.resting_registers = [first] + [rest] * others


def _equalize(counts: list[int], partitions: Sequence[WarpPartition], target: Target) -> None:
    """All the warpgroups of one role run the same code, so they get the same count."""
    for _ in partitions:
        for partition in partitions:
            most = max(counts[group] for group in partition.warpgroups(target))
            for group in partition.warpgroups(target):
                counts[group] = most


def _plan_captures(bodies: Sequence[Region], program: Program) -> Captures:
    wanted, seen = [value for body in bodies for value in captured(body)], set(program.body.arguments)
    rematerialized, via_shared = set[Op](), []
    while wanted:
        if (value := wanted.pop()) in seen:
            continue
        seen.add(value)
        op = value.producer
        if op and (isinstance(op, traits.Allocates) or op.pure) and not any(x.is_tile for x in op.operands):
            rematerialized.add(op)
            wanted += op.operands
        else:
            via_shared.append(value)
    return Captures([op for op in program.body.walk() if op in rematerialized], via_shared)
