"""The memory from which a driver copies a kernel's parameters.

It takes one pointer for each parameter, so their order in memory is free. The fields that change between calls are
adjacent, starting with the stream at the end of the driver's own header, so one `pack_into` writes them all:

    | header | tensor maps | addresses | scalars that were passed | strides, dimensions, the grid, default scalars |
"""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Sequence
from functools import partial
from typing import assert_never

from tilewright.lowering.abi import Interface, Slot, SlotKind
from tilewright.runtime.calls.plans import Plan
from tilewright.targets.nvidia import TENSOR_MAP_BYTES

_SLOT_BYTES = 8
_ADDRESS = struct.Struct("<Q")
_MAP_ALIGNMENT_BYTES = 64


class Parameters:
    """`write(stream, *attributes, *maps, *addresses, *scalars)` fills the block. One thread at a time may use it."""

    launch: Callable[[], int]
    """Returns the driver's status."""
    ask_context: Callable[[], int]
    """Puts the thread's context into `context[0]`."""
    context: memoryview

    def __init__(
        self,
        interface: Interface,
        plan: Plan,
        tensors: Sequence[str],
        scalars: Sequence[str],
        header_bytes: int,
        header_end: struct.Struct,
    ) -> None:
        """`header_end` is the part of the header that each launch writes: the stream, and any attributes."""
        varying = [(Slot(SlotKind.TENSOR_MAP, "", i), TENSOR_MAP_BYTES) for i in range(len(interface.tensor_maps))]
        varying += [(Slot(SlotKind.POINTER, name), _SLOT_BYTES) for name in tensors]
        varying += [(Slot(SlotKind.SCALAR, name), _SLOT_BYTES) for name in scalars]
        offsets, end = {}, 0
        for slot, size in varying:
            offsets[slot], end = end, end + size
        size_bytes = header_bytes + _MAP_ALIGNMENT_BYTES + end + _SLOT_BYTES * len(interface.slots)
        self._memory = ctypes.create_string_buffer(size_bytes)
        self._start = header_bytes + -(ctypes.addressof(self._memory) + header_bytes) % _MAP_ALIGNMENT_BYTES
        self._log: int | None = None

        pointers = []
        for slot in interface.slots:
            offset = offsets.get(Slot(slot.kind, "", slot.index) if slot.kind is SlotKind.TENSOR_MAP else slot)
            if offset is None:
                offset, end = end, end + _SLOT_BYTES
                struct.pack_into("8s", self._memory, self._start + offset, _constant(slot, plan))
            if slot.kind is SlotKind.LOG:
                self._log = offset
            pointers.append(ctypes.addressof(self._memory) + self._start + offset)
        self._pointers = (ctypes.c_void_p * max(1, len(pointers)))(*pointers)
        self.pointers = ctypes.addressof(self._pointers)
        form = f"{TENSOR_MAP_BYTES}s" * len(interface.tensor_maps) + "Q" * len(tensors) + "8s" * len(scalars)
        self._stream_at = self._start - header_end.size
        self.write = partial(struct.Struct(header_end.format + form).pack_into, self._memory, self._stream_at)

    @property
    def stream(self) -> int:
        return _ADDRESS.unpack_from(self._memory, self._stream_at)[0]

    def set_log(self, address: int) -> None:
        if self._log is not None:
            _ADDRESS.pack_into(self._memory, self._start + self._log, address)


def _constant(slot: Slot, plan: Plan) -> bytes:
    match slot.kind:
        case SlotKind.SCALAR:
            return plan.scalars[slot.name].tobytes()
        case SlotKind.STRIDE:
            number = plan.tensors[slot.name].strides[slot.index]
        case SlotKind.DIMENSION:
            number = plan.dimensions[slot.name]
        case SlotKind.NUM_SMS:
            number = plan.num_sms
        case SlotKind.GRID:
            number = plan.grid[slot.index]
        case SlotKind.LOG:
            number = 0
        case SlotKind.POINTER | SlotKind.TENSOR_MAP:
            raise AssertionError(f"{slot} does not belong to this call")
        case _:
            assert_never(slot.kind)
    return struct.pack("<q", number)
