"""Applies a formula to numbers and tiles: promotes dtypes, broadcasts shapes, then constant-folds or emits an op."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.lang import syntax
from tilewright.lang.codes import Code
from tilewright.lang.errors import CompileError
from tilewright.semantic.checker import folding
from tilewright.semantic.checker.context import Context
from tilewright.semantic.checker.conversions import adopt, common_dtype, from_array, is_untyped, number_of, numeric
from tilewright.semantic.checker.tiles import broadcast, broadcast_shape, tile_or_scalar
from tilewright.semantic.checker.values import (
    Integer,
    Numeric,
    Typed,
    ViewRef,
    describe,
    dtype_of,
    is_int,
    is_literal,
    is_numeric,
    is_tile,
    shape_of,
)
from tilewright.semantic.ir import numerics
from tilewright.semantic.ir.core import Value
from tilewright.semantic.ir.dtypes import BOOL, F32, I64, DType
from tilewright.semantic.ir.formulas import COMPARISONS, Formula, Takes
from tilewright.semantic.ir.ops import Broadcast, Elementwise

Nodes = Sequence[syntax.Node | None]
_SHIFTS = (Formula.SHIFT_LEFT, Formula.SHIFT_RIGHT)
_LARGEST_EXPANDED_POWER = 1 << 16
_ON_FLOATS = {
    Formula.FLOOR_DIV: "for floats, write `floor(a / b)`",
    Formula.CEIL_DIV: "for floats, write `ceil(a / b)`",
    Formula.MOD: "for floats, write `fmod(a, b)`",
}


def apply(cx: Context, formula: Formula, *operands: Numeric, nodes: Nodes = ()) -> Numeric:
    dtype = common_dtype(cx, operands)
    if formula.takes is Takes.FLOAT and dtype.is_integer:
        dtype = F32
    if not formula.takes.allows(dtype):
        raise _unsupported_dtype(cx, formula, dtype)
    literals = [x for x in operands if is_literal(x)]
    if len(literals) == len(operands) and formula not in folding.NEED_A_WIDTH:
        return folding.fold(cx, formula, literals)
    if formula in _SHIFTS and is_int(count := operands[1]) and not 0 <= count <= dtype.bits:
        operands = (operands[0], dtype.bits)
    shape = broadcast_shape(cx, operands, nodes)
    inputs = [adopt(cx, x, dtype) for x in operands]
    result_dtype = BOOL if formula in COMPARISONS else dtype
    known = [number_of(x) for x in inputs if not isinstance(x, Value)]
    if len(known) == len(inputs):
        arrays = [numerics.from_number(number, dtype) for number in known]
        return from_array(numerics.evaluate(formula, arrays, result_dtype), result_dtype)
    if dtype is BOOL and not shape and (simple := _simplified(formula, inputs)) is not None:
        return simple
    values = tuple(tile_or_scalar(cx, x, shape) for x in inputs)
    result = cx.emit(Elementwise(formula, values, result_dtype, span=cx.span)).result
    if cx.carry.depth and result_dtype is not BOOL and all(is_untyped(cx, x) for x in operands):
        cx.carry.weak.add(result)
    return result


def _simplified(formula: Formula, inputs: Sequence[Numeric]) -> Numeric | None:
    """Folds `~~x`, `x & True` and the like, which the hidden flags for `break` and `return` produce in numbers."""
    if formula is Formula.INVERT and isinstance(x := inputs[0], Value):
        inner = x.producer
        return inner.inputs[0] if isinstance(inner, Elementwise) and inner.formula is formula else None
    if formula in (Formula.AND, Formula.OR):
        for known, other in (inputs, inputs[::-1]):
            if isinstance(known, bool):
                return other if known == (formula is Formula.AND) else known
    return None


def _unsupported_dtype(cx: Context, formula: Formula, dtype: DType) -> CompileError:
    if dtype is BOOL:
        help = "convert with `.to(i32)`, or use `&`, `|`, `^` and `~`"
    elif dtype.is_fp8:
        help = "fp8 is for storage and `dot`: convert with `.to(f32)` first"
    else:
        help = _ON_FLOATS.get(formula, "it takes integers: use `.to`, or `bitcast` to get at a float's bits")
    spelling = {Formula.DIV_BROADCAST: "/", Formula.DIV: "/", Formula.NEG: "-"}.get(formula, formula.spelling)
    return cx.error(Code.DTYPE, f"`{spelling}` does not work on `{dtype}`", help=help)


def divide(cx: Context, a: Numeric, b: Numeric, nodes: Nodes = ()) -> Numeric:
    shape = broadcast_shape(cx, (a, b), nodes)
    repeated = shape_of(b) != shape or (isinstance(b, Value) and isinstance(b.producer, Broadcast))
    return apply(cx, Formula.DIV_BROADCAST if is_tile(a) and repeated else Formula.DIV, a, b, nodes=nodes)


def power(cx: Context, base: Numeric, exponent: Numeric, nodes: Nodes = ()) -> Numeric:
    if is_int(base) and is_int(exponent) and exponent >= 0:
        return folding.integer_power(cx, base, exponent)
    dtype = common_dtype(cx, (base, exponent))
    if not is_literal(base) and is_int(exponent) and (exponent == 2 or (dtype.is_integer and exponent >= 0)):
        return _by_squaring(cx, base, exponent)
    if dtype.is_integer and not (is_int(base) and is_int(exponent)):
        help = "convert the base with `.to(f32)`, or write `1 << n` for a power of two"
        raise cx.error(Code.DTYPE, "a power of integers needs a compile-time exponent of at least 0", help=help)
    return apply(cx, Formula.POW, base, exponent, nodes=nodes)


def _by_squaring(cx: Context, base: Numeric, exponent: int) -> Numeric:
    if exponent > _LARGEST_EXPANDED_POWER:
        raise cx.error(Code.LIMIT, f"the exponent of an integer may be {_LARGEST_EXPANDED_POWER:,} at most")
    if exponent == 0:
        return apply(cx, Formula.ADD, apply(cx, Formula.MUL, base, 0), 1)
    result = base
    for bit in f"{exponent:b}"[1:]:
        result = apply(cx, Formula.MUL, result, result)
        result = apply(cx, Formula.MUL, result, base) if bit == "1" else result
    return result


def select(cx: Context, condition: Numeric, a: Numeric, b: Numeric, nodes: Nodes = ()) -> Numeric:
    """Implements `where`. The condition must already be a `bool`."""
    shape, dtype = broadcast_shape(cx, (condition, a, b), nodes), common_dtype(cx, (a, b))
    if isinstance(condition, bool) and is_literal(a) and is_literal(b):
        chosen = a if condition else b
        return folding.fold(cx, Formula.MUL, [chosen, 1.0]) if dtype.is_float else chosen
    x, y = adopt(cx, a, dtype), adopt(cx, b, dtype)
    if isinstance(condition, bool):
        taken = x if condition else y
        return broadcast(cx, taken, shape) if shape else taken
    values = tuple(tile_or_scalar(cx, operand, shape) for operand in (condition, x, y))
    result = cx.emit(Elementwise(Formula.WHERE, values, dtype, span=cx.span)).result
    if cx.carry.depth and not shape and is_untyped(cx, a) and is_untyped(cx, b):
        cx.carry.weak.add(result)
    return result


def boolean(cx: Context, value: object, parameter: str) -> Numeric:
    """Accepts a `bool` scalar or tile."""
    x = numeric(cx, value, parameter)
    if dtype_of(x) is not BOOL:
        message = f"`{parameter}` must be `bool`, and is {describe(x)}"
        raise cx.error(Code.DTYPE, message, parameter, help="compare it, as in `x != 0`")
    return x


def truth(cx: Context, value: object, at: syntax.Node | str | None = None) -> bool | Value:
    """Whether a condition holds, by Python's rules."""
    if is_tile(value) or isinstance(value, ViewRef):
        help = "use `where` to choose by element, `&`, `|` and `~` to combine masks, or `any` or `all` to reduce one"
        if isinstance(value, ViewRef):
            help = "write `load(view)` for what it holds, or `is not None` to test for an optional tensor"
        raise cx.error(Code.TYPE, f"a condition must be a scalar, and this is {describe(value)}", at, help=help)
    if not isinstance(value, Value):
        return bool(number_of(value) if is_numeric(value) else value)  # type: ignore[arg-type]
    if value.dtype is BOOL:
        return value
    return cx.emit(Elementwise(Formula.CAST, (value,), BOOL, span=cx.span)).result


def negated(cx: Context, condition: Numeric) -> bool | Value:
    result = not condition if isinstance(condition, bool) else apply(cx, Formula.INVERT, condition)
    assert isinstance(result, (bool, Value))
    return result


def on_indices(cx: Context, formula: Formula, a: Integer, b: Integer) -> Integer:
    """Arithmetic on `i64` positions, which may be tiles."""
    if formula in (Formula.ADD, Formula.SUB) and b == 0:
        return a
    if formula is Formula.ADD and a == 0:
        return b
    if formula in (Formula.MAXIMUM, Formula.MINIMUM) and a is b:
        return a
    result = apply(cx, formula, *(Typed(x, I64) if isinstance(x, int) else x for x in (a, b)))
    return int(result.value) if isinstance(result, Typed) else result  # type: ignore[return-value]
