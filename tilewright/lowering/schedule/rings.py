"""The rings of buffers between the producer and the consumer, and each role's side of them.

Each role keeps its place in a ring as one count, whose low bits are the stage and whose next bit is the parity.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from tilewright.lang.records import record
from tilewright.layouts.shapes import next_power_of_two
from tilewright.lowering.builder import Builder
from tilewright.lowering.schedule.edges import are_whole, copy_in_parts, unbounded
from tilewright.lowering.schedule.load_groups import LoadGroup, Ring, StreamedLoad
from tilewright.lowering.schedule.mma_selection import StagedOperands
from tilewright.lowering.schedule.pairing import BOTH_BLOCKS, half_of
from tilewright.lowering.schedule.streams import PipelineAnalysis
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Op, Region, Value, clone_region
from tilewright.semantic.ir.dataflow import LOADS_AND_CONTROL, remove_dead
from tilewright.semantic.ir.dtypes import BOOL, I64
from tilewright.semantic.ir.formulas import Formula
from tilewright.semantic.ir.types import Tile
from tilewright.semantic.ir.views import Index, View
from tilewright.targets import Feature

Counts = dict[Ring, Value]
Hook = Callable[[Builder, Counts], object]


@record
class RingMemory:
    buffers: dict[StreamedLoad, Value]
    full: Value
    empty: Value


class RingRewriter:
    """Inserts ops by hooks around existing ones, and carries each ring's use count through loops and branches."""

    def __init__(self) -> None:
        self.before: dict[Op, list[Hook]] = defaultdict(list)
        self.after: dict[Op, list[Hook]] = defaultdict(list)
        self.advanced: dict[Region | Op, list[Ring]] = defaultdict(list)
        """The rings that move on by a stage at the end of a region, or after an op and its hooks."""

    def rewrite(self, region: Region, counts: Counts, build: Builder) -> None:
        for op in region.ops:
            build.span = op.span
            for hook in self.before.get(op, ()):
                hook(build, counts)
            self._enter(op, counts)
            build.add(op)
            for hook in self.after.get(op, ()):
                hook(build, counts)
            self._advance(op, counts, build)
        self._advance(region, counts, build)
        region.ops = build.ops

    def _advance(self, after: Region | Op, counts: Counts, build: Builder) -> None:
        for ring in self.advanced.get(after, ()):
            counts[ring] = _advanced(ring, counts[ring], build)

    def _enter(self, op: Op, counts: Counts) -> None:
        inner: list[Region | Op] = [region for top in op.regions for region in top.regions()]
        inner += [each for top in op.regions for each in top.walk()]
        moving = list(dict.fromkeys(ring for part in inner for ring in self.advanced.get(part, ())))
        for region in op.regions:
            inside = dict(counts)
            if isinstance(op, ops.Loop):
                op.initial += tuple(counts[ring] for ring in moving)
                inside |= {ring: Value(Tile(I64), "step") for ring in moving}
                region.arguments += [inside[ring] for ring in moving]
            self.rewrite(region, inside, Builder(op.span))
            region.results += [inside[ring] for ring in moving]
        for ring in moving:
            counts[ring] = Value(Tile(I64), "step", op)
            op.results.append(counts[ring])


