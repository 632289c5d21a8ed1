"""Matrix multiplication: `dot`, and the explicit MMA instructions."""

from __future__ import annotations

import math
from functools import partial

from tilewright.lang.codes import Code
from tilewright.lang.diagnostics import Label, plural
from tilewright.layouts.shapes import Shape, show
from tilewright.semantic.checker import tiles
from tilewright.semantic.checker.arguments import choice, either, expected, static_int, tile_argument
from tilewright.semantic.checker.arithmetic import apply, select
from tilewright.semantic.checker.block_scales import check_scaled_operands
from tilewright.semantic.checker.builtins.gradients import with_gradient_of
from tilewright.semantic.checker.builtins.registry import Section
from tilewright.semantic.checker.context import Context
from tilewright.semantic.checker.conversions import adopt, cast, common_dtype, is_untyped, materialize, numeric
from tilewright.semantic.checker.values import Numeric, ViewRef, dtype_of, is_tile
from tilewright.semantic.checker.views import view_of
from tilewright.semantic.ir.core import Value
from tilewright.semantic.ir.dtypes import BF16, BOOL, F32, F64, I32, U32, DType
from tilewright.semantic.ir.formulas import Formula
from tilewright.semantic.ir.ops import Dot, Elementwise, Mma, Wgmma, WgmmaWait
from tilewright.semantic.ir.ops.mma import ACCUMULATORS, WARP_ACCUMULATORS, fits_tensor_cores
from tilewright.semantic.ir.views import View
from tilewright.targets import Feature, Target

builtin = Section("Matrix multiplication")
WARPGROUP = 4
_GREATEST_TF32 = (2 - 2.0**-10) * 2.0**127


def mma_shape(cx: Context, a: Shape, b: Shape, batches: bool) -> Shape:
    labels = [Label(cx.span_of(cx.argument_nodes[x]), show(s)) for x, s in zip("ab", (a, b)) if x in cx.argument_nodes]
    if len(a) != len(b) or len(a) < 2 or (len(a) > 2 and not batches):
        message = f"matrix multiplication takes two matrices, and these are {show(a)} and {show(b)}"
        raise cx.error(Code.SHAPE, message, related=labels, help="give a vector a second axis, as in `v[:, None]`")
    if a[-1] != b[-2]:
        message = f"cannot multiply {show(a)} by {show(b)}: {a[-1]} columns do not match {b[-2]} rows"
        help = f"did you mean `{cx.text_of('b', 'b')}.T`?" if a[-1] == b[-1] and len(b) == 2 else None
        raise cx.error(Code.SHAPE, message, related=labels, help=help)
    if any(1 != x != y != 1 for x, y in zip(a[:-2], b[:-2])):
        raise cx.error(Code.SHAPE, f"the leading axes of {show(a)} and {show(b)} differ", related=labels)
    return (*map(max, a[:-2], b[:-2]), a[-2], b[-1])


def _accumulator(cx: Context, acc: object, inputs: DType, shape: Shape, called: str | None = None) -> Value:
    usual = F64 if inputs is F64 else F32 if inputs.is_float else I32
    given = numeric(cx, 0 if acc is None else acc, "acc")
    if is_untyped(cx, given):
        given = adopt(cx, given, usual, "acc")
    dtype = dtype_of(given)
    if dtype.is_float != inputs.is_float or dtype is BOOL or dtype.is_fp8 or (inputs is F64 and dtype is not F64):
        message = f"{called or f'`{inputs}`'} inputs cannot accumulate in `{dtype}`"
        raise cx.error(Code.DTYPE, message, "acc", help=f"make the accumulator `{usual}`")
    if is_tile(given) and given.shape != shape:
        raise cx.error(Code.SHAPE, f"the result is {show(shape)}, and `acc` is {show(given.shape)}", "acc")
    return tiles.broadcast(cx, given, cx.check_shape(shape))


