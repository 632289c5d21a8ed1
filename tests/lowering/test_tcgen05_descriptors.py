"""The operands of the emitted `tcgen05.mma` and `tcgen05.cp`, against the PTX manual and against Triton 3.9.0.

Each expected number is built here from the manual's fields, and asserted equal to the literal that Triton emits for
sm_100 from the same shapes and layouts. Addresses count from each operand's first instruction.
"""

import pytest
from backends import emulated
from cases import Case
from emulator import instructions

F16, BF16, TF32, E4M3, E5M2, S8, E2M1 = 0, 1, 2, 0, 1, 1, 1
SUM_F16, SUM_F32, SUM_S32 = 0, 1, 2


def instruction(d, a, b, m, n, transpose_a=0, transpose_b=0):
    """Table "Instruction descriptor format for .kind::tf32, .kind::f16, .kind::f8f6f4 and .kind::i8"."""
    return d << 4 | a << 7 | b << 10 | transpose_a << 15 | transpose_b << 16 | n // 8 << 17 | m // 16 << 24


def scaled(operands, n, is_ue8m0, scale_id):
    """The tables for .kind::mxf8f6f4, .kind::mxf4 and .kind::mxf4nvf4, with M = 128."""
    return scale_id << 4 | operands << 7 | operands << 10 | n // 8 << 17 | is_ue8m0 << 23 | 1 << 27 | scale_id << 29


def matrix(swizzle_bytes, stride_bytes, leading_bytes=0):
    """Table "Shared memory descriptor layout", without the address."""
    mode = {0: 0, 128: 2, 64: 4, 32: 6}[swizzle_bytes]
    return leading_bytes // 16 << 16 | stride_bytes // 16 << 32 | 0b001 << 46 | mode << 61


@pytest.fixture
def issued(monkeypatch):
    """Runs the lines of a kernel, and returns the name and the operands of each MMA and copy."""
    found, model_of = [], instructions._model_of

    def record(statement, threads, *operands):
        found.append((statement.name, *(int(x[0]) for x in operands)))

    def run(*lines, launch="grid=1"):
        source = "\n    ".join(["kernel k() -> (y: i32[1] = 0):", f"launch {launch}", *lines]) + "\n"
        emulated(Case("descriptors", source, None, None), {}, "sm_100a")
        return list(zip(*found))

    monkeypatch.setattr(
        instructions, "_model_of", lambda x: record if x.startswith(("tcgen05.mma", "tcgen05.cp")) else model_of(x)
    )
    return run


def fields(descriptors, leading_matters=False):
    """A swizzled K-major operand has no use for the leading offset: Triton leaves 0 there, and we leave 16 bytes."""
    (only,) = {x & ~(0x3FFF if leading_matters else 0x3FFF_3FFF) for x in descriptors}
    return only


def steps(addresses):
    return [x - addresses[0] for x in addresses]


def buffer(dtype, shape, swizzle_bytes, transposed=False):
    bits = {"f32": 32, "f16": 16, "bf16": 16}.get(dtype, 8)
    return f"shared({dtype}{list(shape)}, layout=nvmma({swizzle_bytes}, {bits}, {transposed}))"


# Eight rows of one swizzle width are a stride apart. K advances by 32 bytes in a row, or else by 16 rows. Across M or
# N, a transposed operand's next swizzle width comes after all its K rows.
K_128 = matrix(128, 8 * 128), 0x4000_4040_0000_0000, [0, 2, 4, 6]
K_64 = matrix(64, 8 * 64), 0x8000_4020_0000_0000, [0, 2]
K_32 = matrix(32, 8 * 32), 0xC000_4010_0000_0000, [0]
MN_128 = matrix(128, 8 * 128, 64 * 128), 0x4000_4040_0200_0000, [0, 0x80, 0x100, 0x180]
MN_32 = matrix(32, 8 * 32, 16 * 32), 0xC000_4010_0020_0000, [0]
PRODUCTS = [
    ("bf16 bf16 f32 f16", (128, 256, 64), K_128, K_128, instruction(SUM_F32, BF16, BF16, 128, 256), 0x8400490),
    ("bf16 bf16 f32 f16", (128, 256, 64), K_128, MN_128, instruction(SUM_F32, BF16, BF16, 128, 256, 0, 1), 0x8410490),
    ("f16 f16 f32 f16", (128, 128, 64), MN_128, MN_128, instruction(SUM_F32, F16, F16, 128, 128, 1, 1), 0x8218010),
    ("f16 f16 f32 f16", (64, 64, 32), K_64, K_64, instruction(SUM_F32, F16, F16, 64, 64), 0x4100010),
    ("f16 f16 f32 f16", (128, 32, 16), K_32, MN_32, instruction(SUM_F32, F16, F16, 128, 32, 0, 1), 0x8090010),
    ("f16 f16 f16 f16", (128, 128, 64), K_128, K_128, instruction(SUM_F16, F16, F16, 128, 128), 0x8200000),
    ("f32 f32 f32 tf32", (128, 64, 32), K_128, K_128, instruction(SUM_F32, TF32, TF32, 128, 64), 0x8100910),
    ("f8e4m3 f8e5m2 f32 f8f6f4", (128, 128, 128), K_128, K_128, instruction(SUM_F32, E4M3, E5M2, 128, 128), 0x8200410),
    ("i8 i8 i32 i8", (128, 128, 128), K_128, K_128, instruction(SUM_S32, S8, S8, 128, 128), 0x82004A0),
]


