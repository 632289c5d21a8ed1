"""Memory accesses and moves between lanes, as LLVM's AMDGPU back end takes them (its user guide, "Intrinsics")."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from mlir import ir
from mlir.dialects import llvm

from tilewright.lowering.backends.common.flow import branch
from tilewright.lowering.backends.common.formulas import intrinsic
from tilewright.lowering.backends.common.packing import elements_of, reinterpret, vector_of
from tilewright.lowering.backends.common.scalars import Int, Registers, Scalar, integer
from tilewright.targets import Target

GLOBAL_SPACE, SHARED_SPACE, CONSTANT_SPACE, BUFFER_SPACE = 1, 3, 4, 8
ROW_LANES = 16
_ROW_ROTATE_8, _ROW_MIRROR, _HALF_ROW_MIRROR = 0x128, 0x140, 0x141
OUTSIDE = 1 << 31
"""An offset that is past the end of every buffer."""
_WORDS_OF_32_BITS = 7 << 12 | 4 << 15
_RAW_BOUNDS = 1 << 24 | 3 << 28
"""The last word of a buffer's descriptor: a format, and for RDNA, that the offset alone is checked."""
_ALL_ROWS = _ALL_BANKS = 0xF


def amdgcn(name: str, kind: ir.Type | None, *operands: Scalar | Int) -> Scalar:
    return intrinsic(f"amdgcn.{name}", kind, *(x.value if isinstance(x, Int) else x for x in operands))


def global_pointer(address: Int) -> Scalar:
    return llvm.inttoptr(llvm.PointerType.get(GLOBAL_SPACE), address.value)


def buffer_at(address: Int, size_bytes: int, target: Target) -> Scalar:
    """A buffer's descriptor. The address must be the same in all lanes."""
    assert target.compute_unit
    flags = _WORDS_OF_32_BITS | _RAW_BOUNDS * target.compute_unit.is_rdna
    fields = global_pointer(uniform(address)), Int(0, 16), Int(size_bytes, 64), Int(flags)
    return amdgcn("make.buffer.rsrc", llvm.PointerType.get(BUFFER_SPACE), *fields)


def advanced(pointer: Scalar, offset_bytes: Int) -> Scalar:
    dynamic = ir.DenseI32ArrayAttr.get([-(1 << 31)])
    return llvm.getelementptr(pointer.type, pointer, [offset_bytes.value], dynamic, integer(8), None)


def moved_type(size_bytes: int) -> ir.Type:
    """The type in which one instruction moves that many bytes."""
    return integer(8 * size_bytes) if size_bytes <= 4 else ir.VectorType.get([size_bytes // 4], integer(32))


def joined(words: Sequence[Scalar], size_bytes: int) -> Scalar:
    if size_bytes < 4:
        return Int.of(words[0]).to(8 * size_bytes).value
    return reinterpret(vector_of(words) if len(words) > 1 else words[0], moved_type(size_bytes))


def split(moved: Scalar, like: Sequence[Scalar], size_bytes: int) -> Registers:
    """Undoes `joined`, into words of the same number and type as those."""
    kind = like[0].type
    if size_bytes < 4:
        return [Int.of(moved).to(kind.width).value]
    return (
        elements_of(reinterpret(moved, ir.VectorType.get([len(like)], kind)))
        if like[1:]
        else [reinterpret(moved, kind)]
    )


def or_else(when: Int, compute: Callable[[], Registers], others: Sequence[Scalar]) -> Registers:
    return branch(when, compute, lambda: others, [x.type for x in others])


def load(pointer: Scalar, size_bytes: int, others: Sequence[Scalar], when: Int, **flags: bool) -> Registers:
    def read() -> Registers:
        return split(llvm.load(moved_type(size_bytes), pointer, alignment=size_bytes, **flags), others, size_bytes)

    return or_else(when, read, others)


def store(pointer: Scalar, size_bytes: int, words: Sequence[Scalar], when: Int, **flags: bool) -> None:
    def write() -> None:
        llvm.store(joined(words, size_bytes), pointer, alignment=size_bytes, **flags)

    branch(when, write)


def uniform(x: Int) -> Int:
    """A value that all lanes share, as one that LLVM knows to be so, and keeps in scalar registers."""
    return x if x.known is not None else Int.of(amdgcn("readfirstlane", integer(x.bits), x))


def from_lane(word: Scalar, lane: Int) -> Scalar:
    return amdgcn("ds.bpermute", integer(32), lane << 2, word)


def within_row(word: Scalar, mask: int) -> Scalar:
    """The word of this lane XOR a mask below `ROW_LANES`, which DPP moves with no trip through LDS."""
    if mask == 8:
        return _dpp(word, _ROW_ROTATE_8)
    if mask >= 4:
        control, flipped = (_ROW_MIRROR, 15) if mask >= 8 else (_HALF_ROW_MIRROR, 7)
        return within_row(_dpp(word, control), mask ^ flipped)
    return _dpp(word, sum((lane ^ mask) << 2 * lane for lane in range(4))) if mask else word


def _dpp(word: Scalar, control: int) -> Scalar:
    settings = Int(control), Int(_ALL_ROWS), Int(_ALL_BANKS), Int(1, 1)
    return amdgcn("update.dpp", integer(32), llvm.mlir_poison(integer(32)), word, *settings)
