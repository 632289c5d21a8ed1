"""Ops that move elements along an axis, and leave their operand in the layout that it has."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from tilewright.layouts.conversion import SHUFFLE_COST
from tilewright.layouts.moves import AxisLayout, Leg, Message, plan_move
from tilewright.layouts.reduction import Gathering
from tilewright.layouts.registers import RegisterLayout
from tilewright.layouts.shapes import coordinate_bits, without
from tilewright.semantic.ir import traits
from tilewright.semantic.ir.core import Value, op
from tilewright.semantic.ir.dtypes import I32, I64
from tilewright.semantic.ir.formulas import Formula
from tilewright.semantic.ir.layout_rules import Known, Option, Propagates, RuleContext, Ruled
from tilewright.semantic.ir.ops.values import constant_of
from tilewright.semantic.ir.types import Tile, Type

if TYPE_CHECKING:
    from tilewright.semantic.ir.algebra import Algebra

_RELAY_COST = 2
_BARRIER_COST = 32
_FEW_REGISTERS = 32


class Relays(traits.CrossesThreads):
    """It sends other warps just the elements that they need, and converts no layout."""

    x: Value
    axis: int

    def messages(self, layout: RegisterLayout) -> Sequence[Message]:
        """What crosses warps, where `x` has this layout."""
        raise NotImplementedError

    def gatherings(self, layout: RegisterLayout) -> Sequence[Gathering | None]:
        return ()

    def relay_cost(self, layout: RegisterLayout) -> int:
        registers = sum(message.registers for message in self.messages(layout))
        return registers and _BARRIER_COST + registers * _RELAY_COST


@op("pick", pure=True, portable=True)
class Pick(Ruled, Relays, traits.Rearranges, traits.Differentiable):
    """The elements at one position along an axis, without that axis. `index` is an `i64` scalar inside the axis."""

    x: Value
    index: Value
    axis: int

    def result_types(self) -> Sequence[Type]:
        return [Tile(self.x.dtype, without(self.x.shape, self.axis))]

    def verify(self) -> None:
        assert self.index.type == Tile(I64) and 0 <= self.axis < len(self.x.shape)

    def options(self, known: Known, context: RuleContext) -> list[Option]:
        sources = [layout.as_permutation() for layout in known[:1] if layout]
        sources += [source for layout in known[1:] if layout for source in self._sources_of(layout)]
        return [self._option(source) for source in sources or [context.default_layout(self.x.shape)]]

    def _sources_of(self, result: RegisterLayout) -> list[RegisterLayout]:
        """Threads that hold replicas of the result share out the axis, or each has all of it if that is little."""
        spare = coordinate_bits(self.x.shape, [self.axis])[::-1]
        threads = [(*basis[: self.axis], 0, *basis[self.axis :]) for basis in result.as_permutation().threads]
        shared_out = [basis if any(basis) or not spare else spare.pop() for basis in threads]
        whole, spread = (RegisterLayout.from_threads(self.x.shape, x, result.lanes) for x in (threads, shared_out))
        return [whole, spread] if whole != spread and whole.size <= _FEW_REGISTERS else [spread]

    def _option(self, source: RegisterLayout) -> Option:
        result = source.reduced(self.axis).canonical()
        selects = source.size - result.size if constant_of(self.index) is None else 0
        shuffles = result.size * any(basis[self.axis] for basis in source.lane)
        cost = selects + (self.relay_cost(source) or shuffles * SHUFFLE_COST)
        return Option((source, result)[: len(self.ports)], cost)

    def leads(self, port: int) -> bool:
        return port == 0

    def messages(self, layout: RegisterLayout) -> Sequence[Message]:
        along = AxisLayout(layout, self.axis)
        return [Message(len(along.registers[0]), along.threads_across)] if along.by_warps else []

    def derivative(self, d: Value, b: Algebra) -> traits.Gradients:
        is_picked = b.apply(Formula.EQ, b.positions(self.x.shape, self.axis), b.cast(self.index, I32))
        return [b.broadcast(b.where(is_picked, b.expand(d, self.axis), 0), self.x.shape)]


class Moves(Propagates, Relays):
    """Position `i` along the axis takes the element at `direction * i + offset`. All ports share one layout."""

    @property
    def direction(self) -> int:
        raise NotImplementedError

    @property
    def offset(self) -> int:
        raise NotImplementedError

    def result_types(self) -> Sequence[Type]:
        return [self.x.type]

    def legs(self, layout: RegisterLayout) -> Sequence[Leg]:
        return plan_move(AxisLayout(layout, self.axis), self.direction, self.offset)

    def messages(self, layout: RegisterLayout) -> Sequence[Message]:
        return [leg.message for leg in self.legs(layout) if leg.message]

    def options(self, known: Known, context: RuleContext) -> list[Option]:
        layouts = [layout.as_permutation() for layout in known if layout] or [context.default_layout(self.x.shape)]
        return [Option((layout,) * len(known), self._cost(layout)) for layout in layouts]

    def _cost(self, layout: RegisterLayout) -> int:
        shuffled = {register for leg in self.legs(layout) if leg.across_lanes for register in leg.sources}
        return len(shuffled) * SHUFFLE_COST + self.relay_cost(layout)


@op("flip", pure=True, portable=True)
class Flip(Moves, traits.Rearranges, traits.Differentiable):
    """Reverses an axis."""

    x: Value
    axis: int

    def verify(self) -> None:
        assert 0 <= self.axis < len(self.x.shape)

    @property
    def direction(self) -> int:
        return -1

    @property
    def offset(self) -> int:
        return self.x.shape[self.axis] - 1

    def derivative(self, d: Value, b: Algebra) -> traits.Gradients:
        return b.emit(Flip(d, self.axis, span=self.span))


@op("shift", pure=True, portable=True)
class Shift(Moves, traits.Differentiable):
    """Moves each element `by` positions up an axis. Those left empty take `fill`, a scalar or a tile like `x`."""

    x: Value
    by: int
    axis: int
    fill: Value

    def verify(self) -> None:
        assert 0 <= self.axis < len(self.x.shape) and 0 < abs(self.by) < self.x.shape[self.axis]
        assert self.fill.type in (self.x.type, Tile(self.x.dtype))

    @property
    def direction(self) -> int:
        return 1

    @property
    def offset(self) -> int:
        return -self.by

    def derivative(self, d: Value, b: Algebra) -> traits.Gradients:
        at, extent = b.positions(d.shape, self.axis), d.shape[self.axis]
        is_filled = b.apply(Formula.LT, at, self.by) if self.by > 0 else b.apply(Formula.GE, at, extent + self.by)
        return [b.shift(d, -self.by, self.axis, b.constant(0, d.dtype)), b.where(is_filled, d, 0)]
