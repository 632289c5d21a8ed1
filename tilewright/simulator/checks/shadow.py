"""Remembers who last touched each part of a tensor or a buffer, and finds the accesses that nothing orders.

Elements with one history form a cell, and each element's label names its cell. A ring of four stages that is filled by
stage and read by half-stage settles into eight cells, and the cells of each window are cached, so an access costs a few
look-ups however many elements it has. Only a new window, a mask or a gather looks at the labels, and splits the cells
that it covers in part.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple, Protocol

import numpy as np

from tilewright.simulator.agents import Site
from tilewright.simulator.checks.clocks import Clock, Timeline

_MOST_CACHED_CELLS = 16


class Mode(Enum):
    READ = "reads"
    WRITE = "writes"
    ATOMIC_READ = "reads atomically"
    ATOMIC_WRITE = "writes atomically"
    ATOMIC_UPDATE = "updates atomically"


class Footprint(Protocol):
    """The elements that an access touches. Its `str` is the window, in the user's terms."""

    @property
    def key(self) -> Hashable | None:
        """Equal only for the same elements, and None if they are not worth remembering."""

    def labels(self, everything: np.ndarray) -> tuple[np.ndarray, Any]:
        """A view of the labels, and an index that picks each element's once."""


class Access(NamedTuple):
    timeline: Timeline
    tick: int
    """The access is over for whoever has a clock that has reached this tick of the timeline."""
    mode: Mode
    site: Site
    window: Footprint


@dataclass(slots=True)
class Cell:
    label: int
    size: int
    written: bool
    write: Access | None = None
    """The last plain write. The others are the latest of each timeline since then."""
    reads: dict[Timeline, Access] = field(default_factory=dict)
    atomic_reads: dict[Timeline, Access] = field(default_factory=dict)
    atomic_writes: dict[Timeline, Access] = field(default_factory=dict)

    def rivals(self, mode: Mode) -> Iterator[Access]:
        """The accesses that must be over before one of this mode starts."""
        if self.write:
            yield self.write
        if mode is not Mode.READ and mode is not Mode.ATOMIC_READ:
            yield from self.reads.values()
        if mode is Mode.READ or mode is Mode.WRITE:
            yield from self.atomic_writes.values()
        if mode is Mode.WRITE:
            yield from self.atomic_reads.values()

    def add(self, access: Access) -> None:
        if access.mode is Mode.READ:
            self.reads[access.timeline] = access
        elif access.mode is Mode.ATOMIC_READ:
            self.atomic_reads[access.timeline] = access
        elif access.mode is Mode.WRITE:
            self.written, self.write, self.reads, self.atomic_reads, self.atomic_writes = True, access, {}, {}, {}
        else:
            self.written, self.atomic_writes[access.timeline] = True, access


class Shadow:
    def __init__(self, size: int, written: bool) -> None:
        self._labels = np.zeros(size, np.int64 if size >> 30 else np.int32)
        self._cells = {0: Cell(0, size, written)}
        self._windows: dict[Hashable, list[Cell]] = {}
        self._last_label = 0

    def blank(self) -> Shadow:
        return Shadow(self._labels.size, written=False)

    def record(self, access: Access, clock: Clock) -> tuple[Access | None, bool]:
        """Returns an earlier access that races with this one, if any, and whether all its elements had been written."""
        key, mode, written = access.window.key, access.mode, True
        cells = self._windows.get(key) or self._carve(access.window)
        for cell in cells:
            for rival in cell.rivals(mode):
                if clock.get(rival.timeline, 0) < rival.tick:
                    return rival, True
            written = written and cell.written
            cell.add(access)
        if mode is Mode.WRITE and len(cells) > _MOST_CACHED_CELLS:
            self._merge(access.window, cells)
        return None, written

    def rivals(self, window: Footprint, mode: Mode) -> Iterator[Access]:
        """The accesses that must be over before this one starts."""
        for cell in self._windows.get(window.key) or self._carve(window):
            yield from cell.rivals(mode)

    def unfinished(self, clock: Clock) -> Access | None:
        """Any access that is not over."""
        rivals = (rival for cell in self._cells.values() for rival in cell.rivals(Mode.WRITE))
        return next((rival for rival in rivals if clock.get(rival.timeline, 0) < rival.tick), None)

    def unwritten(self) -> np.ndarray | None:
        """Whether each element has never been written, or None if all have."""
        labels = [cell.label for cell in self._cells.values() if cell.size and not cell.written]
        return np.isin(self._labels, labels) if labels else None

    def _carve(self, window: Footprint) -> list[Cell]:
        """The cells that make up exactly this window."""
        labels, index = window.labels(self._labels)
        found = labels[index]
        if not found.size:
            return []
        if (first := int(found.min())) == found.max():
            cells = [self._part(self._cells[first], found.size)]
            labels[index] = cells[0].label
        else:
            distinct, inverse, counts = np.unique(found, return_inverse=True, return_counts=True)
            cells = [self._part(self._cells[old], count) for old, count in zip(distinct.tolist(), counts.tolist())]
            labels[index] = np.array([cell.label for cell in cells])[inverse].reshape(found.shape)
        if window.key is not None:
            self._windows[window.key] = cells
        return cells

    def _part(self, cell: Cell, size: int) -> Cell:
        if size == cell.size:
            return cell
        self._windows.clear()
        self._last_label += 1
        cell.size -= size
        histories = cell.reads.copy(), cell.atomic_reads.copy(), cell.atomic_writes.copy()
        self._cells[self._last_label] = Cell(self._last_label, size, cell.written, cell.write, *histories)
        return self._cells[self._last_label]

    def _merge(self, window: Footprint, cells: list[Cell]) -> None:
        """A write leaves one history, so it undoes the splitting that gathers cause."""
        self._windows.clear()
        labels, index = window.labels(self._labels)
        labels[index] = cells[0].label
        cells[0].size += sum(self._cells.pop(cell.label).size for cell in cells[1:])
