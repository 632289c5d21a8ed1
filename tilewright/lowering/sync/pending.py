"""Follows the accumulators that a `wgmma` may still be writing, and makes each wait return those that it finishes.

    s = wgmma(q, k.T)        s has age 0
    o = wgmma(p, v, o)       o has age 0, and s age 1
    wgmma_wait(1)            becomes `s = wgmma_wait(1, s)`: all of age 1 or more are finished, and `o` is still pending

A pending value lives in registers that the tensor cores own, so it cannot be copied: chaining or carrying it moves it.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from tilewright.lang.codes import Code
from tilewright.lang.diagnostics import Diagnostic, Label
from tilewright.lang.errors import CompileError
from tilewright.lang.source import Span
from tilewright.lowering.sync.guards import join_guards
from tilewright.semantic.analysis.analyses import Analyses
from tilewright.semantic.analysis.ranges import Ranges
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Op, Region, Value

InFlight = dict[Value, tuple[int, Span]]
"""For each value: the fewest groups that may have been started since its own, and the `wgmma` that started it."""


@dataclass
class _State:
    written: InFlight = field(default_factory=dict)
    read: InFlight = field(default_factory=dict)
    moved: dict[Value, Span] = field(default_factory=dict)

    def copy(self) -> _State:
        return _State(dict(self.written), dict(self.read), dict(self.moved))

    def join(self, other: _State) -> _State:
        written, read = _youngest(self.written, other.written), _youngest(self.read, other.read)
        return _State(written, read, other.moved | self.moved)


def track_pending(analyses: Analyses) -> bool:
    program = analyses.program
    if not any(isinstance(op, ops.Wgmma) for op in program.body.walk()):
        return False
    ranges = analyses.ranges
    tracker = _track(program.body, ranges)
    while tracker.errors and join_guards(program.body):  # They may lie on paths that cannot be taken.
        tracker = _track(program.body, ranges)
    if tracker.errors:
        raise CompileError(tracker.errors.values())
    for value in tracker.pending:
        value.pending = True
    _rewrite_waits(program.body, tracker.finished, {})
    return True


def _track(body: Region, ranges: Ranges) -> _Tracker:
    tracker = _Tracker(ranges)
    while tracker.changed:
        tracker.run(body)
    return tracker


class _Tracker:
    def __init__(self, ranges: Ranges) -> None:
        self._ranges, self._back_edges, self.changed = ranges, dict[Op, _State](), True

    def run(self, body: Region) -> None:
        self.changed = False
        self.errors: dict[Span, Diagnostic] = {}
        self.pending: set[Value] = set()
        self.finished: dict[Op, list[Value]] = {}
        self._visit(body, _State())

    def _visit(self, region: Region, state: _State) -> _State:
        for op in region.ops:
            before = list(state.written)
            match op:
                case ops.Wgmma():
                    self._start(op, state)
                case ops.WgmmaWait():
                    state.written = {x: flight for x, flight in state.written.items() if flight[0] < op.in_flight}
                    state.read = {x: flight for x, flight in state.read.items() if flight[0] < op.in_flight}
                case ops.If():
                    first, second = (self._branch(inner, state.copy(), op) for inner in op.regions)
                    state = first.join(second)
                case ops.Loop():
                    state = self._loop(op, state)
                case ops.Specialize():
                    for role in op.roles:
                        if role is op.own_role:
                            state = self._branch(role.body, state, op)
                        else:
                            self._visit(role.body, _State())
                case _:
                    self._use(op.operands, op, state)
                    self._define(op.results, op, state)
            self.finished[op] = [x for x in before if x not in state.written and x not in state.moved]
        return state

    def _start(self, op: ops.Wgmma, state: _State) -> None:
        registers = [op.a] if isinstance(op.a, Value) else []
        self._use(registers, op, state)
        self._move([op.acc], [], op, state)
        self._define(op.results, op, state)
        state.written, state.read = (
            {value: (age + 1, span) for value, (age, span) in flights.items()}
            for flights in (state.written, state.read)
        )
        state.written[op.result] = 0, op.span
        state.read.update(dict.fromkeys(registers, (0, op.span)))
        self.pending.add(op.result)

    def _branch(self, region: Region, state: _State, op: Op) -> _State:
        state = self._visit(region, state)
        self._move(region.results, op.results, op, state)
        return _without(state, region)

    def _loop(self, op: ops.Loop, state: _State) -> _State:
        inside = op.body.arguments[1:]
        self._move(op.initial, inside, op, state)
        head = state.join(self._back_edges[op]) if op in self._back_edges else state.copy()
        tail = self._visit(op.body, head.copy())
        self._move(op.body.results[1:], inside, op, tail, [x for x, y in zip(inside, op.body.results[1:]) if x is y])
        tail = _without(tail, op.body)
        joined = head.join(tail)
        if _ages(joined) != _ages(head):
            self._back_edges[op], self.changed = joined, True
        after = tail if self._ranges.always_runs(op) else tail.join(state)
        self._move(inside, op.results, op, after)
        return after

    def _move(
        self, sources: Sequence[Value], targets: Sequence[Value], op: Op, state: _State, unchanged: Sequence[Value] = ()
    ) -> None:
        flights = []
        for value in sources:
            if value in state.moved:
                self._use([value], op, state)
            flights.append(state.written.pop(value, None))
            if flights[-1]:
                state.moved[value] = op.span
        self._define([value for value in targets if value not in unchanged], op, state)
        for value, flight in zip(targets, flights):
            state.written.pop(value, None)
            state.moved.pop(value, None)
            if flight:
                state.written[value] = flight
                self.pending.add(value)

    def _use(self, values: Iterable[Value], op: Op, state: _State) -> None:
        for value in values:
            name = _called(value, "this accumulator")
            if value in state.written:
                age, start = state.written[value]
                message = f"{name} is used while a `wgmma` may still be writing it"
                self._report(op, message, Label(start, "started here"), f"put `wgmma_wait({age})` before this use")
            elif value in state.moved:
                message = f"{name} was passed on while in flight, so its old value is gone"
                advice = "wait with `wgmma_wait(0)` before passing it on, so that it can be copied"
                self._report(op, message, Label(state.moved[value], "passed on here"), advice)

    def _define(self, values: Iterable[Value], op: Op, state: _State) -> None:
        for value in values:
            state.moved.pop(value, None)
            if value in state.read:
                (age, start), name = state.read.pop(value), _called(value, "a tile")
                message = f"{name} is overwritten while a `wgmma` may still be reading its registers"
                advice = f"finish that MMA first with `wgmma_wait({age})`, or give it the operand in shared memory"
                self._report(op, message, Label(start, "started here, in the previous iteration"), advice)

    def _report(self, op: Op, message: str, cause: Label, advice: str) -> None:
        self.errors.setdefault(cause.span, Diagnostic(Code.IN_FLIGHT, message, Label(op.span), (cause,), advice))


def _youngest(first: InFlight, second: InFlight) -> InFlight:
    return first | {x: flight for x, flight in second.items() if x not in first or flight[0] < first[x][0]}


def _ages(state: _State) -> tuple[object, ...]:
    return *({x: age for x, (age, _) in flights.items()} for flights in (state.written, state.read)), set(state.moved)


def _without(state: _State, region: Region) -> _State:
    """Drops the accumulators that go out of scope."""
    for op in region.ops if state.written else ():
        for value in op.results:
            state.written.pop(value, None)
    return state


def _called(value: Value, otherwise: str) -> str:
    return f"`{value.name}`" if value.name else otherwise


def _rewrite_waits(region: Region, finished: dict[Op, list[Value]], renamed: dict[Value, Value]) -> None:
    """Makes each wait return what it finishes. After a loop or branch that holds the wait, a no-op wait does that."""
    rewritten: list[Op] = []
    for op in region.ops:
        op.map_operands(lambda value: renamed.get(value, value))
        for inner in op.regions:
            _rewrite_waits(inner, finished, dict(renamed))
        values = finished.get(op)
        if not values or not isinstance(op, ops.WgmmaWait):
            rewritten.append(op)
        if values:
            in_flight = op.in_flight if isinstance(op, ops.WgmmaWait) else ops.WgmmaWait.ANY_NUMBER
            rewritten.append(wait := ops.WgmmaWait(in_flight, tuple(values), span=op.span))
            for value, result in zip(values, wait.results):
                renamed[value], result.name = result, value.name
    region.ops, region.results = rewritten, [renamed.get(value, value) for value in region.results]
