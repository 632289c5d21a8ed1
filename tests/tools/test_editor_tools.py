"""`tile fmt` on files, `tile doctor`, the `%%tile` cell, the lexer, and what ships for editors."""

import json
import os
import re
import subprocess
import sys
import tomllib
from importlib.metadata import EntryPoint
from pathlib import Path
from types import SimpleNamespace

import fake_cuda
import pytest
from click.testing import CliRunner
from pygments import token

from tilewright.lang.errors import Error
from tilewright.lang.tree_builder import KEYWORDS
from tilewright.lowering.backends.nvidia import assembler
from tilewright.runtime.devices.cuda import driver
from tilewright.semantic.ir.dtypes import DTYPES
from tilewright.tools import doctor
from tilewright.tools.cli import tile

ROOT = Path(__file__).parents[2]
MANUAL = (ROOT / "docs" / "editors.md").read_text(encoding="utf-8")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(line, status=0, **more):
    done = CliRunner().invoke(tile, line.split(), catch_exceptions=False, **more)
    assert done.exit_code == status, done.output
    return done


def test_fmt_checks_then_writes_a_folder():
    for name in ("a.tile", "sub/b.tile", ".hidden/c.tile", "env/d.tile", "env/pyvenv.cfg"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("const A=1")
    assert run("fmt --check .", 1).stdout == "would format a.tile\nwould format sub/b.tile\n"
    assert "-const A=1\n\\ No newline at end of file\n+const A = 1\n" in run("fmt --diff a.tile", 1).stdout
    assert Path("a.tile").read_text() == "const A=1"
    assert "2 of 2 files changed" in run("fmt . a.tile").stderr
    written = Path("a.tile").stat()
    run("fmt --check ."), run("fmt .")
    assert Path("a.tile").stat().st_ino == written.st_ino
    assert Path("sub/b.tile").read_text() == "const A = 1\n" and Path("env/d.tile").read_text() == "const A=1"


def test_fmt_keeps_links_permissions_and_line_ends():
    Path("real.tile").write_bytes(b"\xef\xbb\xbfconst A=1\r\nconst B=2\n")
    Path("real.tile").chmod(0o640)
    Path("link.tile").symlink_to("real.tile")
    run("fmt link.tile")
    assert Path("real.tile").read_bytes() == b"\xef\xbb\xbfconst A = 1\r\nconst B = 2\r\n"
    assert Path("link.tile").is_symlink() and Path("real.tile").stat().st_mode & 0o777 == 0o640


def test_fmt_goes_on_after_a_file_that_does_not_parse():
    Path("a.tile").write_text("const A=(")
    Path("b.tile").write_bytes(b"# \xe9")
    Path("c.tile").write_text("const A=1")
    assert re.findall(r"E\d{4}", run("fmt .", 1).stderr) == ["E0001", "E0003"]
    assert (Path("a.tile").read_text(), Path("c.tile").read_text()) == ("const A=(", "const A = 1\n")
    run("fmt missing.tile", 2)


def test_fmt_leaves_the_old_text_when_the_disk_is_full(monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    Path("a.tile").write_text("const A=1")
    monkeypatch.setattr(os, "fsync", full)
    assert "a.tile: No space left" in run("fmt a.tile", 2).stderr
    assert os.listdir() == ["a.tile"] and Path("a.tile").read_text() == "const A=1"


def test_fmt_as_a_filter():
    assert run("fmt -", input="const A=1").output == "const A = 1\n"
    assert run("fmt -", 1, input="const A=").stdout == ""


@pytest.fixture
def no_trials(monkeypatch):
    monkeypatch.setattr(doctor, "_error_from", lambda code: None)


def with_driver(monkeypatch, version=13_000, status=0, **features):
    def get_version(out):
        out._obj.value = version

    fake_cuda.install(monkeypatch, **features)
    native = driver.library()
    native.cuDriverGetVersion, native.cuInit = get_version, lambda _: status
    monkeypatch.setattr(driver, "library", lambda: native)


def test_doctor_tries_the_toolchain_and_needs_no_gpu(monkeypatch):
    def missing():
        raise OSError

    monkeypatch.setattr(driver, "library", missing)
    output = run("doctor").output
    assert re.search(r"ok +assembler +makes a cubin", output) and re.search(r"absent +driver", output)


def test_doctor_survives_a_trial_that_fails_or_dies():
    assert doctor._error_from("import tilewright as tw; raise tw.Error('no MLIR')") == "no MLIR"
    assert "status 9" in doctor._error_from("import os; os._exit(9)")


@pytest.mark.parametrize(
    ("machine", "status", "words"),
    [
        ({}, 0, r"ok +GPU +cuda:1 .* target sm_90a"),
        ({"capability": (7, 0)}, 0, "is too old"),
        ({"capability": (13, 0)}, 0, r"warn +GPU .* target sm_120\s+compute capability 13.0 is unknown"),
        ({"version": 12_000}, 0, r"ok +driver +supports CUDA 12.0; it compiles each kernel's PTX(?s:.*)ok +GPU"),
        ({"version": 11_080}, 1, r"supports CUDA 11.8, and kernels need 12.0\s+install driver 525 or later"),
        ({"status": 100}, 0, "the driver sees none"),
        ({"status": 803}, 1, "CUDA error 803"),
    ],
)
def test_doctor_on_machines_with_a_driver(monkeypatch, no_trials, machine, status, words):
    with_driver(monkeypatch, **machine)
    assert re.search(words, run("doctor", status).output)


@pytest.mark.parametrize(("release", "warns"), [((13, 0), True), ((13, 1), False)])
def test_doctor_warns_of_an_old_ptxas_which_is_no_error(monkeypatch, no_trials, release, warns):
    monkeypatch.setattr(assembler, "release_of", lambda path: release)
    assert bool(re.search(r"warn +ptxas .*miscompile.*\s+.*nvidia-cuda-nvcc>=13.1", run("doctor").output)) == warns


def test_doctor_says_what_to_do(monkeypatch):
    def missing():
        raise Error("ptxas was not found")

    Path("file").touch()
    monkeypatch.setenv("TILEWRIGHT_CACHE", "file/cache")
    monkeypatch.setattr(assembler, "ptxas", missing)
    monkeypatch.setattr(doctor, "_error_from", lambda code: "no MLIR" if "ptx" in code else None)
    output = run("doctor", 1).output
    assert all(words in output for words in ("xtc-mlir", "ptxas was not found", "set TILEWRIGHT_CACHE"))


CELL = re.search(r"```\n(%%tile.*?)```", MANUAL, re.DOTALL)[1]
WRONG = CELL.replace("* 2)", "* x)")
CELLS = {
    "load": "%load_ext tilewright",
    "define": CELL,
    "call": "import numpy; print(double.simulate(numpy.ones(2, 'f4')), double.build().target)",
    "module": CELL.replace("--target sm_90a", "m --target sm_80"),
    "target": "print(m.double.build().target)",
    "wrong": WRONG,
    "unchecked": WRONG.replace("%%tile", "%%tile other --no-check"),
    "expected": WRONG.replace("%%tile", "%%tile --expect-error"),
    "unexpected": CELL.replace("%%tile", "%%tile --expect-error"),
    "wrong call": "double(1)",
    "wrong option": CELL.replace("--target", "--taget"),
}
SESSION = """
import json, sys
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output
shell, results = InteractiveShell.instance(), {}
for name, cell in json.load(sys.stdin).items():
    with capture_output() as output:
        ok = shell.run_cell(cell).success
    results[name] = ok, output.stdout + output.stderr
print(json.dumps(results))
"""


def test_a_notebook_session(tmp_path):
    settings = {"input": json.dumps(CELLS), "env": os.environ | {"IPYTHONDIR": str(tmp_path)}}
    done = subprocess.run([sys.executable, "-c", SESSION], capture_output=True, text=True, check=True, **settings)
    cells = {name: SimpleNamespace(ok=ok, text=text) for name, (ok, text) in json.loads(done.stdout).items()}
    assert [name for name, cell in cells.items() if not cell.ok] == [
        "wrong",
        "unexpected",
        "wrong call",
        "wrong option",
    ]
    assert (cells["call"].text, cells["target"].text) == ("[2. 2.] sm_90a\n", "sm_80\n")
    assert cells["wrong"].text.startswith("error[E0201]") and "<cell>:5:" in cells["wrong"].text
    assert cells["expected"].text == cells["wrong"].text
    assert cells["wrong call"].text.startswith("LaunchError: `x`") and "--target" in cells["wrong option"].text
    assert not [name for name, cell in cells.items() if "Traceback" in cell.text]


def test_the_lexer():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]["pygments.lexers"]
    lexer = EntryPoint("tile", declared["tile"], "pygments.lexers").load()()
    for path in (ROOT / "examples").glob("*.tile"):
        styles, texts = zip(*lexer.get_tokens(path.read_text(encoding="utf-8")))
        assert "".join(texts) == path.read_text(encoding="utf-8") and token.Error not in styles
    found = {text: style for style, text in lexer.get_tokens("kernel k(x: &f32[N]):\n  load(x[0 +: 4]).to # if '")}
    assert [found[text] for text in ("kernel", "k", "f32", "load", "+:", "# if '")] == [
        *(token.Keyword, token.Name.Function, token.Keyword.Type),
        *(token.Name.Builtin, token.Operator, token.Comment.Single),
    ]


def test_the_grammar_for_vs_code_knows_every_keyword_and_dtype():
    folder = ROOT / "editors" / "vscode"
    manifest = json.loads((folder / "package.json").read_text())
    assert all((folder / name).exists() for name in manifest["files"] if name != "node_modules")
    rules = json.loads((folder / manifest["contributes"]["grammars"][0]["path"]).read_text())["patterns"]
    patterns = [rule["match"] for rule in rules if "match" in rule]
    assert not [word for word in (*KEYWORDS, *DTYPES) if not any(re.fullmatch(x, word) for x in patterns)]


def test_the_manual_has_the_lines_for_neovim():
    assert (ROOT / "editors" / "neovim" / "tilewright.lua").read_text() in MANUAL
