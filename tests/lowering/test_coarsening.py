"""When a block takes two neighbouring tiles at once, what it then shares, and what it must not."""

import re
from dataclasses import replace

import numpy as np
import pytest
from cases.examples import edited
from compiling import ops_of

import tilewright as tw
from tilewright import simulator
from tilewright.lang.codes import Code
from tilewright.lang.diagnostics import Diagnostic, Label
from tilewright.lowering.backends.nvidia import toolchain
from tilewright.lowering.remarks import Rewrite
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.dtypes import I64
from tilewright.semantic.ir.ops.values import constant_of
from tilewright.semantic.ir.size_expressions import NUM_SMS, evaluate
from tilewright.targets import TARGETS

MATMUL = """
kernel k[BM: int = 128, BN: int = 128, BK: int = 64, WARPS: int = 8](
    a: &f16[M, K], b: &f16[K, N], r: &f16[M, N], y: &mut f16[M, N]
):
    launch grid=(cdiv(M, BM), cdiv(N, BN)), warps=WARPS
    row, col = program_id(0) * BM, program_id(1) * BN
    acc = zeros(f32[BM, BN])
    for k in range(0, K, BK):
        acc = dot(load(a[row +: BM, k +: BK]), load(b[k +: BK, col +: BN]), acc)
    store(y[row +: BM, col +: BN], acc.to(f16))
"""
PRODUCT = "acc = dot(load(a[row +: BM, k +: BK]), load(b[k +: BK, col +: BN]), acc)"
RESIDUAL = "acc.to(f16)", "acc.to(f16) + load(r[row +: BM, col +: BN])"
CAUSAL = "range(0, K, BK)", "range(0, row + BM, BK)"


def kernel_of(*edits, target="sm_90a"):
    return tw.compile(edited(MATMUL, dict(edits)), target=target).k


def built(*edits, m=4096, n=4096, k=2048, target="sm_90a", **named):
    """For an H100. The arrays are never touched."""
    shapes = (m, k), (k, n), (m, n), (m, n)
    return kernel_of(*edits, target=target).build(*(np.empty(shape, np.float16) for shape in shapes), **named)


def axis_of(build):
    texts = [x.text for x in build.lowered.remarks if x.applied is Rewrite.COARSENING]
    return int(re.search(r"axis (\d)", texts[0])[1]) if texts else None


def reason_of(build):
    (text,) = {x.text for x in build.lowered.remarks if "one tile at a time" in x.text}
    assert axis_of(build) is None
    return text


def small_inputs(m, n, k):
    rng = np.random.default_rng(0)
    return [rng.integers(-1, 2, shape).astype(np.float16) for shape in ((m, k), (k, n), (m, n), (m, n))]


@pytest.mark.parametrize(
    "spelling", [PRODUCT, "acc += dot(load(a[row +: BM, k +: BK]), load(b[k +: BK, col +: BN]))"], ids=["dot", "+="]
)
def test_two_tiles_load_what_they_share_once(spelling):
    build = built((PRODUCT, spelling))
    body = build.lowered.program.body
    assert axis_of(build) == 1 and not build.binary.spilled_bytes
    assert [op.view.memory.name for op in ops_of(ops.TmaLoad, body)] == ["a", "b", "b"]
    (loop,) = (x for x in ops_of(ops.Loop, body) if ops.Wgmma in map(type, x.body.ops))
    assert len(ops_of(ops.Wgmma, loop.body)) == 2 and min(x.in_flight for x in ops_of(ops.WgmmaWait, loop.body)) == 2
    assert not any(op.view.is_global for op in ops_of(ops.Store, body))


@pytest.mark.parametrize(
    "edits, call, axis",
    [
        ([], {"n": 4096 - 128}, 0),
        ([], {"BN": 64}, 1),
        ([], {"BM": 64, "BN": 256}, 0),
        ([CAUSAL], {}, 1),
        ([("range(0, K, BK)", "range(0, col + BN, BK)")], {}, 0),
        ([("a[row +: BM,", "a[(row + arange(BM)) // 2,")], {}, 1),
        ([], {"m": 2048, "n": 2048}, 1),
        ([RESIDUAL], {}, 1),
    ],
)
def test_the_axis(edits, call, axis):
    assert axis_of(built(*edits, **call)) == axis


