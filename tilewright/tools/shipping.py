"""What `tile build` writes for use away from the compiler: bundles, and C files."""

from __future__ import annotations

import json
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from tilewright import api
from tilewright.lang.diagnostics import plural
from tilewright.lang.errors import Error
from tilewright.lang.files import write_file, write_files
from tilewright.runtime.aot.bundles import SUFFIX, archive
from tilewright.runtime.aot.bundles.configs import read_config
from tilewright.runtime.aot.bundles.writing import build_bundle
from tilewright.runtime.aot.export.c_syntax import is_free_name
from tilewright.runtime.aot.export.header import SIGNATURE, header_text
from tilewright.runtime.aot.export.source import source_text
from tilewright.runtime.builds.build import Build
from tilewright.runtime.modules import Module
from tilewright.tools import options


def write_bundle(file: Path, configs: Path, output: Path | None, **choices: Any) -> None:
    output = output or Path(file.with_suffix(SUFFIX).name)
    options.check_not_input(output, [file, configs])
    _check_ours(output, archive.is_bundle)
    entries = _entries(configs)
    module, name, defines = _loaded(file, **choices)
    family = build_bundle(module, entries, name, defines)
    for number, reason in sorted(family.rejected.items()):
        entry = textwrap.shorten(json.dumps(entries[number - 1], ensure_ascii=False), 200)
        click.echo(f"{configs}: entry {number} is rejected: {entry}\n{textwrap.indent(reason, '    ')}", err=True)
    for number, config in family.built.items():
        click.echo(f"entry {number}: {config.build.title}")
    if not family.built:
        raise Error(f"every entry is rejected, so {output} was not written")
    write_file(output, family.pack())
    click.echo(f"{output}: {plural(len(family.built), 'build')}, {len(family.rejected)} rejected")
    if family.rejected:
        raise SystemExit(1)


def configured(file: Path, configs: Path, **choices: Any) -> Build:
    """The build of a list with one entry."""
    if len(entries := _entries(configs)) != 1:
        raise click.UsageError(f"--emit takes one build, and {configs} lists {len(entries)}; a bundle takes them all")
    module, name, defines = _loaded(file, **choices)
    return read_config(module, entries[0], name, defines).build


def write_c(build: Build, output: Path | None, symbol: str | None) -> None:
    """The header goes beside the C file. Standard output takes the C file alone, which holds the header's text."""
    symbol = symbol or f"tile_{build.instance.program.name}"
    if not is_free_name(symbol):
        raise click.UsageError(f"{symbol!r} cannot name a function in C; use a name such as `my_kernel`")
    if output is None:
        click.echo(source_text(build, symbol), nl=False)
        return
    if output.suffix == ".h":
        raise click.UsageError("-o names the C file, and the header is written beside it")
    texts = {output: source_text(build, symbol), output.with_suffix(".h"): header_text(build, symbol)}
    for path in texts:
        _check_ours(path, lambda path: SIGNATURE.encode() in path.read_bytes()[:200])
    write_files((path, text.encode()) for path, text in texts.items())


def _loaded(file: Path, name: str | None, defines: tuple[str, ...], **settings: Any) -> tuple[Module, str | None, dict]:
    module, values = api.load(file, **settings), options.assignments(defines)
    kernels = [options.one_kernel(module, name, file)] if name or not list(module) else list(module)
    known = dict.fromkeys(key for kernel in kernels for key in options.definable(kernel))
    options.check_known(values, known, f"a compile-time parameter or dimension in {file}")
    return module, name, {key: options.value_of(text) for key, text in values.items()}


def _entries(path: Path) -> list[object]:
    def without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
        found: dict[str, object] = {}
        for key, value in pairs:
            if key in found:
                raise ValueError(f"an object has the key {json.dumps(key)} twice")
            found[key] = value
        return found

    try:
        entries = json.loads(path.read_bytes(), object_pairs_hook=without_repeats)
    except (ValueError, RecursionError) as error:
        raise Error(f"{path} cannot be read as JSON: {error}") from None
    if not isinstance(entries, list) or not entries:
        raise Error(f'{path} must hold a list with an object for each build, such as [{{"BLOCK": 128}}]')
    return entries


def _check_ours(path: Path, is_ours: Callable[[Path], bool]) -> None:
    if path.exists() and not (path.is_file() and (path.stat().st_size == 0 or is_ours(path))):
        raise click.UsageError(f"{path} exists, and `tile build` did not write it; remove it, or write somewhere else")
