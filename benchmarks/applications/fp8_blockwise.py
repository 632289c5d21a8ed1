"""An fp8 matmul with block scales, beside cuBLAS and Triton."""

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor
from workload import Suites, Workload, application, example

kernel = example("applications/fp8_blockwise").fp8_blockwise


@triton.jit
def blockwise(a, b, a_scale, b_scale, c, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, BM: tl.constexpr):
    i, j = tl.swizzle2d(tl.program_id(0) // (N // 128), tl.program_id(0) % (N // 128), M // BM, N // 128, 8)
    rows, cols, ks = i * BM + tl.arange(0, BM), j * 128 + tl.arange(0, 128), tl.arange(0, 128)
    acc = tl.zeros((BM, 128), tl.float32)
    for g in range(K // 128):
        left = tl.load(a + rows[:, None] * K + (g * 128 + ks)[None, :])
        right = tl.load(b + cols[None, :] * K + (g * 128 + ks)[:, None])
        scale = tl.load(a_scale + g * M + rows) * tl.load(b_scale + j * (K // 128) + g)
        acc += tl.dot(left, right) * scale[:, None]
    tl.store(c + rows[:, None] * N + cols[None, :], acc.to(c.dtype.element_ty))


def with_triton(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, bm: int, warps: int, stages: int) -> Tensor:
    (m, k), n = a.shape, len(b)
    c = torch.empty(m, n, dtype=torch.bfloat16, device=a.device)
    blockwise[(m // bm * (n // 128),)](a, b, a_scale, b_scale, c, m, n, k, bm, num_warps=warps, num_stages=stages)
    return c


def inputs(m: int, n: int, k: int) -> tuple[Tensor, ...]:
    a, b = (torch.randn(rows, k, device="cuda").to(torch.float8_e4m3fn) for rows in (m, n))
    a_scale = (torch.rand(k // 128, m, device="cuda") + 0.5).T  # contiguous along M, as cuBLAS and DeepGEMM take it
    return a, b, a_scale, torch.rand(n // 128, k // 128, device="cuda") + 0.5


def reference(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor) -> Tensor:
    b_scale = b_scale.repeat_interleave(128, 0).repeat_interleave(128, 1)
    return (a.double() * a_scale.repeat_interleave(128, 1)) @ (b.double() * b_scale).T


def workload(m: int = 4096, n: int = 4096, k: int = 7168) -> Workload:
    a, b, a_scale, b_scale = args = inputs(m, n, k)
    ours = {f"{bm}x128 w{w}": partial(kernel, *args, BM=bm, WARPS=w) for bm, w in [(128, 8), (64, 4), (256, 16)]}
    peers = {
        f"Triton {bm}x128 s{s}": partial(with_triton, *args, bm, w, s)
        for bm, w, s in [(128, 8, 4), (64, 4, 4), (64, 4, 3)]
    }
    peers["cuBLAS"] = lambda: torch._scaled_mm(a, b.T, a_scale, b_scale.T, out_dtype=torch.bfloat16)
    return application("fp8_blockwise", f"matmul fp8 {m}x{n}x{k}, block scales", ours, peers, partial(reference, *args))


SUITES: Suites = {"fp8_blockwise": [workload]}
