"""Errors between the user's blocks are found however the compiler packs them, and are reported in the user's terms."""

from contextlib import suppress
from functools import cache

import numpy as np
import pytest
from launches import edited, ones, plan_of

import tilewright as tw
from tilewright.semantic.ir import ops
from tilewright.simulator.checks.slicing import slice_accesses

# The two blocks of a row each multiply half of the depth, and then `ENDING` combines their accumulators.
SPLIT = """
kernel k(a: &f16[M, K], b: &f16[K, 64], flags: &mut i32[F]) -> (c: f32[M, 64] = 0):
    launch grid=(cdiv(M, 64), 2), warps=4
    row, acc = program_id(0) * 64, zeros(f32[64, 64])
    for k in range(program_id(1) * 64, K, 128):
        acc = dot(load(a[row +: 64, k +: 64]), load(b[k +: 64, :]), acc)
    out, flag = c[row +: 64, :], flags[program_id(0)]
    ENDING
"""
UPDATE = "store(out, load(out) + acc)"
LOCKED = f"""while atomic_cas(flag, 0, 1, order="acquire", scope=SCOPE) != 0:
        pass
    {UPDATE}
    atomic_store(flag, 0, order="release", scope=SCOPE)"""
IN_TURN = f"""while atomic_load(flag, order="acquire") != program_id(1):
        pass
    {UPDATE}
    atomic_add(flag, 1, order="release")"""
PAIRED = """
kernel k(a: &f16[M, K], b: &f16[K, N], flags: &mut i32[1]) -> (c: f32[M, N], last: i64[1]):
    launch grid=(cdiv(M, 128), cdiv(N, 256)), warps=8
    row, col, acc = program_id(0) * 128, program_id(1) * 256, zeros(f32[128, 256])
    for k in range(0, K, 64):
        acc = dot(load(a[row +: 128, k +: 64]), load(b[k +: 64, col +: 256]), acc)
    store(c[row +: 128, col +: 256], acc)
    atomic_store(last[0], row)
    if atomic_add(flags[0], 1, order="acq_rel", scope="cluster") == 1:
        store(last[0], -1)
"""
each_target = pytest.mark.parametrize("target", ["sm_80", "sm_90a", "sm_100a", "sm_120"])
ROWS = (64, 192, 512)


@cache
def kernel_of(ending, target):
    return tw.compile(edited(SPLIT, ("ENDING", ending)), target=target).k


def arguments(rows):
    return ones(rows, 256, dtype=np.float16), ones(256, 64, dtype=np.float16), np.zeros(16, np.int32)


@each_target
@pytest.mark.parametrize(
    ("ending", "kind"),
    [(UPDATE, "race"), (LOCKED.replace("SCOPE", '"block"'), "race"), (IN_TURN, "deadlock")],
    ids=["no atomics", "a lock of block scope", "a wait for another block"],
)
def test_an_error_between_blocks_is_found_at_every_size(ending, kind, target):
    for rows in ROWS if kind == "race" else ROWS[-1:]:
        with pytest.raises(tw.SimulationError, match=r"block \(\d+, 1, 0\)") as caught:
            kernel_of(ending, target).simulate(*arguments(rows))
        assert caught.value.kind == kind


@each_target
@pytest.mark.parametrize("ending", ["atomic_add(out, acc)", LOCKED.replace("SCOPE", '"gpu"')], ids=["atomic", "lock"])
def test_blocks_that_are_ordered_pass_and_write_once(ending, target):
    c = np.empty((192, 64), np.float32)
    kernel_of(ending, target).simulate(*arguments(192), c=c)
    assert (c == 256).all()


@pytest.mark.parametrize(
    "ending",
    [
        "store(c[row + 64 * (max(acc) != 128).to(i64) * program_id(1) +: 64, :], acc)",
        "store(flags[2 * program_id(0) + program_id(1)], 1)\n"
        "    if load(flags[2 * program_id(0) + program_id(1)]) == 1:\n        store(out, acc)",
        "if sum(acc) > 0:\n        store(out, acc)",
    ],
    ids=["an address from the accumulators", "a branch on a written tensor", "a branch on the accumulators"],
)
def test_a_race_that_depends_on_values_is_found(ending):
    kernel = kernel_of(ending, "sm_90a")
    assert kernel.build(*arguments(256)).lowered.program.blocks_per_sm
    with pytest.raises(tw.SimulationError, match=r"on `c\[.* races with"):
        kernel.simulate(*arguments(256))


def test_a_race_through_a_second_name_for_the_result_is_found():
    ending = """if program_id(1) == 0:
        store(out, acc)
    else:
        store(e[row +: 64, :], load(d[row +: 64, :]))"""
    source = edited(SPLIT, ("ENDING", ending), ("flags: &mut", "d: &f32[M, 64], e: &mut f32[M, 64], flags: &mut"))
    kernel, (a, b, flags), c = tw.compile(source, target="sm_90a").k, arguments(256), ones(256, 64)
    kernel.simulate(a, b, c.copy(), c.copy(), flags, c=c)
    with pytest.raises(tw.SimulationError, match=r"on `d\[.* races with"):
        kernel.simulate(a, b, c, c.copy(), flags, c=c)


def test_the_check_of_the_users_blocks_repeats_no_arithmetic():
    program = plan_of(kernel_of(UPDATE, "sm_90a"), dict(zip(("a", "b", "flags"), arguments(64)))).program
    kept = [type(op) for op in slice_accesses(program, {"c": 0, "flags": 1}).body.walk()]
    assert [kept.count(kind) for kind in (ops.Dot, ops.Load, ops.Store)] == [0, 1, 1]


def test_blocks_that_share_a_cluster_only_by_pairing_are_not_in_its_scope():
    kernel = tw.compile(PAIRED, target="sm_100a").k
    a, b, flags = ones(256, 72, dtype=np.float16), ones(72, 256, dtype=np.float16), np.zeros(1, np.int32)
    assert kernel.build(a, b, flags).lowered.program.cluster_size == 2
    with pytest.raises(tw.SimulationError, match="races with"):
        kernel.simulate(a, b, flags)


@pytest.mark.parametrize("ending", [UPDATE, "atomic_add(out, acc)"], ids=["failing", "passing"])
def test_each_block_prints_once(ending, capsys):
    with suppress(tw.SimulationError):
        kernel_of(f'print("here")\n    {ending}', "sm_90a").simulate(*arguments(64))
    assert capsys.readouterr().out.count("here") == 2


def test_the_kernel_is_persistent_where_these_tests_rely_on_it():
    for target in ("sm_90a", "sm_100a"):
        for ending in (UPDATE, LOCKED.replace("SCOPE", '"block"'), IN_TURN):
            assert kernel_of(ending, target).build(*arguments(512)).lowered.program.blocks_per_sm


@pytest.mark.parametrize(("ending", "name"), [(UPDATE, "block (0, 1, 0)"), ("atomic_add(out, acc)", "producer 0")])
def test_the_trace_is_of_the_run_that_failed_or_else_of_the_rewritten_kernel(ending, name):
    kernel, trace = kernel_of(ending, "sm_90a"), []
    try:
        kernel.run_on_host(kernel.header.classify(arguments(64), {}), checks=True, trace=trace)
    except tw.SimulationError:
        assert ending == UPDATE
    names = [event["args"]["name"] for event in trace if event["ph"] == "M"]
    assert name in names and sum(x.startswith("block") for x in names) == 2
