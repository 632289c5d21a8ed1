"""The elementwise formulas, on scalars. `semantic.ir.numerics` defines what they must give.

The user's multiplies and adds never fuse: a value may be computed in two loops, and must be the same in both.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mlir.dialects import arith
from mlir.dialects import math as maths

from tilewright.lowering.backends.common.formulas import FLOAT_PREDICATES, compare, integer_arithmetic, sum_to_odd
from tilewright.lowering.backends.common.scalars import Int, Scalar
from tilewright.lowering.backends.cpu.approximations import APPROXIMATIONS, NEAR_ZERO
from tilewright.lowering.backends.cpu.numbers import (
    bitcast,
    cast,
    directed_cast,
    held_type,
    is_narrow,
)
from tilewright.lowering.backends.cpu.plan import CpuFeatures
from tilewright.semantic.ir.dtypes import F32, F64, DType
from tilewright.semantic.ir.formulas import DIRECTED_CASTS, Formula

_FLOAT_OPS: dict[Formula, Any] = {
    Formula.ADD: arith.addf,
    Formula.SUB: arith.subf,
    Formula.MUL: arith.mulf,
    Formula.DIV: arith.divf,
    Formula.DIV_BROADCAST: arith.divf,
    Formula.NEG: arith.negf,
    Formula.MAXIMUM: arith.maximumf,
    Formula.MINIMUM: arith.minimumf,
    Formula.FMOD: arith.remf,
    Formula.ABS: maths.absf,
    Formula.ROUND: maths.roundeven,
    Formula.POW: maths.powf,
    Formula.TANH_APPROX: maths.tanh,
}
"""Any other float formula is the op of the same name in the `math` dialect."""
_COUNTS = {Formula.POPCOUNT: maths.ctpop, Formula.CLZ: maths.ctlz, Formula.CTZ: maths.cttz}


def apply(formula: Formula, inputs: Sequence[Scalar], source: DType, dtype: DType, cpu: CpuFeatures) -> Scalar:
    """`source` is the dtype of the last input, and `dtype` the result's."""
    if formula is Formula.CAST:
        return cast(inputs[0], source, dtype, cpu)
    if formula in DIRECTED_CASTS:
        return directed_cast(inputs[0], source, dtype, formula, cpu)
    if formula is Formula.BITCAST:
        return bitcast(inputs[0], held_type(dtype))
    if formula is Formula.WHERE:
        return arith.select(*inputs)
    if not source.is_float:
        return _of_integers(formula, list(map(Int.of, inputs)), source).value
    if is_narrow(source):
        return _of_narrow_floats(formula, inputs, source, cpu)
    if formula in FLOAT_PREDICATES:
        return compare(FLOAT_PREDICATES[formula], *inputs).value
    if formula in NEAR_ZERO:
        return NEAR_ZERO[formula](inputs[0], source)
    if source is F32 and formula in APPROXIMATIONS:
        return APPROXIMATIONS[formula](*inputs)
    return (_FLOAT_OPS.get(formula) or getattr(maths, formula.spelling))(*inputs)


def _of_narrow_floats(formula: Formula, inputs: Sequence[Scalar], dtype: DType, cpu: CpuFeatures) -> Scalar:
    """Computes in `f32`, which has over twice the bits. So rounding twice is the same as once, for all but `fma`."""
    sign = 1 << dtype.bits - 1
    if formula in (Formula.NEG, Formula.ABS):
        return (Int.of(inputs[0]) ^ sign if formula is Formula.NEG else Int.of(inputs[0]) & sign - 1).value
    if formula is Formula.FMA:
        a, b, c = (cast(x, dtype, F64, cpu) for x in inputs)
        return cast(sum_to_odd(arith.mulf(a, b), c), F64, dtype, cpu)
    found = apply(formula, [cast(x, dtype, F32, cpu) for x in inputs], F32, F32, cpu)
    return found if formula in FLOAT_PREDICATES else cast(found, F32, dtype, cpu)


def _of_integers(formula: Formula, inputs: Sequence[Int], dtype: DType) -> Int:
    a, b, signed, bits = inputs[0], inputs[-1], dtype.is_signed, dtype.bits
    match formula:
        case Formula.SHIFT_LEFT | Formula.SHIFT_RIGHT:
            inside, count = b.less(bits, signed=False), b & bits - 1
            if formula is Formula.SHIFT_RIGHT and signed:
                return Int.of(arith.shrsi(a.value, inside.choose(count, b.like(bits - 1)).value))
            return inside.choose(a << count if formula is Formula.SHIFT_LEFT else a >> count, a.like(0))
        case Formula.MULHI:
            return Int.of((arith.mulsi_extended if signed else arith.mului_extended)(a.value, b.value)[1])
        case Formula.POPCOUNT | Formula.CLZ | Formula.CTZ:
            return Int.of(_COUNTS[formula](a.value))
        case Formula.NEXT_POW2:
            power = a.like(bits) - _of_integers(Formula.CLZ, [a - 1], dtype)
            return a.at_most(1, signed).choose(a.like(1), _of_integers(Formula.SHIFT_LEFT, [a.like(1), power], dtype))
    return integer_arithmetic(formula, inputs, dtype)
