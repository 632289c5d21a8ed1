"""MLIR's scalar types, and index arithmetic that folds what it can as it goes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from mlir import ir
from mlir.dialects import arith

from tilewright.lang.records import identity_record
from tilewright.lowering.backends.common.constants import integer_constant
from tilewright.semantic.ir.dtypes import BF16, F16, F32, F64, DType
from tilewright.semantic.ir.numerics import Number, from_number

Scalar = Any
"""An `ir.Value` of an integer or float type."""
Registers = list[Scalar]
"""A tile on a GPU: the scalars that one thread holds."""
_COMPARISONS = {name: getattr(arith.CmpIPredicate, name) for name in ("eq", "ne", "slt", "sle", "ult", "ule")}


def integer(bits: int) -> ir.Type:
    return ir.IntegerType.get_signless(bits)


def type_of(dtype: DType) -> ir.Type:
    """An fp8 value is held as its bits."""
    floats = {F16: ir.F16Type, BF16: ir.BF16Type, F32: ir.F32Type, F64: ir.F64Type}
    return floats[dtype].get() if dtype in floats else integer(dtype.bits)


def constant(number: Number, dtype: DType) -> Scalar:
    if dtype.is_fp8:
        return Int(int(from_number(number, dtype).view("u1")), 8).value
    return arith.constant(type_of(dtype), float(number)) if dtype.is_float else Int(int(number), dtype.bits).value


def _operator(
    fold: Callable[[int, int], int], build: Any, neutral: int | None, commutes: bool = False
) -> Callable[[Int, Int | int], Int]:
    """A binary operator of `Int`, which emits nothing for two constants, a `neutral` operand, `x * 0` or `x & 0`."""

    def apply(a: Int, other: Int | int) -> Int:
        b = a.like(other)
        if commutes and a.known is not None:
            a, b = b, a
        if commutes and b.known == 0 and fold(1, 0) == 0:
            return b
        assert a.bits == b.bits
        if a.known is not None and b.known is not None:
            return Int(fold(a.known, b.known), a.bits)
        if neutral is not None and b.known == a.like(neutral).known:
            return a
        return Int(build(a.value, b.value), a.bits)

    return apply


@identity_record
class Int:
    """An integer that wraps, or with one bit a predicate. `>>`, `//` and `%` are unsigned."""

    held: int | Scalar
    bits: int = 32

    @staticmethod
    def of(x: Scalar) -> Int:
        return Int(x, x.type.width)

    @property
    def known(self) -> int | None:
        """Its value as an unsigned number, or None unless it is a compile-time constant."""
        return self.held & (1 << self.bits) - 1 if isinstance(self.held, int) else None

    @property
    def value(self) -> Scalar:
        return self.held if self.known is None else integer_constant(self._signed, self.bits)

    @property
    def _signed(self) -> int:
        assert self.known is not None
        return self.known - (self.known >> self.bits - 1 << self.bits)

    def like(self, other: Int | int) -> Int:
        return other if isinstance(other, Int) else Int(other, self.bits)

    __add__ = _operator(int.__add__, arith.addi, neutral=0, commutes=True)
    __sub__ = _operator(int.__sub__, arith.subi, neutral=0)
    __mul__ = _operator(int.__mul__, arith.muli, neutral=1, commutes=True)
    __floordiv__ = _operator(int.__floordiv__, arith.divui, neutral=1)
    __mod__ = _operator(int.__mod__, arith.remui, neutral=None)
    __and__ = _operator(int.__and__, arith.andi, neutral=-1, commutes=True)
    __or__ = _operator(int.__or__, arith.ori, neutral=0, commutes=True)
    __xor__ = _operator(int.__xor__, arith.xori, neutral=0, commutes=True)
    __lshift__ = _operator(int.__lshift__, arith.shli, neutral=0)
    __rshift__ = _operator(int.__rshift__, arith.shrui, neutral=0)

    def __invert__(self) -> Int:
        return self ^ -1

    def _compare(self, other: Int | int, name: str, fold: Callable[[int, int], bool]) -> Int:
        other = self.like(other)
        if self.known is None or other.known is None:
            return Int(arith.cmpi(_COMPARISONS[name], self.value, other.value), 1)
        return Int(int(fold(self._signed, other._signed) if name[0] == "s" else fold(self.known, other.known)), 1)

    def equals(self, other: Int | int) -> Int:
        return self._compare(other, "eq", int.__eq__)

    def differs(self, other: Int | int) -> Int:
        return self._compare(other, "ne", int.__ne__)

    def less(self, other: Int | int, signed: bool = True) -> Int:
        return self._compare(other, "slt" if signed else "ult", int.__lt__)

    def at_most(self, other: Int | int, signed: bool = True) -> Int:
        return self._compare(other, "sle" if signed else "ule", int.__le__)

    def minimum(self, other: Int | int) -> Int:
        return self.less(other).choose(self, self.like(other))

    def maximum(self, other: Int | int) -> Int:
        return self.less(other).choose(self.like(other), self)

    def to(self, bits: int, signed: bool = False) -> Int:
        if self.known is not None:
            return Int(self._signed if signed else self.known, bits)
        if bits == self.bits:
            return self
        change = arith.trunci if bits < self.bits else arith.extsi if signed else arith.extui
        return Int(change(integer(bits), self.held), bits)

    def select(self, then: Scalar, otherwise: Scalar) -> Scalar:
        return arith.select(self.held, then, otherwise) if self.known is None else then if self.known else otherwise

    def choose(self, then: Int, otherwise: Int) -> Int:
        if self.known is not None:
            return then if self.known else otherwise
        return Int(self.select(then.value, otherwise.value), then.bits)

    def mapped(self, bases: Sequence[int]) -> Int:
        """The XOR of `bases[i]` over the set bits `i`. All the bits that move by one distance move together."""
        masks: dict[int, int] = {}
        for i, basis in enumerate(bases):
            for target in range(basis.bit_length()):
                if basis >> target & 1:
                    masks[target - i] = masks.get(target - i, 0) | 1 << i
        total, reached = Int(0, self.bits), 0
        for distance, mask in masks.items():
            moved = mask << distance if distance >= 0 else mask >> -distance
            part = (self & mask) << distance if distance >= 0 else (self & mask) >> -distance
            total, reached = total ^ part if reached & moved else total | part, reached | moved
        return total


TRUE, FALSE = Int(1, 1), Int(0, 1)
