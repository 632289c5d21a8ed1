"""Moves a tile between layouts, by the plan from `layouts.conversion`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

from tilewright.layouts.conversion import ThroughShared, WithinWarp
from tilewright.layouts.gf2 import Subspace, combinations, combine
from tilewright.layouts.registers import RegisterLayout
from tilewright.layouts.shared_access import register_groups
from tilewright.lowering.backends.common.context import GpuContext, emits
from tilewright.lowering.backends.common.isa import Isa
from tilewright.lowering.backends.common.packing import pack, unpack
from tilewright.lowering.backends.common.scalars import Int, Registers, Scalar
from tilewright.lowering.backends.common.shared_memory import Placement
from tilewright.lowering.memory.exchanges import padded_bytes
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.dtypes import DType


def convert(
    values: Sequence[Scalar], source: RegisterLayout, destination: RegisterLayout, dtype: DType, context: GpuContext
) -> Registers:
    if source == destination:
        return list(values)
    plan = context.lowered.exchanges.conversion(source, destination, dtype)
    if isinstance(plan, ThroughShared):
        return through_shared(values, plan, dtype, context)
    return _within_warp(values, plan, source, destination, dtype, context)


def _shuffle(word: Scalar, lane: Int, butterfly: bool, isa: Isa) -> Scalar:
    if word.type.width == 32:
        return isa.shuffle(word, lane, butterfly)
    low, high = (Int(isa.shuffle((Int.of(word) >> n).to(32).value, lane, butterfly)).to(64) for n in (0, 32))
    return (low | high << 32).value


def shuffled(values: Sequence[Scalar], dtype: DType, lane: Int, isa: Isa, butterfly: bool = False) -> Registers:
    """Fetches the values from another lane. Elements narrower than 32 bits share a shuffle."""
    bits, result = max(32, dtype.bits), []
    each = bits // (8 * dtype.bytes)
    for start in range(0, len(values), each):
        part = [*values[start : start + each], *[values[-1]] * each][: each if len(values) > start + 1 else 1]
        result += unpack([_shuffle(pack(part, dtype, bits)[0], lane, butterfly, isa)], dtype, len(part))
    return result[: len(values)]


def through_shared(values: Sequence[Scalar], plan: ThroughShared, dtype: DType, context: GpuContext) -> Registers:
    scratch = context.scratch(padded_bytes(plan, context.target))
    placement = Placement(scratch, plan.window, [Int(0)], dtype, context.role.thread, context.isa)
    result: dict[int, Scalar] = {}
    # The code around it counts on one barrier. After that, warps that keep their own elements need not meet.
    between_rounds = context.converge if plan.stays_in_warps else context.sync
    for number, (written, read) in enumerate(plan.rounds):
        if number:
            between_rounds()
        placement.write(plan.source, plan.write, [values[i] for i in written])
        (between_rounds if number else context.sync)()
        result.update(zip(read, placement.read(plan.destination, plan.read)))
    return [result[register] for register in range(len(result))]


def _within_warp(
    values: Sequence[Scalar],
    plan: WithinWarp,
    source: RegisterLayout,
    destination: RegisterLayout,
    dtype: DType,
    context: GpuContext,
) -> Registers:
    thread, (numbers, lanes) = context.role.thread, zip(*plan.threads)
    choices = combinations(Subspace(numbers).reduced_basis())
    chosen, lane = thread.mapped(numbers), (thread & source.lanes - 1) ^ thread.mapped(lanes)
    wants = {choice: chosen.equals(choice) for choice in choices[1:]}

    def origin(register: int) -> tuple[int, int]:
        repeat, within = divmod(register, 1 << len(destination.register))
        number, flip = (combine([move[i] for move in plan.register], within) for i in (0, 1))
        return repeat << len(source.register) | number, flip

    @cache
    def fetch(registers: tuple[int, ...], flip: int) -> Registers:
        elements = [values[register] for register in registers]
        return shuffled(elements, dtype, lane ^ flip, context.isa) if flip or any(lanes) else elements

    result: Registers = [None] * destination.size
    for group in register_groups(destination, plan.word):
        registers, flip = [origin(register)[0] for register in group], origin(group[0])[1]
        found = fetch(tuple(registers), flip)
        for choice, wanted in wants.items():
            others = fetch(tuple(register ^ choice for register in registers), flip)
            found = [wanted.select(new, old) for new, old in zip(others, found)]
        for register, x in zip(group, found):
            result[register] = x
    return result


@emits(ops.ConvertLayout)
def _convert_layout(op: ops.ConvertLayout, context: GpuContext) -> list[Registers]:
    return [convert(context[op.x], context.layout(op.x), context.layout(op.result), op.x.dtype, context)]
