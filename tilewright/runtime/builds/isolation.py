"""Runs a toolchain in a worker process, which stays for the next kernel.

AMD's always runs there, since the LLVM that generates its code ends the process on any error. The others do where HIP
may be loaded: see `coexistence.py`.
"""

from __future__ import annotations

import atexit
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, cached_property
from typing import Any

from tilewright.lang.codes import Code
from tilewright.lang.errors import Error, error
from tilewright.lowering.backends.common.assembled import Assembled
from tilewright.lowering.pipeline import Lowered
from tilewright.runtime.builds.toolchains import load_toolchain

_EXIT_SECONDS = 5


def start_python(module: str, errors: Any) -> subprocess.Popen[bytes]:
    """A new interpreter that runs the module's `serve`. It is no fork, and never imports the user's script.

    Ctrl-C goes to the parent alone, which decides what it means.
    """
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(x or "." for x in sys.path), "OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, "-P", "-c", f"from {module} import serve; serve()"]
    return subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors, env=environment, start_new_session=True
    )


class _WorkerDied(Error):
    """Its text is the last that the worker wrote."""


class _Worker:
    def __init__(self) -> None:
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self._process, self._parent = start_python(__name__, self._errors), os.getpid()
        atexit.register(self.stop)

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def ask(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        requests, answers, request = self._process.stdin, self._process.stdout, pickle.dumps((function, arguments))
        assert requests and answers
        earlier = os.fstat(self._errors.fileno()).st_size
        try:
            requests.write(request)
            requests.flush()
            answer = pickle.load(answers)
        except (OSError, EOFError, pickle.UnpicklingError):
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_EXIT_SECONDS)
            self._errors.seek(earlier)
            lines, status = self._errors.read().decode(errors="replace").splitlines()[-8:], self._process.returncode
            self.stop()
            if not lines or status in (-signal.SIGKILL, -signal.SIGTERM):
                raise Error("the process that compiles was stopped before it had finished") from None
            raise _WorkerDied("\n".join(lines)) from None
        except BaseException:  # Its answer would be taken for the next kernel's.
            self.stop()
            raise
        if isinstance(answer, Error):
            raise answer
        return answer

    def stop(self) -> None:
        atexit.unregister(self.stop)
        if self._parent == os.getpid():
            self._process.kill()
            with suppress(OSError), self._process, self._errors:
                pass


@cache
def _worker_of(process_id: int) -> _Worker:
    """A forked child starts a worker of its own."""
    return _Worker()


def in_worker(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls a module's function there. Callers take turns, by the lock that is held while compiling."""
    if not _worker_of(os.getpid()).is_running:
        _worker_of.cache_clear()
    return _worker_of(os.getpid()).ask(function, arguments)


class Compilation:
    """The stages of a GPU's toolchain, which is the name of a module. `last` names the stage of its machine code."""

    def __init__(self, toolchain: str, last: str, lowered: Lowered) -> None:
        self._toolchain, self._last, self._lowered = toolchain, last, lowered

    @cached_property
    def mlir(self) -> str:
        return self._ask("mlir")

    @cached_property
    def llvm(self) -> str:
        return self._ask("llvm")

    @cached_property
    def asm(self) -> str:
        return self._ask("asm")

    @cached_property
    def assembled(self) -> Assembled:
        return self._ask("assembled")

    def steps(self) -> Iterator[tuple[str, object]]:
        yield self._last, self.assembled

    def _ask(self, stage: str) -> Any:
        try:
            return in_worker(_stage_of, self._toolchain, self._lowered, stage)
        except _WorkerDied as death:
            span, advice = self._lowered.program.span, "this is a bug in Tilewright"
            raise error(Code.ASSEMBLER, "LLVM rejected the kernel", span, notes=[str(death)], help=advice) from None


def _stage_of(toolchain: str, lowered: Lowered, stage: str) -> Any:
    return getattr(load_toolchain(toolchain).Compilation(lowered), stage)


def serve() -> None:
    """The worker's main loop. It ends when its parent closes the pipe."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        function, arguments = pickle.load(sys.stdin.buffer)
        try:
            answer = function(*arguments)
        except Error as failure:
            answer = failure
        except Exception:
            answer = Error(f"compiling failed, which is a bug in Tilewright:\n{traceback.format_exc()}")
        pickle.dump(answer, answers)
        answers.flush()
