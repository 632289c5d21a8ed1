"""What the totals mean: the sentence on what bounds the kernel, and notes on what a reader should know."""

from __future__ import annotations

from collections.abc import Container, Iterator
from dataclasses import dataclass
from math import prod
from os.path import basename

import numpy as np

from tilewright.lang.diagnostics import plural
from tilewright.layouts.shapes import unflatten
from tilewright.lowering.probes.plan import Activity, SourceLine
from tilewright.runtime.profiling import totals as summing
from tilewright.runtime.profiling.recording import Recording
from tilewright.runtime.profiling.totals import Item, Usage

DOING = {
    Activity.WORK: "working",
    Activity.FULL: "waiting for a full stage",
    Activity.EMPTY: "waiting for an empty stage",
    Activity.MMA: "waiting for an MMA",
    Activity.BARRIER: "waiting at a barrier",
    Activity.LOAD: "waiting for a load",
    Activity.STORE: "waiting for a store",
}
_UNITS = {
    "issue": "the SMs' issue slots",
    "fp32": "the `f32` units",
    "fp64": "the `f64` units",
    "integer": "the integer and logic units",
    "special": "the special function units",
}
_CAUSES = {"arithmetic": (Activity.WORK,), "dram": (Activity.LOAD, Activity.STORE, Activity.FULL)}
"""What to blame when such a unit is busy. Warps then also queue at whatever they happened to do last."""
_BUSY = 0.6
"""A unit that is this busy bounds the kernel. Nsight Compute draws the line to latency at the same share."""
_SLOWEST_TENSOR_CORES = 512
"""FLOPs of an SM in a cycle, on the GeForce cards. Other cards with the same compute capability have twice that."""
_UNEVEN = 0.25
_OUTLIER, _OUTLIER_WITHOUT_LOOP = 1.5, 4
_DISTORTED = 0.1
_LEAST_ROLE = 0.01


@dataclass(frozen=True)
class Bound:
    kind: str
    share: float
    """The figure behind it."""
    line: SourceLine
    """The line that the sentence blames."""
    sentence: str


@dataclass(frozen=True)
class Straggler:
    """The longest block, against the median one."""

    index: int
    median_index: int
    ratio: float
    line: SourceLine
    """Where most of its extra time goes."""
    loop: SourceLine | None
    """The outermost loop that accounts for its extra iterations."""
    iterations: tuple[int, int]

    @property
    def stands_out(self) -> bool:
        """Blocks with equal work also differ, by up to a few times, in how many others share their SM."""
        return self.ratio >= (_OUTLIER if self.loop else _OUTLIER_WITHOUT_LOOP)


