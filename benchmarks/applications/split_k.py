"""A matmul with a small result and a long K, beside cuBLAS and Triton."""

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor
from workload import Suites, Workload, application, example

kernel = example("applications/split_k").split_k


@triton.jit
def shares(a, b, c, N: tl.constexpr, K: tl.constexpr, SHARE: tl.constexpr, TILE: tl.constexpr):
    rows, cols = tl.program_id(0) * TILE + tl.arange(0, TILE), tl.program_id(1) * TILE + tl.arange(0, TILE)
    acc = tl.zeros((TILE, TILE), tl.float32)
    for k in range(0, SHARE, 64):
        ks = tl.program_id(2) * SHARE + k + tl.arange(0, 64)
        acc = tl.dot(tl.load(a + rows[:, None] * K + ks[None, :]), tl.load(b + ks[:, None] * N + cols[None, :]), acc)
    tl.atomic_add(c + rows[:, None] * N + cols[None, :], acc, sem="relaxed")


def with_triton(a: Tensor, b: Tensor, tile: int, splits: int, warps: int) -> Tensor:
    m, (k, n) = len(a), b.shape
    c = torch.zeros(m, n, device=a.device)
    shares[m // tile, n // tile, splits](a, b, c, n, k, k // splits, tile, num_warps=warps, num_stages=5)
    return c


def workload(m: int = 256, n: int = 256, k: int = 65536) -> Workload:
    a, b = torch.randn(m, k, device="cuda").bfloat16(), torch.randn(k, n, device="cuda").bfloat16()
    tiles = [(128, 128, 32, 8), (128, 256, 64, 8), (64, 128, 16, 4), (64, 64, 8, 4)]
    ours = {f"{bm}x{bn}/{s}": partial(kernel, a, b, BM=bm, BN=bn, SPLITS=s, WARPS=w) for bm, bn, s, w in tiles}
    peers = {f"Triton {t}x{t}/{s}": partial(with_triton, a, b, t, s, w) for t, s, w in [(128, 32, 8), (64, 16, 4)]}
    peers |= {"cuBLAS": lambda: a @ b, "cuBLAS f32": lambda: torch.mm(a, b, out_dtype=torch.float32)}
    return application("split_k", f"split-K matmul bf16 {m}x{n}x{k}", ours, peers, lambda: a.double() @ b.double())


SUITES: Suites = {"split_k": [workload]}
