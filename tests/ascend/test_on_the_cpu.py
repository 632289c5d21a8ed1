"""The MLIR for Ascend, lowered by upstream's passes, gives each covered case's answer."""

import re

import pytest
from ascend import plain_kernels, upstream
from cases import all_cases, example
from fuzz import trials

import tilewright as tw
from tilewright.lang.codes import Code

COVERED = 242
"""Of the shared cases. A change that refuses one of them fails."""
PLAIN_EXAMPLES = ("add", "softmax", "transpose", "matmul", "linear", "attention")


def test_every_shared_case_is_right_or_refused():
    covered = []
    for case in all_cases():
        try:
            upstream.build_of(case, case.arguments())
        except tw.CompileError as error:
            assert {found.code for found in error.diagnostics} == {Code.TARGET}, case.name
        else:
            case.check(upstream.on_cpu)
            covered.append(case.source)
    assert len(covered) >= COVERED
    assert set(map(example, PLAIN_EXAMPLES)) <= set(covered)


@pytest.mark.parametrize("case", plain_kernels.CASES, ids=lambda case: case.name)
def test_plain_kernel(case):
    case.check(upstream.on_cpu)


@pytest.mark.parametrize("generator", ["loops", "softmax", "schedules"])
def test_random_kernels(generator):
    kinds = [trials.attempt(trials.kernel_for(generator, seed, "ascend"), "ascend").kind for seed in range(8)]
    assert trials.OK in kinds and set(kinds) <= {trials.OK, "refused: E0401"}


@pytest.mark.parametrize(
    ("right", "wrong"),
    [(r"linalg.fill .* : memref.*", ""), (r"arith.minsi", "arith.maxsi")],
    ids=["no padding", "past the edge"],
)
def test_a_planted_fault_is_noticed(right, wrong, monkeypatch):
    compiled = upstream.compiled
    monkeypatch.setattr(upstream, "compiled", lambda text: compiled(re.sub(right, wrong, text)))
    with pytest.raises(AssertionError):
        next(case for case in plain_kernels.CASES if case.name == "box-at-7-9").check(upstream.on_cpu)
