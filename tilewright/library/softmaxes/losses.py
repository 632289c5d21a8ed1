"""`cross_entropy`, with its gradient."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from numbers import Real

from tilewright.lang.errors import LaunchError
from tilewright.layouts.memory import CHUNK_BYTES
from tilewright.library.common.blocking import Blocking, like_rows, result_rows
from tilewright.library.common.copies import rows_of
from tilewright.library.common.gradients import Framework
from tilewright.library.common.kinds import FLAG, FLOAT, INTEGER, TEXT, unwrapped
from tilewright.library.common.launches import Plan
from tilewright.library.common.operands import (
    Array,
    Result,
    TargetMachine,
    reshaped,
    viewed,
)
from tilewright.library.common.operations import Call, Operation, Results
from tilewright.library.softmaxes.functions import across_cluster
from tilewright.runtime.frameworks.arrays import ArrayInfo
from tilewright.semantic.ir.dtypes import BF16, F16, F32, I32, I64

REDUCTIONS = ("mean", "sum", "none")


def cross_entropy(
    logits: Array, targets: Array, *, ignore_index: int = -100, reduction: str = "mean", label_smoothing: float = 0.0
) -> Array:
    """`-log(softmax(logits))` at each row's target, in `f32`. The classes are along the last axis.

    Rows whose target is `ignore_index` give 0, and do not count in the mean. Any other that is no class gives NaN.
    `label_smoothing` is the share of the target's weight that is spread evenly over all the classes.
    """
    smoothing = _checked_smoothing(label_smoothing)
    return _LOSS.apply((logits, targets), (reduction, smoothing > 0), (ignore_index, smoothing))[0]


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
    return _GRADIENT.apply((logits, targets, grad), (reduction, smoothing > 0), (ignore_index, smoothing))[0]


def _checked_smoothing(share: object) -> float:
    share = share if type(share) is float else unwrapped(share)
    if not (isinstance(share, (float, Real)) and 0 <= float(share) <= 1):
        raise LaunchError(f"`label_smoothing` must be a number from 0 to 1, not {share!r}")
    return float(share)


def _losses_shape(call: Call) -> tuple[int, ...]:
    rows = like_rows(call.logits)[1][:-1]
    if call.reduction not in REDUCTIONS:
        raise LaunchError(f"`reduction` is one of {', '.join(REDUCTIONS)}, not {call.reduction!r}")
    call.targets.expect((I32, I64), rows)
    return rows if call.reduction == "none" else ()


def _loss_blocking(rows: ArrayInfo, machine: TargetMachine) -> Blocking:
    """A block that has a multiprocessor to itself waits for each piece of its row, so it takes longer ones."""
    (count, width), size = rows.shape, rows.dtype.bytes
    found = Blocking.on(machine, width, size)
    if not found.loop or count > machine.num_sms:
        return found
    return replace(found, width=found.width * (2 if width * size % CHUNK_BYTES or size > 2 else 4))


class _Loss(Operation):
    array_names, differentiable = ("logits", "targets"), ("logits",)
    options = {"reduction": TEXT, "is_smooth": FLAG}
    scalars = {"ignore_index": INTEGER, "label_smoothing": FLOAT}

    def results(self, call: Call) -> list[Result]:
        return [(F32, _losses_shape(call))]

    def plan(self, plan: Plan, call: Call) -> None:
        """The loss reads a row only once in any case, so a cluster pays only for fewer rows than in softmax."""
        x, targets, machine = rows_of(plan, call.logits.info), rows_of(plan, call.targets.info, kept=0), plan.machine
        count, blocking, is_reduced = x.shape[0], _loss_blocking(x, machine), call.reduction != "none"
        losses = plan.workspace(F32, count) if is_reduced else reshaped(call.result, count)
        views = {"targets": targets, "losses": losses, "ignored": call.ignore_index}
        is_few = count * machine.target.blocks_per_cluster <= 2 * machine.num_sms
        if blocking.loop and is_few and not call.is_smooth and (statics := across_cluster(x, machine)):
            plan.launch("softmaxes.wide.loss_across_cluster", statics, x=x, **views)
        else:
            statics = blocking.statics | {"SMOOTH": call.is_smooth}
            plan.launch("softmaxes.softmax.cross_entropy", statics, x=x, **views, smoothing=call.label_smoothing)
        if is_reduced:
            mean = {"MEAN": call.reduction == "mean"}
            plan.launch("softmaxes.softmax.reduce_losses", mean, **views, out=reshaped(call.result, 1))

    def saved(self, call: Call, wanted: Collection[str]) -> Collection[str]:
        return self.array_names

    def backward(self, call: Call, grads: Results, wanted: Collection[str], xp: Framework) -> dict[str, Array]:
        return {"logits": _GRADIENT.again(call, grad=grads[0])[0]}

    def batched(self, call: Call, mapped: Collection[str]) -> dict[str, Array] | None:
        return {} if len(mapped) == 2 and call.reduction == "none" and call.logits.ndim > 1 else None


class _Gradient(Operation):
    array_names, options, scalars = ("logits", "targets", "grad"), _Loss.options, _Loss.scalars

    def results(self, call: Call) -> list[Result]:
        call.grad.expect((F16, BF16, F32), _losses_shape(call))
        return [like_rows(call.logits)]

    def plan(self, plan: Plan, call: Call) -> None:
        targets, weights = rows_of(plan, call.targets.info, kept=0), rows_of(plan, call.grad.info, kept=0)
        count, ignored = plan.workspace(F32, 1) if call.reduction == "mean" else None, call.ignore_index
        if count:
            plan.launch("softmaxes.softmax.reduce_losses", {}, targets=targets, losses=None, out=count, ignored=ignored)
        x = rows_of(plan, call.logits.info)
        plan.launch(
            "softmaxes.softmax.cross_entropy_backward",
            _loss_blocking(x, plan.machine).statics | {"SMOOTH": call.is_smooth},
            x=x,
            targets=targets,
            grad=viewed(weights, targets.shape, weights.strides),
            count=count,
            dx=result_rows(call.result),
            ignored=ignored,
            smoothing=call.label_smoothing,
        )


_LOSS, _GRADIENT = _Loss("cross_entropy"), _Gradient("cross_entropy_backward")
