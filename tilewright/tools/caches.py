"""`tile cache`: what is stored on disk between runs."""

from __future__ import annotations

import click

from tilewright.lang.diagnostics import plural
from tilewright.runtime.builds import cache as builds
from tilewright.runtime.tuning import winners


@click.command()
@click.option("--clear", is_flag=True, help="Remove the builds. They are compiled again when needed.")
@click.option("--clear-tuning", is_flag=True, help="Remove the tuning results, which only a GPU can measure again.")
def cache(clear: bool, clear_tuning: bool) -> None:
    """Show or clear the cache of builds and the tuning results."""
    if clear:
        for entry in (entries := builds.entries()):
            entry.path.unlink(missing_ok=True)
        builds.evict()
        click.echo(f"removed {plural(len(entries), 'build')}")
    if clear_tuning:
        for path in (results := winners.stored()):
            path.unlink(missing_ok=True)
        click.echo(f"removed {plural(len(results), 'tuning result')}")
    sizes = [entry.size_bytes for entry in builds.entries()]
    used = f"{sum(sizes) / (1 << 20):,.1f} of {builds.max_bytes() >> 20:,} MiB"
    click.echo(f"{plural(len(sizes), 'build')}, {used}, in {click.format_filename(builds.folder())}")
    click.echo(f"{plural(len(winners.stored()), 'tuning result')} in {click.format_filename(winners.folder())}")
