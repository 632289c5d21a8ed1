"""Finds races in one memory. A cell is as large as the smallest access, and remembers who has touched it."""

from enum import Enum

import numpy as np

from emulator.clocks import NOBODY, SHARED
from emulator.faults import Fault, first_where

_LANES = 32
_SEVERAL = -2


class Access(Enum):
    READ = "read"
    WRITE = "write"
    UPDATE = "atomic update"
    PEEK = "atomic read"


_CLASHES = {
    Access.READ: (Access.UPDATE,),
    Access.WRITE: (Access.READ, Access.UPDATE, Access.PEEK),
    Access.UPDATE: (Access.READ,),
    Access.PEEK: (),
}
"""Everything also clashes with the last write."""


class _Visitors:
    """The accesses of one kind since each cell's last write: the latest of each warp, and of each engine.

    Where lanes of a warp came in no order, the whole warp counts as having been there.
    """

    def __init__(self, cells, clocks):
        self._clocks, self._engines, self._visited = clocks, {}, np.zeros(cells, bool)
        self._times = np.zeros((cells, clocks.generic // _LANES), np.int32)
        self._agents = np.zeros(self._times.shape, np.int16)

    def add(self, cells, actor):
        if actor.is_engine:
            if actor.agents not in self._engines:
                self._engines[actor.agents] = np.zeros(len(self._visited), np.int32)
            self._engines[actor.agents][cells] = actor.time
            return
        places, times, agents = cells * self._times.shape[1] + actor.agents // _LANES, self._times, self._agents
        times, agents = times.reshape(-1), agents.reshape(-1)
        old = times[places]
        several = old.any() and old > self._known(actor.known, actor.rows, agents[places], actor.agents // _LANES)
        times[places], agents[places], self._visited[cells] = actor.time, actor.agents, True
        agents[places[several | (agents[places] != actor.agents)]] = _SEVERAL

    def _known(self, known, rows, agents, warps):
        found, several = known[rows, 0, agents], agents == _SEVERAL
        if several.any():
            first = np.min(rows)
            by_warp = known[first : np.max(rows) + 1, 0, : self._clocks.generic].reshape(-1, _LANES).min(1)
            found = np.where(several, by_warp[(rows - first) * self._times.shape[1] + warps], found)
        return found

    def unordered(self, cells, actor, plane):
        """The cell, the two agents, and whether only a fence is missing, for some visit that does not come before."""
        for engine, times in self._engines.items():
            if (late := times[cells] > actor.known[actor.rows, 0, engine]).any():
                return *first_where(late, cells, actor.agents), self._clocks.name_of(engine), False
        if not (visited := self._visited[cells]).any():
            return None
        rows, mine = (np.broadcast_to(x, cells.shape)[visited][:, None] for x in (actor.rows, actor.agents))
        cells, warps = cells[visited], np.arange(self._times.shape[1])
        times, agents = self._times[cells], self._agents[cells]
        for at in {0, plane}:
            if (late := times > self._known(actor.known[:, at:], rows, agents, warps)).any():
                cell, agent, other, warp = first_where(late, cells[:, None], mine, agents, warps)
                name = self._clocks.name_of(warp * _LANES if other == _SEVERAL else other)
                return cell, agent, f"the warp of {name}" if other == _SEVERAL else name, at > 0
        return None

    def forget(self, cells):
        cells = cells[self._visited[cells]]
        self._visited[cells], self._times[cells] = False, 0


class Shadow:
    def __init__(self, name, size_bytes, cell_bytes, clocks, plane):
        self._name, self._cell_bytes, self._clocks, self._plane = name, cell_bytes, clocks, plane
        self._cells, self._visitors = -(-size_bytes // cell_bytes), {}
        self._times, self._writers = np.zeros(self._cells, np.int32), np.zeros(self._cells, np.int16)

    def reserve(self, offset, size_bytes):
        """Any ordinary access to these bytes is an error from now on."""
        cells = slice(offset // self._cell_bytes, -(-(offset + size_bytes) // self._cell_bytes))
        self._times[cells], self._writers[cells] = 1, NOBODY

    def record(self, access, offsets, size_bytes, actor, peers_since=None):
        """Writes since the time `peers_since` are parts of the same scatter as this one, and any of them may win."""
        cells = offsets[:, None] // self._cell_bytes + np.arange(max(1, size_bytes // self._cell_bytes))
        self._check_writer(access, cells, actor, peers_since)
        for kind in _CLASHES[access]:
            plane = self._plane if actor.is_engine and kind is Access.UPDATE else 0
            if kind in self._visitors and (found := self._visitors[kind].unordered(cells, actor, plane)):
                raise self._fault(access, kind, *found)
        if access is Access.WRITE:
            self._times[cells], self._writers[cells] = actor.time, actor.agents
            for visitors in self._visitors.values():
                visitors.forget(cells)
            return
        if access not in self._visitors:
            self._visitors[access] = _Visitors(self._cells, self._clocks)
        self._visitors[access].add(cells, actor)

    def _check_writer(self, access, cells, actor, peers_since):
        times, writers = self._times[cells], self._writers[cells]
        if self._plane == SHARED and access is not Access.WRITE and not times.all():
            cell, agent = first_where(times == 0, cells, actor.agents)
            raise Fault("uninitialized", f"{self._describe(access, cell, agent)}, which nothing has written")
        late, unfenced = times > actor.known[actor.rows, 0, writers], False
        if peers_since:
            late &= times < peers_since
        if actor.is_engine and not late.any():
            late, unfenced = (times > actor.known[0, self._plane, writers]) & (writers < self._clocks.generic), True
        if late.any():
            cell, agent, writer = first_where(late, cells, actor.agents, writers)
            raise self._fault(access, Access.WRITE, cell, agent, self._clocks.name_of(writer), unfenced)

    def _describe(self, access, cell, agent):
        return f"the {access.value} by {self._clocks.name_of(agent)} of byte {cell * self._cell_bytes} of {self._name}"

    def _fault(self, access, earlier, cell, agent, other, unfenced):
        gap = "has no proxy fence between it and" if unfenced else "is not ordered after"
        message = f"{self._describe(access, cell, agent)} {gap} the {earlier.value} by {other}"
        return Fault("proxy" if unfenced else "race", message)
