"""The elementwise formulas on a GPU. `semantic.ir.numerics` defines what formulas must give.

LLVM treats a shift past the width as something that cannot happen, so it is guarded.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

import numpy as np
from mlir.dialects import arith, llvm

from tilewright.layouts.shared_access import register_groups
from tilewright.lowering.backends.common.casts import widens_in_pairs
from tilewright.lowering.backends.common.context import GpuContext, emits
from tilewright.lowering.backends.common.flow import branch
from tilewright.lowering.backends.common.formulas import FLOAT_PREDICATES, compare, integer_arithmetic, intrinsic
from tilewright.lowering.backends.common.isa import Isa
from tilewright.lowering.backends.common.packing import (
    computed_vector,
    elements_of,
    reinterpret,
    vector_of,
)
from tilewright.lowering.backends.common.scalars import FALSE, Int, Registers, Scalar, constant, type_of
from tilewright.lowering.canonical.fusion import FOLD_LIMIT, Fold
from tilewright.semantic.analysis.ranges import Range
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.dtypes import F32, F64, I32, I64, DType
from tilewright.semantic.ir.formulas import DIRECTED_CASTS, Formula

_FUSING = {Formula.ADD: arith.addf, Formula.SUB: arith.subf, Formula.MUL: arith.mulf}
_PACKED = (*_FUSING, Formula.FMA)
_FLOAT_OPS: dict[Formula, Any] = {
    Formula.NEG: arith.negf,
    Formula.MAXIMUM: arith.maximumf,
    Formula.MINIMUM: arith.minimumf,
    Formula.FMA: llvm.intr_fma,
    Formula.ABS: llvm.intr_fabs,
}
_INTRINSICS = {
    Formula.FLOOR: "floor",
    Formula.CEIL: "ceil",
    Formula.TRUNC: "trunc",
    Formula.ROUND: "roundeven",
    Formula.SQRT: "sqrt",
}
_GREATEST_F32 = float(np.finfo(np.float32).max)
_WIDTH_MATTERS = (Formula.SHIFT_LEFT, Formula.SHIFT_RIGHT, Formula.MULHI, Formula.POPCOUNT, Formula.CLZ, Formula.CTZ)


@emits(ops.Elementwise)
def _elementwise(op: ops.Elementwise, context: GpuContext) -> list[Registers]:
    count = op.result.layout.size if op.result.layout else 1
    if not op.dtype.is_float and (known := context.ranges[op.result].constant) is not None:
        return [[constant(known, op.dtype)] * count]
    if fold := context.lowered.fusion.folds.get(op):
        return [_folded_exponential(op.formula, fold, count, context)]
    rows = list(zip(*(context.spread(value, count) for value in op.inputs)))
    distinct = list(dict.fromkeys(rows[i] for i in _order(op, count)))  # A broadcast input often repeats whole rows.
    results = dict(zip(distinct, _compute(op, distinct, context)))
    return [[results[row] for row in rows]]


def _order(op: ops.Elementwise, count: int) -> Sequence[int]:
    """The order of the registers. A cast in pairs takes neighbours together, as MMAs and stores will want them."""
    if (layout := op.result.layout) and op.formula is Formula.CAST and widens_in_pairs(op.inputs[0].dtype, op.dtype):
        neighbour = [basis for basis in layout.register if sum(basis) == 1][:1]
        return [register for pair in register_groups(layout, neighbour) for register in pair]
    if layout and op.formula is Formula.FMA and all(isinstance(x.producer, ops.Broadcast) for x in op.inputs[:2]):
        # An outer product goes back and forth, so that each multiply-add shares an operand with the one before.
        rows = [list(row) for _, row in groupby(range(count), lambda register: layout.held[register][:-1])]
        return [register for i, row in enumerate(rows) for register in row[:: -1 if i % 2 else 1]]
    return range(count)


def _compute(op: ops.Elementwise, rows: Sequence[tuple[Scalar, ...]], context: GpuContext) -> Registers:
    formula, source = op.formula, op.inputs[-1].dtype
    ranges = [] if source.is_float else [context.ranges[value] for value in op.inputs]
    narrow = source is I64 and all(each.is_narrow for each in ranges)
    if formula is Formula.CAST:
        values = [Int.of(x).to(32).value if narrow and op.dtype.is_float else x for (x,) in rows]
        return context.isa.cast(values, I32 if narrow and op.dtype.is_float else source, op.dtype, op.inputs[0])
    if formula in DIRECTED_CASTS:
        return [context.isa.directed_cast(x, source, op.dtype, formula) for (x,) in rows]
    if formula is Formula.BITCAST:
        return [reinterpret(x, type_of(op.dtype)) for (x,) in rows]
    if formula is Formula.WHERE:
        return [arith.select(*row) for row in rows]
    if source.is_float:
        unfused = op in context.lowered.fusion.unfused

        def apply(row: Sequence[Scalar]) -> Scalar:
            return _FUSING[formula](*row) if unfused else of_floats(formula, row, source, context)

        return (
            _keeping_pairs(apply, rows) if formula in _PACKED and context.isa.computes_pairs else list(map(apply, rows))
        )
    result = context.ranges[op.result]
    if narrow and result.is_narrow and formula not in _WIDTH_MATTERS:
        found = [of_integers(formula, [Int.of(x).to(32) for x in row], I32, context.isa, ranges) for row in rows]
        return [x.to(op.dtype.bits, signed=result.low < 0).value for x in found]
    return [of_integers(formula, list(map(Int.of, row)), source, context.isa, ranges).value for row in rows]


def _keeping_pairs(apply: Callable[[Sequence[Scalar]], Scalar], rows: Sequence[tuple[Scalar, ...]]) -> Registers:
    """Two 16-bit floats that one instruction computed go on together. ptxas pairs others, but then fuses nothing."""
    sharing = defaultdict[Scalar, list[tuple[Scalar, ...]]](list)
    for row in rows:
        if vectors := [vector for vector in map(computed_vector, row) if vector is not None]:
            sharing[vectors[0]].append(row)
    paired: dict[tuple[Scalar, ...], Scalar] = {}
    for pair in (found for found in sharing.values() if len(found) == 2):
        paired.update(zip(pair, elements_of(apply([vector_of(operand) for operand in zip(*pair)]))))
    return [paired[row] if row in paired else apply(row) for row in rows]


def _folded_exponential(formula: Formula, fold: Fold, count: int, context: GpuContext) -> Registers:
    """Each thread branches on its own offsets. The rare arm only subtracts, so the exponentials are emitted once."""
    xs, offsets = context.spread(fold.x, count), context.spread(fold.offset, count)
    distinct, factor = list(dict.fromkeys(offsets)), context[fold.factor][0] if fold.factor else None
    to_binary = constant(math.log2(math.e) if formula is Formula.EXP else 1, F32)
    scale = to_binary if factor is None else arith.mulf(factor, to_binary)
    large = FALSE if factor is None else _exceeds(scale, _GREATEST_F32)
    for offset in distinct:
        large |= _exceeds(offset, FOLD_LIMIT)

    def as_written() -> Registers:
        # Plain multiplies would merge with those of the maximum's rare arm, and so run every time.
        scaled = xs if factor is None else [llvm.intr_fma(x, factor, constant(0, F32)) for x in xs]
        return [to_binary, *map(arith.subf, scaled, offsets), *[constant(0, F32)] * len(distinct)]

    folded = [scale, *xs, *(arith.mulf(offset, arith.negf(to_binary)) for offset in distinct)]
    chosen, *rest = branch(large, as_written, lambda: folded, [type_of(F32)] * len(folded))
    shifts = dict(zip(distinct, rest[count:]))
    exponents = [llvm.intr_fma(x, chosen, shifts[offset]) for x, offset in zip(rest, offsets)]
    return [of_floats(Formula.EXP2, [x], F32, context) for x in exponents]


def _exceeds(x: Scalar, limit: float) -> Int:
    """Whether `|x|` is above the limit, or NaN."""
    return compare("UGT", llvm.intr_fabs(x), constant(limit, F32))


def of_floats(formula: Formula, inputs: Sequence[Scalar], dtype: DType, context: GpuContext) -> Scalar:
    if formula in _FUSING:
        return _FUSING[formula](*inputs, fastmath=arith.FastMathFlags.contract if context.may_fuse else None)
    if (found := context.isa.of_floats(formula, inputs, dtype)) is not None:
        return found
    if formula in _FLOAT_OPS:
        return _FLOAT_OPS[formula](*inputs)
    if formula in FLOAT_PREDICATES:
        return compare(FLOAT_PREDICATES[formula], *inputs).value
    if dtype.bytes < F32.bytes:  # `f32` has over twice the bits, so rounding twice is the same as once.
        singles = [arith.extf(type_of(F32), x) for x in inputs]
        return arith.truncf(type_of(dtype), of_floats(formula, singles, F32, context))
    if formula in _INTRINSICS:
        return intrinsic(_INTRINSICS[formula], type_of(dtype), *inputs)
    if dtype is F32 and formula is Formula.EXP:
        formula, inputs = Formula.EXP2, [arith.mulf(inputs[0], constant(math.log2(math.e), F32))]
    if formula is Formula.DIV or (formula is Formula.DIV_BROADCAST and dtype is F64):
        return arith.divf(*inputs)
    return context.isa.approximate(formula, inputs, dtype)


def of_integers(formula: Formula, inputs: Sequence[Int], dtype: DType, isa: Isa, ranges: Sequence[Range] = ()) -> Int:
    a, b, signed, bits = inputs[0], inputs[-1], dtype.is_signed, dtype.bits
    right = ranges[-1] if ranges else Range.of(dtype)
    match formula:
        case Formula.SHIFT_LEFT | Formula.SHIFT_RIGHT:
            inside = ~FALSE if 0 <= right.low <= right.high < bits else b.less(bits, signed=False)
            count = inside.choose(b, b.like(bits - 1))
            if formula is Formula.SHIFT_RIGHT and signed:
                return Int.of(arith.shrsi(a.value, count.value))
            if bits == 64 and inside.known is None:
                return isa.shift_64(formula, a, b, inside)
            return inside.choose(a << count if formula is Formula.SHIFT_LEFT else a >> count, a.like(0))
        case Formula.MULHI if bits == 64:
            return isa.mulhi_64(a, b, signed)
        case Formula.MULHI:
            return (a.to(2 * bits, signed) * b.to(2 * bits, signed) >> bits).to(bits)
        case Formula.POPCOUNT:
            return Int.of(intrinsic("ctpop", type_of(dtype), a.value))
        case Formula.CLZ | Formula.CTZ:
            return Int.of((llvm.intr_ctlz if formula is Formula.CLZ else llvm.intr_cttz)(a.value, False))
        case Formula.NEXT_POW2:
            power = a.like(bits) - of_integers(Formula.CLZ, [a - 1], dtype, isa)
            is_small = a.at_most(1, signed)
            return is_small.choose(a.like(1), of_integers(Formula.SHIFT_LEFT, [a.like(1), power], dtype, isa))
    return integer_arithmetic(formula, inputs, dtype, ranges)
