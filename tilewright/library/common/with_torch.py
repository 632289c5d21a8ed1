"""The library's operations in PyTorch: as ops of `torch.ops.tilewright`, and under autograd and autocast.

A trace, a transform or a tensor with no memory gets the op. Plain eager calls keep clear of the dispatcher, which would
cost more than their launch. This module is imported only once PyTorch is.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

import tilewright.library as library
from tilewright.lang.errors import LaunchError
from tilewright.library.common.gradients import Framework, Gradient, written_in_place
from tilewright.library.common.kinds import DTYPE, Kind, unwrapped
from tilewright.library.common.operands import Typed, dtype_named
from tilewright.library.common.operations import OPERATIONS, Call, Matcher, Operation, Results, Route
from tilewright.runtime.calls.arguments import not_an_array
from tilewright.runtime.frameworks.libraries import pytorch
from tilewright.runtime.frameworks.torch_tracing import (
    LIBRARY,
    define_op,
    in_a_loop,
    moved_first,
    torch,
    types_of,
    untraced,
)
from tilewright.runtime.tracing import constant_in_trace

_AUTOCAST_KEYS = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA"}
_REGISTERING = threading.RLock()
_TORCH = Framework(
    cast=lambda x, dtype: x.to(getattr(torch, dtype.numpy_name)),
    broadcast_to=torch.Tensor.expand,
    zeros_like=torch.zeros_like,
    is_column_major=lambda x: x.stride(-2) == 1 and x.stride(-1) != 1,
    is_deterministic=torch.are_deterministic_algorithms_enabled,
)


def route(operation: Operation, arrays: Sequence[Any], options: tuple[Any, ...]) -> Route | None:
    """How an eager call goes through PyTorch, or None if it is only to be launched."""
    given = [x for x in arrays if x is not None]
    tensors = [x for x in given if isinstance(x, torch.Tensor)]
    needs_op, wanted = any(map(pytorch().needs_op, tensors)), _wanted(operation, arrays)
    matchers: list[Matcher] | None = None
    if not needs_op and all(map(pytorch().can_guard, given)):
        is_on = torch.is_grad_enabled
        matchers = [*map(pytorch().guard, given), *state_matchers(operation, arrays)]
        matchers.append(is_on if is_on() else lambda: not is_on())
    if casts := _casts(operation, arrays):
        return Route(lambda arrays, scalars: operation.apply(_cast(arrays, casts), options, (*scalars,)), matchers)
    if wanted and len(tensors) == len(given) and torch._C._are_functorch_transforms_active():
        return Route(partial(_transformed, operation, options, wanted))
    if needs_op:
        return Route(lambda arrays, scalars: traced(operation, arrays, options, scalars))
    if not wanted:
        return None
    options = operation.training_options(options)
    gradient = Gradient(operation, _types(operation, arrays), options, wanted)

    def run(arrays: Sequence[Any], scalars: Sequence[Any]) -> Results:
        forward = partial(operation.apply, arrays, options, scalars, True)
        return _Differentiable.apply((forward, scalars, gradient), *arrays)

    return Route(run, matchers)


def state_matchers(operation: Operation, arrays: Sequence[Any]) -> list[Matcher]:
    """For what a route depends on, and the tensors' own matchers do not see."""
    found: list[Matcher] = [pytorch().state_matcher()]
    tensors = [x for x in arrays if isinstance(x, torch.Tensor)]
    if operation.autocast and (place := tensors[0].device.type) in _AUTOCAST_KEYS:
        state = _autocast_dtype(place)
        if state is not None or not all(map(pytorch().can_guard, tensors)):
            found.append(lambda: _autocast_dtype(place) is state)
    return found


def traced(operation: Operation, arrays: Sequence[Any], options: tuple[Any, ...], scalars: Sequence[Any]) -> Results:
    """Calls the op. `torch.compile` traces this function."""
    given = [x for x in arrays if x is not None]
    if not all([isinstance(x, torch.Tensor) for x in given]) or arrays[0] is None:  # noqa: C419
        return untraced(operation.apply, arrays, options, scalars, True)
    if torch.compiler.is_dynamo_compiling() and _has_numpy((*options, *scalars)):
        return untraced(_with_numbers, operation, arrays, options, scalars)
    out = arrays[-1] if operation.array_names[-1] == "out" else None
    if torch.is_grad_enabled() and any([x.requires_grad for x in given]):  # noqa: C419
        if out is not None or operation.written:
            raise written_in_place([*operation.written, "out"][0])
        options = operation.training_options(options)
    kinds = [*operation.options.items(), *operation.scalars.items()]
    values = [_encoded(name, kind, value) for (name, kind), value in zip(kinds, [*options, *scalars])]
    tensors = arrays[:-1] if operation.array_names[-1] == "out" and out is None else arrays
    found = getattr(torch.ops.tilewright, op_named(operation.name, out is not None)).default(*tensors, *values)
    return (out,) if out is not None else tuple(found) if len(operation.result_names) > 1 else (found,)


