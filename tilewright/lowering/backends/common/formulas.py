"""The formulas that every back end emits alike. Shifts, `mulhi`, bit counts and most float math are each one's own.

LLVM treats a division by zero as something that cannot happen, so it is guarded.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

from mlir import ir
from mlir.dialects import arith, llvm

from tilewright.layouts.shapes import is_power_of_two, log2
from tilewright.lowering.backends.common.scalars import FALSE, Int, Scalar, constant, integer, type_of
from tilewright.semantic.analysis.ranges import Range
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Region
from tilewright.semantic.ir.dtypes import BOOL, F64, DType
from tilewright.semantic.ir.formulas import Formula

FLOAT_PREDICATES = {
    Formula.EQ: "OEQ", Formula.NE: "UNE", Formula.LT: "OLT", Formula.LE: "OLE", Formula.GT: "OGT", Formula.GE: "OGE"
}  # fmt: skip
_OPERATORS: dict[Formula, Callable[[Int, Int], Int]] = {
    Formula.ADD: operator.add,
    Formula.SUB: operator.sub,
    Formula.MUL: operator.mul,
    Formula.AND: operator.and_,
    Formula.OR: operator.or_,
    Formula.XOR: operator.xor,
    Formula.EQ: Int.equals,
    Formula.NE: Int.differs,
}


def only_formula(combiner: Region) -> Formula | None:
    """The formula of a combiner that applies one to its two arguments, in either order, and does nothing else."""
    match combiner.ops:
        case [ops.Elementwise() as only] if set(only.inputs) == set(combiner.arguments):
            return only.formula if combiner.results == only.results else None
    return None


def intrinsic(name: str, kind: ir.Type | None, *operands: Scalar) -> Scalar:
    return llvm.call_intrinsic(kind, f"llvm.{name}", operands, [], [])


def compare(predicate: str, a: Scalar, b: Scalar) -> Int:
    """Compares floats by one of LLVM's `fcmp` predicates."""
    return Int(arith.cmpf(getattr(arith.CmpFPredicate, predicate), a, b), 1)


def sum_to_odd(a: Scalar, b: Scalar) -> Scalar:
    """Adds two `f64`, rounding to odd. `lost` is the exact rounding error, or NaN if the sum is not finite."""
    total = arith.addf(a, b)
    taken = arith.subf(total, a)
    lost = arith.addf(arith.subf(a, arith.subf(total, taken)), arith.subf(b, taken))
    word, lost_bits = (Int.of(arith.bitcast(integer(64), x)) for x in (total, lost))
    odd = word - ((word ^ lost_bits) >> 63) | 1
    return compare("ONE", lost, constant(0, F64)).select(arith.bitcast(total.type, odd.value), total)


def cast_integer(x: Scalar, source: DType, dtype: DType) -> Scalar:
    """Casts an integer or a `bool` to another, or to `f32` or `f64`."""
    if dtype.is_float:
        return (arith.sitofp if source.is_signed else arith.uitofp)(type_of(dtype), x)
    return (Int.of(x).differs(0) if dtype is BOOL else Int.of(x).to(dtype.bits, source.is_signed)).value


def integer_arithmetic(formula: Formula, inputs: Sequence[Int], dtype: DType, ranges: Sequence[Range] = ()) -> Int:
    a, b, signed, bits = inputs[0], inputs[-1], dtype.is_signed, dtype.bits
    left, right = (ranges[0], ranges[-1]) if ranges else (Range.of(dtype),) * 2
    if dtype is BOOL and formula in (Formula.MAXIMUM, Formula.MINIMUM):
        return a | b if formula is Formula.MAXIMUM else a & b
    if formula in _OPERATORS:
        return _OPERATORS[formula](a, b)
    match formula:
        case Formula.INVERT:
            return ~a
        case Formula.NEG:
            return a.like(0) - a
        case Formula.ABS:
            return a.less(0, signed).choose(a.like(0) - a, a)
        case Formula.LT | Formula.GT:
            return a.less(b, signed) if formula is Formula.LT else b.less(a, signed)
        case Formula.LE | Formula.GE:
            return a.at_most(b, signed) if formula is Formula.LE else b.at_most(a, signed)
        case Formula.MAXIMUM | Formula.MINIMUM:
            return a.less(b, signed).choose(*((b, a) if formula is Formula.MAXIMUM else (a, b)))
        case Formula.FLOOR_DIV | Formula.CEIL_DIV | Formula.MOD:
            quotient, rest = _divide(a, b, left, right)
            if formula is Formula.CEIL_DIV:
                return quotient + rest.differs(0).to(bits)
            return rest if formula is Formula.MOD else quotient
    raise AssertionError(formula)


def _divide(a: Int, b: Int, left: Range, right: Range) -> tuple[Int, Int]:
    """The floor quotient and its remainder, both 0 for a divisor of 0."""
    zero, one = a.like(0), a.like(1)
    if right.constant is not None and is_power_of_two(right.low):
        shift = a.like(log2(right.low))
        return a >> shift if left.low >= 0 else Int.of(arith.shrsi(a.value, shift.value)), a & right.low - 1
    by_zero = b.equals(0) if right.low <= 0 <= right.high else FALSE
    if left.low >= 0 and right.low >= 0:
        divisor = by_zero.choose(one, b)
        return by_zero.choose(zero, a // divisor), a % divisor
    negating = b.equals(-1) if right.low <= -1 <= right.high else FALSE  # The least value over -1 would overflow.
    divisor = (by_zero | negating).choose(one, b)
    quotient, rest = (Int.of(divide(a.value, divisor.value)) for divide in (arith.divsi, arith.remsi))
    rounded_up = rest.differs(0) & (rest ^ divisor).less(0)
    quotient = negating.choose(zero - a, quotient - rounded_up.to(a.bits))
    return by_zero.choose(zero, quotient), rounded_up.choose(rest + divisor, rest)
