"""How a tile in registers is read from or written to global memory: vector widths and coalescing."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod

from tilewright.layouts.gf2 import combinations
from tilewright.layouts.registers import Bases, RegisterLayout
from tilewright.layouts.shapes import Shape, coordinate_bits, linear_part, linear_shape, log2, powers_below, unit


@dataclass(frozen=True)
class CacheLines:
    """The units in which global memory is cached. A line is fetched one sector at a time."""

    line_bytes: int
    sector_bytes: int


@dataclass(frozen=True)
class Contiguity:
    """What is known of a window of a tensor."""

    element_bytes: int
    axis: int | None
    """The axis whose neighbours are adjacent in memory."""
    vector: int
    """How many elements along it are sure to be aligned, and to be all in bounds or all out."""


def vector_bases(layout: RegisterLayout, memory: Contiguity) -> Bases:
    """The register bases that one instruction can move."""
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
    """Per warp: instructions, and the sectors and cache lines that each touches."""
    instructions = layout.size >> len(vector_bases(layout, memory))
    return instructions * (4 + sum(touched(layout, memory, cache.sector_bytes, cache.line_bytes)))


def touched(layout: RegisterLayout, memory: Contiguity, *sizes_bytes: int) -> list[int]:
    """How many aligned pieces of memory, of each size, one instruction of a warp touches."""
    starts = [layout.unpack(vector) for vector in combinations(map(layout.pack, layout.lane))]
    return [
        len({tuple(x // span if axis == memory.axis else x for axis, x in enumerate(at)) for at in starts})
        for span in (size // memory.element_bytes for size in sizes_bytes)
    ]


def coalesced(shape: Shape, warps: int, lanes: int, axis: int | None = None, vector: int = 1) -> RegisterLayout:
    """Vectors along the axis, and neighbouring lanes on neighbouring vectors. No thread idles for a wider vector."""
    if not shape:
        return RegisterLayout.spread(shape, [], warps, lanes)
    axis = len(shape) - 1 if axis is None else axis
    vector = min(vector, linear_part(shape[axis]), max(1, prod(linear_shape(shape)) // (lanes * warps)))
    order = [axis, *(other for other in reversed(range(len(shape))) if other != axis)]
    return RegisterLayout.spread(shape, coordinate_bits(shape, order)[log2(vector) :], warps, lanes)
