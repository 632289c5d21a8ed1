"""Which copies serve the windows of a narrowed view. Their values are checked as cases."""

import pytest
from backends import plan_of
from cases import narrowed
from cases.examples import edited
from compiling import lowered, ops_of, synchronization

from tilewright.semantic.ir import ops


@pytest.mark.parametrize("case", narrowed.CASES, ids=lambda case: case.name)
def test_whole_windows_go_by_tma_and_cost_the_consumer_nothing(case):
    body = plan_of(case, case.arguments(), "sm_90a").build().lowered.program.body
    producer, consumer = (role.body for role in ops_of(ops.Specialize, body)[0].roles)
    (branch,) = (op for op in ops_of(ops.If, producer) if ops_of(ops.TmaLoad, op.then))
    assert not ops_of(ops.CopyAsync, branch.then) and ops_of(ops.CopyAsync, branch.otherwise)
    assert ops_of(ops.TmaStore, consumer)
    (loop,) = (op for op in ops_of(ops.Loop, consumer) if op.is_innermost)
    assert synchronization(loop.body) == ["wait", "wgmma", "arrive"]


def test_beside_a_gather_a_narrowed_view_is_copied_by_threads():
    result = lowered(edited(narrowed.DEPTHS, {"b[:, k +: 64]": "b[63 - arange(64), k +: 64]"}))
    assert not ops_of((ops.TmaLoad, ops.CopyWait), result.program.body)
    assert any("another load needs `copy_async`" in remark.text for remark in result.remarks)
