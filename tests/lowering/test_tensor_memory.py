"""What the compiler makes of tensor memory: layouts, columns, errors, fences, and plain loops on sm_100a."""

from functools import partial

import compiling
import ml_dtypes
import numpy as np
import pytest
from backends import build_of, emulated, kernel_of, plan_of
from cases import all_cases, block_scales, example, scheduled
from compiling import ops_of
from emulator import Fault

import tilewright as tw
from tilewright.lang.codes import Code
from tilewright.lowering.backends.nvidia import ptx_tcgen05
from tilewright.semantic.ir import ops

CASES = {case.name.removeprefix("blackwell-"): case for case in all_cases("sm_100a")}
lowered = partial(compiling.lowered, target="sm_100a")


def kernel(*lines, launch="grid=1"):
    return "\n    ".join(["kernel k(x: &mut f32[128, 64]):", f"launch {launch}", *lines]) + "\n"


def fault(*lines, **options):
    (only,) = compiling.faults(kernel(*lines, **options), target="sm_100a")
    return only


def lowered_case(name):
    return build_of(plan_of(CASES[name], CASES[name].arguments(), "sm_100a")).lowered


@pytest.mark.parametrize(
    ("name", "layouts"),
    [
        ("f16-64-rows", {"acc": "tmem_layout([64, 40], 1)"}),
        ("f16-transposed", {"acc": "tmem_layout([128, 128], 2)"}),
        ("a-stored", {"left": "tmem_layout([128, 32], 1)"}),
        ("mxfp4", {"p_t": "tmem_layout([32, 4], 1)", "q_t": "tmem_layout([32, 4], 1)"}),
    ],
)
def test_a_buffers_layout_follows_from_its_uses(name, layouts):
    found = {op.result.name: str(op.result.tmem_layout) for op in ops_of(ops.Tmem, lowered_case(name).program.body)}
    assert layouts.items() <= found.items()


def test_columns_are_reused_by_liveness():
    memory = lowered_case("reused").memory
    assert memory.tmem_columns == 512 and [each.offset_bytes for each in memory.tmem.values()] == [0, 0]


def test_an_accumulator_that_has_been_loaded_is_free_for_the_next():
    lines = ["a, done = shared(f16[384, 16]), mbarriers(1)", "store(a, 0)"]
    for i in (0, 1):
        lines += ["t = tmem(f32[128, 384])", "tcgen05_mma(a[0 +: 128], a.T, t, False)", "tcgen05_commit(done)"]
        lines += [f"wait(done, {i})", "store(x, load(t[:, 0 +: 64]))"]
    assert lowered(kernel(*lines)).memory.tmem_columns == 512


def test_too_many_columns_give_a_table():
    buffers = "wide, other = tmem(f32[3, 128, 128]), tmem(f32[128, 192])"
    found = fault(buffers, "store(wide[0], 0)", "store(other, 0)", "store(x, load(wide[0, :, 0 +: 64]))")
    assert found.code is Code.TENSOR_MEMORY and "needs 576 columns" in found.message
    rows = [row.split() for row in found.notes[0].splitlines()[1:]]
    assert rows == [["wide", "384", "line", "3"], ["other", "192", "line", "3"], ["total", "576"]]


def test_blocks_that_wait_for_each_other_cannot_outnumber_the_columns():
    lines = "t = tmem(f32[128, 256])", "store(t[:, 0 +: 64], load(x))"
    assert lowered(kernel(*lines)).interface.shared_bytes < 64 << 10
    assert 3 * (lowered(kernel(*lines, launch="grid=2, cluster=2")).interface.shared_bytes + 1024) > 228 << 10


def test_an_impossible_register_layout_says_which_would_work():
    found = fault("t = tmem(f32[128, 64])", "store(x, load(t, layout=blocked([1, 4], [2, 16], [4, 1], [1, 0])))")
    assert found.code is Code.LAYOUT and "only the 32 lanes" in found.message
    works = next(note for note in found.notes if note.startswith('"16x256b"')).partition("would work: ")[2]
    assert lowered(kernel("t = tmem(f32[128, 64])", f"store(x, load(t, layout={works}))")).conversions == []


def test_a_written_layout_that_an_mma_cannot_use_says_which_would_work():
    found = fault(
        "a = shared(f16[128, 16])", "tcgen05_mma(a, a.T, tmem(f16[128, 128], layout=tmem_layout([128, 128])))"
    )
    assert found.code is Code.INSTRUCTION and found.help == "`layout=tmem_layout([128, 128], 2)` would work"


