"""Builtins that work element by element, on scalars and tiles alike."""

from __future__ import annotations

import math
import re

from tilewright.lang.codes import Code
from tilewright.semantic.checker import arithmetic
from tilewright.semantic.checker.arguments import (
    axis_argument,
    dtype_argument,
    expected,
    static_bool,
    static_int,
    tile_argument,
)
from tilewright.semantic.checker.arithmetic import apply, boolean, select
from tilewright.semantic.checker.builtins.gradients import stopped, with_gradient_of
from tilewright.semantic.checker.builtins.registry import Section
from tilewright.semantic.checker.builtins.scalar_functions import scalar_region
from tilewright.semantic.checker.builtins.shapes import interleave
from tilewright.semantic.checker.context import Context
from tilewright.semantic.checker.conversions import cast, from_array, number_of, numeric, typed
from tilewright.semantic.checker.rounding import rounded_cast
from tilewright.semantic.checker.tiles import broadcast_shape, tile_or_scalar
from tilewright.semantic.checker.values import Numeric, dtype_of, is_literal
from tilewright.semantic.ir import numerics
from tilewright.semantic.ir.core import Value
from tilewright.semantic.ir.dtypes import BF16, BOOL, DTYPES, F16, F32, I8, U8, DType
from tilewright.semantic.ir.formulas import Formula, Takes
from tilewright.semantic.ir.ops import Elementwise, InlinePtx, Nibble, Unpack
from tilewright.targets import Feature

builtin = Section("Element by element")

_FORMULAS = {
    Formula.ABS: "The magnitude. That of the least signed integer wraps to itself.",
    Formula.MAXIMUM: "The greater. NaN propagates.",
    Formula.MINIMUM: "The lesser. NaN propagates.",
    Formula.FMA: "`a * b + c`, rounded once.",
    Formula.MULHI: "The high half of the full product of two integers.",
    Formula.CEIL_DIV: "Integer division that rounds up. A zero divisor gives 0.",
    Formula.DIV: "`a / b`, correctly rounded whatever the shapes.",
    Formula.DIV_BROADCAST: "`a / b` within 2 ulp, which is what `/` means for a tile over a broadcast value.",
    Formula.FMOD: "The remainder of a float division, with the sign of `a`.",
    Formula.FLOOR: "Rounds down, keeping the dtype.",
    Formula.CEIL: "Rounds up, keeping the dtype.",
    Formula.TRUNC: "Rounds towards zero, keeping the dtype.",
    Formula.ROUND: "Rounds to the nearest whole number, and a tie to even, keeping the dtype.",
    Formula.SQRT: "The square root, correctly rounded.",
    Formula.RSQRT: "`1 / sqrt(x)`, approximately.",
    Formula.EXP: "`e ** x`, approximately.",
    Formula.EXP2: "`2 ** x`, approximately.",
    Formula.EXPM1: "`exp(x) - 1`, approximately, and as accurate near 0 as elsewhere.",
    Formula.LOG: "The natural logarithm, approximately.",
    Formula.LOG2: "The logarithm to base 2, approximately.",
    Formula.LOG1P: "`log(1 + x)`, approximately, and as accurate near 0 as elsewhere.",
    Formula.SIN: "The sine, approximately.",
    Formula.COS: "The cosine, approximately.",
    Formula.TANH: "The hyperbolic tangent, approximately.",
    Formula.TANH_APPROX: "`tanh` within a relative error of 2^-11. On a GPU it is one instruction, except in `f64`.",
    Formula.ERF: "The error function, approximately.",
    Formula.POPCOUNT: "How many bits are set.",
    Formula.CLZ: "How many leading bits are zero.",
    Formula.CTZ: "How many trailing bits are zero.",
    Formula.NEXT_POW2: "The least power of two that is at least `x`. Of 0 it is 1.",
}
_ROUNDINGS = (Formula.FLOOR, Formula.CEIL, Formula.TRUNC, Formula.ROUND)


def _apply(cx: Context, formula: Formula, **operands: object) -> Numeric:
    values = [numeric(cx, value, name) for name, value in operands.items()]
    if formula in _ROUNDINGS and dtype_of(values[0]).is_integer:
        return values[0]
    return apply(cx, formula, *values, nodes=[cx.argument_nodes.get(name) for name in operands])


def _declare(formula: Formula, doc: str) -> None:
    def unary(cx: Context, x: object) -> Numeric:
        return _apply(cx, formula, x=x)

    def binary(cx: Context, a: object, b: object) -> Numeric:
        return _apply(cx, formula, a=a, b=b)

    def ternary(cx: Context, a: object, b: object, c: object) -> Numeric:
        return _apply(cx, formula, a=a, b=b, c=c)

    builtin(formula.spelling, doc=doc, method=formula.arity == 1)((unary, binary, ternary)[formula.arity - 1])


