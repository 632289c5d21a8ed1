"""Dead code elimination after checking: removes unused results of control flow, and unused scalar arithmetic.

Every variable that a branch assigns is merged, whether or not it is read later. Such a merge must not stay, as it would
tie the layouts of tiles that the user never brought together. The user's own ops on tiles all stay, to be checked.
"""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.semantic.ir.core import Op, Region, Value, reachable
from tilewright.semantic.ir.ops import Constant, If, Loop
from tilewright.semantic.ir.traits import ControlFlow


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
    return reachable(roots, needs)


def _sweep(region: Region, live: set[Value]) -> None:
    region.ops = [op for op in region.ops if not _is_disposable(op) or not live.isdisjoint(op.results)]
    for op in region.ops:
        for inner in op.regions:
            _sweep(inner, live)
        if isinstance(op, ControlFlow):
            op.keep_results([result in live for result in op.results])
    region.ops = [op for op in region.ops if not (isinstance(op, If) and _is_empty(op))]


def _is_empty(op: If) -> bool:
    return not (op.results or op.then.ops or op.otherwise.ops)
