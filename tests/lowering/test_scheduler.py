"""The schedules that plain loops get: their waits, and what is in flight. Their values are checked as cases."""

import re
import warnings
from dataclasses import replace

import numpy as np
import pytest
from backends import plan_of, simulated
from cases import all_cases, example, scheduled
from cases.examples import edited
from compiling import build, ops_of

import tilewright as tw
from tilewright.lang.codes import Code
from tilewright.lowering.backends.nvidia import assembler, toolchain
from tilewright.lowering.pipeline import lower
from tilewright.lowering.remarks import Rewrite
from tilewright.lowering.schedule import candidates
from tilewright.lowering.schedule.caution import nvidia_levels
from tilewright.semantic.ir import ops

CASES = {case.name: case for case in all_cases()}


def lowered_case(name):
    return plan_of(CASES[name], CASES[name].arguments(), "sm_90a").build().lowered


def mma_loops(lowered):
    return [x for x in ops_of(ops.Loop, lowered.program.body) if ops.Wgmma in map(type, x.body.ops) and x.is_innermost]


def steps(loop):
    """`S` starts an MMA on shared memory and `R` one on registers, a digit is a wait, and `*` is tile arithmetic."""
    found = ""
    for op in loop.body.ops:
        if isinstance(op, ops.Wgmma):
            found += "S" if len(op.views) == 2 else "R"
        elif isinstance(op, ops.WgmmaWait):
            found += str(op.in_flight)
        elif isinstance(op, ops.Elementwise) and len(op.result.shape) == 2 and op.dtype.is_float:
            found += "" if found.endswith("*") else "*"
    return found


def applied(lowered):
    return {remark.applied for remark in lowered.remarks}


def consumer_of(lowered):
    return ops_of(ops.Specialize, lowered.program.body)[0].own_role.body


@pytest.mark.parametrize("name", scheduled.MATMULS)
def test_every_spelling_of_a_matmul_keeps_an_mma_in_flight(name):
    lowered = lowered_case(f"scheduled-matmul-{name}")
    assert list(map(steps, mma_loops(lowered))) == ["S1"]
    assert len(ops_of(ops.TmaLoad, lowered.program.body)) == 2 and not ops_of(ops.Load, lowered.program.body)


@pytest.mark.parametrize("name", scheduled.ATTENTIONS)
def test_every_spelling_of_attention_computes_while_both_mmas_run(name):
    lowered = lowered_case(f"scheduled-attention-{name}")
    for loop in mma_loops(lowered):
        assert steps(loop) == "RR1*0*" and not ops_of((ops.RoleBarrier, ops.ProxyFence), loop.body)
        first, second = ops_of(ops.Wgmma, loop.body)
        assert (
            first in lowered.turns.starts - lowered.turns.ends and second in lowered.turns.ends - lowered.turns.starts
        )
    assert len(mma_loops(lowered)) == 1 + (name == "two-loops")


def test_consecutive_loops_share_their_rings():
    one, two = (lowered_case(f"scheduled-attention-{name}").program.body for name in ("plain", "two-loops"))
    assert [op.type for op in ops_of(ops.Shared, one)] == [op.type for op in ops_of(ops.Shared, two)]


def test_independent_mmas_are_in_flight_together():
    assert list(map(steps, mma_loops(lowered_case("pipelined-gated")))) in (["SS2"], ["SS32"])
    queries = tw.compile(example("applications/attention_backward"), target="sm_90a").queries.build().lowered
    assert {steps(loop)[:4] for loop in mma_loops(queries)} == {"SSR2"}


def test_weights_are_unpacked_while_the_last_ones_are_multiplied():
    assert list(map(steps, mma_loops(lowered_case("application-w4a16")))) == ["R*0*"]


@pytest.mark.parametrize("name", ["attention-bias", "fp8-scales-in-a-ring", "recurrent-200"])
def test_biases_scales_and_gates_come_through_the_rings(name):
    lowered = lowered_case(f"scheduled-{name}")
    loads = ops_of(ops.Load, consumer_of(lowered))
    assert loads and not any(load.view.is_global for load in loads)


