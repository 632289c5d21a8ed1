"""The plain matmul built for `sm_80` beside Triton's `sm_80` code. On a newer GPU the driver compiles both from PTX."""

from functools import partial
from unittest import mock

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from workload import EXAMPLES, Call, Suites, Workload, Writes, randn

import tilewright as tw


@triton.jit
def triton_matmul(a, b, c, m, n, k, b_k, b_n, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    rows, cols = tl.cdiv(m, BM), tl.cdiv(n, BN)
    band = tl.program_id(0) // (8 * cols) * 8
    height, within = tl.minimum(rows - band, 8), tl.program_id(0) % (8 * cols)
    i = (band + within % height) * BM + tl.arange(0, BM)[:, None]
    j = within // height * BN + tl.arange(0, BN)[None, :]
    depth = tl.arange(0, BK)
    left, right = a + i * k + depth[None, :], b + depth[:, None] * b_k + j * b_n
    acc = tl.zeros((BM, BN), tl.float32)
    for at in range(0, k, BK):
        x = tl.load(left, (i < m) & (depth[None, :] < k - at), 0.0)
        acc = tl.dot(x, tl.load(right, (j < n) & (depth[:, None] < k - at), 0.0), acc)
        left, right = left + BK, right + BK * b_k
    tl.store(c + i * n + j, acc.to(tl.bfloat16), (i < m) & (j < n))


def triton_call(
    a: torch.Tensor, b: torch.Tensor, c: torch.Tensor, tile: tuple[int, int, int], warps: int, stages: int
) -> Call:
    grid = (triton.cdiv(c.shape[0], tile[0]) * triton.cdiv(c.shape[1], tile[1]),)
    arguments = a, b, c, *c.shape, a.shape[1], *b.stride(), *tile
    options = {"num_warps": warps, "num_stages": stages}
    with mock.patch.object(triton.runtime.driver.active, "get_current_target", lambda: GPUTarget("cuda", 80, 32)):
        compiled = triton_matmul.warmup(*arguments, grid=grid, **options)
    assert ".target sm_80" in compiled.asm["ptx"]
    compiled.kernel = compiled.asm["ptx"].encode()
    return lambda: triton_matmul[grid](*arguments, **options)


def matmul(size: int, order: str) -> Workload:
    a, b, c = randn(size, size), randn(size, size), randn(size, size)
    b, kernel = b.T if order == "[N, K]" else b, tw.load(EXAMPLES / "matmul.tile", target="sm_80").matmul
    choices = [((128, 256, 64), 8, 3), ((256, 128, 64), 8, 3), ((128, 128, 32), 4, 4), ((128, 128, 64), 4, 3)]
    return Workload(
        f"matmul bf16 {size}x{size}x{size} for sm_80, b stored as {order}",
        2e-12 * size**3,
        "TFLOP/s",
        {"matmul": lambda: kernel(a, b, c=c)},
        {f"Triton {'x'.join(map(str, choice[0]))}": triton_call(a, b, c, *choice) for choice in choices},
        Writes(c, lambda rows: a[rows].double() @ b.double(), rtol=2**-7, atol=size * 1e-5),
    )


SUITES: Suites = {"ampere": [partial(matmul, size, order) for size in (4096, 8192) for order in ("[K, N]", "[N, K]")]}
