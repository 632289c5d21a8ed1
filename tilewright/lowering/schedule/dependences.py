"""The dependence graph of a region that issues MMAs: what must come before what, and how many iterations before.

    s = wgmma(q, k[stage])          edges:  s -> p, which awaits the MMA
    p = exp(s)                              p -> acc
    acc = wgmma(p, v[stage], acc)           acc -> acc at distance 1, which chains and so awaits nothing
    arrive(empty[stage])                    acc -> arrive, which awaits the MMA because that reads the stage

On Blackwell the accumulators are in tensor memory, so the same edges come from the accesses to their buffers.
Index arithmetic, constants and broadcasts *float*: they are no nodes, and are copied to wherever they are needed.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise

from tilewright.lang.records import record
from tilewright.semantic.analysis.analyses import Analyses
from tilewright.semantic.ir import ops, traits
from tilewright.semantic.ir.core import Op, Region, Value, needed_by, reachable
from tilewright.semantic.ir.effects import Access, effects_of, order_of
from tilewright.semantic.ir.ops.memory import root_buffer
from tilewright.semantic.ir.ops.tensor_memory import TmemTransfer

Mma = traits.MultipliesAsynchronously
_MOST_FLOATING_DEPTH, _MOST_INDEX_DEPTH = 48, 8
_DECLARATIONS = (ops.Position, ops.Alias, traits.AllocatesBuffer)
_RESHAPES = (ops.Broadcast, ops.Reshape, ops.Permute)
_MOVABLE = (ops.Load, ops.Store, ops.Atomic, ops.TmaStore, ops.TmaStoreWait, ops.Assume)
_GLOBAL_WRITES, _STAGED_STORES = "the tensors that the kernel writes", "the buffers that TMA stores read"
"""Accesses to either keep their order, whichever tensor or buffer they name."""


@record
class Edge:
    source: Op
    target: Op
    distance: int = 0
    """How many iterations earlier the source is."""
    awaits: bool = False
    """The source is an MMA, and must have finished."""
    value: Value | None = None
    """What passes along the edge, unless it only orders two accesses."""


def ring_of(op: Op) -> ops.MBarriers | None:
    """The barriers that this op waits for or arrives on, if they are those of a ring that the compiler made."""
    barriers = op.barrier.memory.producer if isinstance(op, (ops.Wait, ops.Arrive, ops.Tcgen05Commit)) else None
    return barriers if isinstance(barriers, ops.MBarriers) and barriers.ring else None


def is_release(op: Op) -> bool:
    return isinstance(op, traits.Arrives) and ring_of(op) is not None


def without_waits(region: Region) -> list[Op]:
    """The region's ops but for the wait after each MMA, since the schedule places its own."""
    return [op for before, op in pairwise([None, *region.ops]) if op and not isinstance(before, Mma)]


def is_fence(op: Op) -> bool:
    """Whether nothing may move across it, and no MMA may be running when it starts."""

    def is_movable(inner: Op) -> bool:
        is_free = inner.pure or isinstance(inner, (ops.If, TmemTransfer, traits.AllocatesBuffer))
        return is_free or (isinstance(inner, _MOVABLE) and not order_of(inner))

    if isinstance(op, ops.Loop):
        return not all(x.pure or isinstance(x, (ops.Load, ops.If)) for x in op.body.walk())
    return not (isinstance(op, Mma) or ring_of(op) or all(map(is_movable, Region([], [op]).walk())))


