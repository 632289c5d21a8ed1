"""Loads and stores of tensors.

A buffer instruction takes a base in scalar registers and a 32-bit offset from each lane. Past the buffer's size it
loads zero and stores nothing, so a lane that is out of bounds or masked off gives such an offset, and none branches.
A tensor that 32 bits cannot span gets plain global instructions, each under a branch.
"""

from __future__ import annotations

from tilewright.layouts.registers import RegisterLayout
from tilewright.lowering.backends.amd import intrinsics
from tilewright.lowering.backends.amd.context import Context, emits
from tilewright.lowering.backends.amd.intrinsics import (
    OUTSIDE,
    amdgcn,
    buffer_at,
    global_pointer,
    joined,
    moved_type,
    split,
)
from tilewright.lowering.backends.common.context import GpuContext
from tilewright.lowering.backends.common.scalars import Int, Registers
from tilewright.lowering.backends.common.transfers import TensorPort, emit_load, emit_store
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.ops.values import constant_of

_CACHE_BITS = {"CDNA 3": (2, 16), "CDNA 4": (2, 16), "RDNA 3": (2, 1), "RDNA 4": (1, 16)}
"""The bits that mark an access as non-temporal, and those that make it pass the compute unit's own cache."""


def _is_streamed(op: ops.Load | ops.Store) -> bool:
    return op.cache == "cs" or op.evict in ("first", "no_allocate")


class _BufferPort(TensorPort):
    def __init__(self, op: ops.Load | ops.Store, layout: RegisterLayout, context: GpuContext) -> None:
        # A piece that windows share may start before this one does.
        super().__init__(op.view, layout, context, in_offsets=True, may_look_back=op in context.lowered.overlaps)
        assert (unit := context.target.compute_unit)
        self._buffer = buffer_at(self.base, OUTSIDE - 1, context.target)
        streamed, coherent = _CACHE_BITS[unit.architecture]
        self._hints = Int(streamed * _is_streamed(op) | coherent * (op.cache == "cg"))
        self._fills_zero = isinstance(op, ops.Load) and repr(constant_of(op.other)) in ("0", "0.0", "False")

    def _place(self, offset: Int, when: Int) -> tuple[object, ...]:
        return self._buffer, when.choose(offset.to(32), Int(OUTSIDE)), Int(0), self._hints

    def load(self, address: Int, size_bytes: int, others: Registers, when: Int) -> Registers:
        words = split(
            amdgcn("raw.ptr.buffer.load", moved_type(size_bytes), *self._place(address, when)), others, size_bytes
        )
        return words if self._fills_zero else [when.select(word, other) for word, other in zip(words, others)]

    def store(self, address: Int, size_bytes: int, words: Registers, when: Int) -> None:
        amdgcn("raw.ptr.buffer.store", None, joined(words, size_bytes), *self._place(address, when))


class _GlobalPort(TensorPort):
    def __init__(self, op: ops.Load | ops.Store, layout: RegisterLayout, context: GpuContext) -> None:
        super().__init__(op.view, layout, context)
        self._flags = {"volatile_": op.cache in ("cg", "cv", "wt"), "nontemporal": _is_streamed(op)}

    def load(self, address: Int, size_bytes: int, others: Registers, when: Int) -> Registers:
        return intrinsics.load(global_pointer(address), size_bytes, others, when, **self._flags)

    def store(self, address: Int, size_bytes: int, words: Registers, when: Int) -> None:
        intrinsics.store(global_pointer(address), size_bytes, words, when, **self._flags)


def _port(op: ops.Load | ops.Store, layout: RegisterLayout, context: GpuContext) -> TensorPort:
    """LLVM would hoist a volatile buffer load out of a loop that waits on it."""
    takes_buffer = context.lowered.analyses.tensors[op.view.memory].compact and op.cache not in ("cv", "wt")
    return (_BufferPort if takes_buffer else _GlobalPort)(op, layout, context)


@emits(ops.Load)
def _load(op: ops.Load, context: Context) -> list[Registers]:
    return emit_load(op, context, _port)


@emits(ops.Store)
def _store(op: ops.Store, context: Context) -> None:
    emit_store(op, context, _port)
