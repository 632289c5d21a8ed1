"""From a lowered program to MLIR, LLVM IR, assembly and a code object.

Only a worker process runs the last two. LLVM ends the process on any error in code generation.
"""

from __future__ import annotations

from functools import cached_property

from mlir import ir
from mlir.dialects import llvm
from mlir.passmanager import PassManager

from tilewright.lang.interrupts import uninterrupted
from tilewright.lowering.backends.amd import atomics, mma, transfers
from tilewright.lowering.backends.amd.assembler import assemble, assembly_of
from tilewright.lowering.backends.amd.kernel import build_module
from tilewright.lowering.backends.common import emitters
from tilewright.lowering.backends.common.assembled import Assembled
from tilewright.lowering.pipeline import Lowered

_EMITTERS = (atomics, emitters, mma, transfers)
"""Importing these modules registers every handler."""
_DIALECTS = ["arith", "llvm", "rocdl", "scf"]
_TO_LLVM = (
    "convert-scf-to-cf,convert-arith-to-llvm,convert-cf-to-llvm,reconcile-unrealized-casts,"
    "ensure-debug-info-scope-on-llvm-func{emission-kind=DebugDirectivesOnly}"
)


class Compilation:
    def __init__(self, lowered: Lowered) -> None:
        self._lowered = lowered
        self._settings = lowered.program.target, not lowered.caution  # A loop that LLVM unrolls takes more registers.

    @uninterrupted()
    def module(self) -> ir.Module:
        """A new module, in a context of its own."""
        with ir.Context(load_on_create_dialects=_DIALECTS) as context:
            context.enable_multithreading(False)
            return build_module(self._lowered)

    @cached_property
    def mlir(self) -> str:
        return str(self.module())

    @cached_property
    def llvm(self) -> str:
        """The LLVM IR, before LLVM's own optimizations."""
        module = self.module()
        PassManager.parse(f"builtin.module({_TO_LLVM})", module.context).run(module.operation)
        with module.context:
            return str(llvm.translate_module_to_llvmir(module.operation))

    @cached_property
    def asm(self) -> str:
        return assembly_of(self.llvm, *self._settings)

    @cached_property
    def assembled(self) -> Assembled:
        return assemble(self.llvm, *self._settings, self._lowered.program.span)
