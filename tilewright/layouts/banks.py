"""The banks of shared memory. A wavefront is one pass through them, in which each bank serves one word."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

from tilewright.lang.records import record
from tilewright.layouts.shapes import powers_below


@record
class Banks:
    """Consecutive words of `width_bytes` lie in consecutive banks. Both numbers are powers of two."""

    count: int
    width_bytes: int
    has_ldmatrix: bool = True
    wide_read_lanes: tuple[int, ...] = ()
    """Where a wavefront of a 16-byte read does not serve consecutive lanes, the masks whose XORs it does serve."""
    write_count: int = 0
    """The number of banks for a write, if it is not `count`."""

    @property
    def for_writes(self) -> Banks:
        return Banks(self.write_count or self.count, self.width_bytes, self.has_ldmatrix)

    def lane_masks(self, width_bytes: int, lanes: int) -> Sequence[int]:
        """The first wavefront serves the lanes that are XORs of these, if each accesses that many bytes."""
        if self.wide_read_lanes and width_bytes << len(self.wide_read_lanes) == self.line_bytes:
            return self.wide_read_lanes
        return powers_below(min(lanes, self.line_bytes // max(self.width_bytes, width_bytes)))

    @property
    def line_bytes(self) -> int:
        """The size of a line, which is one word from every bank."""
        return self.count * self.width_bytes

    def ways(self, addresses: Iterable[int]) -> int:
        """The most distinct words that these byte addresses need from one bank. 1 means that there is no conflict."""
        words = {address // self.width_bytes for address in addresses}
        return max(Counter(word % self.count for word in words).values())
