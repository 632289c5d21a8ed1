"""`library.attention` beside cuDNN, and its paged decode beside a copy of as many bytes."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from workload import Call, Suites, WithinNorm, Workload, randn

from tilewright.library import attention

SHAPES = [(size, length, causal) for size, length in ((128, 2048), (128, 8192), (64, 8192)) for causal in (False, True)]
PAGES = (16, 256)
_TOLERANCE = 0.01
"""Of the norm of each head's result. Rounding to bf16 on both sides gives about a third of it."""

Results = Sequence[torch.Tensor]


def _workload(
    name: str,
    work: float,
    unit: str,
    variant: Callable[[Any], Call],
    choices: Sequence[Any],
    peers: dict[str, Call],
    reference: Call,
) -> Workload:
    """`variant` gives our call for a choice of kernel and tiles, or for None with the library's own choice."""
    ours = {str(choice or "library.attention"): variant(choice) for choice in choices}
    return Workload(name, work, unit, ours, peers, WithinNorm(cache(reference), _TOLERANCE, dims=(2, 3)))


def _cudnn(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool) -> torch.Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return scaled_dot_product_attention(q, k, v, is_causal=causal)


def dense(backward: bool, size: int, length: int, causal: bool, choices: Sequence[Any] = (None,)) -> Workload:
    """16,384 tokens and a hidden size of 2,048. Causal counts half, and backward 2.5 forwards."""
    q, k, v, grad = (randn(16384 // length, 2048 // size, length, size) for _ in range(4))
    work = 4e-12 * q.numel() * length / (1 + causal) * (2.5 if backward else 1)
    name = f"attention {'backward' if backward else 'forward'} d={size} s={length}{' causal' * causal}"

    def gradients(forward: Callable[..., torch.Tensor]) -> Callable[[], Results]:
        inputs = [x.requires_grad_() for x in (q, k, v)]
        return partial(torch.autograd.grad, forward(*inputs, causal=causal), inputs, grad, retain_graph=True)

    def variant(choice: Any) -> Callable[[], Results]:
        if backward:
            return gradients(partial(attention, backward_choice=choice))
        return lambda: [attention(q, k, v, causal=causal, choice=choice)]

    peer = gradients(_cudnn) if backward else lambda: [_cudnn(q, k, v, causal)]
    return _workload(name, work, "TFLOP/s", variant, choices, {"cuDNN": peer}, peer)


def decode(
    page: int, choices: Sequence[Any] = (None,), batch: int = 32, heads: int = 32, kv_heads: int = 8, length: int = 8192
) -> Workload:
    """The pages are shuffled. The copy reads half as many bytes as the cache holds, and writes as many."""
    count = batch * length // page
    q, (k, v) = randn(batch, heads, 1, 128), randn(2, count, page, kv_heads, 128).transpose(2, 3)
    table = torch.randperm(count, device="cuda").view(batch, -1)
    paging = {"block_table": table.int(), "lengths": torch.full((batch,), length, device="cuda", dtype=torch.int32)}

    def exact(number: int) -> torch.Tensor:
        keys, values = (x[table[number]].transpose(0, 1).reshape(kv_heads, length, -1).double() for x in (k, v))
        logits = q[number].view(kv_heads, -1, 128).double() @ keys.mT * 128**-0.5
        return (logits.softmax(-1) @ values).view(heads, 1, -1)

    def variant(choice: Any) -> Callable[[], Results]:
        return lambda: [attention(q, k, v, choice=choice, **paging)]

    source, target = randn(2, k.numel())
    return _workload(
        f"paged decode, batch {batch}, {heads} heads on {kv_heads}, {length} keys, pages of {page}",
        2e-9 * k.nbytes,
        "GB/s",
        variant,
        choices,
        {"a copy": lambda: target.copy_(source)},
        lambda: [torch.stack([exact(number) for number in range(batch)])],
    )


SUITES: Suites = {
    "attention-forward": [partial(dense, False, *shape) for shape in SHAPES],
    "attention-backward": [partial(dense, True, *shape) for shape in SHAPES],
    "decode": [partial(decode, page) for page in PAGES],
}
