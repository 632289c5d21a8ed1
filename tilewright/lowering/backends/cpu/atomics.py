"""Atomics. One thread runs a whole block, so only atomics on tensors need atomic instructions."""

from __future__ import annotations

from collections.abc import Sequence

from mlir.dialects import arith, llvm, memref

from tilewright.lowering.backends.common.flow import branch, repeat
from tilewright.lowering.backends.common.scalars import TRUE, Int, Scalar, integer
from tilewright.lowering.backends.cpu.context import Context, emits
from tilewright.lowering.backends.cpu.formulas import apply
from tilewright.lowering.backends.cpu.memory import locator, read_element, write_element
from tilewright.lowering.backends.cpu.numbers import (
    bitcast,
    bits_of,
    constant,
    from_stored,
    held_type,
    stored_type,
    to_stored,
)
from tilewright.lowering.backends.cpu.tiles import At, Nest, Tile, put, visit
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.ops import AtomicKind

_OF_INTEGERS = {
    AtomicKind.ADD: llvm.AtomicBinOp.add,
    AtomicKind.AND: llvm.AtomicBinOp._and,
    AtomicKind.OR: llvm.AtomicBinOp._or,
    AtomicKind.XOR: llvm.AtomicBinOp._xor,
}
_ORDER = llvm.AtomicOrdering.seq_cst


@emits(ops.Atomic)
def _atomic(op: ops.Atomic, context: Context) -> Sequence[Tile]:
    dtype, locate = op.view.dtype, locator(op.view, op.mask, context)
    results = [context.allocate(dtype, op.view.shape) for _ in op.results]
    update = _in_tensor if op.view.is_global else _in_buffer

    def each(nest: Nest, at: At) -> None:
        (offset, wanted), operands = locate(nest, at), [nest.read(context[x], at) for x in op.values]
        zero = constant(0, dtype)
        (old,) = branch(wanted, lambda: [update(op, offset, operands, context)], lambda: [zero], [held_type(dtype)])
        for result in results:
            put(old, result, at)

    visit(op.view.shape, each)
    return results


def _combined(op: ops.Atomic, old: Scalar, operands: Sequence[Scalar], context: Context) -> Scalar:
    if op.kind is AtomicKind.CAS:
        return bits_of(old).equals(bits_of(operands[0])).select(operands[1], old)
    if op.kind.formula:
        return apply(op.kind.formula, [old, operands[0]], op.view.dtype, op.view.dtype, context.cpu)
    return operands[0] if operands else old


def _in_buffer(op: ops.Atomic, offset: Int, operands: Sequence[Scalar], context: Context) -> Scalar:
    old = read_element(op.view, offset, context)
    write_element(_combined(op, old, operands, context), op.view, offset, context)
    return old


def _in_tensor(op: ops.Atomic, offset: Int, operands: Sequence[Scalar], context: Context) -> Scalar:
    """The `memref` dialect has no atomic load, and an update in its place would fault on read-only memory."""
    dtype, word = op.view.dtype, integer(8 * op.view.dtype.bytes)
    base = memref.extract_aligned_pointer_as_index(context.values[op.view.memory].elements)
    address = Int.of(arith.index_cast(integer(64), base)) + offset * dtype.bytes
    pointer = llvm.inttoptr(llvm.PointerType.get(), address.value)

    def packed(x: Scalar) -> Scalar:
        return bitcast(to_stored(x, dtype), word)

    def unpacked(x: Scalar) -> Scalar:
        return from_stored(bitcast(x, stored_type(dtype)), dtype)

    def exchange(expected: Scalar, new: Scalar) -> tuple[Int, list[Scalar]]:
        """A compare-and-swap. Returns whether it failed, and the value that it found."""
        pair = llvm.cmpxchg(pointer, expected, new, _ORDER, _ORDER)
        return ~Int.of(llvm.extractvalue(integer(1), pair, [1])), [llvm.extractvalue(word, pair, [0])]

    if op.kind in (AtomicKind.EXCHANGE, AtomicKind.STORE):
        return unpacked(llvm.atomicrmw(llvm.AtomicBinOp.xchg, pointer, packed(operands[0]), _ORDER))
    if op.kind is AtomicKind.CAS:
        return unpacked(exchange(*map(packed, operands))[1][0])
    if op.kind in _OF_INTEGERS and dtype.is_integer:
        return llvm.atomicrmw(_OF_INTEGERS[op.kind], pointer, operands[0], _ORDER)
    old = llvm.load(word, pointer, alignment=dtype.bytes, ordering=_ORDER)
    if op.kind is not AtomicKind.LOAD:
        (old,) = repeat(TRUE, [old], lambda x: exchange(x[0], packed(_combined(op, unpacked(x[0]), operands, context))))
    return unpacked(old)
