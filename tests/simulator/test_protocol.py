"""The static checks of barriers."""

import numpy as np
import pytest
from cases import example, explicit
from launches import edited, kernel_of, marked, marked_lines, ones, plan_of

import tilewright as tw
from tilewright.lang.codes import Code
from tilewright.semantic.analysis.protocol import check_protocol

RING = explicit.RING.replace(" - SKIP", "")
OPERANDS = {"a": ones(64, 320, dtype=np.float16), "b": ones(64, 320, dtype=np.float16)}
ONE_ROLE = """
kernel k(a: &f16[M, K], b: &f16[N, K], n: i32 = 1):
    launch grid=1
    tile, bar, pair = shared(f16[256, 64]), mbarriers(2), mbarriers(1, count=2)
    half = tile[0 +: 128, :]
"""
COPY = "tma_load(half, a[0 +: 128, 0 +: 64], bar[0])"


def one_role(*lines):
    return ONE_ROLE + "".join(f"    {line}\n" for line in lines)


def refusal(source, code, *phrases):
    with pytest.raises(tw.CompileError) as caught:
        kernel_of(source).build()
    (found,) = caught.value.diagnostics
    assert found.code is code and {found.line} == marked_lines(source), str(found)
    assert all(phrase in str(found) for phrase in phrases), str(found)


def test_a_wait_that_nothing_signals():
    source = marked(edited(RING, ("arrive(drained[s])", "pass")), "+ 1) % 2)")
    refusal(source, Code.NEVER_SIGNALLED, "nothing arrives on `drained`")


def test_a_wait_on_the_wrong_barrier_of_a_row():
    refusal(one_role("arrive(bar[0])", "wait(bar[1], 0)  # <-"), Code.NEVER_SIGNALLED, "`bar[1]`")


def test_a_copy_is_not_an_arrival():
    refusal(one_role(COPY, "wait(bar[0], 0)  # <-"), Code.NEVER_SIGNALLED, "`expect` the bytes")


def test_expecting_a_larger_tile_than_is_copied():
    source = one_role("expect(bar[0], tile.bytes)  # <-", COPY, "wait(bar[0], 0)")
    refusal(source, Code.EXPECTED_BYTES, "expects 32,768 bytes, but its copies bring 16,384")


def test_forgetting_one_copys_bytes_in_a_ring():
    source = edited(RING, (" + b_ring[s].bytes)", ")  # <-"))
    refusal(source, Code.EXPECTED_BYTES, "expects 8,192 bytes, but its copies bring 16,384")


def test_forgetting_the_bytes_that_a_peer_multicasts():
    source = edited(example("matmul_cluster"), ("b_ring[s].bytes)", "b_ring[s].bytes // 2)  # <-"))
    refusal(source, Code.EXPECTED_BYTES, "expects 32,768 bytes, but its copies bring 49,152")


@pytest.mark.parametrize("count", [3, 256])
def test_a_count_that_the_roles_cannot_meet(count):
    source = edited(example("matmul_hopper"), ("count=2)", f"count={count})  # <-"))
    refusal(source, Code.ARRIVAL_COUNT, f"needs {count} arrivals in a phase, but gets only 2", "`count=2`")


def test_roles_that_need_more_registers_than_a_block_has():
    with pytest.raises(tw.CompileError, match=r"(?s)66,560.*65,536|65,536.*66,560") as caught:
        kernel_of(edited(example("matmul_hopper"), ("registers=232", "registers=240"))).build()
    assert caught.value.diagnostics[0].code is Code.REGISTERS


@pytest.mark.parametrize(
    "lines",
    [
        ["wait(bar[0], 1)"],
        ["for i in range(2):", "    wait(bar[i], (i // 2 + 1) % 2)"],
        ["for i in range(2):", "    arrive(pair[0])", "wait(pair[0], 0)"],
        ["for i in range(n + 1):", "    arrive(pair[0])", "wait(pair[0], 0)"],
        ["arrive(pair[0])", "if n > 0:", "    arrive(pair[0])", "wait(pair[0], 0)"],
        ["expect(bar[0], n * 16384)", COPY, "wait(bar[0], 0)"],
        ["expect(bar[0], M * 256)", COPY, "wait(bar[0], 0)"],
        ["expect(bar[0], 5 * half.bytes)", "for k in range(0, K, 64):", f"    {COPY}", "wait(bar[0], 0)"],
        [COPY, "expect(bar[0], half.bytes)", "wait(bar[0], 0)"],
    ],
)
def test_what_is_right_for_some_arguments_is_left_to_the_simulator(lines):
    assert check_protocol(plan_of(kernel_of(one_role(*lines)), OPERANDS).program) is None
