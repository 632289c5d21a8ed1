"""The cases for sm_100a give their references' answers in the simulator, in the emulator and when printed."""

from dataclasses import replace
from functools import partial

import pytest
import skips
from backends import build_of, emulated, on_gpu, plan_of, simulated, simulated_both_ways
from cases import all_cases

from tilewright.runtime.devices.cuda import driver
from tilewright.semantic.ir.printer import print_program

TARGET = "sm_100a"


@pytest.fixture(scope="module", params=all_cases(TARGET), ids=lambda case: case.name)
def case(request):
    return request.param


def built(case):
    return build_of(plan_of(case, case.arguments(), TARGET))


def test_simulated_as_written_and_rewritten(case):
    case.check(simulated_both_ways)


def test_emulated(case):
    case.check(partial(emulated, target=TARGET))


def test_assembles_with_no_warning(case):
    build = built(case)
    assert build.cubin.startswith(b"\x7fELF") and build.binary.warnings == ()
    is_plain_and_scaled = case.name.startswith(("blackwell-plain-mx", "blackwell-plain-nv"))
    assert build.binary.spilled_bytes <= (8 if is_plain_and_scaled else 0)


@pytest.mark.parametrize("name", ["windows", "reinterpreted", "nvfp4", "pair", "plain-from-a-bias", "plain-sparse"])
def test_the_printed_program_gives_the_same(name):
    (case,) = (x for x in all_cases(TARGET) if x.name == f"blackwell-{name}")
    replace(case, source=print_program(built(case).lowered.program), statics={}).check(simulated)


@pytest.mark.gpu
def test_on_gpu(case):
    if driver.device(0).target.name != TARGET:
        pytest.skip(skips.NO_SM_100A)
    case.check(on_gpu)
