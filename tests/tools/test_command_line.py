import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import fake_cuda
import ml_dtypes
import numpy as np
import pytest
from cases import EXAMPLES
from click.testing import CliRunner

import tilewright as tw
from tilewright.lowering.backends.nvidia import toolchain
from tilewright.runtime.devices.cuda import driver
from tilewright.tools.cli import tile

X = np.arange(12, dtype=np.float32)
FILES = {
    "typo.tile": "kernel k(x: &mut f32[N]):\n    launch grid=1\n    store(x[0], lod(x[1]))\n",
    "race.tile": "kernel k() -> (y: i32[1]):\n    launch grid=2\n    store(y[0], program_id(0).to(i32))\n",
    "bump.tile": "kernel k(x: &mut f32[N], by: f32):\n    launch grid=1\n    store(x[0], load(x[0]) + by)\n",
    "narrow.tile": "kernel k(x: &bf16[N]) -> (y: bf16[N]):\n    store(y[0 +: 16], load(x[0 +: 16]))\n",
    "empty.tile": "",
    "text.npy": "1, 2, 3",
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("add", "softmax", "transpose", "matmul_hopper"):
        shutil.copy(EXAMPLES / f"{name}.tile", tmp_path)
    for name, text in FILES.items():
        Path(name).write_text(text)
    Path("latin.tile").write_bytes(b"# caf\xe9\n")
    np.save("x.npy", X)


def run(line, status=0):
    done = CliRunner().invoke(tile, line.split(), catch_exceptions=False)
    assert done.exit_code == status, done.output
    return done


def test_check_names_each_instance_and_its_sample_dimensions():
    lines = run("check add.tile transpose.tile -D N=77 --target sm_80").stdout.splitlines()
    assert len(lines) == 3 and lines[0] == "add.tile: ok: add[T=f32, BLOCK=1024] for sm_80, with N=77"
    assert len(run("check transpose.tile -k transpose").stdout.splitlines()) == 1


def test_check_goes_on_after_an_error():
    done = run("check typo.tile add.tile latin.tile", 1)
    assert "did you mean `load`" in done.stderr and "UTF-8" in done.stderr and "add.tile: ok" in done.stdout


def test_check_as_json():
    report = json.loads(run("check typo.tile add.tile --json", 1).stdout)
    assert [(x["code"], x["file"], x["line"]) for x in report["diagnostics"]] == [("E0101", "typo.tile", 3)]
    assert not report["ok"] and report["checked"][0]["kernel"] == "add"
    assert not json.loads(run("check softmax.tile -D T=i8 --json", 1).stdout)["ok"]


def test_build_writes_each_stage():
    assert "sm_80" in run("build add.tile --emit ptx --target sm_80 -D BLOCK=256").stdout
    assert "f16" in run("build add.tile --emit ir -D T=f16").stdout
    run("build add.tile -o out/add.cubin")
    assert Path("out/add.cubin").read_bytes() == run("build add.tile --emit cubin").stdout_bytes


@pytest.mark.parametrize("how", ["", "--simulate", "--target cpu"])
def test_run_writes_results(how):
    np.save("big.npy", X.astype(">f4"))
    run(f"run add.tile x=x.npy y=big.npy -o out {how}")
    np.testing.assert_array_equal(np.load("out/out.npy"), 2 * X)


def test_missing_inputs_are_seeded_and_sized_by_the_others():
    for name, seed in [("a", 0), ("b", 0), ("c", 1)]:
        assert "random: y" in run(f"run add.tile x=x.npy -o {name} --seed {seed}").stdout
    a, b, c = (np.load(f"{name}/out.npy") for name in "abc")
    assert a.shape == X.shape and (a == b).all() and (a != c).all()
    assert "y: f16[3, 5]" in run("run softmax.tile -D M=3 -D N=5 -D T=f16").stdout


def test_written_arguments_are_outputs_but_never_replace_an_input():
    run("run bump.tile x=x.npy by=2.5 -o out")
    assert "would be overwritten" in run("run bump.tile x=x.npy by=2.5 -o .", 2).stderr
    assert (np.load("out/x.npy")[0], np.load("x.npy")[0]) == (2.5, 0)


def test_narrow_floats_round_trip():
    np.save("raw.npy", X.astype(ml_dtypes.bfloat16))
    run("run narrow.tile x=raw.npy -o a")
    run("run add.tile x=a/y.npy y=raw.npy -D T=bf16 -o b")
    np.testing.assert_array_equal(np.load("b/out.npy"), 2 * X)
    np.save("fine.npy", X + 0.001)
    assert "would round" in run("run narrow.tile x=fine.npy", 1).stderr
    assert "-D T=bf16" in run("run add.tile x=raw.npy", 1).stderr


def test_a_trace_is_written_even_after_an_error():
    run("run race.tile --trace race.json", 1)
    assert "traceEvents" in json.loads(Path("race.json").read_text())
    run("run matmul_hopper.tile -D M=8 -D N=8 -D K=8 --target sm_90a --trace t.json")
    assert json.loads(Path("t.json").read_text())["traceEvents"]


def test_bench_reports_a_time():
    assert "the median of 2 calls" in run("bench add.tile -D N=100 --repeats 2").stdout


def test_run_and_bench_use_a_gpu_through_the_driver(monkeypatch):
    gpu = fake_cuda.install(monkeypatch)
    assert "Fake GPU" in run("run add.tile x=x.npy y=x.npy -o out").stdout
    np.testing.assert_array_equal(np.load("out/out.npy"), 2 * X)
    assert "Fake GPU" in run("run race.tile").stdout and len(gpu.launches) == 2
    assert "2 us, the median of 50" in run("bench add.tile -D N=100").stdout


@pytest.mark.parametrize(
    "line, status, words",
    [
        ("check", 2, "Missing"),
        ("check missing.tile", 2, "does not exist"),
        ("check .", 2, "directory"),
        ("check add.tile -k ad", 2, "did you mean `add`"),
        ("check add.tile -D BLOK=4", 2, "did you mean `BLOCK`"),
        ("check add.tile -D BLOCK", 2, "NAME=VALUE"),
        ("check add.tile -D BLOCK=4 -D BLOCK=8", 2, "twice"),
        ("check add.tile --target sm_1", 2, "sm_90a"),
        ("check add.tile -D BLOCK=many", 1, "BLOCK"),
        ("check add.tile -D N=-1", 1, "`N`"),
        ("check transpose.tile --strict", 1, "E0303"),
        ("check matmul_hopper.tile --target sm_80", 1, "E0401"),
        ("build transpose.tile", 2, "-k"),
        ("build empty.tile", 1, "no kernel"),
        ("build typo.tile", 1, "E0101"),
        ("build add.tile --target cpu --emit ptx", 2, "no stage `ptx`"),
        ("build add.tile --emit linalg", 2, "--target cpu"),
        ("build add.tile --emit ir -o add.tile", 2, "would be overwritten"),
        ("build add.tile --emit ir -o x.npy/add.ir", 2, "x.npy"),
        ("run add.tile x.npy", 2, "NAME=VALUE"),
        ("run add.tile z=x.npy", 2, "`z`"),
        ("run add.tile x=missing.npy", 2, "missing.npy"),
        ("run add.tile x=text.npy", 1, "not a .npy file"),
        ("run add.tile x=empty.tile", 1, "not a .npy file"),
        ("run add.tile -o x.npy", 2, "file"),
        ("run add.tile -D N=1000000000000000", 1, "random `x`"),
        ("run softmax.tile x=x.npy", 1, "`x`"),
        ("run bump.tile by=much", 1, "`by`"),
        ("run race.tile --simulate", 1, "race"),
        ("layout 3 --shape 4", 1, "not a layout"),
        ("layout swizzled(1,1,1,[0]) --shape four", 2, "--shape"),
    ],
)
def test_a_mistake_gets_a_message_and_its_status(line, status, words):
    assert words in run(line, status).stderr


def test_a_closed_pipe_is_quiet():
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "tilewright", "build", "add.tile", "--emit", "ir"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(EXAMPLES.parent), *sys.path])}
    assert subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, env=environment).stderr == b""
    os.close(writer)


