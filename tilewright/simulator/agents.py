"""The state of a running launch: its clusters, their blocks, and each block's agents (one for each copy of a role)."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from tilewright.lang.errors import SimulationError
from tilewright.lang.records import record
from tilewright.semantic.ir.core import Op, Value
from tilewright.semantic.ir.dataflow import used_values
from tilewright.semantic.ir.ops import Alias, Loop, Role, TmemAlias
from tilewright.semantic.ir.program import Program
from tilewright.simulator.checks.clocks import Clock, Stamp, Timeline, joined
from tilewright.simulator.checks.schedules import AgentId, AgentSchedule, AtomicLog, Triple

NUM_SMS = 4
"""The simulated SM count: small, so that persistent loops wrap, and a multiple of the usual cluster sizes."""

LoopNest = tuple["LoopNest", Loop, int] | None
"""The current iteration of each enclosing loop: the outer loops, the innermost loop and its counter."""


class Site(NamedTuple):
    """One execution of an op: by which agent, and in which iteration."""

    op: Op
    agent: Agent
    role: Role | None
    loop_nest: LoopNest

    @property
    def line(self) -> int:
        return self.op.span.in_user_code().line


@record
class Waiting:
    """A role copy that cannot go on until `ready` says so."""

    site: Site
    ready: Callable[[], bool]
    reason: str | None
    """None for the kernel's own warps, when they only wait for their roles to end."""
    subject: Timeline | None = None


@record
class Spinning:
    """A role copy whose last iteration brought it no nearer to leaving its loop. Each iteration makes a new one."""

    site: Site
    reason: str
    may_give_up: bool = False
    """Whether the loop counts towards a limit, and can be fast-forwarded to it."""


@record
class Delayed:
    """A role copy that could go on, and that the schedule keeps back while others can."""

    rank: int
    """The delays of the lowest rank end first."""


Pause = Waiting | Spinning | Delayed | None
Running = Iterator[Pause]
"""The coroutine that runs a role copy, or a part of it. Yielding None only lets the others run."""


@dataclass(eq=False)
class LaunchState:
    program: Program
    grid: Triple
    checks: bool
    out: Callable[[str], None]
    trace: list[dict] | None
    scopes: frozenset[str]
    """The memory scopes that the program's atomics use."""
    aliases: dict[Value, list[Alias | TmemAlias]]
    """The ops that alias each buffer, for the buffers that have any."""
    schedule: AgentSchedule
    log: AtomicLog | None
    """The log of atomics, kept in the first run if other schedules may follow."""
    delays_end: int = 0
    """The work outside spins after which all delays end, since an agent may wait for a delayed one without spinning."""
    work: int = 0
    """Counts the accesses so far, with more for large ones. Unlike time, it is the same on every machine."""
    spin_work: int = 0
    timeouts: int = 0
    """How often the scheduler has told all polls to give up."""
    most_skipped: int = 0
    """The iterations of the longest fast-forward."""
    kept_polling: bool = False
    """Whether a delay ended while a polling loop could have given up instead."""
    slow_polls: dict[tuple[Agent, Loop], None] = field(default_factory=dict)
    """The running loops that seem to poll towards a limit, and that cannot be fast-forwarded."""
    outlasting: Loop | None = None
    """A loop of `slow_polls` that was still running when the delays had to end."""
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

    def defer(self, error: SimulationError) -> None:
        """Runs on after an error that may be one side of a race, since a race is reported with both of its lines."""
        self.deferred = self.deferred or error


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
    """The block's buffers and barriers, made on first use, which may be by another block of the cluster."""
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
        """The time at which each operation ends, if there is a trace."""

    def issue(self, site: Site) -> Stamp:
        self.issued += 1
        self.last = site
        return self, self.issued


class Agent(Timeline):
    """A thread of control: a role copy, or the kernel's own warps. Its synchronous accesses are a timeline."""

    def __init__(self, block: Block, role: Role | None, copy: int) -> None:
        self.block, self.launch, self.role, self.copy = block, block.launch, role, copy
        self.id = AgentId(block.position, role, copy)
        self.values: dict[Value, Any] = {}
        """Integer and `bool` scalars are Python's, and float scalars and tiles are NumPy's."""
        self.loop_nest: LoopNest = None
        self.signals = Timeline()
        """The timeline of its waits and arrivals. Even a signal that releases no memory is ordered after them."""
        self.clock: Clock = {self: 1, self.signals: 1}
        self.wgmmas, self.copies, self.store_reads, self.store_writes = Queue(), Queue(), Queue(), Queue()
        self.tcgen05: dict[Hashable, Queue] = defaultdict(Queue)
        self.copy_groups: list[int] = []
        """How many copies had been issued at each commit."""
        self.idle: Spinning | None = None
        """Set during an iteration that follows one which made no progress."""
        self.polled: set[Op] = set()
        """The atomics that it has run in its present spin."""
        self.declared: set[Op] = set()
        """The buffers that it has made at least once."""
        self.time = 0.0

    def site(self, op: Op) -> Site:
        return Site(op, self, self.role, self.loop_nest)

    def stamp(self) -> Stamp:
        return self, self.clock[self]

    def signal(self) -> Stamp:
        self.clock[self.signals] += 1
        return self.signals, self.clock[self.signals]

    def release(self) -> Clock:
        """The clock that another agent acquires when it synchronizes with this point."""
        known = self.clock.copy()
        self.clock[self] += 1
        return known

    def copy_clock(self) -> Clock:
        """The clock acquired by waiting for a copy issued now. It omits the accesses since the last release."""
        known = self.clock.copy()
        known[self] -= 1
        return known

    def acquire(self, clock: Clock) -> None:
        self.clock = joined(self.clock, clock)

    def observe(self, queue: Queue, finished: int) -> None:
        if finished > self.clock.get(queue, 0):
            self.clock[queue] = finished
