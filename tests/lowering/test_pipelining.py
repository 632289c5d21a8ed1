"""What plain loops of `dot`s become. Their values are checked as cases, on every back end."""

import re

import numpy as np
import pytest
from cases import example, pipelined
from cases.examples import edited
from compiling import ops_of, synchronization

import tilewright as tw
from tilewright.semantic.ir import ops

CASES = {case.name.removeprefix("pipelined-"): case for case in pipelined.CASES}


def kernel_of(source, target="sm_90a"):
    return getattr(tw.compile(source, target=target), re.findall(r"^kernel (\w+)", source, re.MULTILINE)[-1])


def lowered_case(name):
    return kernel_of(CASES[name].source).build(**CASES[name].arguments(), **CASES[name].statics).lowered


def roles_of(lowered):
    (specialize,) = ops_of(ops.Specialize, lowered.program.body)
    return specialize.roles


def test_the_plain_matmul_becomes_the_explicit_one():
    lowered = kernel_of(example("matmul")).build().lowered
    producer, consumer = roles_of(lowered)
    assert synchronization(producer.body) == ["wait", "arrive", "tma_load", "tma_load"]
    assert synchronization(ops_of(ops.Loop, consumer.body)[1].body) == ["wait", "wgmma", "arrive"]
    assert [wait.in_flight for wait in ops_of(ops.WgmmaWait, consumer.body)] == [1, 0]
    assert len(ops_of(ops.TmaStore, consumer.body)) == 4 and lowered.conversions == []
    assert lowered.roles.partitions[producer.body].elected and lowered.interface.blocks_per_sm == 1
    assert [op.type.shape[0] for op in ops_of(ops.Shared, lowered.program.body)] == [4, 4, 2]


@pytest.mark.parametrize("name", [name for name in CASES if not name.startswith(("no-stages", "prefetched"))])
def test_variants_keep_the_path(name):
    producer, consumer = roles_of(lowered_case(name))
    assert ops_of((ops.TmaLoad, ops.CopyAsync), producer.body) and ops_of(ops.Wgmma, consumer.body)
    assert not any(op.view.is_global and len(op.view.shape) == 2 for op in ops_of(ops.Load, consumer.body))


def test_stages_and_unroll_override():
    assert [op.size for op in ops_of(ops.MBarriers, lowered_case("two-stages").program.body)] == [2, 2]
    assert not ops_of(ops.Specialize, lowered_case("no-stages").program.body)
    assert [len(ops_of(ops.Wgmma, x.body)) for x in ops_of(ops.Loop, roles_of(lowered_case("unrolled"))[1].body)] == [
        3,
        2,
        1,
    ]


@pytest.mark.parametrize("causal", [False, True])
def test_attention_masks_only_its_last_iterations(causal):
    lowered = kernel_of(example("attention")).build(CAUSAL=causal).lowered
    _, unmasked, masked = ops_of(ops.Loop, roles_of(lowered)[1].body)

    def comparisons(loop):
        return [op for op in ops_of(ops.Elementwise, loop.body) if op.result.is_tile and op.dtype.name == "bool"]

    assert (len(comparisons(unmasked)), len(comparisons(masked))) == (0, 1 + causal)
    assert not ops_of(ops.RoleBarrier, unmasked.body)


def test_attention_computes_its_softmax_while_an_mma_runs():
    build = kernel_of(example("attention")).build()
    loop = ops_of(ops.Loop, roles_of(build.lowered)[1].body)[1]
    steps = [op for op in loop.body.ops if isinstance(op, (ops.Wgmma, ops.WgmmaWait, ops.If, ops.Reduce))]
    assert [op.name for op in steps] == ["wgmma", "wgmma", "wgmma_wait", "if", "reduce", "wgmma_wait"]
    assert [build.lowered.fusion.folds[op].factor.name for op in loop.body.ops if op in build.lowered.fusion.folds] == [
        "scale"
    ]
    assert build.lowered.overlapped_work[steps[-1]] and "bra stay" in build.ptx


