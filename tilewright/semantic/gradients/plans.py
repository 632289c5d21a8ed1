"""The steps of differentiation in order, and the plan that they make."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import field, replace
from functools import partial

from tilewright.lang.records import identity_record
from tilewright.semantic.gradients.accumulation import accumulate
from tilewright.semantic.gradients.activity import active_values, differentiable_results
from tilewright.semantic.gradients.cancellation import stop_cancelled
from tilewright.semantic.gradients.checkpoints import SLOTS, Checkpoints
from tilewright.semantic.gradients.context import Context, Note, Strategy
from tilewright.semantic.gradients.footprints import footprint
from tilewright.semantic.gradients.normal_form import is_whole_kernel, normal_form
from tilewright.semantic.gradients.owners import Owners
from tilewright.semantic.gradients.programs import program_of
from tilewright.semantic.gradients.reverse import Problem, reverse
from tilewright.semantic.gradients.stages import Nest, Stage, Write, is_mutable, needed
from tilewright.semantic.gradients.unrolling import unrolled
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.algebra import gradient_dtype
from tilewright.semantic.ir.core import Op, Value, slice_within
from tilewright.semantic.ir.dataflow import users_in
from tilewright.semantic.ir.formulas import Formula
from tilewright.semantic.ir.ops.values import constant_of, formula_of
from tilewright.semantic.ir.printer import print_file, type_text
from tilewright.semantic.ir.program import Program


@identity_record
class Request:
    wanted: Sequence[str]
    """Float tensors and scalars among the arguments."""
    sizes: Mapping[str, int] = field(default_factory=dict)
    """The dimensions of a typical call. They steer choices, each of which is right for any call."""
    given: Sequence[str] | None = None
    """The results that have gradients, if not all do."""
    deterministic: bool = False
    may_save: bool = True
    rewrites: bool = True
    """Without them, every gradient is summed by atomics."""
    are_limits: bool = False
    """No call exceeds `sizes`, so the kernels may `require` that."""
    unknown: Sequence[str] = ()
    """The scalars that the launcher cannot read, and the optional arguments that are absent."""


@identity_record
class Temporary:
    name: str
    type: str
    size_bytes: int
    """At the request's sizes."""
    is_saved: bool
    """It is kept from the forward pass to the backward one."""


@identity_record
class Plan:
    """Kernels that run in order. Each takes its arguments by name, from the call or from an earlier one's results."""

    text: str
    forward: str | None
    """A kernel to run in place of the original one. It has more results, which the others read."""
    kernels: tuple[str, ...]
    seeds: dict[str, str]
    """By result, the name of its gradient."""
    gradients: dict[str, str]
    """The same for each wanted argument whose gradient is not always zero."""
    kept: tuple[str, ...]
    """The arguments, results and saved tensors that the kernels read."""
    has_dots: bool
    num_sms: str
    """The name of the argument that is the kernel's `num_sms()`, which the shapes of the workspace may need."""
    workspace: tuple[Temporary, ...]
    notes: tuple[Note, ...]

    @property
    def strategies(self) -> set[Strategy]:
        return {note.applied for note in self.notes if note.applied}


