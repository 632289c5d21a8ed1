"""What a GPU's toolchain makes of a kernel. This needs no MLIR."""

from __future__ import annotations

from tilewright.lang.codes import Code
from tilewright.lang.diagnostics import Diagnostic, Label
from tilewright.lang.records import record
from tilewright.lang.source import Span


@record
class Assembled:
    assembly: str
    """PTX, with the lowest `.version` that ptxas accepts for it. For AMD it is empty."""
    code: bytes
    """A code object or a cubin."""
    registers: int
    """The registers of each thread at launch."""
    warnings: tuple[Diagnostic, ...]
    spilled_bytes: int


def spill_warnings(spilled_bytes: int, span: Span, advice: str) -> list[Diagnostic]:
    message = f"the kernel does not fit in its registers, so each thread spills {spilled_bytes:,} bytes to slow memory"
    return [Diagnostic(Code.SPILL, message, Label(span), help=advice)] if spilled_bytes else []
