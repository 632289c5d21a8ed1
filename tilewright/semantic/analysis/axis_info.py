"""How a tile of indices or a mask varies along one axis, so that gathers and masked accesses can use vectors.

This follows Triton's `AxisInfo`. With `at` and `N` multiples of 4, `at + arange(1024)` has contiguity 4, and so
`at + arange(1024) < N` has constancy 4. Both are lengths of runs: powers of two, and each run is aligned to its length.
"""

from __future__ import annotations

from tilewright.lang.records import record
from tilewright.layouts.shapes import linear_part
from tilewright.semantic.analysis.ranges import Ranges
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Region, Value
from tilewright.semantic.ir.formulas import Formula

_LONGEST = 16


@record
class AxisInfo:
    constancy: int = 1
    """The length of the runs of one value."""
    contiguity: int = 1
    """The length of the runs that count up by one from a multiple of that length."""


class AxisInfoAnalysis:
    def __init__(self, body: Region, ranges: Ranges) -> None:
        self._ranges = ranges
        self._info: dict[Value, tuple[AxisInfo, ...]] = {}
        for op in body.walk():
            if op.pure and len(op.results) == 1 and op.result.is_tile and not op.result.dtype.is_float:
                self._info[op.result] = tuple(self._infer(op.result, axis) for axis in range(len(op.result.shape)))

    def along(self, value: Value, axis: int) -> AxisInfo:
        if value.is_scalar:
            return AxisInfo(constancy=_LONGEST)
        return self._info[value][axis] if value in self._info else AxisInfo()

    def _infer(self, value: Value, axis: int) -> AxisInfo:
        most, op = min(_LONGEST, linear_part(value.shape[axis])), value.producer
        found = AxisInfo()
        match op:
            case ops.Constant():
                found = AxisInfo(constancy=most)
            case ops.Arange():
                found = AxisInfo(contiguity=most)
            case ops.Broadcast():
                found = AxisInfo(constancy=most) if op.x.is_scalar or op.x.shape[axis] == 1 else self.along(op.x, axis)
            case ops.FixLayout() | ops.ConvertLayout():
                found = self.along(op.x, axis)
            case ops.Permute():
                found = self.along(op.x, op.order[axis])
            case ops.Reshape() if most > 1:
                old, new = ([i for i, n in enumerate(shape) if n > 1] for shape in (op.x.shape, op.shape))
                if [op.x.shape[i] for i in old] == [op.shape[i] for i in new]:
                    found = self.along(op.x, old[new.index(axis)])
            case ops.Elementwise():
                found = self._elementwise(op, axis)
        return AxisInfo(min(found.constancy, most), min(found.contiguity, most))

    def _elementwise(self, op: ops.Elementwise, axis: int) -> AxisInfo:
        inputs = [self.along(value, axis) for value in op.inputs]
        constancy = min(info.constancy for info in inputs)
        if not op.inputs[0].dtype.is_integer:
            return AxisInfo(constancy)

        def aligned_run(counter: int) -> int:
            """The length of the runs in which input `counter` is contiguous, and the other is constant and aligned."""
            other = 1 - counter
            return min(inputs[counter].contiguity, inputs[other].constancy, self._ranges[op.inputs[other]].alignment)

        match op.formula:
            case Formula.CAST if op.dtype.is_integer:
                return inputs[0]
            case Formula.ADD:
                return AxisInfo(constancy, max(aligned_run(0), aligned_run(1)))
            case Formula.SUB:
                return AxisInfo(constancy, aligned_run(0))
            case Formula.LT | Formula.GE:
                return AxisInfo(max(constancy, aligned_run(0)))
            case Formula.GT | Formula.LE:
                return AxisInfo(max(constancy, aligned_run(1)))
            case Formula.FLOOR_DIV if self._ranges[op.inputs[1]].low > 0:
                return AxisInfo(max(constancy, aligned_run(0)))
            case Formula.MOD if self._ranges[op.inputs[1]].low > 0:
                return AxisInfo(constancy, aligned_run(0))
        return AxisInfo(constancy)
