"""Removes what nothing needs: repeated scalar arithmetic and redundant bounds."""

from __future__ import annotations

from collections import ChainMap
from dataclasses import replace

from tilewright.semantic.analysis.ranges import Ranges
from tilewright.semantic.ir import ops, traits
from tilewright.semantic.ir.core import Region, Value, field_names, map_items
from tilewright.semantic.ir.views import View


def eliminate_common_scalars(body: Region) -> bool:
    """Common subexpression elimination (CSE) for scalars, so that passes can compare two origins by identity."""
    renamed: dict[Value, Value] = {}

    def visit(region: Region, seen: ChainMap[object, Value]) -> None:
        kept = []
        for op in region.ops:
            op.map_operands(lambda value: renamed.get(value, value))
            if isinstance(op, (ops.Constant, ops.Position, ops.Elementwise)) and op.result.is_scalar:
                fields = (getattr(op, name) for name in field_names(type(op)))
                key = (type(op), *(repr(item) if isinstance(item, float) else item for item in fields))
                if (first := seen.setdefault(key, op.result)) is not op.result:
                    renamed[op.result] = first
                    continue
            for inner in op.regions:
                visit(inner, seen.new_child() if isinstance(op, traits.ControlFlow) else ChainMap())
            kept.append(op)
        region.ops, region.results = kept, [renamed.get(value, value) for value in region.results]

    visit(body, ChainMap())
    return bool(renamed)


def drop_loose_bounds(body: Region, ranges: Ranges) -> None:
    """Forgets a view's own bounds where its window is sure to lie inside them."""

    def tighten(view: View) -> View:
        indices = []
        for index in view.indices:
            origin, reach = ranges[index.origin], 1 if index.axis is None else view.shape[index.axis]
            low = index.low if index.low and ranges[index.low].high > max(origin.low, 0) else None
            high = index.high if index.high and ranges[index.high].low < origin.high + reach else None
            indices.append(replace(index, low=low, high=high))
        return replace(view, indices=tuple(indices))

    for op in body.walk():
        for name in field_names(type(op)):
            if isinstance(getattr(op, name), View):
                setattr(op, name, map_items(getattr(op, name), View, tighten))