class Rings:
    def __init__(self, pipeline: PipelineAnalysis, head: Builder) -> None:
        self._pipeline, self._start, self._ranks = pipeline, head.constant(0), [head.constant(i) for i in (0, 1)]
        self._memory: dict[Ring, RingMemory] = {}
        self._rings, names = pipeline.rings, Counter[str]()
        for ring in pipeline.rings:
            buffers = {}
            for streams in ring.slots:
                view = streams[0].load.view
                buffer = head.buffer(view.dtype, (ring.stages, *streams[0].tile.shape), "a ring of operands")
                names[name := f"{view.memory.name}_ring"] += 1
                buffer.name = name if names[name] == 1 else f"{name}_{names[name]}"
                buffers.update(dict.fromkeys(streams, buffer))
            guarded, arrivals = tuple(dict.fromkeys(buffers.values())), (ring.groups[0].signals, 1 + ring.multicast)
            full, empty = (head.add(ops.MBarriers(ring.stages, n, guarded, span=head.span)).result for n in arrivals)
            full.name, empty.name = "full", "empty"
            self._memory[ring] = RingMemory(buffers, full, empty)

    def _rewrite(self, rewriter: RingRewriter, work: Region) -> Counts:
        """Returns the counts at the end."""
        counts = dict.fromkeys(self._rings, self._start)
        rewriter.rewrite(work, counts, Builder(self._pipeline.span))
        return counts

    def producer(self, work: Region) -> Region:
        """The producer's body: a copy of the kernel's loops with only the copies, and what those depend on."""
        value_map: dict[Value, Value] = {}
        region, rewriter = clone_region(work, value_map), RingRewriter()
        regions = dict(zip(work.regions(), region.regions()))
        for old, new in regions.items():
            new.ops = [clone for op, clone in zip(old.ops, new.ops) if self._is_for_producer(op)]
        for group in self._pipeline.groups:
            loads = [op for x in group.streams if isinstance(op := value_map[x.load.result].producer, ops.Load)]
            rewriter.after[loads[-1]].append(partial(self._fill, group, loads))
            rewriter.advanced[regions[group.region]].append(group.ring)
        counts, tail = self._rewrite(rewriter, region), Builder(self._pipeline.span)
        for ring in filter(self._is_released_by_commits, self._memory):  # No commit may reach a block that has ended.
            for _ in range(ring.stages):
                await_stage(self._memory[ring].empty, ring, 1, tail, counts)
                counts[ring] = _advanced(ring, counts[ring], tail)
        region.ops += tail.ops
        remove_dead(region, also=LOADS_AND_CONTROL)
        return region

    def _is_released_by_commits(self, ring: Ring) -> bool:
        """Blackwell's tensor cores release what they read by themselves, so that the consumer need not await them."""
        return self._pipeline.target.has(Feature.TCGEN05) and any(x.direct for slot in ring.slots for x in slot)

    def _is_for_producer(self, op: Op) -> bool:
        if isinstance(op, ops.Assume):
            needs = [op.condition, *(x for outer in self._pipeline.ancestors.get(op, ()) for x in outer.controls)]
            is_scalar = all(not x.is_tile for x in self._pipeline.backward_slice(needs))
            return self._pipeline.can_run_ahead(needs) and is_scalar
        return op.pure or isinstance(op, (ops.Load, ops.Loop, ops.If))

    def _fill(self, group: LoadGroup, loads: list[ops.Load], build: Builder, counts: Counts) -> None:
        ring = self._memory[group.ring]
        stage = await_stage(ring.empty, group.ring, 1, build, counts)
        full, span = barrier_at(ring.full, stage), build.span
        bulk_bytes = sum(stream.tile.bytes for stream in group.streams if stream.by_tma)
        if narrowed := {stream: load for stream, load in zip(group.streams, loads) if stream.has_edges}:
            slots = [slot_of(ring.buffers[stream], stage, build) for stream in narrowed]
            _fill_narrowed(narrowed, slots, full, bulk_bytes, build)
        elif bulk_bytes:
            build.add(ops.Arrive(full, build.constant(bulk_bytes), span=span))
        for stream, load in zip(group.streams, loads):
            if stream.has_edges:
                continue
            slot = slot_of(ring.buffers[stream], stage, build)
            if stream.multicast:
                longer = slot.shape.index(max(slot.shape))
                halves = half_of(slot, longer, build), half_of(load.view, longer, build)
                build.add(ops.TmaLoad(*halves, full, build.constant(BOTH_BLOCKS), load.evict, span=load.span))
            elif stream.halved is not None:
                source = half_of(load.view, stream.halved, build)
                build.add(ops.TmaLoad(slot, source, full, evict=load.evict, span=load.span))
            elif stream.by_tma:
                source = stream.column.source(load.view, build) if stream.column else load.view
                build.add(ops.TmaLoad(slot, source, full, evict=load.evict, span=load.span))
            else:
                mask = build.broadcast(load.mask, slot.shape) if load.mask else build.constant(True, BOOL, slot.shape)
                build.add(ops.CopyAsync(slot, load.view, mask, span=load.span))
        if not all(stream.by_tma for stream in group.streams):
            build.add(ops.CopyArrive(full, span=span))

    def consumer(self, work: Region) -> StagedOperands:
        """Rewrites the kernel's own code to take each stage before its first use, and release it after its last."""
        rewriter, staged = RingRewriter(), StagedOperands()
        for group in self._pipeline.groups:
            rewriter.advanced[group.region].append(group.ring)
            rewriter.before[group.first_use].append(partial(self._take, group, staged))
            rewriter.after[group.last_use].append(partial(self._release, group.ring))
            for stream in group.streams:
                rewriter.before[stream.load] += [partial(_read_column, stream, stream.load.view)] * bool(stream.column)
        self._rewrite(rewriter, work)
        return staged

    def _take(self, group: LoadGroup, staged: StagedOperands, build: Builder, counts: Counts) -> None:
        memory = self._memory[group.ring]
        stage = await_stage(memory.full, group.ring, 0, build, counts)
        for stream in group.streams:
            slot = slot_of(memory.buffers[stream], stage, build)
            read_from_slot(stream, slot, staged, self._pipeline.is_read_into_registers(stream))

    def _release(self, ring: Ring, build: Builder, counts: Counts) -> None:
        empty = barrier_at(self._memory[ring].empty, position_of(ring, counts, build)[0])
        if self._is_released_by_commits(ring):
            both = build.constant(BOTH_BLOCKS) if ring.multicast or self._pipeline.paired is not None else None
            build.add(ops.Tcgen05Commit(empty, both, span=build.span))
            return
        for peer in self._ranks if ring.multicast else [None]:
            build.add(ops.Arrive(replace(empty, peer=peer), span=build.span))


