"""Checks the operands of a `dot` with block scales."""

from __future__ import annotations

from tilewright.lang.codes import Code
from tilewright.lang.diagnostics import Label
from tilewright.layouts.shapes import show
from tilewright.semantic.checker.context import Context
from tilewright.semantic.ir.core import Value
from tilewright.semantic.ir.dtypes import BF16, F16, U8
from tilewright.semantic.ir.scaling import Scaling

_FORMATS = "the formats are fp8 with `u8` scales (mxfp8), and fp4 in `u8` with `u8` (mxfp4) or `f8e4m3` scales (nvfp4)"


def check_scaled_operands(cx: Context, a: Value, b: Value, a_scale: Value | None, b_scale: Value | None) -> None:
    """At least one of the scales is given."""
    if len(a.shape) != 2 or len(b.shape) != 2:
        message = f"with block scales `dot` takes two matrices, and these are {show(a.shape)} and {show(b.shape)}"
        raise cx.error(Code.SHAPE, message, "a" if len(a.shape) != 2 else "b")
    left = _scaling(cx, "a", a, a_scale) if a_scale else None
    right = _scaling(cx, "b", b, b_scale) if b_scale else None
    if right and not left:
        _check_unscaled(cx, "a", a, right)
    if left and not right:
        _check_unscaled(cx, "b", b, left)
    depth = _common_depth(cx, a, b, left.per_byte if left else 1, right.per_byte if right else 1)
    if a_scale and left:
        _check_scale_shape(cx, "a", a_scale, left, a.shape[0], depth)
    if b_scale and right:
        _check_scale_shape(cx, "b", b_scale, right, b.shape[1], depth)


def _scaling(cx: Context, name: str, operand: Value, scale: Value) -> Scaling:
    if scaling := Scaling.of_operand(operand.dtype, scale.dtype):
        return scaling
    message = f"no format has `{operand.dtype}` elements with `{scale.dtype}` scales"
    culprit = f"{name}_scale" if operand.dtype is U8 or operand.dtype.is_fp8 else name
    raise cx.error(Code.DTYPE, message, culprit, help=_FORMATS)


def _check_unscaled(cx: Context, name: str, operand: Value, other: Scaling) -> None:
    dtype = operand.dtype
    if dtype is BF16 or dtype.is_fp8 or (dtype is F16 and other is Scaling.NVFP4):
        return
    allowed = "`bf16`, `f16` or fp8" if other is Scaling.NVFP4 else "`bf16` or fp8"
    message = f"beside {other.name.lower()}, an operand with no scales must be {allowed}, and `{name}` is `{dtype}`"
    advice = "convert it with `.to(bf16)`"
    if dtype is U8:
        advice = f"if it holds fp4, give it `{name}_scale=`"
    elif dtype is F16:
        advice += f", since `f16` lacks the range of {other.name.lower()}"
    raise cx.error(Code.DTYPE, message, name, help=advice)


def _common_depth(cx: Context, a: Value, b: Value, a_per_byte: int, b_per_byte: int) -> int:
    columns, rows = a.shape[1] * a_per_byte, b.shape[0] * b_per_byte
    if columns == rows:
        return columns
    labels = [
        Label(cx.span_of(cx.argument_nodes[name]), show(x.shape) + ", with two numbers in each byte" * (per_byte > 1))
        for name, x, per_byte in (("a", a, a_per_byte), ("b", b, b_per_byte))
        if name in cx.argument_nodes
    ]
    message = f"cannot multiply {show(a.shape)} by {show(b.shape)}: {columns} columns do not match {rows} rows"
    advice = None
    if columns == b.shape[1] * b_per_byte:
        advice = f"did you mean `{cx.text_of('b', 'b')}.T`?"
    elif max(a_per_byte, b_per_byte) > 1:
        advice = "fp4 is packed along K, so such an `a` is [M, K / 2] and such a `b` is [K / 2, N]"
    raise cx.error(Code.SHAPE, message, related=labels, help=advice)


def _check_scale_shape(cx: Context, name: str, scale: Value, scaling: Scaling, extent: int, depth: int) -> None:
    kind, parameter = scaling.name.lower(), f"{name}_scale"
    if depth % scaling.block:
        raise cx.error(Code.SHAPE, f"{kind} needs K to be a multiple of {scaling.block}, and it is {depth}", name)
    if scale.shape != (shape := (extent, depth // scaling.block)):
        message = f"for {kind}, `{parameter}` must be {show(shape)}, and is {show(scale.shape)}"
        line = "row of `a`" if name == "a" else "column of `b`"
        advice = f"it has a row for each {line}, with one scale for each {scaling.block} numbers along K"
        if scale.shape == shape[::-1]:
            advice = f"did you mean `{cx.text_of(parameter, parameter)}.T`?"
        raise cx.error(Code.SHAPE, message, parameter, help=advice)
