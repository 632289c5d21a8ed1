"""Orders the ops of one iteration by list scheduling, derives its waits, and estimates its time and registers.

An op that is *delayed* runs one iteration late. So an edge into it from an op that is not spans one iteration more,
and an edge out of it one less. Only the edges that then span none constrain the order.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, islice, pairwise

from tilewright.lang.records import record
from tilewright.lowering.schedule.costs import Costs
from tilewright.lowering.schedule.dependences import DependenceGraph, Edge, Mma, is_release, ring_of
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Op, reachable
from tilewright.semantic.ir.formulas import Formula
from tilewright.semantic.ir.ops.values import formula_of

_LOOKAHEAD = 48
_FEW_REGISTERS = 8
"""A delayed op's operand of up to this many registers may be copied. A larger one is overwritten in place."""
Started = tuple[Op, int]
"""An MMA, and how many iterations ago it was started: 0 or 1."""


@record
class Schedule:
    steps: tuple[Op, ...]
    """The graph's nodes in their new order, and the `wgmma_wait`s among them."""
    delayed: frozenset[Op]
    in_flight: int
    """How many MMAs run on into the next iteration."""
    cycles: int
    """The time of one iteration for a warpgroup that the others never hold up, except at barriers."""
    fetch_cycles: int
    """The least time of an iteration in which the rings can be refilled."""
    registers: int


@dataclass
class _Clock:
    """One warpgroup, which issues its ops in order, and the tensor cores, which finish its MMAs in order."""

    costs: Costs
    together: int
    """How many warpgroups share each unit at the same moment, because they meet at barriers."""
    now: int = 0
    running: dict[Started, int] = field(default_factory=dict)
    """When each MMA that has not been awaited will finish, in the order in which they were started."""

    def wait_for(self, needed: Sequence[Started]) -> list[Op]:
        """Returns the wait that these MMAs need, if any."""
        started = list(self.running)
        if not (count := max((started.index(x) + 1 for x in needed if x in self.running), default=0)):
            return []
        self.now = max(self.now, self.running[started[count - 1]])
        self.running = {x: self.running[x] for x in started[count:]}
        return [ops.WgmmaWait(len(self.running), span=started[count - 1][0].span)]

    def ready_at(self, needed: Sequence[Started]) -> int | None:
        return max((self.running[x] for x in needed if x in self.running), default=None)

    def issue(self, op: Op) -> None:
        self.now += self.costs.issue(op) * self.together
        if isinstance(op, Mma):
            start = max([self.now + self.costs.target.timing.mma_latency, *self.running.values()])
            self.running[op, 0] = start + self.costs.on_tensor_cores(op) * self.together


