"""The `tcgen05` ops, which one thread issues: MMAs, copies, and the commit that signals their completion.

In one role copy's order, an MMA may follow a copy to its operands, or another MMA into the same accumulator,
with no wait (PTX manual, "Pipelined tcgen05 Instructions"). Anything else must wait for a commit.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress

from tilewright.layouts.instructions.nvidia.descriptors import K_BYTES, MatrixOperand, plan_matrix_operand
from tilewright.layouts.instructions.nvidia.tcgen05 import (
    WIDEST_MMA,
    MmaKind,
    Parts,
    plan_accumulator,
    plan_packed_rows,
    plan_scale_source,
    plan_scales,
    scale_source_layout,
)
from tilewright.layouts.memory import SharedLayout
from tilewright.layouts.shapes import LayoutError, Shape
from tilewright.layouts.shared_access import Window
from tilewright.layouts.tensor_memory import FULL_ROWS, TmemWindow
from tilewright.semantic.ir import traits
from tilewright.semantic.ir.core import Value, op
from tilewright.semantic.ir.dtypes import BF16, BOOL, F8E4M3, F8E5M2, F16, F32, I8, I32, I64, U8, DType
from tilewright.semantic.ir.effects import Access, Completion, Effect, Effectful, Order
from tilewright.semantic.ir.layout_rules import RuleContext, UsesShared, UsesTmem
from tilewright.semantic.ir.ops.asynchronous import verify_barrier
from tilewright.semantic.ir.ops.mma import fits_tensor_cores
from tilewright.semantic.ir.ops.tensor_memory import verify_matrix
from tilewright.semantic.ir.scaling import Scaling
from tilewright.semantic.ir.types import Buffer, Tile
from tilewright.semantic.ir.views import View

_OPERAND_TYPES = {
    F16: ("f16", 0),
    BF16: ("f16", 1),
    F32: ("tf32", 2),
    F8E4M3: ("f8f6f4", 0),
    F8E5M2: ("f8f6f4", 1),
    U8: ("i8", 0),
    I8: ("i8", 1),
}
_ACCUMULATOR_TYPES = {F16: 0, F32: 1, I32: 2}
_E2M1 = 1


def column_step(rows: int, dtype: DType, scaled: bool = False, pair: bool = False) -> int:
    """An MMA's N is a multiple of this. Where releases of the manual differ, this is the stricter."""
    return FULL_ROWS if scaled else 32 if pair else 16 if rows % FULL_ROWS == 0 or dtype.is_integer else 8


class Tcgen05(Effectful, traits.IssuedByOneThread):
    """Asynchronous work on Blackwell's tensor cores."""


def _effect(view: View, access: Access) -> Effect:
    return Effect(view, access, Completion.TCGEN05, async_proxy=not view.in_tmem)


def _verify_shared(view: View) -> None:
    view.verify()
    assert isinstance(view.memory.type, Buffer) and not view.is_gather and view.peer is None


