"""A program's branches and loops on a GPU. Every thread of a role takes the same path through them."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.lowering.backends.common.context import GpuContext, emits
from tilewright.lowering.backends.common.flow import branch, has_next, repeat
from tilewright.lowering.backends.common.scalars import FALSE, TRUE, Int, Registers, Scalar, integer
from tilewright.semantic.analysis.ranges import Range
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Region, Value
from tilewright.semantic.ir.dtypes import I32, I64


class _Carrier:
    """Passes values through an MLIR region as one flat list, in 32 bits where that is enough."""

    def __init__(self, targets: Sequence[Value], context: GpuContext) -> None:
        self._targets, self._context = targets, context
        self._narrow = [x.dtype is I64 and context.ranges[x].is_narrow for x in targets]
        each = [context.register_types(x) for x in targets]
        self._sizes = list(map(len, each))
        self.types = [integer(32) if narrow else x for kinds, narrow in zip(each, self._narrow) for x in kinds]

    def flatten(self, sources: Sequence[Value]) -> Registers:
        return [
            Int.of(x).to(32).value if narrow else x
            for source, target, narrow in zip(sources, self._targets, self._narrow)
            for x in self._context.passed(source, target)
        ]

    def split(self, flat: Sequence[Scalar]) -> list[Registers]:
        stream, values = iter(flat), []
        for target, size, narrow in zip(self._targets, self._sizes, self._narrow):
            registers = [next(stream) for _ in range(size)]
            signed = narrow and self._context.ranges[target].low < 0
            values.append([Int.of(x).to(64, signed).value for x in registers] if narrow else registers)
        return values


@emits(ops.If)
def _if(op: ops.If, context: GpuContext) -> list[Registers]:
    carrier = _Carrier(op.results, context)

    def arm(region: Region) -> Registers:
        context.emit_body(region)
        return carrier.flatten(region.results)

    condition = context.scalar(op.condition)
    return carrier.split(branch(condition, lambda: arm(op.then), lambda: arm(op.otherwise), carrier.types))


@emits(ops.Loop)
def _loop(op: ops.Loop, context: GpuContext) -> list[Registers]:
    ranges, inside = context.ranges, op.body.arguments[1:]
    counted, stride = ranges[op.counter], ranges[op.step]
    following = Range(counted.low + min(stride.low, 0), counted.high + max(stride.high, 0))
    narrow = following.fits(I32) and all(ranges[x].is_narrow for x in (op.start, op.step, op.stop or op.start))
    bits, carrier = 32 if narrow else 64, _Carrier(inside, context)
    start, step, stop = (context.scalar(x).to(bits) for x in (op.start, op.step, op.stop or op.start))
    up = TRUE if stride.low > 0 else FALSE if stride.high <= 0 else step.like(0).less(step)
    down = TRUE if stride.high < 0 else FALSE if stride.low >= 0 else step.less(0)

    def before_stop(counter: Int) -> Int:
        return (up & counter.less(stop) | down & stop.less(counter)) if op.stop else up | down

    def iteration(carried: list[Scalar]) -> tuple[Int, Registers]:
        counter = Int(carried[0], bits)
        context.values[op.counter] = [counter.to(64, signed=counted.low < 0).value]
        context.values.update(zip(inside, carrier.split(carried[1:])))
        with context.as_thread(context.thread_in_iteration(op)):
            context.emit_body(op.body)
        may_wrap = op.stop and not following.fits(I64)
        more = has_next(counter, step, stop, up) if may_wrap else before_stop(counter + step)
        return more & ~context.scalar(op.leave), [(counter + step).value, *carrier.flatten(op.body.results[1:])]

    last = repeat(before_stop(start), [start.value, *carrier.flatten(op.initial)], iteration)
    context.values.update(zip(inside, carrier.split(last[1:])))
    return [context.passed(x, result) for x, result in zip(inside, op.results)]
