"""Run-time loops: finds what each carries from trip to trip, and in which dtypes.

    total, count = 0, 0
    for i in range(n):
        total, count = total + load(x[i]), count + 1

The body is first checked with nothing carried. That shows `total` turning into an `f16`, and `count` into another
untyped number. So it is checked again, with `total` carried as `f16`, and `count` as a weak `i64`: a run-time value
that still takes the other operand's dtype, as the literal would. Nothing more changes, so `count` is an `i64`. Had a
weak value taken another dtype on the way, the body would be checked once more with none.

A loop remembers what it found, so that checking an outer body again does not start the inner search afresh.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace

from tilewright.lang.codes import Code
from tilewright.lang.diagnostics import Label
from tilewright.semantic.checker import trees
from tilewright.semantic.checker.context import BROKE, FLAGS, RESULT, RETURNED, Context
from tilewright.semantic.checker.conversions import materialize, zero
from tilewright.semantic.checker.trees import Mismatch
from tilewright.semantic.checker.values import (
    NOTHING,
    POISON,
    Absent,
    Integer,
    Unusable,
    identical,
    is_literal,
    is_numeric,
    type_of,
)
from tilewright.semantic.ir.core import Region, Value
from tilewright.semantic.ir.dtypes import I64
from tilewright.semantic.ir.ops import Loop
from tilewright.semantic.ir.types import Tile

_MOST_RETYPINGS = 4


@dataclass(frozen=True)
class _Carry:
    kind: Tile
    weak: bool = False


_Plan = dict[str, dict[int, _Carry]]
"""For each variable, the leaves that are carried."""


@dataclass
class _Trip:
    """One check of the body."""

    region: Region
    entered: dict[str, object]
    changes: dict[str, object]


def check_loop(
    cx: Context, bounds: tuple[Integer, Integer | None, Integer], body: Callable[[Value], bool], span: Label
) -> None:
    """`body` checks one trip with the given counter. It says whether the loop is sure to make a first one."""
    _Search(cx, body, span).run(bounds)


def close_trip(cx: Context) -> None:
    """At the end of a loop body, the paths that left it early come together with the others."""
    partial, cx.frame.partial = cx.frame.partial, {}
    cx.frame.update(partial)


class _Search:
    def __init__(self, cx: Context, body: Callable[[Value], bool], label: Label) -> None:
        self.cx, self.body, self.label = cx, body, label
        self.key = (cx.node, cx.probe.path)
        self.plan: _Plan = {}
        self.conflicts: dict[str, Unusable] = {}
        self.retypings: Counter[tuple[str, int]] = Counter()
        self.hardened = self.certain = False
        for name, carries in cx.probe.hints.get(self.key, {}).items():
            self._recall(name, carries)

    def _recall(self, name: str, carries: dict[int, _Carry]) -> None:
        for i, leaf in enumerate(trees.leaves(self.cx, self.cx.frame[name])):
            if i in carries and is_numeric(leaf):
                takes = trees.is_open(self.cx, leaf) and trees.can_become(self.cx, leaf, carries[i].kind)
                self.plan.setdefault(name, {})[i] = carries[i] if takes else _Carry(type_of(leaf))

    @property
    def _has_weak(self) -> bool:
        return any(carry.weak for carries in self.plan.values() for carry in carries.values())

    def run(self, bounds: tuple[Integer, Integer | None, Integer]) -> None:
        cx = self.cx
        faults, adaptations = len(cx.diagnostics), cx.probe.adaptations
        while True:
            del cx.diagnostics[faults:]
            cx.probe.adaptations = adaptations
            trip = self._check_trip()
            changed, conflicts = self._learn(trip)
            if changed:
                if not self.hardened:
                    cx.probe.hints[self.key] = {name: dict(carries) for name, carries in self.plan.items()}
            elif self._has_weak and cx.probe.adaptations > adaptations and not cx.probe.depth:
                self.hardened = True
                self.plan = {name: {i: _Carry(x.kind) for i, x in each.items()} for name, each in self.plan.items()}
            elif conflicts:
                self.conflicts.update(conflicts)
                self.plan = {name: carries for name, carries in self.plan.items() if name not in conflicts}
            else:
                return self._emit(trip, bounds)

    def _check_trip(self) -> _Trip:
        cx, frame, weak = self.cx, self.cx.frame, self._has_weak
        region = Region([Value(Tile(I64))])
        entered: dict[str, object] = dict(self.conflicts)
        for name, carries in self.plan.items():
            names = trees.leaf_names(cx, frame[name], name)
            values = [Value(carry.kind, names[i]) for i, carry in carries.items()]
            cx.probe.weak.update(value for value, carry in zip(values, carries.values()) if carry.weak)
            region.arguments += values
            entered[name] = self._replaced(frame[name], dict(zip(carries, values)))
        partial, frame.partial = frame.partial, {}
        cx.loop_depth += 1
        cx.probe.depth += weak
        try:
            with cx.inside(region), frame.trial() as changes:
                frame.update(entered)
                self.certain = self.body(region.arguments[0])
                close_trip(cx)
        finally:
            frame.partial = partial
            cx.loop_depth -= 1
            cx.probe.depth -= weak
        return _Trip(region, entered, changes)

    def _replaced(self, value: object, new: dict[int, Value]) -> object:
        return trees.with_leaves(value, (new.get(i, leaf) for i, leaf in enumerate(trees.leaves(self.cx, value))))

    def _learn(self, trip: _Trip) -> tuple[bool, dict[str, Unusable]]:
        """Adds to the plan what the trip changed. Also returns the variables that cannot be carried."""
        changed, conflicts = False, {}
        for name, after in trip.changes.items():
            before = self.cx.frame[name]
            if not name.isidentifier() or name in self.conflicts or isinstance(before, (Absent, Unusable)):
                continue
            if isinstance(after, Unusable):
                conflicts[name] = after
            elif after is POISON:
                if is_literal(before) and name not in self.plan:  # the fault may come from its looking constant
                    changed |= self._carry(name, 0, _Carry(type_of(before), not self.hardened), before)
            elif after is not trip.entered.get(name, before):
                try:
                    for i, (first, last) in enumerate(trees.paired_leaves(self.cx, before, after)):
                        changed |= self._learn_leaf(name, i, first, last)
                except Mismatch as mismatch:
                    fault = mismatch.unusable(f"`{name}`", ("before the loop", "after a trip"), [self.label])
                    span = self.cx.frame.assigned_at.get(name)
                    conflicts[name] = replace(fault, primary=Label(span) if span else None)
        return changed, conflicts

    def _learn_leaf(self, name: str, index: int, first: object, last: object) -> bool:
        cx, old = self.cx, self.plan.get(name, {}).get(index)
        if old is None and identical(first, last):
            return False
        both_open = trees.is_open(cx, first) and trees.is_open(cx, last)
        if old and not old.weak and trees.can_become(cx, last, old.kind):
            return False
        kind = trees.merged_type(cx, first, last)
        if old and both_open and old.kind.dtype.is_float:
            return False
        return self._carry(name, index, _Carry(kind, both_open and not self.hardened), first, last)

    def _carry(self, name: str, index: int, carry: _Carry, first: object, last: object = None) -> bool:
        if self.plan.get(name, {}).get(index) == carry or not trees.can_become(self.cx, first, carry.kind):
            return False
        self.retypings[name, index] += 1
        if self.retypings[name, index] > _MOST_RETYPINGS:
            raise Mismatch(Value(self.plan[name][index].kind), last)
        self.plan.setdefault(name, {})[index] = carry
        return True

    def _emit(self, trip: _Trip, bounds: tuple[Integer, Integer | None, Integer]) -> None:
        cx, frame, region = self.cx, self.cx.frame, trip.region
        leave = trip.changes.get(BROKE, False)
        assert is_numeric(leave)
        initial: list[Value] = []
        slots: dict[str, tuple[object, dict[int, int]]] = {}
        with cx.inside(region):
            region.results.append(materialize(cx, leave))
        for name, carries in self.plan.items():
            before, after = trees.leaves(cx, frame[name]), trip.changes[name]
            ends = trees.leaves(cx, trip.entered[name] if after is POISON else after)
            slots[name] = frame[name], {i: len(initial) + n for n, i in enumerate(carries)}
            initial += [trees.become(cx, before[i], carry.kind) for i, carry in carries.items()]  # type: ignore[arg-type]
            with cx.inside(region):
                region.results += [trees.become(cx, ends[i], x.kind) for i, x in carries.items()]  # type: ignore[arg-type]
        outcome = self._outcome(trip, endless=bounds[1] is None)
        local = trees.defined_in(region)
        for name, value in outcome.items():
            if name not in slots:
                slots[name] = self._export(name, value, region, local, initial)
        start, stop, step = (None if bound is None else materialize(cx, bound) for bound in bounds)
        assert start and step
        results = cx.emit(Loop(start, stop, step, tuple(initial), region, span=cx.span)).results
        for result, argument in zip(results, region.arguments[1:]):
            result.name = argument.name
            if argument in cx.choices:
                cx.choices[result] = cx.choices[argument]
            if cx.probe.depth and argument in cx.probe.weak:
                cx.probe.weak.add(result)
        for name, (value, positions) in slots.items():
            value = self._replaced(value, {i: results[at] for i, at in positions.items()}) if positions else value
            frame[name] = POISON if trip.changes.get(name) is POISON else value
        frame.update(dict.fromkeys(FLAGS, frame[RETURNED]))

    def _outcome(self, trip: _Trip, endless: bool) -> dict[str, object]:
        """What the last trip leaves in the variables that are not carried."""
        outcome: dict[str, object] = {}
        for name, after in trip.changes.items():
            before = self.cx.frame[name]
            if name == RETURNED and after is not False:
                only_way_out = endless and identical(after, trip.changes.get(BROKE))
                if only_way_out or (after is True and self.certain):
                    outcome[name] = True
                else:
                    with self.cx.inside(trip.region):
                        outcome[name] = materialize(self.cx, after)  # type: ignore[arg-type]
            elif name == RESULT or after is POISON or isinstance(after, Unusable):
                outcome[name] = after
            elif name in FLAGS or not (isinstance(before, (Absent, Unusable)) or name in self.conflicts):
                continue
            elif self.certain or after is NOTHING:
                outcome[name] = after
            elif before is NOTHING:
                message = f"`{name}` is assigned only in a loop, which may make no trips"
                outcome[name] = Unusable(Code.MAYBE_UNSET, message, (self.label,), "give it a value before the loop")
            else:
                outcome[name] = self.conflicts.get(name, before)
        return outcome

    def _export(
        self, name: str, value: object, region: Region, local: set[Value], initial: list[Value]
    ) -> tuple[object, dict[int, int]]:
        """Carries a value that only the last trip gives. Before the first trip it is zero, which nothing reads."""
        cx, positions = self.cx, {}
        if place := trees.local_memory(cx, value, local):
            message = f"this is a view of `{place.name}`, which was made in a loop and ends with it"
            fault = Unusable(Code.MERGE, message, (self.label,), "make the buffer before the loop")
            if name == RESULT:
                raise cx.error(fault.code, message, help=fault.help)
            return fault, {}
        for i, leaf in enumerate(trees.leaves(cx, value)):
            if isinstance(leaf, Value) and (leaf in local or name == RETURNED):
                positions[i] = len(initial)
                initial.append(zero(cx, type_of(leaf)))
                region.arguments.append(Value(leaf.type, name if name.isidentifier() else None))
                region.results.append(leaf)
                if leaf in cx.choices:
                    cx.choices[region.arguments[-1]] = cx.choices[leaf]
        return value, positions
