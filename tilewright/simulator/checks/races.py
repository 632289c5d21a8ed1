"""Explains a race: both accesses, and the wait that is missing between them."""

from __future__ import annotations

from tilewright.lang.errors import SimulationError
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.ops.tcgen05 import Tcgen05
from tilewright.simulator.agents import Site
from tilewright.simulator.barriers import Barrier
from tilewright.simulator.checks.clocks import covers
from tilewright.simulator.checks.reports import label, op_name, sim_error, who
from tilewright.simulator.checks.shadow import AccessRecord


def race(earlier: AccessRecord, later: AccessRecord) -> SimulationError:
    labels = [label(x.site, f"`{op_name(x.site.op)}` {x.mode.value} `{x.window}`") for x in (later, earlier)]
    message = f"`{op_name(later.site.op)}` on `{later.window}` races with {_describe_conflict(earlier, later.site)}"
    return sim_error("race", message, labels, help=missing_wait(earlier, later.site))


def _describe_conflict(earlier: AccessRecord, site: Site) -> str:
    what = f"the `{op_name(earlier.site.op)}` on line {earlier.site.line}"
    if earlier.site.agent is site.agent:
        return f"{what}, which may still be in flight"
    return f"{what} by {who(earlier.site)}"


def missing_wait(earlier: AccessRecord, site: Site) -> str:
    first, timeline = earlier.site.agent, earlier.timeline
    if first.block.cluster is not site.agent.block.cluster:
        wait = "" if timeline is first else f", after {_wait_for(earlier)},"
        return (
            "blocks are unordered: give each its own elements, use atomics on both sides, or signal with an "
            f'`order="release"` atomic{wait} that the other block reads with `order="acquire"`'
        )
    if isinstance(timeline, Barrier):
        owner = "" if timeline.block is site.agent.block else ", by the block that owns the barrier,"
        return f"the copy lasts until {_wait_for(earlier)}; no such wait{owner} comes before line {site.line}"
    if first is site.agent or isinstance(earlier.site.op, Tcgen05):
        return f"it lasts until {_wait_for(earlier)}; no such wait comes before line {site.line}"
    after = f"line {earlier.site.line}" if timeline is first else _wait_for(earlier)
    advice = f"{who(earlier.site)} must `arrive` after {after}, on a barrier that {who(site)} waits on first"
    if first.block is not site.agent.block:
        advice += "; or put a `cluster_sync` between them"
    if timeline is not first and covers(first.clock, (timeline, earlier.tick)):
        return f"{advice}. It does wait, but no arrival that this access waits for comes after that wait"
    return advice


def _wait_for(access: AccessRecord) -> str:
    """The wait that ends an asynchronous access."""
    agent, timeline = access.site.agent, access.timeline
    if isinstance(timeline, Barrier):
        return f"`wait({timeline}, {(access.tick - 1) % 2})` sees phase {access.tick - 1} complete"
    if isinstance(access.site.op, ops.Wgmma):
        return "a `wgmma_wait` that covers it"
    if isinstance(access.site.op, Tcgen05):
        return "a wait on the barrier of a later `tcgen05_commit`"
    if isinstance(access.site.op, ops.CopyAsync):
        return "a `copy_commit` and a `copy_wait` that cover it, or a wait on its `copy_arrive`"
    return f"a `tma_store_wait`{' with `done=True`' if timeline is agent.store_writes else ''} that covers it"
