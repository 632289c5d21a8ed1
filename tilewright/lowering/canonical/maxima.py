"""Takes the scale out of a softmax's maximum: `max(s * c)` becomes `max(s) * c` where `c` is positive and finite.

Rounding keeps the order of the scaled elements, so the value is the same. Then only the exponential needs `s * c`, and
there the multiply folds into the exponent (`fusion.py`).
"""

from __future__ import annotations

import math

from tilewright.lowering.builder import Builder, replace_ops
from tilewright.lowering.canonical.fusion import EXPONENTIALS
from tilewright.lowering.remarks import Remark, Rewrite
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Op, Region, Value
from tilewright.semantic.ir.dataflow import users_in
from tilewright.semantic.ir.dtypes import F32
from tilewright.semantic.ir.formulas import Formula
from tilewright.semantic.ir.ops.mma import has_chosen_mmas
from tilewright.semantic.ir.ops.values import formula_of


def scale_maxima_once(body: Region, remarks: list[Remark]) -> bool:
    users = users_in(body)
    loops = (op for op in body.walk() if isinstance(op, ops.Loop) and has_chosen_mmas(op.body))
    carried = {value for loop in loops for value in loop.body.arguments}

    def only_feeds_an_exponent(scaled: Value, maximum: Op) -> bool:
        others = [user for user in users[scaled] if user is not maximum]
        if len(others) != 1 or not isinstance(op := others[0], ops.Elementwise) or op.formula is not Formula.SUB:
            return False
        return op.inputs[0] is scaled and all(formula_of(x) in EXPONENTIALS for x in users[op.result])

    def rewrite(op: Op, build: Builder) -> list[Value] | None:
        if not (isinstance(op, ops.Reduce) and _is_maximum(op) and (scaled := op.inputs[0]).dtype is F32):
            return None
        if not (isinstance(product := scaled.producer, ops.Elementwise) and product.formula is Formula.MUL):
            return None
        factor, tile = sorted(product.inputs, key=lambda value: value.is_tile)
        if factor.is_scalar and tile in carried:
            remarks.append(Remark(op.span, "each element is scaled first, as it comes from the iteration before"))
        if not (factor.is_scalar and isinstance(tile.producer, (ops.Wgmma, ops.TmemLoad))):
            return None
        if not only_feeds_an_exponent(scaled, op):
            remarks.append(Remark(op.span, "each element is scaled first, as more than an exponential needs it"))
            return None
        remarks.append(Remark(op.span, "a positive scale multiplies the maximum, not each element", Rewrite.SCALED_MAX))
        after, before = Builder(op.span), Builder(op.span)
        fast = after.apply(Formula.MUL, after.add(op.clone({scaled: tile})).result, factor)
        as_written = before.add(op.clone({scaled: before.apply(Formula.MUL, tile, factor)})).result
        finite = build.apply(Formula.LT, factor, build.constant(math.inf, F32))
        keeps_order = build.apply(Formula.AND, build.apply(Formula.GT, factor, 0), finite)
        arms = Region([], after.ops, [fast]), Region([], before.ops, [as_written])
        return build.add(ops.If(keeps_order, *arms, span=op.span)).results

    return replace_ops(body, rewrite)


def _is_maximum(op: ops.Reduce) -> bool:
    last = op.combiner.results[0].producer
    if len(op.inputs) != 1 or not isinstance(last, ops.Elementwise):
        return False
    return last.formula is Formula.MAXIMUM and set(last.inputs) == set(op.combiner.arguments)
