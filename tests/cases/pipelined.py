"""Plain loops of loads and `dot`s, of many shapes, that the compiler rewrites into roles and rings."""

import ml_dtypes
import numpy as np

from cases import Case, example
from cases.examples import BF16, edited, wide

SMALL = {"BM": 128, "BN": 64, "BK": 32}


def whole_numbers(rng, shape, dtype=np.float16, order="C"):
    """Small enough that every sum is exact."""
    return rng.integers(-3, 4, shape).astype(dtype, order=order)


def matrices(m, n, k, dtype=np.float16, orders="CC"):
    return lambda rng: {
        "a": whole_numbers(rng, (m, k), dtype, orders[0]),
        "b": whole_numbers(rng, (k, n), dtype, orders[1]),
    }


def product(a, b):
    return wide(a) @ wide(b)


def variant(name, inputs, reference=product, edits=None, **statics):
    return Case(f"pipelined-{name}", edited(example("matmul"), edits or {}), inputs, reference, SMALL | statics)


def with_loop(loop):
    return {"range(0, K, BK)": loop}


BATCHED = """
kernel k[T: float](a: &T[B, M, K], w: &T[B, N, K], bias: &T[N]) -> (c: T[B, M, N]):
    launch grid=(B, cdiv(M, 128), cdiv(N, 128)), warps=8
    batch, row, col = program_id(0), program_id(1) * 128, program_id(2) * 128
    acc = zeros(f32[128, 128])
    for k in range(0, K, 64):
        acc = dot(load(a[batch, row +: 128, k +: 64]), load(w[batch, col +: 128, k +: 64]).T, acc)
    acc = maximum(acc + load(bias[col +: 128]).to(f32)[None, :], 0)
    store(c[batch, row +: 128, col +: 128], acc.to(T))
"""
GATED = """
kernel k(a: &f16[M, K], b: &f16[K, N], g: &f16[K, N]) -> (c: f32[M, N]):
    launch grid=(cdiv(M, 64), cdiv(N, 64))
    row, col = program_id(0) * 64, program_id(1) * 64
    up, gate = zeros(f32[64, 64]), zeros(f32[64, 64])
    for k in range(0, K, 32):
        x = load(a[row +: 64, k +: 32])
        up = dot(x, load(b[k +: 32, col +: 64]), up)
        gate = dot(x, load(g[k +: 32, col +: 64]), gate)
    store(c[row +: 64, col +: 64], up * gate)
"""
GATHERED = """
kernel k(a: &f16[R, K], rows: &i32[M], b: &f16[K, N]) -> (c: f32[M, N]):
    launch grid=(cdiv(M, 64), cdiv(N, 64))
    row, col = program_id(0) * 64, program_id(1) * 64
    picked, acc = load(rows[row +: 64], other=-1), zeros(f32[64, 64])
    for k in range(0, K, 32):
        acc = dot(load(a[picked, k +: 32]), load(b[k +: 32, col +: 64]), acc)
    store(c[row +: 64, col +: 64], acc)
"""
SPARSE = """
kernel k(a: &f16[M, K], b: &f16[K, 64], keep: &i32[cdiv(M, 64), L]) -> (c: f32[M, 64]):
    launch grid=cdiv(M, 64)
    row, acc = program_id(0) * 64, zeros(f32[64, 64])
    for i in range(L):
        flag = load(keep[program_id(0), i])
        if flag < 0:
            break
        if flag > 0:
            acc = dot(load(a[row +: 64, i * 32 +: 32]), load(b[i * 32 +: 32, :]), acc)
    store(c[row +: 64, :], acc)
"""
OWN_TILE_LOOP = """
kernel k(a: &f16[M, K], b: &f16[K, 64]) -> (c: f32[M, 64], total: f32[1] = 0):
    launch grid=2
    for row in range(program_id(0) * 64, M, num_programs(0) * 64):
        acc = zeros(f32[64, 64])
        for k in range(0, K, 32):
            acc = dot(load(a[row +: 64, k +: 32]), load(b[k +: 32, :]), acc)
        store(c[row +: 64, :], acc)
        atomic_add(total[0], sum(acc))
"""
KEEP = np.array([[1, 0, 1, 1], [0, 0, 0, 0], [1, -1, 1, 1]], np.int32)


def sparse_product(a, b, keep):
    kept = (keep > 0) & (np.minimum.accumulate(keep, axis=1) >= 0)
    return product(a * np.kron(kept, np.ones((64, 32))), b)


def extra(base, **shapes):
    return lambda rng: base(rng) | {name: whole_numbers(rng, shape) for name, shape in shapes.items()}


def unaligned(rng):
    return {"a": whole_numbers(rng, (130, 74))[:, 2:], "b": whole_numbers(rng, (72, 66))}


def wide_result(dtype):
    return {
        "T: float = bf16": "T: dtype",
        "(c: T[M, N])": f"(c: {dtype}[M, N])",
        "acc.to(T)": "acc",
        "f32[BM": f"{dtype}[BM",
    }


