"""A gated linear recurrence along time, beside FLA."""

import torch
import torch.nn.functional as F
from torch import Tensor
from workload import Call, Suites, Workload, application, example

kernel = example("applications/selective_scan").selective_scan


def inputs(B: int, S: int, D: int) -> tuple[Tensor, ...]:
    x, g = torch.randn(2, B, S, D, device="cuda", dtype=torch.bfloat16)
    return x, F.logsigmoid(g + 3)


def reference(x: Tensor, g: Tensor, dtype: torch.dtype) -> Tensor:
    y = x.to(dtype)
    for t in range(1, x.shape[1]):
        y[:, t] += g[:, t].to(dtype).exp() * y[:, t - 1]
    return y


def workload(B: int = 4, S: int = 4096, D: int = 3072) -> Workload:
    given = inputs(B, S, D)

    def fla(name: str) -> Tensor:
        from fla.ops import hgrn

        return getattr(hgrn, name)(*given)[0]

    def ours(BT: int, BD: int, WARPS: int) -> Call:
        return lambda: kernel(*given, BT=BT, BD=BD, WARPS=WARPS)

    return application(
        "selective_scan",
        f"selective scan {B}x{S}x{D}",
        {
            "64x64 w4": ours(64, 64, 4),
            "32x32 w4": ours(32, 32, 4),
            "64x32 w1": ours(64, 32, 1),
            "32x32 w1": ours(32, 32, 1),
        },
        {"FLA chunk": lambda: fla("chunk_hgrn"), "FLA recurrent": lambda: fla("fused_recurrent_hgrn")},
        lambda: reference(*given, torch.float32),
    )


SUITES: Suites = {"selective_scan": [workload]}
