"""Runs the text of a loop kernel as Python, block by block. `at +: size` becomes the slice `at::size`.

`fuzz/model.py` follows each element and each rounding, which is too slow for a GPU's grids. Here a tile is a plain
NumPy array, with narrow floats held in `f32`, and a window is a slice.
"""

import re

import numpy as np
from cases.block_scales import decoded

from fuzz import exact


def _held(dtype):
    return dtype if dtype.kind == "i" else np.dtype(np.float32)


class DType:
    def __init__(self, name):
        self.dtype = exact.NUMPY[name]

    def __call__(self, x):
        return np.asarray(x).astype(self.dtype).astype(_held(self.dtype))[()]

    def __getitem__(self, shape):
        return self, shape


class Tensor:
    def __init__(self, array, shifts=None):
        """`shifts` say how far before the array a narrowed view starts, on each axis."""
        self.array, self.shifts = array, shifts

    def __getitem__(self, key):
        key = key if isinstance(key, tuple) else (key,)
        if any(isinstance(x, slice) and x.step is None for x in key):
            bounds = tuple(slice(max(0, x.start), max(0, x.stop)) if isinstance(x, slice) else x for x in key)
            return Tensor(self.array[bounds], [max(0, -x.start) for x in key if isinstance(x, slice)])
        if self.shifts:
            key = tuple(slice(x.start - shift, None, x.step) for x, shift in zip(key, self.shifts, strict=True))
        return View(self.array, key)


class View:
    """The part of a tile that is in bounds: `tile.reshape(extents)[in_tile]` lies at `array[in_array]`.

    At most one index is a gather. A scalar index counts in `extents`, as 1, and not in the tile's `shape`.
    """

    def __init__(self, array, key):
        self.array = array
        self.extents, self.in_tile, self.in_array = zip(*map(_in_bounds, key, array.shape))
        self.shape = tuple(n for n, index in zip(self.extents, key) if isinstance(index, slice) or np.ndim(index))

    def part_of(self, tile):
        return np.broadcast_to(tile, self.shape).reshape(self.extents)[self.in_tile]


def _in_bounds(index, extent):
    if not isinstance(index, slice) and np.ndim(index):
        inside = np.flatnonzero((index >= 0) & (index < extent))
        return len(index), inside, index[inside]
    start, size = (int(index.start), index.step) if isinstance(index, slice) else (int(index), 1)
    low, high = (min(max(bound, 0), extent) for bound in (start, start + size))
    return size, slice(low - start, high - start), slice(low, high)


def load(view, mask=None, other=0):
    tile = np.full(view.shape, other, _held(view.array.dtype))
    tile.reshape(view.extents)[view.in_tile] = view.array[view.in_array]
    return (tile if mask is None else np.where(mask, tile, other))[()]


def store(view, value, mask=True):
    new, old = view.part_of(value).astype(view.array.dtype), view.array[view.in_array]
    view.array[view.in_array] = np.where(view.part_of(mask), new, old)


def _scaled(rows, scales):
    """A tile here has lost its dtype, but the bytes to each scale tell the format."""
    element, scale = {32: ("f8e4m3", "u8"), 16: ("u8", "u8"), 8: ("u8", "f8e4m3")}[rows.shape[1] // scales.shape[1]]
    return decoded(rows.astype(exact.NUMPY[element]), scales.astype(exact.NUMPY[scale]))


def dot(a, b, acc=None, precision=None, a_scale=None, b_scale=None):
    a, b = a if a_scale is None else _scaled(a, a_scale), b if b_scale is None else _scaled(b.T, b_scale).T
    product = (a.astype(np.float32) @ b.astype(np.float32)).astype(np.int32 if a.dtype.kind == "i" else np.float32)
    return product if acc is None else product + acc


def full(kind, value):
    dtype, shape = kind
    return dtype(np.full(shape, value))


def unpack_int4(packed, dtype, axis):
    nibbles = np.stack([packed % 16, packed // 16], axis + 1)
    return dtype((nibbles + 8) % 16 - 8).reshape([n * (1 + (i == axis)) for i, n in enumerate(packed.shape)])


BUILTINS = {
    "load": load,
    "store": store,
    "dot": dot,
    "full": full,
    "unpack_int4": unpack_int4,
    "zeros": lambda kind: full(kind, 0),
    "atomic_add": lambda view, value: store(view, load(view) + value),
    "range": lambda *bounds, stages=None, unroll=None: range(*map(int, bounds)),
    "cdiv": lambda a, b: -(-a // b),
    "clamp": np.clip,
    "inf": float("inf"),
    **{name: getattr(np, name) for name in ("arange", "where", "maximum", "minimum", "max", "min", "sum", "exp")},
    **{name: DType(name) for name in ("f16", "bf16", "f32", "f8e4m3", "i8", "i32", "i64")},
}


def run(source, grid, sizes, arguments):
    """Writes to the arrays in place."""
    names = BUILTINS | sizes | {name: Tensor(x) if isinstance(x, np.ndarray) else x for name, x in arguments.items()}
    source = re.sub(r"(\w+) \+= (.*)", r"\1 = \1 + (\2)", source)  # NumPy would change the tile under its other names.
    exec(re.sub(r"(?s)^kernel .*?launch [^\n]*", "def kernel():", source).replace(" +: ", "::"), names)
    names["num_programs"] = grid.__getitem__
    with np.errstate(all="ignore"):
        for block in np.ndindex(grid):
            names["program_id"] = block.__getitem__
            names["kernel"]()
