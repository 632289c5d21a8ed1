"""Loads, stores, `ldmatrix`, `stmatrix` and `cp.async`."""

import numpy as np

from emulator import atomics
from emulator.faults import require
from emulator.instructions import ptx
from emulator.machine import LANES
from emulator.values import UNSIGNED, columns, side_by_side

_ROW_BYTES = 16


def _size_bytes(statement):
    return statement.types[-1].itemsize * int((statement.one_of("v2", "v4") or "v1")[1])


def _piece_bytes(statement):
    """Of a matrix, the most that is both contiguous in memory and held by one lane."""
    return 2 if "trans" in statement else 4


def least_shared_bytes(kernel):
    """No access to shared memory has a smaller size or alignment."""
    sizes = [_size_bytes(x) for x in kernel.uses(("ld.", "st.", "atom.", "red.")) if "global" not in x]
    sizes += map(_piece_bytes, kernel.uses(("ldmatrix", "stmatrix")))
    sizes += [statement.sources[2] for statement in kernel.uses(("cp.async.ca", "cp.async.cg"))]
    return min([_ROW_BYTES, *sizes])


@ptx("ld")
def _load(statement, threads, addresses, policy=None):
    if statement.one_of("relaxed", "acquire"):
        return atomics.load(statement, threads, addresses)
    space = atomics.space_of(statement)
    if "nc" in statement:
        is_constant = threads.block.cluster.launch.memory.at(addresses).is_constant
        require(is_constant, "illegal", "a non-coherent load from memory that the kernel may write")
    return columns(threads.read(space, addresses, _size_bytes(statement)).view(statement.types[-1]))


@ptx("st")
def _store(statement, threads, addresses, words, policy=None):
    words = side_by_side(words if isinstance(words, list) else [words])
    data = words.astype(UNSIGNED[statement.types[-1].itemsize]).view(np.uint8)
    require(data.shape[1] == _size_bytes(statement), "illegal", "a store has the wrong number of registers")
    if statement.one_of("relaxed", "release"):
        atomics.store(statement, threads, addresses, data)
        return
    block = threads.block
    scatters = block.cluster.launch.scatters
    threads.write(atomics.space_of(statement), addresses, data, peers_since=block.store_began if scatters else None)


@ptx("createpolicy")
def _create_policy(statement, threads, fraction):
    return [np.zeros(len(threads), np.uint64)]


def _pieces(statement, threads, addresses):
    """The address of each piece of each lane's registers, in order, and the actor that moves them.

    Lane `8 * i + r` names row `r` of matrix `i`. Lane `l` holds columns `2 * (l % 4)` and the next of row `l // 4`,
    or with `.trans`, those rows of that column.
    """
    count, by_warp = int(statement.one_of("x1", "x2", "x4")[1]), addresses.reshape(len(threads.warps), LANES)
    require(by_warp[:, : 8 * count] % _ROW_BYTES == 0, "address", "a row of a matrix is not aligned to 16 bytes")
    lane, matrix, half = np.ix_(range(LANES), range(count), range(4 // _piece_bytes(statement)))
    row, column = lane // 4, 2 * (lane % 4) + half
    if "trans" in statement:
        row, column = column, row
    places = by_warp[:, 8 * matrix + row] + 2 * column
    return places.reshape(-1), threads.clocks.as_threads(np.repeat(threads.ids, places.size // len(threads)))


@ptx("ldmatrix.sync.aligned.m8n8")
def _load_matrices(statement, threads, addresses):
    """On sm_75, the lanes that name no row must hold valid addresses too."""
    named = addresses.reshape(-1, LANES)[:, : 8 * len(statement.targets)]
    require(np.isin(addresses, named), "address", "an idle lane of `ldmatrix` has an address of its own")
    places, actor = _pieces(statement, threads, addresses)
    data = threads.read("shared", places, _piece_bytes(statement), actor)
    return columns(data.reshape(len(threads), -1).view(np.uint32))


@ptx("stmatrix.sync.aligned.m8n8")
def _store_matrices(statement, threads, addresses, words):
    places, actor = _pieces(statement, threads, addresses)
    threads.write("shared", places, side_by_side(words).view(np.uint8).reshape(len(places), -1), actor)


@ptx("cp.async.ca", "cp.async.cg")
def _copy(statement, threads, destinations, sources, size_bytes, ignores_source):
    """The data moves at once. It is stamped with an agent that only a wait tells of, so an early use is a race."""
    require(size_bytes in ((16,) if "cg" in statement else (4, 8, 16)), "illegal", f"a copy of {size_bytes} bytes")
    require(ignores_source.dtype == bool, "unmodelled", "a copy that reads part of its source")
    actor, reads = threads.clocks.as_threads(threads.ids, copying=True), ~ignores_source
    data = np.zeros((len(threads), size_bytes), np.uint8)
    if reads.any():
        data[reads] = threads.read("global", sources[reads], size_bytes, actor[reads])
    threads.write("shared", destinations, data, actor)


@ptx("cp.async.commit_group")
def _commit_copies(statement, threads):
    threads.commit("cp.async")


@ptx("cp.async.wait_group", "cp.async.wait_all")
def _wait_for_copies(statement, threads, in_flight=0):
    clocks = threads.clocks
    if "wait_all" in statement:
        threads.commit("cp.async")
    if clocks.generic > clocks.threads:
        clocks.learn(threads.ids, threads.ids + clocks.threads, threads.finished_by("cp.async", in_flight))
