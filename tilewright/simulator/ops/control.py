"""Branches, loops and roles."""

from __future__ import annotations

import numpy as np

from tilewright.semantic.ir import ops
from tilewright.semantic.ir.effects import effects_of
from tilewright.semantic.ir.ops.memory import root_buffer
from tilewright.semantic.ir.ops.values import constant_of
from tilewright.semantic.ir.types import Tensor, Tile
from tilewright.simulator.agents import Agent, Queue, Running, Spinning, Waiting
from tilewright.simulator.checks.clocks import covers
from tilewright.simulator.checks.polls import Repeats, repeats_of
from tilewright.simulator.checks.reports import label, op_name, sim_error
from tilewright.simulator.checks.spins import ExitDependence, exit_dependence
from tilewright.simulator.memory import BufferRef, name_of
from tilewright.simulator.steps import Step, prepare, prepare_region, run

_LONGEST_LOOK_BACK = 256
"""A loop that has read this many different values is treated as a poll, even though it never repeats a read."""


@prepare.register
def _if(op: ops.If) -> Step:
    branches = [(prepare_region(region), region.results) for region in (op.otherwise, op.then)]

    def step(agent: Agent) -> Running:
        values = agent.values
        steps, results = branches[values[op.condition]]
        yield from run(steps, agent)
        values.update(zip(op.results, [values[value] for value in results]))

    return step


def _progress(agent: Agent, dependence: ExitDependence) -> list[object]:
    """The state that the loop's exit depends on. It is equal before and after an iteration that made no progress."""
    state: list[object] = [np.asarray(agent.values[value]).tobytes() for value in dependence.carried]
    for value in dependence.memories:
        memory = agent.values.get(value)
        if isinstance(memory, BufferRef):
            state += [memory.in_block(block).storage.changes for block in agent.block.cluster.blocks]
        elif memory is not None:
            state.append(memory.storage.changes)
    return state


class _PollWatch:
    """Watches one execution of a loop that a change in memory can end, and that may also count to a limit."""

    def __init__(self, agent: Agent, loop: ops.Loop, dependence: ExitDependence, accessed: ExitDependence) -> None:
        self._agent, self._loop, self._exit, self._accessed = agent, loop, dependence, accessed
        self._has_atomics = any(isinstance(op, ops.Atomic) for op in dependence.reads)
        self._before: list[object] = []
        self._seen: set[tuple[bytes, ...]] = set()

    def start_iteration(self) -> None:
        self._before = _progress(self._agent, self._accessed)

    def end_iteration(self, is_spin: bool) -> Repeats | None:
        agent, loop, values = self._agent, self._loop, self._agent.values
        if is_spin:
            return None
        unchanged = self._has_atomics and self._before == _progress(agent, self._accessed)
        if unchanged and (repeats := repeats_of(loop, values)):
            agent.launch.slow_polls.pop((agent, loop), None)
            return repeats
        if agent.launch.may_delay:
            # A look-back reads something new each time. A loop that reads the same again and goes on is counting.
            inputs = (x for op in self._exit.reads for x in (*op.operands, *op.results) if isinstance(x.type, Tile))
            found = tuple(np.asarray(values[value]).tobytes() for value in inputs if value in values)
            if found in self._seen or len(self._seen) > _LONGEST_LOOK_BACK:
                agent.launch.slow_polls[agent, loop] = None
            self._seen.add(found)
        return None


