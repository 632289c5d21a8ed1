"""Chooses the warps of the kernels that differentiation writes, by the size of their tiles."""

from __future__ import annotations

from math import prod

from tilewright.semantic.gradients.context import NOMINAL_SMS, Context
from tilewright.semantic.gradients.stages import Stage
from tilewright.semantic.ir import ops

_MOST_ELEMENTS = 16
"""Of one tile in a thread. A backward pass holds several times as many tiles as its kernel did."""
_FEWEST_ELEMENTS = 2
_MOST_ACCUMULATED = 160
_MANY_BLOCKS = 32 * NOMINAL_SMS
"""As many as a GPU holds at once."""
_WIDE_TILE = 8192


def waits_for_loads(stage: Stage) -> bool:
    """Whether it reduces tiles so large that too few other blocks fit the SM to hide its loads."""
    every = list(stage.body.walk())
    is_wide = any(isinstance(op, ops.Reduce) and prod(op.inputs[0].shape) * stage.copies >= _WIDE_TILE for op in every)
    return is_wide and not any(isinstance(op, ops.Dot | ops.Loop) for op in every)


def warps_for(cx: Context, stage: Stage) -> int:
    """The stage's own, or more if its tiles would not fit the registers. Small ones are reduced faster by fewer."""
    warps, body, blocks = stage.warps, stage.body, prod(map(cx.estimate, stage.axes.values()))
    lanes = cx.program.target.lanes
    if products := [prod(op.result.shape) for op in body.walk() if isinstance(op, ops.Dot)]:
        elements, room, most = sum(products), _MOST_ACCUMULATED, 8
    else:
        elements = max((prod(x.shape) for op in body.walk() for x in op.results if x.dtype.is_float), default=1)
        most = 16 if stage.copies == 1 else min(16, elements // (_FEWEST_ELEMENTS * lanes))
        elements, room = elements * stage.copies, _MOST_ELEMENTS
        if any(isinstance(op, ops.Reduce) for op in body.walk()) and blocks >= _MANY_BLOCKS:
            warps = 1
    while warps < most and elements > room * warps * lanes:
        warps *= 2
    return warps
