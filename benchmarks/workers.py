"""Runs jobs in forked processes, so that a hang, a crash or a device fault ends only its own job."""

import multiprocessing
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any

_FORK = multiprocessing.get_context("fork")


@dataclass(frozen=True)
class Lost:
    """In place of the result of a job that gave none."""

    reason: str


def isolated(
    function: Callable[[Any], Any], jobs: Iterable[Any], limit_seconds: float, workers: int = 1
) -> Iterator[tuple[Any, Any]]:
    """Yields each job with its result, as it ends. The caller must not have started CUDA.

    Starting CUDA takes seconds, so a worker goes on to the next job. One that loses a job is replaced.
    """
    waiting, busy = deque(jobs), list[_Worker]()
    try:
        while waiting or busy:
            while waiting and len(busy) < workers:
                busy.append(_Worker(function, limit_seconds))
                busy[-1].give(waiting.popleft())
            wait([worker.pipe for worker in busy], max(0, min(worker.deadline for worker in busy) - time.monotonic()))
            for worker in [worker for worker in busy if worker.pipe.poll() or time.monotonic() >= worker.deadline]:
                job, result = worker.job, worker.result()
                if waiting and not isinstance(result, Lost):
                    worker.give(waiting.popleft())
                else:
                    busy.remove(worker)
                    worker.stop()
                yield job, result
    finally:
        for worker in busy:
            worker.stop()


class _Worker:
    def __init__(self, function: Callable[[Any], Any], limit_seconds: float) -> None:
        self.limit_seconds = limit_seconds
        self.pipe, theirs = _FORK.Pipe()
        self.process = _FORK.Process(target=_serve, args=(function, theirs, self.pipe))
        self.process.start()
        theirs.close()

    def give(self, job: Any) -> None:
        self.job, self.deadline = job, time.monotonic() + self.limit_seconds
        self.pipe.send(job)

    def result(self) -> Any:
        if not self.pipe.poll():
            return Lost(f"no answer in {self.limit_seconds:g} s")
        try:
            return self.pipe.recv()
        except (EOFError, ConnectionError):
            self.process.join(5)
            return Lost(f"its process ended with status {self.process.exitcode}")

    def stop(self) -> None:
        self.process.kill()
        self.process.join()
        self.pipe.close()


def _serve(function: Callable[[Any], Any], pipe: Connection, parents_end: Connection) -> None:
    parents_end.close()  # so that this process ends if its parent is killed
    while True:
        try:
            job = pipe.recv()
        except EOFError:
            return
        try:
            pipe.send(function(job))
        except Exception:
            pipe.send(Lost(traceback.format_exc().strip()))
