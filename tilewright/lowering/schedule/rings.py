"""The rings of buffers between the producer and the consumer, and each role's side of them.

Each role counts a ring's uses modulo twice its stages: `count % stages` is the stage, and `count // stages` the parity.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from tilewright.lang.records import record
from tilewright.lowering.builder import Builder
from tilewright.lowering.canonical.cleanup import remove_dead, used_values
from tilewright.lowering.schedule.mma_selection import StagedOperands
from tilewright.lowering.schedule.pairing import BOTH_BLOCKS, half_of
from tilewright.lowering.schedule.streams import LoadGroup, PipelineAnalysis, StreamedLoad
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Op, Region, Value, clone_region
from tilewright.semantic.ir.dtypes import BOOL, I64
from tilewright.semantic.ir.formulas import Formula
from tilewright.semantic.ir.types import Tile
from tilewright.semantic.ir.views import Index, View

Counts = dict[LoadGroup, Value]
Hook = Callable[[Builder, Counts], None]


@record
class _Ring:
    buffers: dict[StreamedLoad, Value]
    full: Value
    empty: Value


class RingRewriter:
    """Inserts ops by hooks around existing ones, and carries each ring's use count through loops and branches."""

    def __init__(self) -> None:
        self.before: dict[Op, list[Hook]] = defaultdict(list)
        self.after: dict[Op | Region, list[Hook]] = defaultdict(list)
        self.advanced: dict[Region, list[LoadGroup]] = defaultdict(list)

    def rewrite(self, region: Region, counts: Counts, build: Builder) -> None:
        for op in region.ops:
            build.span = op.span
            for hook in self.before.get(op, ()):
                hook(build, counts)
            self._enter(op, counts)
            build.add(op)
            for hook in self.after.get(op, ()):
                hook(build, counts)
        for hook in self.after.get(region, ()):
            hook(build, counts)
        for group in self.advanced.get(region, ()):
            counts[group] = build.apply(Formula.MOD, build.apply(Formula.ADD, counts[group], 1), 2 * group.stages)
        region.ops = build.ops

    def _enter(self, op: Op, counts: Counts) -> None:
        moving = [group for top in op.regions for region in top.regions() for group in self.advanced.get(region, ())]
        for region in op.regions:
            inside = dict(counts)
            if isinstance(op, ops.Loop):
                op.initial += tuple(counts[group] for group in moving)
                inside |= {group: Value(Tile(I64), "step") for group in moving}
                region.arguments += [inside[group] for group in moving]
            self.rewrite(region, inside, Builder(op.span))
            region.results += [inside[group] for group in moving]
        for group in moving:
            counts[group] = Value(Tile(I64), "step", op)
            op.results.append(counts[group])


