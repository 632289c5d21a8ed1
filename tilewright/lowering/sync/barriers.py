"""Inserts the barriers and proxy fences that make a role's synchronous accesses happen in program order.

    tma_store_wait(1)          only the leader has seen that the buffer is free,
      sync_threads()           so the others must wait for it
    store(out, tile)
      fence_async()            each writer publishes its part to TMA,
      sync_threads()           and the leader waits for them all
    tma_store(c[...], out)

The pass follows, along every path, what the role has touched since its threads last met.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import IntEnum

from tilewright.lowering.canonical.cleanup import used_values
from tilewright.lowering.memory.allocation import MemoryPlan
from tilewright.lowering.schedule.roles import RolePlan, WarpPartition
from tilewright.lowering.sync.hazards import Hazards, MemoryAccess, Threads
from tilewright.lowering.sync.memory_order import tensor_orders
from tilewright.semantic.analysis.analyses import Analyses
from tilewright.semantic.ir import ops, traits
from tilewright.semantic.ir.core import Op, Region
from tilewright.semantic.ir.effects import Access, Completion, Effect, Effectful, Order, effects_of, order_of
from tilewright.semantic.ir.ops.asynchronous import BulkTransfer

_MOST_TOUCHES = 64


class _Stragglers(IntEnum):
    """Whether a thread may still be at a `wait`. An arrival could let that barrier move on a phase before it looks."""

    NONE = 0
    OTHER_WARPGROUPS = 1
    BEFORE_PRODUCT = 2
    """The warpgroup has since started a `wgmma`, so waiting for products brings it together."""
    SOME = 3


@dataclass(frozen=True)
class _State:
    unmet: frozenset[MemoryAccess] = frozenset()
    """Since the threads last met."""
    unfenced: frozenset[MemoryAccess] = frozenset()
    """Of memory that TMA or `wgmma` also uses, since the last proxy fence."""
    straggling: _Stragglers = _Stragglers.NONE

    def join(self, other: _State) -> _State:
        return _State(self.unmet | other.unmet, self.unfenced | other.unfenced, max(self.straggling, other.straggling))

    def met(self) -> _State:
        return _State(unfenced=self.unfenced)

    def fenced(self) -> _State:
        """A fence counts as part of the accesses before it, so other threads have yet to wait for it."""
        return _State(self.unmet | self.unfenced, frozenset(), self.straggling)

    def after_trip(self, depth: int) -> _State:
        return replace(self, unmet=frozenset(_aged(touch, depth) for touch in self.unmet))


def insert_barriers(analyses: Analyses, roles: RolePlan, memory: MemoryPlan) -> None:
    body, flow = analyses.program.body, _Flow(analyses, roles, memory)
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


class _Flow:
    def __init__(self, analyses: Analyses, roles: RolePlan, memory: MemoryPlan) -> None:
        self._knowledge, self._roles, self._memory, self._hazards = analyses, roles, memory, Hazards(analyses)
        self._used = used_values(analyses.program.body)
        self._back_edges: dict[Op, _State] = {}
        self._loops: list[tuple[Op, frozenset[MemoryAccess]]] = []
        """Those around the current op, outermost first, each with what was unmet on the way in."""
        self.fences: dict[Op | Region, bool] = {}
        self.barriers: set[Op] = set()
        self.barriers_after: set[Op] = set()
        self.changed = True
        every = [(op, effect) for op in analyses.program.body.walk() for effect in effects_of(op)]
        self._written = {self._touch(op, e).storage for op, e in every if e.access is not Access.READ}
        self._by_other_proxy = {_anywhere(self._touch(op, e)) for op, e in every if e.async_proxy}
        # Atomics with an order let others write the tensors that this kernel only reads.
        if tensor_orders(analyses.program.body):
            self._written |= {self._touch(op, e).storage for op, e in every if e.view.is_global}
        self._finished_by: dict[Completion, set[MemoryAccess]] = defaultdict(set)
        for op, effect in every:
            self._finished_by[effect.completion].add(_anywhere(self._touch(op, effect)))
        self._copies_signal = {op.barrier.memory for op, _ in analyses.op_contexts() if isinstance(op, ops.CopyArrive)}

    def run(self, body: Region) -> None:
        """What came round a loop before the latest insertions is out of date, and must not call for more."""
        before, self._tails = len(self.fences) + len(self.barriers), dict[Op, _State]()
        self._visit(body, _State(), self._roles.partitions[body], 0)
        inserted = len(self.fences) + len(self.barriers) > before
        if not inserted:
            self._tails = {op: tail.join(self._back_edges.get(op, tail)) for op, tail in self._tails.items()}
        self.changed, self._back_edges = inserted or self._tails != self._back_edges, self._tails

    def _touch(self, op: Op, effect: Effect) -> MemoryAccess:
        view, threads = effect.view, effect.tile and effect.tile.layout
        storage = self._knowledge.storage(view.memory) if view.is_global else self._memory.home_of(view.memory)
        alone = isinstance(op, traits.IssuedByOneThread) or (not view.shape and effect.access is not Access.READ)
        unordered = None
        if isinstance(op, ops.Atomic) and op.kind.formula and not self._used.intersection(op.results):
            unordered = op.kind
        return MemoryAccess(
            storage, view, effect.access, threads or (Threads.LEADER if alone else Threads.ANY), unordered
        )

    def _visit(self, region: Region, state: _State, team: WarpPartition, depth: int) -> _State:
        for op in region.ops:
            match op:
                case ops.If():
                    first, second = (self._visit(inner, state, team, depth) for inner in op.regions)
                    state = first.join(second)
                case ops.Loop():
                    state = state.met() if op in self.barriers else state
                    head = state.join(self._back_edges.get(op, state))
                    self._loops.append((op, frozenset(_aged(touch, 0) for touch in state.unmet)))
                    tail = self._tails[op] = self._visit(op.body, head, team, depth + 1).after_trip(depth + 1)
                    self._loops.pop()
                    state = tail if self._knowledge.ranges.always_runs(op) else tail.join(state)
                case ops.Specialize():
                    self._fence(op, state, bool(state.unfenced))
                    outer, self._loops = self._loops, []
                    for role in op.roles:
                        end = self._visit(role.body, _State(), self._roles.partitions[role.body], depth)
                        self._fence(role.body, end, bool(end.unfenced))
                    state, self._loops = _State(), outer
                case _ if isinstance(op, Effectful) or op in self._memory.scratch:
                    state = self._step(op, state, team)
        return state

    def _fence(self, before: Op | Region, state: _State, needed: bool) -> _State:
        if needed or before in self.fences:
            global_too = any(isinstance(touch.storage, str) for touch in state.unfenced)
            self.fences[before] = self.fences.get(before, False) or global_too
        return state.fenced() if before in self.fences else state

    def _step(self, op: Op, state: _State, team: WarpPartition) -> _State:
        order, scratch = order_of(op), self._memory.scratch.get(op)
        effects = [(effect, self._touch(op, effect)) for effect in effects_of(op)]
        effects = [(effect, touch) for effect, touch in effects if touch.storage in self._written]
        touches = [touch for _, touch in effects] + (
            [MemoryAccess(scratch, None, Access.WRITE, Threads.ANY)] if scratch else []
        )
        crosses = any(e.async_proxy and touch.may_clash(old) for e, touch in effects for old in state.unfenced)
        state = self._fence(op, state, crosses or (Order.RELEASE in order and bool(state.unfenced)))
        if not team.elected and Order.RENDEZVOUS not in order and self._must_meet(op, touches, state):
            self.barriers.add(place := self._place_for_barrier(op, touches, state))
            state = state if place is op else state.met()
        if op in self.barriers or Order.RENDEZVOUS in order:
            state = state.met()
        state = self._touched(state, [touch for effect, touch in effects if effect.completion is Completion.AT_ONCE])
        if scratch:
            state = self._touched(state.met(), [MemoryAccess(scratch, None, Access.READ, Threads.ANY)])
        elif isinstance(op, ops.Atomic) and Order.ACQUIRE in order and not team.elected:
            self.barriers_after.add(op)
            state = state.met()
        return self._after_waiting(op, state, team)

    def _place_for_barrier(self, op: Op, touches: list[MemoryAccess], state: _State) -> Op:
        """Before a loop rather than in it, if only what came before the loop calls for one."""
        for loop, entering in self._loops if op not in self.barriers else ():
            inside = replace(state, unmet=frozenset(x for x in state.unmet if _aged(x, 0) not in entering))
            if not self._must_meet(op, touches, inside):
                return loop
        return op

    def _must_meet(self, op: Op, touches: list[MemoryAccess], state: _State) -> bool:
        if Order.RELEASE in order_of(op):
            by_leader = all(touch.threads is Threads.LEADER for touch in touches if touch.view)
            in_order, allowed = [Threads.LEADER] if by_leader else [], _Stragglers.NONE
            if isinstance(op, ops.Arrive) and op.barrier.memory in self._roles.group_arrivals:
                in_order, allowed = [Threads.LEADER, Threads.WARPGROUPS], _Stragglers.OTHER_WARPGROUPS
            if state.straggling > allowed or any(old.threads not in in_order for old in state.unmet):
                return True
        return any(self._hazards.needs_barrier(old, new) for new in touches for old in state.unmet)

    def _touched(self, state: _State, touches: Iterable[MemoryAccess]) -> _State:
        new = frozenset(touches)
        unmet = state.unmet | new
        if len(unmet) > _MOST_TOUCHES:
            unmet = frozenset(map(_anywhere, unmet))
        shared = {_anywhere(touch) for touch in new if any(map(touch.may_clash, self._by_other_proxy))}
        return _State(unmet, state.unfenced | shared, state.straggling)

    def _after_waiting(self, op: Op, state: _State, team: WarpPartition) -> _State:
        """A wait tells only the threads that make it, and only of their own work."""
        if isinstance(op, ops.ProxyFence) and (
            op.global_too or all(not isinstance(x.storage, str) for x in state.unfenced)
        ):
            return state.fenced()
        if isinstance(op, ops.Wait):
            # Copies that signal a barrier land after their threads have moved on, so the reader must fence.
            landed = self._finished_by[Completion.COPY] if op.barrier.memory in self._copies_signal else ()
            unfenced = self._touched(_State(), landed).unfenced
            return _State(state.unmet, state.unfenced | unfenced, _Stragglers.SOME)
        if isinstance(op, ops.Wgmma):
            return replace(state, straggling=min(state.straggling, _Stragglers.BEFORE_PRODUCT))
        if not isinstance(op, Effectful) or not (awaited := op.awaits()):
            return state
        finished = [touch for touch in self._finished_by[awaited[0]] if touch.storage in self._written]
        if awaited[0] is Completion.COPY:
            return self._touched(state, finished)
        if awaited[0] is Completion.WGMMA:
            alone = team.warps == self._knowledge.program.target.warpgroup_warps
            if state.straggling is _Stragglers.BEFORE_PRODUCT:
                state = replace(state, straggling=_Stragglers.NONE if alone else _Stragglers.OTHER_WARPGROUPS)
            finished = [] if alone else [replace(touch, threads=Threads.WARPGROUPS) for touch in finished]
        done = not isinstance(op, ops.TmaStoreWait) or op.done
        return replace(state, unmet=state.unmet | {x for x in finished if done or not isinstance(x.storage, str)})


def _aged(touch: MemoryAccess, depth: int) -> MemoryAccess:
    return replace(touch, depth=min(touch.depth, depth))


def _anywhere(touch: MemoryAccess) -> MemoryAccess:
    threads = touch.threads if isinstance(touch.threads, Threads) else Threads.ANY
    return MemoryAccess(touch.storage, None, touch.access, threads, touch.unordered)
