"""The cells of the table in docs/models.md for JAX, and what else is particular to it."""

import os
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import skips
from functions import FUNCTIONS, module

import tilewright as tw
from tilewright import library

pytestmark = pytest.mark.usefixtures("unoptimized_native_code")
jax = pytest.importorskip("jax")
jnp = jax.numpy
each = pytest.mark.parametrize("name", FUNCTIONS)


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)], autouse=True)
def device(request):
    if request.param == "gpu" and jax.default_backend() != "gpu":
        pytest.skip(skips.NO_JAX_FOR_GPU)
    with jax.default_device(found := jax.devices(request.param)[0]), jax.default_matmul_precision("highest"):
        yield found


def arrays(name, seed=0):
    function = FUNCTIONS[name]
    return [jnp.asarray(x, function.dtype if x.dtype.kind == "f" else x.dtype) for x in function.arrays(7, seed)]


def formula(name):
    return lambda *x: FUNCTIONS[name].formula(jnp, *(y.astype("float32") if y.dtype.kind == "f" else y for y in x))


def close(name, found, wanted):
    for x, y in zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True):
        assert isinstance(x, jax.Array) and x.shape == y.shape
        np.testing.assert_allclose(x.astype("float32"), y.astype("float32"), **FUNCTIONS[name].tolerance)


@each
def test_eager_and_jit(name):
    jitted = jax.jit(FUNCTIONS[name].ours)
    for seed in range(2):
        wanted = jax.jit(formula(name))(*(inputs := arrays(name, seed)))
        close(name, [FUNCTIONS[name].ours(*inputs), jitted(*inputs)], [wanted, wanted])


@each
@pytest.mark.parametrize("mapped", ["first", "all"])
def test_vmap(name, mapped):
    both = [arrays(name, seed) for seed in range(3)]
    axes = tuple(x.ndim if mapped == "all" or not at else None for at, x in enumerate(both[0]))
    inputs = [x[0] if axis is None else jnp.stack(x, axis) for x, axis in zip(zip(*both), axes)]
    close(name, jax.vmap(FUNCTIONS[name].ours, axes)(*inputs), jax.jit(jax.vmap(formula(name), axes))(*inputs))


@pytest.mark.parametrize(
    ("name", "count"), [("matmul", 1), ("softmax", 1), ("rms_norm", 1), ("layer_norm", 1), ("attention", 3)]
)
def test_vmap_makes_no_loop(name, count):
    inputs = arrays(name)
    mapped = jax.jit(jax.vmap(lambda *x: FUNCTIONS[name].ours(*x, *inputs[count:])))
    text = mapped.lower(*(jnp.stack([x] * 3) for x in inputs[:count])).as_text()
    assert text.count("tilewright_launch") == 1 and "stablehlo.while" not in text


@each
def test_grad(name):
    inputs = arrays(name)
    floats = tuple(at for at, x in enumerate(inputs) if x.dtype.kind == "f")

    def gradient(function, chosen):
        return jax.grad(lambda *x: jnp.sin(function(*x).astype("float32")).sum(), chosen)

    def for_each_sample(function):
        return jax.jit(jax.vmap(lambda x: gradient(function, floats)(x, *inputs[1:])))(
            jnp.stack([inputs[0], -inputs[0]])
        )

    wanted = for_each_sample(formula(name))
    close(name, for_each_sample(FUNCTIONS[name].ours), wanted)
    close(name, gradient(FUNCTIONS[name].ours, floats[-1])(*inputs), wanted[-1][0])


@pytest.mark.parametrize("name", ["matmul", "rms_norm", "attention"])
def test_gradients_for_other_arguments_do_not_mix(name):
    inputs, jitted = arrays(name), jax.jit(FUNCTIONS[name].ours)
    wanted = jax.grad(lambda *x: jnp.sin(formula(name)(*x)).sum(), (0, 1))(*inputs)
    for chosen in ((0, 1), (1,), (0, 1), (0,), (1,)):
        found = jax.grad(lambda *x: jnp.sin(jitted(*x).astype("float32")).sum(), chosen)(*inputs)
        close(name, found, [wanted[at] for at in chosen])


