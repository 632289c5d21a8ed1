"""The way that every workload is checked and timed."""

import statistics
import time
import warnings
from collections.abc import Mapping
from contextlib import suppress

import torch
from results import Measurement, Problem, Verdict
from workload import Call, Workload

import tilewright as tw

ROUNDS, _REPEATS = 9, 5
_CYCLES_PER_SECOND = 2e9
_LEAST_LEAD_CYCLES, _MOST_LEAD_CYCLES = 4_000_000, 15_000_000


def measure(workload: Workload, rounds: int = ROUNDS) -> Measurement:
    """Times the calls that run and are right, and says what is the matter with the others."""
    calls, problems, notes = {**workload.ours, **workload.peers}, {}, []
    assert len(calls) == len(workload.ours) + len(workload.peers), "one of our calls has the name of a peer"
    for name, call in calls.items():
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always", tw.CompileWarning)
            if problem := _problem_with(workload, name, call):
                problems[name] = problem
        notes += [f"{name} warns: {_summary(x.message)}" for x in warned if x.category is tw.CompileWarning]
        try:
            torch.cuda.synchronize()
        except RuntimeError as fault:  # Nothing more can run in this process.
            raise RuntimeError(f"{workload.name}: {name} faulted on the device: {_summary(fault)}") from fault
    seconds = device_seconds({name: call for name, call in calls.items() if name not in problems}, rounds)
    head = workload.name, workload.work, workload.unit, workload.choices_of
    return Measurement(*head, tuple(workload.ours), tuple(workload.peers), seconds, problems, tuple(notes))


def compile_calls(workload: Workload) -> None:
    """Fills the compilers' caches. What fails here fails again in `measure`, which reports it."""
    for call in (*workload.ours.values(), *workload.peers.values()):
        with suppress(Exception), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            call()
    torch.cuda.synchronize()


def _problem_with(workload: Workload, name: str, call: Call) -> Problem | None:
    try:
        if name in workload.ours or workload.checks_peers:
            workload.check(call)
        else:
            call()
    except Exception as failure:
        if isinstance(failure, ModuleNotFoundError) and name in workload.peers:
            return Problem(Verdict.MISSING, str(failure))
        return Problem(Verdict.FAILED, f"{type(failure).__name__}: {_summary(failure)}")
    return None


def _summary(message: object) -> str:
    return " ".join(str(message).split())[:300]


def device_seconds(calls: Mapping[str, Call], rounds: int = ROUNDS) -> dict[str, float]:
    """The median device time of each call, from a cold L2. The calls take turns, so that clock drift hits all alike."""
    flush = torch.empty(256 << 20, dtype=torch.int8, device="cuda")
    times: dict[str, list[float]] = {name: [] for name in calls}
    # The device waits while the host queues a round's calls, so that launch cost stays out. Some peers launch slowly.
    queueing_seconds = _REPEATS * max(map(host_seconds, calls.values()), default=0)
    lead_cycles = min(max(int(3 * queueing_seconds * _CYCLES_PER_SECOND), _LEAST_LEAD_CYCLES), _MOST_LEAD_CYCLES)
    for _ in range(rounds):
        for name, call in calls.items():
            events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(_REPEATS)]
            torch.cuda._sleep(lead_cycles)
            for start, end in events:
                flush.zero_()
                start.record()
                call()
                end.record()
            torch.cuda.synchronize()
            times[name] += [start.elapsed_time(end) / 1e3 for start, end in events]
    return {name: statistics.median(spent) for name, spent in times.items()}


def host_seconds(call: Call, repeats: int = 1) -> float:
    """What one call costs the host, which does not wait for the device."""
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    spent = time.perf_counter() - start
    torch.cuda.synchronize()
    return spent / repeats
