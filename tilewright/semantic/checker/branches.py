"""Run-time branches, and the merging of what their two sides assign.

    if n < 0:
        return 0
    rest

sets the hidden variables `$stopped` and `$result` on one side, which merge like any others. `$stopped` comes out as
`n < 0`, so `rest` is checked under a guard: a second branch, on `not $stopped`.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace

from tilewright.lang.codes import Code
from tilewright.lang.diagnostics import Label
from tilewright.lang.source import Span
from tilewright.semantic.checker import trees
from tilewright.semantic.checker.arithmetic import apply, negated, select
from tilewright.semantic.checker.context import FLAGS, RESULT, RETURNED, STOPPED, Context, Poisoned
from tilewright.semantic.checker.conversions import adopt, is_untyped, zero
from tilewright.semantic.checker.trees import Mismatch
from tilewright.semantic.checker.values import (
    NOTHING,
    POISON,
    Absent,
    Numeric,
    Unusable,
    identical,
    is_literal,
    is_numeric,
)
from tilewright.semantic.ir.core import Region, Value
from tilewright.semantic.ir.dtypes import BOOL
from tilewright.semantic.ir.formulas import Formula
from tilewright.semantic.ir.ops import If
from tilewright.semantic.ir.types import Tile

_MOST_SPECULATED_OPS = 24
_SIDES = ("on one path", "on the other")


@dataclass
class _Side:
    region: Region
    changes: dict[str, object]
    value: object
    assigned_at: dict[str, Span]
    local: set[Value]


@dataclass(eq=False)
class _Slot:
    """One result of the branch. A side that has nothing to give is never looked at."""

    kind: Tile
    leaves: tuple[Numeric | None, Numeric | None]
    value: Numeric = field(init=False)


def branch(cx: Context, condition: Value, then: Callable[[], object], otherwise: Callable[[], object]) -> object:
    """Checks both sides, merges their assignments, and returns the merge of what they return."""
    join = _Join(cx, condition, (_check_side(cx, then), _check_side(cx, otherwise)))
    first, second = join.sides
    merged = {name: join.variable(name) for name in {**first.changes, **second.changes}}
    try:
        value = join.merge(first.value, second.value)
    except Mismatch as mismatch:
        fault = mismatch.unusable("this", _SIDES)
        raise cx.error(fault.code, fault.message, help=fault.help) from None
    join.emit()
    for name, tree in merged.items():
        cx.frame[name] = found = join.resolve(tree)
        if isinstance(found, Value) and found.name is None and name.isidentifier():
            found.name = name
    return join.resolve(value)


def guard(cx: Context, body: Callable[[], None]) -> None:
    """Checks code that runs only if no `break`, `continue` or `return` came first."""
    frame, stopped = cx.frame, cx.frame[STOPPED]
    if stopped is False:
        body()
    if not isinstance(stopped, Value):
        return

    def going() -> None:
        frame.update({**dict.fromkeys(FLAGS, False), RESULT: NOTHING})
        body()

    def skipping() -> None:
        frame.update({flag: True for flag in FLAGS if frame[flag] is stopped})

    condition = negated(cx, stopped)
    assert isinstance(condition, Value)
    branch(cx, condition, going, skipping)


def _check_side(cx: Context, side: Callable[[], object]) -> _Side:
    with cx.inside(Region()) as region, cx.frame.trial() as changes:
        value = side()
    places = {name: cx.frame.assigned_at[name] for name in changes if name in cx.frame.assigned_at}
    return _Side(region, changes, value, places, trees.defined_in(region))


class _Join:
    def __init__(self, cx: Context, condition: Value, sides: tuple[_Side, _Side]) -> None:
        self.cx, self.condition, self.sides = cx, condition, sides
        self.slots: dict[Hashable, _Slot] = {}

    def _on_each_side(self, name: str) -> list[object]:
        return [side.changes.get(name, self.cx.frame[name]) for side in self.sides]

    def variable(self, name: str) -> object:
        frame, values = self.cx.frame, self._on_each_side(name)
        if name == RESULT and any(value is NOTHING for value in values):
            return self._result(self._from_one_side(name, values, int(values[0] is NOTHING)))
        going = [i for i, flag in enumerate(self._on_each_side(STOPPED)) if flag is not True]
        one_goes_on = len(going) == 1 and name.isidentifier() and name not in frame.lasting
        if one_goes_on and self._on_each_side(RETURNED)[1 - going[0]] is True:
            return self._from_one_side(name, values, going[0])
        merged = self._from_both_sides(name, values)
        if one_goes_on and isinstance(merged, Unusable):
            frame.partial[name] = merged
            return self._from_one_side(name, values, going[0])
        return self._result(merged) if name == RESULT else merged

    def _result(self, merged: object) -> object:
        """What a function returns is always read, so a fault in it is reported at once."""
        if not isinstance(merged, Unusable):
            return merged
        fault = self.cx.error(merged.code, merged.message, related=merged.related, help=merged.help).diagnostics[0]
        if span := self.cx.frame.assigned_at.get(RESULT):
            fault = replace(fault, primary=Label(span), related=tuple(x for x in fault.related if x.span != span))
        self.cx.diagnostics.append(fault)
        return POISON

    def _from_both_sides(self, name: str, values: list[object]) -> object:
        for value in values:
            if value is POISON or isinstance(value, Unusable):
                return POISON if any(x is POISON for x in values) else value
        places = dict.fromkeys(side.assigned_at[name] for side in self.sides if name in side.assigned_at)
        related = tuple(Label(span, "returned here" if name == RESULT else "assigned here") for span in places)
        if any(value is NOTHING for value in values):
            if values[0] is values[1]:
                return NOTHING
            help = "give it a value before the `if`, or on every path"
            return Unusable(Code.MAYBE_UNSET, f"`{name}` is assigned on only some paths", related, help)
        try:
            return self.merge(*values)
        except Mismatch as mismatch:
            return mismatch.unusable(_called(name), _SIDES, related)

    def _from_one_side(self, name: str, values: list[object], index: int) -> object:
        value, side = values[index], self.sides[index]
        if name not in side.changes or isinstance(value, (Absent, Unusable)):
            return value
        if place := trees.local_memory(self.cx, value, side.local):
            message = f"{_called(name)} is a view of `{place.name}`, which was made in a branch and ends with it"
            return Unusable(Code.MERGE, message, help="make the buffer before the branch")
        found = []
        for leaf in trees.leaves(self.cx, value):
            if isinstance(leaf, Value) and leaf in side.local:
                leaf = self._slot(Tile(leaf.dtype, leaf.shape), (None, leaf) if index else (leaf, None))
            found.append(leaf)
        return trees.with_leaves(value, iter(found))

    def merge(self, a: object, b: object) -> object:
        """The two as one tree, with a slot for each leaf that differs."""
        if a is b:
            return a
        if a is POISON or b is POISON:
            raise Poisoned
        found = []
        for x, y in trees.paired_leaves(self.cx, a, b):
            if identical(x, y):
                found.append(x)
            elif isinstance(x, bool) and isinstance(y, bool):
                found.append(self._slot(Tile(BOOL), (x, y)))
            else:
                kind = trees.merged_type(self.cx, x, y)
                assert is_numeric(x) and is_numeric(y)
                found.append(self._slot(kind, (x, y)))
        return trees.with_leaves(a, iter(found))

    def _slot(self, kind: Tile, leaves: tuple[Numeric | None, Numeric | None]) -> _Slot:
        key = tuple(leaf if isinstance(leaf, Value) else repr(leaf) for leaf in leaves)
        return self.slots.setdefault(key, _Slot(kind, leaves))

    def resolve(self, tree: object) -> object:
        if not self.slots:
            return tree
        found = trees.leaves(self.cx, tree)
        return trees.with_leaves(tree, (leaf.value if isinstance(leaf, _Slot) else leaf for leaf in found))

    def emit(self) -> None:
        """Scalar arithmetic is harmless where it is not needed, so a short branch of only that becomes a `where`."""
        cx, ops = self.cx, [op for side in self.sides for op in side.region.ops]
        flat = cx.in_combiner or len(ops) <= _MOST_SPECULATED_OPS
        flat = flat and all(op.pure and all(x.is_scalar for x in (*op.operands, *op.results)) for op in ops)
        flat = flat and not any(slot.kind.shape for slot in self.slots.values())
        if flat:
            cx.region.ops += ops
        selected = [slot for slot in self.slots.values() if flat or all(isinstance(x, bool) for x in slot.leaves)]
        passed = [slot for slot in self.slots.values() if not (flat or all(isinstance(x, bool) for x in slot.leaves))]
        if not flat:
            for i, side in enumerate(self.sides):
                with cx.inside(side.region):
                    for slot in passed:
                        leaf = slot.leaves[i]
                        side.region.results.append(
                            zero(cx, slot.kind) if leaf is None else trees.become(cx, leaf, slot.kind)
                        )
            op = cx.emit(If(self.condition, self.sides[0].region, self.sides[1].region, span=cx.span))
            for slot, result in zip(passed, op.results):
                slot.value = result
        for slot in selected:
            slot.value = self._select(slot)
        for slot in self.slots.values():
            self._note_openness(slot)

    def _select(self, slot: _Slot) -> Numeric:
        cx, (a, b) = self.cx, slot.leaves
        if a is None or b is None:
            return a if b is None else b  # type: ignore[return-value]
        if slot.kind.dtype is BOOL and (isinstance(a, bool) or isinstance(b, bool)):
            a, b = adopt(cx, a, BOOL), adopt(cx, b, BOOL)
            known, other, when = (a, b, True) if isinstance(a, bool) else (b, a, False)
            condition = self.condition if known == when else negated(cx, self.condition)
            return apply(cx, Formula.OR if known else Formula.AND, condition, other)
        return select(cx, self.condition, trees.become(cx, a, slot.kind), trees.become(cx, b, slot.kind))

    def _note_openness(self, slot: _Slot) -> None:
        cx, given = self.cx, [leaf for leaf in slot.leaves if leaf is not None]
        if not isinstance(slot.value, Value) or not all(trees.is_open(cx, leaf) for leaf in given):
            return
        if any(isinstance(leaf, Value) and is_untyped(cx, leaf) for leaf in given):
            cx.probe.weak.add(slot.value)
        else:
            cx.probe.weak.discard(slot.value)
            groups = [(x,) if is_literal(x) else cx.choices[x] for x in given]  # type: ignore[index]
            cx.choices[slot.value] = tuple(dict.fromkeys(number for group in groups for number in group))


def _called(name: str) -> str:
    return "the result" if name == RESULT else f"`{name}`"
