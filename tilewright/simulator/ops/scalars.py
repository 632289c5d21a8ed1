"""Common formulas on Python ints, as NumPy takes microseconds for a scalar. Tests compare them with `numerics`."""

from __future__ import annotations

from collections.abc import Callable

from tilewright.semantic.ir.dtypes import BOOL
from tilewright.semantic.ir.formulas import Formula
from tilewright.semantic.ir.numerics import ON_UNBOUNDED_INTEGERS
from tilewright.semantic.ir.ops import Elementwise
from tilewright.simulator.agents import Agent
from tilewright.simulator.steps import Step

_BINARY: dict[Formula, Callable[[int, int], int]] = {
    **ON_UNBOUNDED_INTEGERS,
    Formula.SHIFT_LEFT: lambda a, b: a << b if 0 <= b < 64 else 0,
    Formula.SHIFT_RIGHT: lambda a, b: a >> (b if 0 <= b < 64 else 64),
}


def scalar_step(op: Elementwise) -> Step | None:
    """A fast step for an op on integer or `bool` scalars, or None if this module lacks its formula."""
    if op.result.is_tile or any(value.dtype.is_float for value in (*op.inputs, op.result)):
        return None
    result, first, last, middle = op.result, op.inputs[0], op.inputs[-1], op.inputs[len(op.inputs) // 2]
    low, high = op.dtype.limits
    size = high - low + 1
    function = _BINARY.get(op.formula)
    if op.formula is Formula.CAST:
        function = (lambda a, _: a != 0) if op.dtype is BOOL else (lambda a, _: int(a))
    elif op.formula is Formula.INVERT:
        function = (lambda a, _: not a) if op.dtype is BOOL else (lambda a, _: ~a)

    def choose(agent: Agent) -> None:
        values = agent.values
        values[result] = values[middle if values[first] else last]

    if function is None:
        return choose if op.formula is Formula.WHERE else None

    def compute(agent: Agent) -> None:
        values = agent.values
        number = function(values[first], values[last])
        values[result] = number if low <= number <= high else (number - low) % size + low

    return compute
