"""Size-limited caches that are as fast to read as a `dict`, for use on the launch path."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TypeVar

Key = TypeVar("Key")
Item = TypeVar("Item")


class BoundedCache(dict[Key, Item]):
    """Evicts the oldest entry when it is full. Reads take no lock."""

    def __init__(self, limit: int) -> None:
        self._limit, self._lock = limit, threading.Lock()

    def add(self, key: Key, item: Item) -> Item:
        """Inserts the item and returns it, or returns the existing item if another thread inserted one first."""
        with self._lock:
            if key not in self and len(self) >= self._limit:
                del self[next(iter(self))]
            return self.setdefault(key, item)


class MemoCache(BoundedCache[Key, Item]):
    """Computes a missing entry when it is first read."""

    def __init__(self, make: Callable[[Key], Item], limit: int) -> None:
        super().__init__(limit)
        self._make = make

    def __missing__(self, key: Key) -> Item:
        return self.add(key, self._make(key))
