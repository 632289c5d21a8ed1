"""Releases and acquires.

LLVM 22 drops the waits of a release if nothing is in flight when it first reaches it. It overlooks a loop's back edge,
and the write-back of L2 that it has just inserted. So a release is preceded by waits that LLVM must keep. Those for
stores follow from one more store, which goes nowhere: RDNA 3's wait has no intrinsic, nor has the write-back a place.
"""

from __future__ import annotations

from mlir import ir
from mlir.dialects import llvm

from tilewright.lowering.backends.amd.intrinsics import OUTSIDE, amdgcn, buffer_at
from tilewright.lowering.backends.common.scalars import Int
from tilewright.targets import Target

_WAITS = {"CDNA 3": (0xC07F, 0x0070), "CDNA 4": (0xC07F, 0x0070), "RDNA 3": (0xFC07, 0x0007)}
"""The operands of `s_waitcnt` that wait for LDS, and for loads as well."""


def release(target: Target, scope: str | None, shared_only: bool = False) -> None:
    """A `scope` of None is the system's."""
    assert (unit := target.compute_unit)
    # On CDNA a block's accesses pass through one cache, in order.
    awaits_global = not shared_only and (unit.is_rdna or scope != "workgroup")
    if scope != "wavefront":
        if unit.architecture in _WAITS:
            amdgcn("s.waitcnt", None, Int(_WAITS[unit.architecture][awaits_global]))
        else:
            for counter in ("dscnt", *["loadcnt"] * awaits_global):
                amdgcn(f"s.wait.{counter}", None, Int(0, 16))
        if awaits_global:
            amdgcn("raw.ptr.buffer.store", None, Int(0), buffer_at(Int(0, 64), 0, target), Int(OUTSIDE), Int(0), Int(0))
    _fence(llvm.AtomicOrdering.release, scope, shared_only)


def acquire(scope: str, shared_only: bool) -> None:
    _fence(llvm.AtomicOrdering.acquire, scope, shared_only)


def _fence(ordering: llvm.AtomicOrdering, scope: str | None, shared_only: bool) -> None:
    """Unless it is tagged as one for LDS alone, a fence also waits for global memory and invalidates RDNA's cache."""
    op = llvm.fence(ordering, syncscope=scope)
    if shared_only:
        op.attributes["llvm.mmra"] = ir.Attribute.parse('#llvm.mmra_tag<"amdgpu-synchronize-as":"local">')
