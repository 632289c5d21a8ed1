"""Source text and positions in it."""

from __future__ import annotations

import re
from bisect import bisect_left, bisect_right
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

TEXT = "<string>"
"""The name of a source that is not a file."""
GRADIENT = "<gradient of "
"""How the name of a generated backward pass begins."""
Anchor = tuple[int, int, int, int]
"""A line and column of some text, and the line and column at which that character stands in a Python file."""


class Origin(NamedTuple):
    """The call in a Python file that compiled some text."""

    file: str
    line: int
    anchors: tuple[Anchor, ...]
    """One for each line of the file that the text's literal covers. There are none if it was not found."""


@dataclass(frozen=True, eq=False)
class Source:
    """One file's text, with `\\n` line ends and no byte-order mark."""

    name: str
    text: str = field(repr=False)
    builtin: bool = False
    """Whether the file ships with Tilewright. Messages then point at the user's call instead of into the file."""
    constants: tuple[tuple[str, str], ...] = ()
    """The name and the source text of each constant that Python gave."""
    origin: Origin | None = field(default=None, repr=False)
    """Only what is shown to the user depends on it. Keys and machine code have `name` and the text's own lines."""

    @staticmethod
    def of(text: str, name: str = TEXT, builtin: bool = False) -> Source:
        return Source(name, text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n"), builtin)

    @cached_property
    def _line_starts(self) -> list[int]:
        return [0, *(found.end() for found in re.finditer("\n", self.text))]

    def position(self, offset: int) -> tuple[int, int]:
        """The line and column of a character in the text, both from 1."""
        line = bisect_right(self._line_starts, offset)
        return line, offset - self._line_starts[line - 1] + 1

    def line_text(self, line: int) -> str:
        start = self._line_starts[line - 1]
        end = self.text.find("\n", start)
        return self.text[start : end if end >= 0 else None]

    @property
    def _anchors(self) -> tuple[Anchor, ...]:
        return self.origin.anchors if self.origin else ()

    @property
    def file(self) -> str:
        """The file whose lines messages count."""
        return self.origin.file if self.origin and self.origin.anchors else self.name

    @property
    def call(self) -> str | None:
        """Where Python compiled the text, if `file` does not tell."""
        return f"{self.origin.file}:{self.origin.line}" if self.origin and not self.origin.anchors else None

    def in_file(self, line: int, column: int) -> tuple[int, int]:
        """Where a position of the text is in `file`."""
        if not self._anchors:
            return line, column
        first = bisect_left(self._anchors, (line,))
        before = bisect_left(self._anchors, (line, column + 1)) - 1
        is_anchored = first < len(self._anchors) and self._anchors[first][0] == line
        _, start, file_line, file_column = self._anchors[max(first if is_anchored else 0, before)]
        return file_line, max(1, file_column + column - start)

    def file_lines(self, line: int) -> list[int]:
        """The lines of `file` that hold a line of the text. A backslash can make them several."""
        return [anchor[2] for anchor in self._anchors if anchor[0] == line] if self._anchors else [line]

    def quote(self, file_line: int) -> str:
        """The line of the text that stands on a line of `file`."""
        return self.line_text(next((anchor[0] for anchor in self._anchors if anchor[2] == file_line), file_line))


@dataclass(frozen=True)
class Span:
    """A range of characters. Inside an inlined function, `caller` is the call that brought it there."""

    source: Source
    start: int
    end: int
    caller: Span | None = None

    @property
    def position(self) -> tuple[int, int]:
        """The line and column in the source's text. `line` and `column` are those in its `file`."""
        return self.source.position(self.start)

    @property
    def line(self) -> int:
        return self.source.in_file(*self.position)[0]

    @property
    def column(self) -> int:
        return self.source.in_file(*self.position)[1]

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
        call = self.source.call
        return f"{self.source.file}:{self.line}:{self.column}" + (f" (compiled at {call})" if call else "")
