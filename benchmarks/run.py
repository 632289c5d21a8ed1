"""Times kernels beside their peers, and prints Markdown tables. Needs a Hopper GPU, torch and Triton.

    python benchmarks/run.py [SUITE...]                # with no names, all of them
    python benchmarks/run.py applications --all        # every tile choice of every application kernel
    python benchmarks/run.py w4a16 plain --cache DIR   # keeps what it compiles for the next run
    python benchmarks/run.py matmul-sweep --help       # a sweep, `llama` or the profiler, which take their own options

The exit status is 1 if a call fails or is wrong, or if a workload hangs or crashes.
"""

import argparse
import gc
import importlib
import os
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from results import HEADER, Mean, Measurement, row
from workers import Lost, isolated

HERE = Path(__file__).parent
APPLICATIONS = sorted(path.stem for path in (HERE / "applications").glob("[!_]*.py"))
MODELS = [f"models-{family}" for family in ("matmul", "softmax", "norms", "forward", "backward")]
MODULES = {
    "example_workloads": ("matmul", "add", "transpose", "softmax", "matmul-shapes"),
    "plain_workloads": ("plain", "plain-small-tiles", "plain-attention"),
    "library_workloads": ("library", "fp8", "sum", "norms"),
    "attention_workloads": ("attention-forward", "attention-backward", "decode"),
    "model_workloads": tuple(MODELS),
    "ampere_workloads": ("ampere",),
    "expr_workloads": ("expr",),
    "gradient_workloads": ("gradients",),
    "overlap_workloads": ("overlap",),
    "other_workloads": ("other-examples",),
    **{f"applications.{name}": (name,) for name in APPLICATIONS},
}
"""Each has `SUITES`, with these names. Only workers import them, since this process must not start CUDA."""
MODULE_OF = {suite: module for module, suites in MODULES.items() for suite in suites}
GROUPS = {"applications": APPLICATIONS, "models": MODELS}
MEANS = {
    "plain-attention": Mean("forward shapes", "`attention`", "cuDNN"),
    "library": Mean("bf16 shapes", "`library.matmul`", "cuBLAS"),
    "attention-forward": Mean("forward shapes", "`library.attention`", "cuDNN"),
    "attention-backward": Mean("backward shapes", "`library.attention`", "cuDNN"),
    **{suite: Mean(f"shapes of `{suite}`", "") for suite in MODELS},
    "applications": Mean("application workloads", ""),
}
"""By suite or group. A mean is printed if all of it was asked for."""
SCRIPTS = {
    "matmul-sweep": "matmul_sweep.py",
    "attention-sweep": "attention_sweep.py",
    "profiler": "profiler.py",
    "llama": "llama_steps.py",
}


class Job(NamedTuple):
    suite: str
    number: int

    def __str__(self) -> str:
        return f"{self.suite}, workload {self.number + 1}"


def main() -> int:
    if sys.argv[1:] and sys.argv[1] in SCRIPTS:
        os.execv(sys.executable, [sys.executable, HERE / SCRIPTS[sys.argv[1]], *sys.argv[2:]])
    options = parse_arguments()
    names = [suite for name in options.suites or ("host", *MODULE_OF) for suite in GROUPS.get(name, [name])]
    suites = [name for name in dict.fromkeys(names) if name != "host"]
    sys.path.append(str(HERE.parent))
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # or each worker would start a pool of its own
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        caches = (options.cache or Path(scratch, "shared")).resolve()
        use_caches(caches)
        try:
            importlib.import_module("torch")  # once, for all the workers
        except ImportError as failure:
            sys.exit(f"the peers need torch and Triton: {failure}")
        ((_, found),) = isolated(describe, [suites], options.limit)
        if isinstance(found, Lost | str):
            sys.exit(found.reason if isinstance(found, Lost) else found)
        machine, jobs = found
        print(machine, flush=True)
        is_good = "host" not in names or print_host_cost(Path(scratch, "cold"), options.limit)
        if len(jobs) > 1 and options.workers > 1:
            fill_caches(jobs, caches, options.workers, options.limit)
        return int(not (print_table(jobs, options.all, options.limit) and is_good))


def parse_arguments() -> argparse.Namespace:
    known = ("host", *GROUPS, *MODULE_OF)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=", ".join(known))
    parser.add_argument("--all", action="store_true", help="give every tile choice a row, and not just the fastest")
    parser.add_argument("--cache", type=Path, metavar="DIR", help="for the compilers' caches; by default temporary")
    workers = min(16, os.cpu_count() or 1)
    parser.add_argument("--workers", type=int, default=workers, help="processes that compile first; 0 skips that step")
    parser.add_argument("--limit", type=float, default=100, metavar="SECONDS", help="when a workload counts as hung")
    options = parser.parse_intermixed_args()
    for name in options.suites:
        if name in SCRIPTS:
            parser.error(f"{name} runs by itself, and must come first")
        if name not in known:
            parser.error(f"no suite is called {name}; choose from {', '.join((*known, *SCRIPTS))}")
    return options


