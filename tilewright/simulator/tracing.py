"""The roles' timeline, as events of the Chrome trace format.

Time is logical. Each memory op or signal takes one unit to issue, asynchronous work takes `_LATENCY` units more, and a
wait lasts until what it waits for has ended. So the picture shows what overlaps and who waits for whom, not speed.
"""

from __future__ import annotations

from tilewright.semantic.ir.core import Op
from tilewright.simulator.agents import Agent, Block, Queue, Site
from tilewright.simulator.checks.reports import block_name, op_name

_LATENCY = 8.0


def executed(site: Site, detail: object = "", until: float = 0.0) -> None:
    """Records an op on the role copy's own track. It lasts at least until the time `until`."""
    agent = site.agent
    if agent.launch.trace is not None:
        start, agent.time = agent.time, max(agent.time + 1, until)
        event = _event(site, f"{op_name(site.op)} {detail}".strip(), start)
        agent.launch.trace.append({**event, "ph": "X", "dur": agent.time - start})


def issued(site: Site, queue: Queue | None, detail: object = "") -> float:
    """Records asynchronous work, which gets a bar of its own until it ends. Returns the time of its end."""
    trace = site.agent.launch.trace
    if trace is None:
        return 0.0
    executed(site, detail)
    start = site.agent.time
    end = max([start, *(queue.times[-1:] if queue else ())]) + _LATENCY
    if queue:
        queue.times.append(end)
    flight = {**_event(site, f"{op_name(site.op)} in flight", start), "cat": "async", "id": len(trace)}
    trace += [{**flight, "ph": "b"}, {**flight, "ph": "e", "ts": end}]
    return end


def awaited(agent: Agent, op: Op, queue: Queue, finished: int) -> None:
    if agent.launch.trace is not None:
        executed(agent.site(op), until=queue.times[finished - 1] if finished > 0 else 0.0)


def name_tracks(block: Block) -> None:
    if block.launch.trace is None:
        return
    names = [("process_name", 0, block_name(block))]
    for track, (role, copy) in enumerate(block.agents):
        names.append(("thread_name", track, f"{role.name} {copy}" if role else _own_name(block)))
    block.launch.trace += [
        {"name": kind, "ph": "M", "pid": _number(block), "tid": track, "ts": 0, "args": {"name": name}}
        for kind, track, name in names
    ]


def _own_name(block: Block) -> str:
    ops = block.launch.program.body.walk()
    roles = [role.name for op in ops if (role := getattr(op, "own_role", None))]
    return ", ".join(dict.fromkeys(roles)) or "kernel"


def _event(site: Site, name: str, time: float) -> dict:
    block = site.agent.block
    track = list(block.agents.values()).index(site.agent)
    return {"name": name, "cat": "op", "pid": _number(block), "tid": track, "ts": time, "args": {"line": site.line}}


def _number(block: Block) -> int:
    (x, y, z), (width, height, _) = block.position, block.launch.grid
    return x + width * (y + height * z)
