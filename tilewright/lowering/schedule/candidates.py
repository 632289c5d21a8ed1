"""Lists the schedules of a region, and ranks them.

A candidate is a set of ops to delay by one iteration, an order of the MMAs, and whether other work may fill the waits.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import islice

from tilewright.lowering.schedule.caution import Caution
from tilewright.lowering.schedule.costs import Costs
from tilewright.lowering.schedule.dependences import DependenceGraph, Edge, Mma, ring_of
from tilewright.lowering.schedule.expansion import only_releases
from tilewright.lowering.schedule.ordering import Orderer, Schedule, is_lazy
from tilewright.lowering.schedule.tables import Bounds
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Op, reachable

MOST_MMAS, _MOST_ORDERS = 6, 6
"""The search is bounded: with more MMAs than this in an iteration, they keep their order and none is delayed."""
_PROLOGUE_PENALTY, _AS_GOOD, _MUCH_BETTER = 1.02, 1.01, 1.08


def best_schedule(graph: DependenceGraph, costs: Costs, room: int, caution: Caution) -> tuple[Schedule, int]:
    """The fastest that fits in `room` registers, and how many more a much faster one needs, or 0 if there is none."""
    found = list(_candidates(graph, costs))
    if caution:
        most = 1 if caution >= Caution.SERIAL else 2
        found = [x for x in found if _most_in_flight(x) <= most and (most > 1 or only_releases(x.delayed))]
        found = found or [Orderer(graph, frozenset(), costs).serial()]
    room, times = max(room, min(x.registers for x in found)), [_time(graph, x, costs) for x in found]
    fitting = [(x, time) for x, time in zip(found, times) if x.registers <= room]
    fastest, least = min(fitting, key=lambda each: each[1])
    alike = [each for each in fitting if only_releases(each[0].delayed) == only_releases(fastest.delayed)]

    def length(candidate: tuple[Schedule, float]) -> tuple[int, float, int]:
        """Of those that the estimate cannot tell apart, the one with the shortest epilogue is the best."""
        schedule, time = candidate
        return sum(not isinstance(op, ops.Arrive) for op in schedule.delayed), time, schedule.registers

    best, _ = min((each for each in alike if each[1] <= least * _AS_GOOD), key=length)
    return best, min((x.registers - room for x, time in zip(found, times) if time * _MUCH_BETTER < least), default=0)


def _candidates(graph: DependenceGraph, costs: Costs) -> Iterator[Schedule]:
    for delayed in _cuts(graph) if graph.loop else [frozenset[Op]()]:
        orderer = Orderer(graph, delayed, costs)
        mmas = islice(orderer.mma_orders(), _MOST_ORDERS) if len(graph.mmas) <= MOST_MMAS else [graph.mmas]
        orders = (tuple(orderer.order(each, eager)) for each in mmas for eager in (False, True))
        yield from map(orderer.schedule, dict.fromkeys(orders))


def _most_in_flight(schedule: Schedule) -> int:
    """How many accumulators an iteration has in flight at once."""
    most, running = 0, list[Mma]()
    for op in schedule.steps:
        if isinstance(op, Mma):
            running.append(op)
        elif isinstance(op, ops.WgmmaWait):
            running = running[max(0, len(running) - op.in_flight) :]
        in_registers = sum(mma.acc.producer not in running for mma in running if isinstance(mma, ops.Wgmma))
        most = max(most, in_registers, len({mma.acc.memory for mma in running if isinstance(mma, ops.Tcgen05Mma)}))
    return most


def _time(graph: DependenceGraph, schedule: Schedule, costs: Costs) -> float:
    """Warpgroups never hide each other's waits perfectly, and those that meet at barriers hide no late fetch."""
    cycles = Bounds.of(graph, schedule, costs).cycles + schedule.cycles / 2
    cycles += schedule.fetch_cycles / 4 if graph.scratch else 0
    return cycles if only_releases(schedule.delayed) else cycles * _PROLOGUE_PENALTY


def _cuts(graph: DependenceGraph) -> Iterator[frozenset[Op]]:
    """The sets of ops that may be delayed: none, the releases of MMAs that can run on, and all from some MMA on."""
    mmas, found = graph.mmas, {frozenset[Op](): None}
    releases = [op for op in graph.nodes if isinstance(op, ops.Arrive) and ring_of(op)]
    running = {mma for mma in mmas if graph.may_outlast_iteration(mma)}
    seeds: list[Sequence[Op]] = [[op for op in releases if any(x.source in running for x in graph.edges_into[op])]]
    if len(mmas) <= MOST_MMAS:
        seeds += [part for i in range(len(mmas)) for part in (mmas[i:], mmas[i : i + 1])]
        seeds += [[x.target for x in graph.edges_from[mma] if _passes_result(x)] for mma in mmas]
    for seed in seeds:
        if _can_be_delayed(graph, delayed := _with_dependents(graph, seed)):
            found[delayed] = None
    return iter(found)


def _passes_result(edge: Edge) -> bool:
    return not edge.distance and bool(edge.value or isinstance(edge.target, ops.TmemLoad))


def _with_dependents(graph: DependenceGraph, seed: Sequence[Op]) -> frozenset[Op]:
    """Adds what must follow the ops, what shares a buffer with them, and the reads of rings that only they need."""
    after = {op: [edge.target for edge in graph.edges_from[op] if not edge.distance] for op in graph.nodes}
    tied = {op: list(targets) for op, targets in after.items()}
    for users in graph.scratch.values():
        for op in users:
            tied[op] += users
    delayed, sharing = reachable(seed, tied), {op for users in graph.scratch.values() for op in users}
    for op in reversed(graph.nodes) if not only_releases(delayed) else ():
        if is_lazy(op) and after[op] and delayed.issuperset(after[op]) and op not in sharing:
            delayed.add(op)
    return frozenset(delayed)


def _can_be_delayed(graph: DependenceGraph, delayed: frozenset[Op]) -> bool:
    """Whether to leave must be known in time. An `assume` holds only in the region of its values."""
    assert graph.loop is not None
    inputs = {op.result: op.operands for op in graph.floating}
    deciding = {value.producer for value in reachable([graph.loop.leave], inputs)}
    ahead = (op for op in graph.nodes if op not in delayed and not is_lazy(op))
    has_work_ahead = any(isinstance(op, Mma) or any(value.is_tile for value in op.results) for op in ahead)
    return has_work_ahead and not any(op in deciding or isinstance(op, ops.Assume) for op in delayed)
