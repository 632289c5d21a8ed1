"""Every step between the checker and the emitter, in order. None of them needs MLIR or a GPU."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING

from tilewright.lang import limits
from tilewright.lang.codes import Code
from tilewright.lang.errors import CompileError, error
from tilewright.lang.records import record
from tilewright.layouts.conversion import SCRATCH_BYTES
from tilewright.lowering.abi import Interface
from tilewright.lowering.canonical.block_scales import unpack_scaled_dots
from tilewright.lowering.canonical.cleanup import drop_loose_bounds, eliminate_common_scalars
from tilewright.lowering.canonical.counters import carry_quotients
from tilewright.lowering.canonical.extremes import share_extremes
from tilewright.lowering.canonical.fusion import Fusion, plan_fusion
from tilewright.lowering.canonical.index_loads import reload_indices
from tilewright.lowering.canonical.loops import sink_scalars, unroll_loops
from tilewright.lowering.canonical.maxima import scale_maxima_once
from tilewright.lowering.canonical.peeling import peel_masked_iterations
from tilewright.lowering.canonical.shared_fallback import expand_shared_fallbacks
from tilewright.lowering.canonical.sorts import sort_whole
from tilewright.lowering.canonical.spellings import find_inductions, fold_accumulations, fold_reshaped_loads
from tilewright.lowering.interface import OpResources, check_bulk_copies, plan_interface
from tilewright.lowering.memory.accesses import has_synchronous_copies
from tilewright.lowering.memory.allocation import MemoryPlan, plan_memory
from tilewright.lowering.memory.conversions import ListedConversion, check_trivial_conversions, list_conversions
from tilewright.lowering.memory.exchanges import Exchanges
from tilewright.lowering.memory.overlaps import PooledLoad, plan_overlaps
from tilewright.lowering.remarks import Remark, Rewrite
from tilewright.lowering.schedule.caution import Caution, why_not_more_warps
from tilewright.lowering.schedule.coarsening import Coarsening, find_coarsening, has_small_tiles
from tilewright.lowering.schedule.commits import commit_mmas
from tilewright.lowering.schedule.epilogue_loads import start_epilogue_loads
from tilewright.lowering.schedule.fragments import load_fragments_early
from tilewright.lowering.schedule.jamming import why_not_jammable
from tilewright.lowering.schedule.lookahead import load_early
from tilewright.lowering.schedule.mma_selection import StagedOperands, select_mmas
from tilewright.lowering.schedule.modulo import schedule_mmas
from tilewright.lowering.schedule.multiplier import accumulate_loops
from tilewright.lowering.schedule.multiply_adds import expand_outer_products
from tilewright.lowering.schedule.prefetch import prefetch_loops
from tilewright.lowering.schedule.residence import keep_in_tensor_memory
from tilewright.lowering.schedule.roles import RolePlan, plan_roles
from tilewright.lowering.schedule.slow_paths import find_slow_paths
from tilewright.lowering.schedule.streams import asks_for_stages, synchronizes_itself
from tilewright.lowering.schedule.swapping import swap_operands
from tilewright.lowering.schedule.tcgen05_selection import may_use_tensor_memory, takes_scales
from tilewright.lowering.schedule.turns import Turns, plan_turns
from tilewright.lowering.schedule.warp_specialization import pipeline_loops, pipeline_two_tiles
from tilewright.lowering.sync.barriers import insert_barriers
from tilewright.lowering.sync.overlapped import overlapped_work
from tilewright.lowering.sync.pending import track_pending
from tilewright.semantic.analysis.analyses import Analyses
from tilewright.semantic.analysis.protocol import check_protocol
from tilewright.semantic.analysis.specialization import Specialization
from tilewright.semantic.inference import infer_layouts
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Op, Value
from tilewright.semantic.ir.dataflow import remove_dead, used_values
from tilewright.semantic.ir.dtypes import F64
from tilewright.semantic.ir.program import Program
from tilewright.semantic.ir.verifier import verify
from tilewright.targets import Feature

if TYPE_CHECKING:
    from tilewright.lowering.probes.plan import ProbePlan


@record
class Options:
    strict: bool = False
    """A layout conversion that the compiler would insert is an error."""
    debug: bool = False
    """Every wait is bounded, and a hang is reported."""


@record
class Lowered:
    """A program in which every instruction, layout, address and barrier is explicit."""

    analyses: Analyses
    options: Options
    roles: RolePlan
    exchanges: Exchanges
    memory: MemoryPlan
    fusion: Fusion
    turns: Turns
    overlaps: dict[Op, PooledLoad]
    conversions: list[ListedConversion]
    remarks: list[Remark]
    interface: Interface
    resources: OpResources
    caution: Caution
    """What the passes saw."""
    probes: ProbePlan | None = None
    """Set in a build that is instrumented for profiling."""
    marks_sectors: bool = False
    """Set in the build that measures a kernel's footprint in global memory."""
    least_blocks_per_sm: int = 0
    """If set, ptxas must leave registers for this many. It holds those builds to the occupancy of the real one."""

    @cached_property
    def overlapped_work(self) -> dict[Op, list[Value]]:
        return overlapped_work(self.program.body)

    @cached_property
    def resident_mmas(self) -> set[Op]:
        """The `wgmma`s whose left operand was in registers before their loop or branch began."""
        found = set[Op]()
        for region in self.program.body.regions():
            local = region.local_values()
            found.update(op for op in region.ops if isinstance(op, ops.Wgmma) and op.a not in local)
        return found

    @cached_property
    def has_synchronous_copies(self) -> bool:
        return has_synchronous_copies(self.analyses)

    @property
    def is_bold(self) -> bool:
        """Whether more `Caution` would save registers, or MMAs in flight."""
        early = (Rewrite.EARLY_LOAD, Rewrite.EARLY_FRAGMENTS, Rewrite.EPILOGUE_LOAD, Rewrite.REGISTER_PREFETCH)
        costly = (Rewrite.OVERLAP, Rewrite.RESIDENT, *early)
        overlaps = any(step.in_flight > 1 for x in self.remarks for step in x.steps)
        return overlaps or self.program.blocks_per_sm > 1 or any(x.applied in costly for x in self.remarks)

    @property
    def is_coarsened(self) -> bool:
        return any(x.applied is Rewrite.COARSENING for x in self.remarks)

    @property
    def program(self) -> Program:
        return self.analyses.program


