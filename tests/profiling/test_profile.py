"""`kernel.profile` and `tile profile` from end to end, with the emulator in the place of a GPU."""

import json
from pathlib import Path
from types import SimpleNamespace

import emulated_gpu
import ml_dtypes
import numpy as np
import planted
import pytest
from cases import EXAMPLES
from click.testing import CliRunner
from planted import line_of, matrices, ones

import tilewright as tw
from tilewright.runtime.devices.cuda import driver, inventory
from tilewright.runtime.devices.gpu import launch
from tilewright.runtime.devices.gpu.device_arrays import DeviceArray
from tilewright.runtime.profiling import recorder
from tilewright.tools.cli import tile

COUNTING = """kernel count(x: &mut f32[N]) -> (y: f32[N], calls: i32[1] = 0):
    launch grid=cdiv(N, 128)
    at = program_id(0) * 128
    v = load(x[at +: 128])
    assert v >= 0, "negative"
    if at == 0:
        print("first")
    store(x[at +: 128], v + 1)
    store(y[at +: 128], v)
    atomic_add(calls[0], 1)
"""


@pytest.fixture
def gpu(monkeypatch):
    return emulated_gpu.install(monkeypatch)


def command(*arguments):
    return CliRunner().invoke(tile, ["profile", *map(str, arguments)], catch_exceptions=False)


def ragged(*lengths):
    kernel = tw.compile(planted.SOURCE).ragged
    return kernel.profile(ones(len(lengths), 20480), DeviceArray.of(np.int32(lengths)))


def test_a_matmul_has_its_roles_flops_and_bytes(gpu):
    found = tw.load(EXAMPLES / "matmul.tile").matmul.profile(*matrices(256, 192)).json()
    shares = {role["name"]: role["shares"] for role in found["roles"]}
    assert [sum(each.values()) for each in shares.values()] == pytest.approx([1, 1])
    assert shares["producer"]["empty"] > 0 == shares["consumer"]["empty"]
    assert shares["consumer"]["full"] > 0 and shares["consumer"]["mma"] > 0 == shares["producer"]["mma"]
    assert found["usage"]["flops"] == 2 * 256 * 256 * 192
    assert found["usage"]["dram_bytes"] == 2 * (2 * 256 * 192 + 256 * 256)
    assert found["usage"]["requested_bytes"] == found["usage"]["dram_bytes"] + 2 * 256 * 192
    assert found["slowdown"] == pytest.approx(0.05) and found["dropped"] == 0


@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
def test_flops_are_counted_with_no_roles_too(monkeypatch, target):
    emulated_gpu.install(monkeypatch, capability=(int(target[3]), 0))
    found = tw.compile(planted.SOURCE).unpipelined.profile(*matrices(128, 128)).json()
    assert found["usage"]["flops"] == 2 * 128**3 and target in found["title"]


@pytest.mark.parametrize(
    "value, moved",
    [
        ("load(wide[0 +: 128, 0])", 128 * 32),
        ("sum(load(narrow[0 +: 128, :]), axis=1)", 128 * 8),
        ("load(wide[0, 3 + arange(128)])", 17 * 32),
        ("load(wide[1, load(at)])", 128 * 4 + 4 * 32),
        ("full(f32[128], 1) * load(wide[0, 0]) * load(wide[0, 1])", 32),
        ("load(wide[0, 0 +: 128]) + load(wide[0, 64 +: 128])", 192 * 4),
        ("load(wide[0, 0 +: 128], mask=arange(128) < 20)", 3 * 32),
        ("load(wide[0, 250 +: 128]) + load(wide[500, 0 +: 128])", 32),
        ("atomic_add(counts[0 +: 128], 1).to(f32)", 2 * 128 * 4),
        ("atomic_load(wide[0, 0 +: 128])", 128 * 4),
    ],
)
def test_each_sector_counts_once(gpu, value, moved):
    signature = "(wide: &f32[M, N], narrow: &f32[R, 2], at: &i32[128]) -> (y: f32[128], counts: i32[999] = 0)"
    source = f"kernel k{signature}:\n    store(y, {value})\n"
    at = DeviceArray.of(np.arange(128, dtype=np.int32) % 4 * 50)
    found = tw.compile(source).k.profile(ones(128, 256), ones(4096, 2), at)
    assert found.json()["usage"]["dram_bytes"] == moved + 128 * 4


def test_an_atomic_store_only_writes(gpu):
    found = tw.compile("kernel k(x: &mut i32[128]):\n    atomic_store(x, 1)\n").k.profile(ones(128, dtype=np.int32))
    assert found.json()["usage"]["dram_bytes"] == 128 * 4


