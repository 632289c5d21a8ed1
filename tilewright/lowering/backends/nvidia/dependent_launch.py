"""The two instructions of programmatic dependent launch. `lowering/sync/dependent_launch.py` says where they go."""

from __future__ import annotations

from collections.abc import Iterable

from tilewright.lowering.abi import SlotKind
from tilewright.lowering.backends.common.grid import block_count
from tilewright.lowering.backends.common.scalars import Int
from tilewright.lowering.backends.nvidia import ptx
from tilewright.lowering.backends.nvidia.context import Context
from tilewright.lowering.pipeline import Lowered
from tilewright.lowering.sync.dependent_launch import MOST_SIGNALLING_BLOCKS, independent_ops
from tilewright.semantic.ir.core import Value, needed_by

_PARAMETERS_PER_LINE = 8


def waits_at_entry(lowered: Lowered) -> bool:
    """Whether the wait comes before the body. Probes write to global memory, and tensor memory is allocated there."""
    return lowered.interface.overlaps and bool(lowered.probes or lowered.marks_sectors or lowered.memory.tmem)


def waits_in_body(lowered: Lowered) -> bool:
    return lowered.interface.overlaps and not waits_at_entry(lowered)


def wait_for_previous(context: Context, computed: Iterable[Value] = ()) -> None:
    """ptxas would schedule the wait first, and fetch the parameters and compute the indices only after it.

    So a redundant wait precedes it, under a predicate that depends on `computed` and on each line of the parameters.
    """
    words = [word for slot, word in context.slots.items() if slot.kind is not SlotKind.TENSOR_MAP]
    mixed = Int(0)
    for word in (*words[:-1:_PARAMETERS_PER_LINE], *words[-1:], *map(context.scalar, computed)):
        mixed += word.to(32)
    if mixed.known is None:
        ptx.plain("griddepcontrol.wait", when=mixed.equals(1))
    ptx.plain("griddepcontrol.wait")


def emit_body(context: Context) -> None:
    """Emits the kernel's body, with the wait and the signal after the ops that do not need them."""
    program = context.lowered.program
    count = independent_ops(program)
    early, late = program.body.ops[:count], program.body.ops[count:]
    needed = {value for op in late for value in needed_by(op)}
    context.emit(early)
    scalars = (x for op in early for x in op.results if x in needed and x.is_scalar)
    wait_for_previous(context, [x for x in scalars if x.dtype.is_integer])
    let_next_start(context)
    context.emit(late)


def let_next_start(context: Context) -> None:
    ptx.plain("griddepcontrol.launch_dependents", when=block_count(context.isa).less(MOST_SIGNALLING_BLOCKS + 1))
