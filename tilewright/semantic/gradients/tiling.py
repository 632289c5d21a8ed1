"""Chooses the warps of the kernels that differentiation writes."""

from __future__ import annotations

from math import prod

from tilewright.semantic.gradients.stages import Stage
from tilewright.semantic.ir import ops

_LANES = 32
_MOST_ELEMENTS = 16
"""Of one tile in a thread. A backward pass holds several times as many tiles as its kernel did."""
_MOST_ACCUMULATED = 160


def warps_for(stage: Stage) -> int:
    """The stage's own, or more if its tiles would not fit the registers."""
    warps, body = stage.warps, stage.body
    if products := [prod(op.result.shape) for op in body.walk() if isinstance(op, ops.Dot)]:
        elements, room, most = sum(products), _MOST_ACCUMULATED, 8
    else:
        elements = max((prod(x.shape) for op in body.walk() for x in op.results if x.dtype.is_float), default=1)
        room, most = _MOST_ELEMENTS, 16
    while warps < most and elements > room * warps * _LANES:
        warps *= 2
    return warps
