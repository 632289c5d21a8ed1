"""Builtins that make tiles, or give a block's position in the grid."""

from __future__ import annotations

from tilewright.lang.codes import Code
from tilewright.semantic.checker.arguments import dtype_argument, expected, static_int, static_ints
from tilewright.semantic.checker.arithmetic import apply
from tilewright.semantic.checker.builtins.registry import Section
from tilewright.semantic.checker.context import Context
from tilewright.semantic.checker.conversions import convert, numeric
from tilewright.semantic.checker.tiles import broadcast, fix_layout
from tilewright.semantic.checker.values import TileType, dtype_of, shape_of
from tilewright.semantic.ir.core import Value
from tilewright.semantic.ir.dtypes import DType
from tilewright.semantic.ir.formulas import Formula
from tilewright.semantic.ir.ops import Arange, Position, Quantity
from tilewright.targets import Target

builtin = Section("Making tiles, and the block's position")


def type_argument(cx: Context, value: object, layout: object, parameter: str = "type") -> TileType:
    """A type, with the layout that it or the `layout` argument gives."""
    kind = TileType(value, ()) if isinstance(value, DType) else value
    if not isinstance(kind, TileType):
        raise expected(cx, "a type such as `f32[64, 64]`", value, parameter)
    if kind.layout and layout is not None and kind.layout != layout:
        raise cx.error(Code.LAYOUT, f"the type already has the layout `{kind.layout}`", "layout")
    return TileType(kind.dtype, kind.shape, kind.layout or layout)  # type: ignore[arg-type]


@builtin()
def full(cx: Context, type: object, value: object, layout: object = None, *, dtype: object = None) -> object:
    """A tile of a type such as `f32[8, 8]`, with one scalar throughout. A shape and `dtype=` also serve as the type."""
    if isinstance(type, tuple) and dtype is not None:
        type = TileType(dtype_argument(cx, dtype), static_ints(cx, type, "type"))
    kind = type_argument(cx, type, layout)
    x = convert(cx, value, kind.dtype, "value")
    if not kind.shape and kind.layout is None and not shape_of(x):
        return x
    return fix_layout(cx, broadcast(cx, x, cx.check_shape(kind.shape, "type"), "value"), kind.layout)


@builtin()
def zeros(cx: Context, type: object, layout: object = None, *, dtype: object = None) -> object:
    """`full(type, 0)`."""
    return _filled(cx, type, 0, layout, dtype)


@builtin()
def ones(cx: Context, type: object, layout: object = None, *, dtype: object = None) -> object:
    """`full(type, 1)`."""
    return _filled(cx, type, 1, layout, dtype)


@builtin()
def full_like(cx: Context, x: object, value: object, layout: object = None) -> object:
    """`full` with the dtype and shape of `x`."""
    return full(cx, TileType(dtype_of(numeric(cx, x, "x")), shape_of(x)), value, layout)


@builtin()
def zeros_like(cx: Context, x: object, layout: object = None) -> object:
    """`zeros` with the dtype and shape of `x`."""
    return full_like(cx, x, 0, layout)


@builtin()
def arange(cx: Context, n: object, stop: object = None, *, layout: object = None) -> Value:
    """The `i32` tile 0, 1, ... `n - 1`. With `stop`, it is `n`, `n + 1`, ... `stop - 1`. Both are compile-time."""
    first, end = (0, static_int(cx, n, "n")) if stop is None else (static_int(cx, n, "n"), static_int(cx, stop, "stop"))
    (extent,) = cx.check_shape((end - first,), "n" if stop is None else "stop")
    counted = fix_layout(cx, cx.emit(Arange(extent, span=cx.span)).result, layout)
    return apply(cx, Formula.ADD, counted, first) if first else counted  # type: ignore[return-value]


def _filled(cx: Context, type: object, value: int, layout: object, dtype: object) -> object:
    """A dtype may come second, after a shape, as in NumPy."""
    if dtype is None and isinstance(layout, DType):
        layout, dtype = None, layout
    return full(cx, type, value, layout, dtype=dtype)


def _position(cx: Context, quantity: Quantity, axis: object = 0) -> Value:
    return cx.emit(Position(quantity, static_int(cx, axis, "axis", 0, 2), span=cx.span)).result


@builtin()
def program_id(cx: Context, axis: object = 0) -> Value:
    """This block's position along axis 0, 1 or 2 of the grid, as an `i64`."""
    return _position(cx, Quantity.PROGRAM_ID, axis)


@builtin()
def num_programs(cx: Context, axis: object = 0) -> Value:
    """The extent of the grid along an axis, as an `i64`."""
    return _position(cx, Quantity.NUM_PROGRAMS, axis)


@builtin()
def num_sms(cx: Context) -> Value:
    """How many multiprocessors the device has. `launch` and `require` may use it."""
    return _position(cx, Quantity.NUM_SMS)


def _target_of(cx: Context, name: str) -> Target:
    if cx.target is None:
        message = f"`{name}` depends on the target, which is known only in a kernel's body"
        raise cx.error(Code.MISPLACED, message, help="compute the value there, or in a function that the body calls")
    return cx.target


@builtin()
def warp_size(cx: Context) -> int:
    """The lanes of the target's warp, at compile time: 64 on `gfx942` and `gfx950`, and otherwise 32."""
    return _target_of(cx, "warp_size").lanes


@builtin()
def shared_limit(cx: Context) -> int:
    """The bytes of shared memory that a block may have on the target, at compile time. Use it to size tiles."""
    return _target_of(cx, "shared_limit").shared_bytes


@builtin()
def cluster_rank(cx: Context) -> Value:
    """This block's number within its cluster, with axis 0 counting fastest."""
    return _position(cx, Quantity.CLUSTER_RANK)


@builtin()
def role_id(cx: Context) -> Value:
    """Which copy of its role this is, from 0."""
    if cx.role is None:
        raise cx.error(Code.ROLE, "`role_id()` has a meaning only inside a role")
    return _position(cx, Quantity.ROLE_ID)
