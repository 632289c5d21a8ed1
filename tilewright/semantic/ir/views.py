"""A view: the part of a tensor, a buffer or a row of barriers that an op touches.

`x[b, rows, at +: 64]`, with `rows` a tile of 16 indices, has the shape [16, 64] and three `Index`es: the scalar `b`,
the tile `rows` broadcast to [16, 64], and `at` with axis 1. Element [i, j] is `x[b, rows[i], at + j]`.
"""

from __future__ import annotations

from functools import cached_property

from tilewright.lang.records import record
from tilewright.layouts.shapes import Shape
from tilewright.semantic.ir.core import Part, Value
from tilewright.semantic.ir.dtypes import BOOL, I64, DType
from tilewright.semantic.ir.types import Tensor, Tile, TmemBuffer


@record
class Index(Part):
    """A view's position along one dimension of its memory."""

    origin: Value
    """An `i64` scalar. For a gather, an `i64` tile of the view's whole shape, constant along every window's axis."""
    axis: int | None = None
    """For a window, the axis of the view whose position is added to the origin."""
    low: Value | None = None
    high: Value | None = None
    """`i64` scalars, set where the view is narrower than its memory: only `low <= index < high` is in bounds.

    They count from the start of the memory, whose own bounds hold as well.
    """


@record
class View(Part):
    memory: Value
    indices: tuple[Index, ...]
    """One for each dimension of the memory."""
    shape: Shape
    extents: tuple[Value, ...] = ()
    """A tensor's extents, as `i64` scalars. A buffer's are in its type."""
    peer: Value | None = None
    """An `i64` scalar: the rank of the block of the cluster whose buffer or barrier is meant, if not this one's."""

    @property
    def dtype(self) -> DType:
        return self.memory.dtype

    @property
    def tile(self) -> Tile:
        return Tile(self.dtype, self.shape)

    @property
    def is_global(self) -> bool:
        return isinstance(self.memory.type, Tensor)

    @property
    def in_tmem(self) -> bool:
        return isinstance(self.memory.type, TmemBuffer)

    @property
    def is_gather(self) -> bool:
        return any(index.origin.is_tile for index in self.indices)

    @property
    def is_slab(self) -> bool:
        """Whether it has scalar indices on leading dimensions, and the full extents of the others, in order."""
        rank, leading = len(self.shape), len(self.indices) - len(self.shape)
        in_order = self.axes == (None,) * leading + tuple(range(rank))
        return in_order and not self.is_gather and self.shape == self.memory.shape[leading:]

    @property
    def is_narrowed(self) -> bool:
        return any(index.low or index.high for index in self.indices)

    @cached_property
    def axes(self) -> tuple[int | None, ...]:
        return tuple(index.axis for index in self.indices)

    @cached_property
    def box_axes(self) -> tuple[int, ...] | None:
        """If it is a box of its memory, its axes in the order of the memory's dimensions, and then any new ones."""
        windows = [axis for axis in self.axes if axis is not None]
        new = [axis for axis in range(len(self.shape)) if axis not in windows]
        return None if self.is_gather or any(self.shape[axis] != 1 for axis in new) else (*windows, *new)

    def verify(self, mask: Value | None = None) -> None:
        assert len(self.indices) == len(self.memory.shape), self
        assert len(self.extents) == (len(self.indices) if self.is_global else 0), self
        windows = [axis for axis in self.axes if axis is not None]
        assert len(set(windows)) == len(windows) and set(windows) <= set(range(len(self.shape))), self
        for index in self.indices:
            assert index.origin.type in (Tile(I64), Tile(I64, self.shape)), self
            assert index.axis is None or index.origin.is_scalar, self
        scalars = [*self.extents, self.peer, *(bound for index in self.indices for bound in (index.low, index.high))]
        assert all(value is None or value.type == Tile(I64) for value in scalars), self
        assert mask is None or mask.type in (Tile(BOOL), Tile(BOOL, self.shape)), mask
