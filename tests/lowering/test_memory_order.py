"""No rewrite moves a load above an acquire, or lets an access end after a later release."""

import threading
import time

import numpy as np
import pytest
from backends import emulated, on_gpu, simulated
from cases import Case
from cases.examples import edited, wide
from cases.pipelined import whole_numbers
from compiling import build, lowered, ops_of

import tilewright as tw
from tilewright.lowering.remarks import Rewrite
from tilewright.semantic.ir import ops

TARGETS = ("sm_80", "sm_90a", "sm_100a", "sm_120")
MATMUL = """
kernel k(a: &f16[M, K], b: &f16[K, 64], flags: &mut i32[T]) -> (c: f32[M, 64]):
    launch grid=cdiv(M, 64)
    row, acc = program_id(0) * 64, zeros(f32[64, 64])
    {before}
    for k in range(0, K, 64):
        {inside}
        acc = dot(load(a[row +: 64, k +: 64]), load(b[k +: 64, :]), acc)
    store(c[row +: 64, :], acc)
    {after}
"""
FLAG = "flags[program_id(0)]"
ACQUIRES = {
    "load": f'while atomic_load({FLAG}, order="acquire", scope="system") == 0: pass',
    "exchange": f'while atomic_cas({FLAG}, 1, 2, order="acq_rel") != 1: pass',
}
RELEASES = {
    "store": f'atomic_store({FLAG}, 1, order="release", scope="system")',
    "add": f'atomic_add({FLAG}, 1, order="acq_rel")',
    "in-a-branch": f'if row >= 0: atomic_add({FLAG}, 1, order="release")',
}
BETWEEN = f"""x, y = load(a[row +: 64, k +: 64]), load(b[k +: 64, :])
        {RELEASES["store"]}
        acc = dot(x, y, acc)"""
HANDED_ON = """
kernel k(a: &f16[M, K], b: &f16[K, 64], flags: &mut i32[T], c: &mut f32[M, 64]) -> (copy: f32[M, 64]):
    launch grid=cdiv(M, 64)
    row, acc = program_id(0) * 64, zeros(f32[64, 64])
    for k in range(0, K, 64):
        acc = dot(load(a[row +: 64, k +: 64]), load(b[k +: 64, :]), acc)
    store(c[row +: 64, :], acc)
    if atomic_add(flags[0], 1, order="acq_rel") == cdiv(M, 64) - 1:
        for at in range(0, M, 64):
            store(copy[at +: 64, :], load(c[at +: 64, :]))
"""


def matmul(before="pass", inside="pass", after="pass"):
    return MATMUL.format(before=before, inside=inside, after=after)


def applied(found):
    return {remark.applied for remark in found.remarks}


def says(found, words):
    return any(words in remark.text for remark in found.remarks)


@pytest.mark.parametrize("target", ["sm_90a", "sm_100a"])
@pytest.mark.parametrize("release", RELEASES)
def test_a_store_before_a_release_is_not_left_to_tma(release, target):
    found = lowered(matmul(after=RELEASES[release]), target=target)
    assert not ops_of(ops.TmaStore, found.program.body) and says(found, "a release must wait for it")
    assert Rewrite.TMA_LOAD in applied(found)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("acquire", ACQUIRES)
def test_loads_after_an_acquire_stay_behind_it(acquire, target):
    found = lowered(matmul(before=ACQUIRES[acquire]), target=target)
    assert not ops_of(ops.Specialize, found.program.body) and Rewrite.PREFETCH in applied(found)
    assert isinstance(ops_of((ops.Atomic, ops.CopyAsync), found.program.body)[0], ops.Atomic)


@pytest.mark.parametrize("target", TARGETS)
def test_a_loop_that_acquires_loads_nothing_ahead(target):
    found = lowered(matmul(inside=ACQUIRES["load"]), target=target)
    assert not ops_of((ops.TmaLoad, ops.CopyAsync), found.program.body) and says(found, "must wait for an acquire")


def test_relaxed_atomics_cost_no_rewrite():
    relaxed = f'atomic_add({FLAG}, 1, order="relaxed")'
    assert {Rewrite.TMA_LOAD, Rewrite.TMA_STORE} <= applied(lowered(matmul(relaxed, relaxed, relaxed)))


