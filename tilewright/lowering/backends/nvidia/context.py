"""What NVIDIA's back end adds to the common state: barriers, and accumulators in flight."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from mlir import ir
from mlir.dialects import nvvm

from tilewright.lowering.backends.common.context import GPU_HANDLERS, GpuContext, ThreadContext
from tilewright.lowering.backends.common.packing import pack, unpack
from tilewright.lowering.backends.common.scalars import Int, Registers, Scalar, integer
from tilewright.lowering.backends.nvidia import footprint, probes, ptx
from tilewright.lowering.probes.plan import ReadClock, StoreBatch
from tilewright.lowering.schedule.roles import BLOCK_BARRIER
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Op, Value
from tilewright.semantic.ir.dtypes import F16, DType

HANDLERS = GPU_HANDLERS.new_child()
emits = HANDLERS.register


@dataclass(kw_only=True)
class Context(GpuContext):
    """A pending value, which a `wgmma` may still be writing, is held as the words that the instruction takes."""

    handlers = HANDLERS
    tmem_base: Int = field(init=False)
    """The address of the block's tensor memory, once it is allocated."""

    def register_types(self, value: Value) -> list[ir.Type]:
        types = super().register_types(value)
        return [integer(32)] * (len(types) // 2) if value.pending and value.dtype is F16 else types

    def passed(self, source: Value, target: Value) -> Registers:
        """ptxas serializes `wgmma`s if it sees the constants that an accumulator starts from, so they are pinned."""
        values, dtype = self[source], source.dtype
        if source.pending == target.pending:
            return values
        return ptx.pin(accumulator_words(values, dtype)) if target.pending else accumulator_elements(values, dtype)

    def thread_in_iteration(self, loop: ops.Loop) -> ThreadContext:
        """A loop that reduces the results of its `mma`s is short of registers, and addresses hoisted out of it spill.

        So is a loop around a loop of gathered or bounded copies, which holds an address for each row.
        LLVM cannot hoist what derives from a thread index that is pinned in each iteration.
        """
        is_tight = {ops.Mma, ops.Reduce} <= set(map(type, loop.body.ops))
        copied = (op.view for op in loop.body.walk() if isinstance(op, ops.CopyAsync))
        is_tight |= any(view.is_gather or view.is_narrowed for view in copied) and not loop.is_innermost
        return replace(self.role, thread=Int(ptx.pin([self.role.thread.value])[0])) if is_tight else self.role

    def emit_probe(self, step: ReadClock | StoreBatch) -> None:
        probes.emit_step(step, self)

    def mark_sectors(self, op: Op) -> None:
        footprint.mark_sectors(op, self)

    def sync(self) -> None:
        partition = self.role.partition
        if partition.warps == 1:
            self.converge()
        elif not partition.elected:
            self._named_barrier(self.role.copy + partition.barrier, partition.warps)

    def converge(self) -> None:
        if not self.role.partition.elected:
            nvvm.bar_warp_sync(Int(-1).value)

    def sync_block(self) -> None:
        self._named_barrier(Int(BLOCK_BARRIER), self.block.partition.warps)

    def _named_barrier(self, number: Int, warps: int) -> None:
        nvvm.barrier(None, barrier_id=number.value, number_of_threads=Int(self.target.lanes * warps).value)


def accumulator_words(values: Sequence[Scalar], dtype: DType) -> Registers:
    """An accumulator as the instructions take it: `f16` goes two to a register."""
    return pack(values, dtype) if dtype is F16 else list(values)


def accumulator_elements(words: Sequence[Scalar], dtype: DType) -> Registers:
    return unpack(words, dtype, 2 * len(words)) if dtype is F16 else list(words)