def use_caches(folder: Path) -> None:
    """Triton reads its setting when it is imported."""
    names = {"TILEWRIGHT_CACHE": "tilewright", "TRITON_CACHE_DIR": "triton", "TORCHINDUCTOR_CACHE_DIR": "inductor"}
    os.environ.update({variable: str(folder / name) for variable, name in names.items()})


def print_host_cost(empty_folder: Path, limit_seconds: float) -> bool:
    ((_, rows),) = isolated(host_rows, [empty_folder], limit_seconds)
    if isinstance(rows, Lost):
        print(f"host: {rows.reason}", file=sys.stderr)
        return False
    print("\n| Host cost | Unit | Tilewright | Ratio to the first peer | Peers |\n|---|---|---:|---:|---|")
    for name, unit, figures in rows:
        ours = figures.pop("Tilewright")
        others = ", ".join(f"{peer} {figure:.1f}" for peer, figure in figures.items())
        print(row(name, unit, f"{ours:.1f}", f"{ours / next(iter(figures.values())):.2f}", others), flush=True)
    return True


def fill_caches(jobs: list[Job], caches: Path, workers: int, limit_seconds: float) -> None:
    """Peers that tune themselves here do so on a shared GPU. Their choices are dropped, so that they tune again."""

    def tunings() -> set[Path]:
        return {*caches.glob("inductor/**/*.best_config"), *caches.glob("triton/**/*.autotune.json")}

    start, earlier = time.monotonic(), tunings()
    slowest_first = sorted(jobs, key=lambda job: job.suite not in APPLICATIONS)
    for job, result in isolated(compile_job, slowest_first, limit_seconds, workers):
        if isinstance(result, Lost):
            print(f"{job} was not compiled ahead: {result.reason.splitlines()[-1]}", file=sys.stderr)
    for path in tunings() - earlier:
        path.unlink()
    print(f"compiled {len(jobs)} workloads in {time.monotonic() - start:.0f} s", file=sys.stderr)


def print_table(jobs: list[Job], every_choice: bool, limit_seconds: float) -> bool:
    by_suite: dict[str, list[Measurement | None]] = defaultdict(list)
    is_good = True
    if jobs:
        print(f"\n{HEADER}", flush=True)
    for job, found in isolated(measure_job, jobs, limit_seconds):
        if isinstance(found, Lost):
            print(row(str(job), "", "", "failed", "", ""), flush=True)
            remarks, found = [f"{job}: {found.reason}"], None
        else:
            print(*found.rows(every_choice), sep="\n", flush=True)
            remarks = found.remarks()
        for remark in remarks:
            print(remark, file=sys.stderr)
        by_suite[job.suite].append(found)
        is_good &= found is not None and not found.has_failure
    for name, mean in MEANS.items():
        if by_suite.keys() >= set(suites := GROUPS.get(name, [name])):
            for line in mean.rows([found for suite in suites for found in by_suite[suite]]):
                print(line)
    return is_good


# The rest runs in workers.


def describe(suites: list[str]) -> tuple[str, list[Job]] | str:
    """The machine and the jobs, or what is lacking."""
    try:
        torch, triton = importlib.import_module("torch"), importlib.import_module("triton")
    except ImportError as failure:
        return f"the peers need torch and Triton: {failure}"
    if not torch.cuda.is_available():
        return "the benchmarks need a GPU"
    jobs = [Job(suite, number) for suite in suites for number in range(len(makers(suite)))]
    return f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}", jobs


def makers(suite: str) -> list[Callable[[], Any]]:
    return importlib.import_module(MODULE_OF[suite]).SUITES[suite]


def make(job: Job) -> Any:
    """A workload is the same whatever ran before it."""
    torch = importlib.import_module("torch")
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()  # or a function's later shapes would be compiled as dynamic ones, or not at all
    gc.collect()
    torch.cuda.empty_cache()
    torch.manual_seed(0)
    return makers(job.suite)[job.number]()


def compile_job(job: Job) -> None:
    importlib.import_module("timing").compile_calls(make(job))


def measure_job(job: Job) -> Measurement:
    return importlib.import_module("timing").measure(make(job))


def host_rows(empty_folder: Path) -> list[tuple[str, str, dict[str, float]]]:
    use_caches(empty_folder)  # so that a cold compile is cold
    return list(importlib.import_module("host_cost").rows())


if __name__ == "__main__":
    sys.exit(main())