@pytest.mark.parametrize(
    "edits, call",
    [
        pytest.param([], {"m": 4096 - 128, "n": 4096 - 128}, id="odd sides"),
        pytest.param([], {"m": 1024, "n": 2048}, id="one wave"),
        pytest.param([], {"m": 2048, "n": 3072}, id="three waves"),
        pytest.param([], {"k": 256}, id="a short loop"),
        pytest.param([RESIDUAL], {"k": 1024}, id="a short loop beside a residual"),
        pytest.param([("range(0, K, BK)", "range(0, K, (M - N) * BK)")], {}, id="a step of 0"),
        pytest.param([CAUSAL], {"n": 4096 - 128}, id="even only where the loops differ"),
    ],
)
def test_a_call_that_would_not_gain(edits, call):
    assert "a large grid that is even on axis" in reason_of(built(*edits, **call))


@pytest.mark.parametrize(
    "edits, call, words",
    [
        ([], {"WARPS": 4}, "8 warps or more"),
        ([], {"BK": 128}, "along axis 1, shared memory would not hold 4 stages of two"),
        ([("K, BK)", "K, BK, stages=6)")], {}, "would not hold 6 stages of two"),
        ([("k +: BK]),", "k +: BK], other=1),")], {}, "an operand does not go straight from a ring"),
        (
            [
                ("    for k", "    first = load(r[row +: BM, col +: BN])\n    for k"),
                ("acc.to(f16)", "acc.to(f16) + first"),
            ],
            {},
            "too many registers",
        ),
        (
            [("a[row +: BM,", "a[(row + arange(BM)) // 2,"), ("b[k +: BK,", "b[(k + arange(BK)) // 2,")],
            {},
            "more to gather",
        ),
        (
            [("a[row +: BM,", "a[row + col +: BM,"), ("BK, col +: BN]),", "BK, row + col +: BN]),")],
            {},
            "over two thirds of the operands",
        ),
        ([("k +: BK]),", "k +: BK]) * 2,")], {}, "line 9 has an operand that is more than a load"),
        ([("BN]), acc)", "BN]), acc) * 0.5")], {}, "its loop computes with the result"),
        ([("store(y", "atomic_add(y")], {}, "line 10 is more than loads, stores and arithmetic"),
        ([("range(0, K, BK)", "range(0, row + col, BK)")], {}, "along axis 0, blocks may differ in which `dot`s"),
    ],
)
def test_a_kernel_that_cannot_gain_is_told_why(edits, call, words):
    assert words in reason_of(built(*edits, **call)) and words in reason_of(kernel_of(*edits).build(**call))


def test_an_operand_that_tma_cannot_copy_is_not_doubled():
    a, b, r, y = (np.empty((4096, 4100), np.float16)[:, :4096] for _ in range(4))
    assert "TMA could not copy the operands of the second" in reason_of(kernel_of().build(a, b, r, y))


def test_a_kernel_with_no_producer_is_told_only_that():
    texts = [x.text for x in built(("K, BK)", "K, BK, stages=1)")).lowered.remarks]
    assert any("no producer role" in x for x in texts) and not any("tile at a time" in x for x in texts)


def test_a_bound_of_many_terms_counts_as_long():
    chain = "    stop = K\n" + "    stop += 1\n" * 600
    assert axis_of(built(("    for k in range(0, K,", f"{chain}    for k in range(0, stop,"), k=64)) == 1


def test_the_launched_grid_is_that_of_the_rewritten_program():
    kernel, arrays = kernel_of(), [np.empty((2048, 2048), np.float16) for _ in range(4)]
    plan = kernel.plan(kernel.header.classify(arrays, {}), TARGETS["sm_90a"], 132)
    lowered, sizes = plan.build().lowered, {x: (size, I64) for x, size in {**plan.dimensions, NUM_SMS: 132}.items()}
    assert lowered.is_coarsened and evaluate(lowered.program.grid[0], sizes) == plan.launched_grid(lowered.interface)[0]


@pytest.mark.parametrize("call", [{}, {"BN": 256, "k": 2056}], ids=["coarsened", "paired"])
def test_the_printed_program_refuses_an_odd_grid(call):
    printed = tw.compile(built(**call).ir, target="sm_90a").k
    with pytest.raises(tw.LaunchError, match="this form is for an even grid"):
        printed.simulate(*small_inputs(128, 128, 64))


@pytest.mark.parametrize("call", [{"BN": 256}, {"target": "sm_80"}, {"target": "sm_100a"}], ids=str)
def test_large_tiles_and_other_targets_share_one_build_whatever_the_grid(call):
    build = built(**call)
    assert build.specialization.coarsened is None
    assert not any("tile at a time" in x.text for x in build.lowered.remarks)


