"""Lets PyTorch differentiate through a function. Only a caller who has imported torch can get here."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from tilewright.library.common.operands import Array


def wants_gradients(*arrays: Array | None) -> bool:
    for array in arrays:
        if getattr(array, "requires_grad", False):
            return bool(sys.modules["torch"].is_grad_enabled())
    return False


def differentiable(
    forward: Callable[..., Array], backward: Callable[..., Sequence[Array | None]], *arrays: Array | None
) -> Array:
    """`forward(*arrays)`. `backward` takes the result's gradient and the arrays, and gives a gradient for each."""
    return _function(sys.modules["torch"]).apply(forward, backward, *arrays)


@cache
def _function(torch: Any) -> Any:
    def forward(context: Any, function: Callable[..., Array], gradients: Any, *arrays: Array | None) -> Array:
        context.gradients = gradients
        context.save_for_backward(*arrays)
        return function(*arrays)

    def backward(context: Any, grad: Array) -> tuple[Array | None, ...]:
        return None, None, *context.gradients(grad, *context.saved_tensors)

    once = torch.autograd.function.once_differentiable
    methods = {"forward": staticmethod(forward), "backward": staticmethod(once(backward))}
    return type("Tilewright", (torch.autograd.Function,), methods)
