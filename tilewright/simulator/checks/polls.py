"""Fast-forwards a poll: a loop that reads unchanged memory and counts, until it gives up.

    while atomic_load(flag[0]) == 0 and n < 1000000:
        n += 1

One iteration shows that `n` has a stride of 1, and that all else stays as it is until `n < 1000000` changes. So the
iterations up to there can be skipped, by adding a multiple of its stride to each carried value.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from tilewright.lang.records import record
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Op, Region, Value
from tilewright.semantic.ir.dtypes import BOOL
from tilewright.semantic.ir.formulas import COMPARISONS, Formula

_REPEATABLE = (ops.Load, ops.Atomic, ops.Assert, ops.Assume, ops.If, ops.Loop, ops.RoleBarrier, ops.ProxyFence)


@record
class Repeats:
    """The next `count` iterations would do just what the last one did, if memory stayed as it is."""

    count: int
    strides: list[int]
    """How much each loop-carried value grows in one iteration."""


def repeats_of(loop: ops.Loop, values: dict[Value, Any]) -> Repeats | None:
    """`values` are those at the end of an iteration that changed no memory and did not leave the loop."""
    step, carried = values[loop.step], list(zip(loop.body.arguments[1:], loop.body.results[1:]))
    iteration = _Iteration(values)
    iteration.advance(loop.counter, step)
    if loop.stop is not None:
        iteration.keep_sign(values[loop.counter] + step - values[loop.stop], step)
    for argument, following in carried:
        if argument.is_scalar and argument.dtype.is_integer:
            iteration.advance(argument, values[following] - values[argument])
        elif np.asarray(values[argument]).tobytes() != np.asarray(values[following]).tobytes():
            return None
    strides = [iteration.stride(argument) for argument, _ in carried]
    if not iteration.follow(loop.body) or strides != [iteration.stride(following) for _, following in carried]:
        return None
    return Repeats(iteration.remaining, strides) if iteration.remaining > 0 else None


class _Iteration:
    """Works out each value's stride from one iteration to the next, and for how many iterations that holds."""

    def __init__(self, values: dict[Value, Any]) -> None:
        self._values, self._strides = values, dict[Value, int]()
        self.remaining = 1 << 64

    def stride(self, value: Value) -> int:
        return self._strides.get(value, 0)

    def advance(self, value: Value, stride: int) -> None:
        """Records a value's stride, which holds until the value would wrap."""
        if stride:
            self._strides[value], (low, high) = stride, value.dtype.limits
            self.remaining = min(self.remaining, ((high if stride > 0 else low) - self._values[value]) // stride)

    def keep_sign(self, difference: int, stride: int) -> None:
        if stride and difference * stride <= 0:
            self.remaining = min(self.remaining, max(abs(difference) - 1, 0) // abs(stride))

    def follow(self, region: Region) -> bool:
        """Goes along the branches that were taken. False if an op could do something new in the next iteration."""
        return all(self._follow_op(op) for op in region.ops)

    def _follow_op(self, op: Op) -> bool:
        if isinstance(op, ops.If):
            taken = op.then if self._values[op.condition] else op.otherwise
            if not self.follow(taken):
                return False
            for passed, result in zip(taken.results, op.results):
                self.advance(result, self.stride(passed))
            return True
        if isinstance(op, ops.Elementwise) and any(map(self.stride, op.inputs)):
            return self._follow_arithmetic(op)
        inside = [op, *(inner for region in op.regions for inner in region.walk())]
        passed_on = [value for each in inside for region in each.regions for value in region.results]
        used = [*passed_on, *(value for each in inside for value in each.operands)]
        return all(each.pure or isinstance(each, _REPEATABLE) for each in inside) and not any(map(self.stride, used))

    def _follow_arithmetic(self, op: ops.Elementwise) -> bool:
        if not op.result.is_scalar or op.dtype.is_float:
            return False
        numbers, strides = [self._values[x] for x in op.inputs], [self.stride(x) for x in op.inputs]
        (a, b), (da, db) = (numbers[0], numbers[-1]), (strides[0], strides[-1])
        match op.formula:
            case formula if formula in COMPARISONS:
                self.keep_sign(a - b, da - db)
            case Formula.MINIMUM | Formula.MAXIMUM:
                self.keep_sign(a - b, da - db)
                self.advance(op.result, da if self._values[op.result] == a else db)
            case Formula.CAST if op.dtype is BOOL:
                self.keep_sign(a, da)
            case Formula.CAST:
                self.advance(op.result, da)
            case Formula.ADD:
                self.advance(op.result, da + db)
            case Formula.SUB:
                self.advance(op.result, da - db)
            case Formula.MUL if not (da and db):
                self.advance(op.result, da * b + a * db)
            case Formula.WHERE:
                self.advance(op.result, strides[1 if a else 2])
            case _:
                return False
        return True
