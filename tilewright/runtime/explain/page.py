"""A report as one HTML page that loads nothing. All of it is written here; the script only shows and hides parts."""

from __future__ import annotations

import base64
import hashlib
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from html import escape
from importlib import resources
from itertools import groupby

from tilewright.runtime.explain.memory_map import memory_svg
from tilewright.runtime.explain.report import Line, Note, NoteKind, Report
from tilewright.runtime.explain.text import sentence

_KEYWORDS = "kernel|fn|struct|const|import|from|launch|require|tune|specialize|role|if|elif|else|for|in|while|return"
_TOKENS = re.compile(
    rf'(?P<c>#.*)|(?P<s>""".*?(?:"""|$)|"[^"]*")|(?P<k>\b(?:{_KEYWORDS})\b)|(?P<n>(?<![\w.])[^\W\d]\w*)'
)
_OPCODE = re.compile(r"(?:\w+: )?(?:@\S+ )?([a-z][\w.:]*)")
_NOTABLE = re.compile(r"(ld(?!\.param)|st|cp|atom|red|shfl|bar|mbarrier|fence|mma|wgmma|tcgen05|ex2)")
"""The opcodes of memory accesses, synchronization and MMAs, as opposed to the arithmetic around them."""
_MAX_PTX = 600
"""The most instructions that are shown for one source line."""


@dataclass(frozen=True)
class Overlay:
    """HTML to add to the page: a part that goes above the source, and a column beside it, by file and line."""

    head: str
    column: Mapping[tuple[str, int], str]


def as_page(report: Report, overlay: Overlay | None = None) -> str:
    style, script = (resources.files(__package__).joinpath(f"page.{x}").read_text("utf-8") for x in ("css", "js"))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    numbers = {id(note): number for number, note in enumerate(report.notes)}
    rows, named, source = [], dict[str, Note](), None
    for index, line in enumerate(report.lines):
        if line.source is not source:
            source, named = line.source, {}
            rows.append(f"<h2>{escape(source.file)}</h2>")
        heat = f'<div class="heat">{overlay.column.get((source.file, line.number), "")}</div>' if overlay else ""
        rows.append(_row(index, line, numbers, named, heat))
    pictures = [f'<div id="{shown.name}" hidden>{shown.picture().svg(16, 32)}</div>' for shown in report.layouts]
    pictures += [f'<div id="v{numbers[id(x)]}" hidden>{x.view.svg()}</div>' for x in report.notes if x.view]
    summary = "".join(f"<li>{escape(item)}</li>" for item in (*report.headline, *(f"role {x}" for x in report.roles)))
    warnings = "".join(f'<pre class="warning">{escape(text)}</pre>' for text in report.warnings)
    maps = "".join(memory_svg(memory) for memory in report.memories if memory.regions)
    if report.backward:
        maps += "<h2>backward pass</h2><pre>" + escape("\n".join(report.backward.summary)) + "</pre>"
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{escape(report.title)}</title><style>{style}</style></head>
<body{' class="profiled"' if overlay else ""}><main><h1>{escape(report.title)}</h1><ul class="summary">{summary}</ul>
{warnings}{overlay.head if overlay else ""}
{"".join(rows)}<div class="maps">{maps}</div></main>
<aside><p id="what" aria-live="polite">Point at a value or a note to see its layout and the PTX of its line.
Click to keep it in view, and again to let go.</p>
<div id="pictures">{"".join(pictures)}</div>
{"".join(_ptx(index, line) for index, line in enumerate(report.lines) if line.ptx)}</aside>
<script>{script}</script></body></html>
"""


def _row(index: int, line: Line, numbers: dict[int, int], named: dict[str, Note], heat: str) -> str:
    """`named` has the latest value of each name, and is brought up to date."""
    indent = len(line.text.expandtabs(4)) - len(line.text.expandtabs(4).lstrip())
    notes = "".join(_note(note, numbers[id(note)]) for note in line.notes)
    code = _code(line, numbers, named)
    return (
        f'<div class="line" data-ptx="p{index}">{heat}<span class="number">{line.number}</span><code>{code}</code>'
        f'<div class="notes" style="margin-left:{indent + 2}ch">{notes}</div></div>\n'
    )


def _note(note: Note, number: int) -> str:
    shows = " ".join([f"v{number}"] * bool(note.view) + [shown.name for shown in note.layouts])
    text = re.sub(r"`([^`]*)`", r"<tt>\1</tt>", escape(sentence(note)))
    text += "<pre>" + escape("\n".join(note.table)) + "</pre>" if note.table else ""
    return (
        f'<div id="n{number}" class="note {note.kind.value}{" slow" * note.slow}" data-note="n{number}" '
        f'data-shows="{shows}" tabindex="0"{" hidden" * note.minor}><b>{note.kind.value}</b><span>{text}</span></div>'
    )


def _code(line: Line, numbers: dict[int, int], named: dict[str, Note]) -> str:
    """Each character points at the innermost expression around it that makes a tile, and a name at its value."""
    text = line.text
    owners: list[Note | None] = [None] * len(text)
    classes = [""] * len(text)
    values = [note for note in line.notes if note.kind in (NoteKind.TILE, NoteKind.BUFFER)]
    for note in sorted(values, key=lambda note: note.span.start - note.span.end):
        start = note.span.position[1] - 1
        end = min(len(text), start + note.span.end - note.span.start)
        if not text[start:end].startswith(("for ", "while ", "if ")):
            owners[start:end] = [note] * (end - start)
    made = {note.name: note for note in values if note.name}
    assignment = re.match(r"[^(=#]*=(?!=)", text)
    for token in _TOKENS.finditer(text):
        size, at, is_target = len(token[0]), slice(*token.span()), assignment and token.end() < assignment.end()
        found = (made.get(token[0]) if is_target else None) or named.get(token[0])
        if token.lastgroup != "n":
            classes[at] = [token.lastgroup or ""] * size
        elif found and (is_target or not text[token.end() :].startswith(("=", "("))):
            owners[at], classes[at] = [found] * size, ["v"] * size
    named.update(made)
    parts = []
    for (owner, kind), run in groupby(range(len(text)), key=lambda i: (numbers.get(id(owners[i])), classes[i])):
        part = escape("".join(text[i] for i in run), quote=False)
        attributes = f' class="{kind}"' * bool(kind) + f' data-note="n{owner}"' * (owner is not None)
        parts.append(f"<span{attributes}>{part}</span>" if attributes else part)
    return "".join(parts)


def _ptx(index: int, line: Line) -> str:
    opcodes = Counter(found[1] for text in line.ptx if (found := _OPCODE.match(text)))
    notable = (f"{count} \N{MULTIPLICATION SIGN} {name}" for name, count in opcodes.items() if _NOTABLE.match(name))
    shown = line.ptx[:_MAX_PTX] + [f"... and {len(line.ptx) - _MAX_PTX:,} more"] * (len(line.ptx) > _MAX_PTX)
    listing = escape("\n".join(shown), quote=False)
    return (
        f'<section id="p{index}" hidden><h2>PTX of line {line.number}: {opcodes.total():,} instructions</h2>'
        f"<p>{escape(', '.join(notable))}</p><pre>{listing}</pre></section>\n"
    )
