"""The stand-in for the driver, with real builds, and with the emulator to run the instrumented ones."""

from dataclasses import replace

import backends
import fake_cuda
import numpy as np

from tilewright.runtime.builds.build import Build


def install(monkeypatch, **features):
    """An instrumented launch takes 5% longer. Only the first of its repeats is emulated."""
    really_compile, fake, emulated = Build._read_or_compile, fake_cuda.install(monkeypatch, **features), []

    def compiled(build):
        binary = really_compile(build)
        fake.builds[binary.code] = build
        return binary

    def run(launch):
        plan, lowered = launch.plan, launch.build.lowered
        if not lowered.probes and not lowered.marks_sectors:
            fake.simulate(launch)
        elif not any(plan is done for done in emulated):
            emulated.append(plan)
            addresses = {name: x for name, x in plan.scalars.items() if backends.is_address(name)}
            start, data = max((start, data) for start, data in fake.memory.items() if start <= min(addresses.values()))
            offsets = {name: x - np.uint64(start) for name, x in addresses.items()}
            arrays = {name: _view(memory) for name, memory in plan.tensors.items()}
            backends.emulate(replace(plan, scalars=plan.scalars | offsets), lowered, arrays, data)

    monkeypatch.setattr(Build, "_read_or_compile", compiled)
    fake.on_launch, fake.milliseconds_of = run, lambda launch: 1.05 if launch.build.lowered.probes else 1.0
    return fake


def _view(memory):
    if memory.is_empty:
        return np.zeros(memory.shape, memory.dtype.numpy)
    return fake_cuda.view_at(memory.address, memory.dtype.numpy, memory.shape, memory.strides)
