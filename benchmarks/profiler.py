"""The cost of `tile profile`, and its figures beside the hardware's counters: `python benchmarks/run.py profiler`.

It needs a GPU, PyTorch, and Nsight Compute's `ncu` with permission to read the counters.
"""

from __future__ import annotations

import csv
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

import torch
from workload import example, randn

import tilewright as tw

METRICS = {
    "dram": "dram__throughput.avg.pct_of_peak_sustained_elapsed",
    "tensor_cores": "sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_elapsed",
    "arithmetic": "sm__issue_active.avg.pct_of_peak_sustained_elapsed",
    "compute": "sm__throughput.avg.pct_of_peak_sustained_elapsed",
    "memory": "gpu__compute_memory_throughput.avg.pct_of_peak_sustained_elapsed",
}


def calls() -> Iterator[tuple[str, tw.Kernel, tuple[Any, ...], dict[str, Any]]]:
    matmul, attention = (example(name)[name] for name in ("matmul", "attention"))
    w4a16, stencil = (example(f"applications/{name}")[name] for name in ("w4a16", "stencil"))
    for n in (4096, 8192):
        yield f"matmul, {n}^3", matmul, (randn(n, n), randn(n, n)), {}
    qkv = tuple(randn(4, 16, 4096, 128) for _ in range(3))
    yield "attention, 4 x 16 x 4096 x 128", attention, (*qkv, 128**-0.5), {}
    yield "the same, causal", attention, (*qkv, 128**-0.5), {"CAUSAL": True}
    packed = torch.randint(256, (8192, 4096), dtype=torch.uint8, device="cuda"), randn(64, 8192), randn(64, 8192)
    yield "w4a16, 16 x 8192 x 8192", w4a16, (randn(16, 8192), *packed), {}
    yield "w4a16, 512 x 8192 x 8192", w4a16, (randn(512, 8192), *packed), {"BM": 256, "BN": 128, "WARPS": 8}
    yield "stencil, 512^3", stencil, (torch.randn(512, 512, 512, device="cuda"), 0.4, 0.1), {}


def counters() -> list[dict[str, str]]:
    """Runs each call once under `ncu`, which flushes the caches first. The clocks are left as they are."""
    flags = [
        "--csv",
        "--page=raw",
        "--clock-control=none",
        "-k",
        "regex:^tile_",
        "--metrics",
        ",".join(METRICS.values()),
    ]
    done = subprocess.run(
        ["ncu", *flags, sys.executable, __file__, "--once"], capture_output=True, text=True, check=True
    )
    _units, *rows = csv.DictReader(line for line in done.stdout.splitlines() if line.startswith('"'))
    return rows


def main() -> None:
    if "--once" in sys.argv:
        for _, kernel, arguments, statics in calls():
            kernel(*arguments, **statics)
        torch.cuda.synchronize()
        return
    profiles = {name: kernel.profile(*arguments, **statics).json() for name, kernel, arguments, statics in calls()}
    print(f"{torch.cuda.get_device_name()}\n\n| Kernel | us | Slowdown | Bound | {' | '.join(METRICS)} |")
    for (name, found), row in zip(profiles.items(), counters(), strict=True):
        ours = {key: f"{found['usage'][key]:.0%} / " if key in found["usage"] else "" for key in METRICS}
        cells = [name, f"{1e6 * found['seconds']:.0f}", f"{found['slowdown']:.1%}", found["bound"]["kind"]]
        print("|", " | ".join(cells + [f"{ours[key]}{float(row[x]):.0f}%" for key, x in METRICS.items()]), "|")


if __name__ == "__main__":
    main()
