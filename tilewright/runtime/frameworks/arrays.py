"""The interface that the runtime needs from an array library, and its implementation for NumPy."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from math import prod
from operator import attrgetter
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from tilewright.lang.errors import LaunchError
from tilewright.layouts.shapes import Shape, show
from tilewright.semantic.ir.dtypes import DTYPES, FROM_NUMPY, DType


class ArrayInfo(NamedTuple):
    """The dtype, shape, strides and address of a tensor."""

    dtype: DType
    shape: Shape
    strides: tuple[int, ...]
    """In elements. The stride of an axis of extent 1 is 0, and so is every stride of an empty tensor."""
    address: int
    device: int | None
    """The number of a GPU, or None for the host."""
    writable: bool = True

    @staticmethod
    def of(
        dtype: DType, shape: Shape, strides: tuple[int, ...], address: int, device: int | None, writable: bool = True
    ) -> ArrayInfo:
        empty = 0 in shape
        used = tuple(0 if empty or extent == 1 else stride for extent, stride in zip(shape, strides))
        return ArrayInfo(dtype, shape, used, address, device, writable)

    @staticmethod
    def row_major(dtype: DType, shape: Shape, device: int | None, address: int = 0) -> ArrayInfo:
        return ArrayInfo.of(dtype, shape, tuple(prod(shape[d + 1 :]) for d in range(len(shape))), address, device)

    @property
    def is_empty(self) -> bool:
        return 0 in self.shape

    @property
    def byte_range(self) -> tuple[int, int]:
        """The offsets of the lowest byte and of one past the highest. The tensor must not be empty."""
        steps = [(extent - 1) * stride * self.dtype.bytes for extent, stride in zip(self.shape, self.strides)]
        return sum(step for step in steps if step < 0), sum(step for step in steps if step > 0) + self.dtype.bytes

    @property
    def place(self) -> str:
        return "the CPU" if self.device is None else f"cuda:{self.device}"

    def is_same_view(self, other: ArrayInfo) -> bool:
        return self[:5] == other[:5] and not self.is_empty


Fingerprint = Callable[[Any, list[int]], Hashable]


class Library(ABC):
    """An adapter for one library's arrays."""

    @abstractmethod
    def memory(self, name: str, array: Any) -> ArrayInfo:
        """Describes the array. Raises `LaunchError` unless it is plain strided memory, unlike a masked array."""

    @abstractmethod
    def allocator(self, dtype: DType, shape: Shape, device: int | None) -> Callable[[], Any]:
        """A function that allocates a row-major array, aligned to 16 bytes."""

    @abstractmethod
    def fill(self, array: Any, value: np.ndarray) -> None: ...

    @abstractmethod
    def to_numpy(self, array: Any) -> np.ndarray:
        """Returns a view of a host array, or a copy of a device array."""

    @abstractmethod
    def matcher(self, array: Any, narrow: bool) -> Callable[[Any], bool]:
        """A predicate for whether a value is an array with this one's fingerprint, apart from its address.

        With `narrow`, the predicate may reject some matching arrays, if that makes it faster.
        """

    @abstractmethod
    def address_getter(self) -> Callable[[Any], int]: ...

    def state_matcher(self) -> Callable[[], bool] | None:
        """A predicate for whether the library now lets a kernel be launched unseen, if that can change."""
        return None

    def write_marker(self) -> Callable[[Sequence[Any]], None] | None:
        """A function that tells the library that a kernel writes some arrays, or None if it does not track writes."""
        return None


