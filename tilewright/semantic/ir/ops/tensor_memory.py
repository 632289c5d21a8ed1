"""Buffers in Blackwell's tensor memory, and moving tiles to and from them."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from tilewright.layouts.instructions.nvidia.tmem_access import (
    TmemAccess,
    plan_tmem_access,
    register_layout,
    workable_layouts,
)
from tilewright.layouts.registers import RegisterLayout
from tilewright.layouts.shapes import LayoutError
from tilewright.layouts.tensor_memory import TmemLayout, TmemWindow
from tilewright.semantic.ir import traits
from tilewright.semantic.ir.core import Value, op
from tilewright.semantic.ir.effects import Access, Effect, Effectful
from tilewright.semantic.ir.layout_rules import Known, Option, RuleContext, Ruled, UsesTmem
from tilewright.semantic.ir.types import TmemBuffer, Type
from tilewright.semantic.ir.views import View


@op("tmem")
class Tmem(traits.AllocatesBuffer):
    """An uninitialized buffer. Inside a role, each copy has its own. `layout` is the user's, if they wrote one."""

    type: TmemBuffer
    layout: TmemLayout | None = None
    reason: str | None = None

    def result_types(self) -> Sequence[Type]:
        return [self.type]


@op("reinterpret", pure=True)
class TmemAlias(traits.AliasesBuffer):
    """The columns of a slab of a buffer as another type. The two share them as each lays them out.

    So that this has one meaning, a buffer that is reinterpreted has its default layout unless the user wrote one.
    """

    source: View
    type: TmemBuffer
    layout: TmemLayout

    def result_types(self) -> Sequence[Type]:
        return [self.type]

    def verify(self) -> None:
        self.source.verify()
        assert self.source.in_tmem and not self.source.is_gather and self.source.peer is None


def verify_matrix(view: View) -> None:
    """Asserts that the view is a window on the last two dimensions of a buffer in tensor memory."""
    view.verify()
    assert view.in_tmem and not view.is_gather and view.peer is None
    assert len(view.shape) == 2 and set(view.axes[-2:]) == {0, 1}


class TmemTransfer(Ruled, Effectful, UsesTmem):
    """Each warp moves its part of a window, within its own 32 lanes, and waits until that is done."""

    is_instruction = True
    view: View

    def verify(self) -> None:
        verify_matrix(self.view)
        assert self.ports[0].type == self.view.tile

    def plan(self, layout: RegisterLayout, context: RuleContext) -> TmemAccess:
        return plan_tmem_access(layout, context.tmem_window(self.view))

    def options(self, known: Known, context: RuleContext) -> list[Option]:
        offered, options = workable_layouts(context.tmem_window(self.view), context.warps), []
        for layout in dict.fromkeys([*filter(None, known), *offered.values()]):
            with suppress(LayoutError):
                options.append(Option((layout,), self.plan(layout, context).cost))
        return options

    def check_tmem(self, view: View, window: TmemWindow, context: RuleContext) -> None:
        if not workable_layouts(window, context.warps):  # The simplest variant gives the clearest error.
            plan_tmem_access(register_layout(window, context.warps, "32x32b").canonical(), window)


@op("load")
class TmemLoad(TmemTransfer):
    """Reads the whole window."""

    view: View

    def result_types(self) -> Sequence[Type]:
        return [self.view.tile]

    def effects(self) -> Sequence[Effect]:
        return [Effect(self.view, Access.READ, tile=self.result)]


@op("store")
class TmemStore(TmemTransfer):
    """Writes the whole window."""

    view: View
    value: Value

    def effects(self) -> Sequence[Effect]:
        return [Effect(self.view, Access.WRITE, tile=self.value)]
