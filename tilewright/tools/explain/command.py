"""`tile explain`."""

from __future__ import annotations

import json
import shutil
from pathlib import Path
from typing import Any

import click

from tilewright.lang.interrupts import import_whole
from tilewright.runtime.explain.backward import describe_backward
from tilewright.runtime.explain.collect import collect_report
from tilewright.runtime.explain.text import as_text
from tilewright.runtime.settings import NOT_GPUS
from tilewright.tools import options
from tilewright.tools.build import built
from tilewright.tools.error_codes import FileOrCode
from tilewright.tools.explain import Explanation, explanation


@click.command(cls=options.TakesNames)
@click.argument("file", metavar="FILE|CODE", type=FileOrCode())
@options.common_options
@click.option("--grad", is_flag=True, help="Also the backward pass: how it sums each gradient, and its workspace.")
@options.gradient_options
@options.report_options("One page, where a value shows its picture and its PTX.")
def explain(
    file: Path,
    as_json: bool,
    as_html: bool,
    output: Path | None,
    grad: bool,
    wrt: tuple[str, ...],
    deterministic: bool,
    **choices: Any,
) -> None:
    """Annotate a kernel with its layouts and their reasons, vectors, bank conflicts, barriers and memory.

    Given a code such as E0204, say what it means, with an example and its fix.
    """
    if choices["target"] in NOT_GPUS:
        raise click.UsageError(
            f"the target `{choices['target']}` has no layouts to explain; see `tile build --emit linalg`"
        )
    form, output = options.report_form(as_json, as_html, output)
    if output:
        options.check_not_input(output, [file])
    if grad or wrt or deterministic:
        chosen = import_whole("tilewright.tools.grad").chosen  # It imports all of differentiation.
        asked = chosen(file, wrt=wrt, deterministic=deterministic, **choices)
        found = Explanation(collect_report(asked.instance.build(), *describe_backward(asked.request, asked.plan)))
    else:
        found = explanation(built(file, **choices))
    if form == "text":
        text = as_text(found.report, shutil.get_terminal_size((120, 0)).columns)
    else:
        text = json.dumps(found.json(), indent=1) if form == "json" else found.html()
    options.write_report(text, form, output)
