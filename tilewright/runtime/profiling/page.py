"""What a profile adds to the page of `tile explain`: its findings, a heat column, and the timeline."""

from __future__ import annotations

import re
from collections import defaultdict
from html import escape

from tilewright.lowering.probes.plan import SourceLine
from tilewright.runtime.explain.page import Overlay
from tilewright.runtime.profiling.findings import DOING, Findings
from tilewright.runtime.profiling.text import LEAST_SHARE, headline
from tilewright.runtime.profiling.timeline import COLOURS, timeline_svg
from tilewright.runtime.profiling.totals import Shares


def overlay(found: Findings) -> Overlay:
    summary = "".join(f"<li>{escape(item)}</li>" for item in (found.recording.gpu.name, *headline(found)))
    notes = "".join(f'<p class="warning">Note: {_marked(note)}.</p>' for note in found.notes)
    key = "".join(f'<li><i style="background:{COLOURS[x]}"></i>{text}</li>' for x, text in DOING.items())
    head = (
        f'<p class="bound">{_marked(found.bound.sentence)}</p><ul class="summary">{summary}</ul>{notes}'
        f'<ul class="key">{key}</ul>{timeline_svg(found)}'
    )
    cells, named = defaultdict[SourceLine, str](str), len(found.roles) > 1
    for role in found.roles:
        for line, shares in found.totals.lines(role).items():
            if sum(shares.values()) >= LEAST_SHARE:
                cells[line] += _bar(role if named else "", shares)
    return Overlay(head, {(line.file, line.number): cell for line, cell in cells.items()})


def _marked(text: str) -> str:
    return re.sub(r"`([^`]*)`", r"<tt>\1</tt>", escape(text))


def _bar(role: str, shares: Shares) -> str:
    details = ", ".join(f"{shares[x]:.1%} {text}" for x, text in DOING.items() if x in shares)
    parts = "".join(f'<i style="width:{shares[x]:.1%};background:{COLOURS[x]}"></i>' for x in DOING if x in shares)
    return (
        f'<div title="{escape(f"{role}: " * bool(role) + details)}"><span>{escape(role)}</span>'
        f'<b>{sum(shares.values()):.0%}</b><span class="bar">{parts}</span></div>'
    )
