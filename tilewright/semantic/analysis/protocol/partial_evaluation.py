"""Partially evaluates the first cluster's barrier protocol: on scalars alone, with sample sizes that meet `require`.

This runs one schedule of one legal launch, so any error in it can happen on a device. It stops with no finding as soon
as the protocol depends on a tile, on memory or on a scalar argument. It also reports only totals that do not depend on
the sample sizes: `expect(bar, 32768)` beside one 16,384-byte copy, but not beside a loop over `K`.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count, product
from typing import NamedTuple

from tilewright.lang.diagnostics import Diagnostic
from tilewright.semantic.analysis.protocol.barrier_state import BarrierEvent, BarrierState, Undecided
from tilewright.semantic.analysis.protocol.signals import fold, is_integer_scalar
from tilewright.semantic.ir import numerics, ops, size_expressions, traits
from tilewright.semantic.ir.core import Op, Region, Value
from tilewright.semantic.ir.dtypes import I64
from tilewright.semantic.ir.effects import Order, order_of
from tilewright.semantic.ir.formulas import CONVERSIONS
from tilewright.semantic.ir.ops import Quantity
from tilewright.semantic.ir.program import Program
from tilewright.semantic.ir.size_expressions import NUM_SMS, Apply, Atom, Expression
from tilewright.semantic.ir.views import View

_SAMPLE_SIZES = (4096, 256, 64)
_SAMPLE_SMS = 128
_MOST_OPS = 2000
"""The ops to evaluate in each role copy: enough to go round a deep ring buffer twice."""
_SIGNALS = (traits.Arrives, ops.TmaLoad)


class Scalar(NamedTuple):
    number: int
    sampled: bool = False
    """Whether the number depends on the sample sizes."""


class _InvalidSample(Exception):
    """The sample sizes break a `require`, an `assume` or an `assert`."""


@dataclass(eq=False, repr=False)
class _Agent:
    """The state of one role copy, or of a block outside any role."""

    rank: int
    position: tuple[int, ...]
    values: dict[Value, Scalar | None]
    role: ops.Role | None = None
    copy: int = 0
    path: tuple[tuple[Op, int], ...] = ()
    """The enclosing branches and iterations that depend on the sample sizes."""
    waiting: tuple[ops.Wait, BarrierState] | None = None
    signalled: set[BarrierState] = field(default_factory=set)
    op_count: int = 0

    def need(self, value: Value) -> Scalar:
        if (scalar := self.values.get(value)) is None:
            raise Undecided
        return scalar


def evaluate_protocol(program: Program) -> list[Diagnostic]:
    for size in _SAMPLE_SIZES:
        try:
            return _Evaluator(program, size).run()
        except _InvalidSample:
            continue
        except Undecided:
            break
    return []


class _Evaluator:
    def __init__(self, program: Program, size: int) -> None:
        self.program, self.size = program, size
        self.barriers: dict[tuple[Value, int, int], BarrierState] = {}
        self.tasks: dict[Iterator[None], _Agent] = {}
        self.agents: list[_Agent] = []
        self.errors: list[Diagnostic] = []
        self.progress = 0
        self.syncs = [0] * program.cluster_size
        self.relevant: dict[Op, bool] = {}
        self.integers = {value for op in program.body.walk() for value in op.results if is_integer_scalar(value)}

    def run(self) -> list[Diagnostic]:
        for rank, position in enumerate(product(*map(range, reversed(self.program.cluster)))):
            sizes = dict.fromkeys(self.program.dimensions.values(), Scalar(self.size, sampled=True))
            self._start(_Agent(rank, position[::-1], dict(sizes)), self.program.body)
        progress = -1
        while progress != self.progress and not self.errors:
            progress = self.progress
            for task in list(self.tasks):
                if not self.errors and next(task, self) is self:
                    del self.tasks[task]
                    self.progress += 1
        waits = [agent.waiting for agent in self.tasks.values() if agent.waiting]
        stuck = [x.short_of_bytes(wait) or x.short_of_arrivals(wait, self._all_arrived(x)) for wait, x in waits]
        return (self.errors or [error for error in stuck if error])[:1]

    def _all_arrived(self, barrier: BarrierState) -> bool:
        """Whether every role that arrives on the row anywhere in its text has arrived on this barrier."""
        arrived = {agent.role for agent in self.agents if barrier in agent.signalled}
        roles = [role for op in self.program.body.walk() if isinstance(op, ops.Specialize) for role in op.roles]
        return all(
            role in arrived
            for role in roles
            if any(isinstance(op, traits.Arrives) and op.barrier.memory is barrier.row for op in role.body.walk())
        )

    def _start(self, agent: _Agent, body: Region) -> Iterator[None]:
        task = self._region(body, agent)
        self.tasks[task] = agent
        self.agents.append(agent)
        return task

    def _region(self, region: Region, agent: _Agent) -> Iterator[None]:
        for op in region.ops:
            self.progress, agent.op_count = self.progress + 1, agent.op_count + 1
            if agent.op_count > _MOST_OPS + len(region.ops):
                raise Undecided
            if isinstance(op, (ops.Elementwise, ops.Constant)):  # the commonest ops, so tested first
                if (result := op.results[0]) in self.integers:
                    agent.values[result] = self._scalar(op, agent)
            elif isinstance(op, ops.If):
                yield from self._if(op, agent)
            elif isinstance(op, ops.Loop) and self._is_relevant(op):
                yield from self._loop(op, agent)
            elif isinstance(op, ops.Specialize):
                yield from self._specialize(op, agent)
            elif isinstance(op, ops.Wait):
                yield from self._wait(op, agent)
            elif isinstance(op, ops.ClusterSync):
                self.syncs[agent.rank] += 1
                while min(self.syncs) < self.syncs[agent.rank]:
                    yield
            elif isinstance(op, ops.Atomic) and Order.ACQUIRE in op.order():
                raise Undecided
            elif isinstance(op, _SIGNALS):
                self._signal(op, agent)
            elif isinstance(op, (ops.Assume, ops.Assert)):
                if (holds := agent.values.get(op.condition)) and not holds.number:
                    raise _InvalidSample
            elif len(op.results) == 1 and op.result in self.integers:
                agent.values[op.result] = self._scalar(op, agent)

    def _is_relevant(self, op: Op) -> bool:
        if op not in self.relevant:
            inside = (inner for region in op.regions for inner in region.walk())
            self.relevant[op] = any(isinstance(inner, _SIGNALS) or Order.ACQUIRE in order_of(inner) for inner in inside)
        return self.relevant[op]

    def _scalar(self, op: Op, agent: _Agent) -> Scalar | None:
        match op:
            case ops.Constant(value=number):
                return Scalar(int(number))
            case ops.Elementwise(inputs=inputs):
                known = [scalar for value in inputs if (scalar := agent.values.get(value))]
                if len(known) == len(inputs):
                    return Scalar(fold(op, [x.number for x in known]), any(x.sampled for x in known))
            case ops.Position(quantity=Quantity.ROLE_ID):
                return Scalar(agent.copy)
            case ops.Position(quantity=Quantity.CLUSTER_RANK):
                return Scalar(agent.rank)
            case ops.Position(quantity=Quantity.PROGRAM_ID):
                return Scalar(agent.position[op.axis], sampled=True)
            case ops.Position(quantity=quantity):
                extent = self._host(NUM_SMS if quantity is Quantity.NUM_SMS else self.program.grid[op.axis])
                return Scalar(extent, sampled=True) if extent else None
        return None

    def _host(self, expression: Expression) -> int | None:
        def leaf(x: Atom) -> int | None:
            if isinstance(x, str):
                return _SAMPLE_SMS if x == NUM_SMS else self.size if x in self.program.dimensions else None
            return x if type(x) is int else None

        def apply(node: Apply[Atom], operands: Iterator[int | None]) -> int | None:
            known = [x for x in operands if x is not None]
            if len(known) < len(node.operands) or node.dtype is not I64 or node.formula in CONVERSIONS:
                return None
            return int(numerics.evaluate(node.formula, [numerics.from_number(x, I64) for x in known], I64))

        return size_expressions.fold(expression, leaf, apply)

    def _if(self, op: ops.If, agent: _Agent) -> Iterator[None]:
        if agent.values.get(op.condition) is None and not self._is_relevant(op):
            agent.values.update(dict.fromkeys(op.results))
            return
        (taken, sampled), path = agent.need(op.condition), agent.path
        region = op.then if taken else op.otherwise
        agent.path += ((op, taken),) * sampled
        yield from self._region(region, agent)
        agent.path = path
        agent.values.update(zip(op.results, _marked([agent.values.get(x) for x in region.results], sampled)))

    def _loop(self, op: ops.Loop, agent: _Agent) -> Iterator[None]:
        start, step, stop = agent.need(op.start), agent.need(op.step), op.stop and agent.need(op.stop)
        if not step.number:
            raise Undecided
        sampled = start.sampled or step.sampled or not stop or stop.sampled
        sampled = sampled or not isinstance(op.leave.producer, ops.Constant)
        path, current = agent.path, [agent.values.get(value) for value in op.initial]
        indices = range(start.number, stop.number, step.number) if stop else count(start.number, step.number)
        for iteration, index in enumerate(indices):
            agent.path = path + ((op, iteration),) * sampled
            agent.values.update(zip(op.body.arguments, [Scalar(index, start.sampled or step.sampled), *current]))
            yield from self._region(op.body, agent)
            current = [agent.values.get(value) for value in op.body.results[1:]]
            if agent.need(op.leave).number:
                break
        agent.path = path
        agent.values.update(zip(op.results, _marked(current, sampled)))

    def _specialize(self, op: ops.Specialize, agent: _Agent) -> Iterator[None]:
        tasks = [
            self._start(_Agent(agent.rank, agent.position, dict(agent.values), role, copy, agent.path), role.body)
            for role in op.roles
            for copy in range(role.copies)
        ]
        while any(task in self.tasks for task in tasks):
            yield

    def _barrier(self, view: View, agent: _Agent, rank: int | None = None) -> BarrierState:
        if rank is None:
            rank = agent.need(view.peer).number if view.peer else agent.rank
        index = agent.need(view.indices[0].origin).number
        if not (0 <= index < view.memory.shape[0] and 0 <= rank < self.program.cluster_size):
            raise Undecided
        return self.barriers.setdefault((view.memory, index, rank), BarrierState(view.memory))

    def _signal(self, op: traits.Arrives | ops.TmaLoad, agent: _Agent) -> None:
        expected = agent.need(op.expected) if isinstance(op, ops.Arrive) and op.expected else Scalar(0)
        if expected.sampled:
            raise Undecided
        multicast = op.multicast if isinstance(op, (ops.TmaLoad, ops.Tcgen05Commit)) else None
        mask = agent.need(multicast).number if multicast else None
        for rank in [None] if mask is None else [rank for rank in range(64) if mask >> rank & 1]:
            barrier = self._barrier(op.barrier, agent, rank)
            if isinstance(op, ops.TmaLoad):
                barrier.add(BarrierEvent(op, agent, agent.path, copied=op.view.tile.bytes))
            else:
                agent.signalled.add(barrier)
                barrier.add(BarrierEvent(op, agent, agent.path, arrivals=1, expected=expected.number))

    def _wait(self, op: ops.Wait, agent: _Agent) -> Iterator[None]:
        barrier, parity = self._barrier(op.barrier, agent), agent.need(op.parity).number & 1
        agent.waiting = op, barrier
        while barrier.phase % 2 == parity and not barrier.try_to_complete():
            if error := barrier.surplus_bytes():
                self.errors.append(error)
            yield
        agent.waiting = None


def _marked(scalars: list[Scalar | None], sampled: bool) -> list[Scalar | None]:
    return [scalar and Scalar(scalar.number, scalar.sampled or sampled) for scalar in scalars]
