"""What was measured, as plain data that can leave its process, and its rows in a Markdown table."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum

HEADER = "| Workload | Kernel | Unit | Tilewright | Ratio to the best peer | Peers |\n|---|---|---|---:|---:|---|"


class Verdict(Enum):
    FAILED = "failed"
    """The call raised an error, or gave a wrong result."""
    MISSING = "not installed"


@dataclass(frozen=True)
class Problem:
    verdict: Verdict
    detail: str


@dataclass(frozen=True)
class Measurement:
    """The first fields are those of the `Workload`. Each call is in either `seconds` or `problems`."""

    name: str
    work: float | None
    unit: str
    choices_of: str | None
    ours: tuple[str, ...]
    peers: tuple[str, ...]
    seconds: dict[str, float]
    problems: dict[str, Problem]
    notes: tuple[str, ...]

    @property
    def has_failure(self) -> bool:
        return any(problem.verdict is Verdict.FAILED for problem in self.problems.values())

    def ranked(self, names: Sequence[str]) -> list[str]:
        """The fastest first, and those with no time last."""
        return sorted(names, key=lambda name: self.seconds.get(name, float("inf")))

    def ratio(self, ours: str | None = None, peer: str | None = None) -> float | None:
        """The peer's time over ours. By default each is the fastest."""
        ours, peer = ours or self.ranked(self.ours)[0], peer or self.ranked(self.peers)[0]
        return self.seconds[peer] / self.seconds[ours] if {ours, peer} <= self.seconds.keys() else None

    def figure(self, name: str) -> str:
        if name in self.problems:
            return self.problems[name].verdict.value
        return f"{1e6 * self.seconds[name] if self.work is None else self.work / self.seconds[name]:.0f}"

    def rows(self, every_choice: bool) -> Iterator[str]:
        peers = ", ".join(f"{peer} {self.figure(peer)}" for peer in self.ranked(self.peers))
        for name in self.ranked(self.ours)[: None if every_choice else 1] if self.choices_of else self.ours:
            kernel, ratio = f"`{self.choices_of}` {name}" if self.choices_of else f"`{name}`", self.ratio(name)
            yield row(self.name, kernel, self.unit, self.figure(name), f"{ratio:.3f}" if ratio else "", peers)

    def remarks(self) -> list[str]:
        problems = [f"{name} {x.verdict.value}: {x.detail}" for name, x in self.problems.items()]
        return [f"{self.name}: {text}" for text in (*problems, *self.notes)]


@dataclass(frozen=True)
class Mean:
    """A row for the geometric mean of the ratios in a suite."""

    of: str
    kernel: str
    peer: str | None = None
    """By default the best for each workload."""

    def rows(self, measurements: Sequence[Measurement | None]) -> Iterator[str]:
        """None is a workload that was lost. The row says so if it leaves out a workload or a peer."""
        ratios = [ratio for found in measurements if found and (ratio := found.ratio(peer=self.peer))]
        if not ratios:
            return
        count = f"{len(ratios)}" if len(ratios) == len(measurements) else f"only {len(ratios)} of {len(measurements)}"
        peers = f"{self.peer or 'the best for each'}, and the least is {min(ratios):.3f}"
        absent = sum(peer in found.problems for found in measurements if found for peer in found.peers)
        if absent and not self.peer:
            peers += f"; peers with no time: {absent}"
        mean = f"{statistics.geometric_mean(ratios):.3f}"
        yield row(f"geometric mean of {count} {self.of}", self.kernel, "", "", mean, peers)


def row(*cells: str) -> str:
    return "|" + "".join(f" {cell} |" if cell else " |" for cell in cells)
