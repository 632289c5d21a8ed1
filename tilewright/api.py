"""From a file or a string to a module of kernels. This is where the runtime meets the standard library."""

from __future__ import annotations

import inspect
import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import tilewright.library as library
from tilewright.lang import limits
from tilewright.lang.codes import Code
from tilewright.lang.errors import Error, error
from tilewright.lang.indentation import without_margin
from tilewright.lang.interrupts import import_whole
from tilewright.lang.literals import origin_of
from tilewright.lang.parser import decode
from tilewright.lang.source import Source, Span
from tilewright.library import standard_source
from tilewright.lowering.pipeline import Options
from tilewright.runtime.aot.bundles import has_bundle_suffix
from tilewright.runtime.constants import spelled_constants
from tilewright.runtime.frameworks.libraries import needs_torch
from tilewright.runtime.modules import Module
from tilewright.runtime.settings import NOT_GPUS, Settings
from tilewright.semantic.checker.modules import load_module

_MOST_BYTES = 4 * limits.FILE_CHARACTERS + 3


def load(
    path: str | os.PathLike[str], *, target: str | None = None, debug: bool = False, strict: bool = False
) -> Module:
    """The kernels of a `.tile` file, or of a bundle that `tile build --configs` wrote.

    `target` is by default the GPU that the tensors are on. `debug` bounds every wait, so that a hang is an error.
    `strict` refuses layout conversions that the source does not ask for.
    """
    settings = Settings.of(target, Options(strict=strict, debug=debug))
    if not is_bundle(path):
        return from_source(_read(os.fspath(path)), settings)
    if debug or strict or target in NOT_GPUS:
        raise Error(f"{os.fspath(path)} is a bundle, already compiled for GPUs; the only option is a GPU's `target`")
    bundles = import_whole("tilewright.runtime.aot.bundles.loading")
    return bundles.Bundle(os.fspath(path), Path(path).read_bytes(), target)


def is_bundle(path: str | os.PathLike[str]) -> bool:
    """By the mark of a ZIP archive, with which no source can begin. A pipe is left unread.

    A bundle that has lost even its mark is known by its suffix, so that an empty one is no module without kernels.
    """
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        return file.read(4) == b"PK\x03\x04" or has_bundle_suffix(Path(path))


def compile(
    text: str, *, target: str | None = None, debug: bool = False, strict: bool = False, **constants: object
) -> Module:
    """As `load`, for source text, which may be indented. Its imports are looked for in the current folder.

    Each other keyword is a `const` of the text. Messages name the caller's file and lines if the text is written there.
    """
    if not isinstance(text, str):
        raise TypeError(f"`compile` takes source text, not {type(text).__name__}; `load` takes a path")
    settings, source = Settings.of(target, Options(strict=strict, debug=debug)), without_margin(Source.of(text))
    caller = getattr(inspect.currentframe(), "f_back", None)
    origin = caller and origin_of(source.text, caller)
    return from_source(replace(source, constants=spelled_constants(constants), origin=origin), settings)


def expr(text: str, /, **values: Any) -> Any:
    """Runs an expression over whole arrays as one kernel, where they live, and returns their kind of array.

    It may hold elementwise ops, casts, explicit broadcasts, transposes, slices, reductions and `@`. Statements may
    name values first, and a tuple gives several results.
    """
    if (torch := sys.modules.get("torch")) and torch.compiler.is_dynamo_compiling():
        return library.expressions.with_torch.traced(text, values)
    if torch and needs_torch(values.values()):
        return library.expressions.with_torch.call(text, values)
    return library.expressions.evaluate(text, values)


def register_torch_ops() -> None:
    """Registers all of `torch.ops.tilewright`, as `torch.export.load` needs. Otherwise each is when first traced."""
    import_whole("tilewright.library.common.with_torch").register_all()
    import_whole("tilewright.library.expressions.with_torch")
    import_whole("tilewright.runtime.frameworks.torch_kernels")


def install_import_hook() -> None:
    """From now on, `import name` finds a `name.tile` where it would a `name.py`. Its kernels are its attributes."""
    import_whole("tilewright.runtime.importing").install(load)


def from_source(source: Source, settings: Settings) -> Module:
    """Imports are looked for beside the file that `source` names, then in the standard library."""
    read = {os.path.realpath(source.name): source}

    def find(dotted: str, importer: Source) -> Source | None:
        path = Path(importer.name).parent.joinpath(*dotted.split(".")).with_suffix(".tile")
        if importer.builtin or not os.path.isfile(path):
            return standard_source(dotted)
        if (real := os.path.realpath(path)) not in read:
            try:
                read[real] = _read(str(path))
            except OSError as failure:
                at = max(0, importer.text.find(dotted))
                span = Span(importer, at, at + len(dotted))
                raise error(Code.IMPORT, f"cannot read {path}: {failure.strerror}", span) from None
        return read[real]

    return Module(source.name, load_module(source, find), settings)


def _read(path: str) -> Source:
    with open(path, "rb") as file:
        data = file.read(_MOST_BYTES + 1)
    if len(data) > _MOST_BYTES:
        message = f"the file is longer than the limit of {limits.FILE_CHARACTERS:,} characters"
        raise error(Code.LIMIT, message, Span(Source(path, ""), 0, 0), help="split it, and `import` the parts")
    return decode(data, path)