@pytest.mark.parametrize(("name", "tensors"), [("strided-scales", 1), ("attention-paged", 1), ("loads-ahead", 2)])
def test_other_loads_are_not_used_until_the_next_iteration(name, tensors):
    body = lowered_case(f"scheduled-{name}").program.body
    loads = [(op, x) for x in ops_of(ops.Loop, body) if x.is_innermost for op in x.body.ops if isinstance(op, ops.Load)]
    assert len({op.view.memory for op, _ in loads}) == tensors
    assert all(op.result in loop.body.results for op, loop in loads)


def test_a_tensor_that_the_loop_writes_is_not_loaded_ahead():
    source = """
    kernel k(x: &mut f32[N, 128]):
        for i in range(1, N):
            store(x[i], load(x[i - 1]) + 1)
    """
    lowered = build(source).lowered
    assert Rewrite.EARLY_LOAD not in applied(lowered) and "memory that may change" in lowered.remarks[0].text


def test_fp8_stays_fp8_only_when_asked():
    case = CASES["scheduled-fp8-scales-in-a-ring"]
    for source, dtype in ((case.source, "f8e4m3"), (case.source.replace(', precision="fast"', ""), "f16")):
        built = tw.compile(source, target="sm_90a").k.build(**case.arguments())
        assert {op.a.dtype.name for op in ops_of(ops.Wgmma, built.lowered.program.body)} == {dtype}


def test_a_fast_fp8_product_is_added_in_f32_where_the_source_adds_it():
    source = edited(scheduled.SCALED, {" * load(scales[row +: 128, k // 64])[:, None]": ""})
    assert list(map(steps, mma_loops(build(source, T="f8e4m3").lowered))) == ["S0*"]
    assert list(map(steps, mma_loops(build(source, T="f16").lowered))) == ["S1"]


def test_a_bias_is_not_folded_into_the_accumulator():
    assert Rewrite.ACCUMULATION not in applied(lowered_case("scheduled-attention-bias"))


def test_a_carried_bias_is_not_folded_either():
    source = edited(scheduled.TWO_DOTS, {"f32(0)": "zeros(f32[128, 64])"})
    assert Rewrite.ACCUMULATION not in applied(build(source).lowered)


def test_an_operand_that_stays_in_registers_is_read_after_its_loop():
    """Or ptxas 13.0 may give its registers to the next MMA's operand."""
    ptx = build(scheduled.ATTENTION).ptx
    held = set(re.findall(r"wgmma.mma_async.*\}, (\{.*?\})", ptx)) & set(re.findall(r"ldmatrix\S* (\{.*?\})", ptx))
    assert held and all(re.search(rf"@%p\d+ st.shared.v4.b32 \[.*\], {re.escape(x)}", ptx) for x in held)


def test_operands_are_not_swapped_where_strict_mode_forbids_the_conversion():
    source = """
    kernel k(a: &f16[128, K], b: &i8[128, K]) -> (c: f32[128, 128]):
        launch grid=1, warps=4
        acc = zeros(f32[128, 128])
        for k in range(0, K, 64):
            acc = dot(load(a[:, k +: 64]), load(b[:, k +: 64]).to(f16).T, acc)
        store(c, acc + dot(load(a[:, 0 +: 64]), load(a[:, 0 +: 64]).T))
    """
    assert Rewrite.SWAPPED_OPERANDS in applied(build(source).lowered)
    assert any("strict mode forbids" in remark.text for remark in build(source, strict=True).lowered.remarks)


def test_masks_are_peeled_at_both_ends():
    loops = mma_loops(lowered_case("scheduled-banded-430-200"))
    masks = [[op for op in ops_of(ops.Elementwise, x.body) if op.result.is_tile and op.dtype.bits == 1] for x in loops]
    assert [bool(found) for found in masks] == [True, False, True]


def test_a_store_in_a_loop_uses_tma_only_if_iterations_write_apart():
    assert ops_of(ops.TmaStore, mma_loops(lowered_case("scheduled-recurrent-200"))[0].body)
    lowered = build(edited(scheduled.RECURRENT, {"o[t +: 64": "o[t // 2 +: 64"})).lowered
    assert not ops_of(ops.TmaStore, lowered.program.body) and Rewrite.TMA_STORE not in applied(lowered)
    assert any("two iterations may write the same element" in remark.text for remark in lowered.remarks)


