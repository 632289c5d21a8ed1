"""What an op asks of the tensor cores and of global memory. Probes count how often it runs."""

from __future__ import annotations

from tilewright.lowering.probes.plan import Probe
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Op
from tilewright.semantic.ir.effects import effects_of


def add_amounts(probe: Probe, op: Op, warps: int) -> None:
    """Adds one warp's part of the op, where that many warps run it together."""
    if isinstance(op, (ops.Mma, ops.Wgmma, ops.Tcgen05Mma)):
        flops = 2 * op.a.shape[1] * _accumulated(op, warps)
        probe.flops += flops
        probe.flops_as_16_bit += flops * op.a.dtype.bytes / 2
    probe.bytes += sum(effect.view.tile.bytes for effect in effects_of(op) if effect.view.is_global) / warps


def _accumulated(op: ops.Mma | ops.Wgmma | ops.Tcgen05Mma, warps: int) -> float:
    """Warps that hold the same elements of an accumulator all compute them."""
    if isinstance(op, ops.Tcgen05Mma):
        return op.acc.shape[0] * op.acc.shape[1] * (1 + op.pair) / warps
    assert op.result.layout is not None
    return op.result.layout.size * op.result.layout.lanes
