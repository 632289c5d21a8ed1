"""The CUDA launcher, against a stand-in for the driver."""

import ctypes
import struct
from concurrent.futures import ThreadPoolExecutor
from math import prod

import fake_cuda
import numpy as np
import pytest
from kernel_texts import kernel_of, kernels, view

import tilewright as tw
from tilewright.lowering.abi import LOG_ENTRIES, LOG_ENTRY, LOG_HEADER, Site, SiteKind, SlotKind
from tilewright.runtime.devices.gpu import device_log
from tilewright.runtime.devices.gpu.device_arrays import DeviceArray
from tilewright.simulator import NUM_SMS

X = np.arange(300, dtype=np.float32)
on_gpu = DeviceArray.of


@pytest.fixture
def gpu(monkeypatch):
    return fake_cuda.install(monkeypatch)


@pytest.fixture
def m(gpu):
    return kernels()


def record_only(gpu):
    gpu.on_launch = lambda launch: None


def test_a_repeated_call_only_launches(gpu, m):
    x, other, y = on_gpu(X), on_gpu(-X), on_gpu(X)
    assert m.scale(x, 3, y=y) is y
    gpu.calls.clear()
    with fake_cuda.driver.device(0).current():
        m.scale(other, 0.5, y=y)
    assert gpu.calls[1:-1] == ["cuCtxGetCurrent", "cuLaunchKernel"]
    np.testing.assert_array_equal(y.to_numpy(), -X / 2)


def test_with_one_gpu_the_context_is_asked_for_only_after_a_refusal(monkeypatch):
    gpu = fake_cuda.install(monkeypatch, devices=1)
    m, x = kernels(), on_gpu(X)
    with fake_cuda.driver.device(0).current():
        m.scale(x, y=x)
    m.scale(x, y=x)
    assert len(gpu.launches) == 2 and not gpu.contexts
    with fake_cuda.driver.device(0).current():
        gpu.calls.clear()
        m.scale(x, y=x)
        assert gpu.calls == ["cuLaunchKernel"]
        gpu.on_launch = lambda launch: (gpu.CUresult.CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES,)
        with pytest.raises(tw.LaunchError, match="OUT_OF_RESOURCES"):
            m.scale(x, y=x)
    assert len(gpu.launches) == 4 and (x.to_numpy() == 8 * X).all()


def test_a_fast_path_serves_only_the_calls_of_its_launch(gpu, m, monkeypatch):
    record_only(gpu)
    data, far = on_gpu(np.ones(1024, np.float32)), DeviceArray.of(X[:64], device=1)
    x, y = view(data, 0, (64,), (1,)), view(data, 128, (64,), (1,))
    others = [
        lambda: m.scale(x, 1, y=x),
        lambda: m.scale(view(data, 1, (64,), (1,)), 1, y=y),
        lambda: m.scale(view(data, 0, (64,), (2,)), 1, y=y),
        lambda: m.scale(view(data, 0, (32,), (1,)), 1, y=view(data, 128, (32,), (1,))),
        lambda: m.scale(far, 1, y=far),
        lambda: m.scale(x, 1, bias=y),
        lambda: m.scale(x, 1, y=y, T="f32"),
    ]
    for other in others:
        for _ in range(2):
            m.scale(x, 1, y=y)
        plan = gpu.launches[-1].plan
        with monkeypatch.context() as patch:
            patch.setattr(m.scale, "_fingerprint", None)
            assert m.scale(y, 2.5, y=x) is x and gpu.launches[-1].plan is plan
        other()
        assert gpu.launches[-1].plan is not plan
    with pytest.raises(tw.LaunchError, match="overlaps `x`"):
        m.scale(x, 1, y=view(data, 32, (64,), (1,)))
    with pytest.raises(tw.LaunchError, match="`by`"):
        m.scale(x, "1", y=y)


def test_a_fast_path_tells_equal_values_of_other_kinds_apart(gpu):
    add, x = kernel_of("add"), on_gpu(X[:4])
    for _ in range(3):
        add(x, x, BLOCK=1)
    for wrong in (True, 1.0):
        with pytest.raises(tw.LaunchError, match="`BLOCK` must be `int`"):
            add(x, x, BLOCK=wrong)


def test_calls_that_differ_do_not_share_a_launch(gpu, m):
    x, bias = on_gpu(X), on_gpu(X + 1)
    for _ in range(3):
        for call, wanted in [
            (lambda: m.scale(x), 2 * X),
            (lambda: m.scale(x, 1, bias), 2 * X + 1),
            (lambda: m.scale(bias=x, by=3, x=bias), 4 * X + 3),
            (lambda: m.scale(x, bias=None), 2 * X),
            (lambda: m.scale(view(x, 0, (100,), (1,))), 2 * X[:100]),
            (lambda: m.scale(view(x, 0, (100,), (3,))), 2 * X[::3]),
            (lambda: m.scale(view(x, 299, (100,), (-3,))), 2 * X[::-3]),
            (lambda: m.scale(on_gpu(X.astype(np.int16)), -1), -X),
        ]:
            np.testing.assert_array_equal(call().to_numpy(), wanted)


