"""Views of tensor memory: the checks on their types, loads and stores, and `reinterpret`."""

from __future__ import annotations

from tilewright.lang.codes import Code
from tilewright.lang.diagnostics import plural
from tilewright.layouts.instructions.nvidia.tmem_access import QUARTERS
from tilewright.layouts.shapes import show
from tilewright.layouts.specs import TmemSpec
from tilewright.layouts.tensor_memory import COLUMN_BYTES, TmemLayout, candidate_layouts
from tilewright.semantic.checker.arguments import expected
from tilewright.semantic.checker.context import Context
from tilewright.semantic.checker.values import TileType, ViewRef, spell
from tilewright.semantic.checker.views import is_whole_slab, view_of
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.dtypes import BOOL
from tilewright.semantic.ir.types import TmemBuffer
from tilewright.semantic.ir.views import View

_LARGEST_EXTENT = 1 << 16


def is_tmem(value: object) -> bool:
    return isinstance(value, ViewRef) and value.is_tmem


def bound_layout(cx: Context, kind: TileType) -> TmemLayout:
    """The type's own layout, or else the default one."""
    shape, size = kind.shape, kind.dtype.bytes
    if kind.dtype is BOOL or size > COLUMN_BYTES:
        raise cx.error(Code.DTYPE, f"tensor memory holds numbers of up to 32 bits, not `{kind.dtype}`", "type")
    if not 2 <= len(shape) <= 4 or not 1 <= min(shape) <= max(shape) <= _LARGEST_EXTENT:
        help = "it is a matrix, with at most two leading axes"
        raise cx.error(Code.EXTENT, f"tensor memory cannot have the shape {spell(shape)}", "type", help=help)
    if kind.layout is None:
        if (layout := next(candidate_layouts(shape, size), None)) is None or layout.is_replicated:
            message = f"a matrix in tensor memory has 64 rows times a power of two, and this has {shape[-2]}"
            raise cx.error(Code.EXTENT, message, "type")
        return layout
    if not isinstance(kind.layout, TmemSpec):
        raise expected(cx, "a `tmem_layout`", kind.layout, "layout")
    with cx.layout_errors("layout", f"`{kind.layout}` does not fit `{kind.dtype}{show(shape)}`: "):
        return kind.layout.bind(shape, size)


def check_columns(cx: Context, layout: TmemLayout) -> None:
    """Rejects only buffers too large for any layout. Memory planning reports the others, with a table of buffers."""
    if layout.columns > 16 * (most := cx.chip.tmem_columns):
        message = f"this buffer takes {layout.columns:,} columns of tensor memory, and a block has {most}"
        raise cx.error(Code.TENSOR_MEMORY, message, "type")


def declared_layout(cx: Context, ref: ViewRef) -> TmemLayout:
    op = ref.memory.producer
    assert isinstance(op, (ops.Tmem, ops.TmemAlias))
    return op.layout or bound_layout(cx, TileType(op.type.dtype, op.type.shape))


def matrix_view(cx: Context, value: object, parameter: str) -> View:
    if not isinstance(value, ViewRef) or not value.is_tmem:
        raise expected(cx, "a view of a `tmem` buffer", value, parameter)
    view = view_of(cx, value, parameter)
    if view.is_gather or len(view.shape) != 2 or set(view.axes[-2:]) != {0, 1}:
        message = "tensor memory is used a matrix at a time: a window on its last two axes"
        raise cx.error(Code.INSTRUCTION, message, parameter, help="index any axes before those with scalars")
    return view


def tmem_transfer_view(cx: Context, value: object, **unwanted: object) -> View:
    """The view for a `load` or a `store` of tensor memory, which takes none of the `unwanted` settings."""
    for name, setting in unwanted.items():
        if setting is not None:
            raise cx.error(Code.INSTRUCTION, f"an access to tensor memory takes no `{name}`", name)
    if cx.warps % QUARTERS:
        message = f"a warp reaches only its own 32 lanes of tensor memory, and this code has {plural(cx.warps, 'warp')}"
        raise cx.error(Code.INSTRUCTION, message, help=f"give it `warps={QUARTERS}` or more")
    view = matrix_view(cx, value, "view")
    cx.check_shape(view.shape, "view")
    return view


def reinterpreted(cx: Context, ref: ViewRef, kind: TileType) -> ViewRef:
    source = view_of(cx, ref, "x")
    if len(source.shape) < 2 or not is_whole_slab(ref, source):
        help = "index only its leading axes, with scalars; take windows and transposes afterwards"
        raise cx.error(Code.SHAPE, "only whole matrices of tensor memory can be reinterpreted", "x", help=help)
    old, new = declared_layout(cx, ref), bound_layout(cx, kind)
    if any(layout.is_replicated or layout.col_stride > 1 for layout in (old, new)):
        message = f"`{old}` cannot be seen as `{new}`: both must have `col_stride` 1, and neither hold block scales"
        raise cx.error(Code.LAYOUT, message, "x")
    if new.columns > (room := TmemLayout(source.shape, old.element_bytes, old.block, old.col_stride).columns):
        raise cx.error(Code.SHAPE, f"`{kind}` takes {new.columns:,} columns, and the buffer has {room:,}", "type")
    alias = ops.TmemAlias(source, TmemBuffer(kind.dtype, kind.shape), new, span=cx.span)
    return ViewRef.whole(cx.emit(alias).result, kind.shape)
