"""LLVM takes twenty times as long to optimize a kernel for the CPU as to compile it plainly."""

from contextlib import nullcontext
from unittest import mock

from sampling import THOROUGH

from tilewright.library import expressions
from tilewright.library.common import launches, operations
from tilewright.lowering.backends.cpu import machine_code
from tilewright.lowering.backends.cpu.team import TEAM


def unoptimized():
    """Within it, kernels are compiled plainly unless `THOROUGH` is set. They have their own keys in the build cache."""
    if THOROUGH:
        return nullcontext()
    compile_object, version = machine_code.compile_object, machine_code.toolchain_version()

    def plainly(text, processor):
        if text == TEAM:  # The process keeps its threads.
            return compile_object(text, processor)
        with mock.patch.multiple(machine_code, _PASSES=b"default<O0>", _LEVEL_DEFAULT=0):
            return compile_object(text, processor)

    return mock.patch.multiple(machine_code, compile_object=plainly, toolchain_version=lambda: f"{version} O0")


def forget_library():
    """Drops the library's kernels, and with them the code that they have loaded."""
    launches.kernels.cache_clear()
    expressions._CALLS.clear()
    expressions._KERNELS.clear()
    for operation in operations.OPERATIONS.values():
        operation.forget()
