"""Emits scalar constants. A kernel uses few of them many times, and every op costs time in each later stage."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from mlir import ir
from mlir.dialects import arith

_SHARED = ContextVar[tuple[ir.Block, dict[tuple[int, int], ir.Value]] | None]("shared constants", default=None)


@contextmanager
def sharing_constants(entry: ir.Block) -> Iterator[None]:
    """Inside, each integer constant is emitted once, at the start of a function's entry block."""
    token = _SHARED.set((entry, {}))
    try:
        yield
    finally:
        _SHARED.reset(token)


def integer_constant(number: int, bits: int) -> ir.Value:
    if (shared := _SHARED.get()) is None:
        return arith.constant(ir.IntegerType.get_signless(bits), number)
    entry, made = shared
    if (number, bits) not in made:
        start = ir.InsertionPoint.at_block_begin(entry)
        made[number, bits] = arith.constant(ir.IntegerType.get_signless(bits), number, ip=start)
    return made[number, bits]
