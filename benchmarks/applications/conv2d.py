"""A 3 by 3 convolution with channels last, beside cuDNN."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from workload import Suites, Workload, application, example

kernel = example("conv2d").conv2d


def plain(x: Tensor, filters: Tensor) -> Tensor:
    return F.conv2d(x.permute(0, 3, 1, 2), filters.permute(0, 3, 1, 2), padding=1).permute(0, 2, 3, 1)


def workload(batch: int = 128) -> Workload:
    x, filters = (torch.randn(shape, device="cuda").bfloat16() for shape in [(batch, 28, 28, 256), (256, 3, 3, 256)])
    ours = {f"128x{n}": partial(kernel, x, filters, PAD=1, BN=n) for n in (128, 256)}
    return application(
        "conv2d",
        f"conv2d bf16 {batch}x28x28x256, 256 filters of 3x3",
        ours,
        {"cuDNN": partial(plain, x, filters)},
        lambda: plain(x.float(), filters.float()),
    )


SUITES: Suites = {"conv2d": [workload]}
