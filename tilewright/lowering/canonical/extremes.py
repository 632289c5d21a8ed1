"""Finds the extreme only once for `max(x, axis)` and `argmax(x, axis)`, and likewise for `min` and `argmin`.

`argmax` reduces pairs of an element and its position. Beside a `max`, it becomes a reduction of positions alone:

    top = max(x, axis)
    at = min(where((x == top) | (x != x), positions, LAST), axis)

That takes fewer instructions than one reduction of pairs for both, and no more barriers. It also leaves `max` as it
was, which the pair's element would not: of `-0.0` and `0.0`, `argmax` finds the first, and `max` gives `0.0`.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product

import numpy as np

from tilewright.lang.records import record
from tilewright.layouts.shapes import with_item
from tilewright.lowering.builder import Builder, replace_ops
from tilewright.lowering.remarks import Remark, Rewrite
from tilewright.semantic.ir import numerics, ops, traits
from tilewright.semantic.ir.core import Op, Region, Value
from tilewright.semantic.ir.dataflow import Users, users_in
from tilewright.semantic.ir.formulas import COMPARISONS, Formula
from tilewright.semantic.ir.types import Tile

_EXTREMES = {Formula.MAXIMUM: "max", Formula.MINIMUM: "min"}
_LOGIC = (Formula.AND, Formula.OR, Formula.XOR, Formula.INVERT)


@record
class _Match:
    extreme: ops.Reduce
    search: ops.Reduce
    """The reduction of pairs of a key and its position."""
    formula: Formula

    def remark(self, text: str, applied: Rewrite | None = None) -> Remark:
        name = _EXTREMES[self.formula]
        return Remark(self.search.span, f"`{name}` and `arg{name}` {text}", applied)


def share_extremes(body: Region, remarks: list[Remark]) -> bool:
    """A reduction over several axes is a chain, and sharing one link makes the next two links read one tile."""
    changed = False
    while chosen := _choose(body, refusals := list[Remark]()):
        remarks += [x.remark("share one search for the value", Rewrite.SHARED_EXTREME) for x in chosen]
        changed |= _share(body, chosen)
    remarks += refusals
    return changed


def _choose(body: Region, refusals: list[Remark]) -> list[_Match]:
    """The matches to rewrite, of which no two have an op in common."""
    if not (matches := list(_matches(body))):
        return []
    users, chosen, taken = users_in(body), [], set[Op]()
    # Comparing a tile with its own maximum ties their layouts, and a reduction cannot work in one that mixes bits.
    is_mixed = not all(op.layout.is_permutation for op in body.walk() if isinstance(op, ops.FixLayout))
    for match in matches:
        extreme, search = match.extreme, match.search
        if not (_dominates(extreme, search, body) or _dominates(search, extreme, body)):
            refusals.append(match.remark("each search for the value, as either may run without the other"))
        elif extreme.result.dtype.is_float and _shows_sign(search.results[0], users):
            refusals.append(match.remark("each search for the value, as the zeros that they find may differ in sign"))
        elif is_mixed:
            refusals.append(match.remark("each search for the value, as a layout in the kernel mixes bits by XOR"))
        elif taken.isdisjoint((extreme, search)):
            chosen.append(match)
            taken |= {extreme, search}
    return chosen


def _share(body: Region, matches: list[_Match]) -> bool:
    """Where the search comes first, the extreme moves up to it."""
    searches: dict[Op, _Match] = {match.search: match for match in matches}
    moved = {match.extreme for match in matches if _dominates(match.search, match.extreme, body)}
    for region in list(body.regions()):
        region.ops = [op for op in region.ops if op not in moved]

    def rewrite(op: Op, build: Builder) -> list[Value] | None:
        if (match := searches.get(op)) is None:
            return None
        top = (build.add(match.extreme) if match.extreme in moved else match.extreme).result
        return [top, _first_position(match.search, top, build)]

    return replace_ops(body, rewrite)


def _first_position(search: ops.Reduce, top: Value, build: Builder) -> Value:
    x, positions = search.inputs
    spread = top if top.is_scalar else build.broadcast(build.reshape(top, with_item(x.shape, search.axis, 1)), x.shape)
    found = build.apply(Formula.EQ, x, spread)
    if x.dtype.is_float:
        found = build.apply(Formula.OR, found, build.apply(Formula.NE, x, x))
    offered = build.apply(Formula.WHERE, found, positions, build.constant(positions.dtype.limits[1], positions.dtype))
    arguments, inner = [Value(Tile(positions.dtype)) for _ in range(2)], Builder(search.span)
    least = Region(arguments, inner.ops, [inner.apply(Formula.MINIMUM, *arguments)])
    return build.add(ops.Reduce((offered,), search.axis, least, span=search.span)).result


def _matches(body: Region) -> Iterator[_Match]:
    reductions = [op for op in body.walk() if isinstance(op, ops.Reduce)]
    extremes: dict[tuple[Value, int, Formula], list[ops.Reduce]] = {}
    for op in reductions:
        last = op.combiner.results[0].producer
        if len(op.inputs) == 1 and isinstance(last, ops.Elementwise) and set(last.inputs) == set(op.combiner.arguments):
            extremes.setdefault((op.inputs[0], op.axis, last.formula), []).append(op)
    for search, formula in product(reductions, _EXTREMES):
        if (found := extremes.get((search.inputs[0], search.axis, formula))) and _finds_first(search, formula):
            yield from (_Match(extreme, search, formula) for extreme in found)


def _finds_first(op: ops.Reduce, formula: Formula) -> bool:
    """Whether it reduces pairs to the extreme key, or a NaN, and the least position that has it.

    A combiner that only compares and selects can see nothing but the order of its arguments, so trying each order
    proves what it does.
    """
    if len(op.inputs) != 2 or not op.inputs[1].dtype.is_integer or not _only_compares(op.combiner):
        return False
    keys = [0, 1, *[np.nan] * op.inputs[0].dtype.is_float]
    a, i, b, j = columns = np.array(list(product(keys, [0, 1], repeat=2))).T
    values = {x: column.astype(x.dtype.numpy) for x, column in zip(op.combiner.arguments, columns)}
    for inner in op.combiner.ops:
        assert isinstance(inner, ops.Elementwise)
        values[inner.result] = numerics.evaluate(inner.formula, [values[x] for x in inner.inputs], inner.dtype)
    best = (np.maximum if formula is Formula.MAXIMUM else np.minimum)(a, b)
    position = np.minimum(*(np.where((x == best) | np.isnan(x), at, 1) for x, at in ((a, i), (b, j))))
    found = [values[x].astype(float) for x in op.combiner.results]
    return np.array_equal(found, [best, position], equal_nan=True)


def _only_compares(combiner: Region) -> bool:
    """Keys must meet only keys, and positions only positions."""
    kinds = dict(zip(combiner.arguments, ["key", "position"] * 2))
    for op in combiner.ops:
        if not isinstance(op, ops.Elementwise):
            return False
        kind, *others = {kinds[x] for x in op.inputs[op.formula is Formula.WHERE :]}
        is_logic = op.formula in _LOGIC and kind == "truth"
        if others or not (is_logic or op.formula in (*COMPARISONS, *_EXTREMES, Formula.WHERE)):
            return False
        kinds[op.result] = "truth" if op.formula in COMPARISONS else kind
    return [kinds[x] for x in combiner.results] == ["key", "position"]


def _shows_sign(key: Value, users: Users) -> bool:
    """Whether the sign of a zero could be seen in a result. Moving it, or searching on among such keys, does not."""

    def passes_on(op: Op) -> bool:
        is_search = isinstance(op, ops.Reduce) and any(_finds_first(op, formula) for formula in _EXTREMES)
        return is_search or isinstance(op, traits.Rearranges)

    return not all(op and passes_on(op) and not _shows_sign(op.results[0], users) for op in users[key])


def _dominates(first: Op, second: Op, body: Region) -> bool:
    home = next(region.ops for region in body.regions() if first in region.ops)
    return second in Region([], home[home.index(first) + 1 :]).walk()
