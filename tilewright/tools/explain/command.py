"""`tile explain`."""

from __future__ import annotations

import json
import shutil
from pathlib import Path
from typing import Any

import click

from tilewright.lang.files import write_file
from tilewright.runtime.explain.text import as_text
from tilewright.runtime.settings import CPU
from tilewright.tools import options
from tilewright.tools.build import built
from tilewright.tools.error_codes import FileOrCode
from tilewright.tools.explain import explanation


@click.command()
@click.argument("file", metavar="FILE|CODE", type=FileOrCode())
@options.common_options
@click.option("--json", "as_json", is_flag=True, help="One object, for programs.")
@click.option("--html", "as_html", is_flag=True, help="One page, where a value shows its picture and its PTX.")
@click.option("-o", "--output", metavar="OUT", type=click.Path(dir_okay=False, allow_dash=True, path_type=Path))
def explain(file: Path, as_json: bool, as_html: bool, output: Path | None, **choices: Any) -> None:
    """Annotate a kernel with its layouts and their reasons, vectors, bank conflicts, barriers and memory.

    Given a code such as E0204, say what it means, with an example and its fix.
    """
    if choices["target"] == CPU:
        raise click.UsageError("the target `cpu` has no layouts to explain; see `tile build --emit linalg`")
    if as_json and as_html:
        raise click.UsageError("choose one of --json and --html")
    if output == Path("-"):
        output = None
    if output:
        options.check_not_input(output, [file])
        if not as_json and not as_html:
            as_json, as_html = output.suffix == ".json", output.suffix in (".html", ".htm")
    found = explanation(built(file, **choices))
    if as_json or as_html:
        text = json.dumps(found.json(), indent=1) if as_json else found.html()
    else:
        text = as_text(found.report, shutil.get_terminal_size((120, 0)).columns)
    if output:
        write_file(output, f"{text if as_html else click.unstyle(text)}\n".encode())
    else:
        click.echo(text.encode() if as_html else text)  # The page says that it is UTF-8, whatever the terminal is.
