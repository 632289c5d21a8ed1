"""Branches and loops of the emitted code."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from mlir import ir
from mlir.dialects import scf

from tilewright.lowering.backends.common.scalars import Int, Scalar

Arm = Callable[[], Sequence[Scalar] | None]


def branch(condition: Int, then: Arm, otherwise: Arm | None = None, types: Sequence[ir.Type] = ()) -> list[Scalar]:
    if condition.known is not None:
        taken = then if condition.known else otherwise
        return list(taken and taken() or ())
    op = scf.IfOp(condition.value, list(types), has_else=otherwise is not None)
    for region, arm in zip(op.regions, (then, otherwise)):
        if arm:
            with ir.InsertionPoint(region.blocks[0]):
                scf.yield_(list(arm() or ()))
    return list(op.results)


def repeat(
    go: Int, initial: Sequence[Scalar], body: Callable[[list[Scalar]], tuple[Int, Sequence[Scalar]]]
) -> list[Scalar]:
    """Emits a `while` loop. `go` is the first condition; the body returns the next one and the carried values."""
    types = [x.type for x in initial]
    op = scf.WhileOp(types, [first := go.value, *initial])
    with ir.InsertionPoint(before := op.before.blocks.append(first.type, *types)):
        scf.condition(before.arguments[0], list(before.arguments)[1:])
    with ir.InsertionPoint(after := op.after.blocks.append(*types)):
        again, following = body(list(after.arguments))
        scf.yield_([again.value, *following])
    return list(op.results)


def has_next(counter: Int, step: Int, stop: Int, up: Int) -> Int:
    """Whether a loop has another iteration. The next counter might wrap, but the distance to the end cannot."""
    return up.choose(step, step.like(0) - step).less(up.choose(stop - counter, counter - stop), signed=False)
