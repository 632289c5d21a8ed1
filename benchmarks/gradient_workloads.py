"""The forward and backward passes together, of plain kernels that have no backward pass written."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from applications import causal_conv1d, chunk_linear, selective_scan
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from workload import Suites, WithinNorm, Workload, example, randn

import tilewright as tw

SOURCE = """
from std import silu

kernel add_rms_norm[T: float = bf16, BLOCK: int = next_pow2(N)](
    x: &T[M, N], residual: &T[M, N], weight: &T[N]
) -> (y: T[M, N], total: T[M, N]):
    launch grid=M
    require N <= BLOCK
    row = program_id(0)
    v = load(x[row, 0 +: BLOCK]).to(f32) + load(residual[row, 0 +: BLOCK])
    store(total[row, 0 +: BLOCK], v.to(T))
    scale = rsqrt(sum(v * v) / N + 1e-5)
    store(y[row, 0 +: BLOCK], (v * scale * load(weight[0 +: BLOCK])).to(T))

kernel swiglu[T: float = bf16, BLOCK: int = 1024](gate: &T[M, N], up: &T[M, N]) -> (y: T[M, N]):
    launch grid=(cdiv(N, BLOCK), M)
    col, row = program_id(0) * BLOCK, program_id(1)
    store(y[row, col +: BLOCK], (silu(load(gate[row, col +: BLOCK]).to(f32)) * load(up[row, col +: BLOCK])).to(T))

kernel rms_norm_in_loops[T: float = bf16, BLOCK: int = 1024](x: &T[M, N], weight: &T[N]) -> (y: T[M, N]):
    launch grid=M
    row, squares = program_id(0), zeros(f32[BLOCK])
    for col in range(0, N, BLOCK):
        squares += load(x[row, col +: BLOCK]).to(f32) ** 2
    scale = rsqrt(sum(squares) / N + 1e-5)
    for col in range(0, N, BLOCK):
        v = load(x[row, col +: BLOCK]).to(f32)
        store(y[row, col +: BLOCK], (v * scale * load(weight[col +: BLOCK])).to(T))

kernel cross_entropy[T: float = bf16, BLOCK: int = 4096](x: &T[M, N], targets: &i64[M]) -> (loss: f32[M]):
    launch grid=M, warps=8
    row, top, total = program_id(0), f32(-inf), f32(0)
    for col in range(0, N, BLOCK):
        v = load(x[row, col +: BLOCK], other=-inf).to(f32)
        new_top = maximum(top, max(v))
        top, total = new_top, total * exp(top - new_top) + sum(exp(v - new_top))
    store(loss[row], top + log(total) - load(x[row, load(targets[row])]).to(f32))
"""
Function = Callable[..., Any]


def trained(
    name: str, given: Sequence[Tensor], ours: Function, formula: Function, peers: Mapping[str, Function] = {}
) -> Workload:
    """The reference is the formula's gradient in `f32`. The default peer is the formula under `torch.compile`."""
    leaves = [x.detach().requires_grad_() for x in given]
    with torch.no_grad():
        found = ours(*given)
    seeds = [torch.randn_like(y) for y in (found if isinstance(found, tuple) else [found])]

    def gradients(function: Function) -> Any:
        return torch.autograd.grad(function(*leaves), leaves, seeds, allow_unused=True)

    def reference() -> Any:
        wide = [x.detach().float().requires_grad_() for x in given]
        return torch.autograd.grad(formula(*wide), wide, [x.float() for x in seeds])

    others = {title: partial(gradients, x) for title, x in (peers or {"torch.compile": torch.compile(formula)}).items()}
    check = WithinNorm(cache(reference), 1e-2)
    return Workload(name, None, "us", {"generated": partial(gradients, ours)}, others, check, checks_peers=True)


def softmax(M: int = 16384, N: int = 4096) -> Workload:
    return trained(f"softmax {M}x{N}", [randn(M, N)], example("softmax").softmax, lambda x: x.softmax(-1))


def add_rms_norm(M: int = 16384, N: int = 4096) -> Workload:
    def formula(x: Tensor, residual: Tensor, weight: Tensor) -> Any:
        total = x.float() + residual
        return (total * torch.rsqrt(total.square().mean(-1, True) + 1e-5) * weight).to(x.dtype), total.to(x.dtype)

    given = randn(M, N), randn(M, N), randn(N)
    return trained(f"residual add and RMS norm {M}x{N}", given, tw.compile(SOURCE).add_rms_norm, formula)


def rms_norm_in_loops(M: int = 16384, N: int = 4096) -> Workload:
    def formula(x: Tensor, weight: Tensor) -> Tensor:
        return (x * torch.rsqrt(x.float().square().mean(-1, True) + 1e-5) * weight).to(x.dtype)

    kernel = tw.compile(SOURCE).rms_norm_in_loops
    return trained(f"RMS norm in two loops {M}x{N}", [randn(M, N), randn(N)], kernel, formula)