class Rings:
    def __init__(self, pipeline: PipelineAnalysis, head: Builder) -> None:
        self._pipeline, self._rings, self._start = pipeline, dict[LoadGroup, _Ring](), head.constant(0)
        for group in pipeline.groups:
            buffers = {}
            for stream in group.streams:
                view = stream.load.view
                buffers[stream] = head.buffer(view.dtype, (group.stages, *view.shape), "a ring of operands")
                buffers[stream].name = f"{view.memory.name}_ring"
            signals = len({stream.by_tma for stream in group.streams})
            arrivals = signals, 1 + group.multicast
            full, empty = (head.add(ops.MBarriers(group.stages, n, span=head.span)).result for n in arrivals)
            full.name, empty.name = "full", "empty"
            self._rings[group] = _Ring(buffers, full, empty)

    def _rewrite(self, rewriter: RingRewriter, work: Region) -> None:
        rewriter.rewrite(work, dict.fromkeys(self._rings, self._start), Builder(self._pipeline.span))

    def producer(self, work: Region) -> Region:
        """The producer's body: a copy of the kernel's loops with only the copies, and what those depend on."""
        value_map: dict[Value, Value] = {}
        region, rewriter = clone_region(work, value_map), RingRewriter()
        regions = dict(zip(work.regions(), region.regions()))
        for old, new in regions.items():
            new.ops = [clone for op, clone in zip(old.ops, new.ops) if self._is_for_producer(op)]
        for group in self._rings:
            loads = [value_map[stream.load.result].producer for stream in group.streams]
            assert loads[-1] is not None
            rewriter.after[loads[-1]].append(partial(self._fill, group, loads))
            rewriter.advanced[regions[group.region]].append(group)
        self._rewrite(rewriter, region)
        remove_dead(region, thorough=True)
        return region

    def _is_for_producer(self, op: Op) -> bool:
        if isinstance(op, ops.Assume):
            needs = [op.condition, *(x for outer in self._pipeline.ancestors.get(op, ()) for x in outer.controls)]
            is_scalar = all(not x.is_tile for x in self._pipeline.backward_slice(needs))
            return self._pipeline.can_run_ahead(needs) and is_scalar
        return op.pure or isinstance(op, (ops.Load, ops.Loop, ops.If))

    def _fill(self, group: LoadGroup, loads: list[Op | None], build: Builder, counts: Counts) -> None:
        ring, (stage, parity) = self._rings[group], position_of(group, counts[group], build)
        full, span = barrier_at(ring.full, stage), build.span
        build.add(ops.Wait(barrier_at(ring.empty, stage), build.apply(Formula.XOR, parity, 1), span=span))
        if bulk_bytes := sum(stream.load.result.type.bytes for stream in group.streams if stream.by_tma):
            build.add(ops.Arrive(full, build.constant(bulk_bytes), span=span))
        for stream, load in zip(group.streams, loads):
            assert isinstance(load, ops.Load)
            slot = slot_of(ring.buffers[stream], stage, build)
            if stream.multicast:
                rank = build.add(ops.Position(ops.Quantity.CLUSTER_RANK, span=span)).result
                halves = half_of(slot, rank, build), half_of(load.view, rank, build)
                build.add(ops.TmaLoad(*halves, full, build.constant(BOTH_BLOCKS), span=load.span))
            elif stream.by_tma:
                build.add(ops.TmaLoad(slot, load.view, full, span=load.span))
            else:
                mask = build.broadcast(load.mask, slot.shape) if load.mask else build.constant(True, BOOL, slot.shape)
                build.add(ops.CopyAsync(slot, load.view, mask, span=load.span))
        if not all(stream.by_tma for stream in group.streams):
            build.add(ops.CopyArrive(full, span=span))

    def consumer(self, work: Region) -> StagedOperands:
        """Rewrites the kernel's own code to take its operands from the rings."""
        rewriter, staged = RingRewriter(), StagedOperands()
        for loop, dots in self._pipeline.in_flight_dots.items():
            staged.left_in_flight.update(dots)
            rewriter.after[loop.body].append(partial(_wait_for_mmas, len(dots)))
            rewriter.after[loop].append(partial(_wait_for_mmas, 0))
        for group in self._rings:
            rewriter.advanced[group.region].append(group)
            rewriter.before[group.first_use].append(partial(self._take, group, staged))
            inner = group.loop
            if inner and inner.stop and inner in self._pipeline.in_flight_dots and group.region is inner.body:
                rewriter.after[group.region].append(partial(self._release_previous, group, Formula.NE, inner.counter))
                rewriter.after[inner].insert(1, partial(self._release_previous, group, Formula.LT, inner.stop))
            else:
                rewriter.after[group.last_use].append(partial(self._release, group, 0))
        self._rewrite(rewriter, work)
        detach_operands(work, [stream for group in self._rings for stream in group.streams])
        return staged

    def _take(self, group: LoadGroup, staged: StagedOperands, build: Builder, counts: Counts) -> None:
        ring, (stage, parity) = self._rings[group], position_of(group, counts[group], build)
        build.add(ops.Wait(barrier_at(ring.full, stage), parity, span=build.span))
        for stream in group.streams:
            read_from_slot(stream, slot_of(ring.buffers[stream], stage, build), staged)

    def _release(self, group: LoadGroup, back: int, build: Builder, counts: Counts) -> None:
        count = build.apply(Formula.ADD, counts[group], 2 * group.stages - back) if back else counts[group]
        empty = barrier_at(self._rings[group].empty, position_of(group, count, build)[0])
        for peer in [build.constant(rank) for rank in (0, 1)] if group.multicast else [None]:
            build.add(ops.Arrive(replace(empty, peer=peer), span=build.span))

    def _release_previous(self, group: LoadGroup, test: Formula, value: Value, build: Builder, counts: Counts) -> None:
        """Releases the previous iteration's stage, if there was one: that is, if `test(loop.start, value)` holds."""
        assert group.loop is not None
        self._release(group, 1, inner := Builder(build.span), counts)
        build.add(ops.If(build.apply(test, group.loop.start, value), Region([], inner.ops), Region(), span=build.span))


def read_from_slot(stream: StreamedLoad, slot: View, staged: StagedOperands) -> None:
    load, views = stream.load, {stream.load.result: slot}
    for transpose in stream.transposes:
        views[transpose.result] = _permuted(views[transpose.x], transpose.order)
    staged.operands.update({(dot, i): views[(dot.a, dot.b)[i]] for dot, i in stream.direct})
    load.view, load.mask, load.cache, load.evict = slot, None, None, None


def detach_operands(work: Region, streams: list[StreamedLoad]) -> None:
    """Gives placeholder operands to the `dot`s that read a ring, and removes the loads and transposes left unused."""
    for stream in streams:
        for dot, i in stream.direct:
            setattr(dot, "ab"[i], Value((dot.a, dot.b)[i].type))
    candidates: list[Op] = [op for stream in streams for op in (*reversed(stream.transposes), stream.load)]
    while unused := set(candidates) - {value.producer for value in used_values(work)}:
        candidates = [op for op in candidates if op not in unused]
        for region in work.regions():
            region.ops = [op for op in region.ops if op not in unused]


def _wait_for_mmas(in_flight: int, build: Builder, counts: Counts) -> None:
    build.add(ops.WgmmaWait(in_flight, span=build.span))


def position_of(group: LoadGroup, count: Value, build: Builder) -> tuple[Value, Value]:
    return build.apply(Formula.MOD, count, group.stages), build.apply(Formula.FLOOR_DIV, count, group.stages)


def barrier_at(barriers: Value, stage: Value) -> View:
    return View(barriers, (Index(stage),), ())


def slot_of(buffer: Value, stage: Value, build: Builder) -> View:
    zero = build.constant(0)
    return View(buffer, (Index(stage), Index(zero, 0), Index(zero, 1)), buffer.shape[1:])


def _permuted(view: View, order: tuple[int, ...]) -> View:
    indices = tuple(x if x.axis is None else replace(x, axis=order.index(x.axis)) for x in view.indices)
    return replace(view, indices=indices, shape=tuple(view.shape[axis] for axis in order))
