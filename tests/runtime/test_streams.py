"""A launch is ordered with the stream of each of its tensors, and leaves the capture of a graph whole."""

import contextlib
import sys
from itertools import permutations

import fake_cuda
import numpy as np
import pytest
import skips
from kernel_texts import TUNED, kernels
from test_foreign_arrays import OnlyDLPack, only_interface

import tilewright as tw
from tilewright import library
from tilewright.library import expressions
from tilewright.runtime.bounded_cache import BoundedCache, MemoCache
from tilewright.runtime.devices.cuda import driver
from tilewright.runtime.devices.gpu.device_arrays import DeviceArray

torch = pytest.importorskip("torch")
X = np.arange(8, dtype=np.float32)
STREAMS = {"torch": 11, "cupy": 12, "dlpack": 13, "interface": 14, "bare interface": 0, "own": 0}
PAIRS = list(permutations(STREAMS, 2))


@pytest.fixture
def gpu(monkeypatch):
    fake_cuda.install_torch(monkeypatch, fake := fake_cuda.install(monkeypatch, devices=1), torch)
    fake.torch_stream = STREAMS["torch"]
    return fake


@pytest.fixture
def make(gpu, monkeypatch):
    """Gives an array of a kind, whose library works in the stream that `STREAMS` has for it."""

    class Producer(OnlyDLPack):
        def __dlpack__(self, stream, **options):
            driver.device(0).order(STREAMS["dlpack"], stream)
            return self.inner.__dlpack__(**options)

    cupy = fake_cuda.install_cupy(monkeypatch, STREAMS["cupy"])
    wrappers = {
        "cupy": lambda x: cupy.asarray(x.to_numpy()),
        "dlpack": Producer,
        "interface": lambda x: only_interface(x, stream=STREAMS["interface"]),
        "bare interface": lambda x: only_interface(x, stream=None),
        "own": lambda x: x,
    }
    return lambda kind, x=X: torch.tensor(x) if kind == "torch" else wrappers[kind](DeviceArray.of(x))


def test_each_stream_is_ordered_before_and_after_whatever_the_mix(gpu, make):
    scale = kernels().scale
    for kinds in PAIRS:
        x, y = map(make, kinds)
        for _ in range(3):
            launch = len(gpu.launches)
            for kind in kinds:
                gpu.enqueue(STREAMS[kind], (kind, launch))
            scale(x, y=y)
            assert {(kind, launch) for kind in kinds} <= gpu.launches[launch].after, kinds
            assert all(launch in gpu.ahead_of(STREAMS[kind]) for kind in kinds), kinds


def test_libraries_with_a_current_stream_need_no_wait(gpu, make):
    scale = kernels().scale
    for kinds in permutations(("torch", "cupy", "own"), 2):
        scale(make(kinds[0]), 2, make(kinds[1]))
        assert gpu.launches[-1].stream == STREAMS[kinds[0]] and not gpu.done


def test_a_buffer_is_filled_before_the_kernel_starts(gpu, make):
    total, ones = kernels().total, np.ones(8, np.int32)
    total(make("own", ones), sum_of=make("torch", ones[:1]))
    total(make("torch", ones), 0, sum_of=make("cupy", ones[:1]))
    assert "torch's fill" in gpu.launches[0].after and "memset" in gpu.launches[1].after


def test_an_expression_is_ordered_whichever_arrays_it_uses(gpu, make, monkeypatch):
    monkeypatch.setattr(
        expressions, "_CALLS", BoundedCache(8)
    )  # Nothing that was made for the stand-in may outlive it.
    monkeypatch.setattr(expressions, "_KERNELS", MemoCache(expressions._compile, 8))
    gpu.enqueue(STREAMS["dlpack"], "earlier")
    tw.expr("x + y", unused=make("cupy"), x=make("torch"), y=make("dlpack"))
    assert "earlier" in gpu.launches[0].after and 0 in gpu.done


def test_simulating_and_tuning_copy_after_every_stream(gpu, make, monkeypatch, tmp_path):
    monkeypatch.setenv("TILEWRIGHT_TUNING", str(tmp_path))
    monkeypatch.setenv("TILEWRIGHT_JOBS", "1")
    gpu.enqueue(STREAMS["torch"], "before simulating")
    kernels().scale.simulate(make("own"), y=make("torch"))
    assert "before simulating" in gpu.done
    gpu.enqueue(STREAMS["torch"], "before tuning")
    x = np.ones(64, np.float32)
    tw.compile(TUNED).staged.tune(make("own", x), y=make("torch", x), candidates=[{"BLOCK": 64}])
    assert "before tuning" in gpu.copies[0]


