"""Barriers, fences, TMA and the waits for copies."""

from __future__ import annotations

from collections.abc import Iterator

from mlir.dialects import nvvm

from tilewright.lowering.abi import SlotKind
from tilewright.lowering.backends.common.scalars import TRUE, Int
from tilewright.lowering.backends.common.shared_memory import Placement
from tilewright.lowering.backends.nvidia import debugging, ptx
from tilewright.lowering.backends.nvidia.context import Context, emits
from tilewright.lowering.backends.nvidia.shared_memory import barrier_address, unswizzled
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.ops.asynchronous import BulkTransfer
from tilewright.targets import Feature

_I32_LIMIT = 1 << 31
_PTX_OF_LOCAL_LOADS = (8, 6)
"""The first PTX version that allows `.shared::cta` as the destination of a TMA load."""


@emits(ops.ProxyFence)
def _proxy_fence(op: ops.ProxyFence, context: Context) -> None:
    if context.target.has(Feature.TMA):
        in_one_block = not (op.global_too or context.lowered.resources.accesses_peers)
        ptx.plain("fence.proxy.async" + ".shared::cta" * in_one_block)


def sync_cluster(context: Context) -> None:
    """A barrier for all the threads of every block in the cluster."""
    if context.lowered.program.cluster_size > 1:
        nvvm.cluster_arrive()
        nvvm.cluster_wait()
    else:
        context.sync_block()


@emits(ops.Arrive)
def _arrive(op: ops.Arrive, context: Context) -> None:
    expected = context.scalar(op.expected).to(32) if op.expected else None
    address, wide = barrier_address(op.barrier, context), op.barrier.memory in context.lowered.resources.cluster_scope
    if op.barrier.memory in context.lowered.roles.thread_arrivals:
        lanes = context.target.lanes
        if expected is not None:
            ptx.expect_bytes(address, expected, debugging.issuer(context))
        context.converge()  # One lane arrives for its whole warp.
        issuer = debugging.issuer(context, (context.role.thread % lanes).equals(0))
        ptx.arrive(address, None, issuer, remote=op.barrier.peer is not None, cluster_scope=wide, count=lanes)
        return
    by_groups = op.barrier.memory in context.lowered.roles.group_arrivals
    first = (context.role.thread % context.target.warpgroup_threads).equals(0) if by_groups else None
    issuer = debugging.issuer(context, first)
    ptx.arrive(address, expected, issuer, remote=op.barrier.peer is not None, cluster_scope=wide)


@emits(ops.Wait)
def _wait(op: ops.Wait, context: Context) -> None:
    address, parity = barrier_address(op.barrier, context), context.scalar(op.parity).to(32) & 1
    form = context.target.is_hopper_or_later, op.barrier.memory in context.lowered.resources.cluster_scope
    if context.lowered.options.debug:
        index = context.scalar(op.barrier.indices[0].origin).to(32)
        debugging.bounded_wait(op, lambda: ptx.try_wait(address, parity, *form), index, parity, context)
    else:
        ptx.wait(address, parity, *form)


def _boxes(op: BulkTransfer, context: Context) -> Iterator[tuple[Int, Int, list[Int]]]:
    """Yields for each TMA box its shared address, the tensor map, and its corner in the tensor, innermost first."""
    number, plan = context.lowered.resources.copies[op]
    start, indices = unswizzled(Placement.of(op.buffer, context), plan.memory), op.view.indices
    origins = []
    for index in indices:
        origin, known = context.scalar(index.origin), context.ranges[index.origin]
        most = _I32_LIMIT - 2 * max(op.view.shape)
        if known.low < -_I32_LIMIT or known.high > most:  # Coordinates have 32 bits, and must not wrap into the tensor.
            origin = origin.maximum(-_I32_LIMIT).minimum(most)
        origins.append(origin.to(32))
    order = context.lowered.interface.tensor_maps[number].dimensions
    for corner in plan.corners:
        at = [origins[d] + (0 if (axis := indices[d].axis) is None else corner[axis]) for d in order]
        yield start + plan.memory.offset_bytes(corner), context.slot(SlotKind.TENSOR_MAP, index=number), at


@emits(ops.TmaLoad)
def _tma_load(op: ops.TmaLoad, context: Context) -> None:
    barrier, issuer = barrier_address(op.barrier, context), debugging.issuer(context)
    multicast = context.scalar(op.multicast).to(16) if op.multicast else None
    # On sm_120, `.shared::cluster` is a call into the driver. On Hopper it is free, and serves older drivers.
    is_local = not (op.multicast or op.buffer.peer) and context.target.least_ptx >= _PTX_OF_LOCAL_LOADS
    space = "shared::cta" if is_local else "shared::cluster"
    policy = ptx.eviction_policy(op.evict)
    for address, tensor_map, corner in _boxes(op, context):
        ptx.bulk_load(space, address, tensor_map, corner, barrier, multicast, policy, issuer)


@emits(ops.TmaStore)
def _tma_store(op: ops.TmaStore, context: Context) -> None:
    for address, tensor_map, corner in _boxes(op, context):
        ptx.bulk_store(tensor_map, corner, address, op.reduction.spelling if op.reduction else None, context.leader)
    ptx.plain("cp.async.bulk.commit_group", when=context.leader)


def wait_for_stores(in_flight: int, done: bool) -> None:
    """Waits for TMA stores. Every thread may run this, as those that issued none have no groups to wait for."""
    ptx.plain(f"cp.async.bulk.wait_group{'' if done else '.read'} {in_flight}")


@emits(ops.TmaStoreWait)
def _tma_store_wait(op: ops.TmaStoreWait, context: Context) -> None:
    wait_for_stores(op.in_flight, op.done)
    if op.done:
        ptx.plain("fence.proxy.async.global")


@emits(ops.CopyCommit)
def _copy_commit(op: ops.CopyCommit, context: Context) -> None:
    ptx.plain("cp.async.commit_group")


@emits(ops.CopyWait)
def _copy_wait(op: ops.CopyWait, context: Context) -> None:
    ptx.plain(f"cp.async.wait_group {op.in_flight}")


@emits(ops.CopyArrive)
def _copy_arrive(op: ops.CopyArrive, context: Context) -> None:
    """Where the mbarrier counts threads, each arrives as its own copies land.

    Otherwise each holds the phase open until then, and the role arrives once. Copies too narrow for `cp.async` are
    plain stores, which only an ordinary arrival releases.
    """
    address, by_threads = (
        barrier_address(op.barrier, context),
        op.barrier.memory in context.lowered.roles.thread_arrivals,
    )
    issuer = debugging.issuer(context, TRUE if by_threads else None)
    if by_threads and not context.lowered.has_synchronous_copies:
        ptx.arrive_after_copies(address, counts=True, when=issuer)
        return
    ptx.arrive_after_copies(address)
    if not by_threads:
        context.sync()
    ptx.arrive(address, None, issuer, remote=False, cluster_scope=False)
