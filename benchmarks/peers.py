"""The Triton kernels that Tilewright is measured against."""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor
from workload import Call


@triton.jit
def triton_matmul(a, b, c, m, n, k, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    rows, cols = tl.cdiv(m, BM), tl.cdiv(n, BN)
    band = tl.program_id(0) // (8 * cols) * 8
    height, within = tl.minimum(rows - band, 8), tl.program_id(0) % (8 * cols)
    row, col = (band + within % height) * BM, within // height * BN
    acc = tl.zeros((BM, BN), tl.float32)
    for at in range(0, k, BK):
        acc = tl.dot(a.load([row, at]), b.load([col, at]).T, acc)
    c.store([row, col], acc.to(tl.bfloat16))


@triton.jit
def triton_add(x, y, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, i < n) + tl.load(y + i, i < n), i < n)


@triton.jit
def triton_softmax(x, out, n, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    at = tl.program_id(0).to(tl.int64) * n + i
    v = tl.load(x + at, i < n, float("-inf")).to(tl.float32)
    e = tl.exp(v - tl.max(v))
    tl.store(out + at, e / tl.sum(e), i < n)


def triton_matmul_call(
    a: torch.Tensor, b: torch.Tensor, c: torch.Tensor, bm: int, bn: int, warps: int, stages: int
) -> Call:
    (m, n), k = c.shape, a.shape[1]
    maps = [TensorDescriptor.from_tensor(t, box) for t, box in ((a, [bm, 64]), (b, [bn, 64]), (c, [bm, bn]))]
    grid = (triton.cdiv(m, bm) * triton.cdiv(n, bn),)
    return lambda: triton_matmul[grid](*maps, m, n, k, bm, bn, 64, num_warps=warps, num_stages=stages)
