"""Expressions as text, with no more brackets than Python's precedence needs."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.lang.records import record
from tilewright.semantic.ir.formulas import COMPARISONS, Formula
from tilewright.semantic.ir.numerics import Number

_LEVELS = (("|",), ("^",), ("&",), ("<<", ">>"), ("+", "-"), ("*", "/", "//", "%"))
_PRECEDENCE = {operator: level for level, operators in enumerate(_LEVELS, start=1) for operator in operators}
_COMPARISON, _UNARY, _ATOM = 0, len(_LEVELS) + 1, len(_LEVELS) + 2


@record
class Text:
    text: str
    precedence: int = _ATOM

    def __str__(self) -> str:
        return self.text

    def above(self, precedence: int) -> str:
        return self.text if self.precedence > precedence else f"({self.text})"

    def then(self, suffix: str) -> Text:
        """Appends an attribute, a method call or an index."""
        return Text((f"({self})" if self.text[0].isdigit() else self.above(_UNARY)) + suffix)


def literal(number: Number) -> Text:
    return Text(text := repr(number), _UNARY if text.startswith("-") else _ATOM)


def infix(operator: str, a: Text, b: Text) -> Text:
    level = _PRECEDENCE.get(operator, _COMPARISON)
    return Text(f"{a.above(max(level - 1, _COMPARISON))} {operator} {b.above(level)}", level)


def call(name: str, /, *arguments: object, **named: object) -> Text:
    """A named argument that is None is left out."""
    given = [*map(str, arguments), *(f"{key}={value}" for key, value in named.items() if value is not None)]
    return Text(f"{name}({', '.join(given)})")


def group(items: Sequence[object]) -> str:
    return f"({', '.join(map(str, items))}{',' * (len(items) == 1)})"


def operator_form(formula: Formula, operands: Sequence[Text]) -> Text | None:
    """Returns None for a formula that is written as a call."""
    if formula in (Formula.NEG, Formula.INVERT):
        return Text(("-" if formula is Formula.NEG else "~") + operands[0].above(_UNARY), _UNARY)
    return infix(formula.spelling, *operands) if formula in COMPARISONS or formula.spelling in _PRECEDENCE else None
