"""Scratch memory from a stream-ordered pool of HIP."""

from __future__ import annotations

from tilewright.runtime.calls.workspaces import Workspace
from tilewright.runtime.devices.hip.driver import HipDevice


class HipScratch:
    def __init__(self, workspace: Workspace, device: HipDevice) -> None:
        self._workspace, self._device = workspace, device

    def allocate(self, stream: int) -> int:
        with (device := self._device).current():
            return device.get("hipMallocFromPoolAsync", self._workspace.size_bytes, device.scratch_pool, stream)

    def free(self, address: int, stream: int) -> None:
        with self._device.current():
            self._device.call("hipFreeAsync", address, stream)

    def clear(self, address: int, stream: int) -> None:
        with self._device.current():
            for clear in self._workspace.clears:
                self._fill(address + clear.offset_bytes, clear.pattern, clear.size_bytes, stream)

    def _fill(self, address: int, pattern: bytes, size_bytes: int, stream: int) -> None:
        if (width := len(pattern)) <= 4:
            value = int.from_bytes(pattern, "little", signed=width == 4)
            self._device.call(f"hipMemsetD{8 * width}Async", address, value, size_bytes // width, stream)
            return
        # No memset takes 8 bytes, so the first element is set in halves, and copies then double what is done.
        self._fill(address, pattern[:4], 4, stream)
        self._fill(address + 4, pattern[4:], 4, stream)
        while width < size_bytes:
            self._device.copy(address + width, address, min(width, size_bytes - width), stream)
            width *= 2
