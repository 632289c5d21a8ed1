"""A kernel with its tiles and schedule: what the dispatcher picks, and what a caller may pass in its place."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum

SLAB = 64
"""The rows that one warpgroup takes."""
BACKWARD_KEYS = 2 * SLAB


class Turns(IntEnum):
    """The ping-pong schedule: when a consumer warpgroup lets the next one use the tensor cores."""

    NONE = 0
    AFTER_START = 1
    AFTER_SCORES = 2


@dataclass(frozen=True)
class Hopper:
    """The warp-specialized forward kernel, `hopper.forward`."""

    consumers: int = 2
    keys: int = 128
    stages: int = 2
    q_stages: int = 1
    holds_q: bool = True
    staged: bool = True
    turns: int = Turns.AFTER_SCORES.value
    section_megabytes: int = 16
    """The L2 budget for the keys and values of a section: the heads whose tiles run side by side."""
    padding: int = 16
    """Shared memory holds heads padded to a multiple of this: 16, 32 or 64. TMA copies wider pieces faster."""


@dataclass(frozen=True)
class Plain:
    """The forward kernel for any target, `plain.forward`."""

    queries: int = 128
    keys: int = 64
    warps: int = 8


@dataclass(frozen=True)
class Decode:
    """`plain.decode`, and with several `splits` of the keys, `plain.combine`."""

    splits: int = 1
    rows: int = 16
    keys: int = 64
    warps: int = 4
    stages: int = 3


@dataclass(frozen=True)
class HopperBackward:
    """The warp-specialized backward kernel, `hopper_gradients.backward`."""

    queries: int = 64
    stages: int = 2
    section_megabytes: int = 16
    shares: int = 1
    """Among how many jobs the query heads that have the same keys are divided. A second kernel adds their results."""


@dataclass(frozen=True)
class PlainBackward:
    """`gradients.for_keys` and `for_queries`. A block has `own` keys or queries, and steps over the rest."""

    own: int = 128
    step: int = 32
    warps: int = 8
    for_queries: PlainBackward | None = None
    """The tiles of the kernel for dQ, if they differ."""
    shares: int = 1


Forward = Hopper | Plain | Decode
Backward = HopperBackward | PlainBackward
