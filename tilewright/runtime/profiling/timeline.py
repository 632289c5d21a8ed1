"""The timeline as SVG: the whole launch, the whole of the longest block, and a close-up of that block's middle."""

from __future__ import annotations

from html import escape

import numpy as np

from tilewright.lang.diagnostics import plural
from tilewright.layouts.pictures.svg import FAINT, INK, document, words
from tilewright.lowering.probes.plan import Activity
from tilewright.runtime.profiling import trace
from tilewright.runtime.profiling.findings import Findings
from tilewright.runtime.profiling.totals import sampled_clock
from tilewright.runtime.profiling.trace import Slice
from tilewright.runtime.tuning.timing import duration

COLOURS = {
    Activity.WORK: "#2f9e5b",
    Activity.FULL: "#e5533d",
    Activity.EMPTY: "#c9cfd9",
    Activity.MMA: "#3b74e0",
    Activity.BARRIER: "#a35fd1",
    Activity.LOAD: "#f2a93b",
    Activity.STORE: "#8a5a2b",
}
_LEFT, _WIDTH, _ROW, _GAP = 96, 840, 26, 4
_COLUMN = 2
_CLOSE_UP = 36
"""The intervals of the busiest track that the close-up shows."""
_LONGEST_NAME = 14


def timeline_svg(found: Findings) -> str:
    recording, (index, title) = found.recording, next(iter(trace.shown_blocks(found).items()))
    intervals = recording.samples.intervals(recording.own_warps, slice(index, index + 1))
    tracks = [(x.name, list(trace.slices(recording, intervals, x.warp))) for x in recording.tracks]
    length, busiest = max(1, int(recording.samples.cycles[index])), max((each for _, each in tracks), key=len)
    close = busiest[max(0, len(busiest) - _CLOSE_UP) // 2 :][:_CLOSE_UP]
    first, last = close[0][0], close[-1][0] + close[-1][1]
    parts, y = _running_blocks(found, 18)
    if len(busiest) > _CLOSE_UP:
        parts.append(_heading(y, f"{title}: {duration(length / sampled_clock(found.recording))}"))
        top = y = y + 8
        for name, each in tracks:
            parts += [_row_name(y, name), *_stacked(each, length, y)]
            y += _ROW + _GAP
        x, width = (_WIDTH * cycles / length for cycles in (first, last - first))
        outline = f"M{_LEFT + x:.1f} {top - 2}h{width:.1f}V{y - 2}h-{width:.1f}z"
        parts.append(f'<path d="{outline}" fill="none" stroke="{INK}"/>')
        y, title = y + 16, "the outlined part"
    else:
        first, last = 0, length
    parts.append(_heading(y, f"{title}: {last - first:,} cycles, with line numbers"))
    y += 8
    for name, each in tracks:
        parts += [_row_name(y, name), *(_slice(found, x, first, last, y) for x in each if first - x[1] < x[0] < last)]
        y += _ROW + _GAP
    return document(_LEFT + _WIDTH + 12, y + 6, "the timeline", parts)


def _heading(y: int, text: str) -> str:
    return words(_LEFT, y, text, 'font-size="11" font-weight="bold"')


def _row_name(y: int, name: str) -> str:
    return words(_LEFT - 6, y + 17, name[:_LONGEST_NAME], f'text-anchor="end" fill="{FAINT}"')


def _running_blocks(found: Findings, y: int) -> tuple[list[str], int]:
    counts = trace.block_counts(found.recording, _WIDTH)
    end, most, bottom = max(1, counts[-1][0]), max(1, *(count for _, count in counts)), y + 8 + _ROW
    heights = ((time, count and max(1, _ROW * count / most)) for time, count in counts)  # A lone block must show.
    steps = "".join(f"H{_LEFT + _WIDTH * time / end:.1f}V{bottom - height:.1f}" for time, height in heights)
    heading = _heading(y, f"the whole GPU: {duration(end / 1e9)}, with up to {plural(most, 'block')} at once")
    return [heading, _row_name(y + 8, "blocks"), f'<path d="M{_LEFT} {bottom}{steps}z" fill="{FAINT}"/>'], bottom + 20


def _stacked(slices: list[Slice], length: int, y: int) -> list[str]:
    """Each column is too short a time to draw every interval, so it shows the share of each activity."""
    edges, tops, paths = np.linspace(0, length, _WIDTH // _COLUMN + 1), np.full(_WIDTH // _COLUMN, float(y + _ROW)), []
    for activity, colour in COLOURS.items():
        if own := [(start, start + cycles) for start, cycles, probe, _ in slices if probe.activity is activity]:
            spent = np.cumsum([0, *(end - start for start, end in own)]).repeat(2)[1:-1]
            heights = _ROW * np.diff(np.interp(edges, np.ravel(own), spent)) / np.diff(edges)
            tops -= heights
            columns = ((_LEFT + _COLUMN * at, tops[at], heights[at]) for at in np.flatnonzero(heights >= 0.05))
            outline = "".join(f"M{x} {top:.1f}h{_COLUMN}v{height:.1f}h-{_COLUMN}z" for x, top, height in columns)
            paths.append(f'<path d="{outline}" fill="{colour}"/>')
    return paths


def _slice(found: Findings, item: Slice, first: int, last: int, y: int) -> str:
    start, cycles, probe, lines = item
    left, right = np.interp([start, start + cycles], [first, last], [_LEFT, _LEFT + _WIDTH]).tolist()
    tip = f"<title>{escape(trace.label(found, probe, lines))}: {cycles:,} cycles</title>"
    box = f'<rect x="{left:.1f}" y="{y}" width="{right - left:.1f}" height="{_ROW}" fill="{COLOURS[probe.activity]}"'
    numbers = ",".join(str(line.number) for line in lines)
    ink = INK if probe.activity in (Activity.EMPTY, Activity.LOAD) else "#fff"
    text = words(round((left + right) / 2, 1), y + 17, numbers, f'text-anchor="middle" fill="{ink}"')
    return f'<g>{tip}{box} stroke="#fff" stroke-width=".5"/>{text * (right - left > 6 * len(numbers) + 2)}</g>'
