"""Which of a plain kernel's windows TMA can copy.

It also serves a column, such as `scales[row +: 128, k]`, whose elements are a stride apart: it copies the aligned 16
bytes around each, and the consumer reads the one that it wants.
"""

from __future__ import annotations

from dataclasses import replace

from tilewright.lang.records import record
from tilewright.layouts.instructions.nvidia.descriptors import BOX_ALIGNMENT_BYTES
from tilewright.lowering.builder import Builder
from tilewright.semantic.analysis.analyses import Analyses
from tilewright.semantic.ir import tma
from tilewright.semantic.ir.core import Value
from tilewright.semantic.ir.formulas import Formula
from tilewright.semantic.ir.views import Index, View


def why_not_tma(view: View, analyses: Analyses, is_aligned: bool = False) -> str | None:
    """The compiler chooses TMA by itself only if the specialization proves that no launch can be refused for it."""
    tensor, ranges = analyses.tensors[view.memory], analyses.ranges

    def alignment(origin: Value) -> int:
        return tma.ALIGNMENT_BYTES if is_aligned else ranges[origin].alignment

    if obstacle := tma.window_obstacle(view, analyses.program.target, tensor.unit, alignment):
        return obstacle.reason
    if tensor.aligned_bytes < tma.ALIGNMENT_BYTES or not tensor.ascending or not analyses.specialization.small:
        return "the tensor's address and strides are not all positive multiples of 16 bytes"
    row = next(view.shape[axis] for d, axis in enumerate(view.axes) if d == tensor.unit and axis is not None)
    if row * view.dtype.bytes % tma.ALIGNMENT_BYTES or view.tile.bytes % BOX_ALIGNMENT_BYTES:
        return "TMA has no box of this shape"
    return None


@record
class Column:
    dimension: int
    """The tensor's contiguous dimension, along which the view has a scalar index."""
    width: int

    @staticmethod
    def of(view: View, analyses: Analyses) -> Column | None:
        unit = analyses.tensors[view.memory].unit
        if unit is None or len(view.shape) != 1 or view.axes[unit] is not None or 0 not in view.axes or view.is_gather:
            return None
        column = Column(unit, tma.ALIGNMENT_BYTES // view.dtype.bytes)
        widened = column._widened(view, view.indices[unit].origin)
        return None if why_not_tma(widened, analyses, is_aligned=True) else column

    def source(self, view: View, build: Builder) -> View:
        origin = view.indices[self.dimension].origin
        return self._widened(
            view, build.apply(Formula.MUL, build.apply(Formula.FLOOR_DIV, origin, self.width), self.width)
        )

    def within(self, slot: View, view: View, build: Builder) -> View:
        """The column of a ring's slot that has the view's elements."""
        index = Index(build.apply(Formula.MOD, view.indices[self.dimension].origin, self.width))
        return replace(slot, indices=(*slot.indices[:-1], index), shape=view.shape)

    def _widened(self, view: View, origin: Value) -> View:
        indices = [replace(x, origin=origin, axis=1) if d == self.dimension else x for d, x in enumerate(view.indices)]
        return replace(view, indices=tuple(indices), shape=(*view.shape, self.width))
