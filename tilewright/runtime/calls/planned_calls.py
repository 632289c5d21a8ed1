"""Runs a launch plan on a library's arrays: reads their addresses, allocates the results, and executes it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence, Set
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np

from tilewright.lang.records import identity_record
from tilewright.runtime.calls.codegen import FunctionBuilder
from tilewright.runtime.calls.execution import launch_lines
from tilewright.runtime.calls.fast_paths import MISS
from tilewright.runtime.calls.launch_plans import COUNTER_BYTES, LaunchPlan
from tilewright.runtime.calls.overlap import check_apart, near_distances
from tilewright.runtime.calls.workspaces import Workspace
from tilewright.runtime.devices import vendors
from tilewright.runtime.devices.gpu.counters import SPARE_BYTES, cleared_counters, shared_counters
from tilewright.runtime.devices.gpu.device import Device
from tilewright.runtime.devices.gpu.streams import MixedStreams
from tilewright.runtime.devices.launching import scratch_memory
from tilewright.runtime.frameworks.arrays import NUMPY, ArrayInfo, DeviceLibrary, Library
from tilewright.semantic.analysis.specialization import ALIGNED_BYTES
from tilewright.semantic.ir.dtypes import U8

Run = Callable[[Sequence[Any], Sequence[Any]], Any]
"""Takes the arrays and the scalars, and returns a tuple of results. It returns `MISS` if the addresses do not suit."""


@identity_record
class PlannedCall:
    plan: LaunchPlan
    arrays: Mapping[str, ArrayInfo | None]
    """The view of each array argument, or None. Arrays at one address are one buffer."""
    results: Sequence[ArrayInfo | str | None]
    """The view of each new array, or the name of the argument that is returned. Their buffers are the plan's last."""
    written: Set[str]


def runner(call: PlannedCall, libraries: Mapping[str, Library]) -> Run:
    """`libraries` has that of each array that is present. The first allocates, and on a GPU gives the stream."""
    plan, first = call.plan, next(iter(libraries.values()))
    code = FunctionBuilder("run", ("arrays", "scalars"))
    constant, variable = code.constant, {name: f"v{at}" for at, name in enumerate(call.arrays)}
    code.add(f"[{', '.join(variable.values())}] = arrays")
    addresses = _read_addresses(code, call, libraries, variable)
    others = {name: x for name, x in libraries.items() if isinstance(x, DeviceLibrary)}
    device = None if plan.device is None else vendors.device(plan.device)
    if mixed := device and len(set(others.values())) > 1 and constant(MixedStreams(device, others, ())):
        code.add(f"pairs = {mixed}.pairs()")
    returned = list[str]()
    for at, result in enumerate(call.results):
        returned.append(f"r{at}" if isinstance(result, ArrayInfo) else variable[result] if result else "None")
        if isinstance(result, ArrayInfo):
            code.add(f"r{at} = {constant(first.allocator(result.dtype, result.shape, plan.device))}()")
            addresses.append(f"{constant(first.address_getter())}(r{at})")
    for name in call.written:
        if mark := libraries[name].write_marker():
            code.add(f"{constant(mark)}(({variable[name]},))")
    code.add(*(f"b{at} = {address}" for at, address in enumerate(addresses, len(plan.buffers) - len(addresses))))
    launches = launch_lines(code, plan, plan.device, "scalars[{}]") or ["pass"]
    if device and isinstance(first, DeviceLibrary):
        code.add(f"stream = {constant(first.stream_getter())}({device.number})")
        code.add(*[f"{mixed}.before(pairs)"] * bool(mixed))
        _launch_on_gpu(code, plan, device, first, launches)
        code.add(*[f"{mixed}.after(pairs)"] * bool(mixed))
    else:
        code.add(f"stream = arrays, {', '.join(returned)}", "b0 = 0")
        if size := plan.space_bytes:
            code.add(f"stream = stream, (space := {constant(partial(np.zeros, size, np.uint8))}())")
            code.add(f"b0 = {constant(NUMPY.address_getter())}(space)", f"b1 = b0 + {plan.workspace_bytes}")
        code.add(*launches)
    code.add(f"return ({''.join(f'{x}, ' for x in returned)})")
    return code.function()


def _read_addresses(
    code: FunctionBuilder, call: PlannedCall, libraries: Mapping[str, Library], variable: Mapping[str, str]
) -> list[str]:
    """Checks that they are aligned, equal and apart as the plan's are. Returns the variable of each buffer."""
    constant, views = code.constant, {name: view for name, view in call.arrays.items() if view}
    address, buffers, conditions = {name: f"a{variable[name]}" for name in views}, dict[int, str](), list[str]()
    for name, view in views.items():
        code.add(f"{address[name]} = {constant(libraries[name].address_getter())}({variable[name]})")
        if (same := buffers.setdefault(view.address, address[name])) != address[name]:
            conditions.append(f"{same} == {address[name]}")
        elif not view.is_empty:
            conditions.append(f"{same} and {same} % {ALIGNED_BYTES} == {view.address % ALIGNED_BYTES}")
    apart = [
        (first, a, second, b)
        for (first, a), (second, b) in combinations(views.items(), 2)
        if (first in call.written or second in call.written) and a.address != b.address
        if not (a.is_empty or b.is_empty)
    ]
    conditions += [f"{address[first]} != {address[second]}" for first, _, second, _ in apart]
    code.add(f"if not ({' and '.join(conditions) or True}): return {constant(MISS)}")
    for first, a, second, b in apart:
        (low, high), check = near_distances(a, b), constant(partial(_check_apart, first, a, second, b, call.written))
        code.add(f"if {low} < (distance := {address[second]} - {address[first]}) < {high}: {check}(distance)")
    return list(buffers.values())


def _check_apart(first: str, a: ArrayInfo, second: str, b: ArrayInfo, written: Set[str], distance: int) -> None:
    check_apart(first, a, second, b._replace(address=a.address + distance), written)


def _launch_on_gpu(
    code: FunctionBuilder, plan: LaunchPlan, device: Device, library: DeviceLibrary, launches: Sequence[str]
) -> None:
    """Gives the launches their workspace, `b0`, and their counters, `b1`."""
    constant = code.constant

    def with_workspace(size_bytes: int, lines: Sequence[str]) -> None:
        if not size_bytes:
            code.add("b0 = 0", *lines)
        elif library.frees_in_stream_order:
            code.add(f"space = {constant(library.allocator(U8, (size_bytes,), device.number))}()")
            code.add(f"b0 = {constant(library.address_getter())}(space)", *lines)
        else:
            memory = scratch_memory(Workspace({}, size_bytes, ()), device)
            code.add(f"b0 = {constant(memory.allocate)}(stream)")
            with code.block("try:"):
                code.add(*lines)
            code.add(f"finally: {constant(memory.free)}(b0, stream)")

    if not plan.uses_counters:
        with_workspace(plan.workspace_bytes, launches)
        return
    with code.block(f"if b1 := {constant(shared_counters)}({constant(device)}, stream):"):
        if len(launches) == 1 and plan.workspace_bytes <= SPARE_BYTES:
            code.add(f"b0 = b1 + {COUNTER_BYTES}", *launches)
        else:
            with_workspace(plan.workspace_bytes, launches)
    with code.block("else:"):
        own = f"b1 = {constant(cleared_counters)}({constant(device)}, b0 + {plan.workspace_bytes}, stream)"
        with_workspace(plan.space_bytes, [own, *launches])
