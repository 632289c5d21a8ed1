"""Views, aliases and atomics against NumPy, and the errors of a single access."""

import numpy as np
import pytest
from launches import edited, fault_of, ones, run

X = np.arange(1, 61, dtype=np.float32).reshape(6, 10)
WINDOW = """
kernel k(x: &f32[M, N], i: i64, j: i64, low: i64, high: i64) -> (seen: f32[8, 4], y: f32[M, N] = 0):
    launch grid=1
    store(seen[:, :], load(x[:, low:high][i +: 4, COLUMNS].T, other=-1, mask=MASK))
    store(y[:, low:high][i +: 4, COLUMNS].T, load(seen[:, :]), mask=MASK)
"""


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("columns", ["j +: 8", "j + arange(8)"])
def test_windows_and_gathers_at_every_edge(columns, masked):
    source = edited(WINDOW, ("COLUMNS", columns), ("MASK", "arange(8)[:, None] != 2" if masked else "None"))
    x = np.ascontiguousarray(X[::-1].T).T[::-1]
    for i, j, low, high in [(1, 1, 0, 10), (-2, -3, 0, 10), (4, 5, 0, 10), (9, 0, 0, 10), (0, -1, 2, 7), (0, 0, 5, 3)]:
        seen, y = np.full((8, 4), -1.0), np.zeros_like(X)
        for row, column in np.ndindex(4, 8):
            if 0 <= i + row < 6 and low <= low + j + column < high and not (masked and column == 2):
                seen[column, row] = y[i + row, low + j + column] = X[i + row, low + j + column]
        found = run(source, x=x, i=i, j=j, low=low, high=high)
        assert np.array_equal(found[0], seen) and np.array_equal(found[1], y), (i, j, low, high)


def test_scalars_in_and_out_of_bounds():
    source = """
kernel k(x: &f32[M, N]) -> (y: f32[3] = 9):
    launch grid=1
    store(y[0], load(x[1, 2]))
    store(y[1], load(x[M, 2], other=-1))
    store(y[2], atomic_add(y[N], 1))
    store(y[N], 5)
"""
    assert run(source, x=X).tolist() == [13, -1, 0]


def test_an_alias_shares_bytes_in_row_major_order():
    source = """
kernel k(x: &f32[2, 4, 8]) -> (y: u16[2, 32], z: f32[2, 4, 8]):
    launch grid=1
    box = shared(f32[2, 4, 8])
    store(box, load(x[:, :, :]))
    halves = reinterpret(box[program_id(0) + 1], u16[2, 32])
    store(y[:, :], load(halves))
    store(halves[1], 0)
    store(z[:, :, :], load(box))
"""
    x = np.random.default_rng(0).random((2, 4, 8), np.float32)
    y, z = run(source, x=x)
    assert np.array_equal(y, x[1].view(np.uint16).reshape(2, 32))
    x[1, 2:] = 0
    assert np.array_equal(z, x)


def test_an_alias_with_a_layout_sees_the_swizzle():
    source = """
kernel k(x: &i32[8, 8]) -> (y: i32[8, 8]):
    launch grid=1
    box = shared(i32[8, 8], layout=swizzled(1, 1, 8, [1, 0]))
    store(box, load(x[:, :]))
    store(y[:, :], load(reinterpret(box, i32[8, 8], layout=swizzled(1, 1, 1, [1, 0]))))
"""
    rows, columns = np.indices((8, 8))
    assert np.array_equal(run(source, x=(8 * rows + columns).astype(np.int32)), 8 * rows + (columns ^ rows))


def test_each_copy_of_a_role_has_its_own_buffer():
    source = """
kernel k() -> (y: i64[2, 32]):
    launch grid=1
    specialize:
        role each(warps=4, copies=2):
            box = shared(i64[32])
            store(box, role_id())
            store(y[role_id(), :], load(box))
"""
    assert run(source).tolist() == [[0] * 32, [1] * 32]