@builtin(method=True)
def dot(
    cx: Context,
    a: object,
    b: object,
    acc: object = None,
    *,
    a_scale: object = None,
    b_scale: object = None,
    precision: object = None,
    layout: object = None,
) -> Value:
    """`acc` plus the matrix product, over the last two axes, of any extents. The compiler picks the instructions.

    Without `acc` it returns `f32`: `i32` for integers, `f64` for `f64`. `f32` inputs keep all their bits unless
    `precision="tf32"`. `precision="fast"` does the same for them, and puts fp8 inputs on the fp8 tensor cores, which
    keep only about 14 bits of each sum: add such a product to an `f32` total every 128 or so along K.
    `precision="tf32x3"` splits each `f32` in two, and gets about 20 bits of each product from three tf32 `dot`s.
    An operand under 2^-100 keeps fewer, as its second part is near the end of the range.
    `"ieee"` and `"f32"` name the default. A `precision` has no effect on the dtypes that it does not name.

    `a_scale` and `b_scale` are block scales, with a row for each row of `a` and each column of `b`. An operand that has
    them is a matrix of fp8 with a `u8` scale for each 32 numbers along K (mxfp8), or of `u8` that hold two fp4 numbers
    along K, with a `u8` scale for each 32 (mxfp4) or an `f8e4m3` scale for each 16 (nvfp4). The other operand may have
    another format, or no scales: it is then `bf16` or fp8, or `f16` beside nvfp4.
    """
    x, y = tile_argument(cx, a, "a"), tile_argument(cx, b, "b")
    if a_scale is not None or b_scale is not None:
        if precision is not None:
            message = "`precision` does not apply to a `dot` with block scales"
            raise cx.error(Code.ARGUMENTS, message, "precision", help="leave it out")
        return tiles.fix_layout(cx, _scaled_dot(cx, x, y, acc, a_scale, b_scale), layout)
    shape = mma_shape(cx, x.shape, y.shape, batches=True)
    if not (x.dtype.is_fp8 and y.dtype.is_fp8):
        if (dtype := common_dtype(cx, (x, y))) is BOOL:
            raise cx.error(Code.DTYPE, "`dot` does not work on `bool`", help="convert with `.to(i8)`")
        x, y = (materialize(cx, adopt(cx, operand, dtype)) for operand in (x, y))
    x, y = (tiles.broadcast(cx, operand, shape[:-2] + operand.shape[-2:]) for operand in (x, y))
    chosen = precision is not None and choice(cx, precision, "precision", ("tf32", "tf32x3", "fast", "ieee", "f32"))
    if chosen == "tf32x3" and x.dtype is F32 and _multiplies(F32, cx.chip):
        product = _in_three_products(cx, x, y, total := _accumulator(cx, acc, F32, shape))
        exact = cx.emit(Dot(x, y, total, span=cx.span)).result
        return tiles.fix_layout(cx, with_gradient_of(cx, product, exact), layout)
    tf32, fast = chosen in ("tf32", "fast") and x.dtype is F32, chosen == "fast" and x.dtype.is_fp8
    op = Dot(x, y, _accumulator(cx, acc, x.dtype, shape), tf32, fast, span=cx.span)
    return tiles.fix_layout(cx, cx.emit(op).result, layout)


def _in_three_products(cx: Context, a: Value, b: Value, acc: Value) -> Value:
    """The two small products are dropped where they are not finite. The large one then has the right infinity."""

    def split(x: Value) -> list[Value]:
        bits = cx.emit(Elementwise(Formula.BITCAST, (x,), U32, span=cx.span)).result
        can_round_up = apply(cx, Formula.LE, apply(cx, Formula.ABS, x), _GREATEST_TF32)
        nearest = select(cx, can_round_up, apply(cx, Formula.ADD, bits, 1 << 12), bits)
        rounded = materialize(cx, apply(cx, Formula.AND, nearest, 0xFFFFE000))
        high = cx.emit(Elementwise(Formula.BITCAST, (rounded,), F32, span=cx.span)).result
        high_or_nan = select(cx, apply(cx, Formula.EQ, x, x), high, math.nan)  # Its payload may be in the low bits.
        return [materialize(cx, part) for part in (high_or_nan, apply(cx, Formula.SUB, x, high))]

    def multiplied(left: Value, right: Value, total: Numeric) -> Value:
        return cx.emit(Dot(left, right, tiles.broadcast(cx, total, acc.shape), tf32=True, span=cx.span)).result

    (high_a, low_a), (high_b, low_b) = split(a), split(b)
    small = multiplied(high_a, low_b, multiplied(low_a, high_b, cast(cx, 0, F64 if acc.dtype is F64 else F32)))
    finite = select(cx, apply(cx, Formula.LT, apply(cx, Formula.ABS, small), math.inf), small, 0)
    return materialize(cx, cast(cx, multiplied(high_a, high_b, apply(cx, Formula.ADD, acc, finite)), acc.dtype))


def _scaled_dot(cx: Context, a: Value, b: Value, acc: object, a_scale: object, b_scale: object) -> Value:
    left = None if a_scale is None else tile_argument(cx, a_scale, "a_scale")
    right = None if b_scale is None else tile_argument(cx, b_scale, "b_scale")
    check_scaled_operands(cx, a, b, left, right)
    total = _accumulator(cx, acc, BF16, (a.shape[0], b.shape[1]), "block-scaled")
    return cx.emit(Dot(a, b, total, a_scale=left, b_scale=right, span=cx.span)).result


