"""The state of the emitter: what each value is, and which scratch memory is free.

Tiles live in one block of scratch memory for each thread, and never on its stack. A slot is free again once no value
that is still needed reads it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from math import prod
from typing import Any

from mlir import ir
from mlir.dialects import memref

from tilewright.lang.records import record
from tilewright.layouts.shapes import Shape
from tilewright.lowering.backends.common.handlers import Handlers, location
from tilewright.lowering.backends.common.scalars import Int, Scalar
from tilewright.lowering.backends.cpu.numbers import stored_type
from tilewright.lowering.backends.cpu.plan import SCRATCH_ALIGNMENT, CpuProgram
from tilewright.lowering.backends.cpu.tiles import Lazy, Nest, ScratchSlot, Stored, Tile, assign, index, uniform
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Op, Region, Value, captured
from tilewright.semantic.ir.dtypes import DType
from tilewright.semantic.ir.ops.values import constant_of

REMAT_COST = 3
"""A lazy tile that costs no more than this is rematerialized at each use, rather than stored."""
_MOST_LAZY_COST = 100
"""A lazy tile that costs more is stored. Evaluating one recurses, so this also bounds Python's stack."""


@record
class MemRef:
    """A tensor or a buffer, as a flat memref. An offset in bounds is never negative, whatever the strides."""

    elements: ir.Value
    offset: Int
    strides: tuple[Int, ...]
    constant: bool = False
    """Nothing writes it during the launch."""
    slots: frozenset[ScratchSlot] = frozenset()
    start_bytes: Int | None = None
    """Where a buffer starts in the scratch memory. None for a tensor."""


HANDLERS = Handlers()
emits = HANDLERS.register


class Context:
    def __init__(self, plan: CpuProgram, scratch: ir.Value, positions: dict[tuple[ops.Quantity, int], Scalar]) -> None:
        self.cpu, self.scratch, self.positions = plan.cpu, scratch, positions
        self.values: dict[Value, Any] = {}
        self.scratch_bytes = 0
        self._pinned: list[ScratchSlot] = []
        """The slots that the ops now being emitted have allocated."""
        self._dying: set[Value] = set()
        """The values whose last use is by the op that is being emitted."""
        self._uses: Counter[Value] = Counter()
        for region in plan.program.body.regions():
            self._uses.update(region.results)
            for op in region.ops:
                self._uses.update(set(op.operands))
                if isinstance(op, ops.Loop):  # A use inside a loop counts as several.
                    self._uses.update(captured(op.body))

    def __getitem__(self, value: Value) -> Tile:
        return self.values[value]

    def scalar(self, value: Value) -> Scalar:
        return Nest().read(self[value], ())

    def integer(self, value: Value) -> Int:
        known = constant_of(value)
        return Int.of(self.scalar(value)) if known is None else Int(int(known), value.dtype.bits)

    def run(self, region: Region, arguments: Sequence[Tile | MemRef] = ()) -> list[Tile]:
        """Emits a region, and returns its results. Their slots stay reserved until the region's parent op is done."""
        self.values.update(zip(region.arguments, arguments))
        last: dict[Value, Op | None] = dict.fromkeys(region.arguments)
        for op in region.ops:
            used = [*op.operands, *(value for inner in op.regions for value in captured(inner))]
            last.update(dict.fromkeys([*(value for value in used if value in last), *op.results], op))
        deaths: dict[Op | None, set[Value]] = {}
        for value, user in last.items():
            deaths.setdefault(None if value in region.results else user, set()).add(value)
        for op in region.ops:
            self._emit(op, deaths.get(op, set()))
        results = [self[value] for value in region.results]
        self._pinned += [slot for tile in results for slot in tile.slots]
        for value in deaths.get(None, ()):
            del self.values[value]
        return results

    def call(self, region: Region, arguments: Sequence[Scalar]) -> list[Scalar]:
        """Inlines a function of scalars."""
        results = self.run(region, [uniform(x, value.dtype) for x, value in zip(arguments, region.arguments)])
        return [Nest().read(result, ()) for result in results]

    def _emit(self, op: Op, dying: set[Value]) -> None:
        outer, pinned, self._dying = self._dying, len(self._pinned), dying
        with location(op.span):
            for value, made in HANDLERS.emit(op, self):
                self.values[value] = made if isinstance(made, MemRef) else self._settled(value, made)
        for value in dying:
            del self.values[value]
        self._dying, self._pinned = outer, self._pinned[:pinned]

    def _settled(self, value: Value, tile: Tile) -> Tile:
        if value.is_scalar:
            return uniform(Nest().read(tile, ()), tile.dtype)
        return self.in_memory(tile) if tile.cost > (REMAT_COST if self._uses[value] > 1 else _MOST_LAZY_COST) else tile

    def reserve(self, size_bytes: int) -> ScratchSlot:
        taken = {*self._pinned, *(slot for held in self.values.values() for slot in held.slots)}
        offset, size_bytes = 0, -(-size_bytes // SCRATCH_ALIGNMENT) * SCRATCH_ALIGNMENT
        for slot in sorted(taken, key=lambda slot: slot.offset_bytes):
            if offset + size_bytes <= slot.offset_bytes:
                break
            offset = max(offset, slot.offset_bytes + slot.bytes)
        self._pinned.append(slot := ScratchSlot(offset, size_bytes))
        self.scratch_bytes = max(self.scratch_bytes, offset + size_bytes)
        return slot

    def view(self, dtype: DType, shape: Shape, start_bytes: Int | int) -> ir.Value:
        return memref.view(ir.MemRefType.get(list(shape), stored_type(dtype)), self.scratch, index(start_bytes), [])

    def allocate(self, dtype: DType, shape: Shape) -> Stored:
        slot = self.reserve(prod(shape) * dtype.bytes)
        return Stored(dtype, shape, self.view(dtype, shape, slot.offset_bytes), frozenset({slot}))

    def copy(self, tile: Tile) -> Stored:
        assign(target := self.allocate(tile.dtype, tile.shape), tile)
        return target

    def in_memory(self, tile: Tile) -> Stored:
        return self.copy(tile) if isinstance(tile, Lazy) else tile

    def row_major(self, tile: Tile) -> Stored:
        return tile if isinstance(tile, Stored) and tile.owned else self.copy(tile)

    def repeatable(self, tile: Tile) -> Tile:
        """Stores a costly lazy tile, for an op that reads each element several times."""
        return self.in_memory(tile) if tile.cost > REMAT_COST else tile

    def overwritable(self, value: Value) -> Stored:
        """The value in memory that this op may overwrite: a copy, unless this op is the last to read that memory."""
        tile = self[value]
        others = (held for other, held in self.values.items() if other is not value)
        if value in self._dying and all(tile.slots.isdisjoint(held.slots) for held in others):
            return self.row_major(tile)
        return self.copy(tile)
