"""Blackwell's tensor memory, and the instructions of the `tcgen05` family."""

from __future__ import annotations

from math import prod

from tilewright.lang.codes import Code
from tilewright.lang.diagnostics import plural
from tilewright.layouts import specs
from tilewright.layouts.instructions.nvidia.descriptors import K_BYTES
from tilewright.layouts.instructions.nvidia.tcgen05 import WIDEST_MMA
from tilewright.layouts.instructions.nvidia.tmem_access import (
    VARIANTS,
    plan_tmem_access,
    register_layout,
    workable_layouts,
)
from tilewright.layouts.shapes import LayoutError, show
from tilewright.layouts.tensor_memory import FULL_ROWS, HALF_ROWS, SCALE_BLOCK, TmemWindow
from tilewright.semantic.checker.arguments import choice, either, expected, static_bool, static_int, static_ints
from tilewright.semantic.checker.arithmetic import boolean
from tilewright.semantic.checker.builtins.asynchronous import barrier_view, multicast_mask
from tilewright.semantic.checker.builtins.constructors import type_argument
from tilewright.semantic.checker.builtins.mma import mma_shape, shared_operand
from tilewright.semantic.checker.builtins.registry import Section
from tilewright.semantic.checker.context import Context
from tilewright.semantic.checker.conversions import materialize
from tilewright.semantic.checker.tmem_views import bound_layout, check_columns, declared_layout, is_tmem, matrix_view
from tilewright.semantic.checker.values import ViewRef, describe, is_tile
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.dtypes import F32
from tilewright.semantic.ir.ops.mma import ACCUMULATORS, fits_tensor_cores
from tilewright.semantic.ir.ops.tcgen05 import column_step
from tilewright.semantic.ir.scaling import Scaling
from tilewright.semantic.ir.types import TmemBuffer
from tilewright.semantic.ir.views import View
from tilewright.targets import Feature

builtin = Section("Tensor memory")


@builtin()
def tmem(cx: Context, type: object, layout: object = None) -> ViewRef:
    """A buffer in the block's tensor memory, with no contents yet: a matrix, or several after leading axes.

    `load` and `store` move windows of it, with 4 warps or a multiple. Its columns are reused by liveness.
    """
    cx.need(Feature.TCGEN05, "`tmem`")
    kind = type_argument(cx, type, layout)
    check_columns(cx, bound := bound_layout(cx, kind))
    op = ops.Tmem(TmemBuffer(kind.dtype, kind.shape), bound if kind.layout else None, span=cx.span)
    return ViewRef.whole(cx.emit(op).result, kind.shape)


@builtin()
def tmem_layout(cx: Context, block: object, col_stride: object = 1) -> specs.Spec:
    """For tensor memory: blocks of `[128, n]` or `[64, n]`, or `[32, 4]` for block scales.

    `col_stride` is the distance between the elements of a row: an `f16` accumulator has 2, so each has its own column.
    """
    with cx.layout_errors():
        return specs.TmemSpec(static_ints(cx, block, "block"), static_int(cx, col_stride, "col_stride", 1, 4))


@builtin()
def tmem_register_layout(
    cx: Context, type: object, layout: object = None, warps: object = None, instruction: object = "32x32b"
) -> specs.Spec:
    """The layout in which `warps` warps, by default those of this code, load or store a matrix of tensor memory.

    `type` is a type such as `f32[128, 64]` or a view, in its written layout or else the default one. `instruction` is
    `"32x32b"`, `"16x64b"`, `"16x128b"`, `"16x256b"`, or `"32x32b_splitn"`, which gives each thread both halves of N.
    """
    if isinstance(type, ViewRef) and layout is None:
        view, bound = matrix_view(cx, type, "type"), declared_layout(cx, type)
        window = TmemWindow(bound, view.shape, view.axes, (range(1),) * len(view.axes))
    else:
        check_columns(cx, bound := bound_layout(cx, type_argument(cx, type, layout)))
        window = TmemWindow.whole(bound)
    cx.check_shape(window.shape, "type")
    count = cx.warps if warps is None else _warp_count(cx, warps)
    variant = choice(cx, instruction, "instruction", (*VARIANTS, "16x32bx2"))
    try:
        plan_tmem_access((found := register_layout(window, count, variant)).canonical(), window)
    except LayoutError as error:
        others = ", ".join(f'`"{name}"`' for name in workable_layouts(window, count))
        message = f"{plural(count, 'warp')} cannot move {show(window.shape)} in `{bound}` by `{variant}`: {error}"
        raise cx.error(Code.LAYOUT, message, help=f"these would work: {others}" if others else None) from None
    return specs.Linear(found.register, found.lane, found.warp)


def _warp_count(cx: Context, warps: object) -> int:
    if (count := static_int(cx, warps, "warps")) not in (4, 8, 16, 32):
        raise cx.error(Code.ARGUMENTS, f"`warps` must be 4, 8, 16 or 32, and is {count}", "warps")
    return count


