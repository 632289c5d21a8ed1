"""Launches with `overlap=True`: the attribute on every way of launching, and on a GPU, chains that need each wait."""

import json

import fake_cuda
import numpy as np
import pytest
from click.testing import CliRunner
from exported import Exported

import tilewright as tw
from tilewright.runtime.devices.gpu.device_arrays import DeviceArray
from tilewright.runtime.frameworks.arrays import ArrayInfo
from tilewright.semantic.ir.dtypes import I32
from tilewright.tools.cli import tile

TEXT = """
from std import Ring

const BLOCK = 256

# Zero for the values used here, found slowly. The seed is loaded, so that the delay comes after the kernel's own wait.
fn dawdle(seed, spins):
    state = seed.to(u32)
    for _ in range(spins):
        state = (state ^ (state >> 15)) * 1664525 + 1013904223
    return (state == 0x12345678).to(i32)

kernel write_late(y: &mut i32[N], value: i32, spins: i32):
    launch grid=cdiv(N, BLOCK), overlap=True
    at = program_id(0) * BLOCK
    store(y[at +: BLOCK], zeros(i32[BLOCK]) + value + dawdle(load(y[at]), spins))

kernel read_late(x: &i32[N], spins: i32) -> (y: i32[N]):
    launch grid=cdiv(N, BLOCK), overlap=True
    at = program_id(0) * BLOCK + dawdle(load(x[0]), spins)
    store(y[at +: BLOCK], load(x[at +: BLOCK]))

kernel idle(x: &mut i32[N], never: i32):
    launch grid=4, overlap=True
    if never != 0:
        store(x[program_id(0)], never)

kernel copy[ON: bool = True](x: &i32[N]) -> (y: i32[N]):
    launch grid=cdiv(N, BLOCK), overlap=ON
    at = program_id(0) * BLOCK
    store(y[at +: BLOCK], load(x[at +: BLOCK]))

kernel by_atomics(x: &i32[N]) -> (y: i32[N] = 0):
    launch grid=cdiv(N, BLOCK), overlap=True
    at = program_id(0) * BLOCK
    atomic_add(y[at +: BLOCK], load(x[at +: BLOCK]))

kernel by_roles(x: &i32[N]) -> (y: i32[N]):
    launch grid=cdiv(N, BLOCK), overlap=True
    at, ring = program_id(0) * BLOCK, Ring.create(1, [i32[BLOCK]])
    specialize:
        role producer(warps=1):
            ring.fill([x[at +: BLOCK]])
        role consumer():
            store(y[at +: BLOCK], load(ring.take()[0]))
            ring.release()

kernel by_clusters(x: &i32[N]) -> (y: i32[N]):
    launch grid=2 * cdiv(N, 2 * BLOCK), cluster=2, overlap=True
    at = program_id(0) * BLOCK
    store(y[at +: BLOCK], load(x[at +: BLOCK]))

kernel all_at_once(x: &i32[N]) -> (y: i32[N]):
    launch grid=num_sms(), resident=True, overlap=True
    for at in range(program_id(0) * BLOCK, N, num_sms() * BLOCK):
        store(y[at +: BLOCK], load(x[at +: BLOCK]))
"""
READERS = ["copy", "by_atomics", "by_roles", "by_clusters", "all_at_once"]
X = np.arange(1024, dtype=np.int32)
SIZE, SPINS, ROUNDS = 16 * 256, 20_000, 8
"""Few blocks, so that the next kernel has room, and a delay that is far longer than a launch."""


@pytest.fixture(scope="module")
def m():
    return tw.compile(TEXT)


@pytest.mark.parametrize("name", READERS)
@pytest.mark.filterwarnings("ignore:.*runs in the simulator")
def test_the_host_ignores_it(m, name):
    for run in m[name], m[name].simulate:
        np.testing.assert_array_equal(run(X), X)


def test_the_delay_changes_no_value(m):
    m.write_late(y := np.zeros(SIZE, np.int32), 7, SPINS)
    assert set(y) == {7} and set(m.read_late(y, SPINS)) == {7}


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("capturing", [False, True])
def test_every_path_of_a_call_sets_the_attribute(monkeypatch, devices, capturing):
    gpu, copy = fake_cuda.install(monkeypatch, devices=devices), tw.compile(TEXT).copy
    x, y, gpu.capturing = DeviceArray.of(X), DeviceArray.of(X * 0), capturing
    for is_on in [True] * 4 + [False] * 4:
        copy(x, y=y, ON=is_on)
    assert [launch.overlaps for launch in gpu.launches] == [True] * 4 + [False] * 4


