"""Branches and loops. Tiles pass through them as tensors."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.lowering.backends.ascend.context import Context, emit
from tilewright.lowering.backends.ascend.cube import accumulators
from tilewright.lowering.backends.ascend.vector_unit import through_vector_unit
from tilewright.lowering.backends.ascend.writer import Term, Writer, listed
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.dtypes import BOOL, I64
from tilewright.semantic.ir.ops.values import constant_of


def _types(terms: Sequence[Term]) -> str:
    return listed(x.type for x in terms)


def _yield(out: Writer, terms: Sequence[Term]) -> None:
    out.write(f"scf.yield {listed(terms)} : {_types(terms)}" if terms else "scf.yield")


def _bound(names: Sequence[Term], values: Sequence[Term]) -> str:
    return listed(f"{name} = {value}" for name, value in zip(names, values))


@emit.register
def _if(op: ops.If, context: Context) -> list[Term]:
    out = context.out
    results, assigned = out.results(op.results)
    with out.region(f"{assigned}scf.if {context[op.condition]} -> ({_types(results)}) {{", ""):
        _yield(out, context.run(op.then))
    with out.region("} else {"):
        _yield(out, context.run(op.otherwise))
    return results


@emit.register
def _loop(op: ops.Loop, context: Context) -> list[Term]:
    """The emitted loop counts iterations, since the kernel's counter may go down, or wrap after its last value."""
    start, step = context[op.start], context[op.step]
    trips = _trips(start, context[op.stop], step) if op.stop else step.equals(0).choose(step.like(0), I64.limits[1])
    return (_for if constant_of(op.leave) is False else _while)(op, trips, context)


def _for(op: ops.Loop, trips: Term, context: Context) -> list[Term]:
    out, initial = context.out, [context[x] for x in op.initial]
    (results, assigned), (carried, _) = out.results(op.results), out.results(op.results)
    carrying = f" iter_args({_bound(carried, initial)}) -> ({_types(results)})" if results else ""
    context.accumulators.update(on_cube := accumulators(op, context))
    with out.counting(trips, assigned, carrying) as number:
        _yield(out, context.run(op.body, [context[op.start] + number * context[op.step], *carried])[1:])
    unwritten = [x in on_cube and not context.ranges.always_runs(op) for x in op.body.arguments[1:]]
    return [(trips > 0).choose(x, 0) if may_be else x for x, may_be in zip(results, unwritten)]


def _while(op: ops.Loop, trips: Term, context: Context) -> list[Term]:
    """The vendor's compiler fails on a tile that this carries in the cube unit."""
    out, initial = context.out, [trips.like(0), *(through_vector_unit(context[x]) for x in op.initial)]
    (results, assigned), (before, _), (after, _) = (out.results(op.body.arguments) for _ in range(3))
    types = _types(results)
    with out.region(f"{assigned}scf.while ({_bound(before, initial)}) : ({types}) -> ({types}) {{", ""):
        out.write(f"scf.condition({before[0] < trips}) {listed(before)} : {types}")
    with out.region(f"}} do {{ ^bb0({listed(x.typed for x in after)}):"):
        leave, *following = context.run(op.body, [context[op.start] + after[0] * context[op.step], *after[1:]])
        _yield(out, [leave.choose(trips, after[0] + 1), *(through_vector_unit(x) for x in following)])
    return results[1:]


def _trips(start: Term, stop: Term, step: Term) -> Term:
    """The distance is unsigned, so it cannot wrap. A count from 2^63 on is cut to what no device could run."""
    zero = step.like(0)
    up, down = zero < step, step < 0
    runs = up.choose(start < stop, down.choose(stop < start, step.out.constant(False, BOOL)))
    distance, size = up.choose(stop - start, start - stop), up.choose(step, down.choose(-step, 1))
    count = (distance - 1).binary("divui", size) + 1
    return runs.choose((count < 0).choose(count.like(I64.limits[1]), count), 0)
