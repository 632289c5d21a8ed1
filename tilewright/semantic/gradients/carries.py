"""Recognizes the carried values that a loop only adds to and rescales. Their gradients need no history."""

from __future__ import annotations

from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Op, Value
from tilewright.semantic.ir.dataflow import Users
from tilewright.semantic.ir.formulas import Formula


def rescaling(users: Users, carried: Value, following: Value) -> list[Value] | None:
    """Nothing if the loop only adds to the value, or else the one smaller tile that also multiplies it.

    None if it does anything else with it.
    """
    factors, value = list[Value](), carried
    while len(found := users.get(value, [])) == 1 and (op := found[0]):
        if not _adds_to(op, value):
            if not isinstance(op, ops.Elementwise) or op.formula is not Formula.MUL or op.result.type != value.type:
                return None
            (factor,) = (x for x in op.inputs if x is not value)
            factors.append(factor.producer.x if isinstance(factor.producer, ops.Broadcast) else factor)
        value = op.result
    is_smaller = len(factors) <= 1 and all(x.shape != carried.shape for x in factors)
    return factors if value is following and found == [None] and is_smaller else None


def _adds_to(op: Op, value: Value) -> bool:
    match op:
        case ops.Dot():
            return op.acc is value
        case ops.Elementwise() if op.result.type == value.type:
            places = {Formula.ADD: op.inputs, Formula.SUB: op.inputs[:1], Formula.FMA: op.inputs[2:]}
            return value in places.get(op.formula, ())
    return False
