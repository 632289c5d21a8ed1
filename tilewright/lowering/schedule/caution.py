"""How much the scheduler holds back. It estimates registers, but only the assembler knows whether a schedule fits."""

from __future__ import annotations

from enum import IntEnum

from tilewright.semantic.ir import ops, traits
from tilewright.semantic.ir.program import Program


class Caution(IntEnum):
    """A build moves on to the next while the assembler spills, serializes the MMAs or refuses the kernel."""

    NONE = 0
    ONE_TILE = 1
    """A block does not take two tiles at once. Nothing else changes, so the passes see `NONE`."""
    FEWER_REGISTERS = 2
    """No operand or tile is held in registers to save time, and at most two MMAs are in flight."""
    SERIAL = 3
    """An MMA overlaps only those that add to the same accumulator, and a block has its multiprocessor to itself."""
    NO_WGMMA = 4
    """Only where ptxas refuses all the others. `mma` takes few registers at a time, so it always assembles."""
    MORE_WARPS = 5
    """A block has twice the warps that its kernel asks for. This and the rest are for AMD's chips."""
    MORE_WARPS_FEWER_REGISTERS = 6
    MOST_WARPS = 7
    """Four times the warps, and fewer registers."""

    @property
    def held_back(self) -> Caution:
        """What the passes see."""
        if self in (Caution.ONE_TILE, Caution.MORE_WARPS):
            return Caution.NONE
        return Caution.FEWER_REGISTERS if self > Caution.MORE_WARPS else self

    @property
    def warp_factor(self) -> int:
        return 4 if self is Caution.MOST_WARPS else 2 if self >= Caution.MORE_WARPS else 1

    @property
    def effect(self) -> str:
        held = ("", "", "uses fewer registers", "runs one MMA at a time", "uses only `mma`")[self.held_back]
        spread = f"has {self.warp_factor} times the warps" * (self.warp_factor > 1)
        return " and ".join(filter(None, (spread, held)))


def nvidia_levels() -> list[Caution]:
    return [level for level in Caution if level.warp_factor == 1]


def amd_levels(program: Program) -> list[Caution]:
    """A kernel that was sized for NVIDIA's chips often spills on RDNA, whose MMAs hold more of their operands.

    More warps keep the prefetch. But they may split the rows of a `dot`, which a reduction must then bring together.
    """
    first = [Caution.MORE_WARPS, Caution.FEWER_REGISTERS]
    reduces = program.has_dots and any(isinstance(op, traits.Combines) for op in program.body.walk())
    levels = [Caution.NONE, *first[:: -1 if reduces else 1], Caution.MORE_WARPS_FEWER_REGISTERS, Caution.MOST_WARPS]
    return [level for level in levels if level.warp_factor == 1 or not why_not_more_warps(program, level.warp_factor)]


def why_not_more_warps(program: Program, factor: int = 2) -> str | None:
    if any(isinstance(op, (ops.FixLayout, ops.Mma)) for op in program.body.walk()):
        return "it has layouts or an `mma` of its own"
    if program.resident:
        return "all its blocks must be resident"
    most = program.target.warps_per_block
    return f"a block has at most {most}" if program.warps * factor > most else None
