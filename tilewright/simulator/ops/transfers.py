"""Buffers, and synchronous loads and stores."""

from __future__ import annotations

import numpy as np

from tilewright.semantic.ir import ops
from tilewright.simulator import tracing
from tilewright.simulator.agents import Agent
from tilewright.simulator.checks.races import missing_wait
from tilewright.simulator.checks.reports import label, op_name, sim_error
from tilewright.simulator.checks.shadow import Mode
from tilewright.simulator.memory import BufferRef
from tilewright.simulator.steps import array_of, executes, to_stored
from tilewright.simulator.views import locate


@executes
def _shared(op: ops.Shared | ops.Tmem, agent: Agent) -> None:
    buffer = agent.values[op.result] = BufferRef(op.result, (agent.role, agent.copy))
    memory = buffer.in_block(agent.block)
    shadow = memory.storage.shadow
    if shadow is None or op not in agent.declared:
        agent.declared.add(op)
        return
    if earlier := shadow.unfinished(agent.clock):
        site, name = agent.site(op), op_name(earlier.site.op)
        message = f"`{memory.name}` is allocated again while a `{name}` may still be using the last one"
        labels = [label(site, "reuses the space"), label(earlier.site, f"{earlier.mode.value} `{earlier.window}`")]
        raise sim_error("race", message, labels, help=missing_wait(earlier, site))
    memory.storage.shadow = shadow.blank()
    memory.storage.released.clear()


@executes
def _alias(op: ops.Alias | ops.TmemAlias, agent: Agent) -> None:
    locate(agent, op, op.source)
    parent = agent.values[op.source.memory]
    slab = tuple(agent.values[index.origin] for index in op.source.indices if index.axis is None)
    agent.values[op.result] = BufferRef(op.result, parent.owner, parent, slab)


@executes
def _load(op: ops.Load | ops.TmemLoad, agent: Agent) -> None:
    mask, other = (op.mask, op.other) if isinstance(op, ops.Load) else (None, None)
    resolved, site = locate(agent, op, op.view, mask), agent.site(op)
    resolved.check_access(Mode.READ, site, agent.stamp())
    agent.values[op.result] = to_stored(np.array(resolved.read(agent.values[other] if other else 0), order="C"))
    tracing.executed(site, resolved)


@executes
def _store(op: ops.Store | ops.TmemStore, agent: Agent) -> None:
    resolved, site = locate(agent, op, op.view, op.mask if isinstance(op, ops.Store) else None), agent.site(op)
    resolved.check_access(Mode.WRITE, site, agent.stamp())
    resolved.write(array_of(agent, op.value))
    tracing.executed(site, resolved)
