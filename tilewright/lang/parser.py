"""Text to syntax tree, with a diagnostic for each declaration that does not parse."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cache, lru_cache
from typing import Any

from lark import Lark, Token, Tree, UnexpectedCharacters, UnexpectedToken

from tilewright.lang import limits, syntax
from tilewright.lang.codes import Code
from tilewright.lang.diagnostics import Diagnostic, Label, did_you_mean
from tilewright.lang.errors import CompileError, error
from tilewright.lang.source import Source, Span
from tilewright.lang.tables import ALWAYS_ACCEPTED, computed_parser, shipped_parser
from tilewright.lang.tree_builder import TreeBuilder

_DECLARATION = re.compile(r"^(?:kernel|fn|const|struct|import|from) ", re.MULTILINE)
_CLOSERS = {"(": ")", "[": "]"}
_LONGEST_KEPT = 30_000
"""In characters. A tree takes far more memory than its text."""
_TOKEN_NAMES = {
    "_NL": "the end of the line",
    "$END": "the end of the file",
    "_INDENT": "an indented block",
    "_DEDENT": "the end of the block",
    "NAME": "a name",
    "NUMBER": "a number",
    "STRING": "a string",
}


def decode(data: bytes, name: str, builtin: bool = False) -> Source:
    """A file's bytes as source text."""
    try:
        return Source.of(data.decode(), name, builtin)
    except UnicodeDecodeError as caught:
        source = Source.of(data[: caught.start + 80].decode(errors="replace"), name)
        at = len(Source.of(data[: caught.start].decode()).text)
        message = f"the file is not UTF-8: it holds the byte 0x{data[caught.start]:02X}"
        raise error(Code.ENCODING, message, Span(source, at, at + 1), help="save it as UTF-8") from None


def parse(source: Source) -> syntax.File:
    _check_text(source)
    diagnostics: list[Diagnostic] = []
    offset = 0
    while len(diagnostics) < limits.REPORTED_ERRORS:
        try:
            declarations = _parse(source, offset, "start")
        except CompileError as caught:
            diagnostics += caught.diagnostics
            resume = _DECLARATION.search(source.text, max(offset, diagnostics[-1].span.start) + 1)
            if resume is None:
                break
            offset = resume.start()
        else:
            if diagnostics:
                break
            return syntax.File(source, tuple(declarations))
    raise CompileError(diagnostics)


def parse_expression(source: Source) -> syntax.Expr:
    _check_text(source)
    return _parse(source, 0, "test")


def parse_statements(source: Source, builder: type[TreeBuilder]) -> syntax.Block:
    """Simple statements outside any declaration."""
    _check_text(source)
    return _parse(source, 0, "statements", builder)


def _check_text(source: Source) -> None:
    if len(source.text) > limits.FILE_CHARACTERS:
        message = f"the file has {len(source.text):,} characters, and the limit is {limits.FILE_CHARACTERS:,}"
        raise error(Code.LIMIT, message, Span(source, 0, 1), help="split it, and `import` the parts")
    if found := re.search("[\0\ud800-\udfff]", source.text):
        message = f"the text holds U+{ord(found.group()):04X}, which is not a character"
        raise error(Code.ENCODING, message, Span(source, *found.span()), help="save it as UTF-8")


class _Indenter:
    """Turns indentation into block tokens, and drops line ends inside brackets.

    lark's own Indenter keeps its state on the shared parser, has no positions in its errors, and counts a tab as eight
    spaces where we refuse a mix.
    """

    always_accept = ALWAYS_ACCEPTED

    def process(self, stream: Iterator[Token]) -> Iterator[Token]:
        levels, blank = [0], ""
        opened: list[Token] = []
        token = None
        try:
            for token in stream:
                if token.type != "_NL":
                    if token in _CLOSERS:
                        opened.append(token)
                    elif token in _CLOSERS.values() and opened:
                        opened.pop()
                    yield token
                elif not opened:
                    yield token
                    indent = token.rpartition("\n")[2]
                    blank = blank or indent[:1]
                    yield from self._indent(token, indent, blank, levels)
        except UnexpectedToken as caught:
            caught.opened = opened[-1] if opened else None  # type: ignore[attr-defined]
            raise
        if opened:
            raise _IndenterError(Code.SYNTAX, f"this `{opened[-1]}` is never closed", opened[-1].start_pos or 0, 1)

    def _indent(self, token: Token, indent: str, blank: str, levels: list[int]) -> Iterator[Token]:
        at = (token.end_pos or 0) - len(indent)
        if indent.strip(blank):
            raise _IndenterError(Code.INDENTATION, "the indentation mixes tabs and spaces", at, len(indent))
        if len(indent) > levels[-1]:
            levels.append(len(indent))
            yield Token("_INDENT", indent, start_pos=at, end_pos=token.end_pos, line=1, column=1)
        while len(indent) < levels[-1]:
            levels.pop()
            if len(indent) > levels[-1]:
                raise _IndenterError(Code.INDENTATION, "this indentation matches no enclosing block", at, len(indent))
            yield Token.new_borrow_pos("_DEDENT", "", token)


