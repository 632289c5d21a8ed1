"""`mma` and `wgmma`, from the PTX manual's "Matrix Fragments" and "Shared Memory Matrix Layout".

Lane `4 * g + t` holds parts of rows `g` and `g + 8` of A and of the result, and of column `g` of B. Products are summed
exactly and rounded once for each instruction, where the hardware keeps fewer bits.
"""

import re

import numpy as np

from emulator import floats
from emulator.barriers import meet
from emulator.faults import require, uniform
from emulator.instructions import nvvm, ptx
from emulator.machine import LANES, WARPGROUP
from emulator.memory import RANK_SHIFT
from emulator.tma import CHUNK_BYTES, swizzled
from emulator.values import PTX_TYPES, Pending, bits_of, columns, plain, side_by_side

_DEPTH_BYTES = 32
_SWIZZLE_BYTES = (0, 128, 64, 32)
_SIZES = {"f16": 2, "bf16": 2, "tf32": 4, "e4m3": 1, "e5m2": 1, "s8": 1, "u8": 1, "f64": 8}


def numbers_in(data, name):
    """Of the bytes along the last axis."""
    if name in floats.FP8:
        return floats.FP8[name][data]
    if name == "tf32":
        return (data.view(np.uint32) & 0xFFFFE000).view(np.float32).astype(np.float64)
    return data.view(PTX_TYPES[name]).astype(np.float64)


