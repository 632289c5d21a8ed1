"""Loads small tiles and scalars into registers an iteration before they are needed.

    for i in range(n):                  gate = load(g[0])
        gate = load(g[i])               for i in range(n):
        ...                                 following = load(g[i + 1], mask=i + 1 < n)
                                            ...
                                            gate = following

It takes what no ring holds: strided scales, gates, indices, and the tiles of loops with no `dot`. An index that such a
load needs is then loaded another iteration earlier, and so on.
"""

from __future__ import annotations

from tilewright.lowering.builder import Builder
from tilewright.lowering.canonical.loops import NO_DIRECTION, direction_of, is_over_tiles
from tilewright.lowering.remarks import Remark, Rewrite
from tilewright.lowering.schedule.caution import Caution
from tilewright.lowering.schedule.costs import Costs
from tilewright.lowering.schedule.dependences import SharedState
from tilewright.lowering.schedule.register_prefetch import is_refill
from tilewright.semantic.analysis.analyses import Analyses
from tilewright.semantic.ir import ops, traits
from tilewright.semantic.ir.core import Op, Value, slice_within
from tilewright.semantic.ir.dataflow import remove_dead, users_in
from tilewright.semantic.ir.formulas import Formula
from tilewright.semantic.ir.ops.memory import tensor_orders

_REGISTERS, _REGISTERS_WITH_REDUCTIONS, _NEGLIGIBLE_REGISTERS = 16, 32, 2
"""Registers cost resident warps, which hide a load as well, unless a reduction makes them all wait together."""
_MOST_DEPTH = 3


def load_early(analyses: Analyses, caution: Caution, remarks: list[Remark]) -> bool:
    program, changed = analyses.program, False
    loops = [(op, context) for op, context in analyses.op_contexts() if isinstance(op, ops.Loop)]
    state, is_ordered = SharedState(analyses), bool(tensor_orders(program.body))
    parents = {op: region for region in program.body.regions() for op in region.ops}
    for loop, context in loops:
        is_helper = bool(context.role and context.role.warps)
        is_outer, over_tiles = not loop.is_innermost, is_over_tiles(loop, program)
        loads = [load for load in _awaited_loads(loop) if not is_outer or (load.result.is_scalar and not is_helper)]
        branches = [] if is_outer or is_helper or over_tiles else [x for op in loop.body.ops for x in op.regions]
        for op in (op for branch in branches for op in branch.walk() if isinstance(op, ops.Load) and op.view.is_global):
            why = "it is in a branch, or follows a `break` or a `continue`" if loop.stop else "the loop is a `while`"
            remarks.append(Remark(op.span, f"not loaded ahead: {why}"))
        if not loads:
            continue
        direction, multiplies = direction_of(loop, analyses.ranges), any(map(_multiplies, loop.body.walk()))
        reduces = any(isinstance(op, traits.Combines) for op in loop.body.walk())
        room = 0 if is_helper else _REGISTERS_WITH_REDUCTIONS if reduces and not multiplies else _REGISTERS
        room = min(room, _NEGLIGIBLE_REGISTERS) if caution else room
        # The user wrote no loop over tiles, and the rings have said why they left an epilogue's tile.
        explained = [load for load in loads if load.result.is_scalar or not over_tiles]
        if reason := _obstacle(loop, direction, is_ordered):
            remarks += [Remark(load.span, f"not loaded ahead: {reason}") for load in explained]
            continue
        ahead, costs = _Lookahead(loop, direction > 0, state), Costs(loop.body, program.target, context.warps)
        for depth in range(_MOST_DEPTH):
            chosen, sizes = [], {load: registers_of(load, costs, analyses) for load in loads}
            # While an iteration waits for one load, little is gained by holding the others.
            all_fit = sum(sizes.values()) <= room
            for load, size in sizes.items():
                fits = all_fit or size <= min(room, _NEGLIGIBLE_REGISTERS)
                if reason := ahead.obstacle(load) or (None if fits else "the loop's loads take too many registers"):
                    remarks += [Remark(load.span, f"not loaded ahead: {reason}")] * (depth == 0 and load in explained)
                else:
                    chosen.append(load)
                    room -= size
            if not chosen:
                break
            remarks += [
                Remark(load.span, "loaded into registers ahead of its use", Rewrite.EARLY_LOAD) for load in chosen
            ]
            at, changed = parents[loop].ops.index(loop), True
            parents[loop].ops[at:at], started = ahead.advance(chosen)
            loads = [load for load in _awaited_loads(loop) if load in started]
    if changed:
        remove_dead(program.body, also=(ops.Load,))
    return changed