def test_the_demo_matches_numpy():
    done = subprocess.run([sys.executable, EXAMPLES / "demo.py"], capture_output=True, text=True)
    assert done.returncode == 0 and "cubin" in done.stdout and "matches NumPy" in done.stdout, done.stderr


def test_tune_needs_a_gpu_and_stores_the_winner(monkeypatch):
    Path("k.tile").write_text("kernel k[B: int](x: &mut f32[N]):\n    tune B=(32, 17)\n    store(x[0 +: B], 1)\n")
    monkeypatch.setenv("TILEWRIGHT_TUNING", "winners")
    monkeypatch.setattr(driver, "bindings", lambda: None)
    done = CliRunner().invoke(tile, ["tune", "k.tile"])
    assert done.exit_code == 1 and "on a GPU, and there is none" in done.output
    fake_cuda.install(monkeypatch)
    shown = CliRunner().invoke(tile, ["tune", "k.tile", "-D", "N=100"], catch_exceptions=False).output
    (stored,) = Path("winners").glob("*/*.json")
    assert "dropped  B=17" in shown and f"the winner is B=32, stored in {stored}" in shown
    assert json.loads(stored.read_text())["case"]["sizes"] == {"N": 128}


def test_checking_imports_only_what_it_needs():
    code = f"""
import sys
from tilewright.tools.cli import tile
try:
    tile(["check", "matmul_hopper.tile", {str(EXAMPLES / "matmul.tile")!r}, "--target", "sm_90a"])
finally:
    print([name for name in ("mlir", "ml_dtypes", "tilewright.simulator.agents") if name in sys.modules])
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path + [str(EXAMPLES.parent)])}
    assert subprocess.check_output([sys.executable, "-c", code], text=True, env=environment).endswith("[]\n")


@pytest.mark.parametrize(
    ("capability", "option", "words"),
    [
        ((7, 0), "", "is too old for even sm_75"),
        ((7, 5), "--target sm_80", "is too old for sm_80"),
        ((8, 6), "--target sm_90a", "is too old for sm_90a"),
        ((12, 0), "--target sm_90a", "cannot run sm_90a"),
    ],
)
def test_a_gpu_that_cannot_run_the_target_gives_way_to_the_cpu(monkeypatch, capability, option, words):
    fake = fake_cuda.install(monkeypatch, capability=capability)
    said = rf"on the CPU, as cuda:0 .*capability {capability[0]}\.{capability[1]}\) {words}"
    assert re.search(said, run(f"run add.tile x=x.npy y=x.npy -o out {option}").stdout)
    assert [np.load(path).tolist() for path in Path("out").iterdir()] == [(2 * X).tolist()]
    assert re.search(said, run(f"bench add.tile -D N=8 --repeats 1 {option}").stdout)
    assert words in run(f"tune add.tile {option}", 1).stderr and not fake.launches


@pytest.mark.parametrize(("capability", "words"), [((8, 0), "is too old for"), ((12, 0), "cannot run")])
def test_a_gpu_that_lacks_a_feature_gives_way_to_the_cpu(monkeypatch, capability, words):
    fake = fake_cuda.install(monkeypatch, capability=capability)
    np.save("a.npy", np.ones((128, 64), np.float16)), np.save("b.npy", np.ones((256, 64), np.float16))
    call = "matmul_hopper.tile a=a.npy b=b.npy"
    for done in run(f"run {call} -o out"), run(f"bench {call} --repeats 1"):
        assert re.search(f"on the CPU, as cuda:0 .* {words} sm_90a", done.stdout)
        assert "the target is sm_90a instead" in done.stderr
    assert [np.unique(np.load(path)).tolist() for path in Path("out").iterdir()] == [[64]] and not fake.launches
    assert "E0401" in run(f"run {call} --target sm_80", 1).stderr


def test_a_sweep_that_the_gpu_can_run_in_part_stays_there(monkeypatch):
    fake_cuda.install(monkeypatch, capability=(8, 0))
    Path("pairs.tile").write_text("kernel k[C: int = 1]() -> (y: f32[8] = 0):\n    launch grid=2, cluster=C\n")
    table = run("bench pairs.tile --sweep C=2,1 --repeats 1", 1).stdout
    assert "`k` on cuda:0" in table and re.search("2 +failed: .*E0401", table)


def test_timings_do_each_step_once(monkeypatch):
    steps = []

    def counted(step):
        return lambda *arguments: steps.append(step.__name__) or step(*arguments)

    for name in "build_module", "_to_llvm_dialect", "assemble":
        monkeypatch.setattr(toolchain, name, counted(getattr(toolchain, name)))
    seconds = tw.load("add.tile", target="sm_90a").add.build().timings()
    assert list(seconds) == ["imports", "ir", "mlir", "llvm", "ptx", "cubin"]
    assert steps == ["build_module", "_to_llvm_dialect", "assemble"]
