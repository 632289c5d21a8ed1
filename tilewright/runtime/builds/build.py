"""Compiles a kernel instance to machine code. Each stage runs on demand, and at most once."""

from __future__ import annotations

import inspect
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar

from tilewright.lang.codes import Code
from tilewright.lang.errors import CompileError, CompileWarning, Error
from tilewright.lang.interrupts import import_whole
from tilewright.lang.source import GRADIENT, TEXT
from tilewright.lowering.pipeline import Lowered, Options, coarsening_of, lower
from tilewright.lowering.remarks import Rewrite
from tilewright.lowering.schedule.caution import Caution, amd_levels, nvidia_levels
from tilewright.lowering.schedule.coarsening import Coarsening
from tilewright.runtime.bounded_cache import BoundedCache
from tilewright.runtime.builds import cache
from tilewright.runtime.builds.cache import Binary
from tilewright.runtime.builds.toolchains import compiles_apart, load_toolchain
from tilewright.semantic.analysis.specialization import Specialization
from tilewright.semantic.ir.ops.mma import has_chosen_mmas
from tilewright.semantic.ir.program import Program
from tilewright.targets import Target
from tilewright.targets.ascend import ASCEND

_HANDOVER_SPILL_BYTES = 16
"""ptxas may spill the few scalars that a producer and a consumer share, however small the tiles are."""
_HARMLESS_SPILL_BYTES = 64
_WORTH_A_SPILL = (Rewrite.OVERLAP, Rewrite.COARSENING)
_PACKAGE = str(Path(__file__).parents[2])
COMPILING = threading.RLock()
"""Held while compiling, so that concurrent cache misses compile once and only one thread is in MLIR at a time."""


class KernelInstance:
    """A kernel with its compile-time parameters bound. It has one build for each specialization."""

    def __init__(self, program: Program, options: Options, identity: object) -> None:
        """The `repr` of `identity` goes into the cache key, and must cover everything the program was made from."""
        self.program, self.options, self.identity = program, options, identity
        self._builds: BoundedCache[Specialization, Build] = BoundedCache(64)

    def build(self, specialization: Specialization | None = None) -> Build:
        specialization = specialization or Specialization.best(self.program)
        kind = build_class(self.program.target)
        return self._builds.get(specialization) or self._builds.add(specialization, kind(self, specialization))

    @cached_property
    def coarsening(self) -> Coarsening:
        return coarsening_of(self.program)


