"""Kernels that the fuzzer does not write, and whose gradients a proof or a workspace could get wrong."""

import numpy as np
import pytest

import tilewright as tw
from tilewright.runtime.gradients import gradient_of

HEADER = "kernel k(x: &f64[M, 2 * H], like: &f64[K]) -> (y: f64[M, H] = 0, z: f64[M, K] = 0):"
BODIES = {
    "a store that is cut short": "launch grid=M; require H <= 8; r = program_id(0); "
    "store(y[r, 0 +: 8], load(x[r, 0 +: 8])); store(z[r, 0 +: 8], load(x[r, H +: 8]) * 3)",
    "diagonals that meet": "i = arange(4); store(y[0, 0 +: 4], load(x[i, 5 - i]) * 2 + load(x[i + 1, 4 - i]))",
    "stores to diagonals that meet": "i, v = arange(4), load(x[0, 0 +: 4]); "
    "store(y[i, 5 - i], v * 2); store(y[i + 1, 4 - i], v * 3)",
    "a loop that ends a loop": "h = load(x[0, 0 +: 8]); for i in range(3):;     h = h - sum(h) / 16; "
    "    for j in range(2):;         h = sin(h); store(y[0, 0 +: 8], h)",
    "a negative count": "launch grid=2; p = program_id(0); h = load(x[p, 0 +: 16]).reshape([2, 2, 2, 2]); "
    "for i in range(3 * p, 2):;     h = tanh(h + sum(h) / 8); store(y[p, 0 +: 16], h.reshape([16]))",
    "a bound that stands for none": "h = load(x[0, 0 +: 8]); for i in range(2**40):;     h = sin(h); "
    "    if i > K:;         break; store(y[0, 0 +: 8], h)",
    "a carry in each SM": "launch grid=num_sms(); h = zeros(f64[8]); for r in range(program_id(0), M, num_sms()):; "
    "    h = sin(load(x[r, 0 +: 8]) + h);     store(y[r, 0 +: 8], h)",
    "a row that all SMs share": "launch grid=num_sms(); for r in range(program_id(0), M, num_programs(0)):; "
    "    store(y[r, 0 +: 8], sin(load(x[0, 0 +: 8]) * r))",
}


@pytest.mark.parametrize("name", BODIES)
def test_against_finite_differences(name):
    kernel, rng = tw.compile(f"{HEADER}; {BODIES[name]}".replace("; ", "\n    ")).k, np.random.default_rng(0)
    x, direction = rng.normal(size=(2, 9, 12))
    values, weights = {"x": x, "like": np.ones(3), "H": 6}, {"y": rng.normal(size=(9, 6)), "z": rng.normal(size=(9, 3))}
    gradient = gradient_of(kernel, kernel.header.bind(kernel.header.classify((), values)), ["x"], None)
    ahead, behind = (gradient.forward(values | {"x": x + step * direction}) for step in (1e-6, -1e-6))
    slope = sum(np.sum((ahead[y] - behind[y]) * weights[y]) for y in weights) / 2e-6
    for simulated in (True, False):
        found = gradient.backward(values | ahead, weights, simulated=simulated)["x"]
        assert np.sum(found * direction) == pytest.approx(slope, 1e-6)


def test_a_large_factor_of_an_f16_product_is_applied_before_rounding():
    kernel = tw.compile("""
kernel k(a: &f16[3, 16, 16], by: &f32[3, 16]) -> (y: f32[16, 16]):
    acc = zeros(f32[16, 16])
    for i in range(3):
        acc += dot(load(a[i]), load(a[i])) * load(by[i])[:, None]
    store(y, acc)
""").k
    values = {"a": np.ones((3, 16, 16), "f2"), "by": np.full((3, 16), 2**14, "f4")}
    gradient = gradient_of(kernel, kernel.header.bind(kernel.header.classify((), values)), ["a"], None)
    assert (gradient.backward(values, {"y": np.full((16, 16), 2**-27, "f4")})["a"] == 2**-8).all()
