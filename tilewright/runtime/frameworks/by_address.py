"""Filling and copying arrays through their addresses alone, for libraries that are asked for nothing else."""

from __future__ import annotations

from math import prod
from typing import Any

import numpy as np

from tilewright.runtime.devices import vendors
from tilewright.runtime.frameworks.arrays import ArrayInfo, DeviceLibrary, host_view


class ByAddress(DeviceLibrary):
    def fill(self, array: Any, value: np.ndarray) -> None:
        memory, data = self.memory("the array", array), value.tobytes()
        low, high = memory.byte_range
        is_dense = high - low == prod(memory.shape) * memory.dtype.bytes
        if memory.device is None or memory.is_empty or len(set(data)) > 1 or not is_dense:
            self.assign(array, value)
            return
        with (device := vendors.device(memory.device)).current():
            device.memset(memory.address + low, data[0], high - low, self.stream_getter()(memory.device))

    def to_numpy(self, array: Any) -> np.ndarray:
        if (memory := self.memory("the array", array)).is_empty:
            return np.empty(memory.shape, memory.dtype.numpy)
        if memory.device is None:
            return host_view(memory, array)
        (low, high), device = memory.byte_range, vendors.device(memory.device)
        device.wait(self.stream_getter()(memory.device))
        with device.current():
            data = device.read(memory.address + low, high - low)
        return host_view(memory._replace(address=data.ctypes.data - low, writable=True), data)

    def assign(self, array: Any, values: np.ndarray) -> None:
        if (memory := self.memory("the array", array)).is_empty or memory.device is None:
            self.to_numpy(array)[...] = values
            return
        low, high = memory.byte_range
        data, device = np.empty(high - low, np.uint8), vendors.device(memory.device)
        host_view(memory._replace(address=data.ctypes.data - low, writable=True), data)[...] = values
        device.wait(self.stream_getter()(memory.device))
        with device.current():
            for start, size in _runs(memory):  # The gaps between runs may belong to another array.
                device.write(memory.address + low + start, data.ctypes.data + start, size)
        device.wait(0)


def _runs(memory: ArrayInfo) -> list[tuple[int, int]]:
    """The array's contiguous runs of bytes, each as its offset from the lowest byte and its size."""
    size, starts = memory.dtype.bytes, [0]
    axes = sorted((abs(stride) * size, extent) for stride, extent in zip(memory.strides, memory.shape) if extent > 1)
    for step, extent in axes:
        if step == size and len(starts) == 1:
            size *= extent
        else:
            starts = [start + at * step for at in range(extent) for start in starts]
    return [(start, size) for start in starts]
