"""An expression as terms over numbered axes, with no shapes left: broadcasts and transposes only rename axes.

In `x - max(x, axis=1)[:, None]` the result has the axes 0 and 1. The maximum depends on axis 0 alone, so it is free to
run along axis 1 again. Then both mentions of `x` are the one term `x[0, 1]`, which is loaded once.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.lang.codes import Code
from tilewright.lang.errors import CompileError, error
from tilewright.layouts.shapes import inverse_order
from tilewright.library.expressions.checking import real
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Op, Value
from tilewright.semantic.ir.dtypes import BOOL, I32, DType
from tilewright.semantic.ir.formulas import Formula
from tilewright.semantic.ir.numerics import Number

Axes = tuple[int | None, ...]
"""The axis that each dimension of a value runs along, or None where its extent is 1."""


@dataclass(frozen=True, eq=False)
class Term:
    dtype: DType
    free: frozenset[int]
    """The axes along which it varies."""
    inputs: tuple[Term, ...]


@dataclass(frozen=True, eq=False)
class Input(Term):
    number: int
    axes: Axes


@dataclass(frozen=True, eq=False)
class Splat(Term):
    value: Number


@dataclass(frozen=True, eq=False)
class Counter(Term):
    """The position along its one axis."""


@dataclass(frozen=True, eq=False)
class Mapped(Term):
    formula: Formula


@dataclass(frozen=True, eq=False)
class Reduced(Term):
    """All the results of a reduction. Only `Extract` takes it as an input."""

    axis: int
    op: ops.Reduce
    neutral: tuple[Number, ...]


@dataclass(frozen=True, eq=False)
class Extract(Term):
    number: int


class Terms:
    """The terms of an expression, hash-consed so that equal terms are one object."""

    def __init__(self, result: Value, arguments: Sequence[Value]) -> None:
        self._arguments = list(arguments)
        self._made: dict[object, Term] = {}
        self._seen: dict[tuple[Value, Axes], Term] = {}
        self.extents: list[int] = []
        self.axes: Axes = tuple(None if n == 1 else self._axis(real(n), range(len(self.extents))) for n in result.shape)
        self.result = self._of(result, self.axes)

    @property
    def loads(self) -> list[Input]:
        return [term for term in self._made.values() if isinstance(term, Input) and term.free]

    @property
    def reduced(self) -> set[int]:
        return {term.axis for term in self._made.values() if isinstance(term, Reduced)}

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

    def _axis(self, extent: int, taken: Sequence[int | None]) -> int:
        for axis in reversed(range(len(self.extents))):
            if self.extents[axis] == extent and axis not in taken:
                return axis
        self.extents.append(extent)
        return len(self.extents) - 1

    def _one(self, term: Term, *details: object) -> Term:
        return self._made.setdefault((type(term), term.dtype, term.free, term.inputs, *details), term)

    def _of(self, value: Value, axes: Axes) -> Term:
        key = value, (axes := axes if value.shape else ())
        if key not in self._seen:
            self._seen[key] = self._translate(value, axes)
        return self._seen[key]

    def _translate(self, value: Value, axes: Axes) -> Term:
        dtype, own = value.dtype, frozenset(axis for axis in axes if axis is not None)
        match op := value.producer:
            case None:
                return self._one(Input(dtype, own, (), number := self._arguments.index(value), axes), number, axes)
            case ops.Constant():
                return self._one(Splat(dtype, frozenset(), (), op.value), repr(op.value))
            case ops.Arange():
                if op.extent > I32.limits[1] + 1:
                    raise _refusal(op, f"a position along an axis of {op.extent:,} does not fit `i32`", Code.LIMIT)
                return self._one(Counter(dtype, own, ()) if own else Splat(dtype, own, (), 0), "0")
            case ops.Elementwise():
                inputs = tuple(self._of(x, axes) for x in op.inputs)
                return self._one(Mapped(dtype, _free_in(inputs), inputs, op.formula), op.formula)
            case ops.Broadcast():
                return self._of(op.x, tuple(None if n == 1 else axis for axis, n in zip(axes, op.x.shape)))
            case ops.Permute():
                return self._of(op.x, tuple(axes[i] for i in inverse_order(op.order)))
            case ops.Reshape() if [n for n in op.shape if n > 1] == [n for n in op.x.shape if n > 1]:
                long = (axis for axis in axes if axis is not None)
                return self._of(op.x, tuple(None if n == 1 else next(long) for n in op.x.shape))
            case ops.Reduce():
                return self._reduction(op, op.results.index(value), axes)
        assert op is not None
        raise _refusal(op, f"`{op.name}` cannot stand in an expression", Code.MISPLACED)

    def _reduction(self, op: ops.Reduce, number: int, axes: Axes) -> Term:
        extent, (neutral, needs_elements) = real(op.inputs[0].shape[op.axis]), _neutral(op)
        if extent == 0 and needs_elements:
            raise error(Code.SHAPE, "an empty axis has no greatest or least", op.span.in_user_code())
        axis = None if extent == 1 else self._axis(extent, axes)
        inputs = tuple(self._of(x, (*axes[: op.axis], axis, *axes[op.axis :])) for x in op.inputs)
        if number and math.prod(self.extents[each] for each in inputs[number].free) > I32.limits[1] + 1:
            raise _refusal(op, "a position among so many elements does not fit `i32`", Code.LIMIT)
        if axis is None:
            return inputs[number]
        free, formulas = _free_in(inputs) - {axis}, tuple(getattr(x, "formula", None) for x in op.combiner.ops)
        whole = self._one(Reduced(inputs[0].dtype, free, inputs, axis, op, neutral), axis, formulas)
        return self._one(Extract(inputs[number].dtype, free, (whole,), number), number)


def _free_in(terms: Sequence[Term]) -> frozenset[int]:
    return frozenset(axis for term in terms for axis in term.free)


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
    help = "it takes elementwise ops, casts, broadcasts, transposes and reductions; slice or reshape before the call"
    return error(code, message, op.span.in_user_code(), help=help if code is Code.MISPLACED else None)
