"""The elementwise formulas, as `arith` and `math` on scalars or tensors.

`semantic.ir.numerics` defines their values.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence

from tilewright.lowering.backends.ascend.casts import cast, directed_cast, widened
from tilewright.lowering.backends.ascend.vector_unit import ONE_VECTOR, first_element
from tilewright.lowering.backends.ascend.writer import Term, Unsupported, alike, listed
from tilewright.semantic.ir.dtypes import BOOL, F32, I32, I64, U64, DType
from tilewright.semantic.ir.formulas import COMPARISONS, DIRECTED_CASTS, Formula

_SIGNLESS: dict[Formula, Callable[..., Term]] = {
    Formula.ADD: operator.add, Formula.SUB: operator.sub, Formula.MUL: operator.mul, Formula.NEG: operator.neg,
    Formula.AND: operator.and_, Formula.OR: operator.or_, Formula.XOR: operator.xor, Formula.INVERT: operator.invert,
    Formula.EQ: Term.equals, Formula.NE: Term.differs,
}  # fmt: skip
_ORDERED: dict[Formula, Callable[..., Term]] = {
    Formula.LT: operator.lt, Formula.LE: operator.le, Formula.GT: operator.gt, Formula.GE: operator.ge,
    Formula.MAXIMUM: Term.maximum, Formula.MINIMUM: Term.minimum,
}  # fmt: skip
_MATH = {Formula.ABS: "absf", Formula.POW: "powf", Formula.TANH_APPROX: "tanh"}
"""Any other float function is the op of the same name in the `math` dialect."""
_ON_SCALAR_UNIT = {Formula.ADD, Formula.SUB, Formula.MUL, Formula.NEG, Formula.CAST, Formula.BITCAST, *COMPARISONS}
"""What the scalar unit does in `f32`. Other work on float scalars takes a tile."""
_WHOLE = 2.0**23
"""Each `f32` from here on is an integer."""


def apply(formula: Formula, inputs: Sequence[Term], dtype: DType) -> Term:
    if formula is Formula.WHERE:
        return alike(inputs[0].choose(inputs[1], inputs[2]), *inputs)[0]
    if formula is Formula.CAST and inputs[0].dtype is dtype:
        return inputs[0]
    floats = {each for each in (inputs[0].dtype, dtype) if each.is_float}
    if floats and not any(x.shape for x in inputs) and (floats != {F32} or formula not in _ON_SCALAR_UNIT):
        return first_element(apply(formula, [x.spread(ONE_VECTOR) for x in inputs], dtype))
    x = inputs[0]
    if formula is Formula.CAST:
        return cast(x, dtype)
    if formula in DIRECTED_CASTS:
        return directed_cast(x, dtype, formula)
    if formula is Formula.BITCAST:
        return x.converted("bitcast", dtype)
    is_logic = x.dtype is BOOL and formula not in COMPARISONS
    if formula in _SIGNLESS and (x.dtype.bits >= 32 or is_logic):
        return _SIGNLESS[formula](*inputs)
    if formula in _ORDERED and x.dtype is U64:
        found = _ORDERED[formula](*(each ^ 1 << 63 for each in inputs))
        return found if dtype is BOOL else found ^ 1 << 63
    wide = list(map(widened, inputs))
    if function := _SIGNLESS.get(formula) or _ORDERED.get(formula):
        return cast(function(*wide), dtype)
    return cast(_of_floats(formula, wide) if floats else _of_integers(formula, wide[0], wide[-1], dtype), dtype)


def _of_floats(formula: Formula, inputs: Sequence[Term]) -> Term:
    x = inputs[0]
    match formula:
        case Formula.DIV | Formula.DIV_BROADCAST:
            return x.binary("divf", inputs[1])
        case Formula.TRUNC:
            return (x < 0).choose(x.unary("math.ceil"), x.unary("math.floor"))
        case Formula.ROUND:
            size = x.unary("math.absf")
            rounded = (size < _WHOLE).choose(size + _WHOLE - _WHOLE, size).converted("bitcast", I32)
            return (rounded | x.converted("bitcast", I32) & 1 << 31).converted("bitcast", F32)
        case Formula.LOG1P:  # The vendor's `log(1 + x)` is 0 near zero. The quotient undoes the rounding of the sum.
            total = x + 1
            found = total.unary("math.log") * x.binary("divf", total - 1)
            return (total.equals(1) | total.equals(math.inf)).choose(x, found)
        case Formula.EXPM1:  # Likewise for its `exp(x) - 1`.
            power = x.unary("math.exp")
            near_zero = power.equals(1).choose(x, (power - 1) * x.binary("divf", power.unary("math.log")))
            return (x.unary("math.absf") < 1).choose(near_zero, power - 1)
        case Formula.FMOD:
            raise Unsupported("`fmod`", "the vendor computes `a - b * trunc(a / b)`; write that, if it is close enough")
    operands = alike(*inputs)
    name = _MATH.get(formula, formula.spelling)
    return x.out.term(f"math.{name} {listed(operands)} : {operands[0].type}", F32, operands[0].shape)


def _of_integers(formula: Formula, a: Term, b: Term, dtype: DType) -> Term:
    """The operands are widened, and the result still has to wrap to the dtype."""
    bits = dtype.bits
    match formula:
        case Formula.ABS:
            return a.maximum(-a) if dtype.is_signed else a
        case Formula.SHIFT_LEFT | Formula.SHIFT_RIGHT:
            inside, count = (b & -bits).equals(0), b & bits - 1
            if formula is Formula.SHIFT_LEFT:
                return inside.choose(a << count, 0)
            if dtype.is_signed:
                return a >> inside.choose(count, bits - 1)
            return inside.choose(a >> count & ~(a.like(1 << 63) >> count << 1) if dtype is U64 else a >> count, 0)
        case Formula.POPCOUNT:
            return _popcount(a, bits)
        case Formula.CLZ:
            return _popcount(~_smeared(a, bits), bits)
        case Formula.CTZ:
            return _popcount(~a & a - 1, bits)
        case Formula.NEXT_POW2:
            is_small = (a & -2).equals(0) if dtype is U64 else a <= 1
            return is_small.choose(a.like(1), _smeared(a - 1, bits) + 1)
        case Formula.MULHI if bits < 64:
            return cast(a, I64) * cast(b, I64) >> bits
        case Formula.FLOOR_DIV | Formula.CEIL_DIV | Formula.MOD if dtype is not U64:
            quotient, rest = _divided(cast(a, I64), cast(b, I64))
            if formula is Formula.CEIL_DIV:
                return rest.equals(0).choose(quotient, quotient + 1)
            return rest if formula is Formula.MOD else quotient
    raise Unsupported(f"`{formula.spelling}` of `{dtype}`")


def _divided(a: Term, b: Term) -> tuple[Term, Term]:
    """The floor quotient and its remainder, both 0 for a divisor of 0. The vendor divides narrower ints as floats."""
    by_zero, negating = b.equals(0), b.equals(-1)  # The least value over -1 would overflow.
    divisor = (by_zero | negating).choose(b.like(1), b)
    quotient = a.binary("divsi", divisor)
    rest = a - quotient * divisor
    rounded_up = rest.differs(0) & ((rest ^ divisor) < 0)
    quotient = negating.choose(-a, rounded_up.choose(quotient - 1, quotient))
    return by_zero.choose(a.like(0), quotient), rounded_up.choose(rest + divisor, rest)


def _smeared(x: Term, bits: int) -> Term:
    """Sets every bit below the highest set bit."""
    for step in range(bits.bit_length() - 1):
        x |= x >> (1 << step)
    return x


def _popcount(x: Term, bits: int) -> Term:
    width = x.dtype.bits
    x, ones = x & (1 << bits) - 1, (1 << width) - 1
    x -= x >> 1 & ones // 3
    x = (x & ones // 5) + (x >> 2 & ones // 5)
    return (x + (x >> 4) & ones // 17) * (ones // 255) >> width - 8
