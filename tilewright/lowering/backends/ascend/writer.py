"""Writes MLIR as text that both LLVM 19, which the vendor's compiler has, and today's MLIR parse.

The bindings print only their own version's syntax, and `tile check` must work without them.
"""

from __future__ import annotations

import math
import operator
import re
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import count

from tilewright.lang.records import identity_record
from tilewright.lang.source import Span
from tilewright.layouts.shapes import Shape
from tilewright.semantic.ir.core import Value
from tilewright.semantic.ir.dtypes import BOOL, I64, DType
from tilewright.semantic.ir.numerics import Number, bits_of, from_number

_FOLDS: dict[str, Callable[[int, int], int]] = {
    "addi": operator.add, "subi": operator.sub, "muli": operator.mul, "maxsi": max, "minsi": min,
    "andi": operator.and_, "ori": operator.or_, "slt": operator.lt, "eq": operator.eq,
}  # fmt: skip
_NEUTRAL = {"addi": 0, "subi": 0, "ori": 0, "shli": 0, "shrsi": 0, "muli": 1, "divui": 1, "andi": -1}


class Unsupported(Exception):
    """Takes what the kernel asks for, and optionally how to do without it."""


def type_of(dtype: DType, shape: Sequence[object] = (), container: str = "tensor") -> str:
    element = dtype.name if dtype.is_float else f"i{dtype.bits}"
    return f"{container}<{''.join(f'{extent}x' for extent in shape)}{element}>" if shape else element


def listed(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))


def _arithmetic(on_integers: str, on_floats: str = "") -> Callable[[Term, Term | Number], Term]:
    return lambda a, b: a.binary(on_floats if a.dtype.is_float else on_integers, b)


def _comparison(on_integers: str, on_floats: str) -> Callable[[Term, Term | Number], Term]:
    def compare(a: Term, other: Term | Number) -> Term:
        b = a.like(other)
        if a.known is not None and b.known is not None and on_integers in _FOLDS:
            return a.out.constant(_FOLDS[on_integers](a.known, b.known), BOOL)
        a, b = alike(a, b)
        name = f"cmpf {on_floats}" if a.dtype.is_float else f"cmpi {on_integers}"
        return a.out.term(f"arith.{name}, {a}, {b} : {a.type}", BOOL, a.shape)

    return compare


@identity_record
class Term:
    """An SSA value: a scalar, or a tile as a tensor. The operators take integers as signed, whatever the dtype."""

    out: Writer
    name: str
    dtype: DType
    shape: Shape = ()
    known: int | None = None
    """The signed value of a constant integer scalar."""

    def __str__(self) -> str:
        return self.name

    @property
    def type(self) -> str:
        return type_of(self.dtype, self.shape)

    @property
    def typed(self) -> str:
        return f"{self} : {self.type}"

    def like(self, other: Term | Number) -> Term:
        return other if isinstance(other, Term) else self.out.constant(other, self.dtype)

    def spread(self, shape: Shape) -> Term:
        """A scalar as a tile. A tile stays as it is."""
        if self.shape or not shape:
            return self
        return self.out.into(f"linalg.fill ins({self.typed})", self.dtype, shape, f"-> {type_of(self.dtype, shape)}")

    def unary(self, name: str) -> Term:
        return self.out.term(f"{name} {self.typed}", self.dtype, self.shape)

    def binary(self, name: str, other: Term | Number) -> Term:
        a, b = self, self.like(other)
        if a.known is not None and b.known is not None and name in _FOLDS:
            return a.like(_FOLDS[name](a.known, b.known))
        if name in _NEUTRAL and b.known == _NEUTRAL[name]:
            return a
        if name in _NEUTRAL and a.known == _NEUTRAL[name] and name in ("addi", "ori", "muli", "andi"):
            return b
        a, b = alike(a, b)
        return self.out.term(f"arith.{name} {a}, {b.typed}", a.dtype, a.shape)

    def converted(self, name: str, dtype: DType) -> Term:
        if (kind := type_of(dtype, self.shape)) == self.type:
            return replace(self, dtype=dtype)
        return self.out.term(f"arith.{name} {self.typed} to {kind}", dtype, self.shape)

    def choose(self, then: Term, otherwise: Term | Number) -> Term:
        if self.known is not None:
            return then if self.known else then.like(otherwise)
        condition, a, b = alike(self, then, then.like(otherwise))
        types = f"{condition.type}, {a.type}" if a.shape else a.type
        return self.out.term(f"arith.select {condition}, {a}, {b} : {types}", a.dtype, a.shape)

    __add__, __sub__, __mul__ = _arithmetic("addi", "addf"), _arithmetic("subi", "subf"), _arithmetic("muli", "mulf")
    __and__, __or__, __xor__ = _arithmetic("andi"), _arithmetic("ori"), _arithmetic("xori")
    __lshift__, __rshift__ = _arithmetic("shli"), _arithmetic("shrsi")
    maximum, minimum = _arithmetic("maxsi", "maximumf"), _arithmetic("minsi", "minimumf")
    __lt__, __le__ = _comparison("slt", "olt"), _comparison("sle", "ole")
    __gt__, __ge__ = _comparison("sgt", "ogt"), _comparison("sge", "oge")
    equals, differs = _comparison("eq", "oeq"), _comparison("ne", "une")

    def __invert__(self) -> Term:
        return self ^ -1

    def __neg__(self) -> Term:
        return self.unary("arith.negf") if self.dtype.is_float else self.like(0) - self


