"""Source text and positions in it."""

from __future__ import annotations

import re
from bisect import bisect_right
from dataclasses import dataclass, field
from functools import cached_property


@dataclass(frozen=True, eq=False)
class Source:
    """One file's text, with `\\n` line ends and no byte-order mark."""

    name: str
    text: str = field(repr=False)
    builtin: bool = False
    """Whether the file ships with Tilewright. Messages then point at the user's call instead of into the file."""

    @staticmethod
    def of(text: str, name: str = "<string>", builtin: bool = False) -> Source:
        return Source(name, text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n"), builtin)

    @cached_property
    def _line_starts(self) -> list[int]:
        return [0, *(found.end() for found in re.finditer("\n", self.text))]

    def position(self, offset: int) -> tuple[int, int]:
        """The line and column of a character, both from 1."""
        line = bisect_right(self._line_starts, offset)
        return line, offset - self._line_starts[line - 1] + 1

    def line_text(self, line: int) -> str:
        start = self._line_starts[line - 1]
        end = self.text.find("\n", start)
        return self.text[start : end if end >= 0 else None]


@dataclass(frozen=True)
class Span:
    """A range of characters. Inside an inlined function, `caller` is the call that brought it there."""

    source: Source
    start: int
    end: int
    caller: Span | None = None

    @property
    def line(self) -> int:
        return self.source.position(self.start)[0]

    @property
    def column(self) -> int:
        return self.source.position(self.start)[1]

    @property
    def text(self) -> str:
        return self.source.text[self.start : self.end]

    def in_user_code(self) -> Span:
        """The innermost place on the call chain that the user wrote."""
        span = self
        while span.source.builtin and span.caller:
            span = span.caller
        return span

    def __str__(self) -> str:
        return f"{self.source.name}:{self.line}:{self.column}"
