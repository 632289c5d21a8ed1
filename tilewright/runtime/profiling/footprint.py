"""The bytes that must pass through DRAM: each sector that a kernel reads, once, and each that it writes, once.

A build of its own sets a byte for every sector that it accesses. So masks, gathers, strides and aliases count exactly.
"""

from __future__ import annotations

from itertools import product
from math import prod

import numpy as np

from tilewright.lowering.probes.plan import marks_parameter
from tilewright.runtime.calls.arguments import Call
from tilewright.runtime.calls.plans import Plan
from tilewright.runtime.devices.cuda.driver import CudaDevice
from tilewright.runtime.tuning.scratch import overlapping_regions

_CHUNK_BYTES = 64 << 20


class Marks:
    """The layout of the marks. Tensors that overlap share theirs."""

    def __init__(self, call: Call, plan: Plan) -> None:
        self._sector_bytes = sector = plan.program.target.cache.sector_bytes
        self._offsets = {marks_parameter(name, is_written): 0 for name in plan.tensors for is_written in (False, True)}
        self.size_bytes = 1
        for region in overlapping_regions(call):
            for is_written in (False, True)[: 1 + bool(plan.written.intersection(region.names))]:
                origin = self.size_bytes - region.start // sector
                for name in region.names:
                    self._offsets[marks_parameter(name, is_written)] = origin + call.tensors[name].address // sector
                self.size_bytes = origin + -(-region.end // sector)
        for name, is_written in product(plan.scratch, (False, True)):  # Each starts at the start of a sector.
            self._offsets[marks_parameter(name, is_written)] = self.size_bytes
            self.size_bytes += -(-prod(plan.tensors[name].shape) * plan.tensors[name].dtype.bytes // sector)

    def parameters(self, address: int) -> dict[str, np.ndarray]:
        return {name: np.array(address + offset, np.uint64) for name, offset in self._offsets.items()}

    def marked_bytes(self, device: CudaDevice, address: int) -> int:
        chunks = ((at, min(_CHUNK_BYTES, self.size_bytes - at)) for at in range(0, self.size_bytes, _CHUNK_BYTES))
        return self._sector_bytes * sum(int(np.count_nonzero(device.read(address + at, size))) for at, size in chunks)
