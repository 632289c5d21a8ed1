"""`atom`, `red`, and loads and stores with a memory order. Threads that meet at one address go in order of number."""

import numpy as np

from emulator import floats
from emulator.faults import require
from emulator.instructions import ptx
from emulator.scheduler import Blocked
from emulator.shadow import Access
from emulator.values import PTX_TYPES, REDUCTIONS, columns, side_by_side

_OPERATIONS = {
    **REDUCTIONS,
    "exch": lambda old, new: new,
    "cas": lambda old, expected, new: np.where(old == expected, new, old),
}


def space_of(statement):
    space = statement.one_of("global", "shared", "shared::cta", "shared::cluster")
    require(space is not None, "unmodelled", "a generic address")
    return space


def operation_of(statement, dtype, space):
    name = statement.one_of(*_OPERATIONS)
    if name == "add" and dtype == np.float32 and space == "global" and statement.parts[0] != "cp":
        return lambda old, x: floats.flushed(floats.flushed(old) + floats.flushed(x))
    if name in ("min", "max") and dtype.kind not in "iu":
        return lambda old, x: np.where(
            np.isnan(x), old, np.where(np.isnan(old), x, floats.extreme(old, x, name == "max"))
        )
    return _OPERATIONS[name]


def update(threads, space, addresses, operation, operands, actor=None):
    """Returns the old values, and whether any changed."""
    dtype, changed = operands[0].dtype, False
    old = np.empty(len(addresses), dtype)
    for storage, offsets, chosen in threads.touch(Access.UPDATE, space, addresses, dtype.itemsize, actor):
        waiting = np.arange(len(addresses))[chosen]
        while len(waiting):
            places, firsts = np.unique(offsets, return_index=True)
            before = storage.get(places, dtype.itemsize)
            old[waiting[firsts]] = before.view(dtype)[:, 0]
            after = operation(old[waiting[firsts]], *(x[waiting[firsts]] for x in operands))[:, None].view(np.uint8)
            storage.put(places, after)
            changed |= bool((before != after).any())
            waiting, offsets = np.delete(waiting, firsts), np.delete(offsets, firsts)
    threads.block.scheduler.changes += changed
    return old, changed


def _release(statement, threads, addresses):
    if statement.one_of("release", "acq_rel"):
        released = threads.block.cluster.released
        for address, chosen in threads.split(addresses):
            released[address] = np.maximum(released.get(address, 0), threads.clocks.release(threads.ids[chosen]))


def _acquire(statement, threads, addresses):
    if statement.one_of("acquire", "acq_rel"):
        released = threads.block.cluster.released
        for address, chosen in threads.split(addresses):
            if address in released:
                threads.clocks.acquire(threads.ids[chosen], released[address])


def poll(threads):
    op = threads.block.running
    return Blocked(what=lambda: f"{threads} poll memory that nothing changes, in {op}", polls=True)


@ptx("atom", "red")
def _atomic(statement, threads, addresses, *operands):
    """Each element of a vector is updated by itself."""
    dtype, space = PTX_TYPES[statement.parts[-1].removesuffix("x2")], space_of(statement)
    words = [side_by_side(x if isinstance(x, list) else [x]) for x in operands]
    elements = [x.view(dtype) for x in words]
    count = int((statement.one_of("v2", "v4") or "v1")[1]) << statement.name.endswith("x2")
    require(elements[0].shape[1] == count, "illegal", "an atomic has the wrong number of registers")
    require(addresses % (count * dtype.itemsize) == 0, "address", "an atomic is not aligned to its size")
    places = (addresses[:, None] + dtype.itemsize * np.arange(count, dtype=addresses.dtype)).ravel()
    actor = threads.clocks.as_threads(np.repeat(threads.ids, count)) if count > 1 else None
    _acquire(statement, threads, addresses)
    operation = operation_of(statement, dtype, space)
    old, changed = update(threads, space, places, operation, [x.ravel() for x in elements], actor)
    _release(statement, threads, addresses)
    if statement.targets and not changed:
        yield poll(threads)
    return columns(old.reshape(len(addresses), count).view(words[0].dtype))


def load(statement, threads, addresses):
    dtype = statement.types[-1]
    yield poll(threads)
    _acquire(statement, threads, addresses)
    return [threads.read(space_of(statement), addresses, dtype.itemsize, access=Access.PEEK).view(dtype)[:, 0]]


def store(statement, threads, addresses, data):
    threads.write(space_of(statement), addresses, data, access=Access.UPDATE)
    _release(statement, threads, addresses)
