"""`layer_norm` and `rms_norm`, with their gradients."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from tilewright.layouts.memory import CHUNK_BYTES
from tilewright.library.common.blocking import MAX_WARPS, Blocking, like_rows, result_rows
from tilewright.library.common.copies import rows_of
from tilewright.library.common.gradients import Framework
from tilewright.library.common.kinds import FLOAT, choice_of
from tilewright.library.common.launches import Plan
from tilewright.library.common.operands import (
    Array,
    Operand,
    Result,
    TargetMachine,
    Typed,
    info_of,
)
from tilewright.library.common.operations import Autocast, Call, Operation, Results
from tilewright.semantic.ir.dtypes import BF16, F16, F32

FORWARD_WIDEST_PER_THREAD = 40
"""The weight and the bias take registers too."""
BACKWARD_PER_THREAD = 16
"""The backward kernel holds five tiles where the forward one holds one."""
BACKWARD_WARPS_PER_SM = 16
_WIDE = {"BLOCK": 4096, "WARPS": 16}


def layer_norm(
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    eps: float = 1e-5,
    out: Array | None = None,
    blocking: Blocking | None = None,
) -> Array:
    """`(x - mean) / sqrt(variance + eps) * weight + bias`, along the last axis. `out` may be `x`."""
    return _LAYER_NORM.apply((x, weight, bias, out), (blocking,), (eps,))[0]


def rms_norm(
    x: Array,
    weight: Array | None = None,
    *,
    eps: float = 1e-6,
    out: Array | None = None,
    blocking: Blocking | None = None,
) -> Array:
    """`x / sqrt(mean(x * x) + eps) * weight`, along the last axis. `out` may be `x`."""
    return _RMS_NORM.apply((x, weight, out), (blocking,), (eps,))[0]


def layer_norm_backward(
    grad: Array, x: Array, weight: Array | None = None, bias: Array | None = None, *, eps: float = 1e-5
) -> tuple[Array, Array | None, Array | None]:
    """The gradients for `x`, `weight` and `bias`, given that for the result. An absent argument's is None."""
    dx, dweight, dbias = _LAYER_NORM_BACKWARD.apply((x, weight, bias, grad), (), (eps,))
    return dx, None if weight is None else dweight, None if bias is None else dbias


def rms_norm_backward(
    grad: Array, x: Array, weight: Array | None = None, *, eps: float = 1e-6
) -> tuple[Array, Array | None]:
    """The gradients for `x` and `weight`, given that for the result."""
    dx, dweight = _RMS_NORM_BACKWARD.apply((x, weight, grad), (), (eps,))
    return dx, None if weight is None else dweight


def _checked(x: Typed, *vectors: Typed | None) -> Result:
    result = like_rows(x)
    for vector in filter(None, vectors):
        vector.expect((F16, BF16, F32), x.shape[-1:])
    return result


def _forward_blocking(x: Operand, center: bool, machine: TargetMachine) -> Blocking:
    """With the most warps, RMS norm takes just too many registers for two blocks. With half as many, two fit."""
    found = Blocking.on(machine, x.shape[-1], x.dtype.bytes, widest=FORWARD_WIDEST_PER_THREAD)
    is_aligned = x.shape[-1] * x.dtype.bytes % CHUNK_BYTES == 0
    return replace(found, warps=MAX_WARPS // 2) if is_aligned and not center and 12288 < found.width <= 16384 else found


class _Norm(Operation):
    optional = ("weight", "bias", "out")
    options = {"blocking": choice_of(Blocking)}
    scalars = {"eps": FLOAT}

    def __init__(self, name: str, gradients: _NormBackward) -> None:
        super().__init__(name)
        self._gradients, self.differentiable = gradients, ("x", *gradients.vectors)
        self.array_names = (*self.differentiable, "out")
        self.autocast = Autocast(f"aten::{name}", ("x",), "f32")

    def results(self, call: Call) -> list[Result]:
        return [_checked(call.x, *(getattr(call, name) for name in self._gradients.vectors))]

    def plan(self, plan: Plan, call: Call) -> None:
        x, asked, center = call.x, call.blocking, "bias" in self.array_names
        rows, blocking = rows_of(plan, x.info), asked or _forward_blocking(x, center, plan.machine)
        early = not asked and blocking.warps < MAX_WARPS and rows.shape[0] <= blocking.rows * plan.machine.num_sms
        statics = blocking.statics | {"CENTER": center, "FULL": blocking.width == x.shape[-1], "EARLY": early}
        vectors = {"weight": info_of(call.weight), "bias": info_of(call.bias) if center else None}
        plan.launch("norms.norms.forward", statics, x=rows, **vectors, y=result_rows(call.result), eps=call.eps)

    def saved(self, call: Call, wanted: Collection[str]) -> Collection[str]:
        return self.differentiable

    def backward(self, call: Call, grads: Results, wanted: Collection[str], xp: Framework) -> dict[str, Array]:
        return dict(zip(self.differentiable, self._gradients.again(call, grad=grads[0])))

    def batched(self, call: Call, mapped: Collection[str]) -> dict[str, Array] | None:
        return {} if [*mapped] == ["x"] and call.x.ndim > 1 else None


class _NormBackward(Operation):
    optional = ("weight", "bias")
    scalars = {"eps": FLOAT}

    def __init__(self, name: str, *vectors: str) -> None:
        super().__init__(name)
        self.vectors, self.array_names = vectors, ("x", *vectors, "grad")
        self.autocast = Autocast(f"aten::{name.removesuffix('_backward')}", ("x",), "grad")
        self.result_names = tuple(f"d{name}" for name in ("x", *vectors))

    def results(self, call: Call) -> list[Result | None]:
        vectors = [getattr(call, name) for name in self.vectors]
        dx = _checked(call.x, *vectors)
        call.grad.expect((call.x.dtype,), call.x.shape)
        return [dx, *(vector and (vector.dtype, vector.shape) for vector in vectors)]

    def plan(self, plan: Plan, call: Call) -> None:
        machine, center = plan.machine, "bias" in self.vectors
        grads, rows = rows_of(plan, call.grad.info), rows_of(plan, call.x.info)
        count, width = rows.shape
        blocking = Blocking.on(machine, width, rows.dtype.bytes, BACKWARD_PER_THREAD, BACKWARD_PER_THREAD)
        blocks = min(-(-count // blocking.rows), machine.num_sms * BACKWARD_WARPS_PER_SM // blocking.warps)
        sums, dbias = plan.workspace(F32, 2, blocks, width), call.dbias if center else None
        shape = {
            "ROWS": blocking.rows,
            "BLOCK": blocking.width,
            "WARPS": blocking.warps,
            "FULL": blocking.width == width,
        }
        kernel, statics = ("norms.norms.backward_wide", _WIDE) if blocking.loop else ("norms.norms.backward", shape)
        views = {"dy": grads, "x": rows, "weight": info_of(call.weight), "dx": result_rows(call.dx), "partials": sums}
        plan.launch(kernel, {**statics, "CENTER": center}, **views, eps=call.eps)
        if call.dweight or dbias:
            plan.launch("norms.norms.add_partials", {}, partials=sums, dweight=call.dweight, dbias=dbias)


_LAYER_NORM_BACKWARD = _NormBackward("layer_norm_backward", "weight", "bias")
_RMS_NORM_BACKWARD = _NormBackward("rms_norm_backward", "weight")
_LAYER_NORM, _RMS_NORM = _Norm("layer_norm", _LAYER_NORM_BACKWARD), _Norm("rms_norm", _RMS_NORM_BACKWARD)
