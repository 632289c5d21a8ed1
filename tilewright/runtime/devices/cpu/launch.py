"""Launches on the CPU. As on a GPU, the first call with a fingerprint is checked in full, and its launch is cached."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Hashable
from functools import cached_property, partial
from math import prod
from typing import Any

import numpy as np

import tilewright.simulator as simulator
from tilewright.lowering.backends.cpu.plan import cpu_specialization, find_obstacle
from tilewright.runtime.bounded_cache import BoundedCache
from tilewright.runtime.builds.build import KernelInstance, warn
from tilewright.runtime.builds.cpu import HostBuild
from tilewright.runtime.calls.arguments import Call
from tilewright.runtime.calls.codegen import FunctionBuilder
from tilewright.runtime.calls.fast_paths import value_key
from tilewright.runtime.calls.overlap import check_overlaps
from tilewright.runtime.calls.plans import Plan
from tilewright.runtime.calls.scalars import encoder
from tilewright.runtime.devices.cpu import processor, workers
from tilewright.runtime.frameworks.arrays import NUMPY, ArrayInfo, Library
from tilewright.semantic.analysis.specialization import Specialization
from tilewright.semantic.ir.dtypes import FROM_NUMPY
from tilewright.semantic.ir.program import Program

_WORK_PER_THREAD = 1 << 17
"""The least work worth a thread: waking one costs the caller about as long as this many element operations."""
_CHUNKS_PER_THREAD = 16


class HostLauncher:
    """The builds and launches of one kernel."""

    cores = staticmethod(processor.cores)

    def __init__(self) -> None:
        self._builds: BoundedCache[tuple[KernelInstance, Specialization], HostBuild] = BoundedCache(256)
        self._launches: BoundedCache[Hashable, HostLaunch] = BoundedCache(1024)
        self._has_warned = False

    def build(self, instance: KernelInstance, specialization: Specialization | None = None) -> HostBuild:
        key = instance, cpu_specialization(specialization or Specialization.best(instance.program))
        return self._builds.get(key) or self._builds.add(key, HostBuild(*key))

    def prepare(self, call: Call, plan_for: Callable[[int], Plan]) -> HostLaunch | None:
        """The call's launch, or None if it needs the simulator. `plan_for` takes the value of `num_sms()`."""
        try:
            known = self._launches.get(key := _fingerprint(call))
        except TypeError:  # An unhashable value: the full checks report it.
            key = known = None
        if known:
            known.check_overlaps(call)
            return known
        launch = self.new_launch(call, plan_for)
        if launch and key is not None:
            self._launches.add(key, launch)
        return launch

    def num_sms_for(self, program: Program) -> int:
        return simulator.NUM_SMS if find_obstacle(program) else self.cores()

    def new_launch(self, call: Call, plan_for: Callable[[int], Plan]) -> HostLaunch | None:
        plan = plan_for(self.cores())
        if found := find_obstacle(plan.program):
            if not self._has_warned:
                self._has_warned, place = True, found.span.in_user_code()
                warn(f"`{plan.program.name}` runs in the simulator, which is slow, because of {found.what} at {place}")
            return None
        return HostLaunch(plan, self.build(plan.instance, plan.specialization), call)


def _fingerprint(call: Call) -> Hashable:
    key: list[object] = list(call.values)
    addresses: list[int] = []
    for name, value in call.values.items():
        if memory := call.tensors.get(name):
            addresses.append(address := memory.address)
            key.append((*memory[:3], memory.writable, address % memory.dtype.bytes, addresses.index(address)))
            key.append(call.libraries[name])
        else:
            key.append(value_key(value))
    return tuple(key)


