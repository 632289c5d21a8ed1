"""Swaps a `dot`'s operands so that the computed one is on the left, where `wgmma` takes it from registers.

for k in ...:                                   acc = acc.T
    acc = dot(x, unpack(w).T, acc)              for k in ...:
                                                    acc = dot(unpack(w), x.T, acc)
                                                acc = acc.T
"""

from __future__ import annotations

from dataclasses import replace

from tilewright.layouts.shapes import linear_part
from tilewright.lowering.builder import Builder
from tilewright.lowering.remarks import Remark, Rewrite
from tilewright.lowering.schedule.mma_selection import operand_dtype
from tilewright.lowering.schedule.registers import untransposed
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Region, Value, reachable
from tilewright.semantic.ir.dataflow import users_in
from tilewright.semantic.ir.program import Program
from tilewright.targets import Feature


def swap_operands(program: Program, is_allowed: bool, remarks: list[Remark]) -> bool:
    changed = False
    for region in list(program.body.regions()) if program.target.has(Feature.WGMMA) else ():
        for loop in [op for op in region.ops if isinstance(op, ops.Loop)]:
            for dot in [op for op in loop.body.ops if isinstance(op, ops.Dot) and _computes_its_right(op, loop)]:
                if reason := _obstacle(dot, loop, program) or (not is_allowed and "strict mode forbids the conversion"):
                    text = f"its computed right operand goes through shared memory; they cannot be swapped: {reason}"
                    remarks.append(Remark(dot.span, text))
                    continue
                text = "its operands are swapped, so that the computed one comes from registers"
                remarks.append(Remark(dot.span, text, Rewrite.SWAPPED_OPERANDS))
                _swap(dot, loop, region)
                changed = True
    return changed


def _computes_its_right(dot: ops.Dot, loop: ops.Loop) -> bool:
    """Whether the left operand is just loaded, and the right one is computed in the loop from loads alone."""
    if not isinstance(untransposed(dot.a).producer, ops.Load) or isinstance(untransposed(dot.b).producer, ops.Load):
        return False
    inputs = {x: op.operands for op in loop.body.ops if op.pure and not isinstance(op, ops.Dot) for x in op.results}
    roots = [x.producer for x in reachable([dot.b], inputs) if x.is_tile and x not in inputs]
    is_loaded = all(isinstance(op, ops.Load) for op in roots) and any(op in loop.body.ops for op in roots)
    return is_loaded and len(dot.acc.shape) == 2


def _obstacle(dot: ops.Dot, loop: ops.Loop, program: Program) -> str | None:
    users, target, (rows, columns) = users_in(loop.body), program.target, dot.acc.shape
    following = dict(zip(loop.body.arguments[1:], loop.body.results[1:]))
    if following.get(dot.acc) is not dot.result or len(users[dot.acc]) + len(users[dot.result]) > 2:
        return "the loop does more with the accumulator than add to it"
    if dot.a.dtype.bytes != 2 or operand_dtype(dot, dot.a, target) is not dot.a.dtype:
        return "`wgmma` transposes only 16-bit operands"
    least = target.warp_mma.rows * program.warps
    if program.warps < target.warpgroup_warps or linear_part(columns) < least or rows % target.warp_mma.columns:
        return f"that takes a multiple of {least} columns and of {target.warp_mma.columns} rows, and whole warpgroups"
    return None


def _swap(dot: ops.Dot, loop: ops.Loop, parent: Region) -> None:
    slot = loop.body.arguments.index(dot.acc) - 1
    before, inside = Builder(loop.span), Builder(dot.span)
    first = before.transpose(loop.initial[slot])
    acc = Value(first.type, dot.acc.name)
    swapped = inside.add(replace(dot, a=inside.transpose(dot.b), b=inside.transpose(dot.a), acc=acc))
    at = loop.body.ops.index(dot)
    loop.body.ops[at : at + 1] = inside.ops
    loop.initial = (*loop.initial[:slot], first, *loop.initial[slot + 1 :])
    loop.body.arguments[slot + 1], loop.body.results[slot + 1], swapped.result.name = acc, swapped.result, acc.name
    result, loop.results[slot] = loop.results[slot], Value(first.type, acc.name, loop)
    after = ops.Permute(loop.results[slot], (1, 0), span=loop.span)
    after.results, result.producer = [result], after
    at = parent.ops.index(loop)
    parent.ops[at : at + 1] = [*before.ops, loop, after]
