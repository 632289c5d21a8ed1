"""Moves values to the vector unit, and scalars out of it. In a kernel with a `dot`, the cube unit is another core."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from tilewright.lowering.backends.ascend.casts import cast, widened
from tilewright.lowering.backends.ascend.writer import Term, listed
from tilewright.semantic.ir.dtypes import BOOL

ONE_VECTOR = (16,)
"""The vendor's compiler makes scalars of a tile of one element, and may crash on those."""


def through_vector_unit(x: Term) -> Term:
    """Multiplies by 1, if the tile could otherwise stay in the cube unit."""
    if x.out.opaque_one is None or not x.shape or x.dtype is BOOL:
        return x
    wide = widened(x)
    return cast(wide * cast(x.out.opaque_one, wide.dtype), x.dtype)


def element(x: Term, at: Sequence[Term | int]) -> Term:
    """For the vector unit's own use."""
    return x.out.term(f"tensor.extract {x}[{listed(map(x.out.index, at))}] : {x.type}", x.dtype)


def first_element(x: Term) -> Term:
    """The cube unit gets it only if the tile is the result of arithmetic, and otherwise reads unwritten memory."""
    if x.out.opaque_one and x.dtype is BOOL:
        return first_element(widened(x)).differs(0)
    if x.out.opaque_one and prod(x.shape) == 1:
        x = element(x, [0] * len(x.shape)).spread(ONE_VECTOR)
    return element(through_vector_unit(x), [0] * len(x.shape))
