"""Tuning, against a stand-in for the driver whose clock the tests set."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import fake_cuda
import ml_dtypes
import numpy as np
import pytest
from kernel_texts import TUNED, view

import tilewright as tw
from tilewright.lang.codes import Code
from tilewright.lowering.abi import SlotKind
from tilewright.runtime.devices.cuda import driver
from tilewright.runtime.devices.gpu.device_arrays import DeviceArray
from tilewright.runtime.tuning import workers
from tilewright.runtime.tuning.comparison import difference
from tilewright.semantic.ir.dtypes import BF16

on_gpu = DeviceArray.of


@pytest.fixture(autouse=True)
def folder(monkeypatch, tmp_path):
    monkeypatch.setenv("TILEWRIGHT_TUNING", str(tmp_path / "tuning"))
    return tmp_path / "tuning"


@pytest.fixture
def gpu(monkeypatch):
    """The larger block is the faster."""
    monkeypatch.setenv("TILEWRIGHT_JOBS", "1")
    fake = fake_cuda.install(monkeypatch)
    fake.milliseconds_of = lambda launch: 1 / block_of(launch)
    return fake


def block_of(launch):
    return int(launch.plan.program.statics["BLOCK"])


def ones(size=256, dtype=np.float32):
    return on_gpu(np.ones(size, dtype))


def block_used(gpu, kernel, *arguments, **named):
    kernel(*arguments, **named)
    return block_of(gpu.launches[-1])


def double():
    return tw.compile(TUNED).double


def test_lines_multiply_within_and_add_up_and_tune_is_still_a_name():
    text = """
const WIDE = (4, 8)
kernel k[A: int = 1, T: float = f16, F: fn = abs](x: &mut i64[1]):
    tune A=(1, 1 + 1), T=(f16, bf16)
    tune A=WIDE, F=exp
    tune = 3
    tune += tune
    store(x[0], tune)
