"""Arrays as the library's functions see them: their types, and where their elements lie."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

from tilewright.lang.errors import LaunchError
from tilewright.layouts.shapes import Shape, show
from tilewright.runtime.devices import vendors
from tilewright.runtime.frameworks.arrays import ArrayInfo
from tilewright.runtime.frameworks.libraries import dtype_of
from tilewright.semantic.ir.dtypes import DTYPES, DType
from tilewright.simulator import NUM_SMS
from tilewright.targets import DEFAULT_TARGET, Target

Array = Any
"""An array of NumPy, PyTorch, JAX or CuPy, or any other with DLPack."""


@dataclass(frozen=True)
class TargetMachine:
    target: Target
    num_sms: int
    is_cpu: bool = False
    """The CPU takes only kernels that it runs natively. Any other machine that is given host arrays is simulated."""


HOST = TargetMachine(DEFAULT_TARGET, NUM_SMS, is_cpu=True)


def machine_of(device: int | None) -> TargetMachine:
    if device is None:
        return HOST
    found = vendors.device(device)
    return TargetMachine(found.target or DEFAULT_TARGET, found.num_sms)


@dataclass(frozen=True)
class Typed:
    """An array as a trace knows it. Its extents may be symbols, which arithmetic keeps and `int` would fix."""

    name: str
    dtype: DType
    shape: tuple[Any, ...]

    def expect(self, dtypes: Sequence[DType], shape: Shape | None = None) -> None:
        if self.dtype not in dtypes:
            raise LaunchError(f"`{self.name}` must be {' or '.join(map(str, dtypes))}, and is {self.dtype}")
        if shape is not None and (len(self.shape) != len(shape) or self.shape != shape):
            raise LaunchError(f"`{self.name}` must have the shape {show(shape)}, and has {show(self.shape)}")


@dataclass(frozen=True)
class Operand(Typed):
    """An array as a plan knows it, with its strides and a virtual address."""

    info: ArrayInfo

    @staticmethod
    def of(name: str, info: ArrayInfo) -> Operand:
        return Operand(name, info.dtype, info.shape, info)


Result = tuple[DType, tuple[Any, ...]]
"""The dtype and the shape of a result."""


def info_of(operand: Operand | None) -> ArrayInfo | None:
    return operand.info if operand else None


def dtype_named(name: str, value: object) -> DType:
    if isinstance(value, DType):
        return value
    if dtype := DTYPES.get(value) if isinstance(value, str) else dtype_of(value):
        return dtype
    raise LaunchError(f"`{name}` takes a dtype of NumPy or PyTorch, or a name such as 'bf16', not {value!r}")


def viewed(info: ArrayInfo, shape: Shape, strides: Sequence[int]) -> ArrayInfo:
    return ArrayInfo.of(info.dtype, shape, tuple(strides), info.address, info.device, info.writable)


def reshaped(info: ArrayInfo, *shape: int) -> ArrayInfo:
    """The same memory as a row-major array of this shape."""
    return ArrayInfo.row_major(info.dtype, shape, info.device, info.address)


def permuted(info: ArrayInfo, order: Sequence[int]) -> ArrayInfo:
    return viewed(info, tuple(info.shape[axis] for axis in order), [info.strides[axis] for axis in order])


def item_of(info: ArrayInfo, index: int) -> ArrayInfo:
    """`x[index]`."""
    moved = info._replace(address=info.address + index * info.strides[0] * info.dtype.bytes)
    return viewed(moved, info.shape[1:], info.strides[1:])


def merged_stride(shape: Shape, strides: Sequence[int]) -> int | None:
    """The stride of the one axis that these axes flatten to, or None if flattening needs a copy."""
    used = [(extent, stride) for extent, stride in zip(shape, strides) if extent > 1]
    if any(outer != extent * inner for (_, outer), (extent, inner) in zip(used, used[1:])):
        return None
    return used[-1][1] if used else 0


def as_rows(info: ArrayInfo, kept: int = 1) -> ArrayInfo | None:
    """A view as a matrix whose rows are the last axis, or with `kept=0` single elements. None if that needs a copy."""
    leading = len(info.shape) - kept
    stride = merged_stride(info.shape[:leading], info.strides[:leading])
    width, step = (info.shape[-1], info.strides[-1]) if kept else (1, 0)
    return None if stride is None else viewed(info, (prod(info.shape[:leading]), width), (stride, step))
