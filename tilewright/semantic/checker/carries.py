"""Run-time loops: infers the loop-carried values of each, and their dtypes.

    total, count = 0, 0
    for i in range(n):
        total, count = total + load(x[i]), count + 1

The body is first checked with nothing carried. That shows `total` turning into an `f16`, and `count` into another
untyped number. So it is checked again, with `total` carried as `f16`, and `count` as a weak `i64`: a run-time value
that still takes the other operand's dtype, as the literal would. Nothing more changes, so `count` is an `i64`. Had a
weak value taken another dtype on the way, the body would be checked once more with none.

Each loop's result is cached, so that checking an outer body again does not restart the search in the inner loops.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace

from tilewright.lang.codes import Code
from tilewright.lang.diagnostics import Label
from tilewright.lang.records import record
from tilewright.semantic.checker import trees
from tilewright.semantic.checker.context import BROKE, FLAGS, RESULT, RETURNED, Context, scoped
from tilewright.semantic.checker.conversions import materialize, zero
from tilewright.semantic.checker.trees import Mismatch
from tilewright.semantic.checker.values import (
    NOTHING,
    POISON,
    Absent,
    DeferredError,
    Integer,
    identical,
    is_literal,
    is_numeric,
    type_of,
)
from tilewright.semantic.ir.core import Region, Value
from tilewright.semantic.ir.dtypes import I64
from tilewright.semantic.ir.ops import Loop
from tilewright.semantic.ir.types import Tile

_MAX_RETYPINGS = 4


@record
class _Carry:
    kind: Tile
    weak: bool = False


_Plan = dict[str, dict[int, _Carry]]
"""For each variable, the leaves that are carried."""


@dataclass
class _Iteration:
    """The outcome of checking the loop's body once."""

    region: Region
    entered: dict[str, object]
    changes: dict[str, object]


def check_loop(
    cx: Context, bounds: tuple[Integer, Integer | None, Integer], body: Callable[[Value], bool], span: Label
) -> None:
    """`body` checks one iteration with the given counter, and returns whether the loop always runs at least once."""
    _Search(cx, body, span).run(bounds)


def end_iteration(cx: Context) -> None:
    """Ends a loop body, where the paths that took `break` or `continue` rejoin the others."""
    partial, cx.frame.partial = cx.frame.partial, {}
    cx.frame.update(partial)


