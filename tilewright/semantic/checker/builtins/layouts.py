"""The layout constructors, and the builtins that take layouts."""

from __future__ import annotations

from typing import Any

from tilewright.lang.codes import Code
from tilewright.layouts import shared_access, specs
from tilewright.layouts.shapes import Shape
from tilewright.semantic.checker import tiles
from tilewright.semantic.checker.arguments import expected, static_bool, static_int, tile_argument
from tilewright.semantic.checker.builtins.registry import Section
from tilewright.semantic.checker.context import Context
from tilewright.semantic.checker.values import TileType
from tilewright.semantic.ir.core import Value
from tilewright.semantic.ir.ops import ConvertLayout
from tilewright.targets import usual_target

builtin = Section("Layouts")
_LARGEST_ENTRY = 1 << 30
_LONGEST_LIST = 32


def _ints(cx: Context, value: object, parameter: str) -> tuple[int, ...]:
    if not isinstance(value, tuple) or len(value) > _LONGEST_LIST:
        raise expected(cx, "a short list of integers", value, parameter)
    return tuple(_int(cx, item, parameter) for item in value)


def _int(cx: Context, value: object, parameter: str) -> int:
    return static_int(cx, value, parameter, -_LARGEST_ENTRY, _LARGEST_ENTRY)


def _lists(cx: Context, value: object, parameter: str) -> Any:
    if not isinstance(value, tuple) or len(value) > _LONGEST_LIST:
        raise expected(cx, "a short list of lists of integers", value, parameter)
    return tuple(_ints(cx, item, parameter) for item in value)


def _make(cx: Context, kind: type[specs.Spec], *fields: object) -> specs.Spec:
    with cx.layout_errors():
        spec = kind(*fields)
    if isinstance(spec, specs.RegisterSpec):
        tiles.check_lanes(cx, spec)
    return spec


@builtin()
def blocked(cx: Context, size_per_thread: object, threads_per_warp: object, warps: object, order: object) -> specs.Spec:
    """Each thread holds a block, lanes and then warps tile those, and the pattern repeats. `order` is fastest first."""
    lists = {"size_per_thread": size_per_thread, "threads_per_warp": threads_per_warp, "warps": warps, "order": order}
    return _make(cx, specs.Blocked, *(_ints(cx, value, name) for name, value in lists.items()))


@builtin()
def sliced(cx: Context, parent: object, dim: object) -> specs.Spec:
    """The layout that remains of `parent` when axis `dim` is reduced."""
    if not isinstance(parent, specs.RegisterSpec):
        raise expected(cx, "a tile's layout", parent, "parent")
    return _make(cx, specs.Sliced, parent, _int(cx, dim, "dim"))


@builtin()
def mma_layout(cx: Context, version: object, warps: object, instr_shape: object) -> specs.Spec:
    """The accumulator of `mma` (version 2) or `wgmma` (version 3)."""
    major = _int(cx, version[0] if isinstance(version, tuple) and version else version, "version")
    return _make(cx, specs.MmaLayout, major, _ints(cx, warps, "warps"), _ints(cx, instr_shape, "instr_shape"))


@builtin()
def mfma_layout(
    cx: Context,
    version: object,
    warps: object,
    instr_shape: object,
    transposed: object = False,
    element_bits: object = 32,
) -> specs.Spec:
    """The accumulator of `mma` on `gfx942` (version 3) or `gfx950` (version 4). `f64` needs `element_bits=64`."""
    shapes = _ints(cx, warps, "warps"), _ints(cx, instr_shape, "instr_shape")
    form = static_bool(cx, transposed, "transposed"), _int(cx, element_bits, "element_bits")
    return _make(cx, specs.MfmaLayout, _int(cx, version, "version"), *shapes, *form)


@builtin()
def wmma_layout(cx: Context, version: object, warps: object, transposed: object = False) -> specs.Spec:
    """The accumulator of `mma` on `gfx1100` (version 1) or `gfx1201` (version 2)."""
    fields = _int(cx, version, "version"), _ints(cx, warps, "warps"), static_bool(cx, transposed, "transposed")
    return _make(cx, specs.WmmaLayout, *fields)


