"""Marks each sector of global memory that an op accesses, in the build that measures a kernel's footprint."""

from __future__ import annotations

from math import prod

from tilewright.layouts.global_access import vector_bases
from tilewright.layouts.shapes import log2
from tilewright.layouts.shared_access import register_groups
from tilewright.lowering.abi import SlotKind
from tilewright.lowering.backends.common.addresses import TensorAccess
from tilewright.lowering.backends.common.context import GpuContext
from tilewright.lowering.backends.common.flow import repeat
from tilewright.lowering.backends.common.scalars import FALSE, TRUE, Int, Scalar
from tilewright.lowering.backends.nvidia import ptx
from tilewright.lowering.probes.plan import marks_parameter
from tilewright.semantic.ir.core import Op
from tilewright.semantic.ir.effects import Access, Effect, effects_of
from tilewright.semantic.ir.ops.memory import Atomic, AtomicKind, Transfer


def mark_sectors(op: Op, context: GpuContext) -> None:
    for effect in effects_of(op):
        if effect.view.is_global:
            if isinstance(op, Transfer):
                _mark_vectors(op, effect, context)
            else:
                _mark_rows(op, effect, context)


def _mark(op: Op, effect: Effect, address: Int, when: Int, context: GpuContext) -> None:
    name, shift = context.lowered.analyses.names[effect.view.memory], log2(context.target.cache.sector_bytes)
    sector = (address >> shift) - (context.slot(SlotKind.POINTER, name) >> shift)
    kind = op.kind if isinstance(op, Atomic) else None
    reads = effect.access is not Access.WRITE and kind is not AtomicKind.STORE
    writes = effect.access is not Access.READ and kind is not AtomicKind.LOAD
    for is_written in [False] * reads + [True] * writes:
        marks = context.slot(SlotKind.SCALAR, marks_parameter(name, is_written))
        ptx.store("global", marks + sector, 1, [Int(1, 16).value], when)


def _mark_vectors(op: Transfer, effect: Effect, context: GpuContext) -> None:
    """A vector is aligned, and so lies in one sector."""
    assert effect.tile is not None
    layout = context.layout(effect.tile)
    access, mask = TensorAccess(effect.view, layout, context), context.mask(op.mask, layout)
    for group in register_groups(layout, vector_bases(layout, op.contiguity(context.op_context))):
        (address, inside), wanted = access.element(group[0]), FALSE
        for register in group:
            wanted |= mask[register]
        _mark(op, effect, address, inside & wanted, context)


def _mark_rows(op: Op, effect: Effect, context: GpuContext) -> None:
    """Walks the window of a TMA copy, a row of consecutive elements at a time. The threads of a warp stay together."""
    view, analyses = effect.view, context.lowered.analyses
    name, unit, size = analyses.names[view.memory], analyses.tensors[view.memory].unit, view.dtype.bytes
    assert unit is not None
    extents = [1 if axis is None else view.shape[axis] for axis in view.axes]
    offsets = {*range(0, extents[unit], context.target.cache.sector_bytes // size), extents[unit] - 1}

    def position(d: int, offset: Int) -> tuple[Int, Int]:
        at = context.scalar(view.indices[d].origin) + offset
        return at, at.less(context.scalar(view.extents[d]), signed=False)

    first, width = context.scalar(view.indices[unit].origin), context.scalar(view.extents[unit])
    overlaps = first.less(width) & Int(0, 64).less(first + extents[unit]) & Int(0, 64).less(width)
    columns = [(first + offset).minimum(width - 1).maximum(0) * size for offset in sorted(offsets)]

    def row(carried: list[Scalar]) -> tuple[Int, list[Scalar]]:
        number = rest = Int(carried[0])
        start, is_inside = context.slot(SlotKind.POINTER, name), context.leader & overlaps
        for d in (d for d in range(len(extents)) if d != unit):
            (at, inside), rest = position(d, (rest % extents[d]).to(64)), rest // extents[d]
            start, is_inside = start + at * context.slot(SlotKind.STRIDE, name, d) * size, is_inside & inside
        for offset in columns:
            _mark(op, effect, start + offset, is_inside, context)
        return (number + 1).less(prod(extents) // extents[unit]), [(number + 1).value]

    repeat(TRUE, [Int(0).value], row)
