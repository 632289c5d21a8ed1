"""A window of shared memory as TMA and `wgmma` see it: plain strides, under a swizzle of the address bits.

Both apply the swizzle to the final address, so a buffer starts on a 1,024-byte boundary and any part of it is named by
its address before the swizzle.
"""

from __future__ import annotations

from functools import lru_cache
from itertools import product
from math import gcd, prod

from tilewright.lang.records import record
from tilewright.layouts.gf2 import combinations, combine
from tilewright.layouts.memory import CHUNK_BYTES, SWIZZLE_ROWS, WIDEST_SWIZZLE_BYTES
from tilewright.layouts.shapes import Coordinate, LayoutError, Shape, is_power_of_two, log2, powers_below
from tilewright.layouts.shared_access import Window

BOX_SIDE = 256
BOX_ALIGNMENT_BYTES = 128
K_BYTES = 32
"""The extent along K of one MMA instruction."""
_WIDTHS = (128, 64, 32, CHUNK_BYTES)


@record
class Unswizzled:
    """A window's addresses before the hardware applies its swizzle."""

    window: Window
    width_bytes: int
    """The swizzle's width, where 16 means no swizzle."""
    bit_bytes: tuple[tuple[int, ...], ...]
    """For each axis of the buffer, the byte offset that each of its bits inside the atom adds."""
    stride_bytes: tuple[int, ...]

    def distance(self, dimension: int, position: int) -> int:
        """The byte offset of a position along one axis of the buffer."""
        bits = self.bit_bytes[dimension]
        return combine(bits, position) + (position >> len(bits)) * self.stride_bytes[dimension]

    def along(self, axis: int, position: int) -> int:
        """`distance` along an axis of the window."""
        return self.distance(self.window.axes.index(axis), position)

    def all_along(self, axis: int) -> list[int]:
        """`along` for every position of the window on that axis."""
        dimension, extent = self.window.axes.index(axis), self.window.shape[axis]
        inside, stride = combinations(self.bit_bytes[dimension]), self.stride_bytes[dimension]
        return [atom * stride + offset for atom in range(-(-extent // len(inside))) for offset in inside][:extent]

    def offset_bytes(self, coordinate: Coordinate) -> int:
        return sum(self.along(axis, position) for axis, position in enumerate(coordinate))

    def is_evenly_spaced(self, axis: int, count: int, step: int, pitch: int) -> bool:
        """Whether every `step`-th of the first `count` positions lies `pitch` bytes after the one before."""
        return all(self.along(axis, i * step) == i * pitch for i in range(count // step))

    def origin_granule(self, dimension: int) -> int:
        """A divisor of the byte offset that the window's origin has along one axis of the buffer."""
        multiple, bits = self.window.multiples[dimension], self.bit_bytes[dimension]
        if multiple >= self.window.layout.shape[dimension]:
            return 0
        return gcd(*bits[log2(multiple) :], self.stride_bytes[dimension] * max(1, multiple >> len(bits)))


@lru_cache(maxsize=256)
def unswizzle(window: Window) -> Unswizzled:
    layout, size = window.layout, window.element_bytes
    if layout.padding:
        raise LayoutError("the buffer is padded")
    strides = tuple(stride * size for stride in layout.strides)
    for width in reversed(_WIDTHS):
        flips = width // CHUNK_BYTES - 1
        bits = tuple(
            tuple(offset * size ^ (offset * size // WIDEST_SWIZZLE_BYTES & flips) * CHUNK_BYTES for offset in offsets)
            for offsets in layout.atom_offsets
        )
        period = width * SWIZZLE_ROWS if flips else 1
        if all(is_power_of_two(bit) for axis in bits for bit in axis) and not any(s % period for s in strides):
            plain = Unswizzled(window, width, bits, strides)
            for dimension, extent in enumerate(layout.shape):
                even = all(
                    plain.distance(dimension, i) == i * plain.distance(dimension, 1) for i in powers_below(extent)
                )
                if not even and not window.is_aligned(dimension):
                    raise LayoutError("the window may start in the middle of a swizzle pattern")
            return plain
    raise LayoutError("the buffer's swizzle is not one that the hardware knows")


@record
class BulkCopy:
    """A TMA copy of a window, as one or more boxes."""

    memory: Unswizzled
    order: tuple[int, ...]
    """The window's axes, innermost first."""
    box: Shape

    @property
    def corners(self) -> list[Coordinate]:
        return list(product(*(range(0, n, side) for n, side in zip(self.memory.window.shape, self.box))))


@lru_cache(maxsize=256)
def plan_bulk_copy(window: Window, inner: int) -> BulkCopy:
    """Cuts a window into the largest TMA boxes. `inner` is the window's axis that is contiguous in the tensor."""
    plain, size = unswizzle(window), window.element_bytes
    box, order = [1] * len(window.shape), [inner]

    def longest(axis: int, pitch: int, most: int) -> int:
        extent, along = window.shape[axis], plain.all_along(axis)
        for side in range(min(extent, most), 1, -1):
            if extent % side == 0 and all(along[i] == along[i - i % side] + i % side * pitch for i in range(extent)):
                return side
        return 1

    swizzled = plain.width_bytes > CHUNK_BYTES
    box[inner] = longest(inner, size, plain.width_bytes // size if swizzled else BOX_SIDE)
    row_bytes = box[inner] * size
    if row_bytes % CHUNK_BYTES or (swizzled and row_bytes != plain.width_bytes):
        wanted = f"the swizzle's {plain.width_bytes}" if swizzled else "a multiple of 16"
        raise LayoutError(f"along the tensor's contiguous axis, the window has runs of {row_bytes} bytes, not {wanted}")
    while rest := [axis for axis in range(len(box)) if axis not in order]:
        pitch = prod(box) * size
        side, axis = max((longest(axis, pitch, BOX_SIDE), axis) for axis in rest)
        box[axis] = side
        order.append(axis)
    plan = BulkCopy(plain, tuple(order), tuple(box))
    granule = gcd(*map(plain.offset_bytes, plan.corners), *map(plain.origin_granule, range(len(window.axes))))
    if (alignment := gcd(granule, BOX_ALIGNMENT_BYTES)) < BOX_ALIGNMENT_BYTES:
        raise LayoutError(f"a part of the window may start {alignment} bytes off a 128-byte boundary")
    return plan


@record
class MatrixOperand:
    """The fields of a `wgmma` descriptor (PTX manual, "Matrix Descriptor Format")."""

    memory: Unswizzled
    transposed: bool
    """Whether the operand is MN-major, rather than K-major."""
    leading_bytes: int
    stride_bytes: int

    @property
    def descriptor(self) -> int:
        """The descriptor without its start address, which is known only at run time."""
        mode = {128: 1, 64: 2, 32: 3, CHUNK_BYTES: 0}[self.memory.width_bytes]
        return mode << 62 | self.stride_bytes >> 4 << 32 | self.leading_bytes >> 4 << 16


def plan_matrix_operand(window: Window, k_axis: int, extent: int, may_end_inside: bool = False) -> MatrixOperand:
    """Describes a window as an MMA operand. One instruction covers `extent` of its M or N axis.

    If it `may_end_inside`, an MN-major operand need not fill its last swizzle pattern. The manual shows only whole
    patterns. An H100 reads the first columns of one as it would the whole, and no other chip has been tried.
    """
    plain, size, mn_axis = unswizzle(window), window.element_bytes, 1 - k_axis
    width, depth = plain.width_bytes, K_BYTES // size
    transposed = plain.along(k_axis, 1) != size
    if transposed and size != 2:
        raise LayoutError(f"with {8 * size}-bit elements, K must be the contiguous axis")
    inner, outer = (mn_axis, k_axis) if transposed else (k_axis, mn_axis)
    run = min(width // size, extent if transposed else depth)
    if not plain.is_evenly_spaced(inner, run, 1, size) or not plain.is_evenly_spaced(outer, SWIZZLE_ROWS, 1, width):
        raise LayoutError(f"the buffer is not made of eight-row blocks of {width} bytes")
    across = plain.along(inner, run) if run < (extent if transposed else depth) else CHUNK_BYTES
    down = plain.along(outer, SWIZZLE_ROWS) if transposed or extent > SWIZZLE_ROWS else CHUNK_BYTES
    step, pitch = (run, across) if transposed else (SWIZZLE_ROWS, down)
    covered = extent + (-extent % step if transposed and may_end_inside else 0)
    if covered % step or not plain.is_evenly_spaced(mn_axis, covered, step, pitch):
        raise LayoutError(f"the {extent} rows of one instruction are not evenly spaced")
    for side, span, apart in ((mn_axis, extent, SWIZZLE_ROWS), (k_axis, depth, depth // 2)):
        for at in range(span, window.shape[side], apart):
            if plain.along(side, at) != plain.along(side, at - at % span) + plain.along(side, at % span):
                raise LayoutError("one instruction's part of the window would straddle a swizzle pattern")
    for dimension, axis in enumerate(window.axes):
        granule = plain.origin_granule(dimension)
        inside = axis == inner and window.multiples[dimension] >= run
        if granule % (CHUNK_BYTES if inside else width * SWIZZLE_ROWS):
            raise LayoutError("the window may start in the middle of an eight-row block")
    if transposed and width == CHUNK_BYTES:
        across, down = down, across
    return MatrixOperand(plain, transposed, across, down)