def test_a_constant_of_attention_has_no_gradient_and_a_norm_no_second_one():
    q, x = arrays("attention")[1], arrays("softmax")[0]
    with pytest.raises(tw.LaunchError, match="no gradient for `alibi`"):
        jax.grad(lambda slopes: library.attention(q, q, q, alibi=slopes).astype("float32").sum())(jnp.ones(2))
    with pytest.raises(tw.LaunchError, match="differentiated twice"):
        jax.grad(lambda x: jax.grad(lambda x: library.rms_norm(x).sum())(x).sum())(x)


def test_scalars_may_change_or_be_traced():
    x, scale = jnp.arange(300.0), module().scale
    for by in range(7):
        assert (scale(x, by) == by * x).all() and (jax.jit(lambda by: scale(x, by))(by) == by * x).all()
    q, drop = arrays("attention")[1], lambda q, seed: library.attention(q, q, q, dropout=0.5, seed=seed)
    assert (jax.jit(drop)(q, 3) == drop(q, 3)).all() and (jax.jit(drop)(q, 4) != drop(q, 3)).any()
    with pytest.raises(tw.LaunchError, match="`start` is JAX's.*pass a Python number"):
        jax.jit(lambda start: module().total(x.astype("int32"), start))(3)
    with pytest.raises(tw.LaunchError, match="`scale` decides"):
        jax.jit(lambda scale: library.attention(q, q, q, scale=scale))(0.5)


def test_scalars_that_print_alike_do_not_mix():
    x, scale = jnp.full((1, 8), 1e-3), module().scale
    for function in (lambda x, by: scale(x[0], by), lambda x, eps: library.rms_norm(x, eps=eps)):
        with np.printoptions(precision=3, suppress=True):
            jitted = {n: jax.jit(partial(lambda f, n, x: f(x, n), function, np.array(n))) for n in (1e-4, 1e-5)}
            for number in (1e-4, 1e-5, 1e-4):
                np.testing.assert_allclose(jitted[number](x), function(x, number), rtol=1e-6)


def test_an_eager_scalar_may_be_jaxs_and_may_not_be_a_list():
    x, scale = jnp.arange(300.0), module().scale
    assert (scale(x, jnp.float32(3)) == 3 * x).all()
    np.testing.assert_allclose(library.rms_norm(x, eps=jnp.float32(9)), library.rms_norm(x, eps=9.0), rtol=1e-6)
    with pytest.raises(tw.LaunchError, match="`by` is a scalar"):
        jax.jit(lambda x: scale(x, [1]))(x)


def test_an_array_keeps_its_64_bits_in_an_eager_call():
    with jax.enable_x64(True):
        wide, targets, seed = jnp.asarray([2**40, 3]), jnp.asarray([1, 0]), jnp.asarray(2**40)
    q, drop = arrays("attention")[1], lambda q, seed: library.attention(q, q, q, dropout=0.5, seed=seed)
    assert (drop(q, seed) == drop(q, 2**40)).all() and module().scale(jnp.ones(4), seed)[0] == 2.0**40
    with pytest.raises(tw.LaunchError, match="`seed` has 64 bits"):
        jax.jit(lambda q: drop(q, seed))(q)
    assert tw.expr("(v >> 20).to(i32)", v=wide).tolist() == [2**20, 0]
    np.testing.assert_allclose(library.cross_entropy(jnp.zeros((2, 4)), targets), np.log(4), rtol=1e-5)


def test_results_are_filled_on_every_run_of_a_loop():
    def step(carry, x):
        total, ones = module().total(x, 5)
        return carry + total[0], ones

    total, ones = jax.lax.scan(step, 0, jnp.ones((3, 200), "int32"))
    assert total == 3 * 205 and ones.dtype == jnp.bfloat16 and (ones == 1).all()


def test_only_a_reference_is_written():
    increment, x = module().increment, jnp.zeros((2, 3))
    increment(counts := jax.new_ref(x))
    jax.jit(lambda: increment(counts))()
    assert (counts[...] == 2).all() and (x == 0).all()
    with pytest.raises(tw.LaunchError, match="`x` is written by the kernel, and a JAX array is immutable"):
        jax.jit(lambda x: increment(x))(x)
    with pytest.raises(tw.LaunchError, match="are one reference"):
        tw.compile("kernel k(a: &mut f32[M, N], b: &mut f32[M, N]):\n    pass").k(counts, counts)


