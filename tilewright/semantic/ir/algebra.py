"""The arithmetic that derivatives are written in. Operands broadcast, and a Python number takes its partner's dtype."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence

from tilewright.lang.source import Span
from tilewright.layouts.shapes import Shape, is_extent, with_item, without
from tilewright.semantic.ir import ops, traits
from tilewright.semantic.ir.core import Op, Region, Value
from tilewright.semantic.ir.dtypes import BF16, BOOL, F16, F32, F64, I64, DType
from tilewright.semantic.ir.finiteness import Finiteness
from tilewright.semantic.ir.formulas import COMPARISONS, Formula
from tilewright.semantic.ir.numbering import Numbering, Renaming
from tilewright.semantic.ir.numerics import Number
from tilewright.semantic.ir.traits import Gradients
from tilewright.semantic.ir.types import Tile

Operand = Value | Number
_MOST_COMPARED = 1 << 14
"""A scatter compares every index with every position at once if they are so few, and otherwise in a loop."""


def gradient_dtype(dtype: DType) -> DType:
    return F64 if dtype is F64 else F32


class Algebra(Numbering):
    def __init__(self, span: Span, finite: Collection[Value] = (), keeps_marks: bool = False) -> None:
        """`finite` are the tensors and scalars whose values are taken to be so."""
        super().__init__(span, keeps_marks)
        self._finiteness = Finiteness(finite)
        self._products: dict[Value, bool] = {}
        """The `dot`s that give gradients, and whether one may still be replaced by another that adds to it."""
        self._sums: dict[Value, Value] = {}
        """The same for sums over broadcast axes, with what was summed."""

    def _product(self, a: Value, b: Value, acc: Value, tf32: bool) -> Value:
        (found,) = self.emit(ops.Dot(a, b, acc, tf32, span=self.span))
        self._products.setdefault(found, True)
        return found

    def settle(self, d: Value) -> None:
        """Says that a gradient is used as it is."""
        self._sums.pop(d, None)
        if d in self._products:
            self._products[d] = False

    def apply(self, formula: Formula, *operands: Operand, kind: type[ops.Elementwise] = ops.Elementwise) -> Value:
        alike = operands[formula is Formula.WHERE :]
        dtype = next(x.dtype for x in alike if isinstance(x, Value))
        values = [x if isinstance(x, Value) else self.constant(x, dtype) for x in operands]
        shape = tuple(map(max, zip(*(x.shape for x in values if x.shape))))
        inputs = tuple(self.broadcast(x, shape) if x.shape else x for x in values)
        return self.emit(kind(formula, inputs, BOOL if formula in COMPARISONS else dtype, span=self.span))[0]

    def _is(self, x: Operand, number: Number, beside: Operand) -> bool:
        """Whether `x` is that number, and gives a result no larger than what is beside it."""
        if not isinstance(beside, Value) or not isinstance(x, Value):
            return x == number
        return self.number(x) == number and x.shape in ((), beside.shape)

    def add(self, x: Value, y: Operand) -> Value:
        """A product that starts from zero takes the other term as its accumulator. Two sums become one."""
        a, b = self._sums.get(x), self._sums.get(y) if isinstance(y, Value) else None
        if a and b and a.type == b.type and isinstance(y, Value) and x.shape == y.shape and not self._products:
            return self.sum_to(self.add(a, b), x.shape)
        for one, other in ((x, y), (y, x)):
            if self._is(other, 0, one) and isinstance(one, Value):
                return one
        for one, other in ((y, x), (x, y)):
            if isinstance(one, Value) and isinstance(other, Value) and one.type == other.type and one is not other:
                dot = one.producer
                if isinstance(dot, ops.Dot) and self._products.get(one) and self.number(dot.acc) == 0:
                    return self._product(dot.a, dot.b, other, dot.tf32)
        return self.apply(Formula.ADD, x, y)

    def mul(self, x: Value, y: Operand) -> Value:
        for one, other in ((x, y), (y, x)):
            if self._is(other, 1, one) and isinstance(one, Value):
                return one
        return self.apply(Formula.MUL, x, y)

    def times(self, d: Value, slope: Value) -> Value:
        """See `ops.Chain`."""
        if self.number(d) == 0:
            return d
        if self.number(d) is not None or self._finiteness.is_finite(slope):
            return self.mul(d, slope)
        return self.apply(Formula.MUL, d, slope, kind=ops.Chain)

    def over(self, d: Value, x: Value) -> Value:
        is_safe = self.number(d) not in (0, None) or self._finiteness.is_divisor(x)
        return self.apply(Formula.DIV_BROADCAST, d, x, kind=ops.Elementwise if is_safe else ops.Chain)

    def where(self, condition: Value, x: Operand, y: Operand) -> Value:
        return self.apply(Formula.WHERE, condition, x, y)

    def cast(self, x: Value, dtype: DType) -> Value:
        return self.emit(ops.Elementwise(Formula.CAST, (x,), dtype, span=self.span))[0]

    def widened(self, x: Value) -> Value:
        return self.cast(x, gradient_dtype(x.dtype)) if x.dtype.is_float else x

    def expand(self, x: Value, axis: int) -> Value:
        """Undoes the loss of an axis. A scalar needs none."""
        return x if x.is_scalar else self.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))

    def positions(self, shape: Shape, axis: int) -> Value:
        """The `i32` position along an axis, with extent 1 along the others."""
        (counted,) = self.emit(ops.Arange(shape[axis], span=self.span))
        return self.reshape(counted, with_item((1,) * len(shape), axis, shape[axis]))

    def permute(self, x: Value, order: Sequence[int]) -> Value:
        """A product is transposed by exchanging its operands."""
        dot = x.producer
        if isinstance(dot, ops.Dot) and x in self._products and tuple(order) == _swapped(x):
            return self._product(self.transpose(dot.b), self.transpose(dot.a), self.transpose(dot.acc), dot.tf32)
        return self.emit(ops.Permute(x, tuple(order), span=self.span))[0]

    def transpose(self, x: Value) -> Value:
        return self.permute(x, _swapped(x))

    def slice(self, x: Value, axis: int, start: int, size: int) -> Value:
        starts = with_item((0,) * len(x.shape), axis, start)
        return self.emit(ops.Slice(x, starts, with_item(x.shape, axis, size), span=self.span))[0]

    def pad(self, x: Value, axis: int, start: int, extent: int) -> Value:
        """Puts zeros around the tile, so that it begins at `start` of an axis of that extent."""
        shape, size = with_item(x.shape, axis, extent), x.shape[axis]
        if size == extent:
            return x
        if size == 1:
            return self.where(self.apply(Formula.EQ, self.positions(shape, axis), start), x, 0)
        margins = start, extent - start - size
        if not all(margin == 0 or is_extent(margin) for margin in margins):
            return self.gather(x, self.broadcast(self.add(self.positions(shape, axis), -start), shape), axis)
        before, after = ([self.constant(0, x.dtype, with_item(shape, axis, n))] if n else [] for n in margins)
        return self.emit(ops.Concat((*before, x, *after), axis, span=self.span))[0]

    def shift(self, x: Value, by: int, axis: int, fill: Value) -> Value:
        return self.emit(ops.Shift(x, by, axis, fill, span=self.span))[0]

    def gather(self, x: Value, index: Value, axis: int) -> Value:
        return self.emit(ops.Gather(x, self.cast(index, I64), axis, span=self.span))[0]

    def scatter_add(self, x: Value, index: Value, axis: int, extent: int) -> Value:
        """Sums the elements at their indices along an axis of that extent, in a fixed order."""
        shape = with_item(x.shape, axis, extent)
        if math.prod(x.shape) * extent <= _MOST_COMPARED:
            places = self.cast(self.positions((*shape[:axis], 1, *shape[axis:]), axis + 1), index.dtype)
            hits = self.apply(Formula.EQ, self.expand(index, axis + 1), places)
            return self.reduce(Formula.ADD, self.where(hits, self.expand(x, axis + 1), 0), axis)

        def add_one(at: Value, total: Value) -> list[Value]:
            row, target = (self.expand(self.emit(ops.Pick(y, at, axis, span=self.span))[0], axis) for y in (x, index))
            hits = self.apply(Formula.EQ, self.cast(self.positions(shape, axis), index.dtype), target)
            return [self.add(total, self.where(hits, row, 0))]

        return self.repeat(self.constant(x.shape[axis]), [self.constant(0, x.dtype, shape)], add_one)[0]

    def repeat(
        self,
        count: Value,
        initial: Sequence[Value],
        body: Callable[..., Sequence[Value]],
        names: Sequence[str | None] = (),
        backwards: bool = False,
        like: ops.Loop | None = None,
    ) -> list[Value]:
        """A loop from 0 to `count - 1`, or back. `body` takes the counter and the carries, and gives the next."""
        start, stop, step = (self.apply(Formula.SUB, count, 1), -1, -1) if backwards else (0, count, 1)
        first, last = (x if isinstance(x, Value) else self.constant(x) for x in (start, stop))
        stays = self.constant(False, BOOL)
        return self.loop((first, last, self.constant(step)), initial, lambda *x: [stays, *body(*x)], names, like)

    def _combiner(self, inputs: Sequence[Value], combine: Callable[..., Sequence[Value]]) -> Region:
        inner = Algebra(self.span)
        inner.body.arguments = [Value(Tile(x.dtype), stem) for stem in "ab" for x in inputs]
        inner.body.results = list(combine(inner, *inner.body.arguments))
        return inner.body

    def reduce(self, formula: Formula, x: Value, axis: int) -> Value:
        if x.shape[axis] == 1:
            return self.reshape(x, without(x.shape, axis))
        combiner = self._combiner([x], lambda inner, *pair: [inner.apply(formula, *pair)])
        return self.emit(ops.Reduce((x,), axis, combiner, span=self.span))[0]

    def scan(
        self, inputs: Sequence[Value], axis: int, reverse: bool, combine: Callable[..., list[Value]]
    ) -> list[Value]:
        """`combine` takes a builder of its own, and then the scalars."""
        return self.emit(ops.Scan(tuple(inputs), axis, reverse, self._combiner(inputs, combine), span=self.span))

    def sum_to(self, x: Value, shape: Shape) -> Value:
        """Undoes a broadcast from that shape."""
        terms = x
        for axis in reversed(range(len(x.shape))):
            if not shape or shape[axis] != x.shape[axis]:
                x = self.reduce(Formula.ADD, x, axis)
                x = self.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) if shape else x
        if x is not terms:
            self._sums[x] = terms
        return x

    def product_gradients(self, d: Value, a: Value, b: Value, tf32: bool) -> tuple[Value, Value]:
        """The gradients of `a` and `b` in `a @ b`. `d`, but for a factor of its rows, is rounded to their dtype."""
        base, rows = self._row_factor(d, dtype := BF16 if a.dtype.is_fp8 else a.dtype)
        rounded = self.cast(base, dtype)

        def product(left: Value, right: Value) -> Value:
            zeros = self.constant(0, gradient_dtype(dtype), (*left.shape[:-1], right.shape[-1]))
            return self._product(left, right, zeros, tf32)

        def finite(x: Value) -> Value:
            """What is not finite spoils a whole row or column of the product, which then has no gradient."""
            if not self._finiteness.is_finite(x):
                source = _before_narrowing(x)
                x = self.where(self.apply(Formula.LT, self.apply(Formula.ABS, source), math.inf), source, 0)
            return self.cast(x, dtype)

        left, right = self.cast(a, dtype), self.cast(b, dtype)
        d_a = product(rounded, self.transpose(finite(right)))
        if rows:
            d_a, left = self.times(d_a, rows), self.mul(self.cast(_before_narrowing(left), rows.dtype), rows)
        return d_a, product(self.transpose(finite(left)), rounded)

    def factored(self, d: Value, shape: Shape, is_safe: Callable[[Formula, Value], bool]) -> tuple[Value, Value]:
        """A tile and a factor of that shape whose product is `d`. The tile then keeps its size, and often its bits."""
        match d.producer:
            case ops.Elementwise(formula=Formula.MUL | Formula.DIV_BROADCAST as formula, inputs=(base, by)):
                if base.shape == d.shape and (by := self._before_broadcast(by)).shape == shape and is_safe(formula, by):
                    return base, by if formula is Formula.MUL else self.apply(formula, 1, by)
        return d, self.constant(1, d.dtype, shape)

    def _row_factor(self, d: Value, dtype: DType) -> tuple[Value, Value | None]:
        """Splits a tile that a loop only rescales, row by row, so that its products can keep one rounded operand.

        `f16` has not the range for any factor, so it takes only a carried one: a decay, perhaps over a total.
        """
        match d.producer:
            case ops.Elementwise(formula=Formula.MUL, inputs=(base, factor)) if base.is_tile:
                rows = self._before_broadcast(factor)
                if dtype is F16 and rows.producer:
                    return d, None
                if self.is_invariant(base) and not self.is_invariant(rows) and rows.shape[-1:] in ((), (1,)):
                    return base, rows
        return d, None

    def twin(self, op: Op, renamed: Renaming) -> traits.Differentiable:
        """The op, with the values that stand for its operands and results here."""
        results = [renamed.get(x, x) for x in op.results]
        found = op.clone(renamed)
        renamed.update(zip(op.results, results))
        found.results = results
        assert isinstance(found, traits.Differentiable), op
        return found

    def pull_through(self, function: Region, operands: Sequence[Value], grads: Gradients) -> list[Value | None]:
        """Applies a function of scalars to tiles, and returns the gradients of its arguments."""
        shape, found = max(x.shape for x in operands), dict[Value, Value]()
        self.replay(function, renamed := dict(zip(function.arguments, operands)))

        def gather(values: Sequence[Value], given: Gradients) -> None:
            for value, d in zip(values, given):
                if d and value.dtype.is_float:
                    d = self.broadcast(self.cast(d, gradient_dtype(value.dtype)), shape)
                    found[value] = self.add(found[value], d) if value in found else d

        gather(function.results, grads)
        for op in reversed(function.ops):
            if op.operands and any(x in found for x in op.results):
                gather(op.operands, self.twin(op, renamed).pull_back([found.get(x) for x in op.results], self))
        return [found.get(x) for x in function.arguments]


def _swapped(x: Value) -> tuple[int, ...]:
    rank = len(x.shape)
    return *range(rank - 2), rank - 1, rank - 2


def _before_narrowing(x: Value) -> Value:
    match x.producer:
        case ops.Elementwise(formula=Formula.CAST, inputs=(source,)) if source.dtype is F32:
            return source
    return x
