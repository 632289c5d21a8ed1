"""Inserts the barriers and proxy fences that make a role's synchronous accesses happen in program order.

    tma_store_wait(1)          only the leader has seen that the buffer is free,
      sync_threads()           so the others must wait for it
    store(out, tile)
      fence_async()            each writer publishes its part to TMA,
      sync_threads()           and the leader waits for them all
    tma_store(c[...], out)

The pass is a forward data-flow analysis of the accesses that a role has made since its last barrier.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from enum import IntEnum

from tilewright.lang.records import record
from tilewright.lowering.memory.allocation import MemoryPlan
from tilewright.lowering.schedule.dependences import ring_of
from tilewright.lowering.schedule.roles import RolePlan, WarpPartition
from tilewright.lowering.sync.hazards import Hazards, MemoryAccess, Threads
from tilewright.semantic.analysis.analyses import Analyses
from tilewright.semantic.ir import ops, traits
from tilewright.semantic.ir.core import Op, Region, Value
from tilewright.semantic.ir.dataflow import used_values
from tilewright.semantic.ir.effects import Access, Completion, Effect, Effectful, Order, effects_of, order_of
from tilewright.semantic.ir.ops.asynchronous import BulkTransfer
from tilewright.semantic.ir.ops.memory import tensor_orders

_MOST_ACCESSES = 64


class _Stragglers(IntEnum):
    """Which threads may still be at a `wait`. An arrival could move that mbarrier on a phase before they see it."""

    NONE = 0
    OTHER_WARPGROUPS = 1
    BEFORE_MMA = 2
    """The warpgroup has since started a `wgmma`, so a `wgmma_wait` synchronizes its threads."""
    SOME = 3


@record
class _State:
    unsynchronized: frozenset[MemoryAccess] = frozenset()
    """The accesses since the role's last barrier."""
    unfenced: frozenset[MemoryAccess] = frozenset()
    """The accesses since the last proxy fence to memory that TMA or `wgmma` also uses."""
    straggling: _Stragglers = _Stragglers.NONE

    @property
    def needs_global_fence(self) -> bool:
        return any(isinstance(access.storage, str) for access in self.unfenced)

    def join(self, other: _State) -> _State:
        straggling = max(self.straggling, other.straggling)
        return _State(self.unsynchronized | other.unsynchronized, self.unfenced | other.unfenced, straggling)

    def synchronized(self) -> _State:
        return _State(unfenced=self.unfenced)

    def fenced(self) -> _State:
        """A fence counts as part of the accesses before it, so other threads have yet to wait for it.

        Copies that all the threads have seen land are the exception, as each thread's own fence covers them all.
        """
        own = {access for access in self.unfenced if access.threads is not Threads.COPIES}
        return _State(self.unsynchronized | own, frozenset(), self.straggling)

    def after_iteration(self, depth: int) -> _State:
        return replace(self, unsynchronized=frozenset(_aged(access, depth) for access in self.unsynchronized))


def insert_barriers(analyses: Analyses, roles: RolePlan, memory: MemoryPlan) -> None:
    body, flow = analyses.program.body, _BarrierAnalysis(analyses, roles, memory)
    while flow.changed:
        flow.run(body)
    # An acquire makes the writes of others visible to the threads. TMA sees them only after a proxy fence.
    has_tma = any(isinstance(op, BulkTransfer) for op in body.walk())
    for region in list(body.regions()):
        rewritten: list[Op] = []
        for op in region.ops:
            rewritten += [ops.ProxyFence(flow.fences[op], span=op.span)] if op in flow.fences else []
            rewritten += [ops.RoleBarrier(span=op.span), op] if op in flow.barriers else [op]
            rewritten += [ops.RoleBarrier(span=op.span)] if op in flow.barriers_after else []
            if has_tma and isinstance(op, ops.Atomic) and op.view.is_global and Order.ACQUIRE in op.order():
                rewritten.append(ops.ProxyFence(global_too=True, span=op.span))
        if region in flow.fences:
            rewritten.append(ops.ProxyFence(flow.fences[region], span=region.ops[-1].span))
        region.ops = rewritten


