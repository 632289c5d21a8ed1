"""The types of the IR's values."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod

from tilewright.layouts.shapes import Shape, show
from tilewright.semantic.ir.dtypes import DType


@dataclass(frozen=True)
class Type:
    dtype: DType
    shape: Shape

    @property
    def bytes(self) -> int:
        return prod(self.shape) * self.dtype.bytes


@dataclass(frozen=True)
class Tile(Type):
    """A value in registers. With no axes it is a scalar, which every thread of the role holds."""

    shape: Shape = ()

    def __str__(self) -> str:
        return f"{self.dtype}{show(self.shape) if self.shape else ''}"


@dataclass(frozen=True)
class Tensor(Type):
    """An argument or result in global memory. An extent that is known only at run time is `DYNAMIC`."""

    mutable: bool

    def __str__(self) -> str:
        extents = show("?" if extent == DYNAMIC else extent for extent in self.shape)
        return f"&{'mut ' if self.mutable else ''}{self.dtype}{extents}"


@dataclass(frozen=True)
class Buffer(Type):
    """In shared memory."""

    def __str__(self) -> str:
        return f"shared({self.dtype}{show(self.shape)})"


@dataclass(frozen=True)
class TmemBuffer(Type):
    """In tensor memory."""

    def __str__(self) -> str:
        return f"tmem({self.dtype}{show(self.shape)})"


@dataclass(frozen=True)
class Barriers(Type):
    """A row of mbarriers, each one `u64` of shared memory."""

    def __str__(self) -> str:
        return f"mbarriers({self.shape[0]})"


DYNAMIC = -1