@pytest.mark.parametrize(
    ("name", "target", "version"), [("copy", "sm_80", 13000), ("copy", None, 12020), ("all_at_once", None, 13000)]
)
def test_code_with_no_wait_or_an_old_driver_gets_no_attribute(monkeypatch, name, target, version):
    gpu = fake_cuda.install(monkeypatch)
    gpu.version = version
    np.testing.assert_array_equal(tw.compile(TEXT, target=target)[name](DeviceArray.of(X)).to_numpy(), X)
    assert [launch.overlaps for launch in gpu.launches] == [False]


@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
def test_a_bundle_sets_it_if_its_code_waits(monkeypatch, tmp_path, target):
    gpu = fake_cuda.install(monkeypatch)
    monkeypatch.chdir(tmp_path), monkeypatch.setenv("TILEWRIGHT_JOBS", "1")
    (tmp_path / "k.tile").write_text(TEXT), (tmp_path / "list.json").write_text(json.dumps([{"$kernel": "copy"}]))
    assert CliRunner().invoke(tile, f"build k.tile --configs list.json --target {target}".split()).exit_code == 0
    np.testing.assert_array_equal(tw.load("k.twb").copy(DeviceArray.of(X)).to_numpy(), X)
    assert [launch.overlaps for launch in gpu.launches] == [target == "sm_90a"]


@pytest.mark.parametrize(
    ("target", "version", "wanted"), [("sm_90a", 12030, 1), ("sm_90a", 12020, 0), ("sm_80", 13000, 0)]
)
def test_so_does_a_launcher_in_c(tmp_path, target, version, wanted):
    run = Exported(tw.compile(TEXT, target=target).copy.build(), tmp_path)
    run.number("version").value = version
    x, y = (ArrayInfo.row_major(I32, (1024,), 0, at) for at in (4096, 16384))
    assert run(x=x, y=y) is None
    assert run.number("overlaps").value == wanted and run.launch(fake_cuda._decode)[0] == (4, 1, 1, 128, 1, 1, 0)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(params=["stream", "graph"])
def queued(request, torch):
    """Runs the launches back to back, with none of the host's time between them, and returns their results."""

    def run(launches):
        launches()  # compiles
        torch.cuda.synchronize()
        if request.param == "stream":
            torch.cuda._sleep(100_000_000)
            found = launches()
        else:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                found = launches()
            graph.replay()
        torch.cuda.synchronize()
        return [x.unique().tolist() for x in found]

    return run


def on_gpu(torch):
    return torch.zeros(SIZE, dtype=torch.int32, device="cuda")


EACH_ROUND = [[value] for value in range(1, ROUNDS + 1)]


@pytest.mark.gpu
@pytest.mark.parametrize("idlers", [0, 1, 3])
@pytest.mark.parametrize("name", READERS)
def test_a_read_follows_a_slow_write_even_past_kernels_that_access_nothing(m, torch, queued, name, idlers):
    x = on_gpu(torch)

    def launches():
        found = []
        for (value,) in EACH_ROUND:
            m.write_late(x, value, SPINS)
            for _ in range(idlers):
                m.idle(x, 0)
            found.append(m[name](x))
        return found

    assert queued(launches) == EACH_ROUND


@pytest.mark.gpu
def test_a_write_follows_a_slow_write(m, torch, queued):
    xs = [on_gpu(torch) for _ in EACH_ROUND]

    def launches():
        for x, (value,) in zip(xs, EACH_ROUND):
            m.write_late(x, -1, SPINS)
            m.write_late(x, value, 0)
        return xs

    assert queued(launches) == EACH_ROUND


@pytest.mark.gpu
def test_a_write_to_reused_memory_follows_a_slow_read(m, torch, queued):
    addresses = []

    def launches():
        found = []
        for (value,) in EACH_ROUND:
            x = torch.empty(SIZE, dtype=torch.int32, device="cuda")
            m.write_late(x, value, 0)
            found.append(m.read_late(x, SPINS))
            addresses.append(x.data_ptr())
            del x
        return found

    assert queued(launches) == EACH_ROUND
    assert len(set(addresses[-ROUNDS:])) < ROUNDS, "the allocator reused nothing"


@pytest.mark.gpu
def test_the_kernels_of_pytorch_stay_in_order_with_it(m, torch, queued):
    x = on_gpu(torch)

    def launches():
        found = []
        for (value,) in EACH_ROUND:
            m.write_late(x, value - 1, SPINS)
            found.append(m.read_late(x.add_(1), SPINS))
            x.zero_()
        return found

    assert queued(launches) == EACH_ROUND


@pytest.mark.gpu
def test_grids_of_many_waves_end(m, torch, queued):
    x = torch.zeros(2048 * 256, dtype=torch.int32, device="cuda")

    def launches():
        m.write_late(x, 5, 100)
        y = x
        for name in READERS * 4:
            y = m[name](y)
        return [y]

    assert queued(launches) == [[5]]
