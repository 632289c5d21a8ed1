"""The reasons that `tile explain` gives for a schedule are about the code that the user wrote, and are true of it."""

import pytest
from cases import example
from cases.examples import edited

import tilewright as tw

RESIDUAL = """
kernel k(a: &f16[M, K], b: &f16[K, N], r: &f32[M, N], u: &f16[64, N], n: i32) -> (c: f32[M, N]):
    launch grid=(cdiv(M, 128), cdiv(N, 128)), warps=8
    row, col = program_id(0) * 128, program_id(1) * 128
    acc = zeros(f32[128, 128])
    for k in range(0, K, 64):
        acc += dot(load(a[row +: 128, k +: 64]), load(b[k +: 64, col +: 128]))
    store(c[row +: 128, col +: 128], acc + load(r[row +: 128, col +: 128]))
"""
WHILE = {"for k in range(0, K, 64):": "k = 0\n    while k < K:", "    store(": "        k += 64\n    store("}
BREAK = {"    store(": "        if max(acc) > 0:\n            break\n    store("}
CARRIED = {
    "    for k": "    x, y = load(a[row +: 128, 0 +: 64]), load(b[0 +: 64, col +: 128])\n    for k",
    "acc += dot(load": "acc += dot(x, y)\n        x, y = (load",
}
NESTED = {
    "    for k": "    for again in range(n):\n      for k",
    "acc += dot(": "acc += exp(dot(",
    "\n    store(": ")\n      acc += dot(load(a[row +: 128, 0 +: 64]), load(u[:, col +: 128]))\n    store(",
}


def reasons(source, target="sm_90a", **values):
    (kernel,) = tw.compile(source, target=target)
    return "\n".join(remark.text for remark in kernel.build(**values).lowered.remarks)


@pytest.mark.parametrize(
    ("edits", "target", "true", "false"),
    [
        ({}, "sm_100a", "the rings hold only their operands", "`assume`"),
        ({"r[row +: 128, col +: 128]": "r[0 +: 128, 0 +: 1]"}, "sm_100a", "loaded into registers ahead", "`assume`"),
        ({}, "sm_100a", "made with no tensors", "quotient"),
        ({"K, 64)": "K, 64, stages=9)"}, "sm_100a", "do not fit", "the rings hold only"),
        (WHILE, "sm_90a", "do not overlap: the loop is a `while`", "in a branch"),
        (WHILE, "sm_80", "not loaded ahead: the loop is a `while`", "in a branch"),
        (BREAK, "sm_90a", "a `break`, a bound or a branch around it", "synchronously: it depends"),
        (CARRIED, "sm_90a", "no producer role: no 2-D load that can be streamed", "streamed through"),
        (NESTED, "sm_90a", "across the `loop` on line 7", "the `if`"),
        ({"load(r[": "load(r[0:n]["}, "sm_90a", "TMA cannot copy it: the view has narrower bounds", "set aside"),
    ],
)
def test_the_reason_is_the_true_one(edits, target, true, false):
    text = reasons(edited(RESIDUAL, edits), target)
    assert true in text and false not in text, text


@pytest.mark.parametrize("target", ["sm_90a", "sm_100a"])
def test_the_loop_over_tiles_is_not_taken_for_the_user_s(target):
    text = reasons(example("applications/lora_gemm"), target, BN=128)
    assert text.count("an iteration is bound") == text.count("the code before and after the loops is bound") == 1
    assert "do not overlap" not in text


@pytest.mark.parametrize(
    ("mask", "is_said"),
    [("(keys < S) | (keys < 4)", True), ("(keys < S) & (keys >= 4)", False), ("~(~(keys < S) | ~(keys >= 4))", False)],
)
def test_peeling_says_that_it_needs_both_sides_of_an_or(mask, is_said):
    assert ("both sides of the `|`" in reasons(edited(example("attention"), {"keys < S": mask}))) == is_said


@pytest.mark.parametrize(("sizes", "is_carried"), [({"D": 64, "BM": 128}, True), ({}, False)])
def test_a_maximum_says_whether_it_is_scaled_once(sizes, is_carried):
    text = reasons(example("attention"), **sizes)
    assert ("comes from the iteration before" in text) == is_carried != ("scale multiplies the maximum" in text)
