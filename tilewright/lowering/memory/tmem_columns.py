"""What a kernel needs of tensor memory as a whole: how many columns, and whether blocks work in pairs."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.lang.codes import Code
from tilewright.lang.diagnostics import Label
from tilewright.lang.errors import CompileError, error
from tilewright.lang.source import Span
from tilewright.layouts.shapes import next_power_of_two
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.program import Program
from tilewright.targets import Target

_RESERVED_BYTES = 1024
"""Of shared memory, by the system for each block."""


def columns_to_allocate(used: int, target: Target) -> int:
    return max(target.tmem_least_columns, next_power_of_two(used))


def least_shared_bytes(program: Program, columns: int) -> int:
    """A block waits for its columns, which the hardware does not count when it places blocks.

    Blocks that wait for one another could so hang. Asking for this much shared memory keeps too many off one SM.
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


def overflow(stack: Sequence[tuple[str, int, Span]], total: int, target: Target) -> CompileError:
    """`stack` has the name, the columns and the place of each buffer that pushes the next one up."""
    width = max(len("alignment"), *(len(name) for name, _, _ in stack))
    rows = [f"{name:<{width}}  {columns:>5,}  line {span.in_user_code().line}" for name, columns, span in stack]
    if padding := total - sum(columns for _, columns, _ in stack):
        rows.append(f"{'alignment':<{width}}  {padding:>5,}")
    _, most, largest = max(stack, key=lambda each: each[1])
    return error(
        Code.TENSOR_MEMORY,
        f"the kernel needs {total:,} columns of tensor memory at once, and a block has {target.tmem_columns}",
        largest,
        f"{most:,} columns",
        related=[Label(span, f"{columns:,} columns") for _, columns, span in stack[:6] if span != largest],
        notes=["in columns:\n" + "\n".join([*rows, f"{'total':<{width}}  {total:>5,}"])],
        help="use narrower tiles or fewer stages, or end one buffer's uses before the next one's begin",
    )
