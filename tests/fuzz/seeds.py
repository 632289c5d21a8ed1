"""The random kernels whose values every run of the tests compares.

When a rewrite is reached by none of them, `run.py --reaching NAME` lists seeds to add.
"""

from sampling import THOROUGH

_RARE_FALLBACKS = [82, 1136]
_SORTS_AND_EXTREMES = [19, 76, 115, 198, 333, 478]
OP_SEEDS = sorted({*range(300 if THOROUGH else 40), *_RARE_FALLBACKS, *_SORTS_AND_EXTREMES})

_RARE_REWRITES = [53, 57, 61, 151, 285, 456]
_NARROWED = [500, 550, 570]
_ONE_ARANGE_ON_BOTH_AXES_OF_A_MASK = [3, 165, 179, 281, 457]
LOOP_SEEDS = sorted({*range(300 if THOROUGH else 50), *_RARE_REWRITES, *_NARROWED, *_ONE_ARANGE_ON_BOTH_AXES_OF_A_MASK})

TENSOR_MEMORY_SEEDS = [70, 125, 169, 238, 257]
"""Loop seeds to try on sm_100a too. Few that have it as their own target give their MMAs a role, or a pair."""

REGISTER_PREFETCH_SEEDS = range(150) if THOROUGH else [0, 1, 2, 4]
"""Loop seeds to try on sm_75 too, which has no asynchronous copies."""

SOFTMAX_SEEDS = [4, 39]
"""The first has small logits, and in the second some threads pass the limit of the folded exponent."""

SCALES_SEEDS = range(150 if THOROUGH else 12)

COARSENED_SEEDS = [7, 9, 14, 17, 31, 45, 69, 89, 105, 120, 123]
"""Neighbours seeds whose blocks take two tiles, around branches and loops, with gathers, multicast or balancing."""
NEIGHBOURS_SEEDS = sorted({*range(300 if THOROUGH else 4), *COARSENED_SEEDS, 49})
"""Seed 49 is compiled with `Caution.ONE_TILE`."""

GPU_SEEDS = sorted({2, 9, 12, 14, 16, 32, 47, 57, 183, *_NARROWED, *_ONE_ARANGE_ON_BOTH_AXES_OF_A_MASK})
"""Loop seeds that between them reach Hopper's rewrites."""

_RARE_SCHEDULES = [31, 32, 33, 34, 40, 44, 56, 58, 61, 78, 80]
SCHEDULE_SEEDS = sorted({*range(300 if THOROUGH else 20), *_RARE_SCHEDULES, 29, *range(100, 106)})
"""Seeds 7, 8 and 29 are compiled with the higher levels of `Caution`, and those from 100 with any schedule."""

TENSOR_MEMORY_SCHEDULES = [0, 10, 14, 100, 101, 102]
"""Schedule seeds to try on sm_100a too."""

MORE_WARPS_SCHEDULES = [7, 8, 29]
"""Schedule seeds to try on gfx1201 too, where their `Caution` multiplies the warps."""

GPU_SCHEDULE_SEEDS = [7, 8, 13, 29, 43, 50, 66, *_RARE_SCHEDULES]
"""Between them they reach the scheduler's rewrites on Hopper."""
