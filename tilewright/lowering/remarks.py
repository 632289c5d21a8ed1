"""What the compiler did about speed, or why it could not."""

from __future__ import annotations

from enum import Enum, auto

from tilewright.lang.records import record
from tilewright.lang.source import Span


class Rewrite(Enum):
    """The changes that the compiler makes for speed. A test fails while the fuzzer reaches one in none of its seeds."""

    PRODUCER = auto()
    TMA_LOAD = auto()
    ASYNC_COPY = auto()
    COARSENING = auto()
    MULTICAST = auto()
    PAIRED_MMAS = auto()
    TILE_GROUPS = auto()
    MMAS_IN_FLIGHT = auto()
    TENSOR_MEMORY = auto()
    TMA_STORE = auto()
    TMA_REDUCTION = auto()
    SECTOR_STORE = auto()
    NARROWED_LOAD = auto()
    NARROWED_STORE = auto()
    PREFETCH = auto()
    REGISTER_PREFETCH = auto()
    SINGLE_STAGE = auto()
    STAGED_ONCE = auto()
    MASK_PEELING = auto()
    OVERLAP = auto()
    TURNS = auto()
    SWAPPED_OPERANDS = auto()
    RESIDENT = auto()
    RESIDENT_ACCUMULATOR = auto()
    SHARED_RING = auto()
    BALANCE = auto()
    OVERSUBSCRIPTION = auto()
    ACCUMULATION = auto()
    INDUCTION = auto()
    RESHAPED_LOAD = auto()
    SHIFTED_WINDOW = auto()
    EARLY_LOAD = auto()
    EARLY_FRAGMENTS = auto()
    SCALED_MAX = auto()
    SHARED_EXTREME = auto()
    FOLDED_EXP = auto()
    UNROLL = auto()
    CARRIED_QUOTIENT = auto()
    RELOADED_INDICES = auto()
    UNPACKED_SCALES = auto()
    NATIVE_SCALES = auto()
    EPILOGUE_LOAD = auto()


@record
class Step:
    """A row of a loop's schedule."""

    action: str
    lines: tuple[int, ...]
    delayed: bool
    """Whether it belongs to the iteration before."""
    in_flight: int
    """How many MMAs are running after it."""


@record
class Remark:
    span: Span
    text: str
    applied: Rewrite | None = None
    """None where it says why a rewrite was not made."""
    steps: tuple[Step, ...] = ()
