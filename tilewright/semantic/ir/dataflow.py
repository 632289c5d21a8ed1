"""Which values are made from which, who uses them, and the removal of those that nothing needs."""

from __future__ import annotations

from collections import defaultdict

from tilewright.semantic.ir import ops, traits
from tilewright.semantic.ir.core import Op, Region, Value, reachable

Users = dict[Value, list[Op | None]]
"""The ops that use each value. None stands for a region that yields the value."""
LOADS_AND_CONTROL = (ops.Load, traits.ControlFlow)


def dependencies(body: Region, with_controls: bool = False) -> dict[Value, list[Value]]:
    """What each value is made from. `with_controls` adds control dependences: what decides the path that it takes."""
    sources: dict[Value, list[Value]] = {}
    for op in body.walk():
        if isinstance(op, traits.ControlFlow):
            path = op.controls if with_controls else []
            for *passed, result in op.ties():
                sources[result] = [*passed, *path]
                if isinstance(op, ops.Loop):
                    sources[passed[1]] = [result]
            if isinstance(op, ops.Loop):
                sources[op.counter] = path
        else:
            needs = [*op.operands, *(value for region in op.regions for value in region.results)]
            sources.update(dict.fromkeys(op.results, needs))
    return sources


def remove_dead(body: Region, keep_ops: bool = False, also: tuple[type[Op], ...] = ()) -> None:
    """Dead code elimination. `keep_ops` removes only unused results of loops and branches, so every op is checked.

    Unused loads, loops and branches stay, for the simulator to check their bounds and races, unless they are in `also`.
    """
    sources, needed = dependencies(body, with_controls=True), set[Op]()
    removable: tuple[type[Op], ...] = (traits.AllocatesBuffer, *also)

    def mark(op: Op) -> bool:
        regions = op.regions if isinstance(op, traits.ControlFlow) else ()
        holds_needed = [mark(inner) for region in regions for inner in region.ops]
        if keep_ops or not (op.pure or isinstance(op, removable)) or any(holds_needed):
            needed.add(op)
        return op in needed

    for op in body.ops:
        mark(op)
    live = reachable((value for op in needed for value in op.controls), sources)

    def sweep(region: Region) -> None:
        region.ops = [op for op in region.ops if op in needed or live.intersection(op.results)]
        for op in region.ops:
            if isinstance(op, traits.ControlFlow):
                op.keep_results([value in live for value in op.results])
                for inner in op.regions:
                    sweep(inner)

    sweep(body)


def used_values(body: Region) -> set[Value]:
    used = {value for op in body.walk() for value in op.operands}
    return used.union(*(region.results for region in body.regions()))


def users_in(body: Region) -> Users:
    """The users of each value, in program order."""
    users: Users = defaultdict(list)

    def visit(region: Region) -> None:
        for op in region.ops:
            for value in op.operands:
                users[value].append(op)
            for inner in op.regions:
                visit(inner)
        for value in region.results:
            users[value].append(None)

    visit(body)
    return users
