"""DLPack 1.x, in both directions: the layout is that of `dlpack.h`, and the calls those of the array API standard.

A capsule is read and kept, never consumed, so its own destructor tells the producer when we are done.
"""

from __future__ import annotations

import ctypes
from math import prod
from typing import Any, NamedTuple

import numpy as np

from tilewright.lang.errors import LaunchError
from tilewright.runtime.frameworks.arrays import ArrayInfo, host_view, unsupported_dtype
from tilewright.semantic.ir.dtypes import BF16, BOOL, DTYPES, F8E4M3, F8E5M2, UNSIGNED_OF_BYTES, DType

CPU, CUDA, ROCM = 1, 2, 10
LEGACY_STREAM = 1
"""The legacy default stream. DLPack and `__cuda_array_interface__` both forbid 0, as it could mean either default."""
DEFAULT_STREAMS = {CUDA: LEGACY_STREAM, ROCM: 0}
"""On ROCm it is the other way round: the default stream is 0, and 1 is forbidden."""
_ON_HOST, _ON_DEVICE = (CPU, 3, 11), (CUDA, 13, ROCM)
"""DLPack device types. Pinned memory counts as host memory, and managed memory as device memory."""
_READ_ONLY, _IS_COPIED = 1, 2
_SPECIAL_CODES = {BF16: 4, BOOL: 6, F8E4M3: 10, F8E5M2: 12}
_CODES = {d: _SPECIAL_CODES.get(d, 2 if d.is_float else 0 if d.is_signed else 1) for d in DTYPES.values()}
_DTYPES = {(code, 8 * dtype.bytes, 1): dtype for dtype, code in _CODES.items()}
_NAME_OF = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_POINTER_OF = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


class Imported(NamedTuple):
    memory: ArrayInfo
    capsule: object
    has_flags: bool
    """A capsule from before version 1 cannot say whether it may be written, and is taken as read-only."""


def device_of(name: str, array: Any) -> int | None:
    kind, number = array.__dlpack_device__()
    if kind not in (*_ON_HOST, *_ON_DEVICE):
        raise LaunchError(
            f"`{name}` is on a device of DLPack type {int(kind)}, and kernels run on CUDA, ROCm or the CPU"
        )
    return int(number) if kind in _ON_DEVICE else None


def import_array(name: str, array: Any, device: int | None, stream: int) -> Imported:
    """Borrows an array. Its library makes `stream` wait for any pending work on it."""
    on = {} if device is None else {"stream": stream}
    try:
        capsule = array.__dlpack__(**on, max_version=(1, 1), copy=False)
    except TypeError:  # a producer from before version 1
        capsule = array.__dlpack__(**on)
    tensor, flags = _open(name, capsule)
    if (dtype := _DTYPES.get((tensor.code, tensor.bits, tensor.lanes))) is None:
        raise unsupported_dtype(name, f"of DLPack code {tensor.code}, with {tensor.bits * tensor.lanes} bits")
    shape = tuple(tensor.shape[axis] for axis in range(tensor.ndim))
    strides = tuple(tensor.strides[d] if tensor.strides else prod(shape[d + 1 :]) for d in range(tensor.ndim))
    writable = flags is not None and not flags & (_READ_ONLY | _IS_COPIED)
    memory = ArrayInfo.of(dtype, shape, strides, tensor.data + tensor.byte_offset, device, writable)
    return Imported(memory, capsule, flags is not None)


def export_array(
    memory: ArrayInfo, owner: object, max_version: tuple[int, int] | None, device_type: int = CUDA
) -> object:
    """Exports through NumPy, whose capsule has a native deleter that releases `owner`. NumPy never reads the data."""
    bits: DType = UNSIGNED_OF_BYTES[memory.dtype.bytes]
    dummy: np.ndarray = host_view(memory._replace(dtype=bits), owner)
    try:
        capsule = dummy.__dlpack__(max_version=max_version)
    except TypeError:  # NumPy 2.0 has only the older form
        capsule = dummy.__dlpack__()
    tensor, _ = _open("the array", capsule)
    tensor.code = _CODES[memory.dtype]
    tensor.device_type, tensor.device_id = (CPU, 0) if memory.device is None else (device_type, memory.device)
    return capsule


def _open(name: str, capsule: object) -> tuple[_Tensor, int | None]:
    label = _NAME_OF(capsule)
    if label == b"dltensor":
        return _Tensor.from_address(_POINTER_OF(capsule, label)), None
    if label != b"dltensor_versioned":
        raise LaunchError(f"`{name}` gave a DLPack capsule that is already used")
    managed = _Versioned.from_address(_POINTER_OF(capsule, label))
    if managed.major != 1:
        raise LaunchError(f"`{name}` uses version {managed.major} of DLPack, and Tilewright supports 1")
    return managed.tensor, managed.flags
