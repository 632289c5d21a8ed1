"""The `tile` command. It exits with 0 on success, 1 for an error in the program or its data, 2 for a usage error."""

from __future__ import annotations

import errno
import gc
import importlib
import io
import os
import sys
import warnings

import click

from tilewright import __version__
from tilewright.lang.errors import CompileError, CompileWarning, Error, SimulationError

_MODULES = {"check": "check", "build": "build", "explain": "explain.command", "layout": "layout"}
_MODULES |= {"cache": "caches", "run": "run", "bench": "bench", "tune": "run", "profile": "profile"}
_MODULES |= {"fmt": "fmt", "lsp": "lsp", "doctor": "doctor", "grad": "grad"}
"""The module of each command, which is imported only to run it."""


def _command(name: str) -> click.Command:
    return getattr(importlib.import_module(f"tilewright.tools.{_MODULES[name]}"), name)


def _described(error: OSError) -> str:
    return f"error: {error.filename or 'the output'}: {error.strerror or error}"


class _Commands(click.Group):
    """Turns whatever a user can get wrong into a message and an exit status."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            for name in _MODULES:  # click suggests the nearest of those that it has
                self.add_command(_command(name))
            return None
        return _command(cmd_name)

    def invoke(self, ctx: click.Context) -> object:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("always", CompileWarning)
                warnings.showwarning = lambda message, *_: click.echo(message, err=True)
                return super().invoke(ctx)
        except (CompileError, SimulationError) as error:
            message, status = str(error), 1
        except Error as error:
            message, status = str(error) if str(error).startswith("error") else f"error: {error}", 1
        except MemoryError:
            message, status = "error: there is not enough memory", 1
        except OSError as error:
            if error.errno == errno.EPIPE:
                raise  # click ends quietly for a reader that has seen enough
            message, status = _described(error), 2
        click.echo(message, err=True)
        raise SystemExit(status)


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
@click.version_option(__version__, prog_name="tile")
def tile() -> None:
    """Check, compile, run and time Tilewright kernels."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # source lines may hold what the terminal's encoding lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    # Nearly all that a command makes lives until its end, so the collector would only walk it again and again.
    gc.freeze()
    gc.set_threshold(100_000)
    try:
        tile(prog_name="tile")
    except OSError as error:  # `--help` and `--version` print before any command is invoked
        click.echo(_described(error), err=True)
        raise SystemExit(2) from None
    finally:
        _drop_unwritable_output()
        gc.freeze()


def _drop_unwritable_output() -> None:
    """Python would try again as it exits, print a second error, and change the exit status to 120."""
    try:
        if sys.stdout:
            sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
