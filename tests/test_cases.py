"""Every case gives its reference's answer in the simulator, in the emulator, natively on the CPU, and on the GPU."""

from functools import partial

import pytest
from backends import build_of, emulated, native, on_gpu, plan_of, simulated_both_ways
from cases import all_cases
from sampling import in_sample

import tilewright as tw
from tilewright.lang.codes import Code
from tilewright.lowering.backends.cpu.plan import find_obstacle

TARGETS = ("sm_90a", "sm_80")


@pytest.fixture(scope="module", params=all_cases(), ids=lambda case: case.name)
def case(request):
    """With this scope the tests of one case run together, and share its builds."""
    return request.param


def sample(case, purpose, one_in):
    if not in_sample(f"{case.name} {purpose}", one_in):
        pytest.skip("not in the sample")


def build_for(case, target):
    """Skips a case that asks for more than the older target has."""
    try:
        return build_of(plan_of(case, case.arguments(), target))
    except tw.CompileError as fault:
        if target == "sm_80" and fault.diagnostics[0].code in (Code.TARGET, Code.SHARED_MEMORY):
            pytest.skip(fault.diagnostics[0].message)
        raise


@pytest.mark.parametrize("target", TARGETS)
def test_simulated_as_written_and_rewritten(case, target):
    sample(case, target, 1 if target == "sm_90a" else 3)
    build_for(case, target)
    case.check(partial(simulated_both_ways, target=target))


def test_native(case):
    sample(case, "native", 4)
    if found := find_obstacle(plan_of(case, case.arguments()).program):
        pytest.skip(f"{found.what} needs a GPU")
    case.check(native)


@pytest.mark.parametrize("target", TARGETS)
def test_emulated(case, target):
    sample(case, target, 1 if target == "sm_90a" else 3)
    build_for(case, target)
    case.check(partial(emulated, target=target))


@pytest.mark.filterwarnings("ignore::tilewright.CompileWarning")
@pytest.mark.parametrize("target", TARGETS)
def test_assembles(case, target):
    sample(case, f"ptxas {target}", 3 if target == "sm_90a" else 6)
    assert build_for(case, target).cubin.startswith(b"\x7fELF")


@pytest.mark.gpu
def test_on_gpu(case):
    case.check(on_gpu)
