"""What a build assumes of its arguments. The launcher computes this for each call, and builds are keyed on it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from math import gcd

from tilewright.lang.records import record
from tilewright.semantic.ir.program import Program
from tilewright.semantic.ir.tma import STRIDE_LIMIT_BYTES
from tilewright.semantic.ir.types import DYNAMIC, Tensor
from tilewright.targets import Feature

ALIGNED_BYTES = 16
SMALL = 1 << 30
"""Half of what 31 bits hold, so that a size plus a tile's extent still fits."""


@record
class TensorSpecialization:
    unit: int | None
    """The dimension whose stride is one element."""
    aligned_bytes: int
    """A power of two up to 16 that divides the base address and every other stride, in bytes."""
    extent_bytes: int
    """A power of two up to 16 that divides the bytes along `unit`."""
    same_as: str | None = None
    """An earlier argument that is the very same view."""
    ascending: bool = True
    """Every stride is positive and under 2**40 bytes, as TMA needs."""
    compact: bool = True
    """No stride is negative, and it spans under 2**31 bytes, as AMD's buffer loads need. Other targets never ask."""

    @staticmethod
    def of(address: int, shape: Sequence[int], strides: Sequence[int], element_bytes: int) -> TensorSpecialization:
        """Strides count elements. A dimension of extent 1 or 0 never uses its stride, so that may be anything."""
        dimensions = range(len(shape) - 1, -1, -1)
        candidates = [d for d in dimensions if strides[d] == 1 and shape[d] > 1]
        candidates += [d for d in dimensions if shape[d] <= 1]
        unit = candidates[0] if candidates else None
        others = [strides[d] * element_bytes for d in dimensions if d != unit and shape[d] > 1]
        extent = element_bytes * (1 if unit is None else shape[unit])
        aligned, ascending = gcd(ALIGNED_BYTES, address, *others), all(0 < step < STRIDE_LIMIT_BYTES for step in others)
        return TensorSpecialization(unit, aligned, gcd(ALIGNED_BYTES, extent), ascending=ascending)


@record
class Specialization:
    tensors: tuple[tuple[str, TensorSpecialization], ...]
    small: bool = True
    """Every dimension, every extent and each side of the grid is at most `SMALL`."""
    folded: bool = False
    """A side of the grid is past the GPU's limit, so the launch is one-dimensional and `program_id` is computed."""
    pairable: tuple[int, ...] = ()
    """The axes of the grid along which it pays for two blocks to share their loads. See `pairable_axes`."""
    coarsened: int | None = None
    """An even side of the grid, along which it pays for one block to take the tiles of two."""

    @staticmethod
    def best(program: Program) -> Specialization:
        """Row-major, aligned and small: what a build without arguments assumes."""
        tensors = []
        for parameter in program.parameters:
            if isinstance(kind := parameter.value.type, Tensor):
                last = kind.shape[-1] if kind.shape else 1
                extent = ALIGNED_BYTES if last == DYNAMIC else gcd(ALIGNED_BYTES, last * kind.dtype.bytes)
                unit = len(kind.shape) - 1 if kind.shape else None
                tensors.append((parameter.name, TensorSpecialization(unit, extent, extent)))
        return Specialization(tuple(tensors))

    def __getitem__(self, name: str) -> TensorSpecialization:
        return dict(self.tensors)[name]


def is_compact(shape: Sequence[int], strides: Sequence[int], element_bytes: int) -> bool:
    reaches = [(extent - 1) * stride for extent, stride in zip(shape, strides)]
    return min(reaches, default=0) >= 0 and (sum(reaches) + 1) * element_bytes < 1 << 31


def pairable_axes(program: Program, grid: Sequence[int], strides_bytes: Iterable[int]) -> tuple[int, ...]:
    """The even sides of the grid, for a kernel with `dot` whose inputs have rows that straddle cache lines.

    Each row of a window then touches an extra line, and L2 cannot keep up unless neighbours share what they fetch.
    With `tcgen05_mma` a pair always pays, as it also shares the reads of shared memory.
    """
    line_bytes = program.target.cache.line_bytes
    straddles = any(stride % line_bytes and stride >= ALIGNED_BYTES for stride in strides_bytes)
    if not program.has_dots or not (straddles or program.target.has(Feature.TCGEN05)):
        return ()
    return tuple(axis for axis, side in enumerate(grid) if side % 2 == 0)
