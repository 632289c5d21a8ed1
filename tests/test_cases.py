"""Every case gives its reference's answer in the simulator, in the emulator, natively on the CPU, and on the GPU."""

from functools import cache, partial

import pytest
from backends import build_of, emulated, kernel_of, native, on_gpu, plan_of, simulated_both_ways
from cases import all_cases
from cases.amd import cases_for
from native_code import unoptimized
from refusals import assert_refused, refusal
from sampling import in_sample

from tilewright.runtime.devices import vendors

TARGETS = ("sm_90a", "sm_80")


@pytest.fixture(scope="module", params=all_cases(), ids=lambda case: case.name)
def case(request):
    """With this scope the tests of one case run together, and share its builds."""
    return request.param


def is_sampled(case, target):
    return target == "sm_90a" or in_sample(f"{case.name} {target}", 6)


def is_sampled_for_ptxas(case, target):
    return in_sample(f"{case.name} ptxas {target}", 3 if target == "sm_90a" else 8)


@cache
def amd_cases(chip):
    """With their layouts written for the chip's lanes."""
    return {case.name: case for case in cases_for(chip)}


def build_for(case, target):
    """The build, or None once the target has refused the case as `refusals.py` says that it must."""

    def build():
        return build_of(plan_of(case, case.arguments(), target))

    if code := refusal(case.name, target):
        assert_refused(code, build)
        return None
    return build()


@pytest.mark.only_if(holds=is_sampled)
@pytest.mark.parametrize("target", TARGETS)
def test_simulated_as_written_and_rewritten(case, target):
    if build_for(case, target):
        case.check(partial(simulated_both_ways, target=target))


@pytest.mark.only_if(holds=lambda case: in_sample(f"{case.name} native", 4))
def test_native(case):
    if code := refusal(case.name, "cpu"):
        assert_refused(
            code, lambda: kernel_of(case.source, case.kernel, "cpu").build(**case.arguments(), **case.statics)
        )
    elif in_sample(f"{case.name} native", 8):
        case.check(native)
    else:
        with unoptimized():
            case.check(native)


@pytest.mark.only_if(holds=is_sampled)
@pytest.mark.parametrize("target", TARGETS)
def test_emulated(case, target):
    if build_for(case, target):
        case.check(partial(emulated, target=target))


@pytest.mark.only_if(holds=is_sampled_for_ptxas)
@pytest.mark.filterwarnings("ignore::tilewright.CompileWarning")
@pytest.mark.parametrize("target", TARGETS)
def test_assembles(case, target):
    if build := build_for(case, target):
        assert build.cubin.startswith(b"\x7fELF")


@pytest.mark.gpu
def test_on_gpu(case):
    if (target := vendors.device(0).target).is_amd:
        case = amd_cases(target.name)[case.name]
        if not build_for(case, target.name):
            return
    case.check(on_gpu)


@pytest.mark.gpu
def test_an_amd_gpu_s_own_cases():
    if (target := vendors.device(0).target).is_amd:
        for case in all_cases(target.name):
            if build_for(case, target.name):
                case.check(on_gpu)
