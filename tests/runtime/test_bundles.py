"""`tile build --configs`, and the bundles that it writes."""

import json
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import fake_cuda
import numpy as np
import pytest
import skips
from cases import EXAMPLES
from click.testing import CliRunner
from kernel_texts import TEXT, view

import tilewright as tw
from tilewright.lowering.abi import SlotKind
from tilewright.runtime.aot.bundles import archive
from tilewright.runtime.devices import vendors
from tilewright.runtime.devices.gpu.device_arrays import DeviceArray
from tilewright.tools.cli import tile

STORED = Path(__file__).with_name("version1.twb")
"""`total`, `talk` and `bulk` of `kernel_texts`, for sm_90a. Users have files like it, so it is never made again."""
FAMILY = """
kernel shift[T: dtype = f32, NEGATE: bool = False, BLOCK: int = next_pow2(N), BY: f32 = 0.1](
    x: &T[N], ends: &i32[B + 1] | None = None
) -> (y: T[N]):
    launch grid=1
    require N <= BLOCK
    v = load(x[0 +: BLOCK])
    if ends is not None:
        v += B.to(T)
    store(y[0 +: BLOCK], -v if NEGATE else v)
"""
X = np.arange(64, dtype=np.float32)
on_gpu = DeviceArray.of


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TILEWRIGHT_JOBS", "1")
    Path("family.tile").write_text(FAMILY)
    Path("texts.tile").write_text(TEXT)


@pytest.fixture(params=["fake", pytest.param("real", marks=pytest.mark.gpu)])
def gpu(request, monkeypatch):
    return fake_cuda.install(monkeypatch) if request.param == "fake" else None


def build(entries, *options, file="family.tile", status=0):
    Path("list.json").write_text(entries if isinstance(entries, str) else json.dumps(entries))
    done = CliRunner().invoke(tile, ["build", str(file), "--configs", "list.json", *options], catch_exceptions=False)
    assert done.exit_code == status, done.output
    return done


def bundled(*entries, file="family.tile"):
    build(entries, "-o", "out.twb", file=file)
    return tw.load("out.twb")


def test_a_call_means_what_it_does_with_the_source(gpu):
    shift = bundled({"NEGATE": True, "N": 64}, {"N": 64, "ends": {}}, {"BLOCK": 64}, {"T": "i32", "N": 64}).shift
    for _ in range(3):
        np.testing.assert_array_equal(shift(on_gpu(X)).to_numpy(), X)
    np.testing.assert_array_equal(shift(on_gpu(X), NEGATE=True, BY=0.1).to_numpy(), -X)
    np.testing.assert_array_equal(shift(on_gpu(X), on_gpu(np.zeros(8, np.int32))).to_numpy(), X + 7)
    assert shift(on_gpu(X.astype(np.int32)), T=np.int32).to_numpy().dtype == np.int32
    with pytest.raises(tw.LaunchError, match="only if that passes BLOCK=64"):
        shift(on_gpu(X[:8]))
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(shift))(on_gpu(X[:8]), BLOCK=64).to_numpy(), X[:8])
    with pytest.raises(tw.LaunchError, match="runs only on a GPU"):
        shift(X)


def test_torch_compile_takes_a_bundle(monkeypatch):
    torch = pytest.importorskip("torch")
    fake_cuda.install_torch(monkeypatch, fake_cuda.install(monkeypatch), torch)
    shift = bundled({"BLOCK": 64, "NEGATE": True}).shift
    compiled = torch.compile(lambda x: shift(x, BLOCK=64, NEGATE=True) + x[0], fullgraph=True, backend="aot_eager")
    for size in (64, 20, 12):
        x = torch.arange(1.0, size + 1)
        assert torch.equal(compiled(x), 1 - x)
    with pytest.raises(Exception, match="`x` is missing"):
        torch.compile(lambda x: shift(y=x, BLOCK=64), fullgraph=True, backend="aot_eager")(x)
    with pytest.raises(tw.LaunchError, match="from a bundle.*gradient"):
        shift(x.requires_grad_(), BLOCK=64, NEGATE=True)


