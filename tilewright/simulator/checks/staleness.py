"""Lets an `atomic_load` return an old value, where the memory model allows it.

A role that has seen one flag with a relaxed atomic may still see another flag unset, though that one was set first. No
interleaving of the roles shows this. A load may miss the writes to an element unless some atomic on that element
happens before it, and the role's own last look is one, so a spin ends on its second iteration.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np

from tilewright.simulator.agents import Agent
from tilewright.simulator.checks.clocks import Clock, covers


class OldValues:
    """What each element of one tensor or buffer held before the atomics on it."""

    def __init__(self) -> None:
        self._elements: dict[int, tuple[np.generic, Clock]] = {}
        """By byte offset: the value, and when each role copy first accessed it."""
        self.changes = 0
        """`Storage.changes` after the last atomic. The two differ if a non-atomic write has come since."""

    def visit(
        self, agent: Agent, offsets: Sequence[int], current: np.ndarray, changes: int, released: Collection[int]
    ) -> dict[int, np.generic]:
        """Notes an atomic, and returns the old values that it could still see, by their index in `offsets`."""
        if changes != self.changes:
            self._elements.clear()
        visible = {}
        for index, (offset, now) in enumerate(zip(offsets, current)):
            if offset not in self._elements and offset in released:
                continue  # Whoever saw this value would also acquire what was released with it.
            value, accesses = self._elements.setdefault(offset, (now, {}))
            if not any(covers(agent.clock, stamp) for stamp in accesses.items()):
                visible[index] = value
            accesses.setdefault(*agent.stamp())
        return visible
