"""Moves elements along an axis, by the plans from `layouts.moves`."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.lang.records import record
from tilewright.layouts.moves import AxisLayout, Leg, Parcel
from tilewright.lowering.backends.common.context import GpuContext, emits
from tilewright.lowering.backends.common.conversions import shuffled
from tilewright.lowering.backends.common.packing import pack, unpack
from tilewright.lowering.backends.common.scalars import TRUE, Int, Registers, Scalar, constant
from tilewright.semantic.ir import ops


@record
class _Delivery:
    """One thread's part in a `Message`."""

    values: Registers
    sends: Int
    receives: Int
    sender: Int
    """The number of the thread that it receives from."""
    targets: Sequence[int]
    """The registers of the result that it receives into."""


def _relay(op: ops.Relays, deliveries: Sequence[_Delivery], result: Registers, context: GpuContext) -> None:
    """Makes a delivery for each of the op's messages. A thread that receives nothing keeps what `result` has."""
    layout, dtype = context.layout(op.x), op.x.dtype
    messages, plan = op.messages(layout), context.lowered.exchanges.relay(op, layout)
    scratch, owns = context.scratch(plan.scratch_bytes), context.owns(layout)

    def cell(parcel: Parcel, thread: Int) -> tuple[Int, int]:
        """The address and the size of that sender's cell."""
        mask, size = messages[parcel.message].senders, (parcel.registers.stop - parcel.registers.start) * dtype.bytes
        strides = [(mask >> i & 1) * size << (mask % (1 << i)).bit_count() for i in range(mask.bit_length())]
        return scratch + thread.mapped(strides) + parcel.offset_bytes, size

    for number, parcels in enumerate(plan.rounds):
        if number:
            context.sync()
        for parcel in parcels:
            delivery = deliveries[parcel.message]
            words = pack(delivery.values[parcel.registers], dtype)
            context.isa.store_shared(*cell(parcel, context.role.thread), words, delivery.sends & owns)
        context.sync()
        for parcel in parcels:
            delivery = deliveries[parcel.message]
            targets = delivery.targets[parcel.registers]
            kept = pack([result[register] for register in targets], dtype)
            words = context.isa.load_shared(*cell(parcel, delivery.sender), kept, delivery.receives)
            for register, x in zip(targets, unpack(words, dtype, len(targets))):
                result[register] = x


def _thread_at(position: Int, along: AxisLayout, thread: Int) -> Int:
    """The thread that holds that position along the axis, and this thread's along the others."""
    return thread & ~along.threads_along | position.mapped(along.holders)


@emits(ops.Pick)
def _pick(op: ops.Pick, context: GpuContext) -> list[Registers]:
    """Every thread selects the registers that would be the row if it held it. Those that do hold it pass it on."""
    along, values, dtype = AxisLayout(context.layout(op.x), op.axis), context[op.x], op.x.dtype
    index, thread = context.scalar(op.index).to(32), context.role.thread
    row, in_registers = [values[register] for register in along.registers[0]], index & ~along.by_threads
    for position, registers in list(along.registers.items())[1:]:
        is_wanted = in_registers.equals(position)
        row = [is_wanted.select(values[register], x) for register, x in zip(registers, row)]
    holder = _thread_at(index, along, thread)
    if along.by_warps:
        delivery = _Delivery(row, thread.equals(holder), TRUE, thread, range(len(row)))
        _relay(op, [delivery], row := [constant(0, dtype)] * len(row), context)
    elif along.by_threads:
        row = shuffled(row, dtype, holder & along.layout.lanes - 1, context.isa)
    held = context.layout(op.result).held
    found = dict(zip(sorted(held), row))
    return [[found[at] for at in held]]


@emits(ops.Flip, ops.Shift)
def _move(op: ops.Flip | ops.Shift, context: GpuContext) -> list[Registers]:
    """A thread whose partner is in another warp first takes a wrong element from its own. The relay replaces it."""
    along, values, thread = AxisLayout(context.layout(op.x), op.axis), context[op.x], context.role.thread
    legs, own = op.legs(along.layout), thread.mapped(along.steps)
    result = list(context.spread(op.fill, len(values)) if isinstance(op, ops.Shift) else values)

    def partner(distance: int) -> Int:
        return own + distance if op.direction > 0 else Int(distance) - own

    def exists(position: Int, leg: Leg) -> Int:
        return TRUE if leg.is_total else (position & ~along.by_threads).equals(0)

    def is_far(position: Int, leg: Leg) -> Int:
        is_mixed = leg.in_thread or leg.across_lanes
        return exists(position, leg) & (((position ^ own) & along.by_warps).differs(0) if is_mixed else TRUE)

    # Distances that agree in the bits up to the lanes' highest lead to the same lane, and so share their shuffles.
    period = 1 << (along.by_threads - along.by_warps).bit_length()
    fetched: dict[int, dict[int, Scalar]] = {}
    for distance in dict.fromkeys(leg.distance % period for leg in legs if leg.across_lanes):
        wanted = sorted(
            {i for leg in legs if leg.across_lanes and leg.distance % period == distance for i in leg.sources}
        )
        lane = _thread_at(partner(distance), along, thread) & along.layout.lanes - 1
        fetched[distance] = dict(zip(wanted, shuffled([values[i] for i in wanted], op.x.dtype, lane, context.isa)))
    deliveries = []
    for leg in legs:
        sender = partner(leg.distance)
        if leg.in_thread or leg.across_lanes:
            found, takes = fetched[leg.distance % period] if leg.across_lanes else values, exists(sender, leg)
            for source, target in zip(leg.sources, leg.targets):
                result[target] = takes.select(found[source], result[target])
        if leg.message:
            sends, receives = is_far(partner(-op.direction * leg.distance), leg), is_far(sender, leg)
            sent = [values[source] for source in leg.sources]
            deliveries.append(_Delivery(sent, sends, receives, _thread_at(sender, along, thread), leg.targets))
    if deliveries:
        _relay(op, deliveries, result, context)
    return [result]
