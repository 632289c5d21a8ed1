"""A view as source: its bounds, then its indices, then the order of its axes, as in `x[a:b, :][i - a, 0 +: 8]`."""

from __future__ import annotations

from tilewright.layouts.shapes import show
from tilewright.semantic.ir.core import Value
from tilewright.semantic.ir.dtypes import I64
from tilewright.semantic.ir.ops.shapes import Broadcast
from tilewright.semantic.ir.ops.values import constant_of
from tilewright.semantic.ir.printer.scope import Scope
from tilewright.semantic.ir.printer.text import Text, infix
from tilewright.semantic.ir.views import Index, View


def view_text(scope: Scope, view: View) -> Text:
    text = scope.texts[view.memory]
    if view.is_narrowed:
        bounds = (f"{scope.optional(x.low) or ''}:{scope.optional(x.high) or ''}" for x in view.indices)
        text = text.then(f"[{', '.join(bounds)}]")
    gathered = [axis for axis in range(len(view.shape)) if axis not in view.axes]
    if gathered and not view.is_gather:
        text = text.then(f"[{', '.join(str(_as_gather(scope, view, index)) for index in view.indices)}]")
    else:
        text = _indexed(scope, text, view, gathered)
    return scope.call("peer", text, scope.bare(view.peer)) if view.peer else text


def _from_low(scope: Scope, index: Index, origin: Text) -> Text:
    return infix("-", origin, scope.bare(index.low)) if index.low else origin


def _before_spreading(origin: Value, gathered: list[int]) -> Value:
    """A slice of indices that were spread along the view's windows would cut across threads, if compiled again."""
    op = origin.producer
    if isinstance(op, Broadcast) and op.x.is_tile and all(op.x.shape[axis] == op.shape[axis] for axis in gathered):
        return op.x
    return origin


def _indexed(scope: Scope, text: Text, view: View, gathered: list[int]) -> Text:
    items, order = [], list[int]()
    for index, extent in zip(view.indices, view.memory.shape):
        origin = scope.bare(index.origin)
        if index.origin.is_tile:
            if len(gathered) < len(view.shape):
                origin = scope.bare(_before_spreading(index.origin, gathered))
                origin = origin.then(show(":" if axis in gathered else 0 for axis in range(len(view.shape))))
            order += [axis for axis in gathered if axis not in order]
        origin = _from_low(scope, index, origin)
        if index.axis is None:
            items.append(str(origin))
            continue
        whole = constant_of(index.origin) == 0 and view.shape[index.axis] == extent and not (index.low or index.high)
        items.append(":" if whole else f"{origin} +: {view.shape[index.axis]}")
        order.append(index.axis)
    while items and items[-1] == ":" and not view.is_global:
        items.pop()
    text = text.then(show(items)) if items else text
    if order == sorted(order):
        return text
    return text.then(".T") if order == [1, 0] else scope.call("permute", text, show(map(order.index, sorted(order))))


def _as_gather(scope: Scope, view: View, index: Index) -> Text:
    """Only a gather can spell a view with an axis along which it does not move."""
    origin = _from_low(scope, index, scope.typed(index.origin))
    if index.axis is not None:
        spread = show(":" if axis == index.axis else None for axis in range(len(view.shape)))
        origin = infix("+", origin, scope.call("arange", view.shape[index.axis]).then(spread))
    return scope.call("broadcast_to", origin.then(f".to({scope.builtin(I64)})"), show(view.shape))
