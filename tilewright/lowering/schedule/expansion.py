"""Writes a scheduled loop out as a prologue, a steady state and an epilogue.

    for i in range(n):          a(0)
        a(i)                    for i in range(1, n):
        b(i)    # delayed           a(i) and b(i - 1), in the schedule's order
                                b(n - 1)

If only releases are delayed, there is no prologue, and the first iteration skips them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from tilewright.lowering.builder import Builder
from tilewright.lowering.schedule.dependences import DependenceGraph, Mma
from tilewright.lowering.schedule.ordering import Schedule
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Op, Region, Value, needed_by
from tilewright.semantic.ir.dtypes import BOOL
from tilewright.semantic.ir.formulas import Formula
from tilewright.semantic.ir.ops.values import constant_of


class _Iteration:
    """The values of one iteration of the source. `inherited` gives those that were computed somewhere else."""

    def __init__(self, graph: DependenceGraph, build: Builder, inherited: Callable[[Value], Value]) -> None:
        self._graph, self._build, self._inherited = graph, build, inherited
        self._local, self._values = graph.region.local_values(), dict[Value, Value]()

    def __getitem__(self, value: Value) -> Value:
        if value in self._local and value not in self._values:
            if value.producer and value.producer in self._graph.floating:
                self._build.add(self.copy_of(value.producer))
            else:
                self._values[value] = self._inherited(value)
        return self._values.get(value, value)

    def copy_of(self, op: Op) -> Op:
        cloned = op.clone({value: self[value] for value in needed_by(op)})
        self._values.update(zip(op.results, cloned.results))
        return cloned

    def run(self, steps: Iterable[Op]) -> None:
        for op in steps:
            self._build.add(self.copy_of(op))


def reorder(graph: DependenceGraph, steps: Sequence[Op]) -> None:
    """Rewrites the region in place, for a schedule that delays nothing and leaves nothing in flight."""
    build = Builder(graph.nodes[0].span)
    values = _Iteration(graph, build, lambda value: value)
    values.run(steps)
    graph.region.results = [values[value] for value in graph.region.results]
    graph.region.ops = build.ops


def only_releases(delayed: Iterable[Op]) -> bool:
    return all(isinstance(op, ops.Arrive) for op in delayed)


class LoopExpansion:
    def __init__(self, graph: DependenceGraph, schedule: Schedule, counts_up: bool) -> None:
        assert graph.loop is not None
        self._graph, self._loop, self._schedule = graph, graph.loop, schedule
        self._precedes = Formula.LT if counts_up else Formula.GT
        self._body, self._counter = Builder(graph.loop.span), Value(graph.loop.counter.type, graph.loop.counter.name)
        self._carried: dict[Value, tuple[Value, Value]] = {}
        """For a value of the iteration before: the new loop's argument that holds it, and its result."""

    def expand(self, build: Builder) -> Sequence[Value]:
        """Adds what replaces the loop, and returns its results."""
        if only_releases(self._schedule.delayed):
            return self._with_guards(build)
        loop, inner = self._loop, Builder(build.span)
        results = self._with_prologue(inner)
        arms = Region([], inner.ops, results), Region([], [], list(loop.initial))
        return build.add(ops.If(self._runs(build), *arms, span=loop.span)).results

    def _runs(self, build: Builder) -> Value:
        assert self._loop.stop is not None
        return build.apply(self._precedes, self._loop.start, self._loop.stop)

    def _carry(self, value: Value) -> tuple[Value, Value]:
        return self._carried.setdefault(value, (Value(value.type, value.name), Value(value.type, value.name)))

    def _earlier(self, value: Value) -> Value:
        if value is self._loop.counter:  # Mask peeling can follow this, as it cannot follow a carried value.
            return self._body.apply(Formula.SUB, self._counter, self._loop.step)
        return self._carry(value)[0]

    def _next_values(self, current: _Iteration) -> list[Value]:
        """Looking a value up may carry another."""
        found: list[Value] = []
        while len(found) < len(self._carried):
            found.append(current[list(self._carried)[len(found)]])
        return found

    def _with_prologue(self, build: Builder) -> list[Value]:
        graph, loop, body, delayed = self._graph, self._loop, self._body, self._schedule.delayed
        earlier = _Iteration(graph, body, self._earlier)
        current = _Iteration(graph, body, lambda x: self._counter if x is loop.counter else earlier[graph.following[x]])
        for op in self._schedule.steps:
            (earlier if op in delayed else current).run([op])
        leave, after = current[loop.leave], Builder(build.span)
        after.ops += [ops.WgmmaWait(0, span=loop.span)] * bool(self._schedule.in_flight)
        last = _Iteration(graph, after, lambda value: self._carry(value)[1])
        last.run(self._alone([op for op in self._schedule.steps if op in delayed]))
        results, following = [last[value] for value in loop.body.results[1:]], self._next_values(current)

        first = _Iteration(graph, build, dict(zip(loop.body.arguments, (loop.start, *loop.initial))).__getitem__)
        first.run(self._alone([op for op in self._schedule.steps if op in graph.nodes and op not in delayed]))
        stop = loop.stop
        if stop and constant_of(loop.leave) is not False:
            stop = build.apply(Formula.WHERE, first[loop.leave], loop.start, stop)
        initial = tuple(first[value] for value in self._carried)
        region = Region([self._counter, *(x for x, _ in self._carried.values())], body.ops, [leave, *following])
        start = build.apply(Formula.ADD, loop.start, loop.step)
        self._add_loop(ops.Loop(start, stop, loop.step, initial, region, unroll=loop.unroll, span=loop.span), build)
        build.ops += after.ops
        return results

    def _alone(self, nodes: Sequence[Op]) -> list[Op]:
        """A part of an iteration with waits of its own, after which no MMA is running."""
        steps, running = list[Op](), list[Op]()
        for op in nodes:
            edges = self._graph.edges_into[op]
            needed = [running.index(x.source) for x in edges if x.awaits and not x.distance and x.source in running]
            # ptxas adds a wait, and warns, if an accumulator is filled with copies of one value while an MMA runs.
            is_filled = isinstance(op, ops.Wgmma) and constant_of(op.acc) != 0 and op.acc.producer not in running
            if needed := [len(running) - 1] if is_filled and running else needed:
                span, running = running[max(needed)].span, running[max(needed) + 1 :]
                steps.append(ops.WgmmaWait(len(running), span=span))
            steps.append(op)
            running += [op] * isinstance(op, Mma)
        return [*steps, *(ops.WgmmaWait(0, span=mma.span) for mma in running[-1:])]

    def _with_guards(self, build: Builder) -> list[Value]:
        graph, loop, body, delayed = self._graph, self._loop, self._body, self._schedule.delayed
        arguments = {value: Value(value.type, value.name) for value in loop.body.arguments[1:]}
        current = _Iteration(graph, body, ({loop.counter: self._counter} | arguments).__getitem__)
        guard: ops.If | None = None
        for op in self._schedule.steps:
            if op not in delayed:
                current.run([op])
                guard = None
                continue
            if not guard:
                is_later = body.apply(Formula.NE, loop.start, self._counter)
                guard = body.add(ops.If(is_later, Region(), Region(), span=op.span))
            guard.then.ops.append(
                op.clone({x: self._carry(x)[0] for x in op.operands if x in graph.region.local_values()})
            )
        yielded = [*(current[value] for value in loop.body.results), *self._next_values(current)]
        region = Region(
            [self._counter, *arguments.values(), *(x for x, _ in self._carried.values())], body.ops, yielded
        )
        initial = (*loop.initial, *(build.constant(0, value.dtype) for value in self._carried))
        new = ops.Loop(loop.start, loop.stop, loop.step, initial, region, unroll=loop.unroll, span=loop.span)
        self._add_loop(new, build)
        build.add(ops.WgmmaWait(0, span=loop.span))
        last = {value: result for value, (_, result) in self._carried.items()}
        if releases := [op.clone(last) for op in self._schedule.steps if op in delayed]:
            ran = self._runs(build) if loop.stop else build.constant(True, BOOL)
            build.add(ops.If(ran, Region([], releases), Region(), span=loop.span))
        return new.results[: len(arguments)]

    def _add_loop(self, loop: ops.Loop, build: Builder) -> None:
        for i, (_, result) in enumerate(self._carried.values(), len(loop.results) - len(self._carried)):
            loop.results[i], result.producer = result, loop
        build.add(loop)
