"""`print` and `assert`. They write to the log that `abi` describes, and the kernel runs on.

So the device is never left in an error state, and nothing calls `printf`, which would serialize every `wgmma`.
"""

from __future__ import annotations

from tilewright.lowering.abi import LOG_ENTRIES, LOG_RECORD_BYTES, SlotKind
from tilewright.lowering.backends.common.context import GpuContext, emits
from tilewright.lowering.backends.common.grid import block_number
from tilewright.lowering.backends.common.packing import pack
from tilewright.lowering.backends.common.positions import Positions
from tilewright.lowering.backends.common.scalars import FALSE, Int
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Op, Value

_SITE, _BLOCK, _DETAILS = 4, 8, 16
"""Offsets in the log's header."""


def report_failure(op: Op, failed: Int, details: tuple[Int, Int], context: GpuContext) -> None:
    log, site = context.slot(SlotKind.LOG), Int(context.lowered.resources.sites[op] + 1)
    earlier = context.isa.set_if_zero(log + _SITE, site, failed)
    first = failed & earlier.equals(0)
    context.isa.store_global(log + _BLOCK, 8, [block_number(context.isa).value], first)
    for i, word in enumerate((context.role.copy, *details)):
        context.isa.store_global(log + _DETAILS + 4 * i, 4, [word.value], first)


@emits(ops.Assert)
def _assert(op: ops.Assert, context: GpuContext) -> None:
    layout = context.layout(op.condition)
    positions, failed, element = Positions(layout, context.role.thread), FALSE, Int(0)
    for register, holds in reversed(list(enumerate(map(Int.of, context[op.condition])))):
        failed, element = failed | ~holds, holds.choose(element, positions.row_major(register))
    report_failure(op, failed & context.owns(layout), (element, Int(0)), context)


@emits(ops.Print)
def _print(op: ops.Print, context: GpuContext) -> None:
    values = [(i, item) for i, item in enumerate(op.items) if isinstance(item, Value)]
    for i, value in values:
        layout = context.layout(value)
        positions = Positions(layout, context.role.thread)
        words = [Int.of(pack([x], value.dtype)[0]).to(64) for x in context[value]]
        _append(op, i, [(positions.row_major(r), word) for r, word in enumerate(words)], context.owns(layout), context)
    if not values:
        _append(op, 0, [(Int(0), Int(0, 64))], context.leader, context)
    context.sync()


def _append(op: ops.Print, item: int, elements: list[tuple[Int, Int]], when: Int, context: GpuContext) -> None:
    log = context.slot(SlotKind.LOG)
    first = context.isa.fetch_add(log, Int(len(elements)), when)
    head = (context.role.copy | item << 16).to(64) << 32 | context.lowered.resources.sites[op]
    for i, (element, bits) in enumerate(elements):
        address = log + (first + i + 1).to(64) * LOG_RECORD_BYTES
        fits = when & (first + i).less(LOG_ENTRIES, signed=False)
        context.isa.store_global(address, 16, [head.value, block_number(context.isa).value], fits)
        context.isa.store_global(address + 16, 16, [element.to(64).value, bits.value], fits)
