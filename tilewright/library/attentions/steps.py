"""Launches that take their arguments by name from one table, since the kernels of the family share so many."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from math import prod
from typing import Any

from tilewright.layouts.shapes import Shape
from tilewright.library.common.launches import SCALAR, PreparedLaunch, kernels
from tilewright.library.common.operands import Array, Operand, dense
from tilewright.runtime.frameworks.arrays import ArrayInfo
from tilewright.semantic.ir.dtypes import DType

Values = dict[str, Any]
Launch = Callable[[Values], None]


class Step:
    """One launch. `known` has a view for each tensor and a number for each scalar, and may have more than it needs.

    A call gives the arrays, and may replace the numbers.
    """

    def __init__(
        self, kernel: str, statics: Mapping[str, object], known: Mapping[str, object], simulated: bool = False
    ) -> None:
        file, name = f"attentions.{kernel}".rsplit(".", 1)
        self._defaults = {each: known.get(each) for each in kernels(file)[name].header.positional}
        arguments = {each: x if x is None or isinstance(x, ArrayInfo) else SCALAR for each, x in self._defaults.items()}
        self._launch = PreparedLaunch(f"{file}.{name}", statics, simulated, **arguments)

    def __call__(self, values: Mapping[str, Any]) -> None:
        self._launch(*[None if x is None else values.get(name, x) for name, x in self._defaults.items()])


def by_kernel_names(arrays: Mapping[str, Array]) -> Values:
    table = arrays["page_indices"] if arrays["block_table"] is None else arrays["block_table"]
    return dict(arrays, table=table, slopes=arrays.get("alibi"))


def allocator(like: Operand, dtype: DType, shape: Shape, starts: ArrayInfo | None) -> Callable[[Array], Array]:
    """For a result, given the array of `starts` if its sequences are packed. Rows outside them all are zeros."""
    allocate = like.allocator(dtype, shape)
    if starts is None:
        return lambda _: allocate()
    rows = dense(dtype, *shape[:3], prod(shape[3:]))
    blocks = max(1, 2 * like.machine.num_sms // max(shape[1], 1))
    clear = Step("outside.clear", {}, {"x": rows, "starts": starts, "blocks": blocks})

    def cleared(starts: Array) -> Array:
        clear({"x": (array := allocate()), "starts": starts})
        return array

    return cleared