class Build:
    """One compiled form of a kernel. `ir`, `mlir`, `llvm` and `ptx` are text, and `cubin` is bytes.

    Another kind of target is a subclass, with its own `stages`, an attribute for each, and `_steps`.
    """

    stages: ClassVar[tuple[str, ...]] = ("ir", "mlir", "llvm", "ptx", "cubin")
    _may_relower: ClassVar[bool] = True
    _backend: ClassVar[str] = "tilewright.lowering.backends.nvidia"

    def __init__(self, instance: KernelInstance, specialization: Specialization, binary: Binary | None = None) -> None:
        self.instance, self.specialization, self._binary = instance, specialization, binary
        self._lowerings: dict[Caution, Lowered] = {}
        self._compilations: dict[Caution, Any] = {}

    def __repr__(self) -> str:
        return f"<build of {self.title}>"

    @property
    def title(self) -> str:
        statics = ", ".join(f"{name}={value}" for name, value in self.instance.program.statics.items())
        return f"{self.instance.program.name}{statics and f'[{statics}]'} for {self.target}"

    @property
    def target(self) -> str:
        return self.instance.program.target.name

    def emit(self, stage: str) -> str | bytes:
        self._require(stage)
        return getattr(self, stage)

    def _require(self, stage: str) -> None:
        if stage not in self.stages:
            raise Error(f"the target `{self.target}` has no stage `{stage}`; it has {', '.join(self.stages)}")

    def timings(self) -> dict[str, float]:
        """Compiles again from scratch, and returns the seconds that each stage took."""
        with COMPILING:
            seconds, started = {}, time.perf_counter()
            for stage in self._steps():
                seconds[stage], started = (now := time.perf_counter()) - started, now
        return seconds

    def _steps(self) -> Iterator[str]:
        """Runs each stage in turn, and yields its name when it is done."""
        compilation = self._toolchain()
        yield "imports"
        made = compilation(lower(self.instance.program, self.specialization, self.instance.options, self._caution))
        yield "ir"
        yield from (stage for stage, _ in made.steps())

    def _toolchain(self) -> Callable[[Lowered], Any]:
        """The class of a compilation."""
        name = f"{self._backend}.toolchain"
        if self.instance.program.target.is_amd or compiles_apart():
            return partial(import_whole("tilewright.runtime.builds.isolation").Compilation, name, self.stages[-1])
        return load_toolchain(name).Compilation

    def checked(self) -> Program:
        """Runs every step that needs no toolchain, and so raises the program's errors. Returns what they made."""
        return self.lowered.program

    @property
    def lowered(self) -> Lowered:
        """Once there is a binary, the program that it was made from. Until then, the boldest schedule."""
        return self._lowered_with(self._caution)

    @property
    def _caution(self) -> Caution:
        return Caution(self._binary.caution if self._binary else 0)

    def _lowered_with(self, caution: Caution) -> Lowered:
        if caution not in self._lowerings:
            self._lowerings[caution] = lower(self.instance.program, self.specialization, self.instance.options, caution)
        return self._lowerings[caution]

    @property
    def ir(self) -> str:
        """The kernel as the compiler rewrote it, with its layouts and barriers."""
        return import_whole("tilewright.semantic.ir.printer").print_program(self.lowered.program)

    @property
    def mlir(self) -> str:
        with COMPILING:
            return self._compilation.mlir

    @property
    def llvm(self) -> str:
        with COMPILING:
            return self._compilation.llvm

    @property
    def ptx(self) -> str:
        self._require("ptx")
        return self.binary.assembly

    @property
    def cubin(self) -> bytes:
        self._require("cubin")
        return self.binary.code

    @property
    def registers(self) -> int:
        """The registers that each thread has at launch."""
        return self.binary.registers

    @property
    def spilled_bytes(self) -> int:
        """What each thread keeps in slow memory for lack of registers."""
        return self.binary.spilled_bytes

    @property
    def shared_bytes(self) -> int:
        return self.binary.interface.shared_bytes

    @property
    def binary(self) -> Binary:
        return self.assembled(warns=True)

    def assembled(self, warns: bool) -> Binary:
        """The binary. Its warnings are issued only by the call that first gets it, and only if that `warns`."""
        if self._binary is None:
            with COMPILING:
                if self._binary is None:
                    binary = self._read_or_compile()
                    for text in binary.warnings if warns else ():
                        warn(text)
                    self._binary = binary
        return self._binary

    @property
    def is_cached(self) -> bool:
        return self._binary is not None or self._cached() is not None

    @property
    def _key(self) -> str:
        version = import_whole(f"{self._backend}.assembler").toolchain_version()
        return cache.key_of(self.instance.identity, self.specialization, self.target, self.instance.options, version)

    @property
    def _warned_key(self) -> str:
        """A stored warning is text that names lines of the Python file, so it is right only until they move."""
        origin = self.instance.program.span.source.origin
        return cache.key_of(self._key, origin) if origin else self._key

    def _cached(self) -> Binary | None:
        return cache.read(self._key) or cache.read(self._warned_key)

    def _read_or_compile(self) -> Binary:
        if found := self._cached():
            source = self.instance.program.span.source
            if found.interface.sites and source.name == TEXT:  # They name lines of a Python file, which may have moved.
                return replace(found, interface=self._lowered_with(Caution(found.caution)).interface)
            return found
        caution, made, must_spill = self._assemble_best()
        lowered = self._lowered_with(caution)
        advice = [x for x in (*lowered.program.notes, *made.warnings) if x.severity == "warning"]
        texts = tuple(str(x) for x in advice if x.code is not Code.SPILL or must_spill)
        binary = Binary(
            lowered.interface, made.assembly, made.code, made.registers, texts, int(caution), made.spilled_bytes
        )
        cache.write(self._warned_key if texts else self._key, binary)
        return binary

    def _assemble_best(self) -> tuple[Caution, Any, bool]:
        """Tries ever more cautious schedules while ptxas has trouble, and keeps the first that it had least with.

        The flag says whether to warn of a spill. A small one that the compiler chose is nothing for the user to mend.
        """
        tried, lowered = dict[Caution, Any](), self._lowered_with(Caution.NONE)
        for caution in nvidia_levels() if self._may_relower else [Caution.NONE]:
            if caution is Caution.ONE_TILE and not lowered.is_coarsened:
                continue
            try:
                lowered = self._lowered_with(caution)
                made = tried[caution] = self._compilation_with(caution).assembled
            except CompileError:
                chose_mmas = has_chosen_mmas(lowered.program.body)
                if not tried and not (chose_mmas and self._may_relower and caution < Caution.NO_WGMMA):
                    raise
                if tried:
                    break
                continue
            is_good = not any(_trouble(made)) and (caution > Caution.ONE_TILE or not made.warnings)
            if is_good or not (lowered.is_bold or lowered.is_coarsened) or caution >= Caution.SERIAL:
                break

        def rank(caution: Caution) -> tuple[object, ...]:
            gains = sum(remark.applied in _WORTH_A_SPILL for remark in self._lowered_with(caution).remarks)
            return *_trouble(tried[caution]), -gains, tried[caution].spilled_bytes > 0

        best = min(tried, key=rank)
        is_generated = self.instance.program.span.source.name.startswith(GRADIENT)
        is_chosen = not any(_trouble(tried[best])) and (
            is_generated or any(not x.spilled_bytes for x in tried.values())
        )
        unavoidable = _HANDOVER_SPILL_BYTES * bool(self._lowered_with(best).program.blocks_per_sm)
        return best, tried[best], tried[best].spilled_bytes > unavoidable and not is_chosen

    @property
    def _compilation(self) -> Any:
        return self._compilation_with(self._caution)

    def _compilation_with(self, caution: Caution) -> Any:
        if caution not in self._compilations:
            lowered = self._lowered_with(caution)
            self._compilations[caution] = self._toolchain()(lowered)
        return self._compilations[caution]