def _has_numpy(value: object) -> bool:
    return any([_has_numpy(x) for x in value]) if isinstance(value, tuple) else isinstance(value, np.ndarray)  # noqa: C419


def _with_numbers(operation: Operation, arrays: Sequence[Any], *numbers: Sequence[Any]) -> Results:
    return operation.apply(arrays, *torch.utils._pytree.tree_map(unwrapped, numbers))


def _encoded(name: str, kind: Kind, value: Any) -> Any:
    if kind.schema == DTYPE.schema and not (value is None or isinstance(value, torch.dtype)):
        return getattr(torch, _torch_name(name, value))
    return value if kind.encode is None else kind.encode(value)


@constant_in_trace
def _torch_name(name: str, value: object) -> str:
    return dtype_named(name, value).numpy_name


@constant_in_trace
def op_named(name: str, has_out: bool) -> str:
    """Registers the op if that is still to do, and returns its name."""
    with _REGISTERING:
        return _registered(name, has_out)


def register_all() -> None:
    for name in library.__all__:
        getattr(library, name)
    for name, operation in OPERATIONS.items():
        for has_out in {False, "out" in operation.array_names}:
            op_named(name, has_out)


@cache
def _registered(name: str, has_out: bool) -> str:
    return _Op(OPERATIONS[name], has_out).register()


class _Op:
    """The op of an operation, or the one that writes to its `out`. A result that is absent is an empty tensor."""

    def __init__(self, operation: Operation, has_out: bool) -> None:
        self._operation, self._has_out = operation, has_out
        self._name = operation.name + "_out" * has_out
        self._arrays = [name for name in operation.array_names if has_out or name != "out"]
        self._kinds = {**operation.options, **operation.scalars}
        self._decoders = [(at, kind.decode) for at, kind in enumerate(self._kinds.values()) if kind.decode]

    def register(self) -> str:
        name = self._name
        is_pure = not (self._has_out or self._operation.written)
        rules = self._real, self._fake, self._batched, self._differentiable if is_pure else None
        self._op = define_op(name + self._schema(), *rules)
        for key in _AUTOCAST_KEYS.values() if is_pure and self._operation.autocast else ():
            LIBRARY.impl(name, partial(self._autocast, getattr(torch._C.DispatchKey, key)), key)
        return name

    def _schema(self) -> str:
        operation, items = self._operation, []
        for at, name in enumerate(self._arrays):
            is_written = name in (*operation.written, "out")
            items.append(f"Tensor{f'(a{at}!)' if is_written else '?' * (name in operation.optional)} {name}")
        items += [f"{kind.schema} {name}" for name, kind in self._kinds.items()]
        results = ["Tensor"] * (0 if self._has_out else len(operation.result_names))
        return f"({', '.join(items)}) -> {results[0] if len(results) == 1 else '(' + ', '.join(results) + ')'}"

    def _split(self, arguments: Sequence[Any], decodes: bool = True) -> tuple[tuple[Any, ...], ...]:
        """The arrays, the options and the scalars."""
        count, options = len(self._arrays), len(self._operation.options)
        arrays, values = (*arguments[:count], None)[: len(self._operation.array_names)], list(arguments[count:])
        for at, decode in self._decoders if decodes else ():
            values[at] = decode(values[at])
        return arrays, tuple(values[:options]), tuple(values[options:])

    def _returned(self, first: Any, results: Sequence[Any]) -> Any:
        filled = [first.new_empty(0) if x is None else x for x in results]
        return None if self._has_out else filled[0] if len(filled) == 1 else tuple(filled)

    def _real(self, *arguments: Any) -> Any:
        arrays, options, scalars = self._split(arguments)
        return self._returned(arguments[0], self._operation.apply(arrays, options, scalars, True))

    def _fake(self, first: Any, *others: Any) -> Any:
        operation, (arrays, options, _) = self._operation, self._split((first, *others))
        results = operation.checked_results(operation.named(_types(operation, arrays), options))
        return self._returned(
            first, [x and first.new_empty(x[1], dtype=getattr(torch, x[0].numpy_name)) for x in results]
        )

    def _differentiable(self, run: Callable[[], Any], arguments: Sequence[Any]) -> Any:
        operation, (arrays, options, scalars) = self._operation, self._split(arguments)
        if torch._C._are_functorch_transforms_active():
            raise LaunchError(
                f"`torch.func` cannot take the gradient of `{self._name}` once it is compiled or exported"
            )
        gradient = Gradient(operation, _types(operation, arrays), options, _wanted(operation, arrays))
        results = _Differentiable.apply((lambda: _as_tuple(run()), scalars, gradient), *arrays)
        return results if len(results) > 1 else results[0]

    def _autocast(self, key: Any, *arguments: Any) -> Any:
        cast = _cast(arguments, _casts(self._operation, self._split(arguments, decodes=False)[0]))
        with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(key)):
            return self._op(*cast)

    def _batched(self, info: Any, axes: Sequence[Any], *arguments: Any) -> tuple[Any, Any]:
        operation, moved = self._operation, moved_first(arguments, axes)
        call = operation.named(*self._split(moved))
        mapped = [name for name, axis in zip(self._arrays, axes) if axis is not None]
        if self._has_out or (changes := operation.batched(call, mapped)) is None:
            return in_a_loop(self._op, info, axes, *arguments)
        found = self._op(*(changes.get(name, x) for name, x in zip([*self._arrays, *self._kinds], moved)))
        if isinstance(found, torch.Tensor):
            return operation.unbatched(call, found), 0
        results = [(x, None) if x.ndim == 1 and not x.numel() else (operation.unbatched(call, x), 0) for x in found]
        return tuple(x for x, _ in results), tuple(axis for _, axis in results)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *arrays: Any) -> Results:
        run, ctx.scalars, ctx.gradient = call
        results = run()
        ctx.save_for_backward(*ctx.gradient.to_save(arrays, results))
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        return None, *ctx.gradient.backward(ctx.saved_tensors, ctx.scalars, grads, _TORCH)


