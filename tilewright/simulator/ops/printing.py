"""`print`, `assert` and `assume`."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tilewright.layouts.shapes import show
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.dtypes import FROM_NUMPY
from tilewright.simulator.agents import Agent
from tilewright.simulator.checks.reports import label, sim_error
from tilewright.simulator.steps import array_of, executes


def format_message(block: tuple[int, int, int], role: str | None, copy: int, items: Sequence[str | np.ndarray]) -> str:
    """What one role copy's `print` shows, such as `[block (1, 0, 0), consumer 1] total 2.5`."""
    origin = f"block {tuple(map(int, block))}" + (f", {role} {copy}" if role else "")
    return " ".join([f"[{origin}]", *map(_format_item, items)])


def _format_item(item: str | np.ndarray) -> str:
    if isinstance(item, str):
        return item
    array = np.asarray(item)
    if FROM_NUMPY[array.dtype].is_float and array.itemsize < 4:
        array = array.astype(np.float32)
    if array.ndim == 0:
        return str(array[()])
    return ("\n" if array.ndim > 1 else "") + np.array2string(array, max_line_width=120, threshold=1024)


@executes
def _print(op: ops.Print, agent: Agent) -> None:
    items = [item if isinstance(item, str) else array_of(agent, item) for item in op.items]
    role = agent.role.name if agent.role else None
    agent.launch.out(format_message(agent.block.position, role, agent.copy, items))


@executes
def _assert(op: ops.Assert, agent: Agent) -> None:
    holds = array_of(agent, op.condition)
    if not holds.all():
        failures = np.argwhere(~holds)
        where = f"false at {show(failures[0].tolist())} ({len(failures):,} of {holds.size:,} elements)"
        message = "assertion failed" + (f": {op.message}" if op.message else "")
        raise sim_error("assert", message, [label(agent.site(op), where if holds.ndim else "false")])


@executes
def _assume(op: ops.Assume, agent: Agent) -> None:
    if not agent.values[op.condition]:
        note = "the compiler relies on it, so on a device the kernel could do anything"
        raise sim_error("assert", "an assumption is false", [label(agent.site(op), "false")], notes=[note])
