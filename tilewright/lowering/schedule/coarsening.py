"""Thread-block coarsening: decides when a block should take two neighbouring tiles at once, as `jamming.py` does it.

L2 cannot feed Hopper's tensor cores with tiles of 128x128 or less. Two of them that share an operand load no more than
one of twice the size. Whether that pays depends on the grid and the loops' lengths, so each call's plan decides.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from math import prod

from tilewright.lang.records import record
from tilewright.lowering.schedule.jamming import dots_in, varying_along, why_not_jammable
from tilewright.lowering.schedule.mma_selection import runs_asynchronously
from tilewright.lowering.schedule.registers import OTHER_REGISTERS, peak_registers, untransposed
from tilewright.lowering.schedule.streams import PipelineAnalysis
from tilewright.semantic.analysis.analyses import Analyses
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Op, Region, Value
from tilewright.semantic.ir.dataflow import users_in
from tilewright.semantic.ir.dtypes import I64
from tilewright.semantic.ir.formulas import Formula
from tilewright.semantic.ir.program import Program
from tilewright.semantic.ir.size_expressions import Apply, Expression, TypedNumber, evaluate, expression_of
from tilewright.targets import Feature

_LEAST_SHARE, _LEAST_STAGES = 1 / 3, 4
_INDEX_REGISTERS = 4
"""A vector of indices or scales may be held beside the accumulators."""
_TWO_TILES_TIME = 1.76
"""How long two tiles take together, if one takes 1 alone. For 128x128 and a long loop, it is from 1.5 to 1.8."""
_OPERANDS_TO_OTHERS = 10
"""Operands must be this many times a tile's other bytes, such as a residual, which may lose its ring to them."""
_UNKNOWN_TRIPS = 32
"""A guess for a loop whose length depends on more than the dimensions, which are all that a cached launch keeps."""
_MOST_TERMS = 64
_HOPPER_SMS = 132
"""No Hopper GPU has more. A build from host arrays is planned for more, and should be the one that an H100 gets."""


@record
class Traffic:
    """A load or a store of a tile."""

    bytes: int
    is_operand: bool
    trip_counts: tuple[Expression | None, ...]
    """Of the loops around it. None for one that is unknown."""


