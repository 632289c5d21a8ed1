"""PTX's `atom` and `red`, and a compare-and-swap loop for the updates that they lack."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.lang.records import record
from tilewright.lowering.backends.common.atomics import emit_atomic, is_awaited
from tilewright.lowering.backends.common.elementwise import of_floats, of_integers
from tilewright.lowering.backends.common.flow import repeat
from tilewright.lowering.backends.common.packing import pack, unpack, word_bits
from tilewright.lowering.backends.common.scalars import TRUE, Int, Registers, Scalar
from tilewright.lowering.backends.nvidia import ptx
from tilewright.lowering.backends.nvidia.context import Context, emits
from tilewright.lowering.backends.nvidia.isa import shared_space
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.dtypes import BF16
from tilewright.semantic.ir.ops import AtomicKind
from tilewright.targets import Feature

_SCOPES = {"block": "cta", "cluster": "cluster", "gpu": "gpu", "system": "sys"}


@emits(ops.Atomic)
def _atomic(op: ops.Atomic, context: Context) -> list[Registers]:
    scope = "cta" if op.scope == "cluster" and not context.target.has(Feature.CLUSTERS) else _SCOPES[op.scope]
    space = "global" if op.view.is_global else shared_space(op.view.peer is not None)
    return emit_atomic(op, context, _Update(op, f"{scope}.{space}", is_awaited(op, context), context).run)


@record
class _Update:
    op: ops.Atomic
    where: str
    """The scope and the state space."""
    is_used: bool
    context: Context

    def run(self, address: Int, count: int, operands: Sequence[Registers], when: Int) -> Registers:
        """Updates `count` consecutive elements, and returns the words of their old values, if they are used."""
        op, dtype = self.op, self.op.view.dtype
        form, words = f"{op.ordering}.{self.where}", [pack(x, dtype) for x in operands]
        if op.kind is AtomicKind.STORE:
            ptx.store(form, address, dtype.bytes, words[0], when)
            return []
        if op.kind is AtomicKind.LOAD:
            return ptx.load(form, address, dtype.bytes, [Int(0, word_bits(dtype, 1)).value], when)
        if (native := self._instruction(count)) is None:
            return [self._by_cas_loop(address, operands[0][0], when)]
        if not self.is_used and op.kind.formula and op.ordering in ("relaxed", "release"):
            ptx.reduce_into(f"{form}.{native}", address, words[0], when)
            return []
        return ptx.atomic(f"{form}.{native}", address, words, when)

    def _instruction(self, count: int) -> str | None:
        """The form of `atom` (PTX manual), if any. Its float `min` and `max` drop NaN, and exist only for vectors."""
        kind, dtype = self.op.kind, self.op.view.dtype
        if kind is AtomicKind.CAS:
            return f"cas.b{dtype.bits}"
        if kind is AtomicKind.ADD and dtype.is_float:
            has_it = dtype is not BF16 or self.context.target.is_hopper_or_later
            in_pairs = dtype.bits == 16 and count > 1
            vector = f".v{count >> in_pairs}" if count >> in_pairs > 1 else ""
            return f"add{'.noftz' * (dtype.bits == 16)}{vector}.{dtype.name}{'x2' * in_pairs}" if has_it else None
        if dtype.bits == 16:
            return None
        if kind in (AtomicKind.MIN, AtomicKind.MAX):
            return None if dtype.is_float else f"{kind.spelling}.{'s' if dtype.is_signed else 'u'}{dtype.bits}"
        name = "exch" if kind is AtomicKind.EXCHANGE else kind.spelling
        return f"{name}.{'u' if kind is AtomicKind.ADD else 'b'}{dtype.bits}"

    def _by_cas_loop(self, address: Int, value: Scalar, when: Int) -> Scalar:
        """A compare-and-swap loop. A relaxed update that would change nothing skips the swap."""
        op, dtype = self.op, self.op.view.dtype

        def attempt(carried: list[Scalar]) -> tuple[Int, list[Scalar]]:
            (old,), new = unpack(carried, dtype, 1), value
            if op.kind.formula and dtype.is_float:
                new = of_floats(op.kind.formula, [old, value], dtype, self.context)
            elif op.kind.formula:
                new = of_integers(op.kind.formula, [Int.of(old), Int.of(value)], dtype, self.context.isa).value
            expected, (word,) = Int.of(carried[0]), pack([new], dtype)
            needed = expected.differs(Int.of(word)) if op.ordering == "relaxed" else TRUE
            form = f"{op.ordering}.{self.where}.cas.b{dtype.bits}"
            (seen,) = ptx.atomic(form, address, [carried, [word]], needed)
            return needed & expected.differs(Int.of(seen)), [needed.select(seen, carried[0])]

        first = ptx.load(f"relaxed.{self.where}", address, dtype.bytes, [Int(0, dtype.bits).value], when)
        return repeat(when, first, attempt)[0]
