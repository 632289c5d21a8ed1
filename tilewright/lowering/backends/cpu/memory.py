"""Loads and stores. A buffer's bounds are checked just as a tensor's are, so no index can harm the process.

A window that lies wholly in bounds is used where it is. One at an edge goes through scratch memory of the same
layout, so the loop that computes with it is emitted once and has no checks.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import prod

from mlir import ir
from mlir.dialects import arith, memref

from tilewright.lang.records import record
from tilewright.layouts.shapes import Shape
from tilewright.lowering.backends.common.flow import branch
from tilewright.lowering.backends.common.scalars import TRUE, Int, Scalar
from tilewright.lowering.backends.cpu.context import Context, MemRef, emits
from tilewright.lowering.backends.cpu.numbers import from_stored, held_type, stored_type, to_stored
from tilewright.lowering.backends.cpu.tiles import (
    ZERO,
    At,
    Nest,
    ScratchSlot,
    Stored,
    Tile,
    assign,
    index,
    put,
    visit,
    visit_box,
)
from tilewright.lowering.backends.cpu.values import mapped
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Value
from tilewright.semantic.ir.types import Buffer
from tilewright.semantic.ir.views import View


def _buffer(context: Context, kind: Buffer, start_bytes: Int, slots: frozenset[ScratchSlot]) -> MemRef:
    strides = tuple(Int(prod(kind.shape[d + 1 :]), 64) for d in range(len(kind.shape)))
    return MemRef(context.view(kind.dtype, (prod(kind.shape),), start_bytes), ZERO, strides, False, slots, start_bytes)


@emits(ops.Shared)
def _shared(op: ops.Shared, context: Context) -> list[MemRef]:
    slot = context.reserve(op.type.bytes)
    return [_buffer(context, op.type, Int(slot.offset_bytes, 64), frozenset({slot}))]


@emits(ops.Alias)
def _alias(op: ops.Alias, context: Context) -> list[MemRef]:
    whole: MemRef = context.values[op.source.memory]
    start = whole.start_bytes
    assert start is not None
    for at, extent, stride in zip(op.source.indices, op.source.memory.shape, whole.strides):
        if at.axis is None:
            start += context.integer(at.origin).maximum(0).minimum(extent - 1) * stride * op.source.dtype.bytes
    return [_buffer(context, op.type, start, whole.slots)]


def _bounds(view: View, context: Context) -> list[tuple[Int, Int]]:
    """The view's lower and upper bound along each dimension, with 0 <= low <= high <= extent."""
    extents = [context.integer(x) for x in view.extents] or [Int(n, 64) for n in view.memory.shape]
    found = []
    for at, extent in zip(view.indices, extents):
        high = context.integer(at.high).maximum(0).minimum(extent) if at.high else extent
        found.append((context.integer(at.low).maximum(0).minimum(high) if at.low else ZERO, high))
    return found


def locator(view: View, mask: Value | None, context: Context) -> Callable[[Nest, At], tuple[Int, Int]]:
    """Returns a function that gives an element's offset, and whether it is in bounds and unmasked."""
    memory: MemRef = context.values[view.memory]
    bounds = _bounds(view, context)

    def locate(nest: Nest, at: At) -> tuple[Int, Int]:
        offset, wanted = memory.offset, Int.of(nest.read(context[mask], at)) if mask else TRUE
        for where, stride, (low, high) in zip(view.indices, memory.strides, bounds):
            position = Int.of(nest.read(context[where.origin], at)) + (0 if where.axis is None else at[where.axis])
            offset, wanted = offset + position * stride, wanted & (position - low).less(high - low, signed=False)
        return offset, wanted

    return locate


def read_element(view: View, offset: Int, context: Context) -> Scalar:
    return from_stored(memref.load(context.values[view.memory].elements, [index(offset)]), view.dtype)


def write_element(x: Scalar, view: View, offset: Int, context: Context) -> None:
    memref.store(to_stored(x, view.dtype), context.values[view.memory].elements, [index(offset)])