@pytest.mark.parametrize(
    ("window", "reason"),
    [("t[32 +: 64, :]", "straddle"), ("t[0 +: 32, :]", "only the 32 lanes"), ("t[:, program_id(0) +: 8]", "4 bytes")],
)
def test_a_window_that_warps_cannot_reach(window, reason):
    found = fault("t = tmem(f16[128, 64], layout=tmem_layout([64, 64]))", f"store({window}, 0)", launch="grid=4")
    assert found.code is Code.INSTRUCTION and reason in found.message


def test_a_window_of_block_scales_cannot_start_within_a_block():
    found = fault("t = tmem(u8[128, 16], layout=tmem_layout([32, 4]))", "store(t[16 +: 16, :], 0)")
    assert found.code is Code.INSTRUCTION and "whole blocks of rows" in found.message


def test_pairs_do_not_mix_with_single_blocks():
    lines = "a, t = shared(f16[128, 16]), tmem(f32[128, 256])", "tcgen05_mma(a, a.T, t, pair=True)"
    found = fault(*lines, "tcgen05_mma(a, a.T, t[:, 0 +: 128])", launch="grid=2, cluster=2")
    assert (found.code, found.line, found.related[0].span.line) == (Code.INSTRUCTION, 5, 4)


@pytest.mark.parametrize("dropped", ["fence_before_sync", "fence_after_sync", "wait_for_stores", "deallocate"])
def test_the_emulator_misses_each_inserted_step(monkeypatch, dropped):
    monkeypatch.setattr(ptx_tcgen05, dropped, lambda *_: None)
    kernel_of.cache_clear()
    with pytest.raises(Fault) as caught:
        CASES["a-stored"].check(partial(emulated, target="sm_100a"))
    assert caught.value.kind == ("illegal" if dropped == "deallocate" else "race")


def test_a_plain_matmul_adds_up_in_two_sets_of_columns():
    result = lowered(example("matmul").replace("kernel matmul", "kernel k"))
    (specialize,), (sums,) = (ops_of(kind, result.program.body) for kind in (ops.Specialize, ops.Tmem))
    producer, multiplier, consumer = specialize.roles
    assert sums.type.shape == (2, 128, 256) and result.conversions == []
    assert result.roles.partitions[producer.body].elected and result.roles.partitions[multiplier.body].elected
    _, depth = ops_of(ops.Loop, multiplier.body)
    assert [op.name for op in depth.body.ops if not op.pure] == ["wait", "tcgen05_mma", "tcgen05_commit"]
    assert len(ops_of(ops.Loop, consumer.body)) == 1


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith("plain")])
def test_the_plain_cases_use_tensor_memory(name):
    body = lowered_case(name).program.body
    assert ops_of(ops.Tcgen05Mma, body) and not ops_of(ops.Mma, body)


def steps(loop):
    """`M` starts an MMA, `w` awaits one, `l` and `s` load and store tensor memory, and `*` is tile arithmetic."""
    letters, found = {ops.Tcgen05Mma: "M", ops.TmemLoad: "l", ops.TmemStore: "s"}, ""
    for op in loop.body.ops:
        is_arithmetic = isinstance(op, ops.Elementwise) and len(op.result.shape) == 2 and not found.endswith("*")
        found += letters.get(type(op), "*" * is_arithmetic)
        found += "w" * (isinstance(op, ops.Wait) and op.barrier.memory.name == "mma_done")
    return found


@pytest.mark.parametrize("name", scheduled.ATTENTIONS)
def test_every_spelling_of_attention_computes_while_both_mmas_run(name):
    case = scheduled.attention(name)
    result = plan_of(case, case.arguments(), "sm_100a").build().lowered
    producer, consumer = ops_of(ops.Specialize, result.program.body)[0].roles
    assert ops_of(ops.TmaLoad, producer.body) and not ops_of(ops.CopyAsync, producer.body)
    assert {steps(loop) for loop in ops_of(ops.Loop, consumer.body) if loop.is_innermost} == {"wlM*swl*sM"}
    tables = [remark.steps for remark in result.remarks if remark.steps]
    assert tables and all(step.in_flight == 2 for table in tables for step in table[-2:])


def test_an_accumulator_that_is_only_added_to_is_not_loaded_in_its_loop():
    result = lowered(example("applications/w4a16").replace("kernel w4a16", "kernel k"))
    (loop,) = (x for x in ops_of(ops.Loop, result.program.body) if ops.Tcgen05Mma in map(type, x.body.ops))
    assert "l" not in steps(loop) and "s" not in steps(loop)


@pytest.mark.parametrize("orders", ["CC", "CF"])
def test_a_plain_matmul_on_an_even_grid_multiplies_in_pairs(orders):
    result = lowered_case(f"plain-pairs-{orders}")
    (mma,) = ops_of(ops.Tcgen05Mma, result.program.body)
    assert mma.pair and mma.b.shape == (32, 32) and result.program.cluster == (2, 1, 1)


