"""`tile layout`: a layout, drawn in the terminal or as SVG."""

from __future__ import annotations

import os
import shutil
import sys
from pathlib import Path

import click

from tilewright.layouts.registers import RegisterLayout
from tilewright.runtime import layout_values
from tilewright.targets import TARGETS


@click.command()
@click.argument("expression", metavar="EXPR")
@click.option("--shape", metavar="32,16", help="The extents of the tile or buffer; by default one whole pattern.")
@click.option("--element-bits", type=click.Choice(["8", "16", "32", "64"]), help="In memory; by default 32.")
@click.option("--thread", type=click.IntRange(min=0), help="Mark what this thread holds.")
@click.option("--access", metavar="EXPR", help="Mark what a tile in this layout asks of the banks at once.")
@click.option("--target", type=click.Choice(list(TARGETS)), help="The chip whose banks are shown.")
@click.option("--color/--no-color", default=None, help="By default in a terminal, unless NO_COLOR is set.")
@click.option("-o", "--output", metavar="FILE.svg", type=click.Path(dir_okay=False, path_type=Path))
def layout(
    expression: str,
    shape: str | None,
    element_bits: str | None,
    thread: int | None,
    access: str | None,
    target: str | None,
    color: bool | None,
    output: Path | None,
) -> None:
    """Show which thread and register holds each element, or which bank."""
    try:
        extents = None if shape is None else [int(x) for x in shape.strip("[]() ").replace("x", ",").split(",")]
    except ValueError:
        raise click.UsageError(f"--shape takes extents such as 32,16, not `{shape}`") from None
    if output and output.suffix.lower() != ".svg":
        raise click.UsageError(f"-o writes SVG, so name a file that ends in .svg, not {output}")
    written, bits = layout_values.layout(expression), int(element_bits) if element_bits else None
    picture = written.draw(extents, element_bits=bits, thread=thread, access=access, target=target)
    if output:
        picture.save(output)
        return
    in_terminal = sys.stdout.isatty()
    color = in_terminal and not os.environ.get("NO_COLOR") if color is None else color
    click.echo(picture.text(color, shutil.get_terminal_size().columns if in_terminal else None), color=color)
    if written.in_registers and isinstance(bound := written.bind(picture.grid.shape), RegisterLayout):
        click.echo(f"\nIts bases: {bound}")
