"""Generates straight-line Python functions, for the code that runs on every launch.

A loop over a call's few arguments costs Python several times what the same work does in a straight line.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any


class FunctionBuilder:
    """Builds one function. Values become its globals, never as text, so calls of one pattern share their code."""

    def __init__(self, name: str, parameters: Iterable[str]) -> None:
        self._lines = [f"def {name}({', '.join(parameters)}):"]
        self._values: dict[str, object] = {}

    def constant(self, value: object) -> str:
        """Registers a value, and returns the name by which the generated code refers to it."""
        self._values[name := f"c{len(self._values)}"] = value
        return name

    def add(self, *lines: str) -> None:
        self._lines += lines

    def function(self) -> Callable[..., Any]:
        return FunctionType(_code("\n    ".join(self._lines)).replace(), self._values)


@lru_cache(maxsize=512)
def _code(text: str) -> CodeType:
    """The compiled code. Each function must copy it, since Python specializes code for the globals it last ran with."""
    return next(x for x in compile(text, "<tilewright launch>", "exec").co_consts if isinstance(x, CodeType))
