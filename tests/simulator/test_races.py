import numpy as np
import pytest
from cases import explicit
from launches import edited, fault_of, marked, ones, run

RING = explicit.RING.replace(" - SKIP", "")
OPERANDS = {"a": ones(64, 320, dtype=np.float16), "b": ones(64, 320, dtype=np.float16)}

SHARED_BY_TWO = """
kernel k(x: &f32[R, 32, 32]) -> (y: f32[2, R, 32, 32]):
    launch grid=1
    stage, filled, drained = shared(f32[32, 32]), mbarriers(1), mbarriers(1, count=1)
    specialize:
        role producer():
            for r in range(R):
                wait(drained[0], (r + 1) % 2)
                expect(filled[0], stage.bytes)
                tma_load(stage, x[r, :, :], filled[0])  # <-
        role consumer(warps=4, copies=2):
            for r in range(R):
                wait(filled[0], r % 2)
                tile = load(stage)  # <-
                store(y[role_id(), r, :, :], tile)
                if WHO:
                    arrive(drained[0])
"""


@pytest.mark.parametrize("who", ["role_id() == 0", "role_id() == 1", "True"])
def test_refilling_when_only_one_of_two_warpgroups_is_done(who):
    source = edited(SHARED_BY_TWO, ("WHO", who))
    fault_of(source, "race", "`stage[:, :]`", "role `producer`", "role `consumer` (copy", "r = 1", x=ones(3, 32, 32))


def test_refilling_when_both_are_done():
    source = edited(SHARED_BY_TWO, ("WHO", "True"), ("count=1", "count=2"))
    assert run(source, x=ones(3, 32, 32)).all()


def test_releasing_a_stage_before_its_mma_is_done():
    wait, arrive = " " * 16 + "wgmma_wait(0)\n", " " * 16 + "arrive(drained[s])\n"
    source = marked(
        edited(RING, (wait + arrive, arrive + wait)), "b_ring[s].T, acc)", "a[:, step * 64 +: 64], filled[s])"
    )
    fault_of(source, "race", "`a_ring[0, :, :]`", "step = 2", "step = 0", "wgmma_wait", **OPERANDS)


OWN_WORK = """
kernel k(x: &f16[64, 64]) -> (y: f16[64, 64], z: f32[64, 64] = 0):
    launch grid=1
    tile, bar = shared(f16[64, 64]), mbarriers(1)
    store(tile, load(x[:, :]))
    START  # <-
    EARLY  # <-
    FINISH
    store(y[:, :], load(tile))
"""
LOAD, STORE = "store(z[:, :], load(tile))", "store(tile, load(x[:, :]))"
TMA_LOAD = "expect(bar[0], tile.bytes)\n    tma_load(tile, x[:, :], bar[0])"
COPY, TMA_STORE = "copy_async(tile, x[:, :])", "tma_store(y[:, :], tile)"


@pytest.mark.parametrize(
    ("start", "early", "finish", "missing"),
    [
        (TMA_LOAD, LOAD, "wait(bar[0], 0)", "`wait(bar[0], 0)`"),
        (TMA_LOAD, STORE, "wait(bar[0], 0)", "`wait(bar[0], 0)`"),
        (COPY, LOAD, "copy_commit()\n    copy_wait(0)", "copy_wait"),
        (COPY, LOAD, "copy_arrive(bar[0])\n    wait(bar[0], 0)", "copy_arrive"),
        (COPY, "copy_wait(0)\n    " + LOAD, "copy_commit()\n    copy_wait(0)", "copy_commit"),
        (TMA_STORE, STORE, "tma_store_wait(0, done=True)", "tma_store_wait"),
        (
            TMA_STORE,
            "tma_store_wait(0)\n    store(z[:, :], load(y[:, :]))",
            "tma_store_wait(0, done=True)",
            "done=True",
        ),
        ("acc = wgmma(tile, tile.T)", STORE, "wgmma_wait(0)\n    store(z[:, :], acc)", "wgmma_wait"),
    ],
)
def test_a_role_races_with_its_own_asynchronous_work(start, early, finish, missing):
    x = ones(64, 64, dtype=np.float16)
    fault_of(edited(OWN_WORK, ("START", start), ("EARLY", early), ("FINISH", finish)), "race", missing, x=x)
    assert run(edited(OWN_WORK, ("START", start), ("EARLY", finish), ("FINISH", early)), x=x)[0].all()


TWO_ROLES = """
kernel k(x: &f32[64]) -> (y: f32[64] = 0):
    launch grid=1
    box = shared(f32[64])
    specialize:
        role first():
            FIRST  # <-
        role second(warps=4):
            SECOND  # <-
"""


def two_roles(first, second):
    return edited(TWO_ROLES, ("FIRST", first), ("SECOND", second))


@pytest.mark.parametrize("order", [1, -1])
def test_a_race_is_found_whichever_side_runs_first(order):
    accesses = ["store(box, load(x[:]))", "store(y[:], load(box))"][::order]
    fault_of(two_roles(*accesses), "race", "must `arrive`", x=ones(64))


