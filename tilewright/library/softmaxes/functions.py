"""`softmax`, with its gradient."""

from __future__ import annotations

from collections.abc import Collection

from tilewright.layouts.memory import CHUNK_BYTES
from tilewright.library.common.blocking import Blocking, like_rows, result_rows
from tilewright.library.common.copies import rows_of
from tilewright.library.common.gradients import Framework
from tilewright.library.common.kinds import choice_of
from tilewright.library.common.launches import Plan
from tilewright.library.common.operands import (
    Array,
    Result,
    TargetMachine,
    merged_stride,
    viewed,
)
from tilewright.library.common.operations import Autocast, Call, Operation, Results
from tilewright.runtime.frameworks.arrays import ArrayInfo
from tilewright.semantic.analysis.specialization import SMALL
from tilewright.targets import Feature

BACKWARD_WIDEST_PER_THREAD = 32
"""The backward kernel holds two tiles where the forward one holds one."""


def softmax(x: Array, *, out: Array | None = None, blocking: Blocking | None = None) -> Array:
    """Softmax along the last axis. A row of nothing but `-inf` gives NaN. `out` may be `x`."""
    return _SOFTMAX.apply((x, out), (blocking,))[0]


class _Softmax(Operation):
    array_names, optional, differentiable = ("x", "out"), ("out",), ("x",)
    options = {"blocking": choice_of(Blocking)}
    autocast = Autocast("aten::softmax.int", ("x",), "f32")

    def results(self, call: Call) -> list[Result]:
        return [like_rows(call.x)]

    def plan(self, plan: Plan, call: Call) -> None:
        x, y = rows_of(plan, call.x.info), result_rows(call.result)
        (count, width), usual = x.shape, Blocking.on(plan.machine, x.shape[1], x.dtype.bytes)
        is_wide = usual.loop and not (call.blocking or plan.machine.is_cpu)
        if is_wide and (statics := across_cluster(x, plan.machine)):
            plan.launch("softmaxes.wide.across_cluster", statics, x=x, y=y)
        elif is_wide and _are_unaligned_and_flat(x, y):
            x, y = (viewed(view, (count * width,), (1,)) for view in (x, y))
            plan.launch("softmaxes.wide.unaligned", {}, x=x, y=y, rows=count, width=width)
        else:
            plan.launch("softmaxes.softmax.softmax", (call.blocking or usual).statics, x=x, y=y)

    def saved(self, call: Call, wanted: Collection[str]) -> Collection[str]:
        return ("result",)

    def backward(self, call: Call, grads: Results, wanted: Collection[str], xp: Framework) -> dict[str, Array]:
        return {"x": _SOFTMAX_BACKWARD.apply((call.result, grads[0]), ())[0]}

    def batched(self, call: Call, mapped: Collection[str]) -> dict[str, Array] | None:
        return {} if call.x.ndim > 1 else None


class _SoftmaxBackward(Operation):
    array_names = ("y", "grad")

    def results(self, call: Call) -> list[Result]:
        call.grad.expect((call.y.dtype,), call.y.shape)
        return [like_rows(call.y)]

    def plan(self, plan: Plan, call: Call) -> None:
        y, grad, most = rows_of(plan, call.y.info), rows_of(plan, call.grad.info), BACKWARD_WIDEST_PER_THREAD
        blocking = Blocking.on(plan.machine, y.shape[1], y.dtype.bytes, most // 2, most)
        plan.launch("softmaxes.softmax.softmax_backward", blocking.statics, y=y, dy=grad, dx=result_rows(call.result))

    def batched(self, call: Call, mapped: Collection[str]) -> dict[str, Array] | None:
        return {} if len(mapped) == 2 and call.y.ndim > 1 else None


def across_cluster(x: ArrayInfo, machine: TargetMachine) -> dict[str, object] | None:
    """For few wide rows. With one for each multiprocessor, a cluster's barriers cost more than it saves."""
    (count, width), target, vector = x.shape, machine.target, CHUNK_BYTES // x.dtype.bytes
    if not target.has(Feature.CLUSTERS) or machine.is_cpu or count >= machine.num_sms * 3 // 4:
        return None
    each = -(-width // target.blocks_per_cluster)
    part = Blocking.of(target, each | 1 if width % vector else each + -each % vector, x.dtype.bytes)
    return None if part.loop else {"PARTS": target.blocks_per_cluster, "BLOCK": part.width, "WARPS": part.warps}


def _are_unaligned_and_flat(x: ArrayInfo, y: ArrayInfo) -> bool:
    flat = [merged_stride(view.shape, view.strides) == 1 and view.address % CHUNK_BYTES == 0 for view in (x, y)]
    return x.shape[1] * x.dtype.bytes % CHUNK_BYTES != 0 and all(flat) and max(x.shape) <= SMALL


_SOFTMAX, _SOFTMAX_BACKWARD = _Softmax("softmax"), _SoftmaxBackward("softmax_backward")
