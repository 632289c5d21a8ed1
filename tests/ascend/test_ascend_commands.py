"""What `tile check` and `tile build` say and write for Ascend. A script stands in for the vendor's compiler."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from ascend.upstream import TARGET, arguments_of
from cases import EXAMPLES, example
from click.testing import CliRunner

import tilewright as tw
from tilewright.tools.cli import tile


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setitem(sys.modules, "ascendnpuir", None)
    shutil.copy(EXAMPLES / "add.tile", tmp_path)


def run(line, status=0):
    done = CliRunner().invoke(tile, [*line.split(), "--target", TARGET], catch_exceptions=False)
    assert done.exit_code == status, done.output
    return done


def install(body):
    """The script has `source`, `out` and `options`."""
    start = "import os, sys; from pathlib import Path\nsource, *options, _, out = sys.argv[1:]; out = Path(out)"
    Path("bishengir-compile").write_text(f"#!{sys.executable}\n{start}\n{body}\n")
    Path("bishengir-compile").chmod(0o755)


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("store(y, cumsum(v, axis=0))", "`cumsum`, which needs `scan`,"),
        ("store(y, sort(v))", "`sort`"),
        ("store(y, v.flip(0))", "`flip`"),
        ("atomic_add(y, v)", "`atomic_add`"),
        ("store(y, load(x[arange(64) // 2]))", "`load` with a tile of indices (a gather)"),
        ("store(y[63 - arange(64)], v)", "`store` with a tile of indices (a scatter)"),
        ("store(y[0:8], v[load(x[0]).to(i32) +: 8])", "this window of a tile, which needs `gather`,"),
        ("store(y, fmod(v, 3))", "`fmod`"),
        ("store(y, (v.to(f64) * 3).to(f32))", "`f64`"),
        ("store(y, v.to(f8e5m2).to(f32))", "`f8e5m2`"),
        ("store(y, v.to(u64).to(i32).to(f32))", "a cast from `f32` to `u64`"),
        ("store(y, v @ blocked([1], [32], [4], [0]))", "a written layout"),
        ("store(shared(f32[64]), v)", "`shared`"),
        ("print(v)", "`print`"),
        ("assert v > 0", "`assert`"),
    ],
)
def test_check_names_what_is_not_covered(line, named):
    Path("k.tile").write_text(f"kernel k(x: &f32[64]) -> (y: f32[64]):\n    v = load(x)\n    {line}\n")
    said = run("check k.tile", 1).stderr
    assert f"error[E0401]: {named} is not available on {TARGET}\n --> k.tile:3:" in said and "found 1 error" in said


def test_each_missing_op_of_an_explicit_kernel_is_named_once():
    with pytest.raises(tw.CompileError) as caught:
        list(tw.compile(example("matmul_async"), target=TARGET))[-1].build()
    messages = [found.message for found in caught.value.diagnostics]
    assert len(messages) == len(set(messages)) and any("`copy_async`" in message for message in messages)


def test_checking_and_emitting_need_no_mlir():
    code = "import sys; sys.modules.update(mlir=None); from tilewright.tools.cli import tile; tile()"
    done = subprocess.run([sys.executable, "-c", code, "build", "add.tile", "--target", TARGET], capture_output=True)
    assert b"func.func @add(" in done.stdout, done.stderr


def test_the_function_says_what_a_launcher_needs():
    source = """
    kernel k(x: &f16[M, N], total: &mut f32[1], unused: &bool[M], by: f16) -> (y: f32[M] = 1):
        launch grid=cdiv(M, 2)
        require N <= 64, "func.func @other"
        store(y[program_id(0)], sum(load(x[num_sms(), 0 +: 64])) * by)
        store(total, load(total) + 1)
    """
    text = tw.compile(source, target=TARGET).k.build().linalg
    declared = [f"{name}: {kind}" for kind, name in arguments_of(text)]
    assert declared[2:-6] == [
        *("x: memref<?xf16>", "stride 0 of x: i64", "total: memref<?xf32>", "unused: memref<?xi8>", "by: f32"),
        *("y: memref<?xf32>", "M: i64", "N: i64", "num_sms(): i64"),
    ]
    assert declared[-6:] == [f"{name}({axis}): i32" for name in ("num_programs", "program_id") for axis in range(3)]
    assert re.findall(r"tt.tensor_kind = (\d) : i32", text) == ["0", "2", "0", "1"]
    assert all(part in text for part in ("func.func @k(", 'mix_mode = "aiv"', "f32[M] = 1", "cdiv(M, 2)", "N <= 64"))
    assert "@other" not in text
    with pytest.raises(tw.LaunchError, match="N = 65"):
        tw.compile(source, target=TARGET).k.build(np.ones((2, 65), "f2"), np.ones(1, "f4"), np.ones(2, bool), 1.0)
    assert 'mix_mode = "mix"' in tw.compile(example("matmul"), target=TARGET).matmul.build().linalg


def test_a_build_has_no_gpu_code_and_refuses_strides_that_it_cannot_take():
    add, x = tw.load("add.tile", target=TARGET).add, np.ones(8, np.float32)
    for attribute in ("ptx", "mlir", "registers"):
        with pytest.raises(tw.Error, match="ir, linalg, npubin"):
            getattr(add.build(x, x), attribute)
    with pytest.raises(tw.LaunchError, match="`y` must be contiguous"):
        add.build(x, x[::-1])
    assert (add(x, x) == 2).all() and f"on the CPU, as {TARGET} has no launcher" in run("run add.tile -D N=5").output


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("build add.tile --emit ptx", "it has ir, linalg, npubin"),
        ("build add.tile -X --save-temps=x", "goes with --emit npubin"),
        ("build add.tile --configs add.tile -o a.twb", "builds for GPUs"),
        ("explain add.tile", "no layouts to explain"),
    ],
)
def test_usage_errors(line, said):
    assert said in run(line, 2).stderr


def test_the_binary_is_made_from_the_emitted_text_with_the_options_last():
    install("out.write_text(' '.join(options) + Path(source).read_text())")
    run("build add.tile -o add.mlir")
    run("build add.tile -o add.o -X --target=Ascend910B4 --npu-option=--block-dim=2")
    assert Path("add.o").read_text().endswith("=true --target=Ascend910B4 --block-dim=2" + Path("add.mlir").read_text())
    assert tw.load("add.tile", target=TARGET).add.build().npubin == run("build add.tile --emit npubin").stdout_bytes


def test_the_library_for_the_host_is_not_lost():
    install("out.write_text('code'); out.with_name('libkernel.so').write_text('sizes')")
    assert "libadd.so" in run("build add.tile -o add.o").stderr and Path("libadd.so").read_text() == "sizes"
    assert "name a file with -o" in run("build add.tile --emit npubin", 1).stderr


_NO_HIVMC = "print('[ERROR] Cannot find hivmc under $PATH')"
_AT_THE_SUM = '1 + next(i for i, line in enumerate(open(source)) if "addf" in line)'


@pytest.mark.parametrize(
    ("script", "said"),
    [
        (None, "needs `bishengir-compile`, which is not installed"),
        (f"{_NO_HIVMC}; sys.exit('error: External hivmc run fails')", "its last stage, `hivmc`, is not installed"),
        ("sys.exit('error: External hivmc run fails')", "E0501]: `hivmc`, the last stage"),
        (f"{_NO_HIVMC}; sys.exit(f'loc(\"{{source}}\":{{{_AT_THE_SUM}}}:3): error: no')", "add.tile:4:29"),
        ("sys.stdout.buffer.write(b'\\xff'); out.write_text('half'); os.abort()", "crashed, with signal 6"),
        ("pass", "wrote no binary"),
    ],
)
def test_a_failure_is_explained_and_the_old_file_stays(script, said):
    if script:
        install(script)
    Path("add.o").write_text("old")
    assert said in run("build add.tile -o add.o", 1).stderr and Path("add.o").read_text() == "old"
