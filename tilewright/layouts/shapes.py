"""Shapes and coordinates.

An extent is m * 2**k with m odd. 2**k is its *linear part*, which bases can describe. m is its *odd repeat*: the linear
part is laid out m times, one after another. So an extent of 96 is 3 repeats of 32.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cache, lru_cache

Shape = tuple[int, ...]
Coordinate = tuple[int, ...]
LARGEST_REPEAT = 15


class LayoutError(ValueError):
    """A layout that cannot exist, or cannot hold the given shape."""


def linear_part(extent: int) -> int:
    return extent & -extent


def repeat_of(extent: int) -> int:
    return extent // linear_part(extent)


def is_power_of_two(number: int) -> bool:
    return number > 0 and number == linear_part(number)


def is_extent(number: int) -> bool:
    return number > 0 and repeat_of(number) <= LARGEST_REPEAT


def log2(power: int) -> int:
    return power.bit_length() - 1


def next_power_of_two(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()


def powers_below(limit: int, start: int = 1) -> list[int]:
    """Returns `start`, twice that, and so on, while below the limit."""
    return [start << i for i in range(limit.bit_length()) if start << i < limit]


@lru_cache(maxsize=1024)
def unit(rank: int, axis: int, step: int) -> Coordinate:
    """The coordinate that is `step` along one axis and zero along the others."""
    return tuple(step if i == axis else 0 for i in range(rank))


def xor(a: Coordinate, b: Coordinate) -> Coordinate:
    return tuple(x ^ y for x, y in zip(a, b))


def with_item(items: Sequence[int], axis: int, item: int) -> tuple[int, ...]:
    return (*items[:axis], item, *items[axis + 1 :])


def without(items: Sequence[int], axis: int) -> tuple[int, ...]:
    return (*items[:axis], *items[axis + 1 :])


def inverse_order(order: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


@cache
def linear_shape(shape: Shape) -> Shape:
    return tuple(map(linear_part, shape))


def flatten(coordinate: Iterable[int], shape: Shape) -> int:
    """The row-major index of a coordinate."""
    index = 0
    for position, extent in zip(coordinate, shape):
        index = index * extent + position
    return index


def unflatten(index: int, shape: Shape) -> Coordinate:
    positions = []
    for extent in reversed(shape):
        index, position = divmod(index, extent)
        positions.append(position)
    return tuple(reversed(positions))


def coordinate_bits(shape: Shape, order: Iterable[int] | None = None) -> list[Coordinate]:
    """One basis for each bit of the shape's linear part, fastest axis first. The default order is row-major."""
    axes = reversed(range(len(shape))) if order is None else order
    return [unit(len(shape), axis, step) for axis in axes for step in powers_below(linear_part(shape[axis]))]


def show(items: Iterable[object]) -> str:
    """Formats nested tuples as the language writes lists: `[[0, 1], [8, 0]]`."""
    return "[" + ", ".join(show(item) if isinstance(item, tuple) else str(item) for item in items) + "]"
