"""The extents and strides that go into a TMA tensor map, and the check that a tensor can have one."""

from __future__ import annotations

from typing import NamedTuple

from tilewright.lang.errors import LaunchError
from tilewright.layouts.shapes import show
from tilewright.lowering.abi import TensorMap
from tilewright.runtime.frameworks.arrays import ArrayInfo
from tilewright.semantic.ir.tma import ALIGNMENT_BYTES, STRIDE_LIMIT_BYTES, tensor_obstacle
from tilewright.targets.nvidia import SM_90A


class Geometry(NamedTuple):
    """The extents and strides of a tensor map, innermost dimension first. The innermost has no stride."""

    extents: tuple[int, ...]
    strides_bytes: tuple[int, ...]


def geometry(tensor_map: TensorMap, memory: ArrayInfo) -> Geometry:
    """A map cannot be empty, so an empty tensor gets a 16-byte one, which the launcher points at a dummy buffer."""
    inner, *outer = tensor_map.dimensions
    if memory.is_empty:
        return Geometry((ALIGNMENT_BYTES // memory.dtype.bytes, *[1] * len(outer)), (ALIGNMENT_BYTES,) * len(outer))
    strides, span = [], memory.shape[inner] * memory.dtype.bytes
    for dimension in outer:
        unused = min(span + -span % ALIGNMENT_BYTES, STRIDE_LIMIT_BYTES - ALIGNMENT_BYTES)
        strides.append(memory.strides[dimension] * memory.dtype.bytes or unused)
        span = strides[-1] * memory.shape[dimension]
    return Geometry(tuple(memory.shape[d] for d in tensor_map.dimensions), tuple(strides))


def check_tensor_map(tensor_map: TensorMap, array: ArrayInfo, written: bool) -> None:
    if not array.is_empty and (reason := tensor_obstacle(*array[:4], tensor_map.dimensions, written, limits=SM_90A)):
        raise LaunchError(
            f"TMA cannot copy `{tensor_map.tensor}`, of shape {show(array.shape)} and strides "
            f"{show(array.strides)}: {reason}"
        )
