"""The files that an analysis can see: what the editor holds, then the disk, then the standard library."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from tilewright import library
from tilewright.lang import limits, syntax
from tilewright.lang.errors import CompileError
from tilewright.lang.parser import decode
from tilewright.lang.source import Source
from tilewright.tools.lsp.repair import parse_what_parses

_LIBRARY = Path(library.__file__).parent


class Files:
    """A snapshot: each file is read and parsed once."""

    def __init__(self, opened: Iterable[Source]) -> None:
        self._sources = {os.path.realpath(source.name): source for source in opened}
        self._trees: dict[Source, syntax.File] = {}

    def find(self, dotted: str, importer: Source) -> Source | None:
        path = os.path.join(os.path.dirname(importer.name), *dotted.split(".")) + ".tile"
        real = os.path.realpath(path)
        if importer.builtin or not (real in self._sources or os.path.isfile(real)):
            return library.standard_source(dotted)
        if real not in self._sources:
            with suppress(OSError), open(real, "rb") as file:
                self._sources[real] = decode(file.read(4 * limits.FILE_CHARACTERS + 4), path)
        return self._sources.get(real)

    def tree(self, source: Source) -> syntax.File:
        """As much of the file as parses. The tree's spans have the offsets of `source`."""
        if source not in self._trees:
            self._trees[source] = parse_what_parses(source)
        return self._trees[source]

    def imported(self, dotted: str, importer: Source) -> syntax.File | None:
        with suppress(CompileError):
            if source := self.find(dotted, importer):
                return self.tree(source)
        return None


def path_of(source: Source) -> str:
    return f"{_LIBRARY.joinpath(*source.name.strip('<>').split('.'))}.tile" if source.builtin else source.name


def modules_under(package: list[str], importer: Source) -> list[str]:
    """The names that can follow the dotted `package` in an import."""
    own = Path(importer.name)
    found = {"std"} if not package else set()
    for root in (own.parent, _LIBRARY) if package[:1] == ["std"] else (own.parent,):
        with suppress(OSError):
            for path in root.joinpath(*package).iterdir():
                if path != own and (path.suffix == ".tile" or (path.is_dir() and any(path.glob("*.tile")))):
                    found.add(path.stem)
    return sorted(filter(str.isidentifier, found))
