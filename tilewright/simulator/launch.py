"""One launch: binds the arguments, runs the blocks, and checks what they leave behind."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from tilewright.lang.diagnostics import Label
from tilewright.lang.errors import SimulationError
from tilewright.lang.records import record
from tilewright.layouts.shapes import show
from tilewright.semantic.ir import numerics, ops
from tilewright.semantic.ir.core import Value
from tilewright.semantic.ir.numerics import Number
from tilewright.semantic.ir.ops.memory import root_buffer
from tilewright.semantic.ir.program import Program
from tilewright.semantic.ir.types import Tensor
from tilewright.simulator import tracing
from tilewright.simulator.agents import Block, Cluster, LaunchState, Running
from tilewright.simulator.checks.clocks import covers
from tilewright.simulator.checks.reports import block_name, label, sim_error, untried_order, with_schedule
from tilewright.simulator.checks.schedules import AgentSchedule, AtomicLog, Triple
from tilewright.simulator.checks.shadow import Shadow
from tilewright.simulator.checks.slicing import slice_accesses
from tilewright.simulator.memory import Memory, Storage
from tilewright.simulator.ops import mma, printing, reductions, sorting, tcgen05, transfers
from tilewright.simulator.ops.asynchronous import barriers_of
from tilewright.simulator.ops.control import check_awaited
from tilewright.simulator.scheduler import run_clusters
from tilewright.simulator.steps import Step, prepare_region, run, to_stored

_HANDLERS = printing, mma, reductions, sorting, tcgen05, transfers
"""Importing these registers their ops."""
Arguments = Mapping[str, np.ndarray | Number]
_DELAY_WORK = 2000
"""Delays end after this much work, on top of a few times that of the first run."""
_WATCHDOG_ITERATIONS = 1000
"""An assertion that fails only after a poll has given up after this many iterations is a watchdog, not an error."""


def simulate(
    program: Program,
    arguments: Arguments,
    dimensions: Mapping[str, int],
    grid: tuple[int, int, int],
    *,
    unwritten: Collection[str] = (),
    checks: bool = True,
    trace: list[dict] | None = None,
    out: Callable[[str], None] = print,
) -> None:
    """Runs the program, updating its arrays in place, or raises `SimulationError`.

    `arguments` has every parameter, results too, and `unwritten` names the tensors that start with no contents. Without
    `checks`, only deadlocks, bounds and assertions are reported. `trace` collects events in the Chrome trace format.
    The arrays, the prints and the trace are those of the first run, though the checks may make more.
    """
    runs = _Runs(program, dimensions, grid, unwritten, checks, prepare_region(program.body))
    initial = _copy_written(program, arguments) if checks and AtomicLog(program).observers else None
    runs.run(runs.launch(AgentSchedule(), out, trace), arguments)
    if initial is not None:
        sliced = _sliced(program, arguments)
        _try_other_orders(replace(runs, program=sliced, steps=prepare_region(sliced.body)), initial)


def _try_other_orders(runs: _Runs, initial: Arguments) -> None:
    log = AtomicLog(runs.program)
    first = runs.launch(AgentSchedule(), log=log)
    runs.run(first, _copy_written(runs.program, initial))
    outlasting: dict[ops.Loop, None] = {}

    def rerun(schedule: AgentSchedule) -> None:
        launch = runs.launch(schedule, delays_end=4 * first.work + _DELAY_WORK)
        try:
            runs.run(launch, _copy_written(runs.program, initial))
        except SimulationError as error:
            if not (schedule.impatient and error.kind == "assert" and launch.most_skipped >= _WATCHDOG_ITERATIONS):
                raise with_schedule(error, schedule, runs.grid, log.has_orders) from None
        if launch.outlasting:
            outlasting[launch.outlasting] = None
        if launch.kept_polling:
            rerun(replace(schedule, impatient=True))

    for schedule in log.other_schedules():
        rerun(schedule)
    for loop in outlasting:
        warnings.warn(untried_order(loop), RuntimeWarning, stacklevel=2)


def check_blocks(
    program: Program,
    arguments: Arguments,
    dimensions: Mapping[str, int],
    grid: Triple,
    unwritten: Collection[str],
    trace: list[dict] | None,
) -> None:
    """Raises the inter-block errors that `simulate` would. It writes no array, and prints and traces only on errors."""
    sliced, copies = _sliced(program, arguments), _copy_written(program, arguments)
    lines, events = list[str](), None if trace is None else list[dict]()
    try:
        simulate(sliced, copies, dimensions, grid, unwritten=unwritten, trace=events, out=lines.append)
    except SimulationError:
        for line in lines:
            print(line)
        if trace is not None:
            trace += events or []
        raise


def _sliced(program: Program, arguments: Arguments) -> Program:
    return slice_accesses(program, {name: _identity(x) for name, x in _written(program, arguments).items()})


def _written(program: Program, arguments: Arguments) -> dict[str, np.ndarray]:
    """The arrays that the program may write, by each of their names."""
    mutable = {x.name: x.value.type.mutable for x in program.parameters if isinstance(x.value.type, Tensor)}
    arrays = {name: np.asarray(arguments[name]) for name in mutable}
    views = {_identity(x) for name, x in arrays.items() if mutable[name]}
    return {name: x for name, x in arrays.items() if _identity(x) in views}


def _copy_written(program: Program, arguments: Arguments) -> Arguments:
    """The same arguments, with copies of the arrays that the program may write."""
    written = _written(program, arguments)
    copies = {_identity(x): x.copy() for x in written.values()}
    return {**arguments, **{name: copies[_identity(x)].view(x.dtype) for name, x in written.items()}}


def _identity(array: np.ndarray) -> Hashable:
    """A key that is equal for two arguments that are the same view."""
    strides = tuple(stride for stride, extent in zip(array.strides, array.shape) if extent > 1)
    return array.__array_interface__["data"][0], array.shape, strides, array.itemsize


@record
class _Runs:
    """What all the runs of one launch have in common."""

    program: Program
    dimensions: Mapping[str, int]
    grid: Triple
    unwritten: Collection[str]
    checks: bool
    steps: Sequence[Step]

    def launch(
        self,
        schedule: AgentSchedule,
        out: Callable[[str], None] = lambda _: None,
        trace: list[dict] | None = None,
        log: AtomicLog | None = None,
        delays_end: int = 0,
    ) -> LaunchState:
        program, aliases = self.program, dict[Value, list[ops.Alias | ops.TmemAlias]]()
        for op in program.body.walk():
            if isinstance(op, (ops.Alias, ops.TmemAlias)):
                aliases.setdefault(root_buffer(op.result), []).append(op)
        scopes = frozenset(op.scope for op in program.body.walk() if isinstance(op, ops.Atomic))
        return LaunchState(program, self.grid, self.checks, out, trace, scopes, aliases, schedule, log, delays_end)

    def run(self, launch: LaunchState, arguments: Arguments) -> None:
        values = _bind(launch, arguments, self.unwritten)
        values.update({value: int(self.dimensions[name]) for name, value in self.program.dimensions.items()})
        _run_blocks(launch, self.steps, values)
        _check_results(self.program, values)
        _forget_accesses(values.values())


def _run_blocks(launch: LaunchState, steps: Sequence[Step], values: dict[Value, Any]) -> None:
    unfinished: dict[Cluster, int] = {}

    def run_block(block: Block) -> Running:
        agent, cluster = block.agent(None, 0), block.cluster
        agent.values = values.copy()
        unfinished.setdefault(cluster, len(cluster.blocks))
        yield from run(steps, agent)
        unfinished[cluster] -= 1
        if not unfinished[cluster]:
            for each in cluster.blocks:
                _retire(each)
            for each in cluster.blocks:
                tracing.name_tracks(each)
            del unfinished[cluster]

    try:
        with np.errstate(all="ignore"):
            run_clusters(launch, ([run_block(block) for block in cluster.blocks] for cluster in _clusters(launch)))
    except SimulationError as error:
        for block in (block for cluster in unfinished for block in cluster.blocks):
            tracing.name_tracks(block)
        raise _first_cause(launch.deferred, error) from None
    if launch.deferred:
        raise launch.deferred


def _first_cause(deferred: SimulationError | None, error: SimulationError) -> SimulationError:
    if deferred is None or error.kind != "race":
        return deferred or error
    if deferred.kind != "barrier":
        return error
    lines = dict.fromkeys([*error.lines, *deferred.lines])
    return SimulationError("race", f"{error}\n\nThe likely cause:\n{deferred}", lines)


def _bind(launch: LaunchState, arguments: Arguments, unwritten: Collection[str]) -> dict[Value, Any]:
    values: dict[Value, Any] = {}
    views: dict[object, list[tuple[str, Value, np.ndarray]]] = {}
    for parameter in launch.program.parameters:
        value, given = parameter.value, arguments[parameter.name]
        if isinstance(value.type, Tensor):
            assert isinstance(given, np.ndarray) and given.dtype == value.dtype.numpy, parameter.name
            views.setdefault(_identity(given), []).append((parameter.name, value, given))
        else:
            number = numerics.to_number(np.asarray(given)) if isinstance(given, (np.ndarray, np.generic)) else given
            values[value] = to_stored(numerics.from_number(number, value.dtype))
    for names in views.values():
        array, blank = names[0][2], all(name in unwritten for name, _, _ in names)
        watched = launch.checks and any(isinstance(x.type, Tensor) and x.type.mutable for _, x, _ in names)
        if watched and blank:
            array[...] = 0  # The run goes on for a while after reading it, and should go the same way each time.
        storage = Storage(Shadow(array.size, not blank) if watched else None, array.itemsize)
        values.update({value: Memory(name, storage, given) for name, value, given in names})
    return values


def _positions(extents: Sequence[int], backwards: bool = False) -> Iterator[Triple]:
    xs, ys, zs = (range(extent)[:: -1 if backwards else 1] for extent in extents)
    return ((x, y, z) for z, y, x in product(zs, ys, xs))


def _clusters(launch: LaunchState) -> Iterator[Cluster]:
    width, height, depth = shape = launch.program.cluster
    assert not any(extent % size for extent, size in zip(launch.grid, shape)), "the launcher checks the grid"
    order = _positions([extent // size for extent, size in zip(launch.grid, shape)], launch.schedule.backwards)
    if block := launch.schedule.first:
        first = block[0] // width, block[1] // height, block[2] // depth
        order = iter(dict.fromkeys([first, *order]))
    for x, y, z in order:
        cluster = Cluster()
        for rank, (i, j, k) in enumerate(_positions(shape)):
            cluster.blocks.append(Block(launch, cluster, (x * width + i, y * height + j, z * depth + k), rank))
        yield cluster


def _retire(block: Block) -> None:
    """Checks that nothing is in flight, and frees what the shadow state of tensors would otherwise keep alive."""
    own, name = block.agent(None, 0), block_name(block)
    check_awaited(own, own.wgmmas, name, "end with `wgmma_wait(0)`")
    for agent in block.agents.values():
        check_awaited(own, agent.copies, name, "end with `copy_commit()` and `copy_wait(0)`")
        for queue in agent.tcgen05.values():
            check_awaited(own, queue, name, "some role must wait on the barrier of the last `tcgen05_commit`")
    for barrier in barriers_of(block) if block.launch.checks else ():
        if barrier.last_copy and not covers(own.clock, barrier.last_copy[1]):
            site, (_, tick) = barrier.last_copy
            message = f"{name} ends while a `tma_load` into its shared memory may still be in flight"
            advice = f"wait for phase {tick - 1} first, with `wait({barrier}, {(tick - 1) % 2})`"
            labels = [label(site, "nothing waits for this")]
            raise sim_error("barrier", message, labels, notes=[barrier.state()], help=advice)
    _forget_accesses(block.memory.values())
    block.memory.clear()
    for agent in block.agents.values():
        agent.values, agent.clock = {}, {}


def _forget_accesses(items: Iterable[object]) -> None:
    for item in items:
        if isinstance(item, Memory) and item.storage.shadow:
            item.storage.shadow.forget()


def _check_results(program: Program, values: dict[Value, Any]) -> None:
    for parameter in program.passed:
        memory = values[parameter.value]
        shadow = memory.storage.shadow if isinstance(memory, Memory) else None
        if shadow and (missed := shadow.unwritten()) is not None:
            first = show(int(x) for x in np.unravel_index(missed.argmax(), memory.shape))
            message = f"{missed.sum():,} of the {missed.size:,} elements of `{parameter.name}` are never written"
            advice = "cover it with the grid and the stores, or give it a first value, as in `= 0`"
            labels = [Label(parameter.span, f"the first is `{parameter.name}{first}`")]
            raise sim_error("uninitialized", message, labels, help=advice)
