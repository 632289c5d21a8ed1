"""Keeps MLIR's LLVM and HIP out of each other's process.

Some builds of HIP load a shared LLVM of their own. The loader merges the two libraries' unique symbols, so the second
to load finds its options registered already, and aborts. Where HIP may come, compiling is left to a worker process.
Where the two would meet all the same, a child process tries it first.
"""

from __future__ import annotations

import subprocess
import sys
from functools import cache

from tilewright.lang.errors import Error, LaunchError
from tilewright.lang.interrupts import import_whole
from tilewright.runtime.devices.hip import inventory

_TRIAL = """import ctypes, sys
for library in [ctypes.CDLL(path) for path in sys.argv[1:]]:
    getattr(library, "hipInit", int)(0)
"""


@cache
def compiles_apart() -> bool:
    """The first answer stands, since MLIR is loaded next if it is no."""
    return inventory.may_be_loaded()


def check_before_hip(path: str) -> None:
    loaded = inventory.loaded_libraries()
    if path not in loaded and (llvm := _llvm()) in loaded and _aborts(llvm, path):
        raise LaunchError(
            "HIP cannot be loaded, as this process has loaded MLIR's LLVM and the two abort together; "
            "install `tilewright[amd]`, and do not import `mlir` in a process that launches on an AMD GPU"
        )


def check_before_llvm() -> None:
    loaded, path = inventory.loaded_libraries(), inventory.library_path()
    if path in loaded and (llvm := _llvm()) and llvm not in loaded and _aborts(path, llvm):
        raise Error("beside HIP, code for the CPU needs llvmlite; run `pip install 'tilewright[amd]'`")


def _llvm() -> str:
    try:
        return str(import_whole("tilewright.lowering.backends.cpu.machine_code")._toolchain_files()[0].resolve())
    except Error:
        return ""


@cache
def _aborts(*libraries: str) -> bool:
    """A library that merely fails to load raises an exception, as it will in this process."""
    trial = subprocess.run([sys.executable, "-I", "-c", _TRIAL, *libraries], capture_output=True)
    return trial.returncode != 0 and b"Traceback" not in trial.stderr
