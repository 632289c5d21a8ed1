"""Gathers and scatters in loops, whose addresses, bounds tests and divisions the compiler takes apart."""

import numpy as np

from cases import Case
from cases.examples import wide
from cases.pipelined import whole_numbers

CONVOLUTION = """
kernel k[STRIDE: int = 1, PAD: int = 1, BM: int = 128, BN: int = 256, BK: int = 64, WARPS: int = 8](
    x: &f16[B, H, W, C], filters: &f16[F, R, S, C]
) -> (y: f16[B, (H + 2 * PAD - R) // STRIDE + 1, (W + 2 * PAD - S) // STRIDE + 1, F]):
    P, Q = y.shape[1], y.shape[2]
    launch grid=(cdiv(B * P * Q, BM), cdiv(F, BN)), warps=WARPS
    pixel, f = program_id(0) * BM + arange(BM), program_id(1) * BN
    b, p, q = pixel // (P * Q), pixel // Q % P, pixel % Q
    acc, chunks = zeros(f32[BM, BN]), cdiv(C, BK)
    for step in range(R * S * chunks):
        r, s, c = step // chunks // S, step // chunks % S, step % chunks * BK
        window = load(x[b, p * STRIDE - PAD + r, q * STRIDE - PAD + s, c +: BK])
        acc = dot(window, load(filters[f +: BN, r, s, c +: BK]).T, acc)
    store(y[b, p, q, f +: BN], acc.to(f16))
"""
EXPERTS = """
kernel k[BM: int = 128, BN: int = 256](
    x: &f16[T, K], w: &f16[N, K], scales: &f32[S], slots: &i32[P]
) -> (y: f16[S, N] = 0):
    launch grid=(cdiv(N, BN), cdiv(P, BM)), warps=8
    col, slot = program_id(0) * BN, load(slots[program_id(1) * BM +: BM], other=-1)
    acc = zeros(f32[BM, BN])
    for k in range(0, K, 64):
        acc = dot(load(x[slot // 2, k +: 64]), load(w[col +: BN, k +: 64]).T, acc)
    store(y[slot, col +: BN], (acc * load(scales[slot])[:, None]).to(f16))
"""
TWO_WIDTHS = """
kernel k[L: int = 512](q: &f16[64, L + 64], cache: &f16[P, 16, L + 64], table: &i32[M]) -> (o: f32[64, 32]):
    launch grid=1, warps=8
    q1, q2, acc = load(q[:, 0 +: L]), load(q[:, L +: 64]), zeros(f32[64, 32])
    for at in range(0, M * 16, 32):
        n = at + arange(32)
        rows = cache[load(table[n // 16]), n % 16]
        acc = dot(q2, load(rows[:, L +: 64]).T, dot(q1, load(rows[:, 0 +: L]).T, acc))
    store(o, acc)
"""
SHIFTED = """
kernel k(x: &f32[A, B, C], first: &I[32], second: &I[32], shifts: &I[N]) -> (y: f32[N, 32, 8]):
    launch grid=1
    a, b = load(first), load(second)
    for i in range(N):
        shift = load(shifts[i])
        store(y[i], load(x[a, INDEX, i % 3 - 1 +: 8], other=-1))
"""
SHIFTS = {
    "sum": ("b + shift", lambda b, shift: b + shift),
    "difference": ("shift - (b - 1)", lambda b, shift: shift - (b - 1)),
    "widened": ("b.to(i64) + i - 2", None),
}
COUNTERS = """
kernel k(start: i64, stop: i64, step: i64, sizes: &i8[D, E]) -> (y: i64[64, 7] = -7):
    launch grid=1
    n = 0
    for i in range(BOUNDS):
        values = (i // D, i % D, i // D // E, i // D % E, i // (D * E), i % (D * E) // E, i % (D * 4))
        for j, value in enumerate(values):
            store(y[n, j], value)
        n += 1
"""
DIVIDED_TILE = """
kernel k(x: &f32[M, 128], first: i64, divisor: i64) -> (y: f32[64, 128], z: f32[64, 128]):
    launch grid=1
    at = first + arange(64)
    store(y, load(x[at // divisor, :], other=-1))
    store(z, load(x[at % (M + 1), :], other=-1))
"""


def rows_of(x, *indices, other=0):
    """`x[indices]`, with `other` for each row that is out of bounds."""
    inside = np.all([(index >= 0) & (index < extent) for index, extent in zip(indices, x.shape)], 0)
    return np.where(inside[:, None], x[tuple(np.where(inside, index, 0) for index in indices)], other)


def convolution(name, x_shape, filter_shape, stride=1, pad=1, spare=0, **statics):
    def inputs(rng):
        x = whole_numbers(rng, (*x_shape[:3], x_shape[3] + spare))[..., : x_shape[3]]
        return {"x": x, "filters": whole_numbers(rng, (*filter_shape, x_shape[3]))}

    def reference(x, filters):
        padded = np.pad(wide(x), [(0, 0), (pad, pad), (pad, pad), (0, 0)])
        windows = np.lib.stride_tricks.sliding_window_view(padded, filters.shape[1:3], (1, 2))
        return np.einsum("bpqcrs,frsc->bpqf", windows[:, ::stride, ::stride], wide(filters))

    return Case(f"gather-convolution-{name}", CONVOLUTION, inputs, reference, {"STRIDE": stride, "PAD": pad} | statics)


