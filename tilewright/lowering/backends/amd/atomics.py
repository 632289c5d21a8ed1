"""Atomics, as LLVM's own. Where a chip lacks an update, LLVM writes the compare-and-swap loop.

It does so too where the instruction would silently fail on managed or host memory, as the tensor may be there.
"""

from __future__ import annotations

from collections.abc import Sequence

from mlir.dialects import llvm

from tilewright.lowering.backends.amd import fences
from tilewright.lowering.backends.amd.context import Context, emits
from tilewright.lowering.backends.amd.intrinsics import global_pointer, or_else
from tilewright.lowering.backends.common.atomics import emit_atomic, is_awaited
from tilewright.lowering.backends.common.flow import branch
from tilewright.lowering.backends.common.packing import pack, reinterpret, vector_of, word_bits
from tilewright.lowering.backends.common.scalars import Int, Registers, Scalar, integer
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.dtypes import DType
from tilewright.semantic.ir.effects import Order
from tilewright.semantic.ir.ops import AtomicKind

_SCOPES = {"block": "workgroup", "cluster": "workgroup", "gpu": "agent", "system": None}
_BITWISE = {AtomicKind.AND: "_and", AtomicKind.OR: "_or", AtomicKind.XOR: "_xor", AtomicKind.EXCHANGE: "xchg"}


def _update_name(kind: AtomicKind, dtype: DType) -> str:
    """`fmaximum` propagates NaN, where `fmax` would drop it."""
    if kind in _BITWISE:
        return _BITWISE[kind]
    if kind is AtomicKind.ADD:
        return "fadd" if dtype.is_float else "add"
    return f"f{kind.spelling}imum" if dtype.is_float else "u" * (not dtype.is_signed) + kind.spelling


def _instruction(op: ops.Atomic, pointer: Scalar, count: int, operands: Sequence[Registers]) -> Scalar | None:
    """Returns the old bits. A release is a fence before it."""
    dtype = op.view.dtype
    ordering = llvm.AtomicOrdering.acquire if Order.ACQUIRE in op.order() else llvm.AtomicOrdering.monotonic
    kind, how = integer(8 * dtype.bytes * count), {"syncscope": _SCOPES[op.scope], "alignment": dtype.bytes * count}
    bits = [Int.of(pack(x, dtype)[0]).to(kind.width).value for x in operands]
    if op.kind is AtomicKind.LOAD:
        return llvm.load(kind, pointer, ordering=ordering, **how)
    if op.kind is AtomicKind.STORE:
        llvm.store(bits[0], pointer, ordering=ordering, **how)
        return None
    if op.kind is AtomicKind.CAS:
        return llvm.extractvalue(kind, llvm.cmpxchg(pointer, *bits, ordering, ordering, **how), [0])
    value = bits[0] if op.kind in _BITWISE else vector_of(operands[0]) if count > 1 else operands[0][0]
    old = llvm.atomicrmw(getattr(llvm.AtomicBinOp, _update_name(op.kind, dtype)), pointer, value, ordering, **how)
    return reinterpret(old, kind)


@emits(ops.Atomic)
def _atomic(op: ops.Atomic, context: Context) -> list[Registers]:
    def update(address: Int, count: int, operands: Sequence[Registers], when: Int) -> Registers:
        pointer = global_pointer(address) if op.view.is_global else context.isa.shared_pointer(address)
        bits, is_used = word_bits(op.view.dtype, count), is_awaited(op, context)

        def run() -> Registers:
            if Order.RELEASE in op.order():
                fences.release(context.target, _SCOPES[op.scope])
            old = _instruction(op, pointer, count, operands)
            return [Int.of(old).to(bits).value] if is_used else []

        return or_else(when, run, [Int(0, bits).value]) if is_used else branch(when, run)

    return emit_atomic(op, context, update)
