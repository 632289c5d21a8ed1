"""Profiles one call on a GPU: a survey that counts each warp's samples, and then launches that have room for them."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from math import prod

from tilewright.lang.errors import LaunchError
from tilewright.lowering.pipeline import Lowered
from tilewright.lowering.probes.plan import Activity, SourceLine, Tactics
from tilewright.runtime.builds.build import Build
from tilewright.runtime.calls.arguments import Call, Header
from tilewright.runtime.calls.plans import Plan
from tilewright.runtime.devices.cuda import peaks
from tilewright.runtime.devices.cuda.driver import CudaDevice
from tilewright.runtime.devices.cuda.launch import CudaLaunch
from tilewright.runtime.devices.gpu.streams import current_streams
from tilewright.runtime.frameworks.arrays import DeviceLibrary
from tilewright.runtime.profiling.builds import footprint_build, instrumented_build
from tilewright.runtime.profiling.footprint import Marks
from tilewright.runtime.profiling.instructions import interval_costs
from tilewright.runtime.profiling.recording import Gpu, Recording, Track
from tilewright.runtime.profiling.samples import Samples, Selection
from tilewright.runtime.profiling.totals import of_launch
from tilewright.runtime.tuning.scratch import Scratch
from tilewright.runtime.tuning.timing import FLUSH_BYTES, device_seconds
from tilewright.semantic.ir import ops

BUFFER_BYTES = 64 << 20
_LEAST_BYTES, _DRAM_SHARE = 8 << 20, 0.015
"""Beyond that many bytes, samples may take only this share of DRAM's bandwidth, and so fewer blocks are recorded."""
_ROUNDS, _REPEATS = 3, 5
"""The two builds are timed in turn, so that a drift in the clock frequency affects both."""
_HOISTING_BUDGETS = (64, 16, 0)
_CLOSE = 0.07
_BRIEF, _WORTH_DETAIL = 0.04, 0.02
"""Waits with less than the first share may go untimed, if that takes at least the second off the slowdown."""
_MOST_BLOCKS = 1 << 31
_LONGEST_BLOCK_NS = 10**9


def record(header: Header, device: CudaDevice, call: Call, plan: Plan) -> Recording:
    name = plan.program.name
    if plan.is_empty:
        raise LaunchError(f"`{name}` has an empty grid for these arguments, so there is nothing to profile")
    if prod(plan.launched_grid(plan.build().lowered.interface)) > _MOST_BLOCKS:
        raise LaunchError(f"`{name}` has more than {_MOST_BLOCKS:,} blocks; profile it at a smaller size")
    streams = current_streams(device, call.libraries.values())
    with device.current():
        if any(map(device.is_capturing, streams)):
            raise LaunchError(f"`{name}` cannot be profiled while a CUDA graph is being captured")
        for stream in streams:  # The tensors are all copied in the first one's stream.
            device.wait(stream)
        return _Recorder(header, device, call, plan).record()


