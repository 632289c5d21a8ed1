"""Loads, stores and atomics, through pointers and through buffer descriptors. A pointer is its address."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from mlir.dialects import llvm

from emulator import floats
from emulator.amd.chips import chip_of
from emulator.amd.decoding import size_of
from emulator.amd.lanes import require_uniform
from emulator.amd.ordering import after_atomic, before_atomic, orders_of
from emulator.atomics import poll, update
from emulator.faults import require, uniform
from emulator.instructions import model
from emulator.shadow import Access
from emulator.values import bits_of, columns, side_by_side, signed

_VOLATILE = 1 << 31
_UPDATES = {
    "xchg": lambda old, x: x,
    "add": np.add,
    "_and": np.bitwise_and,
    "_or": np.bitwise_or,
    "_xor": np.bitwise_xor,
    "max": lambda old, x: bits_of(np.maximum(signed(old), signed(x))),
    "min": lambda old, x: bits_of(np.minimum(signed(old), signed(x))),
    "umax": np.maximum,
    "umin": np.minimum,
    "fadd": np.add,
    "fmaximum": partial(floats.extreme, greatest=True),
    "fminimum": partial(floats.extreme, greatest=False),
}


def _actor(threads, space, count=1):
    return orders_of(threads)[space].clocks.as_threads(threads.ids.repeat(count))


def _bytes_of(x):
    return side_by_side(x if isinstance(x, list) else [x]).view(np.uint8)


def _typed(data, kind):
    return columns(data.view(kind[1])) if isinstance(kind, tuple) else data.view(kind)[:, 0]


def _note_store(op, threads, space):
    """The time since which writes are parts of the same scatter, if the kernel has any."""
    block = threads.block
    if not block.cluster.launch.scatters:
        return None
    if block.storing is None or block.storing != op.source.location:
        block.storing, block.store_began = op.source.location, orders_of(threads)[space].clocks.tick()
    return block.store_began


@model("llvm.inttoptr")
def _pointer(op, threads, address):
    return [address]


@model("llvm.getelementptr")
def _advance(op, threads, pointer, offset):
    require(str(op.attribute("elem_type")) == "i8", "unmodelled", "an offset that is not in bytes")
    found = pointer + signed(offset).astype(np.uint64)
    return [found & 0xFFFFFFFF if op.detail.space == "shared" else found]


@model("amdgcn.implicitarg.ptr")
def _hidden_arguments(op, threads):
    return [np.zeros(len(threads), np.uint64)]


@model("llvm.load")
def _load(op, threads, addresses):
    how = op.detail
    if how.space == "constant":  # The hidden arguments start with the three sides of the grid.
        require((addresses < 12) & (addresses % 4 == 0) & (how.size_bytes == 4), "unmodelled", "a hidden argument")
        return [np.uint32(threads.block.cluster.launch.grid)[addresses // 4]]
    if how.order:
        return _atomic_load(op, threads, addresses)
    return [_typed(threads.read(how.space, addresses, how.size_bytes, _actor(threads, how.space)), op.types[0])]


def _atomic_load(op, threads, addresses):
    how = op.detail
    require(how.order not in ("release", "acq_rel"), "illegal", "a load that releases")
    yield poll(threads)
    before_atomic(how, threads, addresses)
    data = threads.read(how.space, addresses, how.size_bytes, _actor(threads, how.space), Access.PEEK)
    return [_typed(data, op.types[0])]


@model("llvm.store")
def _store(op, threads, x, addresses):
    how = op.detail
    require(how.order not in ("acquire", "acq_rel"), "illegal", "a store that acquires")
    access, since = (Access.UPDATE, None) if how.order else (Access.WRITE, _note_store(op, threads, how.space))
    threads.write(how.space, addresses, _bytes_of(x), _actor(threads, how.space), access, since)
    after_atomic(how, threads, addresses)


def _atomic(op, threads, addresses, operation, operands):
    """Each element of a vector is updated by itself. Returns the old ones, with a row for each thread."""
    how, rows = op.detail, [side_by_side(x if isinstance(x, list) else [x]) for x in operands]
    count, size = rows[0].shape[1], rows[0].itemsize
    require(addresses % how.size_bytes == 0, "address", "an atomic is not aligned to its size")
    require(how.size_bytes <= 8, "illegal", f"an atomic on {how.size_bytes} bytes")
    places = (addresses[:, None] + size * np.arange(count, dtype=np.uint64)).ravel()
    before_atomic(how, threads, addresses)
    actor = _actor(threads, how.space, count)
    old, changed = update(threads, how.space, places, operation, [x.ravel() for x in rows], actor)
    after_atomic(how, threads, addresses)
    if not changed and any(True for _ in op.source.result.uses):
        yield poll(threads)
    return old.reshape(-1, count)


@model("llvm.atomicrmw")
def _update(op, threads, addresses, x):
    name = llvm.AtomicBinOp(op.attribute("bin_op").value).name
    require(name in _UPDATES, "unmodelled", f"the update `{name}`")
    old = yield from _atomic(op, threads, addresses, _UPDATES[name], [x])
    return [columns(old) if isinstance(x, list) else old[:, 0]]


@model("llvm.cmpxchg")
def _compare_and_swap(op, threads, addresses, expected, new):
    old = yield from _atomic(op, threads, addresses, lambda old, a, b: np.where(old == a, b, old), [expected, new])
    return [[old[:, 0], old[:, 0] == expected]]


@dataclass
class Descriptor:
    bases: np.ndarray
    sizes_bytes: np.ndarray

    def __getitem__(self, chosen):
        return Descriptor(self.bases[chosen], self.sizes_bytes[chosen])


@model("amdgcn.make.buffer.rsrc")
def _describe(op, threads, bases, stride, size_bytes, word):
    """`word` is the descriptor's last. With no format in it, every access would be out of range."""
    word, is_rdna = uniform(word, "the flags of a buffer"), chip_of(threads).generation > 9
    require_uniform(threads, bases, "the base of a buffer")
    require(stride == 0, "unmodelled", "a buffer with a stride")
    require(size_bytes < 1 << 32, "illegal", "a buffer's size has 32 bits")
    require(bool(word >> 12 & 63 if is_rdna else word >> 15 & 15), "illegal", "a buffer with no format")
    require(word >> 30 == 0 and not word >> 23 & 1, "illegal", "a descriptor that is not a plain buffer's")
    require(not is_rdna or word >> 28 == 3, "illegal", "a buffer whose range check is not the raw one")
    return [Descriptor(bases, size_bytes)]


