"""What a kernel needs of tensor memory as a whole: how many columns, and whether blocks work in pairs."""

from __future__ import annotations

from tilewright.lang.codes import Code
from tilewright.lang.diagnostics import Label
from tilewright.lang.errors import error
from tilewright.layouts.shapes import next_power_of_two
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.program import Program
from tilewright.targets import Target

_RESERVED_BYTES = 1024
"""The shared memory that the driver reserves for each block."""


def columns_to_allocate(used: int, target: Target) -> int:
    return max(target.tmem_least_columns, next_power_of_two(used))


def least_shared_bytes(program: Program, columns: int) -> int:
    """A block waits until its columns are free, and the hardware ignores tensor memory when it places blocks on SMs.

    So blocks that wait for one another could hang. Asking for this much shared memory keeps too many off one SM.
    """
    if not program.resident and program.cluster_size == 1:
        return 0
    return (program.target.shared_bytes + _RESERVED_BYTES) // (program.target.tmem_columns // columns + 1)


def works_in_pairs(program: Program) -> bool:
    """Every `tcgen05` instruction of a kernel must name the same `.cta_group`."""
    work = [op for op in program.body.walk() if isinstance(op, (ops.Tcgen05Mma, ops.Tcgen05Copy))]
    pairs = [op for op in work if isinstance(op, ops.Tcgen05Mma) and op.pair]
    if pairs and (alone := next((op for op in work if op not in pairs), None)):
        message = f"this `{alone.name}` works in one block, and the hardware cannot mix that with pairs in one kernel"
        advice = "give every `tcgen05_mma` `pair=True`, and fill tensor memory with `store`"
        raise error(Code.INSTRUCTION, message, alone.span, related=[Label(pairs[0].span, "for a pair")], help=advice)
    return bool(pairs)
