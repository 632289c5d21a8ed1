"""Sums of bags of rows, and the gradient of an embedding, beside torch and Triton."""

from functools import partial

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from workload import Suites, Workload, application, example

module = example("applications/embedding_grad")


@triton.jit
def add_rows(ids, grad, table, D: tl.constexpr, ROWS: tl.constexpr, BD: tl.constexpr):
    cols, rows = (
        tl.program_id(0) * BD + tl.arange(0, BD)[None, :],
        tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None],
    )
    tl.atomic_add(table + tl.load(ids + rows) * D + cols, tl.load(grad + rows * D + cols), sem="relaxed")


def with_triton(ids: Tensor, grad: Tensor, v: int, rows: int, bd: int) -> Tensor:
    n, d = grad.shape
    table = grad.new_zeros(v, d)
    add_rows[d // bd, n // rows](ids, grad, table, d, rows, bd)
    return table


def bags(v: int, d: int, b: int) -> tuple[Tensor, ...]:
    starts = F.pad(torch.randint(80, (b,), device="cuda").cumsum(0), (1, 0))
    return torch.randn(v, d, device="cuda"), torch.randint(v, (int(starts[-1]),), device="cuda"), starts


def bag_sum(table: Tensor, ids: Tensor, starts: Tensor) -> Tensor:
    return F.embedding_bag(ids, table, starts, mode="sum", include_last_offset=True)


def index_add(ids: Tensor, grad: Tensor, v: int) -> Tensor:
    return grad.new_zeros(v, grad.shape[1]).index_add_(0, ids, grad)


def forward(rows: int = 1_000_000, b: int = 16384) -> Workload:
    args = bags(rows, 128, b)
    ours = {f"{r} w{w}": partial(module.bag_sum, *args, ROWS=r, WARPS=w) for r, w in [(16, 1), (4, 1), (16, 4)]}
    return application(
        "bag_sum",
        f"{b} embedding bags from {rows}x128",
        ours,
        {"torch": partial(bag_sum, *args)},
        partial(bag_sum, *args),
        1e-5,
    )


def backward(v: int = 32000, n: int = 65536) -> Workload:
    ids, grad = torch.randint(v, (n,), device="cuda"), torch.randn(n, 1024, device="cuda")
    tiles = [(4, 512), (2, 1024), (2, 256)]
    ours = {f"{r}x{bd}": partial(module.scatter_add, ids, grad, V=v, ROWS=r, BD=bd) for r, bd in tiles}
    peers = {f"Triton {r}x{bd}": partial(with_triton, ids, grad, v, r, bd) for r, bd in tiles[:2]}
    peers["torch index_add"] = partial(index_add, ids, grad, v)
    peers["torch dense_backward"] = lambda: torch.ops.aten.embedding_dense_backward(grad, ids, v, -1, False)
    return application(
        "scatter_add",
        f"embedding gradient, {n} rows into {v}x1024",
        ours,
        peers,
        lambda: index_add(ids, grad.double(), v),
        1e-5,
    )


SUITES: Suites = {"embedding_grad": [forward, backward]}
