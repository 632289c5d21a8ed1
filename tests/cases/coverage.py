"""The forms of each instruction, and the ops that the other cases leave out. On a GPU they test the emulator too."""

import numpy as np

from cases import Case
from tilewright.semantic.ir.dtypes import DTYPES

ROWS = "blocked([1, 8], [4, 8], [4, 1], [1, 0])"
COLUMNS = "blocked([8, 1], [8, 4], [1, 4], [0, 1])"
ACCUMULATOR = "mma_layout(2, [4, 1], [16, 8])"


def numbers(**types):
    """Inputs from a dtype and a shape for each. Their sums and products are exact."""

    def inputs(rng):
        return {
            name: rng.integers(0 if dtype[0] == "u" else -3, 4, shape).astype(DTYPES[dtype].numpy)
            for name, (dtype, *shape) in types.items()
        }

    return inputs


def distinct(dtype, *shape):
    return lambda rng: {"x": (rng.permutation(np.prod(shape)) % 251).reshape(shape).astype(DTYPES[dtype].numpy)}


def product(a, b):
    return a.astype(np.float64) @ b.astype(np.float64)


def core_matrices(bits, transposed):
    """Blocks of eight rows of 16 bytes. `nvmma` with no swizzle is plainly row-major, which `wgmma` cannot read."""
    bases = [[0, 1 << i] for i in range((64 // bits).bit_length())] + [[1, 0], [2, 0], [4, 0]]
    return f"shared_linear({[basis[::-1] if transposed else basis for basis in bases]})"


def wgmma(dtype, shape, a, b, total="f32", warps=4):
    """An operand is `K` or `MN` for its contiguous axis and then its swizzle, or for `a` also `registers`."""
    (m, n, k), bits = shape, DTYPES[dtype].bits

    def staged(name, extents, form, summed):
        if form == "registers":
            return f"{name}_held = load({name})"
        transposed = form.startswith("K") != (summed == 1)
        layout = f"nvmma({form.lstrip('KMN')}, {bits}, {transposed})"
        if form.endswith(("K0", "N0")):
            layout = core_matrices(bits, transposed)
        return f"{name}_held = shared({dtype}{extents}, layout={layout})\n    store({name}_held, load({name}))"

    source = f"""
kernel k(a: &{dtype}[{m}, {k}], b: &{dtype}[{k}, {n}]) -> (c: {total}[{m}, {n}]):
    launch grid=1, warps={warps}
    {staged("a", [m, k], a, 1)}
    {staged("b", [k, n], b, 0)}
    acc = wgmma(a_held, b_held, full({total}[{m}, {n}], 1))
    wgmma_wait(0)
    store(c, acc)
"""
    name = f"wgmma-{dtype}-{total}-{m}x{n}x{k}-{a}-{b}-{warps}"
    return Case(name, source, numbers(a=(dtype, m, k), b=(dtype, k, n)), lambda a, b: product(a, b) + 1)


def mma(dtype, shape, total="f32", warps=4):
    m, n, k = shape
    source = f"""
kernel k(a: &{dtype}[{m}, {k}], b: &{dtype}[{k}, {n}]) -> (c: {total}[{m}, {n}]):
    launch grid=1, warps={warps}
    store(c, mma(load(a), load(b), full({total}[{m}, {n}], 1)))
"""
    inputs = numbers(a=(dtype, m, k), b=(dtype, k, n))
    return Case(f"mma-{dtype}-{total}-{m}x{n}x{k}-{warps}", source, inputs, lambda a, b: product(a, b) + 1)


def tma(dtype, shape, swizzle, transposed=False):
    """Threads read what TMA wrote and write what it reads, so a wrong swizzle cannot cancel. Both cross the edges."""
    (m, n), size = shape, DTYPES[dtype].bytes
    layout = "None" if swizzle is None else f"nvmma({swizzle}, {8 * size}, {transposed})"
    step, flip = 16 // size, ".T" * transposed
    window, kept = (f"3 +: {n}, {step} +: {m}", (n, m)) if transposed else (f"3 +: {m}, {step} +: {n}", (m, n))
    source = f"""
kernel k(x: &{dtype}{list(kept)}) -> (y: {dtype}{list(kept)}, z: {dtype}{list(kept)} = 0):
    launch grid=1
    ring, landed = shared({dtype}[2, {m}, {n}], layout={layout}), mbarriers(1)
    expect(landed[0], ring[1].bytes)
    tma_load(ring[1]{flip}, x[{window}], landed[0], evict={'"first"' if transposed else None})
    wait(landed[0], 0)
    store(y, load(ring[1]){flip})
    store(ring[0], load(x){flip})
    tma_store(z[{window}], ring[0]{flip})
    tma_store_wait(0)
"""

    def reference(x):
        return np.pad(x[3:, step:], ((0, 3), (0, step))), np.pad(x[:-3, :-step], ((3, 0), (step, 0)))

    return Case(f"tma-{dtype}-{m}x{n}-{swizzle}{flip}", source, distinct(dtype, *kept), reference)


def through_buffer(name, dtype, shape, written, buffer, read):
    source = f"""
kernel k(x: &{dtype}{shape}) -> (y: {dtype}{shape}):
    launch grid=1
    held = shared({dtype}{shape}, layout={buffer})
    store(held, load(x, layout={written}))
    store(y, load(held, layout={read}))
"""
    return Case(name, source, distinct(dtype, *shape), lambda x: x)


def conversion(name, dtype, shape, before, after):
    source = f"""
kernel k(x: &{dtype}{shape}) -> (y: {dtype}{shape}):
    launch grid=1
    store(y, convert_layout(load(x, layout={before}), {after}))
"""
    return Case(name, source, distinct(dtype, *shape), lambda x: x)


def operand(index, width):
    return f"dot_operand({ACCUMULATOR}, {index}, {width})"


FUNCTIONS = """
kernel k(x: &T[64], n: &i32[64]) -> (y: T[5, 64], counts: i32[3, 64]):
    launch grid=1
    v, m = load(x), load(n)
    store(y[0], ceil(v))
    store(y[1], trunc(v))
    store(y[2], round(v))
    store(y[3], rsqrt(abs(v) + 1))
    store(y[4], cos(v))
    store(counts[0], clz(m))
    store(counts[1], ctz(m))
    store(counts[2], next_pow2(m))
"""


def functions(dtype, rtol):
    def reference(x, n):
        x, n = x.astype(np.float64), n.tolist()
        counts = [[32 - m.bit_length(), (m & -m).bit_length() - 1 if m else 32] for m in n]
        powers = [1 << max(m - 1, 0).bit_length() for m in n]
        return [np.ceil(x), np.trunc(x), np.rint(x), (abs(x) + 1) ** -0.5, np.cos(x)], [*zip(*counts), powers]

    inputs = {"x": (np.arange(-32, 32) / 4).astype(DTYPES[dtype].numpy), "n": np.arange(64, dtype=np.int32) ** 3}
    source = FUNCTIONS.replace("T[", f"{dtype}[")
    return Case(f"functions-{dtype}", source, lambda rng: dict(inputs), reference, rtol=rtol, atol=rtol)


TALKATIVE = """
kernel k(x: &i32[2, 8]) -> (y: i32[2, 8]):
    launch grid=2
    v = load(x[program_id(0), :])
    assert v < 300, "too large"
    print("row", program_id(0), v)
    store(y[program_id(0), :], v)
"""

CONTENDED = """
kernel k(x: &T[512], at: &i32[512]) -> (low: T[8] = 9, high: T[8] = -9, total: T[8] = 0):
    launch grid=2
    v, where_to = load(x[program_id(0) * 256 +: 256]), load(at[program_id(0) * 256 +: 256])
    atomic_min(low[where_to], v)
    atomic_max(high[where_to], v)
    atomic_add(total[where_to], v)
"""


def contended(dtype):
    def inputs(rng):
        at = np.arange(512, dtype=np.int32) % 8
        return {"x": (rng.integers(-1, 2, 512) + at // 3 - 1).astype(DTYPES[dtype].numpy), "at": at}

    def reference(x, at):
        rows = x.astype(np.float64).reshape(-1, 8)
        return rows.min(0), rows.max(0), rows.sum(0)

    return Case(f"contended-{dtype}", CONTENDED.replace("T[", f"{dtype}["), inputs, reference)


DUPLICATES = """
kernel k(x: &i32[512]) -> (y: i32[4], agrees: bool[4]):
    launch grid=1
    v = load(x)
    store(y[v % 4], v)
    store(agrees, load(y) % 4 == arange(4))
"""

CASES = [
    *(wgmma("f16", (64, 128, 64), form, form) for form in ("K0", "K32", "K64", "K128")),
    *(wgmma("bf16", (128, 128, 32), form, form) for form in ("MN0", "MN32", "MN64", "MN128")),
    wgmma("f16", (128, 48, 32), "registers", "MN32", warps=8),
    wgmma("f16", (64, 24, 32), "registers", "K0", total="f16"),
    wgmma("f32", (64, 16, 32), "registers", "K128"),
    wgmma("i8", (64, 48, 64), "K64", "K32", total="i32"),
    wgmma("f8e4m3", (64, 8, 128), "registers", "K128"),
    wgmma("f8e5m2", (64, 16, 32), "K0", "K32"),
    mma("f16", (32, 24, 32), total="f16"),
    mma("bf16", (48, 16, 16), warps=1),
    mma("f32", (32, 16, 16)),
    mma("i8", (32, 16, 64), total="i32"),
    mma("f8e4m3", (32, 16, 64)),
    *(tma("f16", (16, 128), swizzle) for swizzle in (0, 32, 64, 128)),
    tma("f32", (64, 24), 128, transposed=True),
    tma("u8", (320, 32), None),
    tma("f64", (8, 48), None),
    through_buffer("matrices", "f16", [64, 64], ACCUMULATOR, "nvmma(128, 16)", operand(1, 2)),
    through_buffer("matrices-transposed", "f16", [64, 64], ACCUMULATOR, "nvmma(64, 16, True)", operand(1, 2)),
    through_buffer("matrices-of-b", "bf16", [32, 8], ROWS, "nvmma(0, 16)", operand(1, 2)),
    through_buffer("matrices-of-bytes", "u8", [64, 64], ROWS, "nvmma(64, 8)", operand(0, 4)),
    conversion("shuffled-to-operand", "u8", [64, 64], ACCUMULATOR, operand(0, 4)),
    conversion("shuffled-doubles", "f64", [16, 64], ROWS, "blocked([4, 2], [1, 32], [4, 1], [1, 0])"),
    conversion("through-shared", "f16", [64, 96], ROWS, COLUMNS),
    functions("f16", 2e-3),
    functions("f32", 1e-6),
    functions("f64", 1e-14),
    *map(contended, ("i32", "i64", "f16", "bf16", "f32", "f64")),
    Case("talkative", TALKATIVE, distinct("i32", 2, 8), lambda x: x),
    Case("duplicate-indices", DUPLICATES, distinct("i32", 512), lambda x: {"agrees": np.ones(4, bool)}),
]
