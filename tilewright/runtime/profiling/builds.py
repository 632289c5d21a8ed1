"""An instrumented build of a kernel."""

from __future__ import annotations

from functools import cached_property

from tilewright.lowering.probes.placement import instrument
from tilewright.lowering.probes.plan import Tactics
from tilewright.runtime.builds.build import COMPILING, Build, KernelInstance
from tilewright.runtime.builds.cache import Binary
from tilewright.semantic.analysis.specialization import Specialization


class InstrumentedBuild(Build):
    """The very program that the real build has lowered, with probes."""

    def __init__(self, real: Build, tactics: Tactics) -> None:
        super().__init__(_Instance(self, real.instance, tactics), real.specialization)
        self.lowered = instrument(real.lowered, tactics)

    @cached_property
    def binary(self) -> Binary:
        """Issues no warnings. Any that the real build lacks go into the report."""
        with COMPILING:
            return self._read_or_compile()


class _Instance(KernelInstance):
    """Stands in for the kernel in a launch plan, and keeps the build apart from the real one in the cache."""

    def __init__(self, build: Build, real: KernelInstance, tactics: Tactics) -> None:
        super().__init__(real.program, real.options, ("instrumented", tactics, real.identity))
        self._only = build

    def build(self, specialization: Specialization | None = None) -> Build:
        return self._only