def test_alignment_and_aliasing_choose_the_build(gpu, m):
    x, y = on_gpu(X), on_gpu(X[:200])
    for source in (view(x, 0, (200,), (1,)), view(x, 1, (200,), (1,)), y):
        m.scale(source, y=y)
    found = [
        (launch.build.specialization["x"].aligned_bytes, launch.build.specialization["y"].same_as)
        for launch in gpu.launches
    ]
    assert found == [(16, None), (4, None), (16, "x")]


def test_a_prepared_launch_still_checks_overlaps_and_scalars(gpu, m):
    x = on_gpu(X.astype(np.int8))
    m.scale(view(x, 0, (32,), (2,)), 1, y=view(x, 65, (32,), (2,)))
    m.scale(view(x, 0, (32,), (2,)), 1, y=view(x, 17, (32,), (2,)))
    m.scale(view(x, 0, (32,), (1,)), 1, y=view(x, 32, (32,), (1,)))
    with pytest.raises(tw.LaunchError, match="overlaps `x`"):
        m.scale(view(x, 0, (32,), (1,)), 1, y=view(x, 16, (32,), (1,)))
    for wrong in (128, 1.0, None):
        with pytest.raises(tw.LaunchError, match="`by`"):
            m.scale(view(x, 0, (32,), (1,)), wrong, y=view(x, 32, (32,), (1,)))
    assert len(gpu.launches) == 3


def test_scalars_that_shape_the_launch_are_followed(gpu, m):
    x, ones = on_gpu(np.zeros(1, np.int32)), on_gpu(np.ones(200, np.int32))
    for sides in [(1, 1), (3, 2), (0, 2), (3, 2)]:
        m.blocks(x, *sides)
    assert [launch.grid for launch in gpu.launches] == [(1, 1, 1), (3, 2, 1), (3, 2, 1)] and x.to_numpy() == 13
    assert [m.total(ones, start)[0].to_numpy()[0] for start in (0, 5, -1)] == [200, 205, 199]


def test_an_empty_grid_fills_and_launches_nothing(gpu, m):
    total, ones = m.total(on_gpu(np.ones(0, np.int32)))
    assert (total.to_numpy().tolist(), ones.to_numpy().tolist(), gpu.builds) == ([7], [1, 1], {})


@pytest.mark.parametrize("grid", [(1, 65536, 1), (3, 5, 70001), (1 << 31, 1, 1), ((1 << 33) + 1, 3, 1)])
def test_a_large_grid_is_folded(gpu, m, grid):
    record_only(gpu)
    m.blocks(on_gpu(np.zeros(1, np.int32)), *grid)
    (launch,) = gpu.launches
    assert launch.build.specialization.folded and launch.build.specialization.small == (max(grid) <= 1 << 30)
    assert 0 <= prod(launch.grid) - prod(grid) < launch.grid[1] and launch.grid[2] == 1
    assert tuple(launch.of(SlotKind.GRID).values()) == grid


@pytest.mark.parametrize("name", ["resident", "pairs"])
def test_resident_grids_are_cooperative_and_must_fit(gpu, m, name):
    x, room = on_gpu(np.zeros(1, np.int32)), 2 * NUM_SMS
    m[name](x, room)
    assert gpu.launches[0].cooperative and x.to_numpy() == room
    with pytest.raises(tw.LaunchError, match=f"holds {room} at once"):
        m[name](x, room + 2)


def test_tensor_maps_describe_their_tensors_and_are_kept(gpu):
    matmul = kernel_of("matmul_hopper")
    a, b, c = (on_gpu(np.ones(shape, np.float16)) for shape in [(130, 80), (264, 72), (130, 264)])
    part = view(a, 0, (130, 72), (80, 1))
    for _ in range(2):
        matmul(part, b, c=c)
    assert (c.to_numpy() == 72).all() and gpu.calls.count("cuTensorMapEncodeTiled") == 3
    launch = gpu.launches[-1]
    maps = {found.address: found for found in launch.of(SlotKind.TENSOR_MAP).values()}
    described = [(maps[x.memory.address].extents, maps[x.memory.address].strides) for x in (a, b, c)]
    assert described == [([72, 130], [160]), ([72, 264], [144]), ([264, 130], [528])]
    assert launch.grid == (NUM_SMS, 1, 1)
    matmul(part, b, c=(moved := on_gpu(c.to_numpy())))
    assert moved.memory.address in [found.address for found in gpu.launches[-1].of(SlotKind.TENSOR_MAP).values()]


def test_empty_tensors_get_maps_of_spare_memory(gpu, m):
    record_only(gpu)
    x, y = on_gpu(np.ones((0, 5), np.float16)), on_gpu(np.ones((8, 0), np.float16))
    gpu.capturing = True
    m.bulk(x, y=y)
    source, sink = gpu.launches[0].of(SlotKind.TENSOR_MAP).values()
    assert source.extents == sink.extents == [8, 1] and source.address != sink.address
    assert ctypes.string_at(source.address, 16) == bytes(16)


