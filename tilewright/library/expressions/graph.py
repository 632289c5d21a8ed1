"""Turns checked values into terms. Broadcasts, transposes and slices vanish: they only change where loads read.

In `x - max(x, axis=1)[:, None]` the result has the axes 0 and 1. The maximum depends on axis 0 alone, so it is free to
run along axis 1 again. Then both mentions of `x` are the one term `x[0, 1]`, which is loaded once.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeVar, cast

from tilewright.lang.codes import Code
from tilewright.lang.errors import CompileError, error
from tilewright.layouts.shapes import Shape, inverse_order
from tilewright.library.expressions.extents import real
from tilewright.library.expressions.slicing import Take
from tilewright.library.expressions.terms import (
    Axes,
    Counter,
    Extract,
    Input,
    Mapped,
    Place,
    Places,
    Product,
    Reduced,
    Splat,
    Stopped,
    Term,
)
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Op, Region, Value
from tilewright.semantic.ir.dtypes import BOOL, F32, I32, DType
from tilewright.semantic.ir.formulas import Formula
from tilewright.semantic.ir.numerics import Number
from tilewright.semantic.ir.types import Tile

_Term = TypeVar("_Term", bound=Term)
_LONG_SIDE = 128


class Result(NamedTuple):
    term: Term
    axes: Axes


class Graph:
    """The terms of some results, hash-consed so that equal terms are one object."""

    def __init__(self, results: Sequence[tuple[Value, Axes]], arguments: Sequence[Value]) -> None:
        """The first result's axes are numbered from 0, and each other result runs along some of them."""
        self._arguments = list(arguments)
        self._made: dict[object, Term] = {}
        self._seen: dict[tuple[Value, Places], Term] = {}
        self._multiplied: dict[Value, bool] = {}
        self._has_products = any(self._is_multiplied(value) for value, _ in results)
        self.extents = [real(n) for n in results[0][0].shape if n != 1]
        self._outer = self._around = list(range(len(self.extents)))
        """The results' axes, and those of the result or the product's operand that is being translated."""
        self.results = [Result(self._of(value, tuple(map(Place, axes))), axes) for value, axes in results]

    @property
    def terms(self) -> list[Term]:
        return list(self._made.values())

    @property
    def loads(self) -> list[Input]:
        return [term for term in self._made.values() if isinstance(term, Input) and term.free]

    @property
    def products(self) -> list[Product]:
        return [term for term in self._made.values() if isinstance(term, Product)]

    @property
    def reduced(self) -> set[int]:
        return {term.axis for term in self._made.values() if isinstance(term, Reduced | Product)}

    @property
    def shared(self) -> set[int]:
        """The axes that blocks share out, as nothing is summed along them."""
        return set(self._outer) - self.reduced

    @property
    def shifted_sums(self) -> dict[Term, Reduced]:
        """From each `max(t)` to the `sum(exp(t - max(t)))` along its axis, if there is one."""
        found: dict[Term, Reduced] = {}
        for term in self._made.values():
            match term:
                case Reduced(inputs=(Mapped(formula=Formula.EXP, inputs=(Mapped(formula=Formula.SUB) as shift,)),)):
                    t, part = shift.inputs
                    top = part.inputs[0] if isinstance(part, Extract) else None
                    wanted = (t,), term.axis, (-math.inf,), (0,)
                    if isinstance(top, Reduced) and (top.inputs, top.axis, top.neutral, term.neutral) == wanted:
                        found[top] = term
        return found

    def volume(self, axes: Iterable[int | None]) -> int:
        return math.prod(self.extents[axis] for axis in axes if axis is not None)

    def _is_multiplied(self, value: Value) -> bool:
        """Whether it is computed from a product of matrices."""
        if value not in self._multiplied:
            op = value.producer
            is_product = isinstance(op, ops.Dot) and all(_own_dimensions(op))
            self._multiplied[value] = is_product or any(map(self._is_multiplied, op.operands if op else ()))
        return self._multiplied[value]

    def _axis(self, extent: int, places: Places, is_apart: bool) -> int | None:
        """An axis to sum along. One that `is_apart` is none of the results', along which products are shared out."""
        if extent == 1:
            return None
        taken = {place.axis for place in places}.union(self._outer if is_apart else ())
        preferred = reversed(self._around if self._has_products else ())
        for axis in (*preferred, *reversed(range(len(self.extents)))):
            if self.extents[axis] == extent and axis not in taken:
                return axis
        self.extents.append(extent)
        return len(self.extents) - 1

    def _one(self, term: _Term, *details: object) -> _Term:
        return cast(_Term, self._made.setdefault((type(term), term.dtype, term.free, term.inputs, *details), term))

    def _splat(self, value: Number, dtype: DType) -> Term:
        return self._one(Splat(dtype, frozenset(), (), value), repr(value))

    def _mapped(self, formula: Formula, dtype: DType, *inputs: Term) -> Term:
        return self._one(Mapped(dtype, _free_in(inputs), inputs, formula), formula)

    def _cast(self, term: Term, dtype: DType) -> Term:
        return term if term.dtype is dtype else self._mapped(Formula.CAST, dtype, term)

    def _of(self, value: Value, places: Places) -> Term:
        key = value, (places := places if value.shape else ())
        if key not in self._seen:
            self._seen[key] = self._translate(value, places)
        return self._seen[key]

    def _translate(self, value: Value, places: Places) -> Term:
        match op := value.producer:
            case None:
                own, number = frozenset(_axes_of(places)), self._arguments.index(value)
                return self._one(Input(value.dtype, own, (), number, places), number, places)
            case ops.Constant():
                return self._splat(op.value, value.dtype)
            case ops.Arange():
                return self._counter(op, *places)
            case ops.Elementwise():
                return self._mapped(op.formula, value.dtype, *(self._of(x, places) for x in op.inputs))
            case ops.StopGradient():
                inputs = tuple(self._of(x, places) for x in op.operands)
                return self._one(Stopped(value.dtype, _free_in(inputs), inputs, Formula.CAST))
            case ops.Broadcast():
                return self._of(op.x, tuple(Place(None) if n == 1 else at for at, n in zip(places, op.x.shape)))
            case ops.Permute():
                return self._of(op.x, tuple(places[i] for i in inverse_order(op.order)))
            case ops.Reshape() if op.moves_only_unit_axes:
                long = (place for place, n in zip(places, op.shape) if n > 1)
                return self._of(op.x, tuple(Place(None) if n == 1 else next(long) for n in op.x.shape))
            case Take():
                return self._of(op.x, tuple(map(Place.within, places, op.starts, op.steps)))
            case ops.Slice():
                return self._of(op.x, tuple(place.within(start, 1) for place, start in zip(places, op.starts)))
            case ops.Flip():
                flipped = places[op.axis].within(real(value.shape[op.axis]) - 1, -1)
                return self._of(op.x, (*places[: op.axis], flipped, *places[op.axis + 1 :]))
            case ops.Reduce():
                return self._reduction(op, op.results.index(value), places)
            case ops.Dot():
                return self._dot(op, places)
        assert op is not None
        raise _refusal(op, f"`{op.name}` cannot stand in an expression", Code.MISPLACED)

    def _counter(self, op: ops.Arange, place: Place) -> Term:
        if op.extent > I32.limits[1] + 1:
            raise _refusal(op, f"a position along an axis of {op.extent:,} does not fit `i32`", Code.LIMIT)
        if place.axis is None:
            return self._splat(place.start, I32)
        term: Term = self._one(Counter(I32, frozenset([place.axis]), ()))
        if place.step != 1:
            term = self._mapped(Formula.MUL, I32, term, self._splat(place.step, I32))
        return self._mapped(Formula.ADD, I32, term, self._splat(place.start, I32)) if place.start else term

    def _reduction(self, op: ops.Reduce, number: int, places: Places) -> Term:
        extent, (neutral, needs_elements) = real(op.inputs[0].shape[op.axis]), _neutral(op)
        if extent == 0 and needs_elements:
            raise error(Code.SHAPE, "an empty axis has no greatest or least", op.span.in_user_code())
        axis = self._axis(extent, places, self._has_products and not self._is_multiplied(op.results[0]))
        inputs = tuple(self._of(x, (*places[: op.axis], Place(axis), *places[op.axis :])) for x in op.inputs)
        if number and self.volume(inputs[number].free) > I32.limits[1] + 1:
            raise _refusal(op, "a position among so many elements does not fit `i32`", Code.LIMIT)
        return self._reduced(inputs, axis, op.combiner, neutral, number)

    def _reduced(
        self, inputs: tuple[Term, ...], axis: int | None, combiner: Region, neutral: tuple[Number, ...], number: int = 0
    ) -> Term:
        if axis is None:
            return inputs[number]
        free, formulas = _free_in(inputs) - {axis}, tuple(getattr(x, "formula", None) for x in combiner.ops)
        whole = self._one(Reduced(inputs[0].dtype, free, inputs, axis, combiner, neutral), axis, formulas)
        return self._one(Extract(inputs[number].dtype, free, (whole,), number), number)

    def _dot(self, op: ops.Dot, places: Places) -> Term:
        """A product with a vector is a plain sum: each element of the matrix is used once, so memory sets its pace."""
        depth, dtype = real(op.a.shape[-1]), op.acc.dtype
        rows, columns = (_axes_of(places[i] for i in own) for own in _own_dimensions(op))
        is_of_matrices = bool(rows and columns) and depth != 1
        axis = self._axis(depth, places, is_of_matrices or (self._has_products and not self._is_multiplied(op.result)))
        left, right = (*places[:-1], Place(axis)), (*places[:-2], Place(axis), places[-1])
        if axis is not None and is_of_matrices:
            inputs = self._operand(op.a, left), self._operand(op.b, right)
            m, n = (max(reversed(own), key=lambda i: min(self.extents[i], _LONG_SIDE)) for own in (rows, columns))
            free, precision = (_free_in(inputs) | {m, n}) - {axis}, "fast" if op.tf32 or op.fast else None
            total: Term = self._one(Product(dtype, free, inputs, axis, m, n, precision), axis, m, n, precision)
        else:
            wide = F32 if dtype.is_float and dtype.bits < 32 else dtype
            factors = self._cast(self._of(op.a, left), wide), self._cast(self._of(op.b, right), wide)
            products = (self._mapped(Formula.MUL, wide, *factors),)
            total = self._cast(self._reduced(products, axis, _adder(op, wide), (0,)), dtype)
        if isinstance(start := op.acc.producer, ops.Constant) and start.value == 0:
            return total
        return self._mapped(Formula.ADD, dtype, self._of(op.acc, places), total)

    def _operand(self, value: Value, places: Places) -> Term:
        outer, self._around = self._around, _axes_of(places)
        term = self._of(value, places)
        self._around = outer
        return term


