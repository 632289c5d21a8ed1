"""`softmax`, and `cross_entropy` with its gradient."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from numbers import Real

from tilewright.lang.errors import LaunchError
from tilewright.layouts.memory import CHUNK_BYTES
from tilewright.library.common.autograd import differentiable, wants_gradients
from tilewright.library.common.blocking import Blocking, check_rows, result_rows
from tilewright.library.common.copies import rows_of
from tilewright.library.common.launches import SCALAR, Prepared, PreparedLaunch, Run, given
from tilewright.library.common.operands import Array, Operand, TargetMachine, dense, merged_stride, viewed
from tilewright.runtime.frameworks.arrays import ArrayInfo
from tilewright.semantic.analysis.specialization import SMALL
from tilewright.semantic.ir.dtypes import BF16, F16, F32, I32, I64
from tilewright.targets import Feature

REDUCTIONS = ("mean", "sum", "none")


def softmax(x: Array, *, out: Array | None = None, blocking: Blocking | None = None) -> Array:
    """Softmax along the last axis. A row of nothing but `-inf` gives NaN. `out` may be `x`."""
    return _softmax((x, out), blocking)(x, out)


def _prepare_softmax(x: Operand, out: Operand | None, blocking: Blocking | None) -> Run:
    check_rows(x)
    (rows, arrange), allocate = rows_of(x), x.allocator(x.dtype, x.shape)
    results, usual = result_rows(x, out), Blocking.of(x.machine.target, x.shape[-1], x.dtype.bytes)
    launch = _for_wide_rows(rows, results, x.machine) if usual.loop and not blocking else None
    launch = launch or PreparedLaunch("softmaxes.softmax.softmax", (blocking or usual).statics, x=rows, y=results)

    def run(x: Array, out: Array) -> Array:
        launch(arrange(x), out := allocate() if out is None else out)
        return out

    return run


def _across_cluster(x: ArrayInfo, machine: TargetMachine) -> dict[str, object] | None:
    """For few wide rows. With one for each multiprocessor, a cluster's barriers cost more than it saves."""
    (count, width), target, vector = x.shape, machine.target, CHUNK_BYTES // x.dtype.bytes
    if not target.has(Feature.CLUSTERS) or machine.is_cpu or count >= machine.num_sms * 3 // 4:
        return None
    each = -(-width // target.blocks_per_cluster)
    part = Blocking.of(target, each | 1 if width % vector else each + -each % vector, x.dtype.bytes)
    return None if part.loop else {"PARTS": target.blocks_per_cluster, "BLOCK": part.width, "WARPS": part.warps}


def _for_wide_rows(x: ArrayInfo, y: ArrayInfo, machine: TargetMachine) -> Run | None:
    if statics := _across_cluster(x, machine):
        return PreparedLaunch("softmaxes.wide.across_cluster", statics, x=x, y=y)
    count, width = x.shape
    is_aligned = width * x.dtype.bytes % CHUNK_BYTES == 0
    flat = [merged_stride(view.shape, view.strides) == 1 and view.address % CHUNK_BYTES == 0 for view in (x, y)]
    if is_aligned or not all(flat) or max(x.shape) > SMALL:
        return None
    x, y = (viewed(view, (count * width,), (1,)) for view in (x, y))
    launch = PreparedLaunch("softmaxes.wide.unaligned", {}, x=x, y=y, rows=SCALAR, width=SCALAR)
    return lambda x, y: launch(x, y, count, width)


def cross_entropy(
    logits: Array, targets: Array, *, ignore_index: int = -100, reduction: str = "mean", label_smoothing: float = 0.0
) -> Array:
    """`-log(softmax(logits))` at each row's target, in `f32`. The classes are along the last axis.

    Rows whose target is `ignore_index` give 0, and do not count in the mean. Any other that is no class gives NaN.
    `label_smoothing` is the share of the target's weight that is spread evenly over all the classes.
    """
    smoothing = _checked_smoothing(label_smoothing)
    if wants_gradients(logits):
        forward, backward = (
            partial(function, ignore_index=ignore_index, reduction=reduction, label_smoothing=smoothing)
            for function in (cross_entropy, cross_entropy_backward)
        )
        return differentiable(forward, lambda *arrays: (backward(*arrays), None), logits, targets)
    return _loss((logits, targets), reduction, smoothing > 0)(logits, targets, ignore_index, smoothing)


def cross_entropy_backward(
    grad: Array,
    logits: Array,
    targets: Array,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Array:
    """The gradient for the logits, given that for the result of `cross_entropy`."""
    smoothing = _checked_smoothing(label_smoothing)
    return _gradient((logits, targets, grad), reduction, smoothing > 0)(logits, targets, grad, ignore_index, smoothing)


def _checked_smoothing(share: object) -> float:
    if not (isinstance(share, (float, Real)) and 0 <= float(share) <= 1):
        raise LaunchError(f"`label_smoothing` must be a number from 0 to 1, not {share!r}")
    return float(share)


def _checked_targets(logits: Operand, targets: Operand | None, reduction: str) -> Operand:
    check_rows(logits)
    if reduction not in REDUCTIONS:
        raise LaunchError(f"`reduction` is one of {', '.join(REDUCTIONS)}, not {reduction!r}")
    targets = given(targets, "targets")
    targets.expect((I32, I64), logits.shape[:-1])
    return targets


def _loss_blocking(rows: ArrayInfo, machine: TargetMachine) -> Blocking:
    """A block that has a multiprocessor to itself waits for each piece of its row, so it takes longer ones."""
    (count, width), size = rows.shape, rows.dtype.bytes
    found = Blocking.of(machine.target, width, size)
    if not found.loop or count > machine.num_sms:
        return found
    return replace(found, width=found.width * (2 if width * size % CHUNK_BYTES or size > 2 else 4))


def _row_losses(x: ArrayInfo, targets: ArrayInfo, losses: ArrayInfo, machine: TargetMachine, smooth: bool) -> Run:
    """The loss reads a row only once in any case, so a cluster pays only for fewer rows than in softmax."""
    blocking, arguments = _loss_blocking(x, machine), {"x": x, "targets": targets, "losses": losses, "ignored": SCALAR}
    is_few = x.shape[0] * machine.target.blocks_per_cluster <= 2 * machine.num_sms
    if blocking.loop and is_few and not smooth and (statics := _across_cluster(x, machine)):
        launch = PreparedLaunch("softmaxes.wide.loss_across_cluster", statics, **arguments)
        return lambda *values: launch(*values[:-1])
    statics = blocking.statics | {"SMOOTH": smooth}
    return PreparedLaunch("softmaxes.softmax.cross_entropy", statics, **arguments, smoothing=SCALAR)


def _prepare_loss(logits: Operand, targets: Operand | None, reduction: str, smooth: bool) -> Run:
    classes, arrange_targets = rows_of(_checked_targets(logits, targets, reduction), kept=0)
    rows, arrange = rows_of(logits)
    column = dense(F32, rows.shape[0])
    launch = _row_losses(rows, classes, column, logits.machine, smooth)
    mean = {"MEAN": reduction == "mean"}
    reduce = PreparedLaunch(
        "softmaxes.softmax.reduce_losses", mean, targets=classes, losses=column, out=dense(F32, 1), ignored=SCALAR
    )
    new_losses, new_total = logits.allocator(F32, logits.shape[:-1]), logits.allocator(F32, ())

    def run(logits: Array, targets: Array, ignored: int, smoothing: float) -> Array:
        launch(arrange(logits), targets := arrange_targets(targets), losses := new_losses(), ignored, smoothing)
        if reduction == "none":
            return losses
        reduce(targets, losses, total := new_total(), ignored)
        return total

    return run


def _prepare_gradient(
    logits: Operand, targets: Operand | None, upstream: Operand | None, reduction: str, smooth: bool
) -> Run:
    classes, arrange_targets = rows_of(_checked_targets(logits, targets, reduction), kept=0)
    grad = given(upstream, "grad")
    grad.expect((F16, BF16, F32), logits.shape[:-1] if reduction == "none" else ())
    (rows, arrange), (weights, arrange_grad) = rows_of(logits), rows_of(grad, kept=0)
    one, mean = dense(F32, 1), reduction == "mean"
    counting = PreparedLaunch(
        "softmaxes.softmax.reduce_losses", {}, targets=classes, losses=None, out=one, ignored=SCALAR
    )
    launch = PreparedLaunch(
        "softmaxes.softmax.cross_entropy_backward",
        _loss_blocking(rows, logits.machine).statics | {"SMOOTH": smooth},
        x=rows,
        targets=classes,
        grad=viewed(weights, classes.shape, weights.strides),
        count=one if mean else None,
        dx=result_rows(logits),
        ignored=SCALAR,
        smoothing=SCALAR,
    )
    allocate, new_count = logits.allocator(logits.dtype, logits.shape), logits.allocator(F32, ())

    def run(logits: Array, targets: Array, grad: Array, ignored: int, smoothing: float) -> Array:
        targets, count = arrange_targets(targets), None
        if mean:
            counting(targets, None, count := new_count(), ignored)
        launch(arrange(logits), targets, arrange_grad(grad), count, result := allocate(), ignored, smoothing)
        return result

    return run


_softmax = Prepared(_prepare_softmax, "x", "out")
_loss = Prepared(_prepare_loss, "logits", "targets")
_gradient = Prepared(_prepare_gradient, "logits", "targets", "grad")
