"""What is particular to one function or one kind of call, under PyTorch's autograd and traces."""

import subprocess
import sys

import numpy as np
import pytest
from functions import module

import tilewright as tw
from tilewright import library
from tilewright.library.attentions import Decode, PlainBackward
from tilewright.library.attentions.keywords import OPTION_KINDS
from tilewright.library.common.kinds import choice_of
from tilewright.library.tiling import Pair

pytestmark = pytest.mark.usefixtures("unoptimized_native_code")
torch = pytest.importorskip("torch")
F = torch.nn.functional
ACTIVATIONS = {None: lambda z: z, "relu": F.relu, "gelu": F.gelu, "silu": F.silu}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    torch.compiler.reset()
    torch.manual_seed(0)
    return request.param


def compiled(function, device, **options):
    return torch.compile(function, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager", **options)


def check_gradients(ours, theirs, *inputs, tolerance=1e-4):
    mine, wide = [x.requires_grad_() for x in inputs], [x.detach().double().requires_grad_() for x in inputs]
    found, wanted = ours(*mine), theirs(*wide)
    grad = torch.randn_like(found)
    found, wanted = torch.autograd.grad(found, mine, grad), torch.autograd.grad(wanted, wide, grad.double())
    for x, y, own in zip(found, wanted, mine):
        assert x.shape == y.shape and x.dtype == own.dtype and (x - y).norm() <= tolerance * y.norm()
    return found


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((9,), (9,)),
        ((9,), (2, 9, 5)),
        ((2, 3, 9), (9,)),
        ((3, 9), (2, 9, 5)),
        ((2, 1, 3, 9), (4, 9, 5)),
        ((0, 9), (9, 5)),
        ((3, 0), (0, 5)),
        ((1, 3, 9), (1, 9, 5)),
    ],
    ids=str,
)
def test_the_gradients_of_vectors_and_broadcast_batches(left, right, device):
    a, b = torch.randn(left, device=device), torch.randn(right, device=device)
    bias = torch.randn(right[-1] if right[1:] else 1, device=device)
    check_gradients(
        lambda a, b, bias: library.matmul(a, b, bias=bias, activation="silu"),
        lambda a, b, bias: F.silu(a @ b + (bias if right[1:] else bias[0])),
        a,
        b,
        bias,
    )
    check_gradients(library.matmul, torch.matmul, a, b)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("result", ["bf16", "f32"])
def test_the_gradients_of_a_linear_layer_in_16_bits(activation, result, device):
    x, w = (torch.randn(shape, device=device).bfloat16() for shape in ((3, 100, 64), (136, 64)))
    found = check_gradients(
        lambda x, w, b: library.matmul(x, w.T, bias=b, activation=activation, out_dtype=result, scale_b=0.125),
        lambda x, w, b: ACTIVATIONS[activation](0.125 * x @ w.T + b),
        x,
        w,
        torch.randn(136, device=device),
        tolerance=2**-7,
    )
    assert found[1].is_contiguous()


@pytest.mark.parametrize("is_transposed", [False, True])
def test_the_gradients_of_groups_ignore_the_rows_outside_them(is_transposed, device):
    a, b = (torch.randn(shape, device=device).bfloat16() for shape in ((300, 64), (3, 64, 136)))
    a[:10], a[290:], starts = torch.nan, torch.inf, [10, 170, 170, 290]
    check_gradients(
        lambda a, b: library.grouped_matmul(a, b, torch.tensor(starts, device=device))[10:290],
        lambda a, b: torch.cat([a[start:end] @ w for w, start, end in zip(b, starts, starts[1:])]),
        a,
        b.mT.contiguous().mT if is_transposed else b,
        tolerance=2**-7,
    )


def test_the_gradient_of_a_wide_softmax(device):
    check_gradients(library.softmax, lambda x: x.softmax(-1), 3 * torch.randn(3, 40001, device=device))


def test_a_batch_of_gradients(device):
    x, jacobian = torch.randn(5, device=device), torch.autograd.functional.jacobian
    torch.testing.assert_close(jacobian(library.softmax, x, vectorize=True), jacobian(lambda x: x.softmax(0), x))


def test_a_vectorized_jacobian_of_sum(device):
    x = torch.randn(3, 2, device=device)
    assert torch.equal(torch.autograd.functional.jacobian(library.sum, x, vectorize=True), torch.ones_like(x))


