"""Who is running: the launch, its blocks, and each block's role copies."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from tilewright.lang.errors import SimulationError
from tilewright.lang.source import Span
from tilewright.lowering.canonical.cleanup import used_values
from tilewright.semantic.ir.core import Op, Value
from tilewright.semantic.ir.ops import Alias, Loop, Role, TmemAlias
from tilewright.semantic.ir.program import Program
from tilewright.simulator.checks.clocks import Clock, Stamp, Timeline, joined
from tilewright.simulator.checks.schedules import AgentId, AtomicLog, Schedule, Triple

NUM_SMS = 4
"""Small, so that persistent loops wrap, and a multiple of the usual cluster sizes."""

Trips = tuple["Trips", Loop, int] | None
"""The outer loops, the innermost one and its counter."""


class Site(NamedTuple):
    """One execution of an op."""

    op: Op
    agent: Agent
    role: Role | None
    trips: Trips

    @property
    def span(self) -> Span:
        return self.op.span

    @property
    def line(self) -> int:
        return self.op.span.in_user_code().line


@dataclass(frozen=True)
class Waiting:
    """A role copy that cannot go on until `ready` says so."""

    site: Site
    ready: Callable[[], bool]
    reason: str | None
    """None for the kernel's own warps, when they only wait for their roles to end."""
    subject: Timeline | None = None


@dataclass(frozen=True)
class Spinning:
    """A role copy whose last trip round a loop brought it no nearer to leaving. Each trip has its own."""

    site: Site
    reason: str
    may_give_up: bool = False
    """It counts towards a limit, and can be fast-forwarded to that."""


@dataclass(frozen=True)
class Delayed:
    """A role copy that could go on, and that the schedule keeps back while others can."""

    rank: int
    """The delays of the lowest rank end first."""


Pause = Waiting | Spinning | Delayed | None
Running = Iterator[Pause]
"""A role copy, or a part of one. Yielding None only gives the others a turn."""


@dataclass(eq=False)
class LaunchState:
    program: Program
    grid: Triple
    checks: bool
    out: Callable[[str], None]
    trace: list[dict] | None
    scopes: frozenset[str]
    """Those that the program's atomics use."""
    aliases: dict[Value, list[Alias | TmemAlias]]
    """Of each buffer that has any."""
    schedule: Schedule
    log: AtomicLog | None
    """Kept in the first run, if other schedules may follow."""
    delays_end: int = 0
    """The work outside spins after which nobody is delayed, as those who wait for a delayed role need not spin."""
    work: int = 0
    """The accesses so far, with more for large ones. Unlike time, it is the same on every machine."""
    spin_work: int = 0
    timeouts: int = 0
    """How often the scheduler has told all polls to give up."""
    most_skipped: int = 0
    """The iterations of the longest fast-forward."""
    kept_polling: bool = False
    """A delay ended while a poll could have given up instead."""
    slow_polls: dict[tuple[Agent, Loop], None] = field(default_factory=dict)
    """The running loops that seem to poll towards a limit, and that cannot be fast-forwarded."""
    outlasting: Loop | None = None
    """One of those that was still running when the delays had to end."""
    started: list[Running] = field(default_factory=list)
    """Role copies that the scheduler has yet to take up."""
    deferred: SimulationError | None = None

    @property
    def may_delay(self) -> bool:
        return self.work - self.spin_work < self.delays_end

    @cached_property
    def has_other_runs(self) -> bool:
        return bool(self.log or self.delays_end)

    @cached_property
    def used(self) -> set[Value]:
        return used_values(self.program.body)

    def defer(self, fault: SimulationError) -> None:
        """Runs on after a fault that may be one side of a race, since a race is reported with both of its lines."""
        self.deferred = self.deferred or fault


@dataclass(eq=False)
class Cluster:
    blocks: list[Block] = field(default_factory=list)
    syncs: list[list[tuple[Clock, float]]] = field(default_factory=list)
    """For each `cluster_sync` so far, the clock and the time of each block that has reached it."""


@dataclass(eq=False)
class Block:
    launch: LaunchState
    cluster: Cluster
    position: Triple
    rank: int
    memory: dict[Hashable, Any] = field(default_factory=dict)
    """Its buffers and barriers. A peer may be the first to touch one."""
    agents: dict[tuple[Role | None, int], Agent] = field(default_factory=dict)
    syncs: int = 0

    def agent(self, role: Role | None, copy: int) -> Agent:
        if (role, copy) not in self.agents:
            self.agents[role, copy] = Agent(self, role, copy)
        return self.agents[role, copy]


class Queue(Timeline):
    """Asynchronous operations of one role copy that are awaited in order."""

    __slots__ = ("issued", "last", "times")

    def __init__(self) -> None:
        self.issued = 0
        self.last: Site | None = None
        self.times: list[float] = []
        """When each one ends, if there is a trace."""

    def issue(self, site: Site) -> Stamp:
        self.issued += 1
        self.last = site
        return self, self.issued


class Agent(Timeline):
    """A role copy, or the kernel's own warps. It is the timeline of its synchronous accesses."""

    def __init__(self, block: Block, role: Role | None, copy: int) -> None:
        self.block, self.launch, self.role, self.copy = block, block.launch, role, copy
        self.id = AgentId(block.position, role, copy)
        self.values: dict[Value, Any] = {}
        """Integer and `bool` scalars are Python's, and float scalars and tiles are NumPy's."""
        self.trips: Trips = None
        self.signals = Timeline()
        """Its waits and arrivals, which even a signal that releases no memory comes after."""
        self.clock: Clock = {self: 1, self.signals: 1}
        self.products, self.copies, self.store_reads, self.store_writes = Queue(), Queue(), Queue(), Queue()
        self.tcgen05: dict[Hashable, Queue] = {}
        self.copy_groups: list[int] = []
        """How many copies had been issued at each commit."""
        self.idle: Spinning | None = None
        """Set during a trip that follows one which got nowhere."""
        self.polled: set[Op] = set()
        """The atomics that it has run in its present spin."""
        self.declared: set[Op] = set()
        """The buffers that it has made at least once."""
        self.time = 0.0

    def site(self, op: Op) -> Site:
        return Site(op, self, self.role, self.trips)

    def stamp(self) -> Stamp:
        return self, self.clock[self]

    def signal(self) -> Stamp:
        self.clock[self.signals] += 1
        return self.signals, self.clock[self.signals]

    def release(self) -> Clock:
        """What one who sees this moment knows."""
        known = self.clock.copy()
        self.clock[self] += 1
        return known

    def cause(self) -> Clock:
        """What one who sees the end of a copy issued now knows: not the accesses since the last release."""
        known = self.clock.copy()
        known[self] -= 1
        return known

    def acquire(self, clock: Clock) -> None:
        self.clock = joined(self.clock, clock)

    def observe(self, queue: Queue, finished: int) -> None:
        if finished > self.clock.get(queue, 0):
            self.clock[queue] = finished
