"""The few instructions that the shared handlers need, and that each vendor spells in its own way."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from tilewright.lowering.backends.common.scalars import TRUE, Int, Registers, Scalar
from tilewright.semantic.ir.core import Value
from tilewright.semantic.ir.dtypes import DType
from tilewright.semantic.ir.formulas import Formula
from tilewright.semantic.ir.ops import Nibble


class Isa(ABC):
    """Shared addresses have 32 bits, and global ones 64. Only the threads for which `when` holds take part."""

    computes_pairs: ClassVar[bool] = False
    """Whether two 16-bit floats that were computed as a vector should go on as one."""

    @abstractmethod
    def block_index(self, axis: int) -> Int:
        """Along that axis of the grid that the driver launched, in 32 bits."""

    @abstractmethod
    def blocks_along(self, axis: int) -> Int: ...

    @abstractmethod
    def shuffle(self, word: Scalar, lane: Int, butterfly: bool = False) -> Scalar:
        """The 32-bit word of that lane, or with `butterfly`, of this lane XOR that."""

    def reduce_warp(self, formula: Formula | None, word: Int, signed: bool) -> Int | None:
        """Combines an integer of up to 32 bits over the warp. None unless there is an instruction for that."""
        return None

    @abstractmethod
    def load_shared(
        self, address: Int, size_bytes: int, others: Sequence[Scalar], when: Int = TRUE, peer: bool = False
    ) -> Registers:
        """`others` are the words that a thread keeps if it does not load. A `peer`'s address is another block's."""

    @abstractmethod
    def store_shared(
        self, address: Int, size_bytes: int, words: Sequence[Scalar], when: Int = TRUE, peer: bool = False
    ) -> None: ...

    @abstractmethod
    def store_global(self, address: Int, size_bytes: int, words: Sequence[Scalar], when: Int) -> None: ...

    @abstractmethod
    def fetch_add(self, address: Int, amount: Int, when: Int) -> Int:
        """A relaxed atomic on a word of global memory. It returns the old value."""

    @abstractmethod
    def set_if_zero(self, address: Int, word: Int, when: Int) -> Int:
        """Like `fetch_add`, a compare-and-swap."""

    @abstractmethod
    def cast(self, values: Sequence[Scalar], source: DType, dtype: DType, origin: Value) -> Registers:
        """`origin` is the tile that the values belong to."""

    @abstractmethod
    def directed_cast(self, x: Scalar, source: DType, dtype: DType, formula: Formula) -> Scalar: ...

    @abstractmethod
    def unpack_byte(self, byte: Scalar, format: Nibble, dtype: DType) -> Registers:
        """Its two 4-bit numbers as `f16` or `bf16`, the low one first."""

    def of_floats(self, formula: Formula, inputs: Sequence[Scalar], dtype: DType) -> Scalar | None:
        """None unless LLVM's own form is slow or inexact on this chip. The inputs of an `fma` may be pairs."""
        return None

    @abstractmethod
    def approximate(self, formula: Formula, inputs: Sequence[Scalar], dtype: DType) -> Scalar:
        """A function of `f32` or `f64` for which LLVM has no exact instruction."""

    @abstractmethod
    def shift_64(self, formula: Formula, x: Int, count: Int, inside: Int) -> Int:
        """A logical shift, which gives 0 unless the count is `inside` the width."""

    @abstractmethod
    def mulhi_64(self, a: Int, b: Int, signed: bool) -> Int: ...

    def less_64(self, a: Sequence[Int], b: Sequence[Int]) -> Int:
        """Compares two unsigned numbers of two words each, the high one first."""
        left, right = (high.to(64) << 32 | low.to(64) for high, low in (a, b))
        return left.less(right, signed=False)

    # The plans ask for the rest only of a target that has the feature.

    def load_matrices(self, address: Int, count: int, transposed: bool) -> Registers:
        raise NotImplementedError

    def store_matrices(self, address: Int, words: Sequence[Scalar], transposed: bool, when: Int) -> None:
        raise NotImplementedError

    def cluster_rank(self) -> Int:
        raise NotImplementedError

    def in_peer(self, address: Int, rank: Int) -> Int:
        raise NotImplementedError
