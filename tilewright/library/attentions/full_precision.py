"""The plain kernels' tiles for `f32`, and for any dtype that a GPU has no MMA for.

Their products are multiply-adds in `f32`, with all operands in shared memory.
"""

from __future__ import annotations

from tilewright.layouts.shapes import next_power_of_two
from tilewright.library.attentions.choices import SLAB, Decode, Plain, PlainBackward
from tilewright.library.attentions.problems import Problem


def most_decode_rows(problem: Problem) -> int:
    return SLAB if problem.head_size <= 128 else 16


def _rows_within(problem: Problem, kilobytes: int) -> int:
    """How many queries or keys to take, up to 64, for a tile of that size."""
    return min(SLAB, (kilobytes << 10) // (next_power_of_two(problem.head_size) * problem.q.dtype.bytes))


def plain(problem: Problem) -> Plain:
    if problem.has_scant_memory:
        return Plain(_rows_within(problem, 16), min(32, _rows_within(problem, 16)))
    size = problem.head_size
    return Plain(64, 64) if size <= 64 else Plain(64, 32) if size <= 128 else Plain(32, 32)


def decode(problem: Problem, rows: int, splits: int) -> Decode:
    """Without tensor cores, a row of padding costs as much as a query."""
    keys = 64 if problem.head_size <= 64 else 32 if problem.head_size <= 128 else 16
    if rows <= 16:
        return Decode(splits, 4 if rows <= 4 else 16, keys, stages=2)
    return Decode(splits, next_power_of_two(rows), keys // 2, warps=8, stages=2)


def backward(problem: Problem) -> PlainBackward:
    if problem.has_scant_memory:
        return PlainBackward(min(32, _rows_within(problem, 16)), min(32, _rows_within(problem, 8)))
    if problem.head_size > 128:
        return PlainBackward(16, 16)
    tiles = PlainBackward(64, 64) if problem.head_size <= 64 else PlainBackward(32, 32 if problem.is_cramped else 64)
    is_narrow = min(problem.q.shape[3], problem.v.shape[3]) <= 32  # Long steps spill beside a narrow dK or dV.
    return PlainBackward(32, 16, for_queries=tiles) if is_narrow else tiles


def renormalize_tiles(problem: Problem) -> dict[str, int]:
    return {"BM": 32, "BN": 32 if problem.head_size <= 128 else 16}


def bias_tiles(problem: Problem) -> dict[str, int]:
    side = 32 if problem.head_size <= 64 else 16
    return {"BM": side, "BN": side, "WARPS": 8}
