"""Tensors and buffers: their bytes, and the arrays through which the program sees them."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from math import prod
from typing import Any

import numpy as np

from tilewright.lang.records import identity_record
from tilewright.layouts.memory import SharedLayout
from tilewright.layouts.tensor_memory import COLUMN_BYTES, FULL_ROWS, LANE, TmemLayout, candidate_layouts
from tilewright.semantic.ir import ops, traits
from tilewright.semantic.ir.core import Value
from tilewright.semantic.ir.types import Type
from tilewright.simulator.agents import Block
from tilewright.simulator.checks.clocks import Clock
from tilewright.simulator.checks.shadow import Shadow
from tilewright.simulator.checks.staleness import OldValues


@dataclass(eq=False)
class Storage:
    """What all the names for one tensor or buffer share."""

    shadow: Shadow | None
    """The record of accesses, or None where no check is needed."""
    unit_bytes: int
    """The bytes that one element of the shadow covers."""
    changes: int = 0
    released: dict[int, dict[Hashable, Clock]] = field(default_factory=dict)
    """What an acquiring atomic learns, by byte offset and then by the block, cluster or launch that it is in."""
    old_values: OldValues = field(default_factory=OldValues)


class Memory:
    """A tensor, or a buffer whose elements lie in row-major order from some byte of its storage."""

    def __init__(self, name: str, storage: Storage, array: np.ndarray, start_bytes: int = 0) -> None:
        self.name, self.storage, self.array, self.start_bytes = name, storage, array, start_bytes
        self.shape, self.dtype = array.shape, array.dtype
        self.key: Hashable | None = start_bytes, self.shape, array.itemsize

    def get(self, index: Any) -> np.ndarray:
        """The elements at the index, possibly as a view."""
        return self.array[index]

    def set(self, index: Any, values: np.ndarray) -> None:
        self.array[index] = values

    def labels(self, everything: np.ndarray, index: Any) -> tuple[np.ndarray, Any]:
        unit = self.storage.unit_bytes
        start, each = self.start_bytes // unit, self.dtype.itemsize // unit
        return everything[start : start + prod(self.shape) * each].reshape(*self.shape, each), index

    def offsets_bytes(self, flat: np.ndarray) -> np.ndarray:
        """The elements' offsets in the storage, which are the same through every alias."""
        return self.start_bytes + flat * self.dtype.itemsize


class ScatteredMemory(Memory):
    """A buffer with a table of where each byte of each element lies."""

    def __init__(self, name: str, storage: Storage, raw: np.ndarray, table: np.ndarray, dtype: np.dtype) -> None:
        super().__init__(name, storage, raw)
        self.table, self.shape, self.dtype, self.key = table, table.shape[:-1], dtype, None

    def get(self, index: Any) -> np.ndarray:
        return np.ascontiguousarray(self.array[self._byte_offsets(index)]).view(self.dtype)[..., 0]

    def set(self, index: Any, values: np.ndarray) -> None:
        offsets = self._byte_offsets(index)
        self.array[offsets] = np.ascontiguousarray(values).reshape(-1).view(np.uint8).reshape(offsets.shape)

    def labels(self, everything: np.ndarray, index: Any) -> tuple[np.ndarray, Any]:
        return everything, self._byte_offsets(index)

    def offsets_bytes(self, flat: np.ndarray) -> np.ndarray:
        return self.table[..., 0].reshape(-1)[flat]

    def _byte_offsets(self, index: Any) -> np.ndarray:
        return self.table[tuple(item for item in index if item is not Ellipsis)]


@identity_record
class BufferRef:
    """The value of a `Shared` or an `Alias`: a way to find the memory in any block of the cluster."""

    value: Value
    owner: Hashable
    """Tells apart the copies of a role, each of which has its own."""
    parent: BufferRef | None = None
    slab: tuple[int, ...] = ()
    found: dict[Block, Memory] = field(default_factory=dict)

    def in_block(self, block: Block) -> Memory:
        if block not in self.found:
            if self.parent:
                self.found[block] = _alias(self.value, self.parent.in_block(block), self.slab)
            else:
                key = self.value, self.owner
                self.found[block] = block.memory[key] = block.memory.get(key) or _allocate(self.value, block)
        return self.found[block]


def name_of(value: Value) -> str:
    if value.name:
        return value.name
    match value.producer:
        case traits.AliasesBuffer(source=source):
            return f"{name_of(source.memory)} as {value.dtype}{list(value.shape)}"
        case traits.AllocatesBuffer(reason=str(reason)):
            return f"<the compiler's buffer: {reason}>"
    return str(value.type)


def _allocate(value: Value, block: Block) -> Memory:
    aliases = block.launch.aliases.get(value, [])
    if isinstance(value.producer, ops.Tmem) and aliases:
        layout = value.producer.layout or next(candidate_layouts(value.shape, value.dtype.bytes))
        raw = np.zeros(layout.columns * COLUMN_BYTES * FULL_ROWS, np.uint8)
        storage = Storage(Shadow(raw.size, False) if block.launch.checks else None, 1)
        return ScatteredMemory(name_of(value), storage, raw, _tmem_table(layout), value.dtype.numpy)
    if not any(alias.layout for alias in aliases):
        unit = min(x.dtype.bytes for x in (value, *(alias.result for alias in aliases)))
        storage = Storage(Shadow(value.type.bytes // unit, False) if block.launch.checks else None, unit)
        return Memory(name_of(value), storage, np.zeros(value.shape, value.dtype.numpy))
    assert isinstance(value.producer, ops.Shared)
    table = _table(value.shared_layout or value.producer.layout or SharedLayout.row_major(value.shape), value.type)
    spare = sum(x.layout.size * x.type.dtype.bytes for x in aliases if isinstance(x.layout, SharedLayout))
    raw = np.zeros(int(table.max()) + 1 + spare, np.uint8)
    storage = Storage(Shadow(raw.size, False) if block.launch.checks else None, 1)
    return ScatteredMemory(name_of(value), storage, raw, table, value.dtype.numpy)


def _alias(value: Value, source: Memory, slab: tuple[int, ...]) -> Memory:
    if isinstance(value.producer, ops.TmemAlias):
        assert isinstance(source, ScatteredMemory)
        table = source.table[slab].min() + _tmem_table(value.producer.layout)
        return ScatteredMemory(name_of(value), source.storage, source.array, table, value.dtype.numpy)
    assert isinstance(value.producer, ops.Alias)
    name, dtype, layout = name_of(value), value.dtype.numpy, value.producer.layout
    if isinstance(source, ScatteredMemory):
        offsets = source.table[slab].reshape(-1)
        table = offsets.min() + _table(layout, value.type) if layout else offsets[: value.type.bytes]
        return ScatteredMemory(name, source.storage, source.array, table.reshape(*value.shape, -1), dtype)
    raw = source.get((*slab, ...)).reshape(-1).view(np.uint8)
    before = int(np.ravel_multi_index(slab, source.shape[: len(slab)])) if slab else 0
    array = raw[: value.type.bytes].view(dtype).reshape(value.shape)
    return Memory(name, source.storage, array, source.start_bytes + before * raw.size)


def _table(layout: SharedLayout, kind: Type) -> np.ndarray:
    return layout.offsets()[..., None] * kind.dtype.bytes + np.arange(kind.dtype.bytes)


def _tmem_table(layout: TmemLayout) -> np.ndarray:
    """The bytes are numbered across the lanes first, so that a slab is one run of them."""
    offsets = layout.addresses()[..., None] + np.arange(layout.element_bytes)
    return offsets % LANE * FULL_ROWS + offsets // LANE
