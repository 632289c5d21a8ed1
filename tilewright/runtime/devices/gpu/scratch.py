"""The memory of a launch's scratch tensors. Each launch has its own, which lives in the order of its stream.

So launches on several streams or threads share nothing, and a captured launch takes memory that belongs to its graph.
"""

from __future__ import annotations

from typing import Protocol


class ScratchMemory(Protocol):
    """One workspace on one device. Each method makes that device current for itself."""

    def allocate(self, stream: int) -> int:
        """For an array library whose own allocator does not follow the stream."""

    def free(self, address: int, stream: int) -> None: ...

    def clear(self, address: int, stream: int) -> None: ...
