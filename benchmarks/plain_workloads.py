"""The plain kernels, which name no layout and no barrier, beside cuBLAS and cuDNN."""

from functools import partial

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from workload import Suites, Workload, Writes, example, randn


def matmul(size: int, order: str) -> Workload:
    a, b, c = randn(size, size), randn(size, size), randn(size, size)
    b, kernel = b.T if order == "[N, K]" else b, example("matmul").matmul
    return Workload(
        f"matmul bf16 {size}x{size}x{size}, b stored as {order}",
        2e-12 * size**3,
        "TFLOP/s",
        {"matmul": lambda: kernel(a, b, c=c)},
        {"cuBLAS": lambda: torch.mm(a, b, out=c)},
        Writes(c, lambda rows: a[rows].double() @ b.double(), rtol=2**-7, atol=size * 1e-5),
    )


def linear(batch: int, size: int, activation: str, tile: tuple[int, int] | None = None) -> Workload:
    x, w, y, bias = *(randn(batch, size, size) for _ in range(3)), randn(batch, size)
    kernel, apply = example("linear").linear, getattr(functional, activation)
    tiles, suffix = ({"BM": tile[0], "BN": tile[1]}, f", {tile[0]}x{tile[1]} tiles") if tile else ({}, "")
    return Workload(
        f"{batch} x matmul bf16 {size}x{size}x{size}, bias and {activation}{suffix}",
        2e-12 * batch * size**3,
        "TFLOP/s",
        {"linear": lambda: kernel(x, w, bias, y=y, ACTIVATION=activation, **tiles)},
        {"cuBLAS, the bare product": lambda: torch.bmm(x, w.mT, out=y)},
        Writes(
            y,
            lambda some: apply(x[some].double() @ w[some].double().mT + bias[some, None].double()),
            rtol=2**-7,
            atol=size * 1e-5,
        ),
    )


def attention(depth: int, length: int, causal: bool) -> Workload:
    """16,384 tokens and a hidden size of 2,048. Causal counts half."""
    q, k, v, o = (randn(16384 // length, 2048 // depth, length, depth) for _ in range(4))
    kernel = example("attention").attention

    def peer(backend: SDPBackend) -> torch.Tensor:
        with sdpa_kernel(backend):
            return functional.scaled_dot_product_attention(q, k, v, is_causal=causal)

    return Workload(
        f"attention forward d={depth} s={length}{' causal' * causal}",
        4e-12 * q.numel() * length / (1 + causal),
        "TFLOP/s",
        {"attention": lambda: kernel(q, k, v, depth**-0.5, o=o, CAUSAL=causal)},
        {
            "cuDNN": lambda: peer(SDPBackend.CUDNN_ATTENTION),
            "FlashAttention-2": lambda: peer(SDPBackend.FLASH_ATTENTION),
        },
        Writes(
            o,
            lambda some: functional.scaled_dot_product_attention(
                *(x[some].float() for x in (q, k, v)), is_causal=causal
            ),
            rtol=2**-6,
            atol=2**-7,
        ),
    )


SUITES: Suites = {
    "plain": [
        *(partial(matmul, size, order) for size in (4096, 8192) for order in ("[K, N]", "[N, K]")),
        *(partial(linear, batch, size, kind) for batch, size in ((4, 4096), (2, 8192)) for kind in ("relu", "silu")),
    ],
    "plain-small-tiles": [partial(linear, batch, size, "relu", (128, 128)) for batch, size in ((4, 4096), (8, 2048))],
    "plain-attention": [
        partial(attention, *shape, causal)
        for shape in ((128, 2048), (128, 8192), (64, 8192))
        for causal in (False, True)
    ],
}