CASES = [
    *(variant(f"orders-{orders}", matrices(136, 72, 104, orders=orders)) for orders in ("CC", "CF", "FC", "FF")),
    variant("many-tiles", matrices(17 * 128 + 8, 72, 32)),
    *(variant(f"multicast-{x}", matrices(500, 200, 200, orders=x), BN=128, BK=64) for x in ("CC", "FF")),
    variant("multicast-columns", matrices(264, 200, 136, orders="CF"), BN=128, BK=64),
    variant("one-trip", matrices(128, 64, 8)),
    variant("four-warps", matrices(200, 136, 72), edits={"warps=8": "warps=4"}),
    variant("sixteen-warps", matrices(264, 72, 72), edits={"warps=8": "warps=16"}, BM=256),
    variant("odd-extents", matrices(136, 104, 104), BN=96, BK=48),
    variant("two-stages", matrices(136, 72, 200), edits=with_loop("range(0, K, BK, stages=2)")),
    variant("no-stages", matrices(136, 72, 72), edits=with_loop("range(0, K, BK, stages=1)")),
    variant("unrolled", matrices(136, 72, 168), edits=with_loop("range(0, K, BK, unroll=2)")),
    *(
        variant(f"prefetched-{name}", matrices(72, 72, 136, dtype), edits=edits, BM=32, BK=16)
        for name, dtype, edits in (("mma", np.float16, {}), ("fma", np.float32, with_loop("range(0, K, BK, stages=2)")))
    ),
    variant("prefetched-one-warp", matrices(17 * 16 + 8, 24, 16), edits={"warps=8": "warps=1"}, BM=16, BN=8, BK=16),
    variant("backwards", matrices(136, 72, 96), edits=with_loop("range(K - BK, -1, -BK)")),
    variant("unaligned", unaligned),
    variant("odd-columns-out", matrices(136, 67, 72, orders="CF")),
    variant(
        "broadcast-rows",
        lambda rng: {"a": np.broadcast_to(whole_numbers(rng, (1, 72)), (130, 72)), "b": whole_numbers(rng, (72, 64))},
    ),
    variant(
        "prologue",
        matrices(136, 72, 104),
        lambda a, b: product(np.abs(a), b * 2),
        {"load(a[row +: BM, k +: BK])": "abs(load(a[row +: BM, k +: BK]))", "col +: BN]), acc": "col +: BN]) * 2, acc"},
    ),
    variant(
        "masked",
        matrices(136, 72, 104),
        lambda a, b: product(a[:, :50], b[:50]),
        {"k +: BK])": "k +: BK], mask=(k + arange(BK) < 50)[None, :])"},
    ),
    variant(
        "transposed-result",
        matrices(136, 72, 104),
        lambda a, b: product(a, b).T,
        {"(c: T[M, N])": "(c: T[N, M])", "c[row +: BM, col +: BN], acc.to(T)": "c[col +: BN, row +: BM], acc.T.to(T)"},
    ),
    *(variant(f"i8-{x}", matrices(144, 80, 112, np.int8, x), edits=wide_result("i32")) for x in ("CF", "CC")),
    variant("fp8", matrices(144, 80, 112, ml_dtypes.float8_e4m3fn, "CF"), edits=wide_result("f32")),
    variant("tf32", matrices(136, 72, 104, np.float32, "CF"), edits={"), acc)": '), acc, precision="tf32")'}),
    Case(
        "pipelined-batch-bias-relu",
        BATCHED,
        lambda rng: {
            name: whole_numbers(rng, shape, BF16)
            for name, shape in (("a", (2, 130, 72)), ("w", (2, 136, 72)), ("bias", 136))
        },
        lambda a, w, bias: np.maximum(product(a, w.swapaxes(1, 2)) + wide(bias), 0).astype(BF16),
    ),
    Case(
        "pipelined-gated",
        GATED,
        extra(matrices(72, 72, 104), g=(104, 72)),
        lambda a, b, g: product(a, b) * product(a, g),
    ),
    Case(
        "pipelined-gathered",
        GATHERED,
        lambda rng: matrices(50, 72, 104)(rng) | {"rows": rng.integers(0, 50, 70).astype(np.int32)},
        lambda a, rows, b: product(a[rows], b),
    ),
    Case("pipelined-sparse", SPARSE, lambda rng: matrices(192, 64, 128)(rng) | {"keep": KEEP}, sparse_product),
    Case(
        "pipelined-own-tile-loop",
        OWN_TILE_LOOP,
        matrices(330, 64, 72),
        lambda a, b: (product(a, b), [product(a, b).sum()]),
    ),
]
CASES += [
    Case(
        "pipelined-linear-silu",
        example("linear"),
        lambda rng: {
            name: whole_numbers(rng, shape)
            for name, shape in (("x", (2, 72, 72)), ("w", (2, 72, 72)), ("bias", (2, 72)))
        },
        lambda x, w, bias: (y := product(x, w.swapaxes(1, 2)) + bias[:, None]) / (1 + np.exp(-y)),
        {"ACTIVATION": "silu", "BN": 64},
        rtol=1e-3,
        atol=1e-7,
    )
]
