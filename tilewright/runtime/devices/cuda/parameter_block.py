"""A kernel's parameters behind a `CUlaunchConfig`, and the call that launches them."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Sequence
from functools import partial

from tilewright.lowering.abi import Interface
from tilewright.runtime.calls.plans import Plan
from tilewright.runtime.devices.cuda.driver import CudaDevice
from tilewright.runtime.devices.gpu.parameters import Parameters

_SIZES, _STREAM = struct.Struct("<7I4x"), struct.Struct("<QQI4x")
"""The two parts of a `CUlaunchConfig`: the grid, the block and shared memory; the stream, and the attributes."""
_OVERLAP = ctypes.create_string_buffer(struct.pack("<I4xi60x", 6, 1))
"""A `CUlaunchAttribute` that sets `CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION` to 1."""
_CONFIG_BYTES = _SIZES.size + _STREAM.size


def launch_attributes(interface: Interface, device: CudaDevice) -> tuple[int, int]:
    """The address of the launch's attributes, and their number."""
    return (ctypes.addressof(_OVERLAP), 1) if interface.overlaps and device.can_overlap else (0, 0)


class ParameterBlock(Parameters):
    def __init__(
        self,
        interface: Interface,
        plan: Plan,
        device: CudaDevice,
        function: int,
        tensors: Sequence[str],
        scalars: Sequence[str],
    ) -> None:
        super().__init__(interface, plan, tensors, scalars, _CONFIG_BYTES, _STREAM)
        sizes = (*plan.cuda_grid(interface), interface.threads, 1, 1, interface.shared_bytes)
        _SIZES.pack_into(self._memory, self._start - _CONFIG_BYTES, *sizes)
        self.launch = self._launcher(device, function, sizes, plan.program.resident)
        context = ctypes.c_uint64()
        self.context = memoryview(context).cast("B").cast("Q")
        self.ask_context = partial(device.native.cuCtxGetCurrent, ctypes.byref(context))

    def _launcher(self, device: CudaDevice, function: int, sizes: Sequence[int], resident: bool) -> Callable[[], int]:
        handle, pointers = _pointer(function), _pointer(self.pointers)
        if resident:
            launch = partial(device.native.cuLaunchCooperativeKernel, handle, *sizes)
            return lambda: launch(ctypes.c_void_p(self.stream), pointers)
        # A ctypes call costs more for each argument, and `cuLaunchKernel` has eleven.
        config = _pointer(ctypes.addressof(self._memory) + self._start - _CONFIG_BYTES)
        return partial(device.native.cuLaunchKernelEx, config, handle, pointers, None)


def _pointer(address: int) -> object:
    """A pointer that ctypes passes without conversion. It would convert a `c_void_p` on every call."""
    return ctypes.byref(ctypes.c_char.from_address(address))