class SharedState:
    """Names the memory that an op touches, leaving out the tensors that nothing writes."""

    def __init__(self, analyses: Analyses) -> None:
        self._analyses, every = analyses, list(analyses.program.body.walk())
        writes = [e.view for op in every for e in effects_of(op) if e.access is not Access.READ]
        self._written = {analyses.storage(view.memory) for view in writes if view.is_global}
        self._staging = {root_buffer(op.buffer.memory) for op in every if isinstance(op, ops.TmaStore)}

    def accesses(self, op: Op) -> Iterator[tuple[object, bool]]:
        """Each piece of memory, and whether the op changes it. To take or release a ring's stage is to change it."""
        for inner in Region([], [op]).walk():
            if barriers := ring_of(inner):
                yield from ((buffer, True) for buffer in barriers.ring)
            elif isinstance(inner, ops.TmaStoreWait):
                yield _STAGED_STORES, True
                if inner.done:
                    yield _GLOBAL_WRITES, True
            for effect in effects_of(inner):
                memory, writes = effect.view.memory, effect.access is not Access.READ
                if root_buffer(memory) in self._staging:
                    yield _STAGED_STORES, True
                elif not effect.view.is_global:
                    yield root_buffer(memory), writes
                elif self._analyses.storage(memory) in self._written:
                    yield _GLOBAL_WRITES, writes


class DependenceGraph:
    def __init__(self, region: Region, loop: ops.Loop | None, state: SharedState) -> None:
        """With `loop`, whose body the region is, there are also edges between iterations."""
        self.region, self.loop = region, loop
        self.following = dict(zip(region.arguments[1:], region.results[1:])) if loop else {}
        """For each carried value, what the next iteration has in its place."""
        self.floating = _floating(region)
        self.nodes = [op for op in without_waits(region) if op not in self.floating]
        self.mmas = [op for op in self.nodes if isinstance(op, Mma)]
        self.edges: list[Edge] = []
        self.scratch: dict[Value, list[Op]] = defaultdict(list)
        """The nodes that use each buffer which lives for one run of the region."""
        self._add_flow()
        self._add_memory(state)
        self._add_fences()

    @cached_property
    def edges_into(self) -> dict[Op, list[Edge]]:
        found = defaultdict(list)
        for edge in self.edges:
            found[edge.target].append(edge)
        return found

    @cached_property
    def edges_from(self) -> dict[Op, list[Edge]]:
        found = defaultdict(list)
        for edge in self.edges:
            found[edge.source].append(edge)
        return found

    @property
    def is_in_step(self) -> bool:
        """Whether the warpgroups meet at a barrier for each MMA: they fill a buffer for it, or one thread starts it."""
        return bool(self.scratch) or any(isinstance(mma, traits.IssuedByOneThread) for mma in self.mmas)

    def may_outlast_iteration(self, mma: Mma) -> bool:
        """ptxas lets a `wgmma` run across a loop's back edge only if the next use of its registers is another MMA."""
        if not self.loop or any(effect.view.memory in self.scratch for effect in effects_of(mma)):
            return False
        if not isinstance(mma, ops.Wgmma):
            return True
        flows = [edge for edge in self.edges_from[mma] if edge.value]
        in_place = mma.acc.producer not in self.mmas or mma.acc not in self.region.results
        return bool(flows) and in_place and not isinstance(mma.a, Value) and not any(edge.awaits for edge in flows)

    def _add_flow(self) -> None:
        nodes, needs = set(self.nodes), {op: needed_by(op) for op in self.region.ops}
        uses = Counter([*(value for values in needs.values() for value in values), *self.region.results])
        roots: dict[Value, dict[Value, None]] = {}

        def roots_of(value: Value) -> dict[Value, None]:
            return roots.get(value, {value: None})

        for op in self.region.ops:
            if op in self.floating:
                roots[op.result] = {root: None for value in op.operands for root in roots_of(value)}
        for op in self.nodes:
            for value in dict.fromkeys(needs[op]):
                root = root_buffer(value)
                if isinstance(root.producer, traits.AllocatesBuffer) and root.producer in self.floating:
                    self.scratch[root].append(op)
                found = [(root, 0) for root in roots_of(value)]
                found += [(x, 1) for root, _ in found if root in self.following for x in roots_of(self.following[root])]
                for root, distance in found:
                    if (source := root.producer) is None or source not in nodes:
                        continue
                    is_direct = root is (self.following.get(value) if distance else value)
                    chains = is_direct and uses[root] == uses[value] == 1 and _accumulates(source, op, value)
                    self.edges.append(Edge(source, op, distance, isinstance(source, ops.Wgmma) and not chains, root))

    def _add_memory(self, state: SharedState) -> None:
        accesses: dict[object, dict[Op, bool]] = defaultdict(dict)
        for op in self.nodes:
            for memory, writes in state.accesses(op):
                accesses[memory][op] = accesses[memory].get(op, False) or writes
        rings = [barriers for op in self.nodes if (barriers := ring_of(op)) and barriers.size > 1]
        renewed = {*self.scratch, *(buffer for barriers in rings for buffer in barriers.ring)}
        for memory, users in accesses.items():
            rounds = 2 if self.loop and memory not in renewed else 1
            writer, readers, slots = list[tuple[Op, int]](), list[tuple[Op, int]](), _slots_of(memory)
            for iteration, (op, writes) in ((i, use) for i in range(rounds) for use in users.items()):
                earlier = writer + readers * writes
                self._order([(x, (iteration - i) * slots) for x, i in earlier if i == 0], op)
                writer, readers = ([(op, iteration)], []) if writes else (writer, [*readers, (op, iteration)])

    def _add_fences(self) -> None:
        fence, since = list[Op](), list[Op]()
        for op in self.nodes:
            fences = is_fence(op)
            self._order([(x, 0) for x in fence + since * fences], op)
            fence, since = ([op], []) if fences else (fence, [*since, op])

    def _order(self, sources: list[tuple[Op, int]], target: Op) -> None:
        self.edges += [Edge(source, target, distance, _awaits(source, target)) for source, distance in sources]


