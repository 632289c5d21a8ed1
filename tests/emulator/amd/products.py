"""MFMA and WMMA. Each instruction's products are summed in `f64` and rounded once.

Lane `l` has parts of row `l % n` of A, and of column `l % n` of B and the result, where `n` is 16 or 32. Its *group*,
`l // n`, and the place of an element in its registers say where along K, or in which row of the result, that lies.
"""

import re

import numpy as np

from emulator import floats
from emulator.amd.chips import chip_of
from emulator.faults import require, uniform
from emulator.instructions import model
from emulator.values import FLOATS, columns, side_by_side, signed

_NAME = re.compile(r"\w+\.(\w+)\.(\d+)x\d+x(\d+)\.?([a-z]\w+)(?:\.(fp8|bf8))?(?:\.1k)?")
_FP8 = {"fp8": floats.FP8["e4m3"], "bf8": floats.FP8["e5m2"]}


def _numbers(x, name):
    """A row for each thread."""
    data = side_by_side(x if isinstance(x, list) else [x]).view(np.uint8)
    if name in _FP8:
        return _FP8[name][data]
    if name == "xf32":
        return (data.view(np.uint32) >> 13 << 13).view(np.float32).astype(np.float64)
    return data.view({"i8": np.int8, "u8": np.uint8, **FLOATS}[name]).astype(np.float64)


def _matrix(numbers, threads, size, depth, depth_of):
    """By warp, row of A or column of B, and position along K."""
    held = numbers.reshape(len(threads.warps), -1, size, numbers.shape[1])
    groups, places = held.shape[1], held.shape[3]
    depths = depth_of(*np.ix_(range(groups), range(places))) + np.zeros((groups, 1), int)
    require(set(depths.flat) == set(range(depth)), "illegal", f"a lane gives {places} elements of an operand")
    matrix = np.empty((len(held), size, depth))
    matrix[:, :, depths] = held = held.transpose(0, 2, 1, 3)
    if depths.size > depth:
        is_repeated = np.array_equal(matrix[:, :, depths], held, equal_nan=True)
        require(is_repeated, "illegal", "the two halves of a warp give WMMA different operands")
    return matrix


def _accumulated(a, b, sums, total, row_of):
    size, sums = a.shape[1], side_by_side(sums)
    groups = len(sums) // len(a) // size
    fits = sums.dtype == FLOATS.get(total, np.uint32) and groups * sums.shape[1] == size
    require(fits, "illegal", "the accumulator has the wrong type")
    rows = row_of(*np.ix_(range(groups), range(sums.shape[1])))
    product = (a @ b.transpose(0, 2, 1))[:, rows].transpose(0, 1, 3, 2).reshape(sums.shape)
    if total == "i32":
        return [columns((product.astype(np.int64) + signed(sums)).astype(np.uint32))]
    return [columns((product + sums).astype(sums.dtype))]


@model("amdgcn.mfma")
def _mfma(op, threads, a, b, sums, *modifiers):
    """A group has consecutive positions along K. The groups take turns at four rows each, or at one row of `f64`."""
    total, size, depth, first, second = _NAME.fullmatch(op.detail).groups()
    require(not any(x.any() for x in modifiers), "unmodelled", "an MFMA that broadcasts between lanes")
    size, depth, run = int(size), int(depth), 1 if total == "f64" else 4
    groups = threads.lanes // size
    a, b = (
        _matrix(_numbers(x, name), threads, size, depth, lambda group, place: group * (depth // groups) + place)
        for x, name in ((a, first), (b, second or first))
    )
    return _accumulated(a, b, sums, total, lambda group, place: (place // run * groups + group) * run + place % run)


@model("amdgcn.wmma")
def _wmma(op, threads, *operands):
    """On RDNA 3 each group has all of K, and every other row. On RDNA 4 each has half of K, and eight rows together."""
    total, _, _, first, second = _NAME.fullmatch(op.detail).groups()
    if first == "iu8":
        a_is_signed, a, b_is_signed, b, sums, clamps = operands
        require(~clamps, "unmodelled", "a WMMA that saturates")
        first, second = ("i8" if uniform(x, "a sign") else "u8" for x in (a_is_signed, b_is_signed))
    else:
        a, b, sums = operands
    repeats, run = chip_of(threads).generation == 11, 4 if first in ("f16", "bf16") else 8

    def depth_of(group, place):
        return place if repeats else (place // run * 2 + group) * run + place % run

    a, b = (_matrix(_numbers(x, name), threads, 16, 16, depth_of) for x, name in ((a, first), (b, second or first)))
    return _accumulated(a, b, sums, total, lambda group, place: 2 * place + group if repeats else 8 * group + place)
