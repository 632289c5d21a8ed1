"""The tiles of the plain matmul kernels, by the kind of product."""

from __future__ import annotations

from dataclasses import dataclass, replace

from tilewright.layouts.shapes import Shape, next_power_of_two
from tilewright.library.common.operands import TargetMachine
from tilewright.library.matmuls.problems import Gemm, contiguous_axis, takes_bulk_stores
from tilewright.library.matmuls.tiling import cdiv
from tilewright.semantic.ir.dtypes import BF16, F32
from tilewright.targets import Feature, Target

WORTH_A_COPY = 128
"""An operand is copied for TMA if each of its elements is used this often, or if it is the much smaller one."""
_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 32)
_SHORT_K, _SMALL_SIDE = 256, 512
_MOST_WAVES = 16
"""Parts beyond so many for each multiprocessor would gain little, for a large workspace."""
_START_STEPS, _SPLIT_STEPS = 4, 4
"""What a block's start and end cost, and what leaving a part to be added up does, in steps along K."""
_LEAST_USES, _LEAST_PRODUCTS = 192, 1 << 28
"""What repays the terms of bf16x6: the uses of each number, and for their launch, the multiply-adds in all."""
_MOST_WORKSPACE_BYTES = 2 << 30


@dataclass(frozen=True)
class PlainTiling:
    rows: int
    cols: int
    depth: int
    warps: int
    stages: int = 0
    splits: int = 1
    one_step: bool = False

    @property
    def statics(self) -> dict[str, object]:
        tile = {"BM": self.rows, "BN": self.cols, "BK": self.depth}
        return {**tile, "WARPS": self.warps, "STAGES": self.stages, "SPLITS": self.splits, "ONE_STEP": self.one_step}

    def tiles(self, batch: int, m: int, n: int) -> int:
        return batch * cdiv(m, self.rows) * cdiv(n, self.cols)


