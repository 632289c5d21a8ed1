"""Random loops of loads and `dot`s agree with their NumPy references when compiled.

`test_fuzz_rewrites.py` simulates them, and `fuzz/run.py --generator loops` or `schedules` runs many more.
"""

import re
import zlib

import backends
import numpy as np
import pytest
from fuzz import coverage, trials
from fuzz.arrays import allocation_of
from fuzz.loops.gpu import on_gpu_with_guards
from fuzz.loops.kernels import loop_kernel, softmax_kernel
from fuzz.loops.neighbours import neighbours_kernel
from fuzz.loops.reference import BUILTINS
from fuzz.loops.scales import scales_kernel
from fuzz.loops.schedules import schedule_kernel
from fuzz.seeds import COARSENED_SEEDS, GPU_SCHEDULE_SEEDS, GPU_SEEDS, SCALES_SEEDS, SOFTMAX_SEEDS
from sampling import THOROUGH

FEW_SEEDS = range(40) if THOROUGH else [4, 17, 20]
"""For the slower back ends. The three are small, and each has another target."""
SMALL = loop_kernel(31)
RESULT = next(name for name, tensor in SMALL.draft.tensors.items() if tensor.written)


@pytest.mark.parametrize("seed", FEW_SEEDS)
@pytest.mark.parametrize("backend", ["emulator", "native", "ptxas"])
def test_compiled(backend, seed):
    trials.check(loop_kernel(seed), backend)


@pytest.mark.parametrize("seed", range(40) if THOROUGH else [44, 56, 58])
@pytest.mark.parametrize("backend", ["emulator", "ptxas"])
def test_a_compiled_schedule(backend, seed):
    """The emitter makes the warpgroups take turns, so the simulator sees nothing of that."""
    trials.check(schedule_kernel(seed), backend)


@pytest.mark.parametrize("seed", range(24) if THOROUGH else [4, 12, 13])
@pytest.mark.parametrize("backend", ["emulator", "native"])
def test_compiled_block_scales(backend, seed):
    trials.check(scales_kernel(seed), backend)


@pytest.mark.parametrize("seed", COARSENED_SEEDS)
def test_these_seeds_are_coarsened_in_the_simulator_and_on_an_h100(seed, monkeypatch):
    assert "COARSENING" in coverage.rewrites_of(neighbours_kernel(seed))
    monkeypatch.setattr(backends, "NUM_SMS", 132)
    assert "COARSENING" in coverage.rewrites_of(neighbours_kernel(seed, large=True))


@pytest.mark.parametrize("seed", COARSENED_SEEDS if THOROUGH else [14])
def test_two_tiles_on_the_emulator(seed):
    trials.check(neighbours_kernel(seed), "emulator")


@pytest.mark.parametrize("seed", SOFTMAX_SEEDS)
def test_a_folded_exponent_on_the_emulator(seed):
    """The emitter folds it, so the simulator sees nothing of it."""
    with coverage.recording() as reached:
        trials.check(softmax_kernel(seed), "emulator")
    assert {"FOLDED_EXP", coverage.FOLDED_SCALE} <= reached


@pytest.mark.gpu
@pytest.mark.parametrize(
    "generate, seed",
    [
        *((loop_kernel, x) for x in GPU_SEEDS),
        *((softmax_kernel, x) for x in SOFTMAX_SEEDS),
        *((schedule_kernel, x) for x in GPU_SCHEDULE_SEEDS),
        *((neighbours_kernel, x) for x in COARSENED_SEEDS),
        *((scales_kernel, x) for x in SCALES_SEEDS[:8]),
    ],
)
def test_on_the_gpu(generate, seed):
    pytest.importorskip("torch")
    trials.check(generate(seed, large=True), "gpu")


def test_the_copies_for_a_gpu_keep_strides_and_aliases(monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setitem(trials.BACKENDS, "torch", [lambda *trial: on_gpu_with_guards(*trial, device="cpu")])
    kernel = loop_kernel(21)
    assert any(x.same_as and kernel.draft.tensors[x.same_as].written for x in kernel.draft.tensors.values())
    trials.check(kernel, "torch")


def test_seeds_keep_their_kernels():
    """Those in `fuzz/seeds.py` were chosen for what they hold, so a new form needs a generator of its own."""
    assert zlib.crc32("".join(loop_kernel(seed).source for seed in range(500)).encode()) == 0x15C82604
    assert zlib.crc32("".join(schedule_kernel(seed).source for seed in range(500)).encode()) == 0x5FF15FC0


def test_a_large_grid_changes_no_schedule_kernel():
    for seed in GPU_SCHEDULE_SEEDS:
        large = schedule_kernel(seed, large=True)
        assert large.source == schedule_kernel(seed).source and np.prod(large.draft.grid) > 132


def test_the_generators_write_all_that_the_reference_knows():
    sources = (generate(seed).source for generate in (loop_kernel, schedule_kernel) for seed in range(200))
    words = {word for source in sources for word in re.findall(r"\w+", source)}
    assert {*BUILTINS, "if", "else", "for", "while", "break", "continue", "return", "stages", "unroll"} <= words


def change_an_element(array):
    array[0, 0, 0] = np.nan


def write_past_the_end(array):
    allocation_of(array)[-1] = 0


@pytest.mark.parametrize("spoil, message", [(change_an_element, ": 1 of"), (write_past_the_end, "memory around")])
def test_one_wrong_write_in_a_later_run_is_noticed(spoil, message, monkeypatch):
    def faulty(case, arguments):
        spoil(backends.as_written(case, arguments)[RESULT])
        return arguments

    monkeypatch.setitem(trials.BACKENDS, "faulty", [backends.as_written, faulty])
    outcome = trials.attempt(SMALL, "faulty")
    assert outcome.kind == "mismatch" and "`faulty`" in outcome.message and message in outcome.message
