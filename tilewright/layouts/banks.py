"""The banks of shared memory. A wavefront is one pass through them, in which each bank serves one word."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from tilewright.lang.records import record


@record
class Banks:
    """Consecutive words of `width_bytes` lie in consecutive banks. Both numbers are powers of two."""

    count: int
    width_bytes: int

    @property
    def line_bytes(self) -> int:
        """The size of a line, which is one word from every bank."""
        return self.count * self.width_bytes

    def ways(self, addresses: Iterable[int]) -> int:
        """The most distinct words that these byte addresses need from one bank. 1 means that there is no conflict."""
        words = {address // self.width_bytes for address in addresses}
        return max(Counter(word % self.count for word in words).values())
