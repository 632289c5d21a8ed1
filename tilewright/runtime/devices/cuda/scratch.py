"""Scratch memory from a stream-ordered pool of CUDA."""

from __future__ import annotations

from typing import Any

from tilewright.runtime.calls.workspaces import Workspace
from tilewright.runtime.devices.cuda.driver import CudaDevice


class CudaScratch:
    def __init__(self, workspace: Workspace, device: CudaDevice) -> None:
        self._workspace, self._device, self._context = workspace, device, int(device.context)
        self._memsets: list[tuple[str, int, tuple[int, ...]]] = []
        """The driver's function, the offset, and the arguments between the address and the stream."""
        for clear in workspace.clears:
            at, size, word, high = clear.offset_bytes, clear.size_bytes, clear.pattern[:4], clear.pattern[4:]
            arguments = int.from_bytes(word, "little"), size // len(word)
            self._memsets.append((f"cuMemsetD{8 * len(word)}Async", at, arguments))
            if high:  # No memset takes 8 bytes, so the high words are a column of their own.
                self._memsets.append(("cuMemsetD2D32Async", at + 4, (8, int.from_bytes(high, "little"), 1, size // 8)))

    def allocate(self, stream: int) -> int:
        device = self._device
        return int(self._call("cuMemAllocFromPoolAsync", self._workspace.size_bytes, device.scratch_pool, stream))

    def free(self, address: int, stream: int) -> None:
        self._call("cuMemFreeAsync", address, stream)

    def clear(self, address: int, stream: int) -> None:
        for function, offset, arguments in self._memsets:
            self._call(function, address + offset, *arguments, stream)

    def _call(self, *arguments: Any) -> Any:
        """Asking for the context costs less than pushing and popping it."""
        call = self._device.call
        if int(call("cuCtxGetCurrent")) == self._context:
            return call(*arguments)
        with self._device.current():
            return call(*arguments)
