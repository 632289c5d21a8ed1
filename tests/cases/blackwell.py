"""Tensor memory and `tcgen05`. The operands are small whole numbers, so every MMA is exact in any order."""

from dataclasses import replace
from textwrap import dedent

import ml_dtypes
import numpy as np

from cases import Case, block_scales, example, narrowed, pipelined, scheduled
from cases.explicit import operands, whole_numbers

BF16, E4M3, E5M2 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
NUMPY = {"f32": np.float32, "f16": np.float16, "bf16": BF16, "i8": np.int8, "i32": np.int32}
NUMPY |= {"f8e4m3": E4M3, "f8e5m2": E5M2}


def case(name, source, inputs, reference, **statics):
    return Case(f"blackwell-{name}", dedent(source).lstrip("\n"), inputs, reference, statics, target="sm_100a")


def wide(x):
    return x.astype(np.float64)


def distinct(shape, dtype):
    """Neighbours differ, so an element in the wrong place shows."""
    return lambda rng: {"x": rng.integers(-120, 120, shape).astype(NUMPY[dtype])}


def round_trip(dtype, shape, layout, warps, first, second):
    source = f"""
    kernel k(x: &{dtype}{shape}) -> (y: {dtype}{shape}):
        launch grid=1, warps={warps}
        t = tmem({dtype}{shape}, layout={layout})
        store(t, load(x, layout=tmem_register_layout(t, instruction="{first}")))
        store(y, load(t, layout=tmem_register_layout(t, instruction="{second}")))
    """
    name = f"{dtype}-{shape[0]}x{shape[1]}-{warps}-{first}-{second}"
    return case(name, source, distinct(shape, dtype), lambda x: x)


WINDOWS = """
kernel k(x: &f32[4, 64, 96]) -> (y: f32[2, 64, 32], z: f32[96, 64]):
    launch grid=1
    t = tmem(f32[2, 128, 96], layout=tmem_layout([64, 96]))
    for i in range(4):
        store(t[i // 2, i % 2 * 64 +: 64, :], load(x[i]))
    for i in range(2):
        store(y[i], load(t[i, 64 +: 64, (i + 1) * 32 +: 32]))
    store(z, load(t[1, 0 +: 64, :].T))
"""

REINTERPRETED = """
kernel k(x: &i32[128, 16]) -> (y: i8[128, 32]):
    launch grid=1
    t = tmem(i32[2, 128, 16])
    store(t[1], load(x))
    store(y, load(t[1].reinterpret(i8)[:, 16 +: 32]))
"""

REUSED = """
kernel k(x: &f32[128, 32]) -> (y: f32[2, 128, 32], z: f32[128, 32]):
    launch grid=1
    first = tmem(f32[128, 384])
    store(first[:, 352 +: 32], load(x))
    store(z, load(first[:, 352 +: 32]))
    specialize:
        role each(warps=4, copies=2):
            own = tmem(f32[128, 256])
            store(own[:, 0 +: 32], load(x) + role_id().to(f32))
            store(y[role_id()], load(own[:, 0 +: 32]))
"""


def product(name, a_type, b_type, sums, m, n, k, a_in="shared", transposed=False):
    """Twice, so that the second adds to the first."""
    a_shape, b_shape, turn = ([k, m], [k, n], ".T") if transposed else ([m, k], [n, k], "")
    fill = {"shared": "left = near", "store": f"left = tmem({a_type}[{m}, {k}])\n        store(left, load(a))"}
    fill["copy"] = f"left = tmem({a_type}[{m}, {k}])\n        tcgen05_copy(left, near)"
    source = f"""
    kernel k(a: &{a_type}{a_shape}, b: &{b_type}{b_shape}) -> (c: {sums}[{m}, {n}]):
        launch grid=1
        near, right, acc = shared({a_type}{a_shape}), shared({b_type}{b_shape}), tmem({sums}[{m}, {n}])
        loaded, done = mbarriers(1), mbarriers(1)
        expect(loaded, near.bytes + right.bytes)
        tma_load(near, a, loaded)
        tma_load(right, b, loaded)
        wait(loaded, 0)
        {fill[a_in]}
        for i in range(2):
            tcgen05_mma(left{turn}, right{turn}.T, acc, use_acc=i > 0)
        tcgen05_commit(done)
        wait(done, 0)
        store(c, load(acc))
    """

    def inputs(rng):
        return {"a": whole_numbers(rng, a_shape, NUMPY[a_type]), "b": whole_numbers(rng, b_shape, NUMPY[b_type])}

    return case(name, source, inputs, lambda a, b: 2 * (wide(a).T @ wide(b) if transposed else wide(a) @ wide(b).T))


