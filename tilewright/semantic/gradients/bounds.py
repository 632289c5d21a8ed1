"""Bounds and signs of polynomials, over the ranges of the blocks' positions and the loops' counters."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence, Set

from tilewright.semantic.gradients.polynomials import (
    EXTREMES,
    QUOTIENTS,
    Atom,
    Axis,
    Call,
    Poly,
    call,
    factors_of,
    product,
)
from tilewright.semantic.ir.core import Value
from tilewright.semantic.ir.formulas import Formula

_DEEPEST_PROOF = 4


class Bounds:
    def __init__(
        self, counts: Mapping[Value, Poly], sizes: Set[Value], facts: Sequence[Poly], is_fixed: Callable[[Value], bool]
    ) -> None:
        """Each variable runs from 0 to below its count. No size or fact is negative. Bounds have only fixed leaves."""
        self._counts, self._sizes, self._facts, self._is_fixed_leaf = counts, sizes, facts, is_fixed

    def is_fixed(self, poly: Poly) -> bool:
        return all(isinstance(x, Value) and self._is_fixed_leaf(x) for x in poly.leaves)

    def upper(self, poly: Poly) -> Poly | None:
        return self._bound(poly, True)

    def lower(self, poly: Poly) -> Poly | None:
        return self._bound(poly, False)

    def _bound(self, poly: Poly, above: bool) -> Poly | None:
        total = Poly()
        for monomial, n in poly.terms.items():
            factors = factors_of(monomial)
            varying = [x for x in factors if not self.is_fixed(Poly.of(x))]
            others = [x for x in factors if x not in varying[:1]]
            if varying[1:] or (varying and not all(map(self._has_no_sign, others))):
                return None
            end = self._atom_bound(varying[0], above == (n > 0)) if varying else Poly.of(1)
            if end is None:
                return None
            total += product(map(Poly.of, others)) * end * n
        return total

    def _atom_bound(self, atom: Atom, above: bool) -> Poly | None:
        if isinstance(atom, Axis):
            return Poly.of((atom.extent - 1) * above)
        if isinstance(atom, Value):
            return None if atom not in self._counts else self.upper(self._counts[atom] - 1) if above else Poly()
        a, b = self._bound(atom.a, above), self._bound(atom.b, above)
        if atom.formula in EXTREMES:
            if above != (atom.formula is Formula.MAXIMUM):  # Either operand is then a bound.
                return next((x for x in (atom.a, atom.b) if self.is_fixed(x)), a or b)
            return a and b and call(atom.formula, a, b)
        if not (self.is_fixed(atom.b) and self._is_plainly_positive(atom.b)):
            return None
        return a and call(atom.formula, a, atom.b) if atom.formula in QUOTIENTS else atom.b * above

    def _has_no_sign(self, atom: Atom) -> bool:
        """Whether it is never negative."""
        if not isinstance(atom, Call):
            return isinstance(atom, Axis) or atom in self._counts or atom in self._sizes
        a, b = self._is_plainly_positive(atom.a), self._is_plainly_positive(atom.b)
        return b if atom.formula is Formula.MOD else (a or b) if atom.formula is Formula.MAXIMUM else a and b

    def _is_plainly_positive(self, poly: Poly) -> bool:
        return all(n > 0 and all(map(self._has_no_sign, factors_of(x))) for x, n in poly.terms.items())

    def at_least(self, a: Poly, b: Poly | int) -> bool:
        """Whether `a >= b` is sure to hold."""
        difference = a - b
        least = self.lower(difference)
        return any(self._holds(x, _DEEPEST_PROOF) for x in dict.fromkeys([difference, least or difference]))

    def _holds(self, poly: Poly, depth: int) -> bool:
        if any(self._is_plainly_positive(poly - fact) for fact in (Poly(), *self._facts)):
            return True
        return depth > 0 and any(all(self._holds(x, depth - 1) for x in parts) for parts in self._reductions(poly))

    def _reductions(self, poly: Poly) -> Iterator[list[Poly]]:
        """Lists of polynomials. This one is not negative if none in one of the lists is."""
        for atom in poly.atoms:
            times, rest = poly.split(atom)
            if not isinstance(atom, Call) or atom in rest.atoms:
                continue
            if atom.formula in EXTREMES and times.constant:
                both = [rest + x * times for x in (atom.a, atom.b)]
                yield from [both] if (times.constant > 0) == (atom.formula is Formula.MINIMUM) else ([x] for x in both)
            elif atom.formula is Formula.CEIL_DIV and (atom.b.constant or 0) > 0:
                whole = times.divided(atom.b)
                if whole and self._is_plainly_positive(whole):
                    yield [rest + whole * atom.a]


def conjuncts(poly: Poly) -> list[Poly]:
    """Simpler polynomials, none of which is negative exactly if this one is not."""
    for atom in poly.atoms:
        times, rest = poly.split(atom)
        if not isinstance(atom, Call) or not times.constant or atom in rest.atoms:
            continue
        if atom.formula is (Formula.MINIMUM if times.constant > 0 else Formula.MAXIMUM):
            return [part for x in (atom.a, atom.b) for part in conjuncts(rest + x * times)]
        if atom.formula in QUOTIENTS and abs(times.constant) == 1 and (atom.b.constant or 0) > 0:
            slack = (atom.b - 1) * ((times.constant > 0) == (atom.formula is Formula.CEIL_DIV))
            return conjuncts(rest * atom.b + atom.a * times + slack)
    return [poly]
