"""The buffer that an instrumented kernel fills: which blocks get a part of it, and the intervals that it holds."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from math import ceil

import numpy as np

from tilewright.lowering.probes import plan
from tilewright.lowering.probes.plan import HEADER, HEADER_BYTES, SAMPLE, SAMPLE_BYTES, START

END = -1
"""Stands for the probe that follows a warp's last one."""
_ALL = 1 << 32
_LEAST_BLOCKS = 4
"""Samples are dropped rather than leave room for fewer blocks. Spreading them evenly may then record one less."""
_GOLDEN = (5**0.5 - 1) / 2
"""The fraction in the distance between recorded blocks. It keeps them out of step with any period of the grid."""


@dataclass(frozen=True)
class Selection:
    """Which blocks a launch records, and how many samples each of their warps has room for."""

    blocks: int
    warps: int
    capacity: int
    rate: int
    phase: int

    @staticmethod
    def within(
        budget_bytes: int, blocks: int, warps: int, samples: int, including: int = 0, preferred_bytes: int = _ALL
    ) -> Selection:
        """As many blocks as fit with `samples` for each warp, evenly spread, with the block `including` among them.

        Only the first few blocks may take more than `preferred_bytes`.
        """
        most = (budget_bytes // (warps * min(blocks, _LEAST_BLOCKS)) - HEADER_BYTES) // (2 * SAMPLE_BYTES)
        capacity = 2 * min(-(-samples // 2), most)  # Headers are written in vectors of 16 bytes.
        block_bytes = warps * (HEADER_BYTES + SAMPLE_BYTES * capacity)
        recorded = max(_LEAST_BLOCKS, min(budget_bytes, preferred_bytes) // block_bytes)
        rate = _ALL if recorded >= blocks else int(_ALL / (ceil(blocks / recorded - _GOLDEN) + _GOLDEN))
        return Selection(blocks, warps, capacity, rate, -including * rate % _ALL)

    @property
    def warp_bytes(self) -> int:
        return HEADER_BYTES + SAMPLE_BYTES * self.capacity

    @property
    def _places(self) -> int:
        return ((self.blocks - 1) * self.rate + self.phase >> 32) + 1

    @property
    def size_bytes(self) -> int:
        return self._places * self.warps * self.warp_bytes

    def parameters(self, address: int) -> dict[str, np.ndarray]:
        values = {plan.BUFFER: address, plan.WARP_BYTES: self.warp_bytes, plan.RATE: self.rate, plan.PHASE: self.phase}
        return {name: np.array(value, np.uint64) for name, value in (values | {plan.ZERO: 0}).items()}

    def decode(self, data: np.ndarray) -> Samples:
        kind = np.dtype([("header", HEADER), ("samples", SAMPLE, (self.capacity,))])
        first = int(self.phase >= self.rate)  # No block of the grid would take place 0.
        records = data[: self.size_bytes].view(kind).reshape(self._places, self.warps)[first:]
        places = np.arange(first, self._places, dtype=np.uint64)
        numbers = ((places << np.uint64(32)) + np.uint64(self.rate - 1) - np.uint64(self.phase)) // np.uint64(self.rate)
        return Samples(numbers.astype(np.int64), records["header"], records["samples"])


@dataclass(frozen=True)
class Intervals:
    """Arrays with an element for each interval, warp after warp, and in order of time within a warp."""

    block: np.ndarray
    """An index into `Samples.blocks`."""
    warp: np.ndarray
    probe: np.ndarray
    following: np.ndarray
    start: np.ndarray
    """In cycles since the block began."""
    cycles: np.ndarray

    def pairs(self) -> tuple[list[tuple[int, int]], np.ndarray]:
        """Each distinct probe with the one that followed it, and for each interval the index of its pair."""
        keys, index = np.unique(self.probe.astype(np.int64) << 32 | self.following - END, return_inverse=True)
        return [(key >> 32, (key & _ALL - 1) + END) for key in keys.tolist()], index


@dataclass(frozen=True)
class Samples:
    blocks: np.ndarray
    """The number of each recorded block in the launched grid, x fastest."""
    headers: np.ndarray
    """By block and warp."""
    readings: np.ndarray
    """By block, warp and position."""

    @cached_property
    def wanted(self) -> np.ndarray:
        """The samples that each warp took, whether or not they had room."""
        return (self.headers["sample_bytes"] // SAMPLE_BYTES).astype(np.int64)

    @cached_property
    def kept(self) -> np.ndarray:
        return np.minimum(self.wanted, self.readings.shape[2])

    @cached_property
    def start_ns(self) -> np.ndarray:
        """Of each block, since the first one began."""
        return (self.headers["start_ns"].min(1) - self.headers["start_ns"].min()).astype(np.int64)

    @cached_property
    def end_ns(self) -> np.ndarray:
        return (self.headers["end_ns"].max(1) - self.headers["start_ns"].min()).astype(np.int64)

    @cached_property
    def _first_cycle(self) -> np.ndarray:
        """Clocks have 32 bits and wrap, so only differences within one SM mean anything."""
        starts = self.headers["start_cycle"]
        return starts[:, 0] + (starts - starts[:, :1]).view(np.int32).min(1).view(np.uint32)

    @cached_property
    def cycles(self) -> np.ndarray:
        """How long each block ran."""
        return (self.headers["end_cycle"] - self._first_cycle[:, None]).max(1).astype(np.int64)

    def intervals(self, own_warps: int, chosen: slice = slice(None)) -> Intervals:
        """Of the chosen blocks. The interval that is cut by a full buffer is left out, and so is a worker's first."""
        headers, readings, kept = self.headers[chosen], self.readings[chosen], self.kept[chosen, :, None]
        length = int(kept.max())
        shape = (*headers.shape, length + 2)
        cycle, probe = np.zeros(shape, np.uint32), np.full(shape, START, np.int32)
        cycle[..., 0] = headers["start_cycle"]
        cycle[..., 1:-1], probe[..., 1:-1] = readings["cycle"][..., :length], readings["probe"][..., :length]
        np.put_along_axis(cycle, kept + 1, headers["end_cycle"][..., None], 2)
        np.put_along_axis(probe, kept + 1, END, 2)
        cycle -= self._first_cycle[chosen, None, None]
        is_whole = np.arange(length + 1) < kept + (self.wanted[chosen, :, None] == kept)
        is_whole[:, own_warps:, 0] = False
        block, warp, _ = np.indices(is_whole.shape, np.int32, sparse=True)
        columns = block + (chosen.start or 0), warp, probe[..., :-1], probe[..., 1:], cycle[..., :-1], np.diff(cycle)
        return Intervals(*(np.broadcast_to(column, is_whole.shape)[is_whole] for column in columns))
