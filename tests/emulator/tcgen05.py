"""`tcgen05.mma`, `.cp` and `.commit`, with their descriptors decoded as in the PTX manual's "Matrix Descriptors".

Each accumulator of a thread is an engine, and so are its copies. An MMA comes after its own engine and the copies.
"""

import re

import numpy as np

from emulator import floats
from emulator.clocks import Actor
from emulator.faults import require
from emulator.instructions import ptx
from emulator.mbarriers import mbarrier_at
from emulator.memory import RANK_SHIFT
from emulator.products import from_shared, numbers_in
from emulator.shadow import Access
from emulator.tensor_memory import ROWS, check_group, fenced_knowledge, memory_of
from emulator.values import PTX_TYPES

_OPERANDS = {
    "f16": {0: "f16", 1: "bf16"},
    "tf32": {2: "tf32"},
    "f8f6f4": {0: "e4m3", 1: "e5m2"},
    "i8": {0: "u8", 1: "s8"},
    "mxf8f6f4": {0: "e4m3", 1: "e5m2"},
    "mxf4": {1: "e2m1"},
    "mxf4nvf4": {1: "e2m1"},
}
_SUMS = {"f16": {0: "f16", 1: "f32"}, "tf32": {1: "f32"}, "f8f6f4": {0: "f16", 1: "f32"}, "i8": {2: "s32"}}
_SCALES = {("mxf8f6f4", 1, 1): "ue8m0", ("mxf4", 2, 1): "ue8m0", ("mxf4nvf4", 4, 0): "ue4m3"}
"""By kind, scales in each row, and bit 23."""


def _field(descriptor, low, size):
    return descriptor >> low & (1 << size) - 1


def _one(threads, *operands):
    require(len(threads) == 1, "illegal", f"{threads} all start the same `tcgen05` work")
    return [int(x[0]) for x in operands]


