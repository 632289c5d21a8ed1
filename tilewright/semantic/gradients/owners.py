"""For a result whose stores may overwrite each other: finds the one that each element kept, which gets its gradient.

A kernel repeats the stores' addresses, and writes a number that tells each element of each store from all others.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tilewright.semantic.gradients.context import Context
from tilewright.semantic.gradients.stages import Nest, Stage, Write, renamed_view
from tilewright.semantic.gradients.workspace import load
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.algebra import Algebra
from tilewright.semantic.ir.core import Op, Value
from tilewright.semantic.ir.dtypes import I64
from tilewright.semantic.ir.formulas import Formula
from tilewright.semantic.ir.numbering import Renaming

_MIX = 0x5851F42D4C957F2D
"""Odd, with its bits well spread. The number is a polynomial in it, so two agree with a chance of about 2^-64."""


class Owners:
    def __init__(self, cx: Context, nest: Nest, results: Sequence[Value]) -> None:
        self._cx, self._nest, self._stores = cx, nest, nest.stage.writes
        self.tables: Mapping[Value, Value] = {x: cx.tensor(f"{x.name}_owners", I64, cx.extents[x]) for x in results}

    def _number(self, b: Algebra, renamed: Renaming, store: Write) -> Value:
        shape, variables = store.view.shape, self._nest.variables(self._nest.paths[store])
        digits = [*(renamed.get(x, x) for x in variables), *(b.positions(shape, axis) for axis in range(len(shape)))]
        number = b.constant(self._stores.index(store) + 1)
        for digit in digits:
            number = b.add(b.mul(number, _MIX), b.cast(digit, I64))
        number.name = "writer"
        return b.broadcast(number, shape)

    def stage(self) -> Stage:
        b, renamed = self._cx.builder(), dict[Value, Value]()

        def hook(op: Op) -> list[Value] | None:
            if isinstance(op, Write) and op.view.memory in self.tables:
                view = replace(renamed_view(op.view, renamed), memory=self.tables[op.view.memory])
                mask, number = op.mask and renamed.get(op.mask, op.mask), self._number(b, renamed, op)
                b.emit(ops.Atomic(ops.AtomicKind.STORE, view, (number,), mask, span=op.span))
            return list(op.results) if isinstance(op, Write) else None

        b.replay(self._nest.stage.body, renamed, hook)
        return replace(self._nest.stage, name="owners", doc="Finds which store each element kept.", body=b.body)

    def is_kept(self, b: Algebra, renamed: Renaming, store: Write) -> Value:
        view = replace(renamed_view(store.view, renamed), memory=self.tables[store.view.memory])
        return b.apply(Formula.EQ, load(b, view), self._number(b, renamed, store))
