"""`dot` with block scales, against the formats as `ml_dtypes` defines them."""

import ml_dtypes
import numpy as np

from cases import Case, example
from cases.examples import BF16, ROUNDING, normal, wide

ELEMENTS = {"bf16": BF16, "f16": np.float16, "f8e4m3": ml_dtypes.float8_e4m3fn, "f8e5m2": ml_dtypes.float8_e5m2}
FORMATS = {
    "mxfp8": ("f8e4m3", "u8", 32),
    "mxfp8_e5m2": ("f8e5m2", "u8", 32),
    "mxfp4": ("u8", "u8", 32),
    "nvfp4": ("u8", "f8e4m3", 16),
    **{name: (name, None, None) for name in ELEMENTS},
}
"""The dtype of the elements, that of the scales, and how many numbers share a scale."""
E4M3 = ELEMENTS["f8e4m3"]


def decoded(rows, scales=None):
    """The numbers that an operand stands for, with K along its rows."""
    if scales is None:
        return wide(rows)
    if rows.dtype == np.uint8:
        rows = np.dstack([rows % 16, rows // 16]).reshape(len(rows), -1).view(ml_dtypes.float4_e2m1fn)
    factors = wide(scales.view(ml_dtypes.float8_e8m0fnu)) if scales.dtype == np.uint8 else abs(wide(scales))
    return wide(rows) * factors.repeat(rows.shape[1] // scales.shape[1], axis=1)


def _random_operand(rng, name, kind, rows, depth, order):
    """Its numbers have so few bits that sums of their products are exact in `f32`."""
    element, scale, block = FORMATS[kind]
    if element == "u8":
        found = {name: rng.integers(0, 256, (rows, depth // 2), np.uint8)}
    else:
        found = {name: (rng.integers(-6, 7, (rows, depth)) / 2).astype(ELEMENTS[element])}
    if scale == "u8":
        found[f"{name}_scales"] = rng.integers(126, 129, (rows, depth // block), np.uint8)
    elif scale:
        found[f"{name}_scales"] = rng.choice([0, 0.5, 1, 1.5, 2, -1, -1.5], (rows, depth // block)).astype(E4M3)
    return {key: np.asarray(x, order=order) for key, x in found.items()}


def matmul_source(left, right, tile=(64, 64, 128), warps=4):
    """`c = a @ b.T`."""
    parameters, loads, keywords, (bm, bn, bk) = [], [], "", tile
    for name, kind, extent, window in (("a", left, "M", f"row +: {bm}"), ("b", right, "N", f"col +: {bn}")):
        element, scale, block = FORMATS[kind]
        packing = 2 if element == "u8" else 1
        parameters.append(f"{name}: &{element}[{extent}, K{name}]")
        loads.append(f"load({name}[{window}, step * {bk // packing} +: {bk // packing}])")
        if scale:
            parameters.append(f"{name}_scales: &{scale}[{extent}, S{name}]")
            keywords += f", {name}_scale=load({name}_scales[{window}, step * {bk // block} +: {bk // block}])"
    return f"""
kernel k({", ".join(parameters)}) -> (c: f32[M, N]):
    launch grid=(cdiv(M, {bm}), cdiv(N, {bn})), warps={warps}
    row, col = program_id(0) * {bm}, program_id(1) * {bn}
    acc = zeros(f32[{bm}, {bn}])
    for step in range(cdiv(Kb, {bk // packing})):
        acc = dot({loads[0]}, {loads[1]}.T, acc{keywords})
    store(c[row +: {bm}, col +: {bn}], acc)
"""


def _product(a, b, a_scales=None, b_scales=None):
    with np.errstate(invalid="ignore"):
        return decoded(a, a_scales) @ decoded(b, b_scales).T


def written_out(name, source, left, right, shape, orders="CC"):
    m, n, k = shape
    return Case(
        f"scaled-{name}",
        source,
        lambda rng: (
            _random_operand(rng, "a", left, m, k, orders[0]) | _random_operand(rng, "b", right, n, k, orders[1])
        ),
        _product,
    )


def matmul(left, right, shape=(64, 64, 256), orders="CC", **tiling):
    name = f"{left}-{right}-{'x'.join(map(str, shape))}-{orders}"
    return written_out(name, matmul_source(left, right, **tiling), left, right, shape, orders)


def every_scale(kind, beside):
    """Row `i` of `a` has the scale whose bits are `i`. `b` picks single numbers, so no sum hides a small one."""
    element, scale, block = FORMATS[kind]

    def inputs(rng):
        a = _random_operand(rng, "a", kind, 256, 32, "C")["a"]
        if scale == "u8":  # These times the greatest scales must stay finite.
            a[252:] = a[252:] & 0xBB if element == "u8" else np.sign(wide(a[252:]))
        scales = np.arange(256, dtype=np.uint8)[:, None].repeat(32 // block, axis=1)
        return {
            "a": a,
            "a_scales": scales if scale == "u8" else scales.view(E4M3),
            "b": np.eye(32, dtype=ELEMENTS[beside]),
        }

    return Case(f"scaled-{kind}-{beside}-every-scale", matmul_source(kind, beside, (64, 32, 32)), inputs, _product)


def opposite_scales():
    """The least and the greatest scales cancel, as they must if each operand is scaled in a format with their range."""

    def inputs(rng):
        found = _random_operand(rng, "a", "mxfp4", 64, 128, "C") | _random_operand(rng, "b", "mxfp8", 64, 128, "C")
        found["a_scales"][:], found["b_scales"][:] = [2, 251, 27, 227], [252, 3, 227, 27]
        return found

    return Case("scaled-opposite-scales", matmul_source("mxfp4", "mxfp8"), inputs, _product)


OUTSIDE_A_LOOP = """
kernel k(a: &u8[8, 8], a_scales: &f8e4m3[8, 1], b: &u8[4, 8], b_scales: &f8e4m3[4, 1]) -> (c: f32[8, 4]):
    launch grid=1
    store(c, load(a).dot(load(b).T, a_scale=load(a_scales), b_scale=load(b_scales)))
"""

WITH_A_BARRIER = """
kernel k(a: &bf16[64, 256], b: &u8[32, 128], b_scales: &u8[32, 8]) -> (c: f32[64, 32]):
    launch grid=1
    weights, acc = shared(u8[32, 128]), zeros(f32[64, 32])
    store(weights, load(b))
    sync_threads()
    for i in range(4):
        w, s = load(weights[:, i * 32 +: 32]), load(b_scales[:, i * 2 +: 2])
        acc += dot(load(a[:, i * 64 +: 64]), w.T, b_scale=s)
    store(c, acc)
"""


def matmul_mxfp4(m, n, k):
    def inputs(rng):
        w, scales = rng.integers(0, 256, (n, k // 2), np.uint8), rng.integers(118, 126, (n, k // 32), np.uint8)
        return {"x": normal(rng, (m, k), BF16), "w": w, "scales": scales}

    def reference(x, w, scales):
        return _product(x, w, b_scales=scales)

    return Case(f"matmul_mxfp4-{m}x{n}x{k}", example("matmul_mxfp4"), inputs, reference, rtol=ROUNDING[BF16], atol=1e-4)


CASES = [
    matmul("mxfp8", "mxfp8_e5m2"),
    matmul("mxfp4", "mxfp4", (128, 128, 256), tile=(128, 128, 256)),
    matmul("nvfp4", "nvfp4", (70, 40, 144)),
    matmul("mxfp8", "mxfp4", (33, 70, 160), "FF"),
    matmul("nvfp4", "mxfp8", (48, 24, 192), tile=(48, 24, 96), warps=2),
    matmul("bf16", "mxfp4", orders="CF"),
    matmul("bf16", "nvfp4", (16, 64, 128), tile=(16, 64, 64)),
    matmul("f16", "nvfp4", (20, 72, 208)),
    matmul("f8e4m3", "mxfp4"),
    matmul("nvfp4", "f8e5m2", orders="FC"),
    every_scale("mxfp4", "bf16"),
    every_scale("mxfp8", "bf16"),
    every_scale("nvfp4", "f16"),
    every_scale("nvfp4", "bf16"),
    opposite_scales(),
    written_out("outside-a-loop", OUTSIDE_A_LOOP, "nvfp4", "nvfp4", (8, 4, 16)),
    written_out("with-a-barrier", WITH_A_BARRIER, "bf16", "mxfp4", (64, 32, 256)),
    matmul_mxfp4(64, 128, 256),
    matmul_mxfp4(19, 150, 160),
]
