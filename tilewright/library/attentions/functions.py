"""`attention` and its gradients."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, Unpack

from tilewright.lang.errors import LaunchError
from tilewright.library.attentions.backward import plan_backward
from tilewright.library.attentions.dispatch import choose_backward, choose_forward, why_no_gradients
from tilewright.library.attentions.forward import plan_forward
from tilewright.library.attentions.keywords import ARRAYS, OPTION_KINDS, CallOptions, Keywords, sort_keywords
from tilewright.library.attentions.pages import check_pages
from tilewright.library.attentions.problems import (
    axis_order,
    check_bias_and_mask,
    checked_heads,
    problem_of,
    result_dtype,
)
from tilewright.library.common.gradients import Framework
from tilewright.library.common.kinds import BITS, FLAG
from tilewright.library.common.launches import Plan
from tilewright.library.common.operands import Array, Operand, Result, info_of, machine_of, permuted
from tilewright.library.common.operations import Autocast, Call, Operation, Results, described
from tilewright.semantic.ir.dtypes import F32

_DIFFERENTIABLE = ("q", "k", "v", "bias", "sinks")
_LIKE = "aten::scaled_dot_product_attention"
_HAVE_BATCH = {"q", "k", "v", "o", "lse", "do", "dlse"}
_RETURN_LSE = CallOptions._fields.index("return_lse")


def attention(q: Array, k: Array, v: Array, **keywords: Unpack[Keywords]) -> Array:
    """`softmax(scale * q @ k.T) @ v` on `[batch, heads, length, dim]`, with any strides.

    `k` and `v` may have fewer heads than `q`, and `v` a size of its own. A query that sees no key gives zeros.

    causal: "top_left" or "bottom_right", or True for equal lengths.
    window: (left, right), the keys kept before and after a query's own position. None is no limit.
    align: as `causal`, for a window or ALiBi without a causal mask.
    scale, softcap, bias, alibi: a logit is `softcap * tanh(scale * q.k / softcap) + bias - alibi * distance`.
    mask: booleans, True where a query may see a key. It and `bias` broadcast to `[batch, heads, queries, keys]`.
    sinks: for each head, the logit of one more key, whose value is zero.
    dropout, seed: the share of weights to drop, and what decides which.
    q_starts, k_starts: where each packed sequence starts, and the last one ends.
    lengths, with block_table or with page_indices and page_starts: `k` and `v` are `[pages, heads, page, dim]`.
    q_scale, k_scale, v_scale: factors for each sequence and head, as fp8 needs.
    layout: "bshd" if `q`, `k`, `v` and the result are `[batch, length, heads, dim]`.
    dtype: of the result. return_lse: also return each query's log-sum-exp.
    deterministic: the gradients have the same bits in every run.
    choice, backward_choice: a kernel and its tiles, in place of what `explain_attention` shows.
    """
    arrays, options, seed = sort_keywords(q, k, v, keywords)
    o, lse = _FORWARD.apply(arrays, options, seed)
    return (o, lse) if options[_RETURN_LSE] else o


def attention_backward(
    do: Array, q: Array, k: Array, v: Array, o: Array, lse: Array, dlse: Array | None = None, **more: Unpack[Keywords]
) -> tuple[Array, ...]:
    """The gradients for `q`, `k` and `v`, then for `bias` and `sinks` if given. The keywords are the forward call's."""
    arrays, options, seed = sort_keywords(q, k, v, more)
    wanted = [more.get("bias") is not None, more.get("sinks") is not None]
    found = _BACKWARD.apply((*arrays, o, lse, do, dlse), (*options, *wanted), seed)
    return *found[:3], *[x for x, is_wanted in zip(found[3:], wanted) if is_wanted]


def explain_attention(q: Array, k: Array, v: Array, **keywords: Unpack[Keywords]) -> str:
    """The kernels that `attention` and its gradients would take for this call, and why."""
    arrays, options, _ = sort_keywords(q, k, v, keywords)
    operands = [None if x is None else Operand.of(name, described(name, x)) for name, x in zip(ARRAYS, arrays)]
    _FORWARD.checked_results(call := _FORWARD.named(operands, options))
    problem = problem_of(call, machine_of(call.q.info.device))
    backward = why_no_gradients(call) or "{}, because {}".format(*choose_backward(problem))
    return "forward: {}, because {}\nbackward: {}".format(*choose_forward(problem), backward)


