"""Every name, parameter, flag, error code and `--json` key of each release is still there."""

import gzip
import json
import subprocess
import sys

import fake_cuda
import numpy as np
import pytest

import tilewright as tw
from release import RELEASES, surface
from release.stored import RACE
from tilewright.runtime import driver
from tilewright.runtime.device_arrays import DeviceArray
from tilewright.runtime.devices.cuda import driver as cuda_driver
from tilewright.runtime.kernels import Kernel


def lost(recorded, current):
    """By name, the recorded properties that are gone."""
    gone = {name: [x for x in found if x not in current.get(name, ())] for name, found in recorded.items()}
    return {name: found for name, found in gone.items() if found or name not in current}


def test_the_first_release_is_recorded():
    assert "4eff8ef" in [release.name for release in RELEASES]


@pytest.mark.parametrize("part", surface.PARTS)
def test_nothing_is_lost(part):
    current = surface.PARTS[part]()
    for release in RELEASES:
        recorded = json.loads(gzip.decompress((release / "surface.json.gz").read_bytes()))
        assert lost(recorded[part], current) == {}, release.name


@pytest.mark.parametrize(
    ("later", "is_compatible"),
    [
        (lambda a, b=1, d=3, *, c=2, e=4: None, True),
        (lambda a, d=3, b=1, *, c=2: None, False),
        (lambda x, b=1, *, c=2: None, False),
        (lambda a, b=0, *, c=2: None, False),
        (lambda a, *, b=1, c=2: None, False),
        (lambda a, b=1: None, False),
        (lambda a, b=1, *, c=2, d: None, False),
    ],
    ids=["additions", "moved", "renamed", "new default", "keyword only", "removed", "newly required"],
)
def test_only_additions_to_a_signature_pass(later, is_compatible):
    recorded = surface.described("f", lambda a, b=1, *, c=2: None)
    assert (not lost(recorded, surface.described("f", later))) == is_compatible


def test_the_attributes_that_the_first_tutorials_and_demo_use(monkeypatch):
    """These are set on instances, so `surface.py` does not see them."""
    assert (driver.device, driver.has_gpu) == (cuda_driver.device, cuda_driver.has_gpu)
    fake_cuda.install(monkeypatch)  # The forwarded `device` would keep the fake one in its cache, so it is not called.
    kernel = tw.compile(RACE, target="sm_90a").k
    assert isinstance(kernel, Kernel) and kernel.name == "k"
    assert cuda_driver.has_gpu() and cuda_driver.device(0).target.name == kernel.settings.target == "sm_90a"
    kernel(x := DeviceArray.of(np.full(1, -1, np.int32)))
    assert x.to_numpy()[0] in (0, 1)


def test_the_modules_of_choices_are_attributes_of_the_library():
    code = "from tilewright import library; library.tiling.Tiling, library.tiling.Costs, library.attentions.__all__"
    subprocess.run([sys.executable, "-c", code], check=True)
