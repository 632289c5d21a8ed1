"""Chunked linear attention with a scalar decay, beside FLA."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from workload import Call, Suites, Workload, application, example

kernel = example("applications/chunk_linear").chunk_linear


def inputs(B: int, S: int, H: int, D: int) -> tuple[Any, ...]:
    q, k, v = torch.randn(3, B, S, H, D, device="cuda", dtype=torch.bfloat16)
    return q, k, v, F.logsigmoid(torch.randn(B, S, H, device="cuda") + 3), D**-0.5


def reference(q: Tensor, k: Tensor, v: Tensor, g: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
    q, k, v, g = (x.to(dtype) for x in (q, k, v, g))
    state, o = q.new_zeros(*q[:, 0].shape, v.shape[-1]), torch.empty_like(v)
    for t in range(q.shape[1]):
        state = state * g[:, t, :, None, None].exp() + k[:, t, :, :, None] * v[:, t, :, None, :]
        o[:, t] = (q[:, t, :, None, :] @ state)[:, :, 0] * scale
    return o


def workload(B: int = 4, S: int = 4096, H: int = 16) -> Workload:
    q, k, v, g, scale = given = inputs(B, S, H, 128)

    def fla(name: str) -> Tensor:
        from fla.ops import simple_gla

        return getattr(simple_gla, name)(q, k, v, g=g, scale=scale)[0]

    def ours(C: int, BV: int, WARPS: int) -> Call:
        return lambda: kernel(*given, C=C, BV=BV, WARPS=WARPS)

    return application(
        "chunk_linear",
        f"chunked linear attention {B}x{S}x{H}x128",
        {
            "64x64 w4": ours(64, 64, 4),
            "64x64 w8": ours(64, 64, 8),
            "128x64 w8": ours(128, 64, 8),
            "64x32 w4": ours(64, 32, 4),
        },
        {"FLA chunk": lambda: fla("chunk_simple_gla"), "FLA fused_chunk": lambda: fla("fused_chunk_simple_gla")},
        lambda: reference(*given, torch.float32),
    )


SUITES: Suites = {"chunk_linear": [workload]}
