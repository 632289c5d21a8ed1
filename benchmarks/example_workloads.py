"""The example kernels as written, beside their peers. Memory-bound work counts each byte once."""

from collections.abc import Callable
from functools import partial

import torch
import triton
from peers import triton_add, triton_matmul_call, triton_softmax
from workload import Suites, Workload, Writes, example, randn

_OTHER_SHAPES = [
    (1024,) * 3,
    (2048,) * 3,
    (4096, 14336, 4096),
    (4096, 4096, 14336),
    (3000, 5000, 2056),
    (128, 8192, 8192),
]


def matmul(m: int, n: int, k: int) -> Workload:
    kernel = example("matmul_hopper").matmul
    return product(m, n, k, "matmul_hopper", lambda a, b, c: kernel(a, b, c=c))


def product(m: int, n: int, k: int, name: str, ours: Callable[..., object]) -> Workload:
    """C[M,N] = A[M,K] @ B[N,K].T, as in a linear layer. `ours` takes A, B and C."""
    a, b, c = randn(m, k), randn(n, k), randn(m, n)
    peers = {
        "cuBLAS": lambda: torch.mm(a, b.T, out=c),
        "Triton 128x256": triton_matmul_call(a, b, c, 128, 256, 8, 4),
        "Triton 128x128": triton_matmul_call(a, b, c, 128, 128, 4, 3),
        "Triton 128x64": triton_matmul_call(a, b, c, 128, 64, 4, 5),
    }
    return Workload(
        f"matmul bf16 {m}x{n}x{k}",
        2e-12 * m * n * k,
        "TFLOP/s",
        {name: lambda: ours(a, b, c)},
        peers,
        Writes(c, lambda rows: a[rows].double() @ b.double().T, rtol=2**-7, atol=k * 1e-5),
    )


def add() -> Workload:
    x, y, out = (randn(1 << 27, dtype=torch.float32) for _ in range(3))
    kernel = example("add").add
    peers = {
        "torch": lambda: torch.add(x, y, out=out),
        "Triton": lambda: triton_add[(x.numel() // 1024,)](x, y, out, x.numel(), 1024),
    }
    ours = {"add": lambda: kernel(x, y, out=out)}
    return Workload("add f32 2^27", 12e-9 * x.numel(), "GB/s", ours, peers, Writes(out, lambda rows: x[rows] + y[rows]))


def transpose() -> Workload:
    x, y = randn(8192, 16384, dtype=torch.float32), randn(16384, 8192, dtype=torch.float32)
    compiled = torch.compile(lambda t: t.T.contiguous(), dynamic=False)
    ours = {kernel.name: lambda kernel=kernel: kernel(x, y=y) for kernel in example("transpose")}
    peers = {"torch": lambda: y.copy_(x.T), "torch.compile": lambda: compiled(x)}
    return Workload(
        "transpose f32 8192x16384", 8e-9 * x.numel(), "GB/s", ours, peers, Writes(y, lambda rows: x.T[rows])
    )


def softmax(rows: int, cols: int) -> Workload:
    kernel = example("softmax").softmax
    return row_softmax(rows, cols, "softmax", lambda x, y: kernel(x, y=y))


def row_softmax(rows: int, cols: int, name: str, run: Callable[..., object]) -> Workload:
    x, y, block = randn(rows, cols), randn(rows, cols), triton.next_power_of_2(cols)
    peers = {"torch": lambda: torch.softmax(x, -1)} | {
        f"Triton {n} warps": lambda n=n: triton_softmax[(rows,)](x, y, cols, block, num_warps=n) for n in (4, 8, 16)
    }
    return Workload(
        f"softmax bf16 {rows}x{cols}",
        4e-9 * x.numel(),
        "GB/s",
        {name: lambda: run(x, y)},
        peers,
        Writes(y, lambda some: torch.softmax(x[some].double(), -1), rtol=2**-7),
    )


SUITES: Suites = {
    "matmul": [partial(matmul, size, size, size) for size in (4096, 8192)],
    "add": [add],
    "transpose": [transpose],
    "softmax": [partial(softmax, *shape) for shape in [(32768, 4096), (8192, 16384), (16384, 5000)]],
    "matmul-shapes": [partial(matmul, *shape) for shape in _OTHER_SHAPES],
}
