"""Finds the library that an array belongs to."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cache
from typing import Any

import numpy as np

from tilewright.lang.interrupts import import_whole
from tilewright.runtime.devices.gpu.device_arrays import DEVICE_ARRAYS, DeviceArray
from tilewright.runtime.frameworks.arrays import NUMPY, DeviceLibrary, Fingerprint, Library
from tilewright.runtime.frameworks.cupy_arrays import CuPy
from tilewright.runtime.frameworks.pytorch import PyTorch
from tilewright.semantic.ir.dtypes import FROM_NUMPY, DType

FINGERPRINTS: dict[type, Fingerprint] = {DeviceArray: DEVICE_ARRAYS.fingerprint}
"""The fingerprint function of each class of GPU-capable array that has been seen so far."""

_INTERFACE = "__cuda_array_interface__"
_pytorch, _cupy = cache(PyTorch), cache(CuPy)


def pytorch() -> PyTorch:
    """The adapter for PyTorch, which the caller has imported."""
    return _pytorch(sys.modules["torch"])


def library_of(array: object) -> Library | None:
    if isinstance(array, np.ndarray):
        return NUMPY
    if isinstance(array, DeviceArray):
        return DEVICE_ARRAYS
    if (torch := sys.modules.get("torch")) and isinstance(array, torch.Tensor):
        FINGERPRINTS[type(array)] = _pytorch(torch).fingerprint
        return _pytorch(torch)
    if (cupy := sys.modules.get("cupy")) and isinstance(array, cupy.ndarray):
        FINGERPRINTS[type(array)] = _cupy(cupy).fingerprint
        return _cupy(cupy)
    return getattr(array, "library", None) if type(array) in FINGERPRINTS else None  # a `Borrowed` array


def needs_torch_op(values: Iterable[object]) -> bool:
    """Whether PyTorch must see a call with these arguments."""
    torch = sys.modules.get("torch")
    return bool(torch and any(isinstance(x, torch.Tensor) and _pytorch(torch).needs_op(x) for x in values))


def needs_torch(values: Iterable[object]) -> bool:
    """Whether PyTorch must see a call with these arguments, or its autograd must record it. PyTorch is imported."""
    torch = sys.modules["torch"]
    tensor, needs_op = torch.Tensor, _pytorch(torch).needs_op
    for x in values:  # noqa: SIM110 (a generator would slow every call of an expression)
        if isinstance(x, tensor) and ((x.requires_grad and torch.is_grad_enabled()) or needs_op(x)):
            return True
    return False


def is_foreign(value: object) -> bool:
    """Whether the value is an array that must be borrowed. This inspects the class, since a property may raise."""
    if (kind := type(value)) in FINGERPRINTS or kind is np.ndarray:
        return False
    is_array = hasattr(kind, "__dlpack__") or hasattr(kind, _INTERFACE) or _INTERFACE in getattr(value, "__dict__", ())
    return is_array and library_of(value) is None


def with_borrowed(run: Callable[[dict[str, Any]], Any], values: Mapping[str, Any], written: Collection[str]) -> Any:
    """Borrows the foreign arrays among `values`, and calls `run` with them."""
    on_gpu = (value for value in values.values() if getattr(value, "is_cuda", True))
    libraries = [found for value in on_gpu if isinstance(found := library_of(value), DeviceLibrary)]
    tensors = {name: value for name, value in values.items() if is_foreign(value)}
    foreign = import_whole("tilewright.runtime.frameworks.foreign")  # Most programs never need it.
    FINGERPRINTS[foreign.Borrowed] = foreign.Foreign.fingerprint
    return foreign.run_borrowing(run, tensors, libraries, written)


def dtype_of(value: object) -> DType | None:
    """The `DType` that matches a dtype of NumPy, JAX or PyTorch, or None."""
    if isinstance(value, type) and isinstance(getattr(value, "dtype", None), np.dtype):
        value = vars(value).get("dtype")
    if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic)):
        try:
            return FROM_NUMPY.get(np.dtype(value))
        except TypeError:  # an abstract class, such as `np.floating`
            return None
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.dtype):
        return _pytorch(torch).dtypes.get(value)
    return None
