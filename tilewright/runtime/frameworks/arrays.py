"""What the runtime needs from an array library, and NumPy's answer."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from math import prod
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from tilewright.lang.errors import LaunchError
from tilewright.layouts.shapes import Shape, show
from tilewright.semantic.ir.dtypes import DTYPES, FROM_NUMPY, DType


class ArrayInfo(NamedTuple):
    """Where the elements of a tensor lie."""

    dtype: DType
    shape: Shape
    strides: tuple[int, ...]
    """In elements. That of an extent of 1 is 0, and so are all those of an empty tensor."""
    address: int
    device: int | None
    """The number of a CUDA device, or None for the host."""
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
    def reach_bytes(self) -> tuple[int, int]:
        """The offset of the lowest byte, and of the one after the highest. Not for an empty tensor."""
        steps = [(extent - 1) * stride * self.dtype.bytes for extent, stride in zip(self.shape, self.strides)]
        return sum(step for step in steps if step < 0), sum(step for step in steps if step > 0) + self.dtype.bytes

    @property
    def place(self) -> str:
        return "the CPU" if self.device is None else f"cuda:{self.device}"

    def is_same_view(self, other: ArrayInfo) -> bool:
        return self[:5] == other[:5] and not self.is_empty


Fingerprint = Callable[[Any, list[int]], Hashable]


class Library(ABC):
    """One kind of array."""

    @abstractmethod
    def memory(self, name: str, array: Any) -> ArrayInfo:
        """Raises `LaunchError` for an array whose memory is not simply its elements."""

    @abstractmethod
    def allocator(self, dtype: DType, shape: Shape, device: int | None) -> Callable[[], Any]:
        """Makes row-major arrays that are aligned to 16 bytes."""

    @abstractmethod
    def fill(self, array: Any, value: np.ndarray) -> None: ...

    @abstractmethod
    def to_numpy(self, array: Any) -> np.ndarray:
        """The same memory for an array on the host, and a copy of one on a device."""

    @abstractmethod
    def assign(self, array: Any, values: np.ndarray) -> None: ...

    def write_marker(self) -> Callable[[Sequence[Any]], None] | None:
        """What tells the library that a kernel writes these arrays, if it keeps track of writes."""
        return None


class DeviceLibrary(Library):
    """A kind of array that may live on a GPU."""

    @abstractmethod
    def fingerprint(self, array: Any, addresses: list[int]) -> Hashable:
        """Appends the address to those of the call, and returns all else that the checks and the build depend on.

        That includes the first position of the address, which tells aliases apart. This runs on every call.
        """

    @abstractmethod
    def matcher(self, array: Any, narrow: bool) -> Callable[[Any], bool]:
        """Tells whether any value is an array with this one's fingerprint, but for its address.

        A `narrow` one may refuse some that are, if that makes it quicker.
        """

    @abstractmethod
    def view(self, data: Any, memory: ArrayInfo) -> Any:
        """An array of that description, which lies within `data`, a row of bytes."""

    @abstractmethod
    def address_getter(self) -> Callable[[Any], int]: ...

    @abstractmethod
    def stream_getter(self) -> Callable[[int], int]:
        """From a device's number to the handle of the stream to launch on."""

    def lasting(self, dtype: DType, shape: Shape, device: int) -> Any:
        """A row-major array that may be kept for good, whichever pool the library is allocating from just now."""
        return self.allocator(dtype, shape, device)()


class NumPy(Library):
    def memory(self, name: str, array: np.ndarray) -> ArrayInfo:
        if isinstance(array, np.ma.MaskedArray):
            raise LaunchError(f"`{name}` is a masked array, whose mask a kernel cannot see; pass `{name}.filled()`")
        if not array.dtype.isnative:
            fix = f"{name}.astype({name}.dtype.newbyteorder())"
            raise LaunchError(f"`{name}` is not in this machine's byte order; pass `{fix}`")
        if (dtype := FROM_NUMPY.get(array.dtype)) is None:
            raise unsupported_dtype(name, array.dtype)
        address, size = array.ctypes.data, dtype.bytes
        if array.size and any(stride % size for extent, stride in zip(array.shape, array.strides) if extent > 1):
            raise LaunchError(
                f"`{name}` has strides of {show(array.strides)} bytes, which are no multiple of its {size}-byte "
                f"elements; pass `{name}.copy()`"
            )
        strides = tuple(stride // size for stride in array.strides)
        return ArrayInfo.of(dtype, array.shape, strides, address, None, array.flags.writeable)

    def allocator(self, dtype: DType, shape: Shape, device: int | None) -> Callable[[], np.ndarray]:
        return lambda: np.zeros(shape, dtype.numpy)

    def fill(self, array: np.ndarray, value: np.ndarray) -> None:
        array[...] = value

    def to_numpy(self, array: np.ndarray) -> np.ndarray:
        return np.asarray(array)

    def assign(self, array: np.ndarray, values: np.ndarray) -> None:
        array[...] = values


NUMPY = NumPy()


def host_view(memory: ArrayInfo, owner: object) -> np.ndarray:
    """An array at that address, which keeps `owner` alive."""
    size = memory.dtype.bytes
    fields = {"data": (memory.address, not memory.writable), "strides": tuple(size * x for x in memory.strides)}
    interface = {"version": 3, "typestr": f"=u{size}", "shape": memory.shape, **fields}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner)).view(memory.dtype.numpy)


def unsupported_dtype(name: str, found: object) -> LaunchError:
    return LaunchError(f"`{name}` has the dtype {found}, and the dtypes of a kernel are {', '.join(DTYPES)}")
