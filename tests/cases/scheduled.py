"""Loops that the scheduler reorders, in spellings that mean the same. Their arithmetic is exact."""

import ml_dtypes
import numpy as np

from cases import Case
from cases.examples import edited, wide
from cases.pipelined import matrices, product, whole_numbers

MATMUL = """
kernel k[T: dtype = f16](a: &T[M, K], b: &T[K, N]) -> (c: f32[M, N]):
    launch grid=(cdiv(M, 128), cdiv(N, 64)), warps=8
    row, col = program_id(0) * 128, program_id(1) * 64
    acc = zeros(f32[128, 64])
    for k in range(0, K, 32):
        acc = dot(load(a[row +: 128, k +: 32]), load(b[k +: 32, col +: 64]), acc)
    store(c[row +: 128, col +: 64], acc)
"""
_SUM = {"acc = dot(": "acc += dot(", "64]), acc)": "64]))"}
MATMULS = {
    "plain": {},
    "plus-equals": _SUM,
    "sum-on-the-right": {"64]), acc)": "64])) + acc"},
    "carried-offset": {
        "    for k in range(0, K, 32):": "    k = i64(0)\n    for _ in range(cdiv(K, 32)):",
        "    store(": "        k += 32\n    store(",
    },
    "counting-down": {"range(0, K, 32)": "range((K - 1) // 32 * 32, -1, -32)"},
    "reshaped": {
        "a: &T[M, K]": "a: &T[M, 1, K]",
        "load(a[row +: 128, k +: 32])": "load(a[row +: 128, 0 +: 1, k +: 32]).reshape(128, 32)",
    },
}
"""All these get one schedule."""

ATTENTION = """
kernel k(q: &f16[M, 64], k: &f16[S, 64], v: &f16[S, 64], bias: &f32[S], table: &i32[T]) -> (o: f32[M, 64]):
    launch grid=cdiv(M, 128), warps=8
    row = program_id(0) * 128
    query, acc = load(q[row +: 128, :]), zeros(f32[128, 64])
    for i in range(T):
        col = i * 64
        s = dot(query, load(k[col +: 64, :]).T)
        p, decay = clamp(s, -2, 2), where(max(s, axis=1) > 40, -1.0, 1.0)
        acc = dot(p.to(f16), load(v[col +: 64, :]), acc * decay[:, None])
    store(o[row +: 128, :], acc)
"""
ATTENTIONS = {
    "plain": {},
    "bias": {":]).T)": ":]).T) + load(bias[col +: 64])[None, :]"},
    "paged": {"col = i * 64": "col = load(table[i]) * 64"},
    "scaled-query": {"load(q[row +: 128, :]),": "load(q[row +: 128, :]) * 1.0,"},
    "loads-first": {
        "        s = dot(": "        y, x = load(v[col +: 64, :]), load(k[col +: 64, :])\n        s = dot(",
        "query, load(k[col +: 64, :]).T)": "query, x.T)",
        "dot(p.to(f16), load(v[col +: 64, :]), acc * decay[:, None])": "acc * decay[:, None] + dot(p.to(f16), y)",
    },
    "two-loops": {"for i in range(T):": "for start, stop in ((0, 2), (2, T)):\n      for i in range(start, stop):"},
}
"""All these get one schedule too."""

