"""Each kind of call beside the same formula in a framework's own ops. `xp` is `torch` or `jax.numpy`."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from kernel_texts import kernel_of, kernels

import tilewright as tw
from tilewright import library

module = cache(kernels)
softmax_kernel = kernel_of("softmax")


def softmax(xp, x):
    powers = xp.exp(x - xp.amax(x, -1)[..., None])
    return powers / powers.sum(-1)[..., None]


def gelu_tanh(xp, z):
    return 0.5 * z * (1 + xp.tanh((2 / np.pi) ** 0.5 * (z + 0.044715 * z**3)))


def norm(xp, x, weight, eps):
    return x / xp.sqrt((x * x).mean(-1)[..., None] + eps) * weight


def attention(xp, q, k, v):
    """Two heads of queries share each head of keys."""
    k, v = (xp.stack([x, x], 2).reshape(len(x), -1, *x.shape[2:]) for x in (k, v))
    hidden = xp.triu(xp.ones_like(q @ k.mT), 1) * 1e30
    return softmax(xp, q @ k.mT * q.shape[-1] ** -0.5 - hidden) @ v


def cross_entropy(xp, logits, targets):
    classes = xp.cumsum(xp.ones_like(logits), -1) - 1
    return -(xp.log(softmax(xp, logits)) * (classes == targets[:, None])).sum(-1).mean()


def grouped(xp, a, b, offsets):
    rows = xp.cumsum(xp.ones_like(a[:, :1]), 0) - 1
    return sum((a @ b[g]) * ((rows >= offsets[g]) & (rows < offsets[g + 1])) for g in range(len(b)))


@dataclass
class Function:
    ours: object
    formula: object
    inputs: object
    """From a size to a shape for each array of floats, and the values of each other one."""
    dtype: str = "float32"

    def arrays(self, size, seed=0):
        rng = np.random.default_rng([seed, size])
        return [x if isinstance(x, np.ndarray) else rng.standard_normal(x, np.float32) for x in self.inputs(size)]

    @property
    def tolerance(self):
        return {"rtol": 2e-4, "atol": 2e-4} if self.dtype == "float32" else {"rtol": 2e-2, "atol": 2e-2}


FUNCTIONS = {
    "matmul": Function(
        lambda x, w, b: library.matmul(x, w.T, bias=b, activation="gelu_tanh", scale_a=0.25),
        lambda xp, x, w, b: gelu_tanh(xp, 0.25 * (x @ w.T) + b),
        lambda n: [(2, n, 24), (40, 24), (40,)],
    ),
    "grouped_matmul": Function(
        lambda a, b, offsets: library.grouped_matmul(a, b, offsets),
        grouped,
        lambda n: [(n, 24), (3, 24, 40), np.int32([1, 3, 3, n - 1])],
    ),
    "softmax": Function(lambda x: library.softmax(x), softmax, lambda n: [(n, 50)]),
    "sum": Function(lambda x: library.sum(x), lambda xp, x: x.sum(), lambda n: [(n, 50)]),
    "rms_norm": Function(
        lambda x, w: library.rms_norm(x, w), lambda xp, x, w: norm(xp, x, w, 1e-6), lambda n: [(n, 50), (50,)]
    ),
    "layer_norm": Function(
        lambda x, w, b: library.layer_norm(x, w, b, eps=0.01),
        lambda xp, x, w, b: norm(xp, x - x.mean(-1)[..., None], w, 0.01) + b,
        lambda n: [(n, 50), (50,), (50,)],
    ),
    "cross_entropy": Function(
        lambda x, targets: library.cross_entropy(x, targets),
        cross_entropy,
        lambda n: [(n, 50), np.arange(n, dtype=np.int32)],
    ),
    "attention": Function(
        lambda q, k, v: library.attention(q, k, v, causal=True),
        attention,
        lambda n: [(2, 4, n, 32), (2, 2, n, 32), (2, 2, n, 32)],
        dtype="float16",
    ),
    "kernel": Function(lambda x: softmax_kernel(x, BLOCK=64), softmax, lambda n: [(n, 50)]),
    "expr": Function(
        lambda x, b: tw.expr("x * sigmoid(x) + by * b[None, :]", x=x, b=b, by=0.5),
        lambda xp, x, b: x / (1 + xp.exp(-x)) + 0.5 * b,
        lambda n: [(n, 50), (50,)],
    ),
}


TRAINED = """
kernel pair(x: &f32[N], w: &f32[N], unused: &f32[N] | None = None, by: f32 = 2, times: i32 = 1) -> (
    y: f32[N], z: f32[N], signs: i32[N]
):
    launch grid=cdiv(N, 16)
    at = program_id(0) * 16
    a, b = load(x[at +: 16]), load(w[at +: 16])
    store(y[at +: 16], a * b * by)
    store(z[at +: 16], exp(a) * times.to(f32))
    store(signs[at +: 16], (a > 0).to(i32))

kernel counted(x: &f32[8], w: &f32[8], calls: &mut f32[8]) -> (y: f32[8]):
    launch grid=1
    store(y, load(x) * load(w))
    store(calls, load(calls) + 1)

kernel recurrent(x: &f32[T, 8]) -> (y: f32[8], last: f32[8]):
    launch grid=1
    h = zeros(f32[8])
    for t in range(T):
        h = tanh(h + load(x[t]))
    store(y, h)
    store(last, load(x[T - 1]))

kernel opaque(x: &f32[8], total: &mut f32[8]) -> (y: f32[8]):
    launch grid=1
    store(total, load(x))
    sync_threads()
    store(y, load(total))
"""
trained = cache(lambda: tw.compile(TRAINED))


def recurrent(xp, x):
    h = 0 * x[0]
    for row in x:
        h = xp.tanh(h + row)
    return h
