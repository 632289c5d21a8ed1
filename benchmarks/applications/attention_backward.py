"""The gradients of causal attention, beside cuDNN and FlashAttention-2."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from workload import Call, Suites, Workload, application, example

module = example("applications/attention_backward")


def reference(q: Tensor, k: Tensor, v: Tensor, do: Tensor, scale: float, dtype: torch.dtype) -> list[Tensor]:
    """The result, the log-sum-exp and the three gradients, by autograd, a head at a time."""
    future, found = torch.ones(q.shape[2], q.shape[2], dtype=torch.bool, device=q.device).triu(1), []
    for *head, grad in zip(*(x.flatten(0, 1) for x in (q, k, v, do))):
        query, key, value = head = [x.to(dtype).requires_grad_() for x in head]
        scores = (query * scale @ key.T).masked_fill(future, -torch.inf)
        o = scores.softmax(-1) @ value
        found.append(
            (
                o.detach().to(q.dtype),
                scores.detach().logsumexp(-1).float(),
                *torch.autograd.grad(o, head, grad.to(dtype)),
            )
        )
    return [torch.stack(x).unflatten(0, q.shape[:2]) for x in zip(*found)]


def workload(B: int = 2, H: int = 16, S: int = 4096) -> Workload:
    q, k, v, do = torch.randn(4, B, H, S, 128, device="cuda", dtype=torch.bfloat16)
    scale = 128**-0.5
    o, lse, *want = reference(q, k, v, do, scale, torch.float32)
    leaves, forward = [x.detach().requires_grad_() for x in (q, k, v)], {}

    def sdpa(backend: SDPBackend) -> tuple[Tensor, ...]:
        if backend not in forward:
            with sdpa_kernel(backend):
                forward[backend] = F.scaled_dot_product_attention(*leaves, is_causal=True)
        return torch.autograd.grad(forward[backend], leaves, do, retain_graph=True)

    def ours(first: tuple[int, int], second: tuple[int, int], WARPS: int) -> Call:
        def call() -> tuple[Tensor, ...]:
            dq, deltas = module.queries(q, k, v, o, do, lse, scale, BM=first[0], BN=first[1], WARPS=WARPS)
            return dq, *module.keys(q, k, v, do, lse, deltas, scale, BM=second[0], BN=second[1], WARPS=WARPS)

        return call

    return application(
        "attention_backward",
        f"causal attention backward {B}x{H}x{S}x128",
        {
            "128x64+64x128 w8": ours((128, 64), (64, 128), 8),
            "128x128+64x128 w8": ours((128, 128), (64, 128), 8),
            "128x64+32x128 w8": ours((128, 64), (32, 128), 8),
            "64x64+64x64 w4": ours((64, 64), (64, 64), 4),
        },
        {
            "FlashAttention-2": lambda: sdpa(SDPBackend.FLASH_ATTENTION),
            "cuDNN": lambda: sdpa(SDPBackend.CUDNN_ATTENTION),
        },
        lambda: want,
    )


SUITES: Suites = {"attention_backward": [workload]}
