"""Each example and each function of the library, on the targets other than the default: simulated, and assembled."""

import re
from functools import cache, partial

import numpy as np
import pytest
from attention_model import BF16, E4M3, Call, check
from cases import EXAMPLES
from sampling import THOROUGH

import tilewright as tw
from tilewright import library
from tilewright.library.common import operands
from tilewright.runtime.settings import Settings
from tilewright.simulator import NUM_SMS
from tilewright.targets import TARGETS, Feature

OTHERS = ("sm_75", "gfx942", "gfx950", "gfx1100", "gfx1201") * THOROUGH + ("sm_80", "sm_86", "sm_100a", "sm_120")
"""A sample for `sm_75` is in `test_turing_library.py`."""
UNCHECKED = {"conv2d", "rotary", "matmul_int4", "matmul_mxfp4"}
"""Their cases are in `cases.applications` and `cases.block_scales`."""
EXPLICIT = {
    "matmul_blackwell": "sm_100a",
    **dict.fromkeys(("matmul_cluster", "matmul_hopper", "matmul_pingpong", "matmul_ring"), "sm_90a"),
}

without_products = pytest.mark.parametrize("target", [name for name in OTHERS if name != "sm_86"], indirect=True)
"""`sm_86` is `sm_80` with less shared memory, which only the rings of a product fill."""


@cache
def example(file, target):
    return tw.load(EXAMPLES / f"{file}.tile", target=target)


@pytest.fixture(params=OTHERS)
def target(request, as_on_hopper, monkeypatch):
    """Until the test ends, kernels are chosen, simulated and assembled for it."""
    chosen, run_on_host = TARGETS[request.param], tw.Kernel.run_on_host

    def checked(kernel, call, checks):
        build = kernel.build(**call.values)
        assert build.target == chosen.name
        assert build.binary.warnings == (), build.title
        has_producer = build.target == "sm_100a" and build.lowered.program.blocks_per_sm
        assert build.binary.spilled_bytes <= (8 if has_producer else 0), build.title
        return run_on_host(kernel, call, checks=True)

    monkeypatch.setattr(operands, "HOST", operands.TargetMachine(chosen, NUM_SMS))
    monkeypatch.setattr(Settings, "host_target", lambda settings, device=None: chosen)
    monkeypatch.setattr(tw.Kernel, "run_on_host", checked)
    return chosen.name


