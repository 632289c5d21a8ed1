"""`tile grad` and `tile explain --grad`."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from cases import EXAMPLES
from test_explain import run

import tilewright as tw
from tilewright.runtime.gradients import gradient_of

SCALE = """\
kernel scale(x: &f32[M, 64], w: &f32[64], unused: &f32[M], bias: &f32[64] | None = None, by: f32 = 2) -> (
    y: f32[M, 64]
):
    launch grid=M
    v = load(x[program_id(0)]) * load(w) * by
    store(y[program_id(0)], v if bias is None else v + load(bias))

kernel pick(x: &f32[N], at: &i32[64]) -> (y: f32[64]):
    store(y, load(x[load(at)]))

kernel count(n: &i32[8]) -> (y: f32[8]):
    store(y, load(n).to(f32))
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("k.tile").write_text(SCALE, encoding="utf-8")


@pytest.mark.parametrize("name", ["softmax", "linear", "attention"])
def test_what_is_printed_passes_check(name):
    run("grad", EXAMPLES / f"{name}.tile", "-D", "T=f16", "-o", "back.tile")
    assert f"ok: {name}_backward" in run("check", "back.tile") and "f16[" in Path("back.tile").read_text()


def test_it_prints_what_a_call_runs():
    kernel, x = tw.load("k.tile").scale, np.ones((3000, 64), "f4")
    plan = gradient_of(
        kernel, kernel.header.bind(kernel.header.classify((x, x[0], x[:, 0]), {})), ["x", "w"], None
    ).plan
    for words in (["k.tile", "--wrt", "x", "w"], ["--wrt", "w,x", "k.tile"], ["--wrt", "x", "k.tile", "--wrt=w"]):
        assert run("grad", *words, "-k", "scale", "-D", "M=3000") == plan.text


def test_the_options_choose_the_gradients():
    usual, named = (run("grad", "k.tile", "-k", "scale", *words) for words in ([], ["--wrt", "bias", "by"]))
    assert "d_x: " in usual and "d_w: " in usual and "bias" not in usual and "no result depends on `unused`" in usual
    assert "d_bias: f32[64]" in named and "d_by: f32[1]" in named and "d_x" not in named
    assert "d_x_units" in run("grad", "k.tile", "-k", "pick", "--deterministic")


@pytest.mark.parametrize(
    ("words", "status", "said"),
    [
        ("-k scale --wrt biass", 2, "did you mean `bias`"),
        ("-k pick --wrt at", 2, "not a float argument"),
        ("-k pick -o k.tile", 2, "would be overwritten"),
        ("-k count", 1, "no float tensor"),
    ],
)
def test_mistakes(words, status, said):
    assert said in run("grad", "k.tile", *words.split(), status=status)


def test_explain_states_the_choices_and_the_workspace():
    words = "explain", "k.tile", "-k", "scale", "-D", "M=4096"
    found = json.loads(run(*words, "--wrt", "w", "--json"))
    notes = [(x["line"], note["applied"]) for x in found["lines"] for note in x["notes"] if note["kind"] == "gradient"]
    assert notes == [(5, "coarsening"), (5, "partial_sums")] and found["backward"]["kept"] == ["x"]
    (parts,) = found["backward"]["workspace"]
    count, size = int(re.fullmatch(r"f32\[(\d+), 64\]", parts["type"])[1]), parts["bytes"]
    assert (parts["name"], size, parts["saved"]) == ("d_w_parts", count * 64 * 4, False)
    assert all(f"workspace: {size:,} bytes" in run(*words, "--grad", *form) for form in ([], ["--html"]))
    assert "backward" not in run(*words)


def test_explain_gives_the_reason_where_there_is_no_gradient():
    assert "no float tensor" in run("explain", "k.tile", "-k", "count", "--grad")
    Path("k.tile").write_text("kernel busy(x: &mut f32[8]):\n    store(x, load(x) * 2)\n")
    report, _, reason = run("explain", "k.tile", "-k", "busy", "--grad").partition("backward pass")
    assert "load x" in report and "overwrites `x` in place" in reason
