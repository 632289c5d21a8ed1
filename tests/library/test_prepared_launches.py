"""The path that calls take on a GPU, against a stand-in for the driver."""

from functools import partial

import fake_cuda
import numpy as np
import pytest
from kernel_texts import kernels

import tilewright as tw
from tilewright.library.common import launches
from tilewright.library.common.operations import OPERATIONS
from tilewright.library.matmuls import dense as products
from tilewright.library.matmuls.tiling import Tiling
from tilewright.library.norms import functions as norms
from tilewright.library.softmaxes import functions as softmaxes
from tilewright.library.sums import functions as totals
from tilewright.lowering.abi import SlotKind
from tilewright.runtime.calls.launch_plans import COUNTER_BYTES, COUNTERS
from tilewright.runtime.devices.cuda import driver
from tilewright.runtime.devices.gpu.counters import SPARE_BYTES
from tilewright.runtime.devices.gpu.device_arrays import DeviceArray
from tilewright.semantic.ir.dtypes import I32


@pytest.fixture
def gpu(monkeypatch):
    """Nothing that was made for the stand-in may outlive it."""
    monkeypatch.setattr(launches, "kernels", launches.kernels.__wrapped__)
    for operation in OPERATIONS.values():
        monkeypatch.setattr(operation, "_routes", type(operation._routes)(8))
        monkeypatch.setattr(operation, "_latest", {})
    return fake_cuda.install(monkeypatch)


@pytest.fixture
def torch(gpu, monkeypatch):
    fake_cuda.install_torch(monkeypatch, gpu, torch := pytest.importorskip("torch"))
    return torch


def integers(*shape, seed=0):
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(np.float16)


def test_later_calls_reuse_the_launch_and_the_counters(gpu):
    for seed, scale in enumerate((1.0, 2.0)):
        a, b = integers(2, 20, 256, seed=seed), integers(256, 64, seed=seed)
        found = products.matmul(DeviceArray.of(a), DeviceArray.of(b), scale_a=scale, tiling=Tiling(128, 64, splits=2))
        np.testing.assert_array_equal(found.to_numpy(), scale * (a.astype(float) @ b))
        assert totals.sum(found).to_numpy() == scale * (a.astype(float) @ b).sum()
    assert [len(x) for x in OPERATIONS["matmul"]._routes.values()] == [1] and len(gpu.launches) == 6
    (kept,) = driver.device(0).counters.values()
    assert not fake_cuda.view_at(kept, I32.numpy, (COUNTERS,), (1,)).any()


@pytest.mark.parametrize(
    ("a", "b", "names"),
    [
        (integers(130, 301), integers(301, 128), ["align", "specialized"]),
        (integers(131, 301), integers(301, 129), ["align", "align", "specialized"]),
        (integers(2, 70, 301), integers(2, 301, 512), ["align", "specialized"]),
        (integers(130, 272).astype(np.int8), integers(272, 128).astype(np.int8), ["align", "specialized"]),
        (integers(130, 301), integers(301, 64), ["plain"]),
        (integers(130, 3).astype(np.int8), integers(3, 128).astype(np.int8), ["plain"]),
    ],
    ids=["one", "both", "batch", "i8-along-n", "used-too-little", "tiny-rows"],
)
def test_an_operand_that_tma_cannot_read_is_copied_if_it_is_used_enough(gpu, a, b, names):
    found = products.matmul(DeviceArray.of(a), DeviceArray.of(b), out_dtype="f32")
    np.testing.assert_array_equal(found.to_numpy(), a.astype(float) @ b)
    assert [x.build.instance.program.name for x in gpu.launches][: len(names)] == names


