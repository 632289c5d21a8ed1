"""`tile explain`."""

from __future__ import annotations

import json
import shutil
from pathlib import Path
from typing import Any

import click

from tilewright.runtime.explain.text import as_text
from tilewright.runtime.settings import CPU
from tilewright.tools import options
from tilewright.tools.build import built
from tilewright.tools.error_codes import FileOrCode
from tilewright.tools.explain import explanation


@click.command()
@click.argument("file", metavar="FILE|CODE", type=FileOrCode())
@options.common_options
@options.report_options("One page, where a value shows its picture and its PTX.")
def explain(file: Path, as_json: bool, as_html: bool, output: Path | None, **choices: Any) -> None:
    """Annotate a kernel with its layouts and their reasons, vectors, bank conflicts, barriers and memory.

    Given a code such as E0204, say what it means, with an example and its fix.
    """
    if choices["target"] == CPU:
        raise click.UsageError("the target `cpu` has no layouts to explain; see `tile build --emit linalg`")
    form, output = options.report_form(as_json, as_html, output)
    if output:
        options.check_not_input(output, [file])
    found = explanation(built(file, **choices))
    if form == "text":
        text = as_text(found.report, shutil.get_terminal_size((120, 0)).columns)
    else:
        text = json.dumps(found.json(), indent=1) if form == "json" else found.html()
    options.write_report(text, form, output)
