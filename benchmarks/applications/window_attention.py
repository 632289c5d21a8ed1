"""Sliding-window attention with ALiBi and grouped heads, beside FlexAttention."""

from functools import cache, partial

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from workload import Suites, Workload, application, example, randn

kernel = example("applications/window_attention").window_attention


def reference(q: Tensor, k: Tensor, v: Tensor, slopes: Tensor, window: int, scale: float) -> Tensor:
    o, positions = torch.empty_like(q, dtype=torch.float32), torch.arange(q.shape[2], device=q.device)
    distance, group = positions[:, None] - positions, q.shape[1] // k.shape[1]
    for h, slope in enumerate(slopes):
        scores = q[:, h].float() @ k[:, h // group].float().mT * scale - slope * distance
        weights = scores.masked_fill_((distance < 0) | (distance >= window), -torch.inf).softmax(-1)
        o[:, h] = weights @ v[:, h // group].float()
    return o


def workload(B: int = 2, H: int = 32, G: int = 8, S: int = 8192, window: int = 1024) -> Workload:
    q, k, v, scale = randn(B, H, S, 128), randn(B, G, S, 128), randn(B, G, S, 128), 128**-0.5
    slopes = 2 ** (-8 * torch.arange(1, H + 1, device="cuda") / H)
    given = q, k, v, slopes, window, scale
    compiled = cache(lambda: torch.compile(flex_attention, dynamic=False))
    mask = cache(lambda: create_block_mask(lambda b, h, i, j: (j <= i) & (i - j < window), None, None, S, S))

    def biased(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return score - slopes[h] * (i - j)

    tiles = [(128, 128, 8), (128, 64, 8), (64, 64, 4)]
    return application(
        "window_attention",
        f"window attention {B}x{H}x{S}x128 on {G} heads, {window} keys, ALiBi",
        {f"{bm}x{bn} w{warps}": partial(kernel, *given, BM=bm, BN=bn, WARPS=warps) for bm, bn, warps in tiles},
        {"FlexAttention": lambda: compiled()(q, k, v, biased, mask(), scale, enable_gqa=True)},
        partial(reference, *given),
    )


SUITES: Suites = {"window_attention": [workload]}
