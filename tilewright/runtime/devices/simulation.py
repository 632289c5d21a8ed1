"""A call that runs in the simulator."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

import tilewright.simulator as simulator
from tilewright.lang.errors import LaunchError
from tilewright.layouts.shapes import show
from tilewright.runtime.calls.plans import Plan
from tilewright.runtime.frameworks.arrays import NUMPY, Library


def run_simulated(
    plan: Plan,
    values: Mapping[str, Any],
    libraries: Mapping[str, Library],
    checks: bool,
    trace: Any = None,
    as_written: bool = False,
) -> Any:
    """Runs the plan in the simulator. GPU tensors are copied to the host, and back again if they are written."""
    lowered = None if plan.is_empty or as_written else plan.build(lambda build: build.lowered.interface).lowered
    first = next((libraries[name] for name in plan.tensors if name in libraries), NUMPY)
    tensors = {name: _allocate(first, name, plan) if name in plan.allocated else values[name] for name in plan.tensors}
    arrays: dict[str, np.ndarray] = {}
    for name, tensor in tensors.items():
        alias = plan.specialization[name].same_as
        copied = alias and plan.tensors[name].device is not None
        arrays[name] = arrays[alias] if alias and copied else libraries.get(name, first).to_numpy(tensor)
    for name, value in plan.fills.items():
        arrays[name][...] = value
    if not plan.is_empty:
        unwritten = tuple(name for name in plan.allocated if name not in plan.fills)
        program, grid = (
            (lowered.program, plan.launched_grid(lowered.interface)) if lowered else (plan.program, plan.grid)
        )
        arguments = arrays | plan.scalars
        if checks and program.blocks_per_sm:
            # A persistent block runs several source blocks in sequence, which would hide races between them.
            simulator.check_blocks(plan.program, arguments, plan.dimensions, plan.grid, unwritten, trace)
        simulator.simulate(program, arguments, plan.dimensions, grid, unwritten=unwritten, checks=checks, trace=trace)
    for name in plan.written:
        if plan.tensors[name].device is not None:
            libraries.get(name, first).assign(tensors[name], arrays[name])
    results = tuple(tensors[name] for name in plan.results)
    return results[0] if len(results) == 1 else results or None


def _allocate(library: Library, name: str, plan: Plan) -> Any:
    memory = plan.tensors[name]
    try:
        return library.allocator(memory.dtype, memory.shape, memory.device)()
    except MemoryError:
        raise LaunchError(f"there is no memory for the result `{name}`, {memory.dtype}{show(memory.shape)}") from None
