"""Which registers each instruction of a load, store or copy moves. The emitter follows this, and `explain` shows it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile

from tilewright.layouts.global_access import Contiguity, vector_bases
from tilewright.layouts.registers import Bases, RegisterLayout
from tilewright.layouts.shared_access import Instruction, SharedAccess
from tilewright.semantic.analysis.analyses import Analyses, OpContext
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.ops.asynchronous import LEAST_ASYNC_BYTES
from tilewright.semantic.ir.ops.memory import Transfer
from tilewright.semantic.ir.views import View


def shared_plan(op: Transfer, view: View, layout: RegisterLayout, op_context: OpContext) -> SharedAccess:
    """Plans an access to a buffer. A vector is moved whole or not at all, so it ends where the mask may change."""
    window = op_context.window(view)
    assert window is not None
    plan = op.shared_access(layout, window, op_context)
    if plan.instruction is not Instruction.VECTOR:
        return plan

    def keeps_mask(basis: Sequence[int]) -> bool:
        return all(x < op_context.constancy(op.mask, axis) for axis, x in enumerate(basis))

    return replace(plan, group=tuple(takewhile(keeps_mask, plan.group)))


def edge_vector(view: View, layout: RegisterLayout, memory: Contiguity, analyses: Analyses) -> Bases | None:
    """The narrower vector to use where the tensor's far edge may cut the widest one, or None if no edge can."""
    wide, unit = vector_bases(layout, memory), analyses.tensors[view.memory].unit
    if not wide or unit is None or view.axes[unit] is None:
        return None
    multiple = analyses.edge_multiple(view)
    return vector_bases(layout, replace(memory, vector=multiple)) if multiple < 1 << len(wide) else None


def copied_vector(op: ops.CopyAsync, vector: Bases, layout: RegisterLayout, op_context: OpContext) -> Bases:
    """The part of a vector of the tensor that is also one run of the buffer."""
    return () if op.buffer.is_gather else shared_plan(op, op.buffer, layout, op_context).part_of(vector)


def has_synchronous_copies(analyses: Analyses) -> bool:
    """Whether some `copy_async` may move runs that are too short for `cp.async`, by loads and stores."""
    for op, op_context in analyses.op_contexts():
        if isinstance(op, ops.CopyAsync) and (layout := op.layout):
            memory = op.contiguity(op_context)
            edge = edge_vector(op.view, layout, memory, analyses)
            run = copied_vector(op, vector_bases(layout, memory) if edge is None else edge, layout, op_context)
            if op.view.dtype.bytes << len(run) < LEAST_ASYNC_BYTES:
                return True
    return False
