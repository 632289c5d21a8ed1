"""Compiles in other processes, since the compiler holds the GIL. They leave their builds in the cache on disk.

A worker is a new interpreter that imports this module alone. It is no fork, which CUDA does not survive, and it never
imports the user's script, as `multiprocessing` would. Whatever a worker fails to do, the caller then does itself.
"""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from dataclasses import dataclass
from queue import SimpleQueue

from tilewright.lang.errors import Error
from tilewright.lowering.pipeline import Options
from tilewright.runtime.builds.build import Build, KernelInstance
from tilewright.semantic.analysis.specialization import Specialization
from tilewright.semantic.ir.program import Program

_MOST_WORKERS = 16
_FEWEST_BUILDS = 3
"""A worker takes about as long to start as a kernel to compile."""


@dataclass(frozen=True)
class _Job:
    program: Program
    options: Options
    identity: object
    specialization: Specialization


def worker_count() -> int:
    if chosen := os.environ.get("TILEWRIGHT_JOBS"):
        if not chosen.isdecimal() or not int(chosen):
            raise Error(f"TILEWRIGHT_JOBS must be a number of processes, 1 or more, and is `{chosen}`")
        return int(chosen)
    return min(_MOST_WORKERS, len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1)


def compile_ahead(builds: Sequence[Build], advance: Callable[[], None]) -> None:
    """Calls `advance` for each build that a worker has finished with."""
    missing = [build for build in builds if not build.is_cached]
    count = min(worker_count(), len(missing))
    if count < 2 or len(missing) < _FEWEST_BUILDS:
        return
    workers: list[subprocess.Popen[bytes]] = []
    idle: SimpleQueue[subprocess.Popen[bytes]] = SimpleQueue()

    def run(build: Build) -> None:
        worker, instance = idle.get(), build.instance
        assert worker.stdin and worker.stdout
        with suppress(OSError, ValueError, RecursionError, pickle.PicklingError):
            job = pickle.dumps(_Job(instance.program, instance.options, instance.identity, build.specialization))
            worker.stdin.write(job)
            worker.stdin.flush()
            worker.stdout.read(1)
        idle.put(worker)

    pool = ThreadPoolExecutor(count)
    try:
        with suppress(OSError):
            for _ in range(count):
                workers.append(_start())
                idle.put(workers[-1])
        for done in as_completed([pool.submit(run, build) for build in missing if workers]):
            done.result()
            advance()
    finally:
        for worker in workers:
            worker.kill()
        pool.shutdown(cancel_futures=True)
        for worker in workers:
            with suppress(OSError), worker:
                pass


def _start() -> subprocess.Popen[bytes]:
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(x or "." for x in sys.path), "OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, env=environment)


def serve() -> None:
    """A worker's life: it reads jobs from the process that started it, and answers each with a byte."""
    answers = os.dup(1)
    os.dup2(2, 1)
    warnings.simplefilter("ignore")
    while True:
        try:
            job: _Job = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        with suppress(Error):
            _ = KernelInstance(job.program, job.options, job.identity).build(job.specialization).binary
        os.write(answers, b".")
