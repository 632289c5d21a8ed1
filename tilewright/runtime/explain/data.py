"""A report as JSON. `docs/explain.md` lists the keys."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from tilewright.layouts.memory import SharedLayout
from tilewright.layouts.registers import RegisterLayout
from tilewright.runtime.explain.report import Line, NamedLayout, Note, Report


def as_data(report: Report) -> dict[str, Any]:
    return {
        "kernel": report.kernel,
        "target": report.target,
        "parameters": report.parameters,
        "threads": report.threads,
        "registers": report.registers,
        "spilled_bytes": report.spilled_bytes,
        "occupancy": report.occupancy,
        "roles": list(map(asdict, report.roles)),
        "layouts": {shown.name: _layout(shown) for shown in report.layouts},
        "lines": list(map(_line, report.lines)),
        "memory": {memory.title.split()[0]: asdict(memory) for memory in report.memories},
        "warnings": report.warnings,
        **({"backward": asdict(report.backward)} if report.backward else {}),
    }


def _layout(shown: NamedLayout) -> dict[str, object]:
    layout = shown.layout
    found: dict[str, object] = {"spelling": shown.spelling, "shape": list(layout.shape)}
    if isinstance(layout, RegisterLayout):
        bases = {"register": layout.register, "lane": layout.lane, "warp": layout.warp}
        listed = {name: list(map(list, each)) for name, each in bases.items()}
        return {"space": "registers", **found, "bases": listed, "per_thread": layout.size}
    space = "shared" if isinstance(layout, SharedLayout) else "tensor"
    return {"space": space, **found, "element_bits": 8 * shown.element_bytes}


def _line(line: Line) -> dict[str, object]:
    notes = list(map(_note, line.notes))
    return {"file": line.source.file, "line": line.number, "text": line.text, "notes": notes, "ptx": line.ptx}


def _note(note: Note) -> dict[str, object]:
    return {
        "kind": note.kind.value,
        "text": note.text,
        "column": note.span.column,
        "name": note.name,
        "layouts": [shown.name for shown in note.layouts],
        "slow": note.slow,
        "count": note.count,
        **note.figures,
    }