OWNERS = """
kernel k(a: &f16[M, 16], b: &f16[16, 8], visits: &mut i32[M // 64, H]):
    launch grid=(M // 64, H)
    acc = zeros(f32[64, 8])
    for i in range(program_id(0) + 1):
        acc = dot(load(a[i * 64 +: 64, :]), load(b), acc)
    atomic_add(visits[program_id(0), program_id(1)], 1 + i32(sum(acc)))
"""


@pytest.mark.parametrize(("rows", "heads"), [(1, 1), (2, 3), (3, 3), (4, 4), (5, 2), (5, 5), (7, 3)])
def test_balanced_blocks_visit_each_tile_once(rows, heads):
    arguments = {"a": np.zeros((64 * rows, 16), np.float16), "b": np.zeros((16, 8), np.float16)}
    case = replace(CASES["scheduled-matmul-plain"], source=OWNERS)
    found = simulated(case, arguments | {"visits": np.zeros((rows, heads), np.int32)})
    assert (found["visits"] == 1).all() and Rewrite.BALANCE in applied(build(OWNERS).lowered)


LISTED = """
kernel k(a: &f16[M, K], b: &f16[K, 8], depths: &i32[T], flags: &mut i32[T]) -> (y: f32[M, 8]):
    launch grid=T
    tile, acc = program_id(0), zeros(f32[64, 8])
    for k in range(0, load(depths[tile]).to(i64), 16):
        acc = dot(load(a[tile * 64 +: 64, k +: 16]), load(b[k +: 16, :]), acc)
    store(y[tile * 64 +: 64, :], acc)
"""
IN_TURN = """\
    while tile > 0 and atomic_add(flags[tile - 1], 0) == 0:
        pass
    atomic_add(flags[tile], 1)
"""


LISTED_LOOP = "for k in range(0, load(depths[tile]).to(i64), 16):\n"
OTHER_LOOPS = [
    "k = i64(-16)\n    while k + 16 < load(depths[tile]):\n        k += 16\n",
    "for _ in range(load(depths[tile]) // 16):\n      for k in range(0, 16, 16):\n",
]


@pytest.mark.parametrize(("loop", "tiles"), [(LISTED_LOOP, 3), *((loop, 71) for loop in (LISTED_LOOP, *OTHER_LOOPS))])
def test_lengths_from_a_tensor_get_spare_blocks(loop, tiles):
    depths = np.arange(tiles, dtype=np.int32) % 4 * 16
    kernel = tw.compile(edited(LISTED, {LISTED_LOOP: loop}), target="sm_90a").k
    ones = np.ones((64 * tiles, 48), np.float16), np.ones((48, 8), np.float16)
    found = kernel.simulate(*ones, depths, np.zeros(tiles, np.int32))
    assert (found == depths.repeat(64)[:, None]).all()
    lowered = kernel.build().lowered
    assert lowered.interface.blocks_per_sm == 8 * lowered.program.blocks_per_sm == 16


@pytest.mark.parametrize(
    "source", [LISTED.replace("depths[tile]", "depths[0]"), LISTED + IN_TURN], ids=["equal", "wait"]
)
def test_tiles_of_one_length_or_that_wait_for_each_other_get_no_spare_blocks(source):
    lowered = build(source).lowered
    assert lowered.interface.blocks_per_sm == lowered.program.blocks_per_sm == 2


@pytest.mark.parametrize(
    ("edits", "target", "words"),
    [({"depths[tile]": 'depths[tile], cache="cv"'}, "sm_90a", "a volatile load"), ({}, "sm_100a", "no tensor memory")],
)
def test_other_kernels_are_told_why_they_get_no_spare_blocks(edits, target, words):
    lowered = build(
        edited(LISTED, {"[K, 8]": "[K, 16]", "M, 8]": "M, 16]", "64, 8]": "64, 16]"} | edits), target=target
    ).lowered
    assert lowered.program.oversubscription == 1 and any(words in remark.text for remark in lowered.remarks)