def registers_of(load: ops.Load, costs: Costs, analyses: Analyses) -> int:
    """An element that is loaded by itself arrives in a register of its own."""
    is_packed = load.result.is_scalar or analyses.contiguity(load.view).vector > 1
    return max(costs.registers(load.result), 0 if is_packed else costs.elements(load.result))


def _multiplies(op: Op) -> bool:
    return isinstance(op, (traits.MultipliesAsynchronously, traits.MultipliesInRegisters))


def _awaited_loads(loop: ops.Loop) -> list[ops.Load]:
    """The loads from tensors whose results the same iteration uses."""
    users = users_in(loop.body)
    loads = [op for op in loop.body.ops if isinstance(op, ops.Load) and op.view.is_global]
    return [op for op in loads if any(user and not is_refill(user) for user in users[op.result])]


def _obstacle(loop: ops.Loop, direction: int, is_ordered: bool) -> str | None:
    if loop.stages == 1:
        return "its loop has `stages=1`"
    if is_ordered:
        return "the kernel has atomics with a memory order"
    return None if direction else NO_DIRECTION


class _Lookahead:
    def __init__(self, loop: ops.Loop, counts_up: bool, state: SharedState) -> None:
        self._loop, self._precedes, self._state = loop, Formula.LT if counts_up else Formula.GT, state

    def _slice(self, values: list[Value]) -> set[Value]:
        return slice_within(self._loop.body.ops, values)

    def obstacle(self, load: ops.Load) -> str | None:
        body, needed = self._loop.body, self._slice([load.result])
        sources = [op for op in body.ops if needed.intersection(op.results)]
        assumed = self._slice([op.condition for op in body.ops if isinstance(op, ops.Assume)]) & body.local_values()
        if needed.intersection(body.arguments[1:]):
            return "it depends on the iteration before"
        if any(op.regions for op in sources):
            return "its indices come from a branch, a loop or a reduction"
        if any(next(self._state.accesses(op), None) or getattr(op, "cache", None) == "cv" for op in sources):
            return "it depends on memory that may change"
        if not all(isinstance(op, ops.Load) or (op.pure and not _multiplies(op)) for op in sources):
            return "its indices come from a `dot` or an atomic"
        if load.result.is_tile and any(not isinstance(value.producer, ops.Constant) for value in needed & assumed):
            return "an `assume` on its indices says nothing of the next iteration's"
        return None

    def advance(self, loads: list[ops.Load]) -> tuple[list[Op], list[Op]]:
        """Returns the ops that must come before the loop, and those that it put at the top of the body."""
        loop, before, top = self._loop, Builder(self._loop.span), Builder(self._loop.span)
        first = self._load_at(loads, loop.start, before)
        following = self._load_at(loads, top.apply(Formula.ADD, loop.counter, loop.step), top)
        carried = {load.result: Value(load.result.type, load.result.name) for load in loads}
        loop.body.substitute(carried)
        loop.body.ops = [*top.ops, *(op for op in loop.body.ops if op not in loads)]
        for values in zip(first, carried.values(), following):
            loop.carry(*values)
        return before.ops, top.ops

    def _load_at(self, loads: list[ops.Load], counter: Value, build: Builder) -> list[Value]:
        loop, needed = self._loop, self._slice([load.result for load in loads])
        assert loop.stop is not None
        exists, value_map = build.apply(self._precedes, counter, loop.stop), {loop.counter: counter}
        for op in loop.body.ops:
            if needed.intersection(op.results):
                if isinstance(cloned := op.clone(value_map), ops.Load):
                    cloned.mask = build.apply(Formula.AND, cloned.mask, exists) if cloned.mask else exists
                build.add(cloned)
        return [value_map[load.result] for load in loads]
