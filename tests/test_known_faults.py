"""The known bugs of other tile languages that end in a refusal, or are too large for the table of cases."""

from itertools import product

import ml_dtypes
import numpy as np
import pytest
from backends import emulated, kernel_of, on_gpu, plan_of, simulated
from cases import Case

import tilewright as tw
from tilewright.runtime.devices.gpu.device_arrays import DeviceArray
from tilewright.semantic.ir.dtypes import BF16
from tilewright.targets import TARGETS

GPU = pytest.param(on_gpu, marks=pytest.mark.gpu)
everywhere = pytest.mark.parametrize("run", [simulated, emulated, GPU])

BULK_COPY = """
kernel bulk_copy[T: dtype](source: &T[M, N], target: &mut T[P, Q]):
    launch grid=cdiv(N, 128)
    at, buffer, landed = program_id(0) * 128, shared(T[32, 128]), mbarriers(1)
    expect(landed[0], buffer.bytes)
    tma_load(buffer, source[0 +: 32, at +: 128], landed[0])
    wait(landed[0], 0)
    tma_store(target[0 +: 32, at +: 128], buffer)
    tma_store_wait(0)
"""


def bulk_copy(run, source, target):
    run(Case("bulk_copy", BULK_COPY, None, None), {"source": source, "target": target})


@everywhere
@pytest.mark.parametrize("dtype, row", [(ml_dtypes.bfloat16, 511), (np.float32, 510), (np.int8, 504)])
@pytest.mark.parametrize("name", ["source", "target"])
def test_tma_refuses_rows_off_16_bytes_and_names_the_stride(run, dtype, row, name):
    arrays = {"source": np.ones((32, 512), dtype), "target": np.ones((32, 512), dtype), name: np.ones((32, row), dtype)}
    with pytest.raises(tw.LaunchError, match=f"`{name}`.*stride of {row} elements"):
        bulk_copy(run, **arrays)


@everywhere
@pytest.mark.parametrize("view", [np.s_[::-1, :512], np.s_[:, ::2], np.s_[:, 1:513]], ids=str)
def test_tma_refuses_other_views_that_it_cannot_describe(run, view):
    with pytest.raises(tw.Error, match="`source`"):
        bulk_copy(run, np.ones((32, 1024), np.float16)[view], np.ones((32, 512), np.float16))


@everywhere
@pytest.mark.parametrize("dtype, columns", list(product([np.int8, np.float16, np.float32], [466, 464])))
def test_a_tma_store_stays_inside_its_view_or_is_refused(run, dtype, columns):
    whole, written = np.zeros((32, 512), dtype), columns
    try:
        bulk_copy(run, np.ones((32, 512), dtype), whole[:30, :columns])
    except tw.LaunchError as refusal:
        assert "`target`" in str(refusal) and columns * whole.itemsize % 16
        written = 0
    assert whole[:30, :written].all() and whole.sum(dtype=np.int64) == 30 * written


NUMBERED = """
kernel numbered(y: &mut i32[A, B, C]):
    launch grid=(A, B, C), warps=1
    a, b, c = program_id(0), program_id(1), program_id(2)
    store(y[a, b, c], ((a * num_programs(1) + b) * num_programs(2) + c).to(i32))
"""
TALL_GRIDS = [(1, 65536, 1), (1, 1, 65536), (2, 70001, 3), (1, 65535, 1)]


def numbered(grid):
    wanted = np.arange(np.prod(grid)).reshape(grid)
    return Case("numbered", NUMBERED, lambda rng: {"y": np.full(grid, -1, np.int32)}, lambda y: {"y": wanted})


@pytest.mark.gpu
@pytest.mark.parametrize("grid", TALL_GRIDS, ids=str)
def test_a_grid_past_the_limit_of_an_axis_runs_on_the_gpu(grid):
    numbered(grid).check(on_gpu)


def test_a_grid_past_the_limit_of_an_axis_is_simulated():
    numbered(TALL_GRIDS[0]).check(simulated)


def test_the_blocks_of_a_folded_grid_find_their_places(monkeypatch):
    """With the limit lowered, so that the emulator has few blocks to run."""
    for target in TARGETS.values():
        monkeypatch.setitem(vars(target), "grid_limits", (2**31 - 1, 4, 4))
    case = numbered((2, 5, 3))
    assert plan_of(case, case.arguments()).specialization.folded
    case.check(emulated)


RMS_NORM = """
fn pattern(row):
    return ((row * 7 + arange(4096)) % 13 + row % 5 - 6).to(bf16)

kernel fill(x: &mut bf16[M, 4096]):
    launch grid=M
    store(x[program_id(0), :], pattern(program_id(0)))

kernel rms_norm(x: &bf16[M, N], y: &mut bf16[M, N]):
    launch grid=M
    v = load(x[program_id(0), 0 +: 4096]).to(f32)
    store(y[program_id(0), 0 +: 4096], (v * rsqrt(sum(v * v) / N + 1e-6)).to(bf16))
"""


@pytest.mark.gpu
def test_rms_norm_is_right_past_two_to_the_31_elements():
    """Rows are read back by the driver, so that a wrong address cannot be wrong twice alike."""
    x, y = (DeviceArray(BF16, (1_000_000, 4096)) for _ in range(2))
    kernel_of(RMS_NORM, "fill", None)(x)
    kernel_of(RMS_NORM, "rms_norm", None)(x, y)
    for row in (0, 262_143, 262_144, 524_287, 524_288, 524_289, 777_777, 999_999):
        with y.device.current():
            found = y.device.read(y.memory.address + row * 8192, 8192).view(ml_dtypes.bfloat16)
        v = (row * 7 + np.arange(4096)) % 13 + row % 5 - 6
        np.testing.assert_allclose(found.astype(np.float64), v / np.sqrt((v * v).mean() + 1e-6), rtol=2**-7)


FAR_ROWS = """
kernel far_rows(x: &f32[M, N], row: i64) -> (y: f32[2, 64]):
    launch grid=1
    store(y[0, :], load(x[row, N - 32 +: 64], other=-1))
    store(y[1, :], load(x[row + arange(64), N - 1], other=-1))
"""


@pytest.mark.parametrize("run", [emulated, GPU])
@pytest.mark.parametrize("rows", [2**30, 2**31 + 5, 2**32 + 5])
def test_bounds_hold_in_a_tensor_with_extents_past_32_bits(run, rows):
    row = np.arange(40, dtype=np.float32)
    arguments = {"x": np.broadcast_to(row, (rows, 40)), "row": rows - 10}
    found = run(Case("far_rows", FAR_ROWS, None, None), arguments)["y"]
    assert found.tolist() == [[*row[8:], *[-1] * 32], [39] * 10 + [-1] * 54]
