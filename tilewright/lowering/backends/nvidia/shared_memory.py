"""Addresses in shared memory, and moving a thread's registers to and from them by a `SharedAccess` plan."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from tilewright.lang.records import record
from tilewright.layouts.instructions.nvidia.descriptors import Unswizzled
from tilewright.layouts.registers import RegisterLayout
from tilewright.layouts.shapes import Coordinate
from tilewright.layouts.shared_access import Instruction, SharedAccess, Window
from tilewright.lowering.backends.common.addresses import element_offset, window_addresses
from tilewright.lowering.backends.common.packing import pack, pick_byte, unpack, word_bits
from tilewright.lowering.backends.common.positions import Positions
from tilewright.lowering.backends.common.scalars import Int, Registers
from tilewright.lowering.backends.nvidia import ptx
from tilewright.lowering.backends.nvidia.context import Context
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
    space: str = "shared"

    @staticmethod
    def of(view: View, context: Context) -> Placement:
        assert view.memory.shared_layout is not None
        window = context.lowered.analyses.window(view, view.memory.shared_layout)
        origins = [context.scalar(index.origin).to(32) for index in view.indices]
        return Placement(base_address(view, context), window, origins, view.dtype, context.role.thread, space_of(view))

    def unswizzled(self, plain: Unswizzled) -> Int:
        """The address by which TMA and `wgmma` name the window's first element."""
        address = self.base
        for dimension, (origin, multiple) in enumerate(zip(self.origins, self.window.multiples)):
            address += unswizzled_distance(plain, dimension, origin, multiple)
        return address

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
                ptx.store_matrices(address, words, plan.instruction is Instruction.TRANSPOSED_MATRIX, owner)
            else:
                when = owner & mask[group[0]] if mask else owner
                ptx.store(self.space, address, len(group) * self.dtype.bytes, words, when)

    def read(
        self, layout: RegisterLayout, plan: SharedAccess, masked: tuple[list[Int], Registers] | None = None
    ) -> Registers:
        """`masked` has the mask, and the values for where it is false."""
        values: Registers = [None] * layout.size
        for address, group in self._steps(layout, plan):
            size, bits = plan.width_bytes(self.dtype.bytes), word_bits(self.dtype, len(group))
            if plan.instruction is Instruction.BROADCAST:
                for register, word in zip(group, ptx.load(self.space, address, size, [Int(0).value] * len(group))):
                    values[register] = unpack([pick_byte(word, self.thread & 3)], self.dtype, 1)[0]
                continue
            if plan.instruction is not Instruction.VECTOR:
                words = ptx.load_matrices(address, size // 4, plan.instruction is Instruction.TRANSPOSED_MATRIX)
            elif masked:
                others = pack([masked[1][register] for register in group], self.dtype)
                words = ptx.load(self.space, address, size, others, masked[0][group[0]])
            else:
                words = ptx.load(self.space, address, size, [Int(0, bits).value] * max(1, 8 * size // bits))
            for register, x in zip(group, unpack(words, self.dtype, len(group))):
                values[register] = x
        return values


def space_of(view: View) -> str:
    return "global" if view.is_global else "shared::cluster" if view.peer else "shared"


def base_address(view: View, context: Context) -> Int:
    base = Int(context[view.memory][0])
    return ptx.in_peer(base, context.scalar(view.peer).to(32)) if view.peer else base


def barrier_address(view: View, context: Context) -> Int:
    return base_address(view, context) + context.scalar(view.indices[0].origin).to(32) * context.target.mbarrier_bytes


def unswizzled_distance(plain: Unswizzled, dimension: int, position: Int, multiple: int = 1) -> Int:
    bits = plain.bit_bytes[dimension]
    inside = position.mapped([bit * (1 << i >= multiple) for i, bit in enumerate(bits)])
    return inside + (position >> len(bits)) * plain.stride_bytes[dimension]


def element_addresses(view: View, layout: RegisterLayout, context: Context) -> Callable[[int], Int]:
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
