"""The `%%tile` cell of IPython and Jupyter, which `%load_ext tilewright` installs."""

from __future__ import annotations

import shlex
import sys
from typing import Any

import click

from tilewright import api
from tilewright.lang.codes import Code
from tilewright.lang.errors import CompileError, Error, LaunchError
from tilewright.lang.source import Source
from tilewright.lowering.pipeline import Options
from tilewright.runtime.modules import Module
from tilewright.runtime.settings import TARGET_NAMES, Settings
from tilewright.tools import options
from tilewright.tools.samples import sample_binding

_OF_ONE_INSTANCE = (Code.STATIC_ASSERT, Code.REQUIRE, Code.PARAMETER)
"""The errors that a call with other values may not have."""


@click.command()
@click.argument("name", required=False)
@click.option("--target", type=click.Choice(TARGET_NAMES), help="By default the GPU present, else sm_90a.")
@click.option("-D", "--define", "defines", metavar="NAME=VALUE", multiple=True, help="A value for the check.")
@click.option("--strict", is_flag=True, help="Refuse layout conversions that the source does not ask for.")
@options.debug_option
@click.option("--no-check", is_flag=True, help="Leave the check of an instance to the first call.")
@click.option("--expect-error", is_flag=True, help="Show the cell's error and go on; fail if it has none.")
def _line(**_: object) -> None:
    """Compile the cell, and make each kernel a Python name. NAME, if given, names the whole module instead."""


def load_ipython_extension(shell: Any) -> None:
    def tile(line: str, cell: str) -> None:
        from IPython.core.error import UsageError

        try:
            shell.push(run_cell(line, cell))
        except click.UsageError as error:
            raise UsageError(error.format_message()) from None

    tile.__doc__ = _line.get_help(click.Context(_line, info_name="%%tile"))
    shell.register_magic_function(tile, "cell")
    # IPython shows this in place of the Python frames, which say nothing about an error in a kernel.
    Error._render_traceback_ = _message  # type: ignore[attr-defined]


def _message(error: Error) -> list[str]:
    text = str(error)
    return [text if text.startswith("error") else f"{type(error).__name__}: {text}"]


def run_cell(line: str, cell: str) -> dict[str, object]:
    """The Python names that the cell defines."""
    try:
        given = _line.make_context("%%tile", shlex.split(line, comments=True)).params
    except click.exceptions.Exit:
        return {}
    except ValueError as error:
        raise click.UsageError(f"cannot read the options: {str(error).lower()}") from None
    if (name := given["name"]) and not name.isidentifier():
        raise click.UsageError(f"`{name}` is not a Python name; a target is given as `--target sm_90a`")
    settings = Settings.of(given["target"], Options(strict=given["strict"], debug=given["debug"]))
    try:
        # The blank line stands for `%%tile`, so that messages count lines as the cell does.
        module = api.from_source(Source.of("\n" + cell, "<cell>"), settings)
        if not given["no_check"]:
            _check(module, options.assignments(given["defines"]), given["expect_error"])
    except CompileError as error:
        if not given["expect_error"]:
            raise
        print(error)
        return {}
    if given["expect_error"]:
        raise Error("error: `--expect-error` was given, but the cell compiles")
    return {name: module} if name else {kernel.name: kernel for kernel in module}


def _check(module: Module, values: dict[str, str], every_error: bool) -> None:
    known = dict.fromkeys(name for kernel in module for name in options.definable(kernel))
    options.check_known(values, known, "a compile-time parameter or a dimension")
    diagnostics = {}
    for kernel in module:
        try:
            binding = sample_binding(kernel, options.defined(kernel, values))
            kernel.instance(binding, kernel.settings.checked_target(), show_notes=False).build().checked()
        except CompileError as error:
            if values or every_error or any(found.code not in _OF_ONE_INSTANCE for found in error.diagnostics):
                diagnostics.update({str(found): found for found in error.diagnostics})
            else:
                print(f"`{kernel.name}` is not checked, since its sample values do not fit:\n{error}", file=sys.stderr)
        except LaunchError:  # Otherwise a parameter has no default, and the first call does the check.
            if values:
                raise
    if diagnostics:
        raise CompileError(diagnostics.values())