"""
    kernel, x = tw.compile(text).k, np.zeros(1, np.int64)
    product = [{"A": a, "T": t} for a in (1, 2) for t in ("f16", "bf16")]
    assert list(kernel.candidates) == [*product, {"A": 4, "F": "exp"}, {"A": 8, "F": "exp"}]
    kernel(x)
    assert x == 6


@pytest.mark.parametrize(
    "line, code, words",
    [
        ("tune BLOK=(1, 2)", Code.PARAMETER, "BLOCK"),
        ("tune warps=(4, 8)", Code.PARAMETER, "warps=WARPS"),
        ("tune BLOCK=(1, 2.5)", Code.PARAMETER, "must be `int`"),
        ("tune BLOCK=()", Code.PARAMETER, "no value"),
        ("tune BLOCK=(N, 2)", Code.NOT_STATIC, "depend on `N`"),
        ("tune BLOCK=(nope, 2)", Code.UNKNOWN_NAME, "nope"),
        ("if N > 1: tune BLOCK=1", Code.MISPLACED, "top of a kernel"),
        ("pass\nfn f():\n    tune BLOCK=1", Code.MISPLACED, "top of a kernel"),
    ],
)
def test_a_wrong_line_is_a_compile_error(line, code, words):
    with pytest.raises(tw.CompileError, match=words) as fault:
        tw.compile(f"kernel k[BLOCK: int = 1](x: &f32[N]):\n    {line}\n")
    assert fault.value.diagnostics[0].code is code


def test_doubling_in_place_gives_two_and_uses_the_winner(gpu):
    kernel, x = double(), ones()
    found = kernel.tune(x)
    assert (x.to_numpy() == 1).all()
    assert found.times == [({"BLOCK": 128}, pytest.approx(1e-3 / 128)), ({"BLOCK": 64}, pytest.approx(1e-3 / 64))]
    assert block_used(gpu, kernel, x) == 128 and (x.to_numpy() == 2).all()
    assert "BLOCK=128" in kernel.build(x).title


def test_a_call_never_tunes_and_tuning_replaces_prepared_launches(gpu, folder):
    kernel, x = double(), ones()
    assert [block_used(gpu, kernel, x) for _ in range(3)] == [32] * 3
    assert len(gpu.launches) == 3 and not folder.exists()
    kernel.tune(x)
    assert [block_used(gpu, kernel, x) for _ in range(3)] == [128] * 3


def test_a_winner_serves_its_own_case_alone(gpu, monkeypatch):
    double().tune(ones(256))
    kernel = double()
    assert [block_used(gpu, kernel, ones(size)) for size in (128, 129, 256, 257)] == [32, 128, 128, 32]
    assert block_used(gpu, kernel, ones(256, np.float16)) == 32
    assert block_used(gpu, kernel, ones(), BLOCK=64) == 64
    assert block_used(gpu, tw.compile(TUNED.replace("* 2", "* 3")).double, ones()) == 32
    monkeypatch.setattr(driver.device(0), "name", "Another GPU")
    assert block_used(gpu, double(), ones()) == 32


def test_a_winner_follows_the_text_and_not_the_path(gpu, tmp_path):
    (tmp_path / "moved.tile").write_text(TUNED)
    double().tune(ones())
    assert block_used(gpu, tw.load(tmp_path / "moved.tile").double, ones()) == 128


def test_candidates_that_do_not_fit_are_dropped_with_a_reason(gpu):
    kernel = tw.compile(TUNED).staged
    found = kernel.tune(ones(256))
    reasons = {candidate["BLOCK"]: reason for candidate, reason in found.dropped}
    assert found.winner == {"BLOCK": 128} and sorted(reasons) == [17, 512]
    assert "N % BLOCK == 0" in reasons[512] and "17" in reasons[17] and reasons[17] in str(found)
    with pytest.warns(tw.CompileWarning, match="tuned to BLOCK=128.*defaults.*N % BLOCK"):
        assert block_used(gpu, kernel, ones(192)) == 32
    with pytest.raises(tw.LaunchError, match="(?s)no candidate.*BLOCK=128, DEPTH=1024: .*shared memory"):
        kernel.tune(ones(), candidates=[{"BLOCK": 128, "DEPTH": 1024}])


def test_a_passed_parameter_is_pinned(gpu):
    kernel, listed = tw.compile(TUNED).staged, [{"BLOCK": b, "DEPTH": d} for b in (64, 128) for d in (1, 2)]
    assert [candidate for candidate, _ in kernel.tune(ones(), DEPTH=4, candidates=listed).times] == [
        {"BLOCK": 128},
        {"BLOCK": 64},
    ]
    assert [block_used(gpu, kernel, ones(), DEPTH=depth) for depth in (4, 2)] == [128, 32]


def test_a_parameter_with_no_default_can_be_tuned(gpu):
    kernel = tw.compile(TUNED.replace("BLOCK: int = 32", "BLOCK: int")).double
    kernel.tune(ones())
    assert block_used(gpu, kernel, ones()) == 128


def test_disagreement_is_an_error_and_stores_nothing(gpu, folder):
    with pytest.raises(tw.LaunchError, match=r"disagree.*BLOCK=64.*BLOCK=128.*`y` at \[0\] is 65.0 .* 129.0"):
        tw.compile(TUNED).wrong.tune(ones())
    assert not folder.exists()


def test_copies_keep_strides_alignment_and_aliases(gpu):
    kernel, data = tw.compile(TUNED).staged, on_gpu(np.arange(1024, dtype=np.float32))
    x, beside = view(data, 513, (256,), (-2,)), view(data, 2, (256,), (2,))
    for y, distance in ((x, 0), (beside, -511 * 4)):
        gpu.launches.clear()
        kernel.tune(x, y=y, candidates=[{"BLOCK": 64}, {"BLOCK": 128}])
        for launch in gpu.launches:
            pointers = launch.of(SlotKind.POINTER)
            assert pointers["y"] - pointers["x"] == distance and pointers["x"] != x.memory.address
            assert pointers["x"] % 256 == x.memory.address % 256 and launch.plan.tensors["x"].strides == (-2,)
    assert gpu.launches and (data.to_numpy() == np.arange(1024)).all()


@pytest.mark.parametrize(
    "a, b, dtype, involved, agree",
    [
        ([1, 1e-9], [1 + 1e-5, -1e-9], np.float32, [], True),
        ([1, 1], [1.01, 1], np.float32, [], False),
        ([1, 1], [1.01, 1], np.float32, [BF16], True),
        ([1, 1], [1.01, 1], ml_dtypes.bfloat16, [], True),
        ([1, 1], [1.2, 1], ml_dtypes.bfloat16, [], False),
        ([np.nan, np.inf, 0.0], [-np.nan, np.inf, -0.0], np.float16, [], True),
        ([np.inf, 1], [np.inf, 2], np.float32, [], False),
        ([1, 1], [np.nan, 1], np.float32, [], False),
        ([1 << 60], [(1 << 60) + 1], np.int64, [BF16], False),
    ],
)
def test_the_tolerance_follows_the_dtypes(a, b, dtype, involved, agree):
    assert (difference(np.array(a, dtype), np.array(b, dtype), involved) is None) == agree


def test_concurrent_writers_lose_nothing(gpu):
    sizes = [64, 128, 256, 512]
    gpu.on_launch, gpu.milliseconds_of = lambda launch: None, None
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda size: double().tune(ones(size)), sizes))
    assert [block_used(gpu, double(), ones(size)) for size in sizes] == [64] * 4


@pytest.mark.parametrize("text", ["", '{"version": 1, "winner": {"BLOCK": [1]}}', "[]"])
def test_a_damaged_file_is_reported_and_kept(gpu, text):
    path = double().tune(ones()).path
    path.write_text(text)
    with pytest.warns(tw.CompileWarning, match="is not used"):
        assert block_used(gpu, kernel := double(), ones()) == 32
    with pytest.warns(tw.CompileWarning, match="was moved"):
        kernel.tune(ones())
    assert [kept.read_text() for kept in path.parent.glob("*.damaged")] == [text]
    assert json.loads(path.read_text())["winner"] == {"BLOCK": 128}


def test_a_newer_file_is_never_replaced(gpu):
    kernel = double()
    path = kernel.tune(ones()).path
    path.write_text('{"version": 2}')
    with pytest.warns(tw.CompileWarning, match="not stored.*version 2"):
        assert kernel.tune(ones()).path is None
    assert path.read_text() == '{"version": 2}' and block_used(gpu, kernel, ones()) == 128


def test_a_folder_that_cannot_be_written_is_a_warning(gpu, folder):
    folder.write_text("a file")
    with pytest.warns(tw.CompileWarning, match="lasts only for this process"):
        assert double().tune(ones()).winner == {"BLOCK": 128}


@pytest.mark.parametrize(
    "candidates, words",
    [([], "no candidates"), ([{"BLOK": 1}], "BLOCK"), ({"BLOCK": 1}, "list of"), ([{"BLOCK": (1, 2)}], "one value")],
)
def test_wrong_candidates_are_refused(gpu, candidates, words):
    with pytest.raises(tw.LaunchError, match=words):
        double().tune(ones(), candidates=candidates)


def test_what_cannot_be_timed_says_so(gpu, monkeypatch):
    x = ones()
    with pytest.raises(tw.LaunchError, match="empty grid"):
        double().tune(ones(0))
    gpu.capturing = True
    with pytest.raises(tw.LaunchError, match="captured"):
        double().tune(x)
    with pytest.raises(tw.LaunchError, match="tensors are on the CPU"):
        double().tune(np.ones(4, np.float32))
    monkeypatch.setattr(driver, "bindings", lambda: None)
    with pytest.raises(tw.LaunchError, match="GPU, and there is none"):
        double().tune(np.ones(4, np.float32))


def test_a_terminal_gets_a_progress_bar(gpu, capsys, monkeypatch):
    double().tune(ones())
    assert not capsys.readouterr().err
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    double().tune(ones())
    assert "] 6/6" in capsys.readouterr().err


def test_workers_leave_the_same_builds_in_the_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("TILEWRIGHT_JOBS", "2")
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path / "theirs"))
    builds, steps = [double().build(BLOCK=block) for block in (64, 128, 256)], []
    workers.compile_ahead(builds, lambda: steps.append(None))
    assert len(steps) == 3 and all(build.is_cached for build in builds)
    theirs = builds[0].ptx
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path / "ours"))
    assert double().build(BLOCK=64).ptx == theirs
