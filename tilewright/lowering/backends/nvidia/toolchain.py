"""From a lowered program to MLIR, LLVM IR, PTX and a cubin. Each is made when it is first asked for."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import cast

from mlir import ir
from mlir.dialects import gpu, llvm
from mlir.passmanager import PassManager

from tilewright.lang.codes import Code
from tilewright.lang.errors import error
from tilewright.lang.interrupts import uninterrupted
from tilewright.lowering.backends.common import emitters
from tilewright.lowering.backends.common.assembled import Assembled
from tilewright.lowering.backends.nvidia import atomics, inline, mma, tcgen05, transfers
from tilewright.lowering.backends.nvidia.assembler import assemble, libdevice
from tilewright.lowering.backends.nvidia.kernel import build_module
from tilewright.lowering.pipeline import Lowered
from tilewright.targets.nvidia import LEAST_DRIVER_PTX

_EMITTERS = (atomics, emitters, inline, mma, tcgen05, transfers)
"""Importing these modules, and those that they and `kernel` import, registers every handler."""
_DIALECTS = ["arith", "gpu", "llvm", "nvvm", "scf"]
"""Those that the handlers emit. By default a context loads every dialect, which takes five times as long."""
_TO_LLVM = (
    "convert-scf-to-cf,convert-nvvm-to-llvm,convert-arith-to-llvm,convert-cf-to-llvm,reconcile-unrealized-casts,"
    "ensure-debug-info-scope-on-llvm-func{emission-kind=DebugDirectivesOnly}"
)


class Compilation:
    def __init__(self, lowered: Lowered) -> None:
        self._lowered = lowered

    @uninterrupted()  # MLIR's bindings call back into Python, and turn an interrupt there into other errors.
    def module(self) -> tuple[ir.Module, bool]:
        """A new module, in a context of its own, and whether it calls libdevice."""
        with ir.Context(load_on_create_dialects=_DIALECTS) as context:
            context.enable_multithreading(False)
            return build_module(self._lowered)

    @cached_property
    def mlir(self) -> str:
        return str(self.module()[0])

    @cached_property
    def llvm(self) -> str:
        """The LLVM IR, before LLVM's own optimizations."""
        module, _ = self.module()
        _to_llvm_dialect(module)
        with module.context:
            return str(llvm.translate_module_to_llvmir(module.body.operations[0].operation))

    def steps(self) -> Iterator[tuple[str, object]]:
        """Takes one module through the stages, and yields the name and the output of each when it is done."""
        module, calls_library = self.module()
        yield "mlir", module
        _to_llvm_dialect(module)
        yield "llvm", module
        yield "ptx", (ptx := self._to_ptx(module, calls_library))
        yield "cubin", self._assemble(ptx)

    @cached_property
    def assembled(self) -> Assembled:
        return cast(Assembled, dict(self.steps())["cubin"])

    @uninterrupted()
    def _to_ptx(self, module: ir.Module, calls_library: bool) -> str:
        """LLVM may choose any instruction that every driver for the target reads."""
        with module.context:
            libraries = ir.ArrayAttr.get([ir.StringAttr.get(str(libdevice()))])
            link = f", link = {libraries}" if calls_library else ""
            chip = self._lowered.program.target
            major, minor = max(chip.least_ptx, LEAST_DRIVER_PTX)
            target = f'#nvvm.target<O = 3, chip = "{chip.name}", features = "+ptx{major}{minor}"{link}>'
            module.body.operations[0].attributes["targets"] = ir.ArrayAttr.get([ir.Attribute.parse(target)])
            PassManager.parse("builtin.module(gpu-module-to-binary{format=isa})").run(module.operation)
            text = bytes(gpu.ObjectAttr(module.body.operations[0].objects[0]).object)
        return text.rstrip(b"\0").decode(errors="replace")

    def _assemble(self, ptx: str) -> Assembled:
        program, wanted = self._lowered.program, self._lowered.roles.launch_registers
        assembled = assemble(ptx, program.target, program.span)
        honoured = not any("setmaxnreg" in note for warning in assembled.warnings for note in warning.notes)
        if wanted and honoured and "setmaxnreg" in assembled.assembly and assembled.registers < wanted:
            message = (
                f"ptxas launches each thread with {assembled.registers} registers, and the roles count on {wanted}"
            )
            raise error(Code.REGISTERS, message, program.span, help="remove `registers=` from the roles")
        return assembled

    @property
    def ptx(self) -> str:
        return self.assembled.assembly


def _to_llvm_dialect(module: ir.Module) -> None:
    """The module is verified before these passes and after them. To do so between them would double their time."""
    passes = PassManager.parse(f"builtin.module({_TO_LLVM})", module.context)
    passes.enable_verifier(False)
    passes.run(module.operation)
    module.operation.verify()
