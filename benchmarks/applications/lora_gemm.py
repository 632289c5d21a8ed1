"""A linear layer with a low-rank adapter, beside three calls of cuBLAS and `torch.compile`."""

from functools import cache, partial

import torch
from torch import Tensor
from workload import Suites, Workload, application, example, randn

kernel = example("applications/lora_gemm").lora_gemm


def with_torch(x: Tensor, w: Tensor, down: Tensor, up: Tensor, scale: float) -> Tensor:
    return (x @ w.T).addmm_(x @ down.T, up.T, alpha=scale)


def workload(m: int = 4096, n: int = 4096, k: int = 4096, rank: int = 16) -> Workload:
    given = randn(m, k), randn(n, k) / k**0.5, randn(rank, k) / k**0.5, randn(n, rank) / rank**0.5
    ours = {f"{bm}x{bn}": partial(kernel, *given, 0.5, BM=bm, BN=bn) for bm, bn in [(128, 256), (256, 128), (128, 128)]}
    compiled = cache(lambda: torch.compile(with_torch))
    return application(
        "lora_gemm",
        f"LoRA matmul {m}x{n}x{k}, rank {rank}",
        ours,
        {"cuBLAS": partial(with_torch, *given, 0.5), "torch.compile": lambda: compiled()(*given, 0.5)},
        lambda: with_torch(*(x.float() for x in given), 0.5),
    )


SUITES: Suites = {"lora_gemm": [workload]}
