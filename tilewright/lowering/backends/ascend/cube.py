"""`dot`, on the cube unit. The vendor's compiler takes these forms of it, and gets them wrong without a word:

- Of an operand in a padded buffer, it multiplies only the subview, and leaves the rest of the result unwritten. So such
  an operand is a slice of a wider buffer, through which it does not see.
- It forgets that operands and products have a blocked layout if they are sliced, come out of a branch, are padded at
  the start, or are stored with a stride. So all but plain matrices pass through the vector unit.
- Where a loop carries an accumulator from zeros, it drops them, and overwrites in the first iteration. So the product
  is added separately unless each iteration has it, and the zeros are put back after a loop that did not run.
"""

from __future__ import annotations

from math import prod

from tilewright.lowering.backends.ascend import shapes
from tilewright.lowering.backends.ascend.casts import cast, widened
from tilewright.lowering.backends.ascend.context import Context, emit
from tilewright.lowering.backends.ascend.vector_unit import through_vector_unit
from tilewright.lowering.backends.ascend.writer import Term, Unsupported
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Value
from tilewright.semantic.ir.dtypes import F32, I8, I32
from tilewright.semantic.ir.formulas import Formula, Takes
from tilewright.semantic.ir.ops.values import constant_of, formula_of


def accumulators(loop: ops.Loop, context: Context) -> list[Value]:
    """The carried values that stay in the cube unit: each starts as zeros, and only one `dot` of the body has it."""

    def stays(first: Value, carried: Value, following: Value) -> bool:
        dot = following.producer
        is_own = isinstance(dot, ops.Dot) and dot in loop.body.ops and dot.acc is carried
        alone = context.users[carried] == [dot] and context.users[following] == [None]
        return is_own and alone and constant_of(first) == 0 and carried.dtype.bits == 32 and len(carried.shape) == 2

    return [tie[1] for tie in loop.ties() if stays(*tie[:3])]


def is_only_an_operand(value: Value, context: Context) -> bool:
    """As it is, or transposed. The vendor's compiler may crash on a slice that both units read."""
    return all(
        is_only_an_operand(user.result, context)
        if isinstance(user, ops.Permute)
        else isinstance(user, ops.Dot) and user.acc is not value
        for user in context.users[value]
    )


def _operand(value: Value, context: Context) -> Term:
    """A load has seen to itself. Arithmetic may be folded away, as `x * 1` is, and a function of floats cannot."""
    source = value.producer
    while isinstance(source, ops.Permute) or (source and formula_of(source) is Formula.CAST):
        source = source.operands[0].producer
    formula = formula_of(source)
    is_safe = isinstance(source, ops.Load) or (formula and formula.takes is Takes.FLOAT and formula.arity == 1)
    return context[value] if is_safe else through_vector_unit(context[value])


@emit.register
def _dot(op: ops.Dot, context: Context) -> list[Term]:
    if op.is_scaled:
        raise Unsupported("`dot` with block scales")
    a, b, acc = _operand(op.a, context), _operand(op.b, context), widened(context[op.acc])
    if acc.dtype is not F32 and (a.dtype, b.dtype, op.acc.dtype) != (I8, I8, I32):
        what = f"`dot` of `{a.dtype}` and `{b.dtype}` into `{op.acc.dtype}`"
        raise Unsupported(what, "of integers, it multiplies only `i8` into `i32`")
    if acc.dtype is F32 and (a.dtype is not b.dtype or not a.dtype.is_float):
        a, b = cast(a, F32), cast(b, F32)
    batch, is_carried = (prod(acc.shape[:-2]),) if len(acc.shape) > 2 else (), op.acc in context.accumulators
    a, b = (shapes.reshaped(x, (*batch, *x.shape[-2:])) for x in (a, b))
    start = acc if is_carried else context.out.constant(0, acc.dtype).spread((*batch, *acc.shape[-2:]))
    name = "linalg.batch_matmul" if batch else "linalg.matmul"
    text = f"{name} ins({a}, {b} : {a.type}, {b.type}) outs({start.typed}) -> {start.type}"
    found = shapes.reshaped(context.out.term(text, acc.dtype, start.shape), acc.shape)
    if not is_carried and constant_of(op.acc) != 0:
        found = acc + found
    elif not is_carried and None in context.users[op.result]:  # It leaves a branch or a loop.
        found = through_vector_unit(found)
    return [cast(found, op.acc.dtype)]
