"""The HIP launcher, against a stand-in for its library."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import fake_cuda
import fake_hip
import numpy as np
import pytest
from click.testing import CliRunner
from kernel_texts import TEXT, TUNED, kernels, view

import tilewright as tw
from tilewright import library
from tilewright.lowering.abi import SlotKind
from tilewright.runtime.devices import vendors
from tilewright.runtime.devices.gpu.device_arrays import DeviceArray
from tilewright.runtime.devices.hip import inventory
from tilewright.runtime.frameworks import foreign, pytorch
from tilewright.tools import doctor
from tilewright.tools.cli import tile

X = np.arange(300, dtype=np.float32)
SCRATCH = """
kernel k() -> (y: i64[3]):
    launch grid=1
    scratch wide: i64[40] = 0x1_0000_0002
    scratch word: i32[2] = -3
    scratch half: i16[2] = 258
    store(y[0], load(wide[39]))
    store(y[1], load(word[1]).to(i64))
    store(y[2], load(half[1]).to(i64))
"""


@pytest.fixture
def gpu(monkeypatch):
    return fake_hip.install(monkeypatch)


def counter():
    return DeviceArray.of(np.zeros(1, np.int32))


def run(line):
    return CliRunner().invoke(tile, line.split())


@pytest.mark.parametrize(("chip", "devices"), [("gfx942", 2), ("gfx1201", 1)])
def test_calls_take_the_gpu_s_own_target(monkeypatch, chip, devices):
    gpu, scale = fake_hip.install(monkeypatch, chip, devices=devices), kernels().scale
    assert scale.build().target == chip and scale.simulate(X)[1] == 2 and not gpu.calls
    for by in range(4):
        np.testing.assert_array_equal(scale(DeviceArray.of(X), by).to_numpy(), by * X)
    assert len(gpu.modules) == 1 and (gpu.calls.count("hipGetDevice") > 1) == (devices > 1)


def test_a_launch_makes_its_device_current_and_puts_the_other_back(gpu):
    scale, x = kernels().scale, DeviceArray.of(X, 1)
    with ThreadPoolExecutor(1) as pool:
        for found in (scale(x), scale(x), pool.submit(scale, x).result()):
            assert found.device.number == 1 and found.to_numpy()[1] == 2
    assert gpu.device == 0


def test_a_compact_build_never_serves_another_tensor(gpu):
    scale, x = kernels().scale, DeviceArray.of(X)
    for _ in range(3):
        assert scale(view(x, 0, (8,), (2,))).to_numpy()[1] == 4
    assert scale(view(x, 16, (8,), (-2,))).to_numpy()[1] == 28
    gpu.on_launch = lambda launch: None
    scale(view(x, 0, (8,), (1 << 28,)))
    assert [x.build.specialization["x"].compact for x in gpu.launches] == [True] * 3 + [False] * 2


def test_long_grids_fold_and_resident_ones_cooperate(gpu):
    m, x = kernels(), counter()
    m.resident(x, 4)
    assert x.to_numpy() == 4 and gpu.launches[0].cooperative
    with pytest.raises(tw.LaunchError, match="at once"):
        m.resident(x, 1 << 20)
    gpu.on_launch = lambda launch: None
    m.blocks(x, 1 << 24)
    assert gpu.launches[-1].build.specialization.folded


def test_scratch_is_filled_and_freed_in_the_stream(gpu):
    assert tw.compile(SCRATCH).k(y=DeviceArray.of(np.zeros(3, np.int64))).to_numpy().tolist() == [2**32 + 2, -3, 258]
    assert "hipFreeAsync" in gpu.calls and not gpu.in_stream_order


def test_a_failed_assertion_is_read_from_the_log(gpu):
    def fail(launch):
        (log,) = launch.of(SlotKind.LOG).values()
        fake_cuda.view_at(log, np.dtype(np.uint32), (2,), (1,))[1] = 2

    gpu.on_launch = fail
    with pytest.raises(tw.LaunchError, match="negative input"):
        kernels().talk(DeviceArray.of(X))


def test_a_failure_is_not_left_for_pytorch_to_find(gpu):
    gpu.on_launch = lambda launch: 1 / 0
    with pytest.raises(tw.LaunchError, match="hipModuleLaunchKernel failed on hip:0 with hipErrorInvalidValue"):
        kernels().scale(DeviceArray.of(X))
    assert not gpu.last_error


def test_streams_of_two_libraries_and_a_capture(gpu, monkeypatch):
    gpu.streams[7], cupy, m = 0, fake_cuda.install_cupy(monkeypatch, 7, is_hip=True), kernels()
    x, count, bias = cupy.asarray(X), cupy.asarray(np.zeros(1, np.int32)), DeviceArray.of(X)
    gpu.queued[0, 0].add("the bias")
    assert m.scale(x, 2, bias).inner.to_numpy()[1] == 3
    assert gpu.launches[0].stream == 7 and "the bias" in gpu.launches[0].after and 0 in gpu.queued[0, 0]
    gpu.captured.add(7)
    m.scale(x)
    with pytest.raises(tw.LaunchError, match="cannot be captured on an AMD GPU"):
        m.resident(count, 4)


def test_dlpack_follows_rocm_s_conventions(gpu, monkeypatch):
    monkeypatch.setattr(foreign, "_ADAPTERS", type(foreign._ADAPTERS)(8))
    x = DeviceArray.of(X)

    class Theirs:
        kind = 10

        def __dlpack_device__(self):
            return self.kind, 0

        def __dlpack__(self, stream, **rest):
            assert stream == 0
            return x.__dlpack__(stream=stream, **rest)

    assert x.__dlpack_device__() == (10, 0) and not hasattr(x, "__cuda_array_interface__")
    assert foreign.dlpack._open("x", capsule := x.__dlpack__())[0].device_type == 10 and capsule
    assert kernels().scale(Theirs()).to_numpy()[1] == 2
    Theirs.kind = 2
    with pytest.raises(tw.LaunchError, match="`x` is on a GPU of NVIDIA, and this process already runs"):
        kernels().scale(Theirs())


def test_a_rocm_tensor_chooses_hip_even_beside_an_nvidia_gpu(gpu, monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(vendors.inventory, "first_capability", lambda: (9, 0))
    assert vendors.current() is vendors.CUDA
    monkeypatch.setattr(torch.version, "hip", "6.3")

    class OnGpu(torch.Tensor):
        device = SimpleNamespace(type="cuda", index=1)

    assert pytorch.PyTorch(torch).memory("x", torch.ones(2).as_subclass(OnGpu)).device == 1
    assert vendors._chosen is vendors.HIP


def test_tuning_and_the_library(gpu):
    assert len(tw.compile(TUNED).double.tune(x := DeviceArray.of(X)).times) == 2 and x.to_numpy()[1] == 1
    found = library.softmax(DeviceArray.of(np.ones((2, 4), np.float32)))
    np.testing.assert_allclose(found.to_numpy(), 0.25)


def test_what_cannot_work_says_so(gpu):
    x = DeviceArray.of(X)
    with pytest.raises(tw.LaunchError, match="profiling needs an NVIDIA GPU"):
        kernels().scale.profile(x)
    with pytest.raises(tw.LaunchError, match=r"hip:0 \(Fake GPU, gfx942\) cannot run; its own is `gfx942`"):
        kernels(target="gfx950").scale(x)
    with pytest.raises(tw.CompileError, match=r"this GPU \(gfx942\) lacks the feature"):
        kernels().pairs(counter(), 2)


@pytest.mark.parametrize(
    ("machine", "words"),
    [
        ({"chip": "gfx90a"}, r"gfx90a\) is not supported: AMD's targets are gfx942, gfx950, gfx1100, gfx1201"),
        ({"version": 50731921}, "is HIP 5.7, and this release of Tilewright supports HIP 6 and 7"),
        ({"devices": 0}, "HIP sees none"),
    ],
)
def test_machines_that_cannot_launch(monkeypatch, machine, words):
    fake_hip.install(monkeypatch, **machine)
    monkeypatch.setattr(doctor, "_error_from", lambda code: None)
    with pytest.raises(tw.LaunchError, match=words):
        kernels().scale(DeviceArray.of(X))
    assert re.search(words, run("doctor").output)


def test_rdna_counts_work_group_processors(monkeypatch):
    fake_hip.install(monkeypatch, "gfx1100")
    monkeypatch.setattr(doctor, "_error_from", lambda code: None)
    monkeypatch.setenv("GPU_ENABLE_WGP_MODE", "0")
    assert f"{fake_hip.NUM_SMS // 2} work-group processors, target gfx1100" in run("doctor").output


def test_a_bundle_holds_both_vendors_and_checks_compactness(gpu, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path), monkeypatch.setenv("TILEWRIGHT_JOBS", "1")
    (tmp_path / "k.tile").write_text(TEXT)

    def bundled(*entries):
        (tmp_path / "list.json").write_text(json.dumps(entries))
        assert run("build k.tile -k scale --configs list.json").exit_code == 0
        return tw.load("k.twb").scale

    entries, x = [{"$target": "sm_80"}, {"x": {"contiguous": None}}], DeviceArray.of(X)
    scale, wide = bundled(*entries), view(x, 0, (8,), (1 << 28,))
    assert scale(view(x, 0, (8,), (4,))).to_numpy()[1] == 8
    with pytest.raises(tw.LaunchError, match=r"gfx942: it needs `x` to span under 2\*\*31 bytes") as caught:
        scale(wide)
    gpu.on_launch = lambda launch: None
    bundled(json.loads(str(caught.value).partition("again: ")[2]))(wide)
    assert "only for NVIDIA" in run("build k.tile -k scale --configs list.json --target sm_80 --emit c").output
    assert "on hip:0" in run("bench k.tile -k scale -D N=8 --repeats 1").output


@pytest.mark.parametrize(
    ("variables", "chip"),
    [
        ({}, "gfx90a"),
        ({"HIP_VISIBLE_DEVICES": "1,0"}, "gfx1201"),
        ({"ROCR_VISIBLE_DEVICES": "GPU-000000000000000a,0", "CUDA_VISIBLE_DEVICES": "0"}, "gfx1201"),
        ({"HIP_VISIBLE_DEVICES": "-1"}, None),
        ({"CUDA_VISIBLE_DEVICES": ""}, None),
        ({"HSA_OVERRIDE_GFX_VERSION": "11.0.0"}, "gfx1100"),
    ],
)
def test_the_first_gpu_is_read_from_the_kernel_s_files(monkeypatch, tmp_path, variables, chip):
    (tmp_path / "dri").mkdir(), (tmp_path / "kfd").touch()
    for node, version in {0: 0, 1: 90402, 2: 90010, 10: 120001}.items():
        (tmp_path / str(node)).mkdir()
        fields = f"gfx_target_version {version}\ndrm_render_minor {node}\nunique_id {node}\n"
        (tmp_path / f"{node}/properties").write_text(fields)
        if node != 1:  # A container lists a GPU that it was not given.
            (tmp_path / f"dri/renderD{node}").touch()
    for name, value in {"_NODES": tmp_path, "_DEVICES": tmp_path, "_listed": inventory._listed.__wrapped__}.items():
        monkeypatch.setattr(inventory, name, value)
    monkeypatch.setattr(inventory.os, "environ", variables)
    assert inventory.first_chip() == chip


@pytest.mark.filterwarnings("ignore::tilewright.CompileWarning")
@pytest.mark.parametrize("machine", ["gfx942", (7, 5)], ids=str)
def test_the_host_runs_what_the_gpu_cannot_take(machine, monkeypatch, tmp_path):
    monkeypatch.setattr(vendors, "chip_of", lambda number: machine)
    lines = "held = shared(f32[256])", "copy_async(held, x)", "copy_commit()", "copy_wait()", "store(y, load(held))"
    source = "kernel k(x: &f32[256]) -> (y: f32[256]):\n" + "".join(f"    {line}\n" for line in lines)
    for run in (tw.compile(source).k, tw.compile(source).k.simulate):
        np.testing.assert_array_equal(run(X[:256]), X[:256])
    assert tw.compile(source).k.build().target == "sm_90a"
    (path := tmp_path / "k.tile").write_text(source)
    assert "ok: k for sm_90a" in CliRunner().invoke(tile, ["check", str(path)]).output
    assert ".target sm_90a" in CliRunner().invoke(tile, ["build", str(path)]).output
    path.write_text(source.replace("copy_async(held, x)", "store(held, load(x))").replace("copy_", "# "))
    assert ".target sm_" in CliRunner().invoke(tile, ["build", str(path), "--emit", "ptx"]).output
    with pytest.raises(tw.CompileError, match="E0401"):
        tw.compile(source, target="gfx942").k.simulate(X[:256])
