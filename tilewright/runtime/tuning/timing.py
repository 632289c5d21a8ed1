"""How long a call takes."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import ExitStack

from tilewright.runtime.devices.gpu.device import Device

FLUSH_BYTES = 256 << 20
_HEAD_START = 16
"""Extra L2 flushes that keep the device busy while the host queues the first call, which hides the launch overhead."""


def device_seconds(
    call: Callable[[], object],
    repeats: int,
    device: Device,
    flush_address: int,
    stream: int = 0,
    prepare: Callable[[], object] = lambda: None,
) -> list[float]:
    """The GPU time of each of `repeats` calls. Before each, `prepare` runs and a write of `FLUSH_BYTES` flushes L2."""
    with device.current(), ExitStack() as stack:
        events = [[stack.enter_context(device.timing_event()) for _ in range(2)] for _ in range(repeats)]
        for repeat, (start, end) in enumerate(events):
            prepare()
            for _ in range(1 if repeat else _HEAD_START):
                device.memset(flush_address, 0, FLUSH_BYTES, stream)
            device.record(start, stream)
            call()
            device.record(end, stream)
        device.synchronize_all()
        return [device.seconds_between(start, end) for start, end in events]


def host_seconds(call: Callable[[], object], repeats: int) -> list[float]:
    call()
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return times


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{seconds * scale:.4g} {unit}"
