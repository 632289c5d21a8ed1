"""Runs a `dot` of a loop on Blackwell's tensor cores, and waits for it at once.

    store(buffer, acc); tcgen05_mma(a, b, buffer); tcgen05_commit(done); wait(done, 0)
    tcgen05_commit(done); acc = load(buffer); wait(done, 1)

The second commit has nothing to wait for. It returns the barrier to its first parity, so that no parity need be carried
through the kernel's loops and branches.
"""

from __future__ import annotations

from tilewright.layouts.shapes import Shape, is_power_of_two
from tilewright.layouts.tensor_memory import FULL_ROWS, HALF_ROWS
from tilewright.lowering.builder import Builder
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Value
from tilewright.semantic.ir.dtypes import BOOL, DType
from tilewright.semantic.ir.ops.tcgen05 import Tcgen05, column_step
from tilewright.semantic.ir.ops.values import constant_of
from tilewright.semantic.ir.program import Program
from tilewright.semantic.ir.types import TmemBuffer
from tilewright.semantic.ir.views import Index, View
from tilewright.targets import Feature, Target

_REASON = "an operand of `dot`"


def fits_tcgen05(shape: Shape, operands: DType, target: Target) -> bool:
    """Whether `tcgen05_mma` takes an accumulator of this shape, and tensor memory holds it."""
    if len(shape) != 2 or shape[0] % HALF_ROWS or not is_power_of_two(shape[0] // HALF_ROWS):
        return False
    return (
        shape[1] % column_step(shape[0], operands) == 0 and -(-shape[0] // FULL_ROWS) * shape[1] <= target.tmem_columns
    )


class Tcgen05Dots:
    def __init__(self, program: Program, staging_bytes: int) -> None:
        """This applies only where the kernel uses no tensor memory of its own, and no block waits for another."""
        self._program, self._staging_bytes = program, staging_bytes
        self._done = ops.MBarriers(1, 1, span=program.span)
        self._done.result.name = "mma_done"
        alone = program.cluster_size == 1 and not program.resident and program.warps >= program.target.warpgroup_warps
        shared = any(isinstance(op, (ops.Specialize, ops.Tmem, Tcgen05)) for op in program.body.walk())
        self._is_possible = program.target.has(Feature.TCGEN05) and alone and not shared

    def takes(self, a: Value | View, b: Value | View, acc: Value) -> bool:
        """An operand that is already in a ring may be in either order, and only 16-bit operands can be transposed."""
        in_place = all(isinstance(x, Value) or x.dtype.bytes == 2 for x in (a, b))
        fits = sum(x.type.bytes for x in (a, b) if isinstance(x, Value)) <= self._staging_bytes
        return self._is_possible and in_place and fits and fits_tcgen05(acc.shape, a.dtype, self._program.target)

    def multiply(self, a: Value | View, b: Value | View, acc: Value, build: Builder) -> Value:
        span, adds = build.span, constant_of(acc) != 0
        left, right = (x if isinstance(x, View) else build.view(build.staged(x, _REASON)) for x in (a, b))
        buffer = build.add(ops.Tmem(TmemBuffer(acc.dtype, acc.shape), reason="a `dot` accumulator", span=span)).result
        accumulator, done = build.view(buffer), View(self._done.result, (Index(build.constant(0)),), ())
        if adds:
            build.add(ops.TmemStore(accumulator, acc, span=span))
        build.add(ops.Tcgen05Mma(left, right, accumulator, build.constant(adds, BOOL), span=span))
        build.add(ops.Tcgen05Commit(done, span=span))
        build.add(ops.Wait(done, build.constant(0), span=span))
        build.add(ops.Tcgen05Commit(done, span=span))
        result = build.add(ops.TmemLoad(accumulator, span=span)).result
        build.add(ops.Wait(done, build.constant(1), span=span))
        return result

    def declare_barrier(self) -> None:
        """Declares the mbarrier if any MMA uses it. Call this after every `dot` has been replaced."""
        if any(self._done.result in op.operands for op in self._program.body.walk()):
            self._program.body.ops.insert(0, self._done)
