"""Tensors in `.npy` files.

The format has no name for `bf16` or fp8. Results of those dtypes are written as `f32`, which holds each value and which
anything can read. Reading takes such a file back, and also the raw bytes that `numpy.save` writes for them.
"""

from __future__ import annotations

import io
import tokenize
from pathlib import Path

import numpy as np

from tilewright.lang.errors import LaunchError
from tilewright.semantic.ir.dtypes import BF16, F8E4M3, F8E5M2, F32, FROM_NUMPY, DType

UNNAMED = (BF16, F8E4M3, F8E5M2)


def read(name: str, path: Path) -> np.ndarray:
    """Reads an array as row-major and in this machine's byte order, however it was saved."""
    with path.open("rb") as file:
        try:
            array = np.lib.format.read_array(file, allow_pickle=False)
        except (ValueError, TypeError, EOFError, MemoryError, OverflowError, SyntaxError, tokenize.TokenError) as error:
            raise LaunchError(f"`{name}`: {path} is not a .npy file of numbers: {error}") from None
    return np.asarray(array, array.dtype.newbyteorder("="), order="C")


def encode(array: np.ndarray) -> bytes:
    named = array.astype(np.float32) if FROM_NUMPY[array.dtype] in UNNAMED else array
    np.save(file := io.BytesIO(), named, allow_pickle=False)
    return file.getvalue()


def _is_raw(array: np.ndarray) -> bool:
    return array.dtype.type is np.void and array.dtype.names is None and array.itemsize <= BF16.bytes


def restored(name: str, array: np.ndarray, dtype: DType | None) -> np.ndarray:
    """The array as `dtype`, if the format cannot name that and the array stands for it. Any other is left alone."""
    if _is_raw(array):
        if dtype is None or dtype not in UNNAMED or array.itemsize != dtype.bytes:
            message = f"the file of `{name}` holds {array.itemsize}-byte elements of no named dtype"
            raise LaunchError(f"{message}; if they are bf16 or fp8, say so, as in `-D T=bf16`")
        return array.view(dtype.numpy)
    if dtype is None or dtype not in UNNAMED or array.dtype != F32.numpy:
        return array
    with np.errstate(all="ignore"):
        narrow = array.astype(dtype.numpy)
    if not np.array_equal(narrow.astype(np.float32), array, equal_nan=True):
        raise LaunchError(f"`{name}` must be {dtype}, and its file has f32 values that {dtype} would round")
    return narrow
