"""The keywords that the attention functions share, sorted into arrays and the options that a launch is prepared for."""

from __future__ import annotations

from collections.abc import Mapping
from numbers import Integral
from typing import Any, NamedTuple, TypedDict

from tilewright.lang.diagnostics import did_you_mean
from tilewright.lang.errors import LaunchError
from tilewright.library.attentions.choices import Backward, Forward
from tilewright.library.common.operands import Array


class Keywords(TypedDict, total=False):
    causal: bool | str
    window: tuple[int | None, int | None] | None
    align: str | None
    scale: float | None
    softcap: float | None
    bias: Array | None
    alibi: Array | None
    sinks: Array | None
    dropout: float
    seed: int | None
    q_starts: Array | None
    k_starts: Array | None
    lengths: Array | None
    block_table: Array | None
    page_indices: Array | None
    page_starts: Array | None
    q_scale: Array | None
    k_scale: Array | None
    v_scale: Array | None
    dtype: object
    return_lse: bool
    deterministic: bool
    choice: Forward | None
    backward_choice: Backward | None


class CallOptions(NamedTuple):
    causal: bool | str = False
    window: tuple[int | None, int | None] | None = None
    align: str | None = None
    scale: float | None = None
    softcap: float | None = None
    dropout: float = 0.0
    dtype: object = None
    return_lse: bool = False
    deterministic: bool = False
    choice: Forward | None = None
    backward_choice: Backward | None = None


PAGING = ("lengths", "block_table", "page_indices", "page_starts")
SCALES = ("q_scale", "k_scale", "v_scale")
ARRAYS = ("q", "k", "v", "bias", "alibi", "sinks", "q_starts", "k_starts", *PAGING, *SCALES)


def sort_keywords(
    q: Array, k: Array, v: Array, keywords: Mapping[str, Any]
) -> tuple[dict[str, Array], CallOptions, int]:
    """Splits a call into its arrays, in the order of `ARRAYS`, its options, and its seed."""
    if unknown := keywords.keys() - Keywords.__optional_keys__:
        hint = did_you_mean(min(unknown), Keywords.__optional_keys__)
        raise TypeError(f"attention has no keyword `{min(unknown)}`" + (f"; {hint}" if hint else ""))
    rest = dict(keywords, q=q, k=k, v=v)
    arrays, seed = {name: rest.pop(name, None) for name in ARRAYS}, rest.pop("seed", None)
    if isinstance(rest.get("window"), list):
        rest["window"] = tuple(rest["window"])
    options = CallOptions(**rest)
    if options.dropout and not isinstance(seed, Integral):
        raise LaunchError(f"`dropout` needs an integer `seed`, not {seed!r}")
    return arrays, options, int(seed) % 2**64 if options.dropout else 0
