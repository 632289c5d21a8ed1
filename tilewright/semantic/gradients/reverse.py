"""Reverse-mode differentiation of a stage. Each region is computed again, and then walked from its end.

The gradient of a store is a load. That of a load is an `atomic_add` for now, which `accumulation.py` replaces.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce

from tilewright.semantic.gradients.carries import rescaling
from tilewright.semantic.gradients.checkpoints import Checkpoints
from tilewright.semantic.gradients.context import Context, Strategy
from tilewright.semantic.gradients.owners import Owners
from tilewright.semantic.gradients.stages import Nest, Stage, Write, renamed_view, value_of
from tilewright.semantic.gradients.workspace import load
from tilewright.semantic.ir import ops, traits
from tilewright.semantic.ir.algebra import Algebra, gradient_dtype
from tilewright.semantic.ir.core import Op, Region, Value, captured
from tilewright.semantic.ir.dataflow import users_in
from tilewright.semantic.ir.dtypes import BOOL, F16, I64
from tilewright.semantic.ir.formulas import Formula
from tilewright.semantic.ir.ops.values import formula_of
from tilewright.semantic.ir.views import Index, View

_Grads = dict[Value, Value]


@dataclass
class Problem:
    nest: Nest
    active: set[Value]
    seeds: Mapping[Value, Value]
    """By result, the tensor with its gradient."""
    sums: Mapping[Value, Value]
    """By argument, the tensor that its gradient is added to."""
    owners: Owners
    read_back: Mapping[Value, ops.Store]
    """Values that their own derivatives read from a result."""
    checkpoints: dict[Op, Checkpoints]
    """It starts with the loops that an earlier kernel records."""


def reverse(cx: Context, problem: Problem) -> Stage:
    reverser, forward = _Reverser(cx, problem), problem.nest.stage
    b, grads = reverser.b, _Grads()
    reverser.region(forward.body, grads)
    for scalar, tensor in problem.sums.items():
        if scalar in grads:
            view = cx.view(b, tensor, [Index(b.constant(0))], ())
            b.emit(ops.Atomic(ops.AtomicKind.ADD, view, (grads[scalar],), span=cx.program.span))
    return replace(forward, name="backward", body=b.body)


class _Reverser:
    def __init__(self, cx: Context, problem: Problem) -> None:
        self.b, self._cx, self._problem, self._renamed = cx.builder(), cx, problem, dict[Value, Value]()
        self._users = users_in(problem.nest.stage.body)

    def _new(self, value: Value) -> Value:
        return self._renamed.get(value, value)

    def _zeros(self, value: Value) -> Value:
        return self.b.constant(0, gradient_dtype(value.dtype), value.shape)

    def _is_active(self, value: Value) -> bool:
        return value in self._problem.active and value.dtype.is_float and (value.is_scalar or value.is_tile)

    def _matters(self, op: Op) -> bool:
        writes = (x for region in op.regions for x in region.walk() if isinstance(x, Write))
        return any(map(self._is_active, [*op.results, *map(value_of, writes)]))

    def _repeated(self, op: Op) -> Sequence[Value] | None:
        """The hook for code that is only computed again."""
        if isinstance(op, Write):
            return op.results
        recorded = self._problem.checkpoints.get(op)
        return recorded.results(self.b) if recorded and not recorded.is_scratch else None

    def region(
        self, region: Region, grads: _Grads, seeds: Iterable[Value | None] = (), known: Mapping[Op | None, Value] = {}
    ) -> None:
        """`seeds` are the gradients of its results, and `known` has the results of some of its ops."""
        b, checkpoints = self.b, self._problem.checkpoints

        def hook(op: Op) -> Sequence[Value] | None:
            if op in known:
                return [known[op]]
            if isinstance(op, ops.Loop) and self._matters(op):
                if op not in checkpoints:
                    checkpoints[op] = Checkpoints(self._cx, self._problem.nest, op, is_scratch=True)
                if checkpoints[op].is_scratch:
                    return checkpoints[op].record(b, self._renamed, self._repeated)
            found = self._repeated(op)
            return b.copy(op, self._renamed, self._repeated) if found is None else found

        b.replay(region, self._renamed, hook)
        self._add(grads, region.results, seeds)
        for op in reversed(region.ops):
            b.span, given = op.span, [grads.pop(x, None) for x in op.results]
            for value, d in zip(op.results, given):
                if d:
                    b.settle(d)
                    d.name = d.name or (value.name and f"d_{value.name}")
            if isinstance(op, Write):
                self._write(op, grads)
            elif isinstance(op, ops.Loop) and self._matters(op):
                self._loop(op, given, grads)
            elif isinstance(op, ops.If) and self._matters(op):
                self._branch(op, given, grads)
            elif isinstance(op, ops.Load) and given[0]:
                self._load(op, given[0], grads)
            elif any(given):
                self._add(grads, op.operands, self._twin(op).pull_back(given, b))

    def _twin(self, op: Op) -> traits.Differentiable:
        twin = self.b.twin(op, self._renamed)
        if store := self._problem.read_back.get(op.results[0]):
            stored = renamed_view(store.view, self._renamed)
            twin.results = [self.b.cast(load(self.b, stored), op.result.dtype)]
        return twin

    def _add(self, grads: _Grads, values: Iterable[Value], found: Iterable[Value | None]) -> None:
        b = self.b
        for value, d in zip(values, found):
            if d and self._is_active(value) and b.number(d) != 0:
                d = b.sum_to(d, ()) if value.is_scalar else b.broadcast(d, value.shape)
                d = b.cast(d, gradient_dtype(value.dtype))
                grads[value] = b.add(grads[value], d) if value in grads else d

    def _write(self, op: Write, grads: _Grads) -> None:
        b, problem, tensor = self.b, self._problem, op.view.memory
        if tensor in problem.seeds and self._is_active(value_of(op)):
            view = replace(renamed_view(op.view, self._renamed), memory=problem.seeds[tensor])
            d = b.widened(load(b, view, op.mask and self._new(op.mask)))
            if tensor in problem.owners.tables:
                d = b.where(problem.owners.is_kept(b, self._renamed, op), d, 0)
            self._add(grads, [value_of(op)], [d])

    def _load(self, op: ops.Load, d: Value, grads: _Grads) -> None:
        b, view, mask = self.b, renamed_view(op.view, self._renamed), op.mask and self._new(op.mask)
        if self._is_active(op.other):
            is_read = is_inside(b, view) if mask is None else b.apply(Formula.AND, mask, is_inside(b, view))
            self._add(grads, [op.other], [b.where(is_read, 0, d)])
        if total := self._problem.sums.get(view.memory):
            b.emit(ops.Atomic(ops.AtomicKind.ADD, replace(view, memory=total), (d,), mask, span=op.span))

    def _branch(self, op: ops.If, given: traits.Gradients, grads: _Grads) -> None:
        outer = list(dict.fromkeys(x for region in op.regions for x in captured(region) if self._is_active(x)))

        def branch(region: Region) -> list[Value]:
            inner = {x: grads[x] for x in outer if x in grads}
            self.region(region, inner, given)
            return [inner.get(x) or zero for x, zero in zip(outer, zeros)]

        zeros = list(map(self._zeros, outer))
        found = self.b.branch(self._new(op.condition), partial(branch, op.then), partial(branch, op.otherwise))
        grads.update((x, d) for x, d, zero in zip(outer, found, zeros) if d is not zero)

    def _is_in_range(self, loop: ops.Loop, formula: Formula, factor: Value) -> bool:
        """Whether the loop's operands may take that factor. In `f16`, only a total of the loop's, or a later decay."""
        if not any(isinstance(op, ops.Dot) and op.a.dtype is F16 for op in loop.body.walk()):
            return True
        totals = {self._new(x) for x in loop.results}
        while factor not in totals and (op := factor.producer):
            if not (isinstance(op, ops.Reshape) or formula_of(op) is Formula.WHERE):
                return isinstance(op, ops.Loop) and formula is Formula.MUL
            factor = op.operands[-1]
        return factor in totals and formula is Formula.DIV_BROADCAST

    def _loop(self, op: ops.Loop, given: traits.Gradients, grads: _Grads) -> None:
        """A gradient is carried, unless its value is only added to and rescaled. Then at most the scale is."""
        b, body, checkpoints = self.b, op.body, self._problem.checkpoints[op]
        arguments = body.arguments[1:]
        finals = {x: d or self._zeros(x) for x, d in zip(arguments, given) if self._is_active(x)}
        factors = {x: rescaling(self._users, x, y) for x, y in zip(arguments, body.results[1:]) if x in finals}
        carried = {x: d for x, d in finals.items() if factors[x] is None}
        scaled = {x: found[0] for x, found in factors.items() if found}
        outer = [x for x in captured(body) if self._is_active(x)]
        firsts = [*carried.values(), *(grads.get(x) or self._zeros(x) for x in outer)]
        for x, factor in scaled.items():
            finals[x], scale = b.factored(finals[x], factor.shape, partial(self._is_in_range, op))
            firsts.append(scale)
        names = [
            *(x.name and f"d_{x.name}" for x in (*carried, *outer)),
            *(f"{x.name or 'carry'}_scale" for x in scaled),
        ]

        def with_scales(values: Sequence[Value]) -> _Grads:
            scales = dict(zip(scaled, values[len(carried) + len(outer) :]))
            return finals | dict(zip(carried, values)) | {x: b.times(finals[x], scales[x]) for x in scales}

        def iteration(index: Value, *values: Value) -> list[Value]:
            known, seeds = checkpoints.restore(b, self._renamed, self._repeated, index), with_scales(values)
            inner = dict(zip(outer, values[len(carried) :]))
            self.region(body, inner, [None, *map(seeds.get, arguments)], known)
            scales = zip(values[len(carried) + len(outer) :], scaled.values())
            following = [inner.get(x) or self._zeros(x) for x in (*carried, *outer)]
            return [*following, *(b.times(x, b.cast(self._new(factor), x.dtype)) for x, factor in scales)]

        assert op.stop
        lasts = b.repeat(self._new(op.stop), firsts, iteration, [op.counter.name, *names], bool(carried or scaled))
        b.span = op.span
        grads.update(zip(outer, lasts[len(carried) :]))
        self._add(grads, op.initial, map(with_scales(lasts).get, arguments))
        for x in scaled:
            text = (
                f"`{x.name}` is only rescaled and added to, so the loop back carries a scale in place of its gradient"
            )
            self._cx.note(op.span, text, Strategy.SCALED_CARRY)


def is_inside(b: Algebra, view: View) -> Value:
    """Whether each element of the view is within its tensor's extents, and within the view's own bounds."""
    tests = [b.constant(True, BOOL)]
    for index, extent in zip(view.indices, view.extents):
        at = index.origin
        at = at if index.axis is None else b.add(b.cast(b.positions(view.shape, index.axis), I64), at)
        tests += [b.apply(Formula.GE, at, 0), b.apply(Formula.LT, at, extent)]
        tests += [b.apply(test, at, x) for test, x in ((Formula.GE, index.low), (Formula.LT, index.high)) if x]
    return reduce(partial(b.apply, Formula.AND), tests[1:] or tests)