class _Issue:
    """One instruction of an engine, as shared memory and tensor memory see it."""

    def __init__(self, thread, name, behind=()):
        clocks, self._thread = thread.clocks, thread
        engines = thread.block.tensor_engines.setdefault(int(thread.numbers[0]), {})
        for each in (name, *behind):
            engines[each] = clocks.engine(f"the {each} of {clocks.name_of(thread.ids[0])}")
        self.on_shared = clocks.as_engine(engines[name], thread.ids)
        known = np.tile(fenced_knowledge(thread)[thread.ids[0]], (1, 2, 1))
        known[:, :, [engines[each] for each in behind]] = self.on_shared.time
        self.on_tensor = Actor(engines[name], known, 0, self.on_shared.time)

    def matrix(self, block, descriptor, rows, name, transposed=False):
        """32 bytes of each row. Bits 61 to 63 of an even swizzling mode read as those of `wgmma` do."""
        require(_field(descriptor, 46, 3) == 1, "illegal", "bits 46 to 48 of a matrix descriptor are not 0b001")
        require(not transposed or name in ("f16", "bf16"), "unmodelled", f"a transposed matrix of {name}")
        read_as, thread = "u8" if name == "e2m1" else name, block.everyone[self._thread.numbers]
        found = from_shared(descriptor ^ 1 << 46, np.arange(rows), read_as, transposed, thread, self.on_shared)
        return _fp4(found.astype(np.uint8)) if name == "e2m1" else found

    def read(self, block, address, lanes, count):
        memory = memory_of(block)
        memory.touch(Access.READ, cells := memory.cells(address, lanes[:, None], np.arange(count)), self.on_tensor)
        return memory.words[cells]

    def write(self, block, address, lanes, words):
        memory = memory_of(block)
        cells = memory.cells(address, lanes[:, None], np.arange(words.shape[1]))
        memory.touch(Access.WRITE, cells, self.on_tensor)
        memory.words[cells] = words

    def scales(self, block, address, rows, first, count, name):
        """Row r is in lane r % 32 of column r // 32, in every quarter of the lanes."""
        words = self.read(block, address, np.arange(ROWS), rows // 32).reshape(4, 32, -1)
        require(words == words[0], "undefined", "the four copies of the block scales differ")
        require(first % count == 0, "illegal", f"{count} scales that start at byte {first}")
        codes = np.ascontiguousarray(words[0].T).view(np.uint8).reshape(rows, 4)[:, first : first + count]
        if name == "ue4m3":
            return floats.FP8["e4m3"][codes & 0x7F]
        return np.where(codes == 0xFF, np.nan, 2.0 ** (codes.astype(int) - 127))


def _fp4(data):
    codes = np.stack([data & 15, data >> 4], axis=2).reshape(len(data), -1).astype(int)
    exponent, fraction = codes >> 1 & 3, codes & 1
    return np.where(codes & 8, -1, 1) * np.where(exponent, (2 + fraction) * 2.0 ** (exponent - 2), fraction / 2)


def _types(kind, descriptor, scaled):
    names = [_OPERANDS[kind].get(_field(descriptor, low, 3)) for low in (7, 10)]
    names.append("f32" if scaled else _SUMS[kind].get(_field(descriptor, 4, 2)))
    require(None not in names, "illegal", f"the types in the descriptor {descriptor:#x} of kind {kind}")
    others = 0x8700604F if scaled else 0xE080604F
    require(descriptor & others == 0, "unmodelled", f"sparsity, negation or a reserved bit in {descriptor:#x}")
    return names


@ptx("tcgen05.mma")
def _mma(statement, threads, acc, a, *others):
    in_tmem, (acc, a, b, descriptor, *scales, adds) = a.itemsize == 4, _one(threads, acc, a, *others)
    kind, block = statement.parts[3].removeprefix("kind::"), threads.block
    blocks = block.cluster.blocks[block.rank & ~1 :][:2] if check_group(statement, block) else [block]
    a_name, b_name, result = _types(kind, descriptor, bool(scales))
    m, n = _field(descriptor, 24, 5) * 16 // len(blocks), _field(descriptor, 17, 6) * 8
    require(m in (64, 128) and n in range(8 * len(blocks), 257, 8 * len(blocks)), "illegal", f"M = {m} and N = {n}")
    require(m == 128 or not (in_tmem or scales or blocks[1:]), "unmodelled", "this form of product with 64 rows")
    require(acc >> 16 in ((0, 16) if m == 64 else (0,)), "illegal", f"an accumulator at lane {acc >> 16}")
    lanes = np.arange(m) if m == 128 else np.arange(m) % 16 + np.arange(m) // 16 * 32
    name = f"products into {acc:#x}"
    issue, dtype = _Issue(threads, name, (name, "copies to tensor memory")), PTX_TYPES[result]
    right = np.concatenate([issue.matrix(x, b, n // len(blocks), b_name, _field(descriptor, 16, 1)) for x in blocks])
    for each in blocks:
        if in_tmem:
            require(not _field(descriptor, 15, 1), "illegal", "a transposed A in tensor memory")
            left = numbers_in(issue.read(each, a, lanes, 8).view(np.uint8), a_name)
        else:
            left = issue.matrix(each, a, m, a_name, _field(descriptor, 15, 1))
        factors = [left, right]
        for i, (address, low) in enumerate(zip(scales, (29, 4))):
            vector, block = re.fullmatch(r"scale_vec::(\d)X|block(\d+)", statement.parts[-1]).groups()
            count = int(vector) if vector else left.shape[1] // int(block)
            scale_name = _SCALES.get((kind, count, _field(descriptor, 23, 1)))
            require(scale_name is not None, "illegal", f"the type of the scales of {statement.name}")
            found = issue.scales(each, address, len(factors[i]), _field(descriptor, low, 2), count, scale_name)
            factors[i] = factors[i] * np.repeat(found, left.shape[1] // count, axis=1)
        total = factors[0] @ factors[1].T
        if adds:
            total += issue.read(each, acc, lanes, n).astype(f"u{dtype.itemsize}").view(dtype)
        total = total.astype(np.int64).astype(dtype) if dtype.kind == "i" else floats.rounded(total, dtype)
        issue.write(each, acc, lanes, total.view(f"u{dtype.itemsize}"))


@ptx("tcgen05.cp")
def _copy(statement, threads, targets, sources):
    (target, descriptor), block = _one(threads, targets, sources), threads.block
    require(not check_group(statement, block), "unmodelled", "a copy for a pair of blocks")
    issue = _Issue(threads, "copies to tensor memory")
    if "128x256b" in statement:
        data = issue.matrix(block, descriptor, ROWS, "u8").astype(np.uint8)
    else:
        is_known = statement.parts[3:] == ["32x128b", "warpx4"] and descriptor >> 46 == 1
        require(is_known, "unmodelled", f"{statement.name} with the descriptor {descriptor:#x}")
        row, (start, stride) = np.arange(32), (_field(descriptor, low, 14) << 4 for low in (0, 32))
        addresses = start + row // 8 * stride + row % 8 * 16 + (block.rank << RANK_SHIFT)
        data = np.tile(threads.read("shared", addresses, 16, issue.on_shared), (4, 1))
    issue.write(block, target, np.arange(ROWS), data.view(np.uint32))


@ptx("tcgen05.commit")
def _commit(statement, threads, *operands):
    (address, *mask), clocks = _one(threads, *operands), threads.clocks
    check_group(statement, threads.block)
    clock = clocks.release(threads.ids)
    clock[0, list(threads.block.tensor_engines.get(int(threads.numbers[0]), {}).values())] = clocks.tick()
    for rank in [rank for rank in range(16) if mask[0] >> rank & 1] if mask else [address >> RANK_SHIFT]:
        there = address & (1 << RANK_SHIFT) - 1 | rank << RANK_SHIFT
        mbarrier_at(there, threads, anywhere=True).signal(clock, arrivals=1)