def cross_entropy(M: int = 4096, N: int = 32000) -> Workload:
    def formula(x: Tensor) -> Tensor:
        return F.cross_entropy(x.float(), targets, reduction="none")

    kernel, targets = tw.compile(SOURCE).cross_entropy, torch.randint(N, (M,), device="cuda")
    return trained(f"cross entropy {M}x{N}", [randn(M, N)], lambda x: kernel(x, targets), formula)


def swiglu(M: int = 8192, N: int = 14336) -> Workload:
    return trained(f"SwiGLU {M}x{N}", [randn(M, N), randn(M, N)], tw.compile(SOURCE).swiglu, lambda a, b: F.silu(a) * b)


def rotary(B: int = 4, S: int = 4096, H: int = 32) -> Workload:
    cos, sin = (f(torch.rand(S, 64, generator=torch.manual_seed(0)).cuda() * 6) for f in (torch.cos, torch.sin))

    def formula(x: Tensor) -> Tensor:
        (u, v), c, s = x.chunk(2, -1), cos[:, None], sin[:, None]
        return torch.cat([(u * c - v * s).to(x.dtype), (v * c + u * s).to(x.dtype)], -1)

    kernel = example("rotary").rotary
    return trained(f"rotary {B}x{S}x{H}x128", [randn(B, S, H, 128)], lambda x: kernel(x, cos, sin), formula)


def conv(B: int = 4, S: int = 4096, D: int = 3072) -> Workload:
    def formula(*given: Tensor) -> Tensor:
        return causal_conv1d.reference(*given, torch.float32).to(given[0].dtype)

    return trained(f"causal conv1d {B}x{S}x{D}", causal_conv1d.inputs(B, S, D), causal_conv1d.kernel, formula)


def linear(N: int = 4096) -> Workload:
    def formula(x: Tensor, w: Tensor, bias: Tensor) -> Tensor:
        return F.relu(F.linear(x, w, bias))

    def ours(*given: Tensor) -> Tensor:
        return example("linear").linear(*(x.unsqueeze(0) for x in given)).squeeze(0)

    return trained(f"linear {N}^3", [randn(N, N), randn(N, N), randn(N)], ours, formula)


def scan(B: int = 4, S: int = 4096, D: int = 3072) -> Workload:
    def formula(x: Tensor, g: Tensor) -> Tensor:
        for step in (1 << n for n in range((S - 1).bit_length())):
            x, g = x + g.exp() * F.pad(x, (0, 0, step, -step)), g + F.pad(g, (0, 0, step, -step))
        return x

    def fla(name: str, *given: Tensor) -> Tensor:
        from fla.ops import hgrn

        return getattr(hgrn, name)(*given)[0]

    peers = {"FLA chunk": partial(fla, "chunk_hgrn"), "FLA recurrent": partial(fla, "fused_recurrent_hgrn")}
    return trained(f"selective scan {B}x{S}x{D}", selective_scan.inputs(B, S, D), selective_scan.kernel, formula, peers)


def chunked(B: int = 4, S: int = 4096, H: int = 16) -> Workload:
    *given, scale = chunk_linear.inputs(B, S, H, 128)

    def formula(*given: Tensor) -> Tensor:
        q, k, v, g = (x.transpose(1, 2) for x in given)
        decay, is_later = g.cumsum(-1), torch.ones(S, S, dtype=torch.bool, device="cuda").triu(1)
        weights = (decay[..., None] - decay[..., None, :]).masked_fill(is_later, -torch.inf).exp()
        return (q @ k.mT * weights @ v * scale).transpose(1, 2)

    def fla(name: str, q: Tensor, k: Tensor, v: Tensor, g: Tensor | None) -> Tensor:
        from fla.ops import simple_gla

        return getattr(simple_gla, name)(q, k, v, g=g, scale=scale)[0]

    # With Triton 3.4 to 3.7.0 on Hopper, FLA refuses the backward pass of `chunk_simple_gla` if it has a gate.
    peers = {
        "FLA fused_chunk": partial(fla, "fused_chunk_simple_gla"),
        "FLA chunk, with no gate": lambda q, k, v, g: fla("chunk_simple_gla", q, k, v, None),
    }
    name = f"chunked linear attention {B}x{S}x{H}x128"
    return replace(trained(name, given, lambda *x: chunk_linear.kernel(*x, scale), formula, peers), checks_peers=False)


def attention(B: int = 4, H: int = 16, S: int = 4096) -> Workload:
    def sdpa(backend: SDPBackend, *given: Tensor) -> Tensor:
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(*given, is_causal=True)

    ours = partial(example("attention").attention, scale=128**-0.5, CAUSAL=True)
    formula, peers = partial(sdpa, SDPBackend.EFFICIENT_ATTENTION), {"cuDNN": partial(sdpa, SDPBackend.CUDNN_ATTENTION)}
    return trained(f"causal attention {B}x{H}x{S}x128", randn(3, B, H, S, 128).unbind(), ours, formula, peers)


_ROWS = [softmax, partial(softmax, 4096, 16384), add_rms_norm, rms_norm_in_loops, cross_entropy]
SUITES: Suites = {"gradients": [*_ROWS, swiglu, rotary, conv, linear, scan, chunked, attention]}
