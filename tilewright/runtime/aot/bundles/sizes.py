"""Finds a call's dimensions from a stored program's extents, as `semantic.signature` does from the source."""

from __future__ import annotations

from numbers import Integral

from tilewright.lang.errors import LaunchError
from tilewright.layouts.shapes import show
from tilewright.runtime.calls.arguments import Call
from tilewright.runtime.calls.evaluation import Typed, evaluate, names_in
from tilewright.runtime.calls.scalars import python_number
from tilewright.semantic.ir.dtypes import I64
from tilewright.semantic.ir.program import Program
from tilewright.semantic.ir.size_expressions import Expression


def dimensions_of(program: Program, call: Call) -> dict[str, int]:
    """Those that can be found. Whether all their uses agree is for the plan to say."""
    known: dict[str, Typed] = {}
    for name, size in call.dimensions.items():
        if not isinstance(size, Integral) or size < 0:
            raise LaunchError(f"the dimension `{name}` must be an integer of at least 0, and is {size!r}")
        known[name] = int(size), I64
    uses: list[tuple[Expression, int]] = []
    for parameter in program.parameters:
        name, rank = parameter.name, len(parameter.extents)
        if memory := call.tensors.get(name):
            if len(memory.shape) != rank:
                raise LaunchError(f"`{name}` must have the rank {rank}, and has the shape {show(memory.shape)}")
            uses += zip(parameter.extents, memory.shape)
        elif parameter.value.is_scalar and (x := python_number(call.scalars.get(name, parameter.default))) is not None:
            known[name] = x, parameter.value.dtype
    for extent, size in uses:
        if isinstance(extent, str):
            known.setdefault(extent, (size, I64))
    while any(_solve(name, uses, known) for name in program.dimensions if name not in known):
        pass
    return {name: int(known[name][0]) for name in program.dimensions if name in known}


def _solve(name: str, uses: list[tuple[Expression, int]], known: dict[str, Typed]) -> bool:
    """Takes the guess that fits the most of the extents in which the name is the one unknown."""
    own = [(extent, size) for extent, size in uses if set(names_in(extent)) - known.keys() == {name}]
    guesses = [x for extent, size in own if (x := _invert(extent, size, name, known)) is not None and x >= 0]
    fits = {x: sum(evaluate(extent, known | {name: (x, I64)}) == size for extent, size in own) for x in guesses}
    if fits:
        known[name] = max(fits, key=fits.__getitem__), I64
    return bool(fits)


def _invert(extent: Expression, size: int, name: str, known: dict[str, Typed]) -> int | None:
    if not isinstance(extent, tuple):
        return size
    if len(extent) != 4 or (in_left := name in names_in(extent[2])) == (name in names_in(extent[3])):
        return None
    inner, other = extent[2 if in_left else 3], int(evaluate(extent[3 if in_left else 2], known))
    match extent[0]:
        case "ADD":
            return _invert(inner, size - other, name, known)
        case "SUB":
            return _invert(inner, size + other if in_left else other - size, name, known)
        case "MUL" if other:
            return _invert(inner, size // other, name, known)
        case "FLOOR_DIV" | "CEIL_DIV" if in_left:
            return _invert(inner, size * other, name, known)
        case "SHIFT_LEFT" | "SHIFT_RIGHT" if in_left and 0 <= other < 64:
            return _invert(inner, size >> other if extent[0] == "SHIFT_LEFT" else size << other, name, known)
    return None