class _Transformable(torch.autograd.Function):
    """For `torch.func.grad`, which takes neither the op's own formula nor a function that is as quick to apply."""

    generate_vmap_rule = True

    @staticmethod
    def forward(call: Any, *arrays: Any) -> Results:
        return traced(call.operation, arrays, call.options, call.scalars)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Results) -> None:
        ctx.scalars, ctx.gradient = inputs[0].scalars, inputs[0].gradient
        ctx.save_for_backward(*ctx.gradient.to_save(inputs[1:], output))
        ctx.set_materialize_grads(False)

    backward = staticmethod(_Differentiable.backward)


def _transformed(
    operation: Operation, options: tuple[Any, ...], wanted: list[str], arrays: Sequence[Any], scalars: Sequence[Any]
) -> Results:
    options = operation.training_options(options)
    gradient = Gradient(operation, _types(operation, arrays), options, wanted)
    return _Transformable.apply(Call(operation=operation, options=options, scalars=scalars, gradient=gradient), *arrays)


def _as_tuple(output: Any) -> tuple[Any, ...]:
    return output if isinstance(output, tuple) else (output,)


def _wanted(operation: Operation, arrays: Sequence[Any]) -> list[str]:
    named = zip(operation.array_names, arrays) if torch.is_grad_enabled() else ()
    return [name for name, x in named if isinstance(x, torch.Tensor) and _requires_grad(x)]


def _requires_grad(x: Any) -> bool:
    """A transform's wrapper does not say if the tensor inside it does."""
    functorch = torch._C._functorch
    while not x.requires_grad and functorch.is_functorch_wrapped_tensor(x):
        x = functorch.get_unwrapped(x)
    return x.requires_grad


def _types(operation: Operation, arrays: Sequence[Any]) -> list[Typed | None]:
    given = {name: x for name, x in zip(operation.array_names, arrays) if x is not None}
    for name, x in given.items():
        if not hasattr(x, "shape"):
            raise not_an_array(name, x)
        if not isinstance(x, torch.Tensor):
            raise LaunchError(f"`{name}` must be a PyTorch tensor too, since autograd keeps the arrays of this call")
    types = types_of(given)
    return [Typed(name, *types[name]) if name in types else None for name in operation.array_names]


def _autocast_dtype(place: str) -> Any:
    return torch.get_autocast_dtype(place) if torch.is_autocast_enabled(place) else None


def _casts(operation: Operation, arrays: Sequence[Any]) -> dict[int, Any]:
    """The dtype that autocast gives each array that it changes. As in PyTorch, a call with `out` is left alone."""
    call, found = operation.named(arrays, ()), {}
    rule = operation.autocast_of(call) if getattr(call, "out", None) is None else None
    for name in rule.arrays if rule else ():
        if rule and _is_castable(x := getattr(call, name)) and (key := _AUTOCAST_KEYS.get(x.device.type)):
            lower, model = _autocast_dtype(x.device.type), vars(call).get(rule.to, False)
            dtype = torch.float32 if rule.to == "f32" else model.dtype if _is_castable(model) else lower
            if lower and dtype is not x.dtype and _is_autocast(rule.like, key):
                found[operation.array_names.index(name)] = dtype
    return found


def _is_castable(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.dtype in (torch.float32, torch.float16, torch.bfloat16)


@cache
def _is_autocast(like: str, key: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(like, key)


def _cast(values: Sequence[Any], casts: dict[int, Any]) -> tuple[Any, ...]:
    return tuple(x.to(casts[at]) if at in casts else x for at, x in enumerate(values))