@pytest.mark.parametrize(
    ("edits", "options", "words"),
    [
        ({}, {"T": "f32", "BN": 64}, "only as tf32"),
        ({"warps=8": "warps=2"}, {"BM": 64, "BN": 64}, "the kernel has 2"),
        ({"k +: BK])": "k +: BK], other=1)", "col +: BN]), acc": "col +: BN], other=1), acc"}, {}, "fill with zero"),
        ({}, {"BK": 512}, "do not fit in shared memory"),
    ],
)
def test_the_reason_is_recorded(edits, options, words):
    lowered = kernel_of(edited(example("matmul"), edits)).build(**options).lowered
    assert not ops_of(ops.Specialize, lowered.program.body)
    assert any(words in remark.text for remark in lowered.remarks)


@pytest.mark.parametrize(
    ("edits", "words"),
    [
        ({"keys < S": "keys * keys < S"}, "every iteration keeps this mask"),
        (
            {"(0, minimum(S, row + BM) if CAUSAL else S, BN)": "(S - BN, -1, -BN)"},
            "keeps its masks: it may leave early",
        ),
        ({"sum(p, axis=1)": "sum(p * scores, axis=1)"}, "each element is scaled first"),
    ],
)
def test_what_keeps_a_softmax_as_written_is_recorded(edits, words):
    lowered = kernel_of(edited(example("attention"), edits)).build().lowered
    assert any(words in remark.text for remark in lowered.remarks)


@pytest.mark.parametrize("priority", ["first", "last", "no_allocate"])
def test_a_load_keeps_its_priority_in_l2_when_tma_takes_it_over(priority):
    source = re.sub(r"load\((b\[.*?\])\)", rf'load(\1, evict="{priority}")', example("matmul"))
    build = kernel_of(source).build()
    copies = ops_of(ops.TmaLoad, build.lowered.program.body)
    assert [(op.view.memory.name, op.evict) for op in copies] == [("a", None), ("b", priority)]
    is_hinted = f"L2::evict_{priority}" in build.ptx and bool(re.search(r"cp.async.bulk.*L2::cache_hint", build.ptx))
    assert build.cubin and is_hinted == (priority != "no_allocate")


def test_a_tensor_that_the_kernel_writes_is_not_read_ahead():
    source = edited(example("matmul"), {"a: &T": "a: &mut T", "    store(c": "    store(a[row, 0], 1)\n    store(c"})
    lowered = kernel_of(source).build().lowered
    assert [op.view.memory.name for op in ops_of(ops.TmaLoad, lowered.program.body)] == ["b"]


@pytest.mark.parametrize("name", ["orders-CC", "gathered", "sparse", "batch-bias-relu"])
def test_the_printed_rewrite_compiles_again_and_agrees(name):
    case = CASES[name]
    text = kernel_of(case.source).build(**case.arguments(), **case.statics).ir
    assert "specialize:" in text
    np.testing.assert_array_equal(kernel_of(text).simulate(**case.arguments()), case.reference(**case.arguments()))


def test_operands_are_multicast_only_where_it_pays():
    def multicast(lowered):
        return [op.view.memory.name for op in ops_of(ops.TmaLoad, lowered.program.body) if op.multicast]

    assert multicast(lowered_case("multicast-CC")) == ["b"] and multicast(lowered_case("multicast-columns")) == ["a"]
    aligned = {"a": np.zeros((512, 512), np.float16), "b": np.zeros((512, 512), np.float16)}
    assert multicast(kernel_of(example("matmul")).build(**aligned).lowered) == []


@pytest.mark.parametrize("second", ["", "    store(c[row, col], 1)\n"], ids=["one store", "two stores"])
def test_there_is_no_multicast_where_each_release_would_be_a_fence(second):
    source = edited(example("matmul"), {"    store(c": f"{second}    store(c"})
    build = kernel_of(source).build(a=np.zeros((512, 520), np.float16), b=np.zeros((520, 512), np.float16))
    assert "arrive.release.cluster" not in build.ptx and ("multicast" in build.ptx) == (not second)
    assert any("would be a slow fence" in remark.text for remark in build.lowered.remarks) == bool(second)


@pytest.mark.parametrize(("target", "stages"), [("sm_80", 3), ("sm_86", 2), ("sm_89", 2), ("sm_120", 2)])
def test_without_wgmma_each_iteration_prefetches_a_later_one(target, stages):
    body = kernel_of(example("matmul"), target).build().lowered.program.body
    (loop,) = ops_of(ops.Loop, body)
    assert [op.type.shape[0] for op in ops_of(ops.Shared, body)] == [stages, stages]
    assert (len(ops_of(ops.CopyAsync, loop.body)), len(ops_of(ops.RoleBarrier, loop.body))) == (2, 1)
