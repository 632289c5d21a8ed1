"""The terms of an expression. They vary along numbered axes and have no shapes: only loads know where elements lie."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from tilewright.semantic.ir.core import Region
from tilewright.semantic.ir.dtypes import DType
from tilewright.semantic.ir.formulas import Formula
from tilewright.semantic.ir.numerics import Number

Axes = tuple[int | None, ...]
"""The axis that each dimension of a value runs along, or None where its extent is 1."""


class Place(NamedTuple):
    """The position in one dimension of a value: `start + step * i` at `i` along the axis, or with no axis, `start`."""

    axis: int | None
    start: int = 0
    step: int = 1

    def within(self, start: int, step: int) -> Place:
        """The same elements, in the dimension of which this one is a slice."""
        return Place(self.axis, start + step * self.start, 1 if self.axis is None else step * self.step)


Places = tuple[Place, ...]


@dataclass(frozen=True, eq=False)
class Term:
    dtype: DType
    free: frozenset[int]
    """The axes along which it varies."""
    inputs: tuple[Term, ...]

    @cached_property
    def has_product(self) -> bool:
        return isinstance(self, Product) or any(x.has_product for x in self.inputs)

    @cached_property
    def nearest_products(self) -> tuple[Product, ...]:
        """The products that it is computed from element by element."""
        if isinstance(self, Product):
            return (self,)
        inputs = self.inputs if isinstance(self, Mapped) else ()
        return tuple(dict.fromkeys(product for x in inputs for product in x.nearest_products))


@dataclass(frozen=True, eq=False)
class Input(Term):
    number: int
    places: Places


@dataclass(frozen=True, eq=False)
class Splat(Term):
    value: Number


@dataclass(frozen=True, eq=False)
class Counter(Term):
    """The position along its one axis."""


@dataclass(frozen=True, eq=False)
class Mapped(Term):
    formula: Formula


class Stopped(Mapped):
    """Its first input, with no gradient or with that of its second. It counts as a cast to the same dtype."""


@dataclass(frozen=True, eq=False)
class Reduced(Term):
    """All the results of a reduction. Only `Extract` takes it as an input."""

    axis: int
    combiner: Region
    neutral: tuple[Number, ...]


@dataclass(frozen=True, eq=False)
class Extract(Term):
    number: int


@dataclass(frozen=True, eq=False)
class Product(Term):
    """The sum along an axis of its two inputs' product. The first has the `rows`, and the second the `columns`."""

    axis: int
    rows: int
    columns: int
    precision: str | None
