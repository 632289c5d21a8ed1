"""The MLIR module around the kernel's code: its parameters, its attributes, and how each block starts and ends."""

from __future__ import annotations

from dataclasses import replace

from mlir import ir
from mlir.dialects import gpu, llvm, nvvm

from tilewright.layouts.shapes import log2
from tilewright.lowering.abi import Slot, SlotKind
from tilewright.lowering.backends.common.constants import sharing_constants
from tilewright.lowering.backends.common.context import ThreadContext
from tilewright.lowering.backends.common.flow import branch
from tilewright.lowering.backends.common.grid import block_number, is_in_grid
from tilewright.lowering.backends.common.handlers import location
from tilewright.lowering.backends.common.scalars import Int, integer
from tilewright.lowering.backends.nvidia import dependent_launch, probes, ptx, roles, tensor_memory
from tilewright.lowering.backends.nvidia.context import Context
from tilewright.lowering.backends.nvidia.isa import Ptx
from tilewright.lowering.memory.allocation import PATTERN_BYTES
from tilewright.lowering.pipeline import Lowered
from tilewright.lowering.schedule.roles import WarpPartition
from tilewright.targets.nvidia import TENSOR_MAP_BYTES

_SHARED_SPACE = 3
_SHARED_SYMBOL = "shared_memory"


def build_module(lowered: Lowered) -> tuple[ir.Module, bool]:
    """Builds the module in the current MLIR context, and says whether it calls libdevice."""
    with location(lowered.program.span):
        module = ir.Module.create()
        module.operation.attributes["gpu.container_module"] = ir.UnitAttr.get()
        with ir.InsertionPoint(module.body):
            device = gpu.GPUModuleOp("kernels").bodyRegion.blocks.append()
        with ir.InsertionPoint(device):
            linkage, array = ir.Attribute.parse("#llvm.linkage<external>"), ir.Type.parse("!llvm.array<0 x i8>")
            llvm.GlobalOp(array, _SHARED_SYMBOL, linkage, addr_space=_SHARED_SPACE, alignment=PATTERN_BYTES)
            entry = _declare(lowered)
        with ir.InsertionPoint(entry), sharing_constants(entry):
            context = _enter(lowered, entry, isa := Ptx(lowered.program.target, device))
            if lowered.probes:
                probes.declare()
            branch(is_in_grid(context), lambda: _run_block(context))
            llvm.ReturnOp()
    module.operation.verify()
    return module, bool(isa.library_calls)


def _declare(lowered: Lowered) -> ir.Block:
    interface, program = lowered.interface, lowered.program
    by_value = [slot.kind is SlotKind.TENSOR_MAP for slot in interface.slots]
    types = [llvm.PointerType.get() if is_map else integer(64) for is_map in by_value]
    constant_map = {
        "llvm.byval": ir.TypeAttr.get(ir.Type.parse(f"!llvm.array<{TENSOR_MAP_BYTES} x i8>")),
        "llvm.align": ir.IntegerAttr.get(integer(64), 64),
        "nvvm.grid_constant": ir.UnitAttr.get(),
    }
    function = llvm.LLVMFuncOp(
        interface.symbol,
        ir.TypeAttr.get(ir.Type.parse(f"!llvm.func<void ({', '.join(map(str, types))})>")),
        arg_attrs=ir.ArrayAttr.get([ir.DictAttr.get(constant_map if is_map else {}) for is_map in by_value]),
    )
    function.attributes["nvvm.kernel"] = ir.UnitAttr.get()
    function.attributes["nvvm.maxntid"] = ir.DenseI32ArrayAttr.get([interface.threads, 1, 1])
    if lowered.roles.launch_registers:  # ptxas ignores `setmaxnreg` unless it can tell what the launch gives.
        function.attributes["nvvm.minctasm"] = ir.IntegerAttr.get(integer(32), 1)
        function.attributes["nvvm.maxnreg"] = ir.IntegerAttr.get(integer(32), lowered.roles.launch_registers)
    elif blocks := program.blocks_per_sm or lowered.least_blocks_per_sm:
        function.attributes["nvvm.minctasm"] = ir.IntegerAttr.get(integer(32), blocks)
    if program.cluster_size > 1:
        function.attributes["nvvm.cluster_dim"] = ir.DenseI32ArrayAttr.get(list(program.cluster))
    return function.body.blocks.append(*types)