@record
class Coarsening:
    axes: tuple[int, ...] = ()
    """The axes of the grid along which neighbours share enough, the best first."""
    traffic: tuple[Traffic, ...] = ()
    obstacle: str | None = None

    def axis_for(self, grid: Sequence[int], num_sms: int, names: Mapping[str, TypedNumber]) -> int | None:
        """Half as many tiles may leave more multiprocessors idle in the last wave, and a short loop gains nothing."""
        axis = next((axis for axis in self.axes if grid[axis] % 2 == 0), None)
        waves = -(-prod(grid) // min(num_sms, _HOPPER_SMS))
        if axis is None or _TWO_TILES_TIME * -(-waves // 2) >= waves:
            return None
        moved = {True: 0, False: 0}
        for each in self.traffic:
            counts = (_UNKNOWN_TRIPS if x is None else max(0, int(evaluate(x, names))) for x in each.trip_counts)
            moved[each.is_operand] += each.bytes * prod(counts)
        return axis if moved[True] >= _OPERANDS_TO_OTHERS * moved[False] else None

    @property
    def why_not(self) -> str:
        """For a build whose specialization has no axis to coarsen."""
        axes = " or ".join(f"axis {axis}" for axis in sorted(self.axes))
        return self.obstacle or f"it may take two in a call with long loops, and a large grid that is even on {axes}"


def has_small_tiles(program: Program) -> bool:
    """Whether the kernel is for Hopper, and has `dot`s that are all small enough to gain."""
    sizes = [prod(op.acc.shape) for op in program.body.walk() if isinstance(op, ops.Dot)]
    return program.target.has(Feature.WGMMA) and bool(sizes) and _fit_twice(max(sizes), program)


def _fit_twice(words: int, program: Program) -> bool:
    """Two blocks' tiles may take half of the registers. The epilogue and the producer need the rest."""
    return 2 * words <= program.target.registers_per_block // 2


def find_coarsening(analyses: Analyses) -> Coarsening:
    """For a program with small tiles, in which equal spellings have been given one form."""
    program = analyses.program
    dots = list(dict.fromkeys(dot for op in program.body.walk() if isinstance(op, ops.Loop) for dot in dots_in(op)))
    if reason := why_not_jammable(program) or _why_no_gain(program, dots):
        return Coarsening(obstacle=reason)
    operands = {untransposed(x) for dot in dots for x in (dot.a, dot.b)}
    varying = {axis: varying_along(analyses, axis) for axis in range(3) if program.grid[axis] != 1}
    reasons = {axis: _why_not_along(program, dots, operands, values) for axis, values in varying.items()}
    shared = {axis: _bytes(operands - (varying[axis] or set())) for axis in reasons if not reasons[axis]}
    if not (axes := sorted(shared, key=lambda axis: (shared[axis], axis), reverse=True)):
        reason = "; ".join(f"along axis {axis}, {why}" for axis, why in reasons.items()) or "the grid has one block"
    names = {value: name for name, value in program.dimensions.items()}
    return Coarsening(tuple(axes), tuple(_traffic(program.body, operands, names, ())), reason)


def _why_no_gain(program: Program, dots: list[ops.Dot]) -> str | None:
    if program.warps < (least := 2 * program.target.warpgroup_warps):
        return f"two need {least} warps or more"
    users = users_in(program.body)
    for dot in dots:
        named = f"the `dot` on line {dot.span.in_user_code().line}"
        if not runs_asynchronously(dot, program):
            return f"{named} does not suit `wgmma`"
        if not all(isinstance(untransposed(x).producer, ops.Load) for x in (dot.a, dot.b)):
            return f"{named} has an operand that is more than a load"
        if not all(x is None or (isinstance(x, ops.Dot) and x.acc is dot.result) for x in users[dot.result]):
            return f"its loop computes with the result of {named}"
    held = peak_registers(program) - OTHER_REGISTERS - _INDEX_REGISTERS
    if not _fit_twice(held * program.warps * program.target.lanes, program):
        return "two would take too many registers"
    return None if dots else "no loop has a `dot`"


def _why_not_along(
    program: Program, dots: list[ops.Dot], operands: set[Value], varying: set[Value] | None
) -> str | None:
    if varying is None:
        return "blocks may differ in which `dot`s they run, or how often"
    if not all(dot.result in varying for dot in dots):
        return "blocks repeat a `dot`"
    if _bytes(operands - varying) < _LEAST_SHARE * _bytes(operands):
        return "over two thirds of the operands depend on `program_id`, or on a tensor that the kernel writes"
    if any(isinstance(op := x.producer, ops.Load) and (op.mask or op.view.is_gather) for x in operands & varying):
        return "the producer would have more to gather or mask"
    for loop in (op for op in program.body.walk() if isinstance(op, ops.Loop)):
        loaded, stages = operands & loop.body.local_values(), loop.stages or _LEAST_STAGES
        if stages * (_bytes(loaded) + _bytes(loaded & varying)) > program.target.shared_bytes:
            return f"shared memory would not hold {stages} stages of two"
    return None


def _bytes(tiles: Iterable[Value]) -> int:
    return sum(x.type.bytes for x in tiles)


def _traffic(
    region: Region, operands: set[Value], names: dict[Value, str], counts: tuple[Expression | None, ...]
) -> Iterator[Traffic]:
    for op in region.ops:
        if isinstance(op, (ops.Load, ops.Store)):
            yield Traffic(op.view.tile.bytes, not operands.isdisjoint(op.results), counts)
        around = (*counts, _trip_count(op, names)) if isinstance(op, ops.Loop) else counts
        for inner in op.regions:
            yield from _traffic(inner, operands, names, around)


def _trip_count(loop: ops.Loop, names: dict[Value, str]) -> Expression | None:
    start, stop, step = (
        expression_of(x, names, _MOST_TERMS) if x else None for x in (loop.start, loop.stop, loop.step)
    )
    if start is None or stop is None or step is None:
        return None
    return Apply(Formula.CEIL_DIV, I64, (Apply(Formula.SUB, I64, (stop, start)), step))


def why_starved(pipeline: PipelineAnalysis, twins: Set[Op]) -> str | None:
    """Two tiles pay only if the rings keep up with them. With no `twins`, it judges by the rings of one."""
    direct = {use for stream in pipeline.streams for use in stream.direct}
    dots = [op for op in pipeline.ancestors if isinstance(op, ops.Dot) and pipeline.loop_of(op)]
    if not all((dot, side) in direct for dot in dots for side in (0, 1)):
        return "an operand does not go straight from a ring to its MMA"
    if not all(stream.by_tma for stream in pipeline.streams if stream.load in twins and pipeline.loop_of(stream.load)):
        return "TMA could not copy the operands of the second"
    if any(ring.loop and not ring.loop.stages and ring.stages < _LEAST_STAGES for ring in pipeline.rings):
        return f"beside the other buffers, shared memory would hold fewer than {_LEAST_STAGES} stages of two"
    return None
