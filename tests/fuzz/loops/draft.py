"""A loop kernel while it is being written: its tile sizes, its parameters and what is in scope.

It is shaped like a batched matmul. The block (`pm`, `pn`, `z`) owns the `bm` by `bn` tile at (`row`, `col`) of an M by
N result, and its loops walk along K in steps of `bk`.
"""

from contextlib import contextmanager
from itertools import count
from random import Random
from typing import NamedTuple

from fuzz.loops.tensors import Tensor

_ROWS_BY_WARPS = {4: [64] * 5 + [128, 128, 192, 96, 32], 8: [128] * 3 + [64, 192, 256], 16: [256, 128]}
_GRIDS = [(1, 1, 1), (2, 1, 1), (2, 2, 1), (3, 2, 1), (2, 3, 2), (5, 2, 1), (4, 1, 3), (18, 1, 1)]
_AXIS_ORDERS = [["pm", "pn", "z"]] * 3 + [["pn", "pm", "z"], ["z", "pm", "pn"], ["pn", "z", "pm"]]


class Window(NamedTuple):
    """`start +: size`, along an axis of a tensor that has this extent."""

    start: str
    size: int
    extent: str


class Draft:
    def __init__(self, seed, large):
        self.seed, self.random, self._numbers = seed, Random(seed), count()
        self._choose_tiles()
        self.acc_dtype = "i32" if self.dtype == "i8" else "f32"
        self.sizes = self._sizes(large)
        self.axes = self.pick(_AXIS_ORDERS)
        self.grid = tuple(self.sizes[{"pm": "GM", "pn": "GN", "z": "Z"}[axis]] for axis in self.axes)
        self.rows, self.columns = Window("row", self.bm, "M"), Window("col", self.bn, "N")
        self.tensors, self.scalars = {"sizes": Tensor("i8", ("Z", "M", "N", "K"), "shape only")}, {}
        self.lines, self.depth, self.accumulators = [], 0, []
        self.iterations = []
        """For each loop around the next line, an expression that counts its iterations."""

    def _choose_tiles(self):
        self.target = self.pick(["sm_90a"] * 4 + ["sm_80", "sm_100a"])
        self.dtype = self.pick(["f16"] * 5 + ["bf16"] * 5 + ["i8", "f32", "f8e4m3"])
        self.warps = self.pick([4, 4, 4, 8, 8, 16])
        self.bm = self.pick(_ROWS_BY_WARPS[self.warps])
        self.bn = self.pick([32, 64, 64, 64, 96, 128, 192] if self.bm <= 16 * self.warps else [32, 64, 64])
        is_8_bit = self.dtype in ("i8", "f8e4m3")
        self.bk = self.pick([32, 64, 64, 96, 128] if is_8_bit else [16, 32, 32, 48, 64, 64, 64, 128])
        self.oddness = self.pick([0, 0.3, 0.3, 1])

    def _sizes(self, large):
        """`large` changes no choice. It stretches some grids, so that a GPU's persistent blocks get several tiles."""
        gm, gn, z = self.pick(_GRIDS)
        stretch = self.pick([(1, 1), (1, 1), (6, 5), (9, 8)])
        if large:
            gm, gn = gm * stretch[0], gn * stretch[1]
        k = self._ragged(self.pick([1, 2, 3, 3, 5, 10]) * self.bk)
        m, n = self._ragged(gm * self.bm), self._ragged(gn * self.bn)
        return {"M": m, "N": n, "K": k, "Z": z, "GM": -(-m // self.bm), "GN": -(-n // self.bn)}

    def _ragged(self, size):
        return max(1, size - self.pick([0, 0, 0, 8, 16, 16, 24] + [1, 3] * (self.oddness > 0)))

    def pick(self, items):
        return self.random.choice(items)

    def chance(self, probability):
        return self.random.random() < probability

    def odd(self, probability):
        """The chance of a form that may take a kernel off the fast path. A quarter of the kernels have none."""
        return self.chance(probability * self.oddness)

    def narrows(self, probability):
        """The chance of a narrowed view, in every fifth seed from 500 on."""
        return self.seed >= 500 and self.seed % 5 == 0 and self.chance(probability)

    def name(self, prefix):
        return f"{prefix}{next(self._numbers)}"

    def write(self, line):
        self.lines.append("    " * (1 + self.depth) + line)

    @contextmanager
    def block(self, header, iteration=None):
        self.write(header)
        outer = self.iterations
        self.depth, self.iterations = self.depth + 1, [*outer, iteration] if iteration else outer
        yield
        self.depth, self.iterations = self.depth - 1, outer

    def tensor(self, prefix, dtype, shape, storage=None, **fields):
        """Declares a parameter, and returns its name."""
        if storage is None:
            usual = self.pick(["padded", "padded", "dense", "lines", "columns"])
            storage = self.pick(["offset", "strided"]) if self.odd(0.12) else usual
        name = self.name(prefix)
        self.tensors[name] = Tensor(dtype, tuple(map(str, shape)), storage, **fields)
        return name

    def scalar(self, dtype, value):
        name = self.name("s")
        self.scalars[name] = dtype, value
        return name

    def source(self):
        parameters = [_parameter(name, tensor) for name, tensor in self.tensors.items()]
        parameters += [f"{name}: {dtype}" for name, (dtype, _) in self.scalars.items()]
        sides = {"pm": f"cdiv(M, {self.bm})", "pn": f"cdiv(N, {self.bn})", "z": "Z"}
        launch = f"    launch grid=({', '.join(sides[axis] for axis in self.axes)}), warps={self.warps}"
        return "\n".join(["kernel fuzzed(", *(f"    {x}," for x in parameters), "):", launch, *self.lines]) + "\n"


def _parameter(name, tensor):
    """An extent that is a compound expression becomes a dimension of its own."""
    extents = [x if x in ("M", "N", "K", "Z") or x.isdigit() else f"D{name}_{i}" for i, x in enumerate(tensor.shape)]
    return f"{name}: &{'mut ' * tensor.written}{tensor.dtype}[{', '.join(extents)}]"
