"""Atomics. Of the threads that hold an element, the first runs the atomic and sends the old value to the others."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.lang.records import record
from tilewright.lowering.backends.common.addresses import TensorAccess
from tilewright.lowering.backends.common.flow import repeat
from tilewright.lowering.backends.common.packing import pack, unpack, word_bits
from tilewright.lowering.backends.common.scalars import TRUE, Int, Registers, Scalar
from tilewright.lowering.backends.nvidia import ptx
from tilewright.lowering.backends.nvidia.context import Context, emits
from tilewright.lowering.backends.nvidia.conversions import shuffled, through_shared
from tilewright.lowering.backends.nvidia.formulas import of_floats, of_integers
from tilewright.lowering.backends.nvidia.shared_memory import element_addresses, space_of
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.dtypes import BF16
from tilewright.semantic.ir.ops import AtomicKind
from tilewright.targets import Feature

_SCOPES = {"block": "cta", "cluster": "cluster", "gpu": "gpu", "system": "sys"}


@emits(ops.Atomic)
def _atomic(op: ops.Atomic, context: Context) -> list[Registers]:
    view, dtype, layout = op.view, op.view.dtype, context.layout((*op.values, *op.results)[0])
    is_used = not context.lowered.exchanges.used.isdisjoint(op.results)
    scope = "cta" if op.scope == "cluster" and not context.target.has(Feature.CLUSTERS) else _SCOPES[op.scope]
    update = _Update(op, f"{scope}.{space_of(view)}", is_used, context)
    mask, owner = context.mask(op.mask, layout), context.owns(layout)
    if view.is_global:
        elements = list(map(TensorAccess(view, layout, context).element, range(layout.size)))
    else:
        elements = [(address, TRUE) for address in map(element_addresses(view, layout, context), range(layout.size))]
    words = [
        update.run(address, [context[value][i] for value in op.values], inside & mask[i] & owner)
        for i, (address, inside) in enumerate(elements)
    ]
    if not is_used:
        return [[] for _ in op.results]
    old = [unpack([word], dtype, 1)[0] for word in words]
    if context.role.partition.elected or not layout.replica_bits:
        return [old]
    if plan := context.lowered.exchanges.sharing(layout, dtype):
        return [through_shared(old, plan, dtype, context)]
    return [shuffled(old, dtype, context.role.thread & (layout.lanes - 1 & ~layout.replica_bits))]


@record
class _Update:
    op: ops.Atomic
    where: str
    """The scope and the state space."""
    is_used: bool
    context: Context

    def run(self, address: Int, values: Sequence[Scalar], when: Int) -> Scalar:
        op, dtype = self.op, self.op.view.dtype
        form, words = f"{op.ordering}.{self.where}", [pack([x], dtype)[0] for x in values]
        if op.kind is AtomicKind.STORE:
            return ptx.store(form, address, dtype.bytes, words, when)
        if op.kind is AtomicKind.LOAD:
            return ptx.load(form, address, dtype.bytes, [Int(0, word_bits(dtype, 1)).value], when)[0]
        if (native := self._instruction()) is None:
            return self._by_cas_loop(address, values[0], when)
        if not self.is_used and op.kind.formula and op.ordering in ("relaxed", "release"):
            return ptx.reduce_into(f"{form}.{native}", address, words[0], when)
        return ptx.atomic(f"{form}.{native}", address, words, when)

    def _instruction(self) -> str | None:
        """The form of `atom` (PTX manual), if any. Its float `min` and `max` drop NaN, and exist only for vectors."""
        kind, dtype = self.op.kind, self.op.view.dtype
        if kind is AtomicKind.CAS:
            return f"cas.b{dtype.bits}"
        if kind is AtomicKind.ADD and dtype.is_float:
            has_it = dtype is not BF16 or self.context.target.is_hopper_or_later
            return f"add{'.noftz' * (dtype.bits == 16)}.{dtype.name}" if has_it else None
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
                new = of_integers(op.kind.formula, [Int.of(old), Int.of(value)], dtype).value
            expected, (word,) = Int.of(carried[0]), pack([new], dtype)
            needed = expected.differs(Int.of(word)) if op.ordering == "relaxed" else TRUE
            seen = ptx.atomic(f"{op.ordering}.{self.where}.cas.b{dtype.bits}", address, [carried[0], word], needed)
            return needed & expected.differs(Int.of(seen)), [needed.select(seen, carried[0])]

        first = ptx.load(f"relaxed.{self.where}", address, dtype.bytes, [Int(0, dtype.bits).value], when)
        return repeat(when, first, attempt)[0]
