"""What bounds a scheduled loop, and the table in which `tile explain` shows its iteration."""

from __future__ import annotations

from itertools import groupby

from tilewright.lang.records import record
from tilewright.lowering.remarks import Remark, Step
from tilewright.lowering.schedule.costs import Costs
from tilewright.lowering.schedule.dependences import DependenceGraph, Mma, ring_of
from tilewright.lowering.schedule.ordering import Schedule
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Op
from tilewright.semantic.ir.effects import effects_of
from tilewright.semantic.ir.ops.tensor_memory import TmemTransfer


@record
class Bounds:
    """The cycles of an iteration, by each thing that may limit it."""

    by: dict[str, int]

    @staticmethod
    def of(graph: DependenceGraph, schedule: Schedule, costs: Costs) -> Bounds:
        return Bounds(
            {
                "the tensor cores": costs.warpgroups * sum(map(costs.on_tensor_cores, graph.mmas)),
                "arithmetic": costs.arithmetic(graph.nodes),
                "one warpgroup's chain of waits": schedule.cycles,
                "refilling the rings": schedule.fetch_cycles,
            }
        )

    @property
    def cycles(self) -> int:
        return max(self.by.values())


def describe(loop: ops.Loop, graph: DependenceGraph, schedule: Schedule, costs: Costs, subject: str) -> Remark:
    def key(op: Op) -> tuple[str, bool]:
        return _action(op), op in schedule.delayed

    steps, running = [], schedule.in_flight
    shown = (op for op in schedule.steps if isinstance(op, (Mma, ops.WgmmaWait)) or costs.issue(op))
    for (action, delayed), grouped in groupby(shown, key):
        members = list(grouped)
        for op in members:
            running = op.in_flight if isinstance(op, ops.WgmmaWait) else running + isinstance(op, Mma)
        lines = sorted({op.span.in_user_code().line for op in members if not ring_of(op)})
        steps.append(Step(action, tuple(lines), delayed, running))
    (most, bound), *rest = sorted(((n, what) for what, n in Bounds.of(graph, schedule, costs).by.items()), reverse=True)
    others = ", ".join(f"{what} {n:,}" for n, what in rest if n)
    text = f"{subject} is bound by {bound}, at an estimated {most:,} cycles ({others})"
    return Remark(loop.span, text, steps=tuple(steps))


def _action(op: Op) -> str:
    if barriers := ring_of(op):
        names = ", ".join(dict.fromkeys(buffer.name or "a ring" for buffer in barriers.ring))
        return f"{'take' if isinstance(op, ops.Wait) else 'release'} {names}"
    if isinstance(op, (Mma, ops.WgmmaWait)):
        return "start MMA" if isinstance(op, Mma) else "await MMA"
    if isinstance(op, TmemTransfer):
        return f"{op.name} tensor memory"
    if effects := effects_of(op):
        return f"{op.name} {effects[0].view.memory.name or 'an operand'}"
    return "compute" if op.pure else op.name