def _enter(lowered: Lowered, entry: ir.Block, isa: Ptx) -> Context:
    program, slots = lowered.program, dict[Slot, Int]()
    for slot, argument in zip(lowered.interface.slots, entry.arguments):
        slots[slot] = Int(llvm.ptrtoint(integer(64), argument) if slot.kind is SlotKind.TENSOR_MAP else argument, 64)
    thread = Int(nvvm.read_ptx_sreg_tid_x(integer(32)))
    # The shuffle shows ptxas that the number of the warp is uniform.
    warp = Int(isa.shuffle((thread >> log2(lowered.program.target.lanes)).value, Int(0)))
    shared = llvm.ptrtoint(integer(32), llvm.mlir_addressof(llvm.PointerType.get(_SHARED_SPACE), _SHARED_SYMBOL))
    block = ThreadContext(WarpPartition(0, lowered.roles.warps), thread, warp, Int(0))
    own = replace(block, partition=lowered.roles.partitions[program.body])
    context = Context(isa, lowered, slots, Int(shared), own, block)
    context.bind_parameters()
    return context


def _run_block(context: Context) -> None:
    lowered = context.lowered
    clustered = lowered.program.cluster_size > 1
    waits_here = dependent_launch.waits_at_entry(lowered)
    if lowered.probes:
        if waits_here:
            dependent_launch.wait_for_previous(context)
        probes.start(context, block_number(context.isa))
    for number in range(len(lowered.interface.tensor_maps)):
        ptx.prefetch_tensor_map(context.slot(SlotKind.TENSOR_MAP, index=number), context.leader)
    _initialize_barriers(context)
    if lowered.resources.barriers and (clustered or lowered.interface.tensor_maps):
        ptx.plain("fence.mbarrier_init.release.cluster")
    if clustered:
        nvvm.cluster_arrive_relaxed()  # The fence has published the barriers, and a release would be far slower.
        nvvm.cluster_wait()
    elif lowered.resources.barriers:
        context.sync_block()
    if waits_here and not lowered.probes:
        dependent_launch.wait_for_previous(context)
    if lowered.memory.tmem:
        tensor_memory.allocate(context)
    if waits_here:  # Only now, or the next kernel could take the tensor memory and then wait for this one.
        dependent_launch.let_next_start(context)
    roles.run_all_warps(context)
    if lowered.memory.tmem:
        tensor_memory.deallocate(context)
    if clustered:  # No block may leave while another can still reach its shared memory.
        nvvm.cluster_arrive()
    roles.drain(lowered.program.body, done=False)
    if clustered:
        nvvm.cluster_wait()
    if lowered.probes:
        probes.stop(context)


def _initialize_barriers(context: Context) -> None:
    """A warp initializes one mbarrier at a time, however many lanes ask, so the mbarriers are spread over the warps."""
    lowered, thread, done = context.lowered, context.block.thread, 0
    for op in lowered.resources.barriers:
        address = context.address(lowered.memory.buffers[op.result])
        count = op.count * lowered.roles.arrivals_per_role(op.result)
        lanes = 1 if op.size <= context.target.lanes else context.target.lanes
        for start in range(0, op.size, lanes):
            lane = thread - done % lowered.roles.warps * context.target.lanes
            mine = address + (start if lanes == 1 else lane + start) * context.target.mbarrier_bytes
            ptx.init_barrier(mine, count, lane.less(min(lanes, op.size - start), signed=False))
            done += 1
