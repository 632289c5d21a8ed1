"""A block may wait for blocks that drew an earlier ticket. The kernels are those of docs/scans.md."""

import re
from dataclasses import replace
from functools import partial

import backends
import numpy as np
import pytest
from cases import EXAMPLES, Case, example

import tilewright as tw
from tilewright.lowering.remarks import Rewrite

PAGE = (EXAMPLES.parent / "docs" / "scans.md").read_text()


def running(a, x):
    h = x.astype(np.float64)
    for t in range(1, len(h)):
        h[t] += a[t] * h[t - 1]
    return h


def summing(count, **statics):
    def inputs(rng):
        return {"x": rng.integers(-1000, 1000, count, np.int32)}

    return Case("sum", example("applications/prefix_sum"), inputs, lambda x: x.cumsum(), statics)


def recurring(count):
    def inputs(rng):
        return dict(zip("ax", rng.random((2, count, 32), np.float32)))

    return Case("recurrence", re.search(r'(?s)compile\("""(.*?)"""', PAGE)[1], inputs, running, {"BT": 16}, rtol=1e-5)


SUM, RECURRENCE = summing(300, BLOCK=64, WARPS=1, LOOK=2), recurring(70)
LONG = [summing(1_000_003, BLOCK=64, WARPS=1), recurring(100_003)]
each = partial(pytest.mark.parametrize, "case", ids=lambda case: case.name)


def test_the_page_shows_the_example():
    assert f"```tile\n{SUM.source}```" in PAGE


@each([SUM, RECURRENCE])
@pytest.mark.parametrize("run", [backends.simulated_both_ways, backends.emulated])
def test_the_pattern_is_accepted(case, run):
    case.check(run)


@each(LONG)
@pytest.mark.parametrize("run", [backends.native, pytest.param(backends.on_gpu, marks=pytest.mark.gpu)])
def test_it_ends_with_far_more_blocks_than_run_at_once(case, run):
    case.check(run)


TICKET = "atomic_add(ticket[0], 1).to(i64)"


@pytest.mark.parametrize(
    ("case", "right", "wrong", "kind", "phrase"),
    [
        (SUM, TICKET, "program_id(0)", "deadlock", "earlier ticket"),
        (RECURRENCE, TICKET, "program_id(0)", "deadlock", "the last block starts first"),
        (RECURRENCE, TICKET, f"chunks - 1 - {TICKET}", "deadlock", "earlier ticket"),
        (SUM, "ticket: i32[1] = 0", "ticket: i32[1]", "uninitialized", "`= 0`"),
        (SUM, "BLOCK)] = 0", "BLOCK)]", "uninitialized", "`state"),
        (RECURRENCE, "[chunks] = 0", "[chunks]", "uninitialized", "`ready"),
        (RECURRENCE, "[chunks] = 0", "[chunks] = 1", "race", "`ends"),
        (RECURRENCE, ', order="acquire"', "", "race", "`ends"),
        (RECURRENCE, ', order="release"', "", "race", "`ends"),
        (RECURRENCE, '"release"', '"release", scope="block"', "race", ""),
        (RECURRENCE, "while atomic_load", "if atomic_load", "race", "`ends"),
        (SUM, "atomic_load(", "load(", "race", "`state"),
    ],
    ids=lambda x: getattr(x, "name", x),
)
@pytest.mark.parametrize("way", ["simulate", "simulate_as_written"])
def test_each_mistake_is_reported(case, right, wrong, kind, phrase, way):
    assert case.source.count(right) == 1
    (kernel,) = tw.compile(case.source.replace(right, wrong))
    with pytest.raises(tw.SimulationError) as caught:
        getattr(kernel, way)(**case.arguments(), **case.statics)
    assert caught.value.kind == kind and phrase in str(caught.value), caught.value


CHAINED = """
kernel chained(a: &f16[M, K], b: &f16[K, 128], lengths: &i32[B]) -> (c: f32[M, 128], total: f32[64, 128] = 0):
    launch grid=B
    scratch ticket: i32[1] = 0
    scratch turn: i32[1] = 0
    mine = atomic_add(ticket[0], 1)
    row = program_id(0) * 64
    acc = zeros(f32[64, 128])
    for k in range(0, LENGTH, 64):
        acc = dot(load(a[row +: 64, k +: 64]), load(b[k +: 64, :]), acc)
    store(c[row +: 64, :], acc)
    while atomic_load(turn[0]) != mine:
        pass
    atomic_add(total, acc)
    atomic_store(turn[0], mine + 1)
"""
STALLING = {Rewrite.COARSENING, Rewrite.MULTICAST, Rewrite.PAIRED_MMAS, Rewrite.OVERSUBSCRIPTION}


@pytest.mark.parametrize("target", ["sm_90a", "sm_100a"])
@pytest.mark.parametrize("length", ["K", "load(lengths[program_id(0)])"])
@pytest.mark.filterwarnings("ignore::tilewright.CompileWarning")
def test_a_persistent_kernel_keeps_the_order_of_its_tickets(target, length):
    """Rows that straddle cache lines invite multicast, and lengths from a tensor invite spare blocks."""
    source, blocks, rng = CHAINED.replace("LENGTH", length), 18, np.random.default_rng(0)
    a, b = (rng.integers(-2, 3, shape).astype(np.float16) for shape in ((64 * blocks, 136), (136, 128)))
    arguments = {"a": a, "b": b, "lengths": np.full(blocks, 136, np.int32)}
    c = a.astype(np.float32) @ b.astype(np.float32)
    case = Case("chained", source, lambda rng: arguments, lambda **_: (c, c.reshape(blocks, 64, 128).sum(0)))
    plan = backends.plan_of(case, arguments, target)
    lowered = plan.build().lowered
    applied = {remark.applied for remark in lowered.remarks}
    assert Rewrite.PRODUCER in applied and not applied & STALLING
    assert length != "K" or any("spins on an atomic" in remark.text for remark in lowered.remarks)
    assert plan.launched_grid(lowered.interface)[0] < blocks
    case.check(partial(backends.simulated, target=target))
    unordered = replace(case, source=source.replace("while atomic_load(turn[0]) != mine", "if mine > 0"))
    invited = {remark.applied for remark in backends.plan_of(unordered, arguments, target).build().lowered.remarks}
    assert invited & STALLING or target == "sm_100a", "without the wait, the rewrites apply"