class DeviceLibrary(Library):
    """An adapter for arrays that may live on a GPU."""

    frees_in_stream_order = False
    """Whether an array may be dropped as soon as its last use is queued in the current stream, also in a capture."""

    @abstractmethod
    def fingerprint(self, array: Any, addresses: list[int]) -> Hashable:
        """Appends its address to `addresses`, and returns everything else that the checks and the build depend on.

        That includes the index at which the address first occurs, which identifies aliases. This runs on every call.
        """

    @abstractmethod
    def view(self, data: Any, memory: ArrayInfo) -> Any:
        """The array that `memory` describes, as a view into `data`, a flat array of bytes."""

    @abstractmethod
    def assign(self, array: Any, values: np.ndarray) -> None: ...

    @abstractmethod
    def stream_getter(self) -> Callable[[int], int]:
        """A function that takes a device's number, and returns the handle of the stream to launch on."""


class NumPy(Library):
    def memory(self, name: str, array: np.ndarray) -> ArrayInfo:
        if isinstance(array, np.ma.MaskedArray):
            raise LaunchError(f"`{name}` is a masked array, whose mask a kernel cannot see; pass `{name}.filled()`")
        return strided_info(name, array, array.ctypes.data, None, array.flags.writeable)

    def allocator(self, dtype: DType, shape: Shape, device: int | None) -> Callable[[], np.ndarray]:
        return lambda: np.zeros(shape, dtype.numpy)

    def fill(self, array: np.ndarray, value: np.ndarray) -> None:
        array[...] = value

    def to_numpy(self, array: np.ndarray) -> np.ndarray:
        return np.asarray(array)

    def matcher(self, array: np.ndarray, narrow: bool) -> Callable[[Any], bool]:
        kind, form = type(array), attrgetter("dtype", "shape", "strides", "flags.writeable")
        own = form(array)
        return lambda x: type(x) is kind and form(x) == own

    def address_getter(self) -> Callable[[np.ndarray], int]:
        return attrgetter("ctypes.data")


NUMPY = NumPy()


def strided_info(name: str, array: Any, address: int, device: int | None, writable: bool = True) -> ArrayInfo:
    """Describes an array that has NumPy's attributes."""
    if not array.dtype.isnative:
        fix = f"{name}.astype({name}.dtype.newbyteorder())"
        raise LaunchError(f"`{name}` is not in this machine's byte order; pass `{fix}`")
    if (dtype := FROM_NUMPY.get(array.dtype)) is None:
        raise unsupported_dtype(name, array.dtype)
    size = dtype.bytes
    if array.size and any(stride % size for extent, stride in zip(array.shape, array.strides) if extent > 1):
        raise LaunchError(
            f"`{name}` has strides of {show(array.strides)} bytes, which are not a multiple of its {size}-byte "
            f"elements; pass `{name}.copy()`"
        )
    strides = tuple(stride // size for stride in array.strides)
    return ArrayInfo.of(dtype, array.shape, strides, address, device, writable)


def host_view(memory: ArrayInfo, owner: object) -> np.ndarray:
    """A NumPy view of the memory described, which keeps `owner` alive."""
    size = memory.dtype.bytes
    fields = {"data": (memory.address, not memory.writable), "strides": tuple(size * x for x in memory.strides)}
    interface = {"version": 3, "typestr": f"=u{size}", "shape": memory.shape, **fields}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner)).view(memory.dtype.numpy)


def made_up_address(number: int) -> int:
    """For the array of this number in a trace, which has no memory: aligned, and far from the others."""
    return number + 1 << 56


def check_one_device(arrays: Mapping[str, ArrayInfo]) -> None:
    first = next(iter(arrays), "")
    for name, info in arrays.items():
        if info.device != arrays[first].device:
            raise LaunchError(f"`{name}` is on {info.place}, and `{first}` is on {arrays[first].place}")


def unsupported_dtype(name: str, found: object) -> LaunchError:
    return LaunchError(f"`{name}` has the dtype {found}, and the dtypes of a kernel are {', '.join(DTYPES)}")


def immutable(name: str) -> LaunchError:
    fix = "make it a new result, or pass a `jax.new_ref` of it"
    return LaunchError(f"`{name}` is written by the kernel, and a JAX array is immutable; {fix}")
