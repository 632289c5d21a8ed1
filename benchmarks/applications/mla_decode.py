"""Paged latent attention for one new token, beside Triton and `torch.compile`."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from workload import Call, Suites, Workload, application, example

kernel = example("applications/mla_decode").mla_decode
L, R, PAGE = 512, 64, 64


@triton.jit
def triton_kernel(
    q,
    cache,
    table,
    lengths,
    o,
    scale,
    H,
    M,
    L: tl.constexpr,
    R: tl.constexpr,
    PAGE: tl.constexpr,
    BH: tl.constexpr,
    BN: tl.constexpr,
):
    b = tl.program_id(1)
    heads, keys = b * H + tl.program_id(0) * BH + tl.arange(0, BH)[:, None], tl.arange(0, BN)
    first, last = tl.arange(0, L)[None, :], L + tl.arange(0, R)[None, :]
    q_latent, q_rotary = tl.load(q + heads * (L + R) + first), tl.load(q + heads * (L + R) + last)
    length = tl.load(lengths + b)
    top, total, acc = (
        tl.full([BH], -float("inf"), tl.float32),
        tl.zeros([BH], tl.float32),
        tl.zeros([BH, L], tl.float32),
    )
    for at in range(0, length, BN):
        rows = cache + (tl.load(table + b * M + at // PAGE) * PAGE + at % PAGE + keys)[:, None] * (L + R)
        latent = tl.load(rows + first)
        scores = tl.dot(q_rotary, tl.load(rows + last).T, tl.dot(q_latent, latent.T)) * (scale * 1.4426950408889634)
        scores = tl.where((at + keys < length)[None, :], scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        p, decay = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        top, total = new_top, total * decay + tl.sum(p, 1)
        acc = tl.dot(p.to(latent.dtype), latent, acc * decay[:, None])
    tl.store(o + heads * L + first, acc / total[:, None])


def with_triton(
    q: Tensor, cache: Tensor, table: Tensor, lengths: Tensor, scale: float, BH: int, BN: int, warps: int, stages: int
) -> Tensor:
    B, H, _ = q.shape
    o = q.new_empty(B, H, L)
    triton_kernel[H // BH, B](
        q, cache, table, lengths, o, scale, H, table.shape[1], L, R, PAGE, BH, BN, num_warps=warps, num_stages=stages
    )
    return o


def inputs(B: int, H: int, S: int) -> tuple[Any, ...]:
    q = torch.randn(B, H, L + R, device="cuda", dtype=torch.bfloat16)
    cache = torch.randn(B * S // PAGE, PAGE, L + R, device="cuda", dtype=torch.bfloat16)
    table = torch.randperm(len(cache), device="cuda").int().view(B, -1)
    return q, cache, table, torch.randint(S - PAGE, S + 1, (B,), device="cuda").int(), 192**-0.5


def dense(q: Tensor, rows: Tensor, lengths: Tensor, scale: float) -> Tensor:
    scores = q @ rows.mT * scale
    scores = scores.masked_fill(torch.arange(rows.shape[1], device=q.device) >= lengths[:, None, None], -torch.inf)
    return scores.softmax(-1) @ rows[..., :L]


def reference(q: Tensor, cache: Tensor, table: Tensor, lengths: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
    parts = zip(q.split(8), table.split(8), lengths.split(8))
    return torch.cat([dense(x.to(dtype), cache[pages].flatten(1, 2).to(dtype), n, scale) for x, pages, n in parts])


def workload(B: int = 64, H: int = 128, S: int = 4096) -> Workload:
    q, cache, table, lengths, scale = given = inputs(B, H, S)
    rows, compiled = cache[table].flatten(1, 2), torch.compile(dense)  # torch gets its rows gathered for free

    def ours(BH: int, BN: int, WARPS: int) -> Call:
        return lambda: kernel(*given, BH=BH, BN=BN, WARPS=WARPS)

    return application(
        "mla_decode",
        f"paged MLA decode, batch {B}, {H} heads, {S} keys",
        {
            "64x64 w8": ours(64, 64, 8),
            "64x32 w8": ours(64, 32, 8),
            "32x64 w8": ours(32, 64, 8),
            "16x32 w4": ours(16, 32, 4),
        },
        {
            "torch.compile unpaged": lambda: compiled(q, rows, lengths, scale),
            "Triton 64x64 w8": lambda: with_triton(*given, 64, 64, 8, 2),
            "Triton 64x32 w8": lambda: with_triton(*given, 64, 32, 8, 5),
            "Triton 32x64 w8": lambda: with_triton(*given, 32, 64, 8, 3),
        },
        lambda: reference(*given, torch.float32),
        tolerance=2e-2,  # torch rounds its scores to bf16
    )


SUITES: Suites = {"mla_decode": [workload]}
