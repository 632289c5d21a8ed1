"""Peels and unrolls loops, and sinks scalar arithmetic below them."""

from __future__ import annotations

from collections import Counter
from typing import TypeGuard

from tilewright.lowering.builder import Builder, replace_ops
from tilewright.lowering.remarks import Remark, Rewrite
from tilewright.semantic.analysis.analyses import Analyses
from tilewright.semantic.analysis.ranges import Ranges
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Op, Region, Value, captured, clone_region
from tilewright.semantic.ir.dtypes import BOOL, I64
from tilewright.semantic.ir.formulas import Formula
from tilewright.semantic.ir.ops.values import constant_of, formula_of

_SAFE = 1 << 60
"""Sums of a few values within this cannot wrap."""
_MOST_TERMS = 32


def is_counted(loop: ops.Loop, ranges: Ranges) -> bool:
    """Whether the loop counts up to a bound, never leaves early, and keeps its counter far from overflow."""
    if loop.stop is None or constant_of(loop.leave) is not False or ranges[loop.step].low <= 0:
        return False
    return all(ranges[x].low > -_SAFE and ranges[x].high < _SAFE for x in (loop.start, loop.stop, loop.step))


def peel_masked_iterations(analyses: Analyses, remarks: list[Remark]) -> bool:
    """Peels the first iterations of an MMA loop, whose masks are all true, into a copy of the loop with no masks.

    `col + arange(128) < S` holds throughout while `col < S - 127`. So that copy runs up to there, and the loop itself
    runs the rest.
    """

    def peel(op: Op, build: Builder) -> list[Value] | None:
        if not isinstance(op, ops.Loop) or not (comparisons := list(filter(_orders_integer_tiles, op.body.ops))):
            return None
        inner = list(op.body.walk())
        if not any(isinstance(x, ops.Wgmma) and not x.explicit for x in inner):
            return None
        ranges = analyses.ranges
        if not (op.stop and is_counted(op, ranges)) or any(isinstance(x, ops.Loop) for x in inner):
            text = "every iteration keeps its masks: the loop may leave early, count down, or hold another loop"
            remarks.append(Remark(op.span, text))
            return None
        inside, split, masks = {*op.body.arguments, *(value for x in inner for value in x.results)}, op.stop, []
        for mask in comparisons:
            if limit := _holds_below(mask, op.counter, inside, ranges, build):
                split = build.apply(Formula.MINIMUM, split, limit)
                masks.append(mask.result)
            else:
                text = "every iteration keeps this mask: it is not the counter, plus a bounded tile, below a bound"
                remarks.append(Remark(mask.span, text))
        if not masks:
            return None
        value_map: dict[Value, Value] = {}
        body = clone_region(op.body, value_map)
        first = ops.Loop(op.start, split, op.step, op.initial, body, unroll=op.unroll, span=op.span)
        known = {value_map[mask] for mask in masks}
        replace_ops(
            first.body, lambda x, b: [b.constant(True, BOOL, x.result.shape)] if known.intersection(x.results) else None
        )
        replace_ops(first.body, _without_mask)
        resume = build.apply(Formula.ADD, op.start, build.apply(Formula.MUL, _iterations(op, split, build), op.step))
        text = "the iterations whose masks are true throughout run in a loop without them"
        remarks.append(Remark(op.span, text, Rewrite.MASK_PEELING))
        peeled = tuple(build.add(first).results)
        return build.add(ops.Loop(resume, op.stop, op.step, peeled, op.body, span=op.span)).results

    return replace_ops(analyses.program.body, peel)


def _iterations(loop: ops.Loop, stop: Value, build: Builder) -> Value:
    """How many iterations a counted loop runs before its counter reaches `stop`."""
    distance = build.apply(Formula.SUB, stop, loop.start)
    return build.apply(Formula.MAXIMUM, build.apply(Formula.CEIL_DIV, distance, loop.step), 0)


def _without_mask(op: Op, build: Builder) -> list[Value] | None:
    if isinstance(op, ops.Elementwise) and op.formula is Formula.WHERE and _is_true(op.inputs[0]):
        return [op.inputs[1]] if op.inputs[1].type == op.result.type else None
    return None


def _is_true(mask: Value) -> bool:
    if isinstance(op := mask.producer, (ops.Broadcast, ops.Reshape)) or formula_of(op) is Formula.AND:
        return op is not None and all(map(_is_true, op.operands))
    return constant_of(mask) is True


def _orders_integer_tiles(op: Op) -> TypeGuard[ops.Elementwise]:
    ordering = formula_of(op) in (Formula.LT, Formula.LE, Formula.GT, Formula.GE)
    return ordering and op.result.is_tile and op.operands[0].dtype.is_integer


def _holds_below(
    op: ops.Elementwise, counter: Value, inside: set[Value], ranges: Ranges, build: Builder
) -> Value | None:
    """Returns a limit such that the comparison is true in every element while the counter is below it, or None."""
    small, large = op.inputs if op.formula in (Formula.LT, Formula.LE) else op.inputs[::-1]
    if not (terms := _terms_of_difference(small, large, inside, ranges)):
        return None
    # Only scalars cancel. One tile may stand for the rows in one term and for the columns in another.
    scalars: Counter[Value] = Counter()
    for x, sign in terms:
        if x.is_scalar:
            scalars[x] += sign
    if scalars.pop(counter, 0) != 1:
        return None
    varying = [(x, sign) for x, sign in terms if x.is_tile] + [(x, n) for x, n in scalars.items() if x in inside]
    most = sum(max(n * ranges[x].low, n * ranges[x].high) for x, n in varying)
    if most > 1 << 16:
        return None
    limit = build.constant((op.formula in (Formula.LE, Formula.GE)) - most)
    for value, factor in scalars.items():
        if value not in inside:
            limit = build.apply(Formula.SUB, limit, build.apply(Formula.MUL, build.cast(value, I64), factor))
    return limit


