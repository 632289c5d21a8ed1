"""Highlighting for Pygments, which finds it as `tile` through an entry point."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from pygments import token as styles
from pygments.lexer import Lexer

from tilewright.lang.tokens import CONSTANTS, Token, TokenKind, scan
from tilewright.semantic.checker.builtins import BUILTINS, GLOBALS, METHODS

_STYLES = {
    TokenKind.NEWLINE: styles.Whitespace,
    TokenKind.CONTINUATION: styles.Text,
    TokenKind.COMMENT: styles.Comment.Single,
    TokenKind.STRING: styles.String,
    TokenKind.NUMBER: styles.Number,
    TokenKind.KEYWORD: styles.Keyword,
    TokenKind.NAME: styles.Name,
    TokenKind.SYMBOL: styles.Operator,
    TokenKind.UNKNOWN: styles.Error,
}
_DECLARED = {
    "kernel": styles.Name.Function,
    "fn": styles.Name.Function,
    "role": styles.Name.Function,
    "struct": styles.Name.Class,
    "const": styles.Name.Constant,
}


class TileLexer(Lexer):
    name = "Tilewright"
    aliases = ["tile", "tilewright"]
    filenames = ["*.tile"]
    mimetypes = ["text/x-tile"]

    def get_tokens_unprocessed(self, text: str) -> Iterator[tuple[int, Any, str]]:
        end, previous = 0, ""
        for token in scan(text):
            if token.start > end:
                yield end, styles.Whitespace, text[end : token.start]
            yield token.start, _style(token, previous, text[token.end : token.end + 2]), token.text
            end, previous = token.end, token.text
        if end < len(text):
            yield end, styles.Whitespace, text[end:]


def _style(token: Token, previous: str, following: str) -> Any:
    text = token.text
    if token.kind is TokenKind.SYMBOL and text in "()[],.:;":
        return styles.Punctuation
    if token.kind is not TokenKind.NAME or (following.startswith("=") and following != "=="):
        return _STYLES[token.kind]
    if previous == ".":
        return styles.Name.Builtin if text in METHODS else styles.Name
    if previous in _DECLARED:
        return _DECLARED[previous]
    if text in CONSTANTS or isinstance(GLOBALS.get(text), float):
        return styles.Keyword.Constant
    if text in BUILTINS:
        return styles.Name.Builtin if following.startswith("(") else styles.Name
    return styles.Keyword.Type if text in GLOBALS else styles.Name