def _slots_of(memory: object) -> int:
    """An operand's buffer in tensor memory has slots, which the iterations use in turn."""
    if isinstance(memory, Value) and isinstance(memory.producer, ops.Tmem) and len(memory.shape) > 2:
        return memory.shape[0]
    return 1


def _awaits(source: Op, target: Op) -> bool:
    """A commit follows all earlier `tcgen05_mma`s with no wait, and so does one of a kind on the same accumulator."""
    if isinstance(source, ops.Tcgen05Mma) and isinstance(target, ops.Tcgen05Mma):
        return (source.acc.memory, source.kind.spelling) != (target.acc.memory, target.kind.spelling)
    return isinstance(source, Mma) and not isinstance(target, ops.Tcgen05Commit)


def _accumulates(source: Op, target: Op, value: Value) -> bool:
    """Only instructions of one shape may follow each other on an accumulator with no wait (PTX, "wgmma.fence")."""
    if not (isinstance(source, ops.Wgmma) and isinstance(target, ops.Wgmma)):
        return False
    return target.acc is value and source.a.dtype.bytes == target.a.dtype.bytes


def _is_index(value: Value, depth: int = _MOST_INDEX_DEPTH) -> bool:
    """Whether a tile is a few steps of integer arithmetic on ranges and scalars."""
    if not (op := value.producer) or not op.rematerializable or value.dtype.is_float or not depth:
        return False
    return all(_is_index(x, depth - 1) for x in op.operands if x.is_tile)


def _floating(region: Region) -> set[Op]:
    """Float arithmetic never floats, as a copy of a multiply might fuse where the original may not."""
    inputs = {op.result: op.operands for op in region.ops if isinstance(op, ops.Elementwise)}
    assumed = reachable((op.condition for op in region.ops if isinstance(op, ops.Assume)), inputs)
    depths: dict[Value, int] = {}
    indices, local = set[Value](), region.local_values()
    for op in region.ops:
        if not (op.rematerializable or isinstance(op, _DECLARATIONS)) or op.result in assumed:
            continue
        is_index = all(x in indices or not x.is_tile or (x not in local and _is_index(x)) for x in op.operands)
        is_exact = not isinstance(op, ops.Elementwise) or not any(x.dtype.is_float for x in (*op.inputs, op.result))
        depth = 1 + max((depths.get(x, 0) for x in op.operands), default=0)
        if (isinstance(op, _RESHAPES) or (is_index and is_exact)) and depth < _MOST_FLOATING_DEPTH:
            depths[op.result] = depth
            indices.update([op.result] * is_index)
    return {op for op in region.ops if op.results and op.results[0] in depths}
