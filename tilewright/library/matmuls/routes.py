"""Picks the kernels of matmul.tile for a product, and prepares their launches.

Each route takes `a`, `b`, `c`, the factor, and then the tensors of the epilogue.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from tilewright.lang.errors import LaunchError
from tilewright.library.common import counters
from tilewright.library.common.launches import SCALAR, PreparedLaunch, Run
from tilewright.library.common.operands import Array, Operand, dense, viewed
from tilewright.library.matmuls.plain_tiling import (
    WORTH_A_COPY,
    PlainTiling,
    for_any,
    for_bf16x6,
    for_few_rows,
    for_irregular_result,
    for_short_k,
    vector_tile,
)
from tilewright.library.matmuls.problems import Gemm, contiguous_axis, problem_of, takes_bulk_stores
from tilewright.library.matmuls.tiling import SLAB, MatmulProblem, SmemPlan, TileSchedule, Tiling, choose
from tilewright.runtime.calls.overlap import check_apart
from tilewright.runtime.frameworks.arrays import ArrayInfo, DeviceLibrary
from tilewright.runtime.frameworks.libraries import library_of
from tilewright.semantic.ir.dtypes import BF16
from tilewright.semantic.ir.tma import ALIGNMENT_BYTES
from tilewright.targets import Feature


def route(gemm: Gemm, beside: Operand, tiling: Tiling | None = None) -> Run:
    machine = beside.machine
    problem = problem_of(gemm.a, gemm.b, gemm.c, machine, gemm.promote)
    if tiling and not problem:
        needs = "Hopper, and operands of 8 or 16 bits that TMA can read"
        raise LaunchError(f"`tiling` is for the specialized kernel, which cannot take this call: it needs {needs}")
    if problem and tiling:
        return _specialized(gemm, problem, tiling, beside)
    if tile := vector_tile(gemm):
        return PreparedLaunch("matmuls.matmul.vector", gemm.statics | tile, **_arguments(gemm))
    if plain := for_few_rows(gemm, machine) or for_short_k(gemm):
        return _plain(gemm, plain, beside)
    if plain := for_bf16x6(gemm, machine):
        return _bf16x6(gemm, plain, beside)
    if problem:
        return _for_tma(gemm, problem, beside)
    return _with_aligned_copies(gemm, beside) or _plain(gemm, for_any(gemm, machine), beside)


def _for_tma(gemm: Gemm, problem: MatmulProblem, beside: Operand) -> Run:
    plain = None if takes_bulk_stores(gemm.c) else for_irregular_result(gemm, beside.machine)
    return _plain(gemm, plain, beside) if plain else _specialized(gemm, problem, choose(problem), beside)


def _arguments(gemm: Gemm) -> dict[str, object]:
    return {"a": gemm.a, "b": gemm.b, "c": gemm.c, "factor": SCALAR, **gemm.epilogue}


def _padded(like: ArrayInfo, inner: int, beside: Operand) -> tuple[ArrayInfo, Callable[[], Array]]:
    """Aligned matrices that run along axis `inner`, and their allocator. Long rows start on cache lines."""
    line = beside.machine.target.cache.line_bytes // like.dtype.bytes
    step = line if like.shape[inner] > 2 * line else ALIGNMENT_BYTES // like.dtype.bytes
    whole = dense(like.dtype, like.shape[0], like.shape[3 - inner], -(-like.shape[inner] // step) * step)
    rows = whole.shape[2]
    view = viewed(whole, like.shape, (whole.shape[1] * rows, *((rows, 1) if inner == 2 else (1, rows))))
    return view, beside.allocator(like.dtype, whole.shape)


def _aligned_copy(x: ArrayInfo, beside: Operand) -> tuple[ArrayInfo, Callable[[Array], Array]]:
    """The view of a copy that TMA can read, and a function that makes one."""
    view, allocate = _padded(x, 1 if x.dtype.bytes > 1 and x.strides[1] == 1 else 2, beside)
    align = PreparedLaunch("matmuls.matmul.align", {}, x=x, y=view)

    def copy(array: Array) -> Array:
        align(array, aligned := allocate())
        return aligned

    return view, copy


def _with_aligned_copies(gemm: Gemm, beside: Operand) -> Run | None:
    """Copies the operands that TMA cannot read, if the specialized kernel then more than makes up for that."""
    if beside.machine.is_cpu:
        return None
    views, copies, (_, m, n) = [gemm.a, gemm.b], {}, gemm.c.shape
    for i, (x, uses, own) in enumerate(((gemm.a, n, m), (gemm.b, m, n))):
        if contiguous_axis(x) in ((1, 2) if x.dtype.bytes == 2 else (2,)):
            continue
        if (uses < WORTH_A_COPY and uses < 4 * own) or x.is_empty:
            return None
        views[i], copies[i] = _aligned_copy(x, beside)
        (low, high), copied_bytes = x.byte_range, views[i].byte_range[1]
        if copied_bytes > 2 * (high - low):  # Its rows are tiny, or it repeats its elements.
            return None
    if not (problem := problem_of(views[0], views[1], gemm.c, beside.machine, gemm.promote)):
        return None
    launch = _for_tma(replace(gemm, a=views[0], b=views[1]), problem, beside)

    def run(*values: Array) -> None:
        arrays = list(values)
        for i, copy in copies.items():
            arrays[i] = copy(values[i])
        launch(*arrays)

    return _refusing_overlap(gemm, run)


def _in_parts(gemm: Gemm, splits: int, multiply: Callable[[Gemm], Run], beside: Operand) -> Run:
    """Split-K in two launches. The first leaves each part of each product, and all blocks of the second add them up."""
    batch, m, n = gemm.c.shape
    parts, allocate = _padded(dense(gemm.accumulator, batch * splits, m, n), 2, beside)
    first = multiply(replace(gemm, c=parts, epilogue=dict.fromkeys(gemm.epilogue), statics={}))
    arguments = {"parts": parts, "c": gemm.c, "factor": SCALAR, **gemm.epilogue}
    rows = 1 if m < 4 else 4
    finish = PreparedLaunch("matmuls.parts.finish", gemm.statics | {"SPLITS": splits, "BM": rows}, **arguments)

    def run(a: Array, b: Array, c: Array, factor: float, *epilogue: Array) -> None:
        first(a, b, sums := allocate(), factor, *[None] * len(epilogue))
        finish(sums, c, factor, *epilogue)

    return _refusing_overlap(gemm, run)


def _refusing_overlap(gemm: Gemm, run: Run) -> Run:
    """The launcher's own check misses an operand and a result that no one launch has together."""
    if not gemm.c.address:  # The library allocates it.
        return run

    def checked(a: Array, b: Array, c: Array, *others: Array) -> None:
        left, right, result = (
            view._replace(address=_address_of(x)) if view.device is not None else view
            for view, x in ((gemm.a, a), (gemm.b, b), (gemm.c, c))
        )
        check_apart("a", left, "out", result, {"out"})
        check_apart("b", right, "out", result, {"out"})
        run(a, b, c, *others)

    return checked


