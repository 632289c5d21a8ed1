"""Rotary embedding, a convolution and an int4 matmul, as the plain examples have them, beside torch's own ops."""

from functools import partial

import torch
from workload import Returns, Suites, Workload, Writes, example, randn

_GROUP = 128


def turn(x: torch.Tensor, cosines: torch.Tensor, sines: torch.Tensor) -> torch.Tensor:
    (u, v), c, s = x.chunk(2, dim=-1), cosines[:, None], sines[:, None]
    return torch.cat((u * c - v * s, v * c + u * s), dim=-1).to(x.dtype)


def rotary(batch: int, tokens: int, heads: int, dim: int) -> Workload:
    x, y = randn(batch, tokens, heads, dim), randn(batch, tokens, heads, dim)
    angles = torch.outer(torch.arange(tokens, device="cuda"), 1e4 ** -torch.linspace(0, 1, dim // 2, device="cuda"))
    cosines, sines = angles.cos(), angles.sin()
    kernel, compiled = example("rotary").rotary, torch.compile(turn, dynamic=False, fullgraph=True)
    return Workload(
        f"rotary bf16 {batch}x{tokens}x{heads}x{dim}",
        2e-9 * x.nbytes,
        "GB/s",
        {"rotary": lambda: kernel(x, cosines, sines, y=y)},
        {"torch": lambda: turn(x, cosines, sines), "torch.compile": lambda: compiled(x, cosines, sines)},
        Writes(y, lambda some: turn(x[some].double(), cosines.double(), sines.double()), rtol=2**-7, atol=1e-5),
    )


def conv2d(batch: int, side: int, channels: int, count: int, stride: int) -> Workload:
    """3 by 3, padded by 1. torch sees the same memory as NCHW with channels last, which is cuDNN's fastest."""
    x, filters = randn(batch, side, side, channels), randn(count, 3, 3, channels)
    out = (side - 1) // stride + 1
    y, kernel = randn(batch, out, out, count), example("conv2d").conv2d
    images, weights = x.permute(0, 3, 1, 2), filters.permute(0, 3, 1, 2)

    def convolve(images: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.conv2d(images, weights, stride=stride, padding=1)

    return Workload(
        f"conv2d bf16 {batch}x{side}x{side}x{channels}, {count} filters of 3x3, stride {stride}",
        2e-12 * y.numel() * 9 * channels,
        "TFLOP/s",
        {"conv2d": lambda: kernel(x, filters, y=y, STRIDE=stride, PAD=1)},
        {"torch": lambda: convolve(images, weights)},
        Writes(
            y,
            lambda some: convolve(images[some].double().contiguous(), weights.double().contiguous()).permute(
                0, 2, 3, 1
            ),
            rtol=2**-7,
            atol=9 * channels * 1e-5,
        ),
    )


def matmul_int4(m: int, n: int, k: int) -> Workload:
    """Every peer is credited with the bytes of the packed weights, so the ratios are those of the times."""
    a, c = randn(m, k), randn(m, n)
    levels = torch.randint(-8, 8, (n, k), device="cuda", dtype=torch.int32)
    scales = (torch.rand(n, k // _GROUP, device="cuda") / 8).to(torch.bfloat16)
    w = ((levels[:, ::2] & 15) | (levels[:, 1::2] & 15) << 4).to(torch.uint8).contiguous()
    # Rounded to bf16, as the kernel's operand is.
    weights = levels.to(torch.bfloat16) * scales.repeat_interleave(_GROUP, dim=1)
    # torch's int4 matmul takes the levels plus 8, the high bits first, and an offset beside each scale.
    biased = ((levels[:, ::2] + 8) << 4 | (levels[:, 1::2] + 8)).to(torch.uint8).contiguous()
    packed = torch.ops.aten._convert_weight_to_int4pack(biased, 8)
    affine = torch.stack((scales.T, torch.zeros_like(scales.T)), dim=-1).contiguous()
    kernel = example("matmul_int4").matmul_int4
    peers = {
        "torch int4": lambda: torch.ops.aten._weight_int4pack_mm(a, packed, _GROUP, affine),
        "cuBLAS on bf16 weights": lambda: torch.mm(a, weights.T, out=c),
    }
    return Workload(
        f"matmul int4 {m}x{n}x{k}",
        1e-9 * (a.nbytes + w.nbytes + scales.nbytes + c.nbytes),
        "GB/s",
        {"matmul_int4": lambda: kernel(a, w, scales, c=c)},
        peers,
        Writes(c, lambda rows: a[rows].double() @ weights.double().T, rtol=2**-7, atol=k * 1e-5),
    )


def matmul_mxfp4(m: int, n: int, k: int) -> Workload:
    x, w = randn(m, k), torch.randint(256, (n, k // 2), device="cuda", dtype=torch.uint8)
    scales = torch.randint(120, 128, (n, k // 32), device="cuda", dtype=torch.uint8)
    levels, codes = x.new_tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]), torch.stack([w & 15, w >> 4], dim=-1).view(n, k).int()
    factors = torch.exp2(scales.float() - 127).bfloat16().repeat_interleave(32, dim=1)
    weights, kernel = torch.cat([levels, -levels])[codes] * factors, example("matmul_mxfp4").matmul_mxfp4
    tiles = {"BM": 16, "BN": 64, "BK": 512, "WARPS": 4} if m <= 16 else {"BM": 256}
    return Workload(
        f"matmul mxfp4 {m}x{n}x{k}",
        2e-12 * m * n * k,
        "TFLOP/s",
        {"matmul_mxfp4": partial(kernel, x, w, scales, **tiles)},
        {"cuBLAS on bf16 weights": lambda: x @ weights.T},
        Returns(torch.bfloat16, m, lambda rows: x[rows].double() @ weights.double().T, rtol=2**-7, atol=k * 1e-5),
    )


SUITES: Suites = {
    "other-examples": [
        partial(rotary, 4, 4096, 32, 128),
        *(
            partial(conv2d, *shape)
            for shape in [(128, 28, 128, 128, 1), (128, 14, 256, 256, 1), (128, 28, 256, 512, 2)]
        ),
        *(partial(matmul_int4, *shape) for shape in [(1, 8192, 8192), (16, 8192, 8192), (16, 28672, 8192)]),
        *(partial(matmul_mxfp4, m, 8192, 8192) for m in (16, 512)),
    ]
}
