"""An mbarrier, and the two rules that make its behaviour the same under every schedule.

1. An arrival or a copy that counts towards phase n comes after phase n - 1 completes.
2. A wait for phase n comes before phase n + 1 can complete.

"Before" is happens-before, not the order in which the simulator ran them. A wait names only a parity, so it stands for
the earliest phase that could let it pass. A role that knows of two completed phases, 0 and 1, waits for phase 1 with
parity 1, which passes at once, and for phase 2 with parity 0. A new barrier has completed phase -1.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from tilewright.lang.diagnostics import Label, plural
from tilewright.lang.errors import SimulationError
from tilewright.simulator.agents import Agent, Block, Site
from tilewright.simulator.checks.clocks import Clock, Stamp, Timeline, covers, joined
from tilewright.simulator.checks.reports import block_name, label, op_name, sim_error


class Signal(NamedTuple):
    """An arrival, or the bytes of a copy."""

    site: Site
    stamps: tuple[Stamp, ...]
    """An agent whose clock covers all of these stamps knows that the barrier has received the signal."""
    clock: Clock
    time: float
    arrivals: int = 0
    expected: int = 0
    landed: int = 0


@dataclass(eq=False)
class Phase:
    number: int
    arrivals: int = 0
    expected: int = 0
    landed: int = 0
    signals: list[Signal] = field(default_factory=list)
    waits: dict[Agent, tuple[Site, Stamp]] = field(default_factory=dict)
    """Each role copy's last wait for this phase."""
    clock: Clock = field(default_factory=dict)
    time: float = 0.0


class Barrier(Timeline):
    """One mbarrier. As a timeline, it counts completed phases."""

    def __init__(self, name: str, count: int, block: Block) -> None:
        self.name, self.count, self.block = name, count, block
        self.before_last, self.last, self.current = Phase(-2), Phase(-1), Phase(0)
        self.last_copy: tuple[Site, Stamp] | None = None

    def __str__(self) -> str:
        return self.name

    def state(self) -> str:
        phase = self.current
        text = f"is in phase {phase.number}, with {phase.arrivals:,} of {plural(self.count, 'arrival')}"
        if phase.expected or phase.landed:
            text += f" and {phase.landed:,} of {phase.expected:,} expected bytes"
        return f"`{self}` of {block_name(self.block)} {text}"

    def receive(self, signal: Signal) -> None:
        launch, phase = self.block.launch, self.current
        if launch.checks:
            if self._known_phases(signal.site.agent.clock) < phase.number:
                self._report_early(signal)
            phase.signals.append(signal)
            phase.clock = joined(phase.clock, signal.clock)
        phase.arrivals += signal.arrivals
        phase.expected += signal.expected
        phase.landed += signal.landed
        phase.time = max(phase.time, signal.time)
        if phase.arrivals == self.count and phase.landed == phase.expected:
            self._complete()
        elif launch.checks and phase.arrivals > self.count:
            raise self._surplus_arrival(signal)
        elif launch.checks and phase.arrivals == self.count and phase.landed > phase.expected:
            raise self._surplus_bytes(phase, phase.signals)

    def begin_wait(self, site: Site, parity: int) -> Phase:
        """Checks a wait, and returns the phase that it waits for."""
        agent, launch = site.agent, self.block.launch
        if not launch.checks:
            return self.last if self.last.number % 2 == parity else self.current
        known = self._known_phases(agent.clock)
        number = known if known % 2 == parity else known - 1
        phase = next((x for x in (self.current, self.last, self.before_last) if x.number == number), None)
        if phase is None or (phase is self.before_last and not launch.deferred):
            raise self._overrun(site, number, self.last if phase else None)
        phase.waits[agent] = site, (agent.signals, agent.clock[agent.signals] + 1)
        return phase

    def _known_phases(self, clock: Clock) -> int:
        """How many phases are surely complete: those seen by a wait, and those whose every signal came earlier."""
        known = clock.get(self, 0)
        for phase in (self.last, self.before_last):
            if phase.number >= known and all(covers(clock, x) for signal in phase.signals for x in signal.stamps):
                return phase.number + 1
        return known

    def _complete(self) -> None:
        phase = self.current
        for site, stamp in self.last.waits.values():
            if not covers(phase.clock, stamp) and not self.block.launch.deferred:
                raise self._overrun(site, self.last.number, phase)
        phase.clock[self] = phase.number + 1
        self.before_last, self.last, self.current = self.last, phase, Phase(phase.number + 1)

    def _report_early(self, signal: Signal) -> None:
        last, site = self.last, signal.site
        unseen = [x for x in last.signals if not all(covers(site.agent.clock, stamp) for stamp in x.stamps)]
        if signal.landed and not self.current.arrivals and any(x.site.agent is site.agent for x in last.signals):
            raise self._surplus_bytes(last, [*last.signals, signal])
        name = op_name(site.op)
        message = f"this `{name}` may reach `{self}` before its phase {last.number} is complete"
        labels = [label(site, f"counts towards phase {last.number} or {last.number + 1}, by timing")]
        labels += [label(x.site, f"phase {last.number} needs this") for x in unseen[:3]]
        note = f"`{self}` completes a phase after {plural(self.count, 'arrival')} and its expected bytes"
        advice = (
            "if these belong to one phase, raise the barrier's `count`; if not, a wait that shows "
            f"phase {last.number} complete must come before line {site.line}"
        )
        self.block.launch.defer(sim_error("barrier", message, labels, notes=[note], help=advice))

    def _surplus_arrival(self, signal: Signal) -> SimulationError:
        phase = self.current
        message = f"`{self}` gets {phase.arrivals} arrivals in phase {phase.number}, but its count is {self.count}"
        labels = [label(signal.site, "one too many"), *signal_labels(phase.signals[:-1])]
        note = f"the phase is still open, as it expects {phase.expected:,} bytes and {phase.landed:,} have been copied"
        return sim_error("barrier", message, labels, notes=[note])

    def _surplus_bytes(self, phase: Phase, signals: list[Signal]) -> SimulationError:
        landed = sum(signal.landed for signal in signals)
        message = f"phase {phase.number} of `{self}` expects {phase.expected:,} bytes, but {landed:,} are copied"
        advice = "`expect` the bytes of every copy of the phase, and start the next phase's copies only after a wait"
        return sim_error("barrier", message, signal_labels(signals[::-1]), help=advice)

    def _overrun(self, site: Site, number: int, following: Phase | None) -> SimulationError:
        parity = number % 2
        meaning = f"waits for phase {number}" if number >= 0 else "passes at once while the barrier is new"
        message = f"phase {number + 1} of `{self}` can complete before this wait with parity {parity} has passed"
        labels = [label(site, meaning), *signal_labels(following.signals if following else [], number + 1)]
        note = f"parity {parity} would then mean phase {number + 2}, so timing decides if the wait passes or hangs"
        advice = (
            f"to wait for phase {number + 1}, use parity {1 - parity}: each barrier counts its own phases, from 0. "
            f"Otherwise make a signal of phase {number + 1} wait until this role is past line {site.line}"
        )
        return sim_error("barrier", message, labels, notes=[note], help=advice)


def signal_labels(signals: list[Signal], phase: int | None = None) -> list[Label]:
    def text(signal: Signal) -> str:
        if signal.landed:
            return f"copies {signal.landed:,} bytes"
        return f"expects {signal.expected:,} bytes" if signal.expected else "arrives"

    return [label(x.site, text(x) + ("" if phase is None else f" for phase {phase}")) for x in signals[:6]]
