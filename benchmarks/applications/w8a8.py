"""An int8 linear layer with its scales and bias, beside Triton and cuBLAS with a compiled epilogue."""

from functools import cache, partial

import torch
import triton
import triton.language as tl
from torch import Tensor
from workload import Suites, Workload, application, example, randn

kernel = example("applications/w8a8").w8a8


@triton.jit
def triton_kernel(x, w, x_scales, w_scales, bias, y, N, K: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr):
    rows, cols = tl.program_id(0) * BM + tl.arange(0, BM), tl.program_id(1) * BN + tl.arange(0, BN)
    left, right = x + rows[:, None] * K + tl.arange(0, 128)[None, :], w + cols[None, :] * K + tl.arange(0, 128)[:, None]
    acc = tl.zeros((BM, BN), tl.int32)
    for k in range(0, K, 128):
        acc = tl.dot(tl.load(left + k), tl.load(right + k), acc, out_dtype=tl.int32)
    scaled = acc.to(tl.float32) * tl.load(x_scales + rows)[:, None] * tl.load(w_scales + cols)[None, :]
    tl.store(y + rows[:, None] * N + cols[None, :], scaled + tl.load(bias + cols)[None, :])


def with_triton(given: tuple[Tensor, ...], bm: int, bn: int, warps: int, stages: int) -> Tensor:
    (m, k), n = given[0].shape, len(given[1])
    y = given[-1].new_empty(m, n)
    triton_kernel[m // bm, n // bn](*given, y, n, k, bm, bn, num_warps=warps, num_stages=stages)
    return y


def with_torch(x: Tensor, w: Tensor, x_scales: Tensor, w_scales: Tensor, bias: Tensor) -> Tensor:
    return (torch._int_mm(x, w.T) * x_scales[:, None] * w_scales + bias).bfloat16()


def workload(m: int = 4096, n: int = 4096, k: int = 4096) -> Workload:
    x, w = (torch.randint(-127, 128, (rows, k), device="cuda", dtype=torch.int8) for rows in (m, n))
    given = x, w, torch.rand(m, device="cuda") / 100, torch.rand(n, device="cuda") / 1000, randn(n)
    tiles = [(128, 256, 8, 4), (256, 128, 8, 4), (128, 128, 8, 3)]
    compiled = cache(lambda: torch.compile(with_torch))
    peers = {f"Triton {tile[0]}x{tile[1]}": partial(with_triton, given, *tile) for tile in tiles}
    return application(
        "w8a8",
        f"W8A8 matmul {m}x{n}x{k}",
        {f"{bm}x{bn}": partial(kernel, *given, BM=bm, BN=bn, WARPS=warps) for bm, bn, warps, _ in tiles},
        {**peers, "cuBLAS and torch.compile": lambda: compiled()(*given)},
        lambda: x.double() @ w.double().T * given[2][:, None] * given[3] + given[4],
    )


SUITES: Suites = {"w8a8": [workload]}
