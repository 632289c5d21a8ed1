"""The intrinsics that compute on floats. The approximate ones take denormal operands and results for zero."""

import numpy as np

from emulator.faults import require
from emulator.floats import flushed


def _approximate(function):
    def model(x):
        require(x.dtype == np.float32, "unmodelled", f"an approximate instruction on {x.dtype}")
        return flushed(function(flushed(x).astype(np.float64)).astype(np.float32))

    return model


FUNCTIONS = {
    "amdgcn.exp2": _approximate(np.exp2),
    "amdgcn.log": _approximate(np.log2),
    "amdgcn.rcp": _approximate(np.reciprocal),
    "amdgcn.rsq": _approximate(lambda x: 1 / np.sqrt(x)),
    "amdgcn.sqrt": _approximate(np.sqrt),
    "amdgcn.frexp.mant": lambda x: np.frexp(x)[0],
    "amdgcn.frexp.exp": lambda x: np.where(np.isfinite(x), np.frexp(x)[1], 0).astype(np.uint32),
}
