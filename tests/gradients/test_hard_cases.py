"""Kernels that the fuzzer does not write, and whose gradients a proof or a workspace could get wrong."""

import numpy as np
import pytest

import tilewright as tw
from tilewright.runtime.gradients import gradient_of

HEADER = "kernel k(x: &f64[M, 2 * H], like: &f64[K], flag: bool = True) -> (y: f64[M, H] = 0, z: f64[M, K] = 0):"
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
    "a softmax whose scale changes": "top, total = f64(-9), f64(0); for i in range(3):; "
    "    v, by = load(x[i, 0 +: 8]), (i + 1).to(f64);     new = maximum(top, max(v)); "
    "    top, total = new, total * exp((top - new) * by) + sum(exp((v - new) * by)); "
    "    store(y[i, 0 +: 8], exp((v - new) * by) / total)",
    "padding that is replaced after the shift": "v = load(x[0, 0 +: 16], other=-inf); v = v - max(v); "
    "e = exp(where(v == -inf, 0, v)); store(y[0, 0 +: 16], e / sum(e))",
    "a masked store in the second pass": "s = f64(0); for i in range(0, M, 4):;     s += sum(load(x[i +: 4, 0])); "
    "for i in range(0, M, 4):;     store(y[i +: 4, 0], load(x[i +: 4, 0]) * s, mask=flag)",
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


@pytest.mark.parametrize(
    ("update", "result"),
    [("acc + product * factor", "acc"), ("acc * cos(factor * 0) + product", "acc * load(by[0])[:, None]")],
)
def test_a_large_factor_of_an_f16_product_is_applied_before_rounding(update, result):
    kernel = tw.compile(f"""
kernel k(a: &f16[3, 16, 16], by: &f32[3, 16]) -> (y: f32[16, 16]):
    acc = zeros(f32[16, 16])
    for i in range(3):
        product, factor = dot(load(a[i]), load(a[i])), load(by[i])[:, None]
        acc = {update}
    store(y, {result})
""").k
    values = {"a": np.ones((3, 16, 16), "f2"), "by": np.full((3, 16), 2**14, "f4")}
    gradient = gradient_of(kernel, kernel.header.bind(kernel.header.classify((), values)), ["a"], None)
    assert (gradient.backward(values, {"y": np.full((16, 16), 2**-27, "f4")})["a"] == 2**-8).all()


def test_a_block_takes_several_wide_rows():
    kernel = tw.compile("""
kernel k(x: &f32[B, M, N]) -> (y: f32[B, M]):
    launch grid=(M, B)
    store(y[program_id(1), program_id(0)], sum(load(x[program_id(1), program_id(0), 0 +: 8192])) ** 2)
""").k
    values, weights = {"x": np.random.default_rng(0).random((3, 401, 5), "f4")}, np.arange(1203.0, dtype="f4")
    gradient = gradient_of(kernel, kernel.header.bind(kernel.header.classify((), values)), ["x"], None)
    found = gradient.backward(values, {"y": weights.reshape(3, 401)})["x"]
    np.testing.assert_allclose(found, (2 * values["x"].sum(2) * weights.reshape(3, 401))[..., None].repeat(5, 2), 1e-5)
    assert "for turn in" in gradient.plan.text
