"""Runs many random kernels against their references.

    python tests/fuzz/run.py --generator loops --backend gpu --count 1000 --jobs 16 --seconds 190 --out failures

`ops` writes kernels of every op, `loops` writes plain loops of loads and `dot`s, for the rewrites, `softmax` writes
those whose scale folds into an exponent, `scales` those with block scales, `neighbours` those whose blocks may take two
tiles at once, `schedules` writes random data-flow graphs, for the loop scheduler, and `gradients` writes kernels to
differentiate. In the tally, `mismatch` is a wrong value, `refused` is a compile error, and `given up` is one that a
fallback hid.

Each worker is a process of its own. One that dies, hangs or fails on the GPU, where a fault spoils the CUDA context, is
replaced, and the run goes on.
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
from collections import Counter
from multiprocessing.connection import wait
from pathlib import Path

sys.path[:1] = [str(folder) for folder in Path(__file__).resolve().parents[1:3]]
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")

from fuzz import gradients_trials, trials  # noqa: E402
from fuzz.coverage import REWRITES, rewrites_of  # noqa: E402
from fuzz.gradients import gradient_kernel  # noqa: E402
from fuzz.trials import BACKENDS, OK, Outcome  # noqa: E402

GENERATORS = [*trials.GENERATORS, "gradients"]

_HARMLESS = (OK, "mismatch", "refused", "given up")
"""The outcomes that leave a CUDA context usable."""


def seeds_of(options):
    return range(options.start, options.start + options.count)


def trials_of(options):
    return gradients_trials if options.generator == "gradients" else trials


def kernel_of(seed, options):
    if options.generator == "gradients":
        return gradient_kernel(seed)
    return trials.kernel_for(options.generator, seed, options.backend, options.target)


def serve(connection, options):
    while True:
        connection.send(trials_of(options).attempt(kernel_of(connection.recv(), options), options.backend))


class Worker:
    def __init__(self, options):
        self.connection, theirs = multiprocessing.Pipe()
        self.process = multiprocessing.get_context("spawn").Process(target=serve, args=(theirs, options), daemon=True)
        self.process.start()
        theirs.close()

    def give(self, seed):
        self.seed, self.since = seed, time.monotonic()
        self.connection.send(seed)

    def outcome(self, patience):
        """None while it is still at work."""
        if not self.connection.poll():
            return Outcome("hung", f"no answer in {patience} s") if time.monotonic() > self.since + patience else None
        try:
            return self.connection.recv()
        except (EOFError, OSError):
            self.process.join(1)
            return Outcome("died", f"exit status {self.process.exitcode}")

    def stop(self):
        self.process.kill()
        self.process.join(5)


def outcomes(options):
    seeds, deadline = list(reversed(seeds_of(options))), time.monotonic() + options.seconds
    busy = [Worker(options) for _ in range(min(options.jobs, len(seeds)))]
    for worker in busy:
        worker.give(seeds.pop())
    while busy:
        wait([worker.connection for worker in busy], timeout=min(1, options.patience))
        for worker in busy[:]:
            if (outcome := worker.outcome(options.patience)) is None:
                continue
            yield worker.seed, outcome
            busy.remove(worker)
            more, unharmed = seeds and time.monotonic() < deadline, outcome.kind.startswith(_HARMLESS)
            if not more or outcome.kind in ("hung", "died") or (options.backend == "gpu" and not unharmed):
                worker.stop()
                worker = Worker(options) if more else None
            if worker:
                worker.give(seeds.pop())
                busy.append(worker)


def parse():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--generator", choices=GENERATORS, default="ops")
    parser.add_argument("--backend", choices=BACKENDS, default="simulator")
    parser.add_argument("--target", help="one target for all the kernels, such as gfx942; `gradients` has none")
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no kernel after this long")
    parser.add_argument("--patience", type=float, default=90, help="the seconds after which a kernel counts as hung")
    parser.add_argument("--out", type=Path, help="a folder for the failing sources and their reports")
    parser.add_argument("--shrink", type=int, metavar="SEED", help="instead, print one failing kernel, cut down")
    parser.add_argument(
        "--reaching",
        choices=[*REWRITES, *gradients_trials.Strategy.__members__],
        metavar="REWRITE",
        help="instead, list the seeds that reach it",
    )
    return parser.parse_args()


def main(options):
    own = trials_of(options)
    if options.shrink is not None:
        kernel = own.shrunk(kernel_of(options.shrink, options), options.backend)
        outcome = own.attempt(kernel, options.backend)
        print(own.report(kernel, outcome))
        return outcome.kind != OK
    if options.reaching:
        reached = rewrites_of if own is trials else own.strategies_of
        print([seed for seed in seeds_of(options) if options.reaching in reached(kernel_of(seed, options))])
        return False
    tally, started = Counter(), time.monotonic()
    for seed, outcome in outcomes(options):
        tally[outcome.kind] += 1
        if outcome.kind != OK:
            print(f"seed {seed}: {outcome.kind}: {outcome.message}", flush=True)
            if options.out:
                options.out.mkdir(parents=True, exist_ok=True)
                kernel = kernel_of(seed, options)
                (options.out / f"{seed}.tile").write_text(kernel.source)
                (options.out / f"{seed}.txt").write_text(own.report(kernel, outcome))
    print(f"{tally.total()} kernels on the {options.backend} in {time.monotonic() - started:.0f} s")
    for kind, count in tally.most_common():
        print(f"{count:6}  {kind}")
    if left := seeds_of(options)[tally.total() :]:
        print(f"time ran out; go on with --start {left.start} --count {len(left)}")
    return tally[OK] != options.count


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TILEWRIGHT_CACHE"] = cache
        sys.exit(int(main(parse())))