def differentiate(program: Program, request: Request) -> Plan:
    """Takes a program with its marks, and uses it up. Raises `CompileError`."""
    cx, by_name = (
        Context(program, request.sizes, request.are_limits, request.unknown),
        {x.name: x.value for x in program.passed},
    )
    wanted = [value for name, value in by_name.items() if name in request.wanted]
    results = [x for x in differentiable_results(cx, wanted) if request.given is None or x.name in request.given]
    seeds = {x: cx.tensor(f"d_{x.name}", x.dtype, cx.extents[x]) for x in results}
    gradients = {x: cx.tensor(f"d_{x.name}", x.dtype, cx.extents.get(x, [1])) for x in wanted}
    sums = {x: cx.tensor(f"{d.name}_sum", gradient_dtype(x.dtype), cx.extents[d]) for x, d in gradients.items()}
    cx.finite |= set(seeds.values())

    forward = normal_form(cx, results, request.rewrites)
    if request.rewrites:
        forward = unrolled(cx, forward, wanted)
        stop_cancelled(cx, forward.body, partial(active_values, forward.body, wanted, results))
    nest = Nest(cx, forward)
    owners = Owners(cx, nest, [x for x in results if not _has_one_writer(cx, nest, x, request.rewrites)])
    read_back = _readable(nest, [x for x in results if x not in owners.tables]) if request.rewrites else {}
    problem = Problem(nest, active_values(forward.body, wanted, results), seeds, sums, owners, read_back, {})
    main = _reversed(cx, problem)
    saves = request.may_save and request.rewrites and _is_worth_saving(problem, main) and is_whole_kernel(cx, results)
    _describe(cx, problem, main, saves)
    first = _recording(cx, problem, saves)
    later = accumulate(cx, main, {sums[x]: d for x, d in gradients.items()}, request.deterministic, request.rewrites)
    stages = needed([owners.stage(), *([] if saves else [first]), *later], gradients.values())
    _check_repeatable(cx, stages, results)

    loaded, written = {x for stage in stages for x in stage.loaded}, {x.view.memory for y in stages for x in y.writes}
    if saves:
        tables = {x.view.memory for x in first.writes} - {*results} - loaded
        first.drop(lambda write: write.view.memory in tables, keeps_mutable=True)
    for stage in [first] * saves + stages:
        _zero_gaps(cx, stage)
    programs = [(program_of(cx, first, results[0], is_forward=True), first.doc)] if saves else []
    programs += [(program_of(cx, stage, seeds[results[0]]), stage.doc) for stage in stages]
    known, made = {*by_name.values(), *gradients.values()}, (x for each, _ in programs for x in each.parameters)
    workspace = [
        Temporary(x.name, type_text(x), cx.bytes_of(x.value), x.value not in written)
        for x in made
        if (x.is_result or x.is_scratch) and x.value not in known
    ]
    names = [each.name for each, _ in programs]
    return Plan(
        print_file(_heading(cx, wanted, saves, any(cx.num_sms in x.body.arguments for x, _ in programs)), programs),
        names[0] if saves else None,
        tuple(names[saves:]),
        {str(x.name): str(d.name) for x, d in seeds.items()},
        {str(x.name): str(d.name) for x, d in gradients.items() if d in written},
        tuple(str(x.name) for x in cx.extents if x in loaded - written and x not in seeds.values()),
        any(each.has_dots for each, _ in programs),
        str(cx.num_sms.name),
        tuple(workspace),
        tuple(dict.fromkeys(cx.notes)),
    )


def _zero_gaps(cx: Context, stage: Stage) -> None:
    """A table starts as zeros, unless all of it is sure to be written."""
    nest = Nest(cx, stage)
    for table in {x.view.memory for x in stage.writes if not is_mutable(x.view)} - cx.covered:
        writes = [x for x in stage.writes if x.view.memory is table]
        if any(x.mask for x in writes) or not (
            (found := footprint(nest, writes, cx.extents[table])) and found.is_whole
        ):
            cx.zeroed.add(table)


def _heading(cx: Context, wanted: Sequence[Value], saves: bool, counts_sms: bool) -> str:
    program = cx.program
    statics = ", ".join(f"{name} = {text}" for name, text in program.statics.items())
    names = ", ".join(f"`{x.name}`" for x in wanted)
    lines = [
        f"The gradients of {names} in `{program.name}`{statics and f', for {statics}'}.",
        "Run the kernels in order. Each takes its arguments and dimensions by name, from the call or earlier results.",
    ]
    lines += [f"`{cx.num_sms.name}` is what `num_sms()` was in the forward pass."] * counts_sms
    return "\n".join(lines + [f"The first takes the place of `{program.name}` in the forward pass."] * saves)


def _has_one_writer(cx: Context, nest: Nest, result: Value, proves: bool) -> bool:
    stores = [x for x in nest.stage.writes if x.view.memory is result and isinstance(x, ops.Store)]
    if not stores or (proves and footprint(nest, stores, cx.extents[result])):
        return True
    text = f"stores to `{result.name}` may overwrite each other, so a kernel first finds which one each element kept"
    cx.note(stores[0].span, text, Strategy.OWNERS)
    return False


def _readable(nest: Nest, results: Sequence[Value]) -> dict[Value, ops.Store]:
    """The values that come of a loop, and are only rounded and stored. Their derivatives can read the result."""
    body, users, found = nest.stage.body, users_in(nest.stage.body), {}
    for store in nest.stage.writes:
        if isinstance(store, ops.Store) and store.view.memory in results and not store.view.dtype.is_fp8:
            value = store.value
            if formula_of(value.producer) is Formula.CAST and value.producer and len(users[value]) == 1:
                value = value.producer.operands[0]
            is_own = len(users[value]) == 1 and not store.mask and nest.paths.get(value) == nest.paths[store]
            is_costly = any(isinstance(x.producer, ops.Loop) for x in slice_within(body.walk(), [value]))
            if is_own and is_costly and formula_of(value.producer) in (Formula.DIV, Formula.DIV_BROADCAST):
                found[value] = store
    return found


