"""Ops that combine or exchange the elements along an axis."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from tilewright.layouts.conversion import SHUFFLE_COST
from tilewright.layouts.reduction import Gathering, Holder, kept_together, plan_butterfly, plan_reduction, plan_scan
from tilewright.layouts.registers import RegisterLayout
from tilewright.layouts.shapes import Shape, coordinate_bits, is_power_of_two, linear_part, with_item, without
from tilewright.semantic.ir import traits
from tilewright.semantic.ir.core import Op, Region, Value, clone_region, op, types_of
from tilewright.semantic.ir.dtypes import BOOL, I32, I64
from tilewright.semantic.ir.formulas import Formula
from tilewright.semantic.ir.layout_rules import Known, Option, Propagates, RuleContext, Ruled
from tilewright.semantic.ir.ops.values import one_formula
from tilewright.semantic.ir.scan_gradients import scan_gradients
from tilewright.semantic.ir.types import Tile, Type

if TYPE_CHECKING:
    from tilewright.semantic.ir.algebra import Algebra

_WARPS_COST = 32
_LANES_IN_A_LINE = 3
"""Eight lanes with 16 bytes each cover a cache line, so the others can move at no cost to a load."""


@op("reduce", pure=True, portable=True)
class Reduce(Ruled, traits.Combines, traits.CrossesThreads, traits.Differentiable):
    """Combines tiles of one shape along an axis, in any grouping and any order.

    The combiner has only pure ops without regions.
    """

    shorthands = {Formula.ADD: "sum", Formula.MAXIMUM: "max", Formula.MINIMUM: "min"}
    inputs: tuple[Value, ...]
    axis: int
    combiner: Region

    def result_types(self) -> Sequence[Type]:
        return [Tile(x.dtype, without(x.shape, self.axis)) for x in self.inputs]

    def verify(self) -> None:
        _verify_combiner(self.inputs, self.axis, self.combiner)

    def options(self, known: Known, context: RuleContext) -> list[Option]:
        count, shape = len(self.inputs), self.inputs[0].shape
        layouts = [layout.as_permutation() for layout in known[:count] if layout]
        for result in filter(None, known[count:]):
            spare = coordinate_bits(shape, [self.axis])[::-1]
            threads = [(*basis[: self.axis], 0, *basis[self.axis :]) for basis in result.as_permutation().threads]
            if self.axis == len(shape) - 1 and len(spare) > sum(not any(b) for b in threads):
                spare.pop()  # A thread keeps pairs of neighbours, as `ldmatrix` gives them.
            threads = [b if any(b) or not spare else spare.pop() for b in threads]
            layouts.append(RegisterLayout.from_threads(shape, threads, result.lanes))
        options = []
        for layout in layouts or [context.default_layout(shape)]:
            result = layout.reduced(self.axis).canonical()
            cost = count * _crossing_cost(layout, self.axis, result.size)
            options.append(Option((layout,) * count + (result,) * (len(known) - count), cost))
        return options

    def variants(self, port: int, layout: RegisterLayout) -> Iterable[RegisterLayout]:
        return _kept_together(layout, self.axis) if port < len(self.inputs) else ()

    def leads(self, port: int) -> bool:
        return port < len(self.inputs)

    def fixes(self, port: int) -> bool:
        return port < len(self.inputs)

    def gatherings(self, layout: RegisterLayout) -> Sequence[Gathering | None]:
        return [plan_reduction(layout, self.axis).gathering]

    def pull_back(self, grads: traits.Gradients, b: Algebra) -> traits.Gradients:
        """Equal extremes share the gradient evenly. Any other combiner is taken as the last element of its scan."""
        x, formula, axis = self.inputs[0], one_formula(self.combiner), self.axis
        spread = [d and b.expand(d, axis) for d in grads]
        if formula is Formula.ADD and spread[0]:
            return [b.broadcast(spread[0], x.shape)]
        if formula in (Formula.MAXIMUM, Formula.MINIMUM) and spread[0]:
            # The extreme is found here again, since one from another kernel could differ in its last bit.
            extreme = b.expand(b.reduce(formula, x, axis), axis)
            loses = b.apply(Formula.LT if formula is Formula.MAXIMUM else Formula.GT, x, extreme)
            ties = b.reduce(Formula.ADD, b.where(loses, b.constant(0, spread[0].dtype), 1), axis)
            return [b.where(loses, 0, b.apply(Formula.DIV_BROADCAST, spread[0], b.expand(ties, axis)))]
        is_last = b.apply(Formula.EQ, b.positions(x.shape, axis), x.shape[axis] - 1)
        at_end = [d and b.broadcast(b.where(is_last, d, 0), x.shape) for d in spread]
        running = b.emit(Scan(self.inputs, axis, False, clone_region(self.combiner, {}), span=self.span))
        return scan_gradients(b, self, False, running, at_end)


class _AlongAxis(Propagates):
    """All ports share one layout, in the form that `RegisterLayout.as_permutation` gives."""

    axis: int

    def options(self, known: Known, context: RuleContext) -> list[Option]:
        layouts = [layout.as_permutation() for layout in known if layout] or [
            context.default_layout(self.results[0].shape)
        ]
        return [Option((layout,) * len(known), self.cost(layout)) for layout in layouts]

    def cost(self, layout: RegisterLayout) -> int:
        return _crossing_cost(layout, self.axis, layout.size)


@op("scan", pure=True, portable=True)
class Scan(_AlongAxis, traits.Combines, traits.CrossesThreads, traits.Differentiable):
    """Inclusive, in any grouping. The combiner is as `Reduce`'s; its first operand comes earlier in the scan."""

    shorthands = {Formula.ADD: "cumsum"}
    inputs: tuple[Value, ...]
    axis: int
    reverse: bool
    combiner: Region

    def result_types(self) -> Sequence[Type]:
        return types_of(self.inputs)

    def verify(self) -> None:
        _verify_combiner(self.inputs, self.axis, self.combiner)

    def gatherings(self, layout: RegisterLayout) -> Sequence[Gathering | None]:
        return [level.gathering for level in plan_scan(layout, self.axis)]

    def variants(self, port: int, layout: RegisterLayout) -> Iterable[RegisterLayout]:
        return _kept_together(layout, self.axis)

    def cost(self, layout: RegisterLayout) -> int:
        total = 0
        for level in plan_scan(layout, self.axis):
            if level.holder is Holder.LANES:
                total += level.layout.size * SHUFFLE_COST * (len(level.thread_bits) + 2)
            else:
                total += level.layout.size * (level.run + 1 if level.gathering else 1)
                total += _WARPS_COST * bool(level.gathering)
        return total * len(self.inputs)

    def pull_back(self, grads: traits.Gradients, b: Algebra) -> traits.Gradients:
        return scan_gradients(b, self, self.reverse, self.results, grads)


