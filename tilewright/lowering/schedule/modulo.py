"""The scheduler: keeps MMAs in flight beside each other and beside arithmetic, by modulo scheduling.

    s = wgmma(q, k[i]); wait(0)             s = wgmma(q, k[i])
    p = softmax(s)                          acc = wgmma(p, v[i - 1], acc); wait(1)
    acc = wgmma(p, v[i], acc * decay)       e = softmax(s); wait(0)
    wait(0)                                 p, acc = e.to(f16), acc * decay

`dependences` builds a loop's graph, `candidates` tries some ways to delay and order its ops, `ordering` schedules
each, and `expansion` writes out the fastest that fits. A region that is no loop's body is only reordered.
"""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.lowering.builder import Builder
from tilewright.lowering.canonical.loops import NO_DIRECTION, direction_of, is_over_tiles
from tilewright.lowering.remarks import Remark, Rewrite
from tilewright.lowering.schedule.candidates import MOST_MMAS, best_schedule
from tilewright.lowering.schedule.caution import Caution
from tilewright.lowering.schedule.costs import Costs
from tilewright.lowering.schedule.dependences import DependenceGraph, Mma, SharedState, is_fence, without_waits
from tilewright.lowering.schedule.expansion import LoopExpansion, only_releases, reorder
from tilewright.lowering.schedule.ordering import Schedule
from tilewright.lowering.schedule.registers import OTHER_REGISTERS, STAGING_REGISTERS, held_tiles, register_limit
from tilewright.lowering.schedule.tables import describe
from tilewright.semantic.analysis.analyses import Analyses
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Op, Region, Value
from tilewright.semantic.ir.ops.mma import has_chosen_mmas

_CAUTIOUS_REGISTERS = 24


def schedule_mmas(analyses: Analyses, caution: Caution, remarks: list[Remark]) -> bool:
    """Reschedules the MMAs that the compiler chose. Each comes with a wait of its own, which this replaces."""
    if not has_chosen_mmas(analyses.program.body):
        return False
    program, scheduler = analyses.program, _Scheduler(analyses, caution, remarks)
    scheduler.visit(program.body, Costs(program.body, program.target, program.warps), None, set())
    return True


class _Scheduler:
    def __init__(self, analyses: Analyses, caution: Caution, remarks: list[Remark]) -> None:
        self._caution = caution
        self._program, self._ranges, self._remarks = analyses.program, analyses.ranges, remarks
        self._state, self._held = SharedState(analyses), held_tiles(analyses.program.body)

    def visit(self, region: Region, costs: Costs, role: ops.Role | None, held: set[Value]) -> None:
        """Schedules a region that is no loop's body, and all inside it."""
        self._visit_inner(region, costs, role)
        if _issues_mmas(region):
            graph = DependenceGraph(region, None, self._state)
            best, _ = best_schedule(graph, costs, self._room(graph, costs, role, held), self._caution)
            reorder(graph, best.steps)

    def _visit_inner(self, region: Region, costs: Costs, role: ops.Role | None) -> None:
        rewritten, renamed = list[Op](), dict[Value, Value]()
        for op in region.ops:
            if isinstance(op, ops.Loop):
                self._visit_inner(op.body, costs, role)
                if _issues_mmas(op.body):
                    for old, new in zip(op.results, self._loop(op, costs, role, build := Builder(op.span))):
                        if new is not old:
                            renamed[old], new.name = new, old.name or new.name
                    rewritten += build.ops
                    continue
                if op.is_innermost and any(map(_issues_mmas, op.body.regions())):
                    in_branch = "its `dot`s are in a branch, or follow a `break` or a `continue`"
                    reason = in_branch if op.stop else "the loop is a `while`"
                    self._remarks.append(Remark(op.span, f"iterations do not overlap: {reason}"))
            for each in op.roles if isinstance(op, ops.Specialize) else ():
                self.visit(each.body, Costs(each.body, costs.target, each.warps or costs.warps), each, set())
            for inner in op.regions if isinstance(op, ops.If) else ():
                self.visit(inner, costs, role, self._held[op])
            rewritten.append(op)
        region.ops = rewritten
        region.substitute(renamed)

    def _loop(self, loop: ops.Loop, costs: Costs, role: ops.Role | None, build: Builder) -> Sequence[Value]:
        """Adds what takes the loop's place, and returns its results."""
        direction = direction_of(loop, self._ranges)
        if loop.stages == 1:
            reason = "the loop has `stages=1`"
        elif fence := next(filter(is_fence, without_waits(loop.body)), None):
            # The scheduler may have put branches around an inner loop, or before it.
            fence = next((x for x in loop.body.walk() if isinstance(x, ops.Loop) and x.span == fence.span), fence)
            reason = f"nothing may move across the `{fence.name}` on line {fence.span.in_user_code().line}"
        else:
            reason = "" if direction else NO_DIRECTION
        graph = DependenceGraph(loop.body, None if reason else loop, self._state)
        best, lacking = best_schedule(graph, costs, self._room(graph, costs, role, self._held[loop]), self._caution)
        if is_over_tiles(loop, self._program):
            self._remarks.append(describe(loop, graph, best, costs, "the code before and after the loops"))
        else:
            self._remarks += [Remark(loop.span, f"iterations do not overlap: {reason}")] * bool(reason)
            self._explain(loop, graph, best, lacking, costs)
        if best.delayed or best.in_flight:
            return LoopExpansion(graph, best, direction > 0).expand(build)
        reorder(graph, best.steps)
        if len(graph.mmas) > 1:  # With no wait before the loop, ptxas takes carried accumulators to be in flight.
            build.add(ops.WgmmaWait(0, span=loop.span))
        return build.add(loop).results

    def _room(self, graph: DependenceGraph, costs: Costs, role: ops.Role | None, held: set[Value]) -> int:
        """The registers that a thread has for the tiles which the region computes."""
        others = OTHER_REGISTERS + STAGING_REGISTERS * sum(isinstance(op, ops.Store) for op in graph.nodes)
        others += _CAUTIOUS_REGISTERS * bool(self._caution)
        return register_limit(self._program, role) - others - sum(map(costs.registers, held))

    def _explain(self, loop: ops.Loop, graph: DependenceGraph, best: Schedule, lacking: int, costs: Costs) -> None:
        remarks = {
            ("each iteration's MMAs run on into the next", Rewrite.MMAS_IN_FLIGHT): best.in_flight > 0,
            ("each iteration's end overlaps the start of the next", Rewrite.OVERLAP): not only_releases(best.delayed),
            (f"a faster schedule needs about {lacking} more registers; smaller tiles would fit it", None): lacking > 0,
            (f"its MMAs keep their order, as there are over {MOST_MMAS}", None): len(graph.mmas) > MOST_MMAS,
        }
        self._remarks.append(describe(loop, graph, best, costs, "an iteration"))
        self._remarks += [Remark(loop.span, *remark) for remark, applies in remarks.items() if applies]


def _issues_mmas(region: Region) -> bool:
    return any(isinstance(op, Mma) for op in region.ops)
