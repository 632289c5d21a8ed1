"""Gives loops that mean the same thing one form, so that they get one schedule.

acc = acc * decay + dot(a, b)                   acc = dot(a, b, acc * decay)
k += 64                                         k = first + 64 * iteration
load(a[row +: 128, g +: 1, :]).reshape(128, 64)   load(a[row +: 128, g, :])
"""

from __future__ import annotations

from dataclasses import replace

from tilewright.lowering.builder import Builder, replace_ops
from tilewright.lowering.canonical.loops import is_counted
from tilewright.lowering.remarks import Remark, Rewrite
from tilewright.semantic.analysis.affine import defined_in
from tilewright.semantic.analysis.analyses import Analyses
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Op, Region, Value
from tilewright.semantic.ir.dataflow import users_in
from tilewright.semantic.ir.dtypes import F32, I32, I64
from tilewright.semantic.ir.formulas import Formula
from tilewright.semantic.ir.ops.values import constant_of, formula_of


def fold_accumulations(body: Region, remarks: list[Remark]) -> bool:
    """Adds a `dot` to a running sum on the tensor cores. Only a sum of `dot`s counts, whose order is not promised."""
    users, sums = users_in(body), set[Value]()
    for op in body.walk():
        if isinstance(op, ops.Loop):
            for _, carried, following, result in op.ties():
                sums.update((carried, result) if _is_updated_by_dots(following, carried) else ())
        elif isinstance(op, ops.Dot) or (formula_of(op) in _KEEP_A_SUM and sums.intersection(op.operands)):
            sums.add(op.result)

    def fold(op: Op, build: Builder) -> list[Value] | None:
        if formula_of(op) is not Formula.ADD or op.result.dtype not in (F32, I32):
            return None
        for total, product in (op.operands, op.operands[::-1]):
            if not (isinstance(dot := product.producer, ops.Dot) and constant_of(dot.acc) == 0 and total in sums):
                continue
            if dot.fast:
                remarks.append(
                    Remark(op.span, "added in `f32`, apart from the MMA, which keeps fewer bits of fp8 sums")
                )
            elif users[product] == [op] and regions[dot] is regions[op]:
                remarks.append(Remark(op.span, "the sum is the `dot`'s accumulator", Rewrite.ACCUMULATION))
                return [build.add(replace(dot, acc=total)).result]
        return None

    regions = {op: region for region in body.regions() for op in region.ops}
    return replace_ops(body, fold)


_KEEP_A_SUM = (Formula.ADD, Formula.MUL)


def _is_updated_by_dots(following: Value, carried: Value) -> bool:
    """Whether the next value is the carried one, perhaps scaled, with terms added of which one is a `dot`."""
    wanted, seen = [following], set[Value]()
    while wanted:
        if (value := wanted.pop()) not in seen:
            seen.add(value)
            if isinstance(op := value.producer, ops.Dot):
                wanted.append(op.acc)
            elif isinstance(op, ops.If):
                wanted += [region.results[op.results.index(value)] for region in op.regions]
            elif op and formula_of(op) in _KEEP_A_SUM:
                wanted += op.operands
    return carried in seen and any(isinstance(value.producer, ops.Dot) for value in seen)


def find_inductions(analyses: Analyses, remarks: list[Remark]) -> bool:
    """Computes from the counter each index that a counted loop steps evenly. Its loads can then run ahead."""
    changed = False
    for loop in [op for op in analyses.program.body.walk() if isinstance(op, ops.Loop)]:
        build, renamed, inside = Builder(loop.span), dict[Value, Value](), set[Value]()
        for first, value, following, _ in loop.ties():
            op = following.producer
            if value.type != loop.counter.type or not op or formula_of(op) is not Formula.ADD:
                continue
            steps, inside = [x for x in op.operands if x is not value], inside or defined_in(loop)
            is_even = len(steps) == 1 and (steps[0] not in inside or constant_of(steps[0]) is not None)
            if not (is_even and is_counted(loop, analyses.ranges) and _indexes_a_tensor(value, loop)):
                continue
            step = build.constant(constant_of(steps[0]) or 0, I64) if steps[0] in inside else steps[0]
            iteration = build.apply(Formula.FLOOR_DIV, build.apply(Formula.SUB, loop.counter, loop.start), loop.step)
            renamed[value] = build.apply(Formula.ADD, first, build.apply(Formula.MUL, iteration, step))
            renamed[value].name = value.name
            remarks.append(Remark(op.span, "computed from the loop's counter, not carried", Rewrite.INDUCTION))
        loop.body.substitute(renamed)
        loop.body.ops[:0], changed = build.ops, changed or bool(renamed)
    return changed


def _indexes_a_tensor(value: Value, loop: ops.Loop) -> bool:
    derived = {value}
    for op in loop.body.walk():
        if derived.intersection(op.operands):
            if isinstance(op, ops.Load) and op.view.is_global:
                return True
            derived.update(op.results)
    return False


def fold_reshaped_loads(body: Region, remarks: list[Remark]) -> bool:
    """A reshape that only drops a window's axes of extent 1 becomes part of the load."""
    users, renamed = users_in(body), dict[Value, Value]()
    for region in body.regions():
        for i, load in enumerate(region.ops):
            if not isinstance(load, ops.Load) or len(users[load.result]) != 1 or not load.view.is_global:
                continue
            view, reshape = load.view, users[load.result][0]
            kept = [axis for axis, extent in enumerate(view.shape) if extent > 1]
            if not isinstance(reshape, ops.Reshape) or reshape.shape != tuple(view.shape[axis] for axis in kept):
                continue
            if len(kept) > 1 and not any(value.is_tile for value in load.operands):
                indices = tuple(replace(x, axis=kept.index(x.axis) if x.axis in kept else None) for x in view.indices)
                region.ops[i] = replace(load, view=replace(view, indices=indices, shape=reshape.shape))
                renamed[reshape.result], region.ops[i].result.name = region.ops[i].result, reshape.result.name
                remarks.append(Remark(reshape.span, "loaded in this shape", Rewrite.RESHAPED_LOAD))
    for region in body.regions():
        region.ops = [op for op in region.ops if renamed.keys().isdisjoint(op.results)]
    body.substitute(renamed)
    return bool(renamed)
