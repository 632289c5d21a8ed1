"""The target of each compute capability, what each runs, and the advice that it gets."""

import re
import warnings
from dataclasses import replace

import fake_cuda
import numpy as np
import pytest
from kernel_texts import kernels

import tilewright as tw
from tilewright.runtime.devices.cuda import driver, peaks
from tilewright.runtime.devices.gpu.device_arrays import DeviceArray
from tilewright.targets import TARGETS, compatibility, nvidia

X = np.arange(300, dtype=np.float32)
KNOWN = {
    (8, 0): "sm_80",
    (8, 6): "sm_86",
    (8, 7): "sm_87",
    (8, 8): "sm_86",
    (8, 9): "sm_89",
    (9, 0): "sm_90a",
    (10, 0): "sm_100a",
    (10, 3): "sm_103a",
    (10, 7): "sm_103f",
    (11, 0): "sm_110a",
    (12, 0): "sm_120a",
    (12, 1): "sm_121a",
}
UNKNOWN = {
    (9, 1): "sm_89",
    (10, 1): "sm_89",
    (10, 2): "sm_100f",
    (10, 9): "sm_103f",
    (11, 2): "sm_110f",
    (12, 5): "sm_121f",
    (13, 0): "sm_120",
}
NEEDY = """
kernel memory():
    launch grid=1
    acc = tmem(f32[128, 64])

kernel integers():
    launch grid=1
    tcgen05_mma(shared(i8[128, 32]), shared(i8[64, 32]).T, tmem(i32[128, 64]))

kernel plain(a: &i8[128, K], b: &i8[128, K]) -> (c: i32[128, 128]):
    launch grid=1
    acc = zeros(i32[128, 128])
    for k in range(0, K, 64):
        acc = dot(load(a[:, k +: 64]), load(b[:, k +: 64]).T, acc)
    store(c, acc)
"""


@pytest.mark.parametrize(("capability", "target"), (KNOWN | UNKNOWN).items())
def test_the_target_follows_the_device_and_an_unknown_one_warns_once(monkeypatch, capability, target):
    is_later_major = capability[0] > TARGETS[target].capability[0]
    gpu = fake_cuda.install(monkeypatch, capability=capability, rejects_cubins=is_later_major)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        np.testing.assert_array_equal(kernels().scale(DeviceArray.of(X)).to_numpy(), 2 * X)
        assert gpu.launches[0].build.target == kernels().scale.build().target == target
    assert [target in str(warning.message) for warning in caught] == [True] * (capability in UNKNOWN)


@pytest.mark.parametrize(
    ("target", "capabilities"),
    [
        ("sm_90a", [(9, 0)]),
        ("sm_100a", [(10, 0)]),
        ("sm_100f", [(10, 0), (10, 2), (10, 3), (10, 7), (10, 9)]),
        ("sm_103f", [(10, 3), (10, 7), (10, 9)]),
        ("sm_110f", [(11, 0), (11, 2)]),
        ("sm_120f", [(12, 0), (12, 1), (12, 5)]),
        ("sm_120", [(12, 0), (12, 1), (12, 5), (13, 0)]),
    ],
)
def test_how_far_a_target_reaches(target, capabilities):
    assert [x for x in sorted(KNOWN | UNKNOWN) if compatibility.runs(x, TARGETS[target])] == capabilities


def test_no_cuda_device_runs_another_vendors_target():
    assert not compatibility.runs((13, 0), replace(nvidia.SM_80, name="gfx942"))


@pytest.mark.parametrize(
    ("capability", "target", "kernel", "help"),
    [
        ((12, 0), None, "memory", r"this GPU \(.* 12.0\) lacks the feature; write it with plain .* `--target sm_100a`"),
        ((10, 3), None, "integers", r"this GPU .* lacks the feature; use `dot`, or simulate .* `--target sm_100a`"),
        ((10, 3), "sm_100f", "integers", "use `dot`, or compile for one of sm_100a, sm_110a"),
    ],
)
def test_advice_suits_the_gpu_unless_the_user_chose_the_target(monkeypatch, capability, target, kernel, help):
    fake_cuda.install(monkeypatch, capability=capability)
    with pytest.raises(tw.CompileError, match="E0401") as caught:
        tw.compile(NEEDY, target=target)[kernel].build()
    assert re.fullmatch(help, caught.value.diagnostics[0].help)


@pytest.mark.parametrize(("target", "has_integers"), [("sm_103a", False), ("sm_110a", True)])
def test_a_plain_dot_of_integers_takes_the_mma_that_the_target_has(target, has_integers):
    ptx = tw.compile(NEEDY, target=target).plain.build().ptx
    assert ("kind::i8" in ptx, "mma.sync" in ptx) == (has_integers, not has_integers)


def test_a_b300_has_no_known_peak_for_integers(monkeypatch):
    fake_cuda.install(monkeypatch, capability=(10, 3))
    assert peaks.tensor_flops_per_cycle(driver.device(0)) == 8192
    assert not peaks.flops_per_second(driver.device(0), tw.compile(NEEDY).plain.build().lowered.program)


def test_a_result_tuned_under_the_gpus_former_target_still_serves(monkeypatch):
    fake_cuda.install(monkeypatch, capability=(12, 0))
    source = "kernel former[B: int = 128](x: &f32[N]) -> (y: f32[B]):\n    store(y, load(x[0 +: B]))\n"
    x = DeviceArray.of(np.ones(1024, np.float32))
    tw.compile(source, target="sm_120").former.tune(x, candidates=[{"B": 512}])
    assert tw.compile(source).former.build(x).title == "former[B=512] for sm_120a"
