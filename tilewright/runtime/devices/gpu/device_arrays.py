"""Arrays in GPU memory that need nothing but the driver. The command line uses them, so that it needs no PyTorch."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable
from contextlib import suppress
from copy import copy
from math import prod

import numpy as np

from tilewright.lang.errors import LaunchError
from tilewright.layouts.shapes import Shape
from tilewright.runtime.devices import vendors
from tilewright.runtime.devices.gpu.device import Device
from tilewright.runtime.frameworks import dlpack
from tilewright.runtime.frameworks.arrays import NUMPY, ArrayInfo, DeviceLibrary
from tilewright.semantic.ir.dtypes import DType


class DeviceArray:
    """A row-major array in GPU memory, which is used on the default stream."""

    def __init__(self, dtype: DType, shape: Shape, device: int = 0) -> None:
        self.device, self.nbytes = vendors.device(device), prod(shape) * dtype.bytes
        address = self.device.allocate(max(1, self.nbytes))
        weakref.finalize(self, _free, self.device, address).atexit = False
        self.owner: DeviceArray | None = None
        self.memory = ArrayInfo.row_major(dtype, shape, device, address)

    @staticmethod
    def of(values: np.ndarray, device: int = 0, name: str = "the array") -> DeviceArray:
        array = DeviceArray(NUMPY.memory(name, values).dtype, values.shape, device)
        array.assign(values)
        return array

    @property
    def shape(self) -> Shape:
        return self.memory.shape

    def assign(self, values: np.ndarray) -> None:
        dense = np.ascontiguousarray(np.broadcast_to(values, self.memory.shape), self.memory.dtype.numpy)
        if self.nbytes:
            with self.device.current():
                self.device.write(self.memory.address, dense.ctypes.data, self.nbytes)

    def to_numpy(self) -> np.ndarray:
        with self.device.current():
            data = self.device.read(self.memory.address, self.nbytes)
        return data.view(self.memory.dtype.numpy).reshape(self.memory.shape)

    @property
    def __cuda_array_interface__(self) -> dict[str, object]:
        dtype, shape, strides, address, *_ = self.memory
        if self.device.dlpack_type != dlpack.CUDA:
            raise AttributeError("the interface is for CUDA's memory; use DLPack")
        if dtype.numpy.isbuiltin != 1:
            raise AttributeError(f"the interface has no name for `{dtype}`; use DLPack")
        steps = None if self.memory == ArrayInfo.row_major(dtype, shape, self.device.number, address) else strides
        fields = {"shape": shape, "typestr": dtype.numpy.str, "data": (0 if self.memory.is_empty else address, False)}
        return {**fields, "strides": steps and tuple(dtype.bytes * x for x in steps), "version": 3, "stream": 1}

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.device.dlpack_type, self.device.number

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError(
                "this array can be exported only without a copy, on its own device; `to_numpy()` gives a copy"
            )
        if stream not in (None, -1, dlpack.DEFAULT_STREAMS[self.device.dlpack_type]):
            self.device.wait(0)
        return dlpack.export_array(self.memory, self, max_version, self.device.dlpack_type)


def _free(device: Device, address: int) -> None:
    with suppress(LaunchError):  # The context is lost, and its memory with it.
        device.free(address)


class DeviceArrays(DeviceLibrary):
    def memory(self, name: str, array: DeviceArray) -> ArrayInfo:
        return array.memory

    def fingerprint(self, array: DeviceArray, addresses: list[int]) -> Hashable:
        dtype, shape, strides, address, device, _ = array.memory
        addresses.append(address)
        return dtype, shape, strides, device, address & 15, addresses.index(address)

    def matcher(self, array: DeviceArray, narrow: bool) -> Callable[[object], bool]:
        form, device = array.memory[:3], array.memory.device
        return lambda x: type(x) is DeviceArray and x.memory[:3] == form and x.memory.device == device

    def view(self, data: DeviceArray, memory: ArrayInfo) -> DeviceArray:
        part = copy(data)
        part.memory, part.nbytes, part.owner = memory, prod(memory.shape) * memory.dtype.bytes, data
        return part

    def address_getter(self) -> Callable[[DeviceArray], int]:
        return lambda array: array.memory.address

    def stream_getter(self) -> Callable[[int], int]:
        return lambda device: 0

    def allocator(self, dtype: DType, shape: Shape, device: int | None) -> Callable[[], DeviceArray]:
        return lambda: DeviceArray(dtype, shape, device or 0)

    def fill(self, array: DeviceArray, value: np.ndarray) -> None:
        data = value.tobytes()
        if len(set(data)) > 1:
            array.assign(value)
        elif array.nbytes:
            with array.device.current():
                array.device.memset(array.memory.address, data[0], array.nbytes, 0)

    def to_numpy(self, array: DeviceArray) -> np.ndarray:
        return array.to_numpy()

    def assign(self, array: DeviceArray, values: np.ndarray) -> None:
        array.assign(values)


DEVICE_ARRAYS = DeviceArrays()
