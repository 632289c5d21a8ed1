"""Arrays that come through DLPack or `__cuda_array_interface__`."""

import gc
import weakref
from types import ModuleType, SimpleNamespace

import fake_cuda
import ml_dtypes
import numpy as np
import pytest
from kernel_texts import kernels, view

import tilewright as tw
from tilewright import library
from tilewright.runtime.devices.gpu.device_arrays import DeviceArray
from tilewright.runtime.frameworks import dlpack
from tilewright.runtime.frameworks.arrays import NUMPY
from tilewright.semantic.ir.dtypes import DTYPES

X = np.arange(300, dtype=np.float32)
COPY = "kernel k[T: dtype](x: &T[N]) -> (y: T[N]):\n    launch grid=1\n    store(y[0 +: 8], load(x[0 +: 8]))"


class OnlyDLPack:
    def __init__(self, inner):
        self.inner, self.streams = inner, []

    def __dlpack_device__(self):
        return self.inner.__dlpack_device__()

    def __dlpack__(self, **options):
        self.streams.append(options.get("stream"))
        return self.inner.__dlpack__(**options)


class OldDLPack(OnlyDLPack):
    def __dlpack__(self, stream=None):
        return self.inner.__dlpack__(stream=stream)


def only_interface(inner, **changes):
    return SimpleNamespace(inner=inner, __cuda_array_interface__=inner.__cuda_array_interface__ | changes)


def namespace(name, make):
    """A library of the array API standard, whose arrays wrap what `make` gives."""
    module = ModuleType(name)
    module.ndarray = type("ndarray", (OnlyDLPack,), {"__array_namespace__": lambda self: module})
    module.empty = lambda shape, dtype: module.ndarray(make(np.zeros(shape, dtype)))
    return module


@pytest.fixture
def m():
    return kernels()


@pytest.fixture
def gpu(monkeypatch):
    fake = fake_cuda.install(monkeypatch, devices=1)
    fake.waited = []
    fake._cuStreamSynchronize = fake.waited.append
    return fake


def test_the_memory_is_shared_whatever_the_strides(m):
    x = X.reshape(10, 30).copy()
    for run in (m.increment, m.increment, m.increment.simulate):
        run(OnlyDLPack(x.T[::-2]))
    np.testing.assert_array_equal(x - X.reshape(10, 30), np.tile([0, 3], (10, 15)))
    y = OnlyDLPack(np.zeros(100, np.float32))
    assert m.scale(OldDLPack(X[::3]), y=y) is y and (y.inner == 2 * X[::3]).all()
    assert m.scale(OnlyDLPack(X[:0])).shape == (0,)


def test_results_are_of_the_first_tensors_kind(m):
    arrays = namespace("arrays", np.asarray)
    y = m.scale(arrays.ndarray(X), 3, X)
    assert type(y) is arrays.ndarray and (y.inner == 4 * X).all()
    assert type(m.scale(X, 3, arrays.ndarray(X))) is type(m.scale(OnlyDLPack(X))) is np.ndarray


def test_what_may_not_be_written_is_refused(m):
    x = X.reshape(10, 30).copy()
    jax = namespace("jax.numpy", np.asarray)
    assert (m.scale(jax.ndarray(X)).inner == 2 * X).all()
    with pytest.raises(tw.LaunchError, match="`x` is written by the kernel, and a JAX array is immutable"):
        m.increment(jax.ndarray(x))
    with pytest.raises(tw.LaunchError, match="`x` is written.*read-only"):
        m.increment(OldDLPack(x))
    x.flags.writeable = False
    with pytest.raises(tw.LaunchError, match="`x` is written.*read-only"):
        m.increment(OnlyDLPack(x))
    with pytest.raises(tw.LaunchError, match="`x` cannot be shared.*BufferError"):
        m.scale(OnlyDLPack(X.astype(">f4")))
    with pytest.raises(tw.LaunchError, match="`x` has the dtype of DLPack code 5"):
        m.scale(OnlyDLPack(X.astype(np.complex64)))


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=str)
def test_pytorch_reads_the_capsules_as_we_do(dtype):
    torch = pytest.importorskip("torch")
    theirs = torch.arange(2).to(getattr(torch, dtype.numpy_name))
    assert dlpack.import_array("x", theirs, None, 0).memory[:4] == (dtype, (2,), (1,), theirs.data_ptr())
    ours = np.arange(2).astype(dtype.numpy)
    back = torch.from_dlpack(dlpack.export_array(NUMPY.memory("x", ours), ours, None))
    alive, ours = weakref.ref(ours), None
    assert alive() is not None and back.dtype == theirs.dtype and back.float().tolist() == [0, 1]
    del back
    gc.collect()
    assert alive() is None


def test_jax():
    jax = pytest.importorskip("jax")
    m = kernels()
    for dtype in (np.float32, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn):
        y = tw.compile(COPY).k(jax.numpy.arange(8).astype(dtype))
        assert isinstance(y, jax.Array) and y.dtype == dtype and y.astype(float).tolist() == list(range(8))
    scalar = tw.compile("kernel k(x: &f32[N]) -> (y: f32 = 0):\n    store(y, load(x[1]))").k
    assert [float(y) for y in [scalar(jax.numpy.arange(2.0) * n) for n in (1, 2)] + [jax.numpy.empty(())]] == [1, 2, 0]
    with pytest.raises(tw.LaunchError, match="immutable"):
        m.increment(jax.numpy.zeros((2, 2)))
    assert (jax.jit(lambda x: m.scale(x))(X) == 2 * X).all()


