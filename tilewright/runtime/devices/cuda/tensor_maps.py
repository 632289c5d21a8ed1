"""What TMA can address. The limits are those of `cuTensorMapEncodeTiled` in the CUDA Driver API manual."""

from __future__ import annotations

from typing import NamedTuple

from tilewright.lang.errors import LaunchError
from tilewright.layouts.shapes import show
from tilewright.lowering.abi import TensorMap
from tilewright.runtime.frameworks.arrays import ArrayInfo
from tilewright.targets.nvidia import SM_90A

ALIGNMENT_BYTES = 16
_STRIDE_LIMIT_BYTES = 1 << 40
_EXTENT_LIMIT = (1 << 31) - 1
"""The coordinates of a copy are signed 32-bit integers."""


class Geometry(NamedTuple):
    """Innermost dimension first. The innermost has no stride."""

    extents: tuple[int, ...]
    strides_bytes: tuple[int, ...]


def geometry(tensor_map: TensorMap, memory: ArrayInfo) -> Geometry:
    """A map cannot be empty, so an empty tensor gets one of 16 bytes, which the launcher points at spare memory."""
    inner, *outer = tensor_map.dimensions
    if memory.is_empty:
        return Geometry((ALIGNMENT_BYTES // memory.dtype.bytes, *[1] * len(outer)), (ALIGNMENT_BYTES,) * len(outer))
    strides, span = [], memory.shape[inner] * memory.dtype.bytes
    for dimension in outer:
        unused = min(span + -span % ALIGNMENT_BYTES, _STRIDE_LIMIT_BYTES - ALIGNMENT_BYTES)
        strides.append(memory.strides[dimension] * memory.dtype.bytes or unused)
        span = strides[-1] * memory.shape[dimension]
    return Geometry(tuple(memory.shape[d] for d in tensor_map.dimensions), tuple(strides))


def check_tensor_map(tensor_map: TensorMap, memory: ArrayInfo, written: bool) -> None:
    if not memory.is_empty and (fault := _fault(tensor_map, memory, written)):
        raise LaunchError(
            f"TMA cannot copy `{tensor_map.tensor}`, of shape {show(memory.shape)} and strides "
            f"{show(memory.strides)}: {fault}"
        )


def _fault(tensor_map: TensorMap, memory: ArrayInfo, written: bool) -> str | None:
    inner, *outer = tensor_map.dimensions
    size = memory.dtype.bytes
    if len(memory.shape) > SM_90A.tensor_map_rank:
        return f"it has {len(memory.shape)} dimensions, and the limit is {SM_90A.tensor_map_rank}"
    if max(memory.shape) > _EXTENT_LIMIT:
        return f"an extent is {max(memory.shape):,}, and the limit is {_EXTENT_LIMIT:,}"
    if memory.shape[inner] > 1 and memory.strides[inner] != 1:
        return f"dimension {inner} has a stride of {memory.strides[inner]}, and must be contiguous; pass a copy that is"
    for dimension in (d for d in outer if memory.shape[d] > 1):
        stride = memory.strides[dimension]
        found = f"dimension {dimension} has a stride of {stride} elements ({stride * size} bytes)"
        if stride <= 0:
            return f"{found}, which must be positive; pass a contiguous copy"
        if stride * size % ALIGNMENT_BYTES:
            return f"{found}, which is no multiple of 16 bytes; pad it to a multiple of {16 // size} elements"
        if stride * size >= _STRIDE_LIMIT_BYTES:
            return f"{found}, which must be less than 2**40 bytes"
    if past := memory.address % ALIGNMENT_BYTES:
        return f"its address must be aligned to 16 bytes, and is {past} past that; pass a copy"
    if written and (row_bytes := memory.shape[inner] * size) % ALIGNMENT_BYTES:
        return (
            f"it is written, and its rows of {memory.shape[inner]} elements ({row_bytes} bytes) are no multiple of "
            "16 bytes, so a store would overwrite what follows each"
        )
    return None
