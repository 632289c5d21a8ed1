"""The problem that inference solves: groups of tiles that share a layout, and the rules between them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from tilewright.lang.diagnostics import Label
from tilewright.layouts.registers import RegisterLayout
from tilewright.semantic.analysis.analyses import Analyses, OpContext
from tilewright.semantic.ir.core import Value
from tilewright.semantic.ir.layout_rules import Option, Ruled


@dataclass(eq=False)
class Group:
    members: list[Value]
    place: OpContext
    rules: list[Rule] = field(default_factory=list)
    layout: RegisterLayout | None = None
    origin: Label | None = None
    """What fixed the layout, if it is fixed."""
    cause: Rule | None = None
    """Otherwise the rule that offered it, or that led to it from another group."""
    rivals: int = 0
    """How many candidates were weighed: none, where it followed from another group."""

    @property
    def name(self) -> str | None:
        return next((value.name for value in self.members if value.name), None)


@dataclass(eq=False)
class Rule:
    op: Ruled
    place: OpContext
    ports: list[Value]
    _options: dict[tuple[RegisterLayout | None, ...], list[Option]] = field(default_factory=dict)

    def options(self, known: tuple[RegisterLayout | None, ...]) -> list[Option]:
        if known not in self._options:
            self._options[known] = self.op.options(known, self.place)
        return self._options[known]


class Graph:
    """Cheap values belong to no group, as they take whatever layout each use wants."""

    def __init__(self, analyses: Analyses, cheap: set[Value]) -> None:
        self.analyses, self.cheap = analyses, cheap
        self.rules: list[Rule] = []
        self._groups: dict[Value, Group] = {}
        self._trail: list[Group] = []

    def group(self, value: Value, place: OpContext) -> Group:
        if value not in self._groups:
            self._groups[value] = Group([value], place)
        return self._groups[value]

    def groups(self) -> list[Group]:
        return list(dict.fromkeys(self._groups.values()))

    def groups_of(self, rule: Rule) -> list[Group | None]:
        return [self._groups.get(value) for value in rule.ports]

    def known(self, rule: Rule) -> tuple[RegisterLayout | None, ...]:
        return tuple(group.layout if group else None for group in self.groups_of(rule))

    def add_rule(self, op: Ruled, place: OpContext) -> Rule:
        self.rules.append(rule := Rule(op, place, op.ports))
        for value in rule.ports:
            if value not in self.cheap:
                self.group(value, place).rules.append(rule)
        return rule

    def merge(self, first: Group, second: Group) -> Group:
        if len(first.members) < len(second.members):
            first, second = second, first
        first.members += second.members
        first.rules += second.rules
        first.place = max(first.place, second.place, key=lambda place: place.loops)
        if first.layout is None:
            first.layout, first.origin = second.layout, second.origin
        self._groups.update(dict.fromkeys(second.members, first))
        return first

    def assign(self, group: Group, layout: RegisterLayout, origin: Label | None = None) -> None:
        group.layout, group.origin = layout, origin
        self._trail.append(group)

    @contextmanager
    def trial(self) -> Iterator[None]:
        """Takes back what is assigned inside it."""
        mark = len(self._trail)
        try:
            yield
        finally:
            for group in self._trail[mark:]:
                group.layout = group.origin = group.cause = None
            del self._trail[mark:]