class _Recorder:
    def __init__(self, header: Header, device: CudaDevice, call: Call, plan: Plan) -> None:
        self._device, self._scratch = device, Scratch(call, plan, device)
        self._call = header.classify((), self._scratch.values)
        allocated = tuple(name for name in plan.allocated if name not in self._call.tensors)  # empty, or `scratch`
        cleared = {name: fill for name, fill in plan.fills.items() if name in plan.scratch}
        self._plan = replace(plan, tensors=plan.tensors | self._call.tensors, allocated=allocated, fills=cleared)
        self._fills = {name: fill for name, fill in plan.fills.items() if name not in allocated}
        self._real = plan.build()
        self._grid = plan.launched_grid(self._real.binary.interface)
        self._flush = self._scratch.allocate(FLUSH_BYTES)

    def record(self) -> Recording:
        """Tries one set of tactics after another, until an instrumented build takes about as long as the real one."""
        real, plans = self._launcher(self._plan, reports=True), []
        tried: dict[Tactics, Recording] = {}

        def best() -> Tactics:
            return min(tried, key=lambda tactics: abs(tried[tactics].slowdown) + _WORTH_DETAIL * bool(tactics.untimed))

        def candidates() -> Iterator[tuple[Tactics, Build]]:
            for tactics in map(Tactics, _HOISTING_BUDGETS):
                if (build := instrumented_build(self._real, tactics)).lowered.probes in plans:
                    continue
                plans.append(build.lowered.probes)
                yield tactics, build
                if self._resident_blocks(build) < self._resident_blocks(self._real):
                    held = replace(tactics, blocks_per_sm=self._blocks_per_sm)
                    yield held, instrumented_build(self._real, held)
            if tried and (untimed := _brief_waits(tried[best()])):
                coarse = replace(best(), untimed=untimed)
                yield coarse, instrumented_build(self._real, coarse)

        for tactics, build in candidates():
            if not self._plan.program.resident or self._resident_blocks(build) == prod(self._grid):
                tried[tactics] = self._record(build, real)
                if abs(tried[tactics].slowdown) <= _CLOSE:
                    break
        if not tried:
            raise LaunchError(f"with the probes, the blocks of `{self._plan.program.name}` cannot all be resident")
        found = tried[best()]
        note = f"to make the probes cheaper, waits of under {_BRIEF:.0%} on a line count as work"
        return replace(found, side_effects=found.side_effects + [note] * bool(best().untimed))

    def _record(self, build: Build, real: Callable[[], object]) -> Recording:
        sizes = prod(self._grid), build.lowered.roles.warps
        run, read = self._instrumented(build, Selection.within(BUFFER_BYTES, *sizes, 0))
        self._time(run, 2)
        survey = read()
        if (survey.end_ns - survey.start_ns).max() > _LONGEST_BLOCK_NS:
            message = "runs for over a second, which the probes' clocks cannot time; profile it at a smaller size"
            raise LaunchError(f"a block of `{self._plan.program.name}` {message}")
        most, longest = int(survey.wanted.max()), int(survey.blocks[survey.cycles.argmax()])
        spare = _DRAM_SHARE * peaks.bytes_per_second(self._device) * survey.end_ns.max() / 1e9
        preferred = max(_LEAST_BYTES, int(spare)) if spare else BUFFER_BYTES
        # Blocks that spin, or that share out their work, take another number of samples in each launch.
        run, read = self._instrumented(
            build, Selection.within(BUFFER_BYTES, *sizes, most + most // 4, longest, preferred)
        )
        times: tuple[list[float], list[float]] = [], []
        for _ in range(_ROUNDS):
            for each, seconds in zip((real, run), times):
                seconds += self._time(each, _REPEATS)
        return self._described(build, survey, read(), *times)

    @cached_property
    def _blocks_per_sm(self) -> int:
        return -(-self._resident_blocks(self._real) // self._device.num_sms)

    @cached_property
    def _dram_bytes(self) -> int:
        marks, stream = Marks(self._call, self._plan), self._scratch.stream
        buffer, address = self._scratch.allocate(marks.size_bytes)
        build = footprint_build(self._real, self._blocks_per_sm * self._plan.program.resident)
        scalars = self._plan.scalars | marks.parameters(address)
        run = self._launcher(replace(self._plan, instance=build.instance, scalars=scalars))
        self._reset()
        self._device.call("cuMemsetD8Async", address, 0, marks.size_bytes, stream)
        run()
        self._device.wait(stream)
        found = marks.marked_bytes(self._device, address)
        del buffer
        return found

    def _launcher(self, plan: Plan, reports: bool = False) -> Callable[[], object]:
        """With `reports`, the kernel first runs once as in a call, so that it prints and its assertions raise."""
        launch, call = CudaLaunch(plan, self._device, self._call, private=plan.written), self._call
        run = partial(launch.run, *call.values.values(), *(x.address for x in call.tensors.values()))
        if reports:
            self._reset()
            run()
        launch.reads_log = False
        return run

    def _instrumented(self, build: Build, selection: Selection) -> tuple[Callable[[], object], Callable[[], Samples]]:
        """A function that launches the instrumented build, and one that reads what the last launch recorded."""
        buffer = self._scratch.allocate(selection.size_bytes)
        scalars = self._plan.scalars | selection.parameters(buffer[1])
        run = self._launcher(replace(self._plan, instance=build.instance, scalars=scalars))
        return run, lambda: selection.decode(self._device.read(buffer[1], selection.size_bytes))

    def _reset(self) -> None:
        """Results with `= value` are filled here rather than by the launch, so that only the kernel is timed."""
        self._scratch.reset()
        for name, fill in self._fills.items():
            library = self._call.libraries[name]
            assert isinstance(library, DeviceLibrary)
            library.fill(self._call.values[name], fill)

    def _time(self, run: Callable[[], object], repeats: int) -> list[float]:
        return device_seconds(run, repeats, self._device, self._flush[1], self._scratch.stream, self._reset)

    def _gpu(self) -> Gpu:
        device, lanes = self._device, self._plan.program.target.lanes
        rates = peaks.cycles_per_second(device), peaks.bytes_per_second(device), peaks.tensor_flops_per_cycle(device)
        return Gpu(str(device), device.num_sms, lanes, *rates, peaks.lanes_per_cycle(device.capability))

    def _resident_blocks(self, build: Build) -> int:
        """How many of the grid's blocks can run at once."""
        device, interface = self._device, build.binary.interface
        sizes = interface.threads, interface.shared_bytes, build.lowered.program.cluster
        return min(prod(self._grid), device.resident_blocks(device.function(build.binary), *sizes))

    def _side_effects(self, build: Build) -> Iterator[str]:
        for warning in build.binary.warnings:
            if warning not in self._real.binary.warnings:
                yield f"with the probes, {warning.splitlines()[0].partition(': ')[2]}"
        if (after := self._resident_blocks(build)) != (before := self._resident_blocks(self._real)):
            registers = f"a thread has {build.registers} registers instead of {self._real.registers}"
            yield f"with the probes, {registers}, so {after:,} blocks run at once instead of {before:,}"

    def _described(
        self, build: Build, survey: Samples, samples: Samples, real: list[float], instrumented: list[float]
    ) -> Recording:
        lowered, gpu = build.lowered, self._gpu()
        assert lowered.probes is not None
        program, probes = lowered.program, lowered.probes.probes
        spans = [program.span, *(op.span.in_user_code() for op in program.body.walk())]
        sources, (pairs, _) = {x.source.file: x.source for x in spans}, samples.intervals(program.warps).pairs()
        costs = interval_costs(build.ptx, pairs, sources.values(), gpu.lanes_per_cycle)
        lines = {*(probe.line for probe in probes), *(line for cost in costs.values() for line in cost.lines)}
        return Recording(
            self._real.title,
            gpu,
            self._grid,
            program.blocks_per_sm > 0,
            program.warps,
            _tracks(lowered),
            probes,
            costs,
            {line: sources[line.file].quote(line.number) for line in sorted(lines)},
            self._dram_bytes,
            statistics.median(real),
            statistics.median(instrumented),
            instrumented[-1],
            survey,
            samples,
            list(self._side_effects(build)),
        )


def _brief_waits(recording: Recording) -> tuple[tuple[str, SourceLine, Activity], ...]:
    """The loads and barriers that take the main role little time. ptxas can overlap them once they have no probes."""
    totals = of_launch(recording)
    lines, kinds = totals.lines(totals.main_role).items(), (Activity.LOAD, Activity.BARRIER)
    return tuple((totals.main_role, line, x) for line, shares in lines for x in kinds if 0 < shares.get(x, 0) < _BRIEF)


def _tracks(lowered: Lowered) -> list[Track]:
    """Roles of different `specialize`s that run on the same warp share its track."""
    assert lowered.probes is not None
    names: dict[int, dict[str, None]] = {}
    for op in lowered.program.body.walk():
        for role in op.roles if isinstance(op, ops.Specialize) else ():
            partition = lowered.roles.partitions[role.body]
            for copy, warp in enumerate(partition.span[:: partition.warps]):
                names.setdefault(warp, {})[role.name + f" {copy}" * (partition.copies > 1)] = None
    names.setdefault(0, {lowered.probes.probes[0].role: None})
    return [Track(", ".join(each), warp) for warp, each in names.items()]