def _in_range(threads, buffer, offsets, scalar_offset, hints, size_bytes):
    """Which threads pass the range check, and their addresses. The offset is unsigned."""
    require(size_bytes in (1, 2, 4, 8, 12, 16), "illegal", f"a buffer instruction on {size_bytes} bytes")
    require(scalar_offset == 0, "unmodelled", "a scalar offset, which the chips check differently")
    require(
        not int(hints[0]) & ~(chip_of(threads).cache_bits | _VOLATILE), "illegal", "a cache bit that the chip lacks"
    )
    offsets = offsets.astype(np.uint64)
    inside = offsets + size_bytes <= buffer.sizes_bytes
    require(inside | (offsets >= buffer.sizes_bytes), "unmodelled", "an access that is partly in range")
    return inside, (buffer.bases + offsets)[inside]


@model("amdgcn.raw.ptr.buffer.load")
def _buffer_load(op, threads, *place):
    data = np.zeros((len(threads), size_of(op.types[0])), np.uint8)
    inside, addresses = _in_range(threads, *place, data.shape[1])
    if len(addresses):
        data[inside] = threads.read("global", addresses, data.shape[1], _actor(threads, "global")[inside])
    return [_typed(data, op.types[0])]


@model("amdgcn.raw.ptr.buffer.store")
def _buffer_store(op, threads, x, *place):
    data, since = _bytes_of(x), _note_store(op, threads, "global")
    inside, addresses = _in_range(threads, *place, data.shape[1])
    if len(addresses):
        threads.write("global", addresses, data[inside], _actor(threads, "global")[inside], peers_since=since)
