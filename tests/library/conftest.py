"""Each test runs in the simulator with every check on, and on the GPU. Whatever it launches must assemble cleanly."""

import warnings
from dataclasses import replace

import numpy as np
import pytest
from kernel_texts import view

import tilewright as tw
from tilewright.library.common import operands
from tilewright.library.common.operations import OPERATIONS
from tilewright.runtime.devices.gpu.device_arrays import DEVICE_ARRAYS, DeviceArray
from tilewright.runtime.frameworks.by_address import ByAddress
from tilewright.semantic.ir.dtypes import FROM_NUMPY


class Host:
    takes_negative_strides = True

    def put(self, array):
        return array

    def get(self, array):
        return array


class Gpu:
    takes_negative_strides = False

    def __init__(self):
        """Where PyTorch does not see the GPU, the runtime's own arrays serve."""
        self.torch = pytest.importorskip("torch")
        self.has_tensors = self.torch.cuda.is_available()

    def put(self, array):
        """With the same strides, and the same offset from an aligned address."""
        if not isinstance(array, np.ndarray):
            return array
        assert min(array.strides, default=0) >= 0, "PyTorch has no negative strides"
        size, dtype = array.itemsize, getattr(self.torch, FROM_NUMPY[array.dtype].numpy.name)
        if not array.size and not self.has_tensors:
            return DeviceArray.of(array)
        if not array.size:
            return self.torch.empty(array.shape, dtype=dtype, device="cuda")
        strides, offset = [stride // size for stride in array.strides], array.ctypes.data % 16 // size
        flat = np.zeros(offset + 1 + sum((n - 1) * stride for n, stride in zip(array.shape, strides)), f"i{size}")
        np.lib.stride_tricks.as_strided(flat[offset:], array.shape, array.strides)[...] = array.view(flat.dtype)
        if not self.has_tensors:
            return view(DeviceArray.of(flat.view(array.dtype)), offset, array.shape, strides)
        return self.torch.from_numpy(flat).cuda().view(dtype).as_strided(array.shape, strides, offset)

    def get(self, tensor):
        if tensor is None:
            return None
        if not self.has_tensors:
            return ByAddress.to_numpy(DEVICE_ARRAYS, tensor)
        bits = tensor.detach().view(getattr(self.torch, f"int{8 * tensor.element_size()}"))
        return bits.cpu().numpy().view(np.dtype(str(tensor.dtype).removeprefix("torch.")))


@pytest.fixture
def as_on_hopper(monkeypatch):
    """Host arrays get the kernels that a GPU would, and those run in the simulator."""
    monkeypatch.setattr(operands, "HOST", replace(operands.HOST, is_cpu=False))
    for operation in OPERATIONS.values():
        operation.forget()


@pytest.fixture
def launched(as_on_hopper, monkeypatch):
    """The names of the kernels that have run in the simulator."""
    names, run_on_host = [], tw.Kernel.run_on_host

    def checked(kernel, call, checks):
        names.append(kernel.name)
        result = run_on_host(kernel, call, checks=True)
        assert kernel.build(**call.values).cubin
        return result

    monkeypatch.setattr(tw.Kernel, "run_on_host", checked)
    return names


@pytest.fixture(params=[Host, pytest.param(Gpu, marks=pytest.mark.gpu)], ids=["simulator", "gpu"])
def run(request, as_on_hopper, launched):
    """Calls a function of the library with NumPy arrays, moved to the place under test and back."""
    place = request.param()

    def call(function, *arguments, **named):
        with warnings.catch_warnings():
            warnings.simplefilter("error", tw.CompileWarning)
            found = function(*map(place.put, arguments), **{name: place.put(x) for name, x in named.items()})
        return tuple(map(place.get, found)) if isinstance(found, tuple) else place.get(found)

    return call


@pytest.fixture
def run_natively(monkeypatch):
    """As `run`, on the real CPU. Reaching the simulator fails the test."""

    def call(function, *arguments, **named):
        with warnings.catch_warnings():
            warnings.simplefilter("error", tw.CompileWarning)
            return function(*arguments, **named)

    for operation in OPERATIONS.values():
        operation.forget()
    monkeypatch.setattr(tw.Kernel, "run_on_host", lambda kernel, *_, **__: pytest.fail(f"{kernel.name} was simulated"))
    return call


@pytest.fixture
def run_on_gpu():
    """As `run`, for a function of several results, in combinations too many to simulate or to tune against spills."""
    place = Gpu()

    def call(function, *arguments, **named):
        found = function(*map(place.put, arguments), **{name: place.put(x) for name, x in named.items()})
        return tuple(map(place.get, found))

    return call
