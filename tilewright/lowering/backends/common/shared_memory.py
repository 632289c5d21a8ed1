"""Addresses in shared memory, and moving a thread's registers to and from them by a `SharedAccess` plan."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from tilewright.lang.records import record
from tilewright.layouts.registers import RegisterLayout
from tilewright.layouts.shapes import Coordinate
from tilewright.layouts.shared_access import Instruction, SharedAccess, Window
from tilewright.lowering.backends.common.addresses import element_offset, window_addresses
from tilewright.lowering.backends.common.context import GpuContext
from tilewright.lowering.backends.common.isa import Isa
from tilewright.lowering.backends.common.packing import pack, pick_byte, unpack, word_bits
from tilewright.lowering.backends.common.positions import Positions
from tilewright.lowering.backends.common.scalars import Int, Registers
from tilewright.semantic.ir.dtypes import DType
from tilewright.semantic.ir.views import View


@record
class Placement:
    """A window of a buffer, as one thread sees it: the buffer's address, and the origin along each dimension."""

    base: Int
    window: Window
    origins: Sequence[Int]
    dtype: DType
    thread: Int
    isa: Isa
    peer: bool = False

    @staticmethod
    def of(view: View, context: GpuContext) -> Placement:
        assert view.memory.shared_layout is not None
        window = context.lowered.analyses.window(view, view.memory.shared_layout)
        origins = [context.scalar(index.origin).to(32) for index in view.indices]
        base, thread = base_address(view, context), context.role.thread
        return Placement(base, window, origins, view.dtype, thread, context.isa, view.peer is not None)

    def addresses(self, layout: RegisterLayout, threads: Sequence[Coordinate] | None = None) -> Callable[[int], Int]:
        return window_addresses(self.base, self.window, self.origins, Positions(layout, self.thread, threads))

    def _steps(self, layout: RegisterLayout, plan: SharedAccess) -> Iterator[tuple[Int, list[int]]]:
        address = self.addresses(layout, plan.lanes + layout.warp)
        return ((address(group[0]), group) for group in plan.groups(layout))

    def write(self, layout: RegisterLayout, plan: SharedAccess, values: Registers, mask: Sequence[Int] = ()) -> None:
        matrices = plan.instruction is not Instruction.VECTOR
        idle = layout.replica_bits & -layout.lanes if matrices else layout.replica_bits
        owner = (self.thread & idle).equals(0)
        for address, group in self._steps(layout, plan):
            words = pack([values[register] for register in group], self.dtype)
            if matrices:
                self.isa.store_matrices(address, words, plan.instruction is Instruction.TRANSPOSED_MATRIX, owner)
            else:
                when = owner & mask[group[0]] if mask else owner
                self.isa.store_shared(address, len(group) * self.dtype.bytes, words, when, self.peer)

    def read(
        self, layout: RegisterLayout, plan: SharedAccess, masked: tuple[list[Int], Registers] | None = None
    ) -> Registers:
        """`masked` has the mask, and the values for where it is false."""
        values: Registers = [None] * layout.size
        load = partial(self.isa.load_shared, peer=self.peer)
        for address, group in self._steps(layout, plan):
            size, bits = plan.width_bytes(self.dtype.bytes), word_bits(self.dtype, len(group))
            if plan.instruction is Instruction.BROADCAST:
                for register, word in zip(group, load(address, size, [Int(0).value] * len(group))):
                    values[register] = unpack([pick_byte(word, self.thread & 3)], self.dtype, 1)[0]
                continue
            if plan.instruction is not Instruction.VECTOR:
                words = self.isa.load_matrices(address, size // 4, plan.instruction is Instruction.TRANSPOSED_MATRIX)
            elif masked:
                others = pack([masked[1][register] for register in group], self.dtype)
                words = load(address, size, others, masked[0][group[0]])
            else:
                words = load(address, size, [Int(0, bits).value] * max(1, 8 * size // bits))
            for register, x in zip(group, unpack(words, self.dtype, len(group))):
                values[register] = x
        return values


def base_address(view: View, context: GpuContext) -> Int:
    base = Int(context[view.memory][0])
    return context.isa.in_peer(base, context.scalar(view.peer).to(32)) if view.peer else base


def element_addresses(view: View, layout: RegisterLayout, context: GpuContext) -> Callable[[int], Int]:
    """Returns a function from a register to the address of its element, for any view of a buffer, gathers included."""
    if not view.is_gather:
        return Placement.of(view, context).addresses(layout)
    positions, base = Positions(layout, context.role.thread), base_address(view, context)
    shared = view.memory.shared_layout
    assert shared is not None

    def address(register: int) -> Int:
        origins = [Int.of(context.spread(index.origin, layout.size)[register]).to(32) for index in view.indices]
        at = [x if axis is None else x + positions.along(axis, register) for x, axis in zip(origins, view.axes)]
        return base + element_offset(shared, at) * view.dtype.bytes

    return address
