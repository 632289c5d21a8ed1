"""Bugs reported in other tile languages, each with neighbours of its kind. `test_known_faults.py` has the rest."""

from itertools import product

import numpy as np

from cases import Case


def whole(rng, shape, dtype=np.float32):
    return rng.integers(-3, 4, shape).astype(dtype)


def given(**arguments):
    return lambda rng: {name: np.copy(x) if isinstance(x, np.ndarray) else x for name, x in arguments.items()}


SIGNS = [(7, -2), (-7, 2), (-7, -2), (7, 2), (6, -2), (0, -2)]
FLOOR_DIVISION = """
fn record(y, row, a, b):
    store(y[row, 0], a // b)
    store(y[row, 1], a % b)

kernel floor_division[T: dtype, A: int, B: int](x: &T[2], n: T) -> (y: T[7, 2]):
    launch grid=1
    a, b = load(x[0]), load(x[1])
    record(y, 0, A, B)
    record(y, 1, T(A), T(B))
    record(y, 2, a, B)
    record(y, 3, A, b)
    record(y, 4, a, n)
    tile = load(x[0 +: 1])
    store(y[5, 0 +: 2], concat(tile // B, tile % b))
    counted = arange(32).to(T) + (A - 9)
    store(y[6, 0 +: 2], concat((counted // B)[9 +: 1], (counted % B)[9 +: 1]))
"""


def floor_division(a, b, dtype):
    inputs, name = given(x=np.array([a, b], dtype), n=b), f"floor_division_{a}_{b}_{dtype}"
    return Case(name, FLOOR_DIVISION, inputs, lambda x, n: np.tile(divmod(a, b), (7, 1)), {"A": a, "B": b})


NEIGHBOURS = """
kernel neighbours[SIDE: int, MASKED: bool](x: &f32[M, N]) -> (y: f32[M, N]):
    launch grid=(cdiv(M, SIDE), cdiv(N, SIDE))
    top, left = program_id(0) * SIDE, program_id(1) * SIDE
    rows, columns = top + arange(SIDE)[:, None], left + arange(SIDE)[None, :]
    if MASKED:
        total = load(x[rows - 1, columns], mask=rows > 0)
        total += load(x[rows, columns - 1], mask=columns > 0)
        total += load(x[rows, columns + 1], mask=columns < N - 1)
    else:
        total = load(x[top - 1 +: SIDE, left +: SIDE])
        total += load(x[top +: SIDE, left - 1 +: SIDE])
        total += load(x[top +: SIDE, left + 1 +: SIDE])
    store(y[top +: SIDE, left +: SIDE], total)
"""


def neighbours(rows, columns, side, masked):
    def reference(x):
        padded = np.pad(x, 1)
        return padded[:-2, 1:-1] + padded[1:-1, :-2] + padded[1:-1, 2:]

    def inputs(rng):
        return {"x": np.ones((8, 8), np.float32) if rows == 8 else whole(rng, (rows, columns))}

    name = f"neighbours_{rows}x{columns}_{'masked' if masked else 'windows'}"
    return Case(name, NEIGHBOURS, inputs, reference, {"SIDE": side, "MASKED": masked})


SCAN_IN_A_LOOP = """
kernel scan_in_a_loop[WARPS: int, SIZE: int](x: &i32[TRIPS, SIZE]) -> (y: i32[TRIPS, SIZE], totals: i32[TRIPS]):
    launch grid=1, warps=WARPS
    for trip in range(TRIPS):
        row = load(x[trip, :])
        store(y[trip, :], cumsum(row, axis=0))
        store(totals[trip], sum(row))
"""


def scan_in_a_loop(size, warps):
    def inputs(rng):
        return {"x": np.ones((5, 8), np.int32) if size == 8 else whole(rng, (5, size), np.int32)}

    name, statics = f"scan_in_a_loop_{size}_{warps}", {"WARPS": warps, "SIZE": size}
    return Case(name, SCAN_IN_A_LOOP, inputs, lambda x: (x.cumsum(1), x.sum(1)), statics)


REDUCE_THEN_CONVERT = """
kernel reduce_then_convert(x: &f32[2, 2, 32]) -> (y: f32[2], z: f32[2]):
    launch grid=1
    v = load(x[:, :, :], layout={layout})
    store(y[:], convert_layout(sum(sum(v, axis=2), axis=1), blocked([1], [32], [4], [0])))
    store(z[:], convert_layout(sum(sum(v, axis=1), axis=1), blocked([2], [32], [4], [0])))
"""
SLAB_LAYOUTS = [
    "None",
    "blocked([1, 1, 1], [1, 1, 32], [2, 2, 1], [2, 1, 0])",
    "blocked([1, 1, 1], [1, 1, 32], [1, 4, 1], [2, 1, 0])",
    "blocked([1, 1, 1], [4, 1, 8], [1, 1, 4], [0, 1, 2])",
    "linear([], [[0, 0, 1], [0, 0, 2], [1, 0, 4], [0, 0, 8], [0, 1, 16]], [[1, 1, 0], [0, 1, 0]])",
]


def reduce_then_convert(number, layout):
    slabs = np.repeat(np.float32([1, 2]), 64).reshape(2, 2, 32)
    source = REDUCE_THEN_CONVERT.format(layout=layout)
    return Case(f"reduce_then_convert_{number}", source, given(x=slabs), lambda x: ([64, 128], [64, 128]))


