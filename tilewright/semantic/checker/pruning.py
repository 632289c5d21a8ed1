"""Dead code elimination after checking: removes unused results of control flow, and unused scalar arithmetic.

Every variable that a branch assigns is merged, whether or not it is read later. Such a merge must not stay, as it would
tie the layouts of tiles that the user never brought together. The user's own ops on tiles all stay, to be checked.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TypeVar

from tilewright.semantic.ir.core import Op, Region, Value
from tilewright.semantic.ir.ops import Constant, If, Loop
from tilewright.semantic.ir.traits import ControlFlow

_T = TypeVar("_T")


def prune(body: Region) -> None:
    _sweep(body, _live_values(body))


def _is_disposable(op: Op) -> bool:
    return isinstance(op, Constant) or (op.is_pure_scalar and not op.regions)


def _live_values(body: Region) -> set[Value]:
    needs: dict[Value, Sequence[Value]] = {}
    roots: list[Value] = []
    for op in body.walk():
        if isinstance(op, ControlFlow):
            for tied in op.ties():
                needs[tied[-1]] = tied[:-1]
            roots += op.controls
            if isinstance(op, Loop):
                needs |= {argument: [result] for argument, result in zip(op.body.arguments[1:], op.results)}
        elif _is_disposable(op):
            needs |= dict.fromkeys(op.results, op.operands)
        else:
            roots += [*op.operands, *(value for region in op.regions for value in region.results)]
    live: set[Value] = set()
    while roots:
        if (value := roots.pop()) not in live:
            live.add(value)
            roots += needs.get(value, ())
    return live


def _sweep(region: Region, live: set[Value]) -> None:
    region.ops = [op for op in region.ops if not _is_disposable(op) or not live.isdisjoint(op.results)]
    for op in region.ops:
        for inner in op.regions:
            _sweep(inner, live)
        if isinstance(op, ControlFlow):
            _drop_results(op, [result in live for result in op.results])
    region.ops = [op for op in region.ops if not (isinstance(op, If) and _is_empty(op))]


def _is_empty(op: If) -> bool:
    return not (op.results or op.then.ops or op.otherwise.ops)


def _drop_results(op: ControlFlow, kept: list[bool]) -> None:
    def remaining(items: Iterable[_T]) -> list[_T]:
        return [item for item, keep in zip(items, kept) if keep]

    op.results = remaining(op.results)
    if isinstance(op, Loop):
        op.initial = tuple(remaining(op.initial))
        op.body.arguments[1:], op.body.results[1:] = remaining(op.body.arguments[1:]), remaining(op.body.results[1:])
    else:
        for inner in op.regions:
            inner.results = remaining(inner.results)
