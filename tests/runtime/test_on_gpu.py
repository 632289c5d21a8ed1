"""The launcher against the real driver."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import skips
from kernel_texts import kernel_of, kernels

import tilewright as tw
from tilewright.runtime.devices import vendors
from tilewright.runtime.devices.gpu.device_arrays import DeviceArray

pytestmark = pytest.mark.gpu
X = np.arange(300, dtype=np.float32)
HANG = """
kernel k(x: &mut i32[1]):
    launch grid=1
    ready = mbarriers(1)
    if load(x[0]) > 0:
        arrive(ready[0])
    wait(ready[0], 0)
    store(x[0], 5)
"""


@pytest.fixture(scope="module")
def m():
    return kernels()


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def hopper():
    if vendors.device(0).chip != (9, 0):
        pytest.skip(skips.NO_HOPPER)


def counter():
    return DeviceArray.of(np.zeros(1, np.int32))


def test_arrays_need_only_the_driver(m):
    np.testing.assert_array_equal(m.scale(DeviceArray.of(X), 3).to_numpy(), 3 * X)
    assert [x.to_numpy().tolist() for x in m.total(DeviceArray.of(np.ones(500, np.int32)))] == [[507], [1, 1]]


def test_a_fresh_thread_can_launch():
    x = DeviceArray.of(X)
    with ThreadPoolExecutor(1) as pool:
        np.testing.assert_array_equal(pool.submit(kernels().scale, x).result().to_numpy(), 2 * X)


def test_older_targets_run_from_ptx():
    np.testing.assert_array_equal(kernels(target="sm_80").scale(DeviceArray.of(X)).to_numpy(), 2 * X)


@pytest.mark.parametrize("grid", [(1, 65536, 1), (3, 2, 70001)])
def test_every_block_of_a_folded_grid_runs_once(m, grid):
    m.blocks(x := counter(), *grid)
    assert x.to_numpy() == np.prod(grid)


@pytest.mark.parametrize("name", ["resident", "pairs"])
def test_resident_grids(m, hopper, name):
    m[name](x := counter(), 64)
    assert x.to_numpy() == 64
    with pytest.raises(tw.LaunchError, match="at once"):
        m[name](x, 1 << 20)


def test_print_and_assert(m, capsys):
    m.talk(X[:4])
    simulated = capsys.readouterr().out
    with pytest.raises(tw.LaunchError, match=r"(?s)negative input.*assert v >= 0"):
        m.talk(DeviceArray.of(-X))
    capsys.readouterr()
    m.talk(DeviceArray.of(X))
    assert capsys.readouterr().out == simulated


def test_tensor_maps_of_ragged_single_row_and_empty_tensors(m, hopper):
    for shape, total in [((3, 16), 48), ((1, 5), 5), ((0, 5), 0)]:
        assert m.bulk(DeviceArray.of(np.ones(shape, np.float16)), P=4, Q=16).to_numpy().sum() == total
    a, b = (DeviceArray.of(np.ones(shape, np.float16)) for shape in [(0, 64), (8, 64)])
    assert kernel_of("matmul_hopper")(a, b).to_numpy().shape == (0, 8)


def test_launches_follow_the_current_stream(m, torch):
    x, stream = torch.zeros(2, 8, device="cuda"), torch.cuda.Stream()
    m.increment(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(20_000_000)
        x.fill_(5)
        m.increment(x)
    torch.cuda.synchronize()
    assert (x == 6).all()


def test_a_graph_captures_even_a_first_call(torch):
    x, ones, graph = torch.ones(2, 8, device="cuda"), torch.ones(9, device="cuda").int(), torch.cuda.CUDAGraph()
    fresh = kernels(debug=True)
    with torch.cuda.graph(graph):
        fresh.increment(x)
        total, _ = fresh.total(ones)
        fresh.talk(x[0])
    x.zero_()
    for _ in range(3):
        graph.replay()
    assert (x == 3).all() and total.item() == 16


def test_debug_turns_a_hang_into_an_error(hopper):
    kernel = tw.compile(HANG, debug=True).k
    with pytest.raises(tw.LaunchError, match=r"(?s)hung.*ready\[0\].*test_on_gpu.py:\d+\n\d+ \| wait\("):
        kernel(counter())
    kernel(x := DeviceArray.of(np.ones(1, np.int32)))
    assert x.to_numpy() == 5
