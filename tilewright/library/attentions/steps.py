"""Launches that take their arguments by name from one table, since the kernels of the family share so many."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tilewright.layouts.shapes import Shape
from tilewright.library.common.launches import SCALAR, PreparedLaunch, kernels
from tilewright.library.common.operands import Array, Operand
from tilewright.runtime.frameworks.arrays import ArrayInfo
from tilewright.semantic.ir.dtypes import DType

Values = dict[str, Any]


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


def allocator(like: Operand, dtype: DType, shape: Shape, zeroed: bool) -> Callable[[], Array]:
    """Results for packed sequences are `zeroed`, as no kernel writes the rows that lie outside them all."""
    allocate, zero = like.allocator(dtype, shape), np.zeros((), dtype.numpy)

    def zeros() -> Array:
        like.library.fill(array := allocate(), zero)
        return array

    return zeros if zeroed else allocate
