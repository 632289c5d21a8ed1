"""CuPy's arrays. This module never imports CuPy: a caller who has an array has done so already."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial
from operator import attrgetter
from typing import Any

from tilewright.lang.errors import LaunchError
from tilewright.layouts.shapes import Shape
from tilewright.runtime.devices import vendors
from tilewright.runtime.frameworks.arrays import ArrayInfo, strided_info
from tilewright.runtime.frameworks.by_address import ByAddress
from tilewright.semantic.ir.dtypes import DType

_FORM, _ADDRESS = attrgetter("dtype", "shape", "strides", "data.device_id"), attrgetter("data.ptr")


class CuPy(ByAddress):
    """Its pool would give a captured graph's workspace to others, so that comes from the driver."""

    def __init__(self, cupy: Any) -> None:
        vendors.claim(vendors.HIP if cupy.cuda.runtime.is_hip else vendors.CUDA, "a CuPy array")
        self._cupy = cupy

    def memory(self, name: str, array: Any) -> ArrayInfo:
        return strided_info(name, array, array.data.ptr, array.data.device_id)

    def fingerprint(self, array: Any, addresses: list[int]) -> Hashable:
        addresses.append(address := array.data.ptr)
        return _FORM(array), address & 15, addresses.index(address)

    def matcher(self, array: Any, narrow: bool) -> Callable[[Any], bool]:
        kind, form = self._cupy.ndarray, _FORM(array)
        return lambda x: isinstance(x, kind) and _FORM(x) == form

    def view(self, data: Any, memory: ArrayInfo) -> Any:
        strides = tuple(stride * memory.dtype.bytes for stride in memory.strides)
        return self._cupy.ndarray(
            memory.shape, memory.dtype.numpy, data.data + (memory.address - data.data.ptr), strides
        )

    def address_getter(self) -> Callable[[Any], int]:
        return _ADDRESS

    def stream_getter(self) -> Callable[[int], int]:
        current = self._cupy.cuda.get_current_stream
        return lambda device: current(device).ptr

    def allocator(self, dtype: DType, shape: Shape, device: int | None) -> Callable[[], Any]:
        try:
            self._cupy.ndarray((0,), dtype.numpy)
        except (TypeError, ValueError) as error:
            raise LaunchError(f"`cupy` cannot make a result of `{dtype}`: {error}") from error
        allocate = partial(self._cupy.ndarray, shape, dtype.numpy)

        def on_device() -> Any:
            with self._cupy.cuda.Device(device):
                return allocate()

        return allocate if vendors.device(device or 0).is_only_gpu else on_device
