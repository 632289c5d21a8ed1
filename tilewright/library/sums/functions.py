"""`sum`: adds up a whole array in one launch, with the same bits on every run."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from math import prod

from tilewright.layouts.memory import CHUNK_BYTES
from tilewright.library.common.copies import row_major_copy
from tilewright.library.common.gradients import Framework
from tilewright.library.common.kinds import choice_of
from tilewright.library.common.launches import Plan
from tilewright.library.common.operands import Array, Result, merged_stride, permuted, reshaped, viewed
from tilewright.library.common.operations import Call, Operation, Results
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


_ON_CPU = Sharing(warps=4, vectors=4, blocks_per_sm=1)
"""Each block clears and adds up a whole tile of sums, so there are fewer and smaller ones."""
_CPU_MOST_STEPS = 64
"""An element of that tile takes at most so many terms, since its rounding errors grow with their number."""


def sum(x: Array, *, sharing: Sharing | None = None) -> Array:
    """The sum, with no axes: `f32` for floats (`f64` for `f64`), and `i64` for integers (`u64` for `u64`)."""
    return _SUM.apply((x,), (sharing,))[0]


class _Sum(Operation):
    array_names = differentiable = ("x",)
    options = {"sharing": choice_of(Sharing)}

    def results(self, call: Call) -> list[Result]:
        own = call.x.dtype
        return [(own if own in (F64, U64) else F32 if own.is_float else I64, ())]

    def plan(self, plan: Plan, call: Call) -> None:
        x, dtype, count = call.x.info, call.result.dtype, prod(call.x.shape)
        sharing = call.sharing or (_ON_CPU if plan.machine.is_cpu else Sharing())
        order = sorted(range(len(x.shape)), key=lambda axis: -abs(x.strides[axis]))
        stride = merged_stride(*permuted(x, order)[1:3])
        flat = reshaped(row_major_copy(plan, x), count) if stride is None else viewed(x, (count,), (stride,))
        per_thread = min(sharing.vectors * CHUNK_BYTES // x.dtype.bytes, _MAX_PER_THREAD * 4 // dtype.bytes)
        block = plan.machine.target.lanes * sharing.warps * per_thread
        blocks = max(1, min(-(-count // block), plan.machine.num_sms * sharing.blocks_per_sm))
        if plan.machine.is_cpu:
            blocks = max(blocks, -(-count // (block * _CPU_MOST_STEPS)))
        views = {"x": flat, "out": reshaped(call.result, 1), "partials": plan.workspace(dtype, blocks)}
        plan.launch("sums.total.total", {"BLOCK": block, "WARPS": sharing.warps}, **views, counters=plan.counters())

    def backward(self, call: Call, grads: Results, wanted: Collection[str], xp: Framework) -> dict[str, Array]:
        return {"x": xp.broadcast_to(xp.cast(grads[0], call.x.dtype), call.x.shape)}


_SUM = _Sum("sum")