class AmdBuild(Build):
    """A build for an AMD GPU. `asm` is text, and `hsaco` is the bytes of a code object."""

    stages = ("ir", "mlir", "llvm", "asm", "hsaco")
    _backend = "tilewright.lowering.backends.amd"

    def _assemble_best(self) -> tuple[Caution, Any, bool]:
        """Keeps the first schedule that does not spill, or else the one that spills least."""
        tried = dict[Caution, Any]()
        for caution in amd_levels(self.instance.program) if self._may_relower else [Caution.NONE]:
            try:
                tried[caution] = self._compilation_with(caution).assembled
            except CompileError as error:  # More warps may need more shared memory, or a forbidden conversion.
                if not tried or error.diagnostics[0].code is Code.ASSEMBLER:
                    raise
                continue
            if not tried[caution].spilled_bytes:
                break
        best = min(tried, key=lambda caution: tried[caution].spilled_bytes)
        return best, tried[best], True

    @property
    def asm(self) -> str:
        caution = Caution(self.binary.caution)
        with COMPILING:
            return self._compilation_with(caution).asm

    @property
    def hsaco(self) -> bytes:
        return self.binary.code

    @property
    def occupancy(self) -> int:
        """How many of its warps fit on each SIMD."""
        interface = self.binary.interface
        return self.instance.program.target.occupancy(interface.threads, self.registers, interface.shared_bytes)


def build_class(target: Target) -> type[Build]:
    if target is ASCEND:
        return import_whole("tilewright.runtime.builds.ascend").AscendBuild
    return AmdBuild if target.is_amd else Build


def _trouble(assembled: Any) -> tuple[bool, int]:
    is_serialized = any(warning.code is Code.SERIALIZED for warning in assembled.warnings)
    return is_serialized, max(0, assembled.spilled_bytes - _HARMLESS_SPILL_BYTES)


def warn(text: str) -> None:
    """Issues a `CompileWarning`, attributed to the first caller outside this package."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(text, CompileWarning, stacklevel=level)
