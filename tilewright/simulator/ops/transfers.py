"""Buffers, and synchronous loads and stores."""

from __future__ import annotations

import numpy as np

from tilewright.semantic.ir import ops
from tilewright.simulator import tracing
from tilewright.simulator.agents import Agent
from tilewright.simulator.checks.races import missing_wait
from tilewright.simulator.checks.reports import fault, label, op_name
from tilewright.simulator.checks.shadow import Mode
from tilewright.simulator.memory import Buffer
from tilewright.simulator.places import locator
from tilewright.simulator.steps import Step, array_of, held, prepare


@prepare.register
def _shared(op: ops.Shared | ops.Tmem) -> Step:
    def step(agent: Agent) -> None:
        buffer = agent.values[op.result] = Buffer(op.result, (agent.role, agent.copy))
        memory = buffer.in_block(agent.block)
        shadow = memory.storage.shadow
        if shadow is None or op not in agent.declared:
            agent.declared.add(op)
            return
        if earlier := shadow.unfinished(agent.clock):
            site, name = agent.site(op), op_name(earlier.site.op)
            message = f"`{memory.name}` is made anew while a `{name}` may still be using the last one"
            labels = [label(site, "reuses the space"), label(earlier.site, f"{earlier.mode.value} `{earlier.window}`")]
            raise fault("race", message, labels, help=missing_wait(earlier, site))
        memory.storage.shadow = shadow.blank()
        memory.storage.released.clear()

    return step


@prepare.register
def _alias(op: ops.Alias | ops.TmemAlias) -> Step:
    locate, scalars = locator(op.source, op), [index.origin for index in op.source.indices if index.axis is None]

    def step(agent: Agent) -> None:
        locate(agent)
        parent, slab = agent.values[op.source.memory], tuple(agent.values[value] for value in scalars)
        agent.values[op.result] = Buffer(op.result, parent.owner, parent, slab)

    return step


@prepare.register
def _load(op: ops.Load) -> Step:
    result, locate = op.result, locator(op.view, op, op.mask)

    def step(agent: Agent) -> None:
        place, site = locate(agent), agent.site(op)
        place.touch(Mode.READ, site, agent.stamp())
        agent.values[result] = held(np.array(place.read(agent.values[op.other]), order="C"))
        tracing.executed(site, place)

    return step


@prepare.register
def _store(op: ops.Store) -> Step:
    locate = locator(op.view, op, op.mask)

    def step(agent: Agent) -> None:
        place, site = locate(agent), agent.site(op)
        place.touch(Mode.WRITE, site, agent.stamp())
        place.write(array_of(agent, op.value))
        tracing.executed(site, place)

    return step


@prepare.register
def _tmem_transfer(op: ops.TmemLoad | ops.TmemStore) -> Step:
    locate = locator(op.view, op)

    def step(agent: Agent) -> None:
        place, site = locate(agent), agent.site(op)
        if isinstance(op, ops.TmemLoad):
            place.touch(Mode.READ, site, agent.stamp())
            agent.values[op.result] = np.array(place.read(), order="C")
        else:
            place.touch(Mode.WRITE, site, agent.stamp())
            place.write(array_of(agent, op.value))
        tracing.executed(site, place)

    return step
