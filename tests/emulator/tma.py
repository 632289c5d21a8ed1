"""Bulk copies by tensor maps, in the tiled mode.

A box is dense in shared memory, innermost dimension first. A swizzle of 32, 64 or 128 bytes then XORs one, two or three
bits of the address from bit 7 into those from bit 4. Data moves at once, stamped with an engine that only a wait tells
of.
"""

from dataclasses import dataclass
from math import prod

import numpy as np

from emulator import atomics
from emulator.faults import require
from emulator.instructions import ptx
from emulator.mbarriers import mbarrier_at
from emulator.memory import RANK_SHIFT

CHUNK_BYTES = 16


def swizzled(addresses, span_bytes):
    return addresses ^ (addresses >> 3 & span_bytes - CHUNK_BYTES) if span_bytes else addresses


@dataclass(frozen=True)
class TensorMap:
    """The arguments of `cuTensorMapEncodeTiled`, innermost dimension first, and with its limits."""

    address: int
    dtype: np.dtype
    extents: tuple
    strides_bytes: tuple
    box: tuple
    swizzle_bytes: int

    def __post_init__(self):
        row_bytes, outer = self.box[0] * self.dtype.itemsize, self.strides_bytes[1:]
        require(len(self.box) <= 5 and all(1 <= side <= 256 for side in self.box), "illegal", f"a box of {self.box}")
        require(row_bytes % CHUNK_BYTES == 0, "illegal", f"a box with rows of {row_bytes} bytes")
        require(row_bytes <= (self.swizzle_bytes or row_bytes), "illegal", "a box is wider than its swizzle")
        require(self.swizzle_bytes in (0, row_bytes), "unmodelled", "a box that is narrower than its swizzle")
        if 0 not in self.extents:
            steps = [self.address, *(stride for stride, extent in zip(outer, self.extents[1:]) if extent > 1)]
            require(all(x > 0 and x % CHUNK_BYTES == 0 for x in steps), "illegal", "a tensor map is not aligned")

    def elements(self, corner):
        """The global address of each element of the box that is in bounds, and which those are."""
        require(len(corner) == len(self.box), "illegal", "the rank of a copy is not that of its tensor map")
        require(corner[0] * self.dtype.itemsize % CHUNK_BYTES == 0, "address", f"the box at {corner} is misaligned")
        addresses, inside = self.address, True
        lines = np.ix_(*(np.arange(start, start + side) for start, side in zip(corner[::-1], self.box[::-1])))
        for line, extent, stride in zip(lines[::-1], self.extents, self.strides_bytes):
            addresses, inside = addresses + line * stride, inside & (line >= 0) & (line < extent)
        return addresses[inside], inside.reshape(-1)

    def chunks(self, start):
        """The shared address of each 16 bytes of the box."""
        require(start % 128 == 0, "address", "a box in shared memory is not aligned to 128 bytes")
        size_bytes = prod(self.box) * self.dtype.itemsize
        return swizzled(np.arange(start, start + size_bytes, CHUNK_BYTES), self.swizzle_bytes)


def _issues(threads, maps, corners, *others):
    """For each thread: itself, its tensor map, its corner, and its other operands."""
    for i in range(len(threads)):
        tensor_maps = threads.block.cluster.launch.tensor_maps
        require(int(maps[i]) in tensor_maps, "address", "there is no tensor map at this address")
        corner = [int(x.view(np.int32)[i]) for x in corners]
        yield threads[i : i + 1], tensor_maps[int(maps[i])], corner, *(int(x[i]) for x in others)


@ptx(*(f"cp.async.bulk.tensor.{rank}d.shared::{to}.global" for rank in range(1, 6) for to in ("cta", "cluster")))
def _load(statement, threads, destinations, maps, corners, barriers, *others):
    masks = others[:-1] if "L2::cache_hint" in statement else others
    for thread, tensor_map, corner, start, signal, *mask in _issues(
        threads, maps, corners, destinations, barriers, *masks
    ):
        require(start >> RANK_SHIFT == signal >> RANK_SHIFT, "illegal", "a copy signals another block's mbarrier")
        if "shared::cta" in statement:
            is_local = not mask and start >> RANK_SHIFT == thread.block.rank
            require(is_local, "illegal", "a copy to `.shared::cta` goes to another block")
        ranks = [rank for rank in range(16) if mask[0] >> rank & 1] if mask else [start >> RANK_SHIFT]
        (addresses, inside), clocks, data = tensor_map.elements(corner), thread.clocks, None
        for rank in ranks:
            moved = (rank - (start >> RANK_SHIFT)) << RANK_SHIFT
            barrier = mbarrier_at(signal + moved, thread, anywhere=True)
            actor = clocks.as_engine(clocks.engine(f"the TMA loads that signal {barrier.name}"), thread.ids)
            if data is None:
                data = np.zeros((len(inside), tensor_map.dtype.itemsize), np.uint8)
                if len(addresses):
                    data[inside] = thread.read("global", addresses, data.shape[1], actor)
            thread.write("shared::cluster", tensor_map.chunks(start + moved), data.reshape(-1, CHUNK_BYTES), actor)
            clock = clocks.release(thread.ids)
            clock[0, actor.agents] = actor.time
            barrier.signal(clock, more_bytes=-data.size)


def _engine(thread, part):
    return thread.clocks.engine(f"the {part} of the TMA stores of {thread.clocks.name_of(thread.ids[0])}")


@ptx(*(f"cp{kind}.async.bulk.tensor.{rank}d.global.shared::cta" for kind in ("", ".reduce") for rank in range(1, 6)))
def _store(statement, threads, maps, corners, sources):
    for thread, tensor_map, corner, start in _issues(threads, maps, corners, sources):
        require(min(corner) >= 0, "illegal", f"a TMA store has the negative corner {corner}")
        (addresses, inside), dtype = tensor_map.elements(corner), tensor_map.dtype
        reader, writer = (thread.clocks.as_engine(_engine(thread, part), thread.ids) for part in ("reads", "writes"))
        data = thread.read("shared", tensor_map.chunks(start), CHUNK_BYTES, reader).reshape(-1, dtype.itemsize)[inside]
        if len(addresses) and "reduce" in statement:
            operation = atomics.operation_of(statement, dtype, "global")
            atomics.update(thread, "global", addresses, operation, [data.view(dtype)[:, 0]], writer)
        elif len(addresses):
            thread.write("global", addresses, data, writer)


@ptx("cp.async.bulk.commit_group")
def _commit(statement, threads):
    threads.commit("bulk")


@ptx("cp.async.bulk.wait_group")
def _wait(statement, threads, in_flight):
    times = threads.finished_by("bulk", in_flight)
    for i in np.flatnonzero(times):
        thread = threads[i : i + 1]
        for part in ("reads",) if "read" in statement else ("reads", "writes"):
            thread.clocks.learn(thread.ids, _engine(thread, part), times[i])
