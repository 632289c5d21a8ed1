"""PyTorch's tensors, on the CPU and on a GPU."""

import numpy as np
import pytest
from kernel_texts import kernels

import tilewright as tw
from tilewright.runtime.frameworks.pytorch import PyTorch
from tilewright.semantic.ir.dtypes import DTYPES

torch = pytest.importorskip("torch")
COPY = (
    "kernel k[T: dtype](x: &T[N]) -> (y: T[N], z: T[2] = 1):\n    launch grid=1\n    store(y[0 +: 8], load(x[0 +: 8]))"
)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def x(request):
    return torch.arange(300.0, device=request.param)


@pytest.fixture(scope="module")
def m():
    return kernels()


def test_results_are_of_the_arguments_kind(m, x):
    for run in (m.scale, m.scale, m.scale.simulate):
        y = run(x[::3], 3, x[1:101], T=torch.float32)
        assert y.device == x.device and torch.equal(y, 3 * x[::3] + x[1:101])


def test_writes_land_in_the_callers_view(m, x):
    wanted = x.clone()
    wanted.view(10, 30).T[1::2] += 3
    for run in (m.increment, m.increment, m.increment.simulate):
        run(x.view(10, 30).T[1::2])
    assert torch.equal(x, wanted)


def test_a_buffer_is_filled_on_every_call(m, x):
    ones = torch.zeros(4, dtype=torch.bfloat16, device=x.device)
    for run in (m.total, m.total, m.total.simulate):
        assert run(x.int(), ones=ones[::2])[0].item() == 7 + 299 * 150
        assert ones.tolist() == [1, 0, 1, 0]
        ones.zero_()


@pytest.mark.parametrize("dtype", [d for d in DTYPES.values() if d.name != "bool"], ids=str)
def test_every_dtype_travels(x, dtype):
    native = getattr(torch, dtype.numpy.name)
    y, z = tw.compile(COPY).k(x[:8].cpu().to(native).to(x.device))
    assert y.dtype == z.dtype == native
    assert y.cpu().float().tolist() == list(range(8)) and z.cpu().float().tolist() == [1, 1]


@pytest.mark.parametrize(
    "spoil, word",
    [
        (lambda x: x._neg_view(), "negation"),
        (lambda x: x.to(torch.complex64).conj(), "conjugation"),
        (lambda x: x.to(torch.complex64), "complex64"),
        (lambda x: x.to_sparse(), "sparse"),
    ],
)
def test_tensors_that_are_not_plain_memory_are_refused(m, x, spoil, word):
    for _ in range(3):
        m.scale(x)
    with pytest.raises(tw.LaunchError, match=f"`x`.*{word}"):
        m.scale(spoil(x))


def test_parameters_and_inference_tensors_pass_where_autograd_is_off(m, x):
    with torch.no_grad():
        assert torch.equal(m.scale(torch.nn.Parameter(x)), 2 * x)
    with torch.inference_mode():
        assert m.total(x.int())[1].tolist() == [1, 1]


@pytest.mark.parametrize("way", ["narrow", "broad", "without guards"])
def test_a_matcher_accepts_only_the_same_fingerprint(x, way, monkeypatch):
    if way == "without guards":
        monkeypatch.delattr(torch._C._dynamo.guards, "TensorGuards")
    library, square = PyTorch(torch), x[:100].view(10, 10)
    like = library.matcher(square, way != "broad")
    assert like(square) and like(square.clone()) and library._guards_work == (way != "without guards")
    others = [None, square[:5], square.T, square.int(), square._neg_view(), square.to("meta"), square.to_sparse()]
    others += [square.clone().requires_grad_(), square.cpu().numpy(), *([square.cpu()] if x.is_cuda else [])]
    assert not any(map(like, others))
    with torch.no_grad():
        like = library.matcher(weight := torch.nn.Parameter(square), way != "broad")
        assert like(weight)
    assert not like(weight)


def test_repeated_calls_follow_the_mode_and_the_memory(m, x):
    for mode in (torch.no_grad, torch.inference_mode, torch.enable_grad):
        with mode():
            assert all(torch.equal(m.scale(x, 3), 3 * x) for _ in range(4))
    (x := x.clone()).untyped_storage().resize_(0)
    with pytest.raises(tw.LaunchError, match="no memory behind it"):
        m.scale(x, 3)


def test_a_view_lies_where_its_description_says(x):
    library, part = PyTorch(torch), x.view(10, 30)[1:, 3::2].T
    assert torch.equal(library.view(x.view(torch.uint8), library.memory("x", part)), part)


def test_an_expanded_tensor_is_not_writable(m, x):
    with pytest.raises(tw.LaunchError, match="overlaps itself"):
        m.increment(x[:8].expand(4, 8))


def test_numpy_and_cpu_tensors_mix(m):
    assert m.scale(torch.ones(3), 1, np.ones(3, np.float32)).tolist() == [2, 2, 2]
