"""Barriers, and the copies that run beside the threads.

A copy moves its data when it is issued. That is one of the moments at which it could, and the shadow state reports any
access that could tell it from the others.
"""

from __future__ import annotations

from tilewright.lang.diagnostics import plural
from tilewright.lang.records import record
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Op
from tilewright.semantic.ir.views import View
from tilewright.simulator import tracing
from tilewright.simulator.agents import Agent, Block, Running, Waiting
from tilewright.simulator.barriers import Barrier, Signal
from tilewright.simulator.checks.reports import label, sim_error
from tilewright.simulator.checks.shadow import Mode
from tilewright.simulator.ops.atomics import combine
from tilewright.simulator.steps import executes
from tilewright.simulator.views import block_of, locate, peer_block


@record
class BarrierRow:
    """The value of an `MBarriers`. The compiler syncs the cluster after set-up, so a peer's are always ready."""

    op: ops.MBarriers

    def in_block(self, block: Block) -> list[Barrier]:
        if self.op not in block.memory:
            name = self.op.result.name or "mbarriers"
            block.memory[self.op] = [Barrier(f"{name}[{i}]", self.op.count, block) for i in range(self.op.size)]
        return block.memory[self.op]


def barriers_of(block: Block) -> list[Barrier]:
    return [barrier for key, row in block.memory.items() if isinstance(key, ops.MBarriers) for barrier in row]


def barrier_of(agent: Agent, view: View, op: Op, block: Block | None = None) -> Barrier:
    row = agent.values[view.memory].in_block(block or block_of(agent, view, op))
    index = agent.values[view.indices[0].origin]
    if not 0 <= index < len(row):
        message = f"`{view.memory.name or 'mbarriers'}[{index}]` is outside a row of {plural(len(row), 'barrier')}"
        raise sim_error("bounds", message, [label(agent.site(op), "out of bounds")])
    return row[index]


@executes
def _mbarriers(op: ops.MBarriers, agent: Agent) -> None:
    agent.values[op.result] = BarrierRow(op)


@executes
def _arrive(op: ops.Arrive, agent: Agent) -> None:
    barrier, site = barrier_of(agent, op.barrier, op), agent.site(op)
    expected = agent.values[op.expected] if op.expected else 0
    most = agent.launch.program.target.mbarrier_count_limit
    if not 0 <= expected <= most:
        message = f"`{barrier}` cannot expect {expected:,} bytes: the range is 0 to {most:,}"
        raise sim_error("barrier", message, [label(site, "expects them")])
    tracing.executed(site, barrier)
    barrier.receive(Signal(site, (agent.signal(),), agent.release(), agent.time, arrivals=1, expected=expected))


@executes
def _wait(op: ops.Wait, agent: Agent) -> Running:
    barrier, site = barrier_of(agent, op.barrier, op), agent.site(op)
    phase = barrier.begin_wait(site, agent.values[op.parity] & 1)
    if phase is barrier.current:
        reason = f"waits for phase {phase.number} (parity {phase.number % 2}) of `{barrier}`"
        yield Waiting(site, lambda: barrier.current is not phase, reason, barrier)
    agent.acquire(phase.clock)
    agent.signal()
    tracing.executed(site, barrier, phase.time)


def _receivers(agent: Agent, op: ops.TmaLoad) -> list[Block]:
    """The blocks that receive the copy, with the issuing block first if it is among them."""
    if op.multicast is None:
        return [block_of(agent, op.buffer, op)]
    mask = agent.values[op.multicast]
    blocks = [peer_block(agent, rank, op) for rank in range(64) if mask >> rank & 1]
    return sorted(blocks, key=lambda block: block is not agent.block)


