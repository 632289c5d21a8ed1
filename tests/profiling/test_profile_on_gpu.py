"""Profiling on a real GPU. Other tests may share it, so nothing here depends on how long anything takes."""

from dataclasses import replace
from math import prod

import backends
import numpy as np
import planted
import pytest
from cases import EXAMPLES, all_cases
from sampling import in_sample
from test_profile import COUNTING

import tilewright as tw
from tilewright.lowering.probes.plan import Tactics
from tilewright.runtime.devices.cuda.launch import CudaLaunch
from tilewright.runtime.devices.gpu.device_arrays import DeviceArray
from tilewright.runtime.kernels import Kernel
from tilewright.runtime.profiling.builds import instrumented_build
from tilewright.runtime.profiling.samples import Selection
from tilewright.semantic.ir.dtypes import U8

pytestmark = pytest.mark.gpu


@pytest.mark.only_if(holds=lambda case: in_sample(f"{case.name} probes on a GPU", 3))
@pytest.mark.parametrize("case", all_cases(), ids=lambda case: case.name)
def test_instrumented_builds_give_the_right_results(case, monkeypatch):
    buffers = []

    def prepare(kernel, device, call):
        plan = kernel.plan(call, device.target, device.num_sms)
        if plan.is_empty:
            return CudaLaunch(plan, device, call)
        build = instrumented_build(plan.build(), Tactics())
        blocks = prod(plan.launched_grid(build.lowered.interface))
        selection = Selection.within(1 << 20, blocks, build.lowered.roles.warps, 64)
        buffers.append(DeviceArray(U8, (selection.size_bytes,)))
        scalars = plan.scalars | selection.parameters(buffers[-1].memory.address)
        return CudaLaunch(replace(plan, instance=build.instance, scalars=scalars), device, call)

    monkeypatch.setattr(Kernel, "_prepare", prepare)
    backends.kernel_of.cache_clear()
    try:
        case.check(backends.on_gpu)
    finally:
        backends.kernel_of.cache_clear()


@pytest.mark.only_if(holds=lambda case: in_sample(f"{case.name} profiled on a GPU", 6))
@pytest.mark.parametrize("case", all_cases(), ids=lambda case: case.name)
def test_any_kernel_is_profiled_and_its_footprint_is_within_its_tensors(case, monkeypatch):
    call = Kernel.__call__

    def profile_first(kernel, /, *arguments, **named):
        plan = backends.plan_of(case, case.arguments())
        if not plan.is_empty:
            found = kernel.profile(*arguments, **named)
            spans = [np.diff(x.byte_range)[0] + 64 for x in plan.tensors.values() if not x.is_empty]
            assert found.json()["usage"]["dram_bytes"] <= 2 * sum(spans)
            assert "Bound by" in str(found) and "the timeline" in found.html() and found.trace()["traceEvents"]
        return call(kernel, *arguments, **named)

    monkeypatch.setattr(Kernel, "__call__", profile_first)
    case.check(backends.on_gpu)


def test_a_matmul_has_its_flops_and_waits():
    found = tw.load(EXAMPLES / "matmul.tile").matmul.profile(*planted.matrices(1024, 512)).json()
    assert found["usage"]["flops"] == 2 * 1024 * 1024 * 512 and found["dropped"] == 0
    assert found["usage"]["dram_bytes"] == 2 * (2 * 1024 * 512 + 1024 * 1024)
    assert sum(role["shares"]["full"] for role in found["roles"]) > 0


def test_the_block_with_more_work_has_more_iterations():
    found = planted.profile("ragged").json()
    loads = [x for x in found["intervals"] if (x["line"], x["activity"]) == (planted.line_of("its load"), "load")]
    ahead_of_the_loop, in_the_loop = 4 * 256, 4 * (255 * 16 + 160)
    assert sorted(x["count"] for x in loads) == [ahead_of_the_loop, in_the_loop]


@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_tensors_stay_as_they_were_and_the_kernel_prints_once(library, capsys):
    module = pytest.importorskip(library)
    x = module.ones(1000, device="cuda") if library == "torch" else module.ones(1000, np.float32)
    y, kernel = x * 7, tw.compile(COUNTING).count
    assert kernel.profile(x, y=y).json()["blocks"] == 8
    assert (x == 1).all() and (y == 7).all() and capsys.readouterr().out.count("first") == 1
    with pytest.raises(tw.LaunchError, match="negative"):
        kernel.profile(-x)
