"""Traits: what a pass may ask of an op without knowing which op it is. An op has a trait by inheriting it.

The traits for layouts are in `layout_rules`, and those for memory in `effects`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import compress
from typing import TYPE_CHECKING, ClassVar

from tilewright.layouts.reduction import Gathering
from tilewright.layouts.registers import RegisterLayout
from tilewright.semantic.ir.core import Op, Region, Value
from tilewright.semantic.ir.formulas import Formula
from tilewright.semantic.ir.layout_rules import Tied
from tilewright.semantic.ir.views import View

if TYPE_CHECKING:
    from tilewright.semantic.ir.algebra import Algebra

Gradients = Sequence[Value | None]
"""One for each operand or result. Each is `f32`, or `f64` for an `f64` value, and None stands for zero."""


class ControlFlow(Tied):
    """Its regions hold any ops, and see the values around it."""

    def keep_results(self, kept: Sequence[bool]) -> None:
        """Drops each result whose flag is false, and the values that its regions yield for it."""
        self.results = list(compress(self.results, kept))
        for region in self.regions:
            region.results = list(compress(region.results, kept))


class Differentiable(Op):
    """It declares its derivative, as the gradients of its operands given those of its results.

    A gradient may be left in the result's shape where the operand is a scalar, and left out for the last operands.
    """

    @property
    def why_no_derivative(self) -> tuple[str, str] | None:
        """For a form of the op that has none: what to call that form, and what the user can do."""
        return None

    def derivative(self, d: Value, b: Algebra) -> Gradients:
        """For an op whose first result is its only float, with the gradient `d`."""
        raise NotImplementedError

    def pull_back(self, grads: Gradients, b: Algebra) -> Gradients:
        return self.derivative(grads[0], b) if grads[0] else ()


class Rearranges(Op):
    """Each element of its result is an element of `x`, unchanged."""

    x: Value


class Combines(Op):
    """Combines elements along an axis, by a region that takes one scalar of each input and then another of each."""

    shorthands: ClassVar[Mapping[Formula, str]]
    """The builtins that stand for this op where the combiner is a single formula."""
    inputs: tuple[Value, ...]
    axis: int
    combiner: Region


class CrossesThreads(Op):
    """It may need values that other warps hold, and so scratch space in shared memory."""

    def gatherings(self, layout: RegisterLayout) -> Sequence[Gathering | None]:
        """The conversions that it makes for each result, where its first operand has this layout."""
        raise NotImplementedError


class MultipliesInRegisters(Op):
    """A matrix multiply whose operands are tiles, and whose result is ready at once."""

    a: Value
    acc: Value


class MultipliesAsynchronously(Op):
    """A matrix multiply that runs on until a wait sees it finish."""

    a: Value | View
    b: View
    acc: Value | View
    explicit: bool
    """False if the compiler made it of a `dot`, and the scheduler places its waits."""


class Allocates(Op):
    """Its result is new memory: a buffer, or a row of barriers."""


class AllocatesBuffer(Allocates):
    reason: str | None
    """Why the compiler made the buffer. The user's own have none."""


class AliasesBuffer(Op):
    """Its result is another name for part of a buffer."""

    source: View


class Arrives(Op):
    """Makes one arrival on an mbarrier, at once or when some asynchronous work is done."""

    barrier: View


class IssuedByOneThread(Op):
    """One thread of the role starts it, and only that thread can wait for it."""


class TracksCopies(Op):
    """Groups or awaits `copy_async`s. Each thread does so only for the copies that it started."""