@builtin(method=True)
def to(cx: Context, x: object, dtype: object, *, rounding: object = None) -> Numeric:
    """Converts to a dtype; `f32(x)` is the same as `x.to(f32)`.

    To a float it rounds to nearest even, and fp8 saturates. From a float to an integer it truncates and saturates, with
    NaN giving 0. Between integers it wraps. To `bool` it tests for nonzero.

    `rounding` is `"nearest"` (a tie to even), `"zero"`, `"down"` or `"up"`, for a cast from or to a float. To fp8, only
    `"nearest"` is offered. Past a float's greatest finite value, rounding towards zero gives that value.
    """
    source, target = numeric(cx, x, "x"), dtype_argument(cx, dtype)
    return cast(cx, source, target) if rounding is None else rounded_cast(cx, source, target, rounding)


@builtin(method=True)
def bitcast(cx: Context, x: object, dtype: object) -> Numeric:
    """The same bits as another dtype of the same width."""
    source, target = numeric(cx, x, "x"), dtype_argument(cx, dtype)
    if is_literal(source):
        as_wide_as_target = DTYPES[f"{'i' if source < 0 else 'u'}{8 * target.bytes}"]
        source = typed(cx, source, F32 if isinstance(source, float) else as_wide_as_target, "x")
    if dtype_of(source) is target:
        return source
    if (bits := dtype_of(source).bits) != target.bits:
        message = f"`{dtype_of(source)}` has {bits} bits, and `{target}` has {target.bits}"
        raise cx.error(Code.DTYPE, message, help="`bitcast` keeps the width; `.to` converts the value")
    if isinstance(source, Value):
        return cx.emit(Elementwise(Formula.BITCAST, (source,), target, span=cx.span)).result
    array = numerics.from_number(number_of(source), dtype_of(source))
    return from_array(numerics.evaluate(Formula.BITCAST, [array], target), target)


@builtin()
def where(cx: Context, condition: object, a: object, b: object) -> Numeric:
    """`a` where the `bool` condition holds, and `b` elsewhere. Both are computed."""
    nodes = [cx.argument_nodes.get(name) for name in ("condition", "a", "b")]
    return select(cx, boolean(cx, condition, "condition"), numeric(cx, a, "a"), numeric(cx, b, "b"), nodes)


for _formula, _doc in _FORMULAS.items():
    _declare(_formula, _doc)


@builtin()
def pow_(cx: Context, a: object, b: object) -> Numeric:
    """`a ** b`: approximate for floats. An integer needs a compile-time exponent of at least 0."""
    return arithmetic.power(cx, numeric(cx, a, "a"), numeric(cx, b, "b"))


@builtin(method=True)
def clamp(cx: Context, x: object, low: object, high: object) -> Numeric:
    """`minimum(maximum(x, low), high)`. At either bound, the whole gradient goes to `x`."""
    raised = _apply(cx, Formula.MAXIMUM, x=x, low=low)
    result = _apply(cx, Formula.MINIMUM, x=raised, high=high)
    if not (isinstance(result, Value) and result.dtype.is_float):
        return result
    given, least, most = (cast(cx, numeric(cx, each), result.dtype) for each in (x, low, high))
    is_raised = apply(cx, Formula.LT, given, least)
    # As in PyTorch, `low` gets nothing where it equals `high`.
    raised = select(cx, is_raised, select(cx, apply(cx, Formula.EQ, least, most), stopped(cx, least), least), given)
    return with_gradient_of(cx, result, select(cx, apply(cx, Formula.GT, raised, most), most, raised))


@builtin(method=True)
def sign(cx: Context, x: object) -> Numeric:
    """1 or -1 by the sign, keeping the dtype. Either zero, and NaN, give themselves."""
    given = numeric(cx, x, "x")
    if not Takes.NUMBER.allows(dtype := dtype_of(given)):
        raise cx.error(Code.DTYPE, f"`sign` does not work on `{dtype}`", "x", help="convert with `.to(f32)` first")
    if dtype.is_float or dtype.is_signed:
        given = select(cx, apply(cx, Formula.LT, given, 0), -1, given)
    return stopped(cx, select(cx, apply(cx, Formula.GT, given, 0), 1, given))


@builtin(method=True)
def sigmoid(cx: Context, x: object) -> Numeric:
    """`1 / (1 + exp(-x))`, approximately. A narrower float is computed in `f32`."""
    given = numeric(cx, x, "x")
    dtype = dtype_of(given)
    narrow = (dtype.is_float and dtype.bytes == 2) or (dtype.is_integer and not is_literal(given))
    rising = apply(cx, Formula.EXP, apply(cx, Formula.NEG, cast(cx, given, F32) if narrow else given))
    result = apply(cx, Formula.DIV_BROADCAST, 1.0, apply(cx, Formula.ADD, rising, 1.0))
    return cast(cx, result, dtype) if narrow and dtype.is_float else result


