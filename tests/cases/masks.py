"""Masks in loops of `dot`s. The compiler must not assume that a mask is all true when it is not."""

import numpy as np

from cases import Case
from cases.examples import wide
from cases.pipelined import whole_numbers

MASKED = """
kernel k(q: &f16[S, 64], k: &f16[S, 64]) -> (y: f32[S, 64]):
    launch grid=cdiv(S, 64), warps=4
    row, i = program_id(0) * 64, arange(64)
    acc = zeros(f32[64, 64])
    for col in range(0, S, 64):
        s = dot(load(q[row +: 64, :]), load(k[col +: 64, :]).T)
        acc += where({mask}, s, 0)
    store(y[row +: 64, :], acc)
"""
MASKS = {
    "one-arange-for-both-axes": "col + i[None, :] <= row + i[:, None]",
    "added-before-the-broadcast": "(row + i)[:, None] > (col + i)[None, :]",
    "as-a-distance": "i[None, :] - i[:, None] + col < row + 5",
    "reshaped": "reshape(i, (1, 64)) + col <= reshape(i, (64, 1)) + row",
    "counter-twice": "col + col + i[None, :] < row + col + i[:, None] + 64",
}
"""Each is also a NumPy expression."""


def masked(name, mask):
    def reference(q, k):
        def tile(row, col):
            kept = eval(mask, {"row": row, "col": col, "i": np.arange(64), "reshape": np.reshape})
            return np.where(kept, wide(q[row : row + 64]) @ wide(k[col : col + 64]).T, 0)

        starts = range(0, len(q), 64)
        return np.vstack([sum(tile(row, col) for col in starts) for row in starts])

    def inputs(rng):
        return {name: whole_numbers(rng, (128, 64)) for name in "qk"}

    return Case(f"mask-{name}", MASKED.format(mask=mask), inputs, reference)


CASES = [masked(name, mask) for name, mask in MASKS.items()]