def _terms_of_difference(left: Value, right: Value, inside: set[Value], ranges: Ranges) -> list[tuple[Value, int]]:
    """`left - right` as a list of signed terms. It is empty if they are so many or so large that their sum may wrap."""
    terms, wanted = list[tuple[Value, int]](), [(left, 1), (right, -1)]
    while wanted and len(terms) + len(wanted) <= _MOST_TERMS:
        value, sign = wanted.pop()
        if parts := _summands(value, ranges) if value.is_tile or value in inside else None:
            wanted += [(part, sign * factor) for part, factor in parts]
        else:
            terms.append((value, sign))
    small = all(max(-ranges[x].low, ranges[x].high) < _SAFE // _MOST_TERMS for x, _ in terms)
    return terms if small and not wanted else []


def _summands(value: Value, ranges: Ranges) -> list[tuple[Value, int]] | None:
    """The signed terms that a value is the sum of. Broadcasts and reshapes are ignored, so positions are lost."""
    match op := value.producer:
        case ops.Broadcast() | ops.Reshape() | ops.FixLayout():
            return [(op.x, 1)]
        case ops.Elementwise(formula=Formula.CAST, inputs=(x,)) if x.dtype.is_integer and ranges[x].fits(op.dtype):
            return [(x, 1)]
        case ops.Elementwise(formula=Formula.ADD | Formula.SUB, inputs=(x, y)) if op.dtype is I64:
            return [(x, 1), (y, 1 if op.formula is Formula.ADD else -1)]
    return None


def unroll_loops(analyses: Analyses, remarks: list[Remark]) -> bool:
    """Unrolls as `range(..., unroll=)` asks, into an unrolled loop and a remainder loop."""

    def unroll(op: Op, build: Builder) -> list[Value] | None:
        if not isinstance(op, ops.Loop) or op.unroll == 1:
            return None
        count, op.unroll, ranges = op.unroll, 1, analyses.ranges
        if not (op.stop and is_counted(op, ranges) and ranges[op.step].high * count < _SAFE):
            text = "not unrolled: it may leave early, count down, or count near the end of `i64`"
            remarks.append(Remark(op.span, text))
            return None
        remarks.append(Remark(op.span, f"unrolled {count} times", Rewrite.UNROLL))
        rounds = build.apply(Formula.FLOOR_DIV, _iterations(op, op.stop, build), count)
        stride = build.apply(Formula.MUL, op.step, count)
        resume = build.apply(Formula.ADD, op.start, build.apply(Formula.MUL, rounds, stride))
        inner, arguments = Builder(op.span), [Value(value.type, value.name) for value in op.body.arguments]
        carried = arguments[1:]
        for i in range(count):
            counter = inner.apply(Formula.ADD, arguments[0], inner.apply(Formula.MUL, op.step, i))
            value_map = dict(zip(op.body.arguments, (counter, *carried)))
            inner.ops += [each.clone(value_map) for each in op.body.ops]
            carried = [value_map.get(value, value) for value in op.body.results[1:]]
        region = Region(arguments, inner.ops, [inner.constant(False, BOOL), *carried])
        first = build.add(ops.Loop(op.start, resume, stride, op.initial, region, span=op.span))
        return build.add(ops.Loop(resume, op.stop, op.step, tuple(first.results), op.body, span=op.span)).results

    body = analyses.program.body
    asked = any(isinstance(op, ops.Loop) and op.unroll != 1 for op in body.walk())
    replace_ops(body, unroll, inner_first=True)
    return asked  # A loop that cannot be unrolled changes too: it loses its request.


def sink_scalars(body: Region) -> bool:
    """Sinks the scalar arithmetic that an MMA loop does not need to just after that loop.

    There it overlaps the last MMAs, whereas before the loop it would leave the tensor cores idle.
    """
    changed = False
    for region in list(body.regions()):
        loops = [i for i, op in enumerate(region.ops) if isinstance(op, ops.Loop) and _issues_wgmma(op)]
        if len(loops) != 1:
            continue
        loop, kept, delayed = region.ops[loops[0]], list[Op](), list[Op]()
        needed = {*loop.operands, *captured(loop.regions[0])}
        for op in reversed(region.ops[: loops[0]]):
            movable = isinstance(op, (ops.Elementwise, ops.Assume)) and all(x.is_scalar for x in op.operands)
            if movable and needed.isdisjoint(op.results):
                delayed.append(op)
            else:
                kept.append(op)
                needed.update(op.operands, *map(captured, op.regions))
        region.ops = [*reversed(kept), loop, *reversed(delayed), *region.ops[loops[0] + 1 :]]
        changed |= bool(delayed)
    return changed


def _issues_wgmma(loop: ops.Loop) -> bool:
    return any(isinstance(op, ops.Wgmma) for op in loop.body.ops)