def expert_inputs(rng):
    slots = np.concatenate([rng.permutation(150)[:140], [-1, -2, 150, 151, 2**31 - 1, -(2**31)]]).astype(np.int32)
    x, w = whole_numbers(rng, (70, 136)), whole_numbers(rng, (136, 136))
    return {"x": x, "w": w, "scales": whole_numbers(rng, 150, np.float32), "slots": rng.permutation(slots)}


def experts(x, w, scales, slots):
    y, used = np.zeros((len(scales), len(w))), slots[(slots >= 0) & (slots < len(scales))]
    y[used] = rows_of(wide(x), used // 2) @ wide(w).T * scales[used, None]
    return y


def two_widths(q, cache, table):
    n = np.arange(16 * len(table))
    return (wide(q) @ rows_of(wide(cache), table[n // 16], n % 16).T).reshape(64, -1, 32).sum(1)


def shifted(name, dtype):
    """Indices that are out of bounds alone may sum to one inside, also by wrapping, or differ from one by 2**32."""
    (text, function), (least, most) = SHIFTS[name], (np.iinfo(dtype).min, np.iinfo(dtype).max)
    far = [least, least + 1, most, most - 1, -1, -3, 5, 7] + [2**32, 1 - 2**32, 2**62, -(2**62)] * (dtype is np.int64)

    def inputs(rng):
        first, second = (np.array([*far, *rng.integers(0, 5, 32 - len(far))], dtype) for _ in range(2))
        x = rng.standard_normal((5, 7, 9)).astype(np.float32)[::-1, :, :6]
        return {"x": x, "first": first[::-1].copy(), "second": second, "shifts": np.array([0, 1, 2, *far], dtype)}

    def reference(x, first, second, shifts):
        padded = np.pad(x, [(0, 0), (0, 0), (1, 3)], constant_values=-1)
        indices = [function(second, s) if function else second.astype(np.int64) + i - 2 for i, s in enumerate(shifts)]
        return np.stack([rows_of(padded, first, at, other=-1)[:, i % 3 :][:, :8] for i, at in enumerate(indices)])

    kind = f"i{np.iinfo(dtype).bits}"
    return Case(f"gather-{name}-{kind}", SHIFTED.replace("INDEX", text).replace("&I[", f"&{kind}["), inputs, reference)


def counters(name, bounds, d, e, start=0, stop=0, step=1):
    def divided(a, b):
        return divmod(a, b) if b else (0, 0)

    def reference(start, stop, step, sizes):
        y, names = np.full((64, 7), -7), {"start": int(start), "stop": int(stop), "step": int(step), "D": d, "E": e}
        for n, i in enumerate(eval(f"range({bounds})", names)):
            (quotient, rest), (whole, part) = divided(i, d), divided(i, d * e)
            y[n] = quotient, rest, *divided(quotient, e), whole, divided(part, e)[0], divided(i, 4 * d)[1]
        return y

    numbers = {"start": np.int64(start), "stop": np.int64(stop), "step": np.int64(step)}
    source = COUNTERS.replace("BOUNDS", bounds)
    return Case(f"divided-counter-{name}", source, lambda _: numbers | {"sizes": np.zeros((d, e), np.int8)}, reference)


def divided_tile(name, first, divisor):
    def reference(x, first, divisor):
        at = first + np.arange(64)
        return rows_of(x, at // divisor if divisor else 0 * at, other=-1), rows_of(x, at % (len(x) + 1), other=-1)

    numbers = {"first": np.int64(first), "divisor": np.int64(divisor)}
    return Case(
        f"gather-divided-{name}",
        DIVIDED_TILE,
        lambda rng: {"x": whole_numbers(rng, (9, 128), np.float32)} | numbers,
        reference,
    )


CASES = [
    convolution("padded", (3, 6, 9, 72), (72, 2, 3), BN=128),
    convolution("strided", (2, 9, 8, 24), (40, 3, 2), stride=2, pad=2, spare=8, BM=64, BN=64, BK=16, WARPS=4),
    convolution("odd-strides", (2, 5, 6, 14), (32, 2, 2), pad=0, spare=4, BM=64, BN=32, BK=16, WARPS=4),
    Case("gather-experts", EXPERTS, expert_inputs, experts, {"BN": 128}, rtol=1e-3),
    Case(
        "gather-two-widths",
        TWO_WIDTHS,
        lambda rng: {
            "q": whole_numbers(rng, (64, 192)),
            "cache": whole_numbers(rng, (3, 16, 192)),
            "table": np.array([2, -1, 0, 3, 1, 2**31 - 1, 1, 0, 2, 2, 0, 1], np.int32),
        },
        two_widths,
        {"L": 128},
    ),
    *(shifted(name, dtype) for name in SHIFTS for dtype in (np.int32, np.int64)),
    counters("product", "D * E * 3", 4, 5),
    counters("by-one", "start, stop", 1, 3, -9, 20),
    counters("by-zero", "start, stop, 3", 0, 2, -9, 20),
    counters("then-by-zero", "stop", 3, 0, stop=20),
    counters("long-steps", "0, stop, 8", 3, 2, stop=400),
    counters("down", "start, stop, step", 5, 3, 100, -90, -7),
    counters("near-the-end", "start, stop, step", 7, 3, -(2**63), 2**63 - 1, 2**59 + 1),
    divided_tile("small", -5, 6),
    divided_tile("huge", 2**40 - 30, 2**38),
    divided_tile("negative", -60, -7),
    divided_tile("by-zero", 3, 0),
]
