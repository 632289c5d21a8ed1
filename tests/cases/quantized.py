"""4-bit and 8-bit numbers widened to 16-bit floats, for every byte, and matmuls that take them as operands."""

import ml_dtypes
import numpy as np

from cases import Case
from cases.tile_operations import F16, F32, I8, NAMES, U8, expressions

BF16 = ml_dtypes.bfloat16
E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
FORMATS = {
    "unpack_int4({}, signed=False)": F32(range(16)),
    "unpack_int4({})": F32([*range(8), *range(-8, 0)]),
    "unpack_fp4({})": np.concatenate([F32(E2M1), -F32(E2M1)]),
}


def unpacked(x, numbers, axis):
    codes = np.repeat(x, 2, axis)
    return numbers[np.where(np.indices(codes.shape)[axis] % 2, codes >> 4, codes & 15)]


def every_byte(shape):
    """Each value at least once, if the shape has room, and beside different neighbours each time."""
    rng, count = np.random.default_rng(shape), np.prod(shape)
    return np.concatenate([rng.permutation(256) for _ in range(0, count, 256)])[:count].astype(U8).reshape(shape)


def as_bits(expected):
    """Floats that compare equal may still differ in the sign of a zero."""
    return {f"bitcast({text}, u16)": array.view(np.uint16) for text, array in expected.items()}


def widened(shape, dtype):
    x, name = every_byte(shape), NAMES[np.dtype(dtype)]
    expected = {f"x.to({name})": x.astype(dtype), f"bitcast(x, i8).to({name})": x.view(I8).astype(dtype)}
    expected[f"(bitcast(x, i8) >> 1).to({name})"] = (x.view(I8) >> 1).astype(dtype)
    for call, numbers in FORMATS.items():
        for axis in range(len(shape)):
            expected[call.format(f"x, {name}, axis={axis}")] = unpacked(x, numbers, axis).astype(dtype)
    return expressions(f"quantized-{name}-{'x'.join(map(str, shape))}", {"x": x}, as_bits(expected))


def dequantized(dtype):
    """The difference and the product are each rounded, though the last step of widening fuses with the first."""
    x, name, rng = every_byte((16, 64)), NAMES[np.dtype(dtype)], np.random.default_rng(0)
    zero, scale = (F32([0, -0.0, 8, 1e-7, *rng.normal(0, 9, 12)])[::step, None].astype(dtype) for step in (1, -1))
    values = {call.format(f"x, {name}"): unpacked(x, numbers, 1) for call, numbers in FORMATS.items()}
    values |= {f"x.to({name})": x, f"bitcast(x, i8).to({name})": x.view(I8)}
    expected = {f"({text} - zero) * scale": (q.astype(dtype) - zero) * scale for text, q in values.items()}
    expected |= {f"zero - {text}": zero - q.astype(dtype) for text, q in values.items()}
    return expressions(f"quantized-{name}-scaled", {"x": x, "zero": zero, "scale": scale}, as_bits(expected))


def other_dtypes():
    x = every_byte((8, 32))
    expected = {
        call.format(f"x, {NAMES[np.dtype(dtype)]}"): unpacked(x, numbers, 1).astype(dtype)
        for call, numbers in FORMATS.items()
        for dtype in (F32, np.float64, np.int32)
    }
    return expressions("quantized-other-dtypes", {"x": x}, expected)


PICKED = """
const QUADS = linear(register=[[0, 4], [0, 8]], lane=[[0, 1], [0, 2], [1, 0], [2, 0], [4, 0]], warp=[[8, 0], [0, 0]])

kernel k[T: dtype](x: &T[16, 48], start: i32) -> (whole: T[16, 48], aligned: T[16, 16], anywhere: T[16, 16]):
    launch grid=1
    stage = shared(T[16, 48], layout=swizzled(1, 1, 1, [1, 0]))
    store(stage, load(x))
    store(whole, load(stage, layout=QUADS))
    store(aligned, load(stage[:, start // 16 * 16 +: 16], layout=QUADS))
    store(anywhere, load(stage[:, start +: 16], layout=QUADS))
"""


