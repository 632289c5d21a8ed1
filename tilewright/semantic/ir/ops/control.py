"""Structured control flow. Only scalars and tiles pass through it; memory is used where it is in scope."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import compress

from tilewright.lang.records import record
from tilewright.lang.source import Span
from tilewright.semantic.ir import traits
from tilewright.semantic.ir.core import Part, Region, Value, op, types_of
from tilewright.semantic.ir.dtypes import BOOL, I64
from tilewright.semantic.ir.types import Tile, Type


@op("if", portable=True)
class If(traits.ControlFlow):
    """Runs one region, and returns its results."""

    condition: Value
    then: Region
    otherwise: Region

    def result_types(self) -> Sequence[Type]:
        return types_of(self.then.results)

    def verify(self) -> None:
        assert self.condition.type == Tile(BOOL) and types_of(self.otherwise.results) == types_of(self.then.results)

    def ties(self) -> Iterable[Sequence[Value]]:
        return zip(self.then.results, self.otherwise.results, self.results)


@op("loop", portable=True)
class Loop(traits.ControlFlow):
    """Counts as Python's `range` does, in `i64`; without `stop` it is endless, and with a step of 0 it is empty.

    The body takes the counter and the carried values. It returns a `bool` that says whether to leave now, and then
    their next values. The results are the last of those, or `initial` if there is no iteration.
    """

    start: Value
    stop: Value | None
    step: Value
    initial: tuple[Value, ...]
    body: Region
    stages: int | None = None
    """The user's choice of how many iterations' loads may be in flight at once."""
    unroll: int = 1

    def result_types(self) -> Sequence[Type]:
        return types_of(self.initial)

    def verify(self) -> None:
        assert all(value is None or value.type == Tile(I64) for value in (self.start, self.stop, self.step))
        assert types_of(self.body.arguments) == [Tile(I64), *types_of(self.initial)]
        assert types_of(self.body.results) == [Tile(BOOL), *types_of(self.initial)]

    @property
    def counter(self) -> Value:
        return self.body.arguments[0]

    @property
    def is_innermost(self) -> bool:
        return not any(isinstance(inner, Loop) for inner in self.body.walk())

    @property
    def leave(self) -> Value:
        return self.body.results[0]

    @property
    def controls(self) -> list[Value]:
        return [self.start, self.step, self.leave, *([self.stop] if self.stop else [])]

    def ties(self) -> Iterable[Sequence[Value]]:
        return zip(self.initial, self.body.arguments[1:], self.body.results[1:], self.results)

    def carry(self, first: Value, carried: Value, following: Value) -> None:
        """Adds a carried value. The body has it as `carried`, and computes `following` for the next iteration."""
        self.initial += (first,)
        self.body.arguments.append(carried)
        self.body.results.append(following)
        self.results.append(Value(carried.type, producer=self))

    def keep_results(self, kept: Sequence[bool]) -> None:
        self.results, self.initial = list(compress(self.results, kept)), tuple(compress(self.initial, kept))
        self.body.arguments = [self.counter, *compress(self.body.arguments[1:], kept)]
        self.body.results = [self.leave, *compress(self.body.results[1:], kept)]


@record
class Role(Part):
    name: str
    warps: int | None
    """Warps per copy. With None it runs on the kernel's own warps: only that role uses outer tiles or has results."""
    registers: int | None
    copies: int
    body: Region
    span: Span


@op("specialize")
class Specialize(traits.ControlFlow):
    """Runs its roles side by side, and joins them. Never inside a role."""

    roles: tuple[Role, ...]

    @property
    def own_role(self) -> Role | None:
        return next((role for role in self.roles if role.warps is None), None)

    def result_types(self) -> Sequence[Type]:
        return types_of(self.own_role.body.results) if self.own_role else ()

    def verify(self) -> None:
        assert all(role is self.own_role or (role.warps and not role.body.results) for role in self.roles)
        assert self.own_role is None or self.own_role.copies == 1

    def ties(self) -> Iterable[Sequence[Value]]:
        return zip(self.own_role.body.results, self.results) if self.own_role else ()