def test_tma_counts_the_last_sector_of_a_row_that_the_edge_cuts(gpu):
    source = """kernel k(x: &f32[M, N]) -> (y: f32[8, 32]):
    stage, full = shared(f32[8, 32]), mbarriers(1)
    expect(full[0], stage.bytes)
    tma_load(stage, x[0 +: 8, 0 +: 32], full[0])
    wait(full[0], 0)
    store(y, load(stage))
"""
    x = ones(8, 64)
    x.memory = x.memory._replace(shape=(8, 8), address=x.memory.address + 16)
    assert tw.compile(source).k.profile(x).json()["usage"]["dram_bytes"] == 8 * 64 + 8 * 32 * 4


def test_tensors_that_overlap_count_once(gpu):
    x = ones(1024)
    assert tw.load(EXAMPLES / "add.tile").add.profile(x, x).json()["usage"]["dram_bytes"] == 2 * 4096


def test_tma_counts_only_what_is_inside_the_tensor(gpu):
    found = tw.compile(planted.SOURCE).ring.profile(ones(40, 64)).json()
    assert found["usage"]["dram_bytes"] == (40 + 4) * 64 * 4


@pytest.mark.parametrize("producer", ["warps=1", ""])
def test_warps_with_no_role_do_not_count(gpu, producer):
    source = f"""from std import Ring
kernel k(x: &f32[M, 32]) -> (y: f32[M, 32], done: i32[1]):
    ring = Ring.create(1, [f32[8, 32]])
    specialize:
        role producer({producer}):
            for at in range(0, M, 8):
                ring.fill([x[at +: 8, :]])
        role consumer(warps=1):
            for at in range(0, M, 8):
                stage = ring.take()
                store(y[at +: 8, :], load(stage[0]))
                ring.release()
    store(done[0], 1)
"""
    kernel = tw.compile(source).k
    findings = kernel.profile(ones(256, 32))._findings
    assert findings.totals.main_role == "consumer" and findings.bound.line == (__file__, kernel.span.line + 8)


def test_a_long_block_is_blamed_on_the_outer_loop(gpu):
    source = """fn halved(v, times):
    for i in range(times):
        v = v * 0.5
    return v
kernel k(counts: &i32[B], times: i32) -> (y: f32[B, 128]):
    launch grid=B
    v = full(f32[128], 1)
    for step in range(load(counts[program_id(0)])):
        v = halved(v, times)
    store(y[program_id(0), :], v)
"""
    kernel = tw.compile(source).k
    loop = kernel.profile(DeviceArray.of(np.int32([1, 10, 1])), 3).json()["longest_block"]["loop"]
    assert (loop["line"], loop["iterations"]) == (kernel.span.line + 3, 10)


@pytest.mark.parametrize("resident", [False, True])
def test_probes_are_held_to_the_real_occupancy(gpu, monkeypatch, resident):
    def blocks_per_sm(function, threads, shared_bytes):
        return 1 if is_unheld(gpu.functions[int(function) - 1].build.lowered) else 2

    def is_unheld(lowered):
        return (lowered.probes or lowered.marks_sectors) and not lowered.least_blocks_per_sm

    monkeypatch.setattr(gpu, "_cuOccupancyMaxActiveBlocksPerMultiprocessor", blocks_per_sm)
    launch = f"launch grid=2 * num_sms(), resident={resident}"
    kernel = tw.compile(f"kernel k(x: &mut f32[N]):\n    {launch}\n    store(x[program_id(0)], 1)\n").k
    assert ("4 blocks run at once instead of 8" in " ".join(kernel.profile(ones(8)).json()["notes"])) != resident
    gpu.milliseconds_of = lambda launch: 2 if is_unheld(launch.build.lowered) else 1

    found = kernel.profile(ones(8)).json()
    assert (found["slowdown"], found["notes"]) == (0, []) and ".minnctapersm 2" in gpu.launches[-1].build.ptx


def test_a_block_that_outlasts_the_clock_is_refused(gpu, monkeypatch):
    monkeypatch.setattr(recorder, "_LONGEST_BLOCK_NS", 100)
    with pytest.raises(tw.LaunchError, match="runs for over a second"):
        ragged(4096)


def test_tensors_stay_as_they_were_and_the_log_is_read_once(gpu, monkeypatch):
    reports = []
    monkeypatch.setattr(launch, "device_log", SimpleNamespace(report=lambda *arguments: reports.append(arguments)))
    x, y = ones(256), ones(256)
    tw.compile(COUNTING).count.profile(x, y=y)
    assert (x.to_numpy() == 1).all() and (y.to_numpy() == 1).all()
    written = {each.plan.tensors[name].address for each in gpu.launches for name in "xy"}
    assert written.isdisjoint({x.memory.address, y.memory.address})
    assert len(reports) == 1 and not any(each.plan.fills for each in gpu.launches)