def _multiplies(dtype: DType, target: Target) -> bool:
    return dtype.name in target.mma_dtypes


def _instruction(cx: Context, name: str, a: Value | View, b: Value | View, acc: object) -> Value:
    """Checks that the tensor cores take these operands, and returns the accumulator."""
    rows, columns = shape = mma_shape(cx, a.shape, b.shape, batches=False)
    by_warp = name == "mma"
    accumulators = WARP_ACCUMULATORS if by_warp else ACCUMULATORS
    if not fits_tensor_cores(a.dtype, b.dtype, accumulators.get(a.dtype, (F32,))[0], by_warp):
        message = f"`{name}` cannot multiply `{a.dtype}` by `{b.dtype}`"
        raise cx.error(Code.INSTRUCTION, message, help=f"it takes two of {either(list(accumulators))}; `dot` takes any")
    c = _accumulator(cx, acc, a.dtype, shape)
    if not fits_tensor_cores(a.dtype, b.dtype, c.dtype, by_warp):
        message = f"`{name}` accumulates `{a.dtype}` inputs in {either(accumulators[a.dtype])}, not `{c.dtype}`"
        raise cx.error(Code.INSTRUCTION, message, "acc")
    least = cx.chip.warp_mma if by_warp else cx.chip.warpgroup_mma
    if not least.divides(rows, columns, a.shape[1] * a.dtype.bytes):
        unit = f"{least.rows}, {least.columns} and {least.depth_bytes // a.dtype.bytes}"
        message = (
            f"`{name}` needs M, N and K to be multiples of {unit}, and they are {rows}, {columns} and {a.shape[1]}"
        )
        raise cx.error(Code.INSTRUCTION, message, help="`dot` takes any extents")
    instead = "convert both to `i16` and use `dot`" if a.dtype is not b.dtype and a.dtype.is_integer else "use `dot`"
    for dtype in (a.dtype, b.dtype):
        what = f"`{name}` of {'fp8' if dtype.is_fp8 else f'`{dtype}`'}"
        cx.need_target(partial(_multiplies, dtype), what, instead=instead)
    return c


@builtin()
def mma(cx: Context, a: object, b: object, acc: object = None, *, layout: object = None) -> Value:
    """`acc` plus the product of two tiles, on each warp's tensor cores, in fixed layouts. `f32` is read as tf32."""
    x, y = tile_argument(cx, a, "a"), tile_argument(cx, b, "b")
    op = Mma(x, y, _instruction(cx, "mma", x, y, acc), span=cx.span)
    return tiles.fix_layout(cx, cx.emit(op).result, layout)


def shared_operand(cx: Context, value: object, parameter: str, alternative: str = "") -> View:
    if not isinstance(value, ViewRef) or not value.is_buffer:
        raise expected(cx, f"a view of a `shared` buffer{alternative}", value, parameter)
    view = view_of(cx, value, parameter)
    if view.is_gather or view.peer:
        raise cx.error(Code.INSTRUCTION, "the tensor cores read plain windows of this block's buffers", parameter)
    return view


@builtin()
def wgmma(cx: Context, a: object, b: object, acc: object = None, *, layout: object = None) -> Value:
    """Starts `acc + a @ b` on each warpgroup's tensor cores, as one group.

    `b` is a view of a buffer, and `a` a view or a tile. Until a `wgmma_wait` covers it, the result can only be the
    `acc` of another `wgmma`.
    """
    cx.need(Feature.WGMMA, "`wgmma`")
    if cx.warps % WARPGROUP:
        message = f"`wgmma` runs on groups of {WARPGROUP} warps, and this code has {plural(cx.warps, 'warp')}"
        raise cx.error(Code.INSTRUCTION, message, help=f"give it `warps={WARPGROUP}`, or use `mma`")
    x, y = a if is_tile(a) else shared_operand(cx, a, "a", ", or a tile"), shared_operand(cx, b, "b")
    c = tiles.fix_layout(cx, _instruction(cx, "wgmma", x, y, acc), layout)
    return cx.emit(Wgmma(x, y, c, span=cx.span)).result


@builtin()
def wgmma_wait(cx: Context, n: object = 0) -> None:
    """Waits until at most `n` groups are in flight. They finish in order."""
    cx.need(Feature.WGMMA, "`wgmma_wait`")
    cx.emit(WgmmaWait(static_int(cx, n, "n", 0, WgmmaWait.ANY_NUMBER), span=cx.span))