@pytest.mark.parametrize(("types", "shape", "a", "b", "by_manual", "by_triton"), PRODUCTS)
def test_an_mma(issued, types, shape, a, b, by_manual, by_triton):
    (a_type, b_type, sums, kind), (m, n, k) = types.split(), shape
    swizzle_bytes, turned = 32 * len(a[2]), [x in (MN_128, MN_32) for x in (a, b)]
    left, right = buffer(a_type, (m, k), swizzle_bytes, turned[0]), buffer(b_type, (k, n), swizzle_bytes, not turned[1])
    names, acc, *matrices, descriptors, adds = issued(f"tcgen05_mma({left}, {right}, tmem({sums}[{m}, {n}]), False)")
    assert set(names) == {f"tcgen05.mma.cta_group::1.kind::{kind}"} and len(set(acc)) == 1
    assert set(descriptors) == {by_manual} == {by_triton}
    assert list(adds) == [0, 1, 1, 1][: len(adds)]
    for found, (manual, triton, advance), transposed in zip(matrices, (a, b), turned):
        assert fields(found, transposed) == manual == triton and steps(found) == advance


def test_a_in_tensor_memory_advances_by_eight_columns(issued):
    b = buffer("bf16", (64, 128), 128, True)
    _, _, a, _, descriptors, _ = issued(f"tcgen05_mma(tmem(bf16[128, 64]), {b}, tmem(f32[128, 128]))")
    assert steps(a) == [0, 8, 16, 24]
    assert set(descriptors) == {instruction(SUM_F32, BF16, BF16, 128, 128)} == {0x8200490}


def test_a_pair_has_256_rows_and_all_the_columns(issued):
    a, b = buffer("bf16", (128, 64), 128), buffer("bf16", (64, 128), 128, True)
    line = f"    tcgen05_mma({a}, {b}, tmem(f32[128, 256]), pair=True)"
    names, _, left, right, descriptors, _ = issued("if cluster_rank() == 0:", line, launch="grid=2, cluster=2")
    assert set(names) == {"tcgen05.mma.cta_group::2.kind::f16"} and fields(left) == fields(right) == K_128[1]
    assert set(descriptors) == {instruction(SUM_F32, BF16, BF16, 256, 256)} == {0x10400490}


# A column holds four scales of a row, and 32 rows. So four more scales along K are `rows / 32` columns on.
SCALED = [
    (
        ("f8e4m3", "u8", 256, 256, 8, "mxf8f6f4.block_scale.scale_vec::1X"),
        [scaled(E4M3, 256, 1, i) for i in (0, 1, 2, 3)] * 2,
        [0x08C00000, 0x28C00010, 0x48C00020, 0x68C00030] * 2,
        ([0, 0, 0, 0, 4, 4, 4, 4], [0, 0, 0, 0, 8, 8, 8, 8]),
    ),
    (
        ("u8", "u8", 256, 128, 8, "mxf4.block_scale.scale_vec::2X"),
        [scaled(E2M1, 256, 1, i) for i in (0, 2)] * 2,
        [0x08C00480, 0x48C004A0] * 2,
        ([0, 0, 4, 4], [0, 0, 8, 8]),
    ),
    (
        ("u8", "f8e4m3", 128, 128, 16, "mxf4nvf4.block_scale.scale_vec::4X"),
        [scaled(E2M1, 128, 0, 0)] * 4,
        [0x08200480] * 4,
        ([0, 4, 8, 12], [0, 4, 8, 12]),
    ),
]


@pytest.mark.parametrize(("form", "by_manual", "by_triton", "columns"), SCALED, ids=["mxfp8", "mxfp4", "nvfp4"])
def test_block_scales(issued, form, by_manual, by_triton, columns):
    dtype, scale, n, k, count, kind = form
    operands = f"{buffer(dtype, (128, k), 128)}, {buffer(dtype, (k, n), 128, True)}, tmem(f32[128, {n}])"
    scales = f"a_scale=tmem({scale}[128, {count}]), b_scale=tmem({scale}[{n}, {count}])"
    names, _, _, _, descriptors, a_scale, b_scale, _ = issued(f"tcgen05_mma({operands}, {scales})")
    assert set(names) == {f"tcgen05.mma.cta_group::1.kind::{kind}"}
    assert list(descriptors) == by_manual == by_triton
    assert (steps(a_scale), steps(b_scale)) == columns


def test_a_copy_moves_32_bytes_of_each_row(issued):
    names, targets, sources = issued(f"tcgen05_copy(tmem(f32[128, 64]), {buffer('f32', (128, 64), 128)})")
    assert set(names) == {"tcgen05.cp.cta_group::1.128x256b"} and steps(targets) == list(range(0, 64, 8))
    assert fields(sources) == K_128[1] and steps(sources) == [0, 2, 4, 6, 0x400, 0x402, 0x404, 0x406]


def test_a_copy_of_scales_moves_chunks_of_512_bytes(issued):
    names, targets, sources = issued("tcgen05_copy(tmem(u8[256, 8], layout=tmem_layout([32, 4])), shared(u8[256, 8]))")
    assert set(names) == {"tcgen05.cp.cta_group::1.32x128b.warpx4"}
    assert fields(sources, leading_matters=True) == matrix(0, 8 * 16) == 0x4008_0000_0000
    assert dict(zip(steps(targets), steps(sources))) == {0: 0, 4: 0x40, 8: 0x20, 12: 0x60}
