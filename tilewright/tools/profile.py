"""`tile profile`."""

from __future__ import annotations

import json
import shutil
from pathlib import Path
from typing import Any

import click

from tilewright.lang.files import write_file
from tilewright.tools import options, run


@click.command()
@click.argument("file", type=options.SOURCE)
@run.arguments_option
@options.common_options
@run.seed_option
@click.option("--trace", type=click.Path(dir_okay=False, path_type=Path), help="Also write a timeline for Perfetto.")
@options.report_options("The page of `tile explain`, with a heat column and the timeline.")
def profile(file: Path, trace: Path | None, as_json: bool, as_html: bool, output: Path | None, **choices: Any) -> None:
    """Show where each role's time goes on the GPU, line by line, and what bounds the kernel."""
    form, output = options.report_form(as_json, as_html, output)
    if trace and output and trace.resolve() == output.resolve():
        raise click.UsageError(f"--trace and -o both name {output}")
    kernel, inputs_for = run.requested(file, **choices)
    options.require_gpu(kernel, "profiling needs to run")
    inputs = inputs_for(kernel)
    for path in filter(None, (trace, output)):
        options.check_not_input(path, [file, *inputs.files.values()])
    found = kernel.profile(**run.placed(kernel, inputs)[1])
    if form == "text":
        text = f"profiled `{kernel.name}`{run.described(kernel, inputs)}\n"
        text += found._styled(shutil.get_terminal_size((120, 0)).columns)
    else:
        text = json.dumps(found.json(), indent=1) if form == "json" else found.html()
    if trace:
        write_file(trace, json.dumps(found.trace()).encode())
    options.write_report(text, form, output)
