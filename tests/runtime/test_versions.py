"""Each write to a PyTorch tensor bumps its version counter, by which autograd knows that a saved tensor is stale."""

from types import SimpleNamespace

import fake_cuda
import pytest
from click.testing import CliRunner
from kernel_texts import TEXT, TUNED, kernels

import tilewright as tw
from tilewright.runtime.frameworks.pytorch import PyTorch
from tilewright.tools.cli import tile

torch = pytest.importorskip("torch")
WAYS = pytest.mark.parametrize("way", ["__call__", "simulate", "simulate_as_written"])
CALLS = range(1, 5)
"""On a GPU: the full checks, the fingerprint, and then the fast path."""
GPUS = ["fake", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(params=["cpu", *GPUS])
def device(request, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_JOBS", "1")
    if request.param != "fake":
        return request.param
    fake_cuda.install_torch(monkeypatch, fake_cuda.install(monkeypatch), torch)
    return "cpu"


@pytest.fixture
def m(device):
    return kernels()


@WAYS
def test_a_saved_tensor_that_is_overwritten_stops_the_backward(m, device, way):
    for _ in CALLS:
        x = torch.ones(4, 8, device=device, requires_grad=True) * 1
        loss = x.square().sum()
        with torch.no_grad():
            getattr(m.increment, way)(x[1:3])
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@WAYS
def test_a_parameter_is_written_only_with_gradients_off(m, device, way):
    weight, increment = torch.nn.Parameter(torch.zeros(4, 8, device=device)), getattr(m.increment, way)
    for calls in CALLS:
        with torch.no_grad():
            increment(weight)
        with pytest.raises(tw.LaunchError, match="requires_grad|needs a gradient"):
            increment(weight)
        assert weight._version == calls and weight.detach().unique().tolist() == [calls]


@WAYS
def test_buffers_count_as_written_and_inputs_and_new_results_do_not(m, device, way):
    x, buffer = torch.ones(8, dtype=torch.int32, device=device), torch.ones(2, dtype=torch.bfloat16, device=device)
    for calls in CALLS:
        total, _ = getattr(m.total, way)(x, ones=buffer)
        assert (x._version, total._version, buffer._version) == (0, 0, calls)


@WAYS
def test_inference_tensors_have_no_counter_and_may_be_written(m, device, way):
    with torch.inference_mode():
        x, total = torch.ones(8, dtype=torch.int32, device=device), torch.ones(1, dtype=torch.int32, device=device)
    for mode in (torch.inference_mode, torch.enable_grad):
        with mode():
            assert getattr(m.total, way)(x, sum_of=total)[0].item() == 15


def test_a_refused_call_writes_nothing(m, device):
    x = torch.ones(8, device=device)
    m.scale(x, y=x), m.scale(x, y=x)
    with pytest.raises(tw.LaunchError, match="`by`"):
        m.scale(x, "2", y=x)
    with pytest.raises(tw.LaunchError, match="result buffer"):
        m.scale(x, y=x.requires_grad_())
    assert x._version == 2


def test_a_tensor_beside_other_libraries_arrays():
    m, x, y = kernels(), torch.ones(8), torch.ones(8)
    lent = type("Lent", (), {"__dlpack__": x.__dlpack__, "__dlpack_device__": x.__dlpack_device__})()
    for calls, other in enumerate((x.numpy(), lent), 1):
        assert m.scale(other, y=y).tolist() == [2] * 8 and y._version == calls


@pytest.mark.parametrize("device", GPUS, indirect=True)
def test_a_bundle(device, tmp_path):
    source, entries, bundle = (tmp_path / name for name in ("texts.tile", "list.json", "texts.twb"))
    source.write_text(TEXT), entries.write_text('[{"$kernel": "total"}]')
    done = CliRunner().invoke(tile, ["build", str(source), "--configs", str(entries), "-o", str(bundle)])
    assert done.exit_code == 0, done.output
    total = tw.load(bundle).total
    x, buffer = (torch.ones(size, dtype=torch.int32, device=device) for size in (8, 1))
    for calls in CALLS:
        total(x, sum_of=buffer)
        assert (x._version, buffer._version) == (0, calls)


@pytest.mark.parametrize("device", GPUS, indirect=True)
def test_tuning_writes_only_copies_and_the_winner_counts(device, monkeypatch, tmp_path):
    monkeypatch.setenv("TILEWRIGHT_TUNING", str(tmp_path))
    (double := tw.compile(TUNED).double).tune(x := torch.ones(128, device=device))
    assert x._version == 0 and x.unique().tolist() == [1]
    for calls in CALLS:
        double(x)
        assert x._version == calls and x.unique().tolist() == [2**calls]


def test_without_the_private_call_the_public_one_serves():
    with torch.inference_mode():
        plain = torch.ones(1)
    older = SimpleNamespace(_C=SimpleNamespace(), autograd=torch.autograd)
    PyTorch(older).write_marker()((x := torch.ones(1), plain))
    assert x._version == 1
