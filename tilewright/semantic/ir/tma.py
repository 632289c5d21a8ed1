"""What TMA can copy. The limits are those of `cuTensorMapEncodeTiled` in the CUDA Driver API manual.

The rule has three parts, because its inputs become known at three times: the form of a view in the checker, where its
window starts once the build is specialized, and a tensor's address and strides at the launch. An exported C launcher
runs without Python, so `tw_check_map` in `launcher.c` repeats the last part.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tilewright.semantic.ir.core import Value
from tilewright.semantic.ir.dtypes import DType
from tilewright.semantic.ir.views import View
from tilewright.targets import Target

ALIGNMENT_BYTES = 16
STRIDE_LIMIT_BYTES = 1 << 40
_EXTENT_LIMIT = (1 << 31) - 1
"""The coordinates of a copy are signed 32-bit integers."""


class Obstacle(NamedTuple):
    reason: str
    help: str | None = None


def view_obstacle(view: View, target: Target) -> Obstacle | None:
    """Why TMA cannot copy this view of a tensor, whatever the tensor's address and strides."""
    if view.is_gather:
        return Obstacle("it is a gather")
    if view.is_narrowed:
        return Obstacle("the view has narrower bounds than the tensor", "take the window from the tensor itself")
    if len(view.indices) > target.tensor_map_rank:
        return Obstacle(f"the tensor has {len(view.indices)} axes, and the limit is {target.tensor_map_rank}")
    return None


def window_obstacle(
    view: View, target: Target, inner: int | None, alignment: Callable[[Value], int]
) -> Obstacle | None:
    """Adds what a build knows: the tensor's contiguous dimension `inner`, and the alignment of an index in elements."""
    if obstacle := view_obstacle(view, target):
        return obstacle
    if inner is None:
        return Obstacle("no dimension has a stride of 1")
    if view.axes[inner] is None:
        return Obstacle(f"the window does not run along dimension {inner}, which has the stride of 1")
    if alignment(view.indices[inner].origin) < (step := ALIGNMENT_BYTES // view.dtype.bytes):
        help = f"if its start along dimension {inner} is one, say `assume(start % {step} == 0)` beside it"
        return Obstacle(f"the window may not start at a multiple of {step} elements (16 bytes)", help)
    return None


def tensor_obstacle(
    dtype: DType,
    shape: Sequence[int],
    strides: Sequence[int],
    address: int,
    order: Sequence[int],
    written: bool = False,
    limits: Target | None = None,
) -> str | None:
    """Why TMA cannot copy a non-empty tensor whose dimensions are taken in `order`, innermost first.

    Without `limits` this checks only contiguity and alignment, and leaves the rank and the sizes to the launch.
    """
    (inner, *outer), size = order, dtype.bytes
    if limits and len(shape) > limits.tensor_map_rank:
        return f"it has {len(shape)} dimensions, and the limit is {limits.tensor_map_rank}"
    if limits and max(shape) > _EXTENT_LIMIT:
        return f"an extent is {max(shape):,}, and the limit is {_EXTENT_LIMIT:,}"
    if shape[inner] > 1 and strides[inner] != 1:
        return f"dimension {inner} has a stride of {strides[inner]}, and must be contiguous; pass a copy that is"
    for d in (d for d in outer if shape[d] > 1):
        if (stride_bytes := strides[d] * size) <= 0:
            why = "must be positive; pass a contiguous copy"
        elif stride_bytes % ALIGNMENT_BYTES:
            why = f"is not a multiple of 16 bytes; pad it to a multiple of {ALIGNMENT_BYTES // size} elements"
        elif limits and stride_bytes >= STRIDE_LIMIT_BYTES:
            why = "must be less than 2**40 bytes"
        else:
            continue
        return f"dimension {d} has a stride of {strides[d]} elements ({stride_bytes} bytes), which {why}"
    if past := address % ALIGNMENT_BYTES:
        return f"its address must be aligned to 16 bytes, and is {past} past that; pass a copy"
    if written and (row_bytes := shape[inner] * size) % ALIGNMENT_BYTES:
        return (
            f"it is written, and its rows of {shape[inner]} elements ({row_bytes} bytes) are not a multiple of "
            "16 bytes, so a store would overwrite what follows each"
        )
    return None
