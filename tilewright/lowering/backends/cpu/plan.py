"""Which kernels run natively, and what their code expects of its launcher. Nothing here needs MLIR."""

from __future__ import annotations

from math import prod

from tilewright.lang.records import record
from tilewright.lang.source import Span
from tilewright.lowering.canonical.block_scales import unpack_scaled_dots
from tilewright.lowering.canonical.cleanup import eliminate_common_scalars
from tilewright.lowering.pipeline import Options, lower
from tilewright.semantic.analysis.specialization import Specialization, TensorSpecialization
from tilewright.semantic.ir import ops, traits
from tilewright.semantic.ir.core import Op, Value
from tilewright.semantic.ir.dataflow import LOADS_AND_CONTROL, remove_dead
from tilewright.semantic.ir.ops.memory import root_buffer, tensor_orders
from tilewright.semantic.ir.program import Program

ENTRY = "run_blocks"
SCRATCH_ALIGNMENT = 64
HEADER_WORDS = 2
"""A launch is an array of 64-bit words: the next block to run, how many a thread takes at once, and the arguments.

Those are the grid's three sides, `num_sms`, the dimensions, and each parameter. A scalar is its bits. A tensor is its
lowest address, the elements from there to its highest, the offset of its first element, and its strides.
"""


@record
class CpuFeatures:
    """What the emitter must know of a processor. LLVM finds out the rest."""

    vector_bytes: int = 16
    vector_registers: int = 16
    converts_halves: bool = False
    """Without instructions for `f16`, LLVM would call a library that the process may not have."""


@record
class Obstacle:
    """Why a kernel is left to the simulator."""

    what: str
    span: Span


@record
class CpuProgram:
    program: Program
    specialization: Specialization
    cpu: CpuFeatures
    written: frozenset[Value]
    """The tensors whose elements may change during a launch, under any of their names."""

    @property
    def block_work(self) -> int | None:
        """Roughly the operations of one block, or None if it has a loop."""
        found = list(self.program.body.walk())
        if any(isinstance(op, ops.Loop) for op in found):
            return None
        dots = sum(prod(op.acc.shape) * op.a.shape[-1] for op in found if isinstance(op, traits.MultipliesInRegisters))
        return dots + sum(prod(value.shape) for op in found for value in op.results)


def find_obstacle(program: Program) -> Obstacle | None:
    if program.resident or program.cluster_size > 1:
        return Obstacle("a resident grid" if program.resident else "a cluster", program.span)
    for op in program.body.walk():
        if not op.portable:
            return Obstacle(f"`{op.name}`", op.span)
        if isinstance(op, ops.InlinePtx) and op.model is None:
            return Obstacle("inline PTX without a model", op.span)
        if isinstance(op, ops.Alias) and op.layout is not None:
            return Obstacle("`reinterpret` with a layout", op.span)
        if isinstance(op, ops.Transfer) and op.view.peer is not None:
            return Obstacle("`peer`", op.span)
    return None


def cpu_specialization(specialization: Specialization) -> Specialization:
    """Keeps only what CPU code depends on, so that calls which differ in alignment or size share a build."""
    return Specialization(
        tuple((name, TensorSpecialization(x.unit, 1, 1, x.same_as)) for name, x in specialization.tensors), small=False
    )


def plan_cpu(original: Program, specialization: Specialization, options: Options, cpu: CpuFeatures) -> CpuProgram:
    """The CPU ignores layouts. A kernel that names one must still pass the GPU's checks, so that it stays portable."""
    if options.strict or any(map(_names_layout, original.body.walk())):
        lower(original, Specialization.best(original), options)
    program = original.clone()
    remove_dead(program.body, also=LOADS_AND_CONTROL)
    unpack_scaled_dots(program, lambda dot: False, [])
    eliminate_common_scalars(program.body)
    writers = (op for op in program.body.walk() if isinstance(op, (ops.Store, ops.Atomic)))
    targets = {root_buffer(op.view.memory) for op in writers}
    storages = {p.value: specialization[p.name].same_as or p.name for p in program.parameters if not p.value.is_scalar}
    changed = {storage for tensor, storage in storages.items() if tensor in targets}
    if tensor_orders(program.body):  # Atomics with an order let others write what this kernel only reads.
        changed = set(storages.values())
    return CpuProgram(program, specialization, cpu, frozenset(x for x in storages if storages[x] in changed))


def _names_layout(op: Op) -> bool:
    return isinstance(op, (ops.FixLayout, ops.Mma)) or (isinstance(op, ops.ConvertLayout) and op.assert_trivial)
