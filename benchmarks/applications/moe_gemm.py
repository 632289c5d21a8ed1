"""The expert matmul of a mixture of experts, beside Triton and torch's grouped matmul."""

from functools import cache, partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from workload import Suites, Workload, application, example

kernel = example("applications/moe_gemm").moe_gemm


@triton.jit
def experts_product(
    x,
    w,
    weights,
    slots,
    experts,
    y,
    S,
    N: tl.constexpr,
    K: tl.constexpr,
    TOP: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
):
    expert = tl.load(experts + tl.program_id(1)).to(tl.int64)
    if expert < 0:
        return
    slot = tl.load(slots + tl.program_id(1) * BM + tl.arange(0, BM))
    cols, ks, used = tl.program_id(0) * BN + tl.arange(0, BN), tl.arange(0, 64), slot < S
    left, right = x + (slot // TOP)[:, None] * K + ks[None, :], w + expert * N * K + cols[None, :] * K + ks[:, None]
    acc = tl.zeros((BM, BN), tl.float32)
    for k in range(0, K, 64):
        acc = tl.dot(tl.load(left + k, used[:, None], 0.0), tl.load(right + k), acc)
    acc *= tl.load(weights + slot, used, 0.0)[:, None]
    tl.store(y + slot[:, None] * N + cols[None, :], acc.to(y.dtype.element_ty), used[:, None])


def with_triton(
    x: Tensor, w: Tensor, weights: Tensor, slots: Tensor, experts: Tensor, bm: int, bn: int, warps: int, stages: int
) -> Tensor:
    s, (_, n, k) = len(weights), w.shape
    y = x.new_empty(s, n)
    launch = experts_product[n // bn, len(experts)]
    launch(x, w, weights, slots, experts, y, s, n, k, s // len(x), bm, bn, num_warps=warps, num_stages=stages)
    return y


def inputs(tokens: int, top: int, e: int, n: int, k: int) -> tuple[Tensor, ...]:
    x, w = (torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in [(tokens, k), (e, n, k)])
    weights, chosen = torch.randn(tokens, e, device="cuda").softmax(1).topk(top)
    return x, w, weights.flatten(), chosen.flatten()


def align(chosen: Tensor, e: int, bm: int) -> tuple[Tensor, ...]:
    """The slots in order of expert, padded to whole tiles, and each tile's expert."""
    tiles = len(chosen) // bm + e
    slots, experts, at = chosen.new_full((tiles * bm,), len(chosen)), chosen.new_full((tiles,), -1), 0
    for expert in range(e):
        own = (chosen == expert).nonzero()[:, 0]
        count = triton.cdiv(len(own), bm)
        slots[at * bm : at * bm + len(own)], experts[at : at + count] = own, expert
        at += count
    return slots.int(), experts.int()


def reference(x: Tensor, w: Tensor, weights: Tensor, chosen: Tensor) -> Tensor:
    y = torch.empty(len(chosen), w.shape[1], device=x.device)
    for expert in range(len(w)):
        own = (chosen == expert).nonzero()[:, 0]
        y[own] = (x[own // (len(chosen) // len(x))].double() @ w[expert].double().T * weights[own, None]).float()
    return y


def workload(tokens: int = 4096, top: int = 8, e: int = 64, n: int = 1536, k: int = 2048) -> Workload:
    x, w, weights, chosen = args = inputs(tokens, top, e, n, k)
    aligned = {bm: (x, w, weights, *align(chosen, e, bm)) for bm in (64, 128)}

    @cache
    def grouping() -> tuple[Any, ...]:
        order, ends = chosen.argsort(), chosen.bincount(minlength=e).cumsum(0).int()
        weigh = torch.compile(lambda y, back, weights: (y[back] * weights[:, None]).to(y.dtype))
        return order // top, order.argsort(), ends, torch.compile(lambda x, rows: x[rows]), weigh

    def grouped() -> Tensor:
        rows, back, ends, gather, weigh = grouping()
        return weigh(torch._grouped_mm(gather(x, rows), w.mT, offs=ends), back, weights)

    tiles = [(128, 256, 8, 4), (128, 128, 8, 3), (64, 256, 4, 4)]
    ours = {
        f"{bm}x{bn}": partial(kernel, *aligned[bm], TOP=top, BM=bm, BN=bn, WARPS=warps) for bm, bn, warps, _ in tiles
    }
    peers = {f"Triton {t[0]}x{t[1]}": partial(with_triton, *aligned[t[0]], *t) for t in tiles}
    return application(
        "moe_gemm",
        f"MoE matmul, {tokens} tokens, {top} of {e} experts of {n}x{k}",
        ours,
        {**peers, "torch grouped_mm": grouped},
        partial(reference, *args),
    )


SUITES: Suites = {"moe_gemm": [workload]}
