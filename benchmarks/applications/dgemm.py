"""Matmuls with every bit of `f64` and `f32`, beside cuBLAS."""

from functools import partial

import torch
from torch import Tensor
from workload import Suites, Workload, application, example

kernel = example("applications/dgemm").dgemm
TOLERANCE = {torch.float64: 1e-13, torch.float32: 1e-5}
TILES = {
    torch.float64: [(128, 128, 16, 8), (64, 64, 16, 4), (128, 64, 16, 8)],
    torch.float32: [(128, 128, 16, 8), (128, 256, 16, 8), (128, 128, 32, 8), (64, 128, 16, 4)],
}


def reference(a: Tensor, b: Tensor) -> Tensor:
    return a.double() @ b.double()


def workload(dtype: torch.dtype, n: int = 4096) -> Workload:
    a, b = (torch.randn(n, n, dtype=dtype, device="cuda") for _ in range(2))
    ours = {
        f"{bm}x{bn}x{bk} w{w}": partial(kernel, a, b, BM=bm, BN=bn, BK=bk, WARPS=w) for bm, bn, bk, w in TILES[dtype]
    }
    return application(
        "dgemm",
        f"matmul f{8 * dtype.itemsize} {n}x{n}x{n}",
        ours,
        {"cuBLAS": partial(torch.mm, a, b)},
        partial(reference, a, b),
        TOLERANCE[dtype],
    )


SUITES: Suites = {"dgemm": [partial(workload, dtype) for dtype in TILES]}
