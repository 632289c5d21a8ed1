"""The instructions that the shared handlers ask for, in PTX and libdevice."""

from __future__ import annotations

from collections.abc import Sequence

from mlir import ir
from mlir.dialects import llvm, nvvm

from tilewright.lowering.backends.common.formulas import compare
from tilewright.lowering.backends.common.isa import Isa
from tilewright.lowering.backends.common.scalars import TRUE, Int, Registers, Scalar, constant, integer, type_of
from tilewright.lowering.backends.nvidia import casts, ptx, widening
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Value
from tilewright.semantic.ir.dtypes import BF16, F16, F32, F64, DType
from tilewright.semantic.ir.formulas import Formula
from tilewright.targets import Target

_APPROXIMATE_F32 = {
    Formula.DIV_BROADCAST: "div.full.f32",
    Formula.EXP2: "ex2.approx.ftz.f32",
    Formula.RSQRT: "rsqrt.approx.f32",
    Formula.TANH_APPROX: "tanh.approx.f32",
}
_WARP_WIDE: dict[Formula | None, str] = {
    Formula.ADD: "add",
    Formula.MAXIMUM: "max",
    Formula.MINIMUM: "min",
    Formula.AND: "and",
    Formula.OR: "or",
    Formula.XOR: "xor",
}


def shared_space(peer: bool) -> str:
    return "shared::cluster" if peer else "shared"


def _special(name: str) -> Int:
    return Int(getattr(nvvm, f"read_ptx_sreg_{name}")(integer(32)))


def _is_wgmma_result(value: Value) -> bool:
    while isinstance(op := value.producer, (ops.Slice, ops.FixLayout, ops.ConvertLayout, ops.Permute)):
        value = op.x
    return isinstance(op, ops.WgmmaWait)