@op("tcgen05_mma")
class Tcgen05Mma(Tcgen05, UsesShared, UsesTmem, traits.MultipliesAsynchronously):
    """Starts `acc = a @ b`, plus `acc` if `use_acc`, a `bool`. `scales` are those of the rows of `a` and of `b.T`.

    With `pair`, a block of even rank does it for the next block too. Each has its own rows of `a` and `acc`, and half
    of the columns of `b`, at the same places.
    """

    a: View
    b: View
    acc: View
    use_acc: Value
    scales: tuple[View, ...] = ()
    pair: bool = False
    explicit: bool = True

    def verify(self) -> None:
        for view in (self.acc, *self.scales):
            verify_matrix(view)
        (verify_matrix if self.a.in_tmem else _verify_shared)(self.a)
        _verify_shared(self.b)
        (rows, columns), depth = self.acc.shape, self.a.shape[1]
        assert self.a.shape == (rows, depth) and self.b.shape == (depth, columns >> self.pair)
        assert self.use_acc.type == Tile(BOOL) and depth * self.a.dtype.bytes % K_BYTES == 0
        assert self.scaling if self.scales else fits_tensor_cores(self.a.dtype, self.b.dtype, self.acc.dtype)

    def effects(self) -> Sequence[Effect]:
        return [*(_effect(x, Access.READ) for x in (self.a, self.b, *self.scales)), _effect(self.acc, Access.WRITE)]

    @property
    def scaling(self) -> Scaling | None:
        return Scaling.of(self.a.dtype, self.b.dtype, self.scales[0].dtype) if self.scales else None

    @property
    def kind(self) -> MmaKind:
        (spelling, a_type), (_, b_type) = _OPERAND_TYPES[self.a.dtype], _OPERAND_TYPES[self.b.dtype]
        if (scaling := self.scaling) is None:
            return MmaKind(spelling, a_type, b_type, _ACCUMULATOR_TYPES[self.acc.dtype])
        types = (a_type, b_type) if scaling is Scaling.MXFP8 else (_E2M1, _E2M1)
        return MmaKind(scaling.spelling, *types, 0, int(scaling.scale_dtype is U8), K_BYTES // scaling.block_bytes)

    def accumulator_plan(self, window: TmemWindow) -> Parts:
        rows, step = window.layout.block[0], column_step(window.layout.block[0], self.a.dtype, bool(self.scales))
        if rows != FULL_ROWS and (self.a.in_tmem or self.scales or self.pair):
            raise LayoutError(f"with scales, a pair, or `a` in tensor memory, blocks must have {FULL_ROWS} rows")
        widths = (self.acc.shape[1],) if self.pair else tuple(range(step, WIDEST_MMA + 1, step))
        return plan_accumulator(window, widths)

    def part_shape(self, context: RuleContext) -> tuple[int, int]:
        """The shape of the part of the accumulator that one instruction covers."""
        return self.accumulator_plan(context.tmem_window(self.acc)).shape

    def operand_plan(self, index: int, window: Window, context: RuleContext) -> MatrixOperand:
        return plan_matrix_operand(window, 1 - index, self.part_shape(context)[index] >> (self.pair and index))

    def window_cost(self, view: View, window: Window, context: RuleContext) -> int:
        plans = [self.operand_plan(index, window, context) for index, x in enumerate((self.a, self.b)) if x is view]
        return sum(view.tile.bytes // plan.memory.width_bytes for plan in plans)

    def check_tmem(self, view: View, window: TmemWindow, context: RuleContext) -> None:
        if view is self.acc:
            self.accumulator_plan(window)
        elif view is self.a:
            plan_packed_rows(window)
        else:  # The rows of the scales are contiguous in any larger multiple too.
            plan_scales(window, window.shape[0])


@op("tcgen05_copy")
class Tcgen05Copy(Tcgen05, UsesShared, UsesTmem):
    """Starts a copy from a window of shared memory to one of tensor memory."""

    target: View
    source: View

    def verify(self) -> None:
        verify_matrix(self.target)
        _verify_shared(self.source)
        assert self.source.tile == self.target.tile

    def effects(self) -> Sequence[Effect]:
        return [_effect(self.source, Access.READ), _effect(self.target, Access.WRITE)]

    def check_tmem(self, view: View, window: TmemWindow, context: RuleContext) -> None:
        plan_scales(window, FULL_ROWS) if window.layout.is_replicated else plan_packed_rows(window)

    def source_plan(self, window: Window) -> MatrixOperand:
        """The plan for reading the source, unless it holds block scales."""
        if (plan := plan_matrix_operand(window, 1, FULL_ROWS)).transposed:
            raise LayoutError("the rows of the source must be contiguous")
        return plan

    def window_cost(self, view: View, window: Window, context: RuleContext) -> int:
        if context.tmem_window(self.target).layout.is_replicated:
            return len(plan_scale_source(window))
        return view.tile.bytes // self.source_plan(window).memory.width_bytes

    def proposed_layouts(self, shape: Shape) -> Iterable[SharedLayout]:
        with suppress(LayoutError):
            yield scale_source_layout(shape)


@op("tcgen05_commit")
class Tcgen05Commit(Tcgen05, traits.Arrives):
    """One arrival on the block's own barrier, when all the role copy's earlier MMAs and copies have ended.

    `multicast` is an `i64` mask of cluster ranks, each of which gets the arrival at the same offset.
    """

    barrier: View
    multicast: Value | None = None

    def verify(self) -> None:
        verify_barrier(self.barrier)
        assert self.barrier.peer is None
        assert self.multicast is None or self.multicast.type == Tile(I64)

    def order(self) -> Order:
        return Order.RELEASE
