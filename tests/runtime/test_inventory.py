"""Work on the host follows the GPU that is present, and never starts CUDA, which forked children would then lose."""

import ctypes
import os
import subprocess
import sys
from types import SimpleNamespace

import fake_cuda
import numpy as np
import pytest
from kernel_texts import TUNED, kernels

import tilewright as tw
from tilewright import library
from tilewright.runtime.devices.cuda import driver, inventory

X = np.ones(8, np.float32)


def test_work_on_the_host_follows_the_gpu_and_leaves_cuda_alone(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    gpu = fake_cuda.install(monkeypatch, capability=(8, 0), started=False)
    m = kernels()
    for y in (m.scale(X), m.scale.simulate(X), m.scale.simulate_as_written(X), tw.expr("x + x", x=X)):
        assert y.tolist() == [2] * 8
    assert library.sum(X) == 8 and m.scale.build().target == m.scale.build(X).target == "sm_80"
    with pytest.raises(tw.LaunchError, match="its tensors are on the CPU"):
        tw.compile(TUNED).double.tune(X)
    assert not gpu.started


@pytest.mark.parametrize(
    "visible, order, capability",
    [
        (None, None, (9, 0)),
        (None, "PCI_BUS_ID", (8, 6)),
        ("1,0", None, (8, 6)),
        ("1", "PCI_BUS_ID", (9, 0)),
        ("GPU-a", None, (8, 6)),
        ("MIG-c", None, (9, 0)),
        *((none, None, None) for none in ("", "-1", "2", "GPU-c")),
    ],
)
def test_the_first_gpu_is_the_one_that_cuda_would_take(monkeypatch, visible, order, capability):
    gpus = [(b"GPU-aa", 8, 6), None, (b"GPU-bb", 9, 0)]  # The process may not open the second.

    def put(outs, values):
        for out, value in zip(outs, values):
            getattr(out, "_obj", out).value = value

    nvml = SimpleNamespace(
        nvmlInit_v2=lambda: 0,
        nvmlShutdown=lambda: 0,
        nvmlDeviceGetCount_v2=lambda out: put([out], [len(gpus)]),
        nvmlDeviceGetHandleByIndex_v2=lambda at, out: put([out], [at + 1]) if gpus[at] else 4,
        nvmlDeviceGetUUID=lambda handle, out, size: put([out], gpus[handle.value - 1]),
        nvmlDeviceGetCudaComputeCapability=lambda handle, *outs: put(outs, gpus[handle.value - 1][1:]),
    )
    monkeypatch.setattr(ctypes, "CDLL", lambda name: nvml)
    monkeypatch.setattr(inventory, "_listed", inventory._listed.__wrapped__)
    monkeypatch.setattr(driver, "is_started", lambda: False)
    environment = {"CUDA_VISIBLE_DEVICES": visible, "CUDA_DEVICE_ORDER": order}
    monkeypatch.setattr(os, "environ", {name: value for name, value in environment.items() if value is not None})
    assert inventory.first_capability() == capability


@pytest.mark.gpu
def test_a_child_forked_after_work_on_the_host_can_use_the_gpu():
    code = f"""
import ctypes, os, numpy, torch, tilewright as tw
from tilewright import library
from tilewright.runtime.devices.cuda import inventory

double = tw.compile({TUNED!r}).double
for x in (numpy.ones(8, "f4"), torch.ones(8)):
    double(x), double.simulate(x), double.build(x).cubin, library.softmax(x), tw.expr("x + x", x=x)
found = inventory.first_capability(), double.build().target
if not (child := os.fork()):
    os._exit(ctypes.CDLL("libcuda.so.1").cuInit(0))
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), *found)
"""
    done, device = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True), driver.device(0)
    assert done.stdout.strip() == f"0 {device.capability} {device.target.name}", done.stderr
