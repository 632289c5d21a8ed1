"""Unroll and jam along an axis of the grid: a block does the work of two neighbours, and what they share only once.

    for k in range(0, K, BK):                     for k in range(0, K, BK):
        acc = dot(load(a[row, k]),                    x = load(a[row, k])
                  load(b[k, col]), acc)               acc = dot(x, load(b[k, col]), acc)
    store(c[row, col], acc)                           twin = dot(x, load(b[k, col + BN]), twin)
                                                  store(c[row, col], acc); store(c[row, col + BN], twin)

Each tile keeps its own accesses to the tensors that the kernel writes, in their order. So the result is one of the ways
in which the two blocks could have interleaved. `coarsening.py` says when that pays.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from tilewright.lowering.builder import Builder, replace_ops
from tilewright.lowering.canonical.cleanup import eliminate_common_scalars
from tilewright.semantic.analysis.analyses import Analyses
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Op, Region, Value, needed_by, reachable
from tilewright.semantic.ir.dataflow import dependencies
from tilewright.semantic.ir.dtypes import I64
from tilewright.semantic.ir.formulas import Formula
from tilewright.semantic.ir.ops import Quantity
from tilewright.semantic.ir.program import Program
from tilewright.semantic.ir.size_expressions import Apply

_JAMMABLE = (ops.Load, ops.Store, ops.Loop, ops.If, ops.Assume)


def why_not_jammable(program: Program) -> str | None:
    """Blocks with atomics may wait for each other, and each block has its own buffers and barriers."""
    if program.cluster_size > 1 or program.resident:
        return "the kernel has clusters or resident blocks of its own"
    other = next((op for op in program.body.walk() if not (op.pure or isinstance(op, _JAMMABLE))), None)
    return f"line {other.span.in_user_code().line} is more than loads, stores and arithmetic" if other else None


def dots_in(op: Op) -> list[ops.Dot]:
    return [inner for region in op.regions for inner in region.walk() if isinstance(inner, ops.Dot)]


def varying_along(analyses: Analyses, axis: int) -> set[Value] | None:
    """The values in which neighbours may differ. None if one of them decides whether, or how often, a `dot` runs."""
    every = list(analyses.program.body.walk())
    varying = _varying(analyses, [op.result for op in every if _quantity(op, axis) is Quantity.PROGRAM_ID])
    return None if any(varying.intersection(op.controls) and dots_in(op) for op in every) else varying


def _quantity(op: Op, axis: int) -> Quantity | None:
    return op.quantity if isinstance(op, ops.Position) and op.axis == axis else None


def _varying(analyses: Analyses, ids: Iterable[Value]) -> set[Value]:
    body, storage, users = analyses.program.body, analyses.storage, defaultdict[Value, list[Value]](list)
    for value, sources in dependencies(body, with_controls=True).items():
        for source in sources:
            users[source].append(value)
    written = {storage(op.view.memory) for op in body.walk() if isinstance(op, ops.Store)}
    loads = [op.result for op in body.walk() if isinstance(op, ops.Load) and storage(op.view.memory) in written]
    return reachable([*ids, *loads], users)


def jam_neighbours(analyses: Analyses, axis: int) -> set[Op]:
    """Halves the grid along an axis that is even, and that `varying_along` allows. Returns the second tile's ops."""
    program, head = analyses.program, Builder(analyses.program.span)
    first, count = (
        head.apply(Formula.MUL, head.add(ops.Position(quantity, axis, span=head.span)).result, 2)
        for quantity in (Quantity.PROGRAM_ID, Quantity.NUM_PROGRAMS)
    )
    doubled: dict[Quantity | None, list[Value]] = {Quantity.PROGRAM_ID: [first], Quantity.NUM_PROGRAMS: [count]}
    replace_ops(program.body, lambda op, _: doubled.get(_quantity(op, axis)))
    before = set(program.body.walk())
    _jam(program.body, _varying(analyses, [first]), {first: head.apply(Formula.ADD, first, 1)})
    twins = set(program.body.walk()) - before
    program.body.ops[:0] = head.ops
    program.require_even(axis)
    x, y, z = (Apply(Formula.FLOOR_DIV, I64, (side, 2)) if i == axis else side for i, side in enumerate(program.grid))
    program.grid = x, y, z
    eliminate_common_scalars(program.body)
    pairable = tuple(other for other in analyses.specialization.pairable if other != axis)  # Half of it may be odd.
    analyses.specialization = replace(analyses.specialization, pairable=pairable)
    analyses.invalidate()
    return twins


def _jam(region: Region, varying: set[Value], twin: dict[Value, Value]) -> None:
    """Between the loops and branches that hold `dot`s, one tile's ops all come before the other's."""
    done, waiting = list[Op](), list[Op]()
    for op in region.ops:
        if isinstance(op, (ops.Loop, ops.If)) and dots_in(op):
            done, waiting = done + waiting, []
            _jam_control(op, varying, twin)
        elif varying.intersection((*needed_by(op), *op.results)) or ops.Store in map(type, Region([], [op]).walk()):
            waiting.append(op.clone(twin))
        done.append(op)
    region.ops = done + waiting


def _jam_control(op: ops.Loop | ops.If, varying: set[Value], twin: dict[Value, Value]) -> None:
    ties = [tie for tie in op.ties() if tie[-1] in varying]
    if isinstance(op, ops.Loop):
        twin.update((carried, replace(carried)) for _, carried, _, _ in ties)
    for region in op.regions:
        _jam(region, varying, twin)
    for *passed, result in ties:
        second = [twin.get(value, value) for value in passed]
        if isinstance(op, ops.Loop):
            op.carry(*second)
        else:
            op.results.append(Value(result.type, producer=op))
            for region, value in zip(op.regions, second):
                region.results.append(value)
        twin[result], op.results[-1].name = op.results[-1], result.name
