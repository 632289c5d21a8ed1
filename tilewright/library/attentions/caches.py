"""`append_kv`: writes new keys and values to a paged KV cache."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tilewright.lang.errors import LaunchError
from tilewright.layouts.shapes import show
from tilewright.library.attentions.keywords import PAGING
from tilewright.library.attentions.pages import check_pages
from tilewright.library.attentions.problems import (
    FP8,
    HALF_DTYPES,
    Operands,
    broadcast,
    heads_of,
    page_views,
    sequence_count,
    tile_count,
)
from tilewright.library.attentions.steps import Step, Values, allocator, by_kernel_names
from tilewright.library.common.launches import Prepared, info_of
from tilewright.library.common.operands import Array, dense
from tilewright.semantic.ir.dtypes import F32

_NAMES = ("k", "v", "k_pages", "v_pages", *PAGING, "starts", "q", "cos", "sin", "k_scale", "v_scale")
_ROWS = 4


def append_kv(
    k: Array,
    v: Array,
    k_pages: Array,
    v_pages: Array,
    *,
    lengths: Array,
    block_table: Array | None = None,
    page_indices: Array | None = None,
    page_starts: Array | None = None,
    starts: Array | None = None,
    q: Array | None = None,
    cos: Array | None = None,
    sin: Array | None = None,
    interleaved: bool = False,
    k_scale: Array | None = None,
    v_scale: Array | None = None,
) -> Array | None:
    """Writes `k` and `v` as the last tokens of each sequence. `lengths` counts them already, as `attention` wants it.

    With `cos` and `sin`, of `[positions, pairs]`, the keys are rotated first, and so is `q`, which is then returned.
    Pair `i` is the elements `i` and `i + pairs`, or if `interleaved`, `2 * i` and `2 * i + 1`. With `starts` the new
    tokens are packed. They are divided by `k_scale` and `v_scale`, for pages of fp8.
    """
    paging = lengths, block_table, page_indices, page_starts
    arrays = k, v, k_pages, v_pages, *paging, starts, q, cos, sin, k_scale, v_scale
    named, run = dict(zip(_NAMES, arrays)), _append(arrays, bool(interleaved))
    check_pages(named, "k_pages")
    return run(by_kernel_names(named) | {"cos_table": cos, "sin_table": sin})


def _angles(operands: Operands, size: int) -> Values:
    cos, sin = operands["cos"], operands["sin"]
    if not (cos and sin):
        if cos or sin or operands["q"]:
            raise LaunchError("a rotary embedding needs both `cos` and `sin`, and `q` is only there to be rotated")
        return {}
    cos.expect((*HALF_DTYPES, F32))
    sin.expect((cos.dtype,), cos.shape)
    if len(cos.shape) != 2 or 2 * cos.shape[1] > size:
        raise LaunchError(f"`cos` must be [positions, pairs], of at most {size // 2} pairs, and is {show(cos.shape)}")
    return {"cos_table": cos.info, "sin_table": sin.info}


def _prepare(*arguments: Any) -> Callable[[Values], Array | None]:
    operands, interleaved = dict(zip(_NAMES, arguments)), arguments[-1]
    k, v, k_pages, v_pages = (heads_of(operands, name) for name in _NAMES[:4])
    (batch, heads, length, size), starts = k.shape, operands["starts"]
    k.expect(HALF_DTYPES)
    v.expect((k.dtype,), (*k.shape[:3], v.shape[3]))
    k_pages.expect((k.dtype, *FP8), (k_pages.shape[0], heads, k_pages.shape[2], size))
    v_pages.expect((k_pages.dtype,), (*k_pages.shape[:3], v.shape[3]))
    sequences = sequence_count(k, starts)
    known: Values = {name: info_of(operands[name]) for name in (*_NAMES[:4], "starts", "q")}
    known |= page_views(operands, k_pages, sequences) | _angles(operands, size)
    known |= {"tiles": tile_count(length, _ROWS, sequences if starts else None), "heads": heads}
    for name in ("k_scale", "v_scale"):
        if scale := operands[name]:
            scale.expect((F32,))
            known[name] = broadcast(scale, (sequences, heads))
    new_q = None
    if q := operands["q"] and heads_of(operands, "q"):
        q.expect((k.dtype,), (batch, q.shape[1], length, size))
        known |= {"rotated_q": dense(q.dtype, *q.shape), "heads": heads + q.shape[1]}
        new_q = allocator(q, q.dtype, q.shape, info_of(starts))
    step = Step("cache.append", {"INTERLEAVED": interleaved, "ROWS": _ROWS}, known)

    def run(values: Values) -> Array | None:
        step(values | {"rotated_q": (rotated := new_q(values["starts"]) if new_q else None)})
        return rotated

    return run


_append = Prepared(_prepare, *_NAMES)