def test_the_slope_of_gelu_tanh_far_out(device):
    x = torch.tensor([[1e30], [-1e30], [torch.nan]], device=device, requires_grad=True)
    library.matmul(x, torch.ones(1, 1, device=device), activation="gelu_tanh").sum().backward()
    assert x.grad[:2, 0].tolist() == [1, 0] and x.grad[2].isnan()


def test_a_frozen_weight_keeps_no_activation(device):
    x, w, saved = torch.randn(4, 8, device=device, requires_grad=True), torch.randn(8, 5, device=device), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape) or x, lambda x: x):
        library.matmul(x, w)
    assert saved == [w.shape]


def test_a_second_derivative_is_right_or_refused(device):
    x, w = (torch.randn(8, 8, device=device, requires_grad=True) for _ in range(2))

    def penalty(function):
        return torch.autograd.grad(torch.autograd.grad(function(x, w).sum(), x, create_graph=True)[0].square().sum(), w)

    torch.testing.assert_close(penalty(library.matmul), penalty(torch.matmul))
    with pytest.raises(tw.LaunchError, match="differentiated twice"):
        penalty(lambda x, w: library.rms_norm(x, w[0]) + x @ w)


def test_what_has_no_gradient_is_refused(device):
    x, scale = torch.ones(8, 8, device=device, requires_grad=True), torch.ones(1, device=device)
    with pytest.raises(tw.LaunchError, match="no arrays of scales"):
        library.matmul(x, x, scale_a=scale)
    with pytest.raises(tw.LaunchError, match="`out` is written in place"):
        library.softmax(x, out=torch.empty_like(x))


def test_autocast_keeps_a_backward_call_with_its_forward_one_and_leaves_pages_alone(device):
    q, one = torch.randn(1, 1, 4, 32, device=device).half(), torch.ones(1, device=device).int()
    with torch.autocast(device, torch.bfloat16):
        o, lse = library.attention(q, q, q, return_lse=True)
        found = library.attention_backward(o.half(), q, q, q, o, lse)
        dx = library.layer_norm_backward(y := library.layer_norm(q), q)[0]
        paged = library.attention(q.float(), q, q, lengths=one, block_table=0 * one[None])
    torch.testing.assert_close(found, library.attention_backward(o.half().bfloat16(), *[q.bfloat16()] * 3, o, lse))
    assert dx.dtype == y.dtype and (paged == q[:, :, :1]).all() and paged.dtype == q.dtype


def test_a_compiled_call_writes_its_out_and_its_pages(device):
    def step(x, out, pages, one):
        library.softmax(x, out=x)
        new = library.matmul(x, x, out=out).view(1, 1, 2, 32)
        library.append_kv(new, new, pages[0], pages[1], lengths=one + 1, block_table=one[None])
        return library.attention(new, pages[0], pages[1], lengths=one + 1, block_table=one[None], choice=Decode(2))

    def run(step):
        x, out, one = torch.eye(8, device=device), torch.zeros(8, 8, device=device).half(), torch.ones(1, device=device)
        return step(x, out, pages := torch.zeros(2, 2, 1, 4, 32, device=device).half(), one.int()), x, out, pages

    torch.testing.assert_close(run(compiled(step, device)), wanted := run(step))
    assert all(x.any() for x in wanted)


def test_a_compiled_kernel_writes_its_arguments_and_buffers(device):
    m = module()

    def step(x, counts, buffer, start):
        m.increment(x)
        total, ones = m.total(counts, start, sum_of=buffer)
        return m.scale(x[0] + total, by=0.5, T=torch.float32), ones

    traced = compiled(step, device, dynamic=True)
    for size, start in ((5, 3), (9, 4)):
        x, counts = torch.zeros(3, size, device=device), torch.ones(40 * size, dtype=torch.int32, device=device)
        y, ones = traced(x, counts, buffer := counts[:1].clone(), start)
        assert (x == 1).all() and buffer == 40 * size + start and (y == (1 + buffer) / 2).all() and (ones == 1).all()


