"""`tw.expr` under PyTorch's autograd, and as an op for traces, transforms and tensors with no memory.

This module is imported only once PyTorch is.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tilewright.lang.errors import LaunchError
from tilewright.library.expressions import add_names, evaluate, kernel_for, result_types, title_of, translate
from tilewright.library.expressions.parsing import parse
from tilewright.runtime.calls.arguments import Call
from tilewright.runtime.calls.launchers import Launcher
from tilewright.runtime.frameworks.libraries import is_foreign, library_of, needs_torch_op
from tilewright.runtime.frameworks.torch_gradients import Callee, Formula, check_all_tensors, recorded
from tilewright.runtime.frameworks.torch_ops import empty_tensors
from tilewright.runtime.frameworks.torch_tracing import (
    are_tensors,
    define_op,
    infos_of,
    joined_numbers,
    split_numbers,
    torch,
    types_of,
    untraced,
    wanted_of,
)
from tilewright.runtime.tracing import constant_in_trace

if TYPE_CHECKING:
    from tilewright.runtime.gradients import Gradient


def call(text: str, values: Mapping[str, Any]) -> Any:
    """A call that PyTorch must see, or its autograd."""
    return (traced if needs_torch_op(values.values()) else _without_op)(text, values)


def _without_op(text: str, values: Mapping[str, Any]) -> Any:
    inputs = parse(text).inputs
    arrays = {name: x for name, x in values.items() if name in inputs and (library_of(x) or is_foreign(x))}
    if not wanted_of(arrays):
        return evaluate(text, values)
    if torch._C._are_functorch_transforms_active():
        raise LaunchError(f"`torch.func` cannot differentiate {title_of(text)} unless its numbers are Python's own")
    check_all_tensors(arrays)
    others = {name: x for name, x in values.items() if name not in arrays and (name in inputs or name == "out")}
    try:
        return recorded(_Expression(text, [*arrays], others), [*arrays.values()])
    except LaunchError:
        with torch.no_grad():
            translate(text, values)  # It raises the same error under the user's names, if it is about an argument.
        raise


def traced(text: str, values: Mapping[str, Any]) -> Any:
    """Calls the op. `torch.compile` traces this function."""
    unused = _unused(text, tuple(values))
    tensors = {name: x for name, x in values.items() if name not in unused and isinstance(x, torch.Tensor)}
    numbers = {name: x for name, x in values.items() if name not in unused and name not in tensors}
    if (split := split_numbers(list(numbers.values()))) is None or not are_tensors(tensors):
        return untraced(_with_scalars, text, values)
    results = _EXPR(text, " ".join([*tensors, *numbers]), split[0], list(tensors.values()), split[1], split[2])
    return results[0] if len(results) == 1 else tuple(results)


def _with_scalars(text: str, values: Mapping[str, Any]) -> Any:
    """`torch.compile` makes an array with no axes of each NumPy scalar, which could then not be an index."""
    has_tensors = any(isinstance(x, torch.Tensor) for x in values.values())
    arrays = [name for name, x in values.items() if has_tensors and isinstance(x, np.ndarray) and x.ndim == 0]
    return _without_op(text, {**values, **{name: values[name][()] for name in arrays}})


@constant_in_trace
def _unused(text: str, names: Sequence[str]) -> tuple[str, ...]:
    """An unused `out` is kept, since it is an error."""
    return tuple(name for name in names if name not in parse(text).inputs and name != "out")


def _by_name(function: Callable[..., list[Any]]) -> Callable[..., list[Any]]:
    def call(text: str, names: str, kinds: str, tensors: Sequence[Any], *numbers: Sequence[Any]) -> list[Any]:
        words = names.split()
        return function(
            text, dict(zip(words, tensors)), dict(zip(words[len(tensors) :], joined_numbers(kinds, *numbers)))
        )

    return call


def _real(text: str, tensors: dict[str, Any], numbers: dict[str, Any]) -> list[Any]:
    found = evaluate(text, tensors | numbers)
    return list(found) if isinstance(found, tuple) else [found]


def _fake(text: str, tensors: dict[str, Any], numbers: dict[str, Any]) -> list[Any]:
    return empty_tensors(torch, result_types(text, types_of(tensors), numbers)[0], next(iter(tensors.values())).device)


class _Expression(Callee):
    def __init__(self, text: str, tensors: Sequence[str], numbers: Mapping[str, Any]) -> None:
        self._text, self._tensors, self._numbers = text, tensors, numbers

    def resolve(self, tensors: Sequence[Any]) -> tuple[Launcher, dict[str, Any]]:
        values = (arrays := dict(zip(self._tensors, tensors))) | dict(self._numbers)
        if needs_torch_op(tensors):
            kernel, names = kernel_for(self._text, infos_of(arrays), self._numbers, tensors[0].is_cuda)
        else:
            kernel, names = evaluate(self._text, values, lambda *found: found)
        return kernel, {own: values[name] for own, name in zip(kernel.header.positional, names)}

    def title(self) -> str:
        return title_of(self._text)

    def gradient(self, kernel: Launcher, call: Call, wanted: Sequence[str], may_save: bool) -> Gradient:
        try:
            return super().gradient(kernel, call, wanted, may_save)
        except LaunchError as error:
            add_names(error, self._text, [*self._tensors, *self._numbers])
            raise


def _callee(text: str, names: str, kinds: str, integers: Sequence[Any], floats: Sequence[Any]) -> _Expression:
    count = len(words := names.split()) - len(kinds)
    return _Expression(text, words[:count], dict(zip(words[count:], joined_numbers(kinds, integers, floats))))


_PARAMETERS = "str text, str names, str kinds, Tensor[] tensors, SymInt[] integers, float[] floats"
_EXPR = define_op(
    f"expr({_PARAMETERS}) -> Tensor[]",
    _by_name(_real),
    _by_name(_fake),
    differentiable=Formula("expr", _PARAMETERS, _callee),
)
