"""`matmul`: its checks, its gradients, and the views of its operands as stacks of matrices."""

from __future__ import annotations

from collections.abc import Collection
from itertools import zip_longest
from math import prod
from numbers import Real

import numpy as np

from tilewright.lang.errors import LaunchError
from tilewright.layouts.shapes import Shape, show
from tilewright.library.common.gradients import Framework
from tilewright.library.common.kinds import DTYPE, FLAG, FLOAT, TEXT, choice_of, unwrapped
from tilewright.library.common.launches import Plan
from tilewright.library.common.operands import (
    Array,
    Operand,
    Result,
    Typed,
    as_rows,
    dtype_named,
    info_of,
    item_of,
    merged_stride,
    viewed,
)
from tilewright.library.common.operations import Autocast, Call, Operation, Results
from tilewright.library.matmuls.gradients import EPILOGUE_BACKWARD
from tilewright.library.matmuls.problems import Gemm
from tilewright.library.matmuls.routes import route
from tilewright.library.matmuls.tiling import Tiling
from tilewright.runtime.frameworks.arrays import ArrayInfo
from tilewright.semantic.ir.dtypes import BF16, F8E4M3, F8E5M2, F16, F32, I8, I32, DType

ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "silu")
FLOATS = (F16, BF16, F32)
_FP8 = (F8E4M3, F8E5M2)


def matmul(
    a: Array,
    b: Array,
    *,
    bias: Array | None = None,
    activation: str | None = None,
    scale_a: Array | float | None = None,
    scale_b: Array | float | None = None,
    out_dtype: object = None,
    out: Array | None = None,
    fast_accumulation: bool = False,
    tiling: Tiling | None = None,
) -> Array:
    """`activation(scale_a * scale_b * (a @ b) + bias)`, for any strides. Leading axes broadcast, as in NumPy.

    A scale is a number, or an `f32` array with one element, or one for each row of `a` or column of `b`. With fp8, the
    accumulator is promoted to `f32` every 128 of K, unless `fast_accumulation`. `tiling` overrides the tile model.
    """
    factor = None
    if not (scale_a is scale_b is None or isinstance(a, np.ndarray)):
        scale_a, scale_b = unwrapped(scale_a), unwrapped(scale_b)
    if scale_a is not None and isinstance(scale_a, Real):
        factor, scale_a = float(scale_a), None
    if scale_b is not None and isinstance(scale_b, Real):
        factor, scale_b = float(scale_b) * (1.0 if factor is None else factor), None
    if tiling is not None and not isinstance(tiling, Tiling):
        raise LaunchError(f"`tiling` takes a `tilewright.library.Tiling`, not {tiling!r}")
    options = activation, out_dtype, factor is not None, fast_accumulation, tiling
    return _MATMUL.apply((a, b, scale_a, scale_b, bias, out), options, (1.0 if factor is None else factor,))[0]


