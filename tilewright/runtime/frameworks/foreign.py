"""Arrays of any other library, borrowed for one call through DLPack or `__cuda_array_interface__`.

An array is borrowed for the default stream. Its library makes that stream wait for pending work, and `streams`
synchronizes it with the launch. Neither protocol can tell the library about the kernel's own work, so the call then
waits for the default stream.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Hashable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np

from tilewright.lang.errors import LaunchError
from tilewright.layouts.shapes import Shape
from tilewright.runtime.bounded_cache import BoundedCache
from tilewright.runtime.devices import vendors
from tilewright.runtime.devices.cuda import driver
from tilewright.runtime.devices.gpu.device_arrays import DeviceArray
from tilewright.runtime.devices.gpu.streams import current_streams, is_captured
from tilewright.runtime.frameworks import dlpack
from tilewright.runtime.frameworks.arrays import (
    NUMPY,
    ArrayInfo,
    Library,
    immutable,
    unsupported_dtype,
)
from tilewright.runtime.frameworks.by_address import ByAddress
from tilewright.semantic.ir.dtypes import FROM_NUMPY, DType

_IMMUTABLE = ("jax", "jaxlib")
_EXPORT_ERRORS = (AttributeError, BufferError, KeyError, RuntimeError, TypeError, ValueError)
"""What producers raise for an array that they cannot export, such as a traced, deleted or sharded one."""


@dataclass(frozen=True, eq=False)
class Borrowed:
    array: Any
    memory: ArrayInfo
    library: Foreign
    keep: object = None

    @property
    def shape(self) -> Shape:
        return self.memory.shape


def run_borrowing(
    run: Callable[[dict[str, Any]], Any],
    tensors: Mapping[str, Any],
    libraries: Collection[Library],
    written: Collection[str],
) -> Any:
    """Borrows `tensors` and calls `run` with them. Borrowed arrays among its results are unwrapped.

    `libraries` are those of the call's other arrays, which may have streams of their own.
    """
    adapters = {name: _adapter_for(name, array) for name, array in tensors.items()}
    awaited = {adapter.device: name for name, adapter in adapters.items() if adapter.device is not None}
    for number, name in awaited.items():
        device = vendors.device(number)
        if any(is_captured(device, stream) for stream in current_streams(device, [*libraries, *adapters.values()])):
            raise LaunchError(
                f"a call with `{name}` waits for its kernel, so it cannot be captured in a CUDA graph; convert "
                f"`{name}` before the capture, as with `torch.from_dlpack`"
            )
    borrowed = {name: adapter.borrow(name, tensors[name]) for name, adapter in adapters.items()}
    for name in (name for name in written if name in borrowed and not borrowed[name].memory.writable):
        if adapters[name].is_immutable:
            raise immutable(name)
        raise LaunchError(f"`{name}` is written by the kernel, and its library exports it as read-only")
    results = run(borrowed)
    for number in awaited:
        vendors.device(number).wait(0)
    return tuple(map(_unwrapped, results)) if isinstance(results, tuple) else _unwrapped(results)


class Foreign(ByAddress):
    """The arrays of one namespace on one device. With no namespace, results are NumPy's or the runtime's own."""

    def __init__(self, namespace: Any, device: int | None, place: object, stream: int) -> None:
        """`place` is the device as the namespace knows it, and `stream` is DLPack's number for its default stream."""
        self._namespace, self.device, self._place, self._stream = namespace, device, place, stream
        package = getattr(namespace, "__name__", "").partition(".")[0]
        self.is_immutable = package in _IMMUTABLE

    def borrow(self, name: str, array: Any) -> Borrowed:
        capsule = None
        try:
            if hasattr(array, "__dlpack__"):
                memory, capsule, has_flags = dlpack.import_array(name, array, self.device, self._stream)
                if not has_flags and self.device is not None:
                    memory = memory._replace(writable=_interface_says_writable(array))
            else:
                memory = _from_interface(name, array.__cuda_array_interface__, self.device or 0)
        except _EXPORT_ERRORS as error:
            raise _export_error(name, error) from error
        writable = memory.writable and not self.is_immutable
        return Borrowed(array, memory._replace(writable=writable), self, capsule)

    def memory(self, name: str, array: Borrowed) -> ArrayInfo:
        return array.memory

    @staticmethod
    def fingerprint(array: Borrowed, addresses: list[int]) -> Hashable:
        addresses.append(address := array.memory.address)
        return array.library, array.memory._replace(address=address & 15), addresses.index(address)

    def matcher(self, array: Borrowed, narrow: bool) -> Callable[[Any], bool]:
        form = array.memory._replace(address=0)
        return lambda x: type(x) is Borrowed and x.library is self and x.memory._replace(address=0) == form

    def view(self, data: Borrowed, memory: ArrayInfo) -> Borrowed:
        return replace(data, memory=memory)

    def address_getter(self) -> Callable[[Borrowed], int]:
        return lambda array: array.memory.address

    def stream_getter(self) -> Callable[[int], int]:
        return lambda device: 0

    def allocator(self, dtype: DType, shape: Shape, device: int | None) -> Callable[[], Borrowed]:
        def allocate() -> Borrowed:
            """JAX would otherwise give a tracer inside `jit`, even though this call has none."""
            with (
                sys.modules["jax"].ensure_compile_time_eval()
                if self.is_immutable and "jax" in sys.modules
                else nullcontext()
            ):
                return self._allocate(dtype, shape)

        return allocate

    def _allocate(self, dtype: DType, shape: Shape) -> Borrowed:
        if self._namespace is None and self.device is None:
            return Borrowed(host := np.empty(shape, dtype.numpy), NUMPY.memory("a result", host), self)
        if self._namespace is None:
            return Borrowed(own := DeviceArray(dtype, shape, self.device or 0), own.memory, self)
        where = {} if self._place is None else {"device": self._place}
        try:
            array = self._namespace.empty(shape, dtype=getattr(self._namespace, dtype.numpy_name, dtype.numpy), **where)
        except _EXPORT_ERRORS as error:
            raise LaunchError(f"`{self._namespace.__name__}` cannot make a result of `{dtype}`: {error}") from error
        made = self.borrow("a result", array)
        found, wanted = made.memory, ArrayInfo.row_major(dtype, shape, self.device)
        if found[:3] != wanted[:3] or found.device != wanted.device or (found.address % 16 and not found.is_empty):
            hint = "; set `jax_enable_x64`" if self.is_immutable and dtype.bytes == 8 else ""
            raise LaunchError(f"`{self._namespace.__name__}` did not make an aligned, row-major `{dtype}` result{hint}")
        # Even an immutable array may be written before anyone else has seen it.
        return replace(made, memory=found._replace(writable=True))


