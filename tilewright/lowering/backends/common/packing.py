"""Packs elements into the words that instructions move, low bits first, and unpacks them."""

from __future__ import annotations

from collections.abc import Sequence

from mlir import ir
from mlir.dialects import llvm

from tilewright.lowering.backends.common.scalars import Int, Scalar, integer, type_of
from tilewright.semantic.ir.dtypes import BOOL, U8, DType


def reinterpret(x: Scalar, kind: ir.Type) -> Scalar:
    return x if x.type == kind else llvm.bitcast(kind, x)


def word_bits(dtype: DType, count: int) -> int:
    """The width of the words that hold `count` elements. GPUs have no 8-bit registers, so a lone byte takes 16 bits."""
    return 64 if dtype.bytes == 8 else 32 if dtype.bytes * count > 2 else 16


def pack(elements: Sequence[Scalar], dtype: DType, bits: int | None = None) -> list[Scalar]:
    """The number of elements must be a power of two, or fill whole words."""
    if dtype is BOOL:
        return pack([Int.of(x).to(8).value for x in elements], U8, bits)
    bits = bits or word_bits(dtype, len(elements))
    count = min(len(elements), bits // dtype.bits)
    words = []
    for start in range(0, len(elements), count):
        word = vector_of(elements[start : start + count]) if count > 1 else elements[start]
        words.append(Int.of(reinterpret(word, integer(count * dtype.bits))).to(bits).value)
    return words


def unpack(words: Sequence[Scalar], dtype: DType, count: int) -> list[Scalar]:
    if dtype is BOOL:
        return [Int.of(x).differs(0).value for x in unpack(words, U8, count)]
    each, kind, elements = count // len(words), type_of(dtype), []
    for word in words:
        word = Int.of(word).to(each * dtype.bits).value
        if each == 1:
            elements.append(reinterpret(word, kind))
        else:
            elements += elements_of(word_as_vector(word, dtype))
    return elements


def vector_of(elements: Sequence[Scalar]) -> Scalar:
    vector = llvm.mlir_poison(ir.VectorType.get([len(elements)], elements[0].type))
    for i, x in enumerate(elements):
        vector = llvm.insertelement(vector, x, Int(i).value)
    return vector


def word_as_vector(word: Scalar, dtype: DType) -> Scalar:
    return reinterpret(word, ir.VectorType.get([word.type.width // dtype.bits], type_of(dtype)))


def elements_of(vector: Scalar) -> list[Scalar]:
    return [llvm.extractelement(vector, Int(i).value) for i in range(vector.type.shape[0])]


def pick_byte(word: Scalar, position: Int) -> Scalar:
    """One byte of a word, at a position that may differ between threads."""
    return llvm.extractelement(word_as_vector(word, U8), position.value)


def byte_in_word(byte: Scalar) -> tuple[Int, Int]:
    """A 32-bit word that has the byte, and its position there. One that came out of a word is found in that word."""
    if isinstance(taking := byte.owner, llvm.ExtractElementOp) and (word := _word_of(taking.vector)) is not None:
        return Int.of(word).to(32), Int.of(taking.position)
    return Int.of(byte).to(32), Int(0)


def computed_vector(x: Scalar) -> Scalar | None:
    """The vector that has this element, if arithmetic on vectors made it."""
    is_computed = isinstance(taking := x.owner, llvm.ExtractElementOp) and _word_of(taking.vector) is None
    return taking.vector if is_computed else None


def _word_of(vector: Scalar) -> Scalar | None:
    return vector.owner.arg if isinstance(vector.owner, llvm.BitcastOp) else None
