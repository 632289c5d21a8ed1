"""The ways to run `tw.expr` on NumPy arrays, and NumPy's own reading of the same text."""

import inspect

import numpy as np
import pytest

import tilewright as tw
from tilewright.library import expressions
from tilewright.runtime.devices.gpu.device_arrays import DeviceArray


def as_for_a_gpu(text, **values):
    source, names = expressions.translate(text, values, on_gpu=True)
    return tw.compile(source).expr.simulate(*(values[name] for name in names))


def on_gpu(text, **values):
    moved = {name: DeviceArray.of(x.copy()) if isinstance(x, np.ndarray) else x for name, x in values.items()}
    found = tw.expr(text, **moved)
    return tuple(x.to_numpy() for x in found) if isinstance(found, tuple) else found.to_numpy()


RUNS = [tw.expr, as_for_a_gpu, pytest.param(on_gpu, marks=pytest.mark.gpu)]


def _softmax(x, axis=-1):
    e = np.exp(x - x.max(axis, keepdims=True))
    return e / e.sum(axis, keepdims=True)


_FUNCTIONS = {
    **{name: getattr(np, name) for name in ("sum", "mean", "max", "min", "argmax", "exp", "maximum", "flip", "split")},
    "arange": np.arange,
    "permute": np.transpose,
    "dot": np.matmul,
    "softmax": _softmax,
    "silu": lambda x: x / (1 + np.exp(-x)),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "f16": lambda x: x.astype("f2").astype("f8"),
    "f32": lambda x: x.astype("f8"),
}


def by_numpy(text, **values):
    """Floats are doubles here."""
    names = {name: x.astype("f8") if isinstance(x, np.ndarray) else x for name, x in values.items()} | _FUNCTIONS
    *assignments, result = inspect.cleandoc(text).replace("; ", "\n").splitlines()
    exec("\n".join(assignments), names)
    return eval(result, names)


def assert_agrees(found, wanted, tolerance, text=""):
    assert isinstance(found, tuple) == isinstance(wanted, tuple), text
    for x, y in zip(found, wanted, strict=True) if isinstance(found, tuple) else [(found, wanted)]:
        assert x.shape == np.shape(y), text
        np.testing.assert_allclose(x.astype("f8"), y, rtol=0, atol=tolerance * np.abs(y).max(initial=0), err_msg=text)
