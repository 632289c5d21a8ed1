"""The three rules of layout inference."""

import pytest
from compiling import build, faults, lowered, ops_of

import tilewright as tw
from tilewright.lang.codes import Code
from tilewright.semantic.ir import ops

HEAD = """
const ROWS = blocked([1, 4], [4, 8], [4, 1], [1, 0])
const COLUMNS = blocked([4, 1], [8, 4], [1, 4], [0, 1])
kernel k(x: &f32[32, 32], n: i32) -> (y: f32[32, 32]):
    launch grid=1
"""
ROWS = tw.layout("blocked([1, 4], [4, 8], [4, 1], [1, 0])").bases([32, 32])


def kernel(*lines):
    return HEAD + "".join(f"    {line}\n" for line in lines)


def lanes(value):
    return [list(basis) for basis in value.layout.lane]


def test_a_written_layout_spreads_back_through_loops_and_transposes():
    result = lowered(
        kernel(
            "v = load(x[:, :]).T",
            "for i in range(n):",
            "    v = v * 2",
            "w: f32[32, 32] @ ROWS = v.T",
            "store(y[:, :], w)",
        )
    )
    (load,) = ops_of(ops.Load, result.program.body)
    assert lanes(load.result) == ROWS["lane"] and result.conversions == []


def test_a_conflict_shows_both_origins_and_where_they_meet():
    (fault,) = faults(kernel("a = load(x[:, :], layout=ROWS)", "b = load(x[:, :], layout=COLUMNS)", "c = a + b"))
    assert (fault.code, fault.line) == (Code.LAYOUT_CONFLICT, 7)
    assert sorted(label.span.line for label in fault.related) == [5, 6]
    assert "convert_layout" in fault.help


@pytest.mark.parametrize(
    "lines",
    [
        ["a = load(x[:, :], layout=ROWS)", "store(y[:, :], a + a.T)"],
        [
            "a = load(x[:, :], layout=ROWS)",
            "for i in range(n):",
            "    a = load(x[:, :], layout=COLUMNS)",
            "store(y[:, :], a)",
        ],
        [
            "a = sum(load(x[:, :], layout=ROWS), axis=0)",
            "store(y[0, :], a + sum(load(x[:, :], layout=COLUMNS), axis=0))",
        ],
        ["a = load(x[:, :], layout=ROWS).to(f16)", "store(y[:, :], mma(a, load(x[:, :]).to(f16)))"],
    ],
)
def test_conflicts(lines):
    assert [fault.code for fault in faults(kernel(*lines))] == [Code.LAYOUT_CONFLICT]


def test_register_order_is_no_conflict():
    first, second = ("linear([[0, 1], [1, 0], [16, 0]]", "linear([[16, 0], [1, 0], [0, 1]]")
    rest = ", [[0, 2], [0, 4], [0, 8], [0, 16], [2, 0]], [[4, 0], [8, 0]])"
    source = kernel(f"store(y[:, :], load(x[:, :], layout={first}{rest}) + load(x[:, :], layout={second}{rest}))")
    assert lowered(source).conversions == []


def test_cheap_values_never_conflict():
    source = kernel(
        "mask = arange(32)[:, None] < arange(32)[None, :] + n",
        "store(y[:, :], where(mask, load(x[:, :], layout=ROWS), 0))",
        "store(y[:, :], load(x[:, :], layout=COLUMNS), mask=mask)",
    )
    assert lowered(source, strict=True).conversions == []


def test_layouts_do_not_spread_through_memory():
    source = kernel(
        "s = shared(f32[32, 32])",
        "store(s, load(x[:, :], layout=ROWS))",
        "store(y[:, :], load(s, layout=COLUMNS))",
    )
    assert lowered(source, strict=True).conversions == []


def test_what_is_not_fixed_never_fails_and_is_listed():
    source = kernel("a = load(x[:, :])", "store(y[:, :], a + a.T)")
    assert [conversion.span.line for conversion in lowered(source).conversions] == [6]
    assert [fault.code for fault in faults(source, strict=True)] == [Code.CONVERSION]


def test_assert_trivial():
    convert = "store(y[:, :], convert_layout(load(x[:, :], layout=ROWS), {}, assert_trivial=True))"
    assert [each.route for each in lowered(kernel(convert.format("ROWS"))).conversions] == ["renaming registers"]
    assert [fault.code for fault in faults(kernel(convert.format("COLUMNS")))] == [Code.CONVERSION]


@pytest.mark.parametrize(
    ("layout", "route", "instruction"),
    [
        ("blocked([1, 1], [4, 8], [4, 1], [1, 0])", "shuffles", "shfl.sync"),
        ("COLUMNS", "shared memory", "st.shared"),
        ("mma_layout(2, [2, 2], [16, 8])", "shared memory", "bar"),
    ],
)
def test_a_conversion_takes_the_cheapest_route(layout, route, instruction):
    source = kernel(f"store(y[0 +: 16, :], convert_layout(load(x[0 +: 16, :], layout=ROWS), {layout}))")
    result = build(source)
    assert [each.route for each in result.lowered.conversions] == [route] and instruction in result.ptx


def test_a_chain_of_explicit_mmas_finds_layouts_that_agree():
    source = """
    kernel k(q: &f16[64, 64]) -> (o: f32[64, 64]):
        launch grid=1
        s = mma(load(q[:, :]), load(q[:, :]))
        store(o[:, :], mma(s.to(f16), load(q[:, :])))
    """
    assert lowered(source, strict=True).conversions == []


def test_gathers_and_masks_that_count_use_vectors():
    source = """
    kernel k(x: &f32[N]) -> (y: f32[N]):
        launch grid=cdiv(N, 1024)
        i = program_id(0) * 1024 + arange(1024)
        store(y[i], load(x[i], mask=i < N), mask=i < N)
    """
    ptx = build(source).ptx
    assert ptx.count("global.nc.v4.b32") == ptx.count("st.global.v4.b32") == 2


def test_a_layout_that_tma_cannot_write_is_an_error():
    source = """
    kernel k(x: &f16[64, 64]):
        launch grid=1
        s, bar = shared(f16[64, 64], layout=swizzled(2, 1, 8, [1, 0])), mbarriers(1)
        expect(bar[0], s.bytes)
        tma_load(s, x[:, :], bar[0])
        wait(bar[0], 0)
    """
    (fault,) = faults(source)
    assert (fault.code, fault.line) == (Code.TMA, 5) and "swizzle" in fault.message
