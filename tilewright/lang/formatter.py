"""Formats `.tile` source, in the one style that there is.

    if k>0 : x=f( a,b ) ;y=-x #why          if k > 0:
                                       ->        x = f(a, b)
                                                 y = -x  #why

It works on tokens, and so keeps every comment and bracket, and the line breaks that the author put inside brackets.
The result is parsed again, and is given out only if it has the same tree and the same comments.
"""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass

from tilewright.lang import syntax
from tilewright.lang.errors import CompileError, Error
from tilewright.lang.parser import parse
from tilewright.lang.source import Source
from tilewright.lang.spacing import DEFINITIONS, INDENT, Word, format_statement
from tilewright.lang.tokens import CLOSERS, OPENERS, Token, TokenKind, scan

_HEADERS = (*DEFINITIONS, "if", "elif", "else", "for", "while", "specialize", "role")
_BLANKS = " \t\f"
_MARGIN = re.compile(r"[\t ]*")


@dataclass
class _Line:
    """A statement, or a comment on a line of its own."""

    words: list[Word]
    margin: str
    after_blank: bool
    level: int = 0

    @property
    def is_comment(self) -> bool:
        return self.words[0].token.kind is TokenKind.COMMENT

    @property
    def opens_block(self) -> bool:
        return self.words[0].text in _HEADERS


def format_source(source: Source) -> str:
    """Raises `CompileError` for text that does not parse."""
    before = meaning(source)
    lines = list(_read_lines(source.text))
    _find_levels(lines)
    lines = [part for line in lines for part in _one_statement_each(line)]
    _place_blank_lines(lines)
    text = "".join("\n" * line.after_blank + "\n".join(_formatted(line)) + "\n" for line in lines)
    try:
        same = text == source.text or meaning(Source(source.name, text)) == before
    except CompileError:
        same = False
    if not same:
        raise Error(f"{source.name} is left as it is, because its formatted text would not be the same program")
    return text


def meaning(source: Source) -> list[object]:
    """The tree and the comments, without positions. A docstring's indentation is no part of it."""
    found: list[object] = []
    docstrings = set()
    for node in (node for declaration in parse(source).declarations for node in declaration.walk()):
        if isinstance(node, syntax.Evaluate):
            docstrings.add(node.value)
        if node in docstrings and isinstance(node, syntax.Literal) and isinstance(node.value, str):
            found.append([line.strip() for line in node.value.split("\n")])
        else:
            found.append((type(node), [_outline(item) for name, item in vars(node).items() if name != "span"]))
    return found + [token.text.rstrip(_BLANKS) for token in scan(source.text) if token.kind is TokenKind.COMMENT]


def _outline(item: object) -> object:
    if isinstance(item, tuple):
        return list(map(_outline, item))
    return type(item) if isinstance(item, syntax.Node) else repr(item)


def _margin_at(text: str, start: int) -> str:
    found = _MARGIN.match(text, start)
    return found.group() if found else ""


def _read_lines(text: str) -> Iterator[_Line]:
    words: list[Word] = []
    comments: list[str] = []
    margin = ""  # the parser ignores the first line's indentation
    depth, broken, after_blank = 0, False, False
    for token in scan(text + "\n"):
        if token.kind is TokenKind.CONTINUATION or (token.kind is TokenKind.NEWLINE and depth):
            broken = bool(words)
        elif token.kind is TokenKind.NEWLINE:
            if words:
                yield _Line(words, margin, after_blank)
            words, margin, broken, after_blank = [], _margin_at(text, token.end), False, not words
        elif token.kind is TokenKind.COMMENT:
            comment = token.text.rstrip(_BLANKS)
            if not words:
                words.append(Word(token._replace(text=comment)))
            elif broken and depth:
                comments.append(comment)
            else:
                words[-1].comment = comment
        else:
            words.append(Word(_double_quoted(token), broken, comments))
            depth += (token.text in OPENERS) - (token.text in CLOSERS)
            broken, comments = False, []


def _double_quoted(token: Token) -> Token:
    if token.kind is TokenKind.STRING and '"' not in token.text and "\\" not in token.text:
        quotes = '"""' if token.text.startswith("'''") else '"'
        return token._replace(text=quotes + token.text[len(quotes) : -len(quotes)] + quotes)
    return token


def _find_levels(lines: list[_Line]) -> None:
    """A comment goes with the statement after it, unless it is indented into a block that ends there."""
    widths = [0]
    comments: list[_Line] = []
    for line in lines:
        if line.is_comment:
            line.level = bisect_right(widths, len(line.margin)) - 1
            comments.append(line)
            continue
        widths = [width for width in widths if width < len(line.margin)] + [len(line.margin)]
        line.level = len(widths) - 1
        for comment in comments:
            comment.level = max(comment.level, line.level)
        comments = []


def _one_statement_each(line: _Line) -> Iterator[_Line]:
    parts = [_Line([], line.margin, line.after_blank, line.level)]
    depth, in_header = 0, line.opens_block
    for word in line.words:
        depth += (word.text in OPENERS) - (word.text in CLOSERS)
        word.on_new_line &= bool(parts[-1].words)
        if word.text == ";":
            parts[-1].words[-1].comment = word.comment
            parts.append(_Line([], line.margin, False, parts[-1].level))
            continue
        parts[-1].words.append(word)
        if in_header and word.text == ":" and not depth:
            in_header = False
            parts.append(_Line([], line.margin, False, line.level + 1))
    return (part for part in parts if part.words)


def _place_blank_lines(lines: list[_Line]) -> None:
    """Puts a blank line on each side of a definition and its comments, and none at the start of a file or a block."""
    definitions: list[int] = []
    for at, line in enumerate(lines):
        while definitions and line.level <= definitions[-1]:
            definitions.pop()
            line.after_blank = True
        if line.words[0].text in DEFINITIONS:
            definitions.append(line.level)
            while at and not lines[at].after_blank and lines[at - 1].is_comment and lines[at - 1].level == line.level:
                at -= 1
            lines[at].after_blank = True
    for at, line in enumerate(lines):
        line.after_blank &= at > 0 and not lines[at - 1].opens_block


def _formatted(line: _Line) -> list[str]:
    first = line.words[0]
    if len(line.words) == 1 and first.token.kind is TokenKind.STRING and "\\" not in first.text:
        head, *rest = first.text.split("\n")
        if all(text.startswith(line.margin) for text in rest if text.strip(_BLANKS)):
            margin = " " * (INDENT * line.level)
            rest = [(margin + text.removeprefix(line.margin)).rstrip(_BLANKS) for text in rest]
            first.token = first.token._replace(text="\n".join([head, *rest]))
    return format_statement(line.words, INDENT * line.level)
