"""What a name in the text refers to, and how to describe that. This needs no valid program."""

from __future__ import annotations

import inspect
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile

from tilewright.lang import limits, syntax
from tilewright.lang.source import Source, Span
from tilewright.lang.tokens import CLOSERS, OPENERS, Token, TokenKind, scan
from tilewright.semantic.checker import values
from tilewright.semantic.checker.builtins import BUILTINS, GLOBALS, METHODS
from tilewright.semantic.checker.statements import assigned_by
from tilewright.tools.lsp.analysis import Analysis, Occurrence
from tilewright.tools.lsp.files import Files

Symbol = syntax.Node | syntax.File | values.Builtin


@dataclass
class Cursor:
    source: Source
    offset: int
    files: Files
    analysis: Analysis

    @cached_property
    def tokens(self) -> list[Token]:
        """The tokens that start at the cursor or before it."""
        return list(takewhile(lambda token: token.start <= self.offset, scan(self.source.text)))

    @cached_property
    def word(self) -> int | None:
        """The index of the name token that the cursor touches."""
        last = range(len(self.tokens))[-2:]
        return next(
            (i for i in last if self.tokens[i].kind is TokenKind.NAME and self.tokens[i].end >= self.offset), None
        )

    @cached_property
    def owners(self) -> list[syntax.Declaration]:
        """The declaration around the cursor, and then the method."""
        outer = [x for x in self.files.tree(self.source).declarations if x.span.start <= self.offset][-1:]
        methods = outer[0].methods if outer and isinstance(outer[0], syntax.Struct) else ()
        return [*outer, *[x for x in methods if x.span.start <= self.offset][-1:]]

    @cached_property
    def locals(self) -> dict[str, syntax.Node]:
        """The local names at the cursor, each with the node that first binds it."""
        found: dict[str, syntax.Node] = {}
        declared = {node.name for node in self.files.tree(self.source).declarations}
        for owner in self.owners:
            parameters = [x for x in owner.children() if isinstance(x, syntax.Parameter)]
            if isinstance(owner, syntax.Struct) and len(self.owners) > 1:
                parameters = list(owner.statics)
            found |= {x.name: x for x in parameters}
            for node in (node for x in parameters if x.annotation for node in x.annotation.walk()):
                if isinstance(node, syntax.Name) and node.name not in declared and node.name not in GLOBALS:
                    found.setdefault(node.name, node)
            for node in () if isinstance(owner, syntax.Struct) else owner.walk():
                for name in assigned_by(node):
                    found.setdefault(name.name, name)
        return found

    @cached_property
    def globals(self) -> dict[str, syntax.Declaration]:
        return {node.name: node for node in self.files.tree(self.source).declarations}

    def dotted(self, at: int) -> list[str]:
        """The names of `a.b.c`, given the token of the last. After `f().c`, the first is empty."""
        names = []
        while at >= 0 and self.tokens[at].kind is TokenKind.NAME:
            names.append(self.tokens[at].text)
            if at == 0 or self.tokens[at - 1].text != ".":
                return names[::-1]
            at -= 2
        return ["", *names[::-1]]

    def occurrence(self, names: Sequence[str]) -> Occurrence | None:
        """The nearest earlier occurrence of the name, whose values stand in for those of the line being typed."""
        return self.analysis.nearest(".".join(names), self.owners[-1].span.start, self.offset) if self.owners else None

    def symbol(self, at: int) -> Symbol | None:
        """What the name in a token refers to."""
        names, token = self.dotted(at), self.tokens[at]
        first = at - 2 * (len(names) - 1)
        line = self.source.line_text(self.source.position(token.start)[0])
        before = self.tokens[first - 1].text if first > 0 else ""
        if before == "from" or (before == "import" and line.startswith("import")):
            return self.files.imported(".".join(names), self.source)
        for node in (x for owner in self.owners for x in (owner, *owner.children())):
            if isinstance(node, (syntax.Declaration, syntax.Parameter)) and node.span.start == token.start:
                return self.follow(node)
        is_setting = re.match(r" *=(?!=)", self.source.text[token.end : token.end + 80])
        if is_setting and (open_bracket(self.tokens[:at]) is not None or line.split()[0] == "launch"):
            return None
        return self.lookup(names)

    def lookup(self, names: Sequence[str]) -> Symbol | None:
        *base, name = names
        if not base:
            declared = self.globals.get(name)
            if isinstance(declared, syntax.Kernel) and name in BUILTINS:  # a kernel's name hides nothing
                declared = None
            return self.locals.get(name) or (self.follow(declared) if declared else BUILTINS.get(name))
        if owner := self.container(base[-limits.IMPORT_DEPTH :]):
            member = members(owner).get(name)
            return self.follow(member) if member else None
        return BUILTINS[name] if name in METHODS else None

    def container(self, names: Sequence[str]) -> syntax.File | syntax.Struct | None:
        """The module or the struct whose members follow the names and a dot."""
        if list(names) == ["self"] and self.owners and isinstance(self.owners[0], syntax.Struct):
            return self.owners[0]
        if (seen := self.occurrence(names)) and isinstance(value := seen.values[-1], values.StructValue):
            return value.struct.node
        found = self.lookup(names)
        return found if isinstance(found, (syntax.File, syntax.Struct)) else None

    def follow(self, node: syntax.Node) -> Symbol:
        """Resolves an import to what it brings in, as far as that can be found."""
        for _ in range(limits.IMPORT_DEPTH):
            if not isinstance(node, syntax.Import) or not (module := self.files.imported(node.path, node.span.source)):
                break
            if node.member is None:
                return module
            node = members(module).get(node.member, node)
        return node


