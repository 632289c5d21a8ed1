"""How the time to check a kernel grows with its length: `python benchmarks/checking.py`.

The kernel is `examples/attention.tile`, with its body repeated. The time covers all that `tile check` does.
"""

from __future__ import annotations

import time
from pathlib import Path

from tilewright.lang.source import Source
from tilewright.lowering.pipeline import lower
from tilewright.semantic.analysis.specialization import Specialization
from tilewright.semantic.checker import instantiate
from tilewright.semantic.checker.modules import load_module
from tilewright.semantic.checker.signature import bind
from tilewright.targets import DEFAULT_TARGET

ATTENTION = (Path(__file__).parents[1] / "examples" / "attention.tile").read_text()
REPEATS = 2


def lengthened(times: int) -> str:
    header, launch, body = ATTENTION.partition("warps=8\n")
    return header + launch + body * times


def seconds_to_check(text: str) -> float:
    started = time.process_time()
    kernel = load_module(Source.of(text), lambda path, importer: None).kernels["attention"]
    program = instantiate(kernel, bind(kernel, {"CAUSAL": True}, {}), DEFAULT_TARGET)
    lower(program, Specialization.best(program))
    return time.process_time() - started


def main() -> None:
    print("| Length | Lines | Time | Time for each line |\n|---|---|---|---|")
    for times in (1, 10, 30):
        text = lengthened(times)
        seconds, lines = min(seconds_to_check(text) for _ in range(REPEATS)), text.count("\n")
        print(f"| {times}x | {lines:,} | {seconds * 1e3:,.0f} ms | {seconds / lines * 1e3:.2f} ms |")


if __name__ == "__main__":
    main()
