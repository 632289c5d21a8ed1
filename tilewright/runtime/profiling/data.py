"""A profile as JSON. `docs/profiling.md` lists the keys."""

from __future__ import annotations

from dataclasses import asdict
from math import prod
from typing import Any

from tilewright.lowering.probes.plan import Activity, SourceLine
from tilewright.runtime.profiling.findings import DOING, Findings
from tilewright.runtime.profiling.totals import Shares


def as_data(found: Findings) -> dict[str, Any]:
    recording, bound = found.recording, found.bound
    return {
        "title": recording.title,
        "device": recording.gpu.name,
        "seconds": recording.seconds,
        "instrumented_seconds": recording.instrumented_seconds,
        "slowdown": recording.slowdown,
        "blocks": prod(recording.grid),
        "recorded_blocks": len(recording.samples.blocks),
        "samples": int(recording.samples.kept.sum()),
        "dropped": found.dropped,
        "bound": {"kind": bound.kind, "share": bound.share, **_place(bound.line), "sentence": bound.sentence},
        "usage": asdict(found.usage),
        "roles": [_role(found, role) for role in found.totals.roles],
        "intervals": [
            {"role": x.role, **_place(x.line), "activity": x.activity.value, "count": n, "mean_cycles": cycles / n}
            for x, n, cycles in found.totals.by_probe()
            if x.activity is not Activity.IDLE
        ],
        "longest_block": _longest_block(found),
        "notes": found.notes,
    }


def _place(line: SourceLine) -> dict[str, object]:
    return {"file": line.file, "line": line.number}


def _shares(shares: Shares) -> dict[str, float]:
    return {activity.value: shares.get(activity, 0.0) for activity in DOING}


def _role(found: Findings, role: str) -> dict[str, object]:
    lines = [
        {**_place(line), "text": found.recording.texts[line], "share": sum(x.values()), "shares": _shares(x)}
        for line, x in found.totals.lines(role).items()
    ]
    return {"name": role, "shares": _shares(found.totals.shares(role)), "lines": lines}


def _longest_block(found: Findings) -> dict[str, object] | None:
    if (longest := found.straggler) is None:
        return None
    more, fewer = longest.iterations
    loop = longest.loop and {**_place(longest.loop), "iterations": more, "median_iterations": fewer}
    number = int(found.recording.samples.blocks[longest.index])
    return {"block": number, "ratio": longest.ratio, **_place(longest.line), "loop": loop}
