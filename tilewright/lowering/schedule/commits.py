"""Turns the waits that the scheduler placed for `tcgen05_mma`s into waits for mbarriers.

    tcgen05_mma(...)            tcgen05_mma(...); tcgen05_commit(done[n]); n += 1
    wgmma_wait(1)               wait(done[n - 2])

The barriers form a ring, with one for each MMA that can be in flight. PTX wants each phase awaited, so a wait looks at
every MMA that it may be the first to see. Looking again at one that has finished, or before the first, passes at once.
"""

from __future__ import annotations

from functools import partial

from tilewright.layouts.shapes import next_power_of_two
from tilewright.lowering.builder import Builder, replace_ops
from tilewright.lowering.schedule.load_groups import Ring
from tilewright.lowering.schedule.rings import Counts, RingRewriter, await_stage, barrier_at, position_of
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Op, Region, Value
from tilewright.semantic.ir.formulas import Formula
from tilewright.semantic.ir.program import Program


def commit_mmas(program: Program) -> bool:
    if not any(map(_is_chosen, program.body.walk())):
        return False
    roles = (op.own_role.body for op in program.body.ops if isinstance(op, ops.Specialize) and op.own_role)
    work, head, rewriter, running = next(roles, program.body), Builder(program.span), RingRewriter(), dict[Op, int]()
    _count_running(work, 0, running)
    ring = Ring([], next_power_of_two(max(running.values())))
    done, start = head.add(ops.MBarriers(ring.stages, 1, span=program.span)).result, head.constant(0)
    done.name = "mma_done"
    for op, most in running.items():
        if isinstance(op, ops.WgmmaWait):
            rewriter.before[op] += [partial(_wait, done, ring, age) for age in range(most, op.in_flight, -1)]
        else:
            rewriter.after[op].append(partial(_commit, done, ring))
            rewriter.advanced[op].append(ring)
    rewriter.rewrite(work, {ring: start}, Builder(program.span))
    replace_ops(work, lambda op, _: [] if isinstance(op, ops.WgmmaWait) else None)
    program.body.ops[:0] = head.ops
    return True


def _is_chosen(op: Op) -> bool:
    return isinstance(op, ops.Tcgen05Mma) and not op.explicit


def _count_running(region: Region, count: int, running: dict[Op, int]) -> int:
    """Records the most MMAs that may be in flight after each MMA and before each wait. Returns the most at the end."""
    for op in region.ops:
        if _is_chosen(op):
            running[op] = count = count + 1
        elif isinstance(op, ops.WgmmaWait):
            running[op], count = count, min(count, op.in_flight)
        elif isinstance(op, ops.Loop):
            while (at_end := _count_running(op.body, count, running)) > count:
                count = at_end
        elif isinstance(op, ops.If):
            count = max(_count_running(inner, count, running) for inner in op.regions)
    return count


def _commit(done: Value, ring: Ring, build: Builder, counts: Counts) -> None:
    build.add(ops.Tcgen05Commit(barrier_at(done, position_of(ring, counts, build)[0]), span=build.span))


def _wait(done: Value, ring: Ring, age: int, build: Builder, counts: Counts) -> None:
    earlier = build.apply(Formula.ADD, counts[ring], 2 * ring.stages - age)
    await_stage(done, ring, 0, build, {ring: earlier})