@executes
def _tma_load(op: ops.TmaLoad, agent: Agent) -> None:
    source, site, blocks = locate(agent, op, op.view), agent.site(op), _receivers(agent, op)
    if op.multicast is None and block_of(agent, op.barrier, op) is not blocks[0]:
        message = "a copy's buffer and its barrier belong to different blocks"
        raise sim_error("barrier", message, [label(site, "copies")])
    tile, end = source.read(), tracing.issued(site, None, source)
    for block in blocks:
        barrier, buffer = barrier_of(agent, op.barrier, op, block), locate(agent, op, op.buffer, block=block)
        stamp = barrier, barrier.current.number + 1
        if block is blocks[0]:
            source.check_access(Mode.READ, site, stamp)
        buffer.check_access(Mode.WRITE, site, stamp)
        buffer.write(tile)
        barrier.last_copy = site, stamp
        barrier.receive(Signal(site, (stamp,), agent.copy_clock(), end, landed=op.buffer.tile.bytes))


@executes
def _tma_store(op: ops.TmaStore, agent: Agent) -> None:
    buffer, target, site = locate(agent, op, op.buffer), locate(agent, op, op.view), agent.site(op)
    if min(corner := [int(agent.values[index.origin]) for index in op.view.indices]) < 0:
        message = f"a TMA store cannot start at a negative index, and this one starts at {corner}"
        raise sim_error("bounds", message, [label(site, "the device would trap")], help="use `store`")
    buffer.check_access(Mode.READ, site, agent.store_reads.issue(site))
    target.check_access(Mode.ATOMIC_UPDATE if op.reduction else Mode.WRITE, site, agent.store_writes.issue(site))
    tile = buffer.read()
    target.write(combine(op.reduction, target.read(), [tile], is_global=True) if op.reduction else tile)
    tracing.issued(site, agent.store_reads, target)


@executes
def _tma_store_wait(op: ops.TmaStoreWait, agent: Agent) -> None:
    finished = agent.store_reads.issued - op.in_flight
    agent.observe(agent.store_reads, finished)
    if op.done:
        agent.observe(agent.store_writes, finished)
    tracing.awaited(agent, op, agent.store_reads, finished)


@executes
def _copy_async(op: ops.CopyAsync, agent: Agent) -> None:
    source, buffer, site = locate(agent, op, op.view, op.mask), locate(agent, op, op.buffer), agent.site(op)
    stamp = agent.copies.issue(site)
    source.check_access(Mode.READ, site, stamp)
    buffer.check_access(Mode.WRITE, site, stamp)
    buffer.write(source.read())
    tracing.issued(site, agent.copies, source)


@executes
def _copy_commit(op: ops.CopyCommit, agent: Agent) -> None:
    agent.copy_groups.append(agent.copies.issued)


@executes
def _copy_wait(op: ops.CopyWait, agent: Agent) -> None:
    finished = agent.copy_groups[-1 - op.in_flight] if len(agent.copy_groups) > op.in_flight else 0
    agent.observe(agent.copies, finished)
    tracing.awaited(agent, op, agent.copies, finished)


@executes
def _copy_arrive(op: ops.CopyArrive, agent: Agent) -> None:
    barrier, site, copies = barrier_of(agent, op.barrier, op), agent.site(op), agent.copies
    tracing.executed(site, barrier)
    stamps = agent.signal(), (copies, copies.issued)
    clock = {**agent.copy_clock(), copies: copies.issued}
    barrier.receive(Signal(site, stamps, clock, max([agent.time, *copies.times[-1:]]), arrivals=1))


@executes
def _cluster_sync(op: ops.ClusterSync, agent: Agent) -> Running:
    block, cluster, site = agent.block, agent.block.cluster, agent.site(op)
    if block.syncs == len(cluster.syncs):
        cluster.syncs.append([])
    present = cluster.syncs[block.syncs]
    present.append((agent.release(), agent.time))
    block.syncs += 1
    yield Waiting(site, lambda: len(present) == len(cluster.blocks), "waits for the rest of the cluster")
    for clock, _ in present:
        agent.acquire(clock)
    tracing.executed(site, until=max(time for _, time in present))


@executes
def _within_role(op: ops.RoleBarrier | ops.ProxyFence, agent: Agent) -> None:
    """A role copy's synchronous accesses are in program order already."""
