"""Writes the kernel in which each block owns a tile of some gradients, and loops over all that adds to it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial, reduce
from math import prod

from tilewright.semantic.gradients.bounds import conjuncts
from tilewright.semantic.gradients.context import Context
from tilewright.semantic.gradients.contributions import Contribution, Owner
from tilewright.semantic.gradients.polynomials import Axis, Poly, call, polynomial
from tilewright.semantic.gradients.stages import Nest, Stage, is_repeatable, value_of
from tilewright.semantic.gradients.windows import Cuts, Mover, Unmovable, Window
from tilewright.semantic.ir import ops, traits
from tilewright.semantic.ir.core import Value, slice_within
from tilewright.semantic.ir.dtypes import I64
from tilewright.semantic.ir.formulas import Formula
from tilewright.semantic.ir.ops.values import constant_of, formula_of, one_formula
from tilewright.semantic.ir.types import Tile
from tilewright.semantic.ir.views import Index

_CHEAP_OPS = 4
"""A value of no more ops is computed again for each shifted window."""


@dataclass(frozen=True)
class Schedule:
    depth: int | None = None
    """How much of its contraction a product takes in one iteration, if not all."""
    parts: int = 1
    """So many blocks share the outermost loop, and each stores a partial sum."""
    transposes: bool = False


def products_of(value: Value) -> list[ops.Dot] | None:
    """The products whose sum it is."""
    op = value.producer
    if isinstance(op, ops.Dot):
        return None if (rest := products_of(op.acc)) is None else [*rest, op]
    return [] if constant_of(value) == 0 else None


class OwnedSums:
    """With several owners, each has one contribution, and those are solved alike. Raises `Unmovable`."""

    def __init__(self, cx: Context, nest: Nest, cuts: Cuts, owners: Sequence[Owner], schedule: Schedule) -> None:
        self._cx, self._nest, self._cuts, self._owners, self._schedule = cx, nest, cuts, owners, schedule
        self._b, self._part, self._ops = cx.builder(), Value(Tile(I64), "part"), nest.ops
        inside = [end - 1 - at for x in owners for at, end in zip(x.origins, cx.extents[x.gradient])]
        self._bounds = cx.bounds(nest.counts | owners[0].axes, inside)
        values = [value_of(x.write) for x in owners[0].contributions]
        self._uses = Counter(x for value in values for x in slice_within(self._ops, [value]))
        self._shifted = {y.variable for x in owners[0].contributions for y in x.windows if y.period}
        self._work = cache(self._count_work)
        self._totals = [self._b.constant(0, value_of(x.contributions[0].write).dtype, x.shape) for x in owners]
        for together in zip(*(x.contributions for x in owners)):
            self._add(together)

    def stage(self, targets: Sequence[Value], name: str, doc: str) -> Stage:
        """The targets are the gradients, or tensors for their parts."""
        b, parts = self._b, self._schedule.parts
        for owner, target, total in zip(self._owners, targets, self._totals):
            write = owner.contributions[0].write
            indices = [Index(at.written(b), axis) for at, axis in zip(owner.origins, write.view.axes)]
            view = self._cx.view(b, target, [Index(self._part)] * (parts > 1) + indices, owner.shape)
            b.emit(ops.Store(view, b.cast(total, target.dtype), span=write.span))
        axes = self._owners[0].axes | ({self._part: Poly.of(parts)} if parts > 1 else {})
        stage = Stage(name, doc, axes, b.body, self._nest.stage.warps)
        stage.drop(lambda write: False)
        return stage

    def _count_work(self, value: Value) -> int:
        made = {x.producer for x in slice_within(self._ops, [value]) if x.is_tile and x.dtype.is_float}
        return sum(not _is_free(op) for op in made)

    def _is_cut(self, value: Value) -> bool:
        """Whether many owners would compute it in their loops, or one owner would for several windows."""
        op, depends = value.producer, self._nest.depends(value)
        is_repeated = any(x not in depends and self._nest.counts[x] != 1 for x in self._solved)
        if isinstance(op, ops.Reduce) and one_formula(op.combiner) is Formula.ADD and is_repeated:
            return True
        if not (value.is_tile and value.dtype.is_float) or _is_free(op) or value in self._nest.adopted:
            return False
        if value in self._cuts.stored:
            return True
        if (
            op
            and formula_of(op) is Formula.CAST
            and not ((source := op.operands[0].producer) and is_repeatable(source))
        ):
            return True
        if self._uses[value] > 1 and not depends.isdisjoint(self._shifted) and self._work(value) > _CHEAP_OPS:
            return True
        return is_repeated and not depends.isdisjoint(self._free) and self._is_from_as_much(value)

    def _is_from_as_much(self, value: Value) -> bool:
        """Unlike a bias made of a row and a column, which is cheaper to compute than to read."""
        sources = (x for x in slice_within(self._ops, [value]) if x.is_tile)
        is_read = (x for x in sources if not (x.producer and x.producer.pure) or isinstance(x.producer, ops.Dot))
        return any(prod(x.shape) >= prod(value.shape) for x in is_read)

    def _level(self, x: Poly | Value) -> int:
        """How many of the free variables' loops must have begun before it is known."""
        levels = (
            self._level(self._solved[y]) if y in self._solved else self._free.index(y) + 1
            for y in self._nest.depends(x)
        )
        return max(levels, default=0)

    def _add(self, together: Sequence[Contribution]) -> None:
        nest, b, first = self._nest, self._b, together[0]
        path, self._together, self._solved = nest.paths[first.write], together, first.solved
        self._free = [x for x in nest.variables(path) if x not in first.solved]
        self._moved = {x.variable: x.period for x in first.windows if x.variable and x.period}
        self._mover = Mover(nest, b, self._cuts, first.solved, self._moved, self._is_cut, self._schedule.transposes)
        facts = [*first.zeros, *(x * -1 for x in first.zeros)]
        for variable in (x for x in first.solved if x not in self._moved):
            facts += [Poly.of(variable), nest.counts[variable] - 1 - Poly.of(variable)]
        if any(self._moved.keys() & nest.depends(nest.counts[x]) for x in nest.variables(path)):
            raise Unmovable("a loop's length differs from block to block")
        facts = [part for x in facts for part in conjuncts(x.substitute(first.solved))]
        self._facts = [x for x in dict.fromkeys(facts) if not self._bounds.at_least(x, 0)]
        """None of them is negative where the write runs."""
        self._branches = [(x[0].condition, x[1]) for x in path if isinstance(x, tuple)]
        self._edges = [self._edges_of(owner, each) for owner, each in zip(self._owners, together)]
        self._inner: Window | None = None
        masks = [
            self._mask(owner, [x for x in edges if not self._level(x)])
            for owner, edges in zip(self._owners, self._edges)
        ]
        if any(masks):
            zeros = [b.constant(0, x.dtype, x.shape) for x in self._totals]
            sums = (
                b.broadcast(b.where(mask, x, 0), x.shape) if mask else x
                for mask, x in zip(masks, self._guarded(0, zeros))
            )
            self._totals = [b.add(total, x) for total, x in zip(self._totals, sums)]
        else:
            self._totals = self._guarded(0, self._totals)

    def _edges_of(self, owner: Owner, each: Contribution) -> list[Poly]:
        """None of them is negative at an element that the write reaches."""
        edges, view = list[Poly](), each.write.view
        for index, origin, extent in zip(view.indices, owner.origins, self._cx.extents[owner.gradient]):
            window = Window(1) if index.axis is None else each.windows[index.axis]
            at = origin + Poly.of(Axis(index.axis, window.size) if index.axis is not None and window.size > 1 else 0)
            limits = [(index.low and polynomial(index.low), index.high and polynomial(index.high))]
            if any(self._moved.keys() & self._nest.depends(x) for x in limits[0] if x):
                raise Unmovable("its bounds differ from block to block")
            if window.variable and window.period:
                first = origin - window.start
                limits.append((first, first + self._nest.counts[window.variable] * window.period))
            for low, high in limits:
                edges += [at - low] if low and not self._bounds.at_least(Poly(), low) else []
                edges += [high - 1 - at] if high and not self._bounds.at_least(high, extent) else []
        return edges

    def _mask(self, owner: Owner, edges: Sequence[Poly]) -> Value | None:
        b, write = self._b, partial(self._mover.written, shape=owner.shape)
        parts = ((Poly(x for x in edge.terms.items() if x[1] > 0), edge) for edge in edges)
        tests = [b.apply(Formula.GE, write(plus), write(plus - edge)) for plus, edge in parts]
        return reduce(partial(b.apply, Formula.AND), tests) if tests else None

    def _limit(self, fact: Poly) -> tuple[bool, Poly] | None:
        """If the fact bounds the innermost variable that it has: whether from below, and the start or the stop."""
        if not (level := self._level(fact)):
            return None
        times, rest = fact.split(self._free[level - 1])
        if not times.constant or self._level(rest) == level:
            return None
        if times.constant > 0:
            return True, call(Formula.CEIL_DIV, rest * -1, times)
        return False, call(Formula.FLOOR_DIV, rest, times * -1) + 1

    def _guarded(self, level: int, totals: Sequence[Value]) -> list[Value]:
        b, mover = self._b, self._mover
        facts = [x for x in self._facts if self._level(x) == level and not self._limit(x)]
        tests = [self._mask(self._owners[0], facts)] if facts else []
        for condition, is_taken in (x for x in self._branches if self._level(x[0]) == level):
            tests.append(mover.value(condition) if is_taken else b.apply(Formula.INVERT, mover.value(condition)))
        if level == 0 and self._schedule.parts > 1 and not self._free:
            tests.append(b.apply(Formula.EQ, self._part, 0))
        inside = partial(self._loop, level, totals) if self._free[level:] else partial(self._terms, totals)
        if not tests:
            return inside()
        return b.branch(reduce(partial(b.apply, Formula.AND), filter(None, tests)), inside, lambda: totals)

    def _loop(self, level: int, totals: Sequence[Value]) -> list[Value]:
        variable, mover = self._free[level], self._mover
        start, stop = Poly(), self._nest.counts[variable].substitute(self._solved)
        for is_below, limit in filter(None, (self._limit(x) for x in self._facts if self._level(x) == level + 1)):
            if is_below and not self._bounds.at_least(start, limit):
                start = limit if self._bounds.at_least(limit, start) else call(Formula.MAXIMUM, start, limit)
            elif not is_below and not self._bounds.at_least(limit, stop):
                stop = call(Formula.MINIMUM, stop, limit)
        full = self._contraction() if variable is self._free[-1] else None
        pieces = full // depth if full and (depth := self._schedule.depth) and full % depth == 0 else 1
        start, stop = start * pieces, stop * pieces
        if level == 0 and (parts := self._schedule.parts) > 1:
            share = call(Formula.CEIL_DIV, call(Formula.MAXIMUM, stop - start, 0), parts)
            start += Poly.of(self._part) * share
            stop = call(Formula.MINIMUM, stop, start + share)

        def body(step: Value, *carried: Value) -> list[Value]:
            at = start.substitute(mover.running) + Poly.of(step)
            mover.running[variable] = call(Formula.FLOOR_DIV, at, pieces)
            if full:
                self._inner = Window(
                    full // pieces, (at - mover.running[variable] * pieces) * (full // pieces), variable
                )
            return self._guarded(level + 1, carried)

        names = [variable.name or "step", *(f"{x.gradient.name}_acc" for x in self._owners)]
        return self._b.repeat(mover.written(stop - start), totals, body, names)

    def _contraction(self) -> int | None:
        """Its extent, if every term is a product, and they all have the same."""
        found = [products_of(value_of(x.write)) for x in self._together]
        extents = {op.a.shape[-1] for products in found for op in products or ()}
        is_plain = not any(x.write.mask for x in self._together) and not any(
            self._level(x) for y in self._edges for x in y
        )
        return extents.pop() if all(found) and is_plain and len(extents) == 1 else None

    def _terms(self, totals: Sequence[Value]) -> list[Value]:
        b, mover, found = self._b, self._mover, []
        for owner, each, edges, total in zip(self._owners, self._together, self._edges, totals):
            value, b.span = value_of(each.write), each.write.span
            own = each.write.mask and mover.value(each.write.mask, each.windows)
            masks = [x for x in (own, self._mask(owner, [x for x in edges if self._level(x)])) if x]
            if not masks and (products := products_of(value)):
                for op in products:
                    left, right = mover.factors(op, each.windows, self._inner or Window(op.a.shape[-1]))
                    (total,) = b.emit(ops.Dot(left, right, total, op.tf32, span=op.span))
            else:
                total = b.add(
                    total, reduce(lambda x, mask: b.where(mask, x, 0), masks, mover.value(value, each.windows))
                )
            found.append(total)
        return found


def _is_free(op: object) -> bool:
    if isinstance(op, ops.Elementwise):
        return op.formula is Formula.CAST and op.dtype.bits >= op.inputs[0].dtype.bits
    return isinstance(op, ops.Load | ops.Constant | traits.Rearranges)
