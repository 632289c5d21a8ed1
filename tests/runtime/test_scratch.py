"""Scratch tensors, on every way of launching."""

import ctypes
import json
import pickle
from pathlib import Path

import fake_cuda
import numpy as np
import pytest
from click.testing import CliRunner
from exported import Exported

import tilewright as tw
from tilewright.lowering.abi import SlotKind
from tilewright.runtime.aot.bundles.configs import read_config
from tilewright.runtime.devices import vendors
from tilewright.runtime.devices.gpu.device_arrays import DeviceArray
from tilewright.runtime.frameworks.arrays import ArrayInfo
from tilewright.runtime.profiling.footprint import Marks
from tilewright.semantic.ir.dtypes import I32
from tilewright.tools.cli import tile

TEXT = """
# Gives x + 1, if its scratch tensors are apart and were cleared. It leaves them dirty.
kernel bump[BLOCK: int = 32](x: &i32[N]) -> (y: i32[N]):
    tiles = cdiv(N, BLOCK)
    launch grid=tiles, overlap=True
    tune BLOCK=(32, 64)
    scratch counts: i64[tiles] = 0
    scratch staged: i32[tiles, BLOCK]
    scratch ticket: i32[1] = 0
    scratch nothing: f32[tiles, 0] = 0
    at = atomic_add(ticket[0], 1).to(i64)
    store(staged[at, :], load(x[at * BLOCK +: BLOCK]))
    store(y[at * BLOCK +: BLOCK], load(staged[at, :]) + atomic_add(counts[at], 5).to(i32) + 1)

kernel fills(x: &i32[N], by: i32 = 3) -> (y: f64[6]):
    launch grid=1
    scratch a: i8[N] = -1
    scratch b: f16[N] = 1.5
    scratch c: f32[N] = -inf
    scratch d: i64[N] = 1 << 40 | 2
    scratch e: i32[N] = by
    scratch f: i64[N] = -1
    at = 0
    for each in (a, b, c, d, e, f):
        store(y[at], load(each[N - 1]).to(f64))
        at += 1

kernel sized(x: &mut i32[N], count: i64):
    launch grid=1
    scratch s: i32[count] = 1
    store(x[0], load(s[count - 1]))
"""
X = np.arange(200, dtype=np.int32)
FILLS = [-1, 1.5, -np.inf, 1 << 40 | 2, 3, -1]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TILEWRIGHT_JOBS", "1")
    monkeypatch.setenv("TILEWRIGHT_TUNING", str(tmp_path / "tuning"))
    Path("k.tile").write_text(TEXT)


@pytest.fixture
def m():
    return tw.compile(TEXT)


@pytest.fixture
def fake(monkeypatch):
    return fake_cuda.install(monkeypatch)


@pytest.fixture(params=["fake", pytest.param("real", marks=pytest.mark.gpu)])
def gpu(request):
    return request.getfixturevalue("fake") if request.param == "fake" else None