def test_the_options_of_attention_survive_a_trace(device):
    q, starts = torch.randn(1, 2, 80, 32, device=device).half(), torch.tensor([0, 30, 80], device=device).int()

    def step(q, seed):
        packing = {"q_starts": starts, "k_starts": starts, "backward_choice": PlainBackward(64, 32, 4)}
        options = {"causal": True, "window": [9, None], "softcap": 5, "scale": 0.3, "dropout": 0.25, "seed": seed}
        return library.attention(q, q, q, **packing, **options, return_lse=True, dtype="f16")

    for seed in (1, 2, -3):
        leaf = q.clone().requires_grad_()
        found, wanted = (run(leaf, seed) for run in (compiled(step, device), step))
        gradients = [torch.autograd.grad(o.sum() + lse.sum(), leaf) for o, lse in (found, wanted)]
        torch.testing.assert_close((found, gradients[0]), (wanted, gradients[1]), rtol=2e-3, atol=2e-3)


SCALARS = """
kernel head[T: dtype, COUNT: int](x: &f32[N]) -> (y: T[COUNT]):
    launch grid=1
    store(y, load(x[0 +: COUNT]).to(T))

kernel high(x: &f32[N], bits: u64, by: f32 = 1) -> (y: f32[1]):
    launch grid=1
    store(y[0], load(x[0]) * by + (bits >> 60).to(f32) + (bits & 15).to(f32))

kernel check(x: &f32[N]):
    launch grid=1
    assert load(x[0]) >= 0, "negative input"
"""


def test_a_trace_takes_compile_time_parameters_as_text():
    head, x = tw.compile(SCALARS).head, torch.arange(8.0)
    found = compiled(lambda x: head(x, T="bf16", COUNT="2 * 2"), "cpu")(x)
    torch.testing.assert_close(found, x[:4].bfloat16())
    assert head(x.to("meta"), T="f16", COUNT=2).dtype == torch.float16


def test_a_traced_integer_may_outgrow_63_bits():
    high, x = tw.compile(SCALARS).high, torch.ones(8)
    function = compiled(lambda x, bits: high(x, bits), "cpu")
    assert [function(x, bits).item() for bits in (4, 8, 2**63 + 1, 2**64 - 1, 5)] == [5, 9, 10, 31, 6]
    assert torch.compile(lambda x: high(x, 0, 2**70), backend="aot_eager")(x).item() == 2**70


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_size_may_be_a_scalar(strict):
    high = tw.compile(SCALARS).high

    class Counting(torch.nn.Module):
        def forward(self, x):
            return high(x, x.shape[0])

    program = torch.export.export(
        Counting(), (torch.ones(8),), dynamic_shapes=({0: torch.export.Dim("size")},), strict=strict
    )
    assert program.module()(torch.ones(11)).item() == 12


def test_calls_with_a_subclass_leave_a_later_export_dynamic():
    class Marked(torch.Tensor):
        pass

    class Model(torch.nn.Module):
        def forward(self, x):
            return library.softmax(x)

    for _ in range(3):
        library.softmax(torch.ones(4, 8).as_subclass(Marked))
    program = torch.export.export(Model(), (torch.ones(4, 8),), dynamic_shapes=({0: torch.export.Dim("rows")},))
    assert program.module()(torch.ones(5, 8)).tolist() == [[1 / 8] * 8] * 5


def test_a_size_with_no_bound_may_be_a_scalar():
    scale, x = module().scale, torch.ones(8)
    torch._dynamo.mark_dynamic(x, 0, min=4, max=float("inf"))
    assert compiled(lambda x: scale(x, x.shape[0]), "cpu")(x).tolist() == [8] * 8


@pytest.mark.filterwarnings("ignore::tilewright.CompileWarning")
@pytest.mark.parametrize("is_op", [False, True])
def test_a_compiled_kernel_that_only_asserts_still_runs(is_op):
    torch.compiler.reset()
    check = tw.compile(SCALARS).check
    check = check.torch_op() if is_op else check
    function = compiled(lambda x: (check(x), x + 1)[1], "cpu")
    assert function(torch.ones(2)).tolist() == [2, 2]
    with pytest.raises(tw.Error, match="negative input"):
        function(-torch.ones(2))


