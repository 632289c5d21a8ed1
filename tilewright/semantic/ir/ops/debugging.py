"""Ops for printing, assertions and assumptions."""

from __future__ import annotations

from tilewright.semantic.ir.core import Op, Value, op
from tilewright.semantic.ir.dtypes import BOOL
from tilewright.semantic.ir.layout_rules import Known, Option, RuleContext, Ruled
from tilewright.semantic.ir.types import Tile


class _InAnyLayout(Ruled):
    def options(self, known: Known, context: RuleContext) -> list[Option]:
        return [Option(tuple(layout or context.default_layout(x.shape) for layout, x in zip(known, self.ports)))]


@op("print")
class Print(_InAnyLayout):
    """One message from each role copy: text, scalars and tiles, with spaces between."""

    items: tuple[str | Value, ...]


@op("assert")
class Assert(_InAnyLayout):
    """Fails the launch unless the condition, a scalar or a tile, holds throughout."""

    condition: Value
    message: str

    def verify(self) -> None:
        assert self.condition.dtype is BOOL


@op("assume", portable=True)
class Assume(Op):
    """A promise that the compiler may use from here to the end of the region. The simulator checks it."""

    condition: Value

    def verify(self) -> None:
        assert self.condition.type == Tile(BOOL)
