"""What a report says of the backward pass: a note for each choice, and its kernels and workspace."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from tilewright.lang.errors import CompileError, LaunchError
from tilewright.runtime.explain.report import Backward, Note, NoteKind, Temporary

if TYPE_CHECKING:
    from tilewright.semantic.gradients import Plan, Request


def describe_backward(request: Request, make_plan: Callable[[], Plan]) -> tuple[Backward, list[Note]]:
    wanted, sizes = list(request.wanted), dict(request.sizes)
    try:
        plan = make_plan()
    except (CompileError, LaunchError) as error:
        return Backward(wanted, sizes, refusal=str(error)), []
    workspace = [Temporary(x.name, x.type, x.size_bytes, x.is_saved) for x in plan.workspace]
    kernels = [*filter(None, [plan.forward]), *plan.kernels]
    notes = [
        Note(NoteKind.GRADIENT, x.span, x.text, figures={"applied": x.applied and x.applied.name.lower()})
        for x in plan.notes
    ]
    return Backward(wanted, sizes, kernels, list(plan.kept), workspace), notes