@record
class _Window:
    view: View
    offset: Int
    strides: list[Int]
    """One for each axis of the view."""
    box: list[tuple[Int, Int]]
    """For each axis of the view, the range of positions that are in bounds."""
    whole: Int
    """Whether the whole window is in bounds and no stride is negative, which a memref does not allow."""

    @staticmethod
    def of(view: View, context: Context) -> _Window:
        memory: MemRef = context.values[view.memory]
        offset, whole, present = memory.offset, TRUE, TRUE
        strides, box = [ZERO] * len(view.shape), [(ZERO, Int(1, 64))] * len(view.shape)
        for at, stride, (low, high) in zip(view.indices, memory.strides, _bounds(view, context)):
            size = 1 if at.axis is None else view.shape[at.axis]
            origin = context.integer(at.origin).maximum(-size).minimum(high)  # so that nothing below overflows
            first, last = ((bound - origin).maximum(0).minimum(size) for bound in (low, high))
            offset, whole = offset + origin * stride, whole & (last - first).equals(size)
            if at.axis is None:
                present &= first.less(last)
            else:
                strides[at.axis], box[at.axis], whole = stride, (first, last), whole & ZERO.at_most(stride)
        box[0] = box[0][0], present.choose(box[0][1], ZERO)
        return _Window(view, offset, strides, box, whole)

    @property
    def unit_axis(self) -> int | None:
        return next((axis for axis, stride in enumerate(self.strides) if stride.known == 1), None)

    def visit(self, body: Callable[[At, Int], None]) -> None:
        """Runs the body on each position in bounds and its offset, in the order of memory."""
        order = sorted(range(len(self.box)), key=lambda axis: axis == self.unit_axis)

        def each(nest: Nest, permuted: At) -> None:
            at = tuple(permuted[order.index(axis)] for axis in range(len(order)))
            body(at, sum((position * stride for position, stride in zip(at, self.strides)), self.offset))

        visit_box([self.box[axis] for axis in order], each)

    def in_place(self, context: Context) -> ir.Value:
        return self._strided(context.values[self.view.memory].elements, self.offset, self.strides)

    def stand_in(self, context: Context) -> Stored:
        """Allocates scratch memory with the same memref type as `in_place`, for a window that crosses an edge."""
        shape, unit = self.view.shape, self.unit_axis or 0
        spare = context.allocate(self.view.dtype, (prod(shape),))
        outer: Shape = tuple(1 if axis == unit else n for axis, n in enumerate(shape))
        strides = [Int(prod(outer[axis + 1 :]) * shape[unit], 64) for axis in range(len(shape))]
        return Stored(spare.dtype, shape, self._strided(spare.memory, ZERO, strides), spare.slots, owned=False)

    def _strided(self, elements: ir.Value, offset: Int, strides: Sequence[Int]) -> ir.Value:
        dynamic, shape = ir.ShapedType.get_dynamic_stride_or_offset(), list(self.view.shape)
        static = [1 if axis == self.unit_axis else dynamic for axis in range(len(shape))]
        kind = ir.MemRefType.get(shape, stored_type(self.view.dtype), ir.StridedLayoutAttr.get(dynamic, static))
        steps = [index(stride) for axis, stride in enumerate(strides) if axis != self.unit_axis]
        return memref.reinterpret_cast(kind, elements, [index(offset)], [], steps, [dynamic], shape, static)


def _is_window(view: View) -> bool:
    spanned = all(axis in view.axes or n == 1 for axis, n in enumerate(view.shape))
    return bool(view.shape) and spanned and not view.is_gather


@emits(ops.Load)
def _load(op: ops.Load, context: Context) -> list[Tile]:
    view, other = op.view, context[op.other]
    if not _is_window(view):
        return [_load_elements(op, context)]
    window = _Window.of(view, context)
    borrowed = context.values[view.memory].constant and window.unit_axis is not None
    tile = window.stand_in(context) if borrowed else context.allocate(view.dtype, view.shape)

    def copy(padded: Int) -> list[ir.Value]:
        branch(padded, lambda: assign(tile, other))
        window.visit(lambda at, offset: put(read_element(view, offset, context), tile, at))
        return [tile.memory]

    if borrowed:
        (found,) = branch(window.whole, lambda: [window.in_place(context)], lambda: copy(TRUE), [tile.memory.type])
        tile = replace(tile, memory=found)
    else:
        copy(~window.whole)
    return [mapped(arith.select, [context[op.mask], tile, other], view.dtype) if op.mask else tile]


def _load_elements(op: ops.Load, context: Context) -> Tile:
    view, locate = op.view, locator(op.view, op.mask, context)
    tile = context.allocate(view.dtype, view.shape)

    def each(nest: Nest, at: At) -> None:
        (offset, wanted), other = locate(nest, at), nest.read(context[op.other], at)
        (x,) = branch(wanted, lambda: [read_element(view, offset, context)], lambda: [other], [held_type(view.dtype)])
        put(x, tile, at)

    visit(view.shape, each)
    return tile


@emits(ops.Store)
def _store(op: ops.Store, context: Context) -> None:
    """No tile borrows memory that the kernel writes, so the value cannot change while it is being stored."""
    view, value = op.view, context[op.value]
    if op.mask or not _is_window(view):
        locate = locator(view, op.mask, context)

        def each(nest: Nest, at: At) -> None:
            (offset, wanted), x = locate(nest, at), nest.read(value, at)
            branch(wanted, lambda: write_element(x, view, offset, context))

        visit(view.shape, each)
        return
    window = _Window.of(view, context)

    def copy(tile: Tile) -> None:
        window.visit(lambda at, offset: write_element(Nest().read(tile, at), view, offset, context))

    if window.unit_axis is None or isinstance(value, Stored):
        copy(value)
    else:
        spare = window.stand_in(context)
        (found,) = branch(window.whole, lambda: [window.in_place(context)], lambda: [spare.memory], [spare.memory.type])
        assign(replace(spare, memory=found), value)
        branch(~window.whole, lambda: copy(spare))
