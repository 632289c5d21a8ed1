"""What a tuning run found."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from tilewright.runtime.tuning.timing import duration
from tilewright.semantic.checker.definitions import Candidate


def format_candidate(candidate: Candidate) -> str:
    return ", ".join(f"{name}={value}" for name, value in candidate.items()) or "the defaults"


@dataclass(frozen=True)
class Tuning:
    """What `kernel.tune` returns. Printing it gives a table."""

    times: list[tuple[Candidate, float]]
    """Each candidate that ran and its median time in seconds, fastest first."""
    dropped: list[tuple[Candidate, str]]
    """Each candidate that could not run, and the reason."""
    path: Path | None
    """Where the winner is stored."""

    @property
    def winner(self) -> Candidate:
        return self.times[0][0]

    def __str__(self) -> str:
        lines = [f"{duration(seconds):>10}  {format_candidate(candidate)}" for candidate, seconds in self.times]
        lines += [f"{'dropped':>10}  {format_candidate(candidate)}: {reason}" for candidate, reason in self.dropped]
        stored = f", stored in {self.path}" if self.path else ""
        return "\n".join([*lines, f"the winner is {format_candidate(self.winner)}{stored}"])
