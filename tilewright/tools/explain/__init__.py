"""What the compiler made of a kernel, and why.

from tilewright.tools.explain import explanation

found = explanation(m.softmax.build(N=1024))
print(found)              # as `tile explain` does
found.picture("v")        # drawn inline in a notebook
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import click

from tilewright.lang.diagnostics import did_you_mean
from tilewright.lang.errors import Error
from tilewright.layouts.pictures import Picture
from tilewright.runtime.builds.build import Build
from tilewright.runtime.explain.collect import collect_report
from tilewright.runtime.explain.data import as_data
from tilewright.runtime.explain.memory_map import memory_svg
from tilewright.runtime.explain.page import as_page
from tilewright.runtime.explain.report import MemoryUsage, Report
from tilewright.runtime.explain.text import as_text, sentence
from tilewright.runtime.settings import NOT_GPUS


@dataclass(frozen=True, repr=False)
class MemoryMap:
    memory: MemoryUsage

    def __repr__(self) -> str:
        return f"<map of {self.memory.title}>"

    def _repr_svg_(self) -> str:
        return memory_svg(self.memory)


@dataclass(frozen=True, repr=False)
class Explanation:
    report: Report

    def __repr__(self) -> str:
        return click.unstyle(as_text(self.report))

    def json(self) -> dict[str, Any]:
        return as_data(self.report)

    def html(self) -> str:
        return as_page(self.report)

    def notes(self, *kinds: str) -> str:
        """Only the notes of these kinds, such as `"shared"` or `"convert"`, each after its line's number."""
        chosen = (note for note in self.report.notes if note.kind.value in kinds and not note.minor)
        return "\n".join(f"line {note.span.line}: {sentence(note)}" for note in chosen)

    def picture(self, name: str) -> Picture:
        """Draws a layout, such as `"L1"`, or the first tile or buffer with this name."""
        known = {note.name: note.layouts[0] for note in reversed(self.report.notes) if note.name}
        known |= {shown.name: shown for shown in self.report.layouts}
        if name not in known:
            hint = did_you_mean(name, known) or f"there are {', '.join(sorted(known)) or 'none'}"
            raise Error(f"`{name}` is not a tile, a buffer or a layout of `{self.report.kernel}`; {hint}")
        return known[name].picture()

    def memory(self, space: str = "shared") -> MemoryMap:
        """The map of `"shared"` or `"tensor"` memory."""
        for memory in self.report.memories:
            if memory.title == f"{space} memory":
                return MemoryMap(memory)
        raise Error(f"`{self.report.kernel}` uses no {space} memory")


def explanation(build: Build) -> Explanation:
    if not isinstance(build, Build):
        raise TypeError(f"`explanation` takes what `kernel.build(...)` returns, not {type(build).__name__}")
    if build.target in NOT_GPUS:
        raise Error(f"the target `{build.target}` has no layouts to explain; see `tile build --emit linalg`")
    return Explanation(collect_report(build))
