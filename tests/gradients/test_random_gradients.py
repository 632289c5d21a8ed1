"""The gradients of random kernels agree with finite differences. `fuzz/run.py --generator gradients` runs many more."""

from types import SimpleNamespace

import numpy as np
import pytest
from fuzz import gradients_trials as trials
from fuzz.gradients import gradient_kernel
from sampling import THOROUGH

RARE_STRATEGIES = [22, 25, 26, 28, 63, 65]
"""When no seed reaches a strategy, `run.py --generator gradients --reaching NAME` lists some to add."""
SEEDS = sorted({*range(300 if THOROUGH else 16), *RARE_STRATEGIES})


@pytest.mark.parametrize("seed", SEEDS)
def test_in_the_simulator(seed):
    trials.check(gradient_kernel(seed), "simulator")


@pytest.mark.parametrize("seed", SEEDS[::10])
def test_natively(seed):
    trials.check(gradient_kernel(seed), "native")


@pytest.mark.gpu
@pytest.mark.parametrize("seed", sorted({*range(8), *RARE_STRATEGIES}))
def test_on_the_gpu(seed):
    pytest.importorskip("torch")
    trials.check(gradient_kernel(seed), "gpu")


def test_the_seeds_reach_every_strategy():
    missing = set(trials.Strategy.__members__)
    for seed in reversed(SEEDS):
        missing = missing and missing - trials.strategies_of(gradient_kernel(seed))
    assert not missing


@pytest.mark.parametrize("factor", [1.0001, 0, np.nan])
def test_a_wrong_gradient_is_noticed(factor, monkeypatch):
    """Every mode is wrong alike, so only the finite differences can tell."""
    right = trials.gradient_for

    def gradient_for(*arguments, **options):
        gradient = right(*arguments, **options)

        def backward(values, weights, **mode):
            return gradient.backward(values, {name: dy * factor for name, dy in weights.items()}, **mode)

        return SimpleNamespace(forward=gradient.forward, results=gradient.results, backward=backward)

    monkeypatch.setattr(trials, "gradient_for", gradient_for)
    assert trials.attempt(gradient_kernel(1), "simulator").kind == "mismatch"