def test_a_table_with_short_rows_does_not_pair_blocks_up():
    kernel = tw.compile(edited(LISTED, {"depths: &i32[T]": "depths: &i32[T, 4]", "depths[tile]": "depths[tile, 0]"})).k
    shapes = (((512, 64), np.float16), ((64, 64), np.float16), ((8, 4), np.int32), (8, np.int32))
    a, b, *tables = (np.empty(*each) for each in shapes)
    assert kernel.build(a, b[:, :8], *tables).specialization.pairable == ()


def test_a_rewrite_that_was_given_up_leaves_no_claim():
    lowered = tw.compile(example("matmul"), target="sm_90a").matmul.build(BK=512).lowered
    assert not ops_of(ops.TmaStore, lowered.program.body)
    assert not applied(lowered) & {Rewrite.TMA_STORE, Rewrite.TMA_LOAD, Rewrite.PRODUCER}


def test_each_caution_holds_more_back():
    built = build(scheduled.ATTENTION)
    found = [lower(built.instance.program, built.specialization, caution=caution) for caution in nvidia_levels()]
    assert [list(map(steps, mma_loops(x))) for x in found] == [["RR1*0*"], ["RR1*0*"], ["SR1*0*"], ["S0*R0"], []]


SHARED_SCRATCH = """
kernel k(a: &f16[K, 32], b: &f16[32, K], c: &f16[K, 32], y: &mut f32[32, 32]):
    launch grid=1, warps=4
    acc = zeros(f32[32, 32])
    for i in range(0, K, 64):
        s = dot(load(a[i +: 64, :]), load(b[:, i +: 32]))
        acc = dot(f16(s.T), load(c[i +: 64, :]), acc)
    store(y, acc)
"""


@pytest.mark.parametrize("pick", range(6))
def test_the_users_of_a_scratch_buffer_stay_together_in_every_schedule(monkeypatch, pick):
    def one_candidate(graph, costs, original=candidates._candidates):
        found = list(original(graph, costs))
        return [found[pick % len(found)]]

    monkeypatch.setattr(candidates, "_candidates", one_candidate)
    rng, y = np.random.default_rng(pick), np.zeros((32, 32), np.float32)
    a, b, c = (rng.integers(-2, 3, shape).astype(np.float16) for shape in ((192, 32), (32, 192), (192, 32)))
    tw.compile(f"{SHARED_SCRATCH}# {pick}", target="sm_90a").k.simulate(a, b, c, y)
    steps = (np.float32(a[i : i + 64] @ b[:, i : i + 32]).T @ c[i : i + 64] for i in range(0, 192, 64))
    np.testing.assert_array_equal(y, sum(steps))


def assembling_badly(monkeypatch, is_bad, spoil):
    def assemble(ptx, target, span):
        return (spoil if is_bad(ptx) else lambda made: made)(assembler.assemble(ptx, target, span))

    monkeypatch.setattr(toolchain, "assemble", assemble)


def test_a_build_that_spills_is_made_again_with_caution(monkeypatch, tmp_path):
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path))
    assembling_badly(monkeypatch, lambda ptx: "ldmatrix" in ptx, lambda made: replace(made, spilled_bytes=400))
    for built in (build(scheduled.ATTENTION), build(scheduled.ATTENTION)):  # The second comes from the cache.
        assert "ldmatrix" not in built.ptx and list(map(steps, mma_loops(built.lowered))) == ["SR1*0*"]
        assert "uses fewer registers" in built.lowered.remarks[0].text


def test_an_mma_does_not_run_on_if_its_accumulator_is_kept():
    source = """
    kernel k(a: &f16[64, K], b: &f16[K, 64], d: &f16[K, 64]) -> (c: f32[64, 64]):
        half, whole = zeros(f32[64, 64]), zeros(f32[64, 64])
        for k in range(0, K, 64):
            half = dot(load(a[:, k +: 64]), load(b[k +: 64, :]), whole)
            whole = dot(load(a[:, k +: 64]), load(d[k +: 64, :]), half)
        store(c, half + whole)
    """
    assert build(source).binary.warnings == ()


