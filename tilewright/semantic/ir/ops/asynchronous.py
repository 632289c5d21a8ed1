"""Barriers and asynchronous copies. A `barrier` operand is a view of one mbarrier."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.layouts.global_access import Contiguity, vector_bases
from tilewright.layouts.instructions.nvidia.descriptors import BulkCopy, plan_bulk_copy
from tilewright.layouts.registers import RegisterLayout
from tilewright.layouts.shapes import LayoutError
from tilewright.layouts.shared_access import Window
from tilewright.semantic.ir import traits
from tilewright.semantic.ir.core import Value, op
from tilewright.semantic.ir.dtypes import BF16, BOOL, F16, F32, I32, I64, U32, U64
from tilewright.semantic.ir.effects import Access, Completion, Effect, Effectful, Order
from tilewright.semantic.ir.layout_rules import RuleContext, UsesShared
from tilewright.semantic.ir.ops.memory import EVICTIONS, AtomicKind, Transfer
from tilewright.semantic.ir.types import Barriers, Buffer, Tile, Type
from tilewright.semantic.ir.views import View

LEAST_ASYNC_BYTES = 4
"""The smallest size that `cp.async` copies."""
TMA_REDUCTIONS = {
    AtomicKind.ADD: (F16, BF16, F32, I32, U32, U64),
    **dict.fromkeys((AtomicKind.MIN, AtomicKind.MAX), (F16, BF16, I32, U32, I64, U64)),
    **dict.fromkeys((AtomicKind.AND, AtomicKind.OR, AtomicKind.XOR), (I32, U32, I64, U64)),
}
"""From the PTX manual, "cp.reduce.async.bulk.tensor"."""
_SYNCHRONOUS_PENALTY = 8
"""Anything smaller is loaded and then stored, so the thread waits for global memory."""


@op("mbarriers")
class MBarriers(traits.Allocates):
    """Each completes a phase after `count` arrivals and its expected bytes. Never inside a loop or a role."""

    size: int
    count: int
    ring: tuple[Value, ...] = ()
    """If the compiler made them for a ring, its buffers. Each barrier guards one stage of these, and nothing else."""

    def result_types(self) -> Sequence[Type]:
        return [Barriers(U64, (self.size,))]


@op("arrive")
class Arrive(Effectful, traits.Arrives):
    """One arrival for the role copy. With `expected`, an `i64`, the phase also waits for that many more bytes."""

    barrier: View
    expected: Value | None = None

    def verify(self) -> None:
        verify_barrier(self.barrier)
        assert self.expected is None or self.expected.type == Tile(I64)

    def order(self) -> Order:
        return Order.RELEASE


@op("wait")
class Wait(Effectful):
    """Blocks until the phase of that parity (the low bit of an `i64`) is complete. The barrier is the block's own."""

    barrier: View
    parity: Value

    def verify(self) -> None:
        verify_barrier(self.barrier)
        assert self.parity.type == Tile(I64) and self.barrier.peer is None

    def order(self) -> Order:
        return Order.ACQUIRE


class BulkTransfer(Effectful, UsesShared, traits.IssuedByOneThread):
    """A TMA copy between windows of one shape and dtype, issued by one thread of the role."""

    buffer: View
    view: View

    def verify(self) -> None:
        for view in (self.buffer, self.view):
            view.verify()
            assert not view.is_gather and view.shape
        assert self.view.is_global and isinstance(self.buffer.memory.type, Buffer)
        assert self.buffer.tile == self.view.tile

    def plan(self, window: Window, context: RuleContext) -> BulkCopy:
        inner = context.contiguity(self.view).axis
        if inner is None:
            raise LayoutError("the window does not run along the tensor's contiguous axis")
        return plan_bulk_copy(window, inner)

    def window_cost(self, view: View, window: Window, context: RuleContext) -> int:
        return 8 * len(self.plan(window, context).corners)


@op("tma_load")
class TmaLoad(BulkTransfer):
    """Fills the buffer, with zero outside the tensor, and counts its bytes on the barrier.

    `multicast` is an `i64` mask of cluster ranks, each of which gets the data and the bytes at the same offset. Without
    it, the buffer and the barrier belong to one block, which may be a peer.
    """

    buffer: View
    view: View
    barrier: View
    multicast: Value | None = None
    evict: str | None = None

    def verify(self) -> None:
        super().verify()
        verify_barrier(self.barrier)
        assert self.evict in (None, *EVICTIONS)
        assert (self.buffer.peer is None) == (self.barrier.peer is None)
        assert self.multicast is None or (self.multicast.type == Tile(I64) and self.buffer.peer is None)

    def effects(self) -> Sequence[Effect]:
        pairs = (self.view, Access.READ), (self.buffer, Access.WRITE)
        return [Effect(view, access, Completion.BARRIER, async_proxy=True) for view, access in pairs]


