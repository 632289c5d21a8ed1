"""Two matmuls fused with SwiGLU, beside cuBLAS and a separate activation."""

from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor
from workload import Suites, Workload, application, example

kernel = example("applications/swiglu_gemm").swiglu_gemm


def inputs(m: int, n: int, k: int) -> tuple[Tensor, ...]:
    return torch.randn(m, k, device="cuda").bfloat16(), (torch.randn(2 * n, k, device="cuda") / k**0.5).bfloat16()


def activation(both: Tensor) -> Tensor:
    gate, up = both.chunk(2, dim=1)
    return F.silu(gate) * up


def workload(m: int = 4096, n: int = 14336, k: int = 4096) -> Workload:
    x, w = inputs(m, n, k)
    tiles = [(128, 128, 64, 8), (256, 64, 64, 8), (128, 64, 64, 8)]
    ours = {
        f"{bm}x{bn}x{bk}": partial(kernel, x, *w.chunk(2), BM=bm, BN=bn, BK=bk, WARPS=warps)
        for bm, bn, bk, warps in tiles
    }
    compiled = cache(lambda: torch.compile(activation))
    peers = {"cuBLAS and torch.compile": lambda: compiled()(x @ w.T), "cuBLAS and torch": lambda: activation(x @ w.T)}
    return application(
        "swiglu_gemm", f"SwiGLU matmul bf16 {m}x{n}x{k}", ours, peers, lambda: activation(x.float() @ w.float().T)
    )


SUITES: Suites = {"swiglu_gemm": [workload]}