@record
class _Request:
    program: Program
    specialization: Specialization
    options: Options
    caution: Caution
    may_coarsen: bool = True
    may_swap: bool = True
    """Swapping a `dot`'s operands transposes its accumulator, which may take a conversion that strict mode forbids."""
    shuns_conversions: bool = False
    """A conversion was refused. So `f64` leaves the tensor cores, and a `topk` keeps its input's layout."""
    may_keep_scales: bool = True
    """An MMA that applies block scales takes its operands whole, and so cannot shrink to fit."""


@record
class _Budget:
    """Bytes of shared memory that the compiler may use for itself. Smaller budgets are tried until the kernel fits."""

    staging: int
    """The most for staging the operands of one `dot`."""
    scratch: int
    """The most for one layout conversion."""
    reserve: int = 0
    """What the rings of a pipelined loop must leave free for staging and scratch."""


_Pipelining = Callable[[Analyses, int, Caution, list[Remark]], StagedOperands | None]
_BUDGETS = (_Budget(96 << 10, SCRATCH_BYTES), _Budget(24 << 10, 8 << 10), _Budget(4 << 10, 1 << 10))
_SMALL_CHIP_BUDGET = _Budget(40 << 10, 16 << 10)
_PIPELINED_BUDGETS = (
    _Budget(96 << 10, 16 << 10),
    _Budget(96 << 10, 1 << 10),  # With so little scratch, a conversion within warps takes shuffles and none of it.
    *(_Budget(96 << 10, 16 << 10, kilobytes << 10) for kilobytes in (16, 48, 64, 96)),
)


def lower(
    program: Program, specialization: Specialization, options: Options | None = None, caution: Caution = Caution.NONE
) -> Lowered:
    """Runs every pass on a copy of the program. Raises `CompileError`."""
    check_protocol(program)
    remarks = list[Remark]()
    if caution.effect:
        trouble = "LLVM spilled" if program.target.is_amd else "ptxas spilled, serialized or refused"
        text = f"this schedule {caution.effect}, since {trouble} a bolder one"
        remarks.append(Remark(program.span, text))
    if caution is Caution.NO_WGMMA:
        program = _with_mma_alone(program)
    if caution.warp_factor > 1:
        program = replace(program, warps=program.warps * caution.warp_factor)
    elif caution and program.target.is_amd and (reason := why_not_more_warps(program)):
        remarks.append(Remark(program.span, f"the kernel is not given more warps: {reason}"))
    request = _Request(program, specialization, options or Options(), caution.held_back, may_coarsen=not caution)
    lowered = _with_retreats(request, remarks)
    lowered.program.notes += find_slow_paths(program, lowered.analyses, lowered.remarks)
    return lowered


def coarsening_of(program: Program) -> Coarsening:
    """What a call's plan needs to know, to decide whether a block takes two tiles at once."""
    if not has_small_tiles(program) or why_not_jammable(program):
        return Coarsening()
    return find_coarsening(_prepare(_Request(program, Specialization.best(program), Options(), Caution.NONE), []))


