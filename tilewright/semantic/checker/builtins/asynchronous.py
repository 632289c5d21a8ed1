"""Barriers, asynchronous copies and clusters."""

from __future__ import annotations

from dataclasses import replace
from math import prod

from tilewright.lang.codes import Code
from tilewright.lang.diagnostics import plural
from tilewright.semantic.checker import tiles
from tilewright.semantic.checker.arguments import choice, expected, integer, static_bool, static_int
from tilewright.semantic.checker.arithmetic import boolean
from tilewright.semantic.checker.builtins.memory import eviction
from tilewright.semantic.checker.builtins.registry import Section
from tilewright.semantic.checker.context import Context
from tilewright.semantic.checker.conversions import cast, materialize
from tilewright.semantic.checker.values import ViewRef, describe, dtype_of, is_numeric
from tilewright.semantic.checker.views import view_argument, view_of
from tilewright.semantic.ir import ops, tma
from tilewright.semantic.ir.core import Value
from tilewright.semantic.ir.dtypes import BOOL, I64
from tilewright.semantic.ir.ops.asynchronous import TMA_REDUCTIONS
from tilewright.semantic.ir.views import View
from tilewright.targets import Feature

builtin = Section("Barriers, asynchronous copies and clusters")

_MOST_BARRIERS = 4096
_MOST_IN_FLIGHT = 63


@builtin()
def mbarriers(cx: Context, n: object, count: object = 1) -> ViewRef:
    """A row of `n` barriers. Each completes a phase after `count` arrivals and its expected bytes."""
    cx.need(Feature.MBARRIERS, "`mbarriers`")
    if cx.role or cx.loop_depth:
        where = f"role `{cx.role.name}`" if cx.role else "a loop"
        help = f"make them before {'`specialize`' if cx.role else 'the loop'}: the whole block sets them up, once"
        raise cx.error(Code.ROLE if cx.role else Code.MISPLACED, f"barriers cannot be made inside {where}", help=help)
    size = static_int(cx, n, "n", 1, _MOST_BARRIERS)
    arrivals = static_int(cx, count, "count", 1, cx.chip.mbarrier_count_limit)
    return ViewRef.whole(cx.emit(ops.MBarriers(size, arrivals, span=cx.span)).result, (size,))


def barrier_view(cx: Context, bar: object, own: bool = False) -> View:
    if not isinstance(bar, ViewRef) or not bar.is_barriers:
        raise expected(cx, "a barrier", bar, "bar")
    if bar.shape == (1,) and not bar.dims[0].is_gather:
        bar = replace(bar, dims=(replace(bar.dims[0], axes=()),), shape=())
    if bar.shape:
        help = f"pick one, as in `{cx.text_of('bar', 'bars')}[0]`"
        raise cx.error(Code.TYPE, "`bar` must be one barrier, and is a row of them", "bar", help=help)
    if own and bar.peer is not None:
        raise cx.error(Code.INSTRUCTION, "this works only on the block's own barrier, not a peer's", "bar")
    return view_of(cx, bar, "bar")


@builtin()
def arrive(cx: Context, bar: object) -> None:
    """One arrival for this copy of the role, after its synchronous accesses and finished waits."""
    cx.emit(ops.Arrive(barrier_view(cx, bar), span=cx.span))


@builtin()
def expect(cx: Context, bar: object, bytes: object) -> None:
    """One arrival, after which the phase also waits for that many more bytes from `tma_load`."""
    cx.need(Feature.TMA, "`expect`")
    barrier, size = barrier_view(cx, bar), integer(cx, bytes, "bytes")
    if isinstance(size, int):
        static_int(cx, size, "bytes", 0, cx.chip.mbarrier_count_limit)
    cx.emit(ops.Arrive(barrier, materialize(cx, size), span=cx.span))


@builtin()
def wait(cx: Context, bar: object, parity: object) -> None:
    """Blocks until the phase of that parity is complete. On a new barrier, parity 1 passes at once."""
    barrier = barrier_view(cx, bar, own=True)
    phase = cast(cx, parity, I64) if is_numeric(parity) and dtype_of(parity) is BOOL else parity
    cx.emit(ops.Wait(barrier, materialize(cx, integer(cx, phase, "parity")), span=cx.span))


