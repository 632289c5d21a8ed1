"""Named barriers, the cluster's barrier, and fences."""

import numpy as np

from emulator.clocks import GLOBAL, SHARED
from emulator.faults import require, uniform
from emulator.instructions import nvvm, ptx
from emulator.machine import LANES
from emulator.scheduler import Blocked

_NAMED_BARRIERS = 16


class Meeting:
    """One use of a barrier."""

    def __init__(self, name, count, clocks):
        self.name, self.count, self.arrived, self.clock = name, count, 0, clocks.blank()


def arrive(meetings, name, count, threads):
    if name not in meetings:
        meetings[name] = Meeting(name, count, threads.clocks)
    meeting = meetings[name]
    meeting.arrived += LANES * len(threads.warps)
    require(meeting.count == count, "barrier", f"{name} is used for {meeting.count} threads and for {count} at once")
    require(meeting.arrived <= count, "barrier", f"{meeting.arrived} threads arrive at {name}, which is for {count}")
    np.maximum(meeting.clock, threads.clocks.release(threads.ids), out=meeting.clock)
    if meeting.arrived == count:
        del meetings[name]
    return meeting


def leave(meeting, threads):
    if meeting.arrived < meeting.count:
        op = threads.block.running
        yield Blocked(
            lambda: meeting.arrived == meeting.count,
            lambda: f"{threads} wait at {meeting.name}, where {meeting.arrived} of {meeting.count} are, in {op}",
        )
    threads.clocks.acquire(threads.ids, meeting.clock)


def meet(threads, keys, name, count):
    """The threads with each key go to a barrier of their own."""
    groups = [(key, threads[chosen]) for key, chosen in threads.split(keys)]
    meetings = [arrive(threads.block.meetings, f"{name} {key}", count, group) for key, group in groups]
    for meeting, (_, group) in zip(meetings, groups):
        yield from leave(meeting, group)


@nvvm("barrier")
def _barrier(op, threads, number, count):
    count = uniform(count, "the count of a barrier")
    require(count > 0 and count % LANES == 0, "illegal", f"a barrier for {count} threads")
    require(number < _NAMED_BARRIERS, "illegal", f"there is no barrier {number.max()}")
    return meet(threads, number, "barrier", count)


@nvvm("barrier.arrive")
def _barrier_arrive(op, threads, number, count):
    require(number < _NAMED_BARRIERS, "illegal", f"there is no barrier {number.max()}")
    for key, chosen in threads.split(number):
        arrive(threads.block.meetings, f"barrier {key}", uniform(count, "the count of a barrier"), threads[chosen])


@nvvm("cluster.arrive", "cluster.arrive.relaxed")
def _cluster_arrive(op, threads):
    meeting = arrive(threads.block.cluster.meetings, "the cluster's barrier", threads.clocks.threads, threads)
    for warp in threads.warps:
        require(warp not in threads.block.arrivals, "barrier", "a warp arrives twice at the cluster's barrier")
        threads.block.arrivals[warp] = meeting


@nvvm("cluster.wait")
def _cluster_wait(op, threads):
    meetings = {threads.block.arrivals.pop(warp, None) for warp in threads.warps}
    require(None not in meetings, "barrier", "a warp waits at the cluster's barrier, and has not arrived")
    for meeting in meetings:
        yield from leave(meeting, threads)


@ptx("fence.proxy.async")
def _proxy_fence(statement, threads):
    planes = {"global": [GLOBAL], "async": [SHARED, GLOBAL]}.get(statement.parts[-1], [SHARED])
    threads.clocks.fence(threads.ids, planes)


@ptx("fence.mbarrier_init", "prefetch.tensormap")
def _no_effect(statement, threads, *sources):
    """The barrier that must follow the first is what the clocks go by, and the second is a hint."""
