"""The state of a GPU back end: what each IR value has become, and which thread of which role the code is for."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import ClassVar

from mlir import ir

from tilewright.lang.records import record
from tilewright.layouts.registers import RegisterLayout
from tilewright.layouts.shapes import Coordinate
from tilewright.lowering.abi import Slot, SlotKind
from tilewright.lowering.backends.common.handlers import Handlers, location
from tilewright.lowering.backends.common.isa import Isa
from tilewright.lowering.backends.common.packing import unpack
from tilewright.lowering.backends.common.scalars import TRUE, Int, Registers, Scalar, type_of
from tilewright.lowering.memory.allocation import Allocation
from tilewright.lowering.memory.exchanges import layout_of
from tilewright.lowering.pipeline import Lowered
from tilewright.lowering.probes.plan import ReadClock, StoreBatch
from tilewright.lowering.schedule.roles import WarpPartition
from tilewright.semantic.analysis.analyses import OpContext
from tilewright.semantic.ir.core import Op, Region, Value
from tilewright.semantic.ir.ops import Loop

GPU_HANDLERS = Handlers()
"""The handlers that every GPU back end shares. Each back end adds its own to a child of this table."""
emits = GPU_HANDLERS.register


@record
class ThreadContext:
    """A thread's indices in its warp partition. The assembler can see that `warp` and `copy` are warp-uniform."""

    partition: WarpPartition
    thread: Int
    warp: Int
    copy: Int


@dataclass
class GpuContext:
    handlers: ClassVar[Handlers]
    isa: Isa
    lowered: Lowered
    slots: dict[Slot, Int]
    shared_base: Int
    role: ThreadContext
    block: ThreadContext
    """The same thread's indices in the whole block."""
    values: dict[Value, Registers] = field(default_factory=dict)
    """A buffer or an array of barriers is one register, its address."""
    pools: dict[Hashable, dict[Coordinate, Scalar]] = field(default_factory=dict)
    """The elements that overlapping windows share, by their places."""
    may_fuse: bool = True
    _scratch: tuple[Allocation, int] | None = None

    def __post_init__(self) -> None:
        self.ranges, self.target = self.lowered.analyses.ranges, self.lowered.program.target

    def emit(self, ops: Sequence[Op]) -> None:
        for op in ops:
            if allocation := self.lowered.memory.scratch.get(op):
                self._scratch = allocation, 0
            with location(op.span):
                self.values.update(self.handlers.emit(op, self))

    def emit_body(self, region: Region) -> None:
        """Emits the body of the kernel, a role, a loop or a branch, with its probes if the build has any."""
        probes = self.lowered.probes
        for step in probes.steps.get(region, region.ops) if probes else region.ops:
            if not isinstance(step, Op):
                self.emit_probe(step)
                continue
            if self.lowered.marks_sectors:
                self.mark_sectors(step)
            self.emit([step])

    def sync(self) -> None:
        """Waits for all the threads of the role copy."""
        raise NotImplementedError

    def converge(self) -> None:
        """Brings the lanes of a warp together again, and orders their accesses."""
        raise NotImplementedError

    def bind_parameters(self) -> None:
        """Gives the kernel's dimensions and scalar parameters their values, from the slots."""
        program = self.lowered.program
        for name, value in program.dimensions.items():
            if found := self.slots.get(Slot(SlotKind.DIMENSION, name)):
                self.values[value] = [(found.to(32).to(64) if self.ranges[value].is_narrow else found).value]
        for parameter in program.parameters:
            if found := self.slots.get(Slot(SlotKind.SCALAR, parameter.name)):
                self.values[parameter.value] = unpack([found.value], parameter.value.dtype, 1)

    def mark_sectors(self, op: Op) -> None:
        raise NotImplementedError

    def emit_probe(self, step: ReadClock | StoreBatch) -> None:
        raise NotImplementedError

    def apply(self, region: Region, arguments: Sequence[Scalar]) -> list[Scalar]:
        """Inlines a function of scalars."""
        self.values.update((value, [x]) for value, x in zip(region.arguments, arguments))
        self.emit(region.ops)
        return [self.values[value][0] for value in region.results]

    def __getitem__(self, value: Value) -> Registers:
        return self.values[value]

    def spread(self, value: Value, count: int) -> Registers:
        """A scalar stands for a tile of that many registers."""
        return self[value] * count if value.is_scalar else self[value]

    def scalar(self, value: Value) -> Int:
        """An integer or `bool` scalar."""
        known = self.ranges[value].constant
        return Int(self[value][0] if known is None else known, value.dtype.bits)

    def layout(self, value: Value) -> RegisterLayout:
        return layout_of(value, self.role.partition.warps, self.target.lanes)

    def slot(self, kind: SlotKind, name: str = "", index: int = 0) -> Int:
        return self.slots[Slot(kind, name, index)]

    @contextmanager
    def as_thread(self, role: ThreadContext) -> Iterator[None]:
        outer, self.role = self.role, role
        yield
        self.role = outer

    @property
    def leader(self) -> Int:
        return self.role.thread.equals(0)

    def owns(self, layout: RegisterLayout) -> Int:
        """Whether this thread is the first holder of its elements."""
        return (self.role.thread & layout.replica_bits).equals(0) if layout.replica_bits else TRUE

    def address(self, allocation: Allocation) -> Int:
        own = self.role.copy * allocation.stride_bytes if allocation.copies > 1 else 0
        return self.shared_base + allocation.offset_bytes + own

    def scratch(self, size_bytes: int) -> Int:
        """The next part of the current op's scratch space."""
        assert self._scratch is not None
        allocation, used = self._scratch
        assert used + size_bytes <= allocation.copy_bytes
        self._scratch = allocation, used + size_bytes
        return self.address(allocation) + used

    @property
    def op_context(self) -> OpContext:
        return OpContext(self.lowered.analyses, self.role.partition.warps)

    def mask(self, mask: Value | None, layout: RegisterLayout) -> list[Int]:
        if mask is None or self.ranges[mask].constant == 1:
            return [TRUE] * layout.size
        return list(map(Int.of, self.spread(mask, layout.size)))

    def register_types(self, value: Value) -> list[ir.Type]:
        return [type_of(value.dtype)] * self.layout(value).size

    def passed(self, source: Value, target: Value) -> Registers:
        """The registers of `source`, in the form in which `target` holds them."""
        return self[source]

    def thread_in_iteration(self, loop: Loop) -> ThreadContext:
        return self.role
