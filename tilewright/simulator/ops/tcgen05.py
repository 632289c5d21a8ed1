"""Blackwell's MMAs and copies, and the commit that signals their completion.

Each takes effect when it is issued, and lasts until a wait sees a later commit. A role copy has one queue for its
copies, one for its commits and one for each accumulator, since only within those does the hardware keep the order.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from tilewright.semantic.ir import ops
from tilewright.simulator import tracing
from tilewright.simulator.agents import Agent, Block, Queue
from tilewright.simulator.barriers import Signal
from tilewright.simulator.checks.reports import label, sim_error
from tilewright.simulator.checks.shadow import Mode
from tilewright.simulator.ops.asynchronous import barrier_of
from tilewright.simulator.ops.mma import multiply_add
from tilewright.simulator.steps import executes
from tilewright.simulator.views import ResolvedView, locate, peer_block

_COPIES, _COMMITS = "copies", "commits"


@contextmanager
def _ordered_after(agent: Agent, *queues: Queue) -> Iterator[None]:
    """Orders the accesses in the `with` block after everything in these queues, without advancing the agent's clock."""
    own = agent.clock
    agent.clock = own | {queue: queue.issued for queue in queues}
    try:
        yield
    finally:
        agent.clock = own


def _blocks_of(op: ops.Tcgen05Mma, agent: Agent) -> Sequence[Block]:
    if not op.pair:
        return [agent.block]
    if (rank := agent.block.rank) % 2:
        message = f"the block of rank {rank} issues a pair's MMA, which only the even one of the two may do"
        advice = "put it under `cluster_rank() % 2 == 0`"
        raise sim_error("barrier", message, [label(agent.site(op), "here")], help=advice)
    return [agent.block, peer_block(agent, rank + 1, op)]


def _first_byte(resolved: ResolvedView) -> int:
    first = np.ravel_multi_index([origin or 0 for origin in resolved.origins], resolved.memory.shape)
    return int(resolved.memory.offsets_bytes(np.asarray(first)))


@executes
def _mma(op: ops.Tcgen05Mma, agent: Agent) -> None:
    site, blocks, adds = agent.site(op), _blocks_of(op, agent), agent.values[op.use_acc]
    accumulators = [locate(agent, op, op.acc, block=block) for block in blocks]
    own = accumulators[0]
    queue = agent.tcgen05[own.memory.storage, op.acc.dtype, _first_byte(own), op.acc.shape, op.kind.spelling]
    operands = [[locate(agent, op, view, block=block) for view in (op.a, op.b, *op.scales)] for block in blocks]
    stamp = queue.issue(site)
    with _ordered_after(agent, agent.tcgen05[_COPIES], queue):
        for resolved in (*(resolved for views in operands for resolved in views), *accumulators * adds):
            resolved.check_access(Mode.READ, site, stamp)
        for resolved in accumulators:
            resolved.check_access(Mode.WRITE, site, stamp)
    b = np.concatenate([views[1].read() for views in operands], axis=1)
    for total, (left, _, *scales) in zip(accumulators, operands):
        acc = total.read() if adds else np.zeros(op.acc.shape, op.acc.dtype.numpy)
        if scaling := op.scaling:
            x, y = (scaling.decode(rows, scale.read()) for rows, scale in zip((left.read(), b.T), scales))
            total.write((x @ y.T + acc).astype(acc.dtype))
        else:
            total.write(multiply_add(left.read(), b, acc, tf32=True))
    tracing.issued(site, queue)


@executes
def _copy(op: ops.Tcgen05Copy, agent: Agent) -> None:
    source, target = locate(agent, op, op.source), locate(agent, op, op.target)
    site, queue = agent.site(op), agent.tcgen05[_COPIES]
    stamp = queue.issue(site)
    source.check_access(Mode.READ, site, stamp)
    target.check_access(Mode.WRITE, site, stamp)
    target.write(source.read())
    tracing.issued(site, queue, target)


@executes
def _commit(op: ops.Tcgen05Commit, agent: Agent) -> None:
    site, blocks = agent.site(op), [agent.block]
    if op.multicast:
        blocks = [peer_block(agent, rank, op) for rank in range(64) if agent.values[op.multicast] >> rank & 1]
    stamps = agent.signal(), agent.tcgen05[_COMMITS].issue(site)
    clock = agent.release() | {queue: queue.issued for queue in agent.tcgen05.values()}
    for barrier in (barrier_of(agent, op.barrier, op, block) for block in blocks):
        tracing.executed(site, barrier)
        end = max([agent.time, *(time for queue in agent.tcgen05.values() for time in queue.times[-1:])])
        barrier.receive(Signal(site, stamps, clock, end, arrivals=1))
