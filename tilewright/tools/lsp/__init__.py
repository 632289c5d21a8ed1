"""`tile lsp`, the language server. `server.py` speaks the protocol, and `analysis.py` runs the compiler for it."""

from __future__ import annotations

import importlib

import click

from tilewright.lang.errors import Error
from tilewright.runtime.settings import TARGET_NAMES


@click.command()
@click.option("--target", type=click.Choice(TARGET_NAMES), help="By default the GPU present, else sm_90a.")
@click.option("--strict", is_flag=True, help="Report layout conversions that the source does not ask for.")
@click.option("--stdio", is_flag=True, expose_value=False, hidden=True)  # some clients add it
def lsp(target: str | None, strict: bool) -> None:
    """Serve an editor over standard input and output, with the Language Server Protocol."""
    try:  # `tile --help` imports every command, and pygls takes a second to import
        server = importlib.import_module(f"{__name__}.server")
    except ModuleNotFoundError as error:
        raise Error(f"the language server needs pygls ({error}); run `pip install pygls`") from None
    server.serve(target, strict)
