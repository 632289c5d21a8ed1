"""The memory of a launch plan's counters.

A stream's launches access memory in turn and leave the counters zero, so they share a set, and none has to clear it.
A graph may replay on any stream at any time, so a captured call gets a set of its own, at the end of its workspace.
The shared sets come from the driver, since a graph's pool may hold nothing that outlives a call.
"""

from __future__ import annotations

from tilewright.runtime.calls.launch_plans import COUNTER_BYTES
from tilewright.runtime.devices.gpu.device import Device

SPARE_BYTES = 8192
"""What follows a shared set. Only a plan of one launch may use it: between two, another thread could overwrite it."""
_PER_THREAD_STREAM = 2
"""The per-thread default stream of CUDA and HIP: one handle that names a different stream in each thread."""


def shared_counters(device: Device, stream: int) -> int:
    """The address of the stream's counters, or 0 if the call needs its own."""
    if stream == _PER_THREAD_STREAM or (stream and device.is_capturing(stream)):
        return 0
    if (address := device.counters.get(stream)) is None:
        new = cleared_counters(device, device.allocate(COUNTER_BYTES + SPARE_BYTES), stream)
        address = device.counters.setdefault(stream, new)
    return address


def cleared_counters(device: Device, address: int, stream: int) -> int:
    with device.current():
        device.memset(address, 0, COUNTER_BYTES, stream)
    return address