def normal(*shape, dtype=BF16, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def wide(x):
    return x.astype(np.float64)


def softmax(x):
    weights = np.exp(x - x.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def assert_close(found, wanted):
    tolerance = 2**-6 if found.dtype == BF16 else 1e-5
    np.testing.assert_allclose(wide(found), wanted, rtol=0, atol=tolerance * abs(wanted).max())


def example_cases():
    """By file and kernel: the arguments, and the result."""
    x, a, b, bias = normal(16, 80, dtype=np.float32), normal(16, 144), normal(32, 144), normal(1, 32)
    q, k, v = (normal(1, 1, 144, 128, seed=seed) for seed in range(3))
    product, weights = wide(a) @ wide(b).T, softmax(wide(q) @ wide(k).swapaxes(2, 3) / 8)
    return {
        ("add", "add"): ((x[0], x[1]), wide(x[0]) + x[1]),
        ("attention", "attention"): ((q, k, v, 1 / 8), weights @ wide(v)),
        ("linear", "linear"): ((a[None], b[None], bias), np.maximum(product + wide(bias), 0)[None]),
        ("softmax", "softmax"): ((x,), softmax(wide(x))),
        **{("transpose", name): ((x,), x.T) for name in ("transpose", "transpose_explicit")},
        **{(file, "matmul"): ((a, b.T.copy()), product) for file in ("matmul", "matmul_tuned")},
        **{(file, "matmul"): ((a, b), product) for file in ("matmul_async", *EXPLICIT)},
    }


CASES = example_cases()


def test_every_example_has_a_case():
    files = [path for path in EXAMPLES.glob("*.tile") if path.stem not in UNCHECKED]
    found = {(path.stem, name) for path in files for name in re.findall(r"(?m)^kernel (\w+)", path.read_text())}
    assert found == set(CASES)


@pytest.mark.parametrize(("file", "kernel"), CASES)
def test_example(target, file, kernel):
    arguments, wanted = CASES[file, kernel]

    tiles = {"BM": 64, "BN": 32} if (file, target) == ("attention", "sm_75") else {}  # Its own would spill.
    lacks_copies = file == "matmul_async" and not TARGETS[target].has(Feature.ASYNC_COPY)
    needs = "sm_80" if lacks_copies else EXPLICIT.get(file, target)

    def run():
        return example(file, target)[kernel](*arguments, **tiles)

    if kernel == "transpose_explicit" and TARGETS[target].lanes == 64:
        with pytest.raises(tw.CompileError, match="makes 32 lanes"):
            run()
    elif needs == target:
        assert_close(run(), wanted)
    else:
        with pytest.raises(tw.CompileError, match=rf"(?s)E0401.*{needs}"):
            run()


@pytest.mark.parametrize("dtype", [BF16, np.dtype(np.int8), E4M3], ids=str)
def test_matmul(target, dtype):
    a, b = ((4 * normal(rows, 144, dtype=np.float32)).astype(dtype) for rows in (16, 32))
    assert_close(library.matmul(a, b.T), wide(a) @ wide(b).T)


def test_grouped_matmul(target):
    a, b = normal(24, 80), normal(2, 80, 32)
    found = library.grouped_matmul(a, b, np.array([0, 5, 24], np.int32))
    assert_close(found, np.vstack([wide(a[:5]) @ wide(b[0]), wide(a[5:]) @ wide(b[1])]))


@without_products
def test_sum(target):
    x = abs(normal(1000))
    assert_close(library.sum(x), wide(x).sum())


@without_products
def test_softmax(target):
    x = normal(3, 200)
    assert_close(library.softmax(x), softmax(wide(x)))


@without_products
@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
def test_norm(target, name):
    x, grad, weight, centred = normal(3, 200), normal(3, 200, seed=1), normal(200), name == "layer_norm"
    bias, mean = [normal(200, seed=1)] * centred, partial(np.mean, axis=1, keepdims=True)
    shifted = wide(x) - centred * mean(wide(x))
    spread = np.sqrt(mean(shifted**2) + 1e-5)
    unit, scaled = shifted / spread, wide(grad) * wide(weight)
    assert_close(getattr(library, name)(x, weight, *bias, eps=1e-5), unit * wide(weight) + sum(map(wide, bias)))
    dx = (scaled - centred * mean(scaled) - unit * mean(scaled * unit)) / spread
    gradients = dx, (wide(grad) * unit).sum(axis=0), *[wide(grad).sum(axis=0)] * centred
    found = getattr(library, f"{name}_backward")(grad, x, weight, *bias, eps=1e-5)
    for gradient, wanted in zip(found, gradients, strict=True):
        assert_close(gradient, wanted)


@without_products
def test_cross_entropy(target):
    logits, classes = normal(3, 200), np.array([0, 199, 7])
    weights, chosen = softmax(wide(logits)), np.eye(200)[classes]
    assert_close(library.cross_entropy(logits, classes), -(chosen * np.log(weights)).sum() / 3)
    assert_close(library.cross_entropy_backward(np.ones((), np.float32), logits, classes), (weights - chosen) / 3)


def directly(function, *arguments, **named):
    return function(*arguments, **named)


@pytest.mark.parametrize(
    ("target", "size"),
    [(name, 128) for name in OTHERS] + [(name, 64) for name in OTHERS if name != "sm_86"],
    indirect=["target"],
)
def test_attention_and_its_gradients(target, size):
    """At 64, where registers are not scarce, `sm_120` stands for `sm_86`: both use `mma` and have 99 KB."""
    check(directly, Call(q_lengths=(80,), k_lengths=(80,), heads=1, kv_heads=1, size=size))


@without_products
def test_packed_and_grouped_attention(target):
    check(directly, Call(q_lengths=(80, 30), k_lengths=(80, 50), heads=4, kv_heads=1, size=64, packed=True))


@pytest.mark.parametrize("target", ["sm_86"], indirect=True)
def test_the_widest_f32_attention_fits_the_least_shared_memory(target):
    check(directly, Call((20,), (20,), 1, 1, size=256, dtype=np.dtype(np.float32), extras=frozenset({"mask"})))


def test_decode(target):
    q, k, v = normal(1, 2, 1, 128), normal(1, 1, 520, 128), normal(1, 1, 520, 128, seed=1)
    assert "forward: Decode(splits=2" in library.explain_attention(q, k, v)
    assert_close(library.attention(q, k, v), softmax(wide(q) @ wide(k).swapaxes(2, 3) / 128**0.5) @ wide(v))
