"""Parses inline PTX and its constraints.

    @$2 ld.global.v2.b32 {$0, $1}, [$3];        "=r,=r,b,l,0,1"

is one statement, guarded by `$2`, with the targets `$0` and `$1` and one source. The last two operands of the MLIR op
are what the targets hold beforehand.
"""

import re
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from emulator.faults import require
from emulator.values import FLOATS, PTX_TYPES

_CONSTRAINTS = {"b": "pred", "h": "b16", "r": "b32", "l": "b64", "f": "f32", "d": "f64"}
_STATEMENT = re.compile(r"[\s{}]*(?:(\w+):(?!:)\s*)?(?:@(!?)([$%\w]+)\s+)?([.\w:]+)\s*(.*)", re.DOTALL)
_TOKEN = re.compile(r"[\[\]{}]|[^\s,\[\]{}]+")
SPECIAL_REGISTERS = ("%globaltimer", "%clock", "%smid")
_WITHOUT_TARGETS = ("cp", "fence", "bra", "prefetch", "wgmma.wait_group", "tcgen05.dealloc")


@dataclass(frozen=True)
class Statement:
    name: str
    """With its modifiers, such as `ld.global.v2.b32`."""
    guard: str | None
    negated: bool
    targets: tuple
    sources: tuple
    """Names of registers, numbers, and lists of those for braces. An address stands as what is in its brackets."""

    @cached_property
    def parts(self):
        return self.name.split(".")

    @cached_property
    def types(self):
        return [PTX_TYPES[part] for part in self.parts if part in PTX_TYPES]

    def __contains__(self, modifier):
        return modifier in self.parts

    def one_of(self, *modifiers):
        return next((part for part in self.parts if part in modifiers), None)


@dataclass(frozen=True)
class Text:
    statements: tuple
    labels: dict
    results: dict
    """The dtype of each, by name."""
    inputs: tuple
    """The register that each operand of the op goes into."""
    named: tuple
    """The 32-bit registers of the function that it uses by name, which outlive it."""


@cache
def parse(text, constraints):
    constraints = [x for x in constraints.split(",") if x and not x.startswith("~")]
    results = {f"${i}": PTX_TYPES[_CONSTRAINTS[x[-1]]] for i, x in enumerate(constraints) if x.startswith("=")}
    inputs = tuple(f"${x if x.isdigit() else i}" for i, x in enumerate(constraints) if not x.startswith("="))
    statements, labels = [], {}
    for piece in re.sub(r"//.*", "", text).split(";"):
        if not piece.strip(" \n\t{}"):
            continue
        require(bool(found := _STATEMENT.fullmatch(piece)), "unmodelled", f"cannot parse `{piece}`")
        label, negated, guard, name, rest = found.groups()
        if label:
            labels[label] = len(statements)
        if name.startswith(".reg"):
            continue
        sources, targets = _operands(iter(_TOKEN.findall(rest))), []
        if sources and not rest.startswith("[") and not name.startswith(_WITHOUT_TARGETS):
            first, *sources = sources
            targets = first if isinstance(first, list) else [first]
        statements.append(Statement(name, guard, bool(negated), tuple(targets), tuple(sources)))
    named = set(re.findall(r"%\w+", text)) - set(SPECIAL_REGISTERS)
    return Text(tuple(statements), labels, results, inputs, tuple(named))


def _operands(tokens):
    found = []
    for token in tokens:
        if token in "]}":
            break
        if token == "[":
            found += _operands(tokens)
        else:
            found.append(_operands(tokens) if token == "{" else _atom(token))
    return found


def _atom(token):
    if token[:2].lower() in ("0f", "0d"):
        dtype = FLOATS["f32" if token[1] in "fF" else "f64"]
        return float(np.frombuffer(bytes.fromhex(token[2:])[::-1], dtype)[0])
    if re.fullmatch(r"-?(0[xX][0-9a-fA-F]+|\d+)U?", token):
        return int(token.rstrip("U"), 0)
    return float(token) if re.fullmatch(r"-?\d+\.\d*(e-?\d+)?", token) else token
