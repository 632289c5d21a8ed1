"""The 7-point stencil, beside Triton and `torch.compile`."""

from collections.abc import Callable
from functools import cache, partial

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from workload import Call, Suites, Workload, application, example

kernel = example("applications/stencil").stencil
CENTRE, SIDE = 0.4, 0.1


@triton.jit
def march(u, v, centre, side, N: tl.constexpr, BZ: tl.constexpr, BY: tl.constexpr, BX: tl.constexpr):
    x, y = tl.program_id(0) * BX + tl.arange(0, BX)[None, :], tl.program_id(1) * BY + tl.arange(0, BY)[:, None]
    first = tl.program_id(2) * BZ
    at = (first * N + y) * N + x
    below, here = tl.load(u + at - N * N, first > 0, 0.0), tl.load(u + at)
    for step in range(BZ):
        z = first + step
        at = (z * N + y) * N + x
        above = tl.load(u + at + N * N, z < N - 1, 0.0)
        around = tl.load(u + at - N, y > 0, 0.0) + tl.load(u + at + N, y < N - 1, 0.0)
        around += tl.load(u + at - 1, x > 0, 0.0) + tl.load(u + at + 1, x < N - 1, 0.0)
        tl.store(v + at, centre * here + side * (below + above + around))
        below, here = here, above


def with_triton(u: Tensor, bz: int, by: int, bx: int, warps: int) -> Tensor:
    n, v = len(u), torch.empty_like(u)
    march[n // bx, n // by, n // bz](u, v, CENTRE, SIDE, n, bz, by, bx, num_warps=warps)
    return v


def plain(u: Tensor) -> Tensor:
    p, mid = F.pad(u, (1,) * 6), slice(1, -1)
    around = (
        p[:-2, mid, mid] + p[2:, mid, mid] + p[mid, :-2, mid] + p[mid, 2:, mid] + p[mid, mid, :-2] + p[mid, mid, 2:]
    )
    return around.mul_(SIDE).add_(u, alpha=CENTRE)


def workload(n: int = 512) -> Workload:
    u = torch.randn(n, n, n, device="cuda")

    def planes(f: Callable[..., Tensor], *args: object, **named: object) -> Call:
        """Every seventh plane, with both faces, so that the comparison needs little memory."""
        return lambda: f(u, *args, **named)[::7]

    tiles = [(16, 8, 128, 4), (32, 4, 128, 4), (8, 4, 256, 8), (1, 4, 256, 4), (2, 4, 256, 4), (4, 4, 128, 4)]
    ours = {f"{z}x{y}x{x}": planes(kernel, CENTRE, SIDE, BZ=z, BY=y, BX=x, WARPS=w) for z, y, x, w in tiles}
    peers = {"Triton {}x{}x{}".format(*t): planes(with_triton, *t) for t in tiles}
    compiled = cache(partial(torch.compile, plain))
    peers["torch.compile"] = planes(lambda u: compiled()(u))
    return application("stencil", f"7-point stencil f32 {n}x{n}x{n}", ours, peers, lambda: plain(u)[::7].clone(), 1e-5)


SUITES: Suites = {"stencil": [workload]}
