"""How ops state what layouts they can work with. Only the solver in `inference/` chooses."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from tilewright.layouts.global_access import Contiguity, coalesced
from tilewright.layouts.memory import SharedLayout
from tilewright.layouts.registers import RegisterLayout
from tilewright.layouts.shapes import Shape
from tilewright.layouts.shared_access import Window
from tilewright.layouts.tensor_memory import TmemWindow
from tilewright.semantic.ir.core import Op, Value
from tilewright.semantic.ir.views import View
from tilewright.targets import Target

Known = Sequence[RegisterLayout | None]


class Setting(Protocol):
    """What a rule may ask about the place where its op stands."""

    @property
    def warps(self) -> int: ...

    @property
    def target(self) -> Target: ...

    def contiguity(self, view: View) -> Contiguity:
        """Of a view of a tensor."""

    def sameness(self, mask: Value | None, axis: int) -> int:
        """The length of the aligned runs along the axis in which a mask is sure not to change."""

    def window(self, view: View) -> Window | None:
        """Of a view of a buffer, if the buffer's layout is settled and the view is no gather."""

    def tmem_window(self, view: View) -> TmemWindow:
        """Of a view of tensor memory, whose layouts are settled before all others."""


def coalesced_layout(shape: Shape, setting: Setting, axis: int | None = None, vector: int = 1) -> RegisterLayout:
    return coalesced(shape, setting.warps, setting.target.lanes, axis, vector)


@dataclass(frozen=True)
class Option:
    """One way to run an op: a layout for each of its ports."""

    layouts: tuple[RegisterLayout, ...]
    cost: int = 0


class Tied(Op):
    """An op whose tiles come in sets that share one layout."""

    def ties(self) -> Iterable[Sequence[Value]]:
        return [[*self.operands, *self.results]]


class Ruled(Op):
    """An op that offers options. Its ports are its tile operands, then its tile results."""

    @property
    def ports(self) -> list[Value]:
        return [value for value in (*self.operands, *self.results) if value.is_tile]

    def options(self, known: Known, setting: Setting) -> list[Option]:
        """At least one, the preferred first. Wherever the op can take a known layout as it is, one option must."""
        raise NotImplementedError

    def leads(self, port: int) -> bool:
        """Whether this port's layout settles the others', so that there is nothing to weigh."""
        return False

    def fixes(self, port: int) -> bool:
        """Whether a fixed layout at this port makes the others fixed."""
        return False

    @property
    def is_instruction(self) -> bool:
        """It works only in layouts of its own, so it is settled before the ops around it."""
        return False

    @property
    def is_explicit(self) -> bool:
        """The user asked for this very instruction, so its layouts are fixed."""
        return False


class UsesShared(Op):
    """An op that has a say in the layout of a buffer."""

    def window_cost(self, view: View, window: Window, setting: Setting) -> int:
        """Raises `LayoutError` if the op cannot use the view so laid out."""
        raise NotImplementedError

    def proposed_layouts(self, shape: Shape) -> Iterable[SharedLayout]:
        """For a buffer of that shape, any that it may need besides the usual candidates."""
        return ()


class UsesTmem(Op):
    """An op that has a say in the layout of a buffer in tensor memory."""

    def check_tmem(self, view: View, window: TmemWindow, setting: Setting) -> None:
        """Raises `LayoutError` if the op cannot use the view so laid out."""
        raise NotImplementedError
