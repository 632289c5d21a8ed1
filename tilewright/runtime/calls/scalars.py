"""Run-time scalar arguments: what each dtype accepts, and its bits in a parameter slot."""

from __future__ import annotations

import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from tilewright.lang.errors import LaunchError
from tilewright.semantic.ir import numerics
from tilewright.semantic.ir.dtypes import BOOL, F32, F64, FROM_NUMPY, DType
from tilewright.semantic.ir.numerics import Number


def python_number(value: object) -> Number | None:
    """None if the value is neither a Python number nor a NumPy scalar."""
    if isinstance(value, np.generic | np.ndarray):
        return numerics.to_number(np.asarray(value)) if not value.shape and value.dtype in FROM_NUMPY else None
    for kind in (bool, int, float):
        if isinstance(value, kind):
            return kind(value)
    return None


def checked_scalar(name: str, value: object, dtype: DType) -> np.ndarray:
    """Converts a scalar argument to `dtype`. An integer dtype needs an int in range, and a float dtype rounds."""
    number = python_number(value)
    if number is None:
        raise LaunchError(f"`{name}` is a scalar of `{dtype}`, and takes a number, not {kind_of(value)}")
    if not dtype.is_float:
        low, high = dtype.limits
        if isinstance(number, float):
            wanted = "`True` or `False`" if dtype is BOOL else "an integer"
            raise LaunchError(f"`{name}` is a scalar of `{dtype}`, and takes {wanted}, not {number!r}")
        if not low <= number <= high:
            shown = number if number.bit_length() <= 256 else f"a number of {number.bit_length():,} bits"
            raise LaunchError(f"`{name}` is {shown}, which does not fit `{dtype}` ({low} to {high})")
    return numerics.from_number(number, dtype)


def encoder(name: str, dtype: DType) -> Callable[[object], bytes]:
    """A function that returns the bytes of `checked_scalar`, with a fast path for plain ints and floats."""
    if not (dtype.is_integer or dtype in (F32, F64)):
        return lambda value: checked_scalar(name, value, dtype).tobytes()
    fast_type, (low, high) = (int, dtype.limits) if dtype.is_integer else (float, (-dtype.largest, dtype.largest))
    pack = struct.Struct("<" + dtype.numpy.char.translate(_SIZED)).pack

    def encode(value: Any) -> bytes:
        if type(value) is fast_type and low <= value <= high:
            return pack(value)
        return checked_scalar(name, value, dtype).tobytes()

    return encode


_SIZED = str.maketrans("lL", "qQ")
"""NumPy's `l` has 64 bits, and that of `struct` has 32."""


def kind_of(value: object) -> str:
    """The name of the value's type, for messages."""
    kind = type(value)
    package = kind.__module__.partition(".")[0]
    return "`None`" if value is None else f"a `{'' if package == 'builtins' else package + '.'}{kind.__qualname__}`"
