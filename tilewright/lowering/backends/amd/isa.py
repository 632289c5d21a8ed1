"""The instructions that the shared handlers ask for, on AMD's chips."""

from __future__ import annotations

from collections.abc import Sequence

from mlir.dialects import arith, llvm

from tilewright.lowering.backends.amd import casts, functions, intrinsics
from tilewright.lowering.backends.amd.intrinsics import CONSTANT_SPACE, advanced, amdgcn, global_pointer
from tilewright.lowering.backends.common.formulas import sum_to_odd
from tilewright.lowering.backends.common.isa import Isa
from tilewright.lowering.backends.common.scalars import TRUE, Int, Registers, Scalar, integer
from tilewright.semantic.ir.core import Value
from tilewright.semantic.ir.dtypes import BF16, F64, DType
from tilewright.semantic.ir.formulas import Formula
from tilewright.semantic.ir.ops import Nibble
from tilewright.targets import Target

_RELAXED = llvm.AtomicOrdering.monotonic


class Amdgcn(Isa):
    def __init__(self, target: Target, thread: Int, shared_memory: Scalar) -> None:
        self._target, self._thread, self._shared_memory = target, thread, shared_memory

    def block_index(self, axis: int) -> Int:
        return Int(amdgcn(f"workgroup.id.{'xyz'[axis]}", integer(32)))

    def blocks_along(self, axis: int) -> Int:
        """The runtime puts the three counts first among the hidden arguments of a version 5 code object."""
        hidden = amdgcn("implicitarg.ptr", llvm.PointerType.get(CONSTANT_SPACE))
        return Int(llvm.load(integer(32), advanced(hidden, Int(4 * axis)), alignment=4))

    def shuffle(self, word: Scalar, lane: Int, butterfly: bool = False) -> Scalar:
        if butterfly and lane.known is not None and lane.known < intrinsics.ROW_LANES:
            return intrinsics.within_row(word, lane.known)
        return intrinsics.from_lane(word, (self._thread ^ lane if butterfly else lane) & self._target.lanes - 1)

    def shared_pointer(self, address: Int) -> Scalar:
        return advanced(self._shared_memory, address)

    def load_shared(
        self, address: Int, size_bytes: int, others: Sequence[Scalar], when: Int = TRUE, peer: bool = False
    ) -> Registers:
        return intrinsics.load(self.shared_pointer(address), size_bytes, others, when)

    def store_shared(
        self, address: Int, size_bytes: int, words: Sequence[Scalar], when: Int = TRUE, peer: bool = False
    ) -> None:
        intrinsics.store(self.shared_pointer(address), size_bytes, words, when)

    def store_global(self, address: Int, size_bytes: int, words: Sequence[Scalar], when: Int) -> None:
        intrinsics.store(global_pointer(address), size_bytes, words, when)

    def fetch_add(self, address: Int, amount: Int, when: Int) -> Int:
        def add() -> Registers:
            return [
                llvm.atomicrmw(llvm.AtomicBinOp.add, global_pointer(address), amount.value, _RELAXED, syncscope="agent")
            ]

        return Int(intrinsics.or_else(when, add, [Int(0).value])[0])

    def set_if_zero(self, address: Int, word: Int, when: Int) -> Int:
        def swap() -> Registers:
            pair = llvm.cmpxchg(
                global_pointer(address), Int(0).value, word.value, _RELAXED, _RELAXED, syncscope="agent"
            )
            return [llvm.extractvalue(integer(32), pair, [0])]

        return Int(intrinsics.or_else(when, swap, [Int(0).value])[0])

    def cast(self, values: Sequence[Scalar], source: DType, dtype: DType, origin: Value) -> Registers:
        return [casts.cast(x, source, dtype) for x in values]

    def directed_cast(self, x: Scalar, source: DType, dtype: DType, formula: Formula) -> Scalar:
        return casts.directed_cast(x, source, dtype, formula)

    def unpack_byte(self, byte: Scalar, format: Nibble, dtype: DType) -> Registers:
        return [casts.widen_nibble(Int.of(byte).to(32) >> start & 0xF, format, dtype) for start in (0, 4)]

    def of_floats(self, formula: Formula, inputs: Sequence[Scalar], dtype: DType) -> Scalar | None:
        """No chip has an `fma` of `bf16`, and LLVM's would round twice."""
        if formula is not Formula.FMA or dtype is not BF16:
            return None
        a, b, c = (casts.cast(x, BF16, F64) for x in inputs)
        return casts.cast(sum_to_odd(arith.mulf(a, b), c), F64, BF16)

    def approximate(self, formula: Formula, inputs: Sequence[Scalar], dtype: DType) -> Scalar:
        return functions.approximate(formula, inputs, dtype)

    def shift_64(self, formula: Formula, x: Int, count: Int, inside: Int) -> Int:
        return inside.choose(x << (count & 63) if formula is Formula.SHIFT_LEFT else x >> (count & 63), x.like(0))

    def mulhi_64(self, a: Int, b: Int, signed: bool) -> Int:
        (a_high, a_low), (b_high, b_low) = ((x >> 32, x & 0xFFFFFFFF) for x in (a, b))
        middle = a_high * b_low + (a_low * b_low >> 32)
        high = a_high * b_high + (middle >> 32) + (a_low * b_high + (middle & 0xFFFFFFFF) >> 32)
        # Read as unsigned, a negative number is 2**64 too large.
        return high - (a >> 63) * b - (b >> 63) * a if signed else high
