"""The inline PTX of the `tcgen05` family. An address in tensor memory is `lane << 16 | column`."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.layouts.instructions.nvidia.tmem_access import TmemAccess
from tilewright.lowering.backends.common.scalars import Int, Scalar, integer
from tilewright.lowering.backends.nvidia.ptx import Operands, braces, pin, plain


def _group(pair: bool) -> str:
    return f"cta_group::{1 + pair}"


def allocate(slot: Int, columns: int, pair: bool) -> None:
    """One whole warp must run this. It writes the address to `slot` in shared memory, and gives up allocating more."""
    plain(f"tcgen05.alloc.{_group(pair)}.sync.aligned.shared::cta.b32 [%s], {columns}", slot)
    plain(f"tcgen05.relinquish_alloc_permit.{_group(pair)}.sync.aligned")


def deallocate(address: Int, columns: int, pair: bool) -> None:
    plain(f"tcgen05.dealloc.{_group(pair)}.sync.aligned.b32 %s, {columns}", address)


def fence_before_sync() -> None:
    plain("tcgen05.fence::before_thread_sync")


def fence_after_sync() -> None:
    plain("tcgen05.fence::after_thread_sync")


def _half(plan: TmemAccess) -> str:
    return "" if plan.half_columns is None else f", {plan.half_columns}"


def load(plan: TmemAccess, address: Int, repeats: int, words: int) -> list[Scalar]:
    name, form = Operands([integer(32)] * words), f"{plan.shape}.x{repeats}{'.pack::16b' * plan.packed}.b32"
    text = f"tcgen05.ld.sync.aligned.{form} {braces(name.results)}, [{name(address)}]{_half(plan)};"
    return name.emit(text, memory=True)


def wait_for_loads(words: Sequence[Scalar]) -> list[Scalar]:
    """Waits for the loads and returns their words, pinned so that no use can move above the wait."""
    plain("tcgen05.wait::ld.sync.aligned")
    return pin(words)


def store(plan: TmemAccess, address: Int, repeats: int, words: Sequence[Scalar]) -> None:
    name, form = Operands(), f"{plan.shape}.x{repeats}{'.unpack::16b' * plan.packed}.b32"
    name.emit(f"tcgen05.st.sync.aligned.{form} [{name(address)}]{_half(plan)}, {braces(name(*words))};", memory=True)


def wait_for_stores() -> None:
    plain("tcgen05.wait::st.sync.aligned")


def mma(kind: str, pair: bool, acc: Int, a: Int, b: Int, descriptor: int, scales: Sequence[Int], adds: Int) -> None:
    """`a` is a descriptor of 64 bits, or an address of 32."""
    name = Operands()
    operands = [f"[{name(acc)}]", name(a) if a.bits == 64 else f"[{name(a)}]", name(b), name(Int(descriptor))]
    operands += [*(f"[{name(scale)}]" for scale in scales), name(adds)]
    name.emit(f"tcgen05.mma.{_group(pair)}.kind::{kind} {', '.join(operands)};", memory=True)


def copy(shape: str, target: Int, source: Int) -> None:
    plain(f"tcgen05.cp.cta_group::1.{shape} [%s], %s", target, source)


def commit(barrier: Int, multicast: Int | None, pair: bool) -> None:
    name, form = Operands(), f"{_group(pair)}.mbarrier::arrive::one.shared::cluster"
    operands = f"[{name(barrier)}]" + (f", {name(multicast)}" if multicast else "")
    name.emit(f"tcgen05.commit.{form}{'.multicast::cluster' * bool(multicast)}.b64 {operands};", memory=True)