def test_the_longest_block_is_recorded_when_not_all_fit(gpu, monkeypatch):
    monkeypatch.setattr(recorder, "BUFFER_BYTES", 14_000)
    lengths = [1024] * 24
    lengths[13] = 10240
    found = ragged(*lengths).json()
    assert 3 <= found["recorded_blocks"] < 24 and found["dropped"] == 0
    assert found["longest_block"]["block"] == 13
    assert found["longest_block"]["loop"] | {"file": ""} == {
        "file": "",
        "line": line_of("the uneven loop"),
        "iterations": 10,
        "median_iterations": 1,
    }
    masked = 24 * 1024  # Each block's last iteration loads ahead, under a mask.
    assert found["usage"]["requested_bytes"] == pytest.approx(4 * (sum(lengths) + masked) + 24 * 2 * 4)


def test_a_full_buffer_is_reported(gpu, monkeypatch):
    monkeypatch.setattr(recorder, "BUFFER_BYTES", 1000)
    found = ragged(20480)
    assert found.json()["dropped"] > 0 and f"{found.json()['dropped']} of" in str(found)
    assert "samples were dropped" in found.html() and "samples were dropped" in found.trace()["otherData"]["notes"][0]


def test_costly_probes_are_placed_in_other_ways(gpu):
    def milliseconds(launch):
        probes = launch.build.lowered.probes
        return 1.0 if not probes else 1.02 if launch.build.instance.identity[1].hoisting_budget == 0 else 1.5

    gpu.milliseconds_of = milliseconds
    found = tw.load(EXAMPLES / "applications" / "stencil.tile").stencil
    assert found.profile(ones(2, 8, 128), 0.4, 0.1, BZ=2).json()["slowdown"] == pytest.approx(0.02)


def test_probes_that_stay_costly_are_reported(gpu):
    gpu.milliseconds_of = lambda launch: 1.5 if launch.build.lowered.probes else 1.0
    text = str(ragged(2048))
    assert "(50.0% slower)" in text and "the real kernel's shares may differ" in text


@pytest.mark.parametrize("main_file", ["main.tile", "parts.tile", "/parts2.tile"])
def test_lines_of_an_imported_file_are_named(gpu, tmp_path, main_file):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / "parts.tile").write_text("fn fetch(x):\n    return exp(load(x[0 +: 128]))\n")
    main = "from lib.parts import fetch\nkernel k(x: &f32[N]) -> (y: f32[128]):\n    store(y, fetch(x))\n"
    Path(f"{tmp_path}/{main_file}").write_text(main)
    found = tw.load(f"{tmp_path}/{main_file}").k.profile(ones(128))
    assert "parts.tile:2 | return exp(" in str(found)


def test_what_cannot_be_profiled_is_refused(gpu):
    add = tw.load(EXAMPLES / "add.tile").add
    with pytest.raises(tw.LaunchError, match="on a GPU, and its tensors are on the CPU"):
        add.profile(np.ones(4, np.float32), np.ones(4, np.float32))
    with pytest.raises(tw.LaunchError, match="nothing to profile"):
        add.profile(ones(0), ones(0))
    with pytest.raises(tw.LaunchError, match="`y`"):
        add.profile(ones(4), ones(4, dtype=ml_dtypes.bfloat16))
    x, gpu.capturing = ones(4), True
    with pytest.raises(tw.LaunchError, match="graph is being captured"):
        add.profile(x, x)


def test_with_no_gpu_it_says_that_it_needs_one(monkeypatch):
    monkeypatch.setattr(driver, "bindings", lambda: None)
    monkeypatch.setattr(inventory, "_listed", lambda: ())
    message = "profiling needs to run `add` on a GPU, and there is none here"
    done = command(EXAMPLES / "add.tile")
    assert (done.exit_code, done.stderr) == (1, f"error: {message}\n")
    with pytest.raises(tw.LaunchError, match=message):
        tw.load(EXAMPLES / "add.tile").add.profile(np.ones(4), np.ones(4))


def test_the_command_writes_each_form(gpu, tmp_path):
    softmax = EXAMPLES / "softmax.tile", "-D", "M=2", "-D", "N=256"
    done = command(*softmax, "--trace", tmp_path / "trace.json")
    assert done.stdout.startswith("profiled `softmax`, with M=2, N=256; random: x\n")
    assert "5 | v = load(x[row" in done.stdout and "Bound by an uneven last wave" in done.stdout
    assert any(event["ph"] == "X" for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"])
    assert json.loads(command(*softmax, "--json").stdout)["blocks"] == 2
    assert command(*softmax, "-o", tmp_path / "page.html").stdout == ""
    assert 'class="heat"' in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize(
    "flags, phrase",
    [
        ("--json --html", "choose one"),
        ("--trace a.json -o a.json", "both name"),
        ("--trace add.tile", "is an input"),
        ("-o add.tile/a.json", "add.tile"),
    ],
)
def test_bad_outputs_are_usage_errors(gpu, tmp_path, monkeypatch, flags, phrase):
    monkeypatch.chdir(tmp_path)
    Path("add.tile").write_text(text := (EXAMPLES / "add.tile").read_text())
    done = command("add.tile", *flags.split())
    assert done.exit_code == 2 and phrase in done.stderr and Path("add.tile").read_text() == text
