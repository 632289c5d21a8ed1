"""A call of a kernel with JAX's arrays, eager or traced. This module is imported only once JAX is."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tilewright.lang.errors import LaunchError
from tilewright.runtime.calls.arguments import Call
from tilewright.runtime.calls.fast_paths import value_key
from tilewright.runtime.calls.launch_plans import LaunchPlan, Scalar, Step
from tilewright.runtime.calls.planned_calls import PlannedCall
from tilewright.runtime.calls.plans import Plan, planning_names
from tilewright.runtime.frameworks import jax_calls
from tilewright.runtime.frameworks.jax_calls import CustomCall, Programs, jax
from tilewright.runtime.frameworks.jax_gradients import Differentiable

if TYPE_CHECKING:
    from tilewright.runtime.calls.launchers import Launcher

_PROGRAMS = Programs()


def call(kernel: Launcher, values: Mapping[str, Any]) -> Any:
    """`values` are the arguments by name. Some eager calls borrow their arrays instead of going through XLA.

    One on the CPU gains nothing by XLA, and one whose kernel prints or asserts must wait for it.
    """
    header, given = kernel.header, list(values.values())
    arrays = {name: x for name, x in values.items() if name in header.tensors and x is not None}
    scalars = {name: x for name, x in values.items() if name in header.scalars}
    is_required = jax_calls.is_required(given)
    device = jax_calls.device_for(given, is_required)
    if not is_required and (device is None or jax_calls.would_narrow(given)):
        return _borrowing(kernel, values, scalars)
    others = {name: x for name, x in values.items() if name not in header.tensors and name not in scalars}
    if traced := [name for name, x in others.items() if isinstance(x, jax.Array)]:
        raise _needed_early(traced[0])
    written = [name for name in arrays if name in header.written]
    operands = jax_calls.values_of(arrays, written)
    form = kernel, kernel.tunings, device, *arrays, *scalars, *others, *map(jax_calls.form_of, arrays.values())
    program = _PROGRAMS.get(
        (*form, *map(value_key, others.values())),
        list(scalars.values()),
        is_required,
        lambda: _Program(kernel, operands, scalars, others, device),
    )
    if program is None or (program.reports and not is_required):
        return _borrowing(kernel, values, scalars)
    found = program.function(operands, [x for x in scalars.values() if isinstance(x, jax.Array)])
    for name in written:
        arrays[name][...] = found[name]
    results = [arrays[name] if name in arrays else found[name] for name in header.results]
    return results[0] if len(results) == 1 else tuple(results) or None


def _borrowing(kernel: Launcher, values: Mapping[str, Any], scalars: Mapping[str, Any]) -> Any:
    return kernel.launch_directly((), {**values, **{name: jax_calls.on_host(x) for name, x in scalars.items()}})


class _Program:
    """`function` takes the arrays by name and JAX's own scalars, and returns by name all that the kernel writes."""

    def __init__(
        self,
        kernel: Launcher,
        arrays: Mapping[str, Any],
        scalars: Mapping[str, Any],
        others: Mapping[str, Any],
        device: int | None,
    ) -> None:
        traced = [name for name, x in scalars.items() if isinstance(x, jax.Array)]
        numbers = {name: x for name, x in scalars.items() if name not in traced}
        kernel.header.check_complete((*arrays, *scalars))
        self._kernel, self._infos = kernel, jax_calls.infos_of(arrays, device)
        self._call = Call(dict.fromkeys(arrays), scalars=numbers | dict.fromkeys(traced, 1))
        for name, value in others.items():
            kernel.header.add_value(self._call, name, value)
        self._arguments = {**numbers, **others, **{name: Scalar(at) for at, name in enumerate(traced)}}
        plan = self._plan(device, traced)
        is_launched = device is not None and not plan.is_empty
        self.reports = is_launched and bool(plan.build(assemble=True).binary.interface.sites)
        self._fills = {x: plan.fills[x] for x in plan.results if x in plan.fills}
        self._shapes = {name: plan.tensors[name][:2] for name in self._fills}
        identity = kernel.identity, {name: value_key(x) for name, x in self._arguments.items()}
        self._custom = CustomCall(identity, self._planned, device, {name: scalars[name] for name in traced})
        self._traced, call = traced, replace(self._call, values=dict.fromkeys((*arrays, *scalars)), tensors=self._infos)
        run = Differentiable(kernel, call, {**numbers, **others}, self._run)
        self.function: Callable[..., Any] = jax_calls.jitted(lambda arrays, own: run(arrays | dict(zip(traced, own))))

    def _plan(self, device: int | None, traced: Sequence[str] = ()) -> Plan:
        tensors = {name: info._replace(device=device) for name, info in self._infos.items()}
        try:
            plan = self._kernel.plan_for(replace(self._call, tensors=tensors))
        except LaunchError as error:
            for name in traced:
                error.add_note(f"`{name}` is traced by JAX, and was taken as 1; if a size depends on it, pass a number")
            raise
        needed = planning_names(plan.program) | self._kernel.header.signature_scalars
        if early := [name for name in traced if name in needed]:
            raise _needed_early(early[0])
        return plan

    def _planned(self, device: int | None) -> PlannedCall:
        """A result that is filled first is an operand, which XLA fills and the kernel then writes in place."""
        plan, launches = self._plan(device), LaunchPlan(device)
        given = dict.fromkeys((*self._infos, *self._fills))
        arrays = {name: launches.add(plan.tensors[name]) for name in given}
        self._new = [name for name in plan.results if name not in given]
        new = {name: launches.add(plan.tensors[name]) for name in self._new}
        launches.steps.append(Step(self._kernel, {**arrays, **new, **self._arguments}))
        return PlannedCall(launches, arrays, list(new.values()), plan.written & given.keys())

    def _run(self, operands: Mapping[str, Any]) -> dict[str, Any]:
        planned, arrays, scalars = self._custom.planned, dict(operands), [operands[name] for name in self._traced]
        for name, (dtype, shape) in self._shapes.items():
            arrays[name] = jax.numpy.full(shape, self._fills[name], jax_calls.checked_dtype(dtype))
        found = self._custom([arrays[name] for name in planned.arrays], scalars)
        return dict(zip([*self._new, *(name for name in planned.arrays if name in planned.written)], found))


def _needed_early(name: str) -> LaunchError:
    return LaunchError(
        f"`{name}` is JAX's, and the kernel's shapes, grid or requirements depend on it; pass a Python number, as by "
        "`static_argnames`"
    )
