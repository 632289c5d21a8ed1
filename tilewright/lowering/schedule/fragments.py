"""Rotates a prefetched loop, so that its wait, its barrier and its first loads hide behind the last `mma` before them.

    for k in ...:                               copy_wait(1); x = load(ring[0]); copy(2)
        copy_wait(1)                            for k in ...:
        acc = mma(load(ring[s]), ..., acc)          acc = mma(x, ..., acc)
        y = load(ring[s])                           y = load(ring[s])
        acc = mma(y, ..., acc)                      copy_wait(1); x = load(ring[s + 1])
        copy(k + 2)                                 acc = mma(y, ..., acc)
                                                    copy(k + 3)

Copies past the end fill their stage with zeros, so the last iteration loads fragments that nothing uses.
"""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.lowering.builder import Builder
from tilewright.lowering.remarks import Remark, Rewrite
from tilewright.lowering.schedule.registers import registers_at_launch
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Op, Region, Value, slice_within
from tilewright.semantic.ir.dataflow import remove_dead
from tilewright.semantic.ir.effects import effects_of
from tilewright.semantic.ir.formulas import Formula
from tilewright.semantic.ir.program import Program

_Step = ops.Mma | ops.OuterProducts


def load_fragments_early(program: Program, remarks: list[Remark]) -> bool:
    """Every `copy_async` in the program must be one that `prefetch` made."""
    body, changed = program.body, False
    for parent, loop in [(region, op) for region in body.regions() for op in region.ops if isinstance(op, ops.Loop)]:
        mmas = [op for op in loop.body.ops if isinstance(op, _Step) and not op.explicit]
        copies = [op for op in loop.body.ops if isinstance(op, (ops.CopyAsync, ops.CopyCommit))]
        holds_prefetch = any(isinstance(op, ops.CopyWait) for x in loop.body.ops for r in x.regions for op in r.walk())
        if not (mmas and copies) or holds_prefetch:  # The copies are then an inner loop's first.
            continue
        rings = {op.buffer.memory for op in copies if isinstance(op, ops.CopyAsync)}
        operands = dict.fromkeys((mmas[0].a.producer, mmas[0].b.producer))
        loads = [op for op in operands if isinstance(op, ops.Load) and op.view.memory in rings]
        if reason := _obstacle(loop, mmas, loads, rings) or _costs_blocks(rings, program):
            remarks.append(Remark(loop.span, f"its first fragments are not loaded early: {reason}"))
            continue
        text = "each iteration loads the next one's first fragments, while its own last MMAs run"
        remarks.append(Remark(loop.span, text, Rewrite.EARLY_FRAGMENTS))
        at, changed = parent.ops.index(loop), True
        parent.ops[at:at] = _rotate(loop, loads, copies, mmas[-1])
    if changed:
        remove_dead(body, also=(ops.Load,))
    return changed


def _obstacle(loop: ops.Loop, mmas: list[_Step], loads: list[ops.Load], rings: set[Value]) -> str | None:
    later = Region([], loop.body.ops[loop.body.ops.index(mmas[-1]) :]).walk()
    if any(ring.shape[0] == 1 for ring in rings):
        return "its ring has one stage"
    if len(mmas) == 1:
        return "an iteration has only one step of `mma` along K"
    if not loads:
        return "the first `mma` takes no operand straight from a ring"
    if any(x.view.memory in rings for op in later if not isinstance(op, ops.CopyAsync) for x in effects_of(op)):
        return "a ring is read after the last `mma`"
    return None


def _costs_blocks(rings: set[Value], program: Program) -> str | None:
    target = program.target
    blocks = target.shared_bytes // sum(ring.type.bytes for ring in rings)
    is_free = blocks == 1 or registers_at_launch(target, program.warps, blocks) == target.registers_per_thread
    return None if is_free else "their registers could displace other blocks, which hide the wait as well"


def _rotate(loop: ops.Loop, loads: list[ops.Load], copies: Sequence[Op], last: Op) -> list[Op]:
    """Returns the ops that must come before the loop."""
    body, before, middle, end = loop.body, *(Builder(loop.span) for _ in range(3))
    early = [*(op for op in body.ops if isinstance(op, ops.CopyWait)), *loads]
    first = dict(zip(body.arguments, (loop.start, *loop.initial)))
    following = dict(zip(body.arguments, (middle.apply(Formula.ADD, loop.counter, loop.step), *body.results[1:])))
    for values, for_loads, for_copies in ((first, before, before), (following, middle, end)):
        _copy_with_inputs(early, body, values, for_loads)
        _copy_with_inputs(copies, body, values, for_copies)
    carried = {load.result: Value(load.result.type) for load in loads}
    for old, new in carried.items():
        loop.carry(first[old], new, following[old])
    kept = [op for op in body.ops if op not in early and op not in copies]
    body.ops = [*kept[: kept.index(last)], *middle.ops, *kept[kept.index(last) :], *end.ops]
    body.substitute(carried)
    return before.ops


def _copy_with_inputs(chosen: Sequence[Op], body: Region, values: dict[Value, Value], build: Builder) -> None:
    needed = slice_within(body.ops, (value for op in chosen for value in op.operands))
    build.ops += [op.clone(values) for op in body.ops if op in chosen or needed.intersection(op.results)]
