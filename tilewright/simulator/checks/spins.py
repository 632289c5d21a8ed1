"""Finds what a loop's exit depends on, so that an iteration that changes none of it is known to be a spin.

In `while atomic_load(flag[0]) == 0: tries += 1`, the exit depends only on the tensor `flag`. `tries` changes in
every iteration, but has no effect on the exit.
"""

from __future__ import annotations

from collections import defaultdict

from tilewright.lang.records import record
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Op, Value
from tilewright.semantic.ir.effects import effects_of
from tilewright.semantic.ir.ops.memory import root_buffer


@record
class ExitDependence:
    carried: tuple[Value, ...]
    """The arguments of the loop's body that the exit depends on, which may include the counter."""
    memories: tuple[Value, ...]
    reads: tuple[Op, ...] = ()
    """The ops through which the exit depends on those memories."""


def exit_dependence(loop: ops.Loop) -> ExitDependence:
    sources: dict[Value, list[Value]] = defaultdict(list)
    read: dict[Value, list[Value]] = {}
    for op in (loop, *loop.body.walk()):
        if isinstance(op, ops.Loop):
            for initial, argument, following, result in op.ties():
                sources[argument] += [following] if op is loop else [initial, following]
                sources[result] += [argument, op.leave, op.counter]
            sources[op.counter] += [] if op is loop else [x for x in (op.start, op.stop, op.step) if x]
        elif isinstance(op, ops.If):
            for first, second, result in op.ties():
                sources[result] += [first, second, op.condition]
        else:
            for result in op.results:
                sources[result] += op.operands + [value for region in op.regions for value in region.results]
                read[result] = [root_buffer(effect.view.memory) for effect in effects_of(op)]
    reached, stack = {loop.leave: None}, [loop.leave]
    while stack:
        fresh = [value for value in dict.fromkeys(sources[stack.pop()]) if value not in reached]
        reached.update(dict.fromkeys(fresh))
        stack += fresh
    memories = dict.fromkeys(memory for value in reached for memory in read.get(value, ()))
    reads = tuple(value.producer for value in reached if read.get(value) and value.producer)
    return ExitDependence(tuple(value for value in loop.body.arguments if value in reached), tuple(memories), reads)
