"""A launch on a GPU, prepared once for all the calls that differ only in addresses and scalars."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence, Set
from functools import cached_property
from itertools import combinations
from math import prod
from typing import Any

from tilewright.lang.errors import LaunchError
from tilewright.lowering.abi import LOG_BYTES, LOG_RECORD_BYTES, Interface
from tilewright.runtime.calls.arguments import Call
from tilewright.runtime.calls.codegen import FunctionBuilder
from tilewright.runtime.calls.overlap import check_apart, near_distances
from tilewright.runtime.calls.plans import Plan
from tilewright.runtime.calls.scalars import encoder
from tilewright.runtime.calls.workspaces import Workspace, plan_workspace
from tilewright.runtime.devices.gpu import device_log
from tilewright.runtime.devices.gpu.device import Device
from tilewright.runtime.devices.gpu.parameters import Parameters
from tilewright.runtime.devices.gpu.scratch import ScratchMemory
from tilewright.runtime.devices.gpu.streams import MixedStreams
from tilewright.runtime.frameworks.arrays import DeviceLibrary
from tilewright.semantic.ir.dtypes import FROM_NUMPY, U8

DUMMY_BYTES = 256


class GpuLaunch(ABC):
    """`run(*values, *addresses)` takes a call's values and the addresses of its tensors, and returns its results."""

    _new_block: Callable[[], Parameters]
    _attributes: Sequence[int] = ()
    """What a block's `write` takes after the stream."""
    _maps: Sequence[tuple[int, Mapping[int, bytes]]] = ()
    """For each tensor map: the number of its tensor, and its bytes by that tensor's address."""

    def __init__(self, plan: Plan, device: Device, call: Call, private: Set[str] = frozenset()) -> None:
        """The user has not seen the `private` tensors, so their libraries need not be told of writes to them."""
        self.reads_log = True
        """Whether a launch of a kernel with `print` or `assert` waits for the GPU, and then prints or raises."""
        self.plan, self._device, self.names = plan, device, list(call.values)
        self.libraries = {name: found for name, found in call.libraries.items() if isinstance(found, DeviceLibrary)}
        given = [name for name in self.names if name in call.tensors]
        self._marked = [name for name in given if name in plan.written - private]
        self._results = [name for name in plan.allocated if name not in plan.scratch]
        self._tensors = [*given, *self._results, *plan.scratch]
        self._scalars = [name for name in self.names if name in plan.scalars]
        self.pairs = [
            (i, j, a.address == b.address)
            for (i, a), (j, b) in combinations(enumerate(plan.tensors[name] for name in given), 2)
            if {given[i], given[j]} & plan.written and not (a.is_empty or b.is_empty)
        ]
        """The pairs of tensors that must not partly overlap, and whether they share an address in every call."""
        if not plan.is_empty:
            self._load()

    @cached_property
    def at(self) -> Callable[..., None]:
        """As `Launchable.launch_at`, for a call that gives every result. It fills none of them."""
        plan = self.plan
        address = {name: f"a{at}" for at, name in enumerate(self._tensors)}
        value = {name: f"v{at}" for at, name in enumerate(self._scalars)}
        given = [variable for name, variable in address.items() if name not in plan.scratch]
        code = FunctionBuilder("launch", ["stream", *given, *value.values()])
        self._generate_encoding(code, value)
        if not plan.is_empty:
            self._generate_in_stream(code, None, address, value)
        code.add("return")
        return code.function()

    @cached_property
    def run(self) -> Callable[..., Any]:
        plan, tensors = self.plan, self._tensors
        value = {name: f"v{at}" for at, name in enumerate([*self.names, *self._results])}
        address = {name: f"a{at}" for at, name in enumerate(tensors)}
        code = FunctionBuilder(
            "run", [*map(value.__getitem__, self.names), *list(address.values())[: len(self.libraries)]]
        )
        ordered = {name: self.libraries[name] for name in plan.tensors if name in self.libraries}
        constant, (first, *others) = code.constant, dict.fromkeys(ordered.values())
        for i, j, same in self.pairs:
            if not same:
                low, high = map(constant, near_distances(plan.tensors[tensors[i]], plan.tensors[tensors[j]]))
                code.add(f"if {low} < a{j} - a{i} < {high}: {constant(self._check_apart)}({i}, a{i}, {j}, a{j})")
        self._generate_encoding(code, value)
        if mixed := others and constant(MixedStreams(self._device, ordered, plan.fills)):
            code.add(f"pairs = {mixed}.pairs()")
        for name in self._results:
            code.add(f"{value[name]} = {constant(first.allocator(*plan.tensors[name][:2], self._device.number))}()")
            code.add(f"{address[name]} = {constant(first.address_getter())}({value[name]})")
        for library in (first, *others):
            written = [value[name] for name in self._marked if self.libraries[name] is library]
            if written and (mark := library.write_marker()):
                code.add(f"{constant(mark)}(({', '.join(written)},))")
        for name, fill in plan.fills.items():
            if name not in plan.scratch:
                code.add(f"{constant(self.libraries.get(name, first).fill)}({value[name]}, {constant(fill)})")
        if not plan.is_empty:
            code.add(f"stream = {constant(first.stream_getter())}({self._device.number})")
            if mixed:
                code.add(f"{mixed}.before(pairs)")
            self._generate_in_stream(code, first, address, value)
            if mixed:
                code.add(f"{mixed}.after(pairs)")
        code.add(f"return {', '.join(value[name] for name in plan.results)}")
        return code.function()

    def _generate_encoding(self, code: FunctionBuilder, value: Mapping[str, str]) -> None:
        for name in self._scalars:
            encode = encoder(name, FROM_NUMPY[self.plan.scalars[name].dtype])
            code.add(f"{value[name]} = {code.constant(encode)}({value[name]})")

    def _generate_in_stream(
        self, code: FunctionBuilder, library: DeviceLibrary | None, address: Mapping[str, str], value: Mapping[str, str]
    ) -> None:
        maps = [f"{code.constant(known)}[a{at}]" for at, known in self._maps]
        rest = [*map(code.constant, self._attributes), *maps, *address.values(), *map(value.__getitem__, self._scalars)]
        if self.plan.scratch:
            self._generate_with_scratch(code, library, address, ", ".join(["stream", *rest]))
        else:
            self._generate_launch(code, ", ".join(["stream", *rest]))

    def _generate_with_scratch(
        self, code: FunctionBuilder, library: DeviceLibrary | None, address: Mapping[str, str], parameters: str
    ) -> None:
        constant, workspace = code.constant, plan_workspace(self.plan)
        memory = self._scratch_memory(workspace)

        def launch() -> None:
            code.add(*(f"{address[name]} = base + {constant(at)}" for name, at in workspace.offsets_bytes.items()))
            if workspace.clears:
                code.add(f"{constant(memory.clear)}(base, stream)")
            self._generate_launch(code, parameters)

        if library and library.frees_in_stream_order:
            code.add(f"scratch = {constant(library.allocator(U8, (workspace.size_bytes,), self._device.number))}()")
            code.add(f"base = {constant(library.address_getter())}(scratch)")
            launch()
        else:
            code.add(f"base = {constant(memory.allocate)}(stream)")
            with code.block("try:"):
                launch()
            code.add(f"finally: {constant(memory.free)}(base, stream)")

    def _generate_launch(self, code: FunctionBuilder, parameters: str) -> None:
        """The driver reads a parameter block without the GIL, so each launch takes one from a pool."""
        constant, pool = code.constant, code.constant([self._new_block()])
        code.add(f"try: block = {pool}.pop()", f"except IndexError: block = {constant(self._new_block)}()")
        code.add(f"block.write({parameters})")
        in_context = f"{constant(self._launch_in_context)}(block)"
        if self._dummies or self._sites:
            code.add(in_context)
        elif self._device.is_only_gpu and self._has_context(self._new_block()):
            code.add(f"if status := block.launch(): {constant(self._retry)}(block, status)")
        else:
            # The manual does not say what a launch does under another device's context, so that is never tried.
            code.add(f"if block.ask_context() or block.context[0] != {constant(int(self._device.context))}:")
            code.add(f"    {in_context}", f"elif status := block.launch(): raise {constant(self._failure)}(status)")
        code.add(f"{pool}.append(block)")

    def _load(self) -> None:
        plan, device = self.plan, self._device
        binary = plan.build(assemble=True).binary
        interface = binary.interface
        if interface.shared_bytes > device.shared_bytes:
            raise LaunchError(
                f"`{plan.program.name}` needs {interface.shared_bytes:,} bytes of shared memory, and {device} "
                f"gives a block {device.shared_bytes:,}"
            )
        self._dummies: set[int] = set()
        """Buffers that stand in for empty tensors, and that each launch zeroes."""
        with device.current():
            function = device.function(binary)
            if plan.program.resident:
                self._check_resident(function, interface)
        self._sites = interface.sites
        self._bind(interface, int(function))

    @abstractmethod
    def _bind(self, interface: Interface, function: int) -> None:
        """Sets `_new_block`, and any `_attributes` and `_maps`."""

    @abstractmethod
    def _scratch_memory(self, workspace: Workspace) -> ScratchMemory: ...

    @abstractmethod
    def _failure(self, status: int) -> LaunchError: ...

    def _check_resident(self, function: Any, interface: Interface) -> None:
        program, blocks = self.plan.program, prod(self.plan.grid)
        room = self._device.resident_blocks(function, interface.threads, interface.shared_bytes, program.cluster)
        if blocks > room:
            raise LaunchError(
                f"`{program.name}` is launched with `resident=True` and a grid of {blocks:,} blocks, and "
                f"{self._device} holds {room:,} at once; size the grid by `num_sms()`"
            )

    def _check_apart(self, i: int, address_i: int, j: int, address_j: int) -> None:
        first, second, tensors = self._tensors[i], self._tensors[j], self.plan.tensors
        a, b = tensors[first]._replace(address=address_i), tensors[second]._replace(address=address_j)
        check_apart(first, a, second, b, self.plan.written)

    def _has_context(self, block: Parameters) -> bool:
        return not block.ask_context() and block.context[0] == int(self._device.context)

    def _retry(self, block: Parameters, status: int) -> None:
        """Retries in the device's context. With one GPU, a wrong or missing context can only fail the launch."""
        if self._has_context(block):
            raise self._failure(status)
        self._launch_in_context(block)

    def _launch_in_context(self, block: Parameters) -> None:
        with self._device.current():
            for dummy in self._dummies:
                self._device.memset(dummy, 0, DUMMY_BYTES, block.stream)
            if self._sites:
                self._launch_with_log(block)
            elif status := block.launch():
                raise self._failure(status)

    def _launch_with_log(self, block: Parameters) -> None:
        device, stream = self._device, block.stream
        unread = device.is_capturing(stream) or not self.reads_log
        with device.log_lock:
            # A graph replays at any time, so it writes to a log of its own, which nothing reads.
            log = device.reserved("unread log" if unread else "log", LOG_BYTES)
            device.memset(log, 0, LOG_RECORD_BYTES, stream)
            block.set_log(log)
            if status := block.launch():
                raise self._failure(status)
            if not unread:
                device.synchronize(stream)
                device_log.report(lambda at, size: device.read(log + at, size).tobytes(), self._sites, self.plan.grid)