def _address_of(array: Array) -> int:
    library = library_of(array)
    assert isinstance(library, DeviceLibrary)
    return library.address_getter()(array)


def _plain(gemm: Gemm, tiling: PlainTiling, beside: Operand) -> Run:
    # A target with no fp8 MMAs gets its operands as `f16` too.
    promote = gemm.promote or (gemm.a.dtype.is_fp8 and not beside.machine.target.has(Feature.FP8_CASTS))

    def launch(gemm: Gemm) -> Run:
        statics = gemm.statics | tiling.statics | {"PROMOTE": promote}
        return PreparedLaunch("matmuls.matmul.plain", statics, **_arguments(gemm))

    return _in_parts(gemm, tiling.splits, launch, beside) if tiling.splits > 1 else launch(gemm)


def _bf16x6(gemm: Gemm, tiling: PlainTiling, beside: Operand) -> Run:
    """The smaller operand is split into its terms first, and the other as it is multiplied."""
    (large, small), swapped = gemm.larger_first, gemm.a_is_smaller
    large, arrange = (large, lambda x: x) if contiguous_axis(large) else _aligned_copy(large, beside)
    terms, allocate = _padded(dense(BF16, 3 * small.shape[0], *small.shape[1:]), 2, beside)
    split = PreparedLaunch("matmuls.bf16x6.split", {}, x=small, terms=terms)
    tile = {"BM": tiling.rows, "BN": tiling.cols, "BK": tiling.depth, "SPLITS": tiling.splits, "SWAPPED": swapped}

    def launch(gemm: Gemm) -> Run:
        arguments = {"a": large, "b": small, "terms": terms, "c": gemm.c, "factor": SCALAR, **gemm.epilogue}
        product = PreparedLaunch("matmuls.bf16x6.product", gemm.statics | tile, **arguments)

        def run(a: Array, b: Array, *others: Array) -> None:
            a, b = (b, a) if swapped else (a, b)
            split(b, found := allocate())
            product(arrange(a), b, found, *others)

        return run

    if tiling.splits > 1:
        return _in_parts(gemm, tiling.splits, launch, beside)
    return _refusing_overlap(gemm, launch(gemm))


