"""A build for the CPU."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

from tilewright.lang.codes import Code
from tilewright.lang.errors import Error, error
from tilewright.lang.interrupts import import_whole
from tilewright.lang.records import record
from tilewright.lowering.backends.cpu import machine_code
from tilewright.lowering.backends.cpu.plan import ENTRY, CpuProgram, find_obstacle, plan_cpu
from tilewright.runtime.builds import cache, coexistence
from tilewright.runtime.builds.build import COMPILING, Build
from tilewright.runtime.builds.cache import Binary
from tilewright.runtime.builds.toolchains import load_toolchain
from tilewright.runtime.devices.cpu import processor
from tilewright.runtime.settings import CPU
from tilewright.semantic.ir.printer import print_program

_TOOLCHAIN = "tilewright.lowering.backends.cpu.toolchain"

if hasattr(os, "register_at_fork"):  # A forked child must not inherit a half-done compilation.
    os.register_at_fork(before=COMPILING.acquire, after_in_parent=COMPILING.release, after_in_child=COMPILING.release)


@record
class NativeCode:
    address: int
    """Of the entry point."""
    scratch_bytes: int
    loaded: machine_code.LoadedObject
    """The owner of the machine code."""


@functools.cache
def _llvm() -> Any:
    """`machine_code`, or the module that stands in for it where HIP may be loaded."""
    if coexistence.compiles_apart():
        with suppress(ImportError):
            release = import_whole("tilewright.lowering.backends.amd.assembler").LLVMLITE_RELEASE
            if import_whole("llvmlite").__version__.startswith(f"{release}."):
                return import_whole("tilewright.runtime.builds.cpu_apart")
        coexistence.check_before_llvm()
    return machine_code


def native_code(identity: object, entry: str, lower: Callable[[], tuple[str, int]]) -> NativeCode:
    """Loads code from the cache, or else compiles it. `lower` gives its LLVM IR and its bytes of scratch memory."""

    def load(fields: dict[str, Any], object_file: bytes) -> NativeCode:
        loaded = _llvm().LoadedObject(object_file)
        return NativeCode(loaded.address_of(entry), fields["scratch_bytes"], loaded)

    with COMPILING:
        if found := cache.read_entry(key := _key_of(identity)):
            with suppress(Error, KeyError, TypeError):
                return load(*found)
        text, scratch_bytes = lower()
        made = {"scratch_bytes": scratch_bytes}, _llvm().compile_object(text, _llvm().host())
        cache.write_entry(key, *made)
        return load(*made)


def _key_of(identity: object) -> str:
    return cache.key_of(identity, CPU, _llvm().host(), machine_code.toolchain_version())


class HostBuild(Build):
    """`ir`, `linalg`, `mlir` and `llvm` are text."""

    stages = ("ir", "linalg", "mlir", "llvm")

    @property
    def target(self) -> str:
        return CPU

    @cached_property
    def plan(self) -> CpuProgram:
        return self._planned()

    @property
    def ir(self) -> str:
        return print_program(self.plan.program)

    @property
    def linalg(self) -> str:
        """The code of one block, in upstream MLIR dialects, before vectorization."""
        return self._until("linalg")[0]

    @property
    def mlir(self) -> str:
        return self._until("mlir")[0]

    @property
    def llvm(self) -> str:
        return self._until("llvm")[0]

    @property
    def binary(self) -> Binary:
        raise Error(f"a build for `{CPU}` has no PTX or cubin; its stages are {', '.join(self.stages)}")

    @cached_property
    def code(self) -> NativeCode:
        lower = functools.partial(self._until, "llvm")
        with COMPILING:
            return vars(self).get("code") or vars(self).setdefault("code", native_code(self._identity, ENTRY, lower))

    @property
    def is_cached(self) -> bool:
        return "code" in vars(self) or cache.read_entry(_key_of(self._identity)) is not None

    @property
    def _identity(self) -> object:
        instance = self.instance
        return (
            instance.identity,
            instance.program.target.name,
            instance.options,
            self.specialization,
            processor.features(),
        )

    def _planned(self) -> CpuProgram:
        program = self.instance.program
        if found := find_obstacle(program):
            message = f"`{program.name}` has no native code for the CPU, because of {found.what}"
            raise error(Code.TARGET, message, found.span, help="on the CPU it runs in the simulator")
        return plan_cpu(program, self.specialization, self.instance.options, processor.features())

    def _until(self, stage: str) -> tuple[str, int]:
        with COMPILING:
            if _llvm() is machine_code:
                return _text_of(self.plan, stage)
            return import_whole("tilewright.runtime.builds.isolation").in_worker(_text_of, self.plan, stage)

    def _steps(self) -> Iterator[str]:
        if is_here := _llvm() is machine_code:
            load_toolchain(_TOOLCHAIN)
        yield "imports"
        plan = self._planned()
        yield "ir"
        if is_here:
            yield from (name for name, _ in _from_linalg(plan))
        else:
            _llvm().compile_object(self.llvm, _llvm().host())
            yield "machine code"


def _text_of(plan: CpuProgram, stage: str) -> tuple[str, int]:
    """The text of a stage, and the bytes of scratch memory."""
    made = next(made for name, made in _from_linalg(plan) if name == stage)
    return made.llvm_text() if stage == "llvm" else str(made), made.scratch_bytes


def _from_linalg(plan: CpuProgram) -> Iterator[tuple[str, Any]]:
    yield "linalg", (made := load_toolchain(_TOOLCHAIN).Compilation(plan))
    made.to_vector()
    yield "mlir", made
    made.to_llvm()
    yield "llvm", made
    yield "machine code", machine_code.compile_object(made.llvm_text(), machine_code.host())