class _Matmul(Operation):
    array_names = ("a", "b", "scale_a", "scale_b", "bias", "out")
    optional, differentiable = array_names[2:], ("a", "b", "bias")
    options = {
        "activation": TEXT,
        "out_dtype": DTYPE,
        "has_factor": FLAG,
        "fast_accumulation": FLAG,
        "tiling": choice_of(Tiling),
    }
    scalars = {"factor": FLOAT}
    autocast = Autocast("aten::matmul", ("a", "b"), "lower")

    def results(self, call: Call) -> list[Result]:
        a, b, bias, activation = call.a, call.b, call.bias, call.activation
        a.expect((*FLOATS, *_FP8, I8))
        b.expect(_FP8 if a.dtype.is_fp8 else (a.dtype,))
        if activation is not None and activation not in ACTIVATIONS:
            raise LaunchError(f"`activation` is one of {', '.join(ACTIVATIONS)} or None, not {activation!r}")
        batch, rows, cols = _shapes(a, b)
        if bias:
            bias.expect((*FLOATS, I32) if a.dtype is I8 else FLOATS, cols or (1,))
        scaled = call.has_factor or call.scale_a or call.scale_b
        whole = a.dtype is I8 and not scaled and activation in (None, "relu") and (not bias or bias.dtype is I32)
        usual = I32 if whole else F32 if a.dtype is I8 else BF16 if a.dtype.is_fp8 else a.dtype
        return [(result_dtype(call, usual, (*FLOATS, *_FP8, *[I32] * whole)), (*batch, *rows, *cols))]

    def plan(self, plan: Plan, call: Call) -> None:
        check_apart(call.out, call.a, call.b, call.scale_a, call.scale_b, call.bias)
        a, b, c = _matrices(call.a.info, call.b.info, call.result)
        m, n = c.shape[-2:]
        scales = _scale(call.scale_a, m, (m, 1)), _scale(call.scale_b, n, (1, n))
        statics: dict[str, object] = {"ACTIVATION": call.activation or "identity", "SCALED": bool(call.has_factor)}
        statics |= {name: bool(s and s.shape != (1,)) for name, s in zip(("ROW_SCALES", "COLUMN_SCALES"), scales)}
        epilogue = {"scale_a": scales[0], "scale_b": scales[1], "bias": info_of(call.bias)}
        promote = a.dtype.is_fp8 and not call.fast_accumulation

        def multiply(a: ArrayInfo, b: ArrayInfo, c: ArrayInfo) -> None:
            """Loops over the outer axes of a batch that cannot be flattened to one axis without a copy."""
            if views := _batches(a, b, c, c.shape[:-2], rows_merge=not statics["ROW_SCALES"]):
                with plan.reusing_workspace():
                    route(plan, Gemm(*views, call.factor, epilogue, statics, promote), call.tiling)
                return
            for at in range(c.shape[0]):
                multiply(*(x if len(x.shape) < len(c.shape) else item_of(x, at % x.shape[0]) for x in (a, b, c)))

        multiply(a, b, c)

    def saved(self, call: Call, wanted: Collection[str]) -> Collection[str]:
        """The input of an activation is computed again, except that `relu` tells it by its result."""
        if call.a.dtype not in FLOATS or self.results(call)[0][0] not in FLOATS or call.scale_a or call.scale_b:
            raise LaunchError("matmul has gradients only for f16, bf16 and f32, with no arrays of scales")
        if call.activation not in (None, "relu"):
            return "a", "b", "bias"
        return ["b", *["a"] * ("b" in wanted), *["result"] * bool(call.activation)]

    def backward(self, call: Call, grads: Results, wanted: Collection[str], xp: Framework) -> dict[str, Array]:
        (grad,), a, b, z, found = grads, call.a, call.b, call.result, {}
        if call.activation not in (None, "relu"):
            z = self.again(call, activation=None, out_dtype="f32", tiling=None)[0]
        shapes = a.shape, b.shape
        if len(b.shape) == 1:
            b, grad, z = b[:, None], grad[..., None], None if z is None else z[..., None]
        if len(a.shape) == 1:
            a = a[None] if "b" in wanted else a
            grad, z = grad[..., None, :], None if z is None else z[..., None, :]
        changes = (z is not None or grad.dtype != b.dtype) and ("a" in wanted or "b" in wanted)
        if changes or "bias" in wanted:
            dtypes = b.dtype if changes else None, call.bias.dtype if "bias" in wanted else None
            dz, found["bias"] = EPILOGUE_BACKWARD.apply((grad, z), (call.activation, *dtypes))
            grad = dz if changes else grad

        def product(left: Array, right: Array, shape: Shape, is_transposed: bool = False) -> Array:
            """Sums over the axes along which an operand of this shape was broadcast."""
            left, right = (right.mT, left.mT) if is_transposed else (left, right)
            lead = max(left.ndim, right.ndim) - 2
            own = (1,) * (lead - len(shape[:-2])) + tuple(shape[:-2])
            axes = tuple(axis for axis in range(lead) if own[axis] != grad.shape[axis])
            options = None, "f32" if axes else None, call.has_factor, False, None
            (made,) = self.apply((left, right, None, None, None, None), options, (call.factor,))
            made = made.mT if is_transposed else made
            made = xp.cast(made.sum(axes), dtype_named("b", b.dtype)) if axes else made
            return made if made.ndim == len(shape) and not axes else made.reshape(shape)

        if "a" in wanted:
            found["a"] = product(grad, b.mT, shapes[0])
        if "b" in wanted:
            if b.ndim == 2 and a.ndim > 2:
                a, grad = (x.reshape(prod(x.shape[:-1]), x.shape[-1]) for x in (a, grad))
            found["b"] = product(a.mT, grad, shapes[1], xp.is_column_major(b))
        return found

    def batched(self, call: Call, mapped: Collection[str]) -> dict[str, Array] | None:
        ranks = {name: getattr(call, name).ndim - (name in mapped) for name in "ab"}
        if not {*mapped} <= ranks.keys():
            return None
        if min(ranks.values()) >= 2:
            extra = {name: (None,) * (max(ranks.values()) - ranks[name]) for name in mapped}
            return {name: getattr(call, name)[:, *extra[name]] for name in mapped}
        return {} if "b" not in mapped and ranks["a"] and ranks["b"] <= 2 else None


