"""The ops that make, compute, rearrange and reduce tiles."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from tilewright.layouts.shapes import without
from tilewright.lowering.backends.ascend import shapes
from tilewright.lowering.backends.ascend.casts import cast, widened
from tilewright.lowering.backends.ascend.context import Context, emit
from tilewright.lowering.backends.ascend.formulas import apply
from tilewright.lowering.backends.ascend.vector_unit import through_vector_unit
from tilewright.lowering.backends.ascend.writer import Term, Unsupported, alike, type_of
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Value
from tilewright.semantic.ir.dtypes import BOOL, F32, U64
from tilewright.semantic.ir.formulas import Formula
from tilewright.semantic.ir.ops.values import one_formula

_OF_BOOLS = {Formula.OR: Formula.MAXIMUM, Formula.AND: Formula.MINIMUM}


@emit.register
def _constant(op: ops.Constant, context: Context) -> list[Term]:
    return [context.out.constant(op.value, op.type.dtype).spread(op.type.shape)]


@emit.register
def _arange(op: ops.Arange, context: Context) -> list[Term]:
    return [shapes.arange(context.out, op.extent)]


@emit.register
def _position(op: ops.Position, context: Context) -> list[Term]:
    if (op.quantity, op.axis) not in context.positions:
        raise Unsupported(f"`{op.quantity.value}`")
    return [cast(context.positions[op.quantity, op.axis], op.result.dtype)]


@emit.register
def _assume(op: ops.Assume, context: Context) -> list[Term]:
    return []


@emit.register
def _elementwise(op: ops.Elementwise, context: Context) -> list[Term]:
    inputs = [context[x] for x in op.inputs]
    return alike(apply(op.formula, inputs, op.dtype), max(inputs, key=lambda x: len(x.shape)))[:1]


@emit.register
def _broadcast(op: ops.Broadcast, context: Context) -> list[Term]:
    x = context[op.x]
    return [shapes.broadcast(through_vector_unit(x) if prod(x.shape) == 1 else x, op.shape)]


@emit.register
def _reshape(op: ops.Reshape, context: Context) -> list[Term]:
    x = context[op.x]
    is_a_line = len(x.shape) == 1 and op.shape
    return [shapes.reshaped(x if is_a_line else through_vector_unit(x), op.shape)]


@emit.register
def _permute(op: ops.Permute, context: Context) -> list[Term]:
    return [shapes.permuted(context[op.x], op.order)]


@emit.register
def _slice(op: ops.Slice, context: Context) -> list[Term]:
    return [cast(shapes.sliced(_sliceable(op.x, context), op.starts, op.shape), op.x.dtype)]


@emit.register
def _pick(op: ops.Pick, context: Context) -> list[Term]:
    part = shapes.sliced_along(_sliceable(op.x, context), op.axis, context[op.index], 1)
    return [cast(shapes.reshaped(part, op.result.shape), op.x.dtype)]


@emit.register
def _concat(op: ops.Concat, context: Context) -> list[Term]:
    return [cast(shapes.joined([_sliceable(x, context) for x in op.parts], op.axis, op.result.shape), op.result.dtype)]


def _sliceable(value: Value, context: Context) -> Term:
    context.has_offsets = True
    return through_vector_unit(_in_whole_words(context[value]))


def _in_whole_words(x: Term) -> Term:
    """The vendor's compiler loses the offset of a slice of bits, and fails on some slices of bytes."""
    return widened(x) if x.dtype.bytes == 1 else x


@emit.register
def _reduce(op: ops.Reduce, context: Context) -> list[Term]:
    """The vendor's compiler takes a `linalg.reduce` for the last op of its body, so only one-op bodies get one."""
    x, formula = context[op.inputs[0]], one_formula(op.combiner)
    formula = _OF_BOOLS.get(formula, formula) if formula and x.dtype is BOOL else formula
    if formula is Formula.ADD or (formula in (Formula.MAXIMUM, Formula.MINIMUM) and x.dtype is not U64):
        return [apply(Formula.CAST, [_named_reduction(widened(x), op.axis, formula)], x.dtype)]
    halved = _halved(op, [cast(_sliceable(x, context), x.dtype) for x in op.inputs], context)
    return [shapes.reshaped(x, without(x.shape, op.axis)) for x in halved]


def _named_reduction(x: Term, axis: int, formula: Formula) -> Term:
    out, shape, scalar = x.out, without(x.shape, axis), type_of(x.dtype)
    least, most = (-float("inf"), float("inf")) if x.dtype is F32 else x.dtype.limits
    on_integers, on_floats, identity = {
        Formula.ADD: ("addi", "addf", -0.0),
        Formula.MAXIMUM: ("maxsi", "maximumf", least),
        Formula.MINIMUM: ("minsi", "minimumf", most),
    }[formula]
    kind = type_of(x.dtype, shape) if shape else f"tensor<{scalar}>"
    empty = out.define(f"tensor.empty() : {kind}")
    start = out.define(f"linalg.fill ins({x.like(identity).typed}) outs({empty} : {kind}) -> {kind}")
    name = on_floats if x.dtype is F32 else on_integers
    body = f"(%a: {scalar}, %b: {scalar}) {{ %r = arith.{name} %a, %b : {scalar}  linalg.yield %r : {scalar} }}"
    found = out.term(
        f"linalg.reduce ins({x.typed}) outs({start} : {kind}) dimensions = [{axis}] {body}", x.dtype, shape
    )
    return found if shape else out.term(f"tensor.extract {found}[] : {kind}", x.dtype)


def _halved(op: ops.Reduce, tiles: Sequence[Term], context: Context) -> Sequence[Term]:
    """Applies the combiner to whole halves of the tiles, until the axis has one element."""

    def part(start: int, size: int) -> list[Term]:
        return [cast(shapes.sliced_along(_in_whole_words(x), op.axis, start, size), x.dtype) for x in tiles]

    def combined(left: Sequence[Term], right: Sequence[Term]) -> list[Term]:
        return [x.spread(left[0].shape) for x in context.run(op.combiner, [*left, *right])]

    if (extent := tiles[0].shape[op.axis]) == 1:
        return tiles
    half = extent // 2
    found = _halved(op, combined(part(0, half), part(half, half)), context)
    return combined(found, part(extent - 1, 1)) if extent % 2 else found