def _copy_views(cx: Context, buffer: object, view: object, writes: bool, code: Code) -> tuple[View, View]:
    """Checks the operands of an asynchronous copy, and returns the views of shared and of global memory."""
    smem, gmem = view_argument(cx, buffer, "buffer"), view_argument(cx, view, "view", writes)
    if not smem.is_buffer:
        raise expected(cx, "a view of a `shared` buffer", smem, "buffer")
    if not gmem.is_tensor:
        raise expected(cx, "a view of a tensor", gmem, "view")
    views = view_of(cx, smem, "buffer"), view_of(cx, gmem, "view")
    if views[0].tile != views[1].tile:
        message = f"a copy cannot change dtype or shape, and this is between {describe(smem)} and {describe(gmem)}"
        raise cx.error(code, message)
    return views


def _tma_views(cx: Context, buffer: object, view: object, writes: bool) -> tuple[View, View]:
    cx.need(Feature.TMA, "TMA")
    smem, gmem = _copy_views(cx, buffer, view, writes, Code.TMA)
    instead = f"use {'`store`' if writes else '`copy_async` or `load`'}"
    if smem.is_gather or gmem.is_gather or not gmem.shape:
        raise cx.error(Code.TMA, "TMA copies windows, not gathers or single elements", help=instead)
    if obstacle := tma.view_obstacle(gmem, cx.chip):
        help = f"{obstacle.help}, or {instead}" if obstacle.help else instead
        raise cx.error(Code.TMA, f"TMA cannot copy `{gmem.memory.name}` here: {obstacle.reason}", "view", help=help)
    return smem, gmem


@builtin()
def tma_load(
    cx: Context, buffer: object, view: object, bar: object, multicast: object = None, *, evict: object = None
) -> None:
    """Starts a bulk copy of a tensor's window, with zero outside the tensor. Its bytes count on the barrier.

    `multicast` is a mask of cluster ranks, a tuple of them, or `True` for all. Each gets the data at the same place,
    and must expect the bytes itself. `evict` is as for `load`: `"first"` and `"last"` set the priority in L2.
    """
    (smem, gmem), barrier = _tma_views(cx, buffer, view, writes=False), barrier_view(cx, bar)
    mask = multicast_mask(cx, multicast)
    if (smem.peer is None) != (barrier.peer is None) or (smem.peer and mask):
        raise cx.error(Code.TMA, "the buffer and the barrier must be one block's, and for a multicast, this block's")
    cx.emit(ops.TmaLoad(smem, gmem, barrier, mask, eviction(cx, evict), span=cx.span))


def multicast_mask(cx: Context, ranks: object) -> Value | None:
    blocks = prod(cx.launch.cluster)
    if ranks is None or ranks is False or (ranks is True and blocks == 1):
        return None
    if isinstance(ranks, tuple):
        ranks = sum({1 << static_int(cx, rank, "multicast", 0, blocks - 1) for rank in ranks})
    mask = (1 << blocks) - 1 if ranks is True else integer(cx, ranks, "multicast")
    if isinstance(mask, int) and not 0 < mask < 1 << blocks:
        message = f"{mask:#b} is not a mask of the ranks in a cluster of {plural(blocks, 'block')}"
        raise cx.error(Code.TMA, message, "multicast", help="set the cluster's size with `launch cluster=`")
    return materialize(cx, mask)


@builtin()
def tma_store(cx: Context, view: object, buffer: object, reduce: object = None) -> None:
    """Starts a bulk copy to a tensor's window, as one group. What lies outside the tensor is dropped.

    With `reduce`, one of `"add"`, `"min"`, `"max"`, `"and"`, `"or"` and `"xor"`, it combines atomically instead.
    """
    smem, gmem = _tma_views(cx, buffer, view, writes=True)
    if smem.peer:
        raise cx.error(Code.TMA, "`tma_store` reads only this block's buffers", "buffer")
    kinds = {kind.spelling: kind for kind in TMA_REDUCTIONS}
    kind = None if reduce is None else kinds[choice(cx, reduce, "reduce", kinds)]
    if kind and gmem.dtype not in TMA_REDUCTIONS[kind]:
        help = f"it takes {', '.join(map(str, TMA_REDUCTIONS[kind]))}"
        raise cx.error(Code.TMA, f"TMA has no `{kind.spelling}` of `{gmem.dtype}`", "reduce", help=help)
    cx.emit(ops.TmaStore(gmem, smem, kind, span=cx.span))


