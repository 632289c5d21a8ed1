"""`sum`: adds up a whole array in one launch, with the same bits on every run."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod

from tilewright.layouts.memory import CHUNK_BYTES
from tilewright.library.common import counters
from tilewright.library.common.copies import copier
from tilewright.library.common.launches import Prepared, PreparedLaunch, Run
from tilewright.library.common.operands import Array, Operand, dense, merged_stride, viewed
from tilewright.semantic.ir.dtypes import F32, F64, I64, U64

_MAX_PER_THREAD = 32


@dataclass(frozen=True)
class Sharing:
    """How the array is shared out. Each thread has `vectors` loads of 16 bytes in flight."""

    warps: int = 16
    vectors: int = 2
    blocks_per_sm: int = 4

    def __str__(self) -> str:
        return f"w{self.warps} v{self.vectors} b{self.blocks_per_sm}"


def sum(x: Array, *, sharing: Sharing | None = None) -> Array:
    """The sum, with no axes: `f32` for floats (`f64` for `f64`), and `i64` for integers (`u64` for `u64`)."""
    return _prepared((x,), sharing)(x)


def _prepare(x: Operand, sharing: Sharing | None) -> Run:
    sharing, count = sharing or Sharing(), prod(x.shape)
    dtype = x.dtype if x.dtype in (F64, U64) else F32 if x.dtype.is_float else I64
    order = sorted(range(len(x.shape)), key=lambda axis: -abs(x.info.strides[axis]))
    stride = merged_stride(tuple(x.shape[axis] for axis in order), [x.info.strides[axis] for axis in order])
    view, copied = (dense(x.dtype, count), copier(x)) if stride is None else (viewed(x.info, (count,), (stride,)), None)
    per_thread = min(sharing.vectors * CHUNK_BYTES // x.dtype.bytes, _MAX_PER_THREAD * 4 // dtype.bytes)
    block = x.machine.target.lanes * sharing.warps * per_thread
    blocks = max(1, min(-(-count // block), x.machine.num_sms * sharing.blocks_per_sm))
    views = {"x": view, "out": dense(dtype, 1), "partials": dense(dtype, blocks), "counters": counters.VIEW}
    launch = PreparedLaunch("sums.total.total", {"BLOCK": block, "WARPS": sharing.warps}, **views)
    new_total, new_partials = x.allocator(dtype, ()), x.allocator(dtype, (blocks,))
    current = counters.counters_beside(x)

    def run(x: Array) -> Array:
        launch(copied(x) if copied else x, total := new_total(), new_partials(), current())
        return total

    return run


_prepared = Prepared(_prepare, "x")
