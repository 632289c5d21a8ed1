"""Chooses the other orders in which a launch's atomics are tried.

Vector clocks judge one order of the atomics. An acquire that ran after a release learns from it, whether or not the
kernel made sure of that:

    block 0: store(data, x); atomic_add(flag, 1, order="release")
    block 1: atomic_load(flag, order="acquire"); load(data)

So the launch runs again with block 0 delayed before its `atomic_add`, until nobody else can go on. A block that waits
for the flag spins until the delay ends. This one does not, and its `load` races with the `store`.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable
from itertools import product, zip_longest
from random import Random
from typing import NamedTuple

from tilewright.lang.records import record
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Op
from tilewright.semantic.ir.dataflow import used_values
from tilewright.semantic.ir.effects import Order
from tilewright.semantic.ir.ops.values import constant_of
from tilewright.semantic.ir.program import Program
from tilewright.semantic.ir.types import Tensor
from tilewright.simulator.checks.spins import exit_dependence

Triple = tuple[int, int, int]
_SHUFFLES = 8
_OPTIONAL_AGENTS = 512
"""The budget for optional schedules, in agents that run atomics, summed over runs. The data's size plays no part."""
_MIN_OPTIONAL = 4


class AgentId(NamedTuple):
    """Names a role copy in every run of a launch."""

    position: Triple
    role: ops.Role | None
    copy: int


class Delay(NamedTuple):
    """These role copies run the atomic only when nobody else can go on."""

    op: ops.Atomic
    agents: frozenset[AgentId] | None = None
    """None means all agents, except those that a later delay of the schedule names."""


@record
class AgentSchedule:
    """The order of one run. By default clusters start in grid order, and a role copy runs until it has to wait."""

    backwards: bool = False
    first: Triple | None = None
    """A block whose cluster starts before all others."""
    delays: tuple[Delay, ...] = ()
    """The delays end in this order."""
    stale: bool = False
    """An `atomic_load` misses the writes that nothing orders before it."""
    impatient: bool = False
    """A poll with a limit gives up before a delay ends, rather than after."""

    def delay_of(self, op: ops.Atomic, agent: AgentId) -> int | None:
        """The rank of this agent's delay at the atomic, among the schedule's delays. None if it is not delayed."""
        found = [(i, delay.agents) for i, delay in enumerate(self.delays) if delay.op is op]
        return max((i for i, agents in found if agents is None or agent in agents), default=None)


Users = dict[ops.Atomic, dict[AgentId, None]]
"""The agents that ran each atomic, in the order in which they first did."""


class AtomicLog:
    """Records which agents ran which atomics in a launch's first run. The other schedules are chosen from it."""

    def __init__(self, program: Program) -> None:
        atomics = [op for op in program.body.walk() if isinstance(op, ops.Atomic)]
        used = used_values(program.body) if atomics else set()
        self._program, self.has_orders = program, any(op.order() for op in atomics)
        self._users: dict[Hashable, Users] = {}
        self.observers = [op for op in atomics if Order.ACQUIRE in op.order() or used.intersection(op.results)]
        """The atomics through which a kernel could tell one order from another."""
        self.predecessors: set[AgentId] = set()
        """The agents with an access to a tensor that has to come before another agent's."""

    def add(self, storage: Hashable, op: ops.Atomic, agent: AgentId) -> None:
        self._users.setdefault(storage, {}).setdefault(op, {})[agent] = None

    def other_schedules(self) -> list[AgentSchedule]:
        """The schedules that are always tried, then as many optional ones as the grid allows, the likeliest first."""
        contended = _merged(users for users in self._users.values() if self._order_matters(users))
        required = [AgentSchedule(delays=self._predecessors_last(op, agents)) for op, agents in contended.items()]
        optional = [self._each_delayed(op, agents) for op, agents in contended.items() if len(agents) > 1]
        # An agent that tests a flag only once must run late enough to see it set, and still before some other release.
        releases = {op: xs for op, xs in _merged(self._users.values()).items() if Order.RELEASE in op.order()}
        for observer, (op, agents) in product(contended, releases.items()):
            if observer in self.observers and observer is not op:
                first, *others = self._each_delayed(op, agents, Delay(observer))
                required.append(first)
                optional.append(others)
        for chain in self._chains() if contended else ():
            optional += [self._each_delayed(op, xs, *chain)[:1] for op, xs in releases.items()]
        if any(op.kind is ops.AtomicKind.LOAD for op in contended):
            required.append(AgentSchedule(stale=True))
        blocks = dict.fromkeys(agent.position for agents in contended.values() for agent in agents)
        if self._may_wait_on_other_blocks():
            # A block that finds its flag already set is never seen to wait.
            required.insert(0, AgentSchedule(backwards=True))
            optional.append([AgentSchedule(first=position) for position in blocks if any(position)])
        elif len(blocks) > 1:
            required.append(AgentSchedule(backwards=True))
        everybody = set[AgentId]().union(*_merged(self._users.values()).values())
        allowed = max(_MIN_OPTIONAL, _OPTIONAL_AGENTS // max(len(everybody), 1))
        return required + [schedule for row in zip_longest(*optional) for schedule in row if schedule][:allowed]

    def _predecessors_last(self, op: ops.Atomic, agents: Collection[AgentId]) -> tuple[Delay, ...]:
        """Delays the predecessors longest: a reader that waits for too few releases then misses one that it needs."""
        needed = frozenset(self.predecessors.intersection(agents))
        return (Delay(op), Delay(op, needed)) if 0 < len(needed) < len(agents) else (Delay(op),)

    def _each_delayed(self, op: ops.Atomic, agents: Iterable[AgentId], *earlier: Delay) -> list[AgentSchedule]:
        likeliest_first = sorted(agents, key=lambda agent: agent not in self.predecessors)
        return [AgentSchedule(delays=(*earlier, Delay(op, frozenset([agent])))) for agent in likeliest_first]

    def _chains(self) -> Iterable[tuple[Delay, ...]]:
        """Orders of all the observers, since a flag may be set only by an agent that has seen another flag set."""
        if len(self.observers) < 2:
            return ()
        delays, random = [Delay(op) for op in self.observers], Random(0)
        shuffled = (tuple(random.sample(delays, len(delays))) for _ in range(_SHUFFLES))
        return dict.fromkeys([tuple(delays), tuple(reversed(delays)), *shuffled])

    def _order_matters(self, users: Users) -> bool:
        """Whether the kernel could observe the order of these atomics, which are all on one tensor or buffer."""
        shared, written = set[AgentId]().union(*users.values()), any(op.kind is not ops.AtomicKind.LOAD for op in users)
        return len(shared) > 1 and written and any(op in users for op in self.observers)

    def _may_wait_on_other_blocks(self) -> bool:
        loops = (op for op in self._program.body.walk() if isinstance(op, ops.Loop) and op.stop is None)
        waits = (each for each in map(exit_dependence, loops) if not all(map(_draws_ticket, each.reads)))
        watched = (memory.type for wait in waits for memory in wait.memories)
        return not self._program.resident and any(isinstance(kind, Tensor) and kind.mutable for kind in watched)


def _draws_ticket(op: Op) -> bool:
    """Whether the op increments a counter. A loop that only such ops can end makes progress without waiting."""
    return isinstance(op, ops.Atomic) and op.kind is ops.AtomicKind.ADD and bool(constant_of(op.values[0]))


def _merged(memories: Iterable[Users]) -> Users:
    merged: Users = {}
    for users in memories:
        for op, agents in users.items():
            merged.setdefault(op, {}).update(agents)
    return merged
