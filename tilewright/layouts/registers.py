"""Which thread and register holds each element of a tile.

`blocked([1, 2], [8, 4], [2, 1], [1, 0])` on a 16x24 tile has these bases, one for each bit of an index:

    register [[0, 1]]    lane [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]]    warp [[8, 0]]

Register 1 of lane 5 (bits 0 and 2) of warp 1 holds [0, 1] ^ [0, 2] ^ [1, 0] ^ [8, 0] = [9, 3]. The 24 columns are 3
repeats of 8, and repeats are the outermost registers: register 3 holds [9, 11], and register 5 holds [9, 19].
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, lru_cache
from itertools import product
from math import prod

from tilewright.lang.records import record
from tilewright.layouts.gf2 import Subspace, combinations, combine
from tilewright.layouts.shapes import (
    Coordinate,
    LayoutError,
    Shape,
    coordinate_bits,
    flatten,
    is_power_of_two,
    linear_part,
    linear_shape,
    log2,
    show,
    unflatten,
    without,
    xor,
)

REGISTER_BYTES = 4
Bases = tuple[Coordinate, ...]


@record
class RegisterLayout:
    shape: Shape
    register: Bases
    lane: Bases
    warp: Bases

    @staticmethod
    def of(shape: Shape, register: Iterable[Coordinate], threads: Sequence[Coordinate], lanes: int) -> RegisterLayout:
        """Builds a layout, dropping redundant register bases. `threads` are the lane bases, then the warp bases."""
        linear, seen = linear_shape(shape), Subspace()
        kept = tuple(basis for basis in register if seen.add(flatten(basis, linear)))
        for basis in threads:
            seen.add(flatten(basis, linear))
        for bit in coordinate_bits(shape):
            if flatten(bit, linear) not in seen:
                raise LayoutError(f"no thread holds element {show(bit)} of a {show(shape)} tile")
        return RegisterLayout(shape, kept, tuple(threads[: log2(lanes)]), tuple(threads[log2(lanes) :]))

    @staticmethod
    def from_threads(shape: Shape, threads: Sequence[Coordinate], lanes: int) -> RegisterLayout:
        """The canonical layout with these thread bases. Registers cover the coordinate bits that they leave out."""
        register = _bits_left_out(shape, tuple(threads))
        return RegisterLayout(shape, register, tuple(threads[: log2(lanes)]), tuple(threads[log2(lanes) :]))

    @staticmethod
    def spread(shape: Shape, bits: Sequence[Coordinate], warps: int, lanes: int) -> RegisterLayout:
        """Assigns the coordinate bits to lanes and then warps, in order. Threads left over hold replicas."""
        count = log2(lanes * warps)
        return RegisterLayout.from_threads(shape, [*bits, *[(0,) * len(shape)] * count][:count], lanes)

    @property
    def threads(self) -> Bases:
        return self.lane + self.warp

    @property
    def lanes(self) -> int:
        return 1 << len(self.lane)

    @property
    def warps(self) -> int:
        return 1 << len(self.warp)

    @property
    def size(self) -> int:
        """Elements per thread."""
        return prod(extent // linear_part(extent) for extent in self.shape) << len(self.register)

    def pack(self, coordinate: Coordinate) -> int:
        """Encodes a coordinate within the linear part as a GF(2) vector."""
        return flatten(coordinate, linear_shape(self.shape))

    def unpack(self, vector: int) -> Coordinate:
        return unflatten(vector, linear_shape(self.shape))

    @cached_property
    def repeats(self) -> Bases:
        """The first coordinate of each odd repeat."""
        return tuple(product(*(range(0, extent, linear_part(extent)) for extent in self.shape)))

    @cached_property
    def held(self) -> Bases:
        """The coordinate in each register of thread 0. XOR them with `origin(thread)` to get another thread's."""
        first = [self.unpack(vector) for vector in combinations(map(self.pack, self.register))]
        return tuple(xor(repeat, coordinate) for repeat in self.repeats for coordinate in first)

    @cached_property
    def register_at(self) -> dict[Coordinate, int]:
        return {coordinate: register for register, coordinate in enumerate(self.held)}

    def origin(self, thread: int) -> Coordinate:
        return self.unpack(combine([self.pack(basis) for basis in self.threads], thread))

    @cached_property
    def replica_bits(self) -> int:
        """A mask of the thread bits that only replicate data. Threads with them all clear hold each element once."""
        seen = Subspace(map(self.pack, self.register))
        return sum(1 << i for i, basis in enumerate(self.threads) if not seen.add(self.pack(basis)))

    @cached_property
    def is_permutation(self) -> bool:
        """Whether the layout only permutes bits: each coordinate bit comes from one register, lane or warp bit.

        Replicas are allowed. Of the constructors, only `linear(...)` can give a layout that mixes bits by XOR.
        """
        vectors = [self.pack(basis) for basis in self.canonical().register + self.threads if any(basis)]
        return all(map(is_power_of_two, vectors)) and len(set(vectors)) == len(vectors)

    def canonical(self) -> RegisterLayout:
        """The same layout with its registers in a standard order. The compiler uses only canonical layouts."""
        basis = Subspace(map(self.pack, self.register)).reduced_basis()
        return RegisterLayout(self.shape, tuple(map(self.unpack, basis)), self.lane, self.warp)

    def as_permutation(self) -> RegisterLayout:
        """A layout that `is_permutation`, and keeps as many of this one's thread bases as it can."""
        kept: list[Coordinate] = []
        for basis in self.threads:
            keep = is_power_of_two(self.pack(basis)) and basis not in kept
            kept.append(basis if keep else (0,) * len(basis))
        free = [bit for bit in coordinate_bits(self.shape) if bit not in kept]
        threads = [free.pop() if free and new != old else new for new, old in zip(kept, self.threads)]
        return RegisterLayout.from_threads(self.shape, threads, self.lanes)

    def mapped(self, shape: Shape, move: Callable[[Coordinate], Coordinate]) -> RegisterLayout:
        """The layout after a linear map of coordinates."""
        return RegisterLayout.of(shape, map(move, self.register), [move(basis) for basis in self.threads], self.lanes)

    def permuted(self, order: Sequence[int]) -> RegisterLayout:
        def move(coordinate: Coordinate) -> Coordinate:
            return tuple(coordinate[axis] for axis in order)

        return self.mapped(move(self.shape), move)

    def reshaped(self, shape: Shape) -> RegisterLayout | None:
        """The layout after a row-major reshape, or None where that would spread a repeat over threads."""
        if not keeps_repeats(self.shape, shape):
            return None
        return self.mapped(shape, lambda basis: unflatten(flatten(basis, self.shape), shape))

    def reduced(self, axis: int) -> RegisterLayout:
        """The layout after reducing an axis. Threads that differed only along that axis hold replicas."""
        return self.mapped(without(self.shape, axis), lambda basis: without(basis, axis))

    def clipped(self, shape: Shape) -> RegisterLayout:
        """The layout of a tile that broadcasts to this one."""
        return self.mapped(shape, lambda basis: tuple(x * (n > 1) for x, n in zip(basis, shape)))

    def __str__(self) -> str:
        return f"linear(register={show(self.register)}, lane={show(self.lane)}, warp={show(self.warp)})"


@lru_cache(maxsize=4096)
def _bits_left_out(shape: Shape, bases: Bases) -> Bases:
    """The coordinate bits that complete the bases' span, fastest first."""
    linear = linear_shape(shape)
    seen = Subspace(flatten(basis, linear) for basis in bases)
    return tuple(bit for bit in coordinate_bits(shape) if seen.add(flatten(bit, linear)))


def keeps_repeats(old: Shape, new: Shape) -> bool:
    """Whether a reshape leaves each odd repeat at the same place in the row-major index."""

    def places(shape: Shape) -> list[tuple[int, int]]:
        return [
            (extent // linear_part(extent), prod(shape[axis + 1 :]) * linear_part(extent))
            for axis, extent in enumerate(shape)
            if not is_power_of_two(extent)
        ]

    return places(old) == places(new)
