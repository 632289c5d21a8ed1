"""Linear algebra over GF(2). A vector is an `int`, and addition is XOR."""

from __future__ import annotations

from collections.abc import Iterable, Sequence


class Subspace:
    """The span of some vectors, which remembers how to build each member from them.

    `Subspace([0b011, 0b110]).solve(0b101)` is `0b11`: the first vector plus the second.
    """

    def __init__(self, vectors: Iterable[int] = ()) -> None:
        self._rows: dict[int, tuple[int, int]] = {}
        self._count = 0
        for vector in vectors:
            self.add(vector)

    def _eliminate(self, vector: int) -> tuple[int, int]:
        used = 0
        while vector and (row := self._rows.get(vector.bit_length())):
            vector, used = vector ^ row[0], used ^ row[1]
        return vector, used

    def add(self, vector: int) -> bool:
        """Appends a vector, and says whether the span grew. One that adds nothing is never used by `solve`."""
        rest, used = self._eliminate(vector)
        if rest:
            self._rows[rest.bit_length()] = rest, used | 1 << self._count
        self._count += 1
        return bool(rest)

    def solve(self, vector: int) -> int | None:
        """A mask of the added vectors whose sum is this vector, or None if it is outside the span."""
        rest, used = self._eliminate(vector)
        return None if rest else used

    def __contains__(self, vector: int) -> bool:
        return not self._eliminate(vector)[0]

    @property
    def rank(self) -> int:
        return len(self._rows)

    def reduced_basis(self) -> list[int]:
        """The unique basis in reduced echelon form, ascending. Equal spans give equal lists."""
        basis: list[int] = []
        for _, (row, _) in sorted(self._rows.items()):
            for lower in reversed(basis):
                row = min(row, row ^ lower)
            basis.append(row)
        return basis


def combine(vectors: Sequence[int], mask: int) -> int:
    """The sum of the vectors that the mask picks."""
    total = 0
    for i, vector in enumerate(vectors):
        if mask >> i & 1:
            total ^= vector
    return total


def combinations(vectors: Iterable[int]) -> list[int]:
    """`combine(vectors, mask)` for every mask in turn."""
    sums = [0]
    for vector in vectors:
        sums += [total ^ vector for total in sums]
    return sums