def test_dlpack_is_told_the_stream_and_the_call_waits(gpu, m):
    x = OnlyDLPack(DeviceArray.of(X))
    for by in (2, 3, 4):
        np.testing.assert_array_equal(m.scale(x, by).to_numpy(), by * X)
    assert x.streams == [1] * 3 and gpu.waited == [0] * 3
    assert gpu.launches[-1].plan.tensors["x"].address == x.inner.memory.address
    with pytest.raises(tw.LaunchError, match="`bias` is on the CPU, and `x` is on cuda:0"):
        m.scale(x, 2, OnlyDLPack(X))


def test_the_interfaces_stream_and_flags(gpu, m):
    x = DeviceArray.of(X.reshape(10, 30))
    for stream, waits in ((None, [0]), (1, [0]), (2, [2, 0]), (77, [77, 0])):
        gpu.waited.clear()
        m.increment(only_interface(x, stream=stream))
        assert gpu.waited == waits
    for changes, words in [
        ({"data": (x.memory.address, True)}, "read-only"),
        ({"stream": 0}, "the stream 0"),
        ({"mask": x}, "a mask"),
        ({"typestr": ">f4"}, "dtype"),
        ({"strides": (120, 3)}, "not a multiple"),
    ]:
        with pytest.raises(tw.LaunchError, match=f"`x`.*{words}"):
            m.increment(only_interface(x, **changes))
    np.testing.assert_array_equal(x.to_numpy().ravel(), X + 4)


def test_filling_and_simulating_leave_the_gaps_alone(gpu, m):
    ones, x = DeviceArray.of(np.zeros(4, ml_dtypes.bfloat16)), DeviceArray.of(X)
    m.total(DeviceArray.of(np.int32([1])), ones=OnlyDLPack(view(ones, 3, (2,), (-2,))))
    assert ones.to_numpy().tolist() == [0, 1, 0, 1]
    m.increment.simulate(only_interface(view(x, 1, (2, 2), (4, 1))))
    assert (x.to_numpy() - X)[:8].tolist() == [0, 1, 1, 0, 0, 1, 1, 0]


def test_cupy_runs_in_its_current_stream_without_waiting(gpu, m, monkeypatch):
    cupy = fake_cuda.install_cupy(monkeypatch, 55)
    x = cupy.asarray(X)
    for _ in range(3):
        y = m.scale(x, y=m.scale(x))
        assert type(y) is cupy.ndarray and (y.inner.to_numpy() == 2 * X).all()
    assert {launch.stream for launch in gpu.launches} == {55} and not gpu.waited


def test_the_library_borrows_any_array():
    y = library.softmax(OnlyDLPack(X[:4]), out=(out := OnlyDLPack(np.zeros(4, np.float32))))
    assert y is out and np.allclose(out.inner, np.exp(X[:4]) / np.exp(X[:4]).sum())


@pytest.mark.gpu
@pytest.mark.parametrize("protocol", ["dlpack", "interface"])
def test_work_in_the_producers_stream_comes_first(m, protocol):
    torch = pytest.importorskip("torch")
    side, x = torch.cuda.Stream(), torch.zeros(10, 30, device="cuda")

    def lent():
        return OnlyDLPack(x.T) if protocol == "dlpack" else only_interface(x.T, version=3, stream=side.cuda_stream)

    m.increment(lent())
    with torch.cuda.stream(side):
        torch.cuda._sleep(200_000_000)
        x.fill_(5)
        m.increment(lent())
        assert x.unique().tolist() == [6]
    y = m.scale(OnlyDLPack(x[0]) if protocol == "dlpack" else only_interface(x[0]))
    assert torch.from_dlpack(y).tolist() == torch.as_tensor(only_interface(y), device="cuda").tolist() == [12] * 30


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_narrow_floats_travel_through_dlpack(name):
    torch = pytest.importorskip("torch")
    x = torch.arange(8.0).to(getattr(torch, name)).cuda()
    y = torch.from_dlpack(tw.compile(COPY).k(OnlyDLPack(x)))
    assert y.dtype == x.dtype and y.cpu().float().tolist() == list(range(8))


@pytest.mark.gpu
def test_cupy(m):
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True):
        y = m.scale(cupy.asarray(X)[::-1])
        assert isinstance(y, cupy.ndarray) and (y.get() == 2 * X[::-1]).all()
        m.increment(counts := cupy.zeros((3, 5), "float32")[::-1, ::2])
        m.increment.simulate(counts)
        assert (counts.get() == 2).all() and m.total(cupy.ones(9, "int32"))[0].get() == [16]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32])
def test_the_library_with_cupy(dtype):
    cupy, rng = pytest.importorskip("cupy"), np.random.default_rng(0)
    a, b = (rng.integers(-2, 3, shape).astype(dtype) for shape in ((100, 4096), (256, 4096)))
    wanted = a.astype(float) @ b.astype(float).T

    def run():
        product = library.matmul(x, w.T, out_dtype="f32")
        return product, library.sum(product), tw.expr("2 * x", x=product)

    with cupy.cuda.Stream(non_blocking=True) as stream:
        x, w = cupy.asarray(a), cupy.asarray(b)
        eager = run()
        stream.begin_capture()
        captured = run()
        stream.end_capture().launch(stream)
        for product, total, twice in (eager, captured):
            assert (product.get() == wanted).all() and total.get() == wanted.sum() and (twice.get() == 2 * wanted).all()
