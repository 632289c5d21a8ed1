"""A kernel's backward pass, as calls of the kernels that the compiler writes. It works on any arrays that they take."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from tilewright.lang.errors import CompileError, LaunchError
from tilewright.lang.source import GRADIENT, Source
from tilewright.layouts.shapes import next_power_of_two
from tilewright.lowering.pipeline import Options
from tilewright.runtime.bounded_cache import BoundedCache, MemoCache
from tilewright.runtime.builds.build import COMPILING
from tilewright.runtime.kernels import Kernel
from tilewright.runtime.modules import Module
from tilewright.runtime.settings import Settings
from tilewright.semantic.checker import instantiate
from tilewright.semantic.checker.modules import load_module
from tilewright.semantic.checker.signature import Binding
from tilewright.semantic.gradients import Plan, Request, differentiate
from tilewright.targets import Target

_PLANS: BoundedCache[Hashable, Plan] = BoundedCache(512)
_GRADIENTS: BoundedCache[Hashable, Gradient] = BoundedCache(1024)


def plan_of(kernel: Kernel, binding: Binding, target: Target, request: Request) -> Plan:
    """Raises `CompileError` if the kernel cannot be differentiated."""
    with COMPILING:
        return differentiate(instantiate(kernel.definition, binding, target, keeps_marks=True), request)


def request_for(binding: Binding, wanted: Collection[str], traced: Collection[str] = (), **options: Any) -> Request:
    """The dimensions are rounded up, so that calls of like sizes share their kernels."""
    limits = {name: next_power_of_two(size) for name, size in binding.dimensions.items()}
    return Request(sorted({*wanted}), limits, are_limits=True, unknown=sorted({*traced, *binding.absent}), **options)


def gradient_of(
    kernel: Kernel,
    binding: Binding,
    wanted: Collection[str],
    device: int | None,
    may_save: bool = True,
    traced: Collection[str] = (),
    rewrites: bool = True,
    sizes: Mapping[str, int] | None = None,
) -> Gradient:
    """Only the device will have the `traced` scalars. `sizes` stand in for the call's in choosing among rewrites."""
    dimensions = tuple(binding.dimensions.items())
    options = frozenset(wanted), may_save, frozenset(traced), rewrites, sizes and tuple(sizes.items())
    if (found := _GRADIENTS.get(key := (kernel, binding.key, dimensions, device, options))) is None:
        request = request_for(binding, wanted, traced, may_save=may_save, rewrites=rewrites)
        request = replace(request, sizes=sizes, are_limits=False) if sizes else request
        found = _GRADIENTS.add(key, Gradient(kernel, binding, device, request))
    return found


class Gradient:
    """For calls with one set of dimensions. Its methods are to be called with the framework's autograd off."""

    def __init__(self, kernel: Kernel, binding: Binding, device: int | None, request: Request) -> None:
        self._kernel, self._binding, self._device, self._request = kernel, binding, device, request
        self._target = kernel.settings.host_target(device)
        if device is None and not self._target.is_ampere_or_later:  # Take the target that the forward pass does.
            self._target = kernel.settings.on_host(lambda target: kernel.instance(binding, target).program.target)
        self._variants: dict[Hashable, Plan] = {}
        self.plan = self.plan_for()
        self.results, self.kept = tuple(self.plan.seeds), self.plan.kept
        self.saves, self.has_dots = self.plan.forward is not None, self.plan.has_dots

    def plan_for(self, deterministic: bool = False, given: tuple[str, ...] | None = None) -> Plan:
        if (found := self._variants.get((deterministic, given))) is None:
            may_save = self._request.may_save and given is None
            request = replace(self._request, deterministic=deterministic, given=given, may_save=may_save)
            key = self._kernel.identity, self._binding.key, self._target.name, repr(request)
            try:
                found = _PLANS.get(key) or _PLANS.add(key, plan_of(self._kernel, self._binding, self._target, request))
            except CompileError as error:
                raise LaunchError(str(error)) from None
            self._variants[deterministic, given] = found
        return found

    @cached_property
    def _defaults(self) -> dict[str, Any]:
        program = self._kernel.instance(self._binding, self._target, show_notes=False).program
        defaults = {x.name: x.default for x in program.passed if x.default is not None}
        return (
            defaults | self._binding.dimensions | {self.plan.num_sms: self._kernel.num_sms_for(program, self._device)}
        )

    def _run(self, plan: Plan, name: str, values: Mapping[str, Any], simulated: bool = False) -> dict[str, Any]:
        kernel = _MODULES[self._kernel.name, plan.text, self._kernel.settings.target][name]
        header = kernel.header
        named = {x: values[x] for x in header.dimensions}
        found = (kernel.simulate if simulated else kernel)(*(values[x] for x in header.positional), **named)
        return dict(zip(header.results, found if isinstance(found, tuple) else (found,)))

    def forward(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """The kernel's results, and the tensors that it saves, by name."""
        if self.plan.forward:
            try:
                return self._run(self.plan, self.plan.forward, self._defaults | dict(values))
            except LaunchError as error:
                failure = error
            self._kernel(**values)  # If the call itself is wrong, this error points at the user's line.
            raise failure
        found = self._kernel(**values)
        return dict(zip(self._kernel.header.results, found if isinstance(found, tuple) else (found,)))

    def backward(
        self, values: Mapping[str, Any], grads: Mapping[str, Any], deterministic: bool = False, simulated: bool = False
    ) -> dict[str, Any]:
        """`values` has the kept tensors and the scalars. A gradient that is left out, there or here, is zero."""
        given = tuple(name for name in self.results if grads.get(name) is not None)
        if not given:
            return {}
        plan = self.plan_for(deterministic, None if given == self.results else given)
        known = self._defaults | dict(values) | {seed: grads[name] for name, seed in plan.seeds.items()}
        for name in plan.kernels:
            known |= self._run(plan, name, known, simulated)
        return {name: known[gradient] for name, gradient in plan.gradients.items()}


def _module_of(key: tuple[str, str, str | None]) -> Module:
    name, text, target = key
    checked = load_module(Source.of(text, f"{GRADIENT}{name}>"), lambda dotted, _: None)
    return Module(checked.source.name, checked, Settings.of(target, Options()))


_MODULES: MemoCache[tuple[str, str, str | None], Module] = MemoCache(_module_of, 256)