@builtin()
def tcgen05_mma(
    cx: Context,
    a: object,
    b: object,
    acc: object,
    use_acc: object = True,
    *,
    a_scale: object = None,
    b_scale: object = None,
    pair: object = False,
) -> None:
    """Starts `acc = a @ b`, plus `acc` if `use_acc`. It lasts until a wait sees a later `tcgen05_commit` arrive.

    `acc` is in tensor memory, `b` in shared memory, and `a` in either. `a_scale` and `b_scale`, in tensor memory, have
    a row of block scales for each row of `a` and each column of `b`. With `pair`, a block of even rank multiplies for
    the next block too: each has its own rows of `a` and `acc`, and half of the columns of `b`.
    """
    cx.need(Feature.TCGEN05, "`tcgen05_mma`")
    x = matrix_view(cx, a, "a") if is_tmem(a) else shared_operand(cx, a, "a", " or a `tmem` buffer")
    y = shared_operand(cx, b, "b")
    c, paired = matrix_view(cx, acc, "acc"), static_bool(cx, pair, "pair")
    rows, columns = mma_shape(cx, x.shape, y.shape, batches=False)
    if c.shape != (shape := (rows, columns << paired)):
        raise cx.error(Code.SHAPE, f"the result is {show(shape)}, and `acc` is {show(c.shape)}", "acc")
    scales = () if a_scale is None and b_scale is None else _scales(cx, x, y, c, a_scale, b_scale)
    if not scales and not fits_tensor_cores(x.dtype, y.dtype, c.dtype):
        message = f"`tcgen05_mma` cannot accumulate `{x.dtype}` by `{y.dtype}` in `{c.dtype}`"
        valid = ACCUMULATORS.get(x.dtype)
        help = f"accumulate `{x.dtype}` in {either(valid)}" if valid else f"it takes two of {either([*ACCUMULATORS])}"
        raise cx.error(Code.INSTRUCTION, message, help=help)
    if not scales and not x.dtype.is_float:
        what = f"`tcgen05_mma` of `{x.dtype}`"
        cx.need_target(lambda target: target.has(Feature.TCGEN05_INTEGERS), what, instead="use `dot`")
    row_step = FULL_ROWS if scales or paired or x.in_tmem else HALF_ROWS
    steps = row_step, column_step(rows, x.dtype, bool(scales), paired), K_BYTES // x.dtype.bytes
    if any(extent % step for extent, step in zip((*shape, x.shape[1]), steps)):
        message = "this `tcgen05_mma` needs M, N and K to be multiples of {}, {} and {}, and they are {}, {} and {}"
        raise cx.error(Code.INSTRUCTION, message.format(*steps, *shape, x.shape[1]), help="`dot` takes any extents")
    if paired:
        _check_pair(cx, c, bool(scales))
    if is_tile(adds := boolean(cx, use_acc, "use_acc")):
        raise expected(cx, "a scalar", adds, "use_acc")
    cx.emit(ops.Tcgen05Mma(x, y, c, materialize(cx, adds), scales, paired, span=cx.span))


def _scales(cx: Context, a: View, b: View, acc: View, a_scale: object, b_scale: object) -> tuple[View, ...]:
    views = {"a_scale": matrix_view(cx, a_scale, "a_scale"), "b_scale": matrix_view(cx, b_scale, "b_scale")}
    first, second = (view.dtype for view in views.values())
    if (scaling := Scaling.of(a.dtype, b.dtype, first)) is None or second is not first or acc.dtype is not F32:
        message = f"no format has `{a.dtype}` by `{b.dtype}` into `{acc.dtype}` with scales of `{first}` and `{second}`"
        help = "into `f32`: fp8 with `u8` scales (mxfp8), or fp4 in `u8` with `u8` (mxfp4) or `f8e4m3` scales (nvfp4)"
        raise cx.error(Code.INSTRUCTION, message, help=help)
    if a.in_tmem:
        raise cx.error(Code.INSTRUCTION, "with block scales, `a` must be in shared memory", "a")
    if a.shape[1] % (least := SCALE_BLOCK[1] * scaling.block_bytes):
        message = f"{scaling.name.lower()} needs K to be a multiple of {least} bytes, and it is {a.shape[1]}"
        raise cx.error(Code.INSTRUCTION, message, "a")
    for (name, view), extent in zip(views.items(), acc.shape):
        if view.shape != (shape := (extent, a.shape[1] // scaling.block_bytes)):
            message = f"for {scaling.name.lower()}, `{name}` must be {show(shape)}, and is {show(view.shape)}"
            raise cx.error(Code.SHAPE, message, name)
    return tuple(views.values())


def _check_pair(cx: Context, acc: View, scaled: bool) -> None:
    if (blocks := prod(cx.launch.cluster)) % 2:
        message = f"a cluster of {plural(blocks, 'block')} does not divide into pairs"
        raise cx.error(Code.INSTRUCTION, message, "pair", help="write `launch cluster=2`")
    if scaled:
        raise cx.error(Code.INSTRUCTION, "a pair of blocks cannot use block scales", "pair")
    if acc.shape[1] > WIDEST_MMA:
        message = f"a pair's MMA has at most {WIDEST_MMA} columns, and this has {acc.shape[1]}"
        raise cx.error(Code.INSTRUCTION, message, "acc")


@builtin()
def tcgen05_copy(cx: Context, target: object, source: object) -> None:
    """Starts a copy to tensor memory from shared memory. This role's later `tcgen05_mma`s need not wait for it."""
    cx.need(Feature.TCGEN05, "`tcgen05_copy`")
    tmem_view, smem_view = matrix_view(cx, target, "target"), shared_operand(cx, source, "source")
    if tmem_view.tile != smem_view.tile:
        message = f"a copy cannot change dtype or shape, and this is between {describe(target)} and {describe(source)}"
        raise cx.error(Code.SHAPE, message)
    cx.emit(ops.Tcgen05Copy(tmem_view, smem_view, span=cx.span))


@builtin()
def tcgen05_commit(cx: Context, bar: object, multicast: object = None) -> None:
    """Arrives once, when all this role's earlier `tcgen05_mma`s and `tcgen05_copy`s have ended.

    With `multicast`, as for `tma_load`, it arrives on that barrier in each of those blocks.
    """
    cx.need(Feature.TCGEN05, "`tcgen05_commit`")
    cx.emit(ops.Tcgen05Commit(barrier_view(cx, bar, own=True), multicast_mask(cx, multicast), span=cx.span))
