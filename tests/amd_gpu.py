"""The plugin with which `pytest -m gpu` runs on an AMD GPU, or with `--stand-in CHIP` on `fake_hip`.

A test is skipped if it is listed here, or if its kernel or its tiling is refused for a feature that the chip lacks.
"""

import ctypes
import importlib.machinery
import sys
from fnmatch import fnmatchcase
from unittest.mock import MagicMock

import pytest
import skips

import tilewright as tw
from tilewright.runtime.builds import coexistence
from tilewright.runtime.devices.hip import inventory

NVIDIA_ONLY = (
    "*/profiling/*",
    "*/test_blackwell.py*",
    "*/test_c_export.py*",
    "*/test_dependent_launches.py*",
    "*jax*",
    "*/test_inventory.py*",
    "*/test_turing*",
    "*::test_*tma_*",
    "*::test_the_profiler_provides_it_too*",
    "*::test_a_bundle_of_version_1_still_runs*",
    "*/test_docs.py::*profil*",
    "*/test_streams.py::*interface*",
    "*/test_streams.py::test_freeing_a_result*",
    "*/test_foreign_arrays.py::test_work_in*",
    "*::test_older_targets_run_from_ptx",
)
_REASONS = {
    "it needs Hopper": skips.NO_HOPPER,
    "has no `wgmma`": skips.NO_HOPPER,
    "E0401": skips.NO_NVIDIA,
    "32 lanes; a warp has 64": skips.NO_NVIDIA,
    "`lane` needs 6 bases, and has 5": skips.NO_NVIDIA,
    "Torch not compiled with CUDA": skips.NO_TORCH_FOR_GPU,
}
"""By the words of a failure. The fuzzers report any exception as a failed assertion."""


class WithoutMlir:
    """Test modules import MLIR for the emulator, and it may abort beside HIP. They get empty modules in its place."""

    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] != "mlir":
            return None
        spec = importlib.machinery.ModuleSpec(name, self, is_package=True)
        if real := path is None and importlib.machinery.PathFinder.find_spec(name):
            spec.submodule_search_locations = real.submodule_search_locations
        return spec

    def create_module(self, spec):
        return MagicMock(__spec__=spec, __path__=spec.submodule_search_locations, __name__=spec.name)

    def exec_module(self, module):
        pass


class AmdGpu:
    def __init__(self, stand_in):
        self.stand_in = stand_in
        sys.meta_path.insert(0, WithoutMlir())
        coexistence.compiles_apart = lambda: True

    def is_present(self):
        """Asks HIP itself, so that a bug in the launcher fails the tests and skips none."""
        return bool(self.stand_in or ((path := inventory.library_path()) and ctypes.CDLL(path).hipInit(0) == 0))

    def pytest_collection_modifyitems(self, items):
        for item in items:
            if any(fnmatchcase(f"/{item.nodeid}", pattern) for pattern in NVIDIA_ONLY):
                item.add_marker(pytest.mark.skip(reason=skips.NO_NVIDIA))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self):
        try:
            return (yield)
        except (tw.Error, AssertionError) as error:
            for words, reason in _REASONS.items():
                if words in str(error):
                    pytest.skip(reason)
            raise

    @pytest.fixture(scope="session", autouse=True)
    def stand_in_for_hip(self):
        with pytest.MonkeyPatch.context() as patch:
            if self.stand_in:
                importlib.import_module("fake_hip").install(patch, self.stand_in, devices=1)
            yield
