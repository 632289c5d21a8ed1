"""Tells what each `wait` is for, from who signals its mbarrier and what the waiting role does next.

Names play no part, so the compiler's rings, `std.Ring` and a hand-written protocol are all recognized.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from tilewright.lowering.probes.plan import Activity
from tilewright.lowering.schedule.dependences import is_release
from tilewright.semantic.analysis.analyses import Analyses
from tilewright.semantic.ir import ops, traits
from tilewright.semantic.ir.core import Op, Region, Value
from tilewright.semantic.ir.effects import Access, Completion, effects_of
from tilewright.semantic.ir.ops.memory import root_buffer
from tilewright.semantic.ir.program import Program

_Use = tuple[Value, bool]
"""A buffer, and whether it is written."""


def classify_waits(analyses: Analyses) -> dict[Op, Activity]:
    role_of = {op: context.role.body if context.role else None for op, context in analyses.op_contexts()}
    signals, uses = defaultdict[Value, list[Op]](list), defaultdict[Region | None, set[_Use]](set)
    for op, role in role_of.items():
        uses[role].update(_uses(op))
        if isinstance(op, (traits.Arrives, ops.TmaLoad)):
            signals[op.barrier.memory].append(op)
    found: dict[Op, Activity] = {}
    for region in analyses.program.body.regions():
        for at, op in enumerate(region.ops):
            if isinstance(op, ops.Wait):
                signallers = signals[op.barrier.memory]
                by_others = {use for x in signallers if role_of[x] is not role_of[op] for use in uses[role_of[x]]}
                found[op] = _purpose(signallers, by_others, Region([], region.ops[at + 1 :]))
    return found


def awaited_ops(program: Program, waits: Mapping[Op, Activity]) -> dict[Op, Op]:
    """For the waits that the compiler made and gave a loop's line, the copy or the MMA that each one awaits."""
    everything, found = list(program.body.walk()), dict[Op, Op]()
    loops = {op.span: op for op in everything if isinstance(op, ops.Loop)}
    for op in (op for op in everything if op.span in loops):
        nearby = [*loops[op.span].body.walk(), *everything]
        if isinstance(op, ops.CopyWait):
            found[op] = next((x for x in nearby if isinstance(x, ops.CopyAsync)), op)
        elif isinstance(op, ops.Wait) and waits[op] is Activity.FULL:
            copies = (x for x in everything if isinstance(x, ops.TmaLoad) and x.barrier.memory is op.barrier.memory)
            found[op] = next(copies, op)
        elif waits.get(op) is Activity.MMA:
            found[op] = next((x for x in nearby if isinstance(x, ops.Tcgen05Mma)), op)
    for region in program.body.regions():
        started: list[ops.Wgmma] = []
        for op in region.ops:
            started += [x for x in Region([], [op]).walk() if isinstance(x, ops.Wgmma)]
            if isinstance(op, ops.WgmmaWait) and started and not started[-1].explicit:
                found[op] = started[(-1 - op.in_flight) % len(started)]  # In a loop it may be an iteration back.
    return found


def _uses(op: Op) -> Iterator[_Use]:
    for effect in effects_of(op):
        if not effect.view.is_global:
            yield root_buffer(effect.view.memory), effect.access is not Access.READ


def _purpose(signallers: Sequence[Op], by_others: set[_Use], following: Region) -> Activity:
    """`by_others` has what the other roles that signal the mbarrier do to buffers."""
    if any(isinstance(op, (ops.TmaLoad, ops.CopyArrive)) for op in signallers):
        return Activity.FULL
    after_mma = any(isinstance(op, ops.Tcgen05Commit) for op in signallers)
    if after_mma and any(map(is_release, signallers)):
        return Activity.EMPTY
    for op in following.walk():
        is_copy = any(effect.completion in (Completion.BARRIER, Completion.COPY) for effect in effects_of(op))
        if is_copy and (by_others or not after_mma):
            return Activity.EMPTY
        for buffer, writes in sorted(_uses(op), key=lambda use: not use[1]):
            if (buffer, not writes) in by_others:
                return Activity.EMPTY if writes else Activity.MMA if after_mma else Activity.FULL
        if isinstance(op, traits.Arrives) and not (isinstance(op, ops.Arrive) and op.expected):
            break
    return Activity.MMA if after_mma else Activity.BARRIER
