"""Kernels as custom ops of PyTorch."""

import runpy
from functools import partial

import pytest
from kernel_texts import kernel_of, kernels

import tilewright as tw

torch = pytest.importorskip("torch")
SHAPES = """
const PAD = 2

kernel shapes[OUT: dtype = f16, STEP: int = 4, BLOCK: int = next_pow2(N)](x: &f32[B + 1, N], extra: i64 = 1) -> (
    a: OUT[B, cdiv(N, STEP) + PAD] = 1, b: i32[minimum(N, 100) + extra, P] = 2
):
    launch grid=1

kernel padded[BLOCK: int = next_pow2(N)](x: &f32[N // 2], low: f32 = -inf) -> (y: f32[BLOCK] = low):
    launch grid=1
"""


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    torch.compiler.reset()
    return request.param


def softmax_backward(grad, y, x):
    return y * (grad - (grad * y).sum(1, keepdim=True))


def compiled(function, graphs):
    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    return torch.compile(function, fullgraph=True, dynamic=True, backend=backend)


def test_one_trace_serves_every_size_forward_and_backward(device):
    op, graphs = kernel_of("softmax").torch_op("tests::softmax", backward=softmax_backward), []
    loss = compiled(lambda x: op(x).square().sum(), graphs)
    for shape in ((3, 10), (5, 40)):
        x = torch.randn(shape, device=device, requires_grad=True)
        wanted = torch.autograd.grad(x.softmax(1).square().sum(), x)
        torch.testing.assert_close(torch.autograd.grad(loss(x), x), wanted)
    assert len(graphs) == 1
    torch.testing.assert_close(torch.ops.tests.softmax(x), x.softmax(1))
    assert set(torch.library.opcheck(op, (x,)).values()) == {"SUCCESS"}


@pytest.mark.gpu
def test_it_runs_between_the_kernels_of_inductor():
    op, increment = kernel_of("softmax").torch_op(backward=softmax_backward), kernels().increment.torch_op()

    @torch.compile(fullgraph=True)
    def step(x, count):
        increment(count)
        return op(2 * x).square().sum()

    x, count = torch.randn(8, 100, device="cuda", requires_grad=True), torch.zeros(2, 3, device="cuda")
    wanted = torch.autograd.grad((2 * x).softmax(1).square().sum(), x)
    torch.testing.assert_close(torch.autograd.grad(step(x, count), x), wanted)
    assert count.tolist() == [[1] * 3] * 2


def test_a_mutation_survives_tracing(device):
    op, x = kernels().increment.torch_op(), torch.zeros(3, 4, device=device)

    def twice(x):
        op(x)
        op(x)
        return x + 1

    assert compiled(twice, [])(x).unique().tolist() == [3] and x.unique().tolist() == [2]
    assert set(torch.library.opcheck(op, (x,)).values()) == {"SUCCESS"}


def test_a_write_to_a_tensor_with_a_history_is_never_differentiated_as_if_it_had_not_happened(device):
    op, leaf = kernels().increment.torch_op(), torch.ones(3, 4, device=device, requires_grad=True)
    for part in (lambda x: x, lambda x: x[1:]):
        op(part(x := leaf * 1))
        assert x[2].tolist() == [2] * 4
        with pytest.raises(tw.LaunchError, match="`x`, which `increment` wrote in place"):
            x.sum().backward()
    with pytest.raises(RuntimeError, match="leaf"):
        op(leaf)
    loss = leaf.square().sum()
    with torch.no_grad():
        op(leaf)
    assert leaf.unique().tolist() == [2]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_compiled_write_to_a_tensor_with_a_history_is_refused_only_by_a_backward_that_runs(device):
    op, leaf = kernels().increment.torch_op(), torch.ones(3, 4, device=device, requires_grad=True)

    def step(leaf):
        op(x := leaf * 1)
        return x * 3

    y = compiled(step, [])(leaf)
    assert y.tolist() == [[6] * 4] * 3
    with pytest.raises(tw.LaunchError, match="`x`, which `increment` wrote in place"):
        y.sum().backward()


def test_defaults_and_optional_tensors_reach_the_backward(device):
    op = kernels().scale.torch_op(backward=lambda grad, y, x, by, bias: (grad * by, grad))
    x, bias = (torch.ones(4, device=device, requires_grad=True) for _ in range(2))
    op(x).sum().backward()
    op(x, 3.0, bias=bias).sum().backward()
    assert x.grad.tolist() == [5] * 4 and bias.grad.tolist() == [1] * 4


