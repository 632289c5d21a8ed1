"""Reductions and swaps, by the plans from `layouts.reduction`.

An item is one element of each input, and a row is the items in all of a thread's registers.
"""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.lang.records import record
from tilewright.layouts.reduction import Butterfly, Gathering, plan_butterfly, plan_reduction
from tilewright.layouts.registers import RegisterLayout
from tilewright.layouts.shapes import unit, with_item, xor
from tilewright.lowering.backends.common.context import GpuContext, emits
from tilewright.lowering.backends.common.conversions import convert, shuffled
from tilewright.lowering.backends.common.formulas import only_formula
from tilewright.lowering.backends.common.scalars import FALSE, TRUE, Int, Registers, Scalar
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Region
from tilewright.semantic.ir.dtypes import BOOL, I32, U32, DType
from tilewright.semantic.ir.formulas import Formula

Item = tuple[Scalar, ...]
_COMMUTING = (Formula.ADD, Formula.MUL, Formula.MAXIMUM, Formula.MINIMUM, Formula.AND, Formula.OR, Formula.XOR)


@record
class Rows:
    dtypes: Sequence[DType]
    context: GpuContext

    def shuffled(self, row: Sequence[Item], lane: Int, butterfly: bool = False) -> list[Item]:
        inputs = zip(zip(*row), self.dtypes)
        return list(zip(*(shuffled(x, dtype, lane, self.context.isa, butterfly) for x, dtype in inputs)))

    def across_lanes(self, row: Sequence[Item], mask: int) -> list[Item]:
        return self.shuffled(row, Int(mask), butterfly=True)

    def gathered(self, row: Sequence[Item], gathering: Gathering) -> list[Item]:
        source, destination = gathering.source, gathering.destination
        return list(zip(*(convert(x, source, destination, d, self.context) for x, d in zip(zip(*row), self.dtypes))))

    def pairs(
        self, row: Sequence[Item], layout: RegisterLayout, axis: int, butterfly: Butterfly
    ) -> list[tuple[Item, Item]]:
        """For each register, the lower and the upper of the pair that its element is in."""
        bit = unit(len(layout.shape), axis, butterfly.step)
        if butterfly.thread_bit is not None and butterfly.gathering is None:
            upper, others = self.is_upper(butterfly, 0), self.across_lanes(row, 1 << butterfly.thread_bit)
            return [(select(upper, other, own), select(upper, own, other)) for own, other in zip(row, others)]
        both = butterfly.gathering.destination if butterfly.gathering else layout
        row = self.gathered(row, butterfly.gathering) if butterfly.gathering else row
        lowers = [with_item(at, axis, at[axis] & ~butterfly.step) for at in layout.held]
        return [(row[both.register_at[at]], row[both.register_at[xor(at, bit)]]) for at in lowers]

    def is_upper(self, butterfly: Butterfly, position: int) -> Int:
        if butterfly.thread_bit is None:
            return TRUE if position & butterfly.step else FALSE
        return (self.context.role.thread & 1 << butterfly.thread_bit).differs(0)


def select(condition: Int, then: Item, otherwise: Item) -> Item:
    return tuple(condition.select(x, y) for x, y in zip(then, otherwise))


def combine(combiner: Region, first: Item, second: Item, context: GpuContext, alike: bool = False) -> Item:
    """With `alike`, nothing fuses into a multiply-add, so threads that combine the same two items get the same bits."""
    outer, context.may_fuse = context.may_fuse, context.may_fuse and not alike
    result = tuple(context.apply(combiner, [*first, *second]))
    context.may_fuse = outer
    return result


def _over_whole_warp(op: ops.Reduce, row: Sequence[Item], context: GpuContext) -> list[Item] | None:
    """None unless the target has one instruction for it."""
    dtype, found = op.inputs[0].dtype, list[Item]()
    if len(op.inputs) > 1 or dtype not in (I32, U32, BOOL):
        return None
    for (x,) in row:
        if (word := context.isa.reduce_warp(only_formula(op.combiner), Int.of(x), dtype is I32)) is None:
            return None
        found.append((word.to(dtype.bits).value,))
    return found


@emits(ops.Reduce)
def _reduce(op: ops.Reduce, context: GpuContext) -> list[Registers]:
    rows, layout = Rows([x.dtype for x in op.inputs], context), context.layout(op.inputs[0])
    row: list[Item] = list(zip(*(context[x] for x in op.inputs)))

    def tree(items: Sequence[Item]) -> Item:
        half = len(items) // 2
        return combine(op.combiner, tree(items[:half]), tree(items[half:]), context) if half else items[0]

    plan = plan_reduction(layout, op.axis)
    row = [tree([row[register] for register in group]) for group in plan.groups]
    at_once = _over_whole_warp(op, row, context) if 1 << len(plan.lane_masks) == layout.lanes else None
    row = at_once or row
    for mask in () if at_once else plan.lane_masks:
        upper = FALSE if only_formula(op.combiner) in _COMMUTING else (context.role.thread & mask).differs(0)
        pairs = [(select(upper, b, a), select(upper, a, b)) for a, b in zip(row, rows.across_lanes(row, mask))]
        row = [combine(op.combiner, *pair, context, alike=True) for pair in pairs]
    if plan.gathering:
        row = rows.gathered(row, plan.gathering)
        row = [tree([row[i] for i in group]) for group in plan_reduction(plan.gathering.destination, op.axis).groups]
    return list(map(list, zip(*row)))


@emits(ops.Swap)
def _swap(op: ops.Swap, context: GpuContext) -> list[Registers]:
    rows, layout, row = Rows([op.x.dtype], context), context.layout(op.x), [(x,) for x in context[op.x]]
    butterfly = plan_butterfly(layout, op.axis, op.step)
    if butterfly.thread_bit is not None and butterfly.gathering is None:
        return [[x for (x,) in rows.across_lanes(row, 1 << butterfly.thread_bit)]]
    pairs = zip(layout.held, rows.pairs(row, layout, op.axis, butterfly))
    return [[rows.is_upper(butterfly, at[op.axis]).select(lower, upper) for at, ((lower,), (upper,)) in pairs]]
