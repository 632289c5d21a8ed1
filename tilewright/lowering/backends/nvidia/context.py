"""The state of emission: what each IR value has become, and which thread of which role the code is for."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from mlir import ir
from mlir.dialects import llvm, nvvm

from tilewright.lang.source import Span
from tilewright.layouts.instructions.nvidia.fragments import WARP_LANES
from tilewright.layouts.registers import RegisterLayout
from tilewright.lowering.abi import Slot, SlotKind
from tilewright.lowering.backends.common.scalars import TRUE, Int, Scalar, integer
from tilewright.lowering.memory.allocation import Allocation
from tilewright.lowering.memory.exchanges import layout_of
from tilewright.lowering.pipeline import Lowered
from tilewright.lowering.schedule.roles import BLOCK_BARRIER, WarpPartition
from tilewright.semantic.ir.core import Op, Region, Value

Registers = list[Scalar]
Handler = Callable[[Any, "Context"], Sequence[Registers] | None]
HANDLERS: dict[type[Op], Handler] = {}


def emits(*kinds: type[Op]) -> Callable[[Handler], Handler]:
    """The handler returns the registers of each result."""

    def register(handler: Handler) -> Handler:
        HANDLERS.update(dict.fromkeys(kinds, handler))
        return handler

    return register


@dataclass(frozen=True)
class ThreadContext:
    """A thread's place in its role. ptxas can see that `warp` and `copy` are the same throughout a warp."""

    team: WarpPartition
    thread: Int
    warp: Int
    copy: Int


@dataclass
class Context:
    lowered: Lowered
    slots: dict[Slot, Int]
    shared_base: Int
    seat: ThreadContext
    block: ThreadContext
    """The same thread's place in the whole block."""
    device: ir.Block
    values: dict[Value, Registers] = field(default_factory=dict)
    """A buffer or a row of barriers is one register, its address. A pending value is the words that `wgmma` takes."""
    tmem_base: Int = field(init=False)
    """Set once the block has its columns."""
    may_fuse: bool = True
    library_calls: set[str] = field(default_factory=set)
    _scratch: tuple[Allocation, int] | None = None

    def __post_init__(self) -> None:
        self.ranges, self.target = self.lowered.analyses.ranges, self.lowered.program.target

    def emit(self, ops: Sequence[Op]) -> None:
        for op in ops:
            if allocation := self.lowered.memory.scratch.get(op):
                self._scratch = allocation, 0
            with location(op.span):
                self.values.update(zip(op.results, HANDLERS[type(op)](op, self) or (), strict=True))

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
        return layout_of(value, self.seat.team.warps, self.target.lanes)

    def slot(self, kind: SlotKind, name: str = "", index: int = 0) -> Int:
        return self.slots[Slot(kind, name, index)]

    @contextmanager
    def seated(self, seat: ThreadContext) -> Iterator[None]:
        outer, self.seat = self.seat, seat
        yield
        self.seat = outer

    @property
    def leader(self) -> Int:
        return self.seat.thread.equals(0)

    def owns(self, layout: RegisterLayout) -> Int:
        """Whether this thread is the first holder of its elements."""
        return (self.seat.thread & layout.replica_bits).equals(0) if layout.replica_bits else TRUE

    def address(self, allocation: Allocation) -> Int:
        own = self.seat.copy * allocation.stride_bytes if allocation.copies > 1 else 0
        return self.shared_base + allocation.offset_bytes + own

    def scratch(self, size_bytes: int) -> Int:
        """The next part of the current op's scratch space."""
        assert self._scratch is not None
        allocation, used = self._scratch
        assert used + size_bytes <= allocation.copy_bytes
        self._scratch = allocation, used + size_bytes
        return self.address(allocation) + used

    def sync(self) -> None:
        """Waits for all the threads of the role copy."""
        team = self.seat.team
        if team.warps == 1:
            self.converge()
        elif not team.elected:
            barrier = self.seat.copy + team.barrier
            nvvm.barrier(None, barrier_id=barrier.value, number_of_threads=Int(self.target.lanes * team.warps).value)

    def converge(self) -> None:
        """Brings the lanes of a warp together again."""
        if not self.seat.team.elected:
            nvvm.bar_warp_sync(Int(-1).value)

    def sync_block(self) -> None:
        threads = Int(self.target.lanes * self.block.team.warps)
        nvvm.barrier(None, barrier_id=Int(BLOCK_BARRIER).value, number_of_threads=threads.value)

    def call_library(self, name: str, *operands: Scalar) -> Scalar:
        """A function of libdevice whose result and operands have one type."""
        kind = operands[0].type
        if name not in self.library_calls:
            self.library_calls.add(name)
            signature = ir.Type.parse(f"!llvm.func<{kind} ({', '.join([str(kind)] * len(operands))})>")
            with ir.InsertionPoint.at_block_begin(self.device), ir.Location.unknown():
                llvm.LLVMFuncOp(name, ir.TypeAttr.get(signature))
        return llvm.call(kind, list(operands), [], [], callee=name)


def location(span: Span) -> ir.Location:
    span = span.in_user_code()
    # ptxas has no escape for a double quote in a file's name.
    return ir.Location.file(span.source.name.replace('"', "'"), span.line, span.column)


def shuffle(word: Scalar, lane: Int, butterfly: bool = False) -> Scalar:
    """The word of that lane, or with `butterfly`, of this lane XOR that."""
    if word.type.width == 64:
        low, high = (Int(shuffle((Int.of(word) >> n).to(32).value, lane, butterfly)).to(64) for n in (0, 32))
        return (low | high << 32).value
    kind = nvvm.ShflKind.bfly if butterfly else nvvm.ShflKind.idx
    return nvvm.shfl_sync(integer(32), Int(-1).value, word, lane.value, Int(WARP_LANES - 1).value, kind)
