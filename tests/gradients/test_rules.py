"""Every op has a derivative, users can change one, and what has none is refused at its line."""

import numpy as np
import pytest

import tilewright as tw
from tilewright.runtime.gradients import gradient_of
from tilewright.semantic.gradients import Strategy
from tilewright.semantic.ir import core, ops
from tilewright.semantic.ir.formulas import COMPARISONS, Formula, Takes
from tilewright.semantic.ir.slopes import SLOPES
from tilewright.semantic.ir.traits import Differentiable

IN_REVERSE = {ops.Load, ops.Store, ops.Atomic, ops.If, ops.Loop}
NO_FLOAT_OPERANDS = {
    ops.Shared,
    ops.Alias,
    ops.Assume,
    ops.Constant,
    ops.Arange,
    ops.Position,
    ops.Histogram,
    ops.Unpack,
}
X = np.array([-2, -0.5, 0, 0, 0.5, 1, 3, 3], "f4")
VALUES = {"x": X, "m": X.copy(), "s": 2.0}
TEXT = """\
from std import OnlineSoftmax, relu, leaky_relu
fn cube(a):
    return a * a * a
fn first(grad, result, a, b):
    return grad * result + a, None
fn both(a):
    return a * 2, a * 3
fn mixed(grads, results, a):
    return grads[0] * results[1] + grads[1]
kernel k(x: &f32[8], m: &mut f32[8], s: f32) -> (y: f32[8]{fill}):
    launch grid={grid}
    v = load(x)
    {body}
"""


def planned(body, wanted=("x",), fill="", grid="1"):
    """The body starts on line 13, and each `;` starts another."""
    kernel = tw.compile(TEXT.format(body=body.replace("; ", "\n    "), fill=fill, grid=grid), target="sm_90a").k
    return gradient_of(kernel, kernel.header.bind(kernel.header.classify((), VALUES)), wanted, None, may_save=False)


def gradient(*arguments, **options):
    """Of the sum of `y`."""
    return planned(*arguments, **options).backward(VALUES, {"y": np.ones(8, "f4")}, simulated=True)


def test_every_portable_op_has_a_derivative():
    def has_one(op):
        rules = "derivative", "pull_back"
        return issubclass(op, Differentiable) and any(getattr(op, x) is not getattr(Differentiable, x) for x in rules)

    assert {op for op in core.OPS if op.portable and not has_one(op)} == IN_REVERSE | NO_FLOAT_OPERANDS


def test_every_float_formula_has_a_slope():
    assert set(SLOPES) == {x for x in Formula if Takes.FLOAT in x.takes} - COMPARISONS


SLOPE_OF = {
    "v * stop_gradient(v)": X,
    "v + v.stop_gradient()": 1,
    "v + stop_gradient((v, v * v))[1]": 1,
    "v * stop_gradient(round(v), through=v * 3)": X.round() + 3 * X,
    "v + stop_gradient(v, through=2.0)": 1,
    "custom_gradient(maximum, first, v, v * 2) * 5": 5 * np.maximum(X, 2 * X) + X,
    "custom_gradient(both, mixed, v)[0]": 3 * X,
    'inline_ptx("mul.f32 $0, $1, $1; mul.f32 $0, $0, $1;", v, model=cube)': 3 * X * X,
    'v + stop_gradient(inline_ptx("mov.f32 $0, $1;", v, model=cube))': 1,
    "stop_gradient((v.bitcast(i32) & -2).bitcast(f32), through=v)": 1,
    "maximum(v, 0)": [0, 0, 0.5, 0.5, 1, 1, 1, 1],
    "max(v, axis=0) + v * 0": [0, 0, 0, 0, 0, 0, 4, 4],
    "relu(v)": X > 0,
    "leaky_relu(v, 0.25)": np.where(X > 0, 1, 0.25),
    "abs(v)": np.sign(X),
    "clamp(v, 0, 1)": (X >= 0) & (X <= 1),
    "where(v > 0, log(v), 0)": [0, 0, 0, 0, 2, 1, 1 / 3, 1 / 3],
}


@pytest.mark.parametrize("value", SLOPE_OF)
def test_slopes(value):
    np.testing.assert_allclose(gradient(f"store(y, {value.replace('; ', ';')})")["x"], SLOPE_OF[value], 1e-6)


@pytest.mark.parametrize(
    ("value", "cancels"),
    [
        ("e / sum(e, axis=1)[:, None]", True),
        ("w - top - log(sum(e, axis=1, keepdims=True))", True),
        ("w + top + log(sum(e, axis=1, keepdims=True))", True),
        ("dot(e, load(x[0 +: 16]).reshape([4, 4])) / sum(e, axis=1)[:, None]", True),
        ("e / sum(e, axis=0)[None, :]", False),
        ("e / (1 + sum(e, axis=1)[:, None])", False),
        ("e / stop_gradient(sum(e, axis=1)[:, None])", False),
        ("w + top + log2(sum(e, axis=1, keepdims=True))", False),
        ("where(w > 0, e, 1) / sum(e, axis=1)[:, None]", False),
    ],
)
def test_a_maximum_has_no_gradient_just_if_it_cancels(value, cancels):
    body = "w = v.reshape([2, 4]); top = max(w, axis=1, keepdims=True); e = exp(w - top); "
    found = planned(body + f"store(y, ({value}).reshape([8]))")
    assert (Strategy.CANCELLATION in found.plan.strategies) == cancels