@op("swap", pure=True, portable=True)
class Swap(_AlongAxis, traits.CrossesThreads, traits.Differentiable):
    """Position `i` along the axis takes the element at `i ^ step`. `step` is a bit of its linear part."""

    x: Value
    axis: int
    step: int

    def result_types(self) -> Sequence[Type]:
        return [self.x.type]

    def verify(self) -> None:
        assert is_power_of_two(self.step) and self.step < linear_part(self.x.shape[self.axis])

    def gatherings(self, layout: RegisterLayout) -> Sequence[Gathering | None]:
        return [plan_butterfly(layout, self.axis, self.step).gathering]

    def derivative(self, d: Value, b: Algebra) -> traits.Gradients:
        return b.emit(Swap(d, self.axis, self.step, span=self.span))


@op("gather", pure=True, portable=True)
class Gather(traits.Differentiable):
    """As NumPy's `take_along_axis`, with an `i64` index. An index outside the axis gives 0."""

    x: Value
    index: Value
    axis: int

    def result_types(self) -> Sequence[Type]:
        return [Tile(self.x.dtype, self.index.shape)]

    def verify(self) -> None:
        assert self.index.dtype is I64
        assert with_item(self.x.shape, self.axis, 0) == with_item(self.index.shape, self.axis, 0)

    def derivative(self, d: Value, b: Algebra) -> traits.Gradients:
        return [b.scatter_add(d, self.index, self.axis, self.x.shape[self.axis])]


@op("histogram", pure=True, portable=True)
class Histogram(Op):
    """How many elements of an `i64` tile equal each of 0 to `bins - 1`, as `i32`. Other values count nowhere."""

    x: Value
    bins: int
    mask: Value | None = None

    def result_types(self) -> Sequence[Type]:
        return [Tile(I32, (self.bins,))]

    def verify(self) -> None:
        assert self.x.is_tile and self.x.dtype is I64
        assert self.mask is None or self.mask.type == Tile(BOOL, self.x.shape)


def _verify_combiner(inputs: Sequence[Value], axis: int, combiner: Region) -> None:
    shapes: set[Shape] = {x.shape for x in inputs}
    scalars = [Tile(x.dtype) for x in inputs]
    assert len(shapes) == 1 and 0 <= axis < len(shapes.pop())
    assert types_of(combiner.arguments) == 2 * scalars and types_of(combiner.results) == scalars
    assert all(inner.is_pure_scalar for inner in combiner.ops)


def _kept_together(layout: RegisterLayout, axis: int) -> Iterable[RegisterLayout]:
    lanes = (len(layout.lane), _LANES_IN_A_LINE) if layout.is_permutation else ()
    return [kept_together(layout, axis, fixed) for fixed in lanes]


def _crossing_cost(layout: RegisterLayout, axis: int, values: int) -> int:
    crossing = [i for i, basis in enumerate(layout.threads) if basis[axis]]
    crosses_warps = any(i >= len(layout.lane) for i in crossing)
    return layout.size + values * SHUFFLE_COST * len(crossing) + _WARPS_COST * crosses_warps
