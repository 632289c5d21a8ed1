"""Loads a tile of indices again for each shape of gather that uses it.

    rows = load(table[at +: 32])
    wide, narrow = load(x[rows, 0 +: 512]), load(x[rows, 512 +: 64])

Each gather spreads the rows over the threads in its own way. A second load of `rows` hits in the cache, whereas a
layout conversion takes shared memory and barriers.
"""

from __future__ import annotations

from collections import defaultdict

from tilewright.layouts.shapes import Shape
from tilewright.lowering.remarks import Remark, Rewrite
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Op, Region, Value, reachable
from tilewright.semantic.ir.ops.memory import Transfer
from tilewright.semantic.ir.types import Tensor


def reload_indices(body: Region, remarks: list[Remark]) -> bool:
    sources = {op.result: op.operands for op in body.walk() if op.rematerializable and op.result.is_tile}
    owners: dict[Op, Shape] = {}
    """The shape that keeps each original load."""
    copies: dict[Shape, dict[Value, Value]] = defaultdict(dict)
    following: dict[Op, list[Op]] = defaultdict(list)
    every = list(body.walk())
    for gather in (op for op in every if isinstance(op, Transfer) and op.view.is_gather):
        shape, mapping = gather.view.shape, copies[gather.view.shape]
        roots = [*(index.origin for index in gather.view.indices), *filter(None, [gather.mask])]
        needed = reachable(roots, sources).difference(mapping)
        for op in (op for op in every if needed.intersection(op.results) and op.results[0].is_tile):
            if isinstance(op, ops.Load):
                is_copied = _is_table(op) and owners.setdefault(op, shape) != shape
            else:
                is_copied = op.results[0] in sources and any(x in mapping for x in op.operands)
            if is_copied:
                following[op].append(op.clone(mapping))
        gather.map_operands(lambda x: mapping.get(x, x) if x in roots else x)  # noqa: B023
    for load in (op for op in following if isinstance(op, ops.Load)):
        text = "loaded once for each shape of gather, to save a layout conversion"
        remarks.append(Remark(load.span, text, Rewrite.RELOADED_INDICES))
    for region in body.regions() if following else ():
        region.ops = [new for op in region.ops for new in (op, *following.get(op, ()))]
    return bool(following)


def _is_table(op: ops.Load) -> bool:
    kind = op.view.memory.type
    return isinstance(kind, Tensor) and not kind.mutable and kind.dtype.is_integer and op.cache != "cv"
