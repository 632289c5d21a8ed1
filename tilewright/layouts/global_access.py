"""How a tile in registers is read from or written to global memory: vector widths and coalescing."""

from __future__ import annotations

from functools import lru_cache
from math import prod

from tilewright.lang.records import record
from tilewright.layouts.gf2 import combinations
from tilewright.layouts.registers import Bases, RegisterLayout
from tilewright.layouts.shapes import Shape, coordinate_bits, linear_part, linear_shape, log2, powers_below, unit


@record
class CacheLines:
    """The units in which global memory is cached. A line is fetched one sector at a time."""

    line_bytes: int
    sector_bytes: int


@record
class Contiguity:
    """What is known about how a view of a tensor lies in memory, as in Triton's `AxisInfo`."""

    element_bytes: int
    axis: int | None
    """The axis with a stride of one element, if there is one."""
    vector: int
    """The widest vector along that axis that is sure to be aligned, and wholly in bounds or wholly out."""


def vector_bases(layout: RegisterLayout, memory: Contiguity) -> Bases:
    """The register bases that one vector load or store covers."""
    if memory.axis is None:
        return ()
    bases = layout.register + layout.threads
    group = []
    for step in powers_below(memory.vector):
        bit = unit(len(layout.shape), memory.axis, step)
        if bit not in layout.register or sum(bool(basis[memory.axis] & step) for basis in bases) > 1:
            break
        group.append(bit)
    return tuple(group)


def access_cost(layout: RegisterLayout, memory: Contiguity, cache: CacheLines) -> int:
    """The cost of a load or store for one warp: its instructions, and the sectors and cache lines each touches."""
    instructions = layout.size >> len(vector_bases(layout, memory))
    return instructions * (4 + sum(touched(layout, memory, cache.sector_bytes, cache.line_bytes)))


@lru_cache(maxsize=4096)
def touched(layout: RegisterLayout, memory: Contiguity, *sizes_bytes: int) -> tuple[int, ...]:
    """For each size, how many aligned segments of that size one instruction of a warp touches."""
    starts = [layout.unpack(vector) for vector in combinations(map(layout.pack, layout.lane))]
    return tuple(
        len({tuple(x // span if axis == memory.axis else x for axis, x in enumerate(at)) for at in starts})
        for span in (size // memory.element_bytes for size in sizes_bytes)
    )


def coalesced(shape: Shape, warps: int, lanes: int, axis: int | None = None, vector: int = 1) -> RegisterLayout:
    """A layout in which each lane holds a vector along the axis, and neighbouring lanes hold neighbouring vectors.

    The vector is narrowed if its full width would leave some threads with no elements of their own.
    """
    if not shape:
        return RegisterLayout.spread(shape, [], warps, lanes)
    axis = len(shape) - 1 if axis is None else axis
    vector = min(vector, linear_part(shape[axis]), max(1, prod(linear_shape(shape)) // (lanes * warps)))
    order = [axis, *(other for other in reversed(range(len(shape))) if other != axis)]
    return RegisterLayout.spread(shape, coordinate_bits(shape, order)[log2(vector) :], warps, lanes)


def in_blocks(shape: Shape, warps: int, lanes: int, axis: int, vector: int, depth: int) -> RegisterLayout:
    """For a matrix: like `coalesced`, but a thread also holds `depth` neighbours along the other axis, if it can."""
    share = max(1, prod(linear_shape(shape)) // (lanes * warps))
    vector = min(vector, linear_part(shape[axis]), share)
    along, across = (coordinate_bits(shape, [each]) for each in (axis, 1 - axis))
    kept = log2(min(depth, share // vector))
    return RegisterLayout.spread(shape, [*along[log2(vector) :], *across[kept:]], warps, lanes)


def coalesced_within_warps(layout: RegisterLayout, memory: Contiguity, cache: CacheLines) -> RegisterLayout | None:
    """A layout in which each warp keeps its elements, and its lanes cover one cache line of each of a few rows.

    A thread then holds several vectors of a row, so a gather needs few indices and addresses.
    """
    if memory.axis is None or not layout.is_permutation:
        return None
    free = [bit for bit in coordinate_bits(layout.shape) if bit not in layout.warp]
    along = sorted(bit for bit in free if bit[memory.axis] >= memory.vector)
    line = [bit for bit in along if bit[memory.axis] * memory.element_bytes < cache.line_bytes]
    lanes = [*line, *sorted(bit for bit in free if not bit[memory.axis]), *along[len(line) :]][: len(layout.lane)]
    fills_warp = len(lanes) == len(layout.lane)
    return RegisterLayout.from_threads(layout.shape, [*lanes, *layout.warp], layout.lanes) if fills_warp else None