def run(line):
    done = CliRunner().invoke(tile, line.split(), catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.output


@pytest.mark.parametrize("way", ["__call__", "simulate", "simulate_as_written"])
def test_on_the_host(m, way):
    for _ in range(3):
        np.testing.assert_array_equal(getattr(m.bump, way)(X), X + 1)
    assert getattr(m.fills, way)(X).tolist() == FILLS


def test_on_a_gpu(gpu, m):
    x = DeviceArray.of(X)
    for by in range(4):
        np.testing.assert_array_equal(m.bump(x).to_numpy(), X + 1)
        assert m.fills(x, by).to_numpy().tolist() == [*FILLS[:4], by, -1]
    np.testing.assert_array_equal(m.bump.simulate(x).to_numpy(), X + 1)


def test_a_caller_cannot_pass_one(m):
    with pytest.raises(tw.LaunchError, match="has no parameter `ticket`"):
        m.bump(X, ticket=np.zeros(1, np.int32))


@pytest.mark.parametrize(("count", "phrase"), [(-1, "negative extent"), (1 << 60, "no memory holds")])
def test_a_size_that_cannot_be(m, count, phrase):
    with pytest.raises(tw.LaunchError, match=f"the scratch tensor `s` .*{phrase}"):
        m.sized(X.copy(), count)


def test_a_prepared_launch_follows_a_scalar_that_sizes_it(gpu, m):
    x = DeviceArray.of(X)
    for count in (1, 1, 1, 1000, 0):
        m.sized(x, count)
        assert x.to_numpy()[0] == bool(count)


def test_zeros_of_any_dtype_take_one_memset_and_each_launch_frees_its_own(fake, m):
    x, y = DeviceArray.of(X), DeviceArray.of(X)
    m.bump(x, y=y)
    fake.calls.clear()
    fake.capturing = True
    m.bump(x, y=y)
    assert [name for name in fake.calls if "Mem" in name] == [
        "cuMemAllocFromPoolAsync",
        "cuMemsetD8Async",
        "cuMemFreeAsync",
    ]
    assert "memset" in fake.launches[0].after and not fake.in_stream_order
    fake.capturing = False


def test_a_failed_launch_frees_it_and_an_empty_one_takes_none(fake, m):
    assert m.bump(DeviceArray.of(X[:0])).to_numpy().size == 0 and "cuMemAllocFromPoolAsync" not in fake.calls
    fake.on_launch = lambda launch: (fake.CUresult.CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES,)
    with pytest.raises(tw.LaunchError, match="OUT_OF_RESOURCES"):
        m.bump(DeviceArray.of(X))
    assert "cuMemFreeAsync" in fake.calls and not fake.in_stream_order


def test_pytorch_allocates_it_and_it_is_cleared_in_the_stream_of_the_launch(fake, m, monkeypatch):
    fake_cuda.install_torch(monkeypatch, fake, torch := pytest.importorskip("torch"))
    for fake.torch_stream in (7, 8, 9, 10):
        assert m.bump(torch.from_numpy(X)).tolist() == (X + 1).tolist()
        assert fake.launches[-1].after == {"memset"}
    assert "cuMemAllocFromPoolAsync" not in fake.calls


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_torch_op_has_only_the_results(m, device):
    torch = pytest.importorskip("torch")
    op, x = m.bump.torch_op(), torch.from_numpy(X).to(device)
    assert torch.equal(torch.compile(lambda x: op(op(x)), backend="aot_eager", fullgraph=True)(x), x + 2)


def test_candidates_may_differ_in_its_size(gpu, m):
    tuning = m.bump.tune(x := DeviceArray.of(X))
    assert len(tuning.times) == 2
    np.testing.assert_array_equal(m.bump(x).to_numpy(), X + 1)


def test_the_profiler_has_room_to_mark_it(m):
    call = m.bump.header.classify((X,), {})
    plan = m.bump.plan(call, m.bump.settings.host_target(), 4)
    marks = Marks(call, plan)
    offsets = sorted(int(at) for name, at in marks.parameters(0).items() if name.endswith("staged"))
    assert offsets[1] - offsets[0] == 7 * 32 * 4 // 32 <= marks.size_bytes - offsets[1]


@pytest.mark.gpu
def test_the_profiler_provides_it_too(m):
    found = m.bump.profile(DeviceArray.of(X), BLOCK=32).json()
    assert found["blocks"] == -(-len(X) // 32) and found["samples"] > 0


def test_tile_run_shows_and_writes_only_the_results():
    assert "ticket" not in run("run k.tile -k bump -o out")
    assert [path.name for path in Path("out").iterdir()] == ["y.npy"]


def test_a_bundle_serves_any_number_of_tiles(gpu):
    Path("list.json").write_text(json.dumps([{"$kernel": "bump"}, {"$kernel": "fills"}]))
    run(f"build k.tile --configs list.json --target {vendors.device(0).target.name}")
    bundle = pickle.loads(pickle.dumps(tw.load("k.twb")))
    for size in (32, 64, 96, 200):
        np.testing.assert_array_equal(bundle.bump(DeviceArray.of(X[:size])).to_numpy(), X[:size] + 1)
    assert bundle.fills(DeviceArray.of(X)).to_numpy().tolist() == FILLS


def test_an_entry_may_assume_more_of_it_and_a_launch_checks_that(fake, m):
    Path("list.json").write_text(json.dumps([{"$kernel": "bump", "counts": {"multiple_of": 2}}]))
    run("build k.tile --configs list.json --target sm_90a")
    with pytest.raises(tw.LaunchError, match="`counts` to have a multiple of 2"):
        tw.load("k.twb").bump(DeviceArray.of(X))
    with pytest.raises(tw.Error, match="is a scratch tensor"):
        read_config(m, {"counts": {"same_as": "x"}}, "bump", {})


def exported(m, name, tmp_path):
    return Exported(read_config(m, {"$target": "sm_90a"}, name, {}).build, tmp_path)


def at(address, size=200):
    return ArrayInfo.row_major(I32, (size,), 0, address)


def test_a_launcher_in_c_provides_it(m, tmp_path):
    launcher = exported(m, "bump", tmp_path)
    assert launcher(x=at(4096), y=at(8192)) is None
    slots = launcher.launch(fake_cuda._decode)[3]
    places = {slot.name: value for slot, value in slots.items() if slot.kind is SlotKind.POINTER}
    assert [places[name] - places["counts"] for name in ("ticket", "staged")] == [256, 512]
    assert ctypes.string_at(places["counts"], 513) == bytes(512) + b"\xcd"
    assert (launcher.number("memsets").value, launcher.number("reserved").value) == (1, 0)
    assert (
        "scratch" not in run("build k.tile -k bump --target sm_90a -o k.c")
        and "arg_ticket" not in Path("k.h").read_text()
    )
    assert '{"counts", 1, 8, 1, 0, 16, 8, 1, -1}' in Path("k.c").read_text(), "any number of tiles is served"


def test_it_fills_with_any_value_and_refuses_what_python_does(m, tmp_path):
    launcher = exported(m, "fills", tmp_path)
    assert launcher(x=at(4096), y=ArrayInfo.row_major(launcher.program.passed[-1].value.dtype, (6,), 0, 8192)) is None
    places = {
        slot.name: x for slot, x in launcher.launch(fake_cuda._decode)[3].items() if slot.kind is SlotKind.POINTER
    }
    for tensor, wanted in zip(launcher.program.scratch, FILLS, strict=True):
        assert set(fake_cuda.view_at(places[tensor.name], np.dtype(tensor.value.dtype.numpy), (200,), (1,))) == {wanted}
    sized = exported(m, "sized", tmp_path)
    assert "extent -1" in sized(x=at(4096), count=-1) and "larger than any memory" in sized(x=at(4096), count=1 << 60)
    assert "cuMemAllocFromPoolAsync failed" in sized(x=at(4096), count=1 << 29)
    assert sized(x=at(4096), count=0) is None and sized.number("launches").value == 1


@pytest.mark.gpu
@pytest.mark.parametrize("is_borrowed", [False, True], ids=["torch", "the driver's pool"])
def test_streams_and_graphs_share_none(m, is_borrowed, monkeypatch):
    torch = pytest.importorskip("torch")
    if is_borrowed:
        monkeypatch.setattr("tilewright.runtime.frameworks.pytorch.PyTorch.frees_in_stream_order", False)
    x = torch.arange(1 << 20, dtype=torch.int32, device="cuda")
    m.bump(x)
    streams, graphs, results = [torch.cuda.Stream() for _ in range(4)], [], []
    for _ in streams:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            results.append(m.bump(m.bump(x)))
        graphs.append(graph)
    torch.cuda.synchronize()
    for _ in range(5):
        for stream, graph, result in zip(streams, graphs, results):
            with torch.cuda.stream(stream):
                result.zero_()
                graph.replay()
                results.append(m.bump(m.bump(x)))
    torch.cuda.synchronize()
    assert all(torch.equal(result, x + 2) for result in results)