def scaled(name, dtype, scale_dtype, n, depth, scales, copied):
    move = "staged = shared({1})\n        store(staged, load({0}))\n        tcgen05_copy({0}_t, staged)"
    move = move if copied else "store({0}_t, load({0}))"
    first, second = f"{scale_dtype}[128, {scales}]", f"{scale_dtype}[{n}, {scales}]"
    source = f"""
    kernel k(a: &{dtype}[128, {depth}], b: &{dtype}[{n}, {depth}], p: &{first}, q: &{second}) -> (c: f32[128, {n}]):
        launch grid=1
        left, right, done = shared({dtype}[128, {depth}]), shared({dtype}[{n}, {depth}]), mbarriers(1)
        acc, p_t, q_t = tmem(f32[128, {n}]), tmem({first}), tmem({second})
        store(left, load(a))
        store(right, load(b))
        {move.format("p", first)}
        {move.format("q", second)}
        tcgen05_mma(left, right.T, acc, use_acc=False, a_scale=p_t, b_scale=q_t)
        tcgen05_commit(done)
        wait(done, 0)
        for part in range(0, {n}, 64):
            store(c[:, part +: 64], load(acc[:, part +: 64]))
    """

    def inputs(rng):
        def operand(rows):
            shape = rows, depth
            return rng.integers(0, 256, shape).astype(np.uint8) if dtype == "u8" else whole_numbers(rng, shape, E4M3)

        def factors(rows):
            steps = rng.integers(1, 4, (rows, scales))
            return (steps + 125).astype(np.uint8) if scale_dtype == "u8" else (steps / 2).astype(E4M3)

        return {"a": operand(128), "b": operand(n), "p": factors(128), "q": factors(n)}

    def numbers(x, scale):
        if x.dtype == np.uint8:
            x = np.stack([x & 15, x >> 4], axis=2).reshape(len(x), -1).view(ml_dtypes.float4_e2m1fn)
        scale = scale.view(ml_dtypes.float8_e8m0fnu) if scale.dtype == np.uint8 else scale
        return wide(x) * np.repeat(wide(scale), x.shape[1] // scales, axis=1)

    return case(name, source, inputs, lambda a, b, p, q: numbers(a, p) @ numbers(b, q).T)


PAIR = """
kernel k(a: &f16[256, K], b: &f16[128, K]) -> (c: f32[256, 128]):
    launch grid=2, cluster=2
    require K > 0
    rank, left, right, acc = cluster_rank(), shared(f16[128, 64]), shared(f16[64, 64]), tmem(f32[128, 128])
    loaded, ready, done = mbarriers(1), mbarriers(1, count=2), mbarriers(1)
    for step in range(cdiv(K, 64)):
        expect(loaded, left.bytes + right.bytes)
        tma_load(left, a[rank * 128 +: 128, step * 64 +: 64], loaded)
        tma_load(right, b[rank * 64 +: 64, step * 64 +: 64], loaded)
        wait(loaded, step % 2)
        arrive(peer(ready, 0))
        if rank == 0:
            wait(ready, step % 2)
            tcgen05_mma(left, right.T, acc, use_acc=step > 0, pair=True)
            tcgen05_commit(done, multicast=True)
        wait(done, step % 2)
    store(c[rank * 128 +: 128, :], load(acc))
"""


def plain(name):
    """A case of the plain loops, which are the same for every target."""
    (found,) = (x for x in (*pipelined.CASES, *scheduled.CASES, *narrowed.CASES) if x.name.partition("-")[2] == name)
    return replace(found, name=f"blackwell-plain-{name}", target="sm_100a")


def plain_pairs(orders):
    """Four rows of tiles, of which the last is cut short."""
    found = pipelined.variant(f"pairs-{orders}", pipelined.matrices(440, 136, 104, orders=orders))
    return replace(found, name=f"blackwell-plain-pairs-{orders}", target="sm_100a")


def plain_scaled(kind, depth):
    found = block_scales.matmul(kind, kind, (136, 200, 3 * depth - 32), tile=(128, 256, depth), warps=8)
    return replace(found, name=f"blackwell-plain-{kind}", target="sm_100a")


TOO_WIDE = """
kernel k(a: &f16[128, K], b: &f16[576, K]) -> (c: f32[128]):
    launch grid=1, warps=8
    total = zeros(f32[128])
    for k in range(0, K, 32):
        for first in (0, 192, 384):
            total += max(dot(load(a[:, k +: 32]), load(b[first +: 192, k +: 32]).T), axis=1)
    store(c, total)
"""


def too_wide(a, b):
    parts = [wide(a)[:, k : k + 32] @ wide(b)[:, k : k + 32].T for k in range(0, a.shape[1], 32)]
    return sum(part.reshape(128, 3, 192).max(axis=2).sum(axis=1) for part in parts)


FROM_A_BIAS = """
kernel k(a: &f16[64, K], b: &f16[64, K]) -> (c: f32[12, 64, 64]):
    launch grid=12
    acc = full(f32[64, 64], 3)
    for k in range(0, program_id(0) % 3 * 32, 32):
        acc = dot(load(a[:, k +: 16]), load(b[:, k +: 16]).T, acc)
        acc = dot(load(a[:, k + 16 +: 16]), load(b[:, k + 16 +: 16]).T, acc)
    store(c[program_id(0)], acc)
"""


def from_a_bias(a, b):
    return np.stack([3 + wide(a)[:, : i % 3 * 32] @ wide(b)[:, : i % 3 * 32].T for i in range(12)])


def by_rows(a, b):
    return (wide(a) @ wide(b).T).astype(a.dtype)


CASES = [
    case("matmul", example("matmul_blackwell"), operands(1160, 72, 136, BF16), by_rows),
    round_trip("f32", [128, 32], "tmem_layout([128, 32])", 4, "32x32b", "16x256b"),
    round_trip("f32", [256, 48], "tmem_layout([128, 48])", 8, "16x128b", "16x64b"),
    round_trip("f32", [64, 32], "tmem_layout([64, 32])", 8, "32x32b", "16x128b"),
    round_trip("f16", [128, 32], "tmem_layout([64, 32])", 4, "16x64b", "32x32b_splitn"),
    round_trip("f16", [64, 32], "tmem_layout([64, 32], 2)", 4, "16x256b", "32x32b"),
    round_trip("i8", [128, 16], "tmem_layout([128, 16])", 16, "16x128b", "32x32b"),
    round_trip("i8", [128, 8], "tmem_layout([128, 8], 4)", 4, "32x32b", "16x256b"),
    case("windows", WINDOWS, distinct((4, 64, 96), "f32"), lambda x: ([x[1, :, 32:64], x[3, :, 64:]], x[2].T)),
    case("reinterpreted", REINTERPRETED, distinct((128, 16), "i32"), lambda x: x.view(np.int8)[:, 16:48]),
    case("reused", REUSED, distinct((128, 32), "f32"), lambda x: ([x, x + 1], x)),
    product("f16-64-rows", "f16", "f16", "f32", 64, 40, 32),
    product("f16-transposed", "f16", "f16", "f16", 128, 128, 32, transposed=True),
    product("bf16-two-blocks", "bf16", "bf16", "f32", 256, 48, 64),
    product("tf32", "f32", "f32", "f32", 128, 32, 16),
    product("fp8", "f8e4m3", "f8e5m2", "f32", 128, 32, 64),
    product("i8", "i8", "i8", "i32", 128, 32, 64),
    product("a-stored", "bf16", "bf16", "f32", 128, 32, 32, a_in="store"),
    product("a-copied", "f16", "f16", "f32", 128, 32, 128, a_in="copy"),
    scaled("mxfp8", "f8e4m3", "u8", 256, 256, 8, copied=True),
    scaled("mxfp4", "u8", "u8", 128, 128, 8, copied=False),
    scaled("nvfp4", "u8", "f8e4m3", 128, 64, 8, copied=True),
    case("pair", PAIR, operands(256, 128, 192), lambda a, b: wide(a) @ wide(b).T),
    *map(plain, ("orders-CC", "gathered", "prologue", "sparse", "rows", "recurrent-200", "fp8-scales-in-a-ring")),
    *(plain(f"attention-{name}") for name in ("plain", "bias", "two-loops")),
    plain_scaled("mxfp8", 128),
    plain_scaled("mxfp4", 256),
    plain_scaled("nvfp4", 64),
    plain_pairs("CC"),
    plain_pairs("CF"),
    case("plain-too-wide-to-overlap", TOO_WIDE, operands(128, 576, 96), too_wide),
    case("plain-from-a-bias", FROM_A_BIAS, operands(64, 64, 64), from_a_bias),
]
