import importlib
import sys

import numpy as np
import pytest
from cases import example

import tilewright as tw


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    for name in [name for name in sys.modules if name.startswith("own_")]:
        del sys.modules[name]


def test_a_file_is_imported_only_on_request(folder):
    (folder / "own_package").mkdir()
    (folder / "own_package" / "sums.tile").write_text(example("add"))
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("own_package.sums")
    finders = len(sys.meta_path)
    tw.install_import_hook()
    tw.install_import_hook()
    sums = importlib.import_module("own_package.sums")
    assert len(sys.meta_path) == finders + 1 and sums.__file__.endswith("sums.tile")
    assert sums.add.simulate(np.ones(3), np.ones(3)).tolist() == [2, 2, 2]


def test_python_comes_first_and_bad_source_is_a_compile_error(folder):
    (folder / "own_both.py").write_text("kind = 'python'")
    (folder / "own_both.tile").write_text(example("add"))
    (folder / "own_faulty.tile").write_text("kernel k(:\n")
    tw.install_import_hook()
    assert importlib.import_module("own_both").kind == "python"
    with pytest.raises(tw.CompileError, match="own_faulty.tile"):
        importlib.import_module("own_faulty")
    assert "own_faulty" not in sys.modules
