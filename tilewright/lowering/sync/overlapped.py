"""Finds the arithmetic that should run while MMAs do, so that the emitter can keep it above the wait for them."""

from __future__ import annotations

from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Op, Region, Value, needed_by
from tilewright.semantic.ir.dtypes import F32


def overlapped_work(body: Region) -> dict[Op, list[Value]]:
    """For each `wgmma_wait`, the tiles computed just before it and needed after it, while MMAs may be running.

    LLVM and ptxas would otherwise move the wait above that arithmetic, and so undo the overlap.
    """
    found: dict[Op, list[Value]] = {}
    for region in body.regions() if any(isinstance(op, ops.Wgmma) for op in body.walk()) else ():
        last_uses = {x: i for i, op in enumerate(region.ops) for x in needed_by(op)}
        last_uses |= dict.fromkeys(region.results, len(region.ops))
        computed, running = list[Value](), False
        for i, op in enumerate(region.ops):
            if isinstance(op, ops.WgmmaWait) and running:
                found[op] = [value for value in computed if last_uses.get(value, 0) > i]
            if isinstance(op, (ops.Wgmma, ops.WgmmaWait)):
                computed, running = [], isinstance(op, ops.Wgmma) or op.in_flight > 0
            elif isinstance(op, (ops.Elementwise, ops.Reduce)):
                computed += [value for value in op.results if value.is_tile and value.dtype is F32]
    return found