@pytest.mark.parametrize(
    ("edits", "reason"),
    [
        ({"        acc = dot": "        if k == 64:\n            continue\n        acc = dot"}, "follow a `break`"),
        ({"N]) ->": "N], n: i64) ->", "range(0, K": "range(n, K"}, "an `i64` in its range"),
        ({"K, 32)": "K, 32, stages=30)"}, "of its 30 stages"),
    ],
)
def test_a_lost_overlap_has_its_reason(edits, reason):
    assert any(reason in remark.text for remark in build(edited(scheduled.MATMUL, edits)).lowered.remarks)


def test_an_accumulator_too_wide_for_wgmma_still_assembles():
    source = edited(example("matmul"), {"warps=8": "warps=16"})
    with pytest.warns(tw.CompileWarning) as warned:
        assert tw.compile(source, target="sm_90a").matmul.build(BM=256, BN=256, BK=16).cubin
    assert any("`acc` (f32[256, 256]: 128)" in str(x.message) for x in warned)


def codes_of(source, **options):
    return [note.code for note in build(source, **options).lowered.program.notes]


def test_slow_paths_are_warnings():
    assert codes_of(edited(scheduled.MATMUL, {"K, 32)": "K, 32, stages=3)"})) == []
    assert codes_of(edited(scheduled.NO_DOT, {"N, 4)": "N, 4, stages=3)"})) == []
    assert codes_of(edited(scheduled.NO_DOT, {"N, 4)": "N, 4, stages=3)", ":])": ":], other=1)"})) == [
        Code.IGNORED_STAGES
    ]
    assert codes_of(edited(scheduled.RECURRENT, {"-2, 2).to(f16)": "-2, 2)"})) == [Code.PROMOTED_DOT]
    assert codes_of(edited(scheduled.RECURRENT, {"query, clamp(state, -2, 2).to(f16)": "query.to(f32), state"})) == []


def test_a_warning_reaches_the_caller_from_the_cache_too(monkeypatch, tmp_path):
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path))
    source = "kernel k(a: &f16[16, 16], b: &f32[16, 8]) -> (c: f32[16, 8]):\n    store(c, dot(load(a), load(b)))"
    for _ in range(2):
        with warnings.catch_warnings(record=True, action="always") as warned:
            assert build(source).cubin
        assert ["W0402" in str(x.message) for x in warned] == [True]


@pytest.mark.parametrize("stages", [2, 3])
def test_ampere_loads_the_next_fragments_before_the_last_mma(stages):
    source = edited(example("matmul"), {"kernel matmul": "kernel k", "K, BK)": f"K, BK, stages={stages})"})
    assert Rewrite.EARLY_FRAGMENTS not in applied(build(source, target="sm_80", BN=128, BK=32).lowered)
    (loop,) = ops_of(ops.Loop, build(source, target="sm_80").lowered.program.body)
    names = " ".join(op.name for op in loop.body.ops if isinstance(op, ops.Mma) or not op.pure)
    assert names == "mma load load " * 3 + "copy_wait sync_threads load load mma copy_async copy_async copy_commit"


def test_a_dot_after_a_loop_adds_to_its_sum_and_takes_its_result_from_registers():
    lowered = tw.compile(example("applications/lora_gemm"), target="sm_90a").lora_gemm.build().lowered
    *_, last = ops_of(ops.Wgmma, lowered.program.body)
    assert len(last.views) == 1 and not isinstance(last.acc.producer, ops.Constant)


def test_a_row_of_scales_is_loaded_before_the_loop_that_it_follows():
    consumer = consumer_of(lowered_case("application-moe_gemm"))
    names = [op.view.memory.name if isinstance(op, ops.Load) else op.name for op in consumer.walk()]
    assert names.index("weights") < names.index("wgmma")


def test_a_result_with_no_room_to_stage_it_is_stored_in_whole_sectors():
    lowered = tw.compile(example("applications/mla_decode"), target="sm_90a", strict=True).mla_decode.build().lowered
    (store,) = (op for op in ops_of(ops.Store, lowered.program.body) if op.view.is_global)
    assert store.value.layout.lane[:2] == ((0, 4), (0, 8))