_MATMUL = _Matmul("matmul")


def result_dtype(call: Call, usual: DType, allowed: tuple[DType, ...]) -> DType:
    asked, out = call.out_dtype, call.out
    dtype = dtype_named("out_dtype", asked) if asked is not None else out.dtype if out else usual
    if dtype not in allowed:
        raise LaunchError(f"the result of this matmul can be {' or '.join(map(str, allowed))}, not {dtype}")
    return dtype


def check_apart(out: Operand | None, *inputs: Operand | None) -> None:
    """Every other overlap is refused for all operations, but they may work in place, which a matmul cannot."""
    for x in inputs:
        if out and x and out.info.address == x.info.address:
            raise LaunchError(f"`out` overlaps `{x.name}`, and a matmul cannot work in place")


def _shapes(a: Typed, b: Typed) -> tuple[Shape, Shape, Shape]:
    """The batch, the rows and the columns of the result. A vector leaves one of the last two empty."""

    def refusal(reason: str) -> LaunchError:
        return LaunchError(f"cannot multiply `a` of shape {show(a.shape)} by `b` of shape {show(b.shape)}: {reason}")

    if not (a.shape and b.shape) or a.shape[-1] != b.shape[-2:][0]:
        raise refusal("the rows of `a` must be as long as the columns of `b`")
    batch = list[int]()
    for left, right in zip_longest(a.shape[:-2][::-1], b.shape[:-2][::-1]):
        is_left = right is None or (left is not None and right == 1)
        if not (is_left or left is None or left == 1 or left == right):
            raise refusal("their leading axes do not broadcast")
        batch.insert(0, left if is_left else right)
    return tuple(batch), a.shape[-2:-1], b.shape[1:][-1:]


def _scale(scale: Operand | None, count: int, matrix: Shape) -> ArrayInfo | None:
    if scale is None:
        return None
    scale.expect((F32,))
    if prod(scale.shape) == 1:
        return viewed(scale.info, (1,), (0,))
    if scale.shape not in ((count,), matrix):
        wanted = f"one element, or the shape {show((count,))} or {show(matrix)}"
        raise LaunchError(f"`{scale.name}` must have {wanted}, and has the shape {show(scale.shape)}")
    return viewed(scale.info, (count,), (scale.info.strides[scale.shape.index(count)],))


def _matrices(a: ArrayInfo, b: ArrayInfo, c: ArrayInfo) -> tuple[ArrayInfo, ArrayInfo, ArrayInfo]:
    """A vector becomes a matrix of one row or column, and `b` is transposed."""

    def with_axis(x: ArrayInfo, at: int) -> ArrayInfo:
        return viewed(x, (*x.shape[:at], 1, *x.shape[at:]), (*x.strides[:at], 0, *x.strides[at:]))

    if len(b.shape) == 1:
        b, c = with_axis(b, 1), with_axis(c, len(c.shape))
    if len(a.shape) == 1:
        a, c = with_axis(a, 0), with_axis(c, len(c.shape) - 1)
    return a, transposed(b), c


def transposed(x: ArrayInfo) -> ArrayInfo:
    return viewed(x, (*x.shape[:-2], *x.shape[:-3:-1]), (*x.strides[:-2], *x.strides[:-3:-1]))


def _batches(
    a: ArrayInfo, b: ArrayInfo, c: ArrayInfo, batch: Shape, rows_merge: bool
) -> tuple[ArrayInfo, ArrayInfo, ArrayInfo] | None:
    """Flattens the batch to one axis, if it can. Many matrices against one become one tall matrix, if they can."""

    def stacked(x: ArrayInfo) -> ArrayInfo | None:
        stride = merged_stride(batch, (0,) * (len(batch) + 2 - len(x.shape)) + x.strides[:-2])
        if stride is None:
            return None
        return viewed(x, (prod(batch) if stride or x is c else 1, *x.shape[-2:]), (stride, *x.strides[-2:]))

    left, right, result = stacked(a), stacked(b), stacked(c)
    if not (left and right and result):
        return None
    tall = as_rows(left), as_rows(result)
    if rows_merge and right.shape[0] == 1 and left.shape[0] == result.shape[0] and tall[0] and tall[1]:
        left, result = (viewed(x, (1, *x.shape), (0, *x.strides)) for x in (tall[0], tall[1]))
    return left, right, result
