"""Loads and stores. The part of a window that is in bounds is a subview, and a load pads the rest."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import reduce
from math import prod

from tilewright.lang.records import record
from tilewright.layouts.shapes import Shape, inverse_order, with_item
from tilewright.lowering.backends.ascend import shapes
from tilewright.lowering.backends.ascend.casts import cast
from tilewright.lowering.backends.ascend.context import Context, emit
from tilewright.lowering.backends.ascend.cube import is_only_an_operand
from tilewright.lowering.backends.ascend.formulas import apply
from tilewright.lowering.backends.ascend.vector_unit import element, through_vector_unit
from tilewright.lowering.backends.ascend.writer import Term, Unsupported, Writer, listed, type_of
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.dtypes import BOOL, I8, I32, I64, DType
from tilewright.semantic.ir.formulas import Formula
from tilewright.semantic.ir.ops.values import constant_of
from tilewright.semantic.ir.views import View

_BLOCK_BYTES = 32
"""The width of a block of columns in the cube unit's layout."""


def stored_dtype(dtype: DType) -> DType:
    return I8 if dtype is BOOL else dtype


def _strided(dtype: DType, extents: Sequence[object], strides: Sequence[object], offset: object = "?") -> str:
    return f"{type_of(dtype, extents, 'memref')[:-1]}, strided<[{listed(strides)}], offset: {offset}>>"


@record
class _Window:
    """Its axes are in the order of memory. A view without a window's axis gets one of extent 1."""

    dtype: DType
    shape: Shape
    starts: list[Term]
    sizes: list[Term]
    """Along each axis, the first position that is in bounds, and how many are."""
    strides: list[object]
    memory: str
    """A memref of the whole shape, from the first element that is in bounds."""

    @property
    def is_cut(self) -> Term:
        return reduce(operator.or_, (size < extent for size, extent in zip(self.sizes, self.shape)))

    @property
    def suits_cube(self) -> bool:
        is_matrix = len(self.shape) == 2 and min(self.shape) > 1 and self.strides[-1] == 1
        return is_matrix and all(start.known == 0 for start in self.starts)

    @property
    def type(self) -> str:
        return _strided(self.dtype, self.shape, self.strides)

    def subview(self, out: Writer, starts: Sequence[Term | int], sizes: Sequence[Term | int]) -> tuple[str, str]:
        """A part of `memory`, and its type."""
        part, extents = shapes.box(starts, sizes)
        kind = _strided(self.dtype, extents, self.strides)
        return out.define(f"memref.subview {self.memory}{part} : {self.type} to {kind}"), kind


def _window(op: ops.Load | ops.Store, context: Context) -> _Window:
    """A scalar mask that is false leaves no element in bounds."""
    view, out, tensor = op.view, context.out, context.tensors[op.view.memory]
    offset = zero = out.constant(0, I64)
    present, axes = context[op.mask] if op.mask and op.mask.is_scalar else out.constant(True, BOOL), []
    for at, extent, stride in zip(view.indices, view.extents, tensor.strides):
        size = 1 if at.axis is None else view.shape[at.axis]
        high = context[at.high].maximum(0).minimum(context[extent]) if at.high else context[extent]
        low = context[at.low].maximum(0).minimum(high) if at.low else zero
        origin, first = context[at.origin], zero
        if at.low or context.ranges[at.origin].low < 0:
            origin = origin.maximum(-size).minimum(high)  # so that nothing below overflows
            first = (low - origin).maximum(0).minimum(size)
        count = (high - origin).maximum(0).minimum(size) - first
        offset += (origin + first) * stride
        if at.axis is None:
            present &= zero < count
        else:
            axes.append((size, first.minimum(size - 1), count, stride))
            context.has_offsets |= first.known != 0
    shape, starts, sizes, strides = map(list, zip(*axes or [(1, zero, zero + 1, zero + 1)]))
    sizes[0] = present.choose(sizes[0], 0)
    steps = [shapes.static_or_unknown(x) for x in strides]
    place = f"offset: [{out.index(offset)}], sizes: {shape}, strides: [{listed(map(shapes.static_or_index, strides))}]"
    types = f"{type_of(tensor.dtype, ['?'], 'memref')} to {_strided(tensor.dtype, shape, steps)}"
    memory = out.define(f"memref.reinterpret_cast {tensor.name} to {place} : {types}")
    return _Window(tensor.dtype, tuple(shape), starts, sizes, steps, memory)


def _axes(op: ops.Load | ops.Store) -> tuple[int, ...]:
    if op.view.box_axes is None:
        kind = "gather" if isinstance(op, ops.Load) else "scatter"
        raise Unsupported(f"`{op.name}` with a tile of indices (a {kind})", "index with scalars and windows, in a loop")
    return op.view.box_axes


def _tile_mask(op: ops.Load | ops.Store, context: Context) -> Term | None:
    return context[op.mask] if op.mask and op.mask.is_tile else None