class _IndenterError(Exception):
    """Carries a code, a message, and the start and length of the offending text."""


@cache
def _parser() -> Lark:
    return shipped_parser(_Indenter()) or computed_parser(_Indenter())


@lru_cache(16)
def _kept_tree(text: str, start: str) -> Tree[Token]:
    """A file is parsed for each target, and for each module that imports it. Builders only read lark's tree."""
    return _parser().parse(text, start=start)


def _parse(source: Source, offset: int, start: str, builder: type[TreeBuilder] = TreeBuilder) -> Any:
    text = source.text.rstrip() if start == "test" else source.text[offset:] + "\n"

    def span(at: int, length: int) -> Span:
        at = min(offset + at, len(source.text.rstrip()))
        return Span(source, at, at + length)

    try:
        tree = _kept_tree(text, start) if len(text) <= _LONGEST_KEPT else _parser().parse(text, start=start)
    except _IndenterError as caught:
        code, message, at, length = caught.args
        raise error(code, message, span(at, length)) from None
    except UnexpectedCharacters as caught:
        where = span(caught.pos_in_stream or 0, 1)
        if caught.char in "\"'":
            raise error(Code.SYNTAX, "this string is never closed", where) from None
        help = None if caught.char.isascii() else "text outside comments and strings must be ASCII"
        raise error(Code.SYNTAX, f"unexpected character {caught.char!r}", where, help=help) from None
    except UnexpectedToken as caught:
        token = caught.token
        at = (token.end_pos if token.type == "$END" else token.start_pos) or 0
        opened = getattr(caught, "opened", None)
        inside = [Label(span(opened.start_pos, 1), f"inside this `{opened}`")] if opened else []
        raise _unexpected(caught, span(at, len(token.partition("\n")[0])), inside) from None
    return builder(source, offset).build(tree)


def _unexpected(caught: UnexpectedToken, span: Span, related: list[Label]) -> CompileError:
    token, expected = caught.token, set(caught.accepts or caught.expected)
    if token.type == "_INDENT":
        return error(Code.INDENTATION, "this line is indented, but no block begins before it", span)
    if expected == {"_INDENT"}:
        return error(Code.INDENTATION, "expected an indented block", span, help="an empty block is written `pass`")
    found = _TOKEN_NAMES[token.type] if token.type in ("_NL", "$END", "_DEDENT") else f"`{token[:40]}`"
    help = None
    if "_KERNEL" in expected:
        wanted = "`kernel`, `fn`, `const`, `struct` or `import`"
        renamed = {"def": "write `kernel` or `fn`", "class": "write `struct`"}.get(token)
        help = renamed or did_you_mean(token, ["kernel", "fn", "const", "struct", "import"])
    elif "NUMBER" in expected:
        wanted = "an expression"
        help = "there is no unary `+`" if token == "+" else None
    else:
        if "STAR" in expected:  # an expression could also go on here: name only what would end it
            expected &= {"COLON", "RPAR", "RSQB", "COMMA", "_NL", "_ELSE"}
        wanted = " or ".join(sorted(map(_describe, expected))) or "the end"
    return error(Code.SYNTAX, f"expected {wanted}, found {found}", span, related=related, help=help)


def _describe(terminal: str) -> str:
    if terminal in _TOKEN_NAMES:
        return _TOKEN_NAMES[terminal]
    return "`" + _parser().get_terminal(terminal).pattern.value.removesuffix(r"\b") + "`"