def test_jax_takes_a_bundle(monkeypatch):
    jax = pytest.importorskip("jax")
    fake_cuda.install_jax(monkeypatch, fake_cuda.install(monkeypatch))
    shift = bundled({"BLOCK": 64, "NEGATE": True}).shift

    def step(x):
        return shift(x + 1, BLOCK=64, NEGATE=True) * 2

    with jax.default_device(jax.devices("cpu")[0]):
        for function in (step, jax.jit(step)):
            np.testing.assert_array_equal(function(jax.numpy.asarray(X)), -2 * (X + 1))


def test_the_first_entry_that_serves_is_taken(monkeypatch):
    gpu = fake_cuda.install(monkeypatch)
    shift = bundled(*({"BLOCK": block, "$free": ["BLOCK"]} for block in (16, 128))).shift
    for size in (8, 20, 16):
        shift(on_gpu(X[:size]))
    assert [launch.plan.program.statics["BLOCK"] for launch in gpu.launches] == ["16", "128", "16"]


@pytest.mark.parametrize(
    "call",
    [
        lambda x: {"x": view(x, 1, (63,), (1,))},
        lambda x: {"x": view(x, 63, (64,), (-1,))},
        lambda x: {"x": x, "y": x},
        lambda x: {"x": x, "NEGATE": True},
        lambda x: {"x": view(x, 0, (8,), (1,))},
        lambda x: {"x": on_gpu(X.astype(np.float16))},
        lambda x: {"x": x, "ends": on_gpu(np.zeros(4, np.int32))},
    ],
)
def test_the_error_names_an_entry_that_would_serve(gpu, call):
    arguments = call(on_gpu(X))
    with pytest.raises(tw.LaunchError, match=r"no entry of out.twb serves(.|\n)*entry 1, shift") as caught:
        bundled({"BLOCK": 64}).shift(**arguments)
    advice = json.loads(str(caught.value).rpartition("again: ")[2])
    found = bundled({"BLOCK": 64}, advice).shift(**arguments).to_numpy()
    np.testing.assert_array_equal(found, tw.load("family.tile").shift(**arguments).to_numpy())


def test_a_gpu_takes_the_entry_of_its_family(monkeypatch):
    gpu, x = fake_cuda.install(monkeypatch, capability=(10, 3)), on_gpu(X)
    entries = [{"BLOCK": 64, "$target": target} for target in ("sm_100a", "sm_110f", "sm_100f")]
    bundled(*entries).shift(x, BLOCK=64)
    assert gpu.launches[0].build.target == "sm_100f"
    with pytest.raises(tw.LaunchError, match=r'cannot run it(.|\n)*"\$target": "sm_103a"'):
        bundled(*entries[:2]).shift(x, BLOCK=64)


def test_a_stated_specialization_of_the_grid_and_the_target(monkeypatch):
    gpu = fake_cuda.install(monkeypatch, capability=(8, 0))
    gpu.on_launch = lambda launch: None
    entries = [{"$target": "sm_90a"}, {"$target": "sm_80"}, {"$target": "sm_80", "$folded": True}]
    blocks, x = bundled(*({"$kernel": "blocks", **x} for x in entries), file="texts.tile").blocks, on_gpu(np.int32([0]))
    blocks(x, 2, 3), blocks(x, 2, 70_000)
    assert [(launch.build.target, launch.grid) for launch in gpu.launches] == [
        ("sm_80", (2, 3, 1)),
        ("sm_80", (140_000, 1, 1)),
    ]
    with pytest.raises(tw.LaunchError, match=r'cannot run it(.|\n)*"\$large": true'):
        blocks(x, (1 << 30) + 1)


