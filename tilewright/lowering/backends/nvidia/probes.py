"""The code of the probes that `lowering/probes/` has planned.

A warp's place in its buffer lives in PTX registers that are declared here by name, so that no branch or loop has to
carry it. Each piece of inline PTX starts with a comment, by which the report finds it and leaves it out of its counts.
"""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.lowering.abi import SlotKind
from tilewright.lowering.backends.common.context import GpuContext
from tilewright.lowering.backends.common.packing import pack
from tilewright.lowering.backends.common.scalars import Int
from tilewright.lowering.backends.nvidia.ptx import Operands
from tilewright.lowering.probes import plan
from tilewright.lowering.probes.plan import HEADER_BYTES, SAMPLE_BYTES, ReadClock, StoreBatch

_AT, _END, _CYCLE = "%probe_at", "%probe_end", "%probe_cycle"
"""Offsets in the buffer, and this lane's reading in the current batch. In a block that is not recorded, `_END` is 0."""
_TEMPORARIES = ".reg .pred p; .reg .b32 offset, word, other, low, high; .reg .b64 address, time"


def _emit(name: Operands, comment: str, *statements: str) -> None:
    name.emit(f"// probe {comment}\n{{\n" + "".join(f"{text};\n" for text in (_TEMPORARIES, *statements)) + "}")


def _parameter(name: str, context: GpuContext) -> Int:
    return context.slot(SlotKind.SCALAR, name)


def _lane(context: GpuContext) -> Int:
    """An elected thread counts as lane 0."""
    return context.role.thread & context.target.lanes - 1


def _address(name: Operands, context: GpuContext) -> list[str]:
    return ["cvt.u64.u32 address, offset", f"add.u64 address, address, {name(_parameter(plan.BUFFER, context))}"]


def _write_header(name: Operands, start: int, context: GpuContext) -> list[str]:
    """Writes the half of the header that starts at that byte. Its last word comes from `other`."""
    return [
        "mov.u32 word, %clock",
        f"setp.gt.u32 p, {_END}, 0",
        f"setp.eq.and.u32 p, {name(_lane(context))}, 0, p",
        f"sub.u32 offset, {_END}, {name(_parameter(plan.WARP_BYTES, context).to(32))}",
        *_address(name, context),
        "mov.u64 time, %globaltimer",
        "mov.b64 {low, high}, time",
        f"add.u64 address, address, {start}",
        "@p st.global.v4.b32 [address], {low, high, word, other}",
    ]


def declare() -> None:
    Operands().emit(f".reg .b32 {_AT}, {_END}, {_CYCLE};")


def start(context: GpuContext, block: Int) -> None:
    rate, size = _parameter(plan.RATE, context), _parameter(plan.WARP_BYTES, context).to(32)
    position = block * rate + _parameter(plan.PHASE, context)
    first = ((position >> 32).to(32) * context.lowered.roles.warps + context.block.warp) * size
    end = position.to(32).to(64).less(rate, signed=False).choose(first + size, Int(0))
    name = Operands()
    setup = [f"mov.u32 {_AT}, {name(first + HEADER_BYTES)}", f"mov.u32 {_END}, {name(end)}", f"mov.u32 {_CYCLE}, 0"]
    _emit(name, str(plan.START), *setup, "mov.u32 other, %smid", *_write_header(name, 0, context))


def stop(context: GpuContext) -> None:
    name = Operands()
    room = _parameter(plan.WARP_BYTES, context).to(32) - HEADER_BYTES
    count = [f"sub.u32 other, {_AT}, {_END}", f"add.u32 other, other, {name(room)}"]
    _emit(name, "end", *count, *_write_header(name, HEADER_BYTES // 2, context))


def rejoin() -> None:
    """After an elected thread has run a role alone, tells the other lanes how far it has written."""
    _emit(Operands(), "state", f"redux.sync.max.u32 {_AT}, {_AT}, 0xffffffff")


def emit_step(step: ReadClock | StoreBatch, context: GpuContext) -> None:
    name = Operands()
    if isinstance(step, StoreBatch):
        _emit(name, "state", *_store_batch(name, step, context))
    elif not step.lane and not step.awaited:
        _emit(name, str(step.probe), f"mov.u32 {_CYCLE}, %clock")
    else:
        # The clock is read under a predicate that depends on the loads, and so only after they have arrived.
        lane = (_first_and_last(step, context) & _parameter(plan.ZERO, context).to(32)) + step.lane
        reading = f"setp.ge.u32 p, {name(_lane(context), lane)}", f"@p mov.u32 {_CYCLE}, %clock"
        _emit(name, str(step.probe), *reading)


def _first_and_last(step: ReadClock, context: GpuContext) -> Int:
    """A word that depends on the first and the last register of each awaited load."""
    word = Int(0)
    for value in step.awaited:
        for element in context[value][:: max(1, len(context[value]) - 1)]:
            word |= Int.of(pack([element], value.dtype)[0]).to(32)
    return word


def _store_batch(name: Operands, batch: StoreBatch, context: GpuContext) -> Sequence[str]:
    lane = name(_lane(context))
    return [
        f"mad.lo.u32 offset, {lane}, {SAMPLE_BYTES}, {_AT}",
        f"setp.lt.u32 p, {lane}, {batch.count}",
        f"setp.lt.and.u32 p, offset, {_END}, p",
        *_address(name, context),
        f"add.u32 word, {lane}, {batch.first}",
        f"@p st.global.v2.b32 [address], {{{_CYCLE}, word}}",
        f"add.u32 {_AT}, {_AT}, {SAMPLE_BYTES * batch.count}",
    ]
