"""Tuning against the real driver."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from kernel_texts import TUNED, kernel_of

import tilewright as tw
from tilewright.runtime.devices.gpu.device_arrays import DeviceArray

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def folder(monkeypatch, tmp_path):
    monkeypatch.setenv("TILEWRIGHT_TUNING", str(tmp_path))


def test_doubling_in_place_gives_two_and_a_later_process_has_the_winner():
    kernel, x = tw.compile(TUNED).double, DeviceArray.of(np.ones(1 << 22, np.float32))
    found = kernel.tune(x, candidates=[{"BLOCK": 16}, {"BLOCK": 1024}])
    kernel(x)
    assert (x.to_numpy() == 2).all() and found.winner == {"BLOCK": 1024}
    code = f"""
import numpy, tilewright
from tilewright.runtime.devices.gpu.device_arrays import DeviceArray
print(tilewright.compile({TUNED!r}).double.build(DeviceArray.of(numpy.ones(1 << 22, "f4"))).title)
"""
    root = Path(__file__).parents[2]
    assert "BLOCK=1024" in subprocess.check_output([sys.executable, "-c", code], cwd=root, text=True)


def test_strided_aliases_on_another_stream_are_left_alone():
    torch = pytest.importorskip("torch")
    kernel, data = tw.compile(TUNED).staged, torch.arange(1024.0, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        for y in (data[1::2], data[::2]):
            assert len(kernel.tune(data[1::2], y=y).times) == 3
    assert data.tolist() == list(range(1024))


def test_the_example_tunes_and_stays_right():
    torch = pytest.importorskip("torch")
    a, b = torch.randn(2, 1024, 1024, device="cuda", dtype=torch.bfloat16)
    kernel = kernel_of("matmul_tuned")
    found = kernel.tune(a, b)
    print(found)
    assert len(found.times) + len(found.dropped) == 10 and len(found.times) > 1
    torch.testing.assert_close(kernel(a, b).float(), a.float() @ b.float(), rtol=0.01, atol=0.1)
