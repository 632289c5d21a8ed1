"""Tensors that hold a value of the kernel for each block and iteration, so that it need not be computed again."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tilewright.lang import limits
from tilewright.layouts.shapes import Shape
from tilewright.semantic.gradients.context import Context
from tilewright.semantic.gradients.polynomials import Poly, call, product
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.algebra import Algebra
from tilewright.semantic.ir.core import Value
from tilewright.semantic.ir.formulas import Formula
from tilewright.semantic.ir.types import Type
from tilewright.semantic.ir.views import Index, View

_TMA_RANK = 5


class Table:
    """A tile for each value of some indices. They are joined into one dimension where TMA could not take them all."""

    def __init__(
        self,
        cx: Context,
        stem: str,
        tile: Type,
        counts: Sequence[Poly],
        stretched: Mapping[int, Poly] | None = None,
        is_scratch: bool = False,
    ) -> None:
        """Along the `stretched` axes, that many tiles lie end to end."""
        self._cx, self._shape = cx, tile.shape
        self._counts = [nonnegative(cx, x) for x in counts]
        self._axes = [axis for axis, n in enumerate(tile.shape) if n > 1 or axis in (stretched or {})]
        """The tile's other axes are left out, since TMA could not copy rows of one element."""
        excess = len(counts) + len(self._axes) - _TMA_RANK
        self._joined = min(len(counts), excess + 1) if excess > 0 and counts else 0
        leading = [product(self._counts[: self._joined])] * bool(self._joined) + self._counts[self._joined :]
        sizes = [nonnegative(cx, (stretched or {}).get(axis, Poly.of(1))) * tile.shape[axis] for axis in self._axes]
        if len(leading) + len(sizes) > limits.TILE_RANK:
            raise cx.refusal(cx.program.span, f"a tile of `{tile}` has too many axes to be kept", "reshape it")
        self.tensor = cx.tensor(stem, tile.dtype, [*leading, *sizes] or [1], is_scratch)

    def _view(self, b: Algebra, at: Sequence[Value], origins: Sequence[Value], shape: Shape) -> View:
        joined = [flattened(self._cx, b, at[: self._joined], self._counts)] if self._joined else []
        windows = [Index(origins[axis] if origins else b.constant(0), new) for new, axis in enumerate(self._axes)]
        indices = [*map(Index, [*joined, *at[self._joined :]]), *windows] or [Index(b.constant(0))]
        return self._cx.view(b, self.tensor, indices, tuple(shape[axis] for axis in self._axes))

    def store(self, b: Algebra, at: Sequence[Value], value: Value, origins: Sequence[Value] = ()) -> None:
        view = self._view(b, at, origins, self._shape)
        b.emit(ops.Store(view, b.reshape(value, view.shape), span=b.span))

    def load(self, b: Algebra, at: Sequence[Value], origins: Sequence[Value] = (), shape: Shape | None = None) -> Value:
        return b.reshape(load(b, self._view(b, at, origins, shape or self._shape)), shape or self._shape)


def load(b: Algebra, view: View, mask: Value | None = None) -> Value:
    return b.emit(ops.Load(view, b.constant(0, view.dtype), mask, span=b.span))[0]


def nonnegative(cx: Context, count: Poly) -> Poly:
    return count if cx.bounds({}).at_least(count, 0) else call(Formula.MAXIMUM, count, 0)


def flattened(cx: Context, b: Algebra, digits: Sequence[Value], counts: Sequence[Poly]) -> Value:
    """The number with these digits, of which the last counts fastest."""
    number = digits[0] if digits else b.constant(0)
    for digit, count in zip(digits[1:], counts[1:]):
        number = b.add(b.mul(number, cx.written(b, count)), digit)
    return number


def digits_of(cx: Context, b: Algebra, number: Value, counts: Sequence[Poly]) -> list[Value]:
    """The first digit counts fastest."""
    digits = []
    for count in (cx.written(b, x) for x in counts[:-1]):
        digits.append(b.apply(Formula.MOD, number, count))
        number = b.apply(Formula.FLOOR_DIV, number, count)
    return [*digits, number]
