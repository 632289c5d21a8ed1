"""Arithmetic on an `f32` or an `f64` with Python's operators. Each operator rounds once, and only `fma` fuses."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from mlir.dialects import arith, llvm

from tilewright.lang.records import identity_record
from tilewright.lowering.backends.common.formulas import compare, intrinsic
from tilewright.lowering.backends.common.packing import reinterpret
from tilewright.lowering.backends.common.scalars import Int, Scalar, constant, integer, type_of
from tilewright.semantic.ir.dtypes import F32, DType


def _operator(build: Any) -> Callable[[Real, Real | float], Real]:
    return lambda a, b: Real(build(a.value, a.like(b).value), a.dtype)


def _comparison(predicate: str) -> Callable[[Real, Real | float], Int]:
    return lambda a, b: compare(predicate, a.value, a.like(b).value)


@identity_record
class Real:
    """Every comparison but `differs` is false for NaN."""

    value: Scalar
    dtype: DType

    @staticmethod
    def of(number: Int, dtype: DType, signed: bool = True) -> Real:
        return Real((arith.sitofp if signed else arith.uitofp)(type_of(dtype), number.value), dtype)

    @property
    def is_single(self) -> bool:
        return self.dtype is F32

    @property
    def fraction_bits(self) -> int:
        return 23 if self.is_single else 52

    @property
    def bits(self) -> Int:
        return Int.of(reinterpret(self.value, integer(self.dtype.bits)))

    def with_bits(self, bits: Int) -> Real:
        return Real(reinterpret(bits.value, self.value.type), self.dtype)

    def like(self, other: Real | float) -> Real:
        return other if isinstance(other, Real) else Real(constant(other, self.dtype), self.dtype)

    __add__ = _operator(arith.addf)
    __sub__ = _operator(arith.subf)
    __mul__ = _operator(arith.mulf)
    __truediv__ = _operator(arith.divf)
    __lt__ = _comparison("OLT")
    __gt__ = _comparison("OGT")
    equals = _comparison("OEQ")
    differs = _comparison("UNE")

    def __neg__(self) -> Real:
        return Real(arith.negf(self.value), self.dtype)

    def __abs__(self) -> Real:
        return Real(llvm.intr_fabs(self.value), self.dtype)

    def fma(self, factor: Real | float, addend: Real | float) -> Real:
        return Real(llvm.intr_fma(self.value, self.like(factor).value, self.like(addend).value), self.dtype)

    def unless(self, condition: Int, other: Real | float) -> Real:
        return Real(condition.select(self.like(other).value, self.value), self.dtype)

    def either(self, condition: Int, then: float, otherwise: float) -> Real:
        """One of two constants of this dtype."""
        return self.like(otherwise).unless(condition, then)

    def call(self, name: str, *others: Real | Int) -> Real:
        """Applies one of LLVM's intrinsics."""
        return Real(intrinsic(name, self.value.type, self.value, *(x.value for x in others)), self.dtype)

    def with_sign_of(self, other: Real) -> Real:
        return self.call("copysign", other)

    def scaled(self, power: Int) -> Real:
        return self.call("ldexp", power)

    def frexp(self) -> tuple[Real, Int]:
        """A mantissa in [0.5, 1) and an exponent, also of a denormal. Zero, infinity and NaN give themselves and 0."""
        return self.call("amdgcn.frexp.mant"), Int.of(intrinsic("amdgcn.frexp.exp", integer(32), self.value))

    def reciprocal(self) -> Real:
        """It is within 1 ulp. In `f32`, a denormal operand or result counts as zero."""
        return self.call("amdgcn.rcp") if self.is_single else self.like(1) / self

    def nearest(self, factor: float) -> tuple[Real, Int]:
        """The integer nearest to `self * factor`, which must be small, as a float and in 32 bits.

        Adding a float whose ulp is 1 rounds the product, and leaves the integer in the low bits of the sum.
        """
        rounder = self.like(1.5 * 2**self.fraction_bits)
        total = self.fma(factor, rounder)
        return total - rounder, (total.bits - rounder.bits).to(32)

    def polynomial(self, coefficients: Sequence[float]) -> Real:
        """The constant term comes first."""
        total = self.like(coefficients[-1])
        for coefficient in coefficients[-2::-1]:
            total = total.fma(self, coefficient)
        return total


def exact_sum(large: Real, small: Real) -> tuple[Real, Real]:
    """The rounded sum and its rounding error. `large` is zero, or has at least the exponent of `small`."""
    total = large + small
    return total, small - (total - large)


def exact_product(a: Real, b: Real | float) -> tuple[Real, Real]:
    """The rounded product and its rounding error."""
    product = a * b
    return product, a.fma(b, -product)