@op("tma_store")
class TmaStore(BulkTransfer):
    """Writes the block's own buffer out as one group, or with `reduction`, combines it atomically with the tensor."""

    view: View
    buffer: View
    reduction: AtomicKind | None = None

    def effects(self) -> Sequence[Effect]:
        pairs = (self.buffer, Access.READ), (self.view, Access.ATOMIC if self.reduction else Access.WRITE)
        return [Effect(view, access, Completion.BULK_STORE, async_proxy=True) for view, access in pairs]


@op("tma_store_wait")
class TmaStoreWait(Effectful):
    """Frees the buffers of all but the role copy's last `in_flight` stores. `done` also awaits their global writes."""

    in_flight: int
    done: bool = False

    def awaits(self) -> tuple[Completion, int]:
        return Completion.BULK_STORE, self.in_flight


@op("copy_async")
class CopyAsync(Transfer):
    """Copies a tensor's view to the block's own buffer, with zero where masked off or out of bounds.

    The mask is always a whole tile, as its layout says which thread copies what. Either side may be a gather.
    """

    buffer: View
    view: View
    mask: Value

    def verify(self) -> None:
        self.buffer.verify()
        self.view.verify()
        assert self.view.is_global and isinstance(self.buffer.memory.type, Buffer) and self.buffer.peer is None
        assert self.buffer.tile == self.view.tile and self.mask.type == Tile(BOOL, self.view.shape)

    def effects(self) -> Sequence[Effect]:
        pairs = (self.view, Access.READ), (self.buffer, Access.WRITE)
        return [Effect(view, access, Completion.COPY, tile=self.mask) for view, access in pairs]

    def window_cost(self, view: View, window: Window, context: RuleContext) -> int:
        """A copy cannot reorder elements, as a store from registers can."""
        if (layout := self.layout) is None:
            return 0
        plan = self.shared_access(layout, window, context)
        run = plan.part_of(vector_bases(layout, self.contiguity(context)))
        is_narrow = view.dtype.bytes << len(run) < LEAST_ASYNC_BYTES
        return (plan.cost << len(plan.group) - len(run)) * (_SYNCHRONOUS_PENALTY if is_narrow else 1)

    def global_cost(self, layout: RegisterLayout, memory: Contiguity, context: RuleContext) -> int:
        is_narrow = memory.element_bytes << len(vector_bases(layout, memory)) < LEAST_ASYNC_BYTES
        return super().global_cost(layout, memory, context) * (_SYNCHRONOUS_PENALTY if is_narrow else 1)


@op("copy_commit")
class CopyCommit(Effectful, traits.TracksCopies):
    """Makes one group of the copies since the last commit."""


@op("copy_wait")
class CopyWait(Effectful, traits.TracksCopies):
    """Waits for all but the last `in_flight` committed groups."""

    in_flight: int

    def awaits(self) -> tuple[Completion, int]:
        return Completion.COPY, self.in_flight


@op("copy_arrive")
class CopyArrive(Effectful, traits.Arrives, traits.TracksCopies):
    """One arrival on the block's own barrier, when all the role copy's earlier copies have landed."""

    barrier: View

    def verify(self) -> None:
        verify_barrier(self.barrier)
        assert self.barrier.peer is None


@op("cluster_sync")
class ClusterSync(Effectful):
    """Waits for every block of the cluster. Never inside a role."""

    def order(self) -> Order:
        return Order.ACQUIRE | Order.RELEASE | Order.RENDEZVOUS


@op("sync_threads")
class RoleBarrier(Effectful):
    """Waits for every thread of the role copy. The compiler inserts those that are needed."""

    def order(self) -> Order:
        return Order.RENDEZVOUS


@op("fence_async")
class ProxyFence(Effectful):
    """Makes each thread's earlier writes visible to TMA and `wgmma`. The compiler inserts those that are needed."""

    global_too: bool = False


def verify_barrier(view: View) -> None:
    view.verify()
    assert isinstance(view.memory.type, Barriers) and view.shape == ()
