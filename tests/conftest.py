import contextlib
import ctypes
import gc
import importlib
import os

import pytest
import skips
from sampling import THOROUGH

# The simulator's matmuls are small, and on a busy machine BLAS's threads make them several times slower.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# JAX would take three quarters of the GPU's memory from the other tests.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
if not THOROUGH:
    # XLA's own ops are only the reference, and it compiles each of them on first use.
    os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "true")
# Most of what a test makes lives until it ends, so garbage is looked for between tests, and seldom within one.
gc.set_threshold(1_000_000, 100)
_YOUNG_OBJECTS, _YOUNG_COLLECTIONS = 50_000, 50

with contextlib.suppress(ImportError):  # the GPU tests need no Hypothesis, and run on machines without it
    from hypothesis import HealthCheck, settings

    settings.register_profile("thorough", max_examples=2000, deadline=None, suppress_health_check=list(HealthCheck))
    settings.register_profile("quick", settings.get_profile("thorough"), max_examples=50, derandomize=True)
    settings.load_profile("quick")


def gpu_is_present():
    """Asks the driver itself, so that a bug in the runtime or its dependencies fails the tests and skips none."""
    try:
        return ctypes.CDLL("libcuda.so.1").cuInit(0) == 0
    except OSError:
        return False


def pytest_addoption(parser):
    parser.addoption("--stand-in", metavar="CHIP", help="with `-m gpu`: run on a stand-in for this AMD GPU")


def has_only_amd_gpu():
    return os.access("/dev/kfd", os.W_OK) and not gpu_is_present()


def pytest_configure(config):
    """The other tests load MLIR, which HIP cannot share a process with, and expect the default target."""
    stand_in = config.getoption("--stand-in")
    if (stand_in or has_only_amd_gpu()) and config.getoption("markexpr").partition(" and ")[0] == "gpu":
        config.pluginmanager.register(importlib.import_module("amd_gpu").AmdGpu(stand_in), "amd")
    elif has_only_amd_gpu():
        os.environ["HIP_VISIBLE_DEVICES"] = "-1"


def is_wanted(item):
    """`only_if(holds=f)` keeps the parameter sets for which `f`, called with the parameters by name, is true."""
    return all(mark.kwargs["holds"](**item.callspec.params) for mark in item.iter_markers("only_if"))


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)
    needing = [item for item in items if item.get_closest_marker("gpu")]
    amd = config.pluginmanager.get_plugin("amd")
    if needing and not (amd.is_present() if amd else gpu_is_present()):
        reason = skips.NOT_ALONE if has_only_amd_gpu() and not amd else skips.NO_GPU
        for item in needing:
            item.add_marker(pytest.mark.skip(reason=reason))


def fail_unlisted_skip(report):
    if report.skipped and isinstance(report.longrepr, tuple):
        path, line, message = report.longrepr
        if (reason := message.removeprefix("Skipped: ")) not in skips.ALLOWED:
            report.outcome = "failed"
            report.longrepr = f"{path}:{line}: tests/skips.py does not allow a skip for this reason: {reason}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return fail_unlisted_skip((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return fail_unlisted_skip((yield))


def pytest_runtest_logfinish():
    objects, collections, _ = gc.get_count()
    if objects > _YOUNG_OBJECTS:
        gc.collect(1 if collections >= _YOUNG_COLLECTIONS else 0)


@pytest.fixture(scope="module", autouse=True)
def earlier_objects_are_frozen():
    """A full collection would walk PyTorch, JAX and every cached build, and stall some test for seconds."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TILEWRIGHT_CACHE", str(tmp_path_factory.mktemp("cache")))
        # torch would run code that it cached for the vector width of another CPU, and corrupt the heap.
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.mktemp("inductor")))
        yield


@pytest.fixture(scope="module")
def unoptimized_native_code():
    """For tests of what surrounds a kernel. The kernels that other modules share are dropped afterwards."""
    from native_code import forget_library, unoptimized

    with unoptimized():
        yield
    forget_library()
