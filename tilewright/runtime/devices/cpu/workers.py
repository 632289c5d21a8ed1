"""The thread pool that runs a grid's blocks. Its threads live as long as the process, and sleep between launches.

The calling thread runs blocks too, and waits only for the workers that have started on its job. So a launch finishes
even if none does, as when they are busy with another launch or the system will start no more threads.
"""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable
from queue import SimpleQueue


class _Job:
    def __init__(self, work: Callable[[], None]) -> None:
        self._work: Callable[[], None] | None = work
        self._changed, self._busy = threading.Condition(threading.Lock()), 0

    def run(self) -> None:
        with self._changed:
            if (work := self._work) is None:
                return
            self._busy += 1
        try:
            with contextlib.suppress(MemoryError):  # Without scratch memory, leave the blocks to other threads.
                work()
        finally:
            del work
            with self._changed:
                self._busy -= 1
                self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._work = None
            while self._busy:
                self._changed.wait()


class _Pool:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """A forked child has none of its parent's threads."""
        self.jobs: SimpleQueue[_Job] = SimpleQueue()
        self.size, self._lock = 0, threading.Lock()

    def grow(self, size: int) -> None:
        with self._lock, contextlib.suppress(RuntimeError):
            while self.size < size:
                threading.Thread(target=_serve, args=[self.jobs], name="tilewright", daemon=True).start()
                self.size += 1


def _serve(jobs: SimpleQueue[_Job]) -> None:
    while True:
        jobs.get().run()


_POOL = _Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_POOL.reset)


def run_parallel(work: Callable[[], None], threads: int) -> None:
    """Calls `work` on this thread and up to `threads - 1` others. It must not return while blocks are left.

    It must also keep alive everything that it uses, since an interrupt ends the wait but not the work.
    """
    if _POOL.size < threads - 1:
        _POOL.grow(threads - 1)
    job = _Job(work)
    for _ in range(min(threads - 1, _POOL.size)):
        _POOL.jobs.put(job)
    try:
        work()
    finally:
        job.close()