class Ptx(Isa):
    computes_pairs = True

    def __init__(self, target: Target, device: ir.Block) -> None:
        self._target, self._device = target, device
        self.library_calls = set[str]()

    def block_index(self, axis: int) -> Int:
        return _special(f"ctaid_{'xyz'[axis]}")

    def blocks_along(self, axis: int) -> Int:
        return _special(f"nctaid_{'xyz'[axis]}")

    def cluster_rank(self) -> Int:
        return _special("cluster_ctarank")

    def shuffle(self, word: Scalar, lane: Int, butterfly: bool = False) -> Scalar:
        kind = nvvm.ShflKind.bfly if butterfly else nvvm.ShflKind.idx
        return nvvm.shfl_sync(integer(32), Int(-1).value, word, lane.value, Int(self._target.lanes - 1).value, kind)

    def reduce_warp(self, formula: Formula | None, word: Int, signed: bool) -> Int | None:
        if not (self._target.is_ampere_or_later and (name := _WARP_WIDE.get(formula))):
            return None
        kind = "b" if name in ("and", "or", "xor") else "s" if signed else "u"
        return Int(ptx.reduce_warp(f"{name}.{kind}32", word.to(32).value))

    def load_shared(
        self, address: Int, size_bytes: int, others: Sequence[Scalar], when: Int = TRUE, peer: bool = False
    ) -> Registers:
        return ptx.load(shared_space(peer), address, size_bytes, others, when)

    def store_shared(
        self, address: Int, size_bytes: int, words: Sequence[Scalar], when: Int = TRUE, peer: bool = False
    ) -> None:
        ptx.store(shared_space(peer), address, size_bytes, words, when)

    def load_matrices(self, address: Int, count: int, transposed: bool) -> Registers:
        return ptx.load_matrices(address, count, transposed)

    def store_matrices(self, address: Int, words: Sequence[Scalar], transposed: bool, when: Int) -> None:
        ptx.store_matrices(address, words, transposed, when)

    def in_peer(self, address: Int, rank: Int) -> Int:
        return ptx.in_peer(address, rank)

    def store_global(self, address: Int, size_bytes: int, words: Sequence[Scalar], when: Int) -> None:
        ptx.store("global", address, size_bytes, words, when)

    def fetch_add(self, address: Int, amount: Int, when: Int) -> Int:
        return Int(ptx.atomic("relaxed.gpu.global.add.u32", address, [[amount.value]], when)[0])

    def set_if_zero(self, address: Int, word: Int, when: Int) -> Int:
        return Int(ptx.atomic("relaxed.gpu.global.cas.b32", address, [[Int(0).value], [word.value]], when)[0])

    def cast(self, values: Sequence[Scalar], source: DType, dtype: DType, origin: Value) -> Registers:
        if source is F32 and dtype in (F16, BF16) and _is_wgmma_result(origin):
            return casts.narrow_in_pairs(values, dtype)
        return casts.cast(values, source, dtype, self._target)

    def directed_cast(self, x: Scalar, source: DType, dtype: DType, formula: Formula) -> Scalar:
        return casts.directed_cast(x, source, dtype, formula, self._target)

    def unpack_byte(self, byte: Scalar, format: ops.Nibble, dtype: DType) -> Registers:
        return widening.unpack_byte(byte, format, dtype)

    def of_floats(self, formula: Formula, inputs: Sequence[Scalar], dtype: DType) -> Scalar | None:
        if self._target.is_ampere_or_later:
            return None
        if dtype is F32 and formula in (Formula.MAXIMUM, Formula.MINIMUM):
            # Without `max.NaN`, LLVM takes six more instructions to order the two zeros, which `max` does already.
            number = ptx.compute(f"{_WARP_WIDE[formula]}.f32", type_of(F32), *inputs)
            return compare("UNO", *inputs).select(constant(float("nan"), F32), number)
        return casts.fma_through_f32(inputs) if dtype is BF16 and formula is Formula.FMA else None

    def approximate(self, formula: Formula, inputs: Sequence[Scalar], dtype: DType) -> Scalar:
        if dtype is F32 and formula in _APPROXIMATE_F32:
            return ptx.compute(_APPROXIMATE_F32[formula], type_of(F32), *inputs)
        name = (Formula.TANH if formula is Formula.TANH_APPROX else formula).spelling
        return self._call_library(f"__nv_{name}{'' if dtype is F64 else 'f'}", *inputs)

    def _call_library(self, name: str, *operands: Scalar) -> Scalar:
        """A function of libdevice whose result and operands have one type."""
        kind = operands[0].type
        if name not in self.library_calls:
            self.library_calls.add(name)
            signature = ir.Type.parse(f"!llvm.func<{kind} ({', '.join([str(kind)] * len(operands))})>")
            with ir.InsertionPoint.at_block_begin(self._device), ir.Location.unknown():
                llvm.LLVMFuncOp(name, ir.TypeAttr.get(signature))
        return llvm.call(kind, list(operands), [], [], callee=name)

    def shift_64(self, formula: Formula, x: Int, count: Int, inside: Int) -> Int:
        """LLVM 22 folds the guard of its own shift away, and then ignores the count's high word."""
        form = "shl.b64" if formula is Formula.SHIFT_LEFT else "shr.u64"
        return Int.of(ptx.compute(form, x.value.type, x.value, inside.choose(count.to(32), Int(64)).value))

    def mulhi_64(self, a: Int, b: Int, signed: bool) -> Int:
        return Int.of(ptx.compute(f"mul.hi.{'s' if signed else 'u'}64", a.value.type, a.value, b.value))

    def less_64(self, a: Sequence[Int], b: Sequence[Int]) -> Int:
        """This is written in PTX because LLVM would make a minimum and a maximum of it, and so compare twice."""
        name = ptx.Operands([integer(1)])
        joined = f"mov.b64 a, {ptx.braces(name(*a[::-1]))}; mov.b64 b, {ptx.braces(name(*b[::-1]))};"
        return Int(name.emit(f"{{ .reg .b64 a, b; {joined} setp.lt.u64 $0, a, b; }}", pure=True)[0], 1)
