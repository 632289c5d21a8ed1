"""Runs the text of a generated kernel as Python, block by block, with views and asynchronous copies on NumPy.

The generator writes only programs whose results do not depend on timing, so every copy can land at once.
"""

import re
from dataclasses import dataclass

import numpy as np

from fuzz import exact
from fuzz.model_tiles import BUILTINS, Tile, Type, as_array, builtin, dot, is_window

_OUTSIDE = -1
_WITHOUT_EFFECT = """blocked sliced mma_layout dot_operand linear swizzled nvmma padded shared_linear
    mfma_layout wmma_layout copy_commit copy_wait copy_arrive arrive expect wait tma_store_wait wgmma_wait"""


@dataclass(frozen=True)
class View:
    memory: np.ndarray
    places: np.ndarray
    """Where each element lies in the flat memory."""

    @staticmethod
    def of(array):
        return View(array.reshape(-1), np.arange(array.size).reshape(array.shape))

    @property
    def dtype(self):
        return Tile(self.memory).dtype

    @property
    def T(self):
        return View(self.memory, self.places.T)

    @property
    def bytes(self):
        return self.places.size * self.memory.itemsize

    def __getitem__(self, indices):
        indices = list(indices if isinstance(indices, tuple) else (indices,))
        indices += [slice(None)] * (self.places.ndim - len(indices))
        gathers = [index for index in indices if isinstance(index, Tile) and index.shape]
        ranks = [int(isinstance(index, slice)) for index in indices]
        first = next((i for i, index in enumerate(indices) if gathers and index is gathers[0]), None)
        if gathers:
            ranks[first] = len(gathers[0].shape)
        picks = []
        for i, (index, extent) in enumerate(zip(indices, self.places.shape)):
            positions = _positions(index, extent)
            after = sum(ranks[(i if isinstance(index, slice) or not positions.ndim else first) + 1 :])
            inside = (positions >= 0) & (positions < extent)
            picks.append(np.where(inside, positions, extent).reshape(positions.shape + (1,) * after))
        bordered = np.pad(self.places, (0, 1), constant_values=_OUTSIDE)
        return View(self.memory, np.asarray(bordered[tuple(picks)]))

    def chosen(self, mask):
        return np.asarray((self.places != _OUTSIDE) & (True if mask is None else mask.values))

    def spread(self, value):
        return np.broadcast_to(as_array(value, self.dtype), self.places.shape)


def _positions(index, extent):
    if is_window(index):
        return int(index.start) + np.arange(index.step)
    if isinstance(index, slice):
        return np.arange(
            *(bound if given is None else int(given) for given, bound in ((index.start, 0), (index.stop, extent)))
        )
    return as_array(index, "i64")


@builtin
def shared(kind, layout=None):
    return View.of(np.zeros(kind.shape, exact.NUMPY[kind.name]))


@builtin
def mbarriers(count):
    return [None] * count


@builtin
def permute(x, order):
    return Tile(x.values.transpose(order)) if isinstance(x, Tile) else View(x.memory, x.places.transpose(order))


@builtin
def reshape(x, shape):
    return Tile(x.values.reshape(shape)) if isinstance(x, Tile) else View(x.memory, x.places.reshape(shape))


@builtin
def reinterpret(buffer, kind):
    return View.of(buffer.memory.view(exact.NUMPY[kind.name]).reshape(kind.shape))


@builtin
def load(view, mask=None, other=0, **hints):
    found, chosen = view.spread(other).copy(), view.chosen(mask)
    found[chosen] = view.memory[view.places[chosen]]
    return Tile(found)


@builtin
def store(view, value, mask=None, **hints):
    chosen = view.chosen(mask)
    view.memory[view.places[chosen]] = view.spread(value)[chosen]


_COMBINE = {"add": np.add, "min": np.minimum, "max": np.maximum}
_COMBINE |= {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}


def _atomic(combine):
    def update(view, value, mask=None, **ordering):
        old, chosen = load(view, mask), view.chosen(mask)
        combine.at(view.memory, view.places[chosen], view.spread(value)[chosen])
        return old

    return update


@builtin
def atomic_exchange(view, value, mask=None, **ordering):
    old = load(view, mask)
    store(view, value, mask)
    return old


@builtin
def atomic_cas(view, expected, value, mask=None, **ordering):
    old = load(view, mask)
    store(view, value, Tile(view.chosen(mask) & (old == expected).values))
    return old


@builtin
def copy_async(buffer, view, mask=None, layout=None):
    store(buffer, load(view, mask))


@builtin
def tma_load(buffer, view, barrier):
    store(buffer, load(view))


@builtin
def tma_store(view, buffer, reduce=None):
    (_atomic(_COMBINE[reduce]) if reduce else store)(view, load(buffer))


@builtin
def wgmma(a, b, acc=None, layout=None):
    return dot(a if isinstance(a, Tile) else load(a), load(b), acc)


@builtin
def range_(*bounds):
    return list(map(Type("i64"), range(*bounds)))


BUILTINS |= {f"atomic_{name}": _atomic(combine) for name, combine in _COMBINE.items()}
BUILTINS |= {"atomic_load": load, "atomic_store": store, "static_range": range, "reversed": reversed}
BUILTINS |= dict.fromkeys(_WITHOUT_EFFECT.split(), lambda *arguments, **named: None)


def run(source, grid, sizes, arguments):
    """Returns every array, as the kernel leaves it. `sizes` has the value of each dimension."""
    python = re.sub(r"(?ms)^kernel .*?launch [^\n]*", "def kernel():", source)
    python = re.sub(r"(?m)^( +)(specialize|role .*):$", r"\1if True:", python)
    python = re.sub(r"(?m)^fn ", "def ", python).replace(" +: ", ":...:")
    python = re.sub(r"(?m)^( +)(\w+)\[(.*?)\] = (.*)$", r"\1\2 = \2.replaced(indices[\3], \4)", python)
    arrays = {name: np.array(x, order="C") for name, x in arguments.items() if isinstance(x, np.ndarray)}
    names = BUILTINS | {"indices": np.s_} | {name: Type("i64")(size) for name, size in sizes.items()}
    names |= {name: View.of(arrays[name]) if name in arrays else Tile(x) for name, x in arguments.items()}
    exec(python, names)
    names["num_programs"] = lambda axis: Type("i64")(grid[axis])
    with np.errstate(all="ignore"):
        for block in np.ndindex(grid):
            names["program_id"] = lambda axis, block=block: Type("i64")(block[axis])
            names["kernel"]()
    return arrays
