"""The types of the IR's values."""

from __future__ import annotations

from math import prod

from tilewright.lang.records import record
from tilewright.layouts.shapes import Shape, show
from tilewright.semantic.ir.dtypes import DType


@record
class Type:
    dtype: DType
    shape: Shape

    @property
    def bytes(self) -> int:
        return prod(self.shape) * self.dtype.bytes


@record
class Tile(Type):
    """A value in registers. With no axes it is a scalar, which every thread of the role holds."""

    shape: Shape = ()

    def __str__(self) -> str:
        return f"{self.dtype}{show(self.shape) if self.shape else ''}"


@record
class Tensor(Type):
    """An argument or result in global memory. An extent that is known only at run time is `DYNAMIC`."""

    mutable: bool

    def __str__(self) -> str:
        extents = show("?" if extent == DYNAMIC else extent for extent in self.shape)
        return f"&{'mut ' if self.mutable else ''}{self.dtype}{extents}"


@record
class Buffer(Type):
    """In shared memory."""

    def __str__(self) -> str:
        return f"shared({self.dtype}{show(self.shape)})"


@record
class TmemBuffer(Type):
    """In tensor memory."""

    def __str__(self) -> str:
        return f"tmem({self.dtype}{show(self.shape)})"


@record
class Barriers(Type):
    """A row of mbarriers, each one `u64` of shared memory."""

    def __str__(self) -> str:
        return f"mbarriers({self.shape[0]})"


DYNAMIC = -1
