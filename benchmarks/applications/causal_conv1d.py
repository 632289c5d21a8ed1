"""A depthwise causal convolution with SiLU, beside FLA and `torch.compile`."""

import torch
import torch.nn.functional as F
from torch import Tensor
from workload import Call, Suites, Workload, application, example

kernel = example("applications/causal_conv1d").causal_conv1d


def inputs(B: int, S: int, D: int) -> tuple[Tensor, ...]:
    return tuple(torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in ((B, S, D), (D, 4), (D,)))


def reference(x: Tensor, weight: Tensor, bias: Tensor, dtype: torch.dtype) -> Tensor:
    padded, acc = F.pad(x, (0, 0, 3, 0)), bias.to(dtype)
    for i in range(4):
        acc = acc + padded[:, i : i + x.shape[1]] * weight[:, i].to(dtype)
    return F.silu(acc)


def workload(B: int = 4, S: int = 4096, D: int = 3072) -> Workload:
    given = inputs(B, S, D)
    compiled = torch.compile(lambda *given: reference(*given, torch.float32).bfloat16())

    def fla() -> Tensor:
        from fla.modules.causal_conv1d import causal_conv1d

        return causal_conv1d(*given, activation="silu")[0]

    def ours(BT: int, BD: int, WARPS: int) -> Call:
        return lambda: kernel(*given, BT=BT, BD=BD, WARPS=WARPS)

    return application(
        "causal_conv1d",
        f"causal conv1d {B}x{S}x{D}, width 4",
        {"32x128 w4": ours(32, 128, 4), "64x128 w8": ours(64, 128, 8), "16x256 w4": ours(16, 256, 4)},
        {"torch.compile": lambda: compiled(*given), "FLA": fla},
        lambda: reference(*given, torch.float32),
    )


SUITES: Suites = {"causal_conv1d": [workload]}
