"""A progress bar, for terminals and notebooks."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_WIDTH = 30


@contextmanager
def progress(title: str, total: int) -> Iterator[Callable[[], None]]:
    """Yields a function to call after each step. The bar is erased at the end, and is never written to a log file."""
    out, done, line = sys.stderr, -1, ""
    shown = out is not None and (out.isatty() or "ipykernel" in sys.modules)

    def advance() -> None:
        nonlocal done, line
        done += 1
        if shown:
            line = f"{title} [{'#' * (_WIDTH * done // max(1, total)):<{_WIDTH}}] {done}/{total}"
            print(f"\r{line}", end="", file=out, flush=True)

    advance()
    try:
        yield advance
    finally:
        if shown:
            print(f"\r{' ' * len(line)}\r", end="", file=out, flush=True)