def test_a_call_is_captured_whole_or_refused(gpu, make):
    m, ones = kernels(), np.ones(8, np.int32)
    x, own, lent, count = make("torch"), make("own"), make("dlpack"), make("own", ones[:1])
    gpu.captured = {STREAMS["torch"]}
    m.scale(x, 2, own)
    with pytest.raises(tw.LaunchError, match="stream of `bias` is being captured.*that of `x` is not"):
        m.scale(own, 2, x)
    with pytest.raises(tw.LaunchError, match="stream of `x` is being captured.*that of `sum_of` is not"):
        m.total(make("torch", ones), sum_of=count)
    with pytest.raises(tw.LaunchError, match="`bias` waits for its kernel"):
        m.scale(x, 2, lent)
    assert [launch.stream for launch in gpu.launches] == [STREAMS["torch"]]


def test_memory_that_lasts_is_allocated_while_another_stream_is_captured(gpu):
    gpu.captured = {STREAMS["torch"] + 1}
    assert library.sum(torch.ones(1 << 15)).item() == 1 << 15 and "cuMemAlloc" in gpu.calls


def test_a_result_is_freed_during_a_capture(gpu, make):
    address = (y := kernels().scale(make("bare interface"), 2, make("torch"))).memory.address
    gpu.capturing = True
    assert address not in gpu.freed
    del y
    assert address in gpu.freed


class InItsStream(OnlyDLPack):
    """A producer whose stream is not the one that PyTorch has current at the call."""

    def __init__(self, inner, stream):
        self.inner, self.stream = inner, stream

    def __dlpack__(self, **options):
        with torch.cuda.stream(self.stream):
            return self.inner.__dlpack__(**options)


def real(kind, stream):
    """An array of zeros, and a tensor of the same memory."""
    if kind == "own":
        return (own := DeviceArray.of(0 * X)), torch.from_dlpack(own)
    x = torch.zeros(8, device="cuda")
    if kind == "cupy":
        return pytest.importorskip("cupy").from_dlpack(x), x
    if kind == "dlpack":
        return InItsStream(x, stream), x
    named = None if kind == "bare interface" else stream.cuda_stream
    return x if kind == "torch" else only_interface(x, version=3, stream=named), x


@pytest.mark.gpu
@pytest.mark.parametrize("slow", [0, 1], ids=["slow input", "slow buffer"])
@pytest.mark.parametrize("kinds", PAIRS, ids="-".join)
def test_real_streams(kinds, slow):
    """One stream is held up. Both write their array before the call, and the buffer's reads it afterwards."""
    streams = {kind: torch.cuda.Stream() if side else torch.cuda.default_stream() for kind, side in STREAMS.items()}
    (x, x_view), (y, y_view) = (real(kind, streams[kind]) for kind in kinds)
    scale, found = kernels().scale, torch.zeros(8, device="cuda")
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.cuda.stream(streams["torch"]))
        if "cupy" in kinds:
            stack.enter_context(of_cupy := sys.modules["cupy"].cuda.Stream(non_blocking=True))
            streams["cupy"] = torch.cuda.ExternalStream(of_cupy.ptr)
        for value in (1, 5):  # The first round loads the kernels, which waits for the whole device.
            torch.cuda.synchronize()
            for at, view in enumerate((x_view, y_view)):
                with torch.cuda.stream(streams[kinds[at]]):
                    torch.cuda._sleep(50_000_000 if at == slow else 1)
                    view.fill_(value)
            scale(x, y=y)
            with torch.cuda.stream(streams[kinds[1]]):
                found.copy_(y_view)
    torch.cuda.synchronize()
    assert found.tolist() == y_view.tolist() == [10] * 8


@pytest.mark.gpu
@pytest.mark.parametrize("jax_first", [True, False])
def test_a_tensor_beside_an_array_of_jax(jax_first):
    """Both are still being computed at the call."""
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip(skips.NO_JAX_FOR_GPU)
    scale, tensor, ones = kernels().scale, torch.zeros(8, device="cuda"), jax.numpy.ones((4096, 4096), "float32")
    slowly = jax.jit(lambda x, value: (x @ x @ x)[0, :8] * (value / 4096**2))
    for value in (1, 5):
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(50_000_000)
            tensor.fill_(value)
            array = slowly(ones, float(value))
            y = scale(array, 2, tensor) if jax_first else scale(tensor, 2, array)
            assert y.tolist() == [3 * value] * 8


@pytest.mark.gpu
def test_freeing_a_result_leaves_a_real_capture_whole_and_gives_the_memory_back():
    x, graph = torch.ones(8, device="cuda"), torch.cuda.CUDAGraph()
    held, device = [kernels().scale(only_interface(x), 2, x)], driver.device(0)
    address = held[0].memory.address
    with torch.cuda.graph(graph):
        x += 1
        held.clear()
        x += 1
    with device.current():
        status = device.cu.cuMemGetAddressRange(address)[0]
    graph.replay()
    assert x.tolist() == [3] * 8 and status != device.cu.CUresult.CUDA_SUCCESS


@pytest.mark.gpu
def test_freeing_waits_for_a_reader_in_another_stream():
    lent, found = torch.from_dlpack(DeviceArray.of(X)), torch.zeros(8, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(side := torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        found.copy_(lent)
    del lent
    assert side.query() and found.tolist() == X.tolist()
