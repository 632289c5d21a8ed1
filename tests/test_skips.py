"""`conftest.py` fails a skip that could hide a test, and deselects what `only_if` leaves out."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

IN_TESTS = """
import sys
import pytest
import skips

def test_hardware():
    pytest.skip(skips.NO_HOPPER)

def test_optional_package(monkeypatch):
    monkeypatch.setattr(sys, "path", [])
    pytest.importorskip("cupy")

def test_other_reason():
    pytest.skip("too slow")

@pytest.mark.skipif(True, reason="too slow")
def test_marked():
    pass

@pytest.mark.only_if(holds=lambda n: n == 1)
@pytest.mark.parametrize("n", [0, 1])
def test_sampled(n):
    pass
"""


def test_only_the_listed_reasons_may_skip(tmp_path):
    for name in ("conftest.py", "sampling.py", "skips.py"):
        shutil.copy(Path(__file__).with_name(name), tmp_path)
    (tmp_path / "test_a.py").write_text(IN_TESTS)
    (tmp_path / "test_b.py").write_text("import pytest\npytest.importorskip('a_module_that_moved')\n")
    command = [sys.executable, "-m", "pytest", "-q", "-rpfE", "--continue-on-collection-errors"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert set(re.findall(r"(?m)^(?:PASSED|FAILED|ERROR) \S+", done.stdout)) == {
        "PASSED test_a.py::test_sampled[1]",
        "FAILED test_a.py::test_other_reason",
        "ERROR test_a.py::test_marked",
        "ERROR test_b.py",
    }
    assert done.returncode == 1 and "2 skipped, 1 deselected" in done.stdout