def test_pages_are_references():
    new, paging = jnp.ones((1, 1, 1, 32), "float16"), {"lengths": jnp.int32([1]), "block_table": jnp.int32([[1]])}
    keys, values = (jax.new_ref(jnp.zeros((2, 1, 4, 32), "float16")) for _ in range(2))

    @jax.jit
    def step(new):
        library.append_kv(new, 2 * new, keys, values, **paging)
        return library.attention(new, keys, values, **paging)

    assert (step(new) == 2).all() and keys[...].sum() == 32


def test_a_result_of_64_bits_needs_them():
    with pytest.raises(tw.LaunchError, match="jax_enable_x64"):
        jax.jit(library.sum)(jnp.ones(5, "int32"))
    with jax.enable_x64(True):
        assert jax.jit(library.sum)(jnp.ones(5, "int32")) == 5


def test_a_program_is_not_reused_for_other_widths_or_shapes():
    (logits, targets), scale = arrays("cross_entropy"), module().scale
    wide, wanted = np.asarray(targets, np.int64), formula("cross_entropy")(logits, targets)
    for has_64_bits in (False, True, False):
        with jax.enable_x64(has_64_bits):
            close("cross_entropy", jax.jit(lambda x: library.cross_entropy(x, wide))(logits), wanted)
    jax.jit(lambda x, by: scale(x, by))(logits[0], logits[0, 0])
    with pytest.raises(tw.LaunchError, match="`by` is a scalar"):
        jax.jit(lambda x, by: scale(x, by))(logits[0], logits[0])


def test_a_trace_may_close_over_all_the_arrays():
    w = jnp.eye(4)
    assert (jax.jit(lambda x: x + library.matmul(w, w, out_dtype=jnp.bfloat16))(w) == 2 * w).all()


def test_a_failed_assertion_reaches_the_caller():
    text = "kernel k(x: &f32[1]) -> (y: f32[1] = 0):\n    assert load(x[0]) >= 0, 'negative input'"
    with pytest.warns() if jnp.ones(1).device.platform == "cpu" else np.errstate():
        with pytest.raises(jax.errors.JaxRuntimeError, match="negative input"):
            jax.jit(kernel := tw.compile(text).k)(-jnp.ones(1)).block_until_ready()
        with pytest.raises(tw.Error, match="negative input"):
            kernel(-jnp.ones(1))


def test_shards_and_an_exit_with_work_in_flight(device):
    code = """
import jax, numpy as np
from jax.sharding import PartitionSpec as P
from tilewright import library
mesh = jax.sharding.Mesh(jax.devices("cpu"), ["rows"])
x, w = jax.random.normal(jax.random.key(0), (8, 50)), jax.numpy.linspace(1, 2, 50)
loss = lambda norm: jax.jit(jax.grad(lambda w: (norm(x, w) ** 3).sum()))
sharded = jax.shard_map(lambda x, w: library.rms_norm(x, w), mesh=mesh, in_specs=(P("rows"), P()), out_specs=P("rows"))
np.testing.assert_allclose(loss(sharded)(w), loss(library.rms_norm)(w), 1e-4, 1e-4)
from functions import softmax_kernel
total = lambda x: jax.lax.psum(softmax_kernel(x), "rows")
both = jax.shard_map(total, mesh=mesh, in_specs=P("rows"), out_specs=P())(x)
np.testing.assert_allclose(both, jax.nn.softmax(x).reshape(2, 4, 50).sum(0), 1e-4)
from tilewright import expr
scaled = lambda x, w: expr("x * w[None, :]", x=x, w=w)
sharded = jax.shard_map(scaled, mesh=mesh, in_specs=(P("rows"), P()), out_specs=P("rows"))
np.testing.assert_allclose(loss(sharded)(w), loss(lambda x, w: x * w)(w), 1e-4, 1e-4)
jax.jit(lambda x: library.softmax(jax.lax.fori_loop(0, 40, lambda _, x: x @ x, x)))(np.zeros((1000, 1000)))
"""
    environment = os.environ | {
        "JAX_NUM_CPU_DEVICES": "2",
        "JAX_PLATFORMS": "cpu",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=environment, timeout=120)
    assert done.returncode == 0, done.stderr
