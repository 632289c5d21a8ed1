"""Adds up the intervals of a recording: time by role, line and activity, and the use of each of the GPU's units."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from math import prod

import numpy as np

from tilewright.lowering.probes.plan import Activity, Probe, SourceLine
from tilewright.runtime.profiling.recording import Recording
from tilewright.runtime.profiling.samples import Intervals, Samples

Shares = dict[Activity, float]


@dataclass(frozen=True)
class Item:
    """The time that the warps of one role spent on one activity of one line."""

    role: str
    line: SourceLine
    activity: Activity
    stages: int
    ring: SourceLine | None


class Totals:
    """Of some intervals, each of which stands for `weights` of its kind."""

    def __init__(self, recording: Recording, intervals: Intervals, weights: np.ndarray | float = 1.0) -> None:
        self._recording, (self._pairs, index) = recording, intervals.pairs()
        weights = np.broadcast_to(weights, index.shape)
        self._warps = defaultdict[str, set[int]](set)
        width = recording.samples.headers.shape[1]
        for key in np.flatnonzero(np.bincount(intervals.probe * width + intervals.warp)).tolist():
            if (probe := recording.probes[key // width]).activity is not Activity.IDLE:
                self._warps[probe.role].add(key % width)
        self._counts, self._cycles = (np.bincount(index, x).tolist() for x in (weights, weights * intervals.cycles))

    def by_probe(self) -> Iterator[tuple[Probe, float, float]]:
        """Each probe that was reached, with the number and the cycles of its intervals."""
        sums = defaultdict[int, np.ndarray](lambda: np.zeros(2))
        for (probe, _), count, cycles in zip(self._pairs, self._counts, self._cycles):
            sums[probe] += count, cycles
        for probe, (count, cycles) in sums.items():
            yield self._recording.probes[probe], float(count), float(cycles)

    @cached_property
    def cycles(self) -> dict[Item, float]:
        found = defaultdict[Item, float](float)
        for pair, cycles in zip(self._pairs, self._cycles):
            probe = self._recording.probes[pair[0]]
            lines = {} if probe.activity is Activity.IDLE else self._recording.lines_between(pair)
            for line, share in lines.items():
                found[Item(probe.role, line, probe.activity, probe.stages, probe.ring)] += cycles * share
        return {item: cycles for item, cycles in found.items() if cycles}

    @cached_property
    def roles(self) -> dict[str, float]:
        """The cycles of all of each role's warps."""
        found = defaultdict[str, float](float)
        for item, cycles in self.cycles.items():
            found[item.role] += cycles
        return dict(found)

    @cached_property
    def main_role(self) -> str:
        """The role that the kernel waits for: that whose warps take longest, leaving out waits for a consumer.

        A consumer lasts about as long as a slow producer, and among such equals the role with more warps is taken.
        """
        busy = dict.fromkeys(self.roles, 0.0)
        for item, cycles in self.cycles.items():
            busy[item.role] += cycles * (item.activity is not Activity.EMPTY)
        each = {role: cycles / len(self._warps[role]) for role, cycles in busy.items()}
        return max((role for role in busy if each[role] >= 0.9 * max(each.values())), key=busy.__getitem__)

    def items(self, role: str) -> dict[Item, float]:
        """The shares of a role's time, greatest first."""
        ranked = sorted(self.cycles.items(), key=lambda pair: -pair[1])
        return {item: cycles / self.roles[role] for item, cycles in ranked if item.role == role}

    def lines(self, role: str) -> dict[SourceLine, Shares]:
        found = defaultdict[SourceLine, Shares](lambda: defaultdict(float))
        for item, share in self.items(role).items():
            found[item.line][item.activity] += share
        return {line: dict(found[line]) for line in sorted(found)}

    def shares(self, role: str) -> Shares:
        lines = self.lines(role).values()
        return {x: total for x in Activity if (total := sum(shares.get(x, 0) for shares in lines))}

    def instructions(self, unit: str) -> float:
        costs = self._recording.costs
        return sum(count * costs[pair].counts.get(unit, 0) for pair, count in zip(self._pairs, self._counts))


def of_launch(recording: Recording) -> Totals:
    """Estimates the totals of all blocks from those that were recorded."""
    samples, intervals = recording.samples, recording.samples.intervals(recording.own_warps)
    for_dropped = (samples.wanted + 1) / (samples.kept + (samples.kept == samples.wanted)).clip(1)
    weights = _block_weights(recording)[:, None] * for_dropped
    return Totals(recording, intervals, weights[intervals.block, intervals.warp])


