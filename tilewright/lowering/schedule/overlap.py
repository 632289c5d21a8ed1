"""Overlaps the arithmetic between an iteration's two MMAs with the second MMA of the iteration before.

    s = wgmma(q, k[i]); wait(0)             s = wgmma(q, k[i])
    p = softmax(s)                          acc = wgmma(p, v[i - 1], acc); wait(1)
    acc = wgmma(p, v[i], acc * decay)       e = softmax(s); wait(0)
    wait(0)                                 p, acc = e.to(f16), acc * decay

The first iteration's first MMA and arithmetic run before the loop, and the last iteration's second MMA after it.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain

from tilewright.lang.records import record
from tilewright.lowering.builder import Builder, replace_ops
from tilewright.lowering.canonical.loops import is_counted
from tilewright.lowering.remarks import Remark, Rewrite
from tilewright.semantic.analysis.ranges import Ranges
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Op, Region, Value, captured
from tilewright.semantic.ir.dtypes import BOOL, F32
from tilewright.semantic.ir.formulas import Formula

_MOST_REGISTERS = 176
"""The most registers that a thread may need for both accumulators and the operand between them."""
ValueMap = dict[Value, Value]


@record
class _Parts:
    """A loop's body, cut into the parts that the rotation reorders."""

    first: list[Op]
    """The ops up to and including the first MMA."""
    middle: list[Op]
    late: list[Op]
    """The ops that need the second MMA's previous result, or would overwrite its operand."""
    second: list[Op]
    """The wait for the second MMA's operand, and that MMA."""
    release: list[Op]
    slot: int
    """The index of the carried value that is the second MMA's result."""


def overlap_mmas(body: Region, ranges: Ranges, threads: int, remarks: list[Remark]) -> bool:
    """Rotates the loops of a consumer that the compiler made. Of a peeled loop, only the first part is rotated."""
    done = set()

    def rotate(op: Op, build: Builder) -> Sequence[Value] | None:
        if not isinstance(op, ops.Loop) or op.span in done or not is_counted(op, ranges):
            return None
        if not (parts := _split_body(op, threads)):
            return None
        assert op.stop is not None
        done.add(op.span)
        text = "each iteration's second MMA overlaps the arithmetic of the next iteration"
        remarks.append(Remark(op.span, text, Rewrite.OVERLAP))
        arms = _rotated(op, parts), Region([], [], list(op.initial))
        return build.add(ops.If(build.apply(Formula.LT, op.start, op.stop), *arms, span=op.span)).results

    return replace_ops(body, rotate)


def _split_body(loop: ops.Loop, threads: int) -> _Parts | None:
    steps = [op for op in loop.body.ops if not op.pure]
    if [type(op) for op in steps] != [ops.Wait, ops.Wgmma, ops.WgmmaWait, ops.Arrive] * 2:
        return None
    one, two, results = steps[1], steps[5], loop.body.results[1:]
    assert isinstance(one, ops.Wgmma) and isinstance(two, ops.Wgmma)
    if not isinstance(two.a, Value) or isinstance(one.a, Value) or results.count(two.result) != 1:
        return None
    if sum(x.type.bytes for x in (one.acc, two.a, two.acc)) > 4 * _MOST_REGISTERS * threads:
        return None
    slot, cut = results.index(two.result), loop.body.ops.index(one) + 1
    waiting, middle, late = {loop.body.arguments[slot + 1], two.a}, list[Op](), list[Op]()
    for op in loop.body.ops[cut:]:
        if op.pure or op is steps[3]:
            is_late = not waiting.isdisjoint((*op.operands, *op.results))
            (late if is_late else middle).append(op)
            waiting.update(op.results if is_late else ())
    first = loop.body.ops[:cut]
    if any(waiting.intersection((*op.operands, *op.results)) for op in first):
        return None
    if any(two.result in op.operands for op in loop.body.ops) or loop.body.arguments[slot + 1] in results:
        return None
    return _Parts(first, middle, late, steps[4:6], steps[7:], slot)


def _rotated(loop: ops.Loop, parts: _Parts) -> Region:
    span, arguments, second_result = loop.span, loop.body.arguments, parts.second[-1].result
    local = {*arguments, *(value for op in loop.body.ops for value in op.results)}
    delayed = [x for x in dict.fromkeys(x for op in (*parts.second, *parts.release) for x in op.operands) if x in local]
    others = [i for i in range(len(loop.initial)) if i != parts.slot]
    passed = [*delayed, *(loop.body.results[i + 1] for i in others)]

    def run(chosen: list[Op], value_map: ValueMap, build: Builder, then_wait: int | None = None) -> None:
        build.ops += [op.clone(value_map) for op in chosen]
        if then_wait is not None:
            build.add(ops.WgmmaWait(then_wait, span=span))

    outer, opening = Builder(span), dict(zip(arguments, (loop.start, *loop.initial)))
    run(parts.first, opening, outer, then_wait=0)
    run(parts.middle + parts.late, opening, outer)

    inner, inside = Builder(span), [Value(x.type, x.name) for x in (loop.counter, *passed)]
    earlier = dict(zip(delayed, inside[1:]))
    current = dict(zip((loop.counter, *(arguments[i + 1] for i in others)), (inside[0], *inside[1 + len(delayed) :])))
    run(parts.first, current, inner)
    run(parts.second, earlier, inner, then_wait=1)
    run(parts.middle, current, inner, then_wait=0)
    run(parts.release, earlier, inner)
    current[arguments[parts.slot + 1]] = earlier[second_result]
    run(parts.late, current, inner)

    region = Region(inside, inner.ops, [inner.constant(False, BOOL), *(current.get(x, x) for x in passed)])
    start, initial = outer.apply(Formula.ADD, loop.start, loop.step), tuple(opening.get(x, x) for x in passed)
    last = outer.add(ops.Loop(start, loop.stop, loop.step, initial, region, unroll=loop.unroll, span=span)).results
    closing = dict(zip(delayed, last))
    run(parts.second, closing, outer, then_wait=0)
    run(parts.release, closing, outer)
    results = last[len(delayed) :]
    return Region([], outer.ops, [*results[: parts.slot], closing[second_result], *results[parts.slot :]])


def overlapped_work(body: Region) -> dict[Op, list[Value]]:
    """For each `wgmma_wait`, the tiles computed just before it and needed after it, while MMAs may be running.

    LLVM and ptxas would otherwise move the wait above that arithmetic, and so undo the overlap.
    """
    found: dict[Op, list[Value]] = {}
    for region in body.regions() if any(isinstance(op, ops.Wgmma) for op in body.walk()) else ():
        last_uses = {x: i for i, op in enumerate(region.ops) for x in chain(op.operands, *map(captured, op.regions))}
        last_uses |= dict.fromkeys(region.results, len(region.ops))
        computed, running = list[Value](), False
        for i, op in enumerate(region.ops):
            if isinstance(op, ops.WgmmaWait) and running:
                found[op] = [value for value in computed if last_uses.get(value, 0) > i]
            if isinstance(op, (ops.Wgmma, ops.WgmmaWait)):
                computed, running = [], isinstance(op, ops.Wgmma) or op.in_flight > 0
            elif isinstance(op, (ops.Elementwise, ops.Reduce)):
                computed += [value for value in op.results if value.is_tile and value.dtype is F32]
    return found
