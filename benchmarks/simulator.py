"""Times the simulator on `matmul_hopper` against NumPy's own f32 matmul, done in the same tiles.

python benchmarks/simulator.py [SIZE]
"""

import sys
import time
from collections.abc import Callable
from pathlib import Path

import ml_dtypes
import numpy as np

import tilewright as tw

BM, BN, BK = 128, 256, 64
ROUNDS = 7


def tiled_product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    c = np.empty((len(a), len(b)), np.float32)
    for row in range(0, len(a), BM):
        for col in range(0, len(b), BN):
            acc = np.zeros_like(c[row : row + BM, col : col + BN])
            for k in range(0, a.shape[1], BK):
                acc += a[row : row + BM, k : k + BK] @ b[col : col + BN, k : k + BK].T
            c[row : row + BM, col : col + BN] = acc
    return c


def seconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def main(size: int) -> None:
    matmul = tw.load(Path(__file__).parents[1] / "examples" / "matmul_hopper.tile").matmul
    a, b = np.random.default_rng(0).standard_normal((2, size, size)).astype(ml_dtypes.bfloat16)
    wide_a, wide_b = a.astype(np.float32), b.astype(np.float32)
    np.testing.assert_allclose(matmul.simulate(a, b).astype(np.float32), tiled_product(wide_a, wide_b), 0.01, 0.01)
    runs = {
        "NumPy, in the same tiles": lambda: tiled_product(wide_a, wide_b),
        "simulator, values only": lambda: matmul(a, b),
        "simulator, all checks": lambda: matmul.simulate(a, b),
    }
    # The runs take turns, so that a busy machine slows them alike.
    best = np.min([[seconds(run) for run in runs.values()] for _ in range(ROUNDS)], axis=0)
    print(f"matmul_hopper, {size} x {size} x {size}, bf16, best of {ROUNDS}")
    for name, taken in zip(runs, best):
        print(f"{name:<26}{taken * 1e3:8.1f} ms{taken / best[0]:7.1f} x")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1024)
