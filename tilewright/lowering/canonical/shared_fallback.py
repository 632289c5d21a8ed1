"""The shared-memory fallback: rewrites as stores and loads the ops that threads cannot do in their own registers."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from tilewright.layouts.registers import keeps_repeats
from tilewright.layouts.shapes import Shape, linear_shape, with_item
from tilewright.lowering.builder import Builder, replace_ops
from tilewright.semantic.analysis.analyses import Analyses
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Op, Value
from tilewright.semantic.ir.dtypes import I32, I64
from tilewright.semantic.ir.formulas import Formula
from tilewright.semantic.ir.types import Buffer
from tilewright.semantic.ir.views import Index, View

RESHAPE = "a reshape that breaks an odd repeat"
SLICE = "a slice that cuts across threads"
CONCAT = "a concatenation that cuts across threads"
CONVERSIONS = (RESHAPE, SLICE, CONCAT)
"""The reasons for buffers that count as layout conversions."""
_FEW_REGISTERS = 32


def expand_shared_fallbacks(analyses: Analyses) -> bool:
    threads = {op: op_context.target.lanes * op_context.warps for op, op_context in analyses.op_contexts()}

    def expand(op: Op, build: Builder) -> Sequence[Value] | None:
        match op:
            case ops.Reshape() if not keeps_repeats(op.x.shape, op.shape):
                source = build.view(build.staged(op.x, RESHAPE))
                alias = build.add(ops.Alias(source, Buffer(op.x.dtype, op.shape), span=op.span)).result
                return [build.load(build.view(alias))]
            case ops.Slice() if _needs_too_many_registers(op.x.shape, op.common_box, threads[op]):
                return [build.load(build.view(build.staged(op.x, SLICE), op.starts, op.shape))]
            case ops.Concat() if _needs_too_many_registers(op.result.shape, op.common_box, threads[op]):
                return [_concat(op, build)]
            case ops.Gather():
                return [_gather(op, build)]
            case ops.Histogram():
                return [_histogram(op, build)]
        return None

    return replace_ops(analyses.program.body, expand)


def _needs_too_many_registers(shape: Shape, box: Shape, threads: int) -> bool:
    """Whether keeping the threads inside the box would leave each with many more elements than it need hold."""
    held, least = (prod(shape) // min(threads, prod(spread)) for spread in (box, linear_shape(shape)))
    return held > max(_FEW_REGISTERS, least)


def _concat(op: ops.Concat, build: Builder) -> Value:
    whole, at = op.result, 0
    buffer = build.buffer(whole.dtype, whole.shape, CONCAT)
    for part in op.parts:
        build.store(build.view(buffer, with_item([0] * len(whole.shape), op.axis, at), part.shape), part)
        at += part.shape[op.axis]
    return build.load(build.view(buffer))


def _within(index: Value, extent: int, build: Builder) -> Value:
    return build.apply(Formula.AND, build.apply(Formula.GE, index, 0), build.apply(Formula.LT, index, extent))


def _gather(op: ops.Gather, build: Builder) -> Value:
    shape, buffer, indices = op.index.shape, build.staged(op.x, "the source of `gather`"), []
    for axis, extent in enumerate(shape):
        origin = op.index
        if axis != op.axis:
            counted = build.cast(build.add(ops.Arange(extent, span=op.span)).result, I64)
            origin = build.broadcast(build.reshape(counted, with_item([1] * len(shape), axis, extent)), shape)
        indices.append(Index(origin))
    return build.load(View(buffer, tuple(indices), shape), _within(op.index, op.x.shape[op.axis], build))


def _histogram(op: ops.Histogram, build: Builder) -> Value:
    counts = build.staged(build.constant(0, I32, (op.bins,)), "the counts of `histogram`")
    mask = _within(op.x, op.bins, build)
    mask = build.apply(Formula.AND, mask, op.mask) if op.mask else mask
    view, ones = View(counts, (Index(op.x),), op.x.shape), build.constant(1, I32, op.x.shape)
    build.add(ops.Atomic(ops.AtomicKind.ADD, view, (ones,), mask, scope="block", span=op.span))
    return build.load(build.view(counts))
