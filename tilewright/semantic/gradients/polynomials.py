"""Indices and counts as polynomials over the integers, so that they can be compared, bounded and solved.

`program_id(0) * 128 + arange(128)` is `128 p + Axis(0)`. A quotient, a remainder or an extreme is a `Call` of
polynomials, and any other scalar stands for itself.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, reduce
from math import prod
from typing import TypeAlias

from tilewright.lang.records import record
from tilewright.layouts.shapes import inverse_order
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.algebra import Algebra
from tilewright.semantic.ir.core import Value
from tilewright.semantic.ir.dtypes import I32, I64
from tilewright.semantic.ir.formulas import Formula
from tilewright.semantic.ir.numerics import ON_UNBOUNDED_INTEGERS

QUOTIENTS = (Formula.FLOOR_DIV, Formula.CEIL_DIV)
EXTREMES = (Formula.MINIMUM, Formula.MAXIMUM)
_RING = (Formula.ADD, Formula.SUB, Formula.MUL)
_LARGEST_COEFFICIENT = 1 << 40
"""An index with a greater one may well wrap, which polynomials do not."""
_MOST_TERMS = 32


@record
class Call:
    formula: Formula
    a: Poly
    b: Poly


@record
class Axis:
    """The position along an axis of a tile."""

    number: int
    extent: int


Atom: TypeAlias = Value | Call | Axis
Monomial: TypeAlias = frozenset[tuple[Atom, int]]
"""Each atom with its power."""
_ONE: Monomial = frozenset()


class Poly:
    def __init__(self, terms: Iterable[tuple[Monomial, int]] = ()) -> None:
        total = Counter[Monomial]()
        for monomial, factor in terms:
            total[monomial] += factor
        self.terms = {monomial: factor for monomial, factor in total.items() if factor}

    @staticmethod
    def of(x: Poly | Atom | int) -> Poly:
        return x if isinstance(x, Poly) else Poly([(_ONE, x) if isinstance(x, int) else (frozenset([(x, 1)]), 1)])

    def __add__(self, other: Poly | int) -> Poly:
        return Poly([*self.terms.items(), *Poly.of(other).terms.items()])

    def __sub__(self, other: Poly | int) -> Poly:
        return self + Poly.of(other) * -1

    def __mul__(self, other: Poly | int) -> Poly:
        pairs = ((x, y) for x in self.terms.items() for y in Poly.of(other).terms.items())
        return Poly((frozenset((Counter(dict(x)) + Counter(dict(y))).items()), m * n) for (x, m), (y, n) in pairs)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Poly | int) and self.terms == Poly.of(other).terms

    def __hash__(self) -> int:
        return hash(frozenset(self.terms.items()))

    def __repr__(self) -> str:
        return " + ".join(f"{n}{[*factors_of(x)] or ''}" for x, n in self.terms.items()) or "0"

    @property
    def constant(self) -> int | None:
        return self.terms.get(_ONE, 0) if self.terms.keys() <= {_ONE} else None

    @property
    def atoms(self) -> list[Atom]:
        return list(dict.fromkeys(atom for monomial in self.terms for atom in factors_of(monomial)))

    @cached_property
    def leaves(self) -> list[Value | Axis]:
        """Its atoms, and in place of a call, the leaves of its operands."""
        found = (x.a.leaves + x.b.leaves if isinstance(x, Call) else [x] for x in self.atoms)
        return list(dict.fromkeys(leaf for part in found for leaf in part))

    def split(self, atom: Atom) -> tuple[Poly, Poly]:
        """The coefficient of the atom's first power, and the other terms."""
        factor = (atom, 1)
        return (
            Poly((x - {factor}, n) for x, n in self.terms.items() if factor in x),
            Poly((x, n) for x, n in self.terms.items() if factor not in x),
        )

    def divided(self, by: Poly | int) -> Poly | None:
        """The quotient by a single term, if that divides every term."""
        if len(terms := Poly.of(by).terms) != 1:
            return None
        ((divisor, size),) = terms.items()
        if any(n % size or Counter(dict(divisor)) - Counter(dict(x)) for x, n in self.terms.items()):
            return None
        rests = ((Counter(dict(x)) - Counter(dict(divisor)), n // size) for x, n in self.terms.items())
        return Poly((frozenset(rest.items()), n) for rest, n in rests)

    def substitute(self, mapping: Mapping[Atom, Poly] | Mapping[Value, Poly]) -> Poly:
        def new(atom: Atom) -> Poly:
            if isinstance(atom, Call) and atom not in mapping:
                return call(atom.formula, atom.a.substitute(mapping), atom.b.substitute(mapping))
            return mapping.get(atom, Poly.of(atom))  # type: ignore[arg-type]

        return sum((product(map(new, factors_of(x))) * n for x, n in self.terms.items()), Poly())

    def written(self, b: Algebra, leaf: Callable[[Value | Axis], Value] | None = None) -> Value:
        """As ops. `leaf` gives the value of each leaf, which by default is itself."""

        def of_atom(atom: Atom) -> Value:
            if isinstance(atom, Call):
                return b.apply(atom.formula, atom.a.written(b, leaf), atom.b.written(b, leaf))
            value = leaf(atom) if leaf else atom
            assert isinstance(value, Value)
            return b.cast(value, I64)

        total = None
        for monomial, n in sorted(_with_remainders(self).terms.items(), key=lambda x: (x[1] < 0, not x[0])):
            size = abs(n) if total else n
            term = reduce(b.mul, map(of_atom, factors_of(monomial))) if monomial else b.constant(size)
            term = b.mul(term, size) if monomial else term
            total = b.apply(Formula.ADD if n > 0 else Formula.SUB, total, term) if total else term
        return total or b.constant(0)


def factors_of(monomial: Monomial) -> list[Atom]:
    """In an order that is the same in every process."""
    ordered = sorted(monomial, key=lambda pair: repr(pair[0])) if len(monomial) > 1 else monomial
    return [atom for atom, power in ordered for _ in range(power)]


def product(factors: Iterable[Poly]) -> Poly:
    return reduce(Poly.__mul__, factors, Poly.of(1))


def call(formula: Formula, a: Poly, other: Poly | int) -> Poly:
    b = Poly.of(other)
    if a.constant is not None and b.constant is not None:
        return Poly.of(ON_UNBOUNDED_INTEGERS[formula](a.constant, b.constant))
    if formula in EXTREMES and (excess := (a - b).constant) is not None:
        return a if (excess > 0) == (formula is Formula.MAXIMUM) else b
    if formula not in EXTREMES and (divisor := b.constant or 0) > 0:
        whole = Poly((x, n // divisor) for x, n in a.terms.items() if n % divisor == 0)
        if whole.terms:
            return call(formula, a - whole * divisor, b) + (whole if formula in QUOTIENTS else 0)
    return Poly.of(Call(formula, a, b))


def _with_remainders(poly: Poly) -> Poly:
    """Writes `i - i // 4 * 4` as `i % 4`, whose range the compiler knows."""
    for atom in poly.atoms:
        if isinstance(atom, Call) and atom.formula is Formula.FLOOR_DIV and atom.b.constant:
            times = poly.split(atom)[0].divided(atom.b * -1)
            if times and times.constant and (atom.a * times).terms.items() <= poly.terms.items():
                poly += (Poly.of(Call(Formula.MOD, atom.a, atom.b)) + Poly.of(atom) * atom.b - atom.a) * times
    return poly


def polynomial(scalar: Value) -> Poly:
    found = _expanded(scalar, (), {})
    assert found is not None
    return found


def tile_polynomial(value: Value) -> Poly | None:
    """None unless each element is a function of scalars and of its position."""
    return _expanded(value, tuple(Poly.of(Axis(*x) if x[1] > 1 else 0) for x in enumerate(value.shape)), {})


def _expanded(value: Value, at: tuple[Poly, ...], known: dict[object, Poly | None]) -> Poly | None:
    if (key := (value, at := at if value.shape else ())) not in known:
        found = _of_op(value, at, known)
        if found is not None and len(found.terms) <= _MOST_TERMS and _cannot_wrap(found, value):
            known[key] = found
        else:
            known[key] = Poly.of(value) if value.is_scalar else None
    return known[key]


def _of_op(value: Value, at: tuple[Poly, ...], known: dict[object, Poly | None]) -> Poly | None:
    match op := value.producer:
        case ops.Constant():
            return Poly.of(int(op.value))
        case ops.Arange():
            return at[0]
        case ops.Broadcast():
            return _expanded(op.x, tuple(x if n > 1 else Poly() for x, n in zip(at, op.x.shape)), known)
        case ops.Permute():
            return _expanded(op.x, tuple(at[axis] for axis in inverse_order(op.order)), known)
        case ops.Reshape() if op.moves_only_unit_axes:
            long = (x for x, n in zip(at, op.shape) if n > 1)
            return _expanded(op.x, tuple(next(long) if n > 1 else Poly() for n in op.x.shape), known)
        case ops.Elementwise(formula=Formula.CAST, inputs=(x,)) if x.dtype.is_integer and x.dtype.bits < op.dtype.bits:
            return _expanded(x, at, known) if op.dtype.is_signed else None
        case ops.Elementwise(inputs=(x, y)) if op.formula in (*_RING, *QUOTIENTS, *EXTREMES, Formula.MOD):
            a, b = _expanded(x, at, known), _expanded(y, at, known)
            if a and b:
                return ON_UNBOUNDED_INTEGERS[op.formula](a, b) if op.formula in _RING else call(op.formula, a, b)
    return None


def _cannot_wrap(poly: Poly, value: Value) -> bool:
    if value.dtype is I64:
        return all(abs(n) < _LARGEST_COEFFICIENT for n in poly.terms.values())
    if value.dtype is not I32 or not all(isinstance(x, Axis) for x in poly.atoms):
        return False
    extents = (
        (n, [x.extent for x in factors_of(monomial) if isinstance(x, Axis)]) for monomial, n in poly.terms.items()
    )
    return sum(abs(n) * prod(each) for n, each in extents) <= I32.limits[1]
