"""The op that puts the elements along an axis in order."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from tilewright.layouts.conversion import SCRATCH_BYTES
from tilewright.layouts.memory import CHUNK_BYTES
from tilewright.layouts.reduction import Gathering
from tilewright.layouts.registers import RegisterLayout
from tilewright.layouts.shapes import coordinate_bits, is_extent, log2, with_item
from tilewright.layouts.sorting import Mailboxes, Network, Passes, plan_network, plan_scratch, spans_lanes
from tilewright.semantic.ir import traits
from tilewright.semantic.ir.core import Value, op
from tilewright.semantic.ir.dtypes import I32
from tilewright.semantic.ir.layout_rules import Known, Option, RuleContext, Ruled
from tilewright.semantic.ir.types import Tile, Type
from tilewright.targets import Target

if TYPE_CHECKING:
    from tilewright.semantic.ir.algebra import Algebra

_CODING_COST = 8
"""The instructions that turn an element into an item, or back."""


@op("sort", pure=True, portable=True)
class Sort(Ruled, traits.CrossesThreads, traits.Differentiable):
    """The first `count` elements of a stable sort along the axis, and with `indices`, their positions in `x`.

    NaNs are equal to each other and greater than all else, and the two zeros are equal. Values keep their bits.
    """

    x: Value
    axis: int
    count: int
    descending: bool
    indices: bool

    def result_types(self) -> Sequence[Type]:
        shape = with_item(self.x.shape, self.axis, self.count)
        return [Tile(self.x.dtype, shape), *[Tile(I32, shape)] * self.indices]

    def verify(self) -> None:
        assert 0 <= self.axis < len(self.x.shape) and not self.x.dtype.is_fp8
        assert is_extent(self.count) and self.count <= self.x.shape[self.axis]

    @property
    def is_whole(self) -> bool:
        return self.count == self.x.shape[self.axis]

    @property
    def shows_ties(self) -> bool:
        """Whether the order of equal elements matters. Equal floats may differ in their bits."""
        return self.indices or self.x.dtype.is_float

    @property
    def position_bits(self) -> int:
        return (self.x.shape[self.axis] - 1).bit_length()

    def item_words(self, with_position: bool) -> int:
        """The 32-bit words that hold an element's key, its position, and the sign of a float."""
        return -(-(self.x.dtype.bits + self.position_bits * with_position + self.x.dtype.is_float) // 32)

    def network(self, layout: RegisterLayout) -> tuple[Network, bool]:
        """The cheapest network for `x` in this layout, and whether its items have positions."""
        plans = [(plan_network(layout, self.axis, self.count, self.item_words(self.shows_ties)), self.shows_ties)]
        if not self.is_whole and spans_lanes(layout, self.axis):
            plans.append((plan_network(layout, self.axis, self.count, self.item_words(True), True), True))
        return min(plans, key=lambda plan: plan[0].cost)

    def scratch(self, layout: RegisterLayout, budget_bytes: int, target: Target) -> Mailboxes | Passes:
        network, with_position = self.network(layout)
        words = self.item_words(with_position)
        return plan_scratch(network, layout.shape, self.axis, words, budget_bytes, target.shared_bytes)

    def options(self, known: Known, context: RuleContext) -> list[Option]:
        layouts = [layout.as_permutation() for layout in (known if self.is_whole else known[:1]) if layout]
        options = []
        for layout in dict.fromkeys(layouts or self._offers(context)):
            network, _ = self.network(layout)
            plan = self.scratch(layout, SCRATCH_BYTES, context.target)
            cost = (plan if isinstance(plan, Passes) else network).cost
            cost += _CODING_COST * (layout.size + network.result.size)
            options.append(Option((layout, *[network.result] * len(self.results)), cost))
        return sorted(options, key=lambda option: 0 if layouts else option.cost)

    def _offers(self, context: RuleContext) -> list[RegisterLayout]:
        """Layouts whose warps take different rows as far as there are any, with vectors along the axis for loads."""
        shape, warps, lanes = self.x.shape, context.warps, context.target.lanes
        along = coordinate_bits(shape, [self.axis])
        across = [bit for bit in coordinate_bits(shape) if bit not in along]
        split = max(0, len(across) - log2(warps))
        vector = min(
            max(0, log2(CHUNK_BYTES // self.x.dtype.bytes)), max(0, len(along) + len(across) - log2(warps * lanes))
        )
        offers = []
        for bits in ([*along[vector:], *across[:split]], [*across[:split], *along[::-1]]):
            in_warp = [*bits[: log2(lanes)], *[(0,) * len(shape)] * log2(lanes)][: log2(lanes)]
            rest = [bit for bit in along[::-1] if bit not in in_warp]
            offers.append(RegisterLayout.spread(shape, [*sorted(in_warp), *across[split:], *rest], warps, lanes))
        return [*offers, context.default_layout(shape)]

    def leads(self, port: int) -> bool:
        return port == 0 or self.is_whole

    def fixes(self, port: int) -> bool:
        return self.is_whole

    def gatherings(self, layout: RegisterLayout) -> Sequence[Gathering | None]:
        """It converts no layout. `scratch` plans what it needs of shared memory."""
        return ()

    def derivative(self, d: Value, b: Algebra) -> traits.Gradients:
        """A whole sort is undone by the order of its positions."""
        _, order = b.emit(replace(self, indices=True))
        if not self.is_whole:
            return [b.scatter_add(d, order, self.axis, self.x.shape[self.axis])]
        _, places = b.emit(Sort(order, self.axis, self.count, False, True, span=self.span))
        return [b.gather(d, places, self.axis)]
