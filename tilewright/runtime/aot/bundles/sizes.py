"""Finds a call's dimensions from the extents that a bundle stores, as `checker.signature` does from the source."""

from __future__ import annotations

from collections.abc import Mapping

from tilewright.lang.errors import LaunchError
from tilewright.layouts.shapes import show
from tilewright.runtime.calls.arguments import Call
from tilewright.runtime.calls.scalars import python_number
from tilewright.semantic.checker.dimensions import DimensionSolver, Equation, checked_dimension
from tilewright.semantic.ir.dtypes import I64
from tilewright.semantic.ir.numerics import Number
from tilewright.semantic.ir.program import Program
from tilewright.semantic.ir.size_expressions import Expression, TypedNumber, evaluate, free_names


class _StoredSolver(DimensionSolver[Expression]):
    guesses_freely = False  # A guess is kept even if it satisfies nothing, so a wild one would hide a later solution.

    def __init__(self, known: dict[str, TypedNumber]) -> None:
        self.known = known

    def unknowns(self, extent: Expression) -> list[str]:
        return [name for name in free_names(extent) if name not in self.known]

    def evaluate(self, extent: Expression, guess: Mapping[str, int] | None = None) -> Number:
        return evaluate(extent, self.known | {name: (size, I64) for name, size in (guess or {}).items()})

    def solve(self, name: str, equations: list[Equation[Expression]]) -> bool:
        if found := self.best_guess(name, equations):
            self.known[name] = found[0], I64
        return bool(found)


def dimensions_of(program: Program, call: Call) -> dict[str, int]:
    """The dimensions that can be found. `make_plan` then checks every shape against them."""
    known: dict[str, TypedNumber] = {name: (checked_dimension(name, x), I64) for name, x in call.dimensions.items()}
    equations: list[Equation[Expression]] = []
    for parameter in program.parameters:
        name, rank = parameter.name, len(parameter.extents)
        if array := call.tensors.get(name):
            if len(array.shape) != rank:
                raise LaunchError(f"`{name}` must have the rank {rank}, and has the shape {show(array.shape)}")
            equations += map(Equation, parameter.extents, array.shape)
        elif parameter.value.is_scalar and (x := python_number(call.scalars.get(name, parameter.default))) is not None:
            known[name] = x, parameter.value.dtype
    for extent, size, _ in equations:
        if isinstance(extent, str):
            known.setdefault(extent, (size, I64))
    solver = _StoredSolver(known)
    while any(solver.solve(name, equations) for name in program.dimensions if name not in known):
        pass
    return {name: int(known[name][0]) for name in program.dimensions if name in known}
