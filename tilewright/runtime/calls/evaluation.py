"""Works out the launcher's expressions (extents, the grid, requirements) by the language's own rules for numbers."""

from __future__ import annotations

from collections.abc import Mapping

from tilewright.semantic.ir import numerics
from tilewright.semantic.ir.dtypes import BOOL, DTYPES, F64, I64, U64, DType
from tilewright.semantic.ir.formulas import COMPARISONS, CONVERSIONS, Formula
from tilewright.semantic.ir.numerics import Number
from tilewright.semantic.ir.size_expressions import Expression

Typed = tuple[Number, DType | None]
"""A literal has no dtype of its own, and takes that of the operand beside it."""


def evaluate(expression: Expression, names: Mapping[str, Typed]) -> Number:
    return _typed(expression, names)[0]


def names_in(expression: Expression) -> list[str]:
    """In order of first use."""
    if isinstance(expression, tuple):
        return list(dict.fromkeys(name for operand in expression[2:] for name in names_in(operand)))
    return [expression] if isinstance(expression, str) else []


def _typed(expression: Expression, names: Mapping[str, Typed]) -> Typed:
    if isinstance(expression, str):
        return names[expression]
    if not isinstance(expression, tuple):
        return expression, None
    formula, dtype = Formula[expression[0]], DTYPES[expression[1]]
    operands = [_typed(operand, names) for operand in expression[2:]]
    numbers = [number for number, _ in operands]
    if (
        formula in numerics.ON_UNBOUNDED_INTEGERS
        and not dtype.is_float
        and not any(isinstance(x, float) for x in numbers)
    ):
        exact, (low, high) = numerics.ON_UNBOUNDED_INTEGERS[formula](*numbers), dtype.limits
        if low <= exact <= high:
            return exact, dtype
    if formula is Formula.WHERE:
        return numbers[1] if numbers[0] else numbers[2], dtype
    common = dtype
    if formula in COMPARISONS | CONVERSIONS:
        common = next((known for _, known in operands if known), _widest(numbers[0]))
    arrays = [numerics.from_number(number, common) for number in numbers]
    return numerics.to_number(numerics.evaluate(formula, arrays, dtype)), dtype


def _widest(number: Number) -> DType:
    if isinstance(number, bool | float):
        return BOOL if isinstance(number, bool) else F64
    return U64 if number > I64.limits[1] else I64
