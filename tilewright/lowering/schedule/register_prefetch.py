"""Pipelines a loop on a chip with no asynchronous copies: the next iteration's operands wait in registers.

    store(keys, load(k[0])); store(values, load(v[0]))
    for n in range(0, N, BN):
        following = load(k[n + BN])                 masked off past the end
        s = dot(q, keys.T)
        store(keys, following)
        following = load(v[n + BN])
        acc = dot(softmax(s), values, acc)
        store(values, following)

Each operand has one buffer, which is refilled after the last `dot` that needs it. Its load starts after the refill
before that one, so only the operands of one `dot` are in registers at a time. The barriers are inserted later.
"""

from __future__ import annotations

from collections import defaultdict

from tilewright.lowering.builder import Builder
from tilewright.lowering.canonical.loops import NO_DIRECTION, direction_of
from tilewright.lowering.remarks import Remark, Rewrite
from tilewright.lowering.schedule.load_groups import StreamedLoad
from tilewright.lowering.schedule.mma_selection import StagedOperands
from tilewright.lowering.schedule.rings import read_from_slot
from tilewright.lowering.schedule.streams import PipelineAnalysis, asks_for_stages
from tilewright.semantic.analysis.analyses import Analyses
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Op, Region, Value
from tilewright.semantic.ir.formulas import Formula
from tilewright.semantic.ir.ops.values import constant_of

_REASON = "a prefetched operand"


def prefetch_through_registers(
    analyses: Analyses, pipeline: PipelineAnalysis, room_bytes: int, remarks: list[Remark]
) -> StagedOperands | None:
    """Returns None if it changed nothing."""
    loops: dict[ops.Loop, list[StreamedLoad]] = defaultdict(list)
    for group in pipeline.groups:
        for stream in group.streams if group.loop else ():
            assert group.loop is not None
            if group.region is not group.loop.body:
                remarks.append(Remark(stream.load.span, "not prefetched: it is in a branch"))
            elif pipeline.address_ops(stream, group.loop) is None:
                why = "its indices come from the iteration before, a branch or a loop"
                remarks.append(Remark(stream.load.span, f"not prefetched: {why}"))
            else:
                loops[group.loop].append(stream)
    staged, prefetchers = StagedOperands(), []
    for loop, streams in loops.items():
        size, direction = sum(x.load.result.type.bytes for x in streams), direction_of(loop, analyses.ranges)
        obstacles = {
            "the next iteration's operands would take too many registers": bool(pipeline.caution)
            and not asks_for_stages(loop),
            "it may leave early": constant_of(loop.leave) is not False,
            NO_DIRECTION: not direction,
            "its operands would wait in registers throughout an inner loop": any(
                op in loops for op in loop.body.walk()
            ),
            f"shared memory has no room for its {size:,} bytes of operands": size > room_bytes,
        }
        if reason := next((text for text, holds in obstacles.items() if holds), None):
            remarks.append(Remark(loop.span, f"not pipelined: {reason}"))
            continue
        prefetchers.append(_Prefetcher(loop, direction > 0, streams, pipeline))
        text = f"prefetched into registers an iteration ahead, and from there into one stage of {size:,} bytes"
        remarks += [Remark(stream.load.span, text, Rewrite.REGISTER_PREFETCH) for stream in streams]
    for prefetcher in prefetchers:
        prefetcher.rewrite(analyses.program.body, staged)
    return staged if prefetchers else None


def is_refill(op: Op | None) -> bool:
    """Whether it is a store of this pass. The load that it stores is an iteration ahead already."""
    buffer = op.view.memory.producer if isinstance(op, ops.Store) else None
    return isinstance(buffer, ops.Shared) and buffer.reason == _REASON


class _Prefetcher:
    def __init__(
        self, loop: ops.Loop, counts_up: bool, streams: list[StreamedLoad], pipeline: PipelineAnalysis
    ) -> None:
        self._loop, self._precedes, self._streams = loop, Formula.LT if counts_up else Formula.GT, streams
        self._into_registers = {stream: pipeline.is_read_into_registers(stream) for stream in streams}
        self._address_ops = {stream: pipeline.address_ops(stream, loop) or [] for stream in streams}
        self._refills: dict[Op, list[StreamedLoad]] = defaultdict(list)
        """The operands whose buffers are refilled after each op of the body."""
        for stream in streams:
            self._refills[self._refill_point(stream)].append(stream)

    def _refill_point(self, stream: StreamedLoad) -> Op:
        """The first `dot` after which the buffer is not read. A tile that is converted first is read well before it."""
        body, readers = self._loop.body.ops, {stream.load, *(dot for dot, _ in stream.direct)}
        within = [list(Region([], [op]).walk()) for op in body]
        last_read = max(i for i, inner in enumerate(within) if readers.intersection(inner))
        dots = (i for i in range(last_read, len(body)) if any(isinstance(op, ops.Dot) for op in within[i]))
        return body[next(dots, -1)]

    def rewrite(self, body: Region, staged: StagedOperands) -> None:
        loop, before, build = self._loop, Builder(self._loop.span), Builder(self._loop.span)
        buffers = {}
        for stream in self._streams:
            view = stream.load.view
            buffers[stream] = before.view(before.buffer(view.dtype, view.shape, _REASON))
            buffers[stream].memory.name = f"{view.memory.name}_stage"

        def refill(tiles: dict[StreamedLoad, Value], into: Builder) -> None:
            into.ops += [ops.Store(buffers[stream], tile, span=stream.load.span) for stream, tile in tiles.items()]

        refill(self._load(self._streams, loop.start, {}, before), before)
        following, value_map = build.apply(Formula.ADD, loop.counter, loop.step), dict[Value, Value]()
        start = 0
        for end, op in enumerate(loop.body.ops, 1):
            if streams := self._refills.get(op):
                tiles = self._load(streams, following, value_map, build)
                build.ops += loop.body.ops[start:end]
                refill(tiles, build)
                start = end
        loop.body.ops = [*build.ops, *loop.body.ops[start:]]
        for stream in self._streams:
            read_from_slot(stream, buffers[stream], staged, self._into_registers[stream])
        for region in list(body.regions()):
            region.ops = [x for op in region.ops for x in ((*before.ops, op) if op is loop else (op,))]

    def _load(
        self, streams: list[StreamedLoad], counter: Value, value_map: dict[Value, Value], build: Builder
    ) -> dict[StreamedLoad, Value]:
        """Loads the tiles of the iteration with this counter. `value_map` has what is computed for it so far."""
        loop = self._loop
        assert loop.stop is not None
        value_map[loop.counter], exists = counter, build.apply(self._precedes, counter, loop.stop)
        needed = {op for stream in streams for op in (*self._address_ops[stream], stream.load)}
        for op in loop.body.ops:
            if op in needed and op.results[0] not in value_map:
                if isinstance(cloned := op.clone(value_map), ops.Load):
                    cloned.mask = build.apply(Formula.AND, cloned.mask, exists) if cloned.mask else exists
                build.add(cloned)
        return {stream: value_map[stream.load.result] for stream in streams}
