"""Barriers and fences, by LLVM's memory model. LDS and global memory each have vector clocks of their own.

A barrier orders nothing by itself. It passes on what a release fence came after, to threads that then run an acquire
fence. Both fences must cover that memory, and have a scope that is at least the barrier's.
"""

import numpy as np

from emulator.amd.chips import chip_of
from emulator.clocks import Clocks
from emulator.faults import require
from emulator.instructions import model

_WARP, _BLOCK = range(2)
_LEVELS = {"wavefront": _WARP, "workgroup": _BLOCK, "agent": _BLOCK, "system": _BLOCK}
_RELEASES, _ACQUIRES = ("release", "acq_rel", "seq_cst"), ("acquire", "acq_rel", "seq_cst")


class Order:
    """Of one block's accesses to one memory."""

    def __init__(self, clocks):
        self.clocks = clocks
        self._released = np.zeros((2, clocks.threads), np.int32)
        """By level, when each thread last ran a release fence."""
        self._offered = [[], []]
        """By level, the threads that passed each barrier and have not yet acquired, with its clock."""
        self.at_addresses = {}

    def release(self, ids, level):
        self._released[: level + 1, ids] = self.clocks.tick()

    def meet(self, ids, level):
        clock = self.clocks.release(ids)
        clock[0, ids] = self._released[level, ids]
        self._offered[level].append((ids, clock))

    def acquire(self, ids, level):
        for offers in self._offered[: level + 1]:
            for waiting, clock in offers:
                is_everyone = len(ids) == self.clocks.threads
                if len(found := waiting if is_everyone else np.intersect1d(waiting, ids)):
                    self.clocks.acquire(found, clock)
            offers[:] = [] if len(ids) == self.clocks.threads else [(np.setdiff1d(x, ids), c) for x, c in offers]


def orders_of(threads):
    block = threads.block
    if block.orders is None:
        others = Clocks(1, threads.clocks.threads, copies=False, engines=0)
        block.orders = {"shared": Order(threads.clocks), "global": Order(others)}
    return block.orders


@model("llvm.fence")
def _fence(op, threads):
    how = op.detail
    require(how.scope in _LEVELS, "illegal", f"there is no scope `{how.scope}`")
    for space, order in orders_of(threads).items():
        if how.space in (None, space) and how.order in _ACQUIRES:
            order.acquire(threads.ids, _LEVELS[how.scope])
        if how.space in (None, space) and how.order in _RELEASES:
            order.release(threads.ids, _LEVELS[how.scope])


@model("amdgcn.s.waitcnt", "amdgcn.s.wait.dscnt", "amdgcn.s.wait.loadcnt")
def _wait(op, threads, counts):
    """Every access is done at once here. `lowering/test_amd_waits.py` checks the waits in the assembly."""
    require((op.name == "amdgcn.s.waitcnt") == (chip_of(threads).generation < 12), "illegal", "another chip's wait")


@model("amdgcn.s.barrier")
def _barrier(op, threads):
    """There are no roles, so a block's control flow is uniform wherever it has a barrier."""
    require(len(threads) == len(threads.block.everyone), "barrier", "only some threads of a block reach a barrier")
    for order in orders_of(threads).values():
        order.meet(threads.ids, _BLOCK)


@model("amdgcn.wave.barrier")
def _warp_barrier(op, threads):
    for ids in threads.ids.reshape(len(threads.warps), -1):
        for order in orders_of(threads).values():
            order.meet(ids, _WARP)


def before_atomic(how, threads, addresses):
    """An atomic's own ordering covers both memories."""
    require(how.scope in _LEVELS, "illegal", f"there is no scope `{how.scope}`")
    for order in orders_of(threads).values() if how.order in _ACQUIRES else ():
        for address, chosen in threads.split(addresses):
            if address in order.at_addresses:
                order.clocks.acquire(threads.ids[chosen], order.at_addresses[address])


def after_atomic(how, threads, addresses):
    for order in orders_of(threads).values() if how.order in _RELEASES else ():
        for address, chosen in threads.split(addresses):
            clock = order.clocks.release(threads.ids[chosen])
            order.at_addresses[address] = np.maximum(order.at_addresses.get(address, 0), clock)


@model("memory clobber", "amdgcn.sched.barrier")
def _hint(op, threads, *operands):
    """Only LLVM heeds these."""
    return []
