"""Expressions that the launcher evaluates: extents, the grid, requirements. They are plain data, fit for JSON.

An expression is a number, the name of a dimension or a scalar argument, `NUM_SMS`, or a tuple of a `Formula`'s name,
the result's dtype and the operands: `("CEIL_DIV", "i64", "M", 128)`.
"""

from __future__ import annotations

from tilewright.semantic.ir.core import Value
from tilewright.semantic.ir.numerics import Number
from tilewright.semantic.ir.ops import Constant, Elementwise, Position, Quantity

Expression = Number | str | tuple
NUM_SMS = "num_sms()"
_MOST_TERMS = 4096


def expression_of(value: Value, names: dict[Value, str]) -> Expression | None:
    """None if the scalar depends on anything but constants, the named values and `num_sms()`, or is very long."""
    terms = 0

    def visit(value: Value) -> Expression | None:
        nonlocal terms
        if (terms := terms + 1) > _MOST_TERMS or not value.is_scalar:
            return None
        if value in names:
            return names[value]
        match value.producer:
            case Constant(value=number):
                return number
            case Position(quantity=Quantity.NUM_SMS):
                return NUM_SMS
            case Elementwise(formula=formula, inputs=inputs, dtype=dtype):
                operands = [visit(operand) for operand in inputs]
                return None if any(x is None for x in operands) else (formula.name, dtype.name, *operands)
        return None

    return visit(value)
