"""The names in a printed program, and the text that stands for each value."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Sequence

from tilewright.lang.tree_builder import KEYWORDS
from tilewright.layouts.shapes import Shape, show
from tilewright.semantic.checker.builtins import GLOBALS
from tilewright.semantic.ir.core import Region, Value
from tilewright.semantic.ir.dtypes import BOOL, DType
from tilewright.semantic.ir.formulas import DIRECTED_CASTS, Formula
from tilewright.semantic.ir.numerics import Number
from tilewright.semantic.ir.ops.values import constant_of
from tilewright.semantic.ir.printer.text import Text, call, literal, operator_form


class Scope(ABC):
    def __init__(self, kernels: Iterable[str], fixed: Iterable[str]) -> None:
        """`fixed` are the names that callers use, which cannot change."""
        self._fixed = frozenset(fixed)
        self._reserved = {*kernels, *self._fixed, *KEYWORDS, *GLOBALS}
        self.constants: dict[str, str] = {}
        """The name of each `const` at the top of the file, by its text."""
        self.functions: dict[tuple[str, ...], str] = {}
        """The name of each `fn`, by its parameters and lines."""
        self.begin_kernel()

    def begin_kernel(self) -> None:
        self._taken = {*self._reserved, *self.constants.values(), *self.functions.values()}
        self._counts: Counter[str] = Counter()
        self.texts: dict[Value, Text] = {}

    def shared_function(self, stem: str, parameters: str, lines: Sequence[str]) -> str:
        if (key := (parameters, *lines)) not in self.functions:
            self.functions[key] = self.fresh(stem)
        return self.functions[key]

    @abstractmethod
    def function(self, stem: str, region: Region) -> str:
        """Prints the region as a function, and returns its name."""

    def fresh(self, stem: str | None) -> str:
        stem, name = stem or "", stem
        while not name or name in self._taken:
            self._counts[stem] += 1
            name = f"{stem}_{self._counts[stem]}"
        self._taken.add(name)
        return name

    def constant(self, stem: str, text: object) -> str:
        if str(text) not in self.constants:
            self.constants[str(text)] = self.fresh(stem)
        return self.constants[str(text)]

    def builtin(self, name: object) -> str:
        """A builtin whose name a parameter has taken is reached through a `const`."""
        return self.constant(str(name), name) if str(name) in self._fixed else str(name)

    def call(self, name: object, /, *arguments: object, **named: object) -> Text:
        return call(self.builtin(name), *arguments, **named)

    def type(self, dtype: DType, shape: Shape) -> str:
        return self.builtin(dtype) + (show(shape) if shape else "")

    def number(self, number: Number, dtype: DType | None = None) -> Text:
        """With a dtype, as a constant that keeps it anywhere."""
        text = literal(number)
        if (word := text.text.lstrip("-")) in ("inf", "nan"):
            text = Text(text.text.replace(word, self.builtin(word)), text.precedence)
        return text if dtype in (None, BOOL) else self.call(dtype, text)

    def typed(self, value: Value) -> Text:
        number = constant_of(value) if value.is_scalar else None
        return self.texts[value] if number is None else self.number(number, value.dtype)

    def bare(self, value: Value) -> Text:
        """The value's text, with a constant as a bare literal. Use it where the context implies the dtype."""
        number = constant_of(value) if value.is_scalar else None
        return self.texts[value] if number is None else self.number(number)

    def optional(self, value: Value | None) -> Text | None:
        return None if value is None else self.bare(value)

    def formula(self, formula: Formula, operands: Sequence[Text], dtype: DType) -> Text:
        if formula is Formula.CAST:
            return operands[0].then(f".to({self.builtin(dtype)})")
        if formula in DIRECTED_CASTS:
            return operands[0].then(f'.to({self.builtin(dtype)}, rounding="{DIRECTED_CASTS[formula]}")')
        if formula is Formula.BITCAST:
            return self.call("bitcast", operands[0], self.builtin(dtype))
        return operator_form(formula, operands) or self.call(formula.spelling, *operands)