@builtin()
def dot_operand(cx: Context, parent: object, index: object, k_width: object) -> specs.Spec:
    """Operand 0 or 1 of an MMA with the accumulator `parent`, with `k_width` consecutive elements in each thread."""
    if not isinstance(parent, specs.MmaLayout | specs.AmdAccumulator):
        raise expected(cx, "an `mma_layout`, `mfma_layout` or `wmma_layout`", parent, "parent")
    return _make(cx, specs.DotOperand, parent, _int(cx, index, "index"), _int(cx, k_width, "k_width"))


@builtin()
def linear(cx: Context, register: object, lane: object, warp: object) -> specs.Spec:
    """A linear layout, given by its bases: the coordinate of each register, lane and warp bit."""
    bases = _lists(cx, register, "register"), _lists(cx, lane, "lane"), _lists(cx, warp, "warp")
    return _make(cx, specs.Linear, *bases)


@builtin()
def swizzled(cx: Context, vec: object, per_phase: object, max_phase: object, order: object) -> specs.Spec:
    """For a buffer: row `r` has its groups of `vec` elements permuted by XOR with `r // per_phase % max_phase`."""
    sizes = _int(cx, vec, "vec"), _int(cx, per_phase, "per_phase"), _int(cx, max_phase, "max_phase")
    return _make(cx, specs.Swizzled, *sizes, _ints(cx, order, "order"))


@builtin()
def nvmma(cx: Context, swizzle_bytes: object, element_bits: object, transposed: object = False) -> specs.Spec:
    """For a buffer: the swizzle that TMA writes and `wgmma` reads. `transposed` makes columns contiguous."""
    sizes = _int(cx, swizzle_bytes, "swizzle_bytes"), _int(cx, element_bits, "element_bits")
    return _make(cx, specs.Nvmma, *sizes, static_bool(cx, transposed, "transposed"))


@builtin()
def padded(cx: Context, padding: object, order: object) -> specs.Spec:
    """For a buffer: for each `[interval, pad]` of `padding`, `pad` unused elements after every `interval`."""
    return _make(cx, specs.Padded, _lists(cx, padding, "padding"), _ints(cx, order, "order"))


@builtin()
def shared_linear(cx: Context, offset: object, order: object = (), padding: object = ()) -> specs.Spec:
    """For a buffer: the coordinate of each offset bit. What they leave out repeats along `order`, or row-major."""
    fields = _lists(cx, offset, "offset"), _ints(cx, order, "order"), _lists(cx, padding, "padding")
    return _make(cx, specs.SharedLinear, *fields)


@builtin(method=True)
def convert_layout(cx: Context, x: object, layout: object = None, *, assert_trivial: object = False) -> Value:
    """The same tile in another layout, by default an inferred one. With `assert_trivial`, no data may cross threads."""
    op = ConvertLayout(tile_argument(cx, x), static_bool(cx, assert_trivial, "assert_trivial"), span=cx.span)
    return tiles.fix_layout(cx, cx.emit(op).result, layout)


def _shape(cx: Context, shape: object) -> Shape:
    return cx.check_shape(shape.shape if isinstance(shape, TileType) else _ints(cx, shape, "shape"), "shape")


@builtin()
def to_linear_layout(cx: Context, layout: object, shape: object) -> specs.Spec:
    """The `linear` or `shared_linear` layout that maps as this one does on the shape. Its bases are its attributes."""
    if not isinstance(layout, specs.SharedSpec):
        bound = tiles.register_layout(cx, layout, _shape(cx, shape))
        return specs.Linear(bound.register, bound.lane, bound.warp)
    with cx.layout_errors("layout"):
        return specs.SharedLinear(tuple(tiles.shared_layout(cx, layout, _shape(cx, shape)).bases()))


@builtin()
def bank_conflicts(cx: Context, layout: object, shared: object, shape: object, element_bits: object = None) -> int:
    """The extra passes through the banks when such a tile is loaded from such a buffer: 0 is none, 7 is eight-way.

    `shape` may be a type such as `f16[64, 64]`, which also gives `element_bits`.
    """
    if element_bits is None and isinstance(shape, TileType):
        element_bits = 8 * shape.dtype.bytes
    if (bits := static_int(cx, element_bits, "element_bits")) not in (8, 16, 32, 64):
        raise cx.error(Code.ARGUMENTS, "`element_bits` must be 8, 16, 32 or 64", "element_bits")
    extents = _shape(cx, shape)
    bound = tiles.register_layout(cx, layout, extents), tiles.shared_layout(cx, shared, extents, "shared")
    return shared_access.bank_conflicts(*bound, bits // 8, (cx.target or usual_target(bound[0].lanes)).banks)
