"""One barrier's account of arrivals and bytes during a rehearsal, and the diagnostics for one that does not balance."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field

from tilewright.lang.codes import Code
from tilewright.lang.diagnostics import Diagnostic, Label, plural
from tilewright.semantic.analysis.protocol.signals import row_name
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Op, Value


class Undecided(Exception):
    """The rest is for the simulator to judge."""


@dataclass(frozen=True)
class BarrierEvent:
    op: Op
    player: Hashable
    path: Hashable
    """Equal for two entries that come together whatever the sizes are."""
    arrivals: int = 0
    expected: int = 0
    copied: int = 0


@dataclass(eq=False)
class Ledger:
    """Copies land as late as they can, when someone waits, so that a phase is charged with all that were started."""

    row: Value
    index: int
    phase: int = 0
    entries: list[BarrierEvent] = field(default_factory=list)
    arrivals: int = 0
    expected: int = 0
    copied: int = 0

    @property
    def declaration(self) -> ops.MBarriers:
        assert isinstance(self.row.producer, ops.MBarriers)
        return self.row.producer

    def add(self, entry: BarrierEvent) -> None:
        self.entries.append(entry)
        self.arrivals += entry.arrivals
        self.expected += entry.expected
        self.copied += entry.copied
        if self.arrivals > self.declaration.count:
            raise Undecided
        if not self.expected:
            self.try_to_complete()

    def try_to_complete(self) -> bool:
        if self.arrivals < self.declaration.count or self.expected != self.copied:
            return False
        self.phase, self.entries, self.arrivals, self.expected, self.copied = self.phase + 1, [], 0, 0, 0
        return True

    def surplus_bytes(self) -> Diagnostic | None:
        return self._wrong_bytes() if self.copied > self.expected else None

    def short_of_bytes(self, wait: ops.Wait) -> Diagnostic | None:
        return self._wrong_bytes(Label(wait.span, "so this would wait for ever")) if self.copied else None

    def _wrong_bytes(self, *consequence: Label) -> Diagnostic | None:
        sized = [entry for entry in self.entries if entry.expected or entry.copied]
        # After the first phase, another player's share may be early or late because of some other fault.
        blameable = self.phase == 0 or len({entry.player for entry in sized}) == 1
        if self.arrivals < self.declaration.count or len({entry.path for entry in sized}) != 1 or not blameable:
            return None
        first = next((x for x in sized if x.expected), None) or next(x for x in self.entries if x.arrivals)
        copies = Counter((entry.op.span, entry.copied) for entry in sized if entry.copied)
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

    def short_of_arrivals(self, wait: ops.Wait, all_came: bool) -> Diagnostic | None:
        count = self.declaration.count
        if self.phase or not all_came or not 0 < self.arrivals < count:
            return None
        arrivals = Counter(entry.op.span for entry in self.entries if entry.arrivals)
        related = [Label(span, plural(times, "arrival")) for span, times in arrivals.items()]
        return Diagnostic(
            Code.ARRIVAL_COUNT,
            f"`{row_name(self.row)}` needs {count:,} arrivals in a phase, but gets only {self.arrivals:,}",
            Label(self.declaration.span, f"its count is {count:,}"),
            (*related[:6], Label(wait.span, "so this would wait for ever")),
            f"each copy of a role arrives once, however many threads it has; did you mean `count={self.arrivals}`?",
        )
