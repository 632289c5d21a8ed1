"""The CPU back end beside NumPy, on the same cores: `python benchmarks/cpu.py [ROUNDS]`.

The two take turns, and each figure is the least of its runs, which is the one that other work disturbed least.
"""

import sys
import time
from pathlib import Path

import numpy as np

import tilewright as tw
from tilewright.runtime.devices.cpu import processor

EXAMPLES = Path(__file__).parents[1] / "examples"
BLAS_SPIN_SECONDS = 0.15
"""BLAS's threads spin for a while after a matmul, on the cores that the next run needs."""


def softmax(x):
    e = np.exp(x - x.max(axis=1, keepdims=True))
    return e / e.sum(axis=1, keepdims=True)


def workloads():
    """A name, our call, NumPy's, the bar for NumPy's time over ours, and the pause before each turn."""
    random = np.random.default_rng(0)
    x, b = random.standard_normal((2048, 2048), np.float32), random.standard_normal(2048, np.float32)
    left, right = random.standard_normal((2, 1024, 1024), np.float32)
    rows, product = tw.load(EXAMPLES / "softmax.tile").softmax, tw.load(EXAMPLES / "matmul.tile").matmul
    gated = "x * sigmoid(x) + b[None, :]"
    return [
        ("softmax.tile, 2048 x 2048", lambda: rows(x), lambda: softmax(x), 3, 0),
        (gated, lambda: tw.expr(gated, x=x, b=b), lambda: x / (1 + np.exp(-x)) + b[None, :], 3, 0),
        ("matmul.tile, 1024 cubed", lambda: product(left, right), lambda: left @ right, 0.5, BLAS_SPIN_SECONDS),
    ]


def seconds(call):
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def main(rounds):
    print(f"f32, {processor.cores()} cores, NumPy {np.__version__}, the least of {3 * rounds} runs")
    print(f"{'':30}{'ours, ms':>10}{'NumPy, ms':>11}{'ratio':>8}{'bar':>6}{'first call, ms':>16}")
    for name, ours, theirs, bar, pause in workloads():
        first = seconds(ours)
        np.testing.assert_allclose(ours(), theirs(), rtol=1e-4, atol=1e-3 if pause else 1e-6)
        least = {ours: np.inf, theirs: np.inf}
        for call in [ours, theirs] * rounds:
            time.sleep(pause)
            least[call] = min(least[call], *(seconds(call) for _ in range(3)))
        times = f"{1e3 * least[ours]:10.2f}{1e3 * least[theirs]:11.2f}"
        print(f"{name:30}{times}{least[theirs] / least[ours]:8.2f}{bar:6}{1e3 * first:16.0f}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 20)
