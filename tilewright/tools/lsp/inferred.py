"""Finds the layouts that lowering gave to the values that the checker made.

Lowering copies and rewrites the program, so the two share no values. What survives is each op's span and each value's
name. A value that was rewritten beyond that has no layout here, rather than a guessed one.
"""

from __future__ import annotations

from collections import defaultdict

from tilewright.lang.source import Span
from tilewright.layouts.spelling import spell_registers, spell_shared
from tilewright.semantic.checker.values import ViewRef
from tilewright.semantic.ir.core import Value
from tilewright.semantic.ir.program import Program


class InferredLayouts:
    def __init__(self, program: Program) -> None:
        self._matrix_cores = program.target.matrix_cores
        self._made_at: dict[Span, list[Value]] = defaultdict(list)
        self._carried: dict[str | None, list[Value]] = defaultdict(list)
        for op in program.body.walk():
            self._made_at[op.span] += filter(_has_layout, op.results)
            for region in op.regions:
                for argument in filter(_has_layout, region.arguments):
                    self._carried[argument.name].append(argument)

    def of(self, value: object) -> list[Value]:
        """The lowered counterparts of a value: several if it is rematerialized for each use, or if a loop was split."""
        value = value.memory if isinstance(value, ViewRef) else value
        if not isinstance(value, Value):
            return []
        if value.producer is None:
            return [x for x in self._carried[value.name] if value.name and _same_sort(x, value)]
        near = [x for x in self._made_at[value.producer.span] if _same_sort(x, value)]
        named = [x for x in near if value.name and x.name == value.name]
        same_op = [x for x in named or near if type(x.producer) is type(value.producer) and x.type == value.type]
        return same_op or named or [x for x in near if x.type == value.type][-1:]

    def spelled(self, value: Value) -> str:
        if value.shared_layout:
            return spell_shared(value.shared_layout, value.dtype.bytes)
        assert value.layout
        return spell_registers(value.layout, self._matrix_cores or 2)


def _has_layout(value: Value) -> bool:
    return value.layout is not None or value.shared_layout is not None


def _same_sort(lowered: Value, checked: Value) -> bool:
    """Roles may each hold a part of a tile, so the extents can differ."""
    kinds = ((type(x.type), x.dtype, len(x.shape)) for x in (lowered, checked))
    return len(set(kinds)) == 1
