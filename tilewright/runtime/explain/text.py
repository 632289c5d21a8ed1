"""A report for the terminal: the source, with its notes under each line."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator

import click

from tilewright.layouts.shapes import show
from tilewright.runtime.explain.report import Line, MemoryUsage, Note, NoteKind, Report

_COLOURS = {NoteKind.TILE: "blue", NoteKind.BUFFER: "blue", NoteKind.CONVERSION: "magenta", NoteKind.SCHEDULE: "green"}
_TAG = max(len(kind.value) for kind in NoteKind)
_BAR = 32


def as_text(report: Report, width: int = 120) -> str:
    """The text has colour codes, which `click.echo` drops where they would not be understood."""
    lines = [click.style(report.title, bold=True), ", ".join(report.headline)]
    lines += [f"  role {role}" for role in report.roles]
    margin, source = len(str(max(line.number for line in report.lines))), None
    for line in report.lines:
        if line.source is not source:
            source = line.source
            lines += ["", f"{'':>{margin}}--> {printable(source.file)}"]
        lines += _annotated(line, margin, width)
    mentioned = {shown for note in report.notes if not note.minor for shown in note.layouts}
    if mentioned:
        lines += ["", click.style("layouts", bold=True)]
    for shown in filter(mentioned.__contains__, report.layouts):
        lines.append(f"  {shown.name:<4}{shown.spelling} on {show(shown.layout.shape)}: {shown.summary}")
    for memory in report.memories:
        lines += _map(memory) if memory.regions else ()
    if report.backward:
        lines += ["", click.style("backward pass", bold=True), *(f"  {printable(x)}" for x in report.backward.summary)]
    lines += [part for warning in report.warnings for part in ("", warning)]
    return "\n".join(line.rstrip() for line in lines)


def printable(text: str) -> str:
    """Replaces control characters, so that a comment in the source cannot drive the terminal."""
    return "".join(x if x.isprintable() else "\N{REPLACEMENT CHARACTER}" for x in text.expandtabs(4))


def _annotated(line: Line, margin: int, width: int) -> Iterator[str]:
    text = printable(line.text)
    yield f"{line.number:>{margin}} | {click.style(text, bold=True) if line.notes else text}"
    indent = " " * (len(text) - len(text.lstrip()) + 2)
    for note in (note for note in line.notes if not note.minor):
        first, *rest = textwrap.wrap(sentence(note), max(40, width - margin - len(indent) - _TAG - 4))
        tag = click.style(note.kind.value.ljust(_TAG), fg="red" if note.slow else _COLOURS.get(note.kind, "cyan"))
        yield f"{'':>{margin}} {'!' if note.slow else ':'} {indent}{tag} {first}"
        yield from (f"{'':>{margin}} : {indent}{'':{_TAG}}   {more}" for more in (*rest, *note.table))


def sentence(note: Note) -> str:
    return note.text + f" ({note.count} times)" * (note.count > 1)


def _map(memory: MemoryUsage) -> Iterator[str]:
    yield ""
    yield click.style(memory.title, bold=True) + f": {memory.used:,} of {memory.limit:,} {memory.unit}"
    yield f"  {'offset':>8} {memory.unit:>8}"
    for region in memory.regions:
        start = min(_BAR - 1, region.offset * _BAR // max(1, memory.used))
        end = max(start + 1, (region.offset + region.size) * _BAR // max(1, memory.used))
        bar = ("." * start + "#" * (end - start)).ljust(_BAR, ".")
        yield f"  {region.offset:>8,} {region.size:>8,}  {bar}  {region.name}, line {region.line}"
