"""`layer_norm` and `rms_norm`, with their gradients."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from tilewright.lang.errors import LaunchError
from tilewright.layouts.memory import CHUNK_BYTES
from tilewright.library.common.autograd import differentiable, wants_gradients
from tilewright.library.common.blocking import MAX_WARPS, Blocking, check_rows, result_rows
from tilewright.library.common.copies import rows_of
from tilewright.library.common.launches import SCALAR, Prepared, PreparedLaunch, Run, given, info_of
from tilewright.library.common.operands import Array, Operand, dense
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
    if wants_gradients(x, weight, bias):
        _refuse(out)
        forward = partial(layer_norm, eps=eps, blocking=blocking)
        return differentiable(forward, partial(layer_norm_backward, eps=eps), x, weight, bias)
    return _forward((x, weight, bias, out), True, blocking)(x, weight, bias, out, eps)


def rms_norm(
    x: Array,
    weight: Array | None = None,
    *,
    eps: float = 1e-6,
    out: Array | None = None,
    blocking: Blocking | None = None,
) -> Array:
    """`x / sqrt(mean(x * x) + eps) * weight`, along the last axis. `out` may be `x`."""
    if wants_gradients(x, weight):
        _refuse(out)
        forward = partial(rms_norm, eps=eps, blocking=blocking)
        return differentiable(forward, partial(rms_norm_backward, eps=eps), x, weight)
    return _forward((x, weight, None, out), False, blocking)(x, weight, None, out, eps)


def layer_norm_backward(
    grad: Array, x: Array, weight: Array | None = None, bias: Array | None = None, *, eps: float = 1e-5
) -> tuple[Array, Array | None, Array | None]:
    """The gradients for `x`, `weight` and `bias`, given that for the result. An absent argument's is None."""
    return _backward((x, weight, bias, grad), True)(grad, x, weight, eps)


def rms_norm_backward(
    grad: Array, x: Array, weight: Array | None = None, *, eps: float = 1e-6
) -> tuple[Array, Array | None]:
    """The gradients for `x` and `weight`, given that for the result."""
    return _backward((x, weight, None, grad), False)(grad, x, weight, eps)[:2]


def _refuse(out: Array | None) -> None:
    if out is not None:
        raise LaunchError("`out` cannot be given when an input has `requires_grad`")


def _check(x: Operand, *vectors: Operand | None) -> None:
    check_rows(x)
    for vector in filter(None, vectors):
        vector.expect((F16, BF16, F32), x.shape[-1:])


def _forward_blocking(x: Operand, center: bool) -> Blocking:
    """With the most warps, RMS norm takes just too many registers for two blocks. With half as many, two fit."""
    found = Blocking.of(x.machine.target, x.shape[-1], x.dtype.bytes, widest=FORWARD_WIDEST_PER_THREAD)
    is_aligned = x.shape[-1] * x.dtype.bytes % CHUNK_BYTES == 0
    return replace(found, warps=MAX_WARPS // 2) if is_aligned and not center and 12288 < found.width <= 16384 else found


def _prepare_forward(
    x: Operand, weight: Operand | None, bias: Operand | None, out: Operand | None, center: bool, asked: Blocking | None
) -> Run:
    _check(x, weight, bias)
    (rows, arrange), allocate = rows_of(x), x.allocator(x.dtype, x.shape)
    blocking = asked or _forward_blocking(x, center)
    early = not asked and blocking.warps < MAX_WARPS and rows.shape[0] <= blocking.rows * x.machine.num_sms
    statics = blocking.statics | {"CENTER": center, "FULL": blocking.width == x.shape[-1], "EARLY": early}
    views = {"x": rows, "weight": info_of(weight), "bias": info_of(bias), "y": result_rows(x, out)}
    launch = PreparedLaunch("norms.norms.forward", statics, **views, eps=SCALAR)

    def run(x: Array, weight: Array, bias: Array, out: Array, eps: float) -> Array:
        launch(arrange(x), weight, bias, out := allocate() if out is None else out, eps)
        return out

    return run


def _prepare_backward(
    x: Operand, weight: Operand | None, bias: Operand | None, upstream: Operand | None, center: bool
) -> Run:
    _check(x, weight, bias)
    grad = given(upstream, "grad")
    grad.expect((x.dtype,), x.shape)
    (rows, arrange), (grads, arrange_grad) = rows_of(x), rows_of(grad)
    count, width = rows.shape
    blocking = Blocking.of(x.machine.target, width, x.dtype.bytes, BACKWARD_PER_THREAD, BACKWARD_PER_THREAD)
    blocks = min(-(-count // blocking.rows), x.machine.num_sms * BACKWARD_WARPS_PER_SM // blocking.warps)
    sums = dense(F32, 2, blocks, width)
    shape = {"ROWS": blocking.rows, "BLOCK": blocking.width, "WARPS": blocking.warps, "FULL": blocking.width == width}
    kernel, statics = ("norms.norms.backward_wide", _WIDE) if blocking.loop else ("norms.norms.backward", shape)
    views = {"dy": grads, "x": rows, "weight": info_of(weight), "dx": result_rows(x), "partials": sums}
    launch = PreparedLaunch(kernel, {**statics, "CENTER": center}, **views, eps=SCALAR)
    results = [dense(vector.dtype, width) if vector else None for vector in (weight, bias)]
    finish = PreparedLaunch("norms.norms.add_partials", {}, partials=sums, dweight=results[0], dbias=results[1])
    allocators = [x.allocator(view.dtype, view.shape) if view else None for view in results]
    new_dx, new_partials = x.allocator(x.dtype, x.shape), x.allocator(F32, sums.shape)

    def run(grad: Array, x: Array, weight: Array, eps: float) -> tuple[Array | None, ...]:
        launch(arrange_grad(grad), arrange(x), weight, dx := new_dx(), partials := new_partials(), eps)
        vectors = [allocate() if allocate else None for allocate in allocators]
        if any(allocators):
            finish(partials, *vectors)
        return dx, *vectors

    return run


_forward = Prepared(_prepare_forward, "x", "weight", "bias", "out")
_backward = Prepared(_prepare_backward, "x", "weight", "bias", "grad")
