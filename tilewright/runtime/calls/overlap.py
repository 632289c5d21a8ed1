"""Decides whether tensors overlap from their addresses and strides alone, so it works for device memory too.

Two tensors overlap if `address + sum(index * stride)` can be made equal for both. NumPy solves that bounded
Diophantine problem for `shares_memory` without touching the data, so it is given dummy arrays at unmapped addresses.
"""

from __future__ import annotations

from collections.abc import Mapping, Set
from functools import lru_cache
from itertools import combinations

import numpy as np

from tilewright.lang.errors import LaunchError
from tilewright.layouts.shapes import Shape, show
from tilewright.runtime.frameworks.arrays import ArrayInfo, host_view
from tilewright.semantic.ir.dtypes import UNSIGNED_OF_BYTES

_MAX_WORK = 1 << 20
"""How many candidate solutions NumPy may try. Slices and transposes of one array need only a few."""
_BASE = 1 << 60


def check_overlaps(tensors: Mapping[str, ArrayInfo], written: Set[str]) -> dict[str, str]:
    """Rejects partial overlap with a written tensor. Maps each exact alias of a written view to its first name."""
    present = {name: memory for name, memory in tensors.items() if not memory.is_empty}
    for name, memory in present.items():
        if name in written and overlaps_itself(memory.shape, memory.strides):
            raise LaunchError(
                f"`{name}` is written, and overlaps itself: its shape is {show(memory.shape)} and its strides are "
                f"{show(memory.strides)}; pass a copy"
            )
    same_as: dict[str, str] = {}
    for (first, a), (second, b) in combinations(present.items(), 2):
        if a.is_same_view(b):
            same_as.setdefault(second, first)
        elif first in written or second in written:
            check_apart(first, a, second, b, written)
    shared = {first for second, first in same_as.items() if first in written or second in written}
    return {second: first for second, first in same_as.items() if first in shared}


def check_apart(first: str, a: ArrayInfo, second: str, b: ArrayInfo, written: Set[str]) -> None:
    if overlap(a, b):
        writer, other = (second, first) if second in written else (first, second)
        raise LaunchError(f"`{writer}` is written, and overlaps `{other}` without being the same view; pass a copy")


def near_distances(a: ArrayInfo, b: ArrayInfo) -> tuple[int, int]:
    """The bounds strictly between which `b.address - a.address` must lie for the two tensors to overlap."""
    (a_low, a_high), (b_low, b_high) = a.byte_range, b.byte_range
    return a_low - b_high, a_high - b_low


def overlap(a: ArrayInfo, b: ArrayInfo) -> bool:
    distance, (low, high) = b.address - a.address, near_distances(a, b)
    if a.is_empty or b.is_empty or not low < distance < high:
        return False
    return _share_bytes((a.dtype.bytes, a.shape, a.strides), (b.dtype.bytes, b.shape, b.strides), distance)


@lru_cache(maxsize=1024)
def overlaps_itself(shape: Shape, strides: tuple[int, ...]) -> bool:
    axes = sorted(((abs(stride), extent) for extent, stride in zip(shape, strides) if extent > 1), reverse=True)
    for at, (stride, extent) in enumerate(axes):
        steps, extents = tuple(step for step, _ in axes[at + 1 :]), tuple(size for _, size in axes[at + 1 :])
        if stride > sum(step * (size - 1) for step, size in axes[at + 1 :]):
            continue
        # Two indices that first differ on this axis can be shifted until one of them is 0 there.
        if _share_bytes((1, extents, steps), (1, (extent - 1, *extents), (stride, *steps)), stride):
            return True
    return False


_Pattern = tuple[int, Shape, tuple[int, ...]]
"""The bytes of an element, the shape, and the strides in elements."""


@lru_cache(maxsize=1024)
def _share_bytes(a: _Pattern, b: _Pattern, distance_bytes: int) -> bool:
    try:
        return np.shares_memory(_dummy_array(a, _BASE), _dummy_array(b, _BASE + distance_bytes), max_work=_MAX_WORK)  # type: ignore[arg-type]
    except (np.exceptions.TooHardError, OverflowError):
        return True


def _dummy_array(pattern: _Pattern, address: int) -> np.ndarray:
    size, shape, strides = pattern
    return host_view(ArrayInfo(UNSIGNED_OF_BYTES[size], shape, strides, address, None, writable=False), owner=None)