def _with_retreats(request: _Request, remarks: list[Remark]) -> Lowered:
    """Lowers again without a choice of the compiler's own, if that may be what caused an error."""
    try:
        return _within_budget(request, list(remarks))
    except CompileError as failure:
        program, code, message = request.program, failure.diagnostics[0].code, failure.diagnostics[0].message
        is_scaled = any(isinstance(op, ops.Dot) and op.is_scaled for op in program.body.walk())
        keeps_scales = is_scaled and request.may_keep_scales
        if code is Code.TENSOR_MEMORY and request.caution < Caution.SERIAL:
            why = Remark(program.span, f"its MMAs run one at a time: to overlap them, {message}")
            serial = replace(request, caution=Caution.SERIAL)
            if not keeps_scales:
                return _with_retreats(serial, [*remarks, why])
            with suppress(CompileError):  # The overlap goes before the scales, as unpacking is not exact for all.
                return _within_budget(serial, [*remarks, why])
        if code in (Code.SHARED_MEMORY, Code.TENSOR_MEMORY) and keeps_scales:
            return _with_retreats(replace(request, may_keep_scales=False), remarks)
        if code is Code.CONVERSION and any(map(_has_slower_form, program.body.walk())):
            why = Remark(failure.diagnostics[0].primary.span, f"a slower form is used: in the faster one, {message}")
            with suppress(CompileError):
                return _within_budget(replace(request, shuns_conversions=True), [*remarks, why])
        if code is Code.CONVERSION and request.may_swap and program.target.has(Feature.WGMMA):
            return _with_retreats(replace(request, may_swap=False), remarks)
        if code is Code.CONVERSION and program.has_dots and may_use_tensor_memory(program):
            why = Remark(failure.diagnostics[0].primary.span, f"the `dot`s use `mma`: with `tcgen05_mma`, {message}")
            return _with_retreats(replace(request, program=_with_mma_alone(program)), [*remarks, why])
        raise


def _has_slower_form(op: Op) -> bool:
    return isinstance(op, ops.Sort) or (isinstance(op, ops.Dot) and op.a.dtype is F64)


def _with_mma_alone(program: Program) -> Program:
    unused = {Feature.TCGEN05} if may_use_tensor_memory(program) else {Feature.WGMMA}
    return replace(program, target=replace(program.target, features=program.target.features - unused))


def _within_budget(request: _Request, remarks: list[Remark]) -> Lowered:
    program, reason = request.program, None
    if request.specialization.coarsened is not None:
        tried = list(remarks)
        if (lowered := _pipelined(pipeline_two_tiles, request, tried)) and request.may_coarsen:
            return lowered
        reason = "ptxas spilled, serialized or refused two" if lowered else f"in a trial of two, {tried[-1].text}"
    with_roles: list[_Pipelining] = [accumulate_loops] * program.target.has(Feature.TCGEN05)
    with_roles += [partial(pipeline_loops, why_one_tile=reason)]
    has_stages = any(map(asks_for_stages, program.body.walk()))
    for rewrite in with_roles * program.has_dots + [prefetch_loops] * (program.has_dots or has_stages):
        if lowered := _pipelined(rewrite, request, remarks):
            return lowered
    is_small = program.target.shared_bytes < _BUDGETS[0].staging
    for budget in (_BUDGETS[0], *[_SMALL_CHIP_BUDGET] * is_small, *_BUDGETS[1:]):
        try:
            analyses = _prepare(request, found := list(remarks))
            return _finish(analyses, request, budget, StagedOperands(), found)
        except CompileError as failure:
            if failure.diagnostics[0].code is not Code.SHARED_MEMORY or budget is _BUDGETS[-1]:
                raise
    raise AssertionError("the last budget returns or raises")


def _pipelined(rewrite: _Pipelining, request: _Request, remarks: list[Remark]) -> Lowered | None:
    """Lowers with a pipelining rewrite. If it does not apply or fit, returns None, and the last remark says why."""
    for budget in _PIPELINED_BUDGETS:
        analyses = _prepare(request, found := list[Remark]())
        if (staged := rewrite(analyses, budget.reserve, request.caution, found)) is None:
            break
        folded = request.specialization.folded and not analyses.program.blocks_per_sm
        rewritten = Analyses(analyses.program, replace(request.specialization, folded=folded))
        try:
            return _finish(rewritten, request, budget, staged, remarks + found)
        except CompileError as failure:  # If the error is the user's, it comes up again without the rewrite.
            if (diagnostic := failure.diagnostics[0]).code is Code.TENSOR_MEMORY:
                raise
            found = [Remark(diagnostic.primary.span, f"a pipelined form was given up: {diagnostic.message}")]
            if diagnostic.code is not Code.SHARED_MEMORY:
                break
    # What a rewrite that was given up did to each load and store is not so of the kernel. Why it was given up is.
    remarks += [remark for remark in found if remark not in remarks and not remark.applied]
    return None


