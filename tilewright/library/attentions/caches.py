"""`append_kv`: writes new keys and values to a paged KV cache."""

from __future__ import annotations

from typing import Any

from tilewright.lang.errors import LaunchError
from tilewright.layouts.shapes import show
from tilewright.library.attentions.keywords import PAGING
from tilewright.library.attentions.pages import check_pages
from tilewright.library.attentions.problems import (
    FLOATS,
    FP8,
    Operands,
    axis_order,
    broadcast,
    check_heads,
    check_sizes,
    heads_first,
    page_views,
    sequence_count,
    tile_count,
)
from tilewright.library.attentions.steps import Values, clear_outside, launch
from tilewright.library.common.kinds import FLAG, TEXT
from tilewright.library.common.launches import Plan
from tilewright.library.common.operands import Array, Result, info_of, permuted
from tilewright.library.common.operations import Call, Operation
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
    layout: str = "bhsd",
) -> Array | None:
    """Writes `k` and `v` as the last tokens of each sequence. `lengths` counts them already, as `attention` wants it.

    With `cos` and `sin`, of `[positions, pairs]`, the keys are rotated first, and so is `q`, which is then returned.
    Pair `i` is the elements `i` and `i + pairs`, or if `interleaved`, `2 * i` and `2 * i + 1`. With `starts` the new
    tokens are packed. They are divided by `k_scale` and `v_scale`, for pages of fp8. `layout` is as in `attention`.
    """
    paging = lengths, block_table, page_indices, page_starts
    arrays = k, v, k_pages, v_pages, *paging, starts, q, cos, sin, k_scale, v_scale
    (rotated,) = _APPEND.apply(arrays, (bool(interleaved), layout))
    return None if q is None else rotated


def _angles(operands: Operands, size: int) -> Values:
    cos, sin = operands["cos"], operands["sin"]
    if not (cos and sin):
        if cos or sin or operands["q"]:
            raise LaunchError("a rotary embedding needs both `cos` and `sin`, and `q` is only there to be rotated")
        return {}
    cos.expect(FLOATS)
    sin.expect((cos.dtype,), cos.shape)
    if len(cos.shape) != 2 or 2 * cos.shape[1] > size:
        raise LaunchError(f"`cos` must be [positions, pairs], of at most {size // 2} pairs, and is {show(cos.shape)}")
    return {"cos_table": cos.info, "sin_table": sin.info}


class _Append(Operation):
    array_names, optional, written = _NAMES, _NAMES[4:], ("k_pages", "v_pages")
    options, result_names = {"interleaved": FLAG, "layout": TEXT}, ("rotated_q",)

    def results(self, call: Call) -> list[Result | None]:
        k, v, k_pages, v_pages, q = call.k, call.v, call.k_pages, call.v_pages, call.q
        order = axis_order(call.layout)
        for x in filter(None, (k, v, k_pages, v_pages, q)):
            check_heads(x, order)
        batch, heads, length, size = (k.shape[axis] for axis in order)

        def laid_out(*shape: Any) -> tuple[Any, ...]:
            return tuple(shape[order.index(axis)] for axis in range(4))

        k.expect(FLOATS)
        v.expect((k.dtype,), (*k.shape[:3], v.shape[3]))
        k_pages.expect((k.dtype, *FP8), laid_out(k_pages.shape[0], heads, k_pages.shape[order[2]], size))
        v_pages.expect((k_pages.dtype,), (*k_pages.shape[:3], v.shape[3]))
        if q:
            q.expect((k.dtype,), laid_out(batch, q.shape[order[1]], length, size))
        return [q and (q.dtype, q.shape)]

    def plan(self, plan: Plan, call: Call) -> None:
        turned = {name: heads_first(x, call.layout) for name in (*_NAMES[:4], "q") if (x := getattr(call, name))}
        rotated_q = call.rotated_q and permuted(call.rotated_q, axis_order(call.layout))
        call = Call(**vars(call) | turned | {"rotated_q": rotated_q})
        operands, (_, heads, length, size), starts = vars(call), call.k.shape, call.starts
        for name in _NAMES[:4]:
            check_sizes(operands[name])
        sequences = sequence_count(call.k, starts)
        known: Values = {name: info_of(operands[name]) for name in (*_NAMES[:4], "starts", "q")}
        known |= page_views(operands, call.k_pages, sequences) | _angles(operands, size)
        known["tiles"] = tile_count(length, _ROWS, sequences if starts else None)
        known["heads"], known["rotated_q"] = heads + (call.q.shape[1] if call.q else 0), call.rotated_q
        for name in ("k_scale", "v_scale"):
            if scale := operands[name]:
                scale.expect((F32,))
                known[name] = broadcast(scale, (sequences, heads))
        check_pages(plan, call, call.k_pages)
        clear_outside(plan, call.rotated_q, info_of(starts))
        launch(plan, "cache.append", {"INTERLEAVED": call.interleaved, "ROWS": _ROWS}, known)


_APPEND = _Append("append_kv")
