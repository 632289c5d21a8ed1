"""The MLIR module around the kernel's code: its parameters, its attributes and its LDS."""

from __future__ import annotations

from mlir import ir
from mlir.dialects import llvm

from tilewright.layouts.memory import CHUNK_BYTES
from tilewright.layouts.shapes import log2
from tilewright.lowering.backends.amd.casts import fence_narrowings
from tilewright.lowering.backends.amd.context import Context
from tilewright.lowering.backends.amd.intrinsics import SHARED_SPACE, amdgcn, uniform
from tilewright.lowering.backends.amd.isa import Amdgcn
from tilewright.lowering.backends.common.constants import sharing_constants
from tilewright.lowering.backends.common.context import ThreadContext
from tilewright.lowering.backends.common.flow import branch
from tilewright.lowering.backends.common.grid import is_in_grid
from tilewright.lowering.backends.common.handlers import location
from tilewright.lowering.backends.common.scalars import Int, integer
from tilewright.lowering.pipeline import Lowered

_SHARED_SYMBOL = "shared_memory"


def build_module(lowered: Lowered) -> ir.Module:
    """Builds the module in the current MLIR context. Its LDS is static, so that LLVM knows the occupancy."""
    with location(lowered.program.span):
        module = ir.Module.create()
        with ir.InsertionPoint(module.body):
            linkage = ir.Attribute.parse("#llvm.linkage<internal>")
            array = ir.Type.parse(f"!llvm.array<{max(1, lowered.interface.shared_bytes)} x i8>")
            llvm.GlobalOp(array, _SHARED_SYMBOL, linkage, addr_space=SHARED_SPACE, alignment=CHUNK_BYTES)
            entry = _declare(lowered)
        with ir.InsertionPoint(entry), sharing_constants(entry):
            context = _enter(lowered, entry)
            branch(is_in_grid(context), lambda: context.emit_body(lowered.program.body))
            llvm.ReturnOp()
    fence_narrowings(module)
    module.operation.verify()
    return module


def _declare(lowered: Lowered) -> ir.Block:
    """Told no size, LLVM leaves registers for 1,024 threads."""
    interface, types = lowered.interface, [integer(64)] * len(lowered.interface.slots)
    signature = ir.Type.parse(f"!llvm.func<void ({', '.join(map(str, types))})>")
    function = llvm.LLVMFuncOp(interface.symbol, ir.TypeAttr.get(signature))
    function.attributes["rocdl.kernel"] = ir.UnitAttr.get()
    function.attributes["rocdl.flat_work_group_size"] = ir.StringAttr.get(f"{interface.threads},{interface.threads}")
    function.attributes["rocdl.reqd_work_group_size"] = ir.DenseI32ArrayAttr.get([interface.threads, 1, 1])
    return function.body.blocks.append(*types)


def _enter(lowered: Lowered, entry: ir.Block) -> Context:
    program, thread = lowered.program, Int(amdgcn("workitem.id.x", integer(32)))
    slots = {slot: Int(argument, 64) for slot, argument in zip(lowered.interface.slots, entry.arguments)}
    warp = uniform(thread >> log2(program.target.lanes))
    block = ThreadContext(lowered.roles.partitions[program.body], thread, warp, Int(0))
    isa = Amdgcn(program.target, thread, llvm.mlir_addressof(llvm.PointerType.get(SHARED_SPACE), _SHARED_SYMBOL))
    context = Context(isa, lowered, slots, Int(0), block, block)
    context.bind_parameters()
    return context