def test_every_rejected_entry_has_its_reason_and_the_rest_are_built(monkeypatch):
    fake_cuda.install(monkeypatch)
    faults = [
        ({"BLOK": 64}, "did you mean `BLOCK`"),
        ({}, "needs a value for `BLOCK`"),
        ({"BLOCK": 17}, "17"),
        ({"BLOCK": [64, 128]}, "write an entry for each"),
        ({"BLOCK": 64, "T": "f33"}, "`T` cannot be `f33`"),
        ({"BLOCK": 64, "x": {"alignment": 3}}, "must be one of 4, 8, 16"),
        ({"BLOCK": 64, "x": {"contiguous": True}}, "must be one of 0, null"),
        ({"BLOCK": 64, "x": None}, "not optional"),
        ({"BLOCK": 64, "ends": {"same_as": "x"}}, "differ in dtype"),
        ({"BLOCK": 64, "$target": "cpu"}, "not a GPU target"),
        ({"N": 64}, "the same build as entry 1"),
        (7, "an entry is an object"),
    ]
    done = build([{"BLOCK": 64}, *(entry for entry, _ in faults)], status=1)
    reports = done.stderr.split("list.json: entry ")[1:]
    assert [words in report for report, (_, words) in zip(reports, faults, strict=True)] == [True] * len(faults)
    assert "family.twb: 1 build, 12 rejected" in done.stdout
    np.testing.assert_array_equal(tw.load("family.twb").shift(on_gpu(X)).to_numpy(), X)


def test_nothing_is_lost_to_a_wrong_call(monkeypatch):
    fake_cuda.install(monkeypatch)
    build([{"BLOCK": 64}])
    before = Path("family.twb").read_bytes()
    for text in ("[{}]", "[]", '{"BLOCK": 64}', '[{"BLOCK": 64},]', '[{"BLOCK": 64, "BLOCK": 32}]'):
        assert build(text, status=1).stderr and Path("family.twb").read_bytes() == before
    with zipfile.ZipFile("mine.zip", "w") as mine:
        mine.writestr("notes", "text")
    for taken in ("list.json", "family.tile", "texts.tile", "mine.zip"):
        build([{"BLOCK": 64}], "-o", taken, status=2)
    assert "only `tw.load` opens" in CliRunner().invoke(tile, ["check", "family.twb"]).stderr
    build([{"BLOCK": 64}])
    assert len(list(Path().iterdir())) == 5


