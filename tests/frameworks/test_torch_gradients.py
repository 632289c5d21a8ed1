"""What is particular to the generated gradient of a kernel or an expression, in PyTorch."""

import weakref

import fake_cuda
import numpy as np
import pytest
from functions import TRAINED, recurrent, trained

import tilewright as tw
from tilewright.runtime.gradients import Gradient

pytestmark = pytest.mark.usefixtures("unoptimized_native_code")
torch = pytest.importorskip("torch")
close, grad = torch.testing.assert_close, torch.autograd.grad
WAYS = {
    "eager": lambda function: function,
    "static": lambda function: compiled(function, dynamic=False),
    "dynamic": lambda function: compiled(function, dynamic=True),
}
ways = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def leaf(request):
    torch.compiler.reset()
    torch.manual_seed(0)
    return lambda *shape: torch.randn(shape or 8, device=request.param, requires_grad=True)


def compiled(function, **options):
    backend = "inductor" if torch.cuda.is_available() else "aot_eager"
    return torch.compile(function, fullgraph=True, backend=backend, **options)


@ways
def test_several_results_and_a_zero_gradient(way, leaf):
    pair, x, w, unused = trained().pair, leaf(20), leaf(20), leaf(20)
    run = way(lambda x, w, unused, times: pair(x, w, unused, times=times, by=0.5))
    y, z, signs = run(x, w, unused, 3)
    assert not signs.requires_grad
    close(grad((y + z).sum(), (x, w, unused)), (0.5 * w + 3 * x.exp(), 0.5 * x, 0 * x))
    close(grad(run(x, w, unused, 3)[1].sum(), (x, w)), (3 * x.exp(), 0 * x))


@ways
def test_a_tensor_that_is_passed_twice(way, leaf):
    pair, x = trained().pair, leaf()
    y = way(lambda x: pair(x, x)[0] + tw.expr("a * b * by", by=3, a=x, unused=x, b=x))(x)
    close(grad(y.sum(), x)[0], 10 * x)


@ways
def test_a_loop_whose_carry_is_saved(way, leaf):
    kernel, x = trained().recurrent, leaf(5, 8)
    y, _ = way(lambda x: kernel(x))(x)
    close(grad(y.sum(), x), grad(recurrent(torch, x).sum(), x))
    close(torch.func.grad(lambda x: kernel(x)[0].sum())(x.detach()), grad(recurrent(torch, x).sum(), x)[0])


@ways
def test_a_kernel_may_write_beside_its_gradient(way, leaf):
    counted, x, w, calls = trained().counted, leaf(), leaf(), leaf().detach().zero_()
    run = way(lambda x, w, calls: counted(x, w, calls))
    close(grad((run(x, w, calls) + run(x, w, calls)).sum(), (x, w)), (2 * w, 2 * x))
    assert calls.tolist() == [2] * 8 and not calls.requires_grad


def test_func_grad_is_compiled_too(leaf):
    pair, x, w = trained().pair, leaf().detach(), leaf().detach()
    close(compiled(torch.func.grad(lambda x: pair(x, w)[0].sum()))(x), 2 * w)
    close(torch.func.jacrev(lambda x: pair(x, w)[0])(x), torch.diag(2 * w))


def test_an_op_with_no_backward_has_the_generated_one(leaf):
    op, x, w = trained().pair.torch_op(), leaf(), leaf()
    for way in WAYS.values():
        torch.compiler.reset()
        y, z, _ = way(lambda x, w: op(x, w))(x, w)
        close(grad((y + z).sum(), (x, w)), (2 * w + x.exp(), 2 * x))
    assert repr(trained().pair.torch_op()) == repr(op)


def test_only_what_is_read_is_saved_and_only_by_autograd(leaf):
    x, w, saved = 1 * leaf(), leaf().detach(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.data_ptr()) or x.clone(), lambda x: x):
        y = tw.expr("x * w", x=x, w=w)
    assert saved == [w.data_ptr()]
    x, w = weakref.ref(x), weakref.ref(w)
    assert x() is None and w() is None and y.requires_grad


def test_a_kept_tensor_may_not_change(leaf):
    x, w = leaf(), leaf().detach()
    y = trained().pair(x, w)[0]
    w += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_determinism_is_read_in_the_backward_pass(monkeypatch):
    seen, backward = [], Gradient.backward
    monkeypatch.setattr(Gradient, "backward", lambda *arguments: seen.append(arguments[-1]) or backward(*arguments))
    y = tw.expr("x * x", x=torch.ones(8, requires_grad=True)).sum()
    for is_on in (True, False):
        monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda is_on=is_on: is_on)
        y.backward(retain_graph=True)
    assert seen == [True, False]