@prepare.register
def _loop(op: ops.Loop) -> Step:
    steps, (counter, *carried), (leave, *following) = prepare_region(op.body), op.body.arguments, op.body.results
    dependence = exit_dependence(op) if op.stop is None or constant_of(leave) is None else ExitDependence((), ())
    watched = " or ".join(f"`{name_of(memory)}`" for memory in dependence.memories)
    reason = f"spins until {watched} changes" if watched else "never leaves this loop"
    writable = (not isinstance(memory.type, Tensor) or memory.type.mutable for memory in dependence.memories)
    may_poll = bool(op.stop or dependence.carried) and any(writable)
    effects = (effect for inner in op.body.walk() for effect in effects_of(inner)) if may_poll else ()
    accessed = ExitDependence((), tuple(dict.fromkeys(root_buffer(effect.view.memory) for effect in effects)))

    def step(agent: Agent) -> Running:
        values, launch, outer, idle, before = agent.values, agent.launch, agent.loop_nest, agent.idle, None
        index, stride, stop = values[op.start], values[op.step], None if op.stop is None else values[op.stop]
        current, repeats = [values[value] for value in op.initial], None
        watch = _PollWatch(agent, op, dependence, accessed) if may_poll else None
        while stop is None or (stop - index) * stride > 0:
            values[counter], agent.loop_nest, is_spin = index, (outer, op, index), False
            values.update(zip(carried, current))
            if stop is None:
                now = _progress(agent, dependence)
                is_spin, before = now == before, now
            if is_spin or (repeats and not idle):
                agent.idle = Spinning(agent.site(op), reason, may_give_up=not is_spin)
            else:
                agent.idle = idle
            timeouts = launch.timeouts
            if stop is None or dependence.memories:
                yield agent.idle
            # Inside a spin, a poll gives up at once: the spin will come back to it.
            if repeats and not is_spin and (idle or launch.timeouts != timeouts):
                skipped, index = repeats.count, index + repeats.count * stride
                current = [x + skipped * each if each else x for x, each in zip(current, repeats.strides)]
                values.update(zip((counter, *carried), (index, *current)))
                agent.loop_nest, agent.idle = (outer, op, index), idle
                launch.most_skipped = max(launch.most_skipped, skipped)
            if watch:
                watch.start_iteration()
            for inner in steps:
                if (rest := inner(agent)) is not None:
                    yield from rest
            current = [values[value] for value in following]
            if values[leave]:
                break
            index, repeats = index + stride, watch.end_iteration(is_spin) if watch else None
        if watch:
            launch.slow_polls.pop((agent, op), None)
        agent.loop_nest, agent.idle = outer, idle
        values.update(zip(op.results, current))

    return step


def check_awaited(agent: Agent, queue: Queue, who_ends: str, advice: str) -> None:
    """Raises unless the agent knows that everything in the queue has ended."""
    if agent.launch.checks and queue.last and not covers(agent.clock, (queue, queue.issued)):
        message = f"{who_ends} ends while a `{op_name(queue.last.op)}` may still be in flight"
        raise sim_error("barrier", message, [label(queue.last, "nothing waits for this")], help=advice)


@prepare.register
def _specialize(op: ops.Specialize) -> Step:
    bodies, own = {role: prepare_region(role.body) for role in op.roles}, op.own_role

    def run_role(agent: Agent, role: ops.Role, finished: list[Agent]) -> Running:
        yield from run(bodies[role], agent)
        check_awaited(agent, agent.wgmmas, f"role `{role.name}`", "end the role with `wgmma_wait(0)`")
        finished.append(agent)

    def step(agent: Agent) -> Running:
        others = [agent.block.agent(role, copy) for role in op.roles if role is not own for copy in range(role.copies)]
        known, finished = agent.release(), list[Agent]()
        for other in others:
            assert other.role is not None
            other.values, other.loop_nest, other.time = agent.values.copy(), agent.loop_nest, agent.time
            other.acquire(known)
            agent.launch.started.append(run_role(other, other.role, finished))
        if own:
            agent.role = own
            yield from run(bodies[own], agent)
            agent.role = None
            agent.values.update(zip(op.results, [agent.values[value] for value in own.body.results]))
        yield Waiting(agent.site(op), lambda: len(finished) == len(others), None)
        for other in others:
            agent.acquire(other.release())
            agent.time = max(agent.time, other.time)

    return step