def _prepare(request: _Request, remarks: list[Remark]) -> Analyses:
    program = request.program.clone()
    remove_dead(program.body, keep_ops=True)
    unpack_scaled_dots(program, partial(takes_scales, program, request.may_keep_scales, remarks), remarks)
    eliminate_common_scalars(program.body)
    analyses = Analyses(program, request.specialization)
    if not synchronizes_itself(program):
        passes: list[Callable[[], bool]] = [
            lambda: fold_reshaped_loads(program.body, remarks),
            lambda: fold_accumulations(program.body, remarks),
            lambda: find_inductions(analyses, remarks),
            lambda: swap_operands(program, request.may_swap, remarks),
        ]
        for run in passes:
            if run():
                remove_dead(program.body)
                analyses.invalidate()
    drop_loose_bounds(program.body, analyses.ranges)
    check_bulk_copies(analyses)
    verify(program)
    return analyses


def _finish(
    analyses: Analyses, request: _Request, budget: _Budget, staged: StagedOperands, remarks: list[Remark]
) -> Lowered:
    options, caution = request.options, request.caution
    program, body, scratch_bytes = analyses.program, analyses.program.body, budget.scratch
    frugal, is_plain = budget in _BUDGETS[1:], bool(program.blocks_per_sm) or not synchronizes_itself(program)
    is_prefetched = bool(staged) and not program.blocks_per_sm
    # Any other order of `tcgen05_mma`s could keep more of their buffers live than tensor memory holds.
    overlaps = not frugal and not (program.target.has(Feature.TCGEN05) and caution >= Caution.SERIAL)
    # Each returns whether it changed the program.
    passes: list[Callable[[], bool]] = [
        lambda: select_mmas(analyses, staged, budget.staging, caution, remarks, not request.shuns_conversions),
        lambda: request.shuns_conversions and sort_whole(body),
        lambda: expand_shared_fallbacks(analyses),
        lambda: reload_indices(body, remarks),
        lambda: is_prefetched and not caution and load_fragments_early(program, remarks),
        lambda: is_plain and load_early(analyses, caution, remarks),
        lambda: bool(program.blocks_per_sm) and not caution and start_epilogue_loads(analyses, remarks),
        lambda: overlaps and keep_in_tensor_memory(body, remarks),
        lambda: overlaps and schedule_mmas(analyses, caution, remarks),
        lambda: commit_mmas(program),
        lambda: not (caution and program.target.is_amd) and peel_masked_iterations(analyses, remarks),
        lambda: scale_maxima_once(body, remarks),
        lambda: share_extremes(body, remarks),
        lambda: unroll_loops(analyses, remarks),
        lambda: eliminate_common_scalars(body),
        lambda: carry_quotients(analyses, remarks),
        lambda: sink_scalars(body),
        lambda: track_pending(analyses),
    ]
    for run in passes:
        if run():
            analyses.invalidate()
            verify(program)

    infer_layouts(analyses, request.shuns_conversions)
    expand_outer_products(body)
    verify(program)
    check_trivial_conversions(body, Exchanges(program.target, scratch_bytes, frozenset()))
    remove_dead(body)
    analyses.invalidate()
    _check_tile_sizes(program)
    exchanges = Exchanges(program.target, scratch_bytes, frozenset(used_values(body)))
    conversions = list_conversions(body, exchanges, options.strict)

    roles = plan_roles(program)
    memory = plan_memory(program, roles, exchanges)
    insert_barriers(analyses, roles, memory)
    verify(program)
    interface, resources = plan_interface(analyses, roles.warps, memory.total_bytes, options.debug)
    fusion, turns = plan_fusion(body, remarks), plan_turns(program, memory, remarks)
    pooled = plan_overlaps(analyses, remarks)
    remarks = list(dict.fromkeys(remarks))
    plans = roles, exchanges, memory, fusion, turns, pooled
    return Lowered(analyses, options, *plans, conversions, remarks, interface, resources, caution)


def _check_tile_sizes(program: Program) -> None:
    for op in program.body.walk():
        for value in op.results:
            if value.layout and (size := value.layout.size) > limits.ELEMENTS_PER_THREAD:
                message = f"each thread would hold {size:,} elements of this {value.type} tile"
                note = f"the limit is {limits.ELEMENTS_PER_THREAD:,}, and only about 200 fit in registers"
                advice = "use more warps, or loop over smaller tiles"
                raise error(Code.LIMIT, message, op.span, notes=[note], help=advice)
