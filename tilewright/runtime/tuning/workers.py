"""Compiles in worker processes, since the compiler holds the GIL. Workers leave their builds in the disk cache.

A worker is a new interpreter that imports this module alone. It is not a fork, since CUDA does not survive one, and
unlike `multiprocessing` it never imports the user's script. The caller compiles any build that a worker fails to.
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
from queue import SimpleQueue

from tilewright.lang.errors import Error
from tilewright.lang.records import record
from tilewright.lowering.pipeline import Options
from tilewright.runtime.builds.build import Build, KernelInstance
from tilewright.runtime.builds.isolation import start_python
from tilewright.semantic.analysis.specialization import Specialization
from tilewright.semantic.ir.program import Program

_MAX_WORKERS = 16
_MIN_BUILDS = 3
"""Fewer builds are compiled in this process, since starting a worker takes about as long as compiling a kernel."""


@record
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
    return min(_MAX_WORKERS, len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1)


def compile_ahead(builds: Sequence[Build], advance: Callable[[], None]) -> None:
    """Compiles the builds that are not cached, in parallel, and calls `advance` as each one finishes."""
    missing = [build for build in builds if not build.is_cached]
    count = min(worker_count(), len(missing))
    if count < 2 or len(missing) < _MIN_BUILDS:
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
                workers.append(start_python(__name__, subprocess.DEVNULL))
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


def serve() -> None:
    """A worker's main loop: it reads jobs from its parent process, and acknowledges each with one byte."""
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