class _Search:
    def __init__(self, cx: Context, body: Callable[[Value], bool], label: Label) -> None:
        self.cx, self.body, self.label = cx, body, label
        self.key = (cx.node, cx.carry.path)
        self.plan: _Plan = {}
        self.conflicts: dict[str, DeferredError] = {}
        self.retypings: Counter[tuple[str, int]] = Counter()
        self.forbid_weak = self.always_runs = False
        for name, carries in cx.carry.hints.get(self.key, {}).items():
            self._recall(name, carries)

    def _recall(self, name: str, carries: dict[int, _Carry]) -> None:
        for i, leaf in enumerate(trees.leaves(self.cx, self.cx.frame[name])):
            if i in carries and is_numeric(leaf):
                takes = trees.is_open(self.cx, leaf) and trees.can_coerce(self.cx, leaf, carries[i].kind)
                self.plan.setdefault(name, {})[i] = carries[i] if takes else _Carry(type_of(leaf))

    @property
    def _has_weak(self) -> bool:
        return any(carry.weak for carries in self.plan.values() for carry in carries.values())

    def run(self, bounds: tuple[Integer, Integer | None, Integer]) -> None:
        cx = self.cx
        reported, adaptations = len(cx.diagnostics), cx.carry.adaptations
        while True:
            del cx.diagnostics[reported:]
            cx.carry.adaptations = adaptations
            iteration = self._check_iteration()
            changed, conflicts = self._learn(iteration)
            if changed:
                if not self.forbid_weak:
                    cx.carry.hints[self.key] = {name: dict(carries) for name, carries in self.plan.items()}
            elif self._has_weak and cx.carry.adaptations > adaptations and not cx.carry.depth:
                self.forbid_weak = True
                self.plan = {name: {i: _Carry(x.kind) for i, x in each.items()} for name, each in self.plan.items()}
            elif conflicts:
                self.conflicts.update(conflicts)
                self.plan = {name: carries for name, carries in self.plan.items() if name not in conflicts}
            else:
                return self._emit(iteration, bounds)

    def _check_iteration(self) -> _Iteration:
        cx, frame, weak = self.cx, self.cx.frame, self._has_weak
        region = Region([Value(Tile(I64))])
        entered: dict[str, object] = dict(self.conflicts)
        for name, carries in self.plan.items():
            names = trees.leaf_names(cx, frame[name], name)
            values = [Value(carry.kind, names[i]) for i, carry in carries.items()]
            cx.carry.weak.update(value for value, carry in zip(values, carries.values()) if carry.weak)
            region.arguments += values
            entered[name] = self._replaced(frame[name], dict(zip(carries, values)))
        with (
            scoped(cx, loop_depth=cx.loop_depth + 1),
            scoped(cx.carry, depth=cx.carry.depth + weak),
            scoped(frame, partial={}),
            cx.inside(region),
            frame.trial() as changes,
        ):
            frame.update(entered)
            self.always_runs = self.body(region.arguments[0])
            end_iteration(cx)
        return _Iteration(region, entered, changes)

    def _replaced(self, value: object, new: dict[int, Value]) -> object:
        return trees.with_leaves(value, (new.get(i, leaf) for i, leaf in enumerate(trees.leaves(self.cx, value))))

    def _learn(self, iteration: _Iteration) -> tuple[bool, dict[str, DeferredError]]:
        """Adds the variables that the body changed to the plan. Also returns the variables that cannot be carried."""
        changed, conflicts = False, {}
        for name, after in iteration.changes.items():
            before = self.cx.frame[name]
            if not name.isidentifier() or name in self.conflicts or isinstance(before, (Absent, DeferredError)):
                continue
            if isinstance(after, DeferredError):
                conflicts[name] = after
            elif after is POISON:
                if is_literal(before) and name not in self.plan:  # treating it as constant may be the error's cause
                    changed |= self._carry(name, 0, _Carry(type_of(before), not self.forbid_weak), before)
            elif after is not iteration.entered.get(name, before):
                try:
                    for i, (first, last) in enumerate(trees.paired_leaves(self.cx, before, after)):
                        changed |= self._learn_leaf(name, i, first, last)
                except Mismatch as mismatch:
                    error = mismatch.deferred(f"`{name}`", ("before the loop", "after an iteration"), [self.label])
                    span = self.cx.frame.assigned_at.get(name)
                    conflicts[name] = replace(error, primary=Label(span) if span else None)
        return changed, conflicts

    def _learn_leaf(self, name: str, index: int, first: object, last: object) -> bool:
        cx, old = self.cx, self.plan.get(name, {}).get(index)
        if old is None and identical(first, last):
            return False
        both_open = trees.is_open(cx, first) and trees.is_open(cx, last)
        if old and not old.weak and trees.can_coerce(cx, last, old.kind):
            return False
        kind = trees.merged_type(cx, first, last)
        if old and both_open and old.kind.dtype.is_float:
            return False
        return self._carry(name, index, _Carry(kind, both_open and not self.forbid_weak), first, last)

    def _carry(self, name: str, index: int, carry: _Carry, first: object, last: object = None) -> bool:
        if self.plan.get(name, {}).get(index) == carry or not trees.can_coerce(self.cx, first, carry.kind):
            return False
        self.retypings[name, index] += 1
        if self.retypings[name, index] > _MAX_RETYPINGS:
            raise Mismatch(Value(self.plan[name][index].kind), last)
        self.plan.setdefault(name, {})[index] = carry
        return True

    def _emit(self, iteration: _Iteration, bounds: tuple[Integer, Integer | None, Integer]) -> None:
        cx, frame, region = self.cx, self.cx.frame, iteration.region
        leave = iteration.changes.get(BROKE, False)
        assert is_numeric(leave)
        initial: list[Value] = []
        slots: dict[str, tuple[object, dict[int, int]]] = {}
        with cx.inside(region):
            region.results.append(materialize(cx, leave))
        for name, carries in self.plan.items():
            before, after = trees.leaves(cx, frame[name]), iteration.changes[name]
            ends = trees.leaves(cx, iteration.entered[name] if after is POISON else after)
            slots[name] = frame[name], {i: len(initial) + n for n, i in enumerate(carries)}
            initial += [trees.coerce(cx, before[i], carry.kind) for i, carry in carries.items()]  # type: ignore[arg-type]
            with cx.inside(region):
                region.results += [trees.coerce(cx, ends[i], x.kind) for i, x in carries.items()]  # type: ignore[arg-type]
        outcome = self._outcome(iteration, endless=bounds[1] is None)
        local = region.local_values()
        for name, value in outcome.items():
            if name not in slots:
                slots[name] = self._export(name, value, region, local, initial)
        start, stop, step = (None if bound is None else materialize(cx, bound) for bound in bounds)
        assert start and step
        results = cx.emit(Loop(start, stop, step, tuple(initial), region, span=cx.span)).results
        for result, argument in zip(results, region.arguments[1:]):
            result.name = argument.name
            if argument in cx.literal_choices:
                cx.literal_choices[result] = cx.literal_choices[argument]
            if cx.carry.depth and argument in cx.carry.weak:
                cx.carry.weak.add(result)
        for name, (value, positions) in slots.items():
            value = self._replaced(value, {i: results[at] for i, at in positions.items()}) if positions else value
            frame[name] = POISON if iteration.changes.get(name) is POISON else value
        frame.update(dict.fromkeys(FLAGS, frame[RETURNED]))

    def _outcome(self, iteration: _Iteration, endless: bool) -> dict[str, object]:
        """The values that the last iteration leaves in the variables that are not carried."""
        outcome: dict[str, object] = {}
        for name, after in iteration.changes.items():
            before = self.cx.frame[name]
            if name == RETURNED and after is not False:
                only_way_out = endless and identical(after, iteration.changes.get(BROKE))
                if only_way_out or (after is True and self.always_runs):
                    outcome[name] = True
                else:
                    with self.cx.inside(iteration.region):
                        outcome[name] = materialize(self.cx, after)  # type: ignore[arg-type]
            elif name == RESULT or after is POISON or isinstance(after, DeferredError):
                outcome[name] = after
            elif name in FLAGS or not (isinstance(before, (Absent, DeferredError)) or name in self.conflicts):
                continue
            elif self.always_runs or after is NOTHING:
                outcome[name] = after
            elif before is NOTHING:
                message = f"`{name}` is assigned only in a loop, which may not run at all"
                help = "give it a value before the loop"
                outcome[name] = DeferredError(Code.MAYBE_UNSET, message, (self.label,), help)
            else:
                outcome[name] = self.conflicts.get(name, before)
        return outcome

    def _export(
        self, name: str, value: object, region: Region, local: set[Value], initial: list[Value]
    ) -> tuple[object, dict[int, int]]:
        """Makes a loop result of a value that is defined only in the body. Its initial value is a zero, never read."""
        cx, positions = self.cx, {}
        if ref := trees.local_memory(cx, value, local):
            message = f"this is a view of `{ref.name}`, which was made in a loop and ends with it"
            error = DeferredError(Code.MERGE, message, (self.label,), "make the buffer before the loop")
            if name == RESULT:
                raise cx.error(error.code, message, help=error.help)
            return error, {}
        for i, leaf in enumerate(trees.leaves(cx, value)):
            if isinstance(leaf, Value) and (leaf in local or name == RETURNED):
                positions[i] = len(initial)
                initial.append(zero(cx, type_of(leaf)))
                region.arguments.append(Value(leaf.type, name if name.isidentifier() else None))
                region.results.append(leaf)
                if leaf in cx.literal_choices:
                    cx.literal_choices[region.arguments[-1]] = cx.literal_choices[leaf]
        return value, positions