def vector_tile(gemm: Gemm) -> dict[str, object] | None:
    """For a vector of floats and a matrix that runs along K. Each block asks for all of a few rows at once."""
    (_, m, n), k = gemm.c.shape, gemm.a.shape[2]
    matrix = gemm.b if m == 1 else gemm.a
    if min(m, n) != 1 or matrix.dtype.bytes == 1 or contiguous_axis(matrix) != 2 or max(m, n) * 16 < k:
        return None
    elements = 16384 // matrix.dtype.bytes
    depth = min(max(next_power_of_two(k), 64), elements // 2)
    return {"BM": 1 if m == 1 else elements // depth, "BN": elements // depth if m == 1 else 1, "BK": depth}


def for_few_rows(gemm: Gemm, machine: TargetMachine) -> PlainTiling | None:
    """With up to 16 rows, the time is that of reading `b`. Long rows of it in flight do that best.

    A single wave that is not split is the exception: the specialized kernel takes it a little faster.
    """
    suits = gemm.a.dtype.bytes == 2 and contiguous_axis(gemm.a) and contiguous_axis(gemm.b)
    if not suits or gemm.c.shape[1] > 16 or gemm.a.shape[2] <= _SHORT_K:
        return None
    tiling = _best_split(PlainTiling(16, 64, 128, 4, stages=4), gemm.sizes, machine.num_sms)
    is_tma_better = machine.target.has(Feature.WGMMA) and gemm.sizes[0] == tiling.splits == 1
    return None if is_tma_better and tiling.tiles(*gemm.c.shape) <= machine.num_sms else tiling


def for_short_k(gemm: Gemm) -> PlainTiling | None:
    """For small matrices that are not aligned: all of K in one step. Many blocks at once hide the loads."""
    is_aligned = contiguous_axis(gemm.a) and contiguous_axis(gemm.b) and takes_bulk_stores(gemm.c)
    if is_aligned or gemm.a.dtype.bytes != 2 or gemm.a.shape[2] > _SHORT_K or min(gemm.c.shape[1:]) > _SMALL_SIDE:
        return None
    depth = max(next_power_of_two(gemm.a.shape[2]), 32)
    cols = min(max(next_power_of_two(gemm.c.shape[2]), 32), 256, 16384 // depth)
    singly = depth * sum(side for x, side in ((gemm.a, 64), (gemm.b, cols)) if not contiguous_axis(x))
    is_tight = singly > 16384 or (cols == 256 and gemm.has_epilogue)
    return PlainTiling(64, cols, depth, 8 if is_tight else 2 if cols * depth <= 2048 else 4, one_step=True)


def for_irregular_result(gemm: Gemm, machine: TargetMachine) -> PlainTiling | None:
    """The plain kernel rearranges a result that TMA cannot store, so that a warp writes whole lines."""
    tiling = PlainTiling(128, 256, 64, 8)
    is_large = gemm.c.shape[1] > 64 and gemm.c.shape[2] > 128 and tiling.tiles(*gemm.c.shape) >= machine.num_sms
    return tiling if gemm.a.dtype.bytes == 2 and is_large else None


def for_bf16x6(gemm: Gemm, machine: TargetMachine) -> PlainTiling | None:
    """For `f32`, if the tensor cores make up for splitting the smaller operand. The rows are those of the other."""
    if gemm.a.dtype is not F32 or not machine.target.has(Feature.WGMMA):
        return None
    large, small = gemm.larger_first
    batch, m, (own, n, k) = gemm.c.shape[0], large.shape[1], small.shape
    is_worth = m >= 64 and batch * m >= _LEAST_USES * own and k >= 32 and batch * m * max(n, 32) * k >= _LEAST_PRODUCTS
    line = machine.target.cache.line_bytes  # The rows of both workspaces are padded, by less than this.
    copied = 0 if contiguous_axis(large) else large.shape[0] * (F32.bytes * m * k + line * max(m, k))
    fits = 3 * own * n * (BF16.bytes * k + line) + copied <= _MOST_WORKSPACE_BYTES
    if not (is_worth and fits and n) or gemm.c.shape[1] <= 16 or (copied and n < 2 * WORTH_A_COPY):
        return None
    cols = min(max(next_power_of_two(n), 16), 128)
    return _best_split(PlainTiling(128, cols, 32, 8), (batch, m, n, k), machine.num_sms)


def for_any(gemm: Gemm, machine: TargetMachine) -> PlainTiling:
    (batch, m, n), size = gemm.c.shape, gemm.a.dtype.bytes
    along_k = contiguous_axis(gemm.a) == contiguous_axis(gemm.b) == 2
    if size == 4:
        tiling = PlainTiling(64 if m > 16 else 16, 128 if n > 64 else 64, 32 if along_k else 16, 4)
    elif size == 2 and min(m, n) > 64 and batch * m * n >= 128 * 128 * machine.num_sms:
        tiling = PlainTiling(128, 128, 32, 4 if _needs_two_blocks(gemm, machine.target) else 8)
    else:
        tiling = PlainTiling(64, 64, 64 // size, 4)
    return _best_split(tiling, gemm.sizes, machine.num_sms, resident=2 if size == 4 and along_k else 3)


def _needs_two_blocks(gemm: Gemm, target: Target) -> bool:
    """A block that refills its one stage leaves the tensor cores to another, for which 8 warps leave no registers."""
    is_aligned = all(map(contiguous_axis, (gemm.a, gemm.b)))
    return is_aligned and gemm.a.dtype.name in target.mma_dtypes and not target.has(Feature.ASYNC_COPY)


def _best_split(tiling: PlainTiling, sizes: Shape, places: int, resident: int = 1) -> PlainTiling:
    """A place runs `resident` blocks at once, and with fewer it idles in part."""
    steps, tiles = cdiv(sizes[3], tiling.depth), tiling.tiles(*sizes[:3])

    def time(splits: int) -> float:
        blocks = cdiv(tiles * splits, places)
        length = cdiv(steps, splits) + _START_STEPS + _SPLIT_STEPS * (splits > 1)
        return (blocks + max(0, resident - blocks) / resident) * length

    return replace(
        tiling, splits=min((n for n in _SPLITS if n == 1 or 0 < n * tiles <= _MOST_WAVES * places), key=time)
    )
