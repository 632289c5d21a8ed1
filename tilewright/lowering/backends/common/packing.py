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
        word = elements[start]
        if count > 1:
            word = llvm.mlir_poison(ir.VectorType.get([count], word.type))
            for i in range(count):
                word = llvm.insertelement(word, elements[start + i], Int(i).value)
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
            vector = reinterpret(word, ir.VectorType.get([each], kind))
            elements += [llvm.extractelement(vector, Int(i).value) for i in range(each)]
    return elements
