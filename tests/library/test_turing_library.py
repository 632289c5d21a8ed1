"""The library's kernels for sm_75: in the simulator, and on a newer GPU from their PTX."""

import numpy as np
import pytest
from attention_model import BF16, E4M3, Call, check
from sampling import THOROUGH

import tilewright as tw
from tilewright import library
from tilewright.library.common import launches, operands
from tilewright.library.common.operations import OPERATIONS
from tilewright.runtime.devices.cuda import driver
from tilewright.runtime.devices.gpu.device_arrays import DeviceArray
from tilewright.runtime.settings import Settings
from tilewright.targets import TARGETS

SM_75, F16, F32 = TARGETS["sm_75"], np.dtype(np.float16), np.dtype(np.float32)


def forget():
    launches.kernels.cache_clear()
    for operation in OPERATIONS.values():
        operation.forget()


@pytest.fixture(params=["simulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def on_turing(request, monkeypatch):
    """Calls a function of the library with NumPy arrays. No kernel may spill."""
    plans, plan, on_gpu = [], tw.Kernel.plan, request.param == "gpu"
    monkeypatch.setattr(tw.Kernel, "plan", lambda *x, **named: plans.append(plan(*x, **named)) or plans[-1])
    monkeypatch.setattr(operands, "HOST", operands.TargetMachine(SM_75, 4))
    monkeypatch.setattr(Settings, "host_target", lambda settings, device=None: SM_75)
    if on_gpu:
        monkeypatch.setattr(driver.device(0), "target", SM_75)
        monkeypatch.setattr(Settings, "target_on", lambda settings, device: SM_75)

    def put(x):
        return DeviceArray.of(np.ascontiguousarray(x)) if on_gpu and isinstance(x, np.ndarray) else x

    def get(x):
        return x.to_numpy() if isinstance(x, DeviceArray) else x

    def call(function, *arguments, **named):
        found = function(*map(put, arguments), **{name: put(x) for name, x in named.items()})
        return tuple(map(get, found)) if isinstance(found, tuple) else get(found)

    forget()
    yield call
    forget()
    assert {(x.build().target, x.build().binary.spilled_bytes) for x in plans} == {("sm_75", 0)}


@pytest.mark.only_if(holds=lambda on_turing, dtype, sizes: THOROUGH or on_turing == "gpu" or dtype == F16)
@pytest.mark.parametrize("sizes", [(256, 256, 80), (9, 72, 520), (70, 50, 301)], ids=str)
@pytest.mark.parametrize("dtype", [F16, BF16, F32, np.dtype(np.int8), E4M3], ids=str)
def test_matmul(on_turing, dtype, sizes):
    (m, n, k), rng = sizes, np.random.default_rng(0)
    a, b = (rng.integers(-2, 3, shape).astype(dtype) for shape in ((m, k), (k, n)))
    found = on_turing(library.matmul, a, b)
    np.testing.assert_array_equal(found, (a.astype(F32) @ b.astype(F32)).astype(found.dtype))


@pytest.mark.gpu
@pytest.mark.parametrize("on_turing", ["gpu"], indirect=True)
def test_a_large_matmul_and_its_softmax(on_turing):
    a, b = np.random.default_rng(0).integers(-1, 2, (2, 2048, 2048)).astype(F16)
    np.testing.assert_array_equal(found := on_turing(library.matmul, a, b), a.astype(F32) @ b.astype(F32))
    weights = np.exp(found.astype(F32) - found.max(axis=1, keepdims=True))
    np.testing.assert_allclose(on_turing(library.softmax, found), weights / weights.sum(1, keepdims=True), atol=1e-3)


def is_sampled(on_turing, dtype, size, queries):
    return THOROUGH or on_turing == "gpu" or (dtype, size, queries) in ((F16, 256, 80), (BF16, 64, 1))


@pytest.mark.only_if(holds=is_sampled)
@pytest.mark.parametrize(("size", "queries"), [(64, 1), (64, 80), (128, 80), (256, 80)])
@pytest.mark.parametrize("dtype", [F16, BF16, F32], ids=str)
def test_attention_and_its_gradients(on_turing, dtype, size, queries):
    check(on_turing, Call((queries,), (80,), heads=1, kv_heads=1, size=size, dtype=dtype))
