"""Races and missing waits around tensor memory. Each faulty kernel is one edit away from a right one."""

import numpy as np
from launches import edited, fault_of, marked, ones, run

OVERWRITTEN = """
kernel k(x: &f32[128, 128]) -> (y: f32[128, 128]):
    launch grid=1
    t, read = tmem(f32[128, 128]), mbarriers(1)
    store(t, load(x))
    specialize:
        role reader(warps=8):
            store(y, load(t[:, :]))
            arrive(read)
        role writer(warps=4):
            wait(read, 0)
            store(t.reinterpret(bf16[128, 128])[:, 64 +: 64], 0)
"""


def test_a_write_through_a_reinterpreted_view_races_with_the_readers():
    assert (run(OVERWRITTEN, x=ones(128, 128)) == 1).all()
    source = marked(edited(OVERWRITTEN, ("wait(read, 0)", "pass")), "load(t[:, :]))", "+: 64], 0)")
    fault_of(source, "race", "must `arrive`", x=ones(128, 128))


def test_only_the_columns_that_a_reinterpreted_view_covers_race():
    def reading(start):
        narrow = ("load(t[:, :]))", f"load(t[:, {start} +: 32]))"), ("(y: f32[128, 128])", "(y: f32[128, 32])")
        return edited(OVERWRITTEN, ("wait(read, 0)", "pass"), *narrow)

    assert all((run(reading(start), x=ones(128, 128)) == 1).all() for start in (0, 64))
    fault_of(reading(32), "race", x=ones(128, 128))


PRODUCT = """
kernel k(x: &f16[128, 16]) -> (y: f32[128, 128]):
    launch grid=1
    a, left, acc, done = shared(f16[128, 16]), tmem(f16[128, 16]), tmem(f32[128, 128]), mbarriers(1)
    store(a, load(x))
    tcgen05_copy(left, a)
    tcgen05_mma(left, a.T, acc, use_acc=False)
    tcgen05_mma(a, a.T, acc)
    tcgen05_commit(done)
    wait(done, 0)
    store(y, load(acc))
"""
X = ones(128, 16, dtype=np.float16)


def test_an_mma_follows_a_copy_and_its_own_accumulator_with_no_wait():
    assert (run(PRODUCT, x=X) == 32).all()


def test_a_load_must_wait_for_the_commit():
    source = marked(edited(PRODUCT, ("wait(done, 0)", "pass")), "a.T, acc)", "load(acc))")
    fault_of(source, "race", "a later `tcgen05_commit`", x=X)


def test_a_commit_covers_only_what_came_before_it():
    late = ("    tcgen05_mma(a, a.T, acc)\n", ""), ("    wait(done", "    tcgen05_mma(a, a.T, acc)\n    wait(done")
    fault_of(marked(edited(PRODUCT, *late), "a.T, acc)", "load(acc))"), "race", x=X)


def test_an_operand_cannot_be_overwritten_before_the_wait():
    for line in ("store(a, 0)", "store(left, 0)", "tcgen05_copy(left, a[:, :])"):
        fault_of(marked(edited(PRODUCT, ("    tcgen05_commit", f"    {line}\n    tcgen05_commit")), line), "race", x=X)


def test_mmas_into_overlapping_accumulators_are_not_ordered():
    line = "tcgen05_mma(a, a[0 +: 64, :].T, acc[:, 64 +: 64])"
    fault_of(marked(edited(PRODUCT, ("tcgen05_mma(a, a.T, acc)", line)), line, "use_acc=False)"), "race", x=X)


def test_adding_to_an_accumulator_that_holds_nothing():
    fault_of(marked(edited(PRODUCT, ("use_acc=False", "use_acc=True")), "use_acc=True)"), "uninitialized", x=X)


def test_a_block_cannot_end_with_an_mma_in_flight():
    source = edited(PRODUCT, ("wait(done, 0)", "pass"), ("load(acc))", "0)"))
    fault_of(source, "barrier", "may still be in flight", "the last `tcgen05_commit`", x=X)


def test_a_window_outside_the_buffer():
    line = "load(acc[:, (program_id(0) + 2) * 64 +: 64])"
    fault_of(marked(PRODUCT + f"    {line}\n", line), "bounds", x=X)


PAIR = """
kernel k(x: &f16[128, 16]) -> (y: f32[2, 128, 32]):
    launch grid=2, cluster=2
    a, acc, done = shared(f16[128, 16]), tmem(f32[128, 32]), mbarriers(1)
    store(a, load(x))
    cluster_sync()
    if cluster_rank() == 0:
        tcgen05_mma(a, a[0 +: 16, :].T, acc, use_acc=False, pair=True)
        tcgen05_commit(done, multicast=True)
    wait(done, 0)
    store(y[cluster_rank()], load(acc))
"""


def test_a_pair_needs_both_blocks_operands_and_its_even_block():
    assert (run(PAIR, x=X) == 16).all()
    fault_of(marked(edited(PAIR, ("cluster_sync()", "pass")), "pair=True)", "load(x))"), "race", x=X)
    fault_of(marked(edited(PAIR, ("== 0:", "== 1:")), "pair=True)"), "barrier", "only the even one", x=X)
