"""`attention`, its gradients, and their registration with PyTorch's autograd."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection
from functools import cache
from typing import Any, Unpack

from tilewright.lang.errors import LaunchError
from tilewright.library.attentions.backward import DIFFERENTIABLE, prepare_backward
from tilewright.library.attentions.dispatch import choose_backward, choose_forward, why_no_gradients
from tilewright.library.attentions.forward import prepare_forward
from tilewright.library.attentions.keywords import ARRAYS, CallOptions, Keywords, sort_keywords
from tilewright.library.attentions.pages import check_pages
from tilewright.library.attentions.problems import Problem, problem_of
from tilewright.library.attentions.steps import Values, by_kernel_names
from tilewright.library.common.autograd import wants_gradients
from tilewright.library.common.launches import Prepared
from tilewright.library.common.operands import Array, Operand

_RESULTS = ("o", "lse", "do", "dlse")


def attention(q: Array, k: Array, v: Array, **keywords: Unpack[Keywords]) -> Array:
    """`softmax(scale * q @ k.T) @ v` on `[batch, heads, length, dim]`, with any strides and PyTorch's autograd.

    `k` and `v` may have fewer heads than `q`, and `v` a size of its own. A query that sees no key gives zeros.

    causal: "top_left" or "bottom_right", or True for equal lengths.
    window: (left, right), the keys kept before and after a query's own position. None is no limit.
    align: as `causal`, for a window or ALiBi without a causal mask.
    scale, softcap, bias, alibi: a logit is `softcap * tanh(scale * q.k / softcap) + bias - alibi * distance`.
    sinks: for each head, the logit of one more key, whose value is zero.
    dropout, seed: the share of weights to drop, and what decides which.
    q_starts, k_starts: where each packed sequence starts, and the last one ends.
    lengths, with block_table or with page_indices and page_starts: `k` and `v` are `[pages, heads, page, dim]`.
    q_scale, k_scale, v_scale: factors for each sequence and head, as fp8 needs.
    dtype: of the result. return_lse: also return each query's log-sum-exp.
    deterministic: the gradients have the same bits in every run.
    choice, backward_choice: a kernel and its tiles, in place of what `explain_attention` shows.
    """
    arrays, options, seed = sort_keywords(q, k, v, keywords)
    if wants_gradients(*arrays.values()):
        if obstacle := why_no_gradients(_problem(arrays, options)):
            raise LaunchError(f"{obstacle}; detach the inputs, or call it under `torch.no_grad()`")
        if constants := [name for name, x in arrays.items() if name not in DIFFERENTIABLE and wants_gradients(x)]:
            raise LaunchError(f"attention has no gradient for `{constants[0]}`; detach it")
        o, lse = _function(sys.modules["torch"]).apply(options, seed, *arrays.values())
    else:
        o, lse = _run_forward(arrays, options, seed)
    return (o, lse) if options.return_lse else o


def attention_backward(
    do: Array, q: Array, k: Array, v: Array, o: Array, lse: Array, dlse: Array | None = None, **more: Unpack[Keywords]
) -> tuple[Array, ...]:
    """The gradients for `q`, `k` and `v`, then for `bias` and `sinks` if given. The keywords are the forward call's."""
    arrays, options, seed = sort_keywords(q, k, v, more)
    return tuple(_run_backward(arrays, (o, lse, do, dlse), options, seed, DIFFERENTIABLE).values())


def explain_attention(q: Array, k: Array, v: Array, **keywords: Unpack[Keywords]) -> str:
    """The kernels that `attention` and its gradients would take for this call, and why."""
    problem = _problem(*sort_keywords(q, k, v, keywords)[:2])
    backward = why_no_gradients(problem) or "{}, because {}".format(*choose_backward(problem))
    return "forward: {}, because {}\nbackward: {}".format(*choose_forward(problem), backward)


def _problem(arrays: Values, options: CallOptions) -> Problem:
    """Describes the call. Only shapes and strides matter, so tensors that require gradients are detached."""
    plain = {name: x.detach() if hasattr(x, "detach") else x for name, x in arrays.items()}
    return problem_of({name: None if x is None else Operand.of(name, x) for name, x in plain.items()}, options)


def _run_forward(arrays: Values, options: CallOptions, seed: int) -> tuple[Array, Array | None]:
    run = _forward(tuple(arrays.values()), options)
    check_pages(arrays, "k")
    return run(by_kernel_names(arrays) | {"seed": seed})


def _run_backward(
    arrays: Values, results: tuple[Array | None, ...], options: CallOptions, seed: int, wanted: Collection[str]
) -> Values:
    run = _backward((*arrays.values(), *results), options, tuple(wanted))
    return run(by_kernel_names(arrays) | dict(zip(_RESULTS, results), seed=seed))


def _prepare_forward(*arguments: Any) -> Callable[[Values], tuple[Array, Array | None]]:
    *operands, options = arguments
    return prepare_forward(problem_of(dict(zip(ARRAYS, operands)), options))


def _prepare_backward(*arguments: Any) -> Callable[[Values], Values]:
    *found, options, wanted = arguments
    operands = dict(zip(ARRAYS + _RESULTS, found))
    return prepare_backward(problem_of(operands, options), operands, wanted)


_forward = Prepared(_prepare_forward, *ARRAYS)
_backward = Prepared(_prepare_backward, *ARRAYS, *_RESULTS)


@cache
def _function(torch: Any) -> Any:
    def forward(context: Any, options: CallOptions, seed: int, *arrays: Array | None) -> tuple[Array, Array | None]:
        o, lse = _run_forward(dict(zip(ARRAYS, arrays)), options._replace(return_lse=True), seed)
        context.options, context.seed = options, seed
        context.save_for_backward(o, lse, *arrays)
        context.set_materialize_grads(False)
        return o, lse

    def backward(context: Any, do: Array | None, dlse: Array | None) -> tuple[Array | None, ...]:
        o, lse, *arrays = context.saved_tensors
        wanted = [name for name, needed in zip(ARRAYS, context.needs_input_grad[2:]) if needed]
        results, options = (o, lse, torch.zeros_like(o) if do is None else do, dlse), context.options
        if torch.are_deterministic_algorithms_enabled():
            options = options._replace(deterministic=True)
        found = _run_backward(dict(zip(ARRAYS, arrays)), results, options, context.seed, wanted)
        return None, None, *(found[name] if name in wanted else None for name in ARRAYS)

    once = torch.autograd.function.once_differentiable
    methods = {"forward": staticmethod(forward), "backward": staticmethod(once(backward))}
    return type("Attention", (torch.autograd.Function,), methods)
