"""The errors in a barrier protocol that can be found without the kernel's data. The simulator finds the rest."""

from __future__ import annotations

from tilewright.lang.errors import CompileError
from tilewright.semantic.analysis.protocol.partial_evaluation import evaluate_protocol
from tilewright.semantic.analysis.protocol.signals import unsignalled_waits
from tilewright.semantic.ir.ops import MBarriers
from tilewright.semantic.ir.program import Program


def check_protocol(program: Program) -> None:
    """Raises `CompileError` for a wait that nothing signals, a wrong byte total, or a count that cannot be met."""
    if not any(isinstance(op, MBarriers) for op in program.body.walk()):
        return
    if errors := unsignalled_waits(program) or evaluate_protocol(program):
        raise CompileError(errors)
