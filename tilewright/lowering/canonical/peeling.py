"""Runs the iterations of an MMA loop whose masks are all true in a copy of the loop that has no masks.

`col + arange(128) < S` holds throughout while `col < S - 127`, and `row + arange(64) >= n` once `row >= n`. So the copy
runs between such limits, and the loop itself before and after.
"""

from __future__ import annotations

from collections import Counter
from typing import TypeGuard

from tilewright.lowering.builder import Builder, replace_ops
from tilewright.lowering.canonical.loops import NEAR_OVERFLOW, is_counted, iterations_before
from tilewright.lowering.remarks import Remark, Rewrite
from tilewright.semantic.analysis.affine import defined_in, linear_terms
from tilewright.semantic.analysis.analyses import Analyses
from tilewright.semantic.analysis.ranges import Ranges
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Op, Region, Value, clone_region
from tilewright.semantic.ir.dtypes import BOOL, I64
from tilewright.semantic.ir.formulas import Formula
from tilewright.semantic.ir.ops.mma import has_chosen_mmas
from tilewright.semantic.ir.ops.values import constant_of, formula_of


def peel_masked_iterations(analyses: Analyses, remarks: list[Remark]) -> bool:
    def multiplies(body: Region) -> bool:
        """Arithmetic is what holds up asynchronous MMAs, and AMD's. Beside NVIDIA's `mma`, registers are scarcer."""
        by_warps = analyses.program.target.is_amd and any(
            isinstance(x, ops.Mma) and not x.explicit for x in body.walk()
        )
        return by_warps or has_chosen_mmas(body)

    def peel(op: Op, build: Builder) -> list[Value] | None:
        if not isinstance(op, ops.Loop) or not (comparisons := list(filter(_orders_integer_tiles, op.body.ops))):
            return None
        nested = [inner for inner in op.body.walk() if isinstance(inner, ops.Loop)]
        if not multiplies(op.body) or any(multiplies(inner.body) for inner in nested):
            return None
        if nested or not (op.stop and is_counted(op, analyses.ranges)):
            why = "it holds another loop" if nested else f"it may leave early or count down, or {NEAR_OVERFLOW}"
            remarks.append(Remark(op.span, f"every iteration of the loop keeps its masks: {why}"))
            return None
        inside, masks, low, high = defined_in(op), list[Value](), op.start, op.stop
        for mask in comparisons:
            if not (found := _limit(mask, op.counter, inside, analyses.ranges, build)):
                why = "it is not the counter plus a bounded tile against a bound, or it has an `i64` of any size"
                remarks.append(Remark(mask.span, f"every iteration keeps this mask: {why}"))
                continue
            masks.append(mask.result)
            if found[1]:
                high = build.apply(Formula.MINIMUM, high, found[0])
            else:
                low = build.apply(Formula.MAXIMUM, low, found[0])
        if not masks:
            return None
        text = "the iterations whose masks are true throughout run in a loop without them"
        remarks.append(Remark(op.span, text, Rewrite.MASK_PEELING))
        for either in (x for x in op.body.ops if formula_of(x) is Formula.OR):
            if all(_is_made_of(side, masks) for side in either.operands):
                why = "only the iterations in which both sides of the `|` are true throughout run without any mask"
                remarks.append(Remark(either.span, why))
        parts = [(build.apply(Formula.MINIMUM, low, op.stop), clone_region(op.body, {}))] if low is not op.start else []
        parts += [(high, unmasked := _without(masks, op.body)), *[(op.stop, op.body)] * (high is not op.stop)]
        last: ops.Loop | None = None
        for stop, body in parts:
            start, values = (_resumed(last, build), tuple(last.results)) if last else (op.start, op.initial)
            unroll = op.unroll if body is unmasked else 1
            last = build.add(ops.Loop(start, stop, op.step, values, body, op.stages, unroll, span=op.span))
        return last.results if last else None

    return replace_ops(analyses.program.body, peel)


def _resumed(loop: ops.Loop, build: Builder) -> Value:
    """The first value of the counter that the loop does not run."""
    assert loop.stop is not None
    distance = build.apply(Formula.MUL, iterations_before(loop, loop.stop, build), loop.step)
    return build.apply(Formula.ADD, loop.start, distance)


def _without(masks: list[Value], original: Region) -> Region:
    value_map: dict[Value, Value] = {}
    body = clone_region(original, value_map)
    known = {value_map[mask] for mask in masks}
    replace_ops(body, lambda x, b: [b.constant(True, BOOL, x.result.shape)] if known.intersection(x.results) else None)
    replace_ops(body, _without_mask)
    return body


def _without_mask(op: Op, build: Builder) -> list[Value] | None:
    if isinstance(op, ops.Elementwise) and op.formula is Formula.WHERE and _is_true(op.inputs[0]):
        return [op.inputs[1]] if op.inputs[1].type == op.result.type else None
    return None


def _is_true(mask: Value) -> bool:
    if isinstance(op := mask.producer, (ops.Broadcast, ops.Reshape)) or formula_of(op) is Formula.AND:
        return op is not None and all(map(_is_true, op.operands))
    return constant_of(mask) is True


def _is_made_of(value: Value, masks: list[Value]) -> bool:
    """Whether it is one of the masks, or joins one to others by `&` and `|`."""
    op = value.producer
    if op and (isinstance(op, (ops.Broadcast, ops.Reshape)) or formula_of(op) in (Formula.AND, Formula.OR)):
        return any(_is_made_of(x, masks) for x in op.operands)
    return value in masks


def _orders_integer_tiles(op: Op) -> TypeGuard[ops.Elementwise]:
    ordering = formula_of(op) in (Formula.LT, Formula.LE, Formula.GT, Formula.GE)
    return ordering and op.result.is_tile and op.operands[0].dtype.is_integer


def _limit(
    op: ops.Elementwise, counter: Value, inside: set[Value], ranges: Ranges, build: Builder
) -> tuple[Value, bool] | None:
    """A limit, and whether the comparison is true in every element while the counter is below it, or from it on."""
    small, large = op.inputs if op.formula in (Formula.LT, Formula.LE) else op.inputs[::-1]
    terms = linear_terms([(small, 1), (large, -1)], inside, ranges)
    # Only scalars cancel. One tile may stand for the rows in one term and for the columns in another.
    scalars: Counter[Value] = Counter()
    for x, factor in terms:
        if x.is_scalar:
            scalars[x] += factor
    varying = [(x, n) for x, n in terms if x.is_tile]
    varying += [(x, n) for x, n in scalars.items() if x in inside and x is not counter]
    most = sum(max(n * ranges[x].low, n * ranges[x].high) for x, n in varying)
    if not (slope := scalars[counter]) or most > 1 << 16:
        return None
    bound = build.constant((op.formula in (Formula.LE, Formula.GE)) - most)  # It holds if `slope * counter < bound`.
    for value, factor in scalars.items():
        if value not in inside:
            bound = build.apply(Formula.SUB, bound, build.apply(Formula.MUL, build.cast(value, I64), factor))
    if slope > 0:
        return (bound if slope == 1 else build.apply(Formula.CEIL_DIV, bound, slope)), True
    return build.apply(Formula.ADD, build.apply(Formula.FLOOR_DIV, build.apply(Formula.NEG, bound), -slope), 1), False
