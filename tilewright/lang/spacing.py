"""Formats one statement: the spaces between its tokens, and its line breaks."""

from __future__ import annotations

from dataclasses import dataclass, field

from tilewright.lang.tokens import CLOSERS, OPENERS, Token, TokenKind

WIDTH = 120
INDENT = 4
_DEEPEST_WRAP = WIDTH // 2
DEFINITIONS = ("kernel", "fn", "struct")


@dataclass
class Word:
    token: Token
    on_new_line: bool = False
    comments_above: list[str] = field(default_factory=list)
    comment: str = ""
    """The comment that follows the word at the end of its line."""
    spaced: bool = False
    """Whether a space separates it from the word before it."""
    opener: int | None = None
    """The position of the innermost bracket around it. A closing bracket is inside its own pair."""
    closer: int | None = None
    """For an opening bracket, the position of its closing bracket."""

    @property
    def text(self) -> str:
        return self.token.text


def format_statement(words: list[Word], indent: int) -> list[str]:
    _pair(words)
    _space(words)
    lines: list[str] = []
    indents: list[int] = []
    start = 0
    while start < len(words):
        first = words[start]
        inner = indent + 2 * INDENT * bool(start) if first.opener is None else indents[first.opener] + INDENT
        own = inner - INDENT if first.text in CLOSERS else inner
        end = _end_of_line(words, start, own)
        indents += [own] * (end - start)
        last = words[end - 1]
        text = first.text + "".join(" " * word.spaced + word.text for word in words[start + 1 : end])
        if end < len(words) and words[end].opener is None:
            text += " \\"
        lines += [" " * inner + comment for comment in first.comments_above]
        lines.append(" " * own + text + (f"  {last.comment}" if last.comment else ""))
        start = end
    return lines


def _pair(words: list[Word]) -> None:
    opened: list[int] = []
    for at, word in enumerate(words):
        word.opener = opened[-1] if opened else None
        if word.text in OPENERS:
            opened.append(at)
        elif word.text in CLOSERS:
            words[opened.pop()].closer = at


def _space(words: list[Word]) -> None:
    has_settings = words[0].token.kind is TokenKind.KEYWORD and words[0].text in ("launch", "tune")
    statics = 2 if words[0].text in DEFINITIONS else None
    annotated: set[int | None] = set()  # the brackets whose current item has had a colon
    space_after = False
    for at, word in enumerate(words):
        text, previous = word.text, words[at - 1].token if at else None
        after_operand = previous is not None and previous.ends_operand
        before = after = True
        if text in OPENERS:
            before, after = not after_operand, False
        elif text in CLOSERS:
            before = False
        elif text == ",":
            before = False
            annotated.discard(word.opener)
        elif text == ".":  # `1.to` would read as the number `1.`
            before, after = previous is not None and previous.kind is TokenKind.NUMBER, False
        elif text == "=":
            before = after = not has_settings if word.opener is None else word.opener in annotated
        elif text == ":" and word.opener not in (None, statics) and words[word.opener or 0].text == "[":
            after = _is_long_slice(words, at)
            before = after or (previous is not None and previous.text == ",")
        elif text == ":":
            before = False
            annotated.add(word.opener)
        elif text in ("-", "~", "&") and not after_operand:
            after = False
        elif text == "**":
            before = after = not (_is_simple(words, at - 1) and _is_simple(words, at + 1))
        word.spaced, space_after = space_after and before, after


def _is_simple(words: list[Word], at: int) -> bool:
    follower = words[at + 1].text if at + 1 < len(words) else ""
    return words[at].token.kind in (TokenKind.NAME, TokenKind.NUMBER) and follower not in OPENERS


def _is_long_slice(words: list[Word], colon: int) -> bool:
    """`a:b` and `n + 1:` are tight, and `a : a + n` is not, where the colon would seem to bind before the `+`."""
    sizes = []
    for step in (-1, 1):
        at = colon + step
        while words[at].opener == words[colon].opener and words[at].text not in (",", "]" if step > 0 else ","):
            at += step
        bracketed = words[at].text in CLOSERS if step < 0 else words[at].opener != words[colon].opener
        signed = words[min(at, colon) + 1].text == "-"
        sizes.append(abs(at - colon) - 1 - signed + 2 * bracketed)
    return min(sizes) > 0 and max(sizes) > 1


def _end_of_line(words: list[Word], start: int, indent: int) -> int:
    """Breaks a line that is too long. The breaks are ones that an author could make, so a second run keeps them."""
    while True:
        width, at = indent + len(words[start].text), start + 1
        while at < len(words) and not words[at].on_new_line and width <= WIDTH:
            width += words[at].spaced + len(words[at].text)
            at += 1
        if width <= WIDTH:
            return at
        if indent > _DEEPEST_WRAP or not _break(words, start, at - 1):
            while at < len(words) and not words[at].on_new_line:
                at += 1
            return at


def _break(words: list[Word], start: int, overflow: int) -> bool:
    """Breaks after the last comma that fits, else before an operator, else inside the last long pair of brackets.

    `overflow` is the first word that does not fit. Outside brackets only the third is possible.
    """
    pairs: list[tuple[int, int]] = []
    comma = operator = None
    at = start
    while at < len(words) and (at == start or not words[at].on_new_line) and not (comma and at >= overflow):
        word = words[at]
        if word.opener is not None and at < overflow and not words[at + 1].on_new_line:
            if word.text == "," and words[at + 1].text not in CLOSERS:
                comma = at + 1
            elif at > start and word.text in ("+", "-", "|", "and", "or", "if", "else") and words[at + 1].spaced:
                operator = at
        if word.closer is None or any(inner.on_new_line for inner in words[at + 1 : word.closer + 1]):
            at += 1
        else:
            if at < overflow and word.closer > at + 1:
                pairs.append((at, word.closer))
            at = word.closer + 1
    if single := comma or operator:
        words[single].on_new_line = True
    elif pairs:
        pairs = [pair for pair in pairs if words[pair[0]].text == "("] or pairs
        longest = max(closer - opener for opener, closer in pairs)
        enough = longest if words[0].text in DEFINITIONS else longest // 2
        opener, closer = [pair for pair in pairs if pair[1] - pair[0] >= enough][-1]
        words[opener + 1].on_new_line = words[closer].on_new_line = True
    return bool(single or pairs)
