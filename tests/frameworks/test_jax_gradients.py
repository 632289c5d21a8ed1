"""What is particular to the generated gradient of a kernel or an expression, in JAX."""

from functools import partial

import numpy as np
import pytest
from functions import recurrent, trained
from test_in_jax import device  # noqa: F401

import tilewright as tw

pytestmark = pytest.mark.usefixtures("unoptimized_native_code")
jax = pytest.importorskip("jax")
jnp, close = jax.numpy, partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5)
X, W = np.linspace(-1, 1, 8, dtype="f4"), np.linspace(1, 2, 8, dtype="f4")


def test_several_results_a_scalar_and_a_zero_gradient():
    def loss(x, w, unused, by, times):
        y, z, signs = trained().pair(x, w, unused, by, times)
        return (y + z + signs).sum()

    jitted, wanted = jax.jit(loss), [0.5 * W + 3 * np.exp(X), 0.5 * X, 0 * X, (X * W).sum()]
    for chosen in ((0, 1, 2, 3), (1,), (0, 1, 2, 3), (2,)):
        for at, found in zip(chosen, jax.grad(jitted, chosen)(X, W, X, 0.5, 3)):
            close(found, wanted[at])
    close(jax.vjp(lambda x: trained().pair(x, x)[0], X)[1](W)[0], 4 * X * W)
    close(jax.grad(lambda by: tw.expr("sum(w * by)", w=W, by=by))(2.0), W.sum())
    close(jax.grad(lambda w, by: tw.expr("sum(w * by)", w=w, by=by), (0, 1))(W, 2.0)[1], W.sum())


def test_a_loop_whose_carry_is_saved():
    def gradient(function):
        step = jax.checkpoint(lambda total, x: (total + jax.vmap(function)(x).sum(), None))
        return jax.grad(lambda x: jax.lax.scan(step, 0.0, x)[0])(jnp.sin(jnp.arange(160.0)).reshape(2, 2, 5, 8))

    close(gradient(lambda x: trained().recurrent(x)[0]), gradient(partial(recurrent, jnp)))


def test_a_loop_whose_length_is_traced():
    source = "kernel k(x: &f32[8], n: i32) -> (y: f32[8]):\n    h = load(x)\n    for i in range(n):\n"
    kernel = tw.compile(source + "        h = h * h\n    store(y, h)").k
    close(jax.jit(jax.grad(lambda x, n: kernel(x, n).sum()))(X, 2), 4 * X**3)


def test_a_kernel_may_write_beside_its_gradient():
    calls = jax.new_ref(jnp.zeros(8))
    close(jax.grad(lambda x: trained().counted(x, W, calls).sum())(X), W)
    assert calls[...].tolist() == [1] * 8


def test_what_has_no_gradient_is_refused():
    m, total = trained(), jax.new_ref(X)
    with pytest.raises(tw.LaunchError, match="`y` is a result buffer"):
        jax.grad(lambda x: m.pair(x, W, y=jax.new_ref(X))[1].sum())(X)
    with pytest.raises(tw.LaunchError, match="`calls` needs a gradient"):
        jax.grad(lambda x: m.counted(x, W, jax.new_ref(x)).sum())(X)
    with pytest.raises(tw.LaunchError, match="sync_threads"):
        jax.grad(lambda x: m.opaque(x, total).sum())(X)
    with pytest.raises(TypeError, match="forward-mode"):
        jax.jvp(lambda x: m.pair(x, W)[0], (X,), (X,))


def test_a_second_derivative_is_an_error_and_no_zero():
    def loss(x, by=1.0):
        return by * trained().pair(x, x)[0].sum()

    for second in (jax.hessian(loss), jax.grad(lambda x: (jax.jit(jax.grad(loss))(x) + x).sum())):
        with pytest.raises(tw.LaunchError, match=r"`pair` at .*functions.py:\d+.*differentiated twice"):
            second(X)
    with pytest.raises(tw.LaunchError, match="differentiated twice"):
        jax.grad(lambda by: jax.grad(loss)(X, by).sum())(1.0)
    with pytest.raises(tw.LaunchError, match=r"(?s)differentiated twice.*x \* x"):
        jax.hessian(lambda x: tw.expr("x * x", x=x).sum())(X)