@pytest.mark.parametrize(
    "edits",
    [
        {"    for col": "    rows = row + arange(BM)\n    for col", "(row + arange(BM))[:, None]": "rows[:, None]"},
        {"where(keys < S, scores,": "where(keys < S, scores + 0.01 * keys.to(f32),"},
        {"(col + arange(BN))": "(col.to(i32) + arange(BN))"},
    ],
    ids=["rows-before-the-loop", "position-bias", "i32-keys"],
)
def test_positions_cost_attention_neither_its_overlap_nor_its_peeling(edits):
    lowered = tw.compile(edited(example("attention"), edits), target="sm_90a").attention.build(CAUSAL=True).lowered
    assert list(map(steps, mma_loops(lowered))) == ["RR1*0*"] * 2


def test_a_residual_costs_a_matmul_no_stage():
    edits = {"b: &T[K, N]": "b: &T[K, N], r: &T[M, N]", "acc.to(T)": "(acc + load(r[row +: BM, col +: BN])).to(T)"}
    lowered = tw.compile(edited(example("matmul"), edits), target="sm_90a").matmul.build().lowered
    assert ops_of(ops.MBarriers, lowered.program.body)[0].size == 4 and list(map(steps, mma_loops(lowered))) == ["S1"]


def test_an_operand_whose_rows_are_also_summed_is_read_in_pairs():
    edits = {
        "    for k": "    total = zeros(f32[128])\n    for k",
        "        acc = dot(": "        total += sum(load(a[row +: 128, k +: 32]), axis=1)\n        acc = dot(",
        "64], acc)": "64], acc * total[:, None])",
    }
    ptx = build(edited(scheduled.MATMUL, edits)).ptx
    assert "ldmatrix" in ptx and "ld.shared.b16" not in ptx


@pytest.mark.parametrize(("row", "by_tma"), [("j + 128", True), ("j.to(i32) + 64", True), ("j // 2 + 128", False)])
def test_a_constant_offset_does_not_hide_that_a_window_moves_on(row, by_tma):
    kernel = tw.compile(
        f"""
kernel k(a: &f16[192, 64], b: &f16[64, 64]) -> (c: f32[320, 64] = 0):
    launch grid=1, warps=4
    for j in range(0, 192, 64):
        store(c[({row}) +: 64, :], dot(load(a[j +: 64, :]), load(b)))
""",
        target="sm_90a",
    ).k
    assert bool(ops_of(ops.TmaStore, kernel.build().lowered.program.body)) == by_tma
    a, b = (np.random.default_rng(0).integers(-2, 3, (rows, 64)).astype(np.float16) for rows in (192, 64))
    np.testing.assert_array_equal(kernel.simulate(a, b), kernel.simulate_as_written(a, b))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exchange_for_whole_sectors_is_listed_if_it_goes_through_shared_memory(strict):
    source = """
kernel k(a: &f16[64, K], b: &f16[K, 256]) -> (c: bf16[64, 256], d: f16[64, 256]):
    launch grid=1, warps=4
    acc = zeros(f32[64, 256])
    for k in range(0, K, 64, stages=5):
        acc = dot(load(a[:, k +: 64]), load(b[k +: 64, :]), acc)
    store(c, acc.to(bf16))
    store(d, acc.to(f16))
"""
    lowered = tw.compile(source, target="sm_90a", strict=strict).k.build().lowered
    assert lowered.program.blocks_per_sm and [x.route for x in lowered.conversions] == ["shared memory"] * 2


def test_stages_that_fit_only_without_the_scratch_are_not_said_to_be_too_large():
    source = """
    kernel k(a: &f16[128, K], b: &f16[K, 128]) -> (c: f32[128, 128]):
        launch grid=1, warps=8
        acc = zeros(f32[128, 128])
        for k in range(0, K, 64, stages=7):
            acc = dot(load(a[:, k +: 64]), load(b[k +: 64, :]), acc)
        store(c, acc + acc.T)
    """
    (reason,) = (x.text for x in build(source).lowered.remarks if x.text.startswith("no producer role"))
    assert "beside staging and scratch" in reason