def test_mmas_whose_buffers_do_not_fit_together_run_one_at_a_time():
    result = lowered_case("plain-too-wide-to-overlap")
    assert any("one at a time" in remark.text and "576 columns" in remark.text for remark in result.remarks)


@pytest.mark.parametrize("kind", ["mxfp8", "mxfp4", "nvfp4"])
def test_block_scales_are_stored_while_the_last_mma_applies_its_own(kind):
    result = lowered_case(f"plain-{kind}")
    body, (table,) = result.program.body, [remark.steps for remark in result.remarks if remark.steps]
    assert {op.scaling.name.lower() for op in ops_of(ops.Tcgen05Mma, body)} == {kind} and not ops_of(ops.Unpack, body)
    (loop,) = (x for x in ops_of(ops.Loop, body) if ops.Tcgen05Mma in map(type, x.body.ops))
    assert sorted(steps(loop)) == sorted("ssMw") and all(step.in_flight for step in table)


def test_block_scales_that_leave_no_room_are_applied_in_registers():
    result = lowered(block_scales.matmul_source("nvfp4", "nvfp4", (128, 512, 64), warps=16))
    assert ops_of(ops.Unpack, result.program.body)
    assert any("buffers do not fit" in remark.text for remark in result.remarks)


@pytest.mark.parametrize(
    "tile, strict, reason", [((128, 384, 128), False, "powers of two"), ((128, 128, 128), True, "strict mode forbids")]
)
def test_block_scales_that_tensor_memory_cannot_take_are_applied_in_registers(tile, strict, reason):
    result = lowered(block_scales.matmul_source("mxfp8", "mxfp8", tile, warps=8), strict=strict)
    assert not any(op.scales for op in ops_of(ops.Tcgen05Mma, result.program.body))
    assert any(reason in remark.text for remark in result.remarks)


def test_block_scales_outlast_an_overlap_that_tensor_memory_cannot_hold():
    """Unpacked, 64 times a scale of 2^123 is infinite."""
    source = """
kernel k(q: &f8e4m3[128, 128], qs: &u8[128, 4], keys: &f8e4m3[S, 128], ks: &u8[S, 4], v: &f16[S, 256]) -> (
    o: f32[128, 256]
):
    launch grid=1, warps=8
    query, scales, acc = load(q), load(qs), zeros(f32[128, 256])
    for col in range(0, S, 128):
        s = dot(query, load(keys[col +: 128, :]).T, a_scale=scales, b_scale=load(ks[col +: 128, :]))
        acc = dot(s.to(f16), load(v[col +: 128, :]), acc)
    store(o, acc)
"""
    assert any("one at a time" in remark.text for remark in lowered(source).remarks)
    q, keys = (np.full((128, 128), x, ml_dtypes.float8_e4m3fn) for x in (64, 2**-6))
    qs, ks = (np.full((128, 4), x, np.uint8) for x in (250, 0))
    found = tw.compile(source, target="sm_100a").k.simulate(q, qs, keys, ks, np.ones((128, 256), np.float16))
    np.testing.assert_array_equal(found, 128 * 128 * 2**-4)


@pytest.mark.parametrize(("mask", "depth", "stages"), [("", 64, 3), (", mask=(arange(64) < 50)[:, None]", 128, 2)])
def test_a_large_scratch_costs_no_more_stages_than_it_must(mask, depth, stages):
    result = lowered(f"""
kernel k(a: &f16[64, K], b: &f16[K, 256], r: &f16[64, 256]) -> (c: bf16[64, 256]):
    launch grid=1, warps=8
    acc = zeros(f32[64, 256])
    for k in range(0, K, {depth}):
        acc = dot(load(a[:, k +: {depth}]), load(b[k +: {depth}, :]), acc)
    store(c, (acc + load(r{mask})).to(bf16))
""")
    assert result.program.blocks_per_sm and any(f"ring of {stages} stages" in x.text for x in result.remarks)


def test_the_reasons_for_mma_are_true_where_a_conversion_must_be_trivial():
    bases = "register=[[0, 1], [0, 16], [0, 32], [8, 0], [32, 0]], lane=[[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]]"
    result = lowered(f"""
kernel k(a: &f16[64, K], b: &f16[K, 64]) -> (c: f32[64, 64]):
    launch grid=1, warps=4
    acc = zeros(f32[64, 64])
    for k in range(0, K, 64):
        acc = dot(load(a[:, k +: 64]), load(b[k +: 64, :]), acc)
    store(c, convert_layout(acc, linear({bases}, warp=[[16, 0], [0, 8]]), assert_trivial=True))
""")
    text = "\n".join(remark.text for remark in result.remarks)
    assert "is not trivial" in text and "no producer role: the `dot`s use `mma`" in text and "strict" not in text
