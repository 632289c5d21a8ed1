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
from tilewright.simulator.checks.reports import fault, label, op_name
from tilewright.simulator.checks.spins import Steering, steering_of
from tilewright.simulator.memory import Buffer, name_of
from tilewright.simulator.steps import Step, prepare, prepare_region, run

_LONGEST_LOOK_BACK = 256
"""A loop that has read so many different things is taken for a poll all the same."""


@prepare.register
def _if(op: ops.If) -> Step:
    branches = [(prepare_region(region), region.results) for region in (op.otherwise, op.then)]

    def step(agent: Agent) -> Running:
        values = agent.values
        steps, results = branches[values[op.condition]]
        yield from run(steps, agent)
        values.update(zip(op.results, [values[value] for value in results]))

    return step


def _progress(agent: Agent, steering: Steering) -> list[object]:
    """Equal before and after a trip that got the loop nowhere."""
    state: list[object] = [np.asarray(agent.values[value]).tobytes() for value in steering.carried]
    for value in steering.memories:
        memory = agent.values.get(value)
        if isinstance(memory, Buffer):
            state += [memory.in_block(block).storage.changes for block in agent.block.cluster.blocks]
        elif memory is not None:
            state.append(memory.storage.changes)
    return state


class _PollWatch:
    """Looks at each iteration of one execution of a loop that memory can end, and that may also count to a limit."""

    def __init__(self, agent: Agent, loop: ops.Loop, steering: Steering, touched: Steering) -> None:
        self._agent, self._loop, self._steering, self._touched = agent, loop, steering, touched
        self._has_atomics = any(isinstance(op, ops.Atomic) for op in steering.reads)
        self._before: list[object] = []
        self._seen: set[tuple[bytes, ...]] = set()

    def start_iteration(self) -> None:
        self._before = _progress(self._agent, self._touched)

    def end_iteration(self, is_spin: bool) -> Repeats | None:
        agent, loop, values = self._agent, self._loop, self._agent.values
        if is_spin:
            return None
        unchanged = self._has_atomics and self._before == _progress(agent, self._touched)
        if unchanged and (repeats := repeats_of(loop, values)):
            agent.launch.slow_polls.pop((agent, loop), None)
            return repeats
        if agent.launch.may_delay:
            # A look-back reads something new each time. A loop that reads the same again and goes on is counting.
            inputs = (x for op in self._steering.reads for x in (*op.operands, *op.results) if isinstance(x.type, Tile))
            found = tuple(np.asarray(values[value]).tobytes() for value in inputs if value in values)
            if found in self._seen or len(self._seen) > _LONGEST_LOOK_BACK:
                agent.launch.slow_polls[agent, loop] = None
            self._seen.add(found)
        return None


@prepare.register
def _loop(op: ops.Loop) -> Step:
    steps, (counter, *carried), (leave, *following) = prepare_region(op.body), op.body.arguments, op.body.results
    steering = steering_of(op) if op.stop is None or constant_of(leave) is None else Steering((), ())
    watched = " or ".join(f"`{name_of(memory)}`" for memory in steering.memories)
    reason = f"spins until {watched} changes" if watched else "never leaves this loop"
    writable = (not isinstance(memory.type, Tensor) or memory.type.mutable for memory in steering.memories)
    may_poll = bool(op.stop or steering.carried) and any(writable)
    effects = (effect for inner in op.body.walk() for effect in effects_of(inner)) if may_poll else ()
    touched = Steering((), tuple(dict.fromkeys(root_buffer(effect.view.memory) for effect in effects)))

    def step(agent: Agent) -> Running:
        values, launch, outer, idle, before = agent.values, agent.launch, agent.trips, agent.idle, None
        index, stride, stop = values[op.start], values[op.step], None if op.stop is None else values[op.stop]
        current, repeats = [values[value] for value in op.initial], None
        watch = _PollWatch(agent, op, steering, touched) if may_poll else None
        while stop is None or (stop - index) * stride > 0:
            values[counter], agent.trips, is_spin = index, (outer, op, index), False
            values.update(zip(carried, current))
            if stop is None:
                now = _progress(agent, steering)
                is_spin, before = now == before, now
            if is_spin or (repeats and not idle):
                agent.idle = Spinning(agent.site(op), reason, may_give_up=not is_spin)
            else:
                agent.idle = idle
            timeouts = launch.timeouts
            if stop is None or steering.memories:
                yield agent.idle
            # Inside a spin, a poll gives up at once: the spin will come back to it.
            if repeats and not is_spin and (idle or launch.timeouts != timeouts):
                skipped, index = repeats.count, index + repeats.count * stride
                current = [x + skipped * each if each else x for x, each in zip(current, repeats.strides)]
                values.update(zip((counter, *carried), (index, *current)))
                agent.trips, agent.idle = (outer, op, index), idle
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
        agent.trips, agent.idle = outer, idle
        values.update(zip(op.results, current))

    return step


def check_awaited(agent: Agent, queue: Queue, leaver: str, advice: str) -> None:
    """Raises unless the agent knows that everything in the queue has ended."""
    if agent.launch.checks and queue.last and not covers(agent.clock, (queue, queue.issued)):
        message = f"{leaver} ends while a `{op_name(queue.last.op)}` may still be in flight"
        raise fault("barrier", message, [label(queue.last, "nothing waits for this")], help=advice)


@prepare.register
def _specialize(op: ops.Specialize) -> Step:
    bodies, own = {role: prepare_region(role.body) for role in op.roles}, op.own_role

    def play(agent: Agent, role: ops.Role, finished: list[Agent]) -> Running:
        yield from run(bodies[role], agent)
        check_awaited(agent, agent.products, f"role `{role.name}`", "end the role with `wgmma_wait(0)`")
        finished.append(agent)

    def step(agent: Agent) -> Running:
        others = [agent.block.agent(role, copy) for role in op.roles if role is not own for copy in range(role.copies)]
        known, finished = agent.release(), list[Agent]()
        for other in others:
            assert other.role is not None
            other.values, other.trips, other.time = agent.values.copy(), agent.trips, agent.time
            other.acquire(known)
            agent.launch.started.append(play(other, other.role, finished))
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
