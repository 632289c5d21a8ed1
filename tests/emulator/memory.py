"""Byte-addressed global and shared memory. Every access is checked for its alignment, its bounds and races."""

import numpy as np
from numpy.lib.array_utils import byte_bounds

from emulator.clocks import GLOBAL, SHARED
from emulator.faults import Fault, first_where, require
from emulator.shadow import Access, Shadow

RANK_SHIFT = 24
"""A shared address has the block's rank in its top byte, and skips the kilobyte that the system reserves."""
_RESERVED_BYTES = 1024
_SPACING_BITS = 44
_ALIGNMENT_BYTES = 256


class Storage:
    """`offsets` has an element for each access, and data is a row of bytes for each."""

    def __init__(self, name, base, size_bytes):
        self.name, self.base, self.size_bytes = name, base, size_bytes
        self.data = np.zeros(size_bytes + -size_bytes % 32, np.uint8)

    def offsets(self, addresses, size_bytes, access):
        offsets = addresses - self.base
        if (wrong := offsets % size_bytes != 0).any():
            raise self._fault(wrong, offsets, size_bytes, access, "is misaligned")
        if offsets.min() < 0 or offsets.max() + size_bytes > self.size_bytes:
            wrong = (offsets < 0) | (offsets + size_bytes > self.size_bytes)
            raise self._fault(wrong, offsets, size_bytes, access, "is out of bounds")
        return offsets

    def _fault(self, wrong, offsets, size_bytes, access, why):
        (offset,) = first_where(wrong, offsets)
        return Fault("address", f"the {access.value} of {size_bytes} bytes at byte {offset} of {self.name} {why}")

    def get(self, offsets, size_bytes):
        return self.data.reshape(-1, size_bytes)[offsets // size_bytes]

    def put(self, offsets, data):
        self.data.reshape(-1, data.shape[1])[offsets // data.shape[1]] = data


class SharedMemory(Storage):
    def __init__(self, rank, size_bytes, cell_bytes, clocks):
        super().__init__(f"the shared memory of rank {rank}", rank << RANK_SHIFT | _RESERVED_BYTES, size_bytes)
        self.shadow = Shadow(self.name, size_bytes, cell_bytes, clocks, SHARED)
        self.last_visits = clocks.blank()[0]
        """By agent. The block must know of them all when it exits."""
        self.is_live = True

    def visit(self, agents, time):
        require(self.is_live, "race", f"{self.name} is used after its block has exited")
        self.last_visits[agents] = time

    def shadow_in(self, cluster, actor):
        self.visit(actor.agents, actor.time)
        return self.shadow


class Allocation(Storage):
    """A copy of some arrays that overlap on the host. Only the bytes of their elements exist."""

    def __init__(self, number, arrays, written, tracked=True):
        lows, highs = zip(*map(byte_bounds, arrays.values()))
        self._start = min(lows) - min(lows) % _ALIGNMENT_BYTES
        super().__init__(
            " and ".join(f"`{name}`" for name in arrays), number << _SPACING_BITS, max(highs) - self._start
        )
        self._readable, self.writable = (np.zeros(len(self.data), bool) for _ in range(2))
        self._cell_bytes = min(array.itemsize for array in arrays.values())
        self.is_constant = written.isdisjoint(arrays)
        self.may_be_polled = tracked
        self._tracked = tracked and not self.is_constant
        for name, whole in arrays.items():
            array = whole[(*(slice(None if stride else 1) for stride in whole.strides), ...)]  # Without its repeats.
            self.view(array)[...] = array
            for mask in (self._readable, self.writable)[: 1 + (name in written)]:
                self._bytes_of(array, mask)[...] = True

    def offset_of(self, array):
        return array.ctypes.data - self._start

    def view(self, array):
        return np.ndarray(array.shape, array.dtype, self.data, self.offset_of(array), array.strides)

    def _bytes_of(self, array, mask):
        return np.ndarray((*array.shape, array.itemsize), bool, mask, self.offset_of(array), (*array.strides, 1))

    def offsets(self, addresses, size_bytes, access):
        offsets, reads = super().offsets(addresses, size_bytes, access), access in (Access.READ, Access.PEEK)
        allowed = (self._readable if reads else self.writable).reshape(-1, size_bytes)[offsets // size_bytes]
        if not allowed.all():
            why = f"is outside the elements that may be {'read' if reads else 'written'}"
            raise self._fault(~allowed.all(1), offsets, size_bytes, access, why)
        return offsets

    def shadow_in(self, cluster, actor):
        """Races between clusters are the program's own, and the simulator finds them."""
        if self._tracked and self not in cluster.shadows:
            cluster.shadows[self] = Shadow(self.name, len(self.data), self._cell_bytes, cluster.clocks, GLOBAL)
        return cluster.shadows.get(self)


class GlobalMemory:
    """Arrays keep their strides, their alignment and their overlaps, but lie far from the others."""

    def __init__(self, arrays, written):
        self._arrays, self._homes, self._allocations = {}, {}, {}
        for group in overlapping(arrays):
            self.add(group, written)

    def add(self, arrays, written, tracked=True):
        number = len(self._allocations) + 1
        self._allocations[number] = Allocation(number, arrays, written, tracked)
        self._arrays |= arrays
        self._homes |= dict.fromkeys(arrays, self._allocations[number])

    def address_of(self, name):
        """An empty array has the null address."""
        return self._homes[name].base + self._homes[name].offset_of(self._arrays[name]) if name in self._homes else 0

    def home_of(self, name):
        return self._homes[name]

    def __getitem__(self, name):
        return self._homes[name].view(self._arrays[name])

    def at(self, addresses):
        """The one allocation that all the addresses must be in."""
        number = int(addresses[0]) + (1 << _SPACING_BITS - 1) >> _SPACING_BITS
        require(number in self._allocations, "address", f"{int(addresses[0]):#x} is nowhere near any argument")
        return self._allocations[number]


def overlapping(arrays):
    """The arrays that are not empty, in groups whose ranges of addresses meet."""
    groups, end = [], 0
    for (low, high), name in sorted((byte_bounds(array), name) for name, array in arrays.items() if array.size):
        if low >= end:
            groups.append({})
        groups[-1][name], end = arrays[name], max(end, high)
    return groups