def _forward_results(call: Call) -> tuple[Result, Result]:
    rows = checked_heads(call)[0].shape[:3]
    check_bias_and_mask(call.bias, call.mask)
    return (result_dtype(call), (*call.q.shape[:3], call.v.shape[3])), (F32, rows)


class _OverBatch(Operation):
    def batched(self, call: Call, mapped: Collection[str]) -> dict[str, Array] | None:
        """The mapped axis joins the batch, if all the arrays have both. Dropout depends on the place in the batch."""
        given = {name: x for name in self.array_names if (x := getattr(call, name)) is not None}
        if call.dropout or not given.keys() == {*mapped} <= _HAVE_BATCH or min(x.ndim for x in given.values()) < 4:
            return None
        return {name: x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]) for name, x in given.items()}

    def unbatched(self, call: Call, result: Array) -> Array:
        return result.reshape(*call.q.shape[:2], *result.shape[1:])


class _Forward(_OverBatch):
    array_names, optional, differentiable = ARRAYS, ARRAYS[3:], _DIFFERENTIABLE
    options, scalars, result_names = OPTION_KINDS, {"seed": BITS}, ("o", "lse")
    autocast = Autocast(_LIKE, ("q", "k", "v"), "lower")

    def results(self, call: Call) -> list[Result | None]:
        o, lse = _forward_results(call)
        return [o, lse if call.return_lse else None]

    def plan(self, plan: Plan, call: Call) -> None:
        problem = problem_of(call, plan.machine)
        check_pages(plan, call, problem.k)
        plan_forward(plan, problem, call.seed, permuted(call.o, axis_order(call.layout)), call.lse)

    def autocast_of(self, call: Call) -> Autocast | None:
        """A pool of pages is too large to cast on each call."""
        return self.autocast if call.lengths is None else Autocast(_LIKE, ("q",), "k")

    def training_options(self, options: tuple[Any, ...]) -> tuple[Any, ...]:
        return *options[:_RETURN_LSE], True, *options[_RETURN_LSE + 1 :]

    def saved(self, call: Call, wanted: Collection[str]) -> Collection[str]:
        if obstacle := why_no_gradients(call):
            raise LaunchError(f"{obstacle}; detach the inputs, or call it under `torch.no_grad()`")
        return [*(name for name in ARRAYS if getattr(call, name)), *self.result_names]

    def backward(self, call: Call, grads: Results, wanted: Collection[str], xp: Framework) -> dict[str, Array]:
        found = _BACKWARD.again(
            call,
            lse=self.again(call, return_lse=True)[1] if call.lse is None else call.lse,
            do=xp.zeros_like(call.o) if grads[0] is None else grads[0],
            dlse=grads[1] if call.return_lse else None,
            deterministic=call.deterministic or xp.is_deterministic(),
            wants_dbias="bias" in wanted,
            wants_dsinks="sinks" in wanted,
        )
        return dict(zip(_DIFFERENTIABLE, found))


class _Backward(_OverBatch):
    array_names, optional = (*ARRAYS, "o", "lse", "do", "dlse"), (*ARRAYS[3:], "dlse")
    options, scalars = OPTION_KINDS | {"wants_dbias": FLAG, "wants_dsinks": FLAG}, _Forward.scalars
    result_names = tuple(f"d{name}" for name in _DIFFERENTIABLE)
    autocast = Autocast(_LIKE, ("q", "k", "v", "do"), "o")

    def results(self, call: Call) -> list[Result | None]:
        o, lse = _forward_results(call)
        if obstacle := why_no_gradients(call):
            raise LaunchError(obstacle)
        for x, (dtype, shape) in ((call.o, o), (call.do, o), (call.lse, lse), (call.dlse or call.lse, lse)):
            x.expect((dtype,), shape)
        inputs = call.q, call.k, call.v, call.wants_dbias and call.bias, call.wants_dsinks and call.sinks
        return [(x.dtype, x.shape) if x else None for x in inputs]

    def plan(self, plan: Plan, call: Call) -> None:
        heads = {"o": call.o.info, "do": call.do.info, "dq": call.dq, "dk": call.dk, "dv": call.dv}
        views = {name: permuted(x, axis_order(call.layout)) for name, x in heads.items()}
        others = {"lse": call.lse.info, "dlse": info_of(call.dlse), "dbias": call.dbias, "dsinks": call.dsinks}
        plan_backward(plan, problem_of(call, plan.machine), call.seed, views | others)


_FORWARD, _BACKWARD = _Forward("attention"), _Backward("attention_backward")