def test_builds_made_by_workers_load_with_no_compiler(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_JOBS", "2")
    monkeypatch.setattr(
        "tilewright.runtime.builds.build.load_toolchain", lambda name: pytest.fail("a worker should have")
    )
    build([{"BLOCK": 128 << n} for n in range(3)], "--target", "sm_90a", file=EXAMPLES / "add.tile")
    code = """
import sys; sys.modules.update(mlir=None)
import fake_cuda, numpy, pytest, tilewright as tw, test_bundles as t
gpu = fake_cuda.install(patch := pytest.MonkeyPatch())
patch.setattr("subprocess.Popen", None), patch.setattr("tilewright.runtime.builds.build.lower", None)
t.accept(gpu, bundle := tw.load("add.twb"))
bundle.add(t.on_gpu(t.X), t.on_gpu(t.X), BLOCK=256)
print(gpu.launches[0].plan.program.statics)
"""
    paths = [str(Path(__file__).parents[n]) for n in range(3)]
    found = subprocess.check_output([sys.executable, "-c", f"import sys; sys.path += {paths}{code}"], text=True)
    assert found == "{'T': 'f32', 'BLOCK': '256'}\n"


def accept(gpu, bundle):
    """The fake driver knows only the code that it saw compiled."""
    gpu.on_launch = lambda launch: None
    for entry in (entry for kernel in bundle for entry in kernel._entries):
        gpu.builds[entry.stored.cubin] = SimpleNamespace(lowered=entry.stored.binary)


def test_a_bundle_of_version_1_still_launches(monkeypatch):
    accept(gpu := fake_cuda.install(monkeypatch), bundle := tw.load(STORED))
    sum_of, ones = bundle.total(x := on_gpu(np.arange(300, dtype=np.int32)), 5)
    assert sum_of.to_numpy().tolist() == [5] and ones.to_numpy().tolist() == [1, 1]
    bundle.bulk(on_gpu(np.zeros((70, 80), np.float16)), P=8, Q=16)
    bundle.talk(on_gpu(X))
    total, bulk, talk = gpu.launches
    assert total.grid == (3, 1, 1) and total.of(SlotKind.DIMENSION) == {"N": 300}
    assert total.of(SlotKind.POINTER) == {"x": x.memory.address, "sum_of": sum_of.memory.address}
    maps = [(found.extents, found.strides, found.box) for found in bulk.of(SlotKind.TENSOR_MAP).values()]
    assert maps == [([80, 70], [160], [64, 64]), ([16, 8], [32], [64, 64])]
    assert talk.of(SlotKind.LOG)[0]


@pytest.mark.gpu
def test_a_bundle_of_version_1_still_runs(capsys):
    if vendors.device(0).chip != (9, 0):
        pytest.skip(skips.NO_HOPPER)
    bundle, x = tw.load(STORED), np.arange(70 * 80).reshape(70, 80).astype(np.float16)
    assert bundle.total(on_gpu(np.arange(300, dtype=np.int32)), 5)[0].to_numpy().tolist() == [5 + 299 * 150]
    np.testing.assert_array_equal(bundle.bulk(on_gpu(x), P=8, Q=16).to_numpy(), x[:8, :16])
    with pytest.raises(tw.LaunchError, match="negative input"):
        bundle.talk(on_gpu(X - 1))
    assert "block holds" in capsys.readouterr().out


def test_damage_and_later_versions_are_refused():
    data, path = STORED.read_bytes(), Path("copy.twb")
    with zipfile.ZipFile(STORED) as stored:
        members = {name: stored.read(name) for name in stored.namelist()}
    for at in range(4, len(data), 61):
        path.write_bytes(data[:at])
        with pytest.raises(tw.Error, match="damaged"):
            tw.load(path)
    cubin, manifest = next(name for name in members if name.endswith("cubin")), members["manifest.json"]
    for changed, words in [
        ({cubin: members[cubin] + b"\0"}, "cubin does not match its checksum"),
        ({"manifest.json": manifest.replace(b"128", b"256")}, "manifest does not match"),
        ({"manifest.json": manifest.replace(b'"version": 1', b'"version": 99')}, "of version 99"),
    ]:
        with zipfile.ZipFile(path, "w") as archive:
            for name, content in (members | changed).items():
                archive.writestr(name, content)
        with pytest.raises(tw.Error, match=words):
            tw.load(path)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *[("threads", x) for x in ("128", 128.0, True, None)],
        *[("slots", x) for x in ("", [["pointer", "x"]], [["pointer", 1, 0]], [["address", "x", 0]], [[0, "x", 0]])],
        ("symbol", 7),
        ("sites", {}),
        ("tensor_maps", [{"tensor": "x", "dtype": "f32", "dimensions": [0], "box": ["8"], "swizzle": 0}]),
        ("tensor_maps", [{"tensor": "x", "dtype": "f32", "dimensions": [0], "box": [8]}]),
        ("blocks_per_sm", ...),
        ("grid", [["POWER_TOWER", "i64", 1, 2], 1, 1]),
    ],
)
def test_a_manifest_field_is_never_coerced_or_made_up(field, value):
    kernels, code = archive.unpack(STORED.read_bytes(), STORED.name)
    entry = kernels["total"]["entries"][0]
    entry[field] = value
    if value is ...:
        del entry[field]
    Path("copy.twb").write_bytes(archive.pack(kernels, code))
    with pytest.raises(tw.Error, match="is damaged .its manifest (has an unknown or missing '|is malformed: )"):
        tw.load("copy.twb")