def test_threads_launch_in_the_tensors_context_with_their_own_values(gpu, m):
    record_only(gpu)
    arrays = [DeviceArray.of(X, device=n % 2) for n in range(4)]

    def work(n):
        for _ in range(50):
            m.scale(arrays[n], float(n), y=arrays[n])
        return gpu.contexts

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [[]] * 4
    seen = {(launch.of(SlotKind.POINTER)["x"], launch.of(SlotKind.SCALAR)["by"][:4]) for launch in gpu.launches}
    assert seen == {(x.memory.address, struct.pack("<f", n)) for n, x in enumerate(arrays)}
    assert len(gpu.builds) == 2 and len(gpu.functions) == 2  # one cubin with its PTX, on each device


def test_mixed_devices_are_refused(m):
    for bias, place in [(X, "the CPU"), (DeviceArray.of(X, device=1), "cuda:1")]:
        with pytest.raises(tw.LaunchError, match=f"`bias` is on {place}.*`x` is on cuda:0"):
            m.scale(on_gpu(X), 1, bias)


def test_simulate_copies_there_and_back(gpu, m):
    x = on_gpu(X)
    assert m.scale.simulate(x, y=x) is x and not gpu.launches
    np.testing.assert_array_equal(m.scale.simulate(x).to_numpy(), 4 * X)


def test_ptx_serves_where_the_cubin_is_rejected(monkeypatch):
    fake_cuda.install(monkeypatch, rejects_cubins=True)
    np.testing.assert_array_equal(kernels().scale(on_gpu(X)).to_numpy(), 2 * X)


@pytest.mark.parametrize("capability", [(8, 0), (10, 3)])
def test_a_target_that_the_device_cannot_run_is_refused(monkeypatch, capability):
    fake_cuda.install(monkeypatch, capability=capability)
    for other in ("sm_90a", "cpu"):
        with pytest.raises(tw.LaunchError, match=f"`{other}`.*cannot run"):
            kernels(target=other).scale(on_gpu(X))


def test_a_device_that_is_too_old_or_too_small_says_so(monkeypatch):
    fake_cuda.install(monkeypatch, capability=(7, 0))
    with pytest.raises(tw.LaunchError, match="too old"):
        kernels().scale(on_gpu(X))
    fake_cuda.install(monkeypatch, shared_bytes=1024)
    with pytest.raises(tw.LaunchError, match="bytes of shared memory"):
        kernels().bulk(on_gpu(np.ones((8, 8), np.float16)), P=8, Q=8)


def test_a_failed_launch_is_reported(gpu, m):
    gpu.on_launch = lambda launch: (gpu.CUresult.CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES,)
    with pytest.raises(tw.LaunchError, match="cuLaunchKernel failed .*OUT_OF_RESOURCES"):
        m.scale(on_gpu(X))


def write_log(launch):
    """As `talk` would for [0, 1, 2, -3], with the blocks' entries out of order."""
    values = np.array([0, 1, 2, -3], np.float32).view(np.uint32).tolist()
    entries = [(0, 0, 1, block, i, values[2 * block + i]) for i in (1, 0) for block in (1, 0)]
    entries += [(0, 0, 2, block, 0, block) for block in (1, 0)]
    data = struct.pack(LOG_HEADER, 6, 2, 1, 0, 1, 0) + b"".join(struct.pack(LOG_ENTRY, *entry) for entry in entries)
    (address,) = launch.of(SlotKind.LOG).values()
    assert ctypes.string_at(address, 32) == bytes(32)
    ctypes.memmove(address, data, len(data))


def test_the_log_reads_as_the_simulator_prints(gpu, m, capsys):
    x = np.array([0, 1, 2, -3], np.float32)
    with pytest.raises(tw.SimulationError):
        m.talk(x)
    simulated = capsys.readouterr().out
    gpu.on_launch = write_log
    for _ in range(2):
        with pytest.raises(tw.LaunchError, match=r"(?s)block \(1, 0, 0\).*negative input.*assert v >= 0"):
            m.talk(on_gpu(x))
        assert capsys.readouterr().out == simulated


def test_a_capture_is_never_synchronized(gpu, m, capsys):
    x = on_gpu(X)
    gpu.capturing, gpu.on_launch = True, write_log
    m.talk(x)
    assert len(gpu.launches) == 1 and not capsys.readouterr().out


def test_a_hang_and_a_full_log_are_reported():
    sites = [Site(SiteKind.PRINT, "a.tile", 1, "", None, ("hi",))]
    sites.append(Site(SiteKind.HANG, "a.tile", 12, "wait(filled[s], 1)", "consumer", ("filled",)))
    data = struct.pack(LOG_HEADER, LOG_ENTRIES + 5, 2, 7, 1, 3, 1) + bytes(32)
    lines = []
    with pytest.raises(
        tw.LaunchError, match=r"(?s)block \(1, 0, 1\), role `consumer`, copy 1: `filled\[3\]`.*a.tile:12"
    ):
        device_log.report(lambda at, size: data[at : at + size], sites, (2, 3, 4), lines.append)
    assert lines[0].endswith("hi") and "5 more" in lines[1]
