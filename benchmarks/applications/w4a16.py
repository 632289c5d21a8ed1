"""A matmul with 4-bit weights, beside torch's and cuBLAS on `bf16` weights."""

from functools import cache, partial

import torch
from torch import Tensor
from workload import Suites, Workload, application, example

kernel = example("applications/w4a16").w4a16
TILES = {16: [(16, 64, 4), (16, 32, 4), (16, 32, 2)], 512: [(128, 128, 8), (256, 128, 8), (128, 64, 4)]}
"""By the number of rows."""


def weights(n: int, k: int) -> tuple[Tensor, ...]:
    w = torch.randint(256, (n, k // 2), dtype=torch.uint8, device="cuda")
    scales = (torch.rand(k // 128, n, device="cuda") / 50 + 0.01).bfloat16()
    return w, scales, torch.randint(6, 10, (k // 128, n), device="cuda").bfloat16()


def dense(w: Tensor, scales: Tensor, points: Tensor) -> Tensor:
    q = torch.stack([w & 15, w >> 4], dim=-1).view(len(w), -1, 128).float()
    return ((q - points.T[..., None]) * scales.T[..., None]).reshape(len(w), -1)


def reference(x: Tensor, *packed: Tensor) -> Tensor:
    return x.double() @ dense(*packed).double().T


def workload(m: int, n: int = 8192, k: int = 8192) -> Workload:
    w, scales, points = packed = weights(n, k)
    in_bf16 = cache(lambda: dense(*packed).bfloat16())

    @cache
    def in_torch() -> tuple[Tensor, int, Tensor]:
        """It takes the first weight in the high bits, and means (q - 8) * scale + offset."""
        offsets = (8 - points) * scales
        return torch._convert_weight_to_int4pack(w << 4 | w >> 4, 8), 128, torch.stack([scales, offsets], dim=-1)

    x = torch.randn(m, k, device="cuda").bfloat16()
    ours = {f"{bm}x{bn} w{warps}": partial(kernel, x, *packed, BM=bm, BN=bn, WARPS=warps) for bm, bn, warps in TILES[m]}
    peers = {
        "torch int4": lambda: torch._weight_int4pack_mm(x, *in_torch()),
        "cuBLAS on bf16 weights": lambda: x @ in_bf16().T,
    }
    return application("w4a16", f"W4A16 matmul {m}x{n}x{k}", ours, peers, partial(reference, x, *packed))


SUITES: Suites = {"w4a16": [partial(workload, m) for m in TILES]}