def _fill_narrowed(
    loads: dict[StreamedLoad, ops.Load], slots: list[View], full: View, bulk_bytes: int, build: Builder
) -> None:
    """Makes the stage's one arrival. At an edge the producer first awaits and fences its own copies."""
    span, whole, cut = build.span, Builder(build.span), Builder(build.span)
    whole.add(ops.Arrive(full, whole.constant(bulk_bytes), span=span))
    for (stream, load), slot in zip(loads.items(), slots):
        whole.add(ops.TmaLoad(slot, unbounded(load.view), full, evict=load.evict, span=load.span))
        cut.span = load.span
        copy_in_parts(slot, load.view, stream.contiguous, cut)
    cut.ops += [ops.CopyCommit(span=span), ops.CopyWait(0, span=span)]
    cut.add(ops.Arrive(full, cut.constant(bulk_bytes - sum(slot.tile.bytes for slot in slots)), span=span))
    inside = are_whole([load.view for load in loads.values()], build)
    build.add(ops.If(inside, Region([], whole.ops), Region([], cut.ops), span=span))


def read_from_slot(stream: StreamedLoad, slot: View, staged: StagedOperands, into_registers: bool) -> None:
    """A load that only `dot`s use stays as it is. It is dead once they have become MMAs that read the slot."""
    load, views = stream.load, {stream.load.result: slot}
    for transpose in stream.transposes:
        views[transpose.result] = _permuted(views[transpose.x], transpose.order)
    staged.update({(dot, i): views[(dot.a, dot.b)[i]] for dot, i in stream.direct})
    if into_registers:
        load.view, load.mask, load.cache, load.evict = slot, None, None, None


def _read_column(stream: StreamedLoad, written: View, build: Builder, counts: Counts) -> None:
    assert stream.column is not None
    stream.load.view = stream.column.within(stream.load.view, written, build)


def position_of(ring: Ring, counts: Counts, build: Builder) -> tuple[Value, Value]:
    """The stage and the parity."""
    count, period = counts[ring], next_power_of_two(ring.stages)
    return build.apply(Formula.MOD, count, period), build.apply(Formula.FLOOR_DIV, count, period)


def await_stage(barriers: Value, ring: Ring, flip: int, build: Builder, counts: Counts) -> Value:
    """Waits on the barrier of the current stage, and returns that stage. With `flip`, for the round before."""
    stage, parity = position_of(ring, counts, build)
    parity = build.apply(Formula.XOR, parity, flip) if flip else parity
    build.add(ops.Wait(barrier_at(barriers, stage), parity, span=build.span))
    return stage


def _advanced(ring: Ring, count: Value, build: Builder) -> Value:
    following, period = build.apply(Formula.ADD, count, 1), next_power_of_two(ring.stages)
    if period > ring.stages:
        wraps = build.apply(Formula.EQ, build.apply(Formula.MOD, following, period), ring.stages)
        following = build.apply(
            Formula.WHERE, wraps, build.apply(Formula.ADD, following, period - ring.stages), following
        )
    return build.apply(Formula.MOD, following, 2 * period)


def barrier_at(barriers: Value, stage: Value) -> View:
    return View(barriers, (Index(stage),), ())


def slot_of(buffer: Value, stage: Value, build: Builder) -> View:
    zero, shape = build.constant(0), buffer.shape[1:]
    return View(buffer, (Index(stage), *(Index(zero, axis) for axis in range(len(shape)))), shape)


def _permuted(view: View, order: tuple[int, ...]) -> View:
    indices = tuple(x if x.axis is None else replace(x, axis=order.index(x.axis)) for x in view.indices)
    return replace(view, indices=indices, shape=tuple(view.shape[axis] for axis in order))
