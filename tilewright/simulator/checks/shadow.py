"""Shadow memory: records the last accesses to each part of a tensor or a buffer, and finds those that nothing orders.

Elements with one history form a cell, and each element's label names its cell. A ring of four stages that is written by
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

_MAX_CACHED_CELLS = 16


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
        """A cache key that is equal only for the same elements. None if they are not worth caching."""

    def labels(self, everything: np.ndarray) -> tuple[np.ndarray, Any]:
        """A view of the shadow's labels, and an index that picks each element's label once."""


class AccessRecord(NamedTuple):
    timeline: Timeline
    tick: int
    """The access is complete for any agent whose clock has reached this tick of the timeline."""
    mode: Mode
    site: Site
    window: Footprint


@dataclass(slots=True)
class Cell:
    label: int
    size: int
    written: bool
    write: AccessRecord | None = None
    """The last non-atomic write. The fields below hold each timeline's latest access since then."""
    reads: dict[Timeline, AccessRecord] = field(default_factory=dict)
    atomic_reads: dict[Timeline, AccessRecord] = field(default_factory=dict)
    atomic_writes: dict[Timeline, AccessRecord] = field(default_factory=dict)

    def conflicts(self, mode: Mode) -> Iterator[AccessRecord]:
        """The accesses that must be over before one of this mode starts."""
        if self.write:
            yield self.write
        if mode is not Mode.READ and mode is not Mode.ATOMIC_READ:
            yield from self.reads.values()
        if mode is Mode.READ or mode is Mode.WRITE:
            yield from self.atomic_writes.values()
        if mode is Mode.WRITE:
            yield from self.atomic_reads.values()

    def add(self, access: AccessRecord) -> None:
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

    def forget(self) -> None:
        """Ends its use. Its records lead back to it, and the garbage collector would be slow to free them."""
        self._cells.clear()
        self._windows.clear()

    def record(self, access: AccessRecord, clock: Clock) -> tuple[AccessRecord | None, bool]:
        """Returns an earlier access that races with this one, if any, and whether all its elements had been written."""
        key, mode, written = access.window.key, access.mode, True
        cells = self._windows.get(key) or self._split_cells(access.window)
        for cell in cells:
            for conflict in cell.conflicts(mode):
                if clock.get(conflict.timeline, 0) < conflict.tick:
                    return conflict, True
            written = written and cell.written
            cell.add(access)
        if mode is Mode.WRITE and len(cells) > _MAX_CACHED_CELLS:
            self._merge(access.window, cells)
        return None, written

    def conflicts(self, window: Footprint, mode: Mode) -> Iterator[AccessRecord]:
        """The accesses that must be over before this one starts."""
        for cell in self._windows.get(window.key) or self._split_cells(window):
            yield from cell.conflicts(mode)

    def unfinished(self, clock: Clock) -> AccessRecord | None:
        """An access that the clock does not show to be complete, if there is one."""
        conflicts = (conflict for cell in self._cells.values() for conflict in cell.conflicts(Mode.WRITE))
        return next((conflict for conflict in conflicts if clock.get(conflict.timeline, 0) < conflict.tick), None)

    def unwritten(self) -> np.ndarray | None:
        """Whether each element has never been written, or None if all have."""
        labels = [cell.label for cell in self._cells.values() if cell.size and not cell.written]
        return np.isin(self._labels, labels) if labels else None

    def _split_cells(self, window: Footprint) -> list[Cell]:
        """Returns the cells that make up exactly this window, splitting those that it covers in part."""
        labels, index = window.labels(self._labels)
        found = labels[index]
        if not found.size:
            return []
        flat, last_label = found.reshape(-1), self._last_label
        (changes,) = (flat[1:] != flat[:-1]).nonzero()
        if not changes.size:
            cells = [self._part(self._cells[int(flat[0])], flat.size)]
            labels[index] = cells[0].label
        else:
            # Neighbours mostly share a label, so there are far fewer runs to sort than elements.
            edges = np.concatenate(([0], changes + 1, [flat.size]))
            runs, lengths = flat[edges[:-1]], edges[1:] - edges[:-1]
            distinct = np.array(sorted(set(runs.tolist())))
            inverse = distinct.searchsorted(runs)
            counts = np.bincount(inverse, lengths).tolist()
            cells = [self._part(self._cells[old], int(count)) for old, count in zip(distinct.tolist(), counts)]
            if self._last_label != last_label:
                labels[index] = np.array([cell.label for cell in cells])[inverse].repeat(lengths).reshape(found.shape)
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
        """Merges the cells of a write, which now share one history. This undoes the splitting that gathers cause."""
        self._windows.clear()
        labels, index = window.labels(self._labels)
        labels[index] = cells[0].label
        cells[0].size += sum(self._cells.pop(cell.label).size for cell in cells[1:])
