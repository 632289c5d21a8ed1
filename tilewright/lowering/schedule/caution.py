"""How much the scheduler holds back. It estimates registers, but only ptxas knows whether a schedule fits."""

from __future__ import annotations

from enum import IntEnum


class Caution(IntEnum):
    """A build moves on to the next while ptxas spills, serializes the MMAs or refuses the kernel."""

    NONE = 0
    ONE_TILE = 1
    """A block does not take two tiles at once. Nothing else changes, so the passes see `NONE`."""
    FEWER_REGISTERS = 2
    """No operand or tile is held in registers to save time, and at most two MMAs are in flight."""
    SERIAL = 3
    """An MMA overlaps only those that add to the same accumulator, and a block has its multiprocessor to itself."""
    NO_WGMMA = 4
    """Only where ptxas refuses all the others. `mma` takes few registers at a time, so it always assembles."""

    @property
    def effect(self) -> str:
        return ("", "", "uses fewer registers", "runs one MMA at a time", "uses only `mma`")[self]
