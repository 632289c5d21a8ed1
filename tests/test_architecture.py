import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SOURCES = sorted((ROOT / "tilewright").rglob("*.py"))
ORDER = ["lang", "layouts", "targets", "semantic", "lowering", "simulator", "runtime", "library", "api", "__init__"]
ORDER += ["tools", "__main__"]
WITHOUT_TOOLCHAIN = "import sys; sys.modules.update(mlir=None, cuda=None, torch=None)\n"


def part_of(path):
    return path.relative_to(ROOT / "tilewright").parts[0].removesuffix(".py")


def imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "imports are absolute"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def own_imports(tree):
    names = ([*name.split("."), ""] for name in imports(tree))
    return {name[1] if name[1] in ORDER else "__init__" for name in names if name[0] == "tilewright"}


@pytest.fixture(scope="module")
def trees():
    return {path: ast.parse(path.read_text(encoding="utf-8")) for path in SOURCES}


def test_imports_point_one_way(trees):
    backwards = [
        (str(path.relative_to(ROOT)), part)
        for path, tree in trees.items()
        for part in own_imports(tree)
        if ORDER.index(part) > ORDER.index(part_of(path))
    ]
    assert not backwards


def test_no_cycle_hides_in_a_local_import(trees):
    functions = [(path, node) for path, tree in trees.items() for node in ast.walk(tree)]
    assert not [
        (path.name, node.name) for path, node in functions if type(node) is ast.FunctionDef and own_imports(node)
    ]


def test_only_lowering_imports_mlir_and_nothing_imports_torch(trees):
    found = {(name.split(".")[0], part_of(path)) for path, tree in trees.items() for name in imports(tree)}
    assert {part for package, part in found if package == "mlir"} <= {"lowering"}
    assert "torch" not in dict(found)


def test_back_ends_share_only_what_is_common_and_nothing_else_imports_mlir(trees):
    backends = ROOT / "tilewright" / "lowering" / "backends"
    for path, tree in trees.items():
        names = [name.split(".") for name in imports(tree)]
        if backends not in path.parents:
            assert not [name for name in names if name[0] == "mlir"], path
            continue
        own = path.relative_to(backends).parts[0]
        used = {name[3] for name in names if name[:3] == ["tilewright", "lowering", "backends"]}
        assert used <= {own, "common"}, path
        assert own == "nvidia" or not [name for name in names if "nvvm" in name], path


def test_files_are_short_and_named_for_one_idea():
    paths = [path for folder in ("tilewright", "tests", "benchmarks") for path in (ROOT / folder).rglob("*.py")]
    assert not [path for path in paths if len(path.read_bytes().splitlines()) > 600]
    assert not [path for path in paths if path.stem in ("utils", "util", "helpers", "misc")]


def python(code):
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_checking_needs_neither_mlir_nor_cuda():
    code = "from tilewright.tools.cli import tile; tile(['check', 'examples/matmul_hopper.tile', '--target', 'sm_90a'])"
    assert "ok" in python(WITHOUT_TOOLCHAIN + code)


def test_simulating_needs_neither_mlir_nor_cuda():
    code = "import numpy, tilewright; x = numpy.ones(3); print(tilewright.load('examples/add.tile').add.simulate(x, x))"
    assert python(WITHOUT_TOOLCHAIN + code) == "[2. 2. 2.]\n"


def test_compiling_without_mlir_says_what_to_install():
    code = """
import tilewright as tw
try:
    tw.load('examples/add.tile').add.build().mlir
except tw.Error as fault:
    print(fault)
"""
    assert "pip install xtc-mlir-python-bindings" in python(WITHOUT_TOOLCHAIN + code)
