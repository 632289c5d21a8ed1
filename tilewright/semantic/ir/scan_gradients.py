"""The derivative of a scan with any combiner, which is a linear scan in the other direction.

With `y[i] = f(y[i - 1], x[i])`, the whole gradient of `y[i]` is `g[i] = dy[i] + A[i + 1] g[i + 1]`, where `A` is the
transposed Jacobian of `f` in its first operand. Such affine maps compose associatively.
"""

from __future__ import annotations

from itertools import product
from typing import TYPE_CHECKING

from tilewright.semantic.ir.core import Value, reachable
from tilewright.semantic.ir.formulas import Formula
from tilewright.semantic.ir.traits import Combines, Gradients

if TYPE_CHECKING:
    from tilewright.semantic.ir.algebra import Algebra

_Matrix = dict[tuple[int, int], Value]
"""By row and column, the entries that may not be zero."""


def scan_gradients(b: Algebra, op: Combines, reverse: bool, running: list[Value], grads: Gradients) -> Gradients:
    """The gradients of the op's inputs, from those of the `running` results."""
    count, axis, shape, step = len(running), op.axis, running[0].shape, -1 if reverse else 1
    if shape[axis] == 1:
        return grads
    operands = [*(b.shift(y, step, axis, x) for y, x in zip(running, op.inputs)), *op.inputs]
    floats = [at for at, x in enumerate(running) if x.dtype.is_float]
    dtype = max((b.widened(running[at]).dtype for at in floats), key=lambda dtype: dtype.bits)
    matrix = _Matrix()
    for column in floats:
        seeds = [b.constant(1, b.widened(x).dtype, shape) if at == column else None for at, x in enumerate(running)]
        for row, slope in enumerate(b.pull_through(op.combiner, operands, seeds)[:count]):
            if slope:
                matrix[row, column] = b.broadcast(b.cast(slope, dtype), shape)
    feeds = {column: [row for row, other in matrix if other == column] for column in floats}
    live = sorted(reachable((at for at, d in enumerate(grads) if d), feeds))
    given = {at: b.cast(grads[at] or b.constant(0, dtype, shape), dtype) for at in live}
    paths = [(row, column) for column in live for row in sorted(reachable(feeds[column], feeds))]
    matrix = {place: matrix.get(place) or b.constant(0, dtype, shape) for place in paths}
    whole = _linear_scan(b, matrix, given, axis, step)
    totals = [b.cast(whole[at], b.widened(x).dtype) if at in whole else None for at, x in enumerate(running)]
    is_first = b.apply(Formula.EQ, b.positions(shape, axis), shape[axis] - 1 if reverse else 0)
    later = b.pull_through(op.combiner, operands, totals)[count:]
    return [
        own if own is rest else b.where(is_first, own or 0, b.broadcast(rest, shape) if rest else 0)
        for own, rest in zip(totals, later)
    ]


def _linear_scan(b: Algebra, matrix: _Matrix, given: dict[int, Value], axis: int, step: int) -> dict[int, Value]:
    is_diagonal = matrix.keys() == {(at, at) for at in given}
    if is_diagonal and all(b.number(x) == 1 for x in matrix.values()):
        return {at: b.scan([d], axis, step > 0, lambda b, x, y: [b.add(x, y)])[0] for at, d in given.items()}
    # Equal entries of a diagonal matrix have equal products, and so share a tile.
    keys: dict[tuple[int, int], object] = {place: x if is_diagonal else place for place, x in matrix.items()}
    entries = {keys[place]: b.shift(x, -step, axis, b.constant(0, x.dtype)) for place, x in matrix.items()}

    def compose(b: Algebra, *scalars: Value) -> list[Value]:
        first, second = (dict(zip([*entries, *given], scalars[at:])) for at in (0, len(scalars) // 2))
        products, sums = dict[object, Value](), {at: second[at] for at in given}
        for (row, inner), (other, column) in product(matrix, repeat=2):
            if inner == other:
                term, key = b.mul(second[keys[row, inner]], first[keys[inner, column]]), keys[row, column]
                products[key] = b.add(products[key], term) if key in products and not is_diagonal else term
        for row, column in matrix:
            sums[row] = b.add(sums[row], b.times(first[column], second[keys[row, column]]))
        return [*(products.get(key) or b.constant(0, scalars[0].dtype) for key in entries), *sums.values()]

    found = b.scan([*entries.values(), *given.values()], axis, step > 0, compose)
    return dict(zip(given, found[len(entries) :]))