@emit.register
def _load(op: ops.Load, context: Context) -> list[Term]:
    out, axes, other = context.out, _axes(op), context[op.other]
    window, mask = _window(op, context), _tile_mask(op, context)
    if not op.view.shape and not context.tensors[op.view.memory].is_written:
        return [apply(Formula.CAST, [_scalar(window, apply(Formula.CAST, [other], window.dtype))], op.view.dtype)]
    if op.other.is_tile:
        inside = _from_memory_order(_in_bounds(window, out), op.view, axes)
        mask, padding = inside & mask if mask else inside, out.constant(0, window.dtype)
    else:
        padding = apply(Formula.CAST, [other], window.dtype)
    if op.view.shape and op.result not in context.factors:
        tile = _copied(window, padding)
    elif constant_of(op.other) == 0 and window.suits_cube and len(axes) == 2 and is_only_an_operand(op.result, context):
        tile = _copied(window, padding, spare_columns=_BLOCK_BYTES // window.dtype.bytes)
    else:
        tile = through_vector_unit(_copied(window, padding))
    tile = apply(Formula.CAST, [_from_memory_order(tile, op.view, axes)], op.view.dtype)
    return [mask.choose(tile, other) if mask else tile]


def _scalar(window: _Window, padding: Term) -> Term:
    """A load by the scalar unit, which both kinds of core have. Its cache would miss the kernel's own stores."""
    out, is_cut = padding.out, window.is_cut
    found = Term(out, out.fresh(), window.dtype)
    with out.region(f"{found} = scf.if {is_cut} -> ({found.type}) {{", ""):
        out.write(f"scf.yield {padding.typed}")
    with out.region("} else {"):
        loaded = out.define(f"memref.load {window.memory}[{out.index(0)}] : {window.type}")
        out.write(f"scf.yield {loaded} : {found.type}")
    return found


def _copied(window: _Window, padding: Term, spare_columns: int = 0) -> Term:
    """`cube.py` has the reason for spare columns. They come last in its blocked layout, so they move no element."""
    out, dtype, is_cut = padding.out, window.dtype, window.is_cut
    shape = window.shape if is_cut.known == 0 else (*window.shape[:-1], window.shape[-1] + spare_columns)
    kind = type_of(dtype, shape, "memref")
    buffer = out.define(f"memref.alloc() : {kind}", pure=False)
    if is_cut.known == 0:
        out.write(f"memref.copy {window.memory}, {buffer} : {window.type} to {kind}")
    else:
        with out.region(f"scf.if {is_cut} {{", "} {hivm.unlikely_condition}"):
            out.write(f"linalg.fill ins({padding.typed}) outs({buffer} : {kind})")
        source, source_type = window.subview(out, [0] * len(shape), window.sizes)
        part, extents = shapes.box(window.starts, window.sizes)
        strides = [prod(shape[d + 1 :]) for d in range(len(shape))]
        is_static = all(x.known is not None for x in window.starts)
        offset = sum((x.known or 0) * stride for x, stride in zip(window.starts, strides)) if is_static else "?"
        target_type = _strided(dtype, extents, strides, offset)
        target = out.define(f"memref.subview {buffer}{part} : {kind} to {target_type}")
        out.write(f"memref.copy {source}, {target} : {source_type} to {target_type}")
    # The op's own syntax differs between versions of MLIR, and the generic one does not.
    text = f'"bufferization.to_tensor"({buffer}) <{{restrict, writable}}> : ({kind}) -> {type_of(dtype, shape)}'
    return shapes.sliced(out.term(text, dtype, shape), [0] * len(shape), window.shape)


def _in_bounds(window: _Window, out: Writer) -> Term:
    inside = out.constant(True, BOOL)
    for axis, (extent, start, size) in enumerate(zip(window.shape, window.starts, window.sizes)):
        line = shapes.reshaped(shapes.arange(out, extent), with_item((1,) * len(window.shape), axis, extent))
        at = shapes.broadcast(line, window.shape)
        inside &= (at >= cast(start, I32)) & (at < cast(start + size, I32))
    return inside


def _from_memory_order(tile: Term, view: View, axes: Sequence[int]) -> Term:
    return shapes.permuted(shapes.reshaped(tile, tuple(view.shape[axis] for axis in axes)), inverse_order(axes))


@emit.register
def _store(op: ops.Store, context: Context) -> list[Term]:
    out, axes, value = context.out, _axes(op), context[op.value]
    window, mask = _window(op, context), _tile_mask(op, context)

    def in_memory_order(x: Term) -> Term:
        return cast(shapes.reshaped(shapes.permuted(x, axes), window.shape), stored_dtype(x.dtype))

    is_plain = window.suits_cube and len(axes) == 2 and not mask
    tile = in_memory_order(value if is_plain else through_vector_unit(value))
    if mask:
        context.has_offsets = True
        _store_each(tile, in_memory_order(mask), window, [])
    elif window.is_cut.known == 0:
        _write(out, tile.name, tile.type, window.memory, window.type)
    else:
        part, extents = shapes.box(window.starts, window.sizes)
        kind = type_of(tile.dtype, extents)
        source = out.define(f"tensor.extract_slice {tile}{part} : {tile.type} to {kind}")
        _write(out, source, kind, *window.subview(out, [0] * len(extents), window.sizes))
    return []


def _store_each(tile: Term, mask: Term, window: _Window, at: Sequence[Term]) -> None:
    """Element by element, since the elements that a mask skips may be another block's."""
    out = tile.out
    if len(at) < len(window.shape):
        with out.counting(window.sizes[len(at)]) as position:
            _store_each(tile, mask, window, [*at, position])
        return
    inside, ones = [start + position for start, position in zip(window.starts, at)], (1,) * len(at)
    with out.region(f"scf.if {element(mask, inside).differs(0)} {{"):
        one = element(tile, inside).spread(ones)
        _write(out, one.name, one.type, *window.subview(out, at, ones))


def _write(out: Writer, source: str, source_type: str, target: str, target_type: str) -> None:
    types = f"({source_type}, {target_type}) -> ()"
    out.write(f"bufferization.materialize_in_destination {source} in writable {target} : {types}")