def open_bracket(tokens: Sequence[Token]) -> int | None:
    """The index of the innermost bracket that is still open after these tokens."""
    depth = 0
    for at in reversed(range(len(tokens))):
        depth += (tokens[at].text in CLOSERS) - (tokens[at].text in OPENERS)
        if depth < 0:
            return at
    return None


def members(owner: syntax.File | syntax.Struct) -> dict[str, syntax.Node]:
    if isinstance(owner, syntax.File):
        return {node.name: node for node in owner.declarations}
    return {node.name: node for node in (*owner.statics, *owner.members)} | {node.name: node for node in owner.methods}


def definition_span(symbol: Symbol) -> Span | None:
    if isinstance(symbol, syntax.File):
        return Span(symbol.source, 0, 0)
    return symbol.span if isinstance(symbol, syntax.Node) else None


def heading(symbol: Symbol) -> str:
    """The symbol's declaration, without its body."""
    match symbol:
        case values.Builtin():
            return symbol.name + str(symbol.signature).replace("'", '"')
        case syntax.Parameter():
            last = symbol.default or symbol.annotation or symbol
            return "mut " * symbol.mutable + symbol.span.source.text[symbol.span.start : last.span.end]
        case syntax.Const():
            return "const " + symbol.span.source.text[symbol.span.start : symbol.value.span.end]
        case syntax.Function() | syntax.Kernel() | syntax.Struct():
            word = {syntax.Function: "fn", syntax.Kernel: "kernel", syntax.Struct: "struct"}[type(symbol)]
            text = symbol.span.source.text[symbol.span.start :]
            return f"{word} {text[: _end_of_header(text)]}"
    return ""


def documentation(symbol: Symbol) -> str:
    match symbol:
        case values.Builtin():
            return symbol.doc
        case syntax.Function() | syntax.Kernel():
            return inspect.cleandoc(syntax.docstring(symbol.body) or "")
        case syntax.Struct():  # the tree keeps no docstring for these two
            text = symbol.span.source.text[symbol.span.start :]
            return _first_string(text[_end_of_header(text) + 1 :])
        case syntax.File():
            return _first_string(symbol.source.text)
    return ""


def _end_of_header(text: str) -> int:
    depth = 0
    for token in scan(text):
        depth += (token.text in OPENERS) - (token.text in CLOSERS)
        if token.text == ":" and not depth:
            return token.start
    return len(text)


def _first_string(text: str) -> str:
    first = next((token for token in scan(text) if token.kind not in (TokenKind.NEWLINE, TokenKind.COMMENT)), None)
    return inspect.cleandoc(first.text.strip(first.text[0])) if first and first.kind is TokenKind.STRING else ""
