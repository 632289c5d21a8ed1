"""What passes use to write new ops in place of an old one."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from tilewright.lang.source import Span
from tilewright.layouts.shapes import Shape, with_item
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Op, Region, Value
from tilewright.semantic.ir.dtypes import BOOL, I64, DType
from tilewright.semantic.ir.formulas import COMPARISONS, Formula
from tilewright.semantic.ir.numerics import Number
from tilewright.semantic.ir.types import Buffer, Tile
from tilewright.semantic.ir.views import Index, View

_Op = TypeVar("_Op", bound=Op)


class Builder:
    def __init__(self, span: Span) -> None:
        self.span, self.ops = span, list[Op]()

    def add(self, op: _Op) -> _Op:
        self.ops.append(op)
        return op

    def constant(self, number: Number, dtype: DType = I64, shape: Shape = ()) -> Value:
        exact = float(number) if dtype.is_float else bool(number) if dtype is BOOL else int(number)
        return self.add(ops.Constant(exact, Tile(dtype, shape), span=self.span)).result

    def apply(self, formula: Formula, *inputs: Value | int) -> Value:
        """Adds an elementwise op. A Python number takes the dtype of the first input."""
        first = inputs[0]
        assert isinstance(first, Value)
        values = tuple(x if isinstance(x, Value) else self.constant(x, first.dtype) for x in inputs)
        dtype = BOOL if formula in COMPARISONS else values[-1].dtype
        return self.add(ops.Elementwise(formula, values, dtype, span=self.span)).result

    def assume(self, condition: Value) -> None:
        self.add(ops.Assume(condition, span=self.span))

    def cast(self, x: Value, dtype: DType) -> Value:
        return x if x.dtype is dtype else self.add(ops.Elementwise(Formula.CAST, (x,), dtype, span=self.span)).result

    def broadcast(self, x: Value, shape: Shape) -> Value:
        return x if x.shape == shape else self.add(ops.Broadcast(x, shape, span=self.span)).result

    def reshape(self, x: Value, shape: Shape) -> Value:
        return x if x.shape == shape else self.add(ops.Reshape(x, shape, span=self.span)).result

    def transpose(self, x: Value) -> Value:
        """Of a matrix. The transpose of a transpose is the matrix itself."""
        if isinstance(x.producer, ops.Permute) and x.producer.order == (1, 0):
            return x.producer.x
        return self.add(ops.Permute(x, (1, 0), span=self.span)).result

    def slice(self, x: Value, axis: int, start: int, size: int) -> Value:
        starts = tuple(start * (i == axis) for i in range(len(x.shape)))
        shape = tuple(size if i == axis else extent for i, extent in enumerate(x.shape))
        return x if x.shape == shape else self.add(ops.Slice(x, starts, shape, span=self.span)).result

    def buffer(self, dtype: DType, shape: Shape, reason: str) -> Value:
        return self.add(ops.Shared(Buffer(dtype, shape), reason=reason, span=self.span)).result

    def view(self, buffer: Value, starts: Sequence[Value | int] | None = None, shape: Shape | None = None) -> View:
        """A window on every dimension, by default the whole buffer."""
        origins = [x if isinstance(x, Value) else self.constant(x) for x in starts or [0] * len(buffer.shape)]
        return View(buffer, tuple(Index(origin, axis) for axis, origin in enumerate(origins)), shape or buffer.shape)

    def part(self, view: View, axis: int, start: Value | int, size: int) -> View:
        """A window of a window, along one axis."""
        moved = (
            replace(x, origin=self.apply(Formula.ADD, x.origin, start)) if x.axis == axis else x for x in view.indices
        )
        return replace(view, indices=tuple(moved), shape=with_item(view.shape, axis, size))

    def store(self, view: View, value: Value) -> None:
        self.add(ops.Store(view, value, span=self.span))

    def load(self, view: View, mask: Value | None = None) -> Value:
        return self.add(ops.Load(view, self.constant(0, view.dtype), mask, span=self.span)).result

    def staged(self, x: Value, reason: str) -> Value:
        """Stores the tile in a new buffer, and returns the buffer."""
        buffer = self.buffer(x.dtype, x.shape, reason)
        self.store(self.view(buffer), x)
        return buffer


def replace_ops(
    body: Region,
    expand: Callable[[Op, Builder], Sequence[Value] | None],
    following: Mapping[Op, Sequence[Op]] | None = None,
    inner_first: bool = False,
) -> bool:
    """Where `expand` returns results for an op, what it built replaces that op. Returns whether any was replaced.

    `following` has ops to put after others, and `expand` may add to it.
    """
    renamed: dict[Value, Value] = {}
    regions, built, changed = list(body.regions()), dict[Op, list[Op]](), False
    for region in regions[::-1] if inner_first else regions:
        for op in region.ops:
            builder = Builder(op.span)
            if (results := expand(op, builder)) is not None:
                built[op], changed = builder.ops, True
                for old, new in zip(op.results, results):
                    renamed[old], new.name = new, new.name or old.name
        if inner_first:  # An outer op may copy this region, so it must be whole by then.
            region.ops = [new for op in region.ops for new in built.pop(op, [op])]
            region.substitute(renamed)
    for region in regions:
        region.ops = [new for op in region.ops for new in (*built.get(op, [op]), *(following or {}).get(op, ()))]
    body.substitute(renamed)
    return changed
