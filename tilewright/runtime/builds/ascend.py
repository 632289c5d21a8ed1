"""A build for an Ascend NPU."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING

from tilewright.lang.errors import Error, LaunchError
from tilewright.lang.interrupts import import_whole
from tilewright.lowering.pipeline import Lowered
from tilewright.lowering.schedule.caution import Caution
from tilewright.runtime.builds.build import Build
from tilewright.runtime.builds.cache import Binary
from tilewright.runtime.frameworks.arrays import ArrayInfo
from tilewright.semantic.ir.printer import print_program
from tilewright.semantic.ir.program import Program
from tilewright.targets.ascend import ASCEND

if TYPE_CHECKING:
    from tilewright.lowering.backends.ascend.compiler import NpuBinary
    from tilewright.lowering.backends.ascend.kernel import Module


def check_strides(tensors: Mapping[str, ArrayInfo]) -> None:
    """The code takes each stride but the last as an argument."""
    for name, x in tensors.items():
        used = {d: stride for d, stride in enumerate(x.strides) if x.shape[d] > 1 and all(x.shape)}
        if used.get(len(x.shape) - 1, 1) != 1 or min(used.values(), default=0) < 0:
            raise LaunchError(
                f"on {ASCEND.name}, `{name}` must be contiguous in its last axis, with no negative stride"
            )


class AscendBuild(Build):
    """`ir` and `linalg` are text, and `npubin` is bytes. None of them is cached on disk."""

    stages = ("ir", "linalg", "npubin")
    _backend = "tilewright.lowering.backends.ascend"

    @cached_property
    def _module(self) -> Module:
        return self._emitted()

    def _emitted(self) -> Module:
        return import_whole(f"{self._backend}.kernel").emit_module(self.instance.program)

    def checked(self) -> Program:
        return self._module.program

    @property
    def ir(self) -> str:
        return print_program(self._module.program)

    @property
    def linalg(self) -> str:
        """The code of one block, as the vendor's compiler takes it."""
        return self._module.text

    @cached_property
    def npubin(self) -> bytes:
        return self.compile().code

    def compile(self, *options: str) -> NpuBinary:
        """Runs `bishengir-compile`, with these options after Tilewright's own."""
        return import_whole(f"{self._backend}.compiler").compile_module(self._module, options)

    @property
    def is_cached(self) -> bool:
        return False

    def assembled(self, warns: bool) -> Binary:
        raise self._not_for_gpu()

    def _lowered_with(self, caution: Caution) -> Lowered:
        raise self._not_for_gpu()

    def _not_for_gpu(self) -> Error:
        return Error(f"a build for `{self.target}` has no code for a GPU; its stages are {', '.join(self.stages)}")

    def _steps(self) -> Iterator[str]:
        self._emitted()
        yield "linalg"
