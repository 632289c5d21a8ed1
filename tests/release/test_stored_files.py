"""Today's code loads and uses the files that each release wrote.

`runtime/test_bundles.py` launches a stored bundle with tensor maps and a log, which the one here does not have.
"""

import pickle
import pickletools
import re
import shutil
import zipfile
from dataclasses import replace

import fake_cuda
import numpy as np
import pytest

import tilewright as tw
from release import RELEASES
from release.stored import LAYOUTS, VALUES, X, block_of, errors, tuned
from tilewright import library
from tilewright.runtime.device_arrays import DeviceArray


@pytest.fixture(params=RELEASES, ids=lambda release: release.name)
def release(request, monkeypatch, tmp_path):
    """A copy of a release's folder. The current folder is another, so that a pickle finds no source beside it."""
    monkeypatch.chdir(tmp_path)
    folder = shutil.copytree(request.param, tmp_path / "release")
    monkeypatch.setenv("TILEWRIGHT_TUNING", str(folder / "tuning"))
    monkeypatch.setenv("TILEWRIGHT_JOBS", "1")
    return folder


@pytest.fixture
def unpickled(release):
    objects = pickle.loads((release / "objects.pickle").read_bytes())
    objects |= {path.stem: path.read_bytes() for path in release.glob("*.pickle")}
    return lambda name: pickle.loads(objects[name])


def test_a_pickled_module_or_kernel_runs(unpickled):
    for kernel in unpickled("module").shift, unpickled("kernel"):
        np.testing.assert_array_equal(kernel.simulate(X), X + 41)
        assert kernel.settings == tw.compile("kernel k():\n    launch grid=1", target="sm_80", strict=True).k.settings


@pytest.mark.parametrize("is_pickled", [False, True], ids=["file", "pickle"])
def test_a_bundle_launches(release, unpickled, monkeypatch, is_pickled):
    """The fake driver cannot run a cubin, so it simulates today's build on the arguments that the bundle passes."""
    gpu = fake_cuda.install(monkeypatch)
    build = tw.load(release / "main.tile", target="sm_90a").shift.build(X, BLOCK=64)
    with zipfile.ZipFile(release / "main.twb") as archive:
        gpu.builds |= {archive.read(name): build for name in archive.namelist()}
    bundle = unpickled("bundle") if is_pickled else tw.load(release / "main.twb")
    np.testing.assert_array_equal(bundle.shift(DeviceArray.of(X), BLOCK=64).to_numpy(), X + 41)
    assert [launch.grid for launch in gpu.launches] == [(4, 1, 1)]


def test_new_pickles_name_what_the_release_can_load(release):
    def paths(data):
        texts = (str(argument) for _, argument, _ in pickletools.genops(data))
        return {text for text in texts if re.match(r"tilewright\b|restore_|Bundle$", text)}

    module = tw.load(release / "main.tile")
    new = {"module": module, "kernel": module.shift, "bundle": tw.load(release / "main.twb")}
    found = {name: paths(pickle.dumps(value)) for name, value in new.items()}
    assert found == {name: paths((release / f"{name}.pickle").read_bytes()) for name in new}
    assert found["module"] == {"tilewright.runtime.modules", "restore_v1"}
    assert found["bundle"] == {"tilewright.runtime.bundles.loading", "Bundle"}


def test_a_tuning_result_is_used(release, monkeypatch):
    """Its file is named after the text of the kernel and its imports, so editing `std.orders` loses it too."""
    gpu = fake_cuda.install(monkeypatch)
    np.testing.assert_array_equal(tw.load(release / "main.tile").shift(DeviceArray.of(X)).to_numpy(), X + 41)
    assert list(map(block_of, gpu.launches)) == [128]


def test_tuning_again_writes_the_same_file(release, unpickled):
    old = unpickled("Tuning")
    record = (release / old.path).read_text()
    new = tuned(tw.load(release / "main.tile").shift)
    assert new.path.read_text() == record and new == replace(old, path=release / old.path)
    assert old.winner == {"BLOCK": 128} and "BLOCK=128" in str(old)


@pytest.mark.parametrize("name", VALUES)
def test_a_pickled_value_is_equal(unpickled, name):
    found = unpickled(name)
    assert found == VALUES[name] and type(found) is type(VALUES[name]) and hash(found) == hash(VALUES[name])


def ones(*shape):
    return np.ones(shape, np.float16)


@pytest.mark.filterwarnings("ignore::tilewright.CompileWarning")
def test_a_pickled_tiling_is_used(unpickled):
    np.testing.assert_array_equal(library.matmul(ones(64, 64), ones(64, 256), tiling=unpickled("Tiling")), 64)


@pytest.mark.parametrize(
    ("forward", "backward"), [("Hopper", "HopperBackward"), ("Plain", "PlainBackward"), ("Decode", "PlainBackward")]
)
def test_pickled_choices_are_used(unpickled, forward, backward):
    q, k = ones(1, 1, 8, 64), ones(1, 1, 128, 64)
    text = library.explain_attention(q, k, k, choice=unpickled(forward), backward_choice=unpickled(backward))
    assert repr(VALUES[forward]) in text and repr(VALUES[backward]) in text


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_pickled_layout_is_equal_and_draws(unpickled, name):
    found, wanted = unpickled(name), tw.layout(LAYOUTS[name])
    assert found == wanted and tw.layout(str(found)) == wanted and found.draw().svg() == wanted.draw().svg()


def test_pickled_errors_keep_their_fields(release, unpickled):
    """Messages may be reworded, so they are not compared with today's."""
    new = errors(tw.load(release / "main.tile").shift)
    old = {name: unpickled(name) for name in new}
    assert all(type(old[name]) is type(new[name]) and str(old[name]) for name in new)
    for found in old["Diagnostic"], *old["CompileError"].diagnostics:
        assert all(getattr(found, x) == getattr(new["Diagnostic"], x) for x in ("code", "file", "line", "column"))
        assert found.to_json()["code"] == "E0101" and "return x + 1.5 + y" in str(found)
    assert (old["SimulationError"].kind, old["SimulationError"].lines) == ("race", new["SimulationError"].lines)


def test_the_records_are_small_and_name_no_local_path(release):
    files = [path.read_bytes() for path in release.rglob("*") if path.is_file()]
    assert sum(map(len, files)) < 50_000
    with zipfile.ZipFile(release / "main.twb") as archive:
        files += map(archive.read, archive.namelist())
    assert not re.findall(rb"/(?:home|root|tmp|work|Users|var|opt)/", b" ".join(files))


def test_a_kernel_that_imports_std_keeps_the_keys_of_its_tuning_results_and_its_op():
    """They are digests of the texts of `std` too, so these figures of the first release change with any of them."""
    kernel = tw.compile("from std import relu\nkernel k(x: &f32[8]) -> (y: f32[8]):\n    store(y, relu(load(x)))\n").k
    assert kernel._winners._name == "k-8c1242aa63d795e7bea0d360"
    assert kernel._sources.startswith("a47e32664fffb81078ceae34")
