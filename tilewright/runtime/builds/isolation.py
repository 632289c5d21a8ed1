"""Runs AMD's toolchain in a worker process, which stays for the next kernel.

The process that launches must not load MLIR, whose LLVM aborts beside HIP's own. And the LLVM that generates the code
ends its process on any error.
"""

from __future__ import annotations

import atexit
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, cached_property
from typing import Any

from tilewright.lang.codes import Code
from tilewright.lang.errors import Error, error
from tilewright.lowering.backends.common.assembled import Assembled
from tilewright.lowering.pipeline import Lowered
from tilewright.runtime.builds.toolchains import load_toolchain


def start_python(module: str, errors: Any) -> subprocess.Popen[bytes]:
    """A new interpreter that runs the module's `serve`. It is no fork, and never imports the user's script."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(x or "." for x in sys.path), "OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, "-P", "-c", f"from {module} import serve; serve()"]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors, env=environment)


class _Worker:
    def __init__(self) -> None:
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self._process, self._parent = start_python(__name__, self._errors), os.getpid()
        atexit.register(self.stop)

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def ask(self, lowered: Lowered, stage: str) -> Any:
        requests, answers, request = self._process.stdin, self._process.stdout, pickle.dumps((lowered, stage))
        assert requests and answers
        try:
            requests.write(request)
            requests.flush()
            answer = pickle.load(answers)
        except (OSError, EOFError, pickle.UnpicklingError):
            self._errors.seek(0)
            lines = self._errors.read().decode(errors="replace").splitlines()[-8:]
            self.stop()
            if not lines:
                raise Error("the process that compiles for AMD's GPUs was stopped before it had finished") from None
            notes, advice = ["\n".join(lines)], "this is a bug in Tilewright"
            raise error(
                Code.ASSEMBLER, "LLVM rejected the kernel", lowered.program.span, notes=notes, help=advice
            ) from None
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


def _ask(lowered: Lowered, stage: str) -> Any:
    if not _worker_of(os.getpid()).is_running:
        _worker_of.cache_clear()
    return _worker_of(os.getpid()).ask(lowered, stage)


class Compilation:
    """The stages of AMD's toolchain. Callers take turns, by the lock that is held while compiling."""

    def __init__(self, lowered: Lowered) -> None:
        self._lowered = lowered

    @cached_property
    def mlir(self) -> str:
        return _ask(self._lowered, "mlir")

    @cached_property
    def llvm(self) -> str:
        return _ask(self._lowered, "llvm")

    @cached_property
    def asm(self) -> str:
        return _ask(self._lowered, "asm")

    @cached_property
    def assembled(self) -> Assembled:
        return _ask(self._lowered, "assembled")

    def steps(self) -> Iterator[tuple[str, object]]:
        yield "hsaco", self.assembled


def serve() -> None:
    """The worker's main loop. It ends when its parent closes the pipe."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        lowered, stage = pickle.load(sys.stdin.buffer)
        try:
            answer = getattr(load_toolchain("tilewright.lowering.backends.amd.toolchain").Compilation(lowered), stage)
        except Error as failure:
            answer = failure
        pickle.dump(answer, answers)
        answers.flush()
