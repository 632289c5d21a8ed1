"""Decides which multiplies join an addition in one fused multiply-add. The emitter follows this.

A softmax counts on `t - max(t)` being exactly 0 for the greatest `t`. With `t = s * c`, a fused multiply-subtract gives
the rounding error of `t` instead, and past 10^8 the exponential of that is 0 or infinite. So a multiply is not fused if
its rounded value is used as well. Nor is a sum with a maximum or a minimum in it, or the last difference before an
exponential, whose maximum may come from another kernel.

That would leave three instructions in `exp(s * c - m)` before the exponential itself. Where `s` is an MMA's result,
they fold into one, `exp2(fma(s, c * log2(e), -m * log2(e)))`, in each thread whose `m` are at most `FOLD_LIMIT` in
size. Any other thread takes the difference first.
"""

from __future__ import annotations

from collections.abc import Callable

from tilewright.lang.records import record
from tilewright.lowering.remarks import Remark, Rewrite
from tilewright.semantic.ir import ops, traits
from tilewright.semantic.ir.core import Op, Region, Value, reachable
from tilewright.semantic.ir.dataflow import Users, dependencies, users_in
from tilewright.semantic.ir.dtypes import F32
from tilewright.semantic.ir.formulas import DIRECTED_CASTS, Formula
from tilewright.semantic.ir.ops.values import constant_of, formula_of

FOLD_LIMIT = 256.0
"""For offsets up to this size, the folded form's rounding changes the exponential by less than 2^-14 of it."""
EXPONENTIALS = (Formula.EXP, Formula.EXP2)
_SUMS = (Formula.ADD, Formula.SUB)
_EXTREMES = (Formula.MAXIMUM, Formula.MINIMUM)
_Sources = dict[Value, list[Value]]


@record
class Fold:
    """The argument of an exponential, as `x * factor - offset`."""

    x: Value
    factor: Value | None
    """A scalar, or None for 1."""
    offset: Value


@record
class Fusion:
    unfused: frozenset[Op]
    """The multiplies and additions that must be rounded separately."""
    folds: dict[Op, Fold]


def plan_fusion(body: Region, remarks: list[Remark]) -> Fusion:
    """The program's layouts must already be inferred."""
    users, sources = users_in(body), dependencies(body)
    passing = (type(None), ops.Elementwise, traits.ControlFlow)
    elementwise = {value: inputs for value, inputs in sources.items() if isinstance(value.producer, passing)}

    def uses(value: Value) -> list[Op | None]:
        """The users of a value, looking through the ops that only rearrange elements."""
        return [
            x for user in users[value] for x in (uses(user.result) if isinstance(user, traits.Rearranges) else [user])
        ]

    def comes_from_an_mma(value: Value) -> bool:
        return any(isinstance(x.producer, (ops.WgmmaWait, ops.TmemLoad)) for x in reachable([value], elementwise))

    unfused, folds = set[Op](), dict[Op, Fold]()
    for op in body.walk():
        if not (isinstance(op, ops.Elementwise) and op.dtype.is_float):
            continue
        if op.formula is Formula.MUL and not all(formula_of(user) in _SUMS for user in uses(op.result)):
            unfused.add(op)
        if op.formula in _SUMS and _takes_an_extreme(op, sources):
            unfused.add(op)
        if op.formula in EXPONENTIALS:
            unfused.update(_last_differences(op.inputs[0], sources))
            if op.dtype is F32 and comes_from_an_mma(op.inputs[0]) and (fold := _fold(op, users, remarks)):
                folds[op] = fold
    return Fusion(frozenset(unfused), folds)


def _reaching(wanted: list[Value], sources: _Sources, passes: Callable[[Op], bool]) -> set[Op]:
    """Walks back from these floats, through rearrangements, control flow and what `passes`, to the first other ops."""
    found, seen = set[Op](), set[Value]()
    while wanted:
        if (value := wanted.pop()) in seen or not value.dtype.is_float:
            continue
        seen.add(value)
        if (op := value.producer) is None or isinstance(op, (traits.Rearranges, traits.ControlFlow)) or passes(op):
            wanted += sources.get(value, ())
        else:
            found.add(op)
    return found


def _last_differences(argument: Value, sources: _Sources) -> set[Op]:
    """The last subtractions before an exponential. Their input, the logit, must round as it does elsewhere."""

    def passes(op: Op) -> bool:
        return isinstance(op, ops.Elementwise) and op.formula not in EXPONENTIALS and not _is_difference(op)

    return set(filter(_is_difference, _reaching([argument], sources, passes)))


def _takes_an_extreme(op: Op, sources: _Sources) -> bool:
    """Whether an operand is the greatest or least of some values, perhaps scaled."""

    def passes(inner: Op) -> bool:
        clamps = formula_of(inner) in _EXTREMES and any(constant_of(x) is not None for x in inner.operands)
        return clamps or formula_of(inner) in (Formula.MUL, Formula.NEG, Formula.WHERE, Formula.CAST, *DIRECTED_CASTS)

    found = _reaching(list(op.operands), sources, passes)
    found |= {inner for each in found if isinstance(each, traits.Combines) for inner in each.combiner.ops}
    return any(formula_of(inner) in _EXTREMES for inner in found)


def _is_difference(op: Op) -> bool:
    return formula_of(op) is Formula.SUB or (formula_of(op) is Formula.ADD and any(map(_is_negated, op.operands)))


def _is_negated(value: Value) -> bool:
    while isinstance(value.producer, traits.Rearranges):
        value = value.producer.x
    return formula_of(value.producer) is Formula.NEG


def _fold(op: ops.Elementwise, users: Users, remarks: list[Remark]) -> Fold | None:
    if not (isinstance(difference := op.inputs[0].producer, ops.Elementwise) and difference.formula is Formula.SUB):
        return None
    (x, offset), factor = difference.inputs, None
    if formula_of(product := x.producer) is Formula.MUL and product and users[x] == [difference]:
        scalar, tile = sorted(product.operands, key=lambda value: value.is_tile)
        x, factor = (tile, scalar) if scalar.is_scalar else (x, None)
    saved_each = (op.formula is Formula.EXP) + (factor is not None)
    if not (saved_each and x.is_tile and op.result.layout):
        return None
    shared = offset.producer.x if isinstance(offset.producer, ops.Broadcast) else offset
    # Each distinct offset in a thread costs a comparison and a multiply.
    if saved_each * op.result.layout.size <= 2 * (shared.layout.size if shared.layout else 1):
        remarks.append(Remark(op.span, "the exponent is not folded: too few elements of a thread share an offset"))
        return None
    text = f"the exponent is one fused multiply-add, where what it subtracts is at most {FOLD_LIMIT:g} in size"
    remarks.append(Remark(op.span, text, Rewrite.FOLDED_EXP))
    return Fold(x, factor, offset)
