"""The wording that all of the simulator's findings share."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from tilewright.lang.diagnostics import Label, excerpt
from tilewright.lang.errors import SimulationError
from tilewright.semantic.ir.core import Op
from tilewright.semantic.ir.ops import Arrive, Atomic
from tilewright.simulator.agents import Block, LoopNest, Site
from tilewright.simulator.checks.schedules import AgentId, AgentSchedule, Delay, Triple


def sim_error(
    kind: str, message: str, labels: Sequence[Label], *, notes: Iterable[str] = (), help: str | None = None
) -> SimulationError:
    lines = dict.fromkeys(each.span.in_user_code().line for each in labels)
    return SimulationError(kind, f"error[{kind}]: {message}\n{excerpt(labels, notes, help)}", lines)


def label(site: Site, text: str) -> Label:
    """Says what happened at a site, who did it and in which iteration."""
    counters = _describe_iteration(site.loop_nest)
    return Label(site.op.span, f"{text}: {who(site)}" + (f", at {', '.join(counters)}" if counters else ""))


def with_schedule(error: SimulationError, schedule: AgentSchedule, grid: Triple, has_orders: bool) -> SimulationError:
    """Adds to an error the schedule under which it happens."""
    if schedule.delays:
        late, *later = (_delay_text(delay, grid) for delay in {x.op: x for x in schedule.delays}.values())
        when = ", and ".join([f"{late} runs late", *(f"{text} later still" for text in later)])
        when += ", so that a loop that polls for it gives up" if schedule.impatient else ""
    elif schedule.stale:
        when = "an `atomic_load` returns an old value, as it may until something orders it after the write"
    else:
        when = f"{_block_at(schedule.first, grid) if schedule.first else 'the last block'} starts first"
    text = f"{error}\n\nThis happens when {when}."
    if error.kind == "race" and has_orders:
        text += " An acquire comes after a release only if it reads what that wrote, so test the value that it returns."
    return SimulationError(error.kind, text, error.lines)


def untried_order(loop: Op) -> str:
    message = "the simulator could not try the order in which this loop gives up, so a race after it may go unreported"
    advice = "simulate with a small limit, or let the loop do nothing but poll and count in equal steps"
    return f"{message}\n{excerpt([Label(loop.span, 'still polls when a late atomic has to run')], help=advice)}"


def _delay_text(delay: Delay, grid: Triple) -> str:
    whose = f" of {_agent_name(next(iter(delay.agents)), grid)}" if delay.agents and len(delay.agents) == 1 else ""
    return f"the `{op_name(delay.op)}`{whose} on line {delay.op.span.in_user_code().line}"


def who(site: Site) -> str:
    return _agent_name(site.agent.id._replace(role=site.role), site.agent.launch.grid)


def _agent_name(agent: AgentId, grid: Triple) -> str:
    block = _block_at(agent.position, grid)
    if agent.role is None:
        return block
    return f"role `{agent.role.name}`{f' (copy {agent.copy})' if agent.role.copies > 1 else ''} of {block}"


def block_name(block: Block) -> str:
    return _block_at(block.position, block.launch.grid)


def _block_at(position: Triple, grid: Triple) -> str:
    return f"block {position[0] if grid[1:] == (1, 1) else position}"


def op_name(op: Op) -> str:
    """The op's name as the user spells it."""
    if isinstance(op, Atomic):
        return f"atomic_{op.kind.spelling}"
    return "expect" if isinstance(op, Arrive) and op.expected else op.name


def _describe_iteration(loop_nest: LoopNest) -> list[str]:
    if loop_nest is None:
        return []
    outer, loop, counter = loop_nest
    name = loop.counter.name
    unnamed = f"iteration {counter} of the loop on line {loop.span.in_user_code().line}"
    return [*_describe_iteration(outer), f"{name} = {counter}" if name and loop.stop else unnamed]
