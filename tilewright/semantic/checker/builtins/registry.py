"""Each builtin is declared once. Its Python function gives its signature, and its docstring for the reference."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import TypeVar

from tilewright.semantic.checker.values import Builtin

BUILTINS: dict[str, Builtin] = {}
METHODS: set[str] = set()
"""The builtins that can also be written `x.name(...)`."""

ALIASES: dict[str, str] = {
    "dim": "axis",
    "dims": "order",
    "axes": "order",
    "keep_dims": "keepdims",
    "combine_fn": "f",
    "combine": "f",
    "input": "x",
    "val": "value",
    "v": "value",
    "fill_value": "value",
    "sem": "order",
    "cmp": "expected",
    "cache_modifier": "cache",
    "eviction_policy": "evict",
    "eviction": "evict",
    "input_precision": "precision",
    "num_bins": "bins",
    "indices": "index",
    "barrier": "bar",
    "phase": "parity",
    "pendings": "n",
    "min": "low",
    "max": "high",
    "end": "stop",
    "msg": "message",
    "warps_per_cta": "warps",
    "operand_index": "index",
    "swizzle_byte_width": "swizzle_bytes",
    "element_bitwidth": "element_bits",
    "reg_bases": "register",
    "lane_bases": "lane",
    "warp_bases": "warp",
}
"""The names that Triton, Gluon or NumPy give to a parameter."""

_Function = TypeVar("_Function", bound=Callable[..., object])


class Section:
    """A heading of the reference. Calling it gives a decorator that declares a builtin there."""

    def __init__(self, title: str) -> None:
        self.title = title

    def __call__(self, name: str = "", *, doc: str = "", method: bool = False) -> Callable[[_Function], _Function]:
        """The function takes the `Context`, and then the arguments. A last `_` in its name is dropped."""

        def declare(function: _Function) -> _Function:
            own = name or function.__name__.removesuffix("_")
            parameters = list(inspect.signature(function).parameters.values())[1:]
            signature = inspect.Signature([x.replace(annotation=x.empty) for x in parameters])
            assert own not in BUILTINS, own
            BUILTINS[own] = Builtin(
                own, function, signature, self.title, doc or inspect.cleandoc(function.__doc__ or "")
            )
            if method:
                METHODS.add(own)
            return function

        return declare
