"""Size expressions: the extents, grid, fills and requirements that the launcher evaluates before a kernel starts.

`cdiv(M, 128)` is `Apply(Formula.CEIL_DIV, I64, ("M", 128))`. A leaf is a literal, the name of a dimension or of a
scalar argument, or `NUM_SMS`. A literal has no dtype of its own: see `operand_dtype`. `fold` is the one traversal.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain, repeat
from typing import Generic, TypeAlias, TypeVar, cast

from tilewright.lang import syntax
from tilewright.lang.records import record
from tilewright.semantic.ir import numerics
from tilewright.semantic.ir.core import Value
from tilewright.semantic.ir.dtypes import BOOL, F64, I64, U64, DType
from tilewright.semantic.ir.formulas import COMPARISONS, CONVERSIONS, Formula
from tilewright.semantic.ir.numerics import Number
from tilewright.semantic.ir.ops import Constant, Elementwise, Mark, Position, Quantity

NUM_SMS = "num_sms()"
_MAX_TERMS = 4096
Atom: TypeAlias = Number | str
Leaf = TypeVar("Leaf", bound=Atom | syntax.Expr)
Result = TypeVar("Result")


@record
class Apply(Generic[Leaf]):
    """A formula applied to operands, with the dtype of its result.

    The leaves are `Atom`s, except in a tree that `dimensions.from_source` makes of a signature, where they are syntax.
    """

    formula: Formula
    dtype: DType
    operands: tuple[Apply[Leaf] | Leaf, ...]


Expression: TypeAlias = Apply[Atom] | Atom
TypedNumber: TypeAlias = tuple[Number, DType | None]


def fold(
    expression: Apply[Leaf] | Atom | syntax.Expr,
    leaf: Callable[[Leaf], Result],
    apply: Callable[[Apply[Leaf], Iterator[Result]], Result],
) -> Result:
    """Reduces the tree from its leaves up. An operand is folded only when `apply` takes it from the iterator."""
    if isinstance(expression, Apply):
        return apply(expression, map(fold, expression.operands, repeat(leaf), repeat(apply)))
    return leaf(cast(Leaf, expression))


def expression_of(value: Value, names: dict[Value, str], most_terms: int = _MAX_TERMS) -> Expression | None:
    """None if the scalar depends on anything but constants, the named values and `num_sms()`, or is very long."""
    terms = 0

    def visit(value: Value) -> Expression | None:
        nonlocal terms
        if (terms := terms + 1) > most_terms or not value.is_scalar:
            return None
        if value in names:
            return names[value]
        match value.producer:
            case Constant(value=number):
                return number
            case Mark() as mark:
                return visit(mark.values[mark.results.index(value)])
            case Position(quantity=Quantity.NUM_SMS):
                return NUM_SMS
            case Elementwise(formula=formula, inputs=inputs, dtype=dtype):
                operands = tuple(x for x in map(visit, inputs) if x is not None)
                return Apply(formula, dtype, operands) if len(operands) == len(inputs) else None
        return None

    return visit(value)


def free_names(expression: Expression) -> list[str]:
    """The names that the expression uses, in order of first use."""
    names: list[str] = fold(expression, lambda x: [x] if isinstance(x, str) else [], lambda _, xs: list(chain(*xs)))
    return list(dict.fromkeys(names))


def operand_dtype(node: Apply[Atom], dtypes: Iterable[DType | None]) -> DType:
    """The dtype in which the formula is computed, which its literals take. `dtypes` has None for each literal."""
    if node.formula not in COMPARISONS | CONVERSIONS:
        return node.dtype
    if known := next(filter(None, dtypes), None):
        return known
    if isinstance(first := node.operands[0], bool | float):
        return BOOL if isinstance(first, bool) else F64
    return U64 if isinstance(first, int) and first > I64.limits[1] else I64


def evaluate(expression: Expression, names: Mapping[str, TypedNumber]) -> Number:
    """The value that a kernel would compute, with the language's wrapping and rounding."""
    return fold(expression, lambda x: names[x] if isinstance(x, str) else (x, None), _compute)[0]


def _compute(node: Apply[Atom], operands: Iterator[TypedNumber]) -> TypedNumber:
    formula, dtype, (numbers, dtypes) = node.formula, node.dtype, zip(*operands)
    is_integer = not dtype.is_float and not any(isinstance(x, float) for x in numbers)
    if is_integer and formula in numerics.ON_UNBOUNDED_INTEGERS:
        exact, (low, high) = numerics.ON_UNBOUNDED_INTEGERS[formula](*numbers), dtype.limits
        if low <= exact <= high:
            return exact, dtype
    if formula is Formula.WHERE:
        return numbers[1] if numbers[0] else numbers[2], dtype
    arrays = [numerics.from_number(number, operand_dtype(node, dtypes)) for number in numbers]
    return numerics.to_number(numerics.evaluate(formula, arrays, dtype)), dtype