def of_block(recording: Recording, index: int) -> Totals:
    return Totals(recording, recording.samples.intervals(recording.own_warps, slice(index, index + 1)))


def _block_weights(recording: Recording) -> np.ndarray:
    """The survey's longest block is always recorded, so it stands only for itself, and the others for all the rest."""
    survey, samples, blocks = recording.survey, recording.samples, prod(recording.grid)
    if len(samples.blocks) == blocks:
        return np.ones(blocks)
    longest = survey.blocks[survey.cycles.argmax()]
    surveyed, recorded = ((x.wanted[x.blocks != longest] + 1).sum() for x in (survey, samples))
    return np.where(samples.blocks == longest, 1, surveyed * (blocks - 1) / (len(survey.blocks) - 1) / recorded)


def sampled_clock(recording: Recording) -> float:
    """The cycles per second of the samples. The nanosecond timer ticks coarsely, which evens out over many warps."""
    headers, highest = recording.samples.headers, recording.gpu.cycles_per_second
    cycles, nanoseconds = ((headers[f"end_{x}"] - headers[f"start_{x}"]).sum(dtype=float) for x in ("cycle", "ns"))
    measured = 1e9 * cycles / max(nanoseconds, 1)
    return min(measured, highest or measured)


def _median_clock(recording: Recording) -> float:
    """A GPU at its power limit slows down as the launches go on, and the samples are from the last one."""
    clock = sampled_clock(recording) * max(1.0, recording.sampled_seconds / recording.instrumented_seconds)
    return min(clock, recording.gpu.cycles_per_second or clock)


def running_blocks(samples: Samples) -> tuple[np.ndarray, np.ndarray]:
    """The times in nanoseconds at which blocks start or end, and how many are running from each on."""
    times = np.unique(np.concatenate([samples.start_ns, samples.end_ns]))
    started, ended = (np.searchsorted(np.sort(x), times, "right") for x in (samples.start_ns, samples.end_ns))
    return times, started - ended


@dataclass(frozen=True)
class Usage:
    """Each share is of what the whole GPU could do in the time of the real kernel. It is None if that is unknown."""

    cycles_per_second: float
    dram_bytes: int
    requested_bytes: float
    dram: float | None
    flops: float
    flops_per_cycle: float
    """Of one SM, as if all operands had 16 bits."""
    tensor_cores: float | None
    arithmetic: float
    arithmetic_unit: str
    tail: float | None
    """The share of the GPU that stands idle between the start of the last block and the end of the kernel."""

    @staticmethod
    def of(recording: Recording, totals: Totals) -> Usage:
        gpu, seconds, clock = recording.gpu, recording.seconds, _median_clock(recording)
        amounts = [count * np.array([x.bytes, x.flops, x.flops_as_16_bit]) for x, count, _ in totals.by_probe()]
        (requested, flops, as_16_bit), distinct = np.sum(amounts, axis=0).tolist(), recording.dram_bytes
        cycles = seconds * clock * gpu.sms
        units = {x: totals.instructions(x) * gpu.lanes / rate / cycles for x, rate in gpu.lanes_per_cycle.items()}
        busiest = max(units, key=units.__getitem__)
        dram = distinct / seconds / gpu.bytes_per_second if gpu.bytes_per_second else None
        rate, peak = as_16_bit / cycles, gpu.tensor_flops_per_cycle
        tensor = min(1.0, rate / peak) if peak else None if flops else 0.0
        memory, arithmetic = (distinct, requested, dram), (min(1.0, units[busiest]), busiest)
        return Usage(clock, *memory, flops, rate, tensor, *arithmetic, _tail(recording))


def _tail(recording: Recording) -> float | None:
    """The GPU counts as full with the most blocks that ever ran at once, or with one on each SM if that is more."""
    survey, sms = recording.survey, recording.gpu.sms
    if len(survey.blocks) < prod(recording.grid):
        return None
    times, running = running_blocks(survey)
    if len(times) < 2:
        return max(0.0, 1 - len(survey.blocks) / sms)
    room = max(sms, running.max())
    # While blocks wait for their turn, a free place is only a moment's gap.
    is_tail = (times[:-1] >= survey.start_ns.max()) | (len(survey.blocks) <= sms)
    return float((np.diff(times) * (1 - running[:-1] / room))[is_tail].sum() / times[-1])
