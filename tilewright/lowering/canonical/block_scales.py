"""Rewrites a `dot` with block scales as a plain one of 16-bit floats, where no instruction takes the scales.

dot(x, w.T, acc, b_scale=s)                     dot(x, (unpack_fp4(w, bf16) * repeated(factors(s))).T, acc)

Both operands are widened with K along their rows, where the pairs that one instruction computes are those that an MMA
takes. Scales are decoded before they are repeated, so a thread decodes each of its own once.
"""

from __future__ import annotations

from collections.abc import Callable

from tilewright.lowering.builder import Builder, replace_ops
from tilewright.lowering.remarks import Remark, Rewrite
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Op, Value
from tilewright.semantic.ir.dtypes import BF16, F16, U8, U16, DType
from tilewright.semantic.ir.formulas import Formula
from tilewright.semantic.ir.program import Program
from tilewright.semantic.ir.scaling import Scaling


def unpack_scaled_dots(program: Program, is_native: Callable[[ops.Dot], bool], remarks: list[Remark]) -> bool:
    def expand(op: Op, build: Builder) -> list[Value] | None:
        if not isinstance(op, ops.Dot) or not op.is_scaled or is_native(op):
            return None
        dtype, (left, right) = _common_dtype(op), op.scalings
        a = _scaled(op.a, op.a_scale, left, dtype, build) if op.a_scale and left else build.cast(op.a, dtype)
        if op.b_scale and right:
            b = build.transpose(_scaled(build.transpose(op.b), op.b_scale, right, dtype, build))
        else:
            b = build.cast(op.b, dtype)
        formats = " and ".join(dict.fromkeys(scaling.name.lower() for scaling in op.scalings if scaling))
        text = f"its {formats} numbers are widened to `{dtype}` and scaled in registers, before the MMA"
        remarks.append(Remark(op.span, text, Rewrite.UNPACKED_SCALES))
        return [build.add(ops.Dot(a, b, op.acc, span=op.span)).result]

    return replace_ops(program.body, expand)


def _common_dtype(dot: ops.Dot) -> DType:
    """fp8 converts to `f16` in one instruction, but only `bf16` has the range of a `u8` scale."""
    has_wide_range = BF16 in (dot.a.dtype, dot.b.dtype) or any(x and x.scale_dtype is U8 for x in dot.scalings)
    return BF16 if has_wide_range else F16


def _scaled(x: Value, scale: Value, scaling: Scaling, dtype: DType, build: Builder) -> Value:
    """K is along the rows of `x`."""
    if scaling is Scaling.MXFP8:
        numbers = build.cast(x, dtype)
    else:
        numbers = build.add(ops.Unpack(x, ops.Nibble.FP4, dtype, 1, span=build.span)).result
    factors = build.reshape(_factors(scale, dtype, build), (*scale.shape, 1))
    repeated = build.reshape(build.broadcast(factors, (*scale.shape, scaling.block)), numbers.shape)
    return build.apply(Formula.MUL, numbers, repeated)


def _factors(scale: Value, dtype: DType, build: Builder) -> Value:
    """A `u8` is the exponent field of a `bf16`, except that 0 stands for a denormal, and 255 for NaN."""
    if scale.dtype is not U8:
        return build.apply(Formula.ABS, build.cast(scale, dtype))
    exponent = build.apply(Formula.SHIFT_LEFT, build.cast(scale, U16), BF16.mantissa_bits)
    bits = build.apply(Formula.MAXIMUM, exponent, 1 << BF16.mantissa_bits - 1)
    power = build.add(ops.Elementwise(Formula.BITCAST, (bits,), BF16, span=build.span)).result
    return build.apply(Formula.FMA, power, 0, power)  # Infinity times 0 is NaN.
