"""Joins two branches in a row on one condition, so that an analysis sees only the paths that can be taken.

    if done: A          if done: A
    if not done: B      else: B

`break`, `continue` and `return` leave such pairs, as what follows them is under a guard.
"""

from __future__ import annotations

from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Op, Region
from tilewright.semantic.ir.dataflow import used_values
from tilewright.semantic.ir.formulas import Formula


def join_guards(body: Region) -> bool:
    """Returns whether it changed anything."""
    changed = False
    for region in list(body.regions())[::-1]:
        kept: list[Op] = []
        for op in region.ops:
            if isinstance(op, ops.If) and (at := _partner(op, kept)) is not None:
                first, changed = kept.pop(at), True
                assert isinstance(first, ops.If)
                _absorb(first, op, region)
            kept.append(op)
        region.ops = kept
    return changed


def _partner(second: ops.If, before: list[Op]) -> int | None:
    """The index of an earlier branch to join with. Only scalar arithmetic not using its results may be between."""
    for at in reversed(range(len(before))):
        if isinstance(first := before[at], ops.If):
            between = {value for op in before[at + 1 :] for value in op.operands}
            related = first.condition is second.condition or _are_opposite(first, second)
            return at if related and between.isdisjoint(first.results) else None
        if not (first.pure and all(value.is_scalar for value in (*first.operands, *first.results))):
            break
    return None


def _are_opposite(first: ops.If, second: ops.If) -> bool:
    negations = ((x.condition.producer, y.condition) for x, y in ((first, second), (second, first)))
    return any(
        isinstance(op, ops.Elementwise) and op.formula is Formula.INVERT and op.inputs[0] is x for op, x in negations
    )


def _absorb(first: ops.If, second: ops.If, parent: Region) -> None:
    sides = first.regions if first.condition is second.condition else first.regions[::-1]
    for early, late in zip(sides, second.regions):
        late.substitute(dict(zip(first.results, early.results)))
    used = used_values(parent)
    wanted = [i for i, value in enumerate(first.results) if value in used]
    for early, late in zip(sides, second.regions):
        late.ops[:0] = early.ops
        late.results += [early.results[i] for i in wanted]
    for i in wanted:
        first.results[i].producer = second
        second.results.append(first.results[i])
