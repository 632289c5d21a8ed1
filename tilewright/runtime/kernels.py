"""A kernel as a Python callable."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, TypeVar

import tilewright.simulator as simulator
from tilewright.lang.codes import Code
from tilewright.lang.errors import CompileError, LaunchError
from tilewright.lang.interrupts import import_whole
from tilewright.runtime.bounded_cache import BoundedCache
from tilewright.runtime.builds.build import Build, KernelInstance, warn
from tilewright.runtime.calls.arguments import Call, Header
from tilewright.runtime.calls.fast_paths import MISS
from tilewright.runtime.calls.launchers import Launcher
from tilewright.runtime.calls.plans import Plan, make_plan, planning_names
from tilewright.runtime.devices import vendors
from tilewright.runtime.devices.cuda.driver import CudaDevice
from tilewright.runtime.devices.gpu.device import Device
from tilewright.runtime.devices.gpu.launch import GpuLaunch
from tilewright.runtime.devices.gpu.streams import current_streams
from tilewright.runtime.devices.launching import new_launch
from tilewright.runtime.devices.simulation import run_simulated
from tilewright.runtime.frameworks.arrays import host_view
from tilewright.runtime.settings import CPU, Settings
from tilewright.runtime.tuning.candidates import checked_candidates
from tilewright.runtime.tuning.reports import Tuning, format_candidate
from tilewright.runtime.tuning.winners import Case, Winners
from tilewright.semantic.checker import instantiate
from tilewright.semantic.checker.modules import KernelDefinition
from tilewright.semantic.checker.signature import Binding
from tilewright.semantic.ir.program import Program
from tilewright.targets import Target, compatibility
from tilewright.targets.ascend import ASCEND

if TYPE_CHECKING:
    from tilewright.runtime.profiling.profiles import Profile

_NOMINAL_SMS = 840
"""The SM count assumed when building from host arrays. Every cluster size divides it."""
_Made = TypeVar("_Made")


class Kernel(Launcher):
    """A callable kernel. Pass arguments as usual, and result buffers and compile-time parameters by name.

    It runs where its tensors live. One result is returned bare, and several as a tuple.
    """

    def __init__(self, definition: KernelDefinition, sources: str, settings: Settings, texts: str = "") -> None:
        """`sources` is a digest of the files' names and texts. `texts` omits the names, and keys the tuning results."""
        super().__init__(Header(definition), (sources, settings))
        self.span, self.__doc__, self.settings = definition.span, definition.doc, settings
        self.definition, self._sources, self._texts = definition, sources, texts
        self._instances: BoundedCache[Hashable, KernelInstance] = BoundedCache(256)
        self.candidates, self._winners = definition.candidates, Winners(self.name, texts or sources)

    @cached_property
    def _host(self) -> Any:
        """The CPU launcher. It is imported on first use, since a program that only uses the GPU never needs it."""
        return import_whole("tilewright.runtime.devices.cpu.launch").HostLauncher()

    def for_target(self, target: str) -> Kernel:
        """The same kernel, as if its file had been loaded for another target."""
        return Kernel(self.definition, self._sources, Settings.of(target, self.settings.options), self._texts)

    def simulate(self, /, *arguments: Any, **named: Any) -> Any:
        """Runs on the CPU, with every check on. Tensors on a GPU are copied there and back."""
        if (results := self._borrowing(self.simulate, arguments, named)) is not MISS:
            return results
        return self.run_on_host(self.header.classify(arguments, named), checks=True)

    def simulate_as_written(self, /, *arguments: Any, **named: Any) -> Any:
        """Like `simulate`, but runs the source itself, with none of the compiler's rewrites."""
        if (results := self._borrowing(self.simulate_as_written, arguments, named)) is not MISS:
            return results
        return self.run_on_host(self.header.classify(arguments, named), checks=True, as_written=True)

    def build(self, /, *arguments: Any, **named: Any) -> Build:
        """Compiles without running: for the arguments if there are any, else for aligned, row-major tensors."""
        if (made := self._borrowing(self.build, arguments, named)) is not MISS:
            return made
        call = self.header.classify(arguments, named, complete=False)
        if call.device is None:
            return self.settings.on_host(partial(self._build_for, call))
        return self._build_for(call, self.settings.host_target(call.device))

    def _build_for(self, call: Call, target: Target) -> Build:
        is_complete = bool(call.tensors) and call.values.keys() >= set(self.header.required)
        if self.settings.target == CPU:
            specialization = self.plan(call, target, self._host.cores()).specialization if is_complete else None
            instance = self.instance(self.header.bind(call, sample=not is_complete), target)
            build = self._host.build(instance, specialization)
            _ = build.plan  # Report the program's errors now, rather than when an attribute is read.
            return build
        if self.settings.target == ASCEND.name:
            import_whole("tilewright.runtime.builds.ascend").check_strides(call.tensors)
            target = ASCEND
            if is_complete:  # Planning checks the arguments.
                self.plan(call, target, _NOMINAL_SMS)
        elif is_complete:
            num_sms = _NOMINAL_SMS if call.device is None else vendors.device(call.device).num_sms
            return self._tuned(call, lambda call: self.plan(call, target, num_sms).build())
        build = self.instance(self.header.bind(call, sample=not is_complete), target).build()
        build.checked()  # Report the program's errors now, rather than when an attribute is read.
        return build

    def tune(
        self, /, *arguments: Any, candidates: Iterable[Mapping[str, object]] | None = None, **named: Any
    ) -> Tuning:
        """Times the candidates on copies of the tensors, and stores the fastest for calls like this one.

        `candidates` take the place of the kernel's `tune` lines. A parameter that is passed keeps its value.
        """
        if (tuning := self._borrowing(partial(self.tune, candidates=candidates), arguments, named)) is not MISS:
            return tuning
        call = self.header.classify(arguments, named)
        listed = checked_candidates(self.definition, self.candidates if candidates is None else candidates, call)
        device = self._gpu_for(call, "tuning times")
        plan = partial(self.plan, target=self.settings.target_on(device), num_sms=device.num_sms)
        case = self._case(call, device)
        # The tuner's process and thread modules are slow to import, and most programs never tune.
        tuner = import_whole("tilewright.runtime.tuning.tuner").Tuner(self.name, self.header, device, plan)
        times = tuner.run(call, listed)
        path = self._winners.put(case, *times[0])
        self._forget_launches()
        return Tuning(times, tuner.dropped, path)

    def profile(self, /, *arguments: Any, **named: Any) -> Profile:
        """Runs on copies of the tensors with the clock read throughout, and reports where each role's time goes."""
        if (found := self._borrowing(self.profile, arguments, named)) is not MISS:
            return found
        call = self.header.classify(arguments, named)
        device = self._gpu_for(call, "profiling needs to run")
        if not isinstance(device, CudaDevice):
            raise LaunchError(f"profiling needs an NVIDIA GPU, and this is {device}; `tile bench` times a kernel there")
        plan = partial(self.plan, target=self.settings.target_on(device), num_sms=device.num_sms)

        def prepared(call: Call) -> tuple[Call, Plan]:
            (planned := plan(call)).build(assemble=True)
            return call, planned

        profiling = import_whole("tilewright.runtime.profiling.profiles")
        return profiling.take_profile(self.header, device, *self._tuned(call, prepared))

    def num_sms_for(self, program: Program, device: int | None) -> int:
        """What `num_sms()` is in a call."""
        return self._host.num_sms_for(program) if device is None else vendors.device(device).num_sms

    def _gpu_for(self, call: Call, purpose: str) -> Device:
        if call.device is None:
            why = "its tensors are on the CPU" if call.tensors else "it has no tensor there; pass a result's buffer"
            why = why if vendors.chip_of(None) else "there is none here"
            raise LaunchError(f"{purpose} `{self.name}` on a GPU, and {why}")
        return vendors.device(call.device)

    def torch_op(
        self, name: str | None = None, /, *, backward: Callable[..., Any] | None = None, **statics: object
    ) -> Any:
        """The kernel as a `torch.library` custom op, with these compile-time parameters.

        `backward(grad, result, *arguments)` returns a gradient, or None, for each tensor argument.
        """
        make_op = import_whole("tilewright.runtime.frameworks.torch_ops").make_op
        return make_op(self, self.definition, (self._sources, self.settings), name, backward, statics)

    def _case(self, call: Call, device: Device) -> Case:
        inputs = {name: memory for name, memory in call.tensors.items() if name not in self.header.results}
        pinned = {name for candidate in self.candidates for name in candidate if name in call.statics}
        target = self.settings.host_target(device.number).name
        return Case.of(device.name, target, self.header.bind(call, sample=True), inputs, pinned)

    def _tuned(self, call: Call, make: Callable[[Call], _Made]) -> _Made:
        """Applies `make` to the call, adding the tuned parameters if there are any and the call passes none of them."""
        if call.device is None or not self._winners:
            return make(call)
        winner = self._winners.get(case := self._case(call, device := vendors.device(call.device)))
        if not winner and self.settings.target is None and (former := compatibility.FORMER_TARGETS.get(device.chip)):
            winner = self._winners.get(replace(case, target=former))
        if not winner or not call.statics.keys().isdisjoint(winner):
            return make(call)
        try:
            return make(call.with_statics(winner))
        except (CompileError, LaunchError) as error:
            reason = str(error).partition("\n")[0]
        made = make(call)
        warn(
            f"`{self.name}` was tuned to {format_candidate(winner)}, and this call uses the defaults instead: {reason}"
        )
        return made

    def instance(self, binding: Binding, target: Target, show_notes: bool = True) -> KernelInstance:
        if found := self._instances.get((binding.key, target.name)):
            return found
        program = instantiate(self.definition, binding, target)
        for note in program.notes if show_notes else ():
            print(note, file=sys.stderr)
        instance = KernelInstance(program, self.settings.options, (self._sources, self.name, binding.key))
        return self._instances.add((binding.key, target.name), instance)

    def run_on_host(self, call: Call, checks: bool, trace: list[dict] | None = None, as_written: bool = False) -> Any:
        """Runs as native code, or in the simulator if `checks` is set or the kernel uses GPU-only instructions."""
        if not checks and (launch := self._host.prepare(call, partial(self._plan_on_host, call))):
            call.mark_written(self.header.written)
            return launch.run(call)
        return self.settings.on_host(partial(self._simulate_for, call, checks, trace, as_written), call.device)

    def _plan_on_host(self, call: Call, num_sms: int) -> Plan:
        return self.settings.on_host(lambda target: self.plan(call, target, num_sms), call.device)

    def _simulate_for(
        self, call: Call, checks: bool, trace: list[dict] | None, as_written: bool, target: Target
    ) -> Any:
        planned = self.plan(call, target, simulator.NUM_SMS)
        if call.device is not None:  # Two libraries may share memory, and it is copied through only one of them.
            for stream in current_streams(device := vendors.device(call.device), call.libraries.values()):
                device.wait(stream)
        call.mark_written(planned.written)
        return run_simulated(planned, call, checks, trace, as_written)

    def plan(self, call: Call, target: Target, num_sms: int) -> Plan:
        binding = self.header.bind(call)
        try:
            instance = self.instance(binding, target)
        except CompileError as error:
            if all(found.code is Code.REQUIRE for found in error.diagnostics):
                raise LaunchError(str(error)) from None
            raise
        return make_plan(instance, call, binding.dimensions, num_sms)

    def _run_on_cpu(self, call: Call) -> Any:
        return self.run_on_host(call, checks=False)

    def _plan_on_cpu(self, call: Call) -> Plan:
        return self._plan_on_host(call, self._host.cores())

    def _launch_on_cpu(self, call: Call, simulated: bool) -> Callable[..., None]:
        launch = not simulated and self._host.new_launch(call, partial(self._plan_on_host, call))
        return launch.at if launch else partial(self._simulate_at, call, simulated)

    def _simulate_at(self, call: Call, checks: bool, owner: object, *values: Any) -> None:
        views = zip(call.tensors.items(), values)
        named: dict[str, Any] = {
            name: host_view(view._replace(address=address), owner) for (name, view), address in views
        }
        named |= call.scalars | dict(zip((x for x in call.values if x in call.scalars), values[len(named) :]))
        self.run_on_host(self.header.classify((), named | call.statics | call.dimensions), checks=checks)

    def _prepare(self, device: Device, call: Call) -> GpuLaunch:
        return self._tuned(call, partial(self._prepare_as_given, device))

    def _prepare_as_given(self, device: Device, call: Call) -> GpuLaunch:
        plan = self.plan(call, self.settings.target_on(device), device.num_sms)
        self._free_scalars -= planning_names(plan.program)
        return new_launch(plan, device, call)
