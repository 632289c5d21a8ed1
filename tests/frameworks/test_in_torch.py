"""The cells of the table in docs/models.md for PyTorch: every kind of call under each of its traces and transforms."""

import io

import pytest
from functions import FUNCTIONS

import tilewright as tw

torch = pytest.importorskip("torch")
each = pytest.mark.parametrize("name", FUNCTIONS)
pytestmark = [
    pytest.mark.filterwarnings("error::tilewright.CompileWarning"),
    pytest.mark.usefixtures("unoptimized_native_code"),
]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    torch.compiler.reset()
    return request.param


def tensors(name, size, device, seed=0, grads=False):
    function = FUNCTIONS[name]
    found = [torch.tensor(x, device=device) for x in function.arrays(size, seed)]
    return [x.to(getattr(torch, function.dtype)).requires_grad_(grads) if x.is_floating_point() else x for x in found]


def wide(inputs):
    return [x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x for x in inputs]


def with_gradients(function, inputs):
    result, leaves = function(*inputs), [x for x in inputs if x.requires_grad]
    weights = torch.cos(torch.arange(result.numel(), device=result.device)).reshape(result.shape)
    return [result, *(torch.autograd.grad(result, leaves, weights.to(result.dtype)) if leaves else ())]


def check(name, function, inputs):
    """Compares the result, and the gradient for each input that requires one, with the formula's in `f64`."""
    wanted = with_gradients(lambda *x: FUNCTIONS[name].formula(torch, *x), wide(inputs))
    torch.testing.assert_close(
        [x.double() for x in with_gradients(function, inputs)], wanted, **FUNCTIONS[name].tolerance
    )


