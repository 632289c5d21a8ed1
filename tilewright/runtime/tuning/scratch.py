"""Scratch copies of the tensors that a kernel writes, so that tuning does not modify the user's tensors."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.runtime.calls.arguments import Call
from tilewright.runtime.calls.plans import Plan
from tilewright.runtime.devices.gpu.device import Device
from tilewright.runtime.frameworks.arrays import ArrayInfo, DeviceLibrary
from tilewright.semantic.ir.dtypes import U8

_ALIGNMENT_BYTES = 256


@dataclass
class _Region:
    """The bytes from `start` to `end`, which hold tensors whose address ranges overlap."""

    start: int
    end: int
    names: list[str]


class Scratch:
    """`values` has the call's arguments and results, with a copy for each tensor that is written or overlaps one.

    A region is copied whole, so strides, alignment and aliases stay as they were. The driver's calls here need the
    device's context to be current.
    """

    def __init__(self, call: Call, plan: Plan, device: Device) -> None:
        library = next(call.libraries[name] for name in plan.tensors if name in call.libraries)
        assert isinstance(library, DeviceLibrary)
        self._library, self._device, self.stream = library, device, library.stream_getter()(device.number)
        self.values: dict[str, Any] = dict(call.values)
        self._copies: list[tuple[int, int | None, int]] = []
        """For each region: the destination, the source (None for zeros), and the size in bytes."""
        self._placed: dict[str, ArrayInfo] = {}
        outputs = plan.written.difference(plan.scratch)  # Each launch provides the kernel's own `scratch` tensors.
        self._written = [name for name, x in plan.tensors.items() if name in outputs and not x.is_empty]
        for region in overlapping_regions(call):
            if plan.written.intersection(region.names):
                self._place(region, plan, region.start)
        for name in plan.allocated:
            if name in self._written:
                self._place(_Region(0, plan.tensors[name].byte_range[1], [name]), plan, None)

    def allocate(self, size_bytes: int) -> tuple[Any, int]:
        """Returns a new array of bytes, and its address."""
        data = self._library.allocator(U8, (size_bytes,), self._device.number)()
        return data, self._library.address_getter()(data)

    def _place(self, region: _Region, plan: Plan, source: int | None) -> None:
        size_bytes = region.end - region.start
        data, address = self.allocate(size_bytes + -size_bytes % _ALIGNMENT_BYTES + _ALIGNMENT_BYTES)
        address += (region.start - address) % _ALIGNMENT_BYTES
        self._copies.append((address, source, size_bytes))
        for name in region.names:
            memory = plan.tensors[name]
            self._placed[name] = memory._replace(address=memory.address - region.start + address)
            self.values[name] = self._library.view(data, self._placed[name])

    def reset(self) -> None:
        """Restores the copies. New results are zeroed, so that elements which no candidate writes compare equal."""
        for address, source, size_bytes in self._copies:
            if source is None:
                self._device.memset(address, 0, size_bytes, self.stream)
            else:
                self._device.copy(address, source, size_bytes, self.stream)

    def outputs(self) -> dict[str, np.ndarray]:
        self._device.synchronize(self.stream)
        return {name: self._read(self._placed[name]) for name in self._written}

    def _read(self, memory: ArrayInfo) -> np.ndarray:
        low, high = memory.byte_range
        data, strides = self._device.read(memory.address + low, high - low), memory.strides
        return np.ndarray(memory.shape, memory.dtype.numpy, data, -low, [x * memory.dtype.bytes for x in strides])


def overlapping_regions(call: Call) -> list[_Region]:
    present = [(name, x.address, x.byte_range) for name, x in call.tensors.items() if not x.is_empty]
    regions: list[_Region] = []
    for start, end, name in sorted((address + low, address + high, name) for name, address, (low, high) in present):
        if regions and start < regions[-1].end:
            regions[-1].end = max(regions[-1].end, end)
            regions[-1].names.append(name)
        else:
            regions.append(_Region(start, end, [name]))
    return regions
