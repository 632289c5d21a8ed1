"""The library's operations in JAX: as custom calls, with rules for `grad` and `vmap`. Imported only once JAX is."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

from tilewright.lang.errors import LaunchError
from tilewright.library.common.gradients import Framework, Gradient
from tilewright.library.common.operands import Typed
from tilewright.library.common.operations import Operation, Results, Route
from tilewright.runtime.calls.fast_paths import MISS
from tilewright.runtime.frameworks import jax_calls
from tilewright.runtime.frameworks.arrays import ArrayInfo
from tilewright.runtime.frameworks.jax_calls import CustomCall, Programs, jax

_PROGRAMS = Programs()
_JAX = Framework(
    cast=lambda x, dtype: x.astype(dtype.numpy),
    broadcast_to=jax.numpy.broadcast_to,
    zeros_like=jax.numpy.zeros_like,
    is_column_major=lambda x: False,
    is_deterministic=lambda: False,
)


def route(operation: Operation, arrays: Sequence[Any], options: tuple[Any, ...], scalars: Sequence[Any]) -> Route:
    given = {name: x for name, x in zip(operation.array_names, arrays) if x is not None}
    values = [*given.values(), *scalars]
    is_required = jax_calls.is_required(values)
    device = jax_calls.device_for(values, is_required)
    if traced := [name for name, x in zip(operation.options, options) if isinstance(x, jax.Array)]:
        raise LaunchError(f"`{traced[0]}` decides which kernels run, so it takes a Python value, not one of JAX")
    if not is_required and (device is None or jax_calls.would_narrow(values)):
        return _borrowing(operation, options)
    written = [name for name in given if name in (*operation.written, "out")]
    operands = jax_calls.values_of(given, written)
    form = operation, options, device, *given, *map(jax_calls.form_of, given.values())
    program = _PROGRAMS.get(form, scalars, is_required, lambda: _Program(operation, operands, options, scalars, device))
    if program is None:
        return _borrowing(operation, options)

    def run(arrays: Sequence[Any], scalars: Sequence[Any]) -> Any:
        results, changed = program.function([*operands.values()], [x for x in scalars if isinstance(x, jax.Array)])
        for name, value in zip(written, changed):
            given[name][...] = value
        return (given["out"], *results[1:]) if "out" in given else results

    return Route(run)


def _borrowing(operation: Operation, options: tuple[Any, ...]) -> Route:
    """For an eager call that cannot go through XLA or gains nothing by it, as on the CPU."""
    return Route(lambda arrays, scalars: operation.apply(arrays, options, tuple(map(jax_calls.on_host, scalars)), True))


class _Program:
    """`function` takes the arrays that are present and JAX's own scalars.

    It returns the results, and the new value of each array that is written.
    """

    def __init__(
        self,
        operation: Operation,
        arrays: dict[str, Any],
        options: tuple[Any, ...],
        scalars: Sequence[Any],
        device: int | None,
    ) -> None:
        self._operation, self._options, self._infos = operation, options, jax_calls.infos_of(arrays, device)
        self._numbers = [MISS if isinstance(x, jax.Array) else x for x in scalars]
        infos = self._spread(list(self._infos.values()))
        self._custom = CustomCall(
            (operation.name, options),
            lambda device: operation.planned([x and x._replace(device=device) for x in infos], options),
            device,
            dict(zip(operation.scalars, scalars)),
        )
        mappable = jax.custom_batching.custom_vmap(self._launch)
        mappable.def_vmap(self._batched)
        differentiable = jax.custom_vjp(lambda arrays, scalars: mappable(arrays, scalars))
        differentiable.defvjp(self._forward, self._backward, symbolic_zeros=True)
        self.function: Callable[..., Any] = jax_calls.jitted(
            lambda *both: differentiable(*jax_calls.varying_like(both, both))
        )

    def _spread(self, present: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(map(dict(zip(self._infos, present)).get, self._operation.array_names))

    def _all_scalars(self, traced: Sequence[Any]) -> tuple[Any, ...]:
        rest = iter(traced)
        return tuple(next(rest) if x is MISS else x for x in self._numbers)

    def _present(self, results: Results) -> Results:
        return tuple(x if isinstance(own, ArrayInfo) else None for x, own in zip(results, self._custom.planned.results))

    def _launch(self, arrays: Sequence[Any], scalars: Sequence[Any]) -> tuple[Results, list[Any]]:
        found = iter(self._custom(arrays, scalars))
        return tuple(next(found) if isinstance(x, ArrayInfo) else None for x in self._custom.planned.results), [*found]

    def _batched(self, size: int, are_mapped: Any, arrays: Sequence[Any], scalars: Sequence[Any]) -> tuple[Any, Any]:
        operation, changes = self._operation, None
        call = operation.named(self._spread(arrays), self._options, self._all_scalars(scalars))
        if not (any(are_mapped[1]) or self._custom.planned.written):
            changes = operation.batched(
                call, [name for name, is_mapped in zip(self._infos, are_mapped[0]) if is_mapped]
            )
        if changes is None:
            axes = jax.tree.map(lambda is_mapped: 0 if is_mapped else None, tuple(are_mapped))
            found = jax.vmap(self._launch, axes, axis_size=size)(arrays, scalars)
        else:
            results = self._present(operation.again(call, **changes))
            found = tuple(None if x is None else operation.unbatched(call, x) for x in results), []
        return found, jax.tree.map(lambda _: True, found)

    def _gradient(self, wanted: Collection[str]) -> Gradient:
        """It saves the same arrays whatever is `wanted`, and XLA drops those that are not read."""
        operation = self._operation
        types = self._spread([Typed(name, *info[:2]) for name, info in self._infos.items()])
        return Gradient(operation, types, operation.training_options(self._options), wanted, operation.differentiable)

    def _forward(self, primals: Sequence[Any], traced: Sequence[Any]) -> tuple[Any, Any]:
        """JAX 0.10 pairs the residuals of one trace of this with the tree of the latest, so all trees must be alike.

        What is wanted therefore travels as the extent of an empty array, one bit for each operand.
        """
        operation, arrays = self._operation, self._spread([x.value for x in primals])
        if any(x.perturbed and jax.numpy.issubdtype(x.value.dtype, jax.numpy.floating) for x in traced):
            raise LaunchError(f"{operation.name} has no gradient for a scalar; apply `jax.lax.stop_gradient` to it")
        infos, scalars = self._infos.values(), [x.value for x in traced]
        bits = sum(1 << at for at, (info, x) in enumerate(zip(infos, primals)) if x.perturbed and info.dtype.is_float)
        gradient = self._gradient(self._named_by(bits))
        results = operation.apply(arrays, operation.training_options(self._options), self._all_scalars(scalars))
        return (self._present(results), []), (jax.numpy.zeros((0, bits)), gradient.to_save(arrays, results), scalars)

    def _named_by(self, bits: int) -> list[str]:
        return [name for at, name in enumerate(self._infos) if bits >> at & 1]

    def _backward(self, residuals: Any, cotangents: Any) -> tuple[Any, Any]:
        marker, saved, scalars = residuals
        grads = tuple(None if isinstance(x, jax.custom_derivatives.SymbolicZero) else x for x in cotangents[0])
        gradient = self._gradient(self._named_by(marker.shape[-1]))
        found = dict(
            zip(self._operation.array_names, gradient.backward(saved, self._all_scalars(scalars), grads, _JAX))
        )
        return [found[name] for name in self._infos], [None] * len(scalars)