@pytest.mark.parametrize(
    ("window", "races"),
    [
        ("box[32 +: 32], 1.0", False),
        ("box[31 +: 32], 1.0", True),
        ("box[arange(32) + 32], 1.0", False),
        ("box[arange(16) * 3 + 16], 1.0", True),
        ("box, 1.0, mask=arange(64) >= 32", False),
        ("box, 1.0, mask=arange(64) >= 31", True),
        ("reshape(box, [2, 32])[1], 1.0", False),
        ("reinterpret(box, u8[256])[128 +: 16], 1", False),
        ("reinterpret(box, u8[256])[127 +: 16], 1", True),
    ],
)
def test_only_the_elements_that_overlap_race(window, races):
    source = two_roles("store(box[0 +: 32], 2.0)", f"store({window})")
    if races:
        fault_of(source, "race", "`box[0 +: 32]`", x=ones(64))
    else:
        assert not run(source, x=ones(64)).any()


def test_roles_race_on_global_memory_too():
    fault_of(two_roles("store(y[0], 1.0)", "store(y[:], load(x[:]))"), "race", "`y[0]`", x=ones(64))


def test_the_start_and_end_of_roles_order_accesses():
    source = two_roles("store(box[0 +: 32], load(y[0 +: 32]))", "store(box[32 +: 32], 2.0)")
    source = (
        edited(source, ("    specialize", "    store(y[:], load(x[:]))\n    specialize"))
        + "    store(y[:], load(box))\n"
    )
    assert run(source, x=ones(64)).tolist() == [1] * 32 + [2] * 32


def test_a_peer_buffer_needs_a_sync():
    source = marked(edited(explicit.PEER_READ, ("    cluster_sync()\n", "")), "load(x[program_id(0), :]))", "% 4)))")
    fault_of(source, "race", "cluster_sync", x=ones(4, 128))


def test_a_multicast_may_not_overwrite_what_a_peer_still_reads():
    with_sync = "load(whole))\n        cluster_sync()\n"
    source = marked(edited(explicit.MULTICAST, (with_sync, "load(whole))\n")), "multicast=15)")
    fault_of(source, "race", "`whole[", x=ones(2, 32, 32))


BLOCKS = """
kernel k(x: &mut f32[2]):
    launch grid=2
    if program_id(0) == 0:
        FIRST  # <-
    else:
        SECOND  # <-
"""
ACCESSES = {
    "read": "print(load(x[0]))",
    "write": "store(x[0], 2.0)",
    "atomic read": "print(atomic_load(x[0]))",
    "atomic write": "atomic_add(x[0], 2.0)",
}


@pytest.mark.parametrize("first", ACCESSES)
@pytest.mark.parametrize("second", ACCESSES)
def test_blocks_race_unless_both_read_or_both_are_atomic(first, second):
    source = edited(BLOCKS, ("FIRST", ACCESSES[first]), ("SECOND", ACCESSES[second]))
    if any(word in first and word in second for word in ("read", "atomic")):
        assert run(source, x=ones(2)) == ()
    else:
        fault_of(source, "race", "block 0", "block 1", "blocks are unordered", x=ones(2))
        assert run(source, checks=False, x=ones(2)) == ()


def test_two_names_for_one_tensor_share_their_history():
    source = """
kernel k(x: &f32[2], y: &mut f32[2]):
    launch grid=2
    store(y[program_id(0)], load(x[SOURCE]) + 1)  # <-
"""
    both = ones(2)
    run(edited(source, ("SOURCE", "program_id(0)")), x=both, y=both)
    assert both.tolist() == [2, 2]
    fault_of(edited(source, ("SOURCE", "0")), "race", "`x[0]`", "`y[0]`", x=both, y=both)


@pytest.mark.parametrize("order", ['"relaxed"', '"acquire"', '"release"', '"acq_rel", scope="block"'])
def test_the_last_block_needs_release_and_acquire_across_the_gpu(order):
    source = marked(edited(explicit.LAST_BLOCK, ('"acq_rel"', order)), "* 2)", "axis=0))")
    fault_of(source, "race", "`parts[", x=ones(8, 256))


@pytest.mark.parametrize("order", ["acquire", "release"])
def test_a_lock_needs_both_orders(order):
    fault_of(marked(edited(explicit.LOCK, (order, "relaxed")), "+ part)"), "race", x=ones(3, 256))


def test_a_buffer_in_a_loop_is_new_each_time():
    source = """
kernel k(x: &f32[32, 32]) -> (y: f32[R, 32, 32]):
    launch grid=1
    for r in range(R):
        part = shared(f32[32, 32])  # <-
        store(part, load(x[:, :]))
        tma_store(y[r, :, :], part)  # <-
""".replace("R", "2")
    fault_of(source, "race", "`part` is allocated again", "tma_store_wait", x=ones(32, 32))
    source = source.replace("  # <-", "") + "        tma_store_wait(0)\n"
    assert run(source, x=ones(32, 32)).all()
    only_first = edited(source, ("store(part, load(x[:, :]))", "store(part, load(x[:, :]), mask=r == 0)"))
    fault_of(marked(only_first, ", part)"), "uninitialized", "r = 1", x=ones(32, 32))
