"""Compares the results of two candidates. Reduction order may differ, so floats need only be close."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from tilewright.semantic.ir.dtypes import BF16, F8E4M3, F8E5M2, F16, F32, F64, FROM_NUMPY, UNSIGNED_OF_BYTES, DType

_TOLERANCES = {F64: 2**-30, F32: 2**-12, F16: 2**-8, BF16: 2**-5, F8E4M3: 2**-3, F8E5M2: 2**-2}
_CHUNK_ELEMENTS = 1 << 20


def tolerance(output: DType, involved: Collection[DType]) -> float:
    """The relative tolerance. An `f32` result of `bf16` inputs may have been rounded to `bf16`. Integers are exact."""
    if not output.is_float:
        return 0.0
    inherited = max((_TOLERANCES.get(dtype, 0.0) for dtype in involved), default=0.0)
    return max(_TOLERANCES[output], min(inherited, _TOLERANCES[BF16]))


def difference(a: np.ndarray, b: np.ndarray, involved: Collection[DType]) -> str | None:
    """Describes the first element at which the arrays differ by more than `tolerance * (|a| + mean |a|)`."""
    dtype = FROM_NUMPY[a.dtype]
    left, right, bits = a.reshape(-1), b.reshape(-1), UNSIGNED_OF_BYTES[dtype.bytes].numpy
    if np.array_equal(left.view(bits), right.view(bits)):
        return None
    chunks = [slice(at, at + _CHUNK_ELEMENTS) for at in range(0, a.size, _CHUNK_ELEMENTS)]
    allowed = tolerance(dtype, involved)
    with np.errstate(all="ignore"):
        sizes = (np.abs(left[chunk].astype(np.float64)) for chunk in chunks if allowed)
        typical = sum(float(np.sum(x / a.size, where=np.isfinite(x))) for x in sizes)
        for chunk in chunks:
            x, y = left[chunk], right[chunk]
            if allowed:
                x, y = x.astype(np.float64), y.astype(np.float64)
            close = np.isclose(y, x, allowed, allowed * typical, equal_nan=True) if allowed else x == y
            if not close.all():
                at = int(np.argmin(close))
                index = [int(i) for i in np.unravel_index(chunk.start + at, a.shape)]
                return f"at {index} is {x[at].item()} in the first and {y[at].item()} in the second"
    return None