CARRIES = """
kernel carries(x: &f32[32], trips: i32) -> (y: f32[3, 32], z: i32[3]):
    launch grid=1
    a, b, out = full(f32[32], 1), full(f32[32], 12), load(x[:])
    top, bottom, scalar = 1.0, 12.0, load(x[0])
    p, q, last = i32(1), i32(2), i32(-1)
    for i in range(trips):
        a, b, out = a, b, div_exact(a, b)
        top, bottom, scalar = top, bottom, top / bottom
        p, q, last = q, p + q, p
    store(y[0, :], out)
    store(y[1, :], a + b)
    store(y[2, :], scalar)
    store(z[0], p)
    store(z[1], q)
    store(z[2], last)
"""


def carries(trips):
    def reference(x, trips):
        out = np.full(32, np.float32(1) / np.float32(12)) if trips else x
        return [out, np.full(32, 13), np.full(32, out[0])], [[1, 2, -1], [2, 3, 1], [3, 5, 2], [5, 8, 3]][trips]

    return Case(f"carries_{trips}_trips", CARRIES, given(x=np.arange(5, 37, dtype=np.float32), trips=trips), reference)


CHAINED_DOTS = """
kernel chain[T: dtype, M: int, N: int, WARPS: int](a: &T[S, M, N], b: &T[S, N, N], c: &T[N, N]) -> (y: f32[M, N]):
    launch grid=1, warps=WARPS
    total = zeros(f32[M, N])
    for step in range(S):
        first = dot(load(a[step, :, :]), load(b[step, :, :]))
        total = dot(first.to(T), load(c[:, :]), total)
    store(y[:, :], total)
"""


def chained_dots(m, n, dtype, warps):
    def inputs(rng):
        return {"a": whole(rng, (3, m, n), dtype), "b": whole(rng, (3, n, n), dtype), "c": whole(rng, (n, n), dtype)}

    def reference(a, b, c):
        return (a.astype(np.float64) @ b @ c).sum(0)

    return Case(f"chained_dots_{m}x{n}_{dtype}_{warps}", CHAINED_DOTS, inputs, reference, {"WARPS": warps})


WRITTEN_ACCUMULATOR = """
const ROWS = blocked([4, 1], [2, 16], [4, 1], [1, 0])

kernel written_accumulator(a: &f16[64, K], b: &f16[K, 32]) -> (y: f32[64, 32]):
    launch grid=1
    total = zeros(f32[64, 32], layout={first})
    for k in range(0, K, 32):
        total = dot(load(a[:, k +: 32]), load(b[k +: 32, :]), total, layout={each})
    store(y[:, :], total + zeros(f32[64, 32], layout={last}))
"""


def written_accumulator(place):
    def inputs(rng):
        return {"a": whole(rng, (64, 96), np.float16), "b": whole(rng, (96, 32), np.float16)}

    source = WRITTEN_ACCUMULATOR.format(**dict.fromkeys(["first", "each", "last"]) | {place: "ROWS"})
    return Case(f"written_accumulator_{place}", source, inputs, lambda a, b: a.astype(np.float32) @ b)


PAST_32_BITS = """
kernel past_32_bits(x: &i32[R, C], first: i64) -> (y: i64[3, 32], z: i32[32]):
    launch grid=1
    row = first + program_id(0)
    store(y[0, :], row * 4096 + arange(32))
    store(y[1, :], (program_id(0) + 524288) * 4096 - arange(32))
    steps = i64(0)
    for at in range(row * 4096 - 16, row * 4096 + 16, 8):
        steps += at
    store(y[2, :], steps)
    store(z[:], load(x[0, row * 4096 +: 32], other=-1) + load(x[row * 4096, arange(32)], other=-1))
"""


def past_32_bits(first):
    def reference(x, first):
        at = first * 4096
        return [at + np.arange(32), 2**31 - np.arange(32), np.full(32, 4 * at - 16)], np.full(32, -2)

    return Case(f"past_32_bits_{first}", PAST_32_BITS, given(x=np.ones((4, 64), np.int32), first=first), reference)


ROW_SUMS = """
kernel row_sums(x: &f32[M, N]) -> (y: f32[M], copy: f32[M, N]):
    launch grid=M
    row = load(x[program_id(0), 0 +: 128])
    store(y[program_id(0)], sum(row))
    store(copy[program_id(0), 0 +: 128], row)
"""


def empty(rows, columns):
    inputs = given(x=np.zeros((rows, columns), np.float32))
    return Case(f"empty_{rows}x{columns}", ROW_SUMS, inputs, lambda x: (x.sum(1), x))


CASES = [
    *(floor_division(a, b, "int32") for a, b in SIGNS),
    *(floor_division(7, -2, dtype) for dtype in ("int8", "int16", "int64")),
    *(neighbours(*sizes, masked) for sizes, masked in product([(8, 8, 8), (19, 21, 8), (33, 64, 32)], [True, False])),
    *(scan_in_a_loop(size, warps) for size, warps in [(8, 4), (8, 1), (1, 4), (24, 4), (64, 8), (384, 4)]),
    *(reduce_then_convert(number, layout) for number, layout in enumerate(SLAB_LAYOUTS)),
    *map(carries, range(4)),
    *(chained_dots(32, 16, dtype, warps) for dtype, warps in product(["float32", "float16"], [1, 4])),
    chained_dots(64, 32, "float16", 4),
    chained_dots(12, 6, "float32", 2),
    *map(written_accumulator, ["first", "each", "last"]),
    *map(past_32_bits, [524288, 1048576, -1048576]),
    *(empty(rows, columns) for rows, columns in [(0, 128), (3, 0), (0, 0)]),
]
