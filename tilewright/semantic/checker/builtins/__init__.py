"""The names that every program can use."""

import math

from tilewright.semantic.checker.builtins import (
    asynchronous,
    compile_time,
    constructors,
    elementwise,
    gradients,
    layouts,
    memory,
    mma,
    reductions,
    shapes,
    sorting,
    tensor_memory,
)
from tilewright.semantic.checker.builtins.registry import ALIASES, BUILTINS, METHODS
from tilewright.semantic.checker.values import ANY_DTYPE, ANY_FLOAT, StaticKind
from tilewright.semantic.ir.dtypes import DTYPES

__all__ = ["ALIASES", "BUILTINS", "GLOBALS", "METHODS", "RENAMED", "SECTIONS"]

_MODULES = (
    *(constructors, elementwise, shapes, reductions, sorting, mma, gradients),
    *(memory, layouts, asynchronous, tensor_memory, compile_time),
)
SECTIONS = [module.builtin.title for module in _MODULES]

GLOBALS: dict[str, object] = {
    **BUILTINS,
    **DTYPES,
    "int": StaticKind.INT,
    "layout": StaticKind.LAYOUT,
    "fn": StaticKind.FN,
    "dtype": ANY_DTYPE,
    "float": ANY_FLOAT,
    "inf": math.inf,
    "nan": math.nan,
    "pi": math.pi,
}

RENAMED = {
    "tl": "builtins need no prefix: write `load(...)`, say",
    "gl": "builtins need no prefix: write `load(...)`, say",
    "T": "declare it as a compile-time parameter, as in `kernel name[T: dtype](...)`",
    "std": "add `import std`",
    "true": "write `True`",
    "false": "write `False`",
    "matmul": "write `dot`",
    "trans": "write `x.T` or `permute`",
    "umulhi": "write `mulhi`",
    "atomic_xchg": "write `atomic_exchange`",
    "associative_scan": "write `scan`",
    "device_print": "write `print`",
    "device_assert": "write `assert`",
    "allocate_tensor_memory": "write `tmem`",
    "tcgen05_mma_scaled": "write `tcgen05_mma`, with `a_scale=` and `b_scale=`",
    "debug_barrier": "write `sync_threads`",
    **{f"float{bits}": f"write `f{bits}`" for bits in (16, 32, 64)},
    **{f"{prefix}int{bits}": f"write `{prefix or 'i'}{bits}`" for prefix in ("", "u") for bits in (8, 16, 32, 64)},
    "bfloat16": "write `bf16`",
}
"""The help text for an unknown name that Triton, Gluon or NumPy has."""
