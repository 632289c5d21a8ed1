"""What is written down ahead, to start quickly, is what would have been computed."""

import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from cases import EXAMPLES

from tilewright.lang import parser, tables
from tilewright.semantic.ir.dtypes import DTYPES, FROM_NUMPY


def test_the_shipped_tables_parse_as_the_grammar_does():
    shipped, computed = tables.shipped_parser(parser._Indenter()), tables.computed_parser(parser._Indenter())
    assert shipped, 'run `python -c "from tilewright.lang.tables import write_tables; write_tables()"`'
    for path in EXAMPLES.glob("*.tile"):
        assert shipped.parse(path.read_text(), start="start") == computed.parse(path.read_text(), start="start")


def test_tables_of_another_grammar_are_not_used(monkeypatch, tmp_path):
    (edited := tmp_path / "grammar.lark").write_text(tables._GRAMMAR.read_text() + "\n")
    monkeypatch.setattr(tables, "_GRAMMAR", edited)
    assert tables.shipped_parser(parser._Indenter()) is None


def test_damaged_tables_are_not_used(monkeypatch, tmp_path):
    (cut := tmp_path / "tables").write_bytes(tables._TABLES.read_bytes()[:1000])
    monkeypatch.setattr(tables, "_TABLES", cut)
    assert tables.shipped_parser(parser._Indenter()) is None


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=str)
def test_dtypes_state_what_numpy_does(dtype):
    assert (dtype.bytes, dtype.numpy_name) == (dtype.numpy.itemsize, dtype.numpy.name)
    assert FROM_NUMPY[dtype.numpy] is dtype and np.dtype(ml_dtypes.float8_e4m3fnuz) not in FROM_NUMPY
    if dtype.is_float:
        info = ml_dtypes.finfo(dtype.numpy)
        assert (dtype.mantissa_bits, dtype.largest) == (info.nmant, float(info.max))


@pytest.mark.parametrize("before", ["pass", "gc.disable()", "gc.freeze()"])
def test_importing_leaves_the_collector_as_it_was(before):
    state = "(gc.isenabled(), gc.get_freeze_count() > 1000, gc.get_threshold())"
    code = f"import gc; {before}; old = {state}; import tilewright; assert old == {state}"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_checking_imports_nothing_that_only_building_needs():
    code = "import atexit, sys; atexit.register(lambda: print(*sys.modules)); import tilewright.__main__"
    command = [sys.executable, "-c", code, "check", EXAMPLES / "matmul_hopper.tile"]
    imported = set(subprocess.check_output(command, text=True).splitlines()[-1].split())
    assert "lark" in imported and imported.isdisjoint({"mlir", "cattrs", "platformdirs", "fractions"})
