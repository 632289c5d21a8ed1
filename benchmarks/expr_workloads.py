"""`tw.expr` beside `torch.compile`. Both allocate their result."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from workload import Returns, Suites, Workload, randn

import tilewright as tw

GATED = "x * sigmoid(x) + b[None, :]"
SOFTMAX = "exp(x - max(x, axis=1)[:, None]) / sum(exp(x - max(x, axis=1)[:, None]), axis=1)[:, None]"


def compare(name: str, text: str, function: Callable, atol: float, x: torch.Tensor, **others: torch.Tensor) -> Workload:
    compiled = torch.compile(function, dynamic=False, fullgraph=True)

    def reference(rows: slice) -> torch.Tensor:
        return function(x[rows].double(), *(other.double() for other in others.values()))

    return Workload(
        f"{name}, {str(x.dtype).removeprefix('torch.')} {x.shape[0]}x{x.shape[1]}",
        2e-9 * x.nbytes,
        "GB/s",
        {"tw.expr": partial(tw.expr, text, x=x, **others)},
        {"torch.compile": partial(compiled, x, *others.values())},
        Returns(x.dtype, len(x), reference, rtol=1e-5 if x.dtype == torch.float32 else 2**-6, atol=atol),
    )


def gated(x: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return x * torch.sigmoid(x) + b[None, :]


def softmax(x: torch.Tensor) -> torch.Tensor:
    return torch.softmax(x, dim=1)


def gated_rows(dtype: torch.dtype, rows: int, cols: int) -> Workload:
    x, b = randn(rows, cols, dtype=dtype), randn(cols, dtype=dtype)
    return compare(f"`{GATED}`", GATED, gated, 1e-5 if dtype == torch.float32 else 2**-4, x, b=b)


def softmax_rows(dtype: torch.dtype, rows: int, cols: int) -> Workload:
    # A sum of `bf16` is `f32`, so that softmax says where it widens and narrows, as torch's does unasked.
    text = SOFTMAX if dtype == torch.float32 else f"({SOFTMAX.replace('(x', '(x.to(f32)')}).to(bf16)"
    return compare("row softmax", text, softmax, 1e-9, randn(rows, cols, dtype=dtype))


def workloads() -> Iterator[Callable[[], Workload]]:
    for dtype in (torch.float32, torch.bfloat16):
        for shape in ((32768, 4096), (16384, 5000)):
            yield from (partial(make, dtype, *shape) for make in (gated_rows, softmax_rows))
        yield partial(softmax_rows, dtype, 1024, 131072)


SUITES: Suites = {"expr": list(workloads())}
