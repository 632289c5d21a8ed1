"""What gathers and scatters cost around a loop of `dot`s. Their values are checked as cases, on every back end."""

import re
import warnings
from functools import cache

import pytest
from cases import gathers, handovers
from compiling import build, lowered, ops_of, synchronization

from tilewright.lowering.remarks import Rewrite
from tilewright.semantic.ir import ops

built = cache(build)


def inner_loops(source):
    """The producer's, and then the consumer's."""
    return [loop for loop in ops_of(ops.Loop, built(source).lowered.program.body) if loop.is_innermost]


def copying_loop(ptx):
    """The opcodes from the label before the wait for a stage, to the branch after its arrival."""
    end = ptx.index("cp.async.mbarrier.arrive")
    start = ptx.rindex("\n$L__BB", 0, ptx.rindex("mbarrier.try_wait", 0, end))
    return re.findall(r"^\s*(?:@\S+ )?([a-z][\w.:]+)\s", ptx[start : ptx.index("bra", end)], re.MULTILINE)


@pytest.mark.parametrize("source", [gathers.CONVOLUTION, gathers.EXPERTS], ids=["convolution", "experts"])
class TestAGatheredOperand:
    def test_neither_loop_has_a_barrier(self, source):
        producer, consumer = inner_loops(source)
        assert synchronization(producer.body) == ["wait", "arrive", "tma_load"]
        assert synchronization(consumer.body) == ["wait", "fence_async", "wgmma", "arrive"]

    def test_the_producer_does_no_division_and_no_multiply_for_each_row(self, source):
        with warnings.catch_warnings(action="error"):  # It would warn of spills.
            opcodes = copying_loop(built(source).ptx)
        assert sum(x.startswith("cp.async.cg") for x in opcodes) == 8 and any("noinc" in x for x in opcodes)
        assert not any(x.startswith(("div", "rem", "bar.sync", "barrier")) for x in opcodes)
        assert sum(x.startswith(("mul", "mad")) for x in opcodes) < 8

    def test_the_scatter_stores_whole_vectors_of_a_few_rows(self, source):
        (store,) = ops_of(ops.Store, built(source).lowered.program.body)
        assert len({row for row, _ in store.layout.held}) == 4
        assert len(built(source).lowered.conversions) == 1
        assert re.findall(r"st\.global\S*", built(source).ptx) == ["st.global.v4.b32"] * 16


def test_a_scatters_indices_are_divided_after_the_loop_and_once_in_each_thread():
    consumer = ops_of(ops.Specialize, built(gathers.CONVOLUTION).lowered.program.body)[0].roles[1]
    steps = ops_of(ops.Loop, consumer.body)[0].body.ops
    loop = steps.index(inner_loops(gathers.CONVOLUTION)[1])
    divisions = [op for op in steps if getattr(op, "formula", None) and op.formula.name in ("FLOOR_DIV", "MOD")]
    tiles = [op for op in divisions if op.result.is_tile]
    assert tiles and all(op.result.layout.size == 1 and steps.index(op) > loop for op in tiles)


def test_strict_mode_allows_the_shuffles_that_share_a_division():
    found = lowered(gathers.DIVIDED_TILE, strict=True)
    assert ops_of(ops.ConvertLayout, found.program.body) and not found.conversions


def test_gathers_of_two_widths_each_copy_whole_vectors():
    both = built(gathers.TWO_WIDTHS)
    assert all(conversion.route == "shuffles" for conversion in both.lowered.conversions)
    assert "st.shared.b16" not in both.ptx and "cp.async.ca" not in both.ptx


def test_copies_that_are_plain_stores_get_an_arrival_that_releases_them():
    ptx = build(handovers.CUT_WITHIN_A_WORD.replace("OPERAND", handovers.CUTS["mask"])).ptx
    assert "cp.async.mbarrier.arrive" in ptx and "noinc" not in ptx


@pytest.mark.parametrize(
    ("lines", "is_carried"),
    [
        (["store(y[i], i // N)"], True),
        (["if i > 2:", "    store(y[i], (i + 2) % cdiv(N, 4))"], True),
        (["store(y[i], i // 3)"], False),
        (["store(y[i], i // d)"], False),
        (["store(y[i], i // (i + 1))"], False),
        (["if i < N:", "    q = i // N", "    assume(q < 1)", "    store(y[i], q)"], False),
    ],
)
def test_which_divisions_of_a_counter_are_carried(lines, is_carried):
    head = "kernel k(y: &mut i64[N], n: i32, d: i64):\n    launch grid=1\n    for i in range(n):\n"
    remarks = lowered(head + "".join(f"        {line}\n" for line in lines)).remarks
    assert any(remark.applied is Rewrite.CARRIED_QUOTIENT for remark in remarks) == is_carried


@pytest.mark.parametrize(
    ("stop", "index", "is_narrow"),
    [
        ("A * B * C", "i // B // C", True),
        ("A * B * C", "i // (C * A)", True),
        ("A * B * C", "i // B // B", False),
        ("A * B * C * A", "i // (A * B * C)", False),
        ("A * B * d", "i // B // d", False),
    ],
)
def test_a_counter_over_some_factors_of_its_bound_is_below_the_rest(stop, index, is_narrow):
    head = "kernel k(y: &mut i64[A, B, C], d: i64):\n    launch grid=1\n"
    found = lowered(head + f"    for i in range({stop}):\n        store(y[0, 0, 0], {index})\n")
    (store,) = ops_of(ops.Store, found.program.body)
    assert found.analyses.ranges[store.value].is_narrow == is_narrow


@pytest.mark.parametrize(("columns", "is_hinted"), [(32, True), (16, False)])
def test_copies_of_whole_cache_lines_have_the_prefetch_hint(columns, is_hinted):
    source = f"""
    kernel k(x: &f32[M, N], y: &mut f32[64, {columns}]):
        s = shared(f32[64, {columns}])
        copy_async(s, x[0 +: 64, 0 +: {columns}])
        copy_commit()
        copy_wait(0)
        store(y, load(s))
    """
    assert ("cp.async.cg.shared.global.L2::128B" in build(source, target="sm_80").ptx) == is_hinted