class Findings:
    def __init__(self, recording: Recording) -> None:
        self.recording, self.totals = recording, summing.of_launch(recording)
        self.usage, self.straggler = Usage.of(recording, self.totals), _straggler(recording)
        self.dropped = int((recording.samples.wanted - recording.samples.kept).sum())
        self.bound = self._bound()
        least, outer = _LEAST_ROLE * sum(self.totals.roles.values()), recording.probes[0].role
        self.roles = [role for role, cycles in self.totals.roles.items() if role != outer or cycles >= least]
        """Those worth showing. Where roles do all the work, the code around them takes next to no time."""
        self.notes = list(self._notes())

    def where(self, line: SourceLine) -> str:
        is_main = line.file == self.recording.probes[0].line.file
        return f"line {line.number}" + ("" if is_main else f" of {basename(line.file)}")

    def block_name(self, index: int) -> str:
        number = int(self.recording.samples.blocks[index])
        if self.recording.is_persistent:
            return f"persistent block {number}"
        position = unflatten(number, self.recording.grid[::-1])[::-1]
        return f"block {number}" if self.recording.grid[1:] == (1, 1) else f"block {tuple(position)}"

    def _bound(self) -> Bound:
        usage, seconds, role = self.usage, self.recording.seconds, self.totals.main_role
        units = {"dram": usage.dram or 0, "tensor cores": usage.tensor_cores or 0, "arithmetic": usage.arithmetic}
        kind = max(units, key=units.__getitem__)
        share, rate = units[kind], f"{usage.flops / seconds / 1e12:,.0f} TFLOP/s"
        if kind == "dram" and share >= _BUSY:  # A few SMs can keep DRAM busy, so idle ones do not matter.
            figure = f"DRAM: it moves {usage.dram_bytes / seconds / 1e9:,.0f} GB/s, {share:.0%} of the peak"
        elif (usage.tail or 0) >= _UNEVEN:
            return self._uneven(usage.tail or 0, self._hottest(role)[0])
        elif kind == "tensor cores" and share >= _BUSY:
            figure = f"the tensor cores: they are busy {share:.0%} of the time, at {rate}"
        elif share >= _BUSY:
            figure = f"arithmetic: it keeps {_UNITS[usage.arithmetic_unit]} about {share:.0%} busy"
        elif usage.tensor_cores is None and usage.flops_per_cycle >= _BUSY * _SLOWEST_TENSOR_CORES:
            kind, share = "tensor cores", min(1.0, usage.flops_per_cycle / _SLOWEST_TENSOR_CORES)
            figure = f"the tensor cores, probably: they run at {rate}, against a peak that is unknown for this GPU"
        else:
            unit = "DRAM" if kind == "dram" else kind
            kind, figure = "latency", f"latency: the busiest unit ({unit}) is only {share:.0%} busy"
            figure += ", not counting data that is read again" * (unit == "DRAM" and self._may_miss_caches)
        line, hottest = self._hottest(role, _CAUSES.get(kind, DOING))
        if kind == "latency" and (producer := self._slow_producer(role)):
            line, upstream = self._hottest(producer)
            hottest += f", while {upstream}"
        return Bound(kind, share, line, f"Bound by {figure}, and {hottest}.")

    @property
    def _may_miss_caches(self) -> bool:
        """Whether the kernel waits for memory, and asks for enough that DRAM would be busy if no cache served it."""
        shares, rate = self.totals.shares(self.totals.main_role), self.usage.requested_bytes / self.recording.seconds
        is_starved = shares.get(Activity.LOAD, 0) + shares.get(Activity.FULL, 0) > 0.4
        return is_starved and rate >= _BUSY * self.recording.gpu.bytes_per_second > 0

    def _hottest(self, role: str, preferred: Container[Activity] = DOING) -> tuple[SourceLine, str]:
        item, share = max(self.totals.items(role).items(), key=lambda pair: (pair[0].activity in preferred, pair[1]))
        who = "the kernel" if len(self.totals.roles) == 1 else f"`{role}`"
        return item.line, f"{who} spends {share:.0%} of its time {self._doing(item)}"

    def _doing(self, item: Item) -> str:
        ring = f" (the ring of {self.where(item.ring)} has {plural(item.stages, 'stage')})" if item.ring else ""
        return f"{DOING[item.activity]} on {self.where(item.line)}{ring}"

    def _slow_producer(self, role: str) -> str | None:
        """A consumer that starves may be held up by its producer, unless that is itself waiting for room."""
        if next(iter(self.totals.items(role))).activity is not Activity.FULL:
            return None
        rings = {item.ring for item in self.totals.items(role) if item.activity is Activity.FULL}
        for probe in self.recording.probes:
            is_producer = probe.activity is Activity.EMPTY and probe.ring in rings and probe.role != role
            if is_producer and self.totals.roles.get(probe.role):
                is_held_up = self.totals.shares(probe.role).get(Activity.EMPTY, 0) > 0.5
                return None if is_held_up else probe.role
        return None

    def _uneven(self, tail: float, line: SourceLine) -> Bound:
        recording, straggler = self.recording, self.straggler
        blocks, sms = prod(recording.grid), recording.gpu.sms
        at_once = int(summing.running_blocks(recording.survey)[1].max())
        if straggler and straggler.stands_out:
            cause, line = self._straggling(straggler), straggler.loop or straggler.line
        elif blocks < sms:
            cause = f"its {sms} SMs get only {plural(blocks, 'block')}"
        elif at_once < blocks and not recording.is_persistent:
            cause = f"its {blocks:,} blocks make {blocks / max(at_once, 1):.2f} waves of {at_once:,}"
        elif straggler and blocks / sms / -(-blocks // sms) > 1 - _UNEVEN:
            cause, line = self._straggling(straggler), straggler.line
        else:
            cause = f"its {blocks:,} blocks do not divide evenly among {sms} SMs"
        sentence = f"Bound by an uneven last wave: the GPU is {tail:.0%} idle, as {cause}."
        return Bound("last wave", tail, line, sentence)

    def _straggling(self, found: Straggler) -> str:
        text = f"{self.block_name(found.index)} runs {found.ratio:.1f} times as long as the median block"
        if found.loop:
            text += f", with {'at least ' * bool(self.dropped)}{found.iterations[0]:,} iterations"
            text += f" of the loop on {self.where(found.loop)} against {found.iterations[1]:,}"
        return f"{text}, and spends the most extra time on {self.where(found.line)}"

    def _notes(self) -> Iterator[str]:
        recording, usage, straggler = self.recording, self.usage, self.straggler
        if self.dropped:
            kept, room = int(recording.samples.kept.sum()), recording.samples.readings.shape[2]
            yield (
                f"buffers were full, so {self.dropped:,} of {self.dropped + kept:,} samples were dropped: "
                f"all figures but the times come from each warp's first {room:,}; a smaller size would show the rest"
            )
        if usage.tail is None:
            timed = f"only {len(recording.survey.blocks):,} of the blocks could be timed"
            yield f"{timed}, so a long block or an uneven last wave would be missed"
        if abs(recording.slowdown) > _DISTORTED:
            yield f"the probes changed the time by over {_DISTORTED:.0%}, so the real kernel's shares may differ"
        yield from recording.side_effects
        if straggler and straggler.loop and straggler.stands_out and self.bound.kind != "last wave":
            yield self._straggling(straggler)
        if self.bound.kind == "latency" and self._may_miss_caches:
            requested = usage.requested_bytes / recording.seconds
            yield (
                f"the kernel asks for {requested / 1e9:,.0f} GB/s in all, counting repeats, "
                "so the caches, or DRAM where they miss, may be the limit"
            )


def _straggler(recording: Recording) -> Straggler | None:
    cycles = recording.samples.cycles
    if len(cycles) < 2:
        return None
    order = np.argsort(cycles, kind="stable")
    blocks = int(order[-1]), int(order[(len(order) - 1) // 2])
    longest, median = (summing.of_block(recording, index) for index in blocks)
    extra = dict[SourceLine, float]()
    for totals, sign in ((longest, 1), (median, -1)):
        for item, time in totals.cycles.items():
            if item.role == longest.main_role:
                extra[item.line] = extra.get(item.line, 0) + sign * time
    more, fewer = (_iterations(recording, index) for index in blocks)
    ratios = {loop: count / max(1, fewer.get(loop, 0)) for loop, count in more.items()}
    least = max(_OUTLIER, 0.8 * max(ratios.values(), default=0))
    loop = min((loop for loop, ratio in ratios.items() if ratio >= least), key=more.__getitem__, default=None)
    iterations = (more[loop], fewer.get(loop, 0)) if loop else (0, 0)
    ratio = float(cycles[blocks[0]] / max(1, cycles[blocks[1]]))
    return Straggler(*blocks, ratio, max(extra, key=extra.__getitem__), loop, iterations)


def _iterations(recording: Recording, index: int) -> dict[SourceLine, int]:
    """The most iterations that any warp of the block ran of any copy of each loop."""
    found: dict[SourceLine, int] = {}
    for readings, kept in zip(recording.samples.readings[index], recording.samples.kept[index]):
        for probe, count in zip(recording.probes, np.bincount(readings["probe"][:kept]).tolist()):
            if probe.loop:
                found[probe.loop] = max(count, found.get(probe.loop, 0))
    return found