def _specialized(gemm: Gemm, problem: MatmulProblem, tiling: Tiling, beside: Operand) -> Run:
    if not 1 <= tiling.splits <= problem.steps:
        raise LaunchError(f"K has {problem.steps} steps, which cannot be split {tiling.splits} ways")
    if min(tiling.rows, tiling.cols, tiling.consumers) < 1 or tiling.band < 0:
        raise LaunchError("`rows`, `cols` and `consumers` must be positive, and `band` at least 0")
    if tiling.pingpong and tiling.consumers != 2:
        raise LaunchError(f"ping-pong takes two consumers, not {tiling.consumers}")
    if tiling.rows % (unit := SLAB * (1 if tiling.pingpong else tiling.consumers)):
        raise LaunchError(f"`rows` must be a multiple of {unit}, as each consumer takes {SLAB} at a time")
    schedule = TileSchedule.of(problem, tiling)
    if schedule.jobs > schedule.whole > 0 and tiling.pair:
        raise LaunchError("a tiling that pairs blocks can split its tiles only if they are less than one wave")
    if schedule.whole:
        return _persistent(gemm, problem, tiling, beside)
    return _in_parts(gemm, tiling.splits, lambda parts: _persistent(parts, problem, tiling, beside), beside)


def _is_read_once(problem: MatmulProblem, own: int, other: int) -> bool:
    """Whether all the blocks that need a line of an operand take it at one time. It then need not displace others."""
    is_narrow = other <= 512 and own >= 4 * other and own * other <= 128 * 128 * problem.num_sms
    return problem.on_lines and problem.batch == 1 and problem.steps >= 32 and (is_narrow or other <= SLAB)


def _persistent(gemm: Gemm, problem: MatmulProblem, tiling: Tiling, beside: Operand) -> Run:
    schedule, smem = TileSchedule.of(problem, tiling), SmemPlan.of(tiling, gemm.c.dtype.bytes, problem.shared_bytes)
    statics = gemm.statics | {
        "BM": tiling.rows,
        "BN": tiling.cols,
        "CONSUMERS": tiling.consumers,
        "PINGPONG": tiling.pingpong,
        "PAIR": int(tiling.pair),
        "STAGES": smem.stages,
        "CHUNK": smem.chunk,
        "BUFFERS": smem.buffers if takes_bulk_stores(gemm.c) else 0,
        "PROMOTE": problem.promote,
        "A_K_MAJOR": problem.a_k_major,
        "B_K_MAJOR": problem.b_k_major,
        "IN_PARTS": not schedule.whole,
        "EVICT_A": _is_read_once(problem, problem.m, problem.n),
        "EVICT_B": _is_read_once(problem, problem.n, problem.m),
        "BATCHED": problem.batch > 1,
    }
    parts = schedule.jobs - schedule.whole if schedule.whole else 0
    partials = dense(gemm.accumulator, parts, tiling.rows, tiling.cols)
    workspace = {"partials": partials if parts else None, "counters": counters.VIEW if parts else None}
    scalars = dict.fromkeys(("blocks", "jobs", "group_m", "whole", "splits"), SCALAR)
    numbers = schedule.clusters * tiling.team, schedule.jobs, schedule.group_m, schedule.whole, tiling.splits
    launch = PreparedLaunch("matmuls.matmul.specialized", statics, **_arguments(gemm), **workspace, **scalars)
    if not parts:
        return lambda *values: launch(*values, None, None, *numbers)
    allocate, current = beside.allocator(partials.dtype, partials.shape), counters.counters_beside(beside)
    return lambda *values: launch(*values, allocate(), current(), *numbers)
