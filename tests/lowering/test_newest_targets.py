"""The targets that no other test compiles for: ptxas takes their code, and block scales mean the same."""

import pytest
from backends import emulated, plan_of
from cases import all_cases


@pytest.mark.parametrize(
    ("target", "form", "block"), [("sm_100f", "mxfp8", 32), ("sm_103f", "mxfp4", 32), ("sm_110f", "nvfp4", 16)]
)
def test_block_scales_on_a_family_target(target, form, block):
    case = next(case for case in all_cases("sm_100a") if form in case.name and "a_scale=p_t" in case.source)
    assert f".block_scale.block{block} " in plan_of(case, case.arguments(), target).build().ptx
    case.check(lambda case, arguments: emulated(case, arguments, target))


@pytest.mark.parametrize("target", ["sm_120a", "sm_120f", "sm_121a", "sm_121f"])
def test_roles_get_their_registers(target):
    case = next(case for case in all_cases() if case.name.startswith("role-registers"))
    assert "setmaxnreg" in plan_of(case, case.arguments(), target).build().ptx
