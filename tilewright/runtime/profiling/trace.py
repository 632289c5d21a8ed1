"""A profile as events of the Chrome trace format, which Perfetto opens: a process a block, and a track a role."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod
from typing import Any

import numpy as np

from tilewright.lowering.probes.plan import Activity, Probe, SourceLine
from tilewright.runtime.profiling.findings import DOING, Findings
from tilewright.runtime.profiling.recording import Recording
from tilewright.runtime.profiling.samples import Intervals
from tilewright.runtime.profiling.totals import running_blocks, sampled_clock

_SPREAD_BLOCKS = 6
_MOST_SLICES = 300_000
"""Further blocks are left out once there are this many."""
_MOST_COUNTS = 4000
Slice = tuple[int, int, Probe, list[SourceLine]]
"""A start and a length in cycles, the probe, and the lines that the interval is mostly spent on."""


def shown_blocks(found: Findings) -> dict[int, str]:
    """The indices and titles of the longest block, the median one, and a few more from all over the grid."""
    count, straggler = len(found.recording.samples.blocks), found.straggler
    special = {straggler.index: ", the longest", straggler.median_index: ", the median"} if straggler else {}
    indices = [*special, *np.linspace(0, count - 1, _SPREAD_BLOCKS).astype(int).tolist()]
    return {index: found.block_name(index) + special.get(index, "") for index in indices}


def slices(recording: Recording, intervals: Intervals, warp: int) -> Iterator[Slice]:
    columns = intervals.start, intervals.cycles, intervals.probe, intervals.following
    for start, cycles, number, following in zip(*(x[intervals.warp == warp].tolist() for x in columns)):
        probe, shares = recording.probes[number], recording.lines_between((number, following))
        if probe.activity is not Activity.IDLE:
            yield start, cycles, probe, sorted(x for x, share in shares.items() if share >= 0.1) or [probe.line]


def label(found: Findings, probe: Probe, lines: list[SourceLine]) -> str:
    return f"{DOING[probe.activity]}, {', '.join(map(found.where, lines))}"


def as_trace(found: Findings) -> dict[str, Any]:
    recording, samples = found.recording, found.recording.samples
    events, per_cycle = list(_occupancy(recording)), 1e9 / sampled_clock(recording)
    for process, (index, title) in enumerate(shown_blocks(found).items(), 1):
        if len(events) > _MOST_SLICES:
            break
        intervals, origin = samples.intervals(recording.own_warps, slice(index, index + 1)), samples.start_ns[index]
        events.append(_name("process_name", process, 0, f"{title} (SM {samples.headers['sm'][index, 0]})"))
        for number, track in enumerate(recording.tracks, 1):
            thread = 100 * process + number
            events.append(_name("thread_name", process, thread, track.name))
            for start, cycles, probe, lines in slices(recording, intervals, track.warp):
                # Perfetto counts whole nanoseconds, and drops a slice that overlaps the one before.
                begin, end = (int(origin + x * per_cycle) for x in (start, start + cycles))
                details = {"line": lines[0].number, "source": recording.texts[lines[0]].strip(), "cycles": cycles}
                event = {"name": label(found, probe, lines), "cat": probe.activity.value, "args": details}
                times = {"ts": begin / 1e3, "dur": (end - begin) / 1e3}
                events.append({**event, "ph": "X", "pid": process, "tid": thread, **times})
    about = {"title": recording.title, "notes": found.notes}
    return {"traceEvents": events, "displayTimeUnit": "ns", "otherData": about}


def _name(kind: str, process: int, thread: int, name: str) -> dict[str, Any]:
    return {"name": kind, "ph": "M", "pid": process, "tid": thread, "ts": 0, "args": {"name": name}}


def block_counts(recording: Recording, most: int) -> list[tuple[int, int]]:
    """At up to `most` times in nanoseconds, the blocks that are running. From a part of the grid it is an estimate."""
    is_whole = len(recording.samples.blocks) == prod(recording.grid)
    samples = recording.samples if is_whole else recording.survey
    times, running = running_blocks(samples)
    chosen = np.unique(np.searchsorted(times, np.linspace(0, times[-1], most), "right") - 1)
    scale = prod(recording.grid) / len(samples.blocks)
    return [(int(times[at]), round(running[at] * scale)) for at in chosen]


def _occupancy(recording: Recording) -> Iterator[dict[str, Any]]:
    process = 1000
    yield _name("process_name", process, 0, "the whole GPU")
    for time, count in block_counts(recording, _MOST_COUNTS):
        yield {"name": "running", "ph": "C", "pid": process, "ts": time / 1e3, "args": {"blocks": count}}
