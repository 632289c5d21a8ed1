"""The last kernel of a gradient that was summed in another form: it adds partial sums up, or converts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod

from tilewright.layouts.shapes import next_power_of_two
from tilewright.semantic.gradients.context import NOMINAL_SMS, Context
from tilewright.semantic.gradients.polynomials import Poly, call
from tilewright.semantic.gradients.stages import Stage
from tilewright.semantic.gradients.workspace import load
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.algebra import Algebra
from tilewright.semantic.ir.core import Value
from tilewright.semantic.ir.dtypes import I64
from tilewright.semantic.ir.formulas import Formula
from tilewright.semantic.ir.types import Tile
from tilewright.semantic.ir.views import Index, View

_TILE_ELEMENTS = 4096
_FEWEST_COLUMNS = 32


def elementwise(cx: Context, gradient: Value, doc: str, compute: Callable[[Algebra, View], Value], most: int) -> Stage:
    """A stage whose blocks each compute a tile of the gradient, of at `most` so many elements, given its view."""
    b, extents, sizes = cx.builder(), cx.extents[gradient], list[int]()
    for extent in reversed(extents):
        sizes.insert(0, min(next_power_of_two(cx.estimate(extent)), most // prod(sizes)))
    axes, indices, shape = dict[Value, Poly](), list[Index](), list[int]()
    for extent, size in zip(extents, sizes):
        if (count := call(Formula.CEIL_DIV, extent, size)) != 1:
            axes = {(place := Value(Tile(I64))): count, **axes}
        indices.append(Index(b.constant(0) if count == 1 else b.mul(place, size), len(shape) if size > 1 else None))
        shape += [size] * (size > 1)
    view = cx.view(b, gradient, indices, tuple(shape))
    cx.covered.add(gradient)
    b.emit(ops.Store(view, b.cast(compute(b, view), gradient.dtype), span=b.span))
    return Stage(f"finish_{gradient.name}", doc, axes, b.body, 4)


def like(cx: Context, b: Algebra, tensor: Value, view: View, leading: Sequence[Index] = ()) -> View:
    """The same elements of another tensor, which may have more dimensions in front."""
    return cx.view(b, tensor, [*leading, *view.indices], view.shape)


def conversion(cx: Context, gradient: Value, total: Value) -> Stage:
    doc = f"Rounds `{total.name}`."
    return elementwise(cx, gradient, doc, lambda b, view: load(b, like(cx, b, total, view)), _TILE_ELEMENTS // 2)


def summation(cx: Context, gradient: Value, parts: Value) -> Stage:
    """Adds along the first dimension. A small gradient gets narrow tiles, so that it has blocks enough."""
    count, elements = cx.extents[parts][0], prod(map(cx.estimate, cx.extents[gradient]))
    most = min(max(next_power_of_two(elements // (2 * NOMINAL_SMS)), _FEWEST_COLUMNS), _TILE_ELEMENTS // 2)

    def compute(b: Algebra, view: View) -> Value:
        rows = min(next_power_of_two(cx.estimate(count)), _TILE_ELEMENTS // prod(view.shape))
        windows = [x if x.axis is None else Index(x.origin, x.axis + 1) for x in view.indices]

        def add(step: Value, total: Value) -> list[Value]:
            return [b.add(total, load(b, cx.view(b, parts, [Index(b.mul(step, rows), 0), *windows], total.shape)))]

        steps, zeros = (
            cx.written(b, call(Formula.CEIL_DIV, count, rows)),
            b.constant(0, parts.dtype, (rows, *view.shape)),
        )
        return b.reduce(Formula.ADD, b.repeat(steps, [zeros], add, ["step", "total"])[0], 0)

    return elementwise(cx, gradient, f"Adds up `{parts.name}`.", compute, most)
