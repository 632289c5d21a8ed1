"""Atomic sums with the same bits in any order: each term is rounded to a whole number of units, and those add exactly.

A first pass finds the largest term of each element, and the unit is 2^-32 of that. An `f64` gets a second word.
"""

from __future__ import annotations

from dataclasses import replace

from tilewright.semantic.gradients.context import Context
from tilewright.semantic.gradients.finishing import elementwise, like
from tilewright.semantic.gradients.stages import Stage
from tilewright.semantic.gradients.workspace import load
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.algebra import Algebra, gradient_dtype
from tilewright.semantic.ir.core import Value
from tilewright.semantic.ir.dtypes import F64, I32, I64, DType
from tilewright.semantic.ir.formulas import Formula
from tilewright.semantic.ir.views import View

_UNITS = float(1 << 32)


class FixedPoint:
    def __init__(self, cx: Context, gradient: Value) -> None:
        self._cx, self._gradient, self._dtype = cx, gradient, gradient_dtype(gradient.dtype)
        is_wide, extents = self._dtype is F64, cx.extents[gradient]
        self.peak = cx.tensor(f"{gradient.name}_peak", I64 if is_wide else I32, extents)
        """The bits of a magnitude, which are in its order, with NaN as the greatest."""
        self.words = [cx.tensor(f"{gradient.name}_units", I64, extents) for _ in range(1 + is_wide)]
        cx.zeroed |= {self.peak, *self.words}

    def measure(self, b: Algebra, view: View, value: Value, mask: Value | None) -> None:
        bits = b.apply(Formula.AND, _bitcast(b, value, self.peak.dtype), self.peak.dtype.limits[1])
        b.emit(ops.Atomic(ops.AtomicKind.MAX, replace(view, memory=self.peak), (bits,), mask, span=b.span))

    def _peak(self, b: Algebra, view: View) -> Value:
        return b.cast(_bitcast(b, load(b, replace(view, memory=self.peak)), self._dtype), F64)

    def add(self, b: Algebra, view: View, value: Value, mask: Value | None) -> None:
        rest = b.apply(Formula.DIV, b.cast(value, F64), self._peak(b, view))
        for word in self.words:
            whole = b.apply(Formula.ROUND, rest := b.mul(rest, _UNITS))
            b.emit(ops.Atomic(ops.AtomicKind.ADD, replace(view, memory=word), (b.cast(whole, I64),), mask, span=b.span))
            rest = b.apply(Formula.SUB, rest, whole)

    def finish(self) -> Stage:
        def compute(b: Algebra, view: View) -> Value:
            total = b.constant(0, F64)
            for word in reversed(self.words):
                total = b.mul(b.add(b.cast(load(b, like(self._cx, b, word, view)), F64), total), 1 / _UNITS)
            return b.mul(total, self._peak(b, view))

        return elementwise(self._cx, self._gradient, "Turns the units back into floats.", compute, 1024)


def _bitcast(b: Algebra, x: Value, dtype: DType) -> Value:
    return b.emit(ops.Elementwise(Formula.BITCAST, (x,), dtype, span=b.span))[0]