class HostLaunch:
    def __init__(self, plan: Plan, build: HostBuild, call: Call) -> None:
        self._plan, self._results = plan, plan.results
        self._library: Library = next((call.libraries[name] for name in plan.tensors if name in call.libraries), NUMPY)
        self._owners = {name: NUMPY if name in plan.scratch else self._library for name in plan.allocated}
        self._allocators = {name: _allocator(owner, plan.tensors[name]) for name, owner in self._owners.items()}
        self._may_overlap = len(call.tensors) > 1 and not plan.written.isdisjoint(call.tensors)
        blocks, work = prod(plan.grid), build.plan.block_work
        threads = max(1, min(plan.num_sms, blocks, blocks if work is None else blocks * work // _WORK_PER_THREAD))
        self._launch: Callable[[Any], None] = workers.Runner(build.code, threads) if blocks else lambda words: None
        chunk = max(1, blocks // (threads * _CHUNKS_PER_THREAD))
        words = [0, chunk, *plan.grid, plan.num_sms, *(plan.dimensions[name] for name in plan.program.dimensions)]
        self._places: dict[str, tuple[int, int]] = {}
        """The index of each parameter's first word, and for a tensor the byte offset of its lowest element."""
        for name in (parameter.name for parameter in plan.program.parameters):
            if memory := plan.tensors.get(name):
                (low, high), size = (0, 0) if memory.is_empty else memory.byte_range, memory.dtype.bytes
                self._places[name] = len(words), low
                words += [0, (high - low) // size, -low // size, *memory.strides]
            else:
                self._places[name] = len(words), 0
                words.append(int.from_bytes(plan.scalars[name].tobytes(), "little"))
        self._words = (ctypes.c_int64 * len(words))(*words)
        self._varying = list(call.tensors), [name for name in call.values if name in plan.scalars]

    def check_overlaps(self, call: Call) -> None:
        """Overlap depends on the addresses, which a fingerprint leaves out, so it is checked on every call."""
        if self._may_overlap:
            check_overlaps(call.tensors, self._plan.written)

    def run(self, call: Call) -> Any:
        arrays, tensors = dict(call.values), dict(call.tensors)
        for name, allocator in self._allocators.items():
            arrays[name] = self._plan.allocate(name, allocator)
            tensors[name] = self._owners[name].memory(name, arrays[name])
        for name, value in self._plan.fills.items():
            (self._owners.get(name) or call.libraries[name]).fill(arrays[name], value)
        words = type(self._words).from_buffer_copy(self._words)
        for name, memory in tensors.items():
            at, low = self._places[name]
            words[at] = memory.address + low
        self._launch(words)
        results = tuple(arrays[name] for name in self._results)
        return results[0] if len(results) == 1 else results or None

    @cached_property
    def at(self) -> Callable[..., None]:
        """As `Launchable.launch_at`, for a call that gives every result. It fills none of them."""
        plan, (tensors, scalars) = self._plan, self._varying
        code = FunctionBuilder("launch", ["owner", *(f"v{at}" for at in range(len(tensors) + len(scalars)))])
        constant = code.constant
        code.add(f"words = {constant(type(self._words).from_buffer_copy)}({constant(self._words)})")
        for number, name in enumerate([*tensors, *scalars, *plan.scratch]):
            (at, low), value = self._places[name], f"v{number}"
            if name in plan.scratch:
                code.add(f"{value} = {constant(partial(self._new_scratch, name))}()")
                value += ".ctypes.data"
            if name in scalars:
                encode = encoder(name, FROM_NUMPY[plan.scalars[name].dtype])
                value = f"int.from_bytes({constant(encode)}({value}), 'little')"
            code.add(f"words[{at}] = {value} + {low}")
        code.add(f"{constant(self._launch)}(words)")
        return code.function()

    def _new_scratch(self, name: str) -> np.ndarray:
        array = self._plan.allocate(name, self._allocators[name])
        if name in self._plan.fills:
            NUMPY.fill(array, self._plan.fills[name])
        return array


def _allocator(library: Library, memory: ArrayInfo) -> Callable[[], Any]:
    """A function that allocates a result. As on a GPU, its contents are uninitialized."""
    dtype, shape, *_ = memory
    return partial(np.empty, shape, dtype.numpy) if library is NUMPY else library.allocator(dtype, shape, None)
