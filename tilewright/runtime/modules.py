"""A loaded `.tile` file, as a Python object."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

from tilewright.lang.diagnostics import did_you_mean
from tilewright.lang.source import Origin, Source
from tilewright.lowering.pipeline import Options
from tilewright.runtime.builds.cache import digest_of
from tilewright.runtime.kernels import Kernel
from tilewright.runtime.settings import Settings
from tilewright.semantic.checker import modules


def _keyed_text(source: Source) -> str:
    """Stored tuning results and exported ops are found by it, so it omits the lines of `std` that change no value."""
    return re.sub(r".*  # only for gradients\n", "", source.text) if source.builtin else source.text


class Module:
    """Each kernel is an attribute, and `module["name"]`. Iterating gives the kernels.

    It has no public attributes of its own, so that a kernel may have any name.
    """

    def __init__(self, name: str, checked: modules.CheckedModule, settings: Settings) -> None:
        constants = checked.source.constants
        sources = digest_of([*((source.name, _keyed_text(source)) for source in checked.sources), *constants])
        texts = digest_of([*map(_keyed_text, checked.sources), *constants])
        self.__checked, self.__settings = checked, settings
        self._set_kernels(
            name, {name: Kernel(found, sources, settings, texts) for name, found in checked.kernels.items()}
        )

    def _set_kernels(self, name: str, kernels: Mapping[str, Any]) -> None:
        self.__name, self.__kernels = name, kernels
        vars(self).update(self.__kernels)
        for kernel in self:
            kernel.module = self

    def __reduce__(self) -> tuple[object, ...]:
        """Pickles the text of every source file, so that the module loads on a machine without those files.

        Only a module with constants needs version 2. The origin is state, which a version without origins ignores.
        """
        checked, settings = self.__checked, self.__settings
        files = [(source.name, source.text, source.builtin) for source in checked.sources]
        place = {(name, builtin): at for at, (name, _, builtin) in enumerate(files)}
        imports = {
            (place[importer.name, importer.builtin], path): place[found.name, found.builtin]
            for (importer, path), found in checked.imports.items()
        }
        parts, source = (self.__name, files, imports, settings.target, asdict(settings.options)), checked.source
        state = source.origin and {"_origin_v1": tuple(source.origin)}
        return (restore_v2, (*parts, dict(source.constants)), state) if source.constants else (restore_v1, parts, state)

    def __setstate__(self, state: dict[str, Any]) -> None:
        object.__setattr__(self.__checked.source, "origin", Origin(*state["_origin_v1"]))

    def __deepcopy__(self, memo: object) -> Module:
        return self

    def __getattr__(self, name: str) -> Kernel:
        raise AttributeError(name if name.startswith("_") else self.__missing(name))

    def __getitem__(self, name: str) -> Kernel:
        if name not in self.__kernels:
            raise KeyError(self.__missing(name))
        return self.__kernels[name]

    def __iter__(self) -> Iterator[Kernel]:
        return iter(self.__kernels.values())

    def __repr__(self) -> str:
        return f"<module {self.__name}: {', '.join(self.__kernels) or 'no kernels'}>"

    def __missing(self, name: str) -> str:
        hint = did_you_mean(name, self.__kernels) or f"it has {', '.join(self.__kernels) or 'none'}"
        return f"{self.__name} has no kernel `{name}`; {hint}"


def restore_v1(
    name: str,
    files: list[tuple[str, str, bool]],
    imports: dict[tuple[int, str], int],
    target: str | None,
    options: dict[str, bool],
) -> Module:
    """Stored pickles refer to this function, so neither its module path nor its parameters may change."""
    return restore_v2(name, files, imports, target, options, {})


def restore_v2(
    name: str,
    files: list[tuple[str, str, bool]],
    imports: dict[tuple[int, str], int],
    target: str | None,
    options: dict[str, bool],
    constants: dict[str, str],
) -> Module:
    """As fixed as `restore_v1`. `constants` has the source text of each one that the first file was given."""
    sources = [Source(*files[0], tuple(constants.items())), *(Source(*file) for file in files[1:])]
    checked = modules.load_module(sources[0], lambda path, importer: sources[imports[sources.index(importer), path]])
    return Module(name, checked, Settings.of(target, Options(**options)))