@pytest.mark.parametrize("name", ["pair", "recurrent", "expr"])
def test_a_second_derivative_is_an_error_and_no_zero(name, leaf):
    function, x, named = {
        "pair": (lambda x: trained().pair(x, x)[0].sum(), leaf(), r"`pair` at .*functions.py:\d+"),
        "recurrent": (lambda x: trained().recurrent(x)[0].sum(), leaf(5, 8), "`recurrent` at"),
        "expr": (lambda x: tw.expr("x * x", x=x).sum(), leaf(), r"x \* x"),
    }[name]
    (first,) = grad(function(x), x, create_graph=True)
    with pytest.raises(tw.LaunchError, match=f"{named}.*differentiated twice"):
        grad((first + x).sum(), x)
    with pytest.raises(tw.LaunchError, match="differentiated twice"):
        torch.func.grad(lambda x: (torch.func.grad(function)(x) + x).sum())(x.detach())
    with pytest.raises(tw.LaunchError, match="differentiated twice"):
        grad((torch.func.grad(function)(x) + x).sum(), x)
    with pytest.raises(tw.LaunchError, match="forward-mode"):
        torch.func.hessian(function)(x.detach())
    with pytest.raises(tw.LaunchError, match="forward-mode"), torch.autograd.forward_ad.dual_level():
        function(torch.autograd.forward_ad.make_dual(x, torch.ones_like(x)))


@pytest.mark.parametrize(
    "way", [lambda f: f, lambda f: torch.compile(f, fullgraph=True, backend="aot_eager")], ids=["eager", "traced"]
)
def test_writes_that_would_spoil_a_gradient_are_refused(way):
    m, x, w = trained(), torch.ones(8, requires_grad=True), torch.ones(8)
    for call, words in [
        (lambda: m.pair(x, w, y=torch.ones(8)), "`y` is a result buffer"),
        (lambda: m.counted(x, w, 1 * x), "`calls` needs a gradient"),
        (lambda: m.counted(x, w, w), "`calls`.* memory (as|with) `w`"),
        (lambda: m.opaque(x, w), "sync_threads"),
    ]:
        with pytest.raises(Exception, match=words):
            way(call)().sum().backward()


@ways
def test_what_the_gradient_does_not_read_may_be_changed(way, leaf):
    x = leaf(20)
    close(grad(way(lambda x: tw.expr("x * 2", x=x).relu_())(x).sum(), x)[0], 2.0 * (x > 0))


def test_a_scalar_is_saved_by_value(leaf):
    x, by = leaf(), np.array(2.0)
    y = trained().pair(x, x, by=by)[0]
    by[...] = 5
    close(grad(y.sum(), x)[0], 4 * x)


def test_a_sparse_or_lazily_negated_gradient_is_taken(leaf):
    x, ones = leaf(), torch.ones_like(leaf())
    for seed, sign in ((ones.to_sparse(), 1), (torch._neg_view(ones), -1)):
        close(grad(tw.expr("x * x", x=x), x, seed)[0], sign * 2 * x)


def test_atomics_give_the_same_bits_when_asked_to(leaf):
    source = "kernel k(x: &f32[2], w: &f32[N]) -> (y: f32[N]):\n    launch grid=N\n    at = program_id(0)\n"
    kernel, x = tw.compile(source + "    store(y[at], load(x[at * at % 2]) * load(w[at]))").k, leaf(2)
    w = (3 * leaf(4000).detach()).exp()
    torch.use_deterministic_algorithms(True)
    try:
        forwards, backwards = (grad(kernel(x, each).sum(), x)[0] for each in (w, w.flip(0)))
    finally:
        torch.use_deterministic_algorithms(False)
    assert forwards.tolist() == backwards.flip(0).tolist()


def test_a_forward_pass_that_saves_keeps_the_kernels_names_and_errors():
    kernel = tw.compile("""
kernel saving(a: &f32[16, K], acc_final: &f32[1] | None = None) -> (c: f32[16, 16]):
    require K % 16 == 0
    acc = zeros(f32[16, 16])
    for k in range(0, K, 16):
        acc = dot(load(a[:, k +: 16]), load(a[:, k +: 16]).T, acc)
    store(c, sin(acc))
""").saving
    a = torch.randn(16, 32).mul(0.2).requires_grad_()
    close(grad(kernel(a).sum(), a), grad((a @ a.T).sin().sum(), a), atol=1e-4, rtol=1e-4)
    with pytest.raises(tw.LaunchError, match="`saving` requires `K % 16 == 0`"):
        kernel(a[:, :8])


def test_mistakes_are_named():
    m, x = trained(), torch.ones(8, requires_grad=True)
    with pytest.raises(tw.LaunchError, match="`w` must be a PyTorch tensor"):
        m.pair(x, x.detach().numpy())
    with pytest.raises(tw.LaunchError, match="`w` is missing"):
        m.pair(x)
    with pytest.raises(tw.LaunchError, match="`x` has `requires_grad`.*only a plain call"):
        m.pair.simulate(x, x)
    tw.expr("x * by", x=x, by=1)
    with pytest.raises(tw.LaunchError, match="`by` is .*does not fit"):
        tw.expr("x * by", x=x, by=2**70)


def test_repeated_launches_follow_autograd(monkeypatch):
    fake_cuda.install_torch(monkeypatch, fake := fake_cuda.install(monkeypatch), torch)
    pair, x, w = tw.compile(TRAINED).pair, torch.ones(8, requires_grad=True), torch.ones(8)
    for by in (1.0, 2.0, 3.0):
        assert grad(pair(x, w, by=by)[0].sum(), x)[0].tolist() == [by] * 8
        with torch.no_grad():
            assert not pair(x, w, by=by)[0].requires_grad
    assert len(fake.launches) == 9
