"""Where each element of a buffer lies in shared memory.

A layout is a GF(2) swizzle atom, repeated at integer strides. A 3x176x64 `bf16` ring with the 128-byte swizzle has an
8x64 atom, and strides (11264, 512, 0): element [s, r, c] lies at `11264 * s + 512 * (r // 8) + atom(r % 8, c)`.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache
from math import gcd, prod

import numpy as np

from tilewright.lang.records import record
from tilewright.layouts.gf2 import Subspace, combinations, combine
from tilewright.layouts.shapes import (
    Coordinate,
    LayoutError,
    Shape,
    flatten,
    is_power_of_two,
    linear_part,
    next_power_of_two,
    powers_below,
    show,
    unflatten,
    unit,
    xor,
)

Padding = tuple[tuple[int, int], ...]
CHUNK_BYTES = 16
"""A *chunk* is the widest vector that a thread can load or store, and the unit that a swizzle moves."""
SWIZZLE_ROWS, WIDEST_SWIZZLE_BYTES = 8, 128


@record
class SharedLayout:
    """A map from coordinates to offsets, in elements. Build one with `of`, so that equal maps compare equal."""

    shape: Shape
    atom: tuple[Coordinate, ...]
    """The coordinate of each low bit of the offset."""
    strides: tuple[int, ...]
    """The offset from one atom to the next, along each axis."""
    padding: Padding = ()
    """Pairs of (interval, pad), applied last: `pad` unused elements follow every `interval` elements."""

    @staticmethod
    def of(shape: Shape, atom: Iterable[Coordinate], order: Iterable[int], padding: Padding = ()) -> SharedLayout:
        """Lays atoms end to end along the axes in `order`, fastest first."""
        bases = tuple(atom)
        extents = _extents(bases, len(shape))
        spanned = Subspace(flatten(basis, extents) for basis in bases).rank
        if not 1 << spanned == 1 << len(bases) == prod(extents) or any(n % a for n, a in zip(shape, extents)):
            raise LayoutError(f"the offset bases {show(bases)} do not cover a {show(shape)} buffer once")
        strides, step = [0] * len(shape), prod(extents)
        for axis in order:
            strides[axis], step = step, step * (shape[axis] // extents[axis])
        return SharedLayout(shape, bases, tuple(strides), padding)._shrunk()

    @staticmethod
    def row_major(shape: Shape) -> SharedLayout:
        return SharedLayout.of(shape, (), reversed(range(len(shape))))

    def _shrunk(self) -> SharedLayout:
        """Makes the atom minimal, by moving its highest bits into the strides for as long as they are not swizzled."""
        atom, extents = list(self.atom), list(self.atom_shape)
        strides = [stride * (n > a) for stride, n, a in zip(self.strides, self.shape, extents)]
        while atom:
            axis = max(range(len(extents)), key=atom[-1].__getitem__)
            half, offset = extents[axis] // 2, 1 << len(atom) - 1
            plain = atom[-1] == unit(len(extents), axis, half) and all(basis[axis] < half for basis in atom[:-1])
            if not plain or strides[axis] not in (0, 2 * offset):
                break
            atom.pop()
            extents[axis], strides[axis] = half, offset
        return SharedLayout(self.shape, tuple(atom), tuple(strides), self.padding)

    @cached_property
    def atom_shape(self) -> Shape:
        return _extents(self.atom, len(self.shape))

    @cached_property
    def atom_offsets(self) -> tuple[tuple[int, ...], ...]:
        """For each axis, the offset of each of its bits inside the atom. They combine by XOR."""
        rank, extents = len(self.shape), self.atom_shape
        space = Subspace(flatten(basis, extents) for basis in self.atom)
        return tuple(
            tuple(space.solve(flatten(unit(rank, axis, step), extents)) or 0 for step in powers_below(extents[axis]))
            for axis in range(rank)
        )

    def split_offset(self, coordinate: Coordinate) -> tuple[int, int]:
        """The offset of an element's atom, and the element's offset within the atom, both before padding."""
        start = inside = 0
        for position, extent, stride, bits in zip(coordinate, self.atom_shape, self.strides, self.atom_offsets):
            start += position // extent * stride
            inside ^= combine(bits, position)
        return start, inside

    def offset(self, coordinate: Coordinate) -> int:
        plain = sum(self.split_offset(coordinate))
        return plain + sum(plain // interval * pad for interval, pad in self.padding)

    def offsets(self) -> np.ndarray:
        """`offset` of every element, as an array of the buffer's shape."""
        start, inside = np.zeros(self.shape, np.int64), np.zeros(self.shape, np.int64)
        positions = np.indices(self.shape, sparse=True)
        for position, extent, stride, bits in zip(positions, self.atom_shape, self.strides, self.atom_offsets):
            start += position // extent * stride
            inside ^= np.array(combinations(bits))[position % extent]
        plain = start + inside
        return plain + sum(plain // interval * pad for interval, pad in self.padding)

    @property
    def size(self) -> int:
        """Elements from the first to the last, with the padding between them."""
        count = prod(self.shape)
        return count + sum((count - 1) // interval * pad for interval, pad in self.padding)

    def granule(self, axis: int, multiple: int) -> int:
        """A divisor of every change in offset from moving along the axis in steps of `multiple`, a power of two."""
        inside = self.atom_offsets[axis][multiple.bit_length() - 1 :]
        beyond = self.strides[axis] * max(1, multiple // self.atom_shape[axis])
        return gcd(*map(linear_part, inside), beyond) if multiple < self.shape[axis] else 0

    def bases(self) -> list[Coordinate]:
        """The coordinate of each offset bit. The layout must have no padding and no odd repeat."""
        if self.padding or not all(map(is_power_of_two, self.shape)):
            raise LayoutError("a padded layout, or one with an odd repeat, is not linear in the offset")
        rank = len(self.shape)
        outer = [
            (stride * step, unit(rank, axis, extent * step))
            for axis, (stride, extent) in enumerate(zip(self.strides, self.atom_shape))
            for step in powers_below(self.shape[axis] // extent)
        ]
        return [*self.atom, *(basis for _, basis in sorted(outer))]

    def trailing(self, count: int) -> SharedLayout | None:
        """The layout of one slab, if each is contiguous. A *slab* is the last `count` axes, with the others fixed."""
        cut = len(self.shape) - count
        slab = prod(self.shape[cut:])
        if prod(self.atom_shape[:cut]) > 1 or any(stride % slab for stride in self.strides[:cut]):
            return None
        if cut and any(slab % interval for interval, _ in self.padding):
            return None
        atom = tuple(basis[cut:] for basis in self.atom)
        return SharedLayout(self.shape[cut:], atom, self.strides[cut:], self.padding)

    def stacked(self, leading: Shape) -> SharedLayout:
        """The layout with more leading axes, in which copies of this one lie one after another."""
        cut = len(leading)
        order = [cut + axis for axis in self._order()] + list(reversed(range(cut)))
        return SharedLayout.of(leading + self.shape, ((0,) * cut + basis for basis in self.atom), order, self.padding)

    def reshaped(self, shape: Shape) -> SharedLayout | None:
        """The layout of the same memory after a row-major reshape, or None if no layout can express that."""
        if all(map(is_power_of_two, shape)):
            bases = SharedLayout(self.shape, self.atom, self.strides).bases()
            atom = [unflatten(flatten(basis, self.shape), shape) for basis in bases]
            return SharedLayout.of(shape, atom, (), self.padding)
        atom = [unflatten(flatten(basis, self.shape), shape) for basis in self.atom]
        try:
            guess = SharedLayout.of(shape, atom, reversed(range(len(shape))), self.padding)
        except LayoutError:
            return None
        return guess if np.array_equal(guess.offsets().ravel(), self.offsets().ravel()) else None

    def _order(self) -> list[int]:
        return sorted(range(len(self.shape)), key=self.strides.__getitem__)

    def __str__(self) -> str:
        padding = f", padding={show(self.padding)}" if self.padding else ""
        return f"shared_linear({show(self.atom)}, order={show(self._order())}{padding})"


def _extents(bases: Sequence[Coordinate], rank: int) -> Shape:
    return tuple(next_power_of_two(max((basis[axis] for basis in bases), default=0) + 1) for axis in range(rank))


def hardware_atom(shape: Shape, inner: int, outer: int, width_bytes: int, element_bytes: int) -> list[Coordinate]:
    """Up to eight rows of the swizzle that TMA and `wgmma` share (PTX manual, "Tensor Swizzling Modes").

    Bits 7 and up of a byte address flip bits 4 and up, over as many bits as the width has 16-byte chunks.
    """
    rank = len(shape)
    bases = [unit(rank, inner, step) for step in powers_below(width_bytes // element_bytes)]
    for row in powers_below(min(SWIZZLE_ROWS, linear_part(shape[outer]))):
        chunk = row * width_bytes // WIDEST_SWIZZLE_BYTES
        bases.append(xor(unit(rank, outer, row), unit(rank, inner, chunk * CHUNK_BYTES // element_bytes)))
    return bases


@lru_cache(maxsize=1024)
def hardware_layout(shape: Shape, inner: int, outer: int, width_bytes: int, element_bytes: int) -> SharedLayout:
    """The layout that TMA writes: column blocks one swizzle wide, each contiguous so that one TMA box fills it."""
    others = [axis for axis in reversed(range(len(shape))) if axis not in (inner, outer)]
    atom = hardware_atom(shape, inner, outer, width_bytes, element_bytes)
    return SharedLayout.of(shape, atom, [outer, inner, *others])
