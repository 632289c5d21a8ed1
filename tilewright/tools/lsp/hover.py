"""Types and layouts in words: in full under the pointer, and in brief beside each assignment."""

from __future__ import annotations

from collections.abc import Iterator

from tilewright.lang import syntax
from tilewright.lang.diagnostics import plural
from tilewright.lang.source import Span
from tilewright.semantic.checker.statements import assigned_by
from tilewright.semantic.checker.values import Builtin, Function, Method, Namespace, Struct, ViewRef, describe, is_tile
from tilewright.semantic.ir.core import Value
from tilewright.tools.lsp.analysis import Analysis, Occurrence
from tilewright.tools.lsp.symbols import Cursor, documentation, heading

_MAX_SHOWN = 4


def hover(cursor: Cursor) -> tuple[str, Span] | None:
    """The hover's Markdown, and the span of the name that it is about."""
    if cursor.word is None:
        return None
    token, symbol = cursor.tokens[cursor.word], cursor.symbol(cursor.word)
    parts = [_code(heading(symbol)), documentation(symbol)] if symbol and heading(symbol) != token.text else []
    seen = cursor.analysis.occurrences.get(token.end)
    if seen and not isinstance(seen.values[0], (Builtin, Function, Method, Namespace, Struct)):
        parts += _described(token.text, seen)
    text = "\n\n".join(filter(None, parts))
    return (text, Span(cursor.source, token.start, token.end)) if text else None


def hints(tree: syntax.File, analysis: Analysis) -> Iterator[tuple[int, str, str]]:
    """The offset, label and tooltip for each assigned tile or buffer, unless its previous assignment had that label."""
    for declaration in tree.declarations:
        last: dict[str, str] = {}
        for node in declaration.walk():
            for name in assigned_by(node) if isinstance(node, syntax.Assign) and not node.annotation else ():
                seen = analysis.occurrences.get(name.span.end)
                if seen and all(map(_has_own_layout, seen.values)) and (found := _typed(seen)):
                    label = f": {found[0]}" + (f" or {len(found) - 1} more" if len(found) > 1 else "")
                    if last.get(name.name) != label:
                        yield name.span.end, label, "\n\n".join(_described(name.name, seen))
                    last[name.name] = label


def _has_own_layout(value: object) -> bool:
    return is_tile(value) or (isinstance(value, ViewRef) and value.is_buffer and value.shape == value.memory.shape)


def _typed(seen: Occurrence) -> list[str]:
    """Each distinct type, with its layout if lowering got that far."""
    found = [f"{_type(value)} @ {seen.spelled(value)}" for value in seen.lowered()]
    plain = (value.memory if isinstance(value, ViewRef) else value for value in seen.values)
    return list(dict.fromkeys(found or (_type(value) for value in plain if isinstance(value, Value))))


def _type(value: Value) -> str:
    return f"{value.dtype}{list(value.shape) or ''}"


def _described(name: str, seen: Occurrence) -> list[str]:
    if all(isinstance(value, Value) for value in seen.values):
        parts = [_code("\n".join(f"{name}: {typed}" for typed in _typed(seen)[:_MAX_SHOWN]))]
    else:
        kinds = list(dict.fromkeys(map(describe, seen.values)))
        parts = [f"`{name}` is {', or '.join(kinds[:_MAX_SHOWN])}{', and so on' * (len(kinds) > _MAX_SHOWN)}."]
        parts += [_code(f"{_type(value)} @ {seen.spelled(value)}") for value in seen.lowered()[:1]]
    for value in seen.lowered()[:1]:
        if value.layout:
            parts.append(f"Each thread holds {plural(value.layout.size, 'element')}.")
        if any(is_tile(own) and own.shape != value.shape for own in seen.values[-1:] if len(seen.values) == 1):
            parts.append(f"It is one role's part of {describe(seen.values[0])}.")
    return [*parts, f"In {seen.instance.title}."]


def _code(text: str) -> str:
    return f"```tile\n{text}\n```" if text else ""