def _held(words, name):
    """By warp, `g`, `t`, register and place in the register."""
    numbers = numbers_in(side_by_side(words).view(np.uint8), name)
    return numbers.reshape(-1, 8, 4, len(words), numbers.shape[1] // len(words))


def _left(words, name):
    """The low bit of a register's number adds 8 to the row, and the high bit half of K to the column."""
    held = _held(words, name)
    held = held.reshape(len(held), 8, 4, -1, 2, held.shape[-1])
    return held.transpose(0, 4, 1, 3, 2, 5).reshape(len(held), 16, -1)


def _right(words, name):
    held = _held(words, name)
    return held.transpose(0, 3, 2, 4, 1).reshape(len(held), -1, 8)


def _accumulated(product, words, name):
    """The registers of `product + words`. Each run of four elements is two columns of row `g`, then of `g + 8`."""
    dtype, warps = PTX_TYPES[name], len(product)
    total = product.reshape(warps, 2, 8, -1, 4, 2).transpose(0, 2, 4, 3, 1, 5).reshape(warps * LANES, -1)
    if words:
        total = total + side_by_side(words).view(dtype).astype(np.float64)
    total = total.astype(np.int64).astype(dtype) if dtype.kind == "i" else floats.rounded(total, dtype)
    return columns(np.ascontiguousarray(total).view(np.uint64 if dtype.itemsize == 8 else np.uint32))


def _shape_of(statement, a_name):
    m, n, k = map(int, re.search(r"m(\d+)n(\d+)k(\d+)", statement.name).groups())
    require(k * _SIZES[a_name] == _DEPTH_BYTES, "unmodelled", f"a product with K = {k} of {a_name}")
    return m, n


@ptx("mma.sync.aligned")
def _mma(statement, threads, a, b, c):
    result, a_name, b_name, c_name = statement.parts[-4:]
    is_known = _shape_of(statement, a_name) == (16, 8) and ".row.col." in statement.name and result == c_name
    require(is_known and len(threads.warps) > 0, "unmodelled", statement.name)
    return _accumulated(_left(a, a_name) @ _right(b, b_name), c, result)


@ptx("mma.sync.aligned.m8n8k4")
def _small_mma(statement, threads, a, b, c):
    """Lane `4 * g + t` holds element `t` of row `g` of A and of column `g` of B, and two columns of the result."""
    require(statement.name.endswith(".row.col.f64.f64.f64.f64"), "unmodelled", statement.name)
    left, right = (_held(x, "f64").reshape(-1, 8, 4) for x in (a, b))
    total = (left @ right.transpose(0, 2, 1)).reshape(-1, 2) + side_by_side(c).view(np.float64)
    return columns(total.view(np.uint64))


@ptx("mma.sync.aligned.m16n8k8.row.col.f32.f16", "mma.sync.aligned.m16n8k8.row.col.f16.f16")
def _half_depth_mma(statement, threads, a, b, c):
    """The fragments are the first halves of those of `m16n8k16`."""
    require((len(a), len(b)) == (2, 1) and statement.parts[-4] == statement.parts[-1], "illegal", statement.name)
    return _accumulated(_left(a, "f16") @ _right(b, "f16"), c, statement.parts[-1])


@ptx("mma.sync.aligned.m8n8k16.row.col.s32")
def _small_integer_mma(statement, threads, a, b, c):
    """Lane `4 * g + t` holds elements `4 * t` to `4 * t + 3` of row `g` of A and of column `g` of B."""
    require((len(a), len(b), len(c)) == (1, 1, 2), "illegal", statement.name)
    left, right = (_held(x, name).reshape(-1, 8, 16) for x, name in zip((a, b), statement.parts[-3:]))
    total = (left @ right.transpose(0, 2, 1)).reshape(-1, 2) + side_by_side(c).view(np.int32)
    return columns(total.astype(np.int64).astype(np.uint32))


def from_shared(descriptor, rows, name, transposed, threads, actor):
    """Those rows of the matrix that has M or N first and K second."""
    descriptor = uniform(descriptor, "a matrix descriptor")
    start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    span = _SWIZZLE_BYTES[descriptor >> 62]
    require(descriptor & 0x3FFF_C000_C000_C000 == 0, "unmodelled", "a base offset or a reserved bit in a descriptor")
    if transposed:
        k, along = np.ix_(range(16), 2 * rows[::8])
        width, next_atom, next_eight = (span, leading, stride) if span else (CHUNK_BYTES, stride, leading)
        offsets = along % width + along // width * next_atom + k % 8 * width + k // 8 * next_eight
    else:
        row, half = np.ix_(rows, range(2))
        offsets = row % 8 * (span or CHUNK_BYTES) + row // 8 * stride + half * (CHUNK_BYTES if span else leading)
    addresses = swizzled(start + offsets.reshape(-1), span) + (threads.block.rank << RANK_SHIFT)
    numbers = numbers_in(threads.read("shared", addresses, CHUNK_BYTES, actor), name)
    return numbers.reshape(16, -1).T if transposed else numbers.reshape(len(rows), -1)


@ptx("wgmma.mma_async.sync.aligned")
def _wgmma(statement, threads, a, b, adds, *others):
    (*immediates, old), (result, a_name, b_name) = others, statement.parts[-3:]
    (m, n), in_registers = _shape_of(statement, a_name), isinstance(a, list)
    require(m == 64 and n in range(8, 257, 8), "illegal", statement.name)
    require(result != "s32" or n <= 24 or n % 16 == 0, "illegal", statement.name)
    require(threads.block.wgmma_fenced[threads.numbers], "pending", "`wgmma` with no `wgmma.fence` before it")
    wanted = 2 * (result != "s32") + (_SIZES[a_name] == 2) * (2 - in_registers)
    require(len(immediates) == wanted, "illegal", f"{len(immediates)} immediates, where {wanted} belong")
    scales, transposes = immediates[:2] or [1, 1], [0, 0, *immediates[2:]][-2:]
    products = []
    for agent, chosen in threads.split(threads.wgmma_agents):
        group = threads[chosen]
        actor, rows = group.clocks.as_engine(agent, group.ids), (group.warps[:, None] % 4 * 16 + np.arange(16)).ravel()
        if in_registers:
            left = _left([x[chosen] for x in plain(a)], a_name)
        else:
            left = from_shared(a[chosen], rows, a_name, transposes[0], group, actor).reshape(len(group.warps), 16, -1)
        right = from_shared(b[chosen], np.arange(n), b_name, transposes[1], group, actor)
        products.append(scales[0] * scales[1] * (left @ right.T))
    if adds := uniform(adds, "whether `wgmma` accumulates"):
        require(all(x is not None for x in old), "undefined", "`wgmma` adds to registers that hold nothing")
        old = [x.values if type(x) is Pending else x for x in old]
    words, time = _accumulated(np.concatenate(products), adds and old, result), threads.clocks.tick()
    require(len(words) == len(statement.targets), "illegal", "`wgmma` has the wrong number of registers")
    dtype = np.float32 if result == "f32" else np.uint32
    return [Pending(bits_of(x).view(dtype), time) for x in words]


@nvvm("wgmma.fence.aligned")
def _fence(op, threads):
    threads.block.wgmma_fenced[threads.numbers] = True


@nvvm("wgmma.commit.group.sync.aligned")
def _commit(op, threads):
    threads.commit("wgmma")


@ptx("wgmma.wait_group")
def _wait(statement, threads, in_flight):
    """The warps of a warpgroup synchronize here. Registers that are touched afterwards need a new fence."""
    threads.clocks.learn(threads.ids, threads.wgmma_agents, threads.finished_by("wgmma", in_flight))
    threads.block.wgmma_fenced[threads.numbers] = False
    return meet(threads, threads.numbers // WARPGROUP, "the `wgmma` wait of warpgroup", WARPGROUP)
