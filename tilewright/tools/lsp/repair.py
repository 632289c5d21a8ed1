"""Makes half-typed source usable, by putting something harmless in place of each line that has an error.

    acc = dot(a, lo          acc=0()
    if k >                   if 0():

Every other character keeps its offset. `0()` parses and fails to check, so the name stays declared and gets no value.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TypeVar

from tilewright.lang import syntax
from tilewright.lang.codes import Code
from tilewright.lang.diagnostics import Diagnostic
from tilewright.lang.errors import CompileError
from tilewright.lang.parser import parse
from tilewright.lang.source import Source

_Loaded = TypeVar("_Loaded")
_ATTEMPTS = 8
_DECLARATION = re.compile(r"^(?:kernel|fn|const|struct|import|from)\b", re.MULTILINE)
_TARGETS = re.compile(r"(?:const )?\w+(?: *, *\w+)*(?= *=(?!=))")
_LOOP = re.compile(r"for [\w, ()]+? in\b")


def parse_what_parses(source: Source) -> syntax.File:
    return with_repairs(source, parse, []) or syntax.File(source, ())


def with_repairs(source: Source, load: Callable[[Source], _Loaded], errors: list[Diagnostic]) -> _Loaded | None:
    """Loads the source, or else what is left of it without its bad lines. The original's errors go to `errors`."""
    repaired: Source | None = source
    for _ in range(_ATTEMPTS):
        if repaired is None:
            break
        try:
            return load(repaired)
        except CompileError as error:
            if repaired is source:
                errors += error.diagnostics
            repaired = _without_errors(repaired, error.diagnostics)
    return None


def _without_errors(source: Source, diagnostics: Iterable[Diagnostic]) -> Source | None:
    """The source with the lines of these errors replaced, or None if there is nothing left to take out."""
    text = source.text
    for each in diagnostics:
        if each.span.source is source:
            # With a bracket left open, the parser only stumbles on some later line.
            span = each.related[0].span if each.code is Code.SYNTAX and each.related else each.span
            repaired = _without_line(text, span.start)
            text = repaired if repaired != source.text else _without_declaration(text, span.start)
    return None if text == source.text else replace(source, text=text)


def _without_line(text: str, at: int) -> str:
    start = text.rfind("\n", 0, at) + 1
    end = len(text) if (found := text.find("\n", at)) < 0 else found
    line = text[start:end]
    code = line.lstrip(" \t")
    margin = line[: len(line) - len(code)]
    following = re.search(r"^([ \t]*)[^\s#]", text[end:], re.MULTILINE)
    opens_block = following is not None and len(following[1]) > len(margin)
    if not margin and opens_block:
        return _without_declaration(text, at)
    if opens_block:
        loop = _LOOP.match(code)
        choices = [f"{loop[0]} 0():" if loop else "if 0():", "if 0:"]
    else:
        targets = _TARGETS.match(code)
        choices = [f"{targets[0]}=0()"] if targets and (margin or code.startswith("const ")) else []
        choices += ["0"] if margin else []
    standing = code.rstrip()  # If a choice stands there already, it did not help.
    choices = choices[choices.index(standing) + 1 :] if standing in choices else choices
    chosen = next((choice for choice in choices if len(choice) <= len(code)), "")
    if standing == "0":
        chosen = ""
    return text[:start] + (margin + chosen).ljust(len(line)) + text[end:]


def _without_declaration(text: str, at: int) -> str:
    starts = [found.start() for found in _DECLARATION.finditer(text)]
    start = max((x for x in starts if x <= at), default=0)
    end = min((x for x in starts if x > at), default=len(text))
    return text[:start] + re.sub(r"[^\n]", " ", text[start:end]) + text[end:]
