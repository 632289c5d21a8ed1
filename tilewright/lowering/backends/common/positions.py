"""The coordinates of the elements that a thread holds."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from operator import or_

from tilewright.layouts.registers import RegisterLayout
from tilewright.layouts.shapes import Coordinate
from tilewright.lowering.backends.common.scalars import Int


class Positions:
    """An element's position is the thread's origin XOR the register's coordinate.

    Where the two have no bit in common, as in a bit permutation, that is a sum: one run-time value that all registers
    share, plus a constant that instructions can take as an offset.
    """

    def __init__(self, layout: RegisterLayout, thread: Int, threads: Sequence[Coordinate] | None = None) -> None:
        self.layout, self._thread, self._threads = layout, thread, threads or layout.threads
        self.reach = [reduce(or_, (basis[axis] for basis in self._threads), 0) for axis in range(len(layout.shape))]
        self._varying: dict[tuple[int, int], Int] = {}

    def split(self, register: int) -> tuple[Coordinate, Coordinate]:
        """Splits a register's coordinate into the bits that XOR with the thread's origin, and those that only add."""
        pairs = list(zip(self.layout.held[register], self.reach))
        return tuple(x & bits for x, bits in pairs), tuple(x & ~bits for x, bits in pairs)

    def varying(self, axis: int, flipped: int = 0) -> Int:
        if (axis, flipped) not in self._varying:
            bases = [basis[axis] for basis in self._threads]
            self._varying[axis, flipped] = self.varying(axis) ^ flipped if flipped else self._thread.mapped(bases)
        return self._varying[axis, flipped]

    def along(self, axis: int, register: int) -> Int:
        flipped, added = self.split(register)
        return self.varying(axis, flipped[axis]) + added[axis]

    def row_major(self, register: int) -> Int:
        index = Int(0)
        for axis, extent in enumerate(self.layout.shape):
            index = index * extent + self.along(axis, register)
        return index