@pytest.mark.parametrize(
    "edits",
    [
        {"b: &f16[K, 64],": "b: &f16[K, 64], depth: &i32[1],", "range(0, K, 64)": "range(0, load(depth[0]), 64)"},
        {"acc = dot(load(a[row +: 64, k +: 64]), load(b[k +: 64, :]), acc)": BETWEEN},
    ],
    ids=["a bound", "an operand"],
)
def test_no_load_of_a_producer_outlasts_a_release(edits):
    found = lowered(edited(matmul(after=RELEASES["store"]), edits))
    assert not ops_of(ops.Specialize, found.program.body)
    assert says(found, "not moved to a producer: a release must wait for it")


def test_blocks_that_spin_are_not_paired():
    shapes = {"a": np.zeros((256, 136), np.float16), "b": np.zeros((136, 64), np.float16)}

    def rewrites(after):
        deeper = matmul(after=after).replace("k +: 64", "k +: 128").replace("K, 64):", "K, 128):")
        return applied(lowered(deeper, **shapes, flags=np.zeros(4, np.int32)))

    assert Rewrite.MULTICAST in rewrites("pass") - rewrites(f"while atomic_load({FLAG}) == 0: pass")


def test_every_thread_has_read_a_tensor_before_one_of_them_releases():
    source = f"""
    kernel k(x: &f32[N], flags: &mut i32[T]) -> (y: f32[128]):
        launch grid=1
        seen = load(x[0 +: 128])
        {RELEASES["store"]}
        store(y, seen)
    """
    kinds = (ops.Load, ops.RoleBarrier, ops.Atomic)
    assert tuple(map(type, ops_of(kinds, lowered(source).program.body)))[:3] == kinds


def test_the_cpu_reads_a_tensor_before_it_lets_another_thread_write_it():
    kernel = tw.compile("""
kernel k(x: &f32[128], flags: &mut i32[2]) -> (y: f32[128]):
    launch grid=1
    seen = load(x)
    atomic_store(flags[0], 1, order="release", scope="system")
    while atomic_load(flags[1], order="acquire", scope="system") == 0: pass
    store(y, seen)
""").k
    x, flags = np.ones(128, np.float32), np.zeros(2, np.int32)

    def overwrite():
        while not flags[0]:
            time.sleep(0.01)
        x[:], flags[1] = 2, 1

    threading.Thread(target=overwrite, daemon=True).start()
    assert (kernel(x, flags) == 1).all()


@pytest.mark.parametrize("atomic", [ACQUIRES["load"], RELEASES["store"]], ids=["acquire", "release"])
def test_a_tensor_is_not_read_as_constant_beside_an_atomic_with_an_order(atomic):
    source = """
    kernel k(x: &f32[N], flags: &mut i32[T]) -> (y: f32[128]):
        launch grid=1
        {}
        store(y, load(x[0 +: 128]))
    """
    assert ".nc" in build(source.format("pass")).ptx and ".nc" not in build(source.format(atomic)).ptx


def test_a_proxy_fence_stands_between_an_acquire_and_the_users_tma_load():
    source = f"""
    kernel k(x: &f32[N, 32], flags: &mut i32[T]) -> (y: f32[32, 32]):
        launch grid=1
        tile, bar = shared(f32[32, 32]), mbarriers(1)[0]
        {ACQUIRES["load"]}
        expect(bar, tile.bytes)
        tma_load(tile, x[0 +: 32, :], bar)
        wait(bar, 0)
        store(y, load(tile))
    """
    acquire, fence, *_, copy = ops_of((ops.Atomic, ops.ProxyFence, ops.TmaLoad), lowered(source).program.body)
    assert isinstance(acquire, ops.Atomic) and fence.global_too and isinstance(copy, ops.TmaLoad)


@pytest.mark.parametrize("run", [simulated, emulated, pytest.param(on_gpu, marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    "source",
    [matmul(before=ACQUIRES["load"], after=RELEASES["add"]), matmul(inside=ACQUIRES["load"]), HANDED_ON],
    ids=["around", "inside", "handed-on"],
)
def test_the_values(source, run):
    def inputs(rng):
        given = {"a": whole_numbers(rng, (130, 192)), "b": whole_numbers(rng, (192, 64))}
        if source is HANDED_ON:
            return given | {"flags": np.zeros(1, np.int32), "c": np.zeros((130, 64), np.float32)}
        return given | {"flags": np.ones(3, np.int32)}

    Case("ordered", source, inputs, lambda a, b, **rest: wide(a) @ wide(b)).check(run)
