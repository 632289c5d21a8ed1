"""Times the example kernels beside their peers, and prints Markdown tables. Needs a Hopper GPU, torch and Triton.

    python benchmarks/run.py [SUITE...]

With no names it runs them all.
"""

import argparse
import importlib
import os
import statistics
import sys
import tempfile
from pathlib import Path

MODULES = {
    "workloads": ("matmul", "add", "transpose", "softmax", "matmul-shapes"),
    "plain_workloads": ("plain", "plain-attention"),
    "library_workloads": ("library", "fp8", "sum", "norms"),
    "attention_workloads": ("attention-forward", "attention-backward", "decode"),
    "ampere_workloads": ("ampere",),
    "expr_workloads": ("expr",),
    "application_workloads": ("applications",),
}
"""Each has a function `suite`, which yields the workloads of a name."""
MODULE_OF = {suite: module for module, suites in MODULES.items() for suite in suites}
SUITES = ("host", *MODULE_OF)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=", ".join(SUITES))
    chosen = parser.parse_args().suites or SUITES
    if unknown := [name for name in chosen if name not in SUITES]:
        parser.error(f"no suite is called {unknown[0]}; choose from {', '.join(SUITES)}")
    sys.path.append(str(Path(__file__).parents[1]))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        # Empty caches make a cold compile cold. Triton reads its setting when it is imported.
        os.environ.update(TRITON_CACHE_DIR=f"{folder}/triton", TILEWRIGHT_CACHE=f"{folder}/tilewright")
        try:
            torch, triton = importlib.import_module("torch"), importlib.import_module("triton")
        except ImportError as failure:
            parser.exit(1, f"the peers need torch and Triton: {failure}\n")
        if not torch.cuda.is_available():
            parser.exit(1, "the benchmarks need a GPU\n")
        torch.manual_seed(0)
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}")
        if "host" in chosen:
            print_host_cost()
        return print_rates([name for name in chosen if name != "host"])


def print_host_cost() -> None:
    print("\n| Host cost | Unit | Tilewright | Ratio to the first peer | Peers |\n|---|---|---:|---:|---|")
    for name, unit, figures in importlib.import_module("host_cost").rows():
        ours = figures.pop("Tilewright")
        others = ", ".join(f"{peer} {figure:.1f}" for peer, figure in figures.items())
        print(f"| {name} | {unit} | {ours:.1f} | {ours / next(iter(figures.values())):.2f} | {others} |", flush=True)


def print_rates(suites: list[str]) -> int:
    """A kernel with a wrong result gets no figure, and makes the exit status 1."""
    peers, workloads = importlib.import_module("peers"), importlib.import_module("workloads")
    status, against_cublas = 0, []
    against_cudnn: dict[str, list[float]] = {}
    if suites:
        print(
            "\n| Workload | Kernel | Unit | Tilewright | Ratio to the best peer | Peers |\n|---|---|---|---:|---:|---|"
        )
    for workload in (workload for name in suites for workload in importlib.import_module(MODULE_OF[name]).suite(name)):
        try:
            workload.check()
        except (AssertionError, workloads.tw.Error) as failure:
            print(f"| {workload.name} | {', '.join(workload.ours)} | | failed | | |", flush=True)
            print(f"{workload.name}: {failure}", file=sys.stderr)
            status = 1
            continue
        found = peers.rates(workload.work, workload.ours | workload.peers)
        ranked = sorted(workload.peers, key=found.get, reverse=True)
        others = ", ".join(f"{peer} {found[peer]:.0f}" for peer in ranked)
        for name in workload.ours:
            ratio = found[name] / found[ranked[0]]
            row = [workload.name, f"`{name}`", workload.unit, f"{found[name]:.0f}", f"{ratio:.3f}", others]
            print(f"| {' | '.join(row)} |", flush=True)
            if name == "library.matmul" and "bf16" in workload.name:
                against_cublas.append(found[name] / found["cuBLAS"])
            if name == "library.attention" and "cuDNN" in found:
                against_cudnn.setdefault(workload.name.split()[1], []).append(found[name] / found["cuDNN"])
    for kind, ratios in against_cudnn.items():
        name, mean = f"geometric mean of {len(ratios)} {kind} shapes", statistics.geometric_mean(ratios)
        print(f"| {name} | `library.attention` | | | {mean:.3f} | cuDNN, and the least is {min(ratios):.3f} |")
    if against_cublas:
        name, mean = f"geometric mean of {len(against_cublas)} bf16 shapes", statistics.geometric_mean(against_cublas)
        print(f"| {name} | `library.matmul` | | | {mean:.3f} | cuBLAS, and the least is {min(against_cublas):.3f} |")
    return status


if __name__ == "__main__":
    sys.exit(main())
