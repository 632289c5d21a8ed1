"""Generates straight-line Python functions, for the code that runs on every launch.

A loop over a call's few arguments costs Python several times what the same work does in a straight line.
"""

from __future__ import annotations

import builtins
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any


class FunctionBuilder:
    """Builds one function. Values become its globals, never as text, so calls of one pattern share their code."""

    def __init__(self, name: str, parameters: Iterable[str]) -> None:
        self._lines = [f"def {name}({', '.join(parameters)}):"]
        self._values: dict[str, object] = {"__builtins__": builtins}
        self._indent = ""

    def constant(self, value: object) -> str:
        """Registers a value, and returns the name by which the generated code refers to it."""
        self._values[name := f"c{len(self._values)}"] = value
        return name

    def call(self, function: Callable[..., Any], *arguments: str) -> str:
        """An expression that calls the function. One that `inlined` made is spelled out instead."""
        if spelling := getattr(function, "spelling", None):
            return spelling(self, *arguments)
        return f"{self.constant(function)}({', '.join(arguments)})"

    def add(self, *lines: str) -> None:
        self._lines += (self._indent + line for line in lines)

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        """Indents the lines that are added meanwhile."""
        self.add(header)
        outer, self._indent = self._indent, self._indent + "    "
        yield
        self._indent = outer

    def function(self) -> Callable[..., Any]:
        return FunctionType(_code("\n    ".join(self._lines)).replace(), self._values)


def inlined(parameters: Sequence[str], text: str, **values: object) -> Callable[..., Any]:
    """A function that costs generated code no call. `text` is its expression, with the names in braces."""

    def spelling(code: FunctionBuilder, *arguments: str) -> str:
        constants = {name: code.constant(value) for name, value in values.items()}
        return f"({text.format(**constants, **dict(zip(parameters, arguments, strict=True)))})"

    own = FunctionBuilder("inlined", parameters)
    own.add(f"return {spelling(own, *parameters)}")
    vars(function := own.function()).update(spelling=spelling)
    return function


@lru_cache(maxsize=512)
def _code(text: str) -> CodeType:
    """The compiled code. Each function must copy it, since Python specializes code for the globals it last ran with."""
    return next(x for x in compile(text, "<tilewright launch>", "exec").co_consts if isinstance(x, CodeType))
