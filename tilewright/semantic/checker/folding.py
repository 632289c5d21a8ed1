"""Arithmetic on untyped numbers. Ints never overflow, floats are doubles, and the corner cases are the device's."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

from tilewright.lang import limits
from tilewright.lang.codes import Code
from tilewright.lang.errors import CompileError
from tilewright.layouts.shapes import next_power_of_two
from tilewright.semantic.checker.context import Context
from tilewright.semantic.ir import numerics
from tilewright.semantic.ir.dtypes import F64
from tilewright.semantic.ir.formulas import COMPARISONS, Formula
from tilewright.semantic.ir.numerics import ON_UNBOUNDED_INTEGERS, Number

_ON_INTS: dict[Formula, Callable[..., Number]] = {
    **ON_UNBOUNDED_INTEGERS,
    Formula.NEG: operator.neg,
    Formula.ABS: abs,
    Formula.INVERT: operator.invert,
    Formula.SHIFT_LEFT: lambda x, count: x << min(count, limits.CONSTANT_BITS + 1) if count >= 0 else 0,
    Formula.SHIFT_RIGHT: lambda x, count: x >> (count if 0 <= count < x.bit_length() else x.bit_length()),
    Formula.NEXT_POW2: next_power_of_two,
}
NEED_A_WIDTH = frozenset({Formula.MULHI, Formula.POPCOUNT, Formula.CLZ, Formula.CTZ})


def fold(cx: Context, formula: Formula, operands: Sequence[int | float]) -> Number:
    if formula in COMPARISONS or (formula in _ON_INTS and all(type(x) is int for x in operands)):
        result = _ON_INTS[formula](*operands)
        if isinstance(result, int) and result.bit_length() > limits.CONSTANT_BITS:
            raise _too_large(cx)
        return result
    doubles = [numerics.from_number(x, F64) for x in operands]
    return float(numerics.evaluate(formula, doubles, F64))


def integer_power(cx: Context, base: int, exponent: int) -> int:
    if abs(base) <= 1:
        return base ** min(exponent, 2 + exponent % 2)
    if (base.bit_length() - 1) * exponent > limits.CONSTANT_BITS:
        raise _too_large(cx)
    return int(fold(cx, Formula.MUL, [base**exponent, 1]))


def _too_large(cx: Context) -> CompileError:
    return cx.error(Code.LIMIT, f"this constant has more than {limits.CONSTANT_BITS:,} bits")