@pytest.mark.parametrize("width", [40000, 16411, 33001])
def test_a_cluster_shares_each_of_a_few_wide_rows(gpu, width):
    x = np.random.default_rng(0).standard_normal((2, width)).astype(np.float32)
    x[0, : width // 2], x[1] = -np.inf, -np.inf
    wanted = np.stack([np.exp(x[0].astype(float)) / np.exp(x[0].astype(float)).sum(), np.full(width, np.nan)])
    np.testing.assert_allclose(softmaxes.softmax(DeviceArray.of(x)).to_numpy(), wanted, 1e-5)
    assert [x.build.instance.program.name for x in gpu.launches] == ["across_cluster"]


def test_an_array_may_be_passed_twice(gpu):
    x, w = integers(3, 64), integers(64)
    wanted, x, w = norms.layer_norm(x, w, w), DeviceArray.of(x), DeviceArray.of(w)
    np.testing.assert_array_equal(norms.layer_norm(x, w, w, out=x).to_numpy(), wanted)


def test_only_the_users_own_outputs_count_as_written(torch):
    x, out = torch.ones(2, 64), torch.ones(2, 64)
    for calls in range(1, 4):
        new, _ = softmaxes.softmax(x), softmaxes.softmax(x, out=out)
        assert (x._version, new._version, out._version) == (0, 0, calls)


def test_libraries_mix_and_their_streams_are_ordered(gpu, torch):
    gpu.torch_stream, out = 7, torch.zeros(2, 64)
    for call in range(2):
        gpu.enqueue(7, work := f"before call {call}")
        softmaxes.softmax(DeviceArray.of(np.ones((2, 64), np.float32)), out=out)
        assert work in gpu.launches[call].after and call in gpu.ahead_of(7) and (out == 1 / 64).all()


def test_counters_that_are_kept_lie_outside_the_allocator_and_no_graph_shares_them(gpu, torch):
    def counters_in(stream):
        gpu.torch_stream = stream
        assert totals.sum(torch.ones(100)).item() == 100
        return gpu.launches[-1].of(SlotKind.POINTER)["counters"]

    first, second = counters_in(7), counters_in(8)
    assert counters_in(7) == first != second and gpu.memory.keys() == {first, second}
    gpu.captured = {7}
    assert counters_in(7) not in gpu.memory and not gpu.freed


def test_only_a_single_small_launch_has_its_workspace_beside_the_counters(gpu, torch):
    def is_beside(x, sharing=None):
        assert totals.sum(x, sharing=sharing).item() == x.numel()
        pointers = gpu.launches[-1].of(SlotKind.POINTER)
        return pointers["partials"] == pointers["counters"] + COUNTER_BYTES

    assert is_beside(torch.ones(20000))
    assert not is_beside(torch.ones(30, 30)[:, :20])
    blocks = SPARE_BYTES // 8 + 1
    assert not is_beside(torch.ones(blocks * 64, dtype=torch.float64), totals.Sharing(1, 1, blocks))


def test_the_latest_route_serves_only_its_own_arrays(torch):
    x = torch.arange(128.0).reshape(2, 64) / 64
    for other in (x[:1], x.half(), x.T, x.T.contiguous().T, x.flatten()[1:65][None], x.numpy()):
        for each in (x, x, other, other, x):
            found = torch.as_tensor(softmaxes.softmax(each))
            torch.testing.assert_close(found, torch.as_tensor(each).softmax(-1))


def test_a_repeated_call_looks_up_no_shapes(torch):
    x, routes = torch.ones(2, 64), OPERATIONS["softmax"]._routes
    for _ in range(2):
        softmaxes.softmax(x)
    routes.clear()
    assert (softmaxes.softmax(x) == 1 / 64).all() and not routes


@pytest.mark.filterwarnings("ignore:.*(nested tensors|Sparse)")
@pytest.mark.parametrize("is_library", [False, True])
def test_what_is_no_dense_tensor_is_refused_after_calls_with_one(torch, is_library):
    call, x = softmaxes.softmax if is_library else partial(kernels().scale, by=2.0), torch.ones(2, 64)
    x = x if is_library else x[0]
    nested, sparse = torch.nested.nested_tensor([x, x[:1]]), torch.ones(2, 64).to_sparse_csr()
    for wrong, problem in ((None, "array"), ([1.0], "array"), (nested, "nested"), (sparse, "sparse")):
        for _ in range(3):
            call(x)
        with pytest.raises(tw.LaunchError, match=problem):
            call(wrong)
    if is_library:
        assert torch.vmap(call)(nested).is_nested
    else:
        with pytest.raises(RuntimeError, match="Nested batching rule"):
            torch.vmap(call)(nested)


def test_cupys_arrays_run_in_its_current_stream(gpu, monkeypatch):
    cupy = fake_cuda.install_cupy(monkeypatch, 55)
    for seed in range(3):
        total = totals.sum(cupy.asarray(x := integers(300, seed=seed)))
        assert type(total) is cupy.ndarray and total.inner.to_numpy() == x.sum()
    assert {launch.stream for launch in gpu.launches} == {55} and not gpu.done


def test_arrays_must_be_in_one_place(gpu):
    with pytest.raises(tw.LaunchError, match="`b` is on the CPU, and `a` is on cuda:0"):
        products.matmul(DeviceArray.of(integers(8, 8)), integers(8, 8))


def test_a_custom_call_of_xla_uses_its_stream_and_its_memory(gpu, monkeypatch):
    jax = pytest.importorskip("jax")
    fake_cuda.install_jax(monkeypatch, gpu, stream=7)
    scale, a, b = kernels().scale, integers(20, 256), integers(256, 72)

    def step(a, b, by):
        product = products.matmul(a, b, out_dtype="f32", tiling=Tiling(128, 64, splits=2))
        return totals.sum(scale(product[0], by))

    with jax.default_device(jax.devices("cpu")[0]):
        wanted = (a.astype(float) @ b)[0].sum()
        assert jax.jit(step)(a, b, 3.0) == 3 * wanted
        assert step(jax.numpy.asarray(a), jax.numpy.asarray(b), 2.0) == 2 * wanted
    assert len(gpu.launches) == 8 and {launch.stream for launch in gpu.launches} == {7}
    assert gpu.memory.keys() == {driver.device(0).counters[7]}
