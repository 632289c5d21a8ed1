"""Changing the shape of a tile, and fixing its layout."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from tilewright.lang import limits, syntax
from tilewright.lang.codes import Code
from tilewright.lang.diagnostics import Label, plural
from tilewright.lang.errors import CompileError
from tilewright.lang.records import record
from tilewright.layouts.memory import SharedLayout
from tilewright.layouts.registers import RegisterLayout
from tilewright.layouts.shapes import LayoutError, Shape, show
from tilewright.layouts.specs import RegisterSpec, SharedSpec, TmemSpec
from tilewright.semantic.checker.arguments import expected, static_int
from tilewright.semantic.checker.context import Context, as_operand
from tilewright.semantic.checker.conversions import materialize, number_of, typed
from tilewright.semantic.checker.values import Numeric, dtype_of, is_literal, is_tile, shape_of, spell
from tilewright.semantic.ir.core import Value
from tilewright.semantic.ir.ops import Broadcast, Constant, FixLayout, Permute, Reshape, Slice
from tilewright.semantic.ir.types import Tile
from tilewright.targets import usual_target


@record
class IndexValue:
    """One evaluated index: `first` alone, `first +: second`, or `first:second` with None for a missing bound."""

    node: syntax.Node
    first: object
    second: object = None

    @property
    def is_window(self) -> bool:
        return isinstance(self.node, syntax.Window)

    @property
    def is_slice(self) -> bool:
        return isinstance(self.node, syntax.Slice)

    @property
    def is_new_axis(self) -> bool:
        return self.first is None and not self.is_slice and not self.is_window


def broadcast_shape(cx: Context, operands: Sequence[object], nodes: Sequence[syntax.Node | None] = ()) -> Shape:
    """The shape to which the operands broadcast. `nodes` are their syntax, for the error message."""
    shape: Shape = ()
    for i, x in enumerate(operands):
        if not (other := shape_of(x)) or other == shape:
            continue
        for j, earlier in enumerate(map(shape_of, operands[:i])):
            if earlier and (len(earlier) != len(other) or any(1 != a != b != 1 for a, b in zip(earlier, other))):
                locations = [nodes[k] if k < len(nodes) else None for k in (j, i)]
                raise _no_broadcast(cx, (earlier, other), locations)
        shape = tuple(map(max, shape, other)) if shape else other
    return shape


def _no_broadcast(cx: Context, shapes: Sequence[Shape], nodes: Sequence[syntax.Node | None]) -> CompileError:
    labels = [Label(cx.span_of(node), show(shape)) for node, shape in zip(nodes, shapes) if node]
    message = f"the shapes {show(shapes[0])} and {show(shapes[1])} do not broadcast"
    if len(shapes[0]) == len(shapes[1]):
        return cx.error(Code.BROADCAST, message, related=labels, help="each pair of extents must be equal, or one be 1")
    short = int(len(shapes[1]) < len(shapes[0]))
    node = nodes[short]
    help = _add_axes(as_operand(node, "x"), shapes[short], shapes[1 - short])
    return cx.error(Code.BROADCAST, f"{message}: their ranks differ", related=labels, help=help)


def _add_axes(text: str, short: Shape, long: Shape) -> str:
    spare = len(long) - len(short)
    starts = [i for i in range(spare, -1, -1) if all(1 in (a, b) or a == b for a, b in zip(short, long[i:]))]
    forms = [["None"] * i + [":"] * len(short) + ["None"] * (spare - i) for i in starts[:2] or [spare]]
    return "broadcast is explicit: write " + " or ".join(f"`{text}[{', '.join(form)}]`" for form in forms)


def check_broadcast(cx: Context, old: Shape, shape: Shape, parameter: str | None) -> None:
    if old and (len(old) != len(shape) or any(a not in (1, b) for a, b in zip(old, shape))):
        text = as_operand(cx.argument_nodes.get(parameter or ""), "x")
        help = _add_axes(text, old, shape) if len(old) < len(shape) else None
        wanted = f"the shape {show(shape)}" if shape else "a scalar"
        raise cx.error(Code.BROADCAST, f"a tile of {show(old)} does not broadcast to {wanted}", parameter, help=help)


def broadcast(cx: Context, x: Numeric, shape: Shape, parameter: str | None = None) -> Value:
    """Returns an IR value of exactly that shape."""
    if shape_of(x) == shape:
        return materialize(cx, x)
    check_broadcast(cx, shape_of(x), shape, parameter)
    if isinstance(x, Value):
        return cx.emit(Broadcast(x, shape, span=cx.span)).result
    known = typed(cx, x, dtype_of(x), parameter) if is_literal(x) else x
    return cx.emit(Constant(number_of(known), Tile(dtype_of(known), shape), span=cx.span)).result


def tile_or_scalar(cx: Context, x: Numeric, shape: Shape, parameter: str | None = None) -> Value:
    """Returns an IR value: a scalar stays a scalar, and a tile is broadcast to the shape."""
    return broadcast(cx, x, shape, parameter) if is_tile(x) else materialize(cx, x)


def reshape(cx: Context, x: Numeric, shape: Shape) -> Value:
    if not is_tile(x) or x.shape == shape:
        return broadcast(cx, x, shape)
    return cx.emit(Reshape(x, shape, span=cx.span)).result


def resolve_shape(cx: Context, wanted: Shape, old: Shape) -> Shape:
    """The shape that a reshape means: one extent may be -1."""
    known, shape = prod(n for n in wanted if n != -1), wanted
    if wanted.count(-1) == 1 and known > 0:
        shape = tuple(prod(old) // known if n == -1 else n for n in wanted)
    if prod(shape) != prod(old) or any(n < 1 for n in shape):
        message = f"cannot reshape {show(old)}, with {plural(prod(old), 'element')}, to {spell(wanted)}"
        raise cx.error(Code.SHAPE, message, "shape")
    return shape


def permute(cx: Context, x: Value, order: tuple[int, ...]) -> Value:
    return x if order == tuple(range(len(order))) else cx.emit(Permute(x, order, span=cx.span)).result


def cut(cx: Context, x: Value, starts: Sequence[int], shape: Sequence[int]) -> Value:
    return x if tuple(shape) == x.shape else cx.emit(Slice(x, tuple(starts), tuple(shape), span=cx.span)).result


def static_box(cx: Context, index: IndexValue, extent: int) -> tuple[int, int]:
    """The start and size that a compile-time index takes from an axis of a tile, or of a gather."""
    if isinstance(index.first, Value) or isinstance(index.second, Value):
        instead = "index the tile of positions, and gather with that"
        message = "along an axis that a gather made, an index must be known at compile time"
        raise cx.error(Code.NOT_STATIC, message, index.node, help=instead)
    start = 0 if index.is_slice and index.first is None else static_int(cx, index.first, "an index", at=index.node)
    if index.is_slice:
        size = (extent if index.second is None else static_int(cx, index.second, "an index", at=index.node)) - start
    else:
        size = static_int(cx, index.second, "a window's size", at=index.node) if index.is_window else 1
    if start < 0 or size < 1 or start + size > extent:
        what = f"{spell(start)} +: {spell(size)}" if index.is_slice or index.is_window else spell(start)
        help = "nothing counts from the end" if min(start, start + size) < 0 else None
        raise cx.error(Code.INDEX, f"`{what}` is outside an axis of {extent}", index.node, help=help)
    return start, size


def register_layout(cx: Context, spec: object, shape: Shape) -> RegisterLayout:
    if not isinstance(spec, RegisterSpec):
        raise _wrong_layout(cx, spec, "layout", "a tile", "blocked")
    prefix = f"`{spec}` does not fit a tile of {show(shape)}: "
    check_lanes(cx, spec, "layout", prefix)  # A module's constant was made before the target was known.
    with cx.layout_errors("layout", prefix):
        return spec.bind(shape)


def check_lanes(cx: Context, spec: RegisterSpec, at: str | None = None, prefix: str = "") -> None:
    usual = usual_target(spec.lanes)
    try:
        spec.check_lanes((chip := cx.target or usual).lanes)
    except LayoutError as reason:
        help = f"it suits `--target {usual.name}`, not {chip.name}; `warp_size()` gives the target's lanes"
        raise cx.error(Code.LAYOUT, f"{prefix}{reason}", at, help=help if usual.lanes == spec.lanes else None) from None


def shared_layout(cx: Context, spec: object, shape: Shape, parameter: str = "layout") -> SharedLayout:
    if not isinstance(spec, SharedSpec):
        raise _wrong_layout(cx, spec, parameter, "a buffer", "swizzled")
    with cx.layout_errors(parameter, f"`{spec}` does not fit a buffer of {show(shape)}: "):
        return spec.bind(shape)


def _wrong_layout(cx: Context, spec: object, parameter: str, holder: str, example: str) -> CompileError:
    if not isinstance(spec, (RegisterSpec, SharedSpec, TmemSpec)):
        return expected(cx, "a layout", spec, parameter)
    message = f"`{spec}` cannot lay out {holder}"
    return cx.error(Code.LAYOUT, message, parameter, help=f"{holder} takes a layout such as `{example}(...)`")


def fix_layout(cx: Context, x: Value, spec: object) -> Value:
    """Pins the tile to a layout. If `spec` is None, the tile is returned unchanged."""
    if spec is None:
        return x
    if not x.shape:
        raise cx.error(Code.LAYOUT, "a scalar has no layout: every thread holds it", "layout")
    layout = register_layout(cx, spec, x.shape)
    if layout.warps != cx.warps:
        own = cx.role is not None and cx.role.warps is not None
        owner = f"role `{cx.role.name}`" if cx.role and own else "the kernel"
        message = f"this layout is for {plural(layout.warps, 'warp')}, and {owner} has {cx.warps}"
        help = f"change the layout, or give {'the role' if own else '`launch`'} `warps={layout.warps}`"
        raise cx.error(Code.LAYOUT, message, "layout", str(spec), help=help)
    if layout.size > limits.ELEMENTS_PER_THREAD:
        message = f"each thread would hold {layout.size:,} elements, and the limit is {limits.ELEMENTS_PER_THREAD:,}"
        raise cx.error(Code.LIMIT, message, "layout")
    return cx.emit(FixLayout(x, layout.canonical(), str(spec), span=cx.span)).result