@pytest.mark.parametrize("dtype", ["i32", "f32", "f16"])
def test_every_duplicate_atomic_applies_and_sees_a_different_old_value(dtype):
    source = f"""
kernel k(at: &i32[64]) -> (old: {dtype}[64], totals: {dtype}[5] = 10):
    launch grid=1
    store(old[:], atomic_add(totals[load(at[:])], 2))
"""
    at = np.random.default_rng(0).integers(-1, 6, 64).astype(np.int32)
    old, totals = run(source, at=at)
    for slot in range(5):
        assert sorted(old[at == slot]) + [totals[slot]] == list(range(10, 12 + 2 * (at == slot).sum(), 2))
    assert not old[(at < 0) | (at > 4)].any()


def test_one_of_several_compare_and_swaps_wins():
    source = """
kernel k() -> (old: i32[32], slot: i32[1] = 0):
    launch grid=1
    store(old[:], atomic_cas(slot[arange(32) * 0], 0, arange(32) + 1))
"""
    old, (winner,) = run(source)
    assert np.flatnonzero(old == 0).tolist() == [winner - 1] and set(old) == {0, winner}


def test_only_global_atomics_flush_denormals():
    source = """
kernel k(tiny: f32) -> (y: f32[2] = 0):
    launch grid=1
    box = shared(f32[1])
    store(box[0], 0)
    atomic_add(box[0], tiny)
    atomic_add(y[0], tiny)
    store(y[1], load(box[0]))
"""
    assert run(source, tiny=2.0**-140).tolist() == [0, 2.0**-140]


BUFFER = """
kernel k(i: i64) -> (y: f32[16] = 0):
    launch grid=2, cluster=2
    box, bars = shared(f32[2, 32]), mbarriers(2)
    store(box[0], 1)
    LINE  # <-
"""


@pytest.mark.parametrize("checks", [True, False])
@pytest.mark.parametrize(
    ("line", "phrase"),
    [
        ("store(box[i], 1)", "`box[2, :]` reaches outside a buffer of shape [2, 32]"),
        ("store(box[0, 1 - i +: 16], 1)", "`box[0, -1 +: 16]`"),
        ("store(box[0, arange(32) + i], 1)", "at [0, 32]"),
        ("store(reinterpret(box[i], i32[32]), 1)", "`box[2, :]`"),
        ("arrive(bars[i])", "`bars[2]` is outside a row of 2 barriers"),
        ("arrive(peer(bars[0], i))", "no rank 2 in a cluster of 2"),
    ],
)
def test_outside_a_buffer(line, phrase, checks):
    fault_of(edited(BUFFER, ("LINE", line)), "bounds", phrase, checks=checks, i=2)


def test_a_mask_keeps_an_access_inside_a_buffer():
    assert not run(edited(BUFFER, ("LINE", "store(box[0, i +: 32], 1, mask=arange(32) < 30)")), i=2).any()


@pytest.mark.parametrize("line", ["print(load(box[1]))", "print(load(box[:, 0]))", "atomic_add(box[1, i], 1)"])
def test_reading_what_nothing_wrote(line):
    fault_of(edited(BUFFER, ("LINE", line)), "uninitialized", "`box[", "nothing has written", i=2)


def test_reading_a_result_before_it_is_written():
    source = "kernel k() -> (y: f32[16]):\n    launch grid=1\n    store(y[:], load(y[:]) + 1)  # <-\n"
    fault_of(source, "uninitialized", "`y[:]`", "`= 0`")


def test_a_result_left_unwritten():
    source = """
kernel k(x: &f32[N]) -> (y: f32[N]):  # <-
    launch grid=N // 32
    store(y[program_id(0) * 32 +: 32], 1)
"""
    fault_of(source, "uninitialized", "6 of the 70 elements of `y`", "`y[64]`", x=ones(70))
