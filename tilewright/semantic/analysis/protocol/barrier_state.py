"""The state of one mbarrier during partial evaluation, and the diagnostics for counts that do not add up."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field

from tilewright.lang.codes import Code
from tilewright.lang.diagnostics import Diagnostic, Label, plural
from tilewright.lang.records import record
from tilewright.semantic.analysis.protocol.signals import row_name
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Op, Value


class Undecided(Exception):
    """Partial evaluation cannot go further, so any error is left for the simulator to find."""


@record
class BarrierEvent:
    op: Op
    agent: Hashable
    path: Hashable
    """The size-dependent control flow around the event. Events with equal paths occur together at any size."""
    arrivals: int = 0
    expected: int = 0
    copied: int = 0


@dataclass(eq=False, repr=False)
class BarrierState:
    """One mbarrier. Copies complete as late as possible, at a wait, so that a phase counts all that were started."""

    row: Value
    phase: int = 0
    events: list[BarrierEvent] = field(default_factory=list)
    arrivals: int = 0
    expected: int = 0
    copied: int = 0

    @property
    def declaration(self) -> ops.MBarriers:
        assert isinstance(self.row.producer, ops.MBarriers)
        return self.row.producer

    def add(self, event: BarrierEvent) -> None:
        self.events.append(event)
        self.arrivals += event.arrivals
        self.expected += event.expected
        self.copied += event.copied
        if self.arrivals > self.declaration.count:
            raise Undecided
        if not self.expected:
            self.try_to_complete()

    def try_to_complete(self) -> bool:
        if self.arrivals < self.declaration.count or self.expected != self.copied:
            return False
        self.phase, self.events, self.arrivals, self.expected, self.copied = self.phase + 1, [], 0, 0, 0
        return True

    def surplus_bytes(self) -> Diagnostic | None:
        return self._wrong_bytes() if self.copied > self.expected else None

    def short_of_bytes(self, wait: ops.Wait) -> Diagnostic | None:
        return self._wrong_bytes(Label(wait.span, "so this would wait for ever")) if self.copied else None

    def _wrong_bytes(self, *consequence: Label) -> Diagnostic | None:
        sized = [event for event in self.events if event.expected or event.copied]
        # After the first phase, another role's bytes may be early or late because of some other error.
        blameable = self.phase == 0 or len({event.agent for event in sized}) == 1
        if self.arrivals < self.declaration.count or len({event.path for event in sized}) != 1 or not blameable:
            return None
        first = next((x for x in sized if x.expected), None) or next(x for x in self.events if x.arrivals)
        copies = Counter((event.op.span, event.copied) for event in sized if event.copied)
        related = [
            Label(span, f"copies {size:,} bytes" + (f", {times} times" if times > 1 else ""))
            for (span, size), times in copies.items()
        ]
        return Diagnostic(
            Code.EXPECTED_BYTES,
            f"`{row_name(self.row)}` expects {self.expected:,} bytes, but its copies bring {self.copied:,}",
            Label(first.op.span, f"expects {first.expected:,} bytes"),
            (*related[:6], *consequence),
            "expect the sum of `.bytes` over the buffers that the phase's copies fill, a peer's multicasts included",
        )

    def short_of_arrivals(self, wait: ops.Wait, all_arrived: bool) -> Diagnostic | None:
        count = self.declaration.count
        if self.phase or not all_arrived or not 0 < self.arrivals < count:
            return None
        arrivals = Counter(event.op.span for event in self.events if event.arrivals)
        related = [Label(span, plural(times, "arrival")) for span, times in arrivals.items()]
        return Diagnostic(
            Code.ARRIVAL_COUNT,
            f"`{row_name(self.row)}` needs {count:,} arrivals in a phase, but gets only {self.arrivals:,}",
            Label(self.declaration.span, f"its count is {count:,}"),
            (*related[:6], Label(wait.span, "so this would wait for ever")),
            f"each copy of a role arrives once, however many threads it has; did you mean `count={self.arrivals}`?",
        )
