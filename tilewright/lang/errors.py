"""The exceptions that users catch."""

from __future__ import annotations

from collections.abc import Iterable

from tilewright.lang.codes import Code
from tilewright.lang.diagnostics import Diagnostic, Label
from tilewright.lang.source import Span


class Error(Exception):
    """The base of every error that Tilewright raises on purpose."""


class CompileError(Error):
    """The program is not valid. `diagnostics` lists every error found."""

    def __init__(self, diagnostics: Iterable[Diagnostic]) -> None:
        self.diagnostics = list(diagnostics)
        super().__init__(self.diagnostics)

    def __str__(self) -> str:
        return "\n\n".join(map(str, self.diagnostics))


class LaunchError(Error):
    """The arguments do not fit the kernel, or the device cannot run it."""


class SimulationError(Error):
    """The simulator found an error in the kernel.

    `kind` is `race`, `deadlock`, `barrier`, `uninitialized`, `bounds` or `assert`, and `lines` are the source lines
    involved.
    """

    def __init__(self, kind: str, message: str, lines: Iterable[int] = ()) -> None:
        self.kind, self.message, self.lines = kind, message, list(lines)
        super().__init__(kind, message, self.lines)

    def __str__(self) -> str:
        return self.message


class CompileWarning(UserWarning):
    """The kernel is right, but slower than it reads: registers spilled, MMAs were serialized, or the GPU is unknown."""


def error(
    code: Code,
    message: str,
    span: Span,
    label: str = "",
    *,
    related: Iterable[Label] = (),
    help: str | None = None,
    notes: Iterable[str] = (),
) -> CompileError:
    """A `CompileError` of one diagnostic."""
    return CompileError([Diagnostic(code, message, Label(span, label), tuple(related), help, tuple(notes))])
