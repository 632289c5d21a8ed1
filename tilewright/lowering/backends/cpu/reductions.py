"""Reductions, scans and histograms."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from mlir.dialects import arith

from tilewright.layouts.shapes import without
from tilewright.lowering.backends.common.flow import branch
from tilewright.lowering.backends.common.formulas import compare, only_formula
from tilewright.lowering.backends.common.scalars import TRUE, Int, Scalar
from tilewright.lowering.backends.cpu.context import Context, emits
from tilewright.lowering.backends.cpu.numbers import bitcast, bits_of, constant
from tilewright.lowering.backends.cpu.tiles import ZERO, At, Nest, Tile, assign, count, generate, put, uniform, visit
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.dtypes import F32, F64, I32
from tilewright.semantic.ir.formulas import Formula

Row = Callable[[Nest, Int], list[Scalar]]
"""Reads each input's element at one position along the reduced or scanned axis."""


def _row(tiles: Sequence[Tile], axis: int, at: At) -> Row:
    return lambda nest, position: [nest.read(tile, (*at[:axis], position, *at[axis:])) for tile in tiles]


@emits(ops.Reduce)
def _reduce(op: ops.Reduce, context: Context) -> Sequence[Tile]:
    """The innermost loop runs along the last axis, whether that is reduced or kept."""
    tiles, shape = [context[x] for x in op.inputs], op.inputs[0].shape
    if len(shape) == 1:
        return [uniform(x, tile.dtype) for x, tile in zip(_fold(op, Nest(), _row(tiles, 0, ()), context), tiles)]
    totals = [context.allocate(x.dtype, x.shape) for x in op.results]
    if max(shape[op.axis + 1 :], default=1) == 1:
        generate(totals, lambda nest, at: _fold(op, nest, _row(tiles, op.axis, at), context))
        return totals

    def take_in(position: Int, _: object) -> None:
        def combined(nest: Nest, at: At) -> list[Scalar]:
            so_far = [nest.read(total, at) for total in totals]
            return context.call(op.combiner, [*so_far, *_row(tiles, op.axis, at)(nest, position)])

        generate(totals, combined)

    generate(totals, lambda nest, at: _row(tiles, op.axis, at)(nest, ZERO))
    count(1, shape[op.axis], take_in)
    return totals


def _fold(op: ops.Reduce, nest: Nest, row: Row, context: Context) -> list[Scalar]:
    """Float sums, maxima and minima are written in forms that LLVM may reassociate, and so vectorize."""
    dtype, extent, formula = op.inputs[0].dtype, op.inputs[0].shape[op.axis], only_formula(op.combiner)
    if dtype in (F32, F64) and formula in (Formula.MAXIMUM, Formula.MINIMUM):
        return [_extreme(lambda i: row(nest.inner(), i)[0], extent, formula is Formula.MAXIMUM, constant(0, dtype))]
    if dtype in (F32, F64) and formula is Formula.ADD:

        def add(position: Int, total: list[Scalar]) -> list[Scalar]:
            return [arith.addf(*total, *row(nest.inner(), position), fastmath=arith.FastMathFlags.reassoc)]

        return count(0, extent, add, [constant(-0.0, dtype)])
    return count(1, extent, lambda i, x: context.call(op.combiner, [*x, *row(nest.inner(), i)]), row(nest, ZERO))


def _extreme(element: Callable[[Int], Scalar], extent: int, greatest: bool, example: Scalar) -> Scalar:
    """A float maximum or minimum, taken in one instruction on integer keys that sort as the floats do, NaN winning."""
    bits = example.type.width
    largest = (1 << bits - 1) - 1
    best, worst = (Int(x, bits) for x in ((largest, ~largest) if greatest else (~largest, largest)))

    def ordered(word: Int) -> Int:
        return word ^ Int.of(arith.shrsi(word.value, word.like(bits - 1).value)) & largest

    def keep(position: Int, kept: list[Scalar]) -> list[Scalar]:
        x = element(position)
        key = compare("UNO", x, x).choose(best, ordered(bits_of(x)))
        return [(arith.maxsi if greatest else arith.minsi)(kept[0], key.value)]

    return bitcast(ordered(Int.of(count(0, extent, keep, [worst.value])[0])).value, example.type)


@emits(ops.Scan)
def _scan(op: ops.Scan, context: Context) -> Sequence[Tile]:
    tiles, shape = [context[x] for x in op.inputs], op.inputs[0].shape
    results = [context.allocate(x.dtype, shape) for x in op.results]

    def line(nest: Nest, at: At) -> None:
        def advance(step: Int, so_far: list[Scalar]) -> list[Scalar]:
            position = step.like(shape[op.axis] - 1) - step if op.reverse else step
            found = _row(tiles, op.axis, at)(nest.inner(), position)
            found = context.call(op.combiner, [*so_far, *found]) if so_far else found
            for x, result in zip(found, results):
                put(x, result, (*at[: op.axis], position, *at[op.axis :]))
            return found

        count(1, shape[op.axis], advance, advance(ZERO, []))

    visit(without(shape, op.axis), line)
    return results


@emits(ops.Histogram)
def _histogram(op: ops.Histogram, context: Context) -> list[Tile]:
    assign(counts := context.allocate(I32, (op.bins,)), uniform(constant(0, I32), I32))

    def each(nest: Nest, at: At) -> None:
        x = Int.of(nest.read(context[op.x], at))
        wanted = x.less(op.bins, signed=False) & (Int.of(nest.read(context[op.mask], at)) if op.mask else TRUE)
        branch(wanted, lambda: put((Int.of(Nest().read(counts, (x,))) + 1).value, counts, (x,)))

    visit(op.x.shape, each)
    return [counts]
