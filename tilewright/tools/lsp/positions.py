"""Converts between offsets in a `Source` and LSP positions, which count in the code units that the client chose."""

from __future__ import annotations

from bisect import bisect_right
from dataclasses import dataclass
from itertools import accumulate

from lsprotocol import types

from tilewright.lang.source import Source, Span

_CODECS = {"utf-8": ("utf-8", 1), "utf-16": ("utf-16-le", 2), "utf-32": ("utf-32-le", 4)}


@dataclass(frozen=True)
class PositionCodec:
    """pygls has its own codec, but it also ends lines at form feeds and Unicode separators, where editors do not."""

    encoding: str = "utf-16"

    def offset(self, source: Source, position: types.Position) -> int:
        """A position past the end of a line or of the text means that end."""
        lines = source.text.split("\n")
        if position.line >= len(lines):
            return len(source.text)
        column = bisect_right(list(accumulate(map(self._units, lines[position.line]))), position.character)
        return sum(len(line) + 1 for line in lines[: position.line]) + column

    def position(self, source: Source, offset: int) -> types.Position:
        line, column = source.position(min(offset, len(source.text)))
        return types.Position(line - 1, self._units(source.line_text(line)[: column - 1]))

    def range(self, span: Span) -> types.Range:
        return types.Range(self.position(span.source, span.start), self.position(span.source, span.end))

    def _units(self, text: str) -> int:
        codec, unit_bytes = _CODECS[self.encoding]
        return len(text.encode(codec, "surrogatepass")) // unit_bytes