_ADAPTERS: BoundedCache[Hashable, Foreign] = BoundedCache(256)


def _adapter_for(name: str, array: Any) -> Foreign:
    try:
        if hasattr(array, "__dlpack__"):
            device, where = dlpack.device_of(name, array), tuple(array.__dlpack_device__())
        else:
            where = (device := _device_of(name, array.__cuda_array_interface__["data"][0]),)
        namespace = array.__array_namespace__() if hasattr(array, "__array_namespace__") else None
    except _EXPORT_ERRORS as error:
        raise _export_error(name, error) from error
    key = id(namespace), where
    if known := _ADAPTERS.get(key):
        return known
    kind = dlpack.ROCM if len(where) == 2 and where[0] == dlpack.ROCM else dlpack.CUDA
    if device is not None:
        vendors.claim(vendors.HIP if kind == dlpack.ROCM else vendors.CUDA, f"`{name}`")
    return _ADAPTERS.add(key, Foreign(namespace, device, getattr(array, "device", None), dlpack.DEFAULT_STREAMS[kind]))


def _export_error(name: str, error: Exception) -> LaunchError:
    reason = str(error).strip().partition("\n")[0]
    return LaunchError(f"`{name}` cannot be shared by its library ({type(error).__name__}: {reason})")


def _device_of(name: str, address: int) -> int:
    """The GPU of an address, which `__cuda_array_interface__` omits. An empty array counts as being on the first."""
    if vendors.current() is vendors.HIP:
        raise LaunchError(f"`{name}` has only `__cuda_array_interface__`, and an array on an AMD GPU needs DLPack")
    first = driver.device(0)
    if first.is_only_gpu or not address:
        return 0
    attribute = first.cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    return int(first.call("cuPointerGetAttribute", attribute, address))


def _from_interface(name: str, fields: Mapping[str, Any], device: int) -> ArrayInfo:
    if fields.get("mask") is not None:
        raise LaunchError(f"`{name}` has a mask, which a kernel cannot see")
    if (dtype := FROM_NUMPY.get(np.dtype(fields["typestr"]))) is None:
        raise unsupported_dtype(name, f"`{fields['typestr']}` (bf16 and fp8 need DLPack)")
    shape, (address, read_only) = tuple(map(int, fields["shape"])), fields["data"]
    steps = fields.get("strides") or [dtype.bytes * prod(shape[axis + 1 :]) for axis in range(len(shape))]
    if 0 not in shape and any(step % dtype.bytes for step, extent in zip(steps, shape) if extent > 1):
        raise LaunchError(f"`{name}` has strides of {list(steps)} bytes, which are not a multiple of its elements")
    if (theirs := fields.get("stream")) == 0:
        raise LaunchError(f"`{name}` names the stream 0, which its protocol forbids; the default stream is 1")
    if theirs is not None and theirs != dlpack.LEGACY_STREAM:
        driver.device(device).wait(theirs)
    return ArrayInfo.of(dtype, shape, tuple(int(step) // dtype.bytes for step in steps), address, device, not read_only)


def _interface_says_writable(array: Any) -> bool:
    try:
        return not array.__cuda_array_interface__["data"][1]
    except _EXPORT_ERRORS:
        return False


def _unwrapped(result: Any) -> Any:
    return result.array if isinstance(result, Borrowed) else result
