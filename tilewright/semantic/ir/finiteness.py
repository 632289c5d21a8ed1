"""Which floats cannot be infinite or NaN, if the inputs are not and no sum or product overflows."""

from __future__ import annotations

from collections.abc import Collection

from tilewright.semantic.ir import ops, traits
from tilewright.semantic.ir.core import Value
from tilewright.semantic.ir.formulas import Formula as F
from tilewright.semantic.ir.ops.values import constant_of, formula_of, one_formula

_KEEPING = {F.ADD, F.SUB, F.MUL, F.NEG, F.ABS, F.FMA, F.MAXIMUM, F.MINIMUM, F.WHERE, F.CAST}
_KEEPING |= {F.FLOOR, F.CEIL, F.TRUNC, F.ROUND, F.SIN, F.COS, F.TANH, F.TANH_APPROX, F.ERF}
_LEAST_FILLER = 2**15
"""A constant so large stands in for an infinity, in padding or a mask, and soon overflows."""


class Finiteness:
    def __init__(self, inputs: Collection[Value]) -> None:
        self._known = dict.fromkeys(inputs, True)

    def is_finite(self, value: Value) -> bool:
        if value not in self._known:
            self._known[value] = not value.dtype.is_float or self._decide(value)
        return self._known[value]

    def is_divisor(self, value: Value) -> bool:
        """Whether it is never zero or NaN: a constant, or a positive one plus an exponential."""
        match op := value.producer:
            case ops.Broadcast():
                return self.is_divisor(op.x)
            case ops.Elementwise(formula=F.ADD, inputs=(x, y)):
                return any(
                    (constant_of(one) or 0) > 0 and self._is_exponential(other) for one, other in ((x, y), (y, x))
                )
        return abs(constant_of(value) or 0) > 0

    def _is_exponential(self, value: Value) -> bool:
        op = value.producer
        return op is not None and formula_of(op) in (F.EXP, F.EXP2) and self.is_finite(op.operands[0])

    def _decide(self, value: Value) -> bool:
        match op := value.producer:
            case ops.Constant():
                return abs(op.value) < _LEAST_FILLER
            case ops.Load():
                return self._known.get(op.view.memory, False) and self.is_finite(op.other)
            case ops.Elementwise(formula=F.DIV | F.DIV_BROADCAST, inputs=(x, y)):
                return self.is_finite(x) and self.is_divisor(y)
            case ops.Elementwise():
                keeps = op.formula in _KEEPING
            case traits.Combines():
                keeps = one_formula(op.combiner) in _KEEPING
            case traits.Rearranges() | ops.Concat() | ops.Shift() | ops.Dot() | ops.Unpack():
                keeps = True
            case _:
                return False
        return keeps and all(map(self.is_finite, op.operands))
