"""Builtins that move elements along an axis, or count them."""

from __future__ import annotations

import math

from tilewright.lang.codes import Code
from tilewright.layouts.shapes import is_power_of_two, linear_part, next_power_of_two, powers_below, show, with_item
from tilewright.semantic.checker import tiles
from tilewright.semantic.checker.arguments import axis_argument, static_bool, static_int, tile_argument
from tilewright.semantic.checker.arithmetic import apply, boolean, select
from tilewright.semantic.checker.builtins.reductions import positions
from tilewright.semantic.checker.builtins.registry import Section
from tilewright.semantic.checker.context import Context
from tilewright.semantic.checker.conversions import cast, materialize, typed
from tilewright.semantic.checker.values import Numeric
from tilewright.semantic.ir.core import Value
from tilewright.semantic.ir.dtypes import I64
from tilewright.semantic.ir.formulas import Formula
from tilewright.semantic.ir.ops import Concat, Gather, Histogram, Swap

builtin = Section("Sorting and gathering")


def _integers(cx: Context, value: object, parameter: str) -> Value:
    tile = tile_argument(cx, value, parameter)
    if not tile.dtype.is_integer:
        raise cx.error(Code.DTYPE, f"`{parameter}` must hold integers, and is `{tile.type}`", parameter)
    return materialize(cx, cast(cx, tile, I64))


@builtin(method=True)
def gather(cx: Context, x: object, index: object, axis: object = 0) -> Value:
    """NumPy's `take_along_axis`, within a tile. An index outside the axis gives 0."""
    tile, indices = tile_argument(cx, x), _integers(cx, index, "index")
    at = axis_argument(cx, axis, len(tile.shape))
    pairs = list(zip(with_item(tile.shape, at, 1), indices.shape))
    if len(indices.shape) != len(tile.shape) or any(1 != a != b != 1 for a, b in pairs):
        message = f"indices of {show(indices.shape)} do not fit a tile of {show(tile.shape)} off axis {at}"
        raise cx.error(Code.SHAPE, message, "index", help="the ranks must be equal, and the other extents equal or 1")
    shape = tuple(map(max, pairs))
    operands = tiles.broadcast(cx, tile, with_item(shape, at, tile.shape[at])), tiles.broadcast(cx, indices, shape)
    return cx.emit(Gather(*operands, at, span=cx.span)).result


@builtin(method=True)
def histogram(cx: Context, x: object, bins: object, mask: object = None, *, layout: object = None) -> Value:
    """How many elements equal each of 0 to `bins - 1`, as `i32`. Other values, and those masked off, count nowhere."""
    values, (count,) = _integers(cx, x, "x"), cx.check_shape((static_int(cx, bins, "bins"),), "bins")
    kept = None if mask is None else tiles.broadcast(cx, boolean(cx, mask, "mask"), values.shape, "mask")
    return tiles.fix_layout(cx, cx.emit(Histogram(values, count, kept, span=cx.span)).result, layout)


@builtin(method=True)
def swap(cx: Context, x: object, axis: object, step: object) -> Value:
    """Position `i` along the axis takes the element at `i ^ step`: one stage of a butterfly. `step` is one bit."""
    tile = tile_argument(cx, x)
    at, distance = axis_argument(cx, axis, len(tile.shape)), static_int(cx, step, "step")
    if not is_power_of_two(distance) or distance >= linear_part(tile.shape[at]):
        message = f"`step` must be a power of two whose double divides the extent {tile.shape[at]}"
        raise cx.error(Code.ARGUMENTS, message, "step")
    return cx.emit(Swap(tile, at, distance, span=cx.span)).result


@builtin(method=True)
def sort(cx: Context, x: object, axis: object = -1, *, descending: object = False) -> Value:
    """The values in order along an axis. NaN counts as the greatest."""
    tile = tile_argument(cx, x)
    at = axis_argument(cx, axis, len(tile.shape))
    return _bitonic_sort(cx, tile, at, static_bool(cx, descending, "descending"), tile.shape[at])


@builtin(method=True)
def topk(cx: Context, x: object, k: object, axis: object = -1, *, descending: object = True) -> Value:
    """The `k` greatest values along an axis, the greatest first; or unless `descending`, the `k` least."""
    tile = tile_argument(cx, x)
    at = axis_argument(cx, axis, len(tile.shape))
    (count,) = cx.check_shape((static_int(cx, k, "k", 1, tile.shape[at]),), "k")
    return _bitonic_sort(cx, tile, at, static_bool(cx, descending, "descending"), count)


def _bitonic_sort(cx: Context, x: Value, axis: int, descending: bool, count: int) -> Value:
    """Sorts by a bitonic network, and keeps `count` elements. The axis is padded to a power of two, at the far end."""
    shape = x.shape
    if spare := next_power_of_two(shape[axis]) - shape[axis]:
        least, greatest = (-math.inf, math.nan) if x.dtype.is_float else x.dtype.limits
        padding = tiles.broadcast(
            cx, typed(cx, least if descending else greatest, x.dtype), with_item(shape, axis, spare)
        )
        x = cx.emit(Concat((x, padding), axis, span=cx.span)).result
    position = positions(cx, x.shape, axis)
    for run in powers_below(2 * x.shape[axis], 2):
        for step in reversed(powers_below(run)):
            other = cx.emit(Swap(x, axis, step, span=cx.span)).result
            low, rising = (apply(cx, Formula.EQ, apply(cx, Formula.AND, position, bit), 0) for bit in (step, run))
            keeps_least = apply(cx, Formula.NE if descending else Formula.EQ, low, rising)
            takes = select(cx, keeps_least, _greater(cx, x, other), _greater(cx, other, x))
            x = materialize(cx, select(cx, takes, other, x))
    return tiles.cut(cx, x, [0] * len(shape), with_item(shape, axis, count))


def _greater(cx: Context, a: Value, b: Value) -> Numeric:
    if not a.dtype.is_float:
        return apply(cx, Formula.GT, a, b)
    not_below = apply(cx, Formula.INVERT, apply(cx, Formula.LE, a, b))
    return apply(cx, Formula.AND, not_below, apply(cx, Formula.EQ, b, b))
