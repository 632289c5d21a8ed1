"""Plain loops over narrowed views, whose whole windows go by TMA. What lies past a bound would spoil a result."""

import numpy as np

from cases import Case
from cases.pipelined import product, whole_numbers

SEGMENTS = """
kernel k(a: &f16[M, K], b: &f16[K, 64], bounds: &i64[B, 2], c: &mut f32[B, M, 64]):
    launch grid=(4, B), warps=WARPS
    row, i = program_id(0) * 64, program_id(1)
    first, last = load(bounds[i, 0]), load(bounds[i, 1])
    acc = zeros(f32[64, 64])
    for k in range(0, K, 32):
        acc = dot(load(a[first:last][row +: 64, k +: 32]), load(b[k +: 32, :]), acc)
    store(c[i, first:last][row +: 64, :], acc + sum(acc, axis=0)[None, :])
"""
_BOUNDS = [(0, 200), (3, 131), (64, 128), (-5, 150), (90, 400), (70, 70), (100, 20), (-300, -9), (7, -(2**63))]

DEPTHS = """
kernel k(a: &f16[128, K], b: &f16[64, K], depths: &i32[B]) -> (c: f32[B, 128, 64]):
    launch grid=B, warps=8
    depth, acc = load(depths[program_id(0)]), zeros(f32[128, 64])
    for k in range(0, K, 64):
        acc = dot(load(a[:, 0:depth][:, k +: 64]), load(b[:, k +: 64]).T, acc)
    store(c[program_id(0)], acc)
"""


def segments(name, warps, order):
    def inputs(rng):
        a, b = whole_numbers(rng, (200, 96), order=order), whole_numbers(rng, (96, 64))
        bounds = np.array(_BOUNDS) * [8 if order == "F" else 1, 1]
        return {"a": a, "b": b, "bounds": bounds, "c": np.full((len(bounds), 200, 64), 7, np.float32)}

    def reference(a, b, bounds, c):
        whole = product(a, b)
        for i, (first, last) in enumerate(bounds.tolist()):
            for top in range(first, first + 256, 64):
                rows = [row for row in range(top, top + 64) if 0 <= row < min(last, len(a))]
                c[i, rows] = whole[rows] + whole[rows].sum(axis=0)
        return {"c": c}

    source = SEGMENTS.replace("WARPS", str(warps))
    source = (
        source.replace("    acc = zeros", "    assume(first % 8 == 0)\n    acc = zeros") if order == "F" else source
    )
    return Case(f"narrowed-{name}", source, inputs, reference)


def depths():
    def inputs(rng):
        lengths = np.array([192, 128, 100, 33, 0, -4, 500], np.int32)
        return {"a": whole_numbers(rng, (128, 192)), "b": whole_numbers(rng, (64, 192)), "depths": lengths}

    def reference(a, b, depths):
        return np.stack([product(a[:, : max(n, 0)], b[:, : max(n, 0)].T) for n in depths])

    return Case("narrowed-depths", DEPTHS, inputs, reference)


CASES = [segments("rows", 4, "C"), segments("rows-of-8-warps", 8, "C"), segments("columns", 4, "F"), depths()]