def _free_in(terms: Sequence[Term]) -> frozenset[int]:
    return frozenset(axis for term in terms for axis in term.free)


def _axes_of(places: Iterable[Place]) -> list[int]:
    return [place.axis for place in places if place.axis is not None]


def _own_dimensions(op: ops.Dot) -> tuple[list[int], list[int]]:
    """The dimensions of the result along which only the left operand varies, and only the right one."""

    def before_broadcast(x: Value) -> Shape:
        source = x.producer.x if isinstance(x.producer, ops.Broadcast) else x
        return source.shape[:-2] if source.shape else (1,) * (len(x.shape) - 2)

    pairs = list(zip((*before_broadcast(op.a), op.a.shape[-2], 1), (*before_broadcast(op.b), 1, op.b.shape[-1])))
    return [i for i, (a, b) in enumerate(pairs) if a > b == 1], [i for i, (a, b) in enumerate(pairs) if b > a == 1]


def _adder(op: Op, dtype: DType) -> Region:
    pair = Value(Tile(dtype)), Value(Tile(dtype))
    add = ops.Elementwise(Formula.ADD, pair, dtype, span=op.span)
    return Region(list(pair), [add], [add.result])


def _neutral(op: ops.Reduce) -> tuple[tuple[Number, ...], bool]:
    """The identity values to pad with, and whether the reduction is undefined for no elements."""
    dtype = op.inputs[0].dtype
    least, greatest = (-math.inf, math.inf) if dtype.is_float else (False, True) if dtype is BOOL else dtype.limits
    match [getattr(inner, "formula", None) for inner in op.combiner.ops], len(op.inputs):
        case [Formula.ADD | Formula.OR], 1:
            return (0,), False
        case [Formula.MUL | Formula.AND], 1:
            return (1,), False
        case [Formula.MAXIMUM | Formula.MINIMUM as formula], 1:
            return (least if formula is Formula.MAXIMUM else greatest,), True
        case [Formula.GT | Formula.LT as formula, *_], 2:  # `argmax` and `argmin`, where the earlier wins a tie
            return (least if formula is Formula.GT else greatest, I32.limits[1]), True
    raise _refusal(op, "this reduction has no known neutral value to pad with", Code.MISPLACED)


def _refusal(op: Op, message: str, code: Code) -> CompileError:
    help = "do that before the call, or write a kernel"
    return error(code, message, op.span.in_user_code(), help=help if code is Code.MISPLACED else None)
