"""A random kernel while it is being written: its lines, its parameters and what is in scope.

Results must be exact, so whatever may be summed in any order, or fused, is first made `small`. The sign of a zero and
the payload of a NaN never reach a result. And no two fixed layouts may meet, which `tied` sees to.
"""

from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import count
from math import prod

from fuzz import arrays, exact, spellings
from tilewright.targets import TARGETS

INTEGERS, FLOATS = list(exact.INTEGERS), exact.ARITHMETIC_FLOATS
NUMBERS = [*INTEGERS, "i32", "i32", "i64", *FLOATS, *FLOATS, "f32"]
DTYPES = [*NUMBERS, "bool", "f8e4m3", "f8e5m2"]
FREE, INFERRED = "free", "inferred"


@dataclass(frozen=True)
class Term:
    text: str
    dtype: str
    shape: tuple = ()
    layout: object = FREE
    """`FREE` if no other tile shares it, `INFERRED`, or else a token for one fixed layout."""
    small: bool = False
    """A whole number from -3 to 3."""

    def __str__(self):
        return self.text

    @property
    def is_fixed(self):
        return self.layout not in (FREE, INFERRED)

    def but(self, text, **changes):
        """Made element by element from this one."""
        return replace(self, **{"text": text, "small": False, **changes})

    def moved(self, text, shape, **changes):
        """The same elements, elsewhere."""
        layout = FREE if not shape else object() if self.is_fixed else self.layout
        return replace(self, **{"text": text, "shape": tuple(shape), "layout": layout, **changes})

    def to(self, dtype):
        if dtype == self.dtype:
            return self
        return self.but(f"({self}).to({dtype})", dtype=dtype, small=self.small and dtype[0] != "u")

    def detached(self):
        return self if self.layout == FREE else replace(self, text=f"convert_layout({self})", layout=FREE)

    def tamed(self, dtype=None):
        dtype = dtype or self.dtype
        if self.small and (dtype[0] != "u" or self.dtype[0] == "u"):
            return replace(self.to(dtype), small=True)
        digits = f"({self.to('i32')} % 4)" if dtype[0] == "u" else f"({self.to('i32')} % 7 - 3)"
        return replace(self.but(digits, dtype="i32").to(dtype), small=True)


def tied(*terms):
    """The layout that these share in one op, and the terms, cut loose from any other."""
    fixed = next((term.layout for term in terms if term and term.is_fixed), None)
    if fixed is None:
        return (INFERRED if any(term and term.layout == INFERRED for term in terms) else FREE, *terms)
    return (fixed, *(term if not term or term.layout is fixed else term.detached() for term in terms))


def options(**named):
    return "".join(f", {name}={value}" for name, value in named.items() if value is not None)


@dataclass(frozen=True)
class Memory:
    """A view that only this block uses, with contents throughout."""

    text: str
    dtype: str
    shape: tuple
    is_buffer: bool


class Draft:
    def __init__(self, random, target):
        self.random, self._numbers, self.chip = random, count(), TARGETS[target]
        self.warps = random.choice([1, 2, 4, 4, 4, 8])
        self.grid = random.choice([(1,), (1,), (2,), (3,), (2, 2), (1, 2, 1)])
        self.blocks = prod(self.grid)
        self.sizes, self.parameters, self.arguments, self.outputs = {"G": self.blocks}, [], {}, []
        self.functions, self.preamble, self.lines = {}, [], []
        self.values, self.unused, self.memories = [], [], []
        self.indices = [Term("pid", "i64"), Term("G", "i64")]
        self.depth, self.loops, self.in_role = 0, 0, False
        self.constrained = set()
        """Buffers whose layout is not the compiler's to choose, so that it may refuse to renumber them."""

    def chance(self, probability):
        return self.random.random() < probability

    def pick(self, items):
        return self.random.choice(items)

    def name(self, prefix):
        return f"{prefix}{next(self._numbers)}"

    def write(self, line):
        self.lines.append("    " * (1 + self.depth) + line)

    def shape(self, rank=None):
        return spellings.shape(self.random, self.warps, rank)

    def fits(self, shape):
        return spellings.fits(shape, self.warps)

    def layout(self, shape, probability=0.3):
        is_fixed = shape and self.chance(probability)
        return spellings.register_layout(self.random, shape, self.warps, self.chip) if is_fixed else None

    def define(self, *terms):
        """Several terms are the results of one call, whose text the first has."""
        named = [
            replace(x, text=self.name("v"), layout=INFERRED if x.shape and x.layout == FREE else x.layout)
            for x in terms
        ]
        self.write(f"{', '.join(map(str, named))} = {terms[0]}")
        self.values += named
        self.unused += named
        return named[0]

    def recall(self, wanted):
        """A value in scope, more often a recent one, or None."""
        found = [x for x in self.values if wanted(x)]
        if not found:
            return None
        value = found[-1] if self.chance(0.5) else self.pick(found)
        if value in self.unused and self.chance(0.6):
            self.unused.remove(value)
        return value

    def tensor(self, dtype, shape, writable=False, strides=None, small=False, per_block=False):
        """Declares a parameter, whose extents are partly known only at run time."""
        name, extents = self.name("y" if writable else "x"), ["G"] * per_block
        for extent in shape:
            extents.append(self.name("N") if self.chance(0.6) or not extent else str(extent))
            if not extents[-1].isdigit():
                self.sizes[extents[-1]] = extent
                self.indices.append(Term(extents[-1], "i64"))
        strides = strides or self.pick(arrays.STRIDES if writable else arrays.READ_ONLY_STRIDES)
        self.arguments[name] = arrays.Tensor(dtype, (self.blocks,) * per_block + tuple(shape), strides, small)
        self.parameters.append(f"{name}: &{'mut ' * writable}{dtype}[{', '.join(extents)}]")
        self.outputs += [name] * writable
        return f"{name}[pid]" if per_block else name

    def scalar(self, dtype, value):
        name = self.name("s")
        self.arguments[name] = arrays.Scalar(dtype, value)
        self.parameters.append(f"{name}: {dtype}")
        return Term(name, dtype)

    @contextmanager
    def block(self, header, is_loop=False):
        self.write(header)
        outer = self.values[:], self.unused, self.memories[:], self.indices[:]
        self.depth, self.loops, self.unused = self.depth + 1, self.loops + is_loop, []
        yield
        self.depth, self.loops = self.depth - 1, self.loops - is_loop
        self.values, self.unused, self.memories, self.indices = outer

    def source(self):
        pid = "program_id(0)" + (" * num_programs(1) + program_id(1)" if len(self.grid) > 1 else "")
        grid = self.pick(["G", self.blocks]) if len(self.grid) == 1 else self.grid
        head = [f"launch grid={grid}, warps={self.warps}", f"pid = {pid}", *self.preamble]
        lines = ["kernel random_kernel(", *(f"    {parameter}," for parameter in self.parameters), "):"]
        return "\n".join([*self.functions.values(), *lines, *(f"    {line}" for line in head), *self.lines]) + "\n"
