"""The element types.

Importing `ml_dtypes` can take several times as long as NumPy, so it waits until a narrow float's values are needed.
"""

from __future__ import annotations

from enum import Enum
from functools import cached_property
from typing import Any

import numpy as np

from tilewright.lang.interrupts import import_whole
from tilewright.lang.records import identity_record


class Kind(Enum):
    BOOL = "bool"
    SIGNED = "signed"
    UNSIGNED = "unsigned"
    FLOAT = "float"


@identity_record
class DType:
    """There is one object for each dtype, so `is` compares them."""

    name: str
    kind: Kind
    numpy_name: str
    bytes: int
    """The size in memory. A `bool` takes one byte."""
    mantissa_bits: int = 0
    """The bits of a float's mantissa, without the implicit leading one."""
    largest: float = 0.0
    """The greatest finite value of a float."""

    @cached_property
    def numpy(self) -> np.dtype:
        narrow = self.numpy_name in _NARROW
        return np.dtype(getattr(import_whole("ml_dtypes"), self.numpy_name) if narrow else self.numpy_name)

    @cached_property
    def bits(self) -> int:
        return 1 if self.kind is Kind.BOOL else 8 * self.bytes

    @cached_property
    def is_float(self) -> bool:
        return self.kind is Kind.FLOAT

    @cached_property
    def is_fp8(self) -> bool:
        return self.is_float and self.bytes == 1

    @cached_property
    def is_integer(self) -> bool:
        return self.kind in (Kind.SIGNED, Kind.UNSIGNED)

    @cached_property
    def is_signed(self) -> bool:
        return self.kind is Kind.SIGNED

    @cached_property
    def limits(self) -> tuple[int, int]:
        """The least and greatest value of an integer dtype, or of `bool`."""
        return (-(1 << self.bits - 1), (1 << self.bits - 1) - 1) if self.is_signed else (0, (1 << self.bits) - 1)

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> str:
        return self.name.upper()


class _FromNumPy(dict[np.dtype, DType]):
    """Maps NumPy's dtypes to ours. A narrow float is added on first use, so that `ml_dtypes` loads lazily."""

    def __missing__(self, key: np.dtype) -> DType:
        found = _NARROW.get(key.name)
        if found is None or found.numpy != key:
            raise KeyError(key)
        return self.setdefault(key, found)

    def get(self, key: Any, default: Any = None) -> Any:
        try:
            return self[key]
        except KeyError:
            return default

    def __contains__(self, key: object) -> bool:
        return self.get(key) is not None


BOOL = DType("bool", Kind.BOOL, "bool", 1)
I8, I16, I32, I64 = (DType(f"i{bits}", Kind.SIGNED, f"int{bits}", bits // 8) for bits in (8, 16, 32, 64))
U8, U16, U32, U64 = (DType(f"u{bits}", Kind.UNSIGNED, f"uint{bits}", bits // 8) for bits in (8, 16, 32, 64))
F16 = DType("f16", Kind.FLOAT, "float16", 2, 10, 65504.0)
F32 = DType("f32", Kind.FLOAT, "float32", 4, 23, (2 - 2**-23) * 2.0**127)
F64 = DType("f64", Kind.FLOAT, "float64", 8, 52, (2 - 2**-52) * 2.0**1023)
BF16 = DType("bf16", Kind.FLOAT, "bfloat16", 2, 7, (2 - 2**-7) * 2.0**127)
F8E4M3 = DType("f8e4m3", Kind.FLOAT, "float8_e4m3fn", 1, 3, 448.0)
F8E5M2 = DType("f8e5m2", Kind.FLOAT, "float8_e5m2", 1, 2, 57344.0)
_NARROW = {dtype.numpy_name: dtype for dtype in (BF16, F8E4M3, F8E5M2)}

DTYPES = {d.name: d for d in (BOOL, I8, I16, I32, I64, U8, U16, U32, U64, F16, BF16, F32, F64, F8E4M3, F8E5M2)}
FROM_NUMPY = _FromNumPy({dtype.numpy: dtype for dtype in DTYPES.values() if dtype.numpy_name not in _NARROW})
UNSIGNED_OF_BYTES = {dtype.bytes: dtype for dtype in (U8, U16, U32, U64)}
