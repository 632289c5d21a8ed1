"""Happens-before, as vector clocks.

A timeline is anything whose events end in order: a role copy's own accesses, its `wgmma` groups, a barrier's phases. A
clock says how many events of each timeline are known to be over. A role's third `wgmma` has the stamp (its `wgmma`
timeline, 3), and `wgmma_wait(1)` then sets the role's clock to 2 there. An arrival copies that clock into a phase and a
wait copies it out, so the producer learns that two MMAs are over, and may not yet refill what the third one reads.
"""

from __future__ import annotations


class Timeline:
    __slots__ = ()


Clock = dict[Timeline, int]
Stamp = tuple[Timeline, int]


def covers(clock: Clock, stamp: Stamp) -> bool:
    return clock.get(stamp[0], 0) >= stamp[1]


def joined(first: Clock, second: Clock) -> Clock:
    """The elementwise maximum of two clocks."""
    if len(first) < len(second):
        first, second = second, first
    result = first.copy()
    for timeline, tick in second.items():
        if result.get(timeline, 0) < tick:
            result[timeline] = tick
    return result