SCALED = """
kernel k[T: dtype](a: &T[M, K], b: &T[N, K], scales: &f32[M, G]) -> (c: f32[M, N]):
    launch grid=(cdiv(M, 128), cdiv(N, 64)), warps=8
    row, col = program_id(0) * 128, program_id(1) * 64
    acc = zeros(f32[128, 64])
    for k in range(0, K, 64):
        part = dot(load(a[row +: 128, k +: 64]), load(b[col +: 64, k +: 64]).T, precision="fast")
        acc += part * load(scales[row +: 128, k // 64])[:, None]
    store(c[row +: 128, col +: 64], acc)
"""
BANDED = """
kernel k(a: &f16[M, 32], b: &f16[M, 32], width: i32) -> (c: f32[M, 64]):
    launch grid=cdiv(M, 64)
    row = program_id(0) * 64
    query, acc = load(a[row +: 64, :]), zeros(f32[64, 64])
    for i in range(program_id(0) + 1):
        distance = (row + arange(64))[:, None] - (i * 64 + arange(64))[None, :]
        acc += where((distance >= 0) & (distance < width), dot(query, load(b[i * 64 +: 64, :]).T), 0)
    store(c[row +: 64, :], acc)
"""
RECURRENT = """
kernel k(q: &f16[S, H, 64], k: &f16[S, H, 64], gates: &f32[S, H]) -> (o: f16[S, H, 64]):
    launch grid=H
    h, state = program_id(0), zeros(f32[64, 64])
    for t in range(0, S, 64):
        query, key = load(q[t +: 64, h, :]), load(k[t +: 64, h, :])
        out = dot(clamp(dot(query, key.T), -1, 1).to(f16), key, dot(query, clamp(state, -2, 2).to(f16)))
        store(o[t +: 64, h, :], (out * load(gates[t +: 64, h])[:, None]).to(f16))
        state = dot(key.T, key, state)
"""
NO_DOT = """
kernel k(x: &f32[R, 128], rows: &i32[N]) -> (y: f32[128]):
    total = zeros(f32[4, 128])
    for at in range(0, N, 4):
        total += load(x[load(rows[at +: 4], other=-1), :])
    store(y, sum(total, axis=0))
"""


def matmul(name):
    def inputs(rng):
        found = matrices(136, 72, 104)(rng)
        return found | {"a": found["a"][:, None]} if name == "reshaped" else found

    return Case(f"scheduled-matmul-{name}", edited(MATMUL, MATMULS[name]), inputs, lambda a, b: product(a.squeeze(), b))


def attention_inputs(rng, blocks=5):
    tensors = {name: whole_numbers(rng, (n, 64)) for name, n in (("q", 136), ("k", 64 * blocks), ("v", 64 * blocks))}
    table = rng.permutation(blocks).astype(np.int32)
    return tensors | {"bias": whole_numbers(rng, 64 * blocks, np.float32), "table": table}


def attention(name):
    def reference(q, k, v, bias, table):
        acc = np.zeros(q.shape)
        for block in table if name == "paged" else range(len(table)):
            keys = slice(64 * block, 64 * block + 64)
            s = product(q, k[keys].T) + bias[keys] * (name == "bias")
            acc = acc * np.where(s.max(axis=1) > 40, -1, 1)[:, None] + product(s.clip(-2, 2), v[keys])
        return acc

    return Case(f"scheduled-attention-{name}", edited(ATTENTION, ATTENTIONS[name]), attention_inputs, reference)


def scaled(name, dtype, order):
    def inputs(rng):
        scales = whole_numbers(rng, (136, 4), np.float32, order)
        return {"a": whole_numbers(rng, (136, 224), dtype), "b": whole_numbers(rng, (72, 224), dtype), "scales": scales}

    def reference(a, b, scales):
        return product(wide(a) * scales.repeat(64, axis=1)[:, :224], b.T)

    return Case(f"scheduled-{name}", SCALED, inputs, reference)


def banded(rows, width):
    def reference(a, b, width):
        distance = np.subtract.outer(np.arange(rows), np.arange(rows))
        s = np.where((distance >= 0) & (distance < width), product(a, b.T), 0)
        return np.pad(s, ((0, 0), (0, -rows % 64))).reshape(rows, -1, 64).sum(axis=1)

    def inputs(rng):
        return {"a": whole_numbers(rng, (rows, 32)), "b": whole_numbers(rng, (rows, 32)), "width": width}

    return Case(f"scheduled-banded-{rows}-{width}", BANDED, inputs, reference)