@pytest.mark.parametrize(
    ("value", "cancels"), [("logsumexp()", True), ("normalize(acc)[0]", True), ("top", False), ("total", False)]
)
def test_each_part_of_an_online_softmax_has_its_gradient(value, cancels):
    body = "state, acc = OnlineSoftmax.start(1), zeros(f32[1, 1]); for at in range(0, 8, 4):; "
    body += "    w = load(x[at +: 4])[None, :]; "
    body += "    p, decay = state.update(w); "
    body += "    acc = acc * decay[:, None] + sum(p * w, axis=1, keepdims=True); "
    found, e = planned(body + f"store(y[0 +: 1], state.{value})"), np.exp(X - X.max())
    p, ties = e / e.sum(), (X.max() == X) / 2
    right = {"logsumexp()": p, "top": ties, "total": e - ties * e.sum()}.get(value, p * (1 + X - p @ X))
    np.testing.assert_allclose(
        found.backward(VALUES | found.forward(VALUES), {"y": np.ones(8, "f4")})["x"], right, 1e-4
    )
    assert (Strategy.CANCELLATION in found.plan.strategies) == cancels


def test_a_stopped_gradient_is_not_computed():
    found = gradient("store(y, stop_gradient(v) * s); store(m, stop_gradient(v))", ("x", "s"))
    assert {name: x.tolist() for name, x in found.items()} == {"s": [X.sum()]}


def test_of_stores_to_one_element_the_kept_one_gets_the_gradient():
    assert gradient("store(y, v * 2); store(y[0 +: 4], v[0 +: 4] * 3)")["x"].tolist() == [3] * 4 + [2] * 4


def test_a_computed_operand_of_a_dot_counts_as_zero_where_it_is_not_finite():
    found = gradient("store(y, dot(v[:, None], (1 / load(x[2 +: 1]))[:, None].stop_gradient()).reshape([8]))")
    assert not found["x"].any()


def test_a_filler_that_overflows_spoils_no_gradient():
    found = gradient("w = load(x[0 +: 16], other=-1e30); store(y[0 +: 16], w * w * s)", ["s"])
    assert found["s"].tolist() == [X @ X]


@pytest.mark.parametrize(
    "line", ["store(y, clamp(v, s.to(i8), 1000))", "require clamp(s, 0, 1) * sign(s) > 0", "w = leaky_relu(v.to(i32))"]
)
def test_what_steers_a_gradient_forbids_nothing(line):
    assert gradient(f"{line}; store(y, v)")["x"].tolist() == [1] * 8


@pytest.mark.parametrize(
    ("body", "line", "what", "advice", "options"),
    [
        ("store(y, v); sync_threads()", 14, "uses `sync_threads`", "torch_op(backward=", {}),
        ("store(y, v); bar = mbarriers(1, count=1); arrive(bar[0])", 14, "uses `mbarriers`", "plainly", {}),
        ("specialize:;     role one(warps=4):;         store(y, load(x))", 13, "roles", "jax.custom_vjp", {}),
        ("store(y, v)", 10, "clusters", "plainly", {"grid": "2, cluster=2"}),
        ("atomic_add(y, v)", 10, "`y` is filled from `s`", "in the kernel's body", {"fill": " = s", "wanted": ["s"]}),
        ('store(y, inline_ptx("mov.f32 $0, $1;", v))', 13, "`inline_ptx` with no model", "custom_gradient", {}),
        ("store(y, (v.bitcast(i32) & -2).bitcast(f32))", 13, "another's bits", "through=", {}),
        ("store(y, v); store(m, v)", 14, "overwrites `m` in place", "write to a result", {}),
        ("store(y, load(m)); store(m, zeros(f32[8]))", 14, "overwrites `m`", "stop_gradient", {"wanted": ["m"]}),
        ("store(y, v * load(m)); store(m, zeros(f32[8]))", 13, "what it read from `m`", "does not write", {}),
        ("store(y, v); store(y, load(y) * v)", 14, "through `y`, which it reads back", "in a variable", {}),
        ("b = shared(f32[8]); store(b, v); store(y, load(b))", 15, "`b`, which it reads back", "in a variable", {}),
        ("atomic_max(y, v)", 13, "`atomic_max` has no derivative", "another kernel", {"fill": " = 0"}),
        ("store(y, v); atomic_add(y, v)", 13, "both stores to `y` and adds", "only `atomic_add`", {}),
        (
            "a = (v[:, None] + zeros(f32[8, 32])).to(f8e4m3); one = full(u8[8, 1], 127); "
            "store(y, sum(dot(a, a.T, a_scale=one, b_scale=one), axis=1))",
            15,
            "block scales",
            "plain `dot`",
            {},
        ),
        (
            "h = load(x[0 +: 256]).reshape([2, 2, 2, 2, 2, 2, 2, 2]); for i in range(s.to(i32)):; "
            "    h = h * h; store(y, h.reshape([32, 8])[0])",
            10,
            "too many axes",
            "reshape",
            {},
        ),
    ],
)
def test_a_refusal_points_at_the_line_and_says_what_to_do(body, line, what, advice, options):
    with pytest.raises(tw.LaunchError, match=r"error\[E0601\]: `k` cannot be differentiated") as caught:
        gradient(body, **options)
    message, _, help = str(caught.value).partition("= help:")
    assert what in message.splitlines()[0] and advice in help
    assert f"{line} | " in message and message.count(" | ") == 2
