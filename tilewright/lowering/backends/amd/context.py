"""What AMD's back end adds to the common state: barriers."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property

from mlir.dialects import llvm

from tilewright.lowering.backends.amd import fences
from tilewright.lowering.backends.amd.intrinsics import amdgcn
from tilewright.lowering.backends.amd.isa import Amdgcn
from tilewright.lowering.backends.common.context import GPU_HANDLERS, GpuContext, ThreadContext
from tilewright.lowering.backends.common.scalars import Int
from tilewright.semantic.ir.effects import Access, effects_of
from tilewright.semantic.ir.ops import Loop
from tilewright.semantic.ir.ops.memory import tensor_orders

HANDLERS = GPU_HANDLERS.new_child()
emits = HANDLERS.register


@dataclass
class Context(GpuContext):
    handlers = HANDLERS
    isa: Amdgcn

    def thread_in_iteration(self, loop: Loop) -> ThreadContext:
        """LLVM hoists every address and mask that it can out of a loop, and then spills them.

        It cannot hoist what derives from a thread index that passes through empty assembly in each iteration.
        """
        if not self.lowered.caution:
            return self.role
        thread = self.role.thread.value
        pinned = Int(llvm.inline_asm(thread.type, [thread], "", "=v,0", has_side_effects=True))
        return replace(self.role, thread=pinned & self.lowered.interface.threads - 1)

    def sync(self) -> None:
        if self.role.partition.warps == 1:
            self.converge()
        else:
            # The scheduler would move MMAs past the barrier, where their operands and the next tiles are live at once.
            amdgcn("sched.barrier", None, Int(0))
            self._barrier("s.barrier", "workgroup")

    def converge(self) -> None:
        """The lanes run together, so this only keeps LLVM from moving an access across it."""
        self._barrier("wave.barrier", "wavefront")

    def _barrier(self, name: str, scope: str) -> None:
        """The instruction alone orders no memory.

        Nor do fences keep LLVM 22 from sinking a load into a later basic block. Only what may store does.
        """
        llvm.inline_asm(None, [], "", "~{memory}", has_side_effects=True)
        fences.release(self.target, scope, not self._shares_global_memory)
        amdgcn(name, None)
        fences.acquire(scope, not self._shares_global_memory)

    @cached_property
    def _shares_global_memory(self) -> bool:
        """Whether a barrier may stand between two accesses to global memory of which one must see the other."""
        analyses, accesses, written = self.lowered.analyses, Counter[str](), set[str]()
        for op, op_context in analyses.op_contexts():
            for effect in (x for x in effects_of(op) if x.view.is_global):
                accesses[name := analyses.storage(effect.view.memory)] += 1 + op_context.loops
                written.update([name] if effect.access is not Access.READ else ())
        is_ordered = bool(tensor_orders(self.lowered.program.body) or self.lowered.interface.sites)
        return is_ordered or any(accesses[name] > 1 for name in written)
