"""What the steps of one differentiation share: the kernel's sizes, its tensors, and the account of what was done."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from enum import Enum, auto
from itertools import count
from math import prod

from tilewright.lang.codes import Code
from tilewright.lang.errors import CompileError, error
from tilewright.lang.records import record
from tilewright.lang.source import Span
from tilewright.lang.tree_builder import KEYWORDS
from tilewright.layouts.shapes import Shape
from tilewright.semantic.checker.builtins import GLOBALS
from tilewright.semantic.gradients.bounds import Bounds
from tilewright.semantic.gradients.polynomials import Poly, polynomial
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.algebra import Algebra
from tilewright.semantic.ir.core import Value
from tilewright.semantic.ir.dtypes import BOOL, I64, DType
from tilewright.semantic.ir.formulas import Formula
from tilewright.semantic.ir.ops.values import constant_of
from tilewright.semantic.ir.program import Program, Requirement
from tilewright.semantic.ir.size_expressions import (
    NUM_SMS,
    Apply,
    Atom,
    Expression,
    evaluate,
    expression_of,
    operand_dtype,
)
from tilewright.semantic.ir.types import DYNAMIC, Tensor, Tile
from tilewright.semantic.ir.views import Index, View

NOMINAL_SMS = 132
_NOMINAL_SIZE = 4096
_NOMINAL_COUNT = 32
"""For a loop whose length depends on a tensor."""


class Strategy(Enum):
    """The choices that differentiation makes. A test fails while the fuzzer reaches one in none of its seeds."""

    STORE = auto()
    PARTIAL_SUMS = auto()
    COARSENING = auto()
    EXCHANGE = auto()
    SHIFTED_EXCHANGE = auto()
    SPLIT_EXCHANGE = auto()
    UNCARRIED = auto()
    RETILING = auto()
    TRANSPOSITION = auto()
    ATOMICS = auto()
    FIXED_POINT = auto()
    OWNERS = auto()
    CHECKPOINTS = auto()
    SPARSE_CHECKPOINTS = auto()
    SCALED_CARRY = auto()
    SAVED_RESULTS = auto()
    READ_BACK = auto()
    GRID_DIGITS = auto()
    CANCELLATION = auto()
    UNROLLING = auto()
    WIDENING = auto()


@record
class Note:
    span: Span
    text: str
    applied: Strategy | None = None


class Context:
    def __init__(self, program: Program, sizes: Mapping[str, int], are_limits: bool, unknown: Sequence[str]) -> None:
        """See `Request`."""
        self.program, self.notes = program, list[Note]()
        self._taken = {*KEYWORDS, *GLOBALS, *unknown, *program.dimensions, *(x.name for x in program.parameters)}
        self.num_sms = Value(Tile(I64), sms := self.fresh("sms"))
        self.host_names = {x.value: x.name for x in program.parameters if x.value.is_scalar}
        self.host_names |= {value: name for name, value in program.dimensions.items()} | {self.num_sms: sms}
        self._readable = {value: name for value, name in self.host_names.items() if name not in unknown}
        self.finite = {x.value for x in program.passed if not x.is_result}
        self._sizes = {name: (sizes.get(name, _NOMINAL_SIZE), x.dtype) for x, name in self.host_names.items()}
        self._sizes[sms] = NOMINAL_SMS, I64
        self._host = Algebra(program.span)
        self.extents = {
            x.value: tuple(map(self.poly_of, x.extents))
            for x in program.parameters
            if x.value.type != Tile(x.value.dtype)
        }
        self.zeroed: set[Value] = set()
        self.covered: set[Value] = set()
        """The tensors that must start as zeros, and those that are known to be written all over."""
        self._limits = sizes if are_limits else {}
        self.requirements = [*program.requirements, *self._covered_dimensions()]
        self._facts = [fact for x in self.requirements for fact in _facts_of(self._value_of(x.condition))]

    def _covered_dimensions(self) -> list[Requirement]:
        """That a window such as `x[0 +: BLOCK]` has all of its dimension, where the limits show it."""
        found, stated = dict[Expression, None](), {x.condition for x in self.program.requirements}
        for view in (op.view for op in self.program.body.walk() if isinstance(op, ops.Load)):
            for index, extent in zip(view.indices, view.extents):
                name = self.host_names.get(extent, "")
                if index.axis is None or constant_of(index.origin) != 0 or name not in self._limits:
                    continue
                if self._limits[name] <= (size := view.shape[index.axis]):
                    found[Apply(Formula.LE, BOOL, (name, size))] = None
        return [Requirement(x, self.program.span) for x in found if x not in stated]

    def limit_of(self, size: Poly) -> int | None:
        """If it is a dimension, what no call exceeds."""
        return next((n for name, n in self._limits.items() if self.poly_of(name) == size), None)

    def require_limit(self, size: Poly) -> None:
        if (limit := self.limit_of(size)) and not self.bounds({}).at_least(Poly.of(limit), size):
            condition = Apply(Formula.LE, BOOL, (self.expression(size), limit))
            self.requirements.append(Requirement(condition, self.program.span))
            self._facts.append(Poly.of(limit) - size)

    def builder(self, keeps_marks: bool = False) -> Algebra:
        return Algebra(self.program.span, self.finite, keeps_marks)

    def note(self, span: Span, text: str, applied: Strategy | None = None) -> None:
        self.notes.append(Note(span.in_user_code(), text, applied))

    def refusal(self, span: Span, what: str, help: str) -> CompileError:
        message = f"`{self.program.name}` cannot be differentiated: {what}"
        return error(Code.NO_GRADIENT, message, span, help=help)

    def _value_of(self, expression: Expression, dtype: DType = I64) -> Value:
        if expression == NUM_SMS:
            return self.num_sms
        if isinstance(expression, str):
            return next(value for value, name in self.host_names.items() if name == expression)
        if not isinstance(expression, Apply):
            return self._host.constant(expression, dtype)
        node: Apply[Atom] = expression
        skipped = node.formula is Formula.WHERE
        typed = [self._value_of(x).dtype if isinstance(x, str | Apply) else None for x in node.operands]
        inputs = tuple(self._value_of(x, operand_dtype(node, typed[skipped:])) for x in node.operands)
        return self._host.emit(ops.Elementwise(node.formula, inputs, node.dtype, span=self.program.span))[0]

    def poly_of(self, expression: Expression) -> Poly:
        return polynomial(self._value_of(expression))

    def expression(self, poly: Poly) -> Expression:
        found = expression_of(poly.written(self._host), self.host_names)
        assert found is not None, poly
        return found

    def is_on_host(self, value: Value) -> bool:
        return expression_of(value, self._readable) is not None

    def written(self, b: Algebra, poly: Poly) -> Value:
        """A polynomial of the launcher's values, or of values that the builder has."""

        def leaf(value: object) -> Value:
            assert isinstance(value, Value)
            op = value.producer
            if op is None or not self.is_on_host(value):
                return value
            return b.copy(op, {x: leaf(x) for x in op.operands})[0]

        return poly.written(b, leaf)

    def bounds(self, counts: Mapping[Value, Poly], facts: Sequence[Poly] = ()) -> Bounds:
        sizes = {*self.program.dimensions.values(), self.num_sms}
        return Bounds(counts, sizes, [*self._facts, *facts], self.is_on_host)

    def estimate(self, poly: Poly | None) -> int:
        """A count or an extent in a typical call, and at least 1."""
        with suppress(OverflowError):
            if poly is not None:
                return max(1, int(evaluate(self.expression(poly), self._sizes)))
        return _NOMINAL_COUNT

    def bytes_of(self, tensor: Value) -> int:
        return prod(map(self.estimate, self.extents[tensor])) * tensor.dtype.bytes

    def fresh(self, stem: str) -> str:
        name = next(x for n in count(1) if (x := stem if n == 1 else f"{stem}_{n}") not in self._taken)
        self._taken.add(name)
        return name

    def tensor(self, stem: str, dtype: DType, extents: Iterable[Poly | int], is_scratch: bool = False) -> Value:
        """Only a scratch tensor is mutable. Any other is written by one kernel, and only read by later ones."""
        polys = tuple(map(Poly.of, extents))
        shape = tuple(DYNAMIC if x.constant is None else x.constant for x in polys)
        self.extents[value := Value(Tensor(dtype, shape, is_scratch), self.fresh(stem))] = polys
        return value

    def view(self, b: Algebra, tensor: Value, indices: Sequence[Index], shape: Shape) -> View:
        return View(tensor, tuple(indices), shape, tuple(self.written(b, x) for x in self.extents[tensor]))


def _facts_of(condition: Value) -> list[Poly]:
    match op := condition.producer:
        case ops.Elementwise(formula=Formula.AND, inputs=both):
            return [fact for x in both for fact in _facts_of(x)]
        case ops.Elementwise(formula=Formula.LE | Formula.LT | Formula.GE | Formula.GT, inputs=(x, y)) if (
            x.dtype is I64
        ):
            less, more = (x, y) if op.formula in (Formula.LE, Formula.LT) else (y, x)
            return [polynomial(more) - polynomial(less) - int(op.formula in (Formula.LT, Formula.GT))]
    return []