class Orderer:
    def __init__(self, graph: DependenceGraph, delayed: frozenset[Op], costs: Costs) -> None:
        self._graph, self._delayed, self._costs = graph, delayed, costs
        self._before: dict[Op, list[Op]] = defaultdict(list)
        self._awaited: dict[Op, list[Started]] = defaultdict(list)
        for edge in (*graph.edges, *self._overwrites()):
            if (span := self._span(edge)) == 0:
                self._before[edge.target].append(edge.source)
            if edge.awaits and span <= 1:  # No MMA outlasts the iteration after its own.
                self._awaited[edge.target].append((edge.source, span))
        self._together = costs.warpgroups if graph.is_in_step else 1
        spreading = self._spreading()
        self._sequence = self._in_sequence(spreading)
        for earlier, op in pairwise(self._sequence):
            self._before[op] += [earlier] * (op in spreading)
        self._outlasting = [mma for mma in graph.mmas if graph.may_outlast_iteration(mma)]

    def _span(self, edge: Edge) -> int:
        return edge.distance + (edge.target in self._delayed) - (edge.source in self._delayed)

    def _overwrites(self) -> Iterator[Edge]:
        """Edges from each delayed op to the op that will overwrite its operand's registers."""
        for edge in self._graph.edges:
            is_carried = edge.value and edge.target in self._delayed and edge.source not in self._delayed
            if is_carried and edge.value and self._costs.registers(edge.value) > _FEW_REGISTERS:
                readers = [edge.target]
                if formula_of(edge.target) is Formula.MUL:  # A multiply is done where it fuses.
                    readers += [x.target for x in self._graph.edges_from[edge.target] if x.value and not x.distance]
                yield from (Edge(op, edge.source, 1, isinstance(op, ops.Wgmma)) for op in readers)

    def _spreading(self) -> set[Op]:
        """The elementwise ops that make a large tile from small or loop-invariant ones, as a position bias does.

        They fill no wait, since such a tile takes no registers if it is made just where it is used.
        """
        found, size = set[Op](), self._costs.registers
        for op in self._graph.nodes:
            inputs = (edge for edge in self._graph.edges_into[op] if edge.value and size(edge.value) > _FEW_REGISTERS)
            is_large = isinstance(op, ops.Elementwise) and size(op.result) > _FEW_REGISTERS
            if is_large and all(edge.source in found for edge in inputs):
                found.add(op)
        return found

    def _in_sequence(self, spreading: set[Op]) -> list[Op]:
        """The order of the source, but for the lazy and the spreading ops, which come just before their first use."""
        nodes = sorted(self._graph.nodes, key=lambda op: op not in self._delayed)
        position = {op: (i, 0) for i, op in enumerate(nodes)}
        first_use = dict.fromkeys(nodes, (len(nodes), 0))
        for op in reversed(nodes):
            if is_lazy(op) or op in spreading:
                position[op] = first_use[op][0], first_use[op][1] - 1
            for earlier in self._before[op]:
                first_use[earlier] = min(first_use[earlier], position[op])
        return sorted(nodes, key=position.__getitem__)

    def mma_orders(self) -> Iterator[list[Op]]:
        """Every order in which the MMAs can be started, that of the source first."""
        mmas = [op for op in self._sequence if isinstance(op, Mma)]
        earlier = {mma: reachable(self._before[mma], self._before).intersection(mmas) for mma in mmas}

        def extend(order: list[Op]) -> Iterator[list[Op]]:
            if len(order) == len(mmas):
                yield order
            for mma in mmas:
                if mma not in order and earlier[mma].issubset(order):
                    yield from extend([*order, mma])

        return extend([])

    def order(self, mmas: Sequence[Op], eager: bool) -> list[Op]:
        """Starts each MMA as soon as it can. If `eager`, other work fills the time that would be spent waiting."""
        clock, left = _Clock(self._costs, self._together), dict.fromkeys(self._sequence)
        clock.running = {(mma, 1): self._costs.on_tensor_cores(mma) for mma in self._outlasting}
        order: list[Op] = []
        for goal in (*mmas, None):
            wanted, stack = set[Op](), [goal] if goal else list(left)
            while stack:
                if (op := stack.pop()) in left and op not in wanted:
                    wanted.add(op)
                    stack += self._before[op]
            while wanted:
                window = dict.fromkeys([*islice(left, _LOOKAHEAD), next(op for op in left if op in wanted)])
                ready = [op for op in window if not any(x in left for x in self._before[op])]
                order.append(op := self._next(ready, wanted, clock, eager))
                clock.wait_for(self._awaited[op])
                clock.issue(op)
                wanted.discard(op)
                del left[op]
        return order

    def _next(self, ready: list[Op], wanted: set[Op], clock: _Clock, eager: bool) -> Op:
        times = {op: clock.ready_at(self._awaited[op]) for op in ready}
        free = [op for op in ready if times[op] is None]
        needed = [op for op in ready if op in wanted]
        if release := next(filter(is_release, free), None):
            return release
        if not eager:
            return needed[0]
        first = min(needed, key=lambda op: (times[op] is not None, times[op] or 0, not ring_of(op)))
        if (times[first] or 0) <= clock.now:
            return first
        return next((op for op in free if not isinstance(op, (Mma, ops.Wait, ops.TmaStoreWait))), first)

    def schedule(self, order: Sequence[Op]) -> Schedule:
        """The first iteration shows which MMAs stay in flight, and the second is the steady state."""
        clock, steps, times, begun = _Clock(self._costs, self._together), list[Op](), dict[Op, int](), 0
        for _ in range(2 if self._graph.loop else 1):
            clock.running = {(mma, 1): time for (mma, _), time in clock.running.items()}
            steps, begun = [], clock.now
            for op in order:
                steps += [*clock.wait_for(self._awaited[op]), op]
                times[op] = clock.now
                clock.issue(op)
            steps += clock.wait_for([(mma, age) for mma, age in clock.running if age or mma not in self._outlasting])
        cycles = clock.now - begun
        fetch_cycles = max(self._refill_cycles(times, cycles), default=0)
        return Schedule(tuple(steps), self._delayed, len(clock.running), cycles, fetch_cycles, self._registers(steps))

    def serial(self) -> Schedule:
        """The order of the source, with a wait after each MMA."""
        for mma, following in pairwise(self._sequence):
            self._awaited[following].append((mma, 0))
        self._outlasting = []
        return self.schedule(self._sequence)

    def _refill_cycles(self, times: dict[Op, int], cycles: int) -> Iterator[int]:
        """A stage must be filled again in the iterations for which it is not held, or else the loop waits."""
        at = {op: time + cycles * (op in self._delayed) for op, time in times.items()}
        taken = {barriers.ring: at[op] for op in at if isinstance(op, ops.Wait) and (barriers := ring_of(op))}
        for op in at:
            if is_release(op) and (barriers := ring_of(op)) and barriers.ring in taken:
                fetch = self._costs.fetch(sum(buffer.type.bytes for buffer in barriers.ring) // barriers.size)
                free = barriers.size - (at[op] - taken[barriers.ring]) / cycles
                yield int(fetch / max(free, fetch / (fetch + cycles * self._costs.warpgroups)))

    def _registers(self, steps: Sequence[Op]) -> int:
        """The most that are live at an MMA, a wait or a reduction. Other arithmetic goes an element at a time."""
        count, position = len(steps), {op: i for i, op in enumerate(steps)}
        finished, running = dict[Op, int](), list[Op]()
        for i, op in enumerate(steps):
            running += [op] * isinstance(op, Mma)
            while isinstance(op, ops.WgmmaWait) and len(running) > op.in_flight:
                finished[running.pop(0)] = i + 1
        ends = {value: count for value in self._graph.region.results if not self._graph.loop}
        for edge in self._graph.edges:
            if edge.value:
                is_operand = isinstance(edge.target, ops.Wgmma) and edge.value.type != edge.target.acc.type
                end = finished.get(edge.target, count) if is_operand else position[edge.target]
                ends[edge.value] = max(ends.get(edge.value, 0), end + count * self._span(edge))
        changes = [0] * (4 * count + 1)
        for value, end in ends.items():
            if value.producer in position:
                changes[position[value.producer]] += self._costs.registers(value)
                changes[end] -= self._costs.registers(value)
        live = list(accumulate(changes))
        points = (i for i, op in enumerate(steps) if isinstance(op, (Mma, ops.WgmmaWait, ops.Reduce, ops.TmemLoad)))
        return max(sum(live[i::count]) for i in points)


def is_lazy(op: Op) -> bool:
    """Whether it is best done just before its first use: it waits for a buffer, or loads from one."""
    if isinstance(op, ops.Load):
        return not op.view.is_global
    return isinstance(op, (ops.TmaStoreWait, ops.TmemLoad)) or (isinstance(op, ops.Wait) and ring_of(op) is not None)