@pytest.mark.parametrize("spilled_bytes", [24, 500])
def test_a_large_spill_gives_up_the_second_tile_and_nothing_else(spilled_bytes, monkeypatch):
    assemble = toolchain.Compilation.assembled.func

    def spilling(made):
        if not made._lowered.is_coarsened:
            return assemble(made)
        warning = Diagnostic(Code.SPILL, "it spills", Label(made._lowered.program.span))
        return replace(assemble(made), spilled_bytes=spilled_bytes, warnings=[warning])

    monkeypatch.setattr(toolchain.Compilation, "assembled", property(spilling))
    edit = "warps=WARPS", f"warps=WARPS  # {spilled_bytes}"  # No other test's cached build has this source.
    build, alone = built(edit), built(edit, k=256)
    if spilled_bytes < 64:
        assert build.binary.spilled_bytes == spilled_bytes and axis_of(build) == 1
    else:
        assert not build.binary.spilled_bytes and "ptxas spilled" in reason_of(build) and build.ir == alone.ir


def simulated(kernel, arrays, **named):
    plan = kernel.plan(kernel.header.classify(arrays, named), TARGETS["sm_90a"], simulator.NUM_SMS)
    kernel.simulate(*arrays, **named)
    return plan.build()


def test_a_tensor_is_updated_in_place_on_ragged_tiles():
    a, b, _, y = small_inputs(250, 500, 1400)
    wanted = a.astype(np.float32) @ b.astype(np.float32) + y
    padded = [np.pad(x, [(0, 0), (0, 12)])[:, :500] for x in (b, y)]
    assert axis_of(simulated(kernel_of(RESIDUAL), (a, padded[0], padded[1], padded[1]))) == 1
    np.testing.assert_array_equal(padded[1], wanted)


def test_stores_keep_their_order_with_their_own_tile_s_loads():
    a, b, y = (np.empty((4096, 4096), np.float16) for _ in range(3))
    build = kernel_of(RESIDUAL).build(a, b, y, y)
    assert axis_of(build) == 1 and not ops_of(ops.TmaStore, build.lowered.program.body)


def test_a_store_that_both_tiles_make_follows_each_one_s_earlier_stores():
    build = built(("    acc = zeros", "    store(y[0, col], 1)\n    store(y[0, 128], 2)\n    acc = zeros"))
    stores = [op for op in ops_of(ops.Store, build.lowered.program.body) if op.view.is_global and not op.view.shape]
    assert axis_of(build) == 1 and [constant_of(op.value) for op in stores] == [1, 2, 1, 2]


def test_each_tile_sees_the_grid_as_it_was_written():
    a, b, r, y = small_inputs(256, 512, 704)
    kernel = kernel_of(("acc.to(f16)", "(acc + (num_programs(1) * 100 + program_id(1)).to(f32)).to(f16)"))
    assert axis_of(simulated(kernel, (a, b, r, y))) == 1
    np.testing.assert_array_equal(y, a.astype(np.float32) @ b.astype(np.float32) + 400 + np.arange(512) // 128)


def test_multicast_is_left_to_the_other_axis():
    """Half of the coarsened side is odd here, so its blocks have no pairs."""
    a, b, r, y = small_inputs(512, 768, 712)
    build = simulated(kernel_of(), (a, b, r, y))
    pairs = {x.text for x in build.lowered.remarks if x.applied is Rewrite.MULTICAST}
    assert axis_of(build) == 1 and pairs == {"multicast to two neighbours along axis 0 of the grid"}
    np.testing.assert_array_equal(y, a.astype(np.float32) @ b.astype(np.float32))


def test_an_index_from_a_written_tensor_is_not_shared():
    kernel = kernel_of(("a[row +: BM,", "a[load(r[row, 0]).to(i64) +: BM,"))
    a, b, r, y = (np.empty((4096, 4096), np.float16) for _ in range(4))
    assert axis_of(kernel.build(a, b, r, y)) == 1
    assert axis_of(kernel.build(a, b, y, y)) is None


@pytest.mark.gpu
@pytest.mark.parametrize("k", [1408, 1416], ids=["whole lines", "straddling lines"])
def test_the_bits_do_not_depend_on_the_grid(k):
    torch = pytest.importorskip("torch")
    a, b, r = (torch.randn(x, device="cuda", dtype=torch.float16) for x in ((4000, k), (k, 4040), (4000, 4040)))
    kernel, y, few = kernel_of(RESIDUAL, target=None), torch.empty_like(r), torch.empty_like(r[:128])
    kernel(a, b, r, y)
    kernel(a[:128], b, r[:128], few)
    if (build := kernel.build(a, b, r, y)).target == "sm_90a":
        assert axis_of(build) == 1 and axis_of(kernel.build(a[:128], b, r[:128], few)) is None
    assert torch.equal(y[:128], few)
    torch.testing.assert_close(y, (a.double() @ b.double()).half() + r, rtol=2e-3, atol=0.13)
