"""Which ptxas is used, the version of the PTX, and what ptxas has to say."""

import re
import subprocess
import sys
import warnings

import pytest
from backends import build_of, emulated, plan_of
from cases import EXAMPLES, all_cases, role_registers
from compiling import build

import tilewright as tw
from tilewright.lowering.backends.nvidia import assembler
from tilewright.lowering.backends.nvidia.toolchain import Compilation

CASES = {case.name: case for case in all_cases()}
COPY = "kernel k(x: &f32[128]) -> (y: f32[128]):\n    store(y, load(x))"
NARROW = "kernel k(x: &f32[128]) -> (y: f8e4m3[128]):\n    store(y, load(x).to(f8e4m3))"
FP8_MMA = "kernel k(a: &f8e4m3[16, 32]) -> (y: f32[16, 16]):\n    store(y, mma(load(a), load(a).T))"
BARRIER = COPY + "\n    bar = mbarriers(1)\n    arrive(bar[0])\n    wait(bar[0], 0)"


def inline(text):
    return f'kernel k(x: &u32[128]) -> (y: u32[128]):\n    store(y, inline_ptx("{text}", load(x)))'


def version_of(ptx):
    return re.search(r"(?m)^\.version (\S+)", ptx)[1]


@pytest.mark.parametrize(
    ("source", "target", "version", "before"),
    [
        (COPY, "sm_80", "7.0", "6.5"),
        (COPY, "sm_86", "7.1", "7.0"),
        (COPY, "sm_89", "7.8", "7.7"),
        (COPY, "sm_90a", "8.0", "7.8"),
        (COPY, "sm_100a", "8.6", "8.5"),
        (COPY, "sm_120", "8.7", "8.6"),
        (BARRIER, "sm_80", "7.1", "7.0"),
        (NARROW, "sm_89", "8.1", "8.0"),
        (FP8_MMA, "sm_89", "8.4", "8.3"),
        (inline("bmsk.clamp.b32 $0, $1, $1;"), "sm_80", "7.6", "7.5"),
        (inline("mov.u32 $0, %aggr_smem_size;"), "sm_90a", "8.1", "8.0"),
        (inline("{ .reg .b64 t; mov.b64 t, {$1, $1}; cvt.u32.u64 $0, t; }"), "sm_90a", "8.0", "7.8"),
        (inline("fence.acquire.sync_restrict::shared::cluster.cluster; mov.b32 $0, $1;"), "sm_90a", "8.6", "8.5"),
    ],
    ids=lambda x: "k" if "kernel" in x else x,
)
def test_the_ptx_has_the_lowest_version_that_assembles(source, target, version, before, tmp_path):
    ptx = build(source, target=target).ptx
    assert version_of(ptx) == version
    for tried, is_accepted in (version, True), (before, False):
        (tmp_path / "k.ptx").write_text(ptx.replace(f".version {version}", f".version {tried}"))
        done = subprocess.run([assembler.ptxas(), f"-arch={target}", "k.ptx"], cwd=tmp_path, capture_output=True)
        assert (done.returncode == 0) == is_accepted, done.stderr


@pytest.mark.parametrize("name", ["matmul", "attention", "matmul_cluster"])
def test_hopper_kernels_serve_the_least_driver(name):
    (kernel,) = tw.load(EXAMPLES / f"{name}.tile", target="sm_90a")
    assert version_of(kernel.build().ptx) == "8.0"


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Leaves the machine with only a ptxas of each given release: ours, a toolkit's, and one on the path."""

    def installing(*releases):
        paths = [tmp_path / folder / "ptxas" for folder in ("nvidia/cu13/bin", "toolkit", "path")]
        for path, release in zip(paths, releases):
            path.parent.mkdir(parents=True)
            if release:
                path.write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release {release}, V{release}.1'\n")
                path.chmod(0o755)
        (tmp_path / "nvidia" / "__init__.py").touch()
        monkeypatch.delitem(sys.modules, "nvidia", raising=False)
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setattr("cuda.pathfinder.find_nvidia_binary_utility", lambda name: releases[1] and str(paths[1]))
        monkeypatch.setenv("PATH", str(paths[2].parent))
        monkeypatch.setattr(assembler, "_candidates", assembler._candidates.__wrapped__)
        return paths

    return installing


@pytest.mark.parametrize(
    ("releases", "chosen"),
    [
        (("13.1", "12.8", "13.0"), 0),
        (("13.1", None, "13.2"), 0),
        ((None, "13.0", "13.1"), 2),
        (("13.0", "13.2", None), 1),
        ((None, "12.8", "13.0"), 2),
        ((None, None, "13.0"), 2),
    ],
)
def test_our_ptxas_comes_first_unless_it_is_too_old(install, releases, chosen):
    assert install(*releases)[chosen].resolve() == assembler.ptxas.__wrapped__()


@pytest.mark.parametrize("target", ["sm_100a", "sm_120"])
def test_a_tma_load_into_its_own_block_is_no_driver_call(target):
    case = CASES["tma-f16-16x128-128"]
    built = build_of(plan_of(case, case.arguments(), target))
    assert "shared::cta.global" in built.ptx and "shared::cluster.global" not in built.ptx
    assert b"__cuda_syscall" not in built.cubin and built.binary.warnings == ()
    case.check(lambda case, arguments: emulated(case, arguments, target))


ACROSS_BLOCKS = """
kernel k(x: &f32[64, 32]) -> (y: f32[2, 64, 32]):
    launch grid=2, cluster=2
    held, full = shared(f32[64, 32]), mbarriers(1)
    expect(full[0], 8192)
    cluster_sync()
    LOAD
    wait(full[0], 0)
    store(y[program_id(0)], load(held))
"""


@pytest.mark.parametrize(
    ("load", "words"),
    [
        ("tma_load(held, x, full[0])", None),
        ("tma_load(peer(held, 1 - cluster_rank()), x, peer(full[0], 1 - cluster_rank()))", "slow driver call"),
        ("if cluster_rank() == 0:\n        tma_load(held, x, full[0], multicast=3)", "multicast.*reduced performance"),
    ],
    ids=["own", "peer", "multicast"],
)
def test_a_slow_tma_load_is_a_warning(load, words):
    with warnings.catch_warnings(action="ignore"):
        found = build(ACROSS_BLOCKS.replace("LOAD", load), target="sm_120").binary.warnings
    assert [bool(re.search(f"(?s)W0502.*{words}", text)) for text in found] == [True] * bool(words)


@pytest.mark.parametrize("name", role_registers.ARRANGEMENTS)
def test_llvm_copies_no_setmaxnreg_and_ptxas_honours_them(name):
    """The emulator, which checks that a warpgroup runs the same one, stops before LLVM."""
    case = CASES[f"role-registers-{name}-in-a-loop"]
    made = Compilation(build_of(plan_of(case, case.arguments())).lowered)
    assert 0 < made.ptx.count("setmaxnreg") <= made.mlir.count("setmaxregister")
    assert made.assembled.warnings == ()
