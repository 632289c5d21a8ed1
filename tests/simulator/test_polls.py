"""A loop that polls a flag and gives up is tried both ways, whatever its limit, or else the simulator says so."""

import numpy as np
import pytest
from launches import edited, fault_of, kernel_of, run

import tilewright as tw
from tilewright.simulator.ops import control

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

SOURCE = """
kernel k(limit: i32) -> (y: i32[1] = 0, tries: i32[1] = 0, data: i32[1] = 0, flag: i32[2] = 0, lock: i32[1] = 0):
    launch grid=2, resident=True
    if program_id(0) == 0:
        store(data[0], 1)  # <-
        atomic_store(flag[0], 1, order="release")
    else:
        n, seen = i32(0), False
        POLL
        ENDING
"""
LOOK = 'seen = atomic_load(flag[0], order="acquire") == 1'
READ = "store(y[0], load(data[0]))  # <-"
LEAVE = "    if seen:\n        break"
COUNTING = {
    "for": f"for i in range(limit):\n    {LOOK}\n{LEAVE}\n    n += 1",
    "downwards": f"for i in range(limit, 0, -3):\n    {LOOK}\n    n = i32(i)\n{LEAVE}",
    "while": f"while not seen and n < limit:\n    {LOOK}\n    n += 1",
    "countdown": f"n = limit\nwhile not seen and n != 0:\n    {LOOK}\n    n -= 1",
    "scaled": f"while not seen and 2 * i64(n) + 5 <= limit:\n    {LOOK}\n    n += 7",
    "leaves a note": (
        f"while not seen:\n    {LOOK}\n    n += 1\n    if n > limit:\n        store(y[0], -n)\n        break"
    ),
    "by updates": (
        'while not seen and n < limit:\n    seen = atomic_cas(flag[0], 1, 2, order="acquire") == 1\n    n += 1'
    ),
    "backs off": f"w = 1\nfor i in range(limit):\n    {LOOK}\n{LEAVE}\n    w = minimum(2 * w, 64)\n    n += i32(w > 9)",
    "nested": (
        f"for i in range(limit):\n    for j in range(20):\n        {LOOK}\n        if seen:\n            break\n{LEAVE}"
    ),
    "until it wraps": f"m = i16(0)\nwhile not seen and m >= 0:\n    {LOOK}\n    m += 99\n    n += 1",
}
IRREGULAR = {
    "writes": f"for i in range(limit):\n    {LOOK}\n{LEAVE}\n    store(tries[0], i32(i))",
    "takes turns between flags": (
        f'for i in range(limit):\n    seen = atomic_load(flag[i % 2], order="acquire") == 1\n{LEAVE}'
    ),
    "reads something new each time": (
        f'for i in range(limit):\n    seen = atomic_add(flag[0], 2, order="acquire") % 2 == 1\n{LEAVE}'
    ),
    "counts in floats": f"t = f32(0)\nwhile not seen and t < f32(limit):\n    {LOOK}\n    t += 1",
    "takes a lock": (
        'for i in range(limit):\n    while atomic_cas(lock[0], 0, 1, order="acquire") != 0:\n        pass\n'
        f'    {LOOK}\n    atomic_store(lock[0], 0, order="release")\n{LEAVE}'
    ),
}


def polling(poll, ending):
    return edited(SOURCE, ("POLL", poll.replace("\n", "\n        ")), ("ENDING", ending.replace("\n", "\n        ")))


@pytest.mark.parametrize("limit", [50, 2100, 10**9])
@pytest.mark.parametrize("poll", COUNTING)
def test_a_read_after_giving_up_races(poll, limit):
    fault_of(polling(COUNTING[poll], READ), "race", limit=limit)


@pytest.mark.parametrize("method", ["simulate", "simulate_as_written"])
def test_the_same_holds_of_the_rewritten_kernel(method):
    with pytest.raises(tw.SimulationError, match="gives up"):
        getattr(kernel_of(polling(COUNTING["for"], READ)), method)(10**9)


def test_and_of_many_blocks_that_are_not_resident():
    source = edited(polling(COUNTING["for"], "load(data[0])  # <-"), ("2, resident=True", "300"))
    fault_of(source, "race", limit=10**9)


@pytest.mark.parametrize("poll", COUNTING)
def test_a_read_only_after_seeing_the_flag_passes(poll):
    assert run(polling(COUNTING[poll], f"if seen:\n    {READ}"), limit=10**9)[0] == 1


@pytest.mark.parametrize("poll", COUNTING)
def test_fast_forwarding_changes_no_value(poll, monkeypatch):
    source = edited(polling(COUNTING[poll], "store(tries[0], n)"), ("flag[0], 1, order", "flag[1], 1, order"))
    forwarded = [run(source, checks=False, limit=limit)[:2] for limit in (0, 7, 100, 101)]
    monkeypatch.setattr(control, "repeats_of", lambda *_: None)
    assert np.array_equal(forwarded, [run(source, checks=False, limit=limit)[:2] for limit in (0, 7, 100, 101)])


def test_an_assertion_after_a_long_wait_is_a_watchdog():
    source = polling(COUNTING["for"], f"assert seen\n{READ}").replace("  # <-", "")
    assert run(source, limit=10**6)[0] == 1
    fault_of(source, "assert", "runs late", limit=50)
    fault_of(edited(source, ("flag[0], 1, order", "flag[1], 1, order")), "assert", limit=10**6)


def test_a_poll_inside_a_spin_that_nobody_ends_is_a_deadlock():
    poll = "while not seen:\n    " + COUNTING["for"].replace("\n", "\n    ")
    source = polling(poll, READ).replace("  # <-", "")
    assert run(source, limit=10**6)[0] == 1
    fault_of(edited(source, ("flag[0], 1, order", "flag[1], 1, order")), "deadlock", limit=10**6)


@pytest.mark.parametrize("poll", IRREGULAR)
def test_a_poll_that_cannot_be_fast_forwarded_is_run_or_named(poll):
    source = polling(IRREGULAR[poll], READ)
    fault_of(source, "race", limit=50)
    with pytest.warns(RuntimeWarning, match="could not try the order in which this loop gives up"):
        run(source, limit=10**6)
