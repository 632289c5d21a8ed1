"""What an op asks of the tensor cores and of global memory. Probes count how often it runs."""

from __future__ import annotations

from tilewright.lowering.probes.plan import Probe
from tilewright.semantic.analysis.analyses import Analyses
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Op, Value
from tilewright.semantic.ir.effects import Access, effects_of
from tilewright.semantic.ir.views import View


def add_amounts(probe: Probe, op: Op, warps: int, analyses: Analyses) -> None:
    """Adds one warp's part of the op, where that many warps run it together."""
    if isinstance(op, (ops.Mma, ops.Wgmma, ops.Tcgen05Mma)):
        flops = 2 * op.a.shape[1] * _accumulated(op, warps)
        probe.flops += flops
        probe.flops_as_16_bit += flops * op.a.dtype.bytes / 2
    for effect in effects_of(op):
        if effect.view.is_global:
            name, size = analyses.storage(effect.view.memory), _sector_bytes(effect.view, analyses) / warps
            for amounts, other_way in ((probe.read_bytes, Access.WRITE), (probe.written_bytes, Access.READ)):
                if effect.access is not other_way:
                    amounts[name] = amounts.get(name, 0) + size


def _accumulated(op: ops.Mma | ops.Wgmma | ops.Tcgen05Mma, warps: int) -> float:
    """Warps that hold the same elements of an accumulator all compute them."""
    if isinstance(op, ops.Tcgen05Mma):
        return op.acc.shape[0] * op.acc.shape[1] * (1 + op.pair) / warps
    assert op.result.layout is not None
    return op.result.layout.size * op.result.layout.lanes


def _sector_bytes(view: View, analyses: Analyses) -> float:
    """Memory moves whole sectors, however short the runs of consecutive elements."""
    run = _run(view, analyses)
    waste = 1 if run is None else max(1, analyses.program.target.cache.sector_bytes / (run * view.dtype.bytes))
    return view.tile.bytes * waste


def _run(view: View, analyses: Analyses) -> int | None:
    """The length of the view's runs of consecutive elements. None where they may well join up with others."""
    if not view.shape:
        return None
    if (unit := analyses.tensors[view.memory].unit) is None:
        return 1
    index = view.indices[unit]
    if index.origin.is_tile:
        return 1 if _comes_from_memory(index.origin) else None
    run = 1 if index.axis is None else view.shape[index.axis]
    # A row that is taken whole goes on into the next, unless the rows are gathered.
    return None if run == analyses.ranges[view.extents[unit]].constant and not view.is_gather else run


def _comes_from_memory(indices: Value) -> bool:
    seen, wanted = set[Value](), [indices]
    while wanted:
        if (value := wanted.pop()) not in seen and value.is_tile and value.producer:
            if isinstance(value.producer, ops.Load):
                return True
            seen.add(value)
            wanted += value.producer.operands
    return False
