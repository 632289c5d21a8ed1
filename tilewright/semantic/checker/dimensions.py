"""Solves for a kernel's dimensions, given the sizes of its tensors.

For `starts: &i32[M + 1]`, an array of 4 elements gives the equation `M + 1 == 4`. Inverting the extent suggests
`M = 3`, and evaluating it confirms that. The extents are source syntax, or size expressions if they come from a bundle.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping
from numbers import Integral
from typing import Any, Generic, NamedTuple, TypeVar

from tilewright.lang import syntax
from tilewright.lang.errors import LaunchError
from tilewright.semantic.ir.dtypes import I64
from tilewright.semantic.ir.formulas import Formula
from tilewright.semantic.ir.size_expressions import Apply

Extent = TypeVar("Extent")
_OPERATORS = {Formula.ADD, Formula.SUB, Formula.MUL, Formula.FLOOR_DIV, Formula.MOD}
SYMBOLIC_FORMULAS = frozenset({*_OPERATORS, Formula.CEIL_DIV, Formula.MINIMUM, Formula.MAXIMUM})
"""The formulas that a tracing compiler can apply to a symbolic size."""
SIZE_FORMULAS = SYMBOLIC_FORMULAS | {Formula.SHIFT_LEFT, Formula.SHIFT_RIGHT, Formula.NEXT_POW2}
_BY_SPELLING = {formula.spelling: formula for formula in SIZE_FORMULAS}


def _split(extent: object) -> tuple[Formula | None, tuple[Any, ...]]:
    """The outermost formula of an extent, and its operands."""
    match extent:
        case Apply():
            return extent.formula, extent.operands
        case syntax.Binary():
            return _BY_SPELLING.get(extent.operator), (extent.left, extent.right)
        case syntax.Call(callee=syntax.Name(name=name)) if formula := _BY_SPELLING.get(name):
            return formula if len(extent.arguments) == formula.arity else None, extent.arguments
    return None, ()


def from_source(
    node: syntax.Expr, formulas: Collection[Formula], shadowed: Collection[str], expand: Callable[[syntax.Expr], bool]
) -> Apply[syntax.Expr] | syntax.Expr:
    """The source as a tree of `formulas`. Any other node, or one that `expand` rejects, stays as a leaf.

    `shadowed` has the module's own names, which hide built-in functions.
    """
    formula, operands = _split(node)
    if formula and formula in formulas and formula.spelling not in shadowed and expand(node):
        return Apply(formula, I64, tuple(from_source(x, formulas, shadowed, expand) for x in operands))
    return node


def checked_dimension(name: str, size: object) -> int:
    if not isinstance(size, Integral) or size < 0:
        raise LaunchError(f"the dimension `{name}` must be an integer of at least 0, and is {size!r}")
    return int(size)


class Equation(NamedTuple, Generic[Extent]):
    extent: Extent
    size: int
    origin: str = ""
    """Where the size comes from, for messages."""


class DimensionSolver(ABC, Generic[Extent]):
    """A subclass holds the values that are known, and decides in which order to solve for the rest."""

    guesses_freely = True
    """Whether to guess at an unknown divisor, and at an unknown that is multiplied by zero."""

    @abstractmethod
    def unknowns(self, extent: Extent) -> list[str]:
        """The names in the extent that have no value yet."""

    @abstractmethod
    def evaluate(self, extent: Extent, guess: Mapping[str, int] | None = None) -> Any:
        """The extent's value, given the known names and those in `guess`."""

    def best_guess(
        self, name: str, equations: Iterable[Equation[Extent]], preferred: object = None
    ) -> tuple[int, list[Equation[Extent]]] | None:
        """The guess that satisfies the most equations whose only unknown is `name`, and those that it satisfies.

        Rounding gives an equation several solutions, so each equation suggests one. The first of equals wins.
        """
        own = [equation for equation in equations if self.unknowns(equation.extent) == [name]]
        guesses = [preferred, *(self.invert(extent, size) for extent, size, _ in own)]
        scored = [
            (guess, [equation for equation in own if self.evaluate(equation.extent, {name: guess}) == equation.size])
            for guess in guesses
            if type(guess) is int and guess >= 0
        ]
        return max(scored, key=lambda pair: len(pair[1]), default=None)

    def invert(self, extent: Extent, size: Any) -> Any:
        """An unchecked guess at the unknown in `extent == size`, or None. The size may be symbolic."""
        if isinstance(extent, str | syntax.Name):
            return size
        formula, operands = _split(extent)
        if len(operands) != 2 or formula in (Formula.MINIMUM, Formula.MAXIMUM):
            return None
        if (in_left := bool(self.unknowns(operands[0]))) == bool(self.unknowns(operands[1])):
            return None
        inner, known = operands if in_left else operands[::-1]
        if isinstance(other := self.evaluate(known), bool) or not hasattr(other, "__index__"):
            return None
        match formula:
            case Formula.ADD:
                return self.invert(inner, size - other)
            case Formula.SUB:
                return self.invert(inner, size + other if in_left else other - size)
            case Formula.MUL if other or self.guesses_freely:
                return self.invert(inner, size // (other or 1))
            case Formula.FLOOR_DIV | Formula.CEIL_DIV if in_left or self.guesses_freely:
                return self.invert(inner, size * other if in_left else other // (size or 1))
            case Formula.SHIFT_LEFT | Formula.SHIFT_RIGHT if in_left and 0 <= other < 64:
                return self.invert(inner, size >> other if formula is Formula.SHIFT_LEFT else size << other)
        return None