def test_shapes_stay_symbolic_through_arithmetic(device):
    op, graphs = tw.compile(SHAPES).shapes.torch_op(OUT=torch.bfloat16), []
    run = compiled(lambda x: [torch.ones_like(y) for y in op(x, 3, P=x.shape[0])], graphs)
    for rows, columns in ((4, 9), (6, 30)):
        a, b = run(x := torch.zeros(rows, columns, device=device))
        assert (a.dtype, a.shape, b.shape) == (torch.bfloat16, (rows - 1, -(-columns // 4) + 2), (columns + 3, rows))
    assert len(graphs) == 1
    assert torch.library.opcheck(op, (x,), {"P": 2}, test_utils="test_faketensor") == {"test_faketensor": "SUCCESS"}


def test_a_shape_that_needs_the_size_itself_is_traced_for_each(device):
    op = tw.compile(SHAPES).padded.torch_op()
    run = compiled(lambda x: torch.ones_like(op(x)), [])
    assert [len(run(torch.zeros(n, device=device))) for n in (3, 20)] == [8, 64]
    assert op(torch.zeros(1, device=device)).tolist() == [-torch.inf] * 2


SAME = "kernel same(x: &f32[4]) -> (y: f32[4]):\n    launch grid=1\n    store(y, load(x))\n"


def slope_of(op):
    return torch.autograd.grad(op(x := torch.ones(4, requires_grad=True)).sum(), x)[0][0].item()


class Scaling:
    def __init__(self, by):
        self.by = by

    def backward(self, grad, y, x):
        return self.by * grad


@pytest.mark.parametrize(
    "backward_for",
    [
        lambda by: lambda grad, y, x: by * grad,
        lambda by: partial(Scaling.backward, Scaling(by)),
        lambda by: Scaling(by).backward,
    ],
    ids=["closure", "partial", "method"],
)
def test_ops_of_one_kernel_keep_their_own_gradients(backward_for):
    same, backwards = tw.compile(SAME).same, [backward_for(by) for by in (2, 3)]
    ops = [same.torch_op(backward=backward) for backward in backwards]
    assert [slope_of(op) for op in ops] == [2, 3]
    assert repr(same.torch_op(backward=backwards[1])) == repr(ops[1])


def test_an_op_keeps_a_gradient_that_was_registered_later():
    same, ops = tw.compile(SAME.replace("same", "later")).later, []
    for by in (2, 3):
        ops.append(same.torch_op())
        ops[-1].register_autograd(lambda ctx, grad, by=by: by * grad)
    assert [slope_of(op) for op in ops] == [2, 3]


def test_an_edit_of_the_backward_changes_the_name_that_caches_know(tmp_path, monkeypatch):
    names = []
    for at, (captured, written) in enumerate([(2, 1), (2, 5), (3, 1), (2, 1)]):
        monkeypatch.setattr("tilewright.runtime.frameworks.torch_op_names.OPS", {})  # as in a new process
        (file := tmp_path / f"{at}.py").write_text(f"BY = {captured}\nbackward = lambda g, y, x: g * BY * {written}")
        names.append(repr(tw.compile(SAME).same.torch_op(backward=runpy.run_path(str(file))["backward"])))
    assert len(set(names)) == 3 and names[0] == names[3]


def test_the_name_in_a_program_that_a_release_exported_is_still_registered():
    for by in (2, 3):
        tw.compile(SAME).same.torch_op(backward=partial(Scaling.backward, Scaling(by)))
    assert slope_of(torch.ops.tilewright.same_81bb4e08cd9d) == 3


def test_a_line_that_runs_again_makes_no_more_ops():
    assert len({repr(tw.compile(SAME).same.torch_op(backward=lambda grad, y, x: grad)) for _ in range(3)}) == 1


def test_mistakes_are_named():
    m = kernels()
    with pytest.raises(tw.Error, match="my_project::scale"):
        m.scale.torch_op("scale")
    with pytest.raises(tw.LaunchError, match="no compile-time parameter `U`"):
        m.scale.torch_op(U="f16")
    with pytest.raises(tw.Error, match="it writes to `x`"):
        m.increment.torch_op(backward=softmax_backward)
    with pytest.raises(tw.LaunchError, match="each of `x`, `bias`, and returned 1"):
        m.scale.torch_op(backward=lambda grad, *rest: grad)(torch.ones(4, requires_grad=True)).sum().backward()
    with pytest.raises(tw.LaunchError, match="`x` must be .* with 1 dimension"):
        m.scale.torch_op()(torch.ones(4, 4, device="meta"))


@pytest.mark.parametrize("backward", [None, lambda grad, y, x, by: grad * by])
def test_a_forward_mode_derivative_is_an_error_and_no_zero(backward, device):
    op, x = kernels().scale.torch_op(backward=backward), torch.ones(8, device=device)
    with pytest.raises(tw.LaunchError, match="forward-mode"):
        torch.func.jvp(lambda x: op(x, 3.0), (x,), (x,))
    with pytest.raises(tw.LaunchError, match="forward-mode"):
        torch.func.jacfwd(lambda x: op(x, 3.0))(x)
    with pytest.raises(tw.LaunchError, match="forward-mode"), torch.autograd.forward_ad.dual_level():
        op(torch.autograd.forward_ad.make_dual(x, x), 3.0)
    assert torch.func.jvp(lambda w: w * op(x, 3.0), (x,), (x,))[1].tolist() == [3] * 8


def test_an_op_with_no_float_result_has_no_derivative_to_lose():
    source = "kernel ones(x: &f32[N]) -> (y: i32[keys] = 1):\n    launch grid=1\n"
    op, x = tw.compile(source).ones.torch_op(), torch.ones(3)
    assert torch.func.jvp(lambda x: x * op(x, keys=3), (x,), (2 * x,))[1].tolist() == [2] * 3


def test_an_op_of_pytorchs_may_take_the_name():
    kernels().scale.torch_op("tests::taken")
    other = torch.library.custom_op("tests::taken", torch.neg, mutates_args=(), schema="(Tensor x) -> Tensor")
    assert other(torch.ones(2)).tolist() == [-1, -1]
