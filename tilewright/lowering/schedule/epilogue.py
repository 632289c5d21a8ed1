"""Writes results through shared memory and TMA, a few columns at a time, so that the consumer can go on.

An atomic whose result is unused goes the same way, as a TMA reduction.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Sequence, Set
from dataclasses import replace

from tilewright.lang.records import record
from tilewright.layouts.instructions.nvidia.fragments import warpgroup_accumulator
from tilewright.layouts.registers import RegisterLayout
from tilewright.layouts.shapes import linear_part, with_item
from tilewright.lowering.builder import Builder, replace_ops
from tilewright.lowering.canonical.loops import direction_of
from tilewright.lowering.memory.conversions import WHOLE_SECTORS
from tilewright.lowering.remarks import Remark, Rewrite
from tilewright.lowering.schedule.bulk_copies import why_not_tma
from tilewright.lowering.schedule.edges import are_whole, unbounded
from tilewright.lowering.schedule.streams import PipelineAnalysis
from tilewright.semantic.analysis.affine import defined_in, linear_terms
from tilewright.semantic.analysis.analyses import Analyses
from tilewright.semantic.ir import ops, tma
from tilewright.semantic.ir.core import Op, Region, Value
from tilewright.semantic.ir.dataflow import used_values
from tilewright.semantic.ir.effects import effects_of
from tilewright.semantic.ir.ops.asynchronous import TMA_REDUCTIONS
from tilewright.semantic.ir.ops.values import constant_of
from tilewright.semantic.ir.program import Program
from tilewright.semantic.ir.types import Buffer
from tilewright.semantic.ir.views import Index, View
from tilewright.targets import Feature

_PART_BYTES_PER_WARP = 2048
_LEAST_COLUMNS = 16


@record
class Output:
    store: ops.Store | ops.Atomic
    axis: int
    """The axis along which the tile is cut into parts: the one that holds the accumulator's columns."""
    width: int
    contiguous: int | None
    is_staged: bool = True

    @property
    def parts(self) -> int:
        return self.store.view.shape[self.axis] // self.width

    @property
    def halved(self) -> Output:
        """With half the staging. One part has one slot, and several have two."""
        return replace(self, width=max(self.width // (4 if self.parts == 1 else 2), _LEAST_COLUMNS))

    @property
    def staging(self) -> Buffer:
        """Outputs for which this is equal, and which lie alike in their tensors, use one buffer in turn."""
        view = self.store.view
        return Buffer(view.dtype, (min(2, self.parts), *with_item(view.shape, self.axis, self.width)))


def staging_bytes(outputs: list[Output]) -> int:
    return sum(kind.bytes for kind, _ in {(output.staging, output.contiguous) for output in outputs})


def find_outputs(
    analyses: Analyses, pipeline: PipelineAnalysis, remarks: list[Remark], twins: Container[Op] = ()
) -> list[Output]:
    """`twins` repeat other ops for a second tile, whose accesses need no order with those of the first."""
    effects = (effect for op in pipeline.ancestors if op not in twins for effect in effects_of(op))
    views = [effect.view for effect in effects if effect.view.is_global]
    accesses, outputs = Counter(analyses.storage(view.memory) for view in views), []
    used = used_values(analyses.program.body)
    for op in pipeline.ancestors:
        if not (isinstance(op, (ops.Store, ops.Atomic)) and op.view.is_global and len(op.view.shape) == 2):
            continue
        made = pipeline.backward_slice(_written(op))
        if not any(isinstance(value.producer, ops.Dot) for value in made) or min(map(linear_part, op.view.shape)) < 16:
            continue
        loops = [outer for outer in pipeline.ancestors[op] if isinstance(outer, ops.Loop)]
        if reason := _why_not_reduction(op, used) or why_not_tma(unbounded(op.view), analyses):
            pass
        elif op.mask or (isinstance(op, ops.Store) and (op.cache or op.evict)):
            reason = "it has a mask or a cache hint"
        elif accesses[analyses.storage(op.view.memory)] > 1:
            reason = "it must stay in order with the kernel's other accesses to this tensor"
        elif isinstance(op, ops.Store) and not all(_moves_on(op.view, loop, analyses) for loop in loops):
            reason = "two iterations may write the same element, and TMA stores keep no order"
        elif pipeline.order.releases_after(loops[0] if loops else op):
            reason = "a release must wait for it"
        elif analyses.tensors[op.view.memory].extent_bytes < tma.ALIGNMENT_BYTES:
            reason = "the tensor's rows are no multiple of 16 bytes"
        elif not op.view.is_narrowed and any(analyses.ranges[index.origin].low < 0 for index in op.view.indices):
            reason = "the window may start at a negative index"
        if reason:
            remarks.append(Remark(op.span, f"{_verb(op)} from registers: {reason}"))
        else:
            axis = int(not _is_transposed(_written(op)[0]))
            outputs.append(
                Output(op, axis, _part_width(op.view, axis, analyses.program), analyses.contiguity(op.view).axis)
            )
    return outputs


def _part_width(view: View, axis: int, program: Program) -> int:
    """Where warpgroups split the columns, a part would have to be dealt out among them, so one takes both slots."""
    width, line_bytes = linear_part(view.shape[axis]), view.tile.bytes // view.shape[axis]
    part_bytes = _PART_BYTES_PER_WARP * program.warps
    is_split = linear_part(view.shape[1 - axis]) < program.target.warp_mma.rows * program.warps
    if (
        is_split
        and program.target.has(Feature.WGMMA)
        and width == view.shape[axis]
        and view.tile.bytes <= 2 * part_bytes
    ):
        return width
    while width > _LEAST_COLUMNS and width * line_bytes > part_bytes:
        width //= 2
    return width


def _written(op: ops.Store | ops.Atomic) -> Sequence[Value]:
    return [op.value] if isinstance(op, ops.Store) else op.values


def _verb(op: ops.Store | ops.Atomic) -> str:
    return "stored" if isinstance(op, ops.Store) else "updated"


def _why_not_reduction(op: ops.Store | ops.Atomic, used: Set[Value]) -> str | None:
    if isinstance(op, ops.Store):
        return None
    dtype = op.view.dtype
    if not used.isdisjoint(op.results):
        return "its result is used"
    if op.ordering != "relaxed" or op.scope == "system":
        return "a TMA reduction is relaxed, and atomic only within the GPU"
    if dtype not in TMA_REDUCTIONS.get(op.kind, ()) or (dtype.is_float and op.kind is not ops.AtomicKind.ADD):
        return f"TMA has no such `{op.kind.spelling}` of `{dtype}`"  # Its float `min` and `max` drop NaN.
    return None


def _moves_on(view: View, loop: ops.Loop, analyses: Analyses) -> bool:
    """Whether the windows of any two iterations are disjoint."""
    ranges, inside = analyses.ranges, defined_in(loop)
    least_step = min(abs(ranges[loop.step].low), abs(ranges[loop.step].high)) * abs(direction_of(loop, ranges))
    for index in view.indices:
        terms = linear_terms([(index.origin, 1)], inside, ranges)
        stride = sum(factor for value, factor in terms if value is loop.counter) * least_step
        is_linear = all(x is loop.counter or x not in inside or constant_of(x) is not None for x, _ in terms)
        if is_linear and abs(stride) >= (1 if index.axis is None else view.shape[index.axis]):
            return True
    return False


def _is_transposed(x: Value) -> bool:
    op = x.producer
    while isinstance(op, ops.Elementwise):
        op = next(value for value in op.inputs if value.is_tile).producer
    return isinstance(op, ops.Permute) and op.order == (1, 0)


def _in_sectors(output: Output, program: Program, build: Builder) -> Value:
    """Keeps the elements in the warps where the MMA leaves them, as there is no room to rearrange them either.

    Lanes trade just enough for four of them to fill a sector. Stores of partial sectors are slower.
    """
    (x,), order, target = _written(output.store), (1 - output.axis, output.axis), program.target
    layout = warpgroup_accumulator(tuple(x.shape[i] for i in order), program.warps)
    x = _converted(x, layout.permuted(order), "a store takes it as the MMA leaves it", build)
    factor = target.cache.sector_bytes // (target.warp_mma.columns * x.dtype.bytes)
    wider = [(row, column * factor) for row, column in layout.lane]
    if factor < 2 or output.contiguous != output.axis or not {*layout.lane, *layout.register}.issuperset(wider):
        return x
    layout = RegisterLayout.from_threads(layout.shape, [*wider, *layout.warp], target.lanes)
    return _converted(x, layout.permuted(order), WHOLE_SECTORS, build)


def _converted(x: Value, layout: RegisterLayout, reason: str, build: Builder) -> Value:
    converted, canonical = build.add(ops.ConvertLayout(x, reason=reason, span=build.span)).result, layout.canonical()
    return build.add(ops.FixLayout(converted, canonical, str(canonical), span=build.span)).result


def stage_outputs(work: Region, outputs: list[Output], program: Program, head: Builder, remarks: list[Remark]) -> None:
    planned, buffers = {output.store: output for output in outputs}, dict[object, Value]()

    def expand(op: Op, build: Builder) -> list | None:
        if not isinstance(op, (ops.Store, ops.Atomic)) or not (output := planned.get(op)):
            return None
        if not output.is_staged:
            text = f"{_verb(op)} from registers: the rings leave no shared memory to stage it in"
            remarks.append(Remark(op.span, text, Rewrite.SECTOR_STORE))
            _write_by_threads(op, op.view, _in_sectors(output, program, build), build)
            return []
        if is_whole := are_whole([op.view], build) if op.view.is_narrowed else None:
            text = f"{_verb(op)} by TMA where the window lies within the view's bounds, and by the threads elsewhere"
            remarks.append(Remark(op.span, text, Rewrite.NARROWED_STORE))
        else:
            rewrite = Rewrite.TMA_STORE if isinstance(op, ops.Store) else Rewrite.TMA_REDUCTION
            remarks.append(Remark(op.span, f"{_verb(op)} by TMA", rewrite))
        if (key := (output.staging, output.contiguous)) not in buffers:
            buffers[key] = head.buffer(op.view.dtype, output.staging.shape, "a staged TMA store")
            buffers[key].name = f"{op.view.memory.name}_staging"
        buffer, shape, zero = buffers[key], output.staging.shape[1:], build.constant(0)
        for part in range(output.parts):
            start = part * output.width
            if part != 1:  # The previous tile's stores ended long ago, so waiting for them all costs nothing.
                build.add(ops.TmaStoreWait(min(part, 1), span=op.span))
            slot = View(buffer, (Index(build.constant(part % 2)), Index(zero, 0), Index(zero, 1)), shape)
            build.store(slot, build.slice(_written(op)[0], output.axis, start, output.width))
            _write_out(op, build.part(op.view, output.axis, start, output.width), slot, is_whole, build)
        return []

    replace_ops(work, expand)


def _write_by_threads(op: ops.Store | ops.Atomic, view: View, x: Value, build: Builder) -> None:
    if isinstance(op, ops.Store):
        build.store(view, x)
    else:
        build.add(ops.Atomic(op.kind, view, (x,), scope=op.scope, span=build.span))


def _write_out(op: ops.Store | ops.Atomic, view: View, slot: View, is_whole: Value | None, build: Builder) -> None:
    reduction = op.kind if isinstance(op, ops.Atomic) else None
    by_tma, by_threads = ops.TmaStore(unbounded(view), slot, reduction, span=build.span), Builder(build.span)
    if is_whole is None:
        build.add(by_tma)
        return
    _write_by_threads(op, view, by_threads.load(slot), by_threads)
    by_threads.add(ops.ProxyFence(global_too=True, span=build.span))  # Or else whole windows would get this fence too.
    build.add(ops.If(is_whole, Region([], [by_tma]), Region([], by_threads.ops), span=build.span))
