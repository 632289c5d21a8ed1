"""Code for the CPU in a process that must not load MLIR's LLVM. This stands in for `machine_code`.

The worker compiles, and llvmlite links the result into this process. Its LLVM is static and hidden, so HIP's is safe.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

from tilewright.lang.errors import Error
from tilewright.lang.interrupts import import_whole, uninterrupted
from tilewright.lowering.backends.cpu import machine_code
from tilewright.lowering.backends.cpu.machine_code import Processor
from tilewright.runtime.builds.isolation import in_worker


@cache
def host() -> Processor:
    """llvmlite answers, so that a hit in the cache starts no worker."""
    llvm = import_whole("llvmlite.binding")
    features = ",".join(sorted(llvm.get_host_cpu_features().flatten().split(",")))
    return Processor(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


def compile_object(llvm_text: str, processor: Processor) -> bytes:
    return in_worker(machine_code.compile_object, llvm_text, processor)


class LoadedObject:
    """Its code lasts as long as this does."""

    @uninterrupted()
    def __init__(self, object_file: bytes) -> None:
        llvm = import_whole("llvmlite.binding")
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        self._jit = llvm.create_lljit_compiler(use_jit_link=True)
        library = llvm.JITLibraryBuilder().add_object_img(object_file).add_current_process()
        self._trackers = [_checked(library.link, self._jit, "kernel")]
        """The code is unloaded when one of them is dropped."""

    @uninterrupted()
    def address_of(self, symbol: str) -> int:
        self._trackers.append(found := _checked(self._jit.lookup, "kernel", symbol))
        return found[symbol]


def _checked(function: Callable[..., Any], *arguments: object) -> Any:
    try:
        return function(*arguments)
    except RuntimeError as error:
        raise Error(f"LLVM failed: {error}") from None
