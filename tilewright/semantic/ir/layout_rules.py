"""How ops state what layouts they can work with. Only the solver in `inference/` chooses."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import ClassVar, Protocol

from tilewright.lang.records import record
from tilewright.layouts.global_access import Contiguity
from tilewright.layouts.memory import SharedLayout
from tilewright.layouts.overlap import Neighbourhood
from tilewright.layouts.registers import RegisterLayout
from tilewright.layouts.shapes import Shape
from tilewright.layouts.shared_access import Window
from tilewright.layouts.tensor_memory import TmemWindow
from tilewright.semantic.ir.core import Op, Value
from tilewright.semantic.ir.views import View
from tilewright.targets import Target

Known = Sequence[RegisterLayout | None]


class RuleContext(Protocol):
    """What a rule may ask about its op's surroundings. `OpContext` implements it."""

    @property
    def warps(self) -> int: ...

    @property
    def target(self) -> Target: ...

    @property
    def reduces_products(self) -> bool:
        """Whether a loop of the kernel has both MMAs and reductions, as attention's does."""

    def default_layout(self, shape: Shape) -> RegisterLayout:
        """The coalesced row-major layout, for a tile that nothing else constrains."""

    def contiguity(self, view: View) -> Contiguity:
        """The axis and width of the vectors in which a view of a tensor can be accessed."""

    def neighbourhood(self, load: Op) -> Neighbourhood | None:
        """For a load that is shifted against alignment or overlaps others, the windows of all those."""

    def constancy(self, mask: Value | None, axis: int) -> int:
        """The length of the aligned runs along the axis in which a mask is sure not to change."""

    def depth_axis(self, view: View) -> int | None:
        """If MMAs load their operands from the view's buffer, the axis of the view that is their K."""

    def window(self, view: View) -> Window | None:
        """Where a view lies in its buffer. It is None for a gather, or while the buffer has no layout."""

    def tmem_window(self, view: View) -> TmemWindow:
        """Where a view lies in tensor memory, whose layouts are chosen before all others."""


@record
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

    is_instruction: ClassVar[bool] = False
    """Whether the hardware dictates its layouts, so that they are chosen before those of the ops around it."""
    explicit: bool = False
    """Whether the user wrote this instruction, so that its layouts are fixed."""

    @property
    def ports(self) -> list[Value]:
        return [value for value in (*self.operands, *self.results) if value.is_tile]

    def options(self, known: Known, context: RuleContext) -> list[Option]:
        """One or more options, the best first. If the op can use a known layout unconverted, one option must do so."""
        raise NotImplementedError

    def variants(self, port: int, layout: RegisterLayout) -> Iterable[RegisterLayout]:
        """Layouts that suit this op better than one that another op offers for the port, and may suit that op too."""
        return ()

    def leads(self, port: int) -> bool:
        """Whether this port's layout determines the others', so that it propagates with no search."""
        return False

    def fixes(self, port: int) -> bool:
        """Whether a fixed layout at this port makes the others fixed."""
        return False


class Propagates(Ruled):
    """An op where the layout of any one port determines those of all the others."""

    def leads(self, port: int) -> bool:
        return True

    def fixes(self, port: int) -> bool:
        return True


class UsesShared(Op):
    """An op that constrains the layout of a buffer in shared memory."""

    def window_cost(self, view: View, window: Window, context: RuleContext) -> int:
        """Raises `LayoutError` if the op cannot use the view so laid out."""
        raise NotImplementedError

    def proposed_layouts(self, shape: Shape) -> Iterable[SharedLayout]:
        """The layouts that the op may need for a buffer of that shape, besides the usual candidates."""
        return ()


class UsesTmem(Op):
    """An op that constrains the layout of a buffer in tensor memory."""

    def check_tmem(self, view: View, window: TmemWindow, context: RuleContext) -> None:
        """Raises `LayoutError` if the op cannot use the view so laid out."""
        raise NotImplementedError
