"""Importing this module registers every handler that the GPU back ends share."""

from tilewright.lowering.backends.common import (
    control,
    conversions,
    debugging,
    elementwise,
    grid,
    moves,
    reductions,
    scans,
    sorting,
    tiles,
    transfers,
)

__all__ = [
    "control",
    "conversions",
    "debugging",
    "elementwise",
    "grid",
    "moves",
    "reductions",
    "scans",
    "sorting",
    "tiles",
    "transfers",
]