def alike(*terms: Term) -> list[Term]:
    shape = max((term.shape for term in terms), key=len)
    return [term.spread(shape) for term in terms]


class Writer:
    """The body of a function. Each line keeps the place in the source that it came from."""

    def __init__(self, span: Span) -> None:
        self.span = span
        self.opaque_one: Term | None = None
        """In a kernel with a `dot`, a 1 that no compiler can fold."""
        self._lines: list[tuple[str, Span]] = []
        self._constants: dict[str, str] = {}
        self._pure = ChainMap[str, str]()
        """The name of each pure op that is in scope, by its text."""
        self._numbers = count()

    def lines(self) -> list[tuple[str, Span]]:
        used = {name for text, _ in self._lines for name in re.findall(r"%c[\w.-]+", text)}
        constants = [f"{name} = arith.constant {text}" for name, text in self._constants.items() if name in used]
        return [*((text, self.span) for text in constants), *self._lines]

    def write(self, text: str) -> None:
        self._lines.append(("  " * (len(self._pure.maps) - 1) + text, self.span))

    def fresh(self) -> str:
        return f"%{next(self._numbers)}"

    def define(self, text: str, pure: bool = True) -> str:
        if not pure or text not in self._pure:
            self._pure[text] = self.fresh()
            self.write(f"{self._pure[text]} = {text}")
        return self._pure[text]

    def term(self, text: str, dtype: DType, shape: Shape = ()) -> Term:
        return Term(self, self.define(text), dtype, shape)

    def into(self, head: str, dtype: DType, shape: Shape, tail: str) -> Term:
        """A `linalg` op that writes all of a new tensor."""
        empty = self.term(f"tensor.empty() : {type_of(dtype, shape)}", dtype, shape)
        return self.term(f"{head} outs({empty.typed}) {tail}", dtype, shape)

    def constant(self, number: Number, dtype: DType) -> Term:
        known = None
        if dtype.is_float:
            value = from_number(number, dtype)
            text = f"{float(value):.8e}" if math.isfinite(value) else hex(bits_of(value))
        else:
            half = 1 << dtype.bits - 1
            text = str(known := (int(number) + half) % (2 * half) - half)
        name = f"%c{text.replace('+', '')}_{type_of(dtype)}"
        self._constants[name] = f"{text} : {type_of(dtype)}"
        return Term(self, name, dtype, (), known)

    def index(self, x: Term | int) -> str:
        if isinstance(x, Term) and x.known is None:
            return self.define(f"arith.index_cast {x.typed} to index")
        known = x if isinstance(x, int) else x.known
        self._constants[f"%c{known}"] = f"{known} : index"
        return f"%c{known}"

    def results(self, like: Sequence[Value]) -> tuple[list[Term], str]:
        """Names the results of an op with regions, and gives the start of its first line."""
        terms = [Term(self, self.fresh(), x.dtype, x.shape) for x in like]
        return terms, f"{listed(terms)} = " if terms else ""

    @contextmanager
    def region(self, head: str, tail: str = "}") -> Iterator[None]:
        """With no `tail`, the next region's `head` closes this one."""
        self.write(head)
        self._pure = self._pure.new_child()
        yield
        self._pure = self._pure.parents
        if tail:
            self.write(tail)

    @contextmanager
    def counting(self, trips: Term, assigned: str = "", carrying: str = "") -> Iterator[Term]:
        """An `scf.for` from 0."""
        number = self.fresh()
        bounds = f"{self.index(0)} to {self.index(trips)} step {self.index(1)}"
        with self.region(f"{assigned}scf.for {number} = {bounds}{carrying} {{"):
            yield self.term(f"arith.index_cast {number} : index to i64", I64)
