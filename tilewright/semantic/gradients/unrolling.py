"""Unrolls short loops that read the same windows, as the passes of a norm do.

Their loads are then one, so its gradient is summed in registers and stored once.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations
from math import prod

from tilewright.semantic.gradients.context import Context, Strategy
from tilewright.semantic.gradients.polynomials import Call, Poly, polynomial
from tilewright.semantic.gradients.stages import Stage, Write
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Op, Value
from tilewright.semantic.ir.formulas import Formula
from tilewright.semantic.ir.ops.values import constant_of

_MOST_ITERATIONS, _MOST_ELEMENTS = 16, 16384
"""The elements are those of a loop's largest tile, over all its iterations."""


def unrolled(cx: Context, stage: Stage, wanted: Sequence[Value]) -> Stage:
    chosen = dict[Op, int]()
    for region in stage.body.regions():
        loops = {op: _windows(op, wanted) for op in region.ops if isinstance(op, ops.Loop)}
        for pair in (x for x in combinations(loops, 2) if x[0].stop is x[1].stop and loops[x[0]] & loops[x[1]]):
            dimension, step = _extent(pair[0])
            limit = dimension.constant or cx.limit_of(dimension)
            count = -(-limit // step) if limit else 0
            if why := _obstacle(pair, count):
                cx.note(pair[1].span, f"an earlier loop reads the same windows, but they are not unrolled: {why}")
            else:
                cx.note(
                    pair[1].span, "it is unrolled with an earlier loop, to load each window once", Strategy.UNROLLING
                )
                cx.require_limit(dimension)
                chosen |= dict.fromkeys(pair, count)
    return replace(stage, body=_Unroller(cx, stage, chosen).b.body, copies=max(chosen.values())) if chosen else stage


def _windows(loop: ops.Loop, wanted: Sequence[Value]) -> set[object]:
    views = (op.view for op in loop.body.walk() if isinstance(op, ops.Load) and not op.view.is_gather)
    return {
        (x.memory, x.shape, *(polynomial(at.origin).substitute({loop.counter: Poly.of(1)}) for at in x.indices))
        for x in views
        if x.memory in wanted
    }


def _extent(loop: ops.Loop) -> tuple[Poly, int]:
    """What it steps through, and by how much."""
    assert loop.stop
    count = polynomial(loop.stop)
    match count.atoms:
        case [Call(formula=Formula.CEIL_DIV) as only] if count == Poly.of(only) and (only.b.constant or 0) > 0:
            return only.a, only.b.constant or 1
    return count, 1


def _obstacle(loops: Sequence[ops.Loop], count: int) -> str | None:
    inner = [op for loop in loops for op in loop.body.walk()]
    if count <= 0 or any(constant_of(loop.leave) is not False for loop in loops):
        return "their length is not that of a dimension"
    if any(isinstance(op, ops.Dot | ops.Loop | ops.CustomGradient) for op in inner):
        return "they have a `dot`, a `custom_gradient` or another loop"
    if count > _MOST_ITERATIONS or count * max(prod(x.shape) for op in inner for x in op.results) > _MOST_ELEMENTS:
        return "all their tiles would not fit the registers"
    return None


class _Unroller:
    """An iteration past the loop's end still runs, but it writes nothing and changes no variable."""

    def __init__(self, cx: Context, stage: Stage, counts: dict[Op, int]) -> None:
        self.b, self._counts, self._renamed = cx.builder(keeps_marks=True), counts, dict[Value, Value]()
        self._is_due: Value | None = None
        self.b.replay(stage.body, self._renamed, self._hook)

    def _hook(self, op: Op) -> Sequence[Value] | None:
        b, renamed = self.b, self._renamed
        if isinstance(op, Write) and self._is_due:
            mask = b.apply(Formula.AND, renamed.get(op.mask, op.mask), self._is_due) if op.mask else self._is_due
            return b.copy(replace(op, mask=b.broadcast(mask, op.view.shape)), renamed)
        if not isinstance(op, ops.Loop) or op not in self._counts:
            return None
        assert op.stop
        stop, *carried = (renamed.get(x, x) for x in (op.stop, *op.initial))
        for index in map(b.constant, range(self._counts[op])):
            self._is_due = is_due = None if b.number(stop) is not None else b.apply(Formula.LT, index, stop)
            renamed.update(zip(op.body.arguments, (index, *carried)))
            following = b.replay(op.body, renamed, self._hook)[1:]
            carried = [b.where(is_due, new, old) if is_due else new for new, old in zip(following, carried)]
        self._is_due = None
        return carried
