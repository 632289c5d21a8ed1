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
    DeferredError,
    Numeric,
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


@dataclass(eq=False, repr=False)
class _Phi:
    """One result of the `If`, like a phi node. A leaf is None where that side's value is never read."""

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
        error = mismatch.deferred("this", _SIDES)
        raise cx.error(error.code, error.message, help=error.help) from None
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

    def continuing() -> None:
        frame.update({**dict.fromkeys(FLAGS, False), RESULT: NOTHING})
        body()

    def skipping() -> None:
        frame.update({flag: True for flag in FLAGS if frame[flag] is stopped})

    condition = negated(cx, stopped)
    assert isinstance(condition, Value)
    branch(cx, condition, continuing, skipping)


def _check_side(cx: Context, side: Callable[[], object]) -> _Side:
    with cx.inside(Region()) as region, cx.frame.trial() as changes:
        value = side()
    locations = {name: cx.frame.assigned_at[name] for name in changes if name in cx.frame.assigned_at}
    return _Side(region, changes, value, locations, region.local_values())


class _Join:
    def __init__(self, cx: Context, condition: Value, sides: tuple[_Side, _Side]) -> None:
        self.cx, self.condition, self.sides = cx, condition, sides
        self.phis: dict[Hashable, _Phi] = {}

    def _on_each_side(self, name: str) -> list[object]:
        return [side.changes.get(name, self.cx.frame[name]) for side in self.sides]

    def variable(self, name: str) -> object:
        frame, values = self.cx.frame, self._on_each_side(name)
        if name == RESULT and any(value is NOTHING for value in values):
            return self._result(self._from_one_side(name, values, int(values[0] is NOTHING)))
        continuing = [i for i, flag in enumerate(self._on_each_side(STOPPED)) if flag is not True]
        one_goes_on = len(continuing) == 1 and name.isidentifier() and name not in frame.mutable
        if one_goes_on and self._on_each_side(RETURNED)[1 - continuing[0]] is True:
            return self._from_one_side(name, values, continuing[0])
        merged = self._from_both_sides(name, values)
        if one_goes_on and isinstance(merged, DeferredError):
            frame.partial[name] = merged
            return self._from_one_side(name, values, continuing[0])
        return self._result(merged) if name == RESULT else merged

    def _result(self, merged: object) -> object:
        """A function's result is always read, so a deferred error in it is reported at once."""
        if not isinstance(merged, DeferredError):
            return merged
        error = self.cx.error(merged.code, merged.message, related=merged.related, help=merged.help).diagnostics[0]
        if span := self.cx.frame.assigned_at.get(RESULT):
            error = replace(error, primary=Label(span), related=tuple(x for x in error.related if x.span != span))
        self.cx.diagnostics.append(error)
        return POISON

    def _from_both_sides(self, name: str, values: list[object]) -> object:
        for value in values:
            if value is POISON or isinstance(value, DeferredError):
                return POISON if any(x is POISON for x in values) else value
        locations = dict.fromkeys(side.assigned_at[name] for side in self.sides if name in side.assigned_at)
        related = tuple(Label(span, "returned here" if name == RESULT else "assigned here") for span in locations)
        if any(value is NOTHING for value in values):
            if values[0] is values[1]:
                return NOTHING
            help = "give it a value before the `if`, or on every path"
            return DeferredError(Code.MAYBE_UNSET, f"`{name}` is assigned on only some paths", related, help)
        try:
            return self.merge(*values)
        except Mismatch as mismatch:
            return mismatch.deferred(_display_name(name), _SIDES, related)

    def _from_one_side(self, name: str, values: list[object], index: int) -> object:
        value, side = values[index], self.sides[index]
        if name not in side.changes or isinstance(value, (Absent, DeferredError)):
            return value
        if ref := trees.local_memory(self.cx, value, side.local):
            message = f"{_display_name(name)} is a view of `{ref.name}`, which was made in a branch and ends with it"
            return DeferredError(Code.MERGE, message, help="make the buffer before the branch")
        found = []
        for leaf in trees.leaves(self.cx, value):
            if isinstance(leaf, Value) and leaf in side.local:
                leaf = self._phi(Tile(leaf.dtype, leaf.shape), (None, leaf) if index else (leaf, None))
            found.append(leaf)
        return trees.with_leaves(value, iter(found))

    def merge(self, a: object, b: object) -> object:
        """Merges two values into one tree, with a `_Phi` for each leaf that differs."""
        if a is b:
            return a
        if a is POISON or b is POISON:
            raise Poisoned
        found = []
        for x, y in trees.paired_leaves(self.cx, a, b):
            if identical(x, y):
                found.append(x)
            elif isinstance(x, bool) and isinstance(y, bool):
                found.append(self._phi(Tile(BOOL), (x, y)))
            else:
                kind = trees.merged_type(self.cx, x, y)
                assert is_numeric(x) and is_numeric(y)
                found.append(self._phi(kind, (x, y)))
        return trees.with_leaves(a, iter(found))

    def _phi(self, kind: Tile, leaves: tuple[Numeric | None, Numeric | None]) -> _Phi:
        key = tuple(leaf if isinstance(leaf, Value) else repr(leaf) for leaf in leaves)
        return self.phis.setdefault(key, _Phi(kind, leaves))

    def resolve(self, tree: object) -> object:
        if not self.phis:
            return tree
        found = trees.leaves(self.cx, tree)
        return trees.with_leaves(tree, (leaf.value if isinstance(leaf, _Phi) else leaf for leaf in found))

    def emit(self) -> None:
        """Emits the `If`. A short branch of pure scalar ops is speculated instead, and its results become selects."""
        cx, ops = self.cx, [op for side in self.sides for op in side.region.ops]
        speculate = cx.in_combiner or len(ops) <= _MOST_SPECULATED_OPS
        speculate = speculate and all(op.is_pure_scalar for op in ops)
        speculate = speculate and not any(phi.kind.shape for phi in self.phis.values())
        if speculate:
            cx.region.ops += ops
        selected = [phi for phi in self.phis.values() if speculate or all(isinstance(x, bool) for x in phi.leaves)]
        passed = [phi for phi in self.phis.values() if phi not in selected]
        if not speculate:
            for i, side in enumerate(self.sides):
                with cx.inside(side.region):
                    for phi in passed:
                        leaf = phi.leaves[i]
                        side.region.results.append(
                            zero(cx, phi.kind) if leaf is None else trees.coerce(cx, leaf, phi.kind)
                        )
            op = cx.emit(If(self.condition, self.sides[0].region, self.sides[1].region, span=cx.span))
            for phi, result in zip(passed, op.results):
                phi.value = result
        for phi in selected:
            phi.value = self._select(phi)
        for phi in self.phis.values():
            self._track_untyped(phi)

    def _select(self, phi: _Phi) -> Numeric:
        cx, (a, b) = self.cx, phi.leaves
        if a is None or b is None:
            return a if b is None else b  # type: ignore[return-value]
        if phi.kind.dtype is BOOL and (isinstance(a, bool) or isinstance(b, bool)):
            a, b = adopt(cx, a, BOOL), adopt(cx, b, BOOL)
            known, other, when = (a, b, True) if isinstance(a, bool) else (b, a, False)
            condition = self.condition if known == when else negated(cx, self.condition)
            return apply(cx, Formula.OR if known else Formula.AND, condition, other)
        return select(cx, self.condition, trees.coerce(cx, a, phi.kind), trees.coerce(cx, b, phi.kind))

    def _track_untyped(self, phi: _Phi) -> None:
        cx, given = self.cx, [leaf for leaf in phi.leaves if leaf is not None]
        if not isinstance(phi.value, Value) or not all(trees.is_open(cx, leaf) for leaf in given):
            return
        if any(isinstance(leaf, Value) and is_untyped(cx, leaf) for leaf in given):
            cx.carry.weak.add(phi.value)
        else:
            cx.carry.weak.discard(phi.value)
            groups = [(x,) if is_literal(x) else cx.literal_choices[x] for x in given]  # type: ignore[index]
            cx.literal_choices[phi.value] = tuple(dict.fromkeys(number for group in groups for number in group))


def _display_name(name: str) -> str:
    return "the result" if name == RESULT else f"`{name}`"
