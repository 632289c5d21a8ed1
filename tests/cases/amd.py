"""Each form of AMD's matrix instructions, the paths that only its back end has, and other cases on 64 lanes."""

import re
from ast import literal_eval
from dataclasses import replace
from itertools import cycle

import numpy as np

from cases import Case, all_cases, example
from cases.coverage import distinct, numbers, product
from cases.examples import BF16, matmul
from tilewright.semantic.ir.dtypes import DTYPES

CHIPS = ("gfx942", "gfx950", "gfx1100", "gfx1201")
_LIST = r"\[[\d, ]*\]"


def on_64_lanes(case):
    """The case with twice the lanes in each layout that is spelled in numbers, unless a result depends on one."""
    if "bank_conflicts(" in case.source:
        return case

    def blocked(match):
        lanes, order = literal_eval(match[2]), literal_eval(match[4])
        lanes[order[-1]] *= 2
        return f"blocked({match[1]}, {lanes}, {match[3]}, {order})"

    def linear(match):
        register, lane, warp = literal_eval(re.sub(r"\w+=", "", match[1]))
        return f"linear({register[:-1]}, {[*lane, *(register[-1:] or [[0] * len(lane[0])])]}, {warp})"

    source = re.sub(rf"blocked\(({_LIST}), ({_LIST}), ({_LIST}), ({_LIST})\)", blocked, case.source)
    source = re.sub(r"\blinear\(((?:register=)?\[[][\w=, ]+)\)", linear, source)
    source = re.sub(rf"\bmma_layout\([23], ({_LIST}), {_LIST}\)", r"mfma_layout(3, \1, [16, 16], True)", source)
    return replace(case, source=source)


def cases_for(chip):
    """The chip's own cases, and NVIDIA's with it for their target. `refusals.py` says which it refuses."""
    tuned = replace(matmul(130, 72, 136, BF16), name="matmul_tuned", source=example("matmul_tuned"))
    shared = [on_64_lanes(case) if chip in CHIPS[:2] else case for case in (*all_cases(), tuned)]
    return [replace(case, target=chip) for case in shared] + all_cases(chip)


def mma(chip, dtypes, form, width, depth, total=None):
    """`form` is the side of the instruction, with a `T` if it is transposed. A lane has `width` neighbours along K."""
    (left, right), size, transposed = (dtypes.split() * 2)[:2], int(form[:2]), form.endswith("T")
    total = total or ("f64" if left == "f64" else "f32" if DTYPES[left].is_float else "i32")
    version, (m, n) = (3, 4, 1, 2)[CHIPS.index(chip)], (2 * size, 4 * size)
    parent = f"wmma_layout({version}, [2, 2], {transposed})"
    if version > 2:
        parent = f"mfma_layout({version}, [2, 2], [{size}, {size}], {transposed}, {64 if total == 'f64' else 32})"
    source = f"""
kernel k(a: &{left}[{m}, {depth}], b: &{right}[{depth}, {n}], c: &{total}[{m}, {n}]) -> (d: {total}[{m}, {n}]):
    launch grid=1
    x = load(a, layout=dot_operand({parent}, 0, {width}))
    y = load(b, layout=dot_operand({parent}, 1, {width}))
    store(d, mma(x, y, load(c, layout={parent})))
"""
    exact = numbers(a=(left, m, depth), b=(right, depth, n), c=(total, m, n))

    def inputs(rng):
        """Bytes take their whole range, which tells signed from unsigned."""
        found = exact(rng)
        for name in "ab" if total == "i32" else ():
            found[name] = rng.integers(0, 256, found[name].shape, np.uint8).view(found[name].dtype)
        return found

    name = f"{chip}-mma-{'-'.join(dtypes.split())}-{total}-{form}-{width}of{depth}"
    return Case(name, source, inputs, lambda a, b, c: product(a, b) + c, target=chip)


def _products(chip, *pairs):
    """Each form of each pair, at the least K and at longer ones, with widths in turn from one element to a vector."""
    for dtypes in pairs:
        least, fewest = 32 // DTYPES[dtypes.split()[0]].bytes, ("16", "16T")
        forms = fewest if dtypes == "f64" or chip in CHIPS[2:] else (*fewest, "32", "32T")
        shapes = cycle(
            [(least // 4, least), (least // 2, 4 * least), (1, 2 * least), (least // 4, 3 * least), (2, 2 * least)]
        )
        for form in forms:
            yield from (mma(chip, dtypes, form, *next(shapes)) for _ in range(3))
    yield mma(chip, "f16", "16T", 4, 32, total="f16")


STRIDED = """
kernel k(x: &T[M, N], at: &i32[32], y: &mut T[M, N], total: &mut T[M, N]) -> (rows: T[32, 32]):
    launch grid=cdiv(M, 16)
    row = program_id(0) * 16
    v = load(x[row - 1 +: 16, 0 +: 32], other=5)
    store(y[row +: 16, 0 +: 32], v, mask=v != 7)
    atomic_add(total[row +: 16, 0 +: 32], v)
    if row == 0:
        store(rows, load(x[load(at), 0 +: 32]))
"""


def strided(chip, dtype, steps):
    """With a negative stride a tensor is not `compact`, so no buffer instruction reaches it."""

    def inputs(rng):
        wholes = {name: distinct(dtype, 40, 56)(rng)["x"] for name in ("x", "y", "total")}
        views = {name: whole[:: steps[0], :: steps[1]][:20, :28] for name, whole in wholes.items()}
        return views | {"at": rng.integers(-3, 24, 32, np.int32)}

    def reference(x, at, y, total):
        v = np.pad(x[:-1], ((1, 0), (0, 0)), constant_values=5)
        return {"y": np.where(v != 7, v, y), "total": total + v, "rows": np.pad(x, ((0, 8), (0, 4)))[at]}

    return Case(
        f"{chip}-strided-{dtype}-{steps[0]}-{steps[1]}",
        STRIDED.replace("T[", f"{dtype}["),
        inputs,
        reference,
        target=chip,
    )


_FP8 = "f8e4m3", "f8e5m2", "f8e4m3 f8e5m2", "f8e5m2 f8e4m3"
_BYTES = "i8", "u8", "i8 u8", "u8 i8"
_STRIDES = [("f32", (-1, 1)), ("f16", (2, -1)), ("i64", (-2, -2)), ("f32", (2, 1))]

CASES = [
    *_products("gfx942", "f16", "bf16", "f32", "f64", "i8"),
    *_products("gfx950", "f16", "bf16", "f32", "f64", "i8", *_FP8),
    *_products("gfx1100", "f16", "bf16", *_BYTES),
    *_products("gfx1201", "f16", "bf16", *_BYTES, *_FP8),
    *(strided(chip, *form) for chip in CHIPS for form in _STRIDES),
]