class _BarrierAnalysis:
    def __init__(self, analyses: Analyses, roles: RolePlan, memory: MemoryPlan) -> None:
        self._analyses, self._roles, self._memory, self._hazards = analyses, roles, memory, Hazards(analyses)
        self._used = used_values(analyses.program.body)
        self._back_edges: dict[Op, _State] = {}
        self._loops: list[tuple[Op, frozenset[MemoryAccess]]] = []
        """The loops around the current op, outermost first, each with the accesses unsynchronized at its entry."""
        self.fences: dict[Op | Region, bool] = {}
        self.barriers: set[Op] = set()
        self.barriers_after: set[Op] = set()
        self.changed = True
        self._hoisted = False
        """This pass has put a barrier before a loop that it had entered, so all its states from there on are stale."""
        every = [(op, effect) for op in analyses.program.body.walk() for effect in effects_of(op)]
        self._written = {self._access_of(op, e).storage for op, e in every if e.access is not Access.READ}
        self._by_other_proxy = {_anywhere(self._access_of(op, e)) for op, e in every if e.async_proxy}
        # Atomics with an order let others write the tensors that this kernel only reads.
        if tensor_orders(analyses.program.body):
            self._written |= {self._access_of(op, e).storage for op, e in every if e.view.is_global}
        self._finished_by: dict[Completion, set[MemoryAccess]] = defaultdict(set)
        for op, effect in every:
            self._finished_by[effect.completion].add(_anywhere(self._access_of(op, effect)))
        self._copies_signal = {op.barrier.memory for op, _ in analyses.op_contexts() if isinstance(op, ops.CopyArrive)}
        self._refilled = _refilled_rings(analyses.program.body)
        self._fenced_by_producer = {memory.allocation_of(x) for buffers in self._refilled.values() for x in buffers}

    def run(self, body: Region) -> None:
        """One pass over the body. After an insertion the old back-edge states are stale, so they are not joined in."""
        before, self._tails = len(self.fences) + len(self.barriers), dict[Op, _State]()
        self._hoisted = False
        self._visit(body, _State(), self._roles.partitions[body], 0)
        inserted = len(self.fences) + len(self.barriers) > before
        if not inserted:
            self._tails = {op: tail.join(self._back_edges.get(op, tail)) for op, tail in self._tails.items()}
        self.changed = inserted or self._tails != self._back_edges
        self._back_edges = {} if self._hoisted else self._tails

    def _access_of(self, op: Op, effect: Effect) -> MemoryAccess:
        view, layout = effect.view, effect.tile and effect.tile.layout
        storage = self._analyses.storage(view.memory) if view.is_global else self._memory.allocation_of(view.memory)
        one = isinstance(op, traits.IssuedByOneThread) or (not view.shape and effect.access is not Access.READ)
        unordered = None
        if isinstance(op, ops.Atomic) and op.kind.formula and not self._used.intersection(op.results):
            unordered = op.kind
        return MemoryAccess(storage, view, effect.access, layout or (Threads.LEADER if one else Threads.ANY), unordered)

    def _visit(self, region: Region, state: _State, partition: WarpPartition, depth: int) -> _State:
        for op in region.ops:
            match op:
                case ops.If():
                    first, second = (self._visit(inner, state, partition, depth) for inner in op.regions)
                    state = first.join(second)
                case ops.Loop():
                    state = state.synchronized() if op in self.barriers else state
                    head = state.join(self._back_edges.get(op, state))
                    self._loops.append((op, frozenset(_aged(access, 0) for access in state.unsynchronized)))
                    tail = self._tails[op] = self._visit(op.body, head, partition, depth + 1).after_iteration(depth + 1)
                    self._loops.pop()
                    state = tail if self._analyses.ranges.always_runs(op) else tail.join(state)
                case ops.Specialize():
                    self._fence(op, state, bool(state.unfenced))
                    outer, self._loops = self._loops, []
                    for role in op.roles:
                        end = self._visit(role.body, _State(), self._roles.partitions[role.body], depth)
                        self._fence(role.body, end, bool(end.unfenced))
                    state, self._loops = _State(), outer
                case _ if isinstance(op, Effectful) or op in self._memory.scratch:
                    state = self._step(op, state, partition)
        return state

    def _fence(self, before: Op | Region, state: _State, needed: bool) -> _State:
        if needed or before in self.fences:
            self.fences[before] = self.fences.get(before, False) or state.needs_global_fence
        return state.fenced() if before in self.fences else state

    def _step(self, op: Op, state: _State, partition: WarpPartition) -> _State:
        order, scratch = order_of(op), self._memory.scratch.get(op)
        effects = [(effect, self._access_of(op, effect)) for effect in effects_of(op)]
        effects = [(effect, access) for effect, access in effects if access.storage in self._written]
        accesses = [access for _, access in effects]
        accesses += [MemoryAccess(scratch, None, Access.WRITE, Threads.ANY)] if scratch else []
        crosses = any(e.async_proxy and access.may_conflict(old) for e, access in effects for old in state.unfenced)
        state = self._fence(op, state, crosses or (Order.RELEASE in order and bool(state.unfenced)))
        may_insert = not (partition.elected or Order.RENDEZVOUS in order or self._hoisted)
        if may_insert and self._needs_barrier(op, accesses, state):
            self.barriers.add(position := self._barrier_position(op, accesses, state))
            self._hoisted = position is not op
        if op in self.barriers or Order.RENDEZVOUS in order:
            state = state.synchronized()
        at_once = [access for effect, access in effects if effect.completion is Completion.AT_ONCE]
        state = self._record(state, [access for access in at_once if access.storage not in self._fenced_by_producer])
        if scratch:
            state = self._record(state.synchronized(), [MemoryAccess(scratch, None, Access.READ, Threads.ANY)])
        elif isinstance(op, ops.Atomic) and Order.ACQUIRE in order and not partition.elected:
            self.barriers_after.add(op)
            state = state.synchronized()
        return self._after_waiting(op, state, partition)

    def _barrier_position(self, op: Op, accesses: list[MemoryAccess], state: _State) -> Op:
        """The op that the barrier goes before: an enclosing loop, if only accesses from before that loop need it."""
        for loop, entering in self._loops if op not in self.barriers else ():
            inside = frozenset(x for x in state.unsynchronized if _aged(x, 0) not in entering)
            if not self._needs_barrier(op, accesses, replace(state, unsynchronized=inside)):
                return loop
        return op

    def _needs_barrier(self, op: Op, accesses: list[MemoryAccess], state: _State) -> bool:
        by_every_warp = isinstance(op, ops.Arrive) and op.barrier.memory in self._roles.thread_arrivals
        if Order.RELEASE in order_of(op) and not by_every_warp:
            by_leader = all(access.threads is Threads.LEADER for access in accesses if access.view)
            in_order, allowed = [Threads.LEADER] if by_leader else [], _Stragglers.NONE
            if isinstance(op, ops.Arrive) and op.barrier.memory in self._roles.group_arrivals:
                in_order, allowed = [Threads.LEADER, Threads.WARPGROUPS], _Stragglers.OTHER_WARPGROUPS
            if state.straggling > allowed or any(old.threads not in in_order for old in state.unsynchronized):
                return True
        return any(self._hazards.needs_barrier(old, new) for new in accesses for old in state.unsynchronized)

    def _record(self, state: _State, accesses: Iterable[MemoryAccess]) -> _State:
        new = frozenset(accesses)
        unsynchronized = state.unsynchronized | new
        if len(unsynchronized) > _MOST_ACCESSES:
            unsynchronized = frozenset(map(_anywhere, unsynchronized))
        shared = {_anywhere(access) for access in new if any(map(access.may_conflict, self._by_other_proxy))}
        return _State(unsynchronized, state.unfenced | shared, state.straggling)

    def _after_waiting(self, op: Op, state: _State, partition: WarpPartition) -> _State:
        """Applies a wait or a fence. A wait informs only the threads that run it, and only of their own work."""
        if isinstance(op, ops.ProxyFence) and (op.global_too or not state.needs_global_fence):
            return state.fenced()
        if isinstance(op, ops.Wait):
            # Copies that signal a barrier land after their threads have moved on, so the reader must fence.
            landed = self._finished_by[Completion.COPY] if op.barrier.memory in self._copies_signal else ()
            read = map(self._memory.allocation_of, self._refilled.get(op.barrier.memory, ()))
            others = [*landed, *(MemoryAccess(storage, None, Access.READ, Threads.ANY) for storage in read)]
            unfenced = self._record(_State(), (replace(x, threads=Threads.COPIES) for x in others)).unfenced
            return _State(state.unsynchronized, state.unfenced | unfenced, _Stragglers.SOME)
        if isinstance(op, ops.Wgmma):
            return replace(state, straggling=min(state.straggling, _Stragglers.BEFORE_MMA))
        if not isinstance(op, Effectful) or not (awaited := op.awaits()):
            return state
        finished = [access for access in self._finished_by[awaited[0]] if access.storage in self._written]
        if awaited[0] is Completion.COPY:
            return self._record(state, finished)
        if awaited[0] is Completion.WGMMA:
            alone = partition.warps == self._analyses.program.target.warpgroup_warps
            if state.straggling is _Stragglers.BEFORE_MMA:
                state = replace(state, straggling=_Stragglers.NONE if alone else _Stragglers.OTHER_WARPGROUPS)
            finished = [] if alone else [replace(access, threads=Threads.WARPGROUPS) for access in finished]
        done = not isinstance(op, ops.TmaStoreWait) or op.done
        seen = {x for x in finished if done or not isinstance(x.storage, str)}
        return replace(state, unsynchronized=state.unsynchronized | seen)


def _refilled_rings(body: Region) -> dict[Value, list[Value]]:
    """For the empty barriers of a ring, the buffers that threads load from and only this block's TMA copies fill.

    The proxy fence between such a load and the next copy is the producer's, where it holds up no MMA.
    """
    every = list(body.walk())
    loaded = {op.view.memory for op in every if isinstance(op, ops.Load)}
    filled = {op.buffer.memory for op in every if isinstance(op, ops.TmaLoad) and not op.multicast}
    releases = [op for op in every if isinstance(op, ops.Arrive) and op.expected is None]
    rings = [barriers for op in releases if (barriers := ring_of(op))]
    return {x.result: [buffer for buffer in x.ring if buffer in loaded and buffer in filled] for x in rings}


def _aged(access: MemoryAccess, depth: int) -> MemoryAccess:
    return replace(access, depth=min(access.depth, depth))


def _anywhere(access: MemoryAccess) -> MemoryAccess:
    threads = access.threads if isinstance(access.threads, Threads) else Threads.ANY
    return MemoryAccess(access.storage, None, access.kind, threads, access.unordered)