def _reversed(cx: Context, problem: Problem) -> Stage:
    """An outermost loop runs in an earlier kernel if its history is read, if it is costly, or if it may end early."""
    nest, notes = problem.nest, list(cx.notes)
    loops = [op for op in nest.stage.body.walk() if isinstance(op, ops.Loop)]
    outermost = [x for x in loops if not any(isinstance(around, ops.Loop) for around in nest.paths[x])]
    recorded: dict[Op, Checkpoints] = {x: Checkpoints(cx, nest, x, is_scratch=False) for x in outermost}
    for _ in range(2):
        problem.checkpoints, cx.notes = dict(recorded), list(notes)
        (main := reverse(cx, problem)).drop(lambda write: False)
        loaded = main.loaded
        is_idle = [x for x in outermost if not (_has_dot(x) or constant_of(x.leave) is not False)]
        if not (cheap := [x for x in is_idle if x in recorded and not _history(recorded[x], loaded)]):
            break
        recorded = {x: kept for x, kept in recorded.items() if x not in cheap}
    return main


def _has_dot(loop: ops.Loop) -> bool:
    return any(isinstance(op, ops.Dot) for op in loop.body.walk())


def _history(kept: Checkpoints, loaded: set[Value]) -> list[Value]:
    return [x for x, table in zip(kept.loop.body.arguments[1:], kept.tables) if table.tensor in loaded]


def _is_worth_saving(problem: Problem, main: Stage) -> bool:
    """Only the results of loops of `dot`s are, and only if no kernel has to run those loops again anyway."""
    loaded, recorded = main.loaded, [x for x in problem.checkpoints.values() if not x.is_scratch]
    is_read = any(table.tensor in loaded for x in recorded for table in x.finals)
    return is_read and not any(_history(x, loaded) for x in recorded)


def _describe(cx: Context, problem: Problem, main: Stage, saves: bool) -> None:
    loaded = main.loaded
    for kept in problem.checkpoints.values():
        span, finals = kept.loop.span, [x for x, y in zip(kept.loop.results, kept.finals) if y.tensor in loaded]
        if history := ", ".join(f"`{x.name or 'a carried value'}`" for x in _history(kept, loaded)):
            when = f"at up to {SLOTS} iterations, as the loop's length has no known bound"
            strategy = Strategy.SPARSE_CHECKPOINTS if kept.is_sparse else Strategy.CHECKPOINTS
            cx.note(
                span,
                f"the loop runs again and keeps {history} {when if kept.is_sparse else 'at each iteration'}",
                strategy,
            )
        elif names := ", ".join(f"`{x.name}`" for x in finals):
            text = f"the forward pass saves {names}" if saves else f"the loop runs again for {names}"
            cx.note(span, text, Strategy.SAVED_RESULTS if saves else None)
    for store in problem.read_back.values():
        if store.view.memory in loaded:
            cx.note(store.span, f"the quotient is read from `{store.view.memory.name}`", Strategy.READ_BACK)


def _recording(cx: Context, problem: Problem, keeps_writes: bool) -> Stage:
    """The forward pass, with the stores of what later kernels read."""
    b, renamed, forward = cx.builder(), dict[Value, Value](), problem.nest.stage

    def inner(op: Op) -> Sequence[Value] | None:
        return op.results if isinstance(op, Write) and not keeps_writes else None

    def hook(op: Op) -> Sequence[Value] | None:
        kept = problem.checkpoints.get(op)
        return kept.record(b, renamed, inner) if kept and not kept.is_scratch else inner(op)

    b.replay(forward.body, renamed, hook)
    if keeps_writes:
        return replace(
            forward, name="forward", doc="The kernel itself, which also saves its loops' results.", body=b.body
        )
    return replace(forward, name="checkpoints", doc="Runs the loops again, and keeps what they carry.", body=b.body)


def _check_repeatable(cx: Context, stages: Sequence[Stage], results: Sequence[Value]) -> None:
    """What the kernel read from memory that it writes is gone. Only the loads that `_readable` chose see results."""
    own = {x.value for x in cx.program.parameters}
    spans = {op.span for op in cx.program.body.walk() if isinstance(op, ops.Load | ops.Atomic)}
    for op in (op for stage in stages for op in stage.body.walk()):
        if isinstance(op, ops.Load) and is_mutable(op.view):
            memory = op.view.memory
            if (memory in own or not op.view.is_global) and (memory not in results or op.span in spans):
                what = f"the backward pass needs what it read from `{memory.name}`, which it may write"
                raise cx.refusal(op.span, what, "read it from a `&` argument, which the kernel does not write")
