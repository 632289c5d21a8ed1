"""Random kernels give the same values as written, rewritten and in NumPy, and between them reach every rewrite."""

from functools import cache, partial

import pytest
from fuzz import coverage, trials
from fuzz.kernels import random_kernel
from fuzz.loops.kernels import loop_kernel, softmax_kernel
from fuzz.loops.neighbours import neighbours_kernel
from fuzz.loops.scales import scales_kernel
from fuzz.loops.schedules import schedule_kernel
from fuzz.seeds import (
    LOOP_SEEDS,
    MORE_WARPS_SCHEDULES,
    NEIGHBOURS_SEEDS,
    OP_SEEDS,
    REGISTER_PREFETCH_SEEDS,
    SCALES_SEEDS,
    SCHEDULE_SEEDS,
    SOFTMAX_SEEDS,
    TENSOR_MEMORY_SCHEDULES,
    TENSOR_MEMORY_SEEDS,
)

import tilewright as tw

KERNELS = {
    **{f"ops {seed}": partial(random_kernel, seed) for seed in OP_SEEDS},
    **{f"loops {seed}": partial(loop_kernel, seed) for seed in LOOP_SEEDS},
    **{f"loops {seed} on sm_100a": partial(loop_kernel, seed, target="sm_100a") for seed in TENSOR_MEMORY_SEEDS},
    **{f"loops {x} on sm_75": partial(loop_kernel, x, target="sm_75") for x in REGISTER_PREFETCH_SEEDS},
    **{f"schedules {x} on sm_100a": partial(schedule_kernel, x, target="sm_100a") for x in TENSOR_MEMORY_SCHEDULES},
    **{f"schedules {x} on gfx1201": partial(schedule_kernel, x, target="gfx1201") for x in MORE_WARPS_SCHEDULES},
    **{f"softmax {seed}": partial(softmax_kernel, seed) for seed in SOFTMAX_SEEDS},
    **{f"schedules {seed}": partial(schedule_kernel, seed) for seed in SCHEDULE_SEEDS},
    **{f"neighbours {seed}": partial(neighbours_kernel, seed) for seed in NEIGHBOURS_SEEDS},
    **{f"scales {seed}": partial(scales_kernel, seed) for seed in SCALES_SEEDS},
}


@cache
def compared(name):
    """The outcome, and the rewrites that went into the very program whose values were compared."""
    with coverage.recording() as reached:
        return trials.attempt(KERNELS[name](), "simulator"), reached


@pytest.mark.parametrize("name", KERNELS)
def test_as_written_and_rewritten(name):
    outcome, _ = compared(name)
    assert outcome.kind == trials.OK, trials.report(KERNELS[name](), outcome)


@pytest.mark.parametrize("rewrite", sorted(coverage.REWRITES))
def test_some_seed_reaches(rewrite):
    advice = "find one with `fuzz/run.py --reaching`, or extend a generator, and add it to `fuzz/seeds.py`"
    assert any(rewrite in compared(name)[1] for name in KERNELS), f"no seed reaches `{rewrite}`; {advice}"


@pytest.mark.parametrize("value, rewrites", [("n", set()), ("n * n + n * n", {"eliminate_common_scalars"})])
def test_a_pass_that_changes_nothing_is_not_reached(value, rewrites):
    source = f"kernel plain(y: &mut i64[N], n: i64):\n    launch grid=1\n    store(y[n], {value})\n"
    with coverage.recording() as reached:
        assert tw.compile(source, target="sm_90a").plain.build().ir
    assert reached == rewrites