def recurrent(length):
    def reference(q, k, gates):
        o = np.zeros(q.shape)
        for h in range(q.shape[1]):
            state = np.zeros((64, 64))
            for chunk in (slice(t, t + 64) for t in range(0, length, 64)):
                query, key = q[chunk, h], k[chunk, h]
                out = product(product(query, key.T).clip(-1, 1), key) + product(query, state.clip(-2, 2))
                o[chunk, h], state = out * gates[chunk, h, None], state + product(key.T, key)
        return o

    def inputs(rng):
        gates = whole_numbers(rng, (length, 8), np.float32)[:, :5]
        return {"q": whole_numbers(rng, (length, 5, 64)), "k": whole_numbers(rng, (length, 5, 64)), "gates": gates}

    return Case(f"scheduled-recurrent-{length}", RECURRENT, inputs, reference)


def no_dot(name, edits):
    def inputs(rng):
        return {"x": whole_numbers(rng, (9, 128), np.float32), "rows": rng.integers(0, 9, 22).astype(np.int32)}

    source = edited(NO_DOT, edits)
    return Case(f"scheduled-{name}", source, inputs, lambda x, rows: x[rows].sum(axis=0))


def beside_a_dot(name, body, reference):
    """The user's own buffers and TMA stores keep their order in a region that is scheduled."""
    source = """
kernel k(a: &f16[64, 64], x: &f16[64, 64]) -> (y: f16[64, 64], c: f32[64, 64]):
    launch grid=1, warps=4
    buffer = shared(f16[64, 64])
    flat = buffer.reinterpret(f16[4096])
    store(flat, load(x).reshape(4096))
"""

    def inputs(rng):
        return {"a": whole_numbers(rng, (64, 64)), "x": whole_numbers(rng, (64, 64))}

    return Case(f"tma-beside-a-dot-{name}", source + "".join(f"    {line}\n" for line in body), inputs, reference)


_STORE_Y = ["tma_store(y[:, :], buffer)", "tma_store_wait(0, done=True)"]
BESIDE_A_DOT = {
    "alias-is-written-again": (
        ["s = dot(load(a), load(a))", *_STORE_Y, "store(flat, load(a).reshape(4096))", "store(c, s + load(buffer))"],
        lambda a, x: (x, product(a, a) + a),
    ),
    "alias-is-read": (["store(c, dot(load(buffer), load(a)))", *_STORE_Y], lambda a, x: (x, product(x, a))),
    "tensor-is-read-back": ([*_STORE_Y, "store(c, dot(load(y), load(a)))"], lambda a, x: (x, product(x, a))),
}

TWO_DOTS = """
kernel k(q: &f16[128, 64], k: &f16[S, 64], v: &f16[S, 96], g: &f32[S // 64, 32, 3]) -> (o: f32[128, 96]):
    launch grid=1, warps=8
    query, acc, t = load(q), zeros(f32[128, 96]), f32(0)
    for i in range(S // 64):
        t += 1
        p = clamp(dot(query, load(k[i * 64 +: 64, :]).T) + t, -2, 2).to(f16)
        acc = dot(p, load(v[i * 64 +: 64, :]), acc) + load(g[i, :, :]).reshape(96)[None, :]
    store(o, acc)
"""


def carried_scalar_and_odd_reshape():
    def inputs(rng):
        shapes = {"q": (128, 64), "k": (256, 64), "v": (256, 96)}
        return {x: whole_numbers(rng, shapes[x]) for x in shapes} | {"g": whole_numbers(rng, (4, 32, 3), np.float32)}

    def reference(q, k, v, g):
        return product((product(q, k.T) + 1 + np.arange(256) // 64).clip(-2, 2), v) + g.sum(axis=0).reshape(96)

    return Case("scheduled-carried-scalar-and-odd-reshape", TWO_DOTS, inputs, reference)


CASES = [
    *(beside_a_dot(name, *each) for name, each in BESIDE_A_DOT.items()),
    carried_scalar_and_odd_reshape(),
    *map(matmul, MATMULS),
    *map(attention, ATTENTIONS),
    scaled("fp8-scales-in-a-ring", ml_dtypes.float8_e4m3fn, "F"),
    scaled("strided-scales", np.float16, "C"),
    banded(430, 200),
    banded(320, 30),
    recurrent(200),
    recurrent(40),
    no_dot("loads-ahead", {}),
    no_dot("stages-with-no-dot", {"N, 4)": "N, 4, stages=3)"}),
]