def picked(dtype):
    """Four lanes share each word, and the bytes are used as they are."""
    return Case(
        f"quantized-picked-{NAMES[np.dtype(dtype)]}",
        PICKED,
        lambda rng: {"x": every_byte((16, 48)) % 2 == 0 if dtype is bool else every_byte((16, 48)), "start": 19},
        lambda x, start: (x, x[:, 16:32], x[:, 19:35]),
    )


LINEAR = """
kernel k[BM: int = 16, BN: int = 64, WARPS: int = 4](
    x: &{T}[M, K], w: &u8[N, K // {each}], scales: &{T}[K // 128, N], zeros_in: &{T}[K // 128, N]
) -> (y: f32[N, M]):
    launch grid=(cdiv(M, BM), cdiv(N, BN)), warps=WARPS
    row, col = program_id(0) * BM, program_id(1) * BN
    acc = zeros(f32[BN, BM])
    for g in range(K // 128):
        packed = load(w[col +: BN, g * (128 // {each}) +: 128 // {each}])
        weights = ({widened} - load(zeros_in[g, col +: BN])[:, None]) * load(scales[g, col +: BN])[:, None]
        acc = dot(weights, load(x[row +: BM, g * 128 +: 128]).T, acc)
    store(y[col +: BN, row +: BM], acc)
"""
UINT4, INT4, FP4 = FORMATS
INT8 = "bitcast(packed, i8).to({T})"


def linear_source(call, name):
    widened = call.format(T=name) if call == INT8 else call.format(f"packed, {name}")
    return LINEAR.format(T=name, each=1 if call == INT8 else 2, widened=widened)


def linear(label, call, dtype, m=19, n=70, k=384, **statics):
    """All the numbers are small multiples of a power of two, so every sum is exact."""

    def inputs(rng):
        return {
            "x": rng.integers(-4, 5, (m, k)).astype(dtype),
            "w": every_byte((n, k if call == INT8 else k // 2)),
            "scales": (2.0 ** rng.integers(-2, 2, (k // 128, n))).astype(dtype),
            "zeros_in": rng.integers(0, 16, (k // 128, n)).astype(dtype),
        }

    def reference(x, w, scales, zeros_in):
        q = w.view(I8) if call == INT8 else unpacked(w, FORMATS[call], 1)
        zero, scale = (each.astype(F32).T.repeat(128, 1) for each in (zeros_in, scales))
        return (q - zero) * scale @ x.astype(F32).T

    name = NAMES[np.dtype(dtype)]
    return Case(f"quantized-linear-{label}-{name}", linear_source(call, name), inputs, reference, statics)


SCALED_RIGHT = """
kernel k(a: &bf16[64, K], b: &i8[K, 128], scales: &bf16[128]) -> (c: f32[64, 128]):
    launch grid=1
    acc = zeros(f32[64, 128])
    for k in range(0, K, 64):
        acc = dot(load(a[:, k +: 64]), load(b[k +: 64, :]).to(bf16) * load(scales)[None, :], acc)
    store(c, acc)
"""


def scaled_right():
    def inputs(rng):
        a, scales = rng.integers(-4, 5, (64, 192)), 2.0 ** rng.integers(-2, 2, 128)
        return {"a": a.astype(BF16), "b": every_byte((192, 128)).view(I8), "scales": scales.astype(BF16)}

    def reference(a, b, scales):
        return a.astype(F32) @ (b * scales.astype(F32))

    return Case("quantized-right-operand", SCALED_RIGHT, inputs, reference)


CASES = [
    *(widened(shape, dtype) for shape in [(32, 64), (3, 5, 24), (1,)] for dtype in (F16, BF16)),
    *map(dequantized, (F16, BF16)),
    other_dtypes(),
    *map(picked, (U8, bool)),
    linear("uint4", UINT4, BF16),
    linear("uint4-wide", UINT4, F16, n=130, BM=64, BN=128, WARPS=8),
    linear("int4-two-warps", INT4, BF16, BN=32, WARPS=2),
    linear("fp4", FP4, BF16),
    linear("int8", INT8, BF16),
    scaled_right(),
]
