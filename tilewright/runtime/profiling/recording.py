"""All that was measured of one call, as plain data. A report needs nothing else, and so no GPU."""

from __future__ import annotations

from dataclasses import dataclass

from tilewright.lowering.probes.plan import Activity, Probe, SourceLine
from tilewright.runtime.profiling.instructions import Cost
from tilewright.runtime.profiling.samples import Samples


@dataclass(frozen=True)
class Gpu:
    """A peak is 0 where it is unknown."""

    name: str
    sms: int
    lanes: int
    cycles_per_second: float
    bytes_per_second: float
    tensor_flops_per_cycle: int
    lanes_per_cycle: dict[str, int]


@dataclass(frozen=True)
class Track:
    """A row of the timeline: one copy of a role, as its first warp saw it."""

    name: str
    warp: int


@dataclass(frozen=True)
class Recording:
    title: str
    gpu: Gpu
    grid: tuple[int, int, int]
    """As launched."""
    is_persistent: bool
    own_warps: int
    tracks: list[Track]
    probes: list[Probe]
    costs: dict[tuple[int, int], Cost]
    """For each pair of probes that followed one another."""
    texts: dict[SourceLine, str]
    dram_bytes: int
    """The sectors that were read, and those that were written."""
    seconds: float
    instrumented_seconds: float
    sampled_seconds: float
    """Those two are medians. This is the one instrumented launch that `samples` are from."""
    survey: Samples
    """A launch that kept only the headers, and so has room for many more blocks."""
    samples: Samples
    side_effects: list[str]
    """What the probes did to the build, such as make it spill."""

    def lines_between(self, pair: tuple[int, int]) -> dict[SourceLine, float]:
        """Each line's share of the interval from one probe to another."""
        probe = self.probes[pair[0]]
        shares = self.costs[pair].lines if probe.activity is Activity.WORK and probe.is_divided else {}
        return shares or {probe.line: 1}

    @property
    def slowdown(self) -> float:
        return self.instrumented_seconds / self.seconds - 1