@pytest.mark.filterwarnings("ignore::tilewright.CompileWarning")
def test_each_kernel_of_a_compiled_step_runs_once_and_in_its_own_pass(monkeypatch):
    check, increment, names, run = tw.compile(SCALARS).check, module().increment, [], tw.Kernel.launch_directly
    monkeypatch.setattr(tw.Kernel, "launch_directly", lambda k, *others: (names.append(k.name), run(k, *others))[1])

    class Checked(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            check(x), check(x)
            return 2 * x

        @staticmethod
        def backward(ctx, grad):
            check(saved := ctx.saved_tensors[0].detach())
            increment((slope := saved.clone())[None])
            return grad * slope

    loss = compiled(lambda x: Checked.apply(x).sum(), "cpu")(x := torch.ones(4, requires_grad=True))
    assert names == ["check", "check"]
    loss.backward()
    assert sorted(names[2:]) == ["check", "increment"] and x.grad.tolist() == [2] * 4


NUMPY_SCALARS = {
    "scale": lambda x, n: library.attention(x, x, x, scale=1 / np.sqrt(n)),
    "window": lambda x, n: library.attention(x, x, x, window=(n, 0)),
    "seed": lambda x, n: library.attention(x, x, x, dropout=0.5, seed=n),
    "eps": lambda x, n: library.rms_norm(x, eps=n / 2),
    "scales": lambda x, n: library.matmul(x, x.mT, scale_a=n / 2, scale_b=n),
    "loss": lambda x, n: library.cross_entropy(x[0, 0], torch.arange(8), ignore_index=n, label_smoothing=n / 10),
}


@pytest.mark.parametrize("name", NUMPY_SCALARS)
def test_the_compiled_library_takes_numpys_scalars(name):
    torch.compiler.reset()
    function, x = NUMPY_SCALARS[name], torch.randn(1, 1, 8, 32, requires_grad=True)
    traced = torch.compile(function, backend="aot_eager")
    for number in map(np.int64, (2, 4, 3)):
        found, wanted = ((y := f(x, number), *torch.autograd.grad(y.square().sum(), x)) for f in (traced, function))
        torch.testing.assert_close(found, wanted)


def test_a_compiled_expression_takes_numpys_integer_as_an_index():
    function, x = torch.compile(lambda x, k: tw.expr("x[k:] + k", x=x, k=k), backend="aot_eager"), torch.arange(6)
    for k in map(np.int64, (1, 4)):
        assert torch.equal(function(x, k), x[k:] + k)


def test_choices_pass_through_a_schema_whole():
    tiling, nested = library.Tiling(128, 256, 2, True, Pair.SHARE_B, 3), PlainBackward(for_queries=PlainBackward(64))
    for kind, choice in ((choice_of(library.Tiling), tiling), (OPTION_KINDS["backward_choice"], nested)):
        assert repr(kind.decode(kind.encode(choice))) == repr(choice)


def test_a_kernels_own_op_runs_under_vmap(device):
    x = torch.randn(5, 3, device=device)
    torch.testing.assert_close(torch.vmap(module().scale.torch_op(), (1, None))(x, 3.0), 3 * x.T)
    torch.vmap(module().increment, out_dims=None)(counts := torch.zeros(2, 3, 4, device=device))
    assert (counts == 1).all()
    with pytest.raises(tw.LaunchError, match="must be mapped too"):
        torch.vmap(lambda x: module().scale(x, y=counts[0, :, 0]))(x)


def test_the_first_call_may_be_compiled_and_an_export_loads_in_another_process(tmp_path):
    """Nothing is imported or registered before the trace, and the second process has no source of the kernel."""
    start = (
        f"import sys, tilewright as tw\nassert 'torch' not in sys.modules\nimport torch\npath = '{tmp_path}/m.pt2'\n"
    )
    start += "x = torch.arange(12.0).view(3, 4)\nwanted = x.softmax(-1) + 1\n"
    save = """
import tilewright.library
kernel = tw.load("examples/softmax.tile").softmax
class Model(torch.nn.Module):
    def forward(self, x):
        return tw.expr("(a + b) / 2 + 1", a=kernel(x), b=tilewright.library.softmax(x))
torch.testing.assert_close(torch.compile(Model(), fullgraph=True)(x), wanted)
torch.export.save(torch.export.export(Model(), (x,)), path)
"""
    load = "tw.register_torch_ops()\ntorch.testing.assert_close(torch.export.load(path).module()(x), wanted)"
    for code in (save, load):
        done = subprocess.run([sys.executable, "-c", start + code], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
