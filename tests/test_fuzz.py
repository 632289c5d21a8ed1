"""Random kernels of every op agree with their NumPy references when compiled. `test_fuzz_rewrites.py` simulates them.

`fuzz/run.py` runs many more, and cuts a failing one down.
"""

import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from fuzz import trials
from fuzz.kernels import random_kernel
from fuzz.model import BUILTINS
from fuzz.seeds import OP_SEEDS

GPU_ONLY = re.compile(r"\b(mbarriers|copy_async|tma_store|wgmma)\(")


def check(seed, backend):
    trials.check(random_kernel(seed), backend)


@pytest.mark.parametrize("seed", OP_SEEDS)
def test_on_the_emulator(seed):
    check(seed, "emulator")


@pytest.mark.parametrize("seed", OP_SEEDS[::2])
def test_natively(seed):
    """A kernel runs natively unless it has a GPU's own instructions, and then the CPU back end must refuse it."""
    kernel = random_kernel(seed)
    assert trials.is_plain(kernel.case()) == (GPU_ONLY.search(kernel.source) is None)
    if not GPU_ONLY.search(kernel.source):
        check(seed, "native")


@pytest.mark.parametrize("seed", range(12))
def test_through_ptxas(seed):
    check(seed, "ptxas")


@pytest.mark.gpu
@pytest.mark.parametrize("seed", OP_SEEDS)
def test_on_the_gpu(seed):
    check(seed, "gpu")


def test_the_generator_writes_all_that_the_reference_knows():
    words = {word for seed in range(1500) for word in re.findall(r"\w+", random_kernel(seed).source)}
    words |= {"mfma_layout", "wmma_layout"}  # Only kernels for AMD's chips have these.
    assert {*BUILTINS, "if", "elif", "else", "for", "while", "break", "continue", "return", "role"} - words == set()


def test_a_wrong_result_is_noticed_and_cut_down(monkeypatch):
    def without_reversal(case, arguments):
        return trials.backends.simulated(
            replace(case, source=case.source.replace("reverse=True", "reverse=False")), arguments
        )

    monkeypatch.setitem(trials.BACKENDS, "faulty", [without_reversal])
    kernels = (kernel for kernel in map(random_kernel, range(200)) if "reverse=True" in kernel.source)
    kernel = next(kernel for kernel in kernels if trials.attempt(kernel, "faulty").kind == "mismatch")
    smaller = trials.shrunk(kernel, "faulty")
    assert "reverse=True" in smaller.source and len(smaller.source) < len(kernel.source)


def run_command(*options):
    command = [sys.executable, Path(__file__).parent / "fuzz" / "run.py", *options]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    return done.returncode, done.stdout


def test_the_command_tallies():
    status, output = run_command("--count", "2")
    assert status == 0 and "2  ok" in output, output


def test_the_command_outlives_its_workers_and_keeps_their_kernels(tmp_path):
    status, output = run_command("--generator", "loops", "--count", "2", "--patience", "0", "--out", tmp_path)
    assert status == 1 and "seed 1: hung" in output and "2  hung" in output, output
    assert sorted(path.name for path in tmp_path.glob("*.tile")) == ["0.tile", "1.tile"]


def test_the_command_fails_when_time_runs_out():
    status, output = run_command("--start", "4", "--count", "3", "--seconds", "0")
    assert status == 1 and "1  ok" in output and "--start 5 --count 2" in output, output


def test_the_command_lists_the_seeds_that_reach_a_rewrite():
    assert run_command("--generator", "loops", "--start", "3", "--count", "2", "--reaching", "OVERLAP") == (0, "[3]\n")
