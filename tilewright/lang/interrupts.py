"""Defers Ctrl-C during work that cannot be abandoned halfway and then begun again.

An import that is interrupted is forgotten, and runs again the next time. A native module does not survive that: MLIR's
bindings crash the process, and NumPy refuses to load twice.
"""

from __future__ import annotations

import ctypes
import gc
import importlib
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from types import FrameType, ModuleType
from typing import Any

_sigaction = ctypes.CDLL(None).sigaction if os.name == "posix" else lambda number, new, old: -1
_SIGACTION_BYTES = 512
"""More than `struct sigaction` takes on any system. Its fields are never read."""


@contextmanager
def uninterrupted() -> Iterator[None]:
    """A SIGINT that arrives inside reaches its handler at the end. It also serves as a decorator."""
    handler, arrivals = signal.getsignal(signal.SIGINT), list[FrameType | None]()

    def hold(number: int, frame: FrameType | None) -> None:
        arrivals.append(frame)

    try:
        if callable(handler):  # Otherwise the signal is ignored, or ends the process.
            with suppress(ValueError):  # Only the main thread may set a handler, and only it is ever interrupted.
                _set_python_handler(hold)
        yield
    finally:
        if signal.getsignal(signal.SIGINT) is hold:
            _set_python_handler(handler)
        if arrivals and callable(handler):
            handler(signal.SIGINT, arrivals[0])


def _set_python_handler(handler: Any) -> None:
    """`signal.signal` also puts Python's own handler over any that was installed from C, so that one is put back."""
    native = ctypes.create_string_buffer(_SIGACTION_BYTES)
    is_saved = _sigaction(signal.SIGINT, None, native) == 0
    try:
        signal.signal(signal.SIGINT, handler)
    finally:
        if is_saved:
            _sigaction(signal.SIGINT, native, None)


@contextmanager
def importing() -> Iterator[None]:
    """Defers Ctrl-C, and pauses the garbage collector, which would walk the new modules many times and free nothing."""
    with uninterrupted():
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            # This pair moves them to the oldest generation without that walk, but would undo the program's own freeze.
            if gc.get_freeze_count() < 1000:  # Python 3.12 itself starts with a few hundred.
                gc.freeze()
                gc.unfreeze()
            if was_enabled:
                gc.enable()


@cache
def import_whole(name: str) -> ModuleType:
    """Imports a module with Ctrl-C deferred. It serves the modules that are imported on first use."""
    with uninterrupted():
        return importlib.import_module(name)
