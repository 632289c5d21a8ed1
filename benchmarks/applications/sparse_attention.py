"""Block-sparse causal attention within packed documents, beside FlexAttention."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from workload import Call, Suites, Workload, application, example

kernel = example("applications/sparse_attention").sparse_attention
BLOCK = 128


def listed(blocks: Tensor) -> tuple[Tensor, ...]:
    return blocks.sum(-1).int(), blocks.int().argsort(dim=-1, descending=True, stable=True).int()


def inputs(B: int, H: int, S: int, D: int, documents: int) -> tuple[Any, ...]:
    q, k, v = torch.randn(3, B, H, S, D, device="cuda", dtype=torch.bfloat16)
    starts = torch.randint(S, (B, 1, documents - 1), device="cuda")
    document = (torch.arange(S, device="cuda")[:, None] >= starts).sum(-1).int()
    mask = (document[:, :, None] == document[:, None, :]).tril()
    blocks = mask.view(B, S // BLOCK, BLOCK, S // BLOCK, BLOCK).transpose(2, 3).flatten(3)
    whole = blocks.all(-1)
    return (q, k, v, document, *listed(whole), *listed(blocks.any(-1) & ~whole), D**-0.5), mask


def reference(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
    o = torch.empty_like(q, dtype=dtype)
    for b in range(q.shape[0]):
        for h in range(q.shape[1]):
            scores = (q[b, h].to(dtype) * scale) @ k[b, h].to(dtype).T
            o[b, h] = scores.masked_fill_(~mask[b], -torch.inf).softmax(-1) @ v[b, h].to(dtype)
    return o


def workload(B: int = 2, H: int = 16, S: int = 8192) -> Workload:
    given, mask = inputs(B, H, S, 128, 5)
    q, k, v, document, whole_counts, whole_blocks, edge_counts, edge_blocks, scale = given
    share, made = (whole_counts + edge_counts).sum().item() / whole_blocks.numel(), {}

    def allowed(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return (j <= i) & (document[b, i] == document[b, j])

    def flex() -> Tensor:
        if not made:
            lists = (x[:, None] for x in (edge_counts, edge_blocks, whole_counts, whole_blocks))
            made.update(
                mask=BlockMask.from_kv_blocks(*lists, BLOCK, allowed), call=torch.compile(flex_attention, dynamic=False)
            )
        return made["call"](q, k, v, block_mask=made["mask"], scale=scale)

    def ours(BM: int, BN: int, WARPS: int) -> Call:
        return lambda: kernel(*given, BM=BM, BN=BN, WARPS=WARPS)

    return application(
        "sparse_attention",
        f"block-sparse attention {B}x{H}x{S}x128, 5 causal documents, {share:.0%} of blocks",
        {"128x128 w8": ours(128, 128, 8), "128x64 w8": ours(128, 64, 8), "64x64 w4": ours(64, 64, 4)},
        {"FlexAttention": flex},
        lambda: reference(q, k, v, mask, scale, torch.float32),
    )


SUITES: Suites = {"sparse_attention": [workload]}
