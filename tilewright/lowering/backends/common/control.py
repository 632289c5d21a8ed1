"""A program's branches, loops and barriers on a GPU. Every thread of a role takes the same path through them."""

from __future__ import annotations

from collections.abc import Sequence

from mlir import ir

from tilewright.lowering.backends.common.context import GpuContext, emits
from tilewright.lowering.backends.common.flow import branch, has_next, repeat
from tilewright.lowering.backends.common.packing import pack, unpack
from tilewright.lowering.backends.common.scalars import FALSE, TRUE, Int, Registers, Scalar, integer
from tilewright.semantic.analysis.ranges import Range
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Region, Value
from tilewright.semantic.ir.dtypes import BOOL, I32, I64


class _Carrier:
    """Passes values through an MLIR region as one flat list.

    Integers go in 32 bits where that is enough. Narrow elements go in words, or each would take a register of its own.
    """

    def __init__(self, targets: Sequence[Value], context: GpuContext) -> None:
        self._targets, self._context = targets, context
        each = [self._types_of(x) for x in targets]
        self._sizes, self.types = list(map(len, each)), [x for kinds in each for x in kinds]

    def _is_narrow(self, value: Value) -> bool:
        return value.dtype is I64 and self._context.ranges[value].is_narrow

    def _is_packed(self, value: Value) -> bool:
        fills_words = value.is_tile and self._context.layout(value).size * value.dtype.bytes % I32.bytes == 0
        return fills_words and value.dtype.bytes < I32.bytes and value.dtype is not BOOL and not value.pending

    def _types_of(self, value: Value) -> list[ir.Type]:
        types = self._context.register_types(value)
        if self._is_packed(value):
            return [integer(32)] * (len(types) * value.dtype.bytes // I32.bytes)
        return [integer(32)] * len(types) if self._is_narrow(value) else types

    def flatten(self, sources: Sequence[Value]) -> Registers:
        flat: Registers = []
        for source, target in zip(sources, self._targets):
            registers = self._context.passed(source, target)
            if self._is_narrow(target):
                registers = [Int.of(x).to(32).value for x in registers]
            flat += pack(registers, target.dtype) if self._is_packed(target) else registers
        return flat

    def split(self, flat: Sequence[Scalar]) -> list[Registers]:
        stream, values = iter(flat), []
        for target, size in zip(self._targets, self._sizes):
            registers = [next(stream) for _ in range(size)]
            if self._is_narrow(target):
                registers = [Int.of(x).to(64, self._context.ranges[target].low < 0).value for x in registers]
            if self._is_packed(target):
                registers = unpack(registers, target.dtype, self._context.layout(target).size)
            values.append(registers)
        return values


@emits(ops.RoleBarrier)
def _role_barrier(op: ops.RoleBarrier, context: GpuContext) -> None:
    context.sync()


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
