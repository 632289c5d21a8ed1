"""Vector clocks for the threads of a cluster.

An agent is a thread, the stream of one thread's `cp.async` copies, or an engine: the MMAs of a warpgroup, the bulk
stores of a thread, or the bulk loads that signal one mbarrier. Each access is stamped with its agent and the time.

`known[thread, 0, agent]` is the time up to which that agent's accesses are ordered before the thread's next. The planes
`SHARED` and `GLOBAL` have the time up to which they are also behind a proxy fence for that memory.
"""

from dataclasses import dataclass

import numpy as np

from emulator.faults import require

SHARED, GLOBAL = 1, 2
NOBODY = -1
"""An agent whose accesses no thread ever learns of."""
_ALWAYS = np.iinfo(np.int32).max


@dataclass
class Actor:
    """Who makes an access: a column of agents with the rows of `known` that they go by, or one engine."""

    agents: np.ndarray | int
    known: np.ndarray
    rows: np.ndarray | int
    time: int

    @property
    def is_engine(self):
        return isinstance(self.agents, int)

    def __getitem__(self, chosen):
        return self if self.is_engine else Actor(self.agents[chosen], self.known, self.rows[chosen], self.time)


class Clocks:
    def __init__(self, blocks, block_threads, copies, engines):
        self._block_threads, self.threads = block_threads, blocks * block_threads
        self.generic = self.threads * (2 if copies else 1)
        """The agents before this one use the generic proxy."""
        self.known = np.zeros((self.threads, 3 if engines else 1, self.generic + engines + 1), np.int32)
        self.known[np.arange(self.threads), 0, np.arange(self.threads)] = _ALWAYS
        self._engines, self._now = {}, 0
        self._synchronized = np.zeros(self.threads, np.int32)

    def tick(self):
        self._now += 1
        return self._now

    def engine(self, name):
        agent = self._engines.setdefault(name, self.generic + len(self._engines))
        require(agent < self.known.shape[2] - 1, "unmodelled", "so many threads that start asynchronous work")
        return agent

    def name_of(self, agent):
        agent = int(agent)
        if agent == NOBODY:
            return "an mbarrier"
        if agent >= self.generic:
            return list(self._engines)[agent - self.generic]
        rank, thread = divmod(agent % self.threads, self._block_threads)
        return f"{'the `cp.async` of ' * (agent >= self.threads)}thread {thread}{f' of rank {rank}' * (rank > 0)}"

    def blank(self):
        return np.zeros(self.known.shape[1:], np.int32)

    def release(self, ids):
        """All that any of the threads knows, and all that they have done."""
        clock = self.known[_rows(ids)].max(0)
        clock[0, ids] = self._synchronized[ids] = self.tick()
        return clock

    def settled(self, ids):
        """Like `release`, but without what each thread has done since it last synchronized."""
        clock = self.known[_rows(ids)].max(0)
        clock[:, ids] = np.minimum(clock[:, ids], self._synchronized[ids])
        return clock

    def acquire(self, ids, clock):
        rows, self._synchronized[ids] = _rows(ids), self._now
        self.known[rows] = np.maximum(self.known[rows], clock)

    def learn(self, ids, agents, times):
        self.known[ids, 0, agents] = np.maximum(self.known[ids, 0, agents], times)

    def fence(self, ids, planes):
        """A thread must fence its own accesses. Copies land after their thread moves on, so any waiter may do it."""
        if self.known.shape[1] > 1:
            copies = slice(self.threads, self.generic)
            for plane in planes:
                self.known[ids, plane, ids] = self.tick()
                self.known[ids, plane, copies] = self.known[ids, 0, copies]

    def as_threads(self, ids, copying=False):
        return Actor(ids[:, None] + self.threads * copying, self.known, ids[:, None], self.tick())

    def as_engine(self, agent, ids):
        """It comes after only what every one of the threads that start it comes after."""
        return Actor(agent, self.known[_rows(ids)].min(0, keepdims=True), 0, self.tick())


def _rows(ids):
    """A slice is much quicker than a list of rows. `ids` is in order."""
    return slice(ids[0], ids[-1] + 1) if ids[-1] - ids[0] + 1 == len(ids) else ids
