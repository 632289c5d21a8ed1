"""How `tcgen05.mma` and `tcgen05.cp` see their operands, and the descriptors that say so."""

from __future__ import annotations

from functools import lru_cache
from itertools import product

import numpy as np

from tilewright.lang.records import record
from tilewright.layouts.instructions.nvidia.descriptors import K_BYTES, MatrixOperand
from tilewright.layouts.memory import CHUNK_BYTES, SWIZZLE_ROWS, SharedLayout
from tilewright.layouts.shapes import Coordinate, LayoutError, Shape, show
from tilewright.layouts.shared_access import Window
from tilewright.layouts.tensor_memory import COLUMN_BYTES, FULL_ROWS, SCALE_BLOCK, TmemLayout, TmemWindow

WIDEST_MMA = 256
OPERAND_ALIGNMENT_BYTES = 16
"""The alignment, within a lane, of any operand in tensor memory of an MMA or a copy."""
_VERSION = 0b001 << 46
"""The only bits in which a `tcgen05` descriptor differs from `wgmma`'s (PTX manual, "Shared memory descriptor")."""

SCALE_CHUNK = (FULL_ROWS, SCALE_BLOCK[1])
"""What one copy of block scales moves: 16 bytes for each of 32 lanes."""
SCALE_CHUNK_DESCRIPTOR = _VERSION | SWIZZLE_ROWS * CHUNK_BYTES >> 4 << 32
_SCALE_CHUNK_ATOM = ((0, 1), (0, 2), (32, 0), (64, 0), (1, 0), (2, 0), (4, 0), (8, 0), (16, 0))


def matrix_descriptor(operand: MatrixOperand) -> int:
    """The shared memory descriptor without its start address, which is known only at run time."""
    return operand.descriptor | _VERSION


@record
class MmaKind:
    """A `.kind` of `tcgen05.mma` with its types, numbered as in the PTX manual, "Instruction descriptor"."""

    spelling: str
    a_type: int
    b_type: int
    accumulator_type: int = 0
    scale_type: int = 0
    scales: int = 0
    """How many block scales each row has in one instruction."""

    def descriptor(self, rows: int, columns: int, transposed: tuple[bool, bool], scale_byte: int = 0) -> int:
        """`scale_byte` is where both operands' scales start within their column."""
        shared = self.a_type << 7 | self.b_type << 10 | transposed[0] << 15 | transposed[1] << 16
        shared |= columns >> 3 << 17 | rows >> 4 << 24
        return shared | (
            scale_byte << 4 | self.scale_type << 23 | scale_byte << 29 if self.scales else self.accumulator_type << 4
        )


@record
class Parts:
    """A window of tensor memory, split into the parts that single instructions address."""

    shape: tuple[int, int]
    addresses: dict[Coordinate, int]
    """The address of each part relative to the window's origin, keyed by the part's corner."""


def _parts(window: TmemWindow, shape: tuple[int, int], wanted: TmemLayout) -> Parts:
    """Splits a window into parts of one shape. Raises `LayoutError` unless each is laid out like `wanted`."""
    table, (rows, columns) = window.addresses, shape
    if window.shape[0] % rows or window.shape[1] % columns:
        raise LayoutError(f"a window of {show(window.shape)} is not made of parts of {show(shape)}")
    corners, pattern = list(product(*map(range, (0, 0), window.shape, shape))), wanted.addresses()
    alike = all(np.array_equal(table[r : r + rows, c : c + columns] - table[r, c], pattern) for r, c in corners)
    if not alike or window.layout.is_replicated != wanted.is_replicated:
        raise LayoutError(f"it needs rows that run along the lanes, in a layout such as {wanted}")
    window.check_origin(OPERAND_ALIGNMENT_BYTES)
    if any(table[corner] % OPERAND_ALIGNMENT_BYTES for corner in corners):
        raise LayoutError(f"a part of the window does not start at a multiple of {OPERAND_ALIGNMENT_BYTES} bytes")
    return Parts(shape, {corner: int(table[corner]) for corner in corners})


@lru_cache(maxsize=256)
def plan_accumulator(window: TmemWindow, widths: tuple[int, ...]) -> Parts:
    """Splits an accumulator into the widest parts. Each element has its own column, even a 16-bit one."""
    size, rows = window.layout.element_bytes, window.layout.block[0]
    failure = LayoutError(f"no instruction has a width that divides {window.shape[1]} columns, with {rows} rows")
    for width in sorted((width for width in widths if window.shape[1] % width == 0), reverse=True):
        try:
            return _parts(window, (rows, width), TmemLayout((rows, width), size, (rows, width), COLUMN_BYTES // size))
        except LayoutError as error:
            failure = error
    raise failure


@lru_cache(maxsize=256)
def plan_packed_rows(window: TmemWindow) -> Parts:
    """Splits an A operand, or the target of `tcgen05.cp`, into parts of 32 bytes in each of the 128 lanes."""
    shape = FULL_ROWS, K_BYTES // window.layout.element_bytes
    return _parts(window, shape, TmemLayout(shape, window.layout.element_bytes, shape, 1))


@lru_cache(maxsize=256)
def plan_scales(window: TmemWindow, rows: int) -> Parts:
    """Splits block scales into parts with four scales for each row, or column, of one instruction."""
    shape = rows, SCALE_BLOCK[1]
    return _parts(window, shape, TmemLayout(shape, 1, SCALE_BLOCK, 1))


def scale_source_layout(shape: Shape) -> SharedLayout:
    """The shared layout of block scales, as cuBLAS stores them: chunks that `tcgen05.cp.32x128b` can copy."""
    return SharedLayout.of(shape[-2:], _SCALE_CHUNK_ATOM, (1, 0)).stacked(shape[:-2])


def plan_scale_source(window: Window) -> dict[Coordinate, int]:
    """Maps the corner of each chunk of block scales to its byte offset in shared memory."""
    layout = window.layout
    is_chunked = not any(n % side for n, side in zip(layout.shape[-2:], SCALE_CHUNK))
    if not is_chunked or window.axes[-2:] != (0, 1) or layout != scale_source_layout(layout.shape):
        raise LayoutError(
            f"block scales must lie in chunks of {show(SCALE_CHUNK)} with bases {show(_SCALE_CHUNK_ATOM)}"
        )
    if any(multiple < side for multiple, side in zip(window.multiples[-2:], SCALE_CHUNK)):
        raise LayoutError(f"the window may start in the middle of a chunk of {show(SCALE_CHUNK)} scales")
    corners = product(*map(range, (0, 0), window.shape, SCALE_CHUNK))
    return {corner: layout.offset(window.in_buffer(corner)) for corner in corners}
