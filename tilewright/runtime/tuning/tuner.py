"""One tuning run: plan each candidate, compile them, check that they agree, and time them."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from tilewright.lang.errors import CompileError, LaunchError
from tilewright.runtime.calls.arguments import Call, Header
from tilewright.runtime.calls.plans import Plan
from tilewright.runtime.devices.gpu.device import Device
from tilewright.runtime.devices.gpu.streams import current_streams
from tilewright.runtime.devices.launching import new_launch
from tilewright.runtime.tuning.comparison import difference
from tilewright.runtime.tuning.progress import progress
from tilewright.runtime.tuning.reports import format_candidate
from tilewright.runtime.tuning.scratch import Scratch
from tilewright.runtime.tuning.timing import FLUSH_BYTES, device_seconds
from tilewright.runtime.tuning.workers import compile_ahead
from tilewright.semantic.checker.definitions import Candidate

_ROUNDS, _REPEATS = 3, 5
"""The candidates are timed round-robin, so that a drift in the clock frequency affects them all equally."""


@dataclass
class _Trial:
    candidate: Candidate
    plan: Plan
    run: Callable[[], object] = field(init=False)
    seconds: list[float] = field(default_factory=list)


class Tuner:
    def __init__(self, name: str, header: Header, device: Device, plan: Callable[[Call], Plan]) -> None:
        self._name, self._header, self._device, self._plan = name, header, device, plan
        self._trials: list[_Trial] = []
        self.dropped: list[tuple[Candidate, str]] = []

    def run(self, call: Call, candidates: Sequence[Candidate]) -> list[tuple[Candidate, float]]:
        """Returns each candidate that ran with its median time in seconds, fastest first."""
        with progress(f"checking `{self._name}`", len(candidates)) as advance:
            for candidate in candidates:
                with self._trying(candidate):
                    self._trials.append(_Trial(candidate, self._plan(call.with_statics(candidate))))
                advance()
        self._check_any_left()
        if all(trial.plan.is_empty for trial in self._trials):
            raise LaunchError(f"`{self._name}` has an empty grid for these arguments, so there is nothing to time")
        streams = current_streams(self._device, call.libraries.values())
        with self._device.current():
            if any(map(self._device.is_capturing, streams)):
                raise LaunchError(
                    f"`{self._name}` cannot be tuned while a CUDA graph is being captured; tune it before"
                )
        builds = [trial.plan.instance.build(trial.plan.specialization) for trial in self._trials]
        with progress(f"compiling `{self._name}`", sum(not build.is_cached for build in builds)) as advance:
            compile_ahead(builds, advance)
        for stream in streams:  # The tensors are all copied in the first one's stream.
            self._device.wait(stream)
        with self._device.current():
            scratch = Scratch(call, self._trials[0].plan, self._device)
            self._check_results(scratch)
            self._check_any_left()
            self._time(scratch)
        return sorted(((x.candidate, statistics.median(x.seconds)) for x in self._trials), key=lambda pair: pair[1])

    @contextmanager
    def _trying(self, candidate: Candidate) -> Iterator[None]:
        """Drops the candidate if the block raises a compile or launch error."""
        try:
            yield
        except (CompileError, LaunchError) as error:
            reason = error.diagnostics[0].message if isinstance(error, CompileError) else str(error).partition("\n")[0]
            self.dropped.append((candidate, reason))
            self._trials = [trial for trial in self._trials if trial.candidate is not candidate]

    def _check_any_left(self) -> None:
        if not self._trials:
            reasons = "".join(f"\n  {format_candidate(candidate)}: {reason}" for candidate, reason in self.dropped)
            raise LaunchError(f"no candidate of `{self._name}` can run with these arguments:{reasons}")

    def _check_results(self, scratch: Scratch) -> None:
        call = self._header.classify((), scratch.values)
        first: tuple[Candidate, dict[str, np.ndarray]] | None = None
        with progress(f"comparing `{self._name}`", len(self._trials)) as advance:
            for trial in list(self._trials):
                scratch.reset()
                with self._trying(trial.candidate):
                    plan = self._plan(call.with_statics(trial.candidate))
                    launch = new_launch(plan, self._device, call, private=plan.written)
                    trial.run = partial(launch.run, *call.values.values(), *(x.address for x in call.tensors.values()))
                    trial.run()
                try:
                    outputs = scratch.outputs()
                except LaunchError as error:  # The GPU's context is lost, so no other candidate can run.
                    raise LaunchError(
                        f"`{self._name}` faulted with {format_candidate(trial.candidate)}: {error}"
                    ) from None
                if any(trial is kept for kept in self._trials):
                    first = first or (trial.candidate, outputs)
                    self._compare(call, *first, trial.candidate, outputs)
                advance()

    def _compare(
        self, call: Call, one: Candidate, wanted: dict[str, np.ndarray], other: Candidate, found: dict[str, np.ndarray]
    ) -> None:
        for name in wanted:
            if where := difference(wanted[name], found[name], [x.dtype for x in call.tensors.values()]):
                raise LaunchError(
                    f"two candidates of `{self._name}` disagree, so no winner is stored: "
                    f"with ({format_candidate(one)}) and ({format_candidate(other)}), `{name}` {where}; "
                    "`.simulate` finds races and reads of uninitialized memory"
                )

    def _time(self, scratch: Scratch) -> None:
        flush, flush_address = scratch.allocate(FLUSH_BYTES)
        with progress(f"timing `{self._name}`", _ROUNDS * len(self._trials)) as advance:
            for trial in self._trials * _ROUNDS:
                trial.seconds += device_seconds(
                    trial.run, _REPEATS, self._device, flush_address, scratch.stream, scratch.reset
                )
                advance()
        del flush