class Wrapped(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


@each
def test_autograd(name, device):
    for seed in range(2):
        inputs = tensors(name, 7, device, seed, grads=True)
        check(name, FUNCTIONS[name].ours, inputs)
        with torch.no_grad():
            assert not FUNCTIONS[name].ours(*inputs).requires_grad
    for chosen in (at for at, x in enumerate(inputs) if x.requires_grad):
        check(name, FUNCTIONS[name].ours, [x if at == chosen else x.detach() for at, x in enumerate(inputs)])


@each
def test_vjp_outlives_its_transform_and_takes_a_zero_with_no_memory(name, device):
    inputs = tensors(name, 7, device, grads=True)
    first, ours = inputs[0], lambda x: FUNCTIONS[name].ours(x, *(other.detach() for other in inputs[1:]))
    result, backward = torch.func.vjp(ours, first.detach())
    grad = torch.randn_like(result)
    torch.testing.assert_close(backward(grad), torch.autograd.grad(ours(first), first, grad))
    assert not torch.autograd.grad(ours(first).sgn().sum(), first)[0].any()


@each
def test_compile_makes_one_graph_for_every_size(name, device):
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(FUNCTIONS[name].ours, fullgraph=True, dynamic=True, backend=backend)
    check(name, compiled, tensors(name, 7, device, grads=True))
    with torch.compiler.set_stance("fail_on_recompile"):
        check(name, compiled, tensors(name, 13, device, grads=True))


@pytest.mark.gpu
@each
def test_compile_with_cuda_graphs(name):
    torch.compiler.reset()
    skips = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    compiled = torch.compile(FUNCTIONS[name].ours, fullgraph=True, mode="reduce-overhead")
    for seed in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        check(name, compiled, tensors(name, 7, "cuda", seed, grads=True))
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skips


@each
@pytest.mark.parametrize("strict", [False, True])
def test_export(name, strict, device):
    inputs, size = tensors(name, 7, device), torch.export.Dim("size")
    shapes = tuple({axis: size for axis, extent in enumerate(x.shape) if extent == 7} for x in inputs)
    program = torch.export.export(Wrapped(FUNCTIONS[name].ours), (*inputs,), dynamic_shapes=(shapes,), strict=strict)
    torch.export.save(program, file := io.BytesIO())
    check(name, torch.export.load(io.BytesIO(file.getvalue())).module(), tensors(name, 13, device, grads=True))


@each
def test_meta_tensors(name):
    real = with_gradients(FUNCTIONS[name].ours, tensors(name, 7, "cpu", grads=True))
    found = with_gradients(FUNCTIONS[name].ours, tensors(name, 7, "meta", grads=True))
    assert [(x.is_meta, x.dtype, x.shape, x.stride()) for x in found] == [
        (True, x.dtype, x.shape, x.stride()) for x in real
    ]


@each
def test_a_trace_of_real_tensors_sees_the_call(name, device):
    from torch.fx.experimental.proxy_tensor import make_fx

    ours, inputs = FUNCTIONS[name].ours, tensors(name, 7, device)
    for _ in range(3):
        ours(*inputs)
    check(name, make_fx(ours)(*inputs), tensors(name, 7, device, seed=1))


@each
@pytest.mark.parametrize("mapped", ["first", "all"])
def test_vmap(name, mapped, device):
    function, both = FUNCTIONS[name], [tensors(name, 7, device, seed) for seed in range(3)]
    axes = tuple(x.ndim if mapped == "all" or not at else None for at, x in enumerate(both[0]))
    inputs = [x[0] if axis is None else torch.stack(x, axis) for x, axis in zip(zip(*both), axes)]
    inputs[0].requires_grad_()
    wanted = with_gradients(torch.vmap(lambda *x: function.formula(torch, *x), axes), wide(inputs))
    ours = torch.vmap(function.ours, axes)
    for run in (ours, torch.compile(ours, fullgraph=True, backend="aot_eager"))[: 1 + (mapped == "all")]:
        torch.testing.assert_close([x.double() for x in with_gradients(run, inputs)], wanted, **function.tolerance)


@pytest.mark.parametrize(
    ("name", "count"), [("matmul", 1), ("softmax", 1), ("rms_norm", 1), ("layer_norm", 1), ("attention", 3)]
)
def test_vmap_makes_one_call(name, count):
    from torch.fx.experimental.proxy_tensor import make_fx

    inputs = tensors(name, 7, "cpu")
    mapped = torch.vmap(lambda *x: FUNCTIONS[name].ours(*x, *inputs[count:]))
    assert make_fx(mapped)(*(torch.stack([x] * 3) for x in inputs[:count])).code.count("ops.tilewright") == 1


@each
def test_gradients_for_each_sample(name, device):
    function, (first, *others) = FUNCTIONS[name], tensors(name, 7, device)

    def gradients(run, first, others):
        return torch.vmap(torch.func.grad(lambda x: run(x, *others).sin().sum()))(torch.stack([first, -first]))

    wanted = gradients(lambda *x: function.formula(torch, *x), first.double(), wide(others))
    torch.testing.assert_close(gradients(function.ours, first, others).double(), wanted, **function.tolerance)


@each
def test_a_tangent_is_refused_and_not_dropped(name):
    first, *others = tensors(name, 7, "cpu")
    FUNCTIONS[name].ours(first, *others)
    with pytest.raises(tw.LaunchError, match="forward-mode"):
        torch.func.jvp(lambda x: FUNCTIONS[name].ours(x, *others), (first,), (first,))
    with pytest.raises(tw.LaunchError, match="forward-mode"):
        inner = torch.func.grad(lambda y, x: (y * FUNCTIONS[name].ours(x, *others)).sum())
        torch.func.jvp(lambda x: inner(torch.ones(()), x), (first,), (first,))
    for run in (FUNCTIONS[name].ours, torch.export.export(Wrapped(FUNCTIONS[name].ours), (first, *others)).module()):
        with pytest.raises(tw.LaunchError, match="forward-mode"), torch.autograd.forward_ad.dual_level():
            run(torch.autograd.forward_ad.make_dual(first, first), *others)


F = torch.nn.functional
NATIVE = {
    "matmul": lambda x, w, b: F.linear(x, w, b),
    "grouped_matmul": lambda a, b, offsets: a @ b[0],
    "softmax": lambda x: x.softmax(-1),
    "sum": lambda x: x.float().sum(),
    "rms_norm": lambda x, w: F.rms_norm(x, w.shape, w),
    "layer_norm": lambda x, w, b: F.layer_norm(x, w.shape, w, b),
    "cross_entropy": lambda x, targets: F.cross_entropy(x, targets.long()),
    "attention": lambda q, k, v: F.scaled_dot_product_attention(q, k, v, enable_gqa=True),
    "kernel": lambda x: x,
    "expr": lambda x, b: x.float(),
}


@each
@pytest.mark.parametrize("given", [torch.float32, torch.bfloat16], ids=str)
def test_autocast_gives_the_dtype_of_pytorchs_own_op(name, given, device):
    function = FUNCTIONS[name]
    inputs = [x.detach().to(given) if x.is_floating_point() else x for x in tensors(name, 7, device)]
    inputs[0].requires_grad_()
    wanted = with_gradients(lambda *x: function.formula(torch, *x), wide(inputs))
    compiled = torch.compile(function.ours, fullgraph=True, backend="aot_eager")
    for run, lower in [(function.ours, x) for x in (torch.bfloat16, torch.float16) * 2] + [(compiled, torch.bfloat16)]:
        with torch.autocast(device, lower):
            found, native = with_gradients(run, inputs), NATIVE[name](*inputs)
        assert found[0].dtype == native.dtype
        torch.testing.assert_close([x.double() for x in found], wanted, rtol=0.05, atol=0.1)


@each
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(name, reentrant, device):
    from torch.utils.checkpoint import checkpoint

    plain, inputs = (tensors(name, 7, device, grads=True) for _ in range(2))
    FUNCTIONS[name].ours(*plain).sin().sum().backward()
    checkpoint(lambda *x: FUNCTIONS[name].ours(*x).sin(), *inputs, use_reentrant=reentrant).sum().backward()
    torch.testing.assert_close([x.grad for x in inputs], [x.grad for x in plain])


@each
def test_opcheck_passes_for_every_op_that_a_call_reaches(name, device):
    from torch.utils._python_dispatch import TorchDispatchMode

    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, arguments=(), named=None):
            if op.namespace == "tilewright":
                calls.append((op, arguments))
            return op(*arguments, **named or {})

    calls = []
    with Recording():
        with_gradients(FUNCTIONS[name].ours, tensors(name, 7, device, grads=True))
    assert len(calls) >= 1 + (name != "sum")
    for at, (op, arguments) in enumerate(calls):
        is_forward = at == 0 if name in ("kernel", "expr") else "backward" not in op.name()
        leaves = torch.utils._pytree.tree_map_only(
            torch.Tensor,
            lambda x, wants=is_forward: x.detach().requires_grad_(wants and x.is_floating_point()),
            arguments,
        )
        assert set(torch.library.opcheck(op, leaves).values()) == {"SUCCESS"}
