"""Branches and loops of the program. Every thread of a role takes the same path through them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tilewright.lowering.backends.common.flow import branch, repeat
from tilewright.lowering.backends.common.scalars import FALSE, TRUE, Int, Scalar, integer
from tilewright.lowering.backends.nvidia import ptx
from tilewright.lowering.backends.nvidia.context import Context, Registers, ThreadContext, emits
from tilewright.lowering.backends.nvidia.mma import passed, register_types
from tilewright.semantic.analysis.ranges import Range
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Region, Value
from tilewright.semantic.ir.dtypes import I32, I64


class _Carrier:
    """Passes values through an MLIR region as one flat list, in 32 bits where that is enough."""

    def __init__(self, targets: Sequence[Value], context: Context) -> None:
        self._targets, self._context = targets, context
        self._narrow = [x.dtype is I64 and context.ranges[x].is_narrow for x in targets]
        each = [register_types(x, context) for x in targets]
        self._sizes = list(map(len, each))
        self.types = [integer(32) if narrow else x for kinds, narrow in zip(each, self._narrow) for x in kinds]

    def flatten(self, sources: Sequence[Value]) -> Registers:
        return [
            Int.of(x).to(32).value if narrow else x
            for source, target, narrow in zip(sources, self._targets, self._narrow)
            for x in passed(source, target, self._context)
        ]

    def split(self, flat: Sequence[Scalar]) -> list[Registers]:
        stream, values = iter(flat), []
        for target, size, narrow in zip(self._targets, self._sizes, self._narrow):
            registers = [next(stream) for _ in range(size)]
            signed = narrow and self._context.ranges[target].low < 0
            values.append([Int.of(x).to(64, signed).value for x in registers] if narrow else registers)
        return values


@emits(ops.If)
def _if(op: ops.If, context: Context) -> list[Registers]:
    carrier = _Carrier(op.results, context)

    def arm(region: Region) -> Registers:
        context.emit(region.ops)
        return carrier.flatten(region.results)

    condition = context.scalar(op.condition)
    return carrier.split(branch(condition, lambda: arm(op.then), lambda: arm(op.otherwise), carrier.types))


@emits(ops.Loop)
def _loop(op: ops.Loop, context: Context) -> list[Registers]:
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

    def trip(carried: list[Scalar]) -> tuple[Int, Registers]:
        counter = Int(carried[0], bits)
        context.values[op.counter] = [counter.to(64, signed=counted.low < 0).value]
        context.values.update(zip(inside, carrier.split(carried[1:])))
        with context.seated(_seat_for_trip(op, context)):
            context.emit(op.body.ops)
        if following.fits(I64) or not op.stop:
            more = before_stop(counter + step)
        else:  # The next count might wrap, but the distance to the end cannot.
            more = up.choose(step, step.like(0) - step).less(up.choose(stop - counter, counter - stop), signed=False)
        return more & ~context.scalar(op.leave), [(counter + step).value, *carrier.flatten(op.body.results[1:])]

    last = repeat(before_stop(start), [start.value, *carrier.flatten(op.initial)], trip)
    context.values.update(zip(inside, carrier.split(last[1:])))
    return [passed(x, result, context) for x, result in zip(inside, op.results)]


def _seat_for_trip(op: ops.Loop, context: Context) -> ThreadContext:
    """A loop that has `mma`s and reduces their results is short of registers, and addresses hoisted out of it spill.

    LLVM cannot hoist what derives from a thread number that is pinned in each trip.
    """
    kinds, seat = {type(inner) for inner in op.body.ops}, context.seat
    return replace(seat, thread=Int(ptx.pin([seat.thread.value])[0])) if {ops.Mma, ops.Reduce} <= kinds else seat
