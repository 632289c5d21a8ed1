"""The workloads of `tilewright.library`, each with its peers."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from example_workloads import product, row_softmax
from workload import Returns, Suites, Workload, Writes, randn

from tilewright import library

MATMUL_SHAPES = [
    *((size,) * 3 for size in (1024, 2048, 4096, 8192)),
    (4096, 14336, 4096),
    (4096, 4096, 14336),
    (3000, 5000, 2056),
    (128, 8192, 8192),
]
ROW_SHAPES = [(32768, 4096), (8192, 16384), (16384, 5000)]


def matmul(m: int, n: int, k: int) -> Workload:
    return product(m, n, k, "library.matmul", lambda a, b, c: library.matmul(a, b.T, out=c))


def fp8(fast: bool, size: int = 8192) -> Workload:
    a, b = (randn(size, size).to(torch.float8_e4m3fn) for _ in range(2))
    c, one = randn(size, size), torch.ones((), device="cuda")
    return Workload(
        f"matmul fp8 {size}x{size}x{size}, {'fast' if fast else 'promoted'} accumulation",
        2e-12 * size**3,
        "TFLOP/s",
        {"library.matmul": lambda: library.matmul(a, b.T, scale_a=one, scale_b=one, out=c, fast_accumulation=fast)},
        {"cuBLAS": lambda: torch._scaled_mm(a, b.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=fast)},
        Writes(
            c, lambda rows: a[rows].double() @ b.double().T, rtol=2**-5 if fast else 2**-7, atol=4.0 if fast else 0.25
        ),
    )


def total() -> Workload:
    x = randn(1 << 27, dtype=torch.float32)
    ours, peers = {"library.sum": lambda: library.sum(x)}, {"torch": x.sum}
    check = Returns(torch.float32, 1, lambda _: x.double().sum()[None], atol=0.1)
    return Workload("sum f32 2^27", 4e-9 * x.numel(), "GB/s", ours, peers, check)


def softmax(rows: int, cols: int) -> Workload:
    return row_softmax(rows, cols, "library.softmax", lambda x, y: library.softmax(x, out=y))


def layer_norm(rows: int, cols: int) -> Workload:
    x, y, w = randn(rows, cols), randn(rows, cols), randn(cols)

    def norm(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
        return F.layer_norm(x, w.shape, w, w)

    compiled = torch.compile(norm, dynamic=False)
    return Workload(
        f"layer norm bf16 {rows}x{cols}",
        4e-9 * x.numel(),
        "GB/s",
        {"library.layer_norm": lambda: library.layer_norm(x, w, w, out=y)},
        {"torch": lambda: norm(x, w), "torch.compile": lambda: compiled(x, w)},
        Writes(y, lambda some: norm(x[some].double(), w.double()), rtol=2**-7, atol=1e-4),
    )


def against_a_copy(make: Callable[[int, int], Workload], rows: int, cols: int) -> Workload:
    workload = make(rows, cols)
    assert isinstance(workload.check, Writes)
    target, source = workload.check.output, torch.empty_like(workload.check.output)
    peers = {"a plain copy": lambda: target.copy_(source)}
    return replace(workload, name=f"{workload.name}, against a copy", peers=peers)


def norms() -> Iterator[Callable[[], Workload]]:
    for make in (softmax, layer_norm):
        for rows, cols in ROW_SHAPES:
            yield partial(make, rows, cols)
            if cols & cols - 1:  # where the peers pad to a power of two, and are weak
                yield partial(against_a_copy, make, rows, cols)


SUITES: Suites = {
    "library": [partial(matmul, *shape) for shape in MATMUL_SHAPES],
    "fp8": [partial(fp8, fast) for fast in (False, True)],
    "sum": [total],
    "norms": list(norms()),
}
