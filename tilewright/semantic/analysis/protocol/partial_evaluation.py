"""Plays the start of the first cluster's barrier protocol, on scalars alone, with sample sizes that meet `require`.

The rehearsal is one schedule of one legal launch, so what goes wrong in it can go wrong on a device. It stops with no
finding as soon as the protocol depends on a tile, on memory or on a scalar argument. It also reports only totals that
the sample sizes had no part in: `expect(bar, 32768)` beside one 16,384-byte copy, but not beside a loop over `K`.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count, product
from typing import NamedTuple

from tilewright.lang.diagnostics import Diagnostic
from tilewright.semantic.analysis.protocol.ledger import BarrierEvent, Ledger, Undecided
from tilewright.semantic.analysis.protocol.signals import fold, is_whole_scalar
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
"""For each role copy: enough to go round a deep ring twice."""
_SIGNALS = (traits.Arrives, ops.TmaLoad)


class Scalar(NamedTuple):
    number: int
    sampled: bool = False
    """It depends on the sample sizes."""


class _Unmet(Exception):
    """The sample sizes break a `require`, an `assume` or an `assert`."""


@dataclass(eq=False)
class _Player:
    rank: int
    position: tuple[int, ...]
    values: dict[Value, Scalar | None]
    role: ops.Role | None = None
    copy: int = 0
    path: tuple[tuple[Op, int], ...] = ()
    """The branches and trips that it is in because of the sample sizes."""
    waiting: tuple[ops.Wait, Ledger] | None = None
    signalled: set[Ledger] = field(default_factory=set)
    played: int = 0

    def need(self, value: Value) -> Scalar:
        if (scalar := self.values.get(value)) is None:
            raise Undecided
        return scalar


def rehearse(program: Program) -> list[Diagnostic]:
    for size in _SAMPLE_SIZES:
        try:
            return _Rehearsal(program, size).play()
        except _Unmet:
            continue
        except Undecided:
            break
    return []


class _Rehearsal:
    def __init__(self, program: Program, size: int) -> None:
        self.program, self.size = program, size
        self.ledgers: dict[tuple[Value, int, int], Ledger] = {}
        self.tasks: dict[Iterator[None], _Player] = {}
        self.players: list[_Player] = []
        self.faults: list[Diagnostic] = []
        self.moves = 0
        self.syncs = [0] * program.cluster_size
        self.relevant: dict[Op, bool] = {}

    def play(self) -> list[Diagnostic]:
        for rank, position in enumerate(product(*map(range, reversed(self.program.cluster)))):
            sizes = dict.fromkeys(self.program.dimensions.values(), Scalar(self.size, sampled=True))
            self._start(_Player(rank, position[::-1], dict(sizes)), self.program.body)
        moves = -1
        while moves != self.moves and not self.faults:
            moves = self.moves
            for task in list(self.tasks):
                if not self.faults and next(task, self) is self:
                    del self.tasks[task]
                    self.moves += 1
        waits = [player.waiting for player in self.tasks.values() if player.waiting]
        stuck = [x.short_of_bytes(wait) or x.short_of_arrivals(wait, self._all_came(x)) for wait, x in waits]
        return (self.faults or [fault for fault in stuck if fault])[:1]

    def _all_came(self, ledger: Ledger) -> bool:
        """Whether every role that arrives on the row anywhere in its text has arrived on this barrier."""
        came = {player.role for player in self.players if ledger in player.signalled}
        roles = [role for op in self.program.body.walk() if isinstance(op, ops.Specialize) for role in op.roles]
        return all(
            role in came
            for role in roles
            if any(isinstance(op, traits.Arrives) and op.barrier.memory is ledger.row for op in role.body.walk())
        )

    def _start(self, player: _Player, body: Region) -> Iterator[None]:
        task = self._region(body, player)
        self.tasks[task] = player
        self.players.append(player)
        return task

    def _region(self, region: Region, player: _Player) -> Iterator[None]:
        for op in region.ops:
            self.moves, player.played = self.moves + 1, player.played + 1
            if player.played > _MOST_OPS + len(region.ops):
                raise Undecided
            if isinstance(op, (ops.Elementwise, ops.Constant)):  # most ops are, so they are asked for first
                if is_whole_scalar(result := op.results[0]):
                    player.values[result] = self._scalar(op, player)
            elif isinstance(op, ops.If):
                yield from self._if(op, player)
            elif isinstance(op, ops.Loop) and self._is_relevant(op):
                yield from self._loop(op, player)
            elif isinstance(op, ops.Specialize):
                yield from self._specialize(op, player)
            elif isinstance(op, ops.Wait):
                yield from self._wait(op, player)
            elif isinstance(op, ops.ClusterSync):
                self.syncs[player.rank] += 1
                while min(self.syncs) < self.syncs[player.rank]:
                    yield
            elif isinstance(op, ops.Atomic) and Order.ACQUIRE in op.order():
                raise Undecided
            elif isinstance(op, _SIGNALS):
                self._signal(op, player)
            elif isinstance(op, (ops.Assume, ops.Assert)):
                if (holds := player.values.get(op.condition)) and not holds.number:
                    raise _Unmet
            elif len(op.results) == 1 and is_whole_scalar(op.result):
                player.values[op.result] = self._scalar(op, player)

    def _is_relevant(self, op: Op) -> bool:
        if op not in self.relevant:
            inside = (inner for region in op.regions for inner in region.walk())
            self.relevant[op] = any(isinstance(inner, _SIGNALS) or Order.ACQUIRE in order_of(inner) for inner in inside)
        return self.relevant[op]

    def _scalar(self, op: Op, player: _Player) -> Scalar | None:
        match op:
            case ops.Constant(value=number):
                return Scalar(int(number))
            case ops.Elementwise(inputs=inputs):
                known = [scalar for value in inputs if (scalar := player.values.get(value))]
                if len(known) == len(inputs):
                    return Scalar(fold(op, [x.number for x in known]), any(x.sampled for x in known))
            case ops.Position(quantity=Quantity.ROLE_ID):
                return Scalar(player.copy)
            case ops.Position(quantity=Quantity.CLUSTER_RANK):
                return Scalar(player.rank)
            case ops.Position(quantity=Quantity.PROGRAM_ID):
                return Scalar(player.position[op.axis], sampled=True)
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

    def _if(self, op: ops.If, player: _Player) -> Iterator[None]:
        if player.values.get(op.condition) is None and not self._is_relevant(op):
            player.values.update(dict.fromkeys(op.results))
            return
        (taken, sampled), path = player.need(op.condition), player.path
        region = op.then if taken else op.otherwise
        player.path += ((op, taken),) * sampled
        yield from self._region(region, player)
        player.path = path
        player.values.update(zip(op.results, _marked([player.values.get(x) for x in region.results], sampled)))

    def _loop(self, op: ops.Loop, player: _Player) -> Iterator[None]:
        start, step, stop = player.need(op.start), player.need(op.step), op.stop and player.need(op.stop)
        if not step.number:
            raise Undecided
        sampled = start.sampled or step.sampled or not stop or stop.sampled
        sampled = sampled or not isinstance(op.leave.producer, ops.Constant)
        path, current = player.path, [player.values.get(value) for value in op.initial]
        indices = range(start.number, stop.number, step.number) if stop else count(start.number, step.number)
        for trip, index in enumerate(indices):
            player.path = path + ((op, trip),) * sampled
            player.values.update(zip(op.body.arguments, [Scalar(index, start.sampled or step.sampled), *current]))
            yield from self._region(op.body, player)
            current = [player.values.get(value) for value in op.body.results[1:]]
            if player.need(op.leave).number:
                break
        player.path = path
        player.values.update(zip(op.results, _marked(current, sampled)))

    def _specialize(self, op: ops.Specialize, player: _Player) -> Iterator[None]:
        tasks = [
            self._start(_Player(player.rank, player.position, dict(player.values), role, copy, player.path), role.body)
            for role in op.roles
            for copy in range(role.copies)
        ]
        while any(task in self.tasks for task in tasks):
            yield

    def _ledger(self, view: View, player: _Player, rank: int | None = None) -> Ledger:
        if rank is None:
            rank = player.need(view.peer).number if view.peer else player.rank
        index = player.need(view.indices[0].origin).number
        if not (0 <= index < view.memory.shape[0] and 0 <= rank < self.program.cluster_size):
            raise Undecided
        return self.ledgers.setdefault((view.memory, index, rank), Ledger(view.memory, index))

    def _signal(self, op: traits.Arrives | ops.TmaLoad, player: _Player) -> None:
        if isinstance(op, ops.TmaLoad):
            mask = player.need(op.multicast).number if op.multicast else None
            for rank in [None] if mask is None else [rank for rank in range(64) if mask >> rank & 1]:
                self._ledger(op.barrier, player, rank).add(
                    BarrierEvent(op, player, player.path, copied=op.view.tile.bytes)
                )
            return
        expected = player.need(op.expected) if isinstance(op, ops.Arrive) and op.expected else Scalar(0)
        if expected.sampled:
            raise Undecided
        mask = player.need(op.multicast).number if isinstance(op, ops.Tcgen05Commit) and op.multicast else None
        for rank in [None] if mask is None else [rank for rank in range(64) if mask >> rank & 1]:
            player.signalled.add(ledger := self._ledger(op.barrier, player, rank))
            ledger.add(BarrierEvent(op, player, player.path, arrivals=1, expected=expected.number))

    def _wait(self, op: ops.Wait, player: _Player) -> Iterator[None]:
        ledger, parity = self._ledger(op.barrier, player), player.need(op.parity).number & 1
        player.waiting = op, ledger
        while ledger.phase % 2 == parity and not ledger.try_to_complete():
            if fault := ledger.surplus_bytes():
                self.faults.append(fault)
            yield
        player.waiting = None


def _marked(scalars: list[Scalar | None], sampled: bool) -> list[Scalar | None]:
    return [scalar and Scalar(scalar.number, scalar.sampled or sampled) for scalar in scalars]
