"""Calls of the kernels in `planted.tile`, at sizes that fill a GPU."""

from pathlib import Path

import ml_dtypes
import numpy as np

import tilewright as tw
from tilewright.runtime.devices.cuda.device_arrays import DeviceArray

SOURCE = Path(__file__).with_suffix(".tile").read_text()
HEAVY_BLOCK = 77


def line_of(mark):
    (number,) = (n for n, text in enumerate(SOURCE.splitlines(), 1) if text.endswith(f"# {mark}"))
    return number


def ones(*shape, dtype=np.float32):
    return DeviceArray.of(np.ones(shape, dtype))


def matrices(rows, depth):
    return ones(rows, depth, dtype=ml_dtypes.bfloat16), ones(depth, rows, dtype=ml_dtypes.bfloat16)


def ragged():
    lengths = np.full(256, 16 << 10, np.int32)
    lengths[HEAVY_BLOCK] *= 10
    return ones(256, 160 << 10), DeviceArray.of(lengths)


ARGUMENTS = {
    "ring": lambda: [ones(1 << 18, 64)],
    "unpipelined": lambda: matrices(2048, 2048),
    "epilogue": lambda: matrices(4096, 256),
    "ragged": ragged,
}


def profile(name, **statics):
    return tw.compile(SOURCE)[name].profile(*ARGUMENTS[name](), **statics)
