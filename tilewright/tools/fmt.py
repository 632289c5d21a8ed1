"""`tile fmt`: rewrites files in the one style."""

from __future__ import annotations

import codecs
import difflib
import errno
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import click

from tilewright.lang.diagnostics import plural
from tilewright.lang.errors import CompileError, Error
from tilewright.lang.files import write_file
from tilewright.lang.formatter import format_source
from tilewright.lang.parser import decode

_STANDARD_INPUT = Path("-")


@click.command()
@click.argument(
    "paths", metavar="PATH...", nargs=-1, required=True, type=click.Path(exists=True, allow_dash=True, path_type=Path)
)
@click.option("--check", is_flag=True, help="Write nothing, and exit with 1 if a file would change.")
@click.option("--diff", is_flag=True, help="As --check, and show the changes.")
def fmt(paths: tuple[Path, ...], check: bool, diff: bool) -> None:
    """Format files in place. A folder stands for the .tile files under it, and `-` for standard input."""
    files = list(dict.fromkeys(_files(paths)))
    changed = status = 0
    for path in files:
        try:
            changed += _format(path, check or diff, diff)
        except Error as error:
            click.echo(f"{error}\n" if isinstance(error, CompileError) else f"error: {error}", err=True)
            status = max(status, 1)
        except OSError as error:
            if error.errno == errno.EPIPE:
                raise
            click.echo(f"error: {path}: {error.strerror or error}", err=True)
            status = 2
    if files != [_STANDARD_INPUT]:
        verb = "would change" if check or diff else "changed"
        click.echo(f"{changed:,} of {plural(len(files), 'file')} {verb}", err=True)
    raise SystemExit(status or int(bool(changed and (check or diff))))


def _files(paths: Iterable[Path]) -> Iterator[Path]:
    for path in paths:
        if path == _STANDARD_INPUT or not path.is_dir():
            yield path
            continue
        for folder, folders, names in os.walk(path):
            # Hidden folders and virtual environments hold other people's files.
            folders[:] = sorted(x for x in folders if x[0] != "." and not os.path.exists(f"{folder}/{x}/pyvenv.cfg"))
            found = (Path(folder, name) for name in sorted(names) if name.endswith(".tile"))
            yield from filter(Path.is_file, found)


def _format(path: Path, only_check: bool, show: bool) -> bool:
    """Formats or checks one file, and returns whether it was not already formatted."""
    piped = path == _STANDARD_INPUT
    name = "<stdin>" if piped else str(path)
    old = sys.stdin.buffer.read() if piped else path.read_bytes()
    source = decode(old, name)
    text = format_source(source)
    ending = "\r\n" if old.partition(b"\n")[0].endswith(b"\r") else "\n"
    new = codecs.BOM_UTF8 * old.startswith(codecs.BOM_UTF8) + text.replace("\n", ending).encode()
    if piped and not only_check:
        click.echo(new, nl=False)
    elif new != old and show and text != source.text:
        for line in difflib.unified_diff(_lines(source.text), _lines(text), name, name):
            click.echo(line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n", nl=False)
    elif new != old:
        if not only_check:
            if not path.is_file():
                raise OSError(errno.EACCES, "it is not a file that can be written")
            write_file(path, new)
        click.echo(f"{'would format' if only_check else 'formatted'} {name}")
    return new != old


def _lines(text: str) -> list[str]:
    """Splits at `\\n` only. `splitlines` would also break at form feeds and Unicode separators."""
    *whole, rest = text.split("\n")
    return [f"{line}\n" for line in whole] + [rest] * bool(rest)
