"""Lets TMA copy the windows of a narrowed view, although it knows only the bounds of the tensor.

A window that lies within the view's own bounds needs none of them. So the kernel tests each, and threads copy the few
that an edge cuts.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial, reduce

from tilewright.layouts.shapes import linear_part
from tilewright.lowering.builder import Builder
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Region, Value
from tilewright.semantic.ir.dtypes import BOOL, I64
from tilewright.semantic.ir.formulas import Formula
from tilewright.semantic.ir.types import Tile
from tilewright.semantic.ir.views import View

_PART_BYTES, _LEAST_PART = 8 << 10, 8
"""A producer has registers for the addresses of a few vectors in each thread, so it copies a part at a time."""


def unbounded(view: View) -> View:
    return replace(view, indices=tuple(replace(index, low=None, high=None) for index in view.indices))


def are_whole(views: list[View], build: Builder) -> Value:
    """Whether no bound of these narrowed views cuts their windows, and none starts at a negative index."""
    tests = []
    for view in views:
        for index in view.indices:
            low = build.apply(Formula.MAXIMUM, index.low, 0) if index.low else 0
            tests.append(build.apply(Formula.GE, index.origin, low))
            if index.high:  # The maximum keeps the difference from wrapping.
                reach = 1 if index.axis is None else view.shape[index.axis]
                last = build.apply(Formula.SUB, build.apply(Formula.MAXIMUM, index.high, 0), reach)
                tests.append(build.apply(Formula.LE, index.origin, last))
    return reduce(partial(build.apply, Formula.AND), tests)


def copy_in_parts(slot: View, view: View, contiguous: int | None, build: Builder) -> None:
    """Starts `copy_async`s of a matrix, a few of its rows in memory at a time."""
    axis, inner, at = int(contiguous == 0), Builder(build.span), Value(Tile(I64))
    size, row_bytes = linear_part(view.shape[axis]), view.tile.bytes // view.shape[axis]
    while size > _LEAST_PART and size * row_bytes > _PART_BYTES:
        size //= 2
    target, source = (inner.part(x, axis, at, size) for x in (slot, view))
    inner.add(ops.CopyAsync(target, source, inner.constant(True, BOOL, target.shape), span=build.span))
    body = Region([at], inner.ops, [inner.constant(False, BOOL)])
    start, stop, step = (build.constant(n) for n in (0, view.shape[axis], size))
    build.add(ops.Loop(start, stop, step, (), body, span=build.span))