@builtin()
def tma_store_wait(cx: Context, n: object = 0, done: object = False) -> None:
    """Frees the buffers of all but the last `n` stores. With `done`, it also awaits their writes to the tensor."""
    cx.need(Feature.TMA, "TMA")
    cx.emit(ops.TmaStoreWait(static_int(cx, n, "n", 0, _MOST_IN_FLIGHT), static_bool(cx, done, "done"), span=cx.span))


@builtin()
def copy_async(cx: Context, buffer: object, view: object, mask: object = None, *, layout: object = None) -> None:
    """Starts a copy by the threads, with zero where masked off or out of bounds. Either view may be a gather.

    `layout` says which thread copies what.
    """
    cx.need(Feature.ASYNC_COPY, "`copy_async`")
    smem, gmem = _copy_views(cx, buffer, view, False, Code.SHAPE)
    if smem.peer:
        raise cx.error(Code.INSTRUCTION, "`copy_async` writes only this block's buffers", "buffer")
    kept = boolean(cx, True if mask is None else mask, "mask")
    whole = tiles.broadcast(cx, kept, cx.check_shape(gmem.shape, "view"), "mask")
    cx.emit(ops.CopyAsync(smem, gmem, tiles.fix_layout(cx, whole, layout), span=cx.span))


@builtin()
def copy_commit(cx: Context) -> None:
    """Makes one group of the `copy_async`s since the last commit."""
    cx.need(Feature.ASYNC_COPY, "`copy_commit`")
    cx.emit(ops.CopyCommit(span=cx.span))


@builtin()
def copy_wait(cx: Context, n: object = 0) -> None:
    """Waits for all but the last `n` committed groups."""
    cx.need(Feature.ASYNC_COPY, "`copy_wait`")
    cx.emit(ops.CopyWait(static_int(cx, n, "n", 0, _MOST_IN_FLIGHT), span=cx.span))


@builtin()
def copy_arrive(cx: Context, bar: object) -> None:
    """Arrives once, when all this role's earlier `copy_async`s have landed."""
    cx.emit(ops.CopyArrive(barrier_view(cx, bar, own=True), span=cx.span))


@builtin()
def peer(cx: Context, x: object, rank: object) -> ViewRef:
    """The same barrier or buffer in the block of the cluster that has this rank."""
    cx.need(Feature.CLUSTERS, "`peer`")
    if not isinstance(x, ViewRef) or x.is_tensor or x.is_tmem:
        raise expected(cx, "a barrier or a view of a buffer", x, "x")
    block, blocks = integer(cx, rank, "rank"), prod(cx.launch.cluster)
    if isinstance(block, int) and not 0 <= block < blocks:
        message = f"a cluster of {plural(blocks, 'block')} has no rank {block}"
        raise cx.error(Code.INDEX, message, "rank", help="set the cluster's size with `launch cluster=`")
    return replace(x, peer=block)


@builtin()
def cluster_sync(cx: Context) -> None:
    """Waits for every block of the cluster, and makes their writes visible. It is not allowed inside a role."""
    cx.need(Feature.CLUSTERS, "`cluster_sync`")
    if cx.role:
        message = f"`cluster_sync` needs every warp of the block, and stands in role `{cx.role.name}`"
        raise cx.error(Code.ROLE, message, help="`arrive` on a `peer` barrier instead, or move it out of `specialize`")
    cx.emit(ops.ClusterSync(span=cx.span))


@builtin()
def sync_threads(cx: Context) -> None:
    """Waits for every thread of this copy of the role. The compiler inserts those that are needed."""
    cx.emit(ops.RoleBarrier(span=cx.span))


@builtin()
def fence_async(cx: Context, global_too: object = False) -> None:
    """Makes earlier writes to buffers visible to TMA and `wgmma`. The compiler inserts those that are needed."""
    cx.need(Feature.TMA, "`fence_async`")
    cx.emit(ops.ProxyFence(static_bool(cx, global_too, "global_too"), span=cx.span))
