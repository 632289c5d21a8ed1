"""The calls that launch a kernel on HIP."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Sequence
from functools import partial

from tilewright.lang.errors import LaunchError
from tilewright.lowering.abi import Interface
from tilewright.runtime.calls.plans import Plan
from tilewright.runtime.calls.workspaces import Workspace
from tilewright.runtime.devices.gpu.launch import GpuLaunch
from tilewright.runtime.devices.gpu.parameters import Parameters
from tilewright.runtime.devices.hip.driver import HipDevice
from tilewright.runtime.devices.hip.scratch import HipScratch

_STREAM = struct.Struct("<Q")


class HipParameters(Parameters):
    """HIP appends the hidden arguments, such as the block counts, as the code object's metadata asks."""

    def __init__(
        self,
        interface: Interface,
        plan: Plan,
        device: HipDevice,
        function: int,
        tensors: Sequence[str],
        scalars: Sequence[str],
    ) -> None:
        super().__init__(interface, plan, tensors, scalars, _STREAM.size, _STREAM)
        # Shared memory is static in the code object, and any asked for here would come on top.
        sizes = map(ctypes.c_uint, (*plan.cuda_grid(interface), interface.threads, 1, 1, 0))
        stream = ctypes.c_void_p.from_buffer(self._memory, self._stream_at)  # It reads what `write` put there.
        arguments = ctypes.c_void_p(function), *sizes, stream, ctypes.c_void_p(self.pointers)
        if plan.program.resident:
            self.launch = partial(_launch_resident, device, plan.program.name, stream, arguments)
        else:
            self.launch = partial(device.native.hipModuleLaunchKernel, *arguments, None)
        current = ctypes.c_int()
        self.context = memoryview(current).cast("B").cast("i")
        self.ask_context = partial(device.native.hipGetDevice, ctypes.byref(current))


def _launch_resident(device: HipDevice, name: str, stream: ctypes.c_void_p, arguments: Sequence[object]) -> int:
    """Some releases run a cooperative launch at once during a capture, and leave it out of the graph."""
    if stream.value and device.is_capturing(stream.value):
        raise LaunchError(f"`{name}` is launched with `resident=True`, which cannot be captured on an AMD GPU")
    return device.native.hipModuleLaunchCooperativeKernel(*arguments)


class HipLaunch(GpuLaunch):
    _device: HipDevice

    def _bind(self, interface: Interface, function: int) -> None:
        plan, device = self.plan, self._device
        self._new_block = partial(HipParameters, interface, plan, device, function, self._tensors, self._scalars)

    def _scratch_memory(self, workspace: Workspace) -> HipScratch:
        return HipScratch(workspace, self._device)

    def _failure(self, status: int) -> LaunchError:
        function = "hipModuleLaunchCooperativeKernel" if self.plan.program.resident else "hipModuleLaunchKernel"
        return self._device.failure(function, status)
