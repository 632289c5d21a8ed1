"""A profile for the terminal: a table of each role's lines, and then what bounds the kernel."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator
from math import prod
from os.path import basename

import click

from tilewright.lang.diagnostics import plural
from tilewright.lowering.probes.plan import Activity
from tilewright.runtime.explain.text import printable
from tilewright.runtime.profiling.findings import DOING, Findings
from tilewright.runtime.profiling.totals import Shares
from tilewright.runtime.tuning.timing import duration

LEAST_SHARE = 0.005
"""Anything less rounds to 0%, and is left out."""
_CELL = 8


def headline(found: Findings) -> list[str]:
    recording, usage = found.recording, found.usage
    change = f"{abs(recording.slowdown):.1%} {'slower' if recording.slowdown >= 0 else 'faster'}"
    times = f"{duration(recording.seconds)}, and {duration(recording.instrumented_seconds)} with the probes ({change})"
    recorded, blocks = len(recording.samples.blocks), prod(recording.grid)
    which = plural(blocks, "block") if recorded == blocks else f"{recorded:,} of {blocks:,} blocks"
    shares = {"DRAM": usage.dram, "tensor cores": usage.tensor_cores, "arithmetic": usage.arithmetic}
    busy = ", ".join(f"{name} {'unknown' if x is None else f'{x:.0%}'}" for name, x in shares.items())
    idle = "" if usage.tail is None else f"; idle in the last wave: {usage.tail:.0%}"
    samples = f"{int(recording.samples.kept.sum()):,} samples from {which}, at {usage.cycles_per_second / 1e9:.2f} GHz"
    return [times, samples, f"busy: {busy}{idle}"]


def as_text(found: Findings, width: int = 120) -> str:
    """The text has colour codes, which `click.echo` drops where they would not be understood."""
    recording = found.recording
    lines = [click.style(f"{recording.title} on {recording.gpu.name}", bold=True), *headline(found)]
    for role in found.roles:
        lines += ["", *_table(found, role, width)]
    lines.append("")
    for note in found.notes:
        lines += textwrap.wrap(f"note: {note}", width, subsequent_indent="  ")
    lines += [click.style(part, bold=True) for part in textwrap.wrap(printable(found.bound.sentence), width)]
    return "\n".join(line.rstrip() for line in lines)


def _table(found: Findings, role: str, width: int) -> Iterator[str]:
    overall, main = found.totals.shares(role), found.recording.probes[0].line.file
    columns = [x for x in DOING if x is Activity.WORK or overall.get(x, 0) >= LEAST_SHARE]

    def cells(shares: Shares) -> str:
        values = [sum(shares.values()), *(shares.get(x, 0) for x in columns)]
        return "".join(f"{x:{_CELL}.0%}" if x >= LEAST_SHARE else " " * _CELL for x in values)

    yield click.style(f"role {role}" if len(found.totals.roles) > 1 else role, bold=True)
    yield "".join(f"{name:>{_CELL}}" for name in ("time", *(x.value for x in columns)))
    rows = {line: x for line, x in found.totals.lines(role).items() if sum(x.values()) >= LEAST_SHARE}
    labels = {line: f"{basename(line.file)}:" * (line.file != main) + str(line.number) for line in rows}
    for line, shares in rows.items():
        row = f"{cells(shares)}   {labels[line]:>{max(map(len, labels.values()))}} | "
        text, room = found.recording.texts[line].strip(), max(24, width - len(row))
        row = printable(row + (text if len(text) <= room else f"{text[: room - 3]}..."))
        yield click.style(row, fg="red") if (role, line) == (found.totals.main_role, found.bound.line) else row
    yield f"{cells(overall)}   in all"
