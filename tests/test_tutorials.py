"""Runs each notebook in a kernel of its own. Their cells assert their own results."""

import json
import os
import re
from pathlib import Path

import pytest
from sampling import THOROUGH

nbformat, nbclient = pytest.importorskip("nbformat"), pytest.importorskip("nbclient")
FOLDER = Path(__file__).parents[1] / "tutorials"
NOTEBOOKS = sorted(FOLDER.glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


def has_pictures(notebook):
    return any("image/svg+xml" in output.get("data", ()) for output in outputs(notebook))


@each_notebook
def test_it_runs_with_pictures_and_no_warning(path, tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    notebook = nbformat.read(path, 4)
    if any(re.search(r"(?m)^import torch$", cell.source) for cell in notebook.cells):
        pytest.importorskip("torch")
    nbclient.execute(notebook, cwd=str(FOLDER), timeout=300, record_timing=False, coalesce_streams=True)
    assert has_pictures(notebook)
    assert not [output.text for output in outputs(notebook) if "CompileWarning" in output.get("text", "")]
    if os.environ.get("TILEWRIGHT_REFRESH"):
        notebook.metadata.language_info = {"name": "python"}
        unindented = json.dumps(json.loads(nbformat.writes(notebook)), indent=0, ensure_ascii=False)
        path.write_text(f"{unindented}\n", encoding="utf-8")


ON_A_T4 = f"""
import sys, pytest
sys.path.append({str(Path(__file__).parent)!r})
import fake_cuda
from tilewright.runtime.builds.build import Build
compile_for_real = Build._read_or_compile
fake = fake_cuda.install(pytest.MonkeyPatch(), capability=(7, 5), shared_bytes=64 << 10)
made_up = Build._read_or_compile
Build._read_or_compile = lambda build: (compile_for_real(build), made_up(build))[1]
"""


@pytest.mark.only_if(holds=lambda number: THOROUGH or number == 6)
@pytest.mark.parametrize("number", range(1, 9))
def test_on_a_t4_only_what_needs_more_is_simulated(number, tmp_path, monkeypatch):
    """The last two notebooks start other processes, which the stand-in driver does not reach."""
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    notebook, needs_more = nbformat.read(next(FOLDER.glob(f"{number}-*")), 4), number in (6, 8)
    launched = f"assert {{x.build.target for x in fake.launches}} == {set() if needs_more else {'sm_75'}}"
    notebook.cells = [nbformat.v4.new_code_cell(ON_A_T4), *notebook.cells, nbformat.v4.new_code_cell(launched)]
    nbclient.execute(notebook, cwd=str(FOLDER), timeout=300)
    text = "".join(output.get("text", "") for output in outputs(notebook))
    assert ("is not available on sm_75" in text) == needs_more and "CompileWarning" not in text


@each_notebook
def test_what_is_stored_has_pictures_and_no_error_or_local_path(path):
    notebook = nbformat.read(path, 4)
    nbformat.validate(notebook)
    assert has_pictures(notebook) and "error" not in [output.output_type for output in outputs(notebook)]
    assert not re.findall(r"(?<![\w.])/(?:home|root|tmp|work|Users|var|opt)/\S*", json.dumps(outputs(notebook)))


@pytest.mark.parametrize("path", [*NOTEBOOKS, FOLDER / "README.md"], ids=lambda path: path.stem)
def test_its_links_lead_somewhere(path):
    links = re.findall(r"\]\(([\w./-]+\.\w+)[)#]", path.read_text(encoding="utf-8"))
    assert links and not [link for link in links if not (FOLDER / link).exists()]


def test_there_are_ten_and_they_stay_small():
    assert len(NOTEBOOKS) == 10 and sum(path.stat().st_size for path in NOTEBOOKS) < 600_000
