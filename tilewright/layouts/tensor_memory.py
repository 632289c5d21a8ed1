"""Where each element of a buffer lies in Blackwell's tensor memory: 128 lanes, each of 512 columns of 32 bits.

A matrix is cut into blocks, numbered down the rows first, which lie one after another along the lanes. `f32[256, 64]`
in blocks of [128, 32] has element [130, 40] in block 3, so in lane 2 and column 3 * 32 + 8. A block's height says how
its rows meet the lanes (PTX manual, "Data Path Layout Organization" and "Scale Factor A"):

    128   row r is lane r
    64    each 16 rows take half of a quarter of the lanes, and odd blocks take the other half
    32    every quarter holds a copy, which is how an MMA reads its block scales

An address here is `lane << 16 | byte`, so the offsets of a window's origin, a thread and a register can be added.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from math import prod

import numpy as np

from tilewright.lang.records import record
from tilewright.layouts.shapes import LayoutError, Shape, is_power_of_two, show

LANE = 1 << 16
COLUMN_BYTES = 4
QUARTER_LANES = 32
"""Warp `w` of a block can reach only quarter `w % 4` of the lanes."""
HALF_QUARTER = 16
FULL_ROWS, HALF_ROWS = 128, 64
SCALE_BLOCK = (32, 4)


@record
class TmemLayout:
    """The layout of a buffer's last two axes. Leading axes index matrices, or slabs, that lie one after another."""

    shape: Shape
    element_bytes: int
    block: tuple[int, int]
    col_stride: int
    """The distance from one element of a row to the next, in elements. The gaps are unused."""

    @staticmethod
    def of(shape: Shape, element_bytes: int, block: tuple[int, int], col_stride: int) -> TmemLayout:
        """Validates and normalizes the block, so that equal maps compare equal."""
        (rows, columns), (height, width) = shape[-2:], block
        if rows % height or not is_power_of_two(rows // height):
            raise LayoutError(f"{rows} rows are not a power of two times the block's {height}")
        if columns % (width := min(width, columns)):
            raise LayoutError(f"{columns} columns are not a multiple of the block's {width}")
        if (pitch := element_bytes * col_stride) > COLUMN_BYTES:
            raise LayoutError(f"`col_stride` {col_stride} spreads elements of {element_bytes} bytes past one column")
        if width * pitch % COLUMN_BYTES:
            raise LayoutError(f"a block's rows of {width * pitch} bytes do not fill columns of {COLUMN_BYTES}")
        if rows == FULL_ROWS and height != QUARTER_LANES:
            width = columns
        return TmemLayout(shape, element_bytes, (height, width), col_stride)

    @property
    def is_replicated(self) -> bool:
        return self.block[0] == QUARTER_LANES

    @property
    def pitch_bytes(self) -> int:
        return self.element_bytes * self.col_stride

    @property
    def slab_bytes(self) -> int:
        """The bytes that one slab takes in each lane."""
        blocks = prod(self.shape[-2:]) // prod(self.block)
        return (-(-blocks // 2) if self.block[0] == HALF_ROWS else blocks) * self.block[1] * self.pitch_bytes

    @property
    def columns(self) -> int:
        return prod(self.shape[:-2]) * self.slab_bytes // COLUMN_BYTES

    def along(self, dimension: int) -> np.ndarray:
        """What each position along one dimension adds to the address."""
        (height, width), rank, at = self.block, len(self.shape), np.arange(self.shape[dimension])
        if dimension < rank - 2:
            return at * prod(self.shape[dimension + 1 : -2]) * self.slab_bytes
        if dimension == rank - 2:
            blocks, row = at // height, at % height
            inside = LANE * (row % HALF_QUARTER + row // HALF_QUARTER * QUARTER_LANES if height == HALF_ROWS else row)
        else:
            blocks, inside = at // width * (self.shape[-2] // height), at % width * self.pitch_bytes
        if height == HALF_ROWS:
            blocks, inside = blocks // 2, inside + blocks % 2 * HALF_QUARTER * LANE
        return inside + blocks * width * self.pitch_bytes

    def addresses(self) -> np.ndarray:
        """The address of every element, in the buffer's shape. For a replicated buffer, that of its first copy."""
        return np.asarray(sum(np.ix_(*map(self.along, range(len(self.shape))))))

    def __str__(self) -> str:
        return f"tmem_layout({show(self.block)}, {self.col_stride})"


def candidate_layouts(shape: Shape, element_bytes: int) -> Iterator[TmemLayout]:
    """The layouts that inference tries, simplest first. The first is a buffer's default."""
    for block in [(FULL_ROWS, shape[-1]), (HALF_ROWS, shape[-1])] + [SCALE_BLOCK] * (element_bytes == 1):
        for col_stride in dict.fromkeys((1, COLUMN_BYTES // element_bytes)):
            try:
                yield TmemLayout.of(shape, element_bytes, block, col_stride)
            except LayoutError:
                continue


@record
class TmemWindow:
    """A matrix within one slab of a buffer. Its origin is a run-time value from a known set."""

    layout: TmemLayout
    shape: Shape
    axes: tuple[int | None, ...]
    """The window's axis along each dimension of the buffer."""
    origins: tuple[range, ...]
    """Along each dimension, all the positions at which it may start."""

    @staticmethod
    def whole(layout: TmemLayout) -> TmemWindow:
        slab = replace(layout, shape=layout.shape[-2:])
        return TmemWindow(slab, slab.shape, (0, 1), (range(1), range(1)))

    @cached_property
    def addresses(self) -> np.ndarray:
        """Each element's address relative to the origin. Raises `LayoutError` if that depends on the origin."""
        lines = []
        for axis, extent in enumerate(self.shape):
            line = self.layout.along(dimension := self.axes.index(axis))
            if extent > len(line):
                raise LayoutError(f"the window has {extent} along an axis of {len(line)}")
            if any((line[at : at + extent] - line[at] != line[:extent]).any() for at in self.origins[dimension]):
                raise LayoutError(f"the window may straddle the blocks of {show(self.layout.block)}")
            lines.append(line[:extent])
        return np.asarray(sum(np.ix_(*lines)))

    @cached_property
    def origin_bits(self) -> int:
        """Every bit that the origin along some dimension may add to the address."""
        found = (self.layout.along(dimension)[list(starts)] for dimension, starts in enumerate(self.origins))
        return int(np.bitwise_or.reduce(np.concatenate(list(found))))

    def check_origin(self, multiple_bytes: int) -> None:
        odd_block = HALF_QUARTER * LANE if self.layout.block[0] == HALF_ROWS else 0
        if self.origin_bits & ~odd_block >= LANE:
            raise LayoutError("the window must take whole blocks of rows, as each warp reaches only its own 32 lanes")
        if self.origin_bits % multiple_bytes:
            raise LayoutError(f"the window may not start at a multiple of {multiple_bytes} bytes along its lanes")