@builtin(method=True)
def isnan(cx: Context, x: object) -> Numeric:
    """`x != x`."""
    return _apply(cx, Formula.NE, x=x, same=x)


@builtin(method=True)
def isinf(cx: Context, x: object) -> Numeric:
    """Whether it is either infinity."""
    return apply(cx, Formula.EQ, _apply(cx, Formula.ABS, x=x), math.inf)


@builtin(method=True)
def isfinite(cx: Context, x: object) -> Numeric:
    """Whether it is neither an infinity nor NaN."""
    return apply(cx, Formula.LT, _apply(cx, Formula.ABS, x=x), math.inf)


def _packed(cx: Context, x: object) -> Value:
    packed = tile_argument(cx, x)
    if packed.dtype is not U8:
        raise cx.error(Code.DTYPE, f"packed values must be `u8`, and this is `{packed.dtype}`", "x")
    return packed


def _unpack(cx: Context, packed: Value, format: Nibble, dtype: object, axis: object) -> object:
    """Other dtypes go by way of `f16`, which holds every 4-bit number exactly."""
    half, at = BF16 if dtype_argument(cx, dtype) is BF16 else F16, axis_argument(cx, axis, len(packed.shape))
    return to(cx, cx.emit(Unpack(packed, format, half, at, span=cx.span)).result, dtype)


@builtin()
def unpack_int4(cx: Context, x: object, dtype: object = I8, axis: object = -1, *, signed: object = True) -> object:
    """Two 4-bit integers from each `u8`, the low bits first, so the axis doubles. Unless `signed`, they are 0 to 15."""
    packed, is_signed = _packed(cx, x), static_bool(cx, signed, "signed")
    if dtype_argument(cx, dtype).is_float:
        return _unpack(cx, packed, Nibble.INT4 if is_signed else Nibble.UINT4, dtype, axis)
    both = bitcast(cx, packed, I8) if is_signed else packed
    low = apply(cx, Formula.SHIFT_RIGHT, apply(cx, Formula.SHIFT_LEFT, both, 4), 4)
    return interleave(cx, to(cx, low, dtype), to(cx, apply(cx, Formula.SHIFT_RIGHT, both, 4), dtype), axis)


@builtin()
def unpack_fp4(cx: Context, x: object, dtype: object = F16, axis: object = -1) -> object:
    """Two e2m1 floats from each `u8`, the low bits first, so the axis doubles."""
    return _unpack(cx, _packed(cx, x), Nibble.FP4, dtype, axis)


@builtin()
def inline_ptx(
    cx: Context, text: object, *inputs: object, dtype: object = None, pack: object = 1, model: object = None
) -> object:
    """Applies PTX without side effects to each element, or to `pack` of them at a time.

    `$0`, `$1`, ... are the registers of the results and then of the inputs. The packed elements of one operand fill as
    few registers as hold them, low bits first: one of 16 bits if that is enough, else 32 bits each, or 64 for a 64-bit
    dtype. A `bool` is a predicate. `dtype` is the result's, or a tuple for several; by default it is the first input's.
    `model` is a function of scalars that computes the same thing. The simulator runs it, and needs it.
    """
    cx.need(Feature.PTX, "`inline_ptx`")
    if not isinstance(text, str) or not text.isascii():
        raise expected(cx, "a string of ASCII", text, "text")
    given = [numeric(cx, x) for x in (inputs[0] if len(inputs) == 1 and isinstance(inputs[0], tuple) else inputs)]
    dtype = dtype_of(given[0]) if dtype is None and given else dtype
    dtypes = tuple(dtype_argument(cx, x) for x in (dtype if isinstance(dtype, tuple) and dtype else (dtype,)))
    count, shape = static_int(cx, pack, "pack", 1, 16), broadcast_shape(cx, given)
    registers = sum(_registers(each, count) for each in (*dtypes, *map(dtype_of, given)))
    for number in re.findall(r"\$\{?(\d{1,9})", text):
        if int(number) >= registers:
            raise cx.error(Code.ARGUMENTS, f"there is no `${number}`: the operands are $0 to ${registers - 1}", "text")
    values = tuple(tile_or_scalar(cx, x, shape) for x in given)
    region = None if model is None else scalar_region(cx, model, "model", [[x.dtype for x in values]], dtypes)
    results = cx.emit(InlinePtx(text, values, dtypes, count, region, span=cx.span)).results
    return tuple(results) if isinstance(dtype, tuple) else results[0]


def _registers(dtype: DType, pack: int) -> int:
    return pack if dtype is BOOL or dtype.bits == 64 else -(-pack * dtype.bits // 32)
