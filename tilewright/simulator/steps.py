"""Turns each op, once, into a function that runs it. The other modules register one handler for each op."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, singledispatch
from typing import Any, get_type_hints

import numpy as np

from tilewright.semantic.ir.core import Op, Region, Value
from tilewright.simulator.agents import Agent, Running

Step = Callable[[Agent], Running | None]
"""Runs one op. A step that may have to wait returns a coroutine for the rest of its work."""


@singledispatch
def prepare(op: Op) -> Step:
    raise NotImplementedError(f"the simulator has no handler for {type(op).__name__}")


def executes(handler: Callable[[Any, Agent], Running | None]) -> None:
    """Registers a handler that takes the op and the agent together, for an op with nothing to work out in advance."""
    prepare.register(get_type_hints(handler)["op"], lambda op: partial(handler, op))


def prepare_region(region: Region) -> list[Step]:
    return [prepare(op) for op in region.ops]


def run(steps: Sequence[Step], agent: Agent) -> Running:
    for step in steps:
        if (rest := step(agent)) is not None:
            yield from rest


def array_of(agent: Agent, value: Value) -> np.ndarray:
    return np.asarray(agent.values[value], value.type.dtype.numpy)


def to_stored(array: np.ndarray) -> Any:
    """An array as `Agent.values` stores it: integer and `bool` scalars become Python's."""
    return array.item() if array.ndim == 0 and array.dtype.kind in "biu" else array


def computing(op: Op, function: Callable[..., np.ndarray], *operands: Value) -> Step:
    """The step of an op whose one result is a function of its operands, as arrays."""
    result, typed = op.result, [(value, value.dtype.numpy) for value in operands]

    def step(agent: Agent) -> None:
        values = agent.values
        values[result] = to_stored(function(*[np.asarray(values[value], dtype) for value, dtype in typed]))

    return step
